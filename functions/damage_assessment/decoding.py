"""Turning one photo file into a small upright image, in bounded memory."""

import io
import math
from dataclasses import dataclass
from datetime import datetime

import pillow_heif
from PIL import Image, ImageChops, ImageFile

from functions.damage_assessment.bundle import Member, photo_format
from functions.damage_assessment.canvas import CLOSE_PIXELS, Canvas, from_bands
from functions.damage_assessment.containers import Parts, split
from functions.damage_assessment.measures import WORKING_PIXELS
from functions.damage_assessment.metadata import read_metadata

# A "200 MP" phone makes 16320x12240, as JPEG or HEIC, and a "64 MP" one 9248x6936.
MAX_PIXELS = {"JPEG": 250_000_000, "HEIF": 210_000_000, "PNG": 128_000_000, "WEBP": 70_000_000}
MAX_FILE_BYTES = 256 * 2**20
MAX_DECODE_BYTES = 1536 * 2**20  # three quarters of the function's memory
# Decoders pay for every row and column, so a strip past both of these limits is not taken for a
# photo.
MAX_STRIP_LENGTH = 65_535
MAX_STRIP_RATIO = 100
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
class Decoded:
    image: Image.Image  # the whole photo, upright
    width: int  # of the original, upright
    height: int
    picture: Canvas  # without its margins, and not turned
    picture_size: tuple[int, int]  # in the original's pixels, upright
    taken_at: datetime | None
    modified_at: datetime | None


def read_parts(member: Member) -> Parts:
    if member.size > MAX_FILE_BYTES:
        raise TooLarge(f"Its file is over the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    data = member.read()  # whole, so that the zip's CRC is checked
    format = photo_format(data[:12])
    if format is None:
        raise ValueError("not a photo")
    return split(format, data)


def memory_to_decode(parts: Parts) -> int:
    """Returns the most memory that decoding will take. Raises if the photo is past a limit."""
    with _open(parts) as image:
        short, long = sorted(image.size)
        cost = _bytes_a_pixel(parts, image)
    if long > max(MAX_STRIP_LENGTH, MAX_STRIP_RATIO * short):
        raise ValueError("a strip, not a photo")
    pixels = short * long
    fixed = 32 * 2**20 + 2 * (len(parts.pixels) + len(parts.exif))
    limit = min(MAX_PIXELS[parts.format], (MAX_DECODE_BYTES - fixed) / cost)
    if pixels > limit:
        raise TooLarge(
            f"It has {pixels / 1e6:.1f} megapixels; "
            f"the limit for such a file is {int(limit / 1e6)}."
        )
    close_look = 8 * min(pixels, (2 * CLOSE_PIXELS) ** 2)  # two copies, if it has margins
    return fixed + max(int(pixels * cost), close_look)


def _bytes_a_pixel(parts: Parts, image: Image.Image) -> float:
    """Returns the bytes that a pixel takes at decoding's peak, rounded up from measurements."""
    if parts.single_scan:
        return 1 / 8
    if parts.format == "JPEG":  # libjpeg keeps every coefficient, in two bytes
        blocks = [across * down for _, across, down, _ in image.layer]  # type: ignore[attr-defined]
        return float(2 * sum(blocks) / max(blocks) + (0.75 if parts.open_ended else 0.25))
    if parts.format == "HEIF":
        kind = (image.mode, image.info.get("bit_depth"), image.info.get("chroma"))
        return 7 if kind == ("RGB", 8, 420) else 18
    return 9 if parts.format == "PNG" else 18


def _open(parts: Parts, ending: bytes = b"") -> ImageFile.ImageFile:
    data = parts.pixels + ending
    image = Image.open(io.BytesIO(data), formats=[parts.format])
    if parts.format == "JPEG":  # fed in blocks, libjpeg rereads a run of filler for each one
        image.decodermaxblock = len(data)
    return image


def decode(parts: Parts, mode: str) -> Decoded:
    ending = _ending(parts) if parts.open_ended else b""
    with _open(parts, ending) as image:
        width, height = image.size
        exif, xmp = image.info.get("exif") or parts.exif, image.info.get("xmp") or parts.xmp
        # Asking for a little less lets a 4,000 px JPEG decode at a quarter, not a half.
        canvas = _canvas(parts, image, mode, 0.9 * WORKING_PIXELS)
    picture = whole = canvas.at_working_size()
    picture_size = width, height
    if whole.picture_box():
        if parts.format == "JPEG" and canvas.image.width < width:  # it was shrunk as it was read
            with _open(parts, ending) as image:
                canvas = _canvas(parts, image, mode, CLOSE_PIXELS)
        if box := canvas.picture_box():
            picture = canvas.inside(box).at_working_size()
            picture_size = (
                round(box.size[0] * width / canvas.image.width),
                round(box.size[1] * height / canvas.image.height),
            )
    small = whole.image
    orientation, taken_at, modified_at = read_metadata(exif, xmp, parts.file_dates)
    if orientation in _UPRIGHT and parts.format != "HEIF":  # libheif has turned it already
        small = small.transpose(_UPRIGHT[orientation])
        if orientation >= 5:
            width, height, picture_size = height, width, picture_size[::-1]
    small.info.clear()  # no EXIF, and so no position, travels any further
    return Decoded(small, width, height, picture, picture_size, taken_at, modified_at)


def _canvas(parts: Parts, image: ImageFile.ImageFile, mode: str, long_side: float) -> Canvas:
    """Decodes the image. A JPEG is read at the least size that gives `long_side`, others whole."""
    if parts.format == "HEIF":
        return _heif_canvas(parts.pixels, mode)
    width, height = image.size
    scale = min(1, long_side / max(width, height))
    image.draft(mode, (math.ceil(width * scale), math.ceil(height * scale)))
    image.load()  # verify() would pass a truncated JPEG; this does not
    if parts.format == "JPEG":
        return Canvas(image.convert(mode))
    return from_bands(image.size, mode, lambda top, bottom: image.crop((0, top, width, bottom)))


def _ending(parts: Parts) -> bytes:
    """What lets a JPEG with no end marker decode, provided that its picture is all there.

    The marker alone would not do: libjpeg makes up whatever is missing before it.
    """
    if parts.single_scan:
        return bytes(64)  # libjpeg reads a little ahead, and fails if it needs more
    # A whole last scan ignores what follows it. A cut one paints it, from the cut downwards.
    marker, noise = b"\xff\xd9", bytes(n * 151 % 255 for n in range(4096))
    plain, noisy = (_at_a_quarter(parts, ending) for ending in (marker, noise + marker))
    changed = ImageChops.difference(plain, noisy).getbbox()
    if changed and changed[1] < 0.97 * plain.height:
        raise ValueError("the last scan is cut short")
    return marker


def _at_a_quarter(parts: Parts, ending: bytes) -> Image.Image:
    with _open(parts, ending) as image:
        image.draft(None, (max(1, image.width // 4), max(1, image.height // 4)))
        return image.copy()


def _heif_canvas(data: bytes, mode: str) -> Canvas:
    heif = pillow_heif.open_heif(io.BytesIO(data), remove_stride=False)
    pixels = memoryview(heif.data)

    def band(top: int, bottom: int) -> Image.Image:
        size, rows = (heif.size[0], bottom - top), pixels[top * heif.stride :]
        return Image.frombytes(heif.mode, size, rows, "raw", heif.mode, heif.stride)

    return from_bands(heif.size, mode, band)
