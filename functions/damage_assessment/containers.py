"""Parting a JPEG's or a PNG's pixels from its metadata, in bounded time.

Pillow refuses a whole file for one bad tag, and walks junk a byte at a time, so it sees neither.
"""

import re
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass

MAX_JPEG_SEGMENTS = 10_000
MAX_JPEG_SCANS = 100  # each is a pass over the whole picture; encoders write about ten
MAX_PNG_CHUNKS = 100_000
_MAX_TEXT_BYTES = 2**20

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_END, _SCAN, _APP1 = 0xD9, 0xDA, 0xE1
_TABLES = {0xC4, 0xCC, 0xDB, 0xDD}
_FRAMES = {0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA, 0xCB}
_PROGRESSIVE = {0xC2, 0xCA}
_COLOUR_HINTS = {(0xE0, b"JFIF\0"), (0xEE, b"Adobe")}
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_TRANSPARENCY_BYTES = {b"\0": (2,), b"\2": (6,), b"\3": range(1, 257)}  # grey, RGB and palette


@dataclass
class Parts:
    format: str
    pixels: bytes = b""  # a file of that format
    exif: bytes = b""
    xmp: bytes = b""
    file_dates: tuple[str, ...] = ()  # when a PNG says that it was written
    single_scan: bool = False  # only then can libjpeg shrink as it reads
    open_ended: bool = False  # a JPEG with no end marker, whose last scan may be cut short


def split(format: str, data: bytes) -> Parts:
    if format == "JPEG":
        return _split_jpeg(data)
    return _split_png(data) if format == "PNG" else Parts(format, data)


def _split_jpeg(data: bytes) -> Parts:
    parts, view = Parts("JPEG", open_ended=True), memoryview(data)
    kept, exif = [view[:2]], []
    scans: list[bytes] = []
    frame, progressive, huffman = b"", False, True
    marker = _MARKER.search(data, 2)
    for _ in range(MAX_JPEG_SEGMENTS):
        if not marker:
            break
        code, start = marker[0][1], marker.start()
        if code == _END or parts.single_scan:
            parts.open_ended = code != _END
            break
        end = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        if end > len(data):
            break
        body, marker = data[start + 4 : end], _MARKER.search(data, end)
        if code == _SCAN:
            parts.single_scan = not progressive and not scans and body[:1] == frame[5:6]
            scans.append(body)
            kept.append(view[start : marker.start() if marker else None])
        elif code in _FRAMES and not frame:
            frame, progressive, huffman = body, code in _PROGRESSIVE, code < 0xC8
            kept.append(view[start:end])
        elif code in _TABLES or ((code, body[:5]) in _COLOUR_HINTS and len(body) >= 12):
            kept.append(view[start:end])
        elif code == _APP1 and body.startswith(b"Exif\0"):
            exif.append(body[6:])
        elif code == _APP1 and body.startswith(_XMP):
            parts.xmp = body
        elif scans and code < 0xE0:  # not metadata, so junk
            break
    else:
        raise ValueError("too many segments")
    if not 0 < len(scans) <= MAX_JPEG_SCANS:
        raise ValueError("no scans, or too many")
    parts.exif = b"".join(exif)
    if not parts.open_ended and parts.single_scan and huffman:
        # Given the marker, libjpeg would fill a cut scan with grey rather than fail.
        parts.pixels, parts.open_ended = b"".join(kept), True
    elif not parts.open_ended:
        parts.pixels = b"".join([*kept, b"\xff\xd9"])
    elif _has_every_scan(frame, scans, progressive):
        parts.pixels = b"".join(kept).rstrip(b"\0\xff")  # filler would decode as a picture
    else:
        raise ValueError("scans are missing")
    return parts


def _has_every_scan(frame: bytes, scans: list[bytes], progressive: bool) -> bool:
    """Whether each of every channel's 64 coefficients has been sent to its last bit."""
    missing = {(channel, n) for channel in frame[6::3] for n in range(64)}
    for scan in scans:
        first, last, bits = scan[-3:] if progressive else (0, 63, 0)
        if bits & 0x0F == 0:
            missing -= {(c, n) for c in scan[1:-3:2][:4] for n in range(first, last + 1)}
    return not missing


def _split_png(data: bytes) -> Parts:
    parts, view = Parts("PNG"), memoryview(data)
    kept, at = [view[:8]], 8
    texts: dict[bytes, tuple[bytes, bytes]] = {}
    for _ in range(MAX_PNG_CHUNKS):
        if at + 8 > len(data):
            break
        length, kind = struct.unpack_from(">L4s", data, at)
        if kind == b"IEND" or not kind.isalpha():
            break
        body = view[at + 8 : at + 8 + length]
        if kind in (b"IHDR", b"PLTE", b"IDAT") or (kind == b"tRNS" and _is_sound(data, at)):
            kept.append(view[at : at + 12 + length])
        elif kind == b"eXIf":
            parts.exif = bytes(body[:_MAX_TEXT_BYTES])
        elif kind == b"tIME" and len(body) == 7:
            parts.file_dates = ("{}-{}-{} {}:{:02}:{:02}".format(*struct.unpack(">H5B", body)),)
        elif kind in (b"tEXt", b"zTXt", b"iTXt"):
            keyword, _nul, rest = bytes(body[:_MAX_TEXT_BYTES]).partition(b"\0")
            texts[keyword] = kind, rest
        at += 12 + length
    else:
        raise ValueError("too many chunks")
    with suppress(KeyError, zlib.error):
        parts.xmp = _text(*texts[b"XML:com.adobe.xmp"])
    with suppress(KeyError, zlib.error):
        parts.file_dates += (_text(*texts[b"Creation Time"])[:64].decode(errors="ignore"),)
    with suppress(KeyError, ValueError, zlib.error):  # ImageMagick's way: three lines, then hex
        profile = _text(*texts.get(b"Raw profile type APP1") or texts[b"Raw profile type exif"])
        parts.exif = parts.exif or bytes.fromhex(profile.split(b"\n", 3)[-1].decode())
    parts.pixels = b"".join(kept)
    return parts


def _is_sound(png: bytes, at: int) -> bool:
    """Whether the transparency chunk there is valid. Viewers ignore one that is not."""
    length, colour_type = int.from_bytes(png[at : at + 4]), png[25:26]
    end = at + 8 + length
    fits = length in _TRANSPARENCY_BYTES.get(colour_type, ())
    return fits and zlib.crc32(png[at + 4 : end]).to_bytes(4) == png[end : end + 4]


def _text(kind: bytes, rest: bytes) -> bytes:
    if kind == b"tEXt":
        return rest
    text = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
    packed = kind == b"zTXt" or rest.startswith(b"\1")
    return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES) if packed else text
