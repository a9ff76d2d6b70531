"""The files in a zip that its sender could see, and their names."""

import posixpath
import re
import struct
from collections.abc import Iterator
from typing import IO
from zipfile import ZipInfo

# Windows hides extensions, so people add a second one, or leave it off.
FORM_NAMES = {"claim.json", "claim.json.txt", "claim.json.json", "claim.txt", "claim"}
_UTF8_FLAG = 0x800
_DOS_HIDDEN = 0x02
_SYSTEM_NAME = re.compile(
    r"__macosx|\$recycle\.bin|recycler|system volume information|@eadir|#recycle|@recycle"
    r"|(eh)?thumbs\.db|desktop\.ini|icon\r|\.ds_store|\.thumbnails|\.trash(es|-\d+)?|\.fseventsd"
    r"|\.spotlight-v100|\.temporaryitems|(\._|\.trashed-|\.pending-|~\$).*",
    re.IGNORECASE,
)
_Named = list[tuple[str, ZipInfo]]


def visible_files(entries: list[ZipInfo]) -> _Named:
    """Returns each visible file with its name, less any folder that wraps them all."""
    named = _with_slashes(entries)
    marked = [name for name, e in named if name.endswith("/") and e.external_attr & _DOS_HIDDEN]
    files = [
        (name, entry)
        for name, entry in named
        if not name.endswith("/")
        and not entry.external_attr & _DOS_HIDDEN
        and not _is_backup(name, entry)
        and not posixpath.basename(name).startswith(".")
        and not any(map(_SYSTEM_NAME.fullmatch, name.split("/")))
    ]
    # The sender chose the wrapping folder, so it counts even if it is a hidden one.
    wrapper = _wrapper_length(files)
    files = [
        (name, entry)
        for name, entry in files
        if not re.search(r"(^|/)\.(?!\.?/)", name[wrapper:])
        and not any(len(each) > wrapper and name.startswith(each) for each in marked)
    ]
    wrapper = _wrapper_length(files)
    return [(name[wrapper:], entry) for name, entry in files]


def accept_either_slash(file: IO[bytes], entry: ZipInfo) -> None:
    """Lets an entry open if its two copies of its name differ only in their kind of slash.

    A zip holds each name twice, and zipfile refuses an entry whose two names differ in any way.
    """
    file.seek(entry.header_offset)
    header = file.read(30)
    if len(header) == 30:
        flags, length = struct.unpack("<6xH18xH2x", header)
        local = file.read(length).decode("utf-8" if flags & _UTF8_FLAG else "cp437", "replace")
        if local.replace("\\", "/") == entry.orig_filename.replace("\\", "/"):
            entry.orig_filename = local


def _is_backup(name: str, entry: ZipInfo) -> bool:
    """Whether the name ends in a real tilde, and not in the second byte of another character."""
    return name.endswith("~") and (name[-2:].isascii() or not _has_legacy_name(entry))


def _holds_data(entry: ZipInfo) -> bool:
    """Whether the entry has bytes, and so is a file however its name ends."""
    return bool(entry.file_size and entry.compress_size)


def _wrapper_length(files: _Named) -> int:
    return posixpath.commonprefix([name for name, _ in files]).rfind("/") + 1


def _with_slashes(entries: list[ZipInfo]) -> _Named:
    """Returns each entry with its name, in which backslashes between folders become slashes.

    In cp932, GBK and Big5, the second byte of a character can be that of a backslash. So in a name
    of unknown encoding, a backslash that follows a non-ASCII byte ends a folder's name only if the
    zip shows that there is such a folder.
    """
    folders = {folder for entry in entries for folder in _evident_folders(entry)}
    named = []
    for entry in entries:
        name, legacy = entry.filename, _has_legacy_name(entry)
        known = {len(folder) for folder in folders if name.startswith(folder)}
        characters = list(name)
        for at in (found.start() for found in re.finditer(r"\\", name)):
            if not legacy or name[at - 1 : at].isascii() or at + 1 in known:
                characters[at] = "/"
        name = "".join(characters)
        named.append((name.rstrip("/") if _holds_data(entry) else name, entry))
    return named


def _evident_folders(entry: ZipInfo) -> Iterator[str]:
    name = entry.filename
    for found in re.finditer(r"\\([^\\/]*)", name):
        inside = found[1].lower()
        if (
            inside in FORM_NAMES
            or _SYSTEM_NAME.fullmatch(inside)
            or (not inside and found.end() == len(name) and not _holds_data(entry))
        ):
            yield name[: found.start() + 1]
            return


def _has_legacy_name(entry: ZipInfo) -> bool:
    if entry.flag_bits & _UTF8_FLAG or entry.filename != entry.orig_filename:
        return False
    try:
        entry.filename.encode("cp437").decode()
    except UnicodeError:
        return True
    return False
