"""Sorting a claim's zip into form, photos and the rest. Nothing is ever extracted.

A rejection's text reaches logs and dead letters, so it never names a file in the zip.
"""

import io
import posixpath
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import IO

from claimcheck import Reject

MAX_ENTRIES = 500
MAX_PHOTOS = 100
MAX_UNPACKED_BYTES = 2**30
MAX_FORM_BYTES = 2**20
_MAX_DIRECTORY_BYTES = MAX_ENTRIES * 8192

# What reading a damaged zip can raise.
DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError)
# zipfile cannot bound what one read of bzip2 or LZMA unpacks, so those are refused too.
_READABLE = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_METHODS = {9: "Deflate64", zipfile.ZIP_BZIP2: "bzip2", zipfile.ZIP_LZMA: "LZMA"}
_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", ".ds_store"}
# Windows hides extensions, so people add a second one, or leave it off.
_FORM_NAMES = {"claim.json", "claim.json.txt", "claim.json.json", "claim.txt", "claim"}
_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".heic", ".heif")
_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    open: Callable[[], IO[bytes]]

    def read(self) -> bytes:
        with self.open() as file:
            return file.read(self.size + 1)  # bounded, in case the size is a lie


@dataclass(frozen=True)
class Bundle:
    zipped: bool = True
    forms: list[Member] = field(default_factory=list)
    photos: list[Member] = field(default_factory=list)
    others: list[Member] = field(default_factory=list)


def photo_format(head: bytes) -> str | None:
    """Pillow's name for the format that these first 12 bytes announce."""
    if head.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if head.startswith(b"\x89PNG"):
        return "PNG"
    if head.startswith(b"RIFF") and head[8:12] == b"WEBP":
        return "WEBP"
    return "HEIF" if head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS else None


def open_bundle(file: IO[bytes]) -> Bundle:
    head = file.read(12)
    if not head:
        raise Reject("the upload is empty: 0 bytes")
    if photo_format(head):
        file.seek(0)
        data = file.read()
        return Bundle(zipped=False, photos=[Member("photo", len(data), partial(io.BytesIO, data))])
    bundle = Bundle()
    for member in _members(_open_zip(file, head)):
        _shelf_for(member, bundle).append(member)
    if len(bundle.photos) > MAX_PHOTOS:
        raise Reject(f"the zip holds {len(bundle.photos)} photos; the limit is {MAX_PHOTOS}")
    if any(form.size > MAX_FORM_BYTES for form in bundle.forms):
        raise Reject("the form is over the limit of 1 MiB")
    return bundle


def _open_zip(file: IO[bytes], head: bytes) -> zipfile.ZipFile:
    try:
        # ZipFile would parse a million entries before we could count them.
        end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
        if not end:
            raise Reject(
                "the zip is truncated: its directory, at the end, is missing"
                if head.startswith(b"PK")
                else "the upload is neither a zip nor a photo"
            )
        entries, directory_bytes = end[4:6]
        if entries > MAX_ENTRIES or directory_bytes > _MAX_DIRECTORY_BYTES:
            raise Reject(f"the zip holds more than the limit of {MAX_ENTRIES} entries")
        return zipfile.ZipFile(file)
    except UnicodeDecodeError:
        raise Reject("the zip marks a file's name as UTF-8, and it is not: zip it again") from None
    except (*DAMAGED, NotImplementedError):
        raise Reject("the zip is truncated or corrupt: its directory cannot be read") from None


def _members(archive: zipfile.ZipFile) -> list[Member]:
    named = [(entry.filename.replace("\\", "/"), entry) for entry in archive.infolist()]
    named = [(name, entry) for name, entry in named if not _is_clutter(name)]
    if not named:
        raise Reject("the zip is empty: it holds no files")
    for _, entry in named:
        if entry.header_offset < 0:
            raise Reject("the zip is truncated: its beginning is missing")
        if entry.flag_bits & 0x41:
            raise Reject("the zip is encrypted: send it without a password")
        if entry.compress_type not in _READABLE:
            how = _METHODS.get(entry.compress_type, f"method {entry.compress_type}")
            raise Reject(f"the zip is compressed with {how}: zip it again with plain Deflate")
    if sum(entry.file_size for _, entry in named) > MAX_UNPACKED_BYTES:
        raise Reject("the zip unpacks to more than the limit of 1 GiB")
    # A wrapping folder is no part of a file's name.
    shared = posixpath.commonprefix([name for name, _ in named]).rfind("/") + 1
    members = [Member(n[shared:], e.file_size, partial(archive.open, e)) for n, e in named]
    return sorted(members, key=lambda member: member.name.casefold())


def _is_clutter(name: str) -> bool:
    *folders, last = name.lower().split("/")
    if folders and not last:  # a folder's own entry
        return True
    return "__macosx" in folders or last.startswith("._") or last in _CLUTTER


def _shelf_for(member: Member, bundle: Bundle) -> list[Member]:
    name = posixpath.basename(member.name).lower()
    try:
        with member.open() as file:
            head = file.read(12)
    except (*DAMAGED, NotImplementedError):
        # Unless it is the form, it may have been a photo, and must not vanish without a finding.
        return bundle.forms if name in _FORM_NAMES else bundle.photos
    if photo_format(head):
        return bundle.photos
    if head.startswith(b"%PDF"):
        return bundle.others
    if name in _FORM_NAMES:
        return bundle.forms
    return bundle.photos if name.endswith(_PHOTO_SUFFIXES) else bundle.others
