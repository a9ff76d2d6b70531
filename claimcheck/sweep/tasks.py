"""One piece of a sweep, where it has got to, and what it has found. All of it travels as JSON."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from claimcheck.ledger.table import Marker


class Kind(StrEnum):
    """In the order that a sweep takes them."""

    LEDGER = "ledger"  # first, since it marks keys for the walk
    BUCKET = "bucket"
    LETTERS = "letters"


@dataclass
class Findings:
    unfinished: dict[str, int] = field(default_factory=dict)  # by consumer
    repaired: dict[str, int] = field(default_factory=dict)
    deleted: int = 0
    left_behind: int = 0
    marked: str = "0"  # the cells of keys that have to be looked at, as in `Scope`

    def mark(self, cell: int) -> None:
        self.marked = f"{int(self.marked, 16) | 1 << cell:x}"

    def add(self, other: "Findings") -> None:
        self.unfinished = dict(Counter(self.unfinished) + Counter(other.unfinished))
        self.repaired = dict(Counter(self.repaired) + Counter(other.repaired))
        self.deleted += other.deleted
        self.left_behind += other.left_behind
        self.marked = f"{int(self.marked, 16) | int(other.marked, 16):x}"


@dataclass
class Task:
    kind: str
    name: str  # a prefix of the bucket, or a consumer
    finished: bool = False
    # A range of the bucket has the keys beyond `after`, up to and with `until`.
    after: str = ""
    until: str | None = None
    inside: dict[str, Any] | None = None  # how far it is within a key that has many versions
    # A scan takes one segment of a ledger.
    segment: int = 0
    segments: int = 1
    every_row: bool = False  # and not only those that may need something
    marker: Marker = None

    def to_json(self) -> dict[str, Any]:
        """Step Functions carries 256 KB at most, so what is usual is left out."""
        usual = vars(Task("", ""))
        return {k: x for k, x in vars(self).items() if x != usual[k] or k in ("kind", "name")}
