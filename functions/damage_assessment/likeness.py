"""Whether two pictures are the same one, though resized, re-saved, turned or mirrored."""

from dataclasses import dataclass

from PIL import Image, ImageChops, ImageFilter

DUPLICATE_BITS = 6
_SAME_LEVEL = 2
_DETAIL_PIXELS, _GRID = 512, 64
_FAINTEST_MARK = 6  # levels of grey; compression alone makes fainter ones
_OWN_MARKS_SHARE = 0.05


@dataclass(frozen=True)
class _View:
    """The picture in one of its eight turns and mirror images."""

    cells: bytes  # its brightness, 9 across and 8 down
    hash: int  # whether each of those cells is brighter than the next
    marks: Image.Image  # the strength of the finest detail in each square of a grid
    allowed: Image.Image  # the strongest mark that a copy could have in each square


@dataclass(frozen=True)
class Fingerprint:
    views: tuple[_View, ...]

    def matches(self, other: "Fingerprint") -> bool:
        theirs = other.views[0]
        return any(_same_shading(x, theirs) and _same_marks(x, theirs) for x in self.views)


def fingerprint(grey: Image.Image, visible: Image.Image | None) -> Fingerprint:
    square = grey.resize((_DETAIL_PIXELS, _DETAIL_PIXELS), Image.Resampling.BOX)
    shading = square.resize((72, 72), Image.Resampling.BOX)  # divides into the cells both ways
    marks = _marks(square, visible)
    # A copy may be shifted a little by a crop, and be softer or have less contrast.
    nearby = marks.filter(ImageFilter.MaxFilter(5))
    allowed = nearby.point([min(255, 2 * level + _FAINTEST_MARK) for level in range(256)])
    upright = (shading, marks, allowed)
    turned = ([each.transpose(turn) for each in upright] for turn in Image.Transpose)
    return Fingerprint(tuple(_view(*images) for images in (upright, *turned)))


def _view(shading: Image.Image, marks: Image.Image, allowed: Image.Image) -> _View:
    cells = shading.resize((9, 8), Image.Resampling.BOX).tobytes()
    steps = [cells[at] > cells[at + 1] for at in range(72) if at % 9 != 8]
    return _View(cells, sum(step << bit for bit, step in enumerate(steps)), marks, allowed)


def _marks(square: Image.Image, visible: Image.Image | None) -> Image.Image:
    surroundings = square.reduce(8).resize(square.size, Image.Resampling.BILINEAR)
    marks = ImageChops.difference(square, surroundings)
    # Each halving keeps the strongest of four pixels, since a mean would lose a scratch.
    while (side := marks.width) > _GRID:
        marks = ImageChops.lighter(marks, marks.crop((-1, 0, side - 1, side)))
        marks = ImageChops.lighter(marks, marks.crop((0, -1, side, side - 1)))
        marks = marks.resize((side // 2, side // 2), Image.Resampling.NEAREST)
    if visible:  # the outline of a cut-out is no mark
        inner = visible.resize(marks.size, Image.Resampling.BOX).filter(ImageFilter.MinFilter(3))
        marks = ImageChops.darker(marks, inner.point([0] * 255 + [255]))
    return marks


def _same_shading(one: _View, other: _View) -> bool:
    if (one.hash ^ other.hash).bit_count() <= DUPLICATE_BITS:
        return True
    # On evenly lit paint, neighbouring cells tie, and so a re-save flips the hash's bits at random.
    return all(abs(a - b) <= _SAME_LEVEL for a, b in zip(one.cells, other.cells, strict=True))


def _same_marks(one: _View, other: _View) -> bool:
    """Whether two views have the same fine marks, which alone tell close-ups of a panel apart."""
    own = marked = 0
    for view, rival in ((one, other), (other, one)):
        own += sum(ImageChops.subtract(view.marks, rival.allowed).histogram()[1:])
        marked += sum(view.marks.histogram()[2 * _FAINTEST_MARK :])
    return own <= max(2, _OWN_MARKS_SHARE * marked)
