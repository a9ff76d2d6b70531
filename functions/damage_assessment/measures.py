"""Sharpness, brightness and a fingerprint, from a greyscale picture at working size."""

from dataclasses import dataclass

from PIL import Image, ImageFilter, ImageOps, ImageStat

from functions.damage_assessment.likeness import Fingerprint, fingerprint

WORKING_PIXELS = 1024  # the long side; the thresholds in rules.py hold at this size only
_LAPLACIAN = ImageFilter.Kernel((3, 3), (0, 1, 0, 1, -4, 1, 0, 1, 0), scale=1, offset=128)
_TILES = 4


@dataclass(frozen=True)
class Measures:
    sharpness: float
    brightness: float
    contrast: float
    fingerprint: Fingerprint


def measure(grey: Image.Image, opacity: Image.Image | None = None) -> Measures:
    """Measures the pixels that `opacity` shows. If it hides them all, the picture is flat grey."""
    visible = None
    if opacity:
        # Stays clear of the outline, which is sharp however blurred the picture is.
        shown = opacity.point([0] + [255] * 255).filter(ImageFilter.BoxBlur(5))
        visible = shown.point([0] * 255 + [255])
        tone = round(ImageStat.Stat(grey, visible).mean[0]) if visible.getbbox() else 128
        grey = Image.composite(grey, Image.new("L", grey.size, tone), visible)
        visible = visible if visible.getbbox() else None
    levels = ImageStat.Stat(grey, visible)
    sharpness = _sharpness(grey, visible)
    return Measures(sharpness, levels.mean[0], levels.stddev[0], fingerprint(grey, visible))


def _sharpness(grey: Image.Image, visible: Image.Image | None) -> float:
    """Returns the sharpest tile's sharpness, since a close-up of a dent is mostly smooth paint."""
    if min(grey.size) < _TILES + 2:
        return 0
    edges = ImageOps.autocontrast(grey).filter(_LAPLACIAN)
    if visible:
        inner = visible.filter(ImageFilter.BoxBlur(1)).point([0] * 255 + [255])
        edges = Image.composite(edges, Image.new("L", grey.size, 128), inner)
    edges = ImageOps.crop(edges, 1)  # the filter leaves the border as it was
    xs = [edges.width * n // _TILES for n in range(_TILES + 1)]
    ys = [edges.height * n // _TILES for n in range(_TILES + 1)]
    tiles = [(xs[i], ys[j], xs[i + 1], ys[j + 1]) for i in range(_TILES) for j in range(_TILES)]
    return max(ImageStat.Stat(edges.crop(tile)).var[0] for tile in tiles)
