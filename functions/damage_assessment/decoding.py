"""Turning one photo file into a small upright image, in bounded memory."""

import io
import math
from dataclasses import dataclass
from datetime import datetime
from typing import IO

import pillow_heif
from PIL import ExifTags, Image

from functions.damage_assessment.bundle import Member, photo_format
from functions.damage_assessment.measures import WORKING_PIXELS

MAX_BASELINE_JPEG_PIXELS = 250_000_000
MAX_OTHER_PIXELS = 64_000_000
MAX_FILE_BYTES = 256 * 2**20
# Peak bytes a pixel while decoding, rounded up from measurements.
_DECODE_COST = {"JPEG": 9, "PNG": 9, "WEBP": 18, "HEIF": 18}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = None  # the limits above, read from the header, replace Pillow's
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class TooLarge(Exception):
    pass


@dataclass(frozen=True)
class Header:
    format: str
    memory: int  # what decoding will take, at most


@dataclass(frozen=True)
class Decoded:
    image: Image.Image
    width: int  # of the original, upright
    height: int
    taken_at: datetime | None


def read_header(member: Member) -> Header:
    if member.size > MAX_FILE_BYTES:
        raise TooLarge(f"Its file is over the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    with member.open() as file:
        format = photo_format(file.read(12))
        if format is None:
            raise ValueError("not a photo")
        with Image.open(file, formats=[format]) as image:
            pixels = image.width * image.height
            streams = format == "JPEG" and _is_single_scan(image, file)
    limit = MAX_BASELINE_JPEG_PIXELS if streams else MAX_OTHER_PIXELS
    if pixels > limit:
        raise TooLarge(
            f"It has {pixels / 1e6:.1f} megapixels; the limit for its format is {limit // 10**6}."
        )
    working = 32 * 2**20 + (pixels // 8 if streams else pixels * _DECODE_COST[format])
    return Header(format, working + 2 * member.size)


def _is_single_scan(image: Image.Image, file: IO[bytes]) -> bool:
    """Only then can libjpeg shrink as it reads; otherwise it keeps every coefficient."""
    # Pillow has just read the first scan's header, whose length tells how many channels it holds.
    file.seek(-(8 + 2 * len(image.getbands())), io.SEEK_CUR)
    return not image.info.get("progressive") and file.read(2) == b"\xff\xda"


def decode(member: Member, header: Header, mode: str) -> Decoded:
    # Read whole, so that the zip's CRC is checked.
    with Image.open(io.BytesIO(member.read()), formats=[header.format]) as image:
        width, height = image.size
        # Asking for a little less lets a 4,000 px JPEG decode at a quarter, not a half.
        scale = min(1, 0.9 * WORKING_PIXELS / max(width, height))
        image.draft(mode, (math.ceil(width * scale), math.ceil(height * scale)))
        image.load()  # verify() would pass a truncated JPEG; this does not
        orientation, taken_at = _exif(image)
        small = _to_working_size(image, mode)
    if orientation in _UPRIGHT:
        small = small.transpose(_UPRIGHT[orientation])
    if orientation in (5, 6, 7, 8):
        width, height = height, width
    small.info.clear()  # no EXIF, and so no position, travels any further
    return Decoded(small, width, height, taken_at)


def _to_working_size(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "I;16":  # convert() would clip these levels rather than scale them
        image = image.point(lambda level: level / 257)
    small = image.convert(mode)
    small.thumbnail((WORKING_PIXELS, WORKING_PIXELS), Image.Resampling.LANCZOS, reducing_gap=2)
    return small


def _exif(image: Image.Image) -> tuple[int, datetime | None]:
    orientation = 1
    try:
        exif = image.getexif()
        orientation = int(exif.get(ExifTags.Base.Orientation, 1))
        # DateTime is left alone: it is when the file was last edited.
        taken = exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
        return orientation, datetime.strptime(taken[:19], "%Y:%m:%d %H:%M:%S")
    except Exception:  # missing or mangled EXIF means unknown, and says nothing about the pixels
        return orientation, None
