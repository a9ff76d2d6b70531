"""What a ledger knows of one version: its phase, its present run, its last commit and its place.

A mirror's row stands for a key instead, and holds its content in place of a place.

These are only values. `machine.step` changes them, and `codec` stores them.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

from claimcheck.ledger.content import Content, Erasure
from claimcheck.model.checks import BELOW_A_FILE, Check, Identity
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.states import ENDED, FINAL, Reason, State

FORMAT = 2  # a row of format 1 differs only in its idempotency key
UNLISTED = {"": ""}  # stands for more outputs than a row can list
MAX_DEPTH = 200  # of a result. Copying or printing one takes a few of Python's 1,000 frames a level

# A value that may be large or private is held as its JSON text, and parsed only on request.
JsonText = str | None
UNREAD = "<unread>"  # such a value, in a row that was read without them


# The phases. Each holds only what it needs.


@dataclass(frozen=True)
class Pending:
    """It has not been leased yet, or has been restarted."""

    state: ClassVar[State] = State.PENDING


@dataclass(frozen=True)
class Running:
    """The delivery with this token holds the lease, or died holding it."""

    token: str
    until: float
    state: ClassVar[State] = State.RUNNING


@dataclass(frozen=True)
class Backoff:
    """Its check will come back by itself. No lease is given before `until`."""

    until: float
    reason: str
    detail: str | None = None
    state: ClassVar[State] = State.RETRYING


@dataclass(frozen=True)
class Deferred:
    """It waits, and spends no attempt. Under a rate, `until` is a moment before `due_at`."""

    until: float
    due_at: float
    reason: str
    detail: str | None = None
    state: ClassVar[State] = State.DEFERRED


@dataclass(frozen=True)
class Dying:
    """Its death is settled, and only its letter is still to be sent.

    With a token, a delivery is sending it under a lease. Without, `until` is the next try's time.
    """

    reason: str
    detail: str | None
    tries: int = 1
    token: str | None = None
    until: float = 0

    @property
    def state(self) -> State:
        return State.RUNNING if self.token else State.RETRYING


@dataclass(frozen=True)
class Dead:
    reason: str
    detail: str | None = None
    state: ClassVar[State] = State.DEAD


@dataclass(frozen=True)
class Done:
    state: ClassVar[State] = State.DONE


@dataclass(frozen=True)
class Skipped:
    reason: str | None = None  # None for a type that the consumer does not take
    detail: str | None = None
    state: ClassVar[State] = State.SKIPPED


@dataclass(frozen=True)
class Discarded:
    reason: str | None = None
    detail: str | None = None
    state: ClassVar[State] = State.DISCARDED


@dataclass(frozen=True)
class Erased:
    state: ClassVar[State] = State.ERASED


Phase = Pending | Running | Backoff | Deferred | Dying | Dead | Done | Skipped | Discarded | Erased


@dataclass(frozen=True)
class Input:
    """One upstream's commit, as a step read it."""

    commits: int
    first_at: int = 0  # tells its commits from those of an earlier ledger. 0 if it is not known

    def is_after(self, other: "Input") -> bool:
        if self.first_at and other.first_at and self.first_at != other.first_at:
            return self.first_at > other.first_at
        return self.commits > other.commits


Inputs = Mapping[str, Input]  # by the upstream's name


@dataclass(frozen=True)
class RateSlot:
    """When a claim may next ask its rate for a start."""

    at: float
    rate: str  # the consumer's rate at the time. A turn is void under any other


@dataclass(frozen=True)
class Plan:
    """One go at a file's parts. Its entries, the parts that must run, are in rows of their own."""

    id: str
    began: int
    width: int  # how many parts are in flight. Entry i sends entry i + width
    total: int  # of the file's parts, with those that need not run
    code_version: str | None = None
    planned_to: str | None = ""  # the id of the last part that was compared. None once all are
    size: int = 0  # of its entries
    kept_done: int = 0  # the parts that need not run, by how they ended before
    kept_skipped: int = 0
    cursor: int = 0  # every entry before it has ended
    skipped: int = 0  # among those
    dead: int = 0
    moved_at: int = 0  # when the cursor last moved, or checks were last sent

    @property
    def all_skipped(self) -> int:
        return self.kept_skipped + self.skipped


@dataclass(frozen=True)
class Gathering:
    """A folder's wait for its marker or its members. It lies beside the phase, which it leaves."""

    since: int
    watched: tuple[Identity, ...] = ()  # unfinished members, which it polls in place of a listing
    needs_new_marker: bool = False


@dataclass(frozen=True)
class Run:
    """One go at a version, through all its attempts and waits. A new run resets every field."""

    number: int = 1
    inputs: Inputs = field(default_factory=dict)
    attempts: int = 0  # as `status` shows them
    failures: int = 0  # spent of `max_attempts`
    throttles: int = 0  # since its last `Later`. Each doubles the next one's wait
    open_leases: int = 0  # taken since the last outcome. All but the present one were crashes
    even_if_deleted: bool = False  # a person asked for it, knowing that its key is deleted
    paused: bool = False  # its handler has raised `Later`
    note: JsonText = None  # from that `Later`
    written: JsonText = None  # its outputs up to that `Later`
    written_manifest: str | None = None  # in their place, if they were too many
    answer: JsonText = None
    wakes: int = 0  # with an answer or without
    answers: int = 0
    wakes_seen: int = 0  # each count, as the handler saw it before its last `Later`
    answers_seen: int = 0
    waited: float = 0  # seconds spent of `max_wait_days`, the whole of a present wait included
    turn: RateSlot | None = None
    hop: int = 0  # a check with at least this number is in the queue for its present wait
    # Only a mirror's run has these two.
    id: str | None = None  # random, from its first lease
    in_doubt: bool = False  # a handler that had lost its lease may have written after it began
    replayed: bool = False  # a person asked for a folder as it is
    plan: Plan | None = None  # of a file whose parts do its work


@dataclass(frozen=True)
class Commit:
    """The last result. It stands until the next one replaces it, whatever the phase."""

    number: int
    first_at: int = 0  # when the row's first commit was made
    inputs: Inputs = field(default_factory=dict)
    result: JsonText = None
    integrity: str | None = None
    outputs: JsonText = None  # version ids by name. None if they were too many, or not recorded
    code_version: str | None = None  # of the code that made it
    run_id: str | None = None  # of a mirror's run, whose outputs are under it
    content: Content | None = None  # that a mirror's run was on
    # Names its outputs if they were too many. This is its version id, their count, and a digest of
    # their version ids.
    manifest: str | None = None

    @property
    def deletion(self) -> bool:
        """Whether the handler removed a mirrored key from its store."""
        return self.content is not None and self.content.deleted


@dataclass(frozen=True)
class Reminder:
    """The last delayed check that was sent so that a mirror's other checks could be dropped."""

    number: int = 0
    due_at: float = 0  # 0 once it has arrived


@dataclass(frozen=True)
class Follower:
    """A newer version that comes next after a row, with enough to make its check."""

    version_id: str
    size: int
    uploaded: int


NOBODY = ""  # is ahead of a version that has had its turn


@dataclass(frozen=True)
class Place:
    """What a version knows of the other versions of its key."""

    ahead: str | None = None  # the version that it is queued behind. None if it took no turn
    followers: tuple[Follower, ...] = ()
    unnamed_followers: bool = False  # there may be more, which only a search can find
    in_turn: bool = False  # when it ended, no newer version had begun
    calls: int = 0  # leases under which its handler may have had effects that are out of order


@dataclass(frozen=True)
class Row:
    """With only its identity, it stands for a version that the table has no item for."""

    key: str
    version_id: str
    phase: Phase = Pending()
    run: Run = Run()
    commit: Commit | None = None
    place: Place = Place()
    recorded_by: str | None = None  # the lease that wrote this phase, so that it knows its write
    fenced_until: float = 0  # a handler that has lost its lease may still be running until then
    deaths: int = 0
    failing_since: int = 0  # when its key began to fail or be throttled, if it has not got on since
    reopened_at: float = 0  # when it was last started again
    stamp: str | None = None  # which upload the row of a `null` version is for
    uploaded: str | None = None  # the payload's `Check.order`
    stranded: JsonText = None  # of an erased row, the outputs that the eraser could not reach
    owed: bool = False  # the consumer is to finish it, whatever its coverage becomes
    kept: bool = False  # the sweep has found it unfinished
    repaired_at: float = 0  # when a sweep first sent its check, if nothing has come of that
    sealed_until: float = 0  # till then the sweep may delete the payload, so it cannot start again
    updated_at: int | None = None  # None until a delivery or an operator has given it a phase
    expires_at: int | None = None
    format: int = FORMAT
    # Only a mirror's row has these four.
    content: Content | None = None  # what its present run is on
    mirrored: bool = False  # a handler may have put the key into its store, at some time
    reminder: Reminder = Reminder()
    erasure: Erasure | None = None
    # Only a folder's has these four.
    ended_on: Content | None = None  # the last complete set on which a run ended
    gathering: Gathering | None = None
    stirred_at: float = 0  # about when its last event came
    thinned_for: int = 0  # when the newest marker was uploaded whose files were seen to expire
    # A file whose parts do its work has these two, and a part has a name.
    has_parts_out: bool = False  # it has planned parts, and not seen them all end
    replays: int = 0  # in a mirror, where a replay has to make unchanged parts due
    name: str | None = None
    # The item that it was read from, or None if there was none. Only the codec looks inside.
    item: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def identity(self) -> Identity:
        return self.key, self.version_id

    @property
    def state(self) -> State:
        """Its own. What a user sees also depends on other rows: see `judge.position`."""
        return self.phase.state

    @property
    def reason(self) -> str | None:
        return getattr(self.phase, "reason", Reason.UNFINISHED if self.kept else None)

    @property
    def detail(self) -> str | None:
        return getattr(self.phase, "detail", None)

    @property
    def final(self) -> bool:
        return self.state in FINAL

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def is_throttled(self) -> bool:
        return isinstance(self.phase, Deferred) and self.phase.reason == Reason.THROTTLED

    @property
    def is_unreadable(self) -> bool:
        """Its item is not one that any release wrote. It counts as dead, and has no letter."""
        return isinstance(self.phase, Dead) and self.phase.reason == Reason.UNREADABLE_ROW

    @property
    def is_being_erased(self) -> bool:
        return self.erasure is not None and self.erasure.pending

    @property
    def is_below_a_file(self) -> bool:
        """Whether it is a part's row, or a page of a plan."""
        return self.version_id.startswith(BELOW_A_FILE)

    @property
    def is_forgotten(self) -> bool:
        """For a part that has been removed from a mirror's store, or erased."""
        is_removed = isinstance(self.phase, Done) and self.commit and self.commit.deletion
        return bool(self.is_below_a_file and is_removed and not self.run.in_doubt)

    @property
    def generation(self) -> str:
        """Starts a mirror's run ids. An erasure goes by it, to spare a later upload's outputs."""
        return f"{self.version_id}-{self.erasure.at if self.erasure else 0}"

    @property
    def run_folder(self) -> str:
        """Where its present run writes outputs, under its key's prefix."""
        return self.run.id or self.version_id

    @property
    def commit_folder(self) -> str:
        return (self.commit and self.commit.run_id) or self.version_id

    @property
    def on_record(self) -> bool:
        """Whether someone has taken the version on, so that it is owed."""
        return self.updated_at is not None or self.owed or self.place.unnamed_followers

    @property
    def exists(self) -> bool:
        """Whether it is on record, or the sweep has kept it. An item may hold only a date."""
        return self.on_record or self.kept

    @property
    def lease(self) -> Running | Dying | None:
        """The phase, if a delivery holds the lease or died holding it."""
        phase = self.phase
        return phase if isinstance(phase, Running | Dying) and phase.token else None

    def is_leased_to(self, token: str) -> bool:
        return self.lease is not None and self.lease.token == token

    @property
    def handler_until(self) -> float:
        """Until when a handler may be running it."""
        return self.lease.until if self.lease else self.fenced_until

    def held_until(self, config: ConsumerConfig) -> float:
        """Until when nobody may lease it: a handler may be running, or it is not yet due."""
        match self.phase:
            case Deferred(reason=Reason.LATER | Reason.PARTS) if (
                self.run.wakes > self.run.wakes_seen
            ):
                return 0
            case Deferred(reason=Reason.RATE_LIMITED) if not self.turn_under(config):
                return 0
            case Backoff(until=until) | Deferred(until=until) | Dying(until=until):
                return until
        return self.handler_until

    def turn_under(self, config: ConsumerConfig) -> float:
        turn = self.run.turn
        return turn.at if turn and turn.rate == config.rate else 0

    def is_unchanged_since(self, shown: "Row") -> bool:
        """Whether its work stands where someone saw it. Notes and answers do not count."""

        def work(row: Row) -> tuple[object, ...]:
            counts = row.run.number, row.commits, row.deaths, row.place.calls
            return row.phase, row.reopened_at, row.updated_at, *counts

        return work(self) == work(shown)

    @property
    def started_again(self) -> bool:
        return bool(self.reopened_at or self.deaths or self.run.number > 1)

    @property
    def had_its_turn(self) -> bool:
        """Whether every older version had ended when it began. A row that is done counts too."""
        return self.place.ahead == NOBODY or isinstance(self.phase, Done)

    @property
    def was_passed_over(self) -> bool:
        """Under "latest", because it was not its key's current version."""
        return isinstance(self.phase, Skipped) and self.reason in (
            Reason.SUPERSEDED,
            Reason.DELETED,
        )

    @property
    def resumes(self) -> bool:
        """Whether its handler's next call would go on from a `Later`, and not begin again."""
        return self.run.paused and not (self.final or isinstance(self.phase, Running))

    @property
    def inputs(self) -> Inputs:
        return self.commit.inputs if self.commit and self.state == State.DONE else self.run.inputs

    @property
    def commits(self) -> int:
        return self.commit.number if self.commit else 0

    @property
    def attempts(self) -> int:
        """With those that crashed, and one that is under way."""
        return max(self.run.attempts, self.run.failures + self.run.open_leases)

    @property
    def code_version(self) -> str | None:
        return self.commit.code_version if self.commit else None

    @property
    def integrity(self) -> str | None:
        return self.commit.integrity if self.commit else None

    @property
    def result(self) -> Any:
        """One that is too deep to handle is given whole, as its JSON text."""
        text = self.commit.result if self.commit else None
        with suppress(RecursionError):
            if not _is_too_deep(result := _parsed(text)):
                return result
        return text

    @property
    def outputs(self) -> dict[str, str] | None:
        """Their version ids, by name."""
        return None if (listed := self.listed_outputs) is None else _version_ids(listed)

    @property
    def listed_outputs(self) -> dict[str, str] | None:
        """As they are stored. In a mirror, a digest of the bytes follows each version id."""
        listed: dict[str, str] | None = _parsed(self.commit.outputs if self.commit else None)
        return listed

    @property
    def note(self) -> Any:
        return _parsed(self.run.note)

    @property
    def unseen_answer(self) -> Any:
        return _parsed(self.run.answer) if self.run.answers > self.run.answers_seen else None

    @property
    def written(self) -> dict[str, str]:
        return _parsed(self.run.written) or {}

    @property
    def all_outputs(self) -> list[tuple[str, str]]:
        """Its commit's and its present run's. A commit of format 1 may not say that it had any."""
        if isinstance(self.phase, Erased):
            return list((_parsed(self.stranded) or {}).items())
        unlisted = self.commit and self.format > 1 and self.outputs is None
        return [
            *(UNLISTED if unlisted else self.outputs or {}).items(),
            *_version_ids(self.written).items(),
        ]

    def idempotency_scope(self, config: ConsumerConfig, check: Check) -> list[str]:
        """A row of format 1 may have been run with the key that all consumers shared.

        Each run of a mirror has its own, or an API would drop the second A of A, B and A.
        """
        if self.run.id:
            return [config.service, self.run.id]
        return [config.service, check.stamp or ""] if self.format > 1 else []


def _version_ids(outputs: Mapping[str, str]) -> dict[str, str]:
    return {name: str(stored).partition(" ")[0] for name, stored in outputs.items()}


def _parsed(text: JsonText) -> Any:
    """What is not JSON was written by someone else, and is given as the text that it is."""
    try:
        return None if text is None or text == UNREAD else json.loads(text)
    except ValueError:
        return text


def _is_too_deep(result: object) -> bool:
    level = [result]
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, dict | list | tuple)]
        if not nested:
            return False
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    return True
