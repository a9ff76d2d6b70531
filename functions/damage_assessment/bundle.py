"""Sorting a claim's zip into form, photos and the rest. Nothing is ever extracted.

A rejection's text reaches logs and dead letters, so it never names a file in the zip.
"""

import io
import posixpath
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO

from claimcheck import Reject
from functions.damage_assessment.entries import FORM_NAMES, accept_either_slash, visible_files
from functions.damage_assessment.formats import (
    HEAD_BYTES,
    PHOTO_SUFFIXES,
    archive_format,
    is_zip_as_text,
    unread_picture_format,
)
from functions.damage_assessment.formats import photo_format as photo_format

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
_ENTRY, _DIRECTORY, _END = b"PK\3\4", b"PK\1\2", b"PK\5\6"
_ZIP64_END_BYTES = 76
_ALTERED = (
    "the zip is damaged: its bytes have changed since it was made, as they do when a gateway or a "
    "transfer reads it as text. Send the original again, as binary"
)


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
    unread_pictures: list[tuple[str, str]] = field(default_factory=list)  # name and format


def open_bundle(file: IO[bytes]) -> Bundle:
    head = file.read(HEAD_BYTES)
    if not head:
        raise Reject("the upload is empty: 0 bytes")
    if photo_format(head):
        file.seek(0)
        data = file.read()
        return Bundle(zipped=False, photos=[Member("photo", len(data), partial(io.BytesIO, data))])
    if archive := archive_format(head):
        raise Reject(f"the upload is in {archive} format, not zip: unpack it, and send a plain zip")
    if head.startswith(b"UEsDB"):
        raise Reject("the upload is a zip in base64: decode it, and send the zip as binary")
    if is_zip_as_text(head):
        raise Reject(_ALTERED)
    bundle = _sort(_members(_open_zip(file, head), file))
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
            if picture := unread_picture_format(head):
                raise Reject(f"the upload is not a zip but a {picture} picture, which is not read")
            file.seek(max(0, file.seek(0, io.SEEK_END) - 22))
            if _END in file.read() and head.startswith(b"PK"):  # it has lost bytes, or its end
                raise Reject("the zip is damaged or truncated: its last record is incomplete")
            raise Reject(
                "the zip is truncated: its directory, at the end, is missing"
                if head.startswith(b"PK")
                else "the upload is neither a zip nor a photo"
            )
        entries, directory_bytes, directory_end = end[4], end[5], end[-1]
        # In an altered zip these numbers are noise, so believe them only if they find a directory.
        starts = (directory_end - directory_bytes - gap for gap in (0, _ZIP64_END_BYTES))
        is_empty = not entries and not directory_bytes and not head.startswith(_ENTRY)
        if not is_empty and not any(_holds(file, at, _DIRECTORY) for at in starts):
            raise Reject(_ALTERED)
        if entries > MAX_ENTRIES or directory_bytes > _MAX_DIRECTORY_BYTES:
            raise Reject(f"the zip holds more than the limit of {MAX_ENTRIES} entries")
        return zipfile.ZipFile(file)
    except UnicodeDecodeError:
        raise Reject("the zip marks a file's name as UTF-8, and it is not: zip it again") from None
    except (*DAMAGED, NotImplementedError):
        raise Reject("the zip is damaged or truncated: its directory cannot be read") from None


def _holds(file: IO[bytes], at: int, signature: bytes) -> bool:
    if not 0 <= at < file.seek(0, io.SEEK_END):
        return False
    file.seek(at)
    return file.read(len(signature)) == signature


def _members(archive: zipfile.ZipFile, file: IO[bytes]) -> list[Member]:
    named = visible_files(archive.infolist())
    if not named:
        raise Reject("the zip is empty: it holds no files, or only hidden ones")
    if any(entry.header_offset < 0 for _, entry in named):
        begins = _holds(file, 0, _ENTRY)  # then the bytes were lost further on
        raise Reject(_ALTERED if begins else "the zip is truncated: its beginning is missing")
    # One broken entry is a finding. Most of them out of place means that bytes were added or lost.
    if sum(not _holds(file, e.header_offset, _ENTRY) for _, e in named) > len(named) / 2:
        raise Reject(_ALTERED)
    for _, entry in named:
        if entry.flag_bits & 0x41:
            raise Reject("the zip is encrypted: send it without a password")
        if entry.compress_type not in _READABLE:
            how = _METHODS.get(entry.compress_type, f"method {entry.compress_type}")
            raise Reject(f"the zip is compressed with {how}: zip it again with plain Deflate")
        with suppress(*DAMAGED, OverflowError):  # reading the entry will report it
            accept_either_slash(file, entry)
    if sum(entry.file_size for _, entry in named) > MAX_UNPACKED_BYTES:
        raise Reject("the zip unpacks to more than the limit of 1 GiB")
    members = [Member(name, e.file_size, partial(archive.open, e)) for name, e in named]
    return sorted(members, key=lambda member: member.name.casefold())


def _sort(members: list[Member]) -> Bundle:
    bundle = Bundle()
    candidates: list[tuple[int, Member]] = []
    for member in members:
        name = posixpath.basename(member.name).lower()
        head = _head(member)
        # What cannot be opened may have been a photo, and must not vanish without a finding.
        if photo_format(head) if head is not None else name not in FORM_NAMES:
            bundle.photos.append(member)
        elif head and head.startswith(b"%PDF"):
            bundle.others.append(member)
        elif picture := unread_picture_format(head or b"", name):
            bundle.unread_pictures.append((member.name, picture))
            bundle.others.append(member)
        elif name in FORM_NAMES and (rank := _form_rank(member, name, head or b"")):
            candidates.append((rank, member))
        else:
            (bundle.photos if name.endswith(PHOTO_SUFFIXES) else bundle.others).append(member)
    best = max((rank for rank, _ in candidates), default=0)
    for rank, member in candidates:
        (bundle.forms if rank == best else bundle.others).append(member)
    bundle.others.sort(key=lambda member: member.name.casefold())
    return bundle


def _head(member: Member) -> bytes | None:
    try:
        with member.open() as file:
            return file.read(HEAD_BYTES)
    except (*DAMAGED, NotImplementedError):
        return None


def _form_rank(member: Member, name: str, head: bytes) -> int:
    """How likely a file with one of the form's names is to be the form. 0 means that it is not."""
    fits = member.size <= MAX_FORM_BYTES
    if name == "claim.json":
        return 5 if fits else 4
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):  # past any BOM
        return 3 if fits else 2
    return 1 if fits else 0
