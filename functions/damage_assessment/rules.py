"""What makes a photo usable as evidence."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date

from functions.damage_assessment.findings import Finding
from functions.damage_assessment.likeness import Fingerprint
from functions.damage_assessment.photos import Photo

MIN_USABLE_PHOTOS = 3
MIN_SHORT_SIDE = 480
MIN_SHARPNESS = 50
MIN_BRIGHTNESS = 30
MAX_BRIGHTNESS = 235
MIN_CONTRAST = 3
LATE_DAYS = 90


@dataclass
class Judged:
    photo: Photo
    quality: int = 0
    faults: list[Finding] = field(default_factory=list)  # any of these makes it unusable
    duplicate_of: str | None = None

    @property
    def usable(self) -> bool:
        return not self.faults


def judge(photos: Sequence[Photo]) -> list[Judged]:
    judged = [Judged(photo, _quality(photo), list(_faults(photo))) for photo in photos]
    # Of near-duplicates the best stays. Unusable ones take no part: all blank frames look alike.
    kept: list[tuple[str, Fingerprint]] = []
    for each in sorted(judged, key=lambda x: (-x.quality, -math.prod(x.photo.picture_size))):
        if each.photo.measures and each.usable:
            own = each.photo.measures.fingerprint
            twins = (name for name, other in kept if own.matches(other))
            if (twin := next(twins, None)) is None:
                kept.append((each.photo.name, own))
            else:
                each.duplicate_of = twin
                message = f"It is nearly the same as {twin}."
                each.faults.append(Finding("photo_duplicate", message, each.photo.name))
    return judged


def timing(photo: Photo, loss_date: date | None) -> Iterator[Finding]:
    # A photo is no newer than its last save, so that date can show it early, but never late.
    if not (moment := photo.taken_at or photo.modified_at):
        return
    day = moment.date()
    said = f"It was {'taken' if photo.taken_at else 'last saved'} on {day}"
    # A day's grace each way, since no date carries a time zone that can be trusted.
    if (day - date.today()).days > 1:
        message = f"{said} by its own clock, which is in the future."
        yield Finding("photo_in_future", message, photo.name)
    elif loss_date:
        days = (day - loss_date).days
        if days < -1:
            message = f"{said}, before the loss on {loss_date}."
            yield Finding("photo_before_loss", message, photo.name)
        elif days > LATE_DAYS and photo.taken_at:
            message = f"{said}, {days} days after the loss."
            yield Finding("photo_long_after_loss", message, photo.name)


def _faults(photo: Photo) -> Iterator[Finding]:
    if photo.failure:
        yield photo.failure
    if (measures := photo.measures) is None:
        return
    width, height = photo.picture_size
    if min(width, height) < MIN_SHORT_SIDE:
        subject = "It" if (width, height) == (photo.width, photo.height) else "Without margins, it"
        message = f"{subject} is {width}x{height}; the short side needs {MIN_SHORT_SIDE} px."
        yield Finding("photo_low_resolution", message, photo.name)
    level = f"Its mean brightness is {measures.brightness:.0f} of 255"
    if measures.brightness < MIN_BRIGHTNESS:
        yield Finding("photo_too_dark", f"{level}, under {MIN_BRIGHTNESS}.", photo.name)
    elif measures.brightness > MAX_BRIGHTNESS:
        yield Finding("photo_too_bright", f"{level}, over {MAX_BRIGHTNESS}.", photo.name)
    elif measures.contrast < MIN_CONTRAST:
        yield Finding("photo_blank", "It is one flat tone.", photo.name)
    elif measures.sharpness < MIN_SHARPNESS:
        message = f"Its sharpness is {measures.sharpness:.0f}, under {MIN_SHARPNESS}."
        yield Finding("photo_blurred", message, photo.name)


def _quality(photo: Photo) -> int:
    """Returns the lowest of a photo's scores: each is 50 at its threshold, and 100 well clear."""
    if (measures := photo.measures) is None:
        return 0
    return int(
        min(
            _score(min(photo.picture_size), MIN_SHORT_SIDE, 1080),
            _score(measures.sharpness, MIN_SHARPNESS, 400),
            _score(measures.brightness, MIN_BRIGHTNESS, 80),
            _score(255 - measures.brightness, 255 - MAX_BRIGHTNESS, 65),
            _score(measures.contrast, MIN_CONTRAST, 20),
        )
    )


def _score(value: float, threshold: float, ample: float) -> float:
    if value < threshold:
        return 50 * value / threshold
    return min(100, 50 + 50 * (value - threshold) / (ample - threshold))
