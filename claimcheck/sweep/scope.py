"""Which keys a sweep looks up, and the bookmark by which the next one knows.

Reading rows is most of a sweep's cost, and most rows have not changed since the last. So it reads
those of keys that have changed or may be in trouble, and a rotating share of the rest.
"""

import json
import zlib
from dataclasses import dataclass, field
from functools import cached_property

from claimcheck.stage.deployment import DeployedConsumer

DAY = 86_400
ROTATION_DAYS = 30
# Keys are hashed into cells, so that any number of them can be marked in a few hundred bytes.
CELLS = 32 * ROTATION_DAYS
# S3 dates a multipart upload by its start. The stage's bucket aborts one after three days, which
# it rounds up to midnight.
SLOW_UPLOAD_SECONDS = 4 * DAY
# A delete marker is made at once. This allows for a lifecycle rule's being dated at midnight.
_LATE_MARKER_SECONDS = DAY


def cell_of(key: str) -> int:
    return zlib.crc32(key.encode()) % CELLS


@dataclass(frozen=True)
class Scope:
    """What all the tasks of one sweep share. It travels as JSON."""

    began: float
    older_than: float  # a version that has changed more lately may just be in a backlog
    last_began: float = 0  # of the last sweep that finished, or 0 if there was none
    is_full: bool = True  # it looks up every key
    everything: bool = False  # a person has asked, so it also lists every key that has a row
    marked: str = "0"  # a bit for each cell that it must look at, in hexadecimal
    held_back: list[str] = field(default_factory=list)  # the consumers that are to get no checks

    def has_changed(self, moment: float) -> bool:
        """Whether the last sweep may have missed a version of that time."""
        return self.is_full or moment >= self.last_began - self.older_than - SLOW_UPLOAD_SECONDS

    def has_been_deleted(self, moment: float) -> bool:
        """Whether the last sweep may have missed a delete marker of that time."""
        return moment >= self.last_began - self.older_than - _LATE_MARKER_SECONDS

    def takes(self, key: str) -> bool:
        """Whether it looks at the key even if that has not changed."""
        cell = cell_of(key)
        return self.is_full or cell % ROTATION_DAYS in self._shares or bool(self._marks >> cell & 1)

    @property
    def lately(self) -> float:
        """A row that was written since then was too young for the last sweep, or came after it."""
        return (self.last_began or self.began) - self.older_than - DAY / 24

    def shares(self, days: int) -> set[int]:
        """Of a rotation over that many days: today's, and those of any days that had no sweep."""
        today = int(self.began // DAY)
        first = min(today, int((self.last_began or self.began) // DAY) + 1)
        return {day % days for day in range(max(first, today - days + 1), today + 1)}

    @cached_property
    def _shares(self) -> set[int]:
        return self.shares(ROTATION_DAYS)

    @cached_property
    def _marks(self) -> int:
        return int(self.marked, 16)


@dataclass(frozen=True)
class Bookmark:
    """What a sweep that has finished leaves in each ledger. A new ledger has none."""

    began: float
    coverage: str  # of the consumer, as that sweep found it
    marked: str  # the cells in which it found anything, so that no alarm clears unlooked at

    @staticmethod
    def of(consumer: DeployedConsumer) -> "Bookmark | None":
        try:
            began, coverage, marked = json.loads(consumer.ledger.bookmark() or "")
            return Bookmark(float(began), str(coverage), f"{int(marked, 16):x}")
        except (ValueError, TypeError):  # which costs a full pass, and loses nothing
            return None

    def leave_with(self, consumer: DeployedConsumer) -> None:
        """An overlapping sweep may put an earlier one back, which makes the next look at more."""
        consumer.ledger.set_bookmark(json.dumps([self.began, self.coverage, self.marked]))


def coverage_of(consumer: DeployedConsumer) -> str:
    """If this changes, versions that have not may need something else."""
    return f"{consumer.covered_since} {consumer.config.versions}"
