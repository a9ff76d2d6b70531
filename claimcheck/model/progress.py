"""How far a set has got: the files of a folder, or the parts of a file."""

from collections import Counter
from dataclasses import dataclass, field

from claimcheck.model.states import State

MAX_MEMBERS = 100_000
MAX_BLOCKERS = 10
# What a person should read first. Any other state comes after these.
_WORST_FIRST = (State.DEAD, State.DISCARDED, State.RETRYING, State.DEFERRED, State.RUNNING)


@dataclass(frozen=True)
class Progress:
    total: int
    done: int
    skipped: int
    dead: int  # includes the discarded

    def __str__(self) -> str:
        others = {"skipped": self.skipped, "dead": self.dead}
        more = "".join(f", {count:,} {what}" for what, count in others.items() if count)
        return f"{self.done:,} of {self.total:,} done{more}"


@dataclass(frozen=True)
class Blocker:
    """A member that is neither done nor skipped."""

    name: str
    state: State
    reason: str | None = None
    detail: str | None = None

    @property
    def needs_operator(self) -> bool:
        return self.state in (State.DEAD, State.DISCARDED)


@dataclass
class Tally:
    """Members' states, as they are read. Nothing stores it, so it cannot drift from their rows."""

    counts: Counter[State] = field(default_factory=Counter)
    blocked_by: tuple[Blocker, ...] = ()

    def add(self, member: Blocker) -> None:
        self.counts[member.state] += 1
        if member.state not in (State.DONE, State.SKIPPED):
            self.blocked_by = tuple(sorted([*self.blocked_by, member], key=_rank)[:MAX_BLOCKERS])

    def progress(self, total: int | None = None) -> Progress:
        """Returns the progress so far. Give `total` if some members have no row to read yet."""
        counts = self.counts
        dead = counts[State.DEAD] + counts[State.DISCARDED]
        total = counts.total() if total is None else total
        return Progress(total, counts[State.DONE], counts[State.SKIPPED], dead)


def _rank(member: Blocker) -> tuple[int, str]:
    is_listed = member.state in _WORST_FIRST
    return _WORST_FIRST.index(member.state) if is_listed else len(_WORST_FIRST), member.name
