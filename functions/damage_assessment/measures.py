"""Sharpness, brightness and a fingerprint, from a greyscale photo at working size."""

from dataclasses import dataclass

from PIL import Image, ImageFilter, ImageOps, ImageStat

WORKING_PIXELS = 1024  # the long side; the thresholds in rules.py hold at this size only
_LAPLACIAN = ImageFilter.Kernel((3, 3), (0, 1, 0, 1, -4, 1, 0, 1, 0), scale=1, offset=128)
_TILES = 4


@dataclass(frozen=True)
class Measures:
    sharpness: float
    brightness: float
    contrast: float
    fingerprints: tuple[int, ...]  # as it stands, then turned and mirrored in every way


def measure(grey: Image.Image) -> Measures:
    levels = ImageStat.Stat(grey)
    small = grey.resize((72, 72), Image.Resampling.BOX)  # divides into the hash's cells both ways
    views = (small, *map(small.transpose, Image.Transpose))
    fingerprints = tuple(map(_fingerprint, views))
    return Measures(_sharpness(grey), levels.mean[0], levels.stddev[0], fingerprints)


def _sharpness(grey: Image.Image) -> float:
    """The sharpest tile counts: a close-up of a dent is mostly smooth paint."""
    if min(grey.size) < _TILES + 2:
        return 0
    edges = ImageOps.crop(ImageOps.autocontrast(grey).filter(_LAPLACIAN), 1)  # unfiltered border
    xs = [edges.width * n // _TILES for n in range(_TILES + 1)]
    ys = [edges.height * n // _TILES for n in range(_TILES + 1)]
    tiles = [(xs[i], ys[j], xs[i + 1], ys[j + 1]) for i in range(_TILES) for j in range(_TILES)]
    return max(ImageStat.Stat(edges.crop(tile)).var[0] for tile in tiles)


def _fingerprint(grey: Image.Image) -> int:
    """A 64-bit difference hash, which survives resizing and recompression."""
    cells = grey.resize((9, 8), Image.Resampling.BOX).tobytes()
    steps = [cells[at] > cells[at + 1] for at in range(72) if at % 9 != 8]
    return sum(step << bit for bit, step in enumerate(steps))
