"""All that can happen to a row. `machine.step` says what each event does in each phase.

An event with `shown` was decided on that row. Unless it is meant to interrupt, as a replay is, it
does not apply to work that has moved on since.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from claimcheck.ledger.content import Content
from claimcheck.ledger.row import (
    Follower,
    Gathering,
    Inputs,
    JsonText,
    Plan,
    RateSlot,
    Reminder,
    Row,
)
from claimcheck.model.states import Reason


@dataclass(frozen=True)
class Lease:
    token: str
    until: float
    inputs: Inputs = field(default_factory=dict)
    has_its_turn: bool = False  # every older version has ended
    uploaded: str | None = None
    stamp: str | None = None
    failing_since: int = 0  # what the version before it leaves to its first lease
    content: Content | None = None  # for a mirror, what the look before the lease found
    restart: "Restart | None" = None  # which comes first, in the same write
    name: str | None = None  # of a part
    generation: str | None = None  # of a part's file, with which its run's id is to start


@dataclass(frozen=True)
class Retarget:
    """Under a mirror's lease, the key turns out to hold something else."""

    token: str
    content: Content


@dataclass(frozen=True)
class Renew:
    """A worker moves its lease's end."""

    token: str
    until: float


class Returned(StrEnum):
    """Why a lease is given back with no outcome. None of these counts as a crash."""

    UNUSED = "unused"  # the handler was never called
    SHUT_DOWN = "shut down"  # its worker was stopped, which spends no attempt
    LOST = "lost"  # its delivery could not reach the ledger, which spends one


@dataclass(frozen=True)
class GiveBack:
    token: str
    why: Returned


# The verdicts, which record how an attempt ended. Only the holder of the lease may give one.


@dataclass(frozen=True)
class Verdict:
    token: str


@dataclass(frozen=True)
class Succeed(Verdict):
    result: JsonText = None
    integrity: str | None = None
    outputs: JsonText = None
    in_turn: bool = False
    code_version: str | None = None
    manifest: str | None = None


@dataclass(frozen=True)
class Decline(Verdict):
    """The consumer does not take its type, or the handler raised `Skip`."""

    reason: Reason | None = None
    detail: str | None = None
    in_turn: bool = False


@dataclass(frozen=True)
class Retry(Verdict):
    reason: Reason
    detail: str | None
    until: float
    called: bool  # the handler was
    turn: RateSlot | None = None


@dataclass(frozen=True)
class Pause:
    """What a handler that raised `Later` leaves for its next call."""

    note: JsonText  # None keeps the last one
    written: JsonText
    wakes_seen: int
    answers_seen: int
    manifest: str | None = None


@dataclass(frozen=True)
class Defer(Verdict):
    reason: Reason
    detail: str | None
    until: float
    called: bool
    pause: Pause | None = None
    turn: RateSlot | None = None


@dataclass(frozen=True)
class Doom(Verdict):
    """Settles a death, before anyone is told of it."""

    reason: Reason
    detail: str | None
    in_turn: bool = False


@dataclass(frozen=True)
class RetryLetter(Verdict):
    until: float


@dataclass(frozen=True)
class Bury(Verdict):
    """Its letter has been sent."""


# What others do to a row, with no lease.


class Cause(StrEnum):
    """Why a row starts again."""

    REPLAY = "replay"
    TAG = "tag"  # its type has been corrected
    REDRIVE = "redrive"
    ORDER = "order"  # an older version has had effects since it began
    NEW_INPUTS = "new inputs"  # an upstream has committed since it began
    OTHER_BYTES = "other bytes"  # another upload has taken over the version id `null`
    CURRENT_AGAIN = "current again"  # it was passed over, and an undelete or a rollback undid that
    CHANGED = "changed"  # a mirrored key holds something else
    DOUBT = "doubt"  # a mirror's store may no longer hold what the row says


@dataclass(frozen=True)
class Restart:
    cause: Cause
    shown: Row
    inputs: Inputs = field(default_factory=dict)  # the new ones
    stamp: str | None = None  # of the other bytes
    even_if_deleted: bool = False
    content: Content | None = None  # the new one


@dataclass(frozen=True)
class Supersede:
    """Under "latest", ends a version that a newer one has replaced, or whose key is deleted."""

    reason: Reason
    shown: Row


@dataclass(frozen=True)
class Discard:
    reason: str
    shown: Row
    content: Content | None = None  # what a mirrored key held then


@dataclass(frozen=True)
class Erase:
    at: int
    stranded: JsonText = None
    together_with: frozenset[str] = frozenset()  # the key's other versions that are being erased
    contents: tuple[Content, ...] = ()  # those versions as a listing shows them, for a mirror


@dataclass(frozen=True)
class TakeOver:
    """An older version that had effects out of turn leaves it to this one to restore the order."""

    at: int


# The notes. They change no phase, and do not count as an update.


@dataclass(frozen=True)
class Note:
    pass


@dataclass(frozen=True)
class Owe(Note):
    """Puts the version on record, before its check is sent."""


@dataclass(frozen=True)
class Queue(Note):
    """Puts the version on record, with the version that is ahead of it."""

    ahead: str


@dataclass(frozen=True)
class Follow(Note):
    follower: Follower


@dataclass(frozen=True)
class ForgetUnnamed(Note):
    """Every version that may have been waiting for it, unnamed, has been sent a check."""


@dataclass(frozen=True)
class NoteHop(Note):
    """A wait's check with this number has been sent, so those with a lower one are spare."""

    hop: int
    shown: Row


@dataclass(frozen=True)
class ForgetCalls(Note):
    """Its handler's calls no longer matter, because the newest version will run after them."""

    shown: Row


@dataclass(frozen=True)
class Move(Note):
    """A mirrored key holds the same as before, in another version."""

    content: Content
    shown: Row


@dataclass(frozen=True)
class Doubt(Note):
    """A mirror's handler has run, and then found that this lease was no longer its own."""

    token: str | None  # None for a file, when the lease was one of its parts'
    name: str | None = None  # of a part, whose row may have forgotten it


@dataclass(frozen=True)
class Stir(Note):
    """Puts a folder on record, with the time of an event under it."""

    at: float


@dataclass(frozen=True)
class Gather(Note):
    """What a folder waits for now, or that it waits no more."""

    gathering: Gathering | None
    shown: Row
    thinned_for: int = 0


@dataclass(frozen=True)
class Planned(Note):
    """The holder of a file's lease notes how far its plan has got."""

    token: str
    plan: Plan | None


@dataclass(frozen=True)
class Record(Note):
    """Writes a page of a plan, as the result of a row of its own."""

    text: str
    expires_at: int


@dataclass(frozen=True)
class Expect(Note):
    """A reminder has been sent."""

    reminder: Reminder


@dataclass(frozen=True)
class Arrive(Note):
    """That reminder is about to look, so no check may be dropped on its account any more."""

    number: int


@dataclass(frozen=True)
class Keep(Note):
    """Puts unfinished work on record, for good."""

    owed: bool = False
    repaired_at: float = 0


@dataclass(frozen=True)
class Seal(Note):
    """The sweep is about to delete the payload."""

    until: float
    shown: Row


@dataclass(frozen=True)
class Unseal(Note):
    until: float  # of the seal, since another sweep may be relying on a later one


@dataclass(frozen=True)
class SetExpiry(Note):
    at: int | None  # None keeps the row for good
    shown: Row


@dataclass(frozen=True)
class SetUploaded(Note):
    """Dates a version that no delivery has leased."""

    uploaded: str


OfTheLease = Lease | Retarget | Renew | GiveBack | Verdict
Change = OfTheLease | Restart | Supersede | Discard | Erase | TakeOver
Event = Change | Note
