"""A photo's pixels as a viewer would show them, and the picture among them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from functions.damage_assessment.margins import Box, picture_box
from functions.damage_assessment.measures import WORKING_PIXELS

# A picture may span half of a screenshot's length, and should still be measured at working size.
CLOSE_PIXELS = 2 * WORKING_PIXELS
_EDGE_PIXELS = 3  # of a picture, into which its margin may have bled


@dataclass(frozen=True)
class Canvas:
    image: Image.Image  # over white, where it is transparent
    opacity: Image.Image | None = None

    def cropped(self, box: tuple[int, int, int, int]) -> "Canvas":
        return Canvas(self.image.crop(box), self.opacity and self.opacity.crop(box))

    def at_working_size(self) -> "Canvas":
        scale = WORKING_PIXELS / max(self.image.size)
        if scale >= 1:
            return self
        size = (max(1, round(self.image.width * scale)), max(1, round(self.image.height * scale)))
        image = self.image.resize(size, Image.Resampling.LANCZOS, reducing_gap=2)
        return Canvas(image, self.opacity and self.opacity.resize(size, Image.Resampling.BOX))

    def picture_box(self) -> Box | None:
        """What is left without transparent surroundings and margins, if there are any."""
        shown = self.opacity and self.opacity.getbbox()
        if not shown or shown == (0, 0, *self.image.size):
            return picture_box(self.image.convert("L"))
        x, y = shown[:2]
        if inner := picture_box(self.image.crop(shown).convert("L")):
            return Box(x + inner.left, y + inner.top, x + inner.right, y + inner.bottom)
        return Box(*shown)

    def inside(self, box: Box) -> "Canvas":
        trim = _EDGE_PIXELS if min(box.size) > 4 * _EDGE_PIXELS else 0
        return self.cropped((box.left + trim, box.top + trim, box.right - trim, box.bottom - trim))


def from_bands(size: tuple[int, int], mode: str, band: Callable[[int, int], Image.Image]) -> Canvas:
    """Builds a shrunken canvas from the rows that `band(top, bottom)` gives.

    It works a band at a time, since a whole copy would double the memory.
    """
    width, height = size
    factor = max(1, max(size) // CLOSE_PIXELS)
    image = Image.new(mode, (math.ceil(width / factor), math.ceil(height / factor)))
    opacity = None
    for top in range(0, height, 64 * factor):
        rows = band(top, min(top + 64 * factor, height))
        shown = _converted(rows, mode)
        if alpha := _alpha(rows):
            shown = Image.composite(shown, Image.new(mode, rows.size, "white"), alpha)
            opacity = opacity or Image.new("L", image.size, 255)
            opacity.paste(alpha.reduce(factor), (0, top // factor))
        image.paste(shown.reduce(factor), (0, top // factor))
    return Canvas(image, opacity)


def _alpha(image: Image.Image) -> Image.Image | None:
    """Returns the alpha channel, or None if it is all opaque, as in most screenshots."""
    if not image.has_transparency_data:
        return None
    alpha = (image if image.mode == "RGBA" else image.convert("RGBA")).getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha


def _converted(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "I;16":  # convert() would clip these levels rather than scale them
        image = image.point(lambda level: level / 257)
    elif image.mode == "RGBa":  # a HEIC's premultiplied alpha, which converts to nothing else
        image = image.convert("RGBA")
    return image.convert(mode)
