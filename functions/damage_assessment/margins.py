"""Finding the picture inside bars, a border or a screenshot.

A margin is drawn and not photographed, so it has no grain and it ends in a straight edge. The dark
around a lit patch at night fails those tests, and stays part of the picture.
"""

import itertools
from typing import NamedTuple

from PIL import Image, ImageStat

_SAME_TONE = 4  # levels of grey by which compression may move a margin's tone
_RIPPLE = 16  # px from an edge within which a JPEG disturbs a flat tone
_LAYERS = 3  # such as a viewer's toolbars, its background, and the photo's own bars
_WHITE = 240


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top


def picture_box(grey: Image.Image) -> Box | None:
    """Where the picture lies, or None if it fills the frame."""
    box, x, y = None, 0, 0
    for _ in range(_LAYERS):
        found = (_inside_margin(grey, tone) for tone in _outer_tones(grey))
        if not (inner := next(filter(None, found), None)):
            break
        box = Box(x + inner.left, y + inner.top, x + inner.right, y + inner.bottom)
        grey, x, y = grey.crop(inner), box.left, box.top
    return box


def _outer_tones(grey: Image.Image) -> list[int]:
    """The tone of each side of the frame that is nearly all one tone."""
    width, height = grey.size
    tones = []
    for side in (
        (0, 0, width, 1),
        (0, height - 1, width, height),
        (0, 0, 1, height),
        (width - 1, 0, width, height),
    ):
        counts = grey.crop(side).histogram()
        tone = counts.index(max(counts))
        if _near(counts, tone) >= 0.7 * sum(counts) and tone not in tones:
            tones.append(tone)
    return tones


def _near(counts: list[int], tone: int) -> int:
    return sum(counts[max(0, tone - _SAME_TONE) : tone + _SAME_TONE + 1])


def _inside_margin(grey: Image.Image, tone: int) -> Box | None:
    unlike = grey.point([abs(level - tone) for level in range(256)])
    top, bottom = _main_rows(unlike)
    columns = unlike.crop((0, top, grey.width, bottom)).transpose(Image.Transpose.TRANSPOSE)
    left, right = _between_edges(columns, *_main_rows(columns))
    top, bottom = _between_edges(unlike.crop((left, 0, right, grey.height)), top, bottom)
    box = Box(left, top, right, bottom)
    if box.size == grey.size or not _is_placed(box, grey.size, tone):
        return None
    # Scratches on plain paint can have straight edges too, but paint fills the space between them.
    is_filled = ImageStat.Stat(_marked(unlike.crop(box))).mean[0] > 255 / 3
    return box if is_filled and _is_drawn(grey, box, tone) else None


def _main_rows(unlike: Image.Image) -> tuple[int, int]:
    """The run of rows with the most in it. Empty rows part it from a screen's clock and buttons."""
    filled = _marked(unlike).resize((1, unlike.height), Image.Resampling.BOX).tobytes()
    runs, at = [], 0
    for holds_something, run in itertools.groupby(filled, lambda share: share > 0.04 * 255):
        rows = list(run)
        if holds_something:
            runs.append((sum(rows), at, at + len(rows)))
        at += len(rows)
    return max(runs, default=(0, 0, unlike.height))[1:]


def _marked(unlike: Image.Image) -> Image.Image:
    return unlike.point([255 * (level > _SAME_TONE) for level in range(256)])


def _between_edges(unlike: Image.Image, top: int, bottom: int) -> tuple[int, int]:
    """Those rows, cut at their straight edges. Where there is no such edge, nothing is cut."""
    height = unlike.height
    # A bar with no partner may be dark ground under a level horizon, so it needs a fuller edge.
    share = 0.9 if top == 0 or bottom == height else 0.5
    above = _straight_edge(unlike, top, share)
    flipped = unlike.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    below = _straight_edge(flipped, height - bottom, share)
    # A night sky can merge with a black bar. Bars come in pairs, so the other one gives its depth.
    if not above and below <= top + _RIPPLE:
        above = min(top, below)
    if not below and above <= height - bottom + _RIPPLE:
        below = min(height - bottom, above)
    return (above, height - below) if above + below < height else (0, height)


def _straight_edge(unlike: Image.Image, near: int, share: float) -> int:
    """The row at or just past `near` where that share of the width leaves the margin, or 0."""
    last = min(near + _RIPPLE, unlike.height - 3)
    if last < near:
        return 0

    def row(at: int) -> ImageStat.Stat:  # above the frame, it is all margin
        return ImageStat.Stat(unlike.crop((0, at, unlike.width, at + 1)))

    levels = {at: row(at).mean[0] for at in range(near - 1, last + 1)}
    edge = max(range(near, last + 1), key=lambda at: levels[at] - levels[at - 1])
    outside, inside = row(edge - 2).median[0], row(edge + 1).h
    return edge if sum(inside[2 * outside + _SAME_TONE + 1 :]) >= share * unlike.width else 0


def _is_placed(box: Box, frame: tuple[int, int], tone: int) -> bool:
    """Whether the box lies as a screen shows a picture, and not as a window or a plate might."""
    across, down = box.size[0] / frame[0], box.size[1] / frame[1]
    if max(across, down) < 1 / 3 or min(across, down) < 1 / 10:
        return False
    off_centre = min(
        abs((box.left + box.right) / frame[0] - 1), abs((box.top + box.bottom) / frame[1] - 1)
    )
    return off_centre < 0.03 or tone >= _WHITE  # on a page, it may lie anywhere


def _is_drawn(grey: Image.Image, box: Box, tone: int) -> bool:
    """Whether what surrounds the box is mostly that exact tone, without grain or glow."""
    rippled = (
        max(0, box.left - _RIPPLE),
        max(0, box.top - _RIPPLE),
        min(grey.width, box.right + _RIPPLE),
        min(grey.height, box.bottom + _RIPPLE),
    )
    whole, within = grey.histogram(), grey.crop(rippled).histogram()
    counts = [everywhere - inside for everywhere, inside in zip(whole, within, strict=True)]
    return counts[tone] >= max(0.5 * sum(counts), 0.8 * _near(counts, tone))
