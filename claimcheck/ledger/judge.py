"""What a version needs from a consumer. There is no I/O here, and no clock.

The delivery loop, the sweep, deletion and every command ask here, and get the same answer.
Other versions of the key come as iterables, which are read only as far as the answer takes.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum
from functools import cached_property
from itertools import takewhile
from typing import Self

from claimcheck.ledger.content import NOTHING, Content
from claimcheck.ledger.events import Cause
from claimcheck.ledger.folders import Census, Lack, deadline
from claimcheck.ledger.row import (
    Dead,
    Deferred,
    Discarded,
    Done,
    Dying,
    Input,
    Inputs,
    Row,
    Skipped,
)
from claimcheck.model.checks import Check
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.progress import Blocker
from claimcheck.model.states import FINAL, Reason, State

MAX_SKEW_SECONDS = 300  # AWS refuses requests from a clock that is much further off
STALLED_SECONDS = 2 * 3600  # longer than the default attempts, so that one bad file is no stall
Obstacles = Mapping[str, State]  # the consumers at the root of why a step cannot run


def always_covered() -> float:
    """A `covered_since` for a row whose work is owed whenever it is asked about."""
    return 0


@dataclass(frozen=True)
class View:
    """All that the judge knows of one version with one consumer.

    The two callables may cost their feeder a call, so they are asked only when it matters.
    """

    config: ConsumerConfig
    check: Check  # dated by its upload
    row: Row
    ancestors: Mapping[str, Row]  # its rows with the consumers before this one
    now: float
    covered_since: Callable[[], float]  # when the consumer's present coverage began
    has_taken_type: Callable[[], bool] = field(default=lambda: True)
    has_check: bool = False  # its check is being delivered, so someone has asked for it
    stored: bool = True  # the bucket holds it
    current: bool = False  # S3 serves it for its key
    deleted: bool = False  # someone has deleted its key
    held: Content | None = None  # what a mirrored key holds now, if the feeder has looked
    census: Census | None = None  # what it found in a folder
    lack: Lack | None = None  # why that folder cannot run as it is

    def with_row(self, row: Row, now: float) -> Self:
        return replace(self, row=row, now=now)

    @cached_property
    def covered(self) -> bool:
        if self.row.is_being_erased:  # the key has to leave the store, whatever is covered now
            return True
        uploaded = self.check.time if self.stored else None
        # `since` only keeps a key from being taken on. A rollback or a delete must still be seen.
        if self.config.follows_content and (
            self.row.on_record or not (self.content or NOTHING).version_id
        ):
            uploaded = None
        return bool(self.config.intake) or self.config.covers(self.check.key, uploaded)

    @property
    def upstreams(self) -> dict[str, Row]:
        return {name: self.ancestors[name] for name in self.config.after}

    @property
    def inputs(self) -> Inputs:
        return {name: _input(row) for name, row in self.upstreams.items()}

    @property
    def content(self) -> Content | None:
        """What a mirror's next run would be on, if that is known."""
        return self._chain.content(self.config.name) if self.config.follows_content else None

    @property
    def is_gathering(self) -> bool:
        """Whether a folder is waiting, or is due to die. One that has died of that stays dead, and
        one that was then given up waits again only after a new event."""
        row = self.row
        if not (self.lack and row.ended) or (row.content and row.content.members):
            return self.lack is not None
        return row.final and row.stirred_at >= (row.updated_at or 0) + 1 and not self.lack.fatal

    @cached_property
    def _chain(self) -> "_Chain":
        return _Chain(self)


# The answers.


@dataclass(frozen=True)
class NotOurs:
    """The consumer does not owe it. If it is covered, a person may still ask for a backfill."""


@dataclass(frozen=True)
class Blocked:
    """A consumer before this one has yet to commit, and its announcement will bring a check."""

    by: Obstacles


@dataclass(frozen=True)
class Runnable:
    """A delivery has work to do now."""

    restart: Cause | None = None  # the row must first start again
    skip: Reason | None = None  # that work is only to skip it


class Hold(Enum):
    LEASE = "a handler may be running it"
    RETRY = "its next attempt is not yet due"
    WAIT = "its wait has not ended"
    TURN = "an older version has not ended"
    CORRECTION = "a newer version is unfinished upstream"
    MEMBERS = "its folder is not complete"


@dataclass(frozen=True)
class Held:
    """It has work to do, but not yet."""

    why: Hold
    until: float = 0  # unless it waits for another version. For a folder, this is its deadline
    by: View | None = None  # that other version


class Trouble(Enum):
    DEAD = "it is a dead letter"
    UNCOVERED = "it was begun, and is no longer covered"
    PAYLOAD_GONE = "its payload has gone"


@dataclass(frozen=True)
class NeedsOperator:
    why: Trouble


@dataclass(frozen=True)
class Finished:
    """With `because_of`, its row has not ended, but those consumers ended with no commit."""

    because_of: Obstacles = field(default_factory=dict)


Need = NotOurs | Blocked | Runnable | Held | NeedsOperator | Finished


def need(view: View, older: Iterable[View] = (), newer: Iterable[View] = ()) -> Need:
    """`older` has the nearest version first, and `newer` the newest."""
    own = _own_need(view)
    if not isinstance(own, Runnable):
        return own
    match view.config.versions:
        case "ordered" if (ahead := predecessor(older)) and is_due(ahead):
            return Held(Hold.TURN, by=ahead)
        case "latest":
            return _under_latest(view, own, older, newer)
    return own


def _own_need(view: View) -> Need:
    """What it would need if it were its key's only version."""
    row, cause = view.row, restart_cause(view)
    if row.lease and row.handler_until > view.now:
        return Held(Hold.LEASE, row.handler_until)
    if view.lack and is_owed(view):
        return _while_incomplete(view, view.lack)
    stays_final = row.final and not cause
    if stays_final and not _follows_upstreams(row):
        return Finished()
    obstacles = view._chain.obstacles(view.config.name)
    withdrawn = {name: state for name, state in obstacles.items() if state in FINAL}
    if obstacles and not withdrawn:
        return Blocked(obstacles)
    # A final row stays as it is when no new run could replace it.
    can_run = view.covered and view.stored and not withdrawn
    if stays_final or (row.final and cause != Cause.OTHER_BYTES and not can_run):
        return Finished()
    if withdrawn:
        return Finished(withdrawn)
    if not view.stored and was_let_go(row):
        return NotOurs()
    if isinstance(row.phase, Dead) and not cause:
        return NeedsOperator(Trouble.DEAD)
    if not view.covered:
        return NeedsOperator(Trouble.UNCOVERED) if row.exists and not row.final else NotOurs()
    if not (view.stored or view.config.intake):
        return NeedsOperator(Trouble.PAYLOAD_GONE)
    if not is_owed(view):
        return NotOurs()
    if row.handler_until > view.now:
        return Held(Hold.LEASE, row.handler_until)
    if not cause and (until := row.held_until(view.config)) > view.now:
        return Held(Hold.WAIT if isinstance(row.phase, Deferred) else Hold.RETRY, until)
    return Runnable(cause)


def _while_incomplete(view: View, lack: Lack) -> Need:
    """It is runnable only to die."""
    row, until = view.row, deadline(view.row, view.config, view.now)
    if not view.is_gathering:
        return Finished() if row.final else NeedsOperator(Trouble.DEAD)
    if row.handler_until > view.now:
        return Held(Hold.LEASE, row.handler_until)
    if not lack.fatal and view.now < until:
        return Held(Hold.MEMBERS, until)
    cause = Cause.CHANGED if row.ended else restart_cause(view)
    if not cause and (due := row.held_until(view.config)) > view.now:
        return Held(Hold.RETRY, due)
    return Runnable(cause)


def is_owed(view: View) -> bool:
    """Whether the version is the consumer's to finish, with nobody asking.

    It is not if its check was sent before the present coverage began, or its row may have expired.
    """
    if not view.covered:
        return False
    if view.has_check or view.row.on_record:
        return True
    commits = (row.updated_at or 0 for row in view.upstreams.values() if row.state == State.DONE)
    sent_at = max([view.check.time.timestamp(), *commits])
    if (life := view.config.row_life_seconds) and view.now - sent_at > life:
        return False
    return sent_at + 1 > view.covered_since()  # both kinds of time are rounded down to the second


def was_let_go(row: Row) -> bool:
    """For a version that has gone: whether the sweep deleted it, having found nothing owed."""
    return row.sealed_until > (row.updated_at or 0)


def restart_cause(view: View) -> Cause | None:
    """Why the row no longer speaks for the version, if it does not."""
    return view._chain.restart_cause(view.config.name)


# Chains.


def is_ready(view: View) -> bool:
    """Whether a new run would find all its inputs there, and belonging together."""
    return not view._chain.obstacles_among(view.config.after, view.config.name)


def as_a_member(view: View, name: str) -> Blocker:
    """How a file stands with a folder's upstreams. The view is by the folder's `of_members`."""
    obstacles = view._chain.obstacles_among(view.config.after, view.config.name)
    is_left_out = {State.SKIPPED, State.ERASED} & set(obstacles.values())
    if is_left_out or (not obstacles and view.content and view.content.deleted):
        return Blocker(name, State.SKIPPED)
    if not obstacles:
        return Blocker(name, State.DONE)
    ended = (x for x, state in obstacles.items() if state in (State.DEAD, State.DISCARDED))
    upstream = next(ended, next(iter(obstacles)))
    row, state = view.ancestors[upstream], obstacles[upstream]
    if state != row.state or row.reason == Reason.PARTS:
        return Blocker(
            name, State.RUNNING if state == row.state else state, detail=f"in {upstream}"
        )
    return Blocker(
        name, state, row.reason, f"in {upstream}" + (f": {row.detail}" if row.detail else "")
    )


def has_moved(view: View) -> bool:
    """Whether a mirrored key holds what its row says, but in another version.

    A step needs no such note, since it reads the version that its first ancestors stand on.
    """
    row, content = view.row, view.content
    if (
        view.config.after
        or view.lack
        or not (content and row.content)
        or row.lease
        or restart_cause(view)
    ):
        return False
    return content != row.content


class _Chain:
    """One version's rows with a consumer and with all its ancestors, by name."""

    def __init__(self, view: View) -> None:
        config = view.config
        # Becoming current again restarts nothing for a version that is no longer covered.
        self._check = view.check
        self._current = not config.follows_content and view.current and view.covered
        self._mirrors, self._held = config.follows_content, view.held
        self._rows = {config.name: view.row, **view.ancestors}
        self._after = {config.name: tuple(config.after)}
        self._after |= {name: each.after for name, each in config.ancestors.items()}
        self._modes = {config.name: config.versions}
        self._modes |= {name: each.versions for name, each in config.ancestors.items()}
        self._obstacles: dict[str, Obstacles] = {}

    def restart_cause(self, name: str) -> Cause | None:
        row = self._rows[name]
        if row.is_unreadable:  # it may be done, so only a person may run it again
            return None
        if self._mirrors:
            return self._cause_in_a_mirror(name)
        if _is_for_other_bytes(row, self._check):
            return Cause.OTHER_BYTES
        if row.was_passed_over and self._current and self._modes[name] == "latest":
            return Cause.CURRENT_AGAIN
        if row.final and not _follows_upstreams(row):
            return None
        return Cause.NEW_INPUTS if self._is_behind(name) else None

    def _is_behind(self, name: str) -> bool:
        return any(_is_behind(self._rows[name], x, self._rows[x]) for x in self._after[name])

    def _cause_in_a_mirror(self, name: str) -> Cause | None:
        """Only a row that is done speaks for the store. Any other runs, whatever the key holds."""
        row, content = self._rows[name], self.content(name)
        gave_up = isinstance(row.phase, Dying | Dead | Discarded)
        if self._is_behind(name):  # even while it is being erased, or its lease would be refused
            return Cause.NEW_INPUTS
        if content and row.content and not content.is_unchanged_from(row.content):
            return Cause.CHANGED
        # Even the same bytes are a new chance, since the last version may have been unreadable.
        if content and gave_up and not (row.content and content.is_same_upload(row.content)):
            return Cause.CHANGED
        return Cause.DOUBT if row.run.in_doubt and not gave_up else None

    def content(self, name: str) -> Content | None:
        """For a step, it is what the first consumers of its chain stand on."""
        row, held = self._rows[name], self._held
        if row.is_being_erased:
            return NOTHING
        if self._after[name]:
            held = _agreed([self._rows[each] for each in self._roots(self._after[name])])
        # A deploy that changes `types` reopens no finished work. A replay does.
        elif held and row.final and row.content and held.is_same_upload(row.content):
            held = replace(held, taken=row.content.taken) if held.tags == row.content.tags else held
        # An erasure that was interrupted may have reached an upstream, and not yet this row.
        erasures = filter(None, (self._rows[each].erasure for each in self._with_ancestors([name])))
        return NOTHING if held and any(erasure.covers(held) for erasure in erasures) else held

    def _with_ancestors(self, names: Iterable[str]) -> list[str]:
        found = list(names)
        for name in found:  # which grows as ancestors are found
            found += [each for each in self._after[name] if each not in found]
        return found

    def _roots(self, names: Iterable[str]) -> list[str]:
        return [name for name in self._with_ancestors(names) if not self._after[name]]

    def obstacles(self, name: str) -> Obstacles:
        """What keeps that consumer from running, or will make it run again."""
        if self._rows[name].is_being_erased:  # which must not wait for a dead upstream
            return {}
        if name not in self._obstacles:
            row, upstreams = self._rows[name], self._after[name]
            # Finished work does not depend on an upstream that was added since, or has expired.
            if _follows_upstreams(row) and not self.restart_cause(name):
                upstreams = tuple(x for x in upstreams if x in row.inputs and self._rows[x].exists)
            # A death outlasts its upstreams' rows, and must keep its letter when they have gone.
            elif isinstance(row.phase, Dead) and not self.restart_cause(name):
                upstreams = tuple(x for x in upstreams if self._rows[x].exists)
            self._obstacles[name] = self.obstacles_among(upstreams, name)
        return self._obstacles[name]

    def obstacles_among(self, upstreams: Collection[str], step: str) -> Obstacles:
        found: dict[str, State] = {}
        for name in upstreams:
            found |= self._obstacles_through(name)
        if not (self._mirrors and upstreams and set(found.values()) <= {State.SKIPPED}):
            return found
        roots = self._roots(upstreams)
        agreed = _agreed([self._rows[each] for each in roots])
        if found:  # an upstream that was added since may skip a key that the step has to remove
            return {} if agreed and agreed.deleted and self._rows[step].mirrored else found
        # Two mirrors of one key hear of a change at different times.
        return {} if agreed else dict.fromkeys(roots, State.PENDING)

    def _obstacles_through(self, upstream: str) -> Obstacles:
        """Even an upstream that is done is no input while one of its own is about to change."""
        row, cause = self._rows[upstream], self.restart_cause(upstream)
        own = {upstream: State.PENDING if cause else row.state}
        if row.final and not cause and not _follows_upstreams(row):
            return own
        return self.obstacles(upstream) or ({} if own[upstream] == State.DONE else own)


def _agreed(roots: list[Row]) -> Content | None:
    """The content that all of them are done with, if there is one."""
    through = [row for row in roots if isinstance(row.phase, Done | Skipped)]
    contents = [row.content for row in through if row.content]
    if len(contents) < len(roots):
        return None
    is_the_same = len({_what_was_seen(each) for each in contents}) == 1
    if not (is_the_same or all(each.deleted for each in contents)):
        return None
    return max(contents, key=lambda each: (each.deleted, each.uploaded))


def _what_was_seen(content: Content) -> tuple[object, ...]:
    """Two consumers of one folder may cover different members, so they agree by its marker."""
    return (content.digest,) if content.members else (content.digest, content.tags)


def _input(upstream: Row) -> Input:
    return Input(upstream.commits, upstream.commit.first_at if upstream.commit else 0)


def _follows_upstreams(row: Row) -> bool:
    """Whether it ended because of what its inputs were, so that new ones restart it."""
    match row.phase:
        case Done() | Skipped(reason=None | Reason.BY_HANDLER):
            return True
    return False


def _is_behind(row: Row, name: str, upstream: Row) -> bool:
    """Whether that upstream has committed since the row's run began."""
    changed_at, latest = row.updated_at or 0, _input(upstream)
    if (seen := row.inputs.get(name)) is None:
        # An added upstream repeats no finished work. Its commit is a new chance for dead work.
        is_news = isinstance(upstream.phase, Done) and (upstream.updated_at or 0) > changed_at
        return isinstance(row.phase, Dead) and is_news
    # Inputs were once stored with no dates, and then only a first commit after them is news.
    new_ledger = not seen.first_at and latest.first_at > changed_at + MAX_SKEW_SECONDS
    return new_ledger or latest.is_after(seen)


def _is_for_other_bytes(row: Row, check: Check) -> bool:
    """Whether another upload has taken over the version id `null` since the row's."""
    if not check.stamp:
        return False
    if row.stamp:
        return row.stamp != check.stamp
    return row.ended and check.time.timestamp() > (row.updated_at or 0)


# The order of a key's versions.


def is_due(view: View) -> bool:
    """Whether it will run with nobody's help, now or later."""
    return isinstance(_own_need(view), Runnable | Held)


def predecessor(older: Iterable[View]) -> View | None:
    """Under "ordered", the version that this one comes after, and waits for if that is due.

    One that ended in its turn speaks for all that are older still. Any other is passed over.
    """
    return next((x for x in older if (x.row.ended and x.row.had_its_turn) or is_due(x)), None)


def in_the_way(older: Iterable[View]) -> Iterator[View]:
    """Under "latest", the versions that this one must end before it runs."""
    for each in older:
        row = each.row
        if not row.final and (row.exists or is_ready(each)) and is_owed(each):
            yield each
        if row.had_its_turn:
            return


def _under_latest(view: View, own: Runnable, older: Iterable[View], newer: Iterable[View]) -> Need:
    def rivals(others: Iterable[View]) -> Iterator[View]:
        """A version of a type that the consumer does not take has no rivals."""
        return takewhile(lambda other: view.has_taken_type(), others)

    newest = next(filter(may_replace, rivals(newer)), None)
    if newest and (is_ready(newest) or newest.row.commit):
        return replace(own, skip=Reason.SUPERSEDED)
    if view.deleted and not view.row.run.even_if_deleted:
        return replace(own, skip=Reason.DELETED)
    for each in in_the_way(rivals(older)):
        if each.row.handler_until > view.now:
            return Held(Hold.TURN, by=each)
    return Held(Hold.CORRECTION, by=newest) if newest else own


def may_replace(newer: View) -> bool:
    """Whether it is the consumer's to run, or will be if its upstreams commit."""
    if is_ready(newer) or newer.row.commit:
        return is_owed(newer) and newer.has_taken_type()
    if not isinstance(blocked := _own_need(newer), Blocked):
        return False
    # In a backfill, the step owes nothing yet. The commits that its upstreams owe will change that.
    is_coming = newer.covered and all(newer.ancestors[name].on_record for name in blocked.by)
    return is_coming or is_owed(newer)


def trouble_left_by(older: Row, uploaded: float) -> int:
    """The `failing_since` that a version takes over, so that overwrites do not hide a stall.

    A version that had ended before this one was uploaded is old news.
    """
    return 0 if older.ended and (older.updated_at or 0) < uploaded else older.failing_since


def has_begun(row: Row) -> bool:
    return bool(row.had_its_turn or row.commit or row.place.calls)


def has_held_its_place(row: Row, config: ConsumerConfig) -> bool:
    """Whether it has been due ever since it took its turn, so that newer versions waited for it."""
    return (
        config.versions == "ordered" and row.had_its_turn and not (row.started_again or row.ended)
    )


def vouches_for(ahead: View | None, row: Row) -> bool:
    """Whether the version before this one shows that no newer version has gone past it.

    Any that did would have come after that version too, and have written its id there.
    """
    if ahead is None or not ahead.row.ended:
        return False
    place = ahead.row.place
    others = [each for each in place.followers if each.version_id != row.version_id]
    return place.in_turn and not (others or place.unnamed_followers)


class Obsolete(StrEnum):
    DELETED = "its key has been deleted"
    OVERTAKEN = "a newer version has run"


def obsolete(
    newest_first: Iterable[View], sent_back: Callable[[View], bool] = lambda view: False
) -> Iterator[tuple[View, Obsolete]]:
    """Those of a key's versions that run only if a person asks for them.

    A newer version that is being `sent_back` too will run again afterwards, so it does not count.
    """
    overtaken = False
    for each in newest_first:
        if each.deleted or overtaken:
            yield each, Obsolete.DELETED if each.deleted else Obsolete.OVERTAKEN
        elif each.config.keeps_order:
            overtaken = has_run(each.row) and not sent_back(each)


_AFTER_A_CALL = (
    *(Reason.REJECTED, Reason.RETRIES_EXHAUSTED, Reason.CRASHED, Reason.WAIT_EXPIRED),
    *(Reason.FAILED, Reason.LATER, Reason.THROTTLED, Reason.PARTS_FAILED, Reason.PARTS),
)


def has_run(row: Row) -> bool:
    gave_up = isinstance(row.phase, Dying | Dead | Discarded) and row.reason in _AFTER_A_CALL
    return bool(row.commit or row.place.calls or gave_up)


# What follows from a need.


@dataclass(frozen=True)
class Position:
    """A need, as users see it."""

    state: State
    behind: bool = False  # it has ended, and is to run again on its upstreams' newer commits
    because_of: Obstacles = field(default_factory=dict)
    waits_for: View | None = None


def position(view: View, need: Need) -> Position:
    row, cause = view.row, restart_cause(view)
    behind = cause == Cause.NEW_INPUTS and row.ended
    # A step that is behind still shows as done. Any other row that is to start again is pending.
    state = State.PENDING if cause and not (behind and row.final) and not row.lease else row.state
    match need:
        case Finished(because_of):
            return Position(State.SKIPPED if because_of else row.state, because_of=because_of)
        case Blocked(by):
            return Position(State.WAITING, because_of=by)
        case NotOurs() if not view.stored:  # the sweep let it go, since it was never going to run
            return Position(State.SKIPPED)
        case Held(by=View() as other):
            return Position(State.WAITING, behind, waits_for=other)
        case Held(Hold.MEMBERS):
            return Position(State.WAITING)
    if state == State.DEFERRED and row.reason == Reason.PARTS:
        return Position(State.RUNNING)
    return Position(state, behind)


def is_settled(view: View, need: Need, as_seen_by: Callable[[View, str], View]) -> bool:
    """Whether nothing more will happen to it without an operator.

    `as_seen_by` gives the same version's view for a consumer before this one.
    """
    match need:
        case Blocked(by):
            roots = (as_seen_by(view, name) for name in by)
            stuck = (is_settled(each, _own_need(each), as_seen_by) for each in roots)
            return not view.stored or any(stuck)
        case Held(Hold.CORRECTION, by=View() as newer):
            return is_settled(newer, _own_need(newer), as_seen_by)
        case Held(Hold.MEMBERS) if view.census:
            return any(each.needs_operator for each in view.census.blocked_by)
        case NotOurs():  # a stage that has not dated its coverage cannot tell what is owed
            return view.covered_since() < math.inf or not view.covered
        case NeedsOperator():  # a row that awaits its next attempt still has a check
            return view.row.held_until(view.config) <= view.now
    return isinstance(need, Finished)


def is_open(view: View, need: Need) -> bool:
    """Whether it has work to do, if only as a backfill. For a blocked step, its upstream has."""
    if isinstance(need, NotOurs):
        return view.covered and view.stored
    return not isinstance(need, Finished | Blocked)


def is_reported(view: View, need: Need, obsolete: Obsolete | None) -> bool:
    """Whether `reconcile` and the sweep count it as unfinished, once it is old enough.

    A version that waits for another is left to that one, which is reported in its turn.
    """
    match need:
        case NotOurs():
            return is_open(view, need) and not (obsolete or (view.held and view.held.deleted))
        case Held(Hold.TURN | Hold.CORRECTION):
            return False
        case Held(Hold.MEMBERS):  # it has its own deadline, for as long as it keeps looking
            return needs_a_check(view, need)
        case Held(Hold.WAIT):
            return view.row.is_throttled or is_far_back_in_line(view.row, view.config, view.now)
    return is_open(view, need)


_SETBACKS = (Reason.FAILED, Reason.THROTTLED, Reason.RETRIES_EXHAUSTED, Reason.CRASHED)


def is_stalled(row: Row, now: float) -> bool:
    """Whether its last attempt failed or was throttled, as its key's have been for too long."""
    is_set_back = row.reason in _SETBACKS and not row.final
    return is_set_back and 0 < row.failing_since <= now - STALLED_SECONDS


def is_outdated(view: View) -> bool:
    """Whether other code made its last commit. One that has since been given up is not."""
    row, wanted = view.row, view.config.code_version
    stands = row.commit is not None and (isinstance(row.phase, Done) or not row.final)
    is_deletion = bool(row.commit and row.commit.deletion)  # which left nothing to make again
    return bool(wanted) and stands and row.code_version != wanted and not is_deletion


def is_far_back_in_line(row: Row, config: ConsumerConfig, now: float) -> bool:
    """A rate's waits do not count toward `max_wait_days`, so a longer line is reported instead."""
    longest = now + config.max_wait_days * 86_400
    return isinstance(row.phase, Deferred) and row.turn_under(config) > longest


def needs_a_check(view: View, need: Need) -> bool:
    """Whether only a check of its own can move it on. One may already be on its way."""
    match need:
        case Held(Hold.TURN, by=View(row=ahead)):
            queued = view.row.place.ahead == ahead.version_id
            named = any(x.version_id == view.row.version_id for x in ahead.place.followers)
            return not ((queued and named) or ahead.place.unnamed_followers)
        case Held(Hold.MEMBERS):
            return view.row.reminder.due_at + MAX_SKEW_SECONDS < view.now
    return isinstance(need, Runnable) and not view.config.intake


def holds_its_payload(view: View, need: Need, obsolete: Obsolete | None) -> bool:
    if (
        view.config.follows_content
    ):  # it needs only the current version, which is never deleted under it
        return False
    match need:
        case Blocked():  # a step that has nothing under way leaves that to its upstream
            return view.row.exists and not view.row.final
        case NotOurs():  # the sweep keeps what an earlier release may have owed
            return view.row.kept and not obsolete
    return not isinstance(need, Finished)


def is_stale(view: View, *, holds_the_check: bool) -> bool:
    """Whether a letter about this version no longer needs anyone.

    A delivery's letter only reports a death. One that AWS wrote, or an intake's, holds a check or
    a message that was never seen through, so it counts while that has anything left to do.
    """
    own = _own_need(view)
    if holds_the_check:
        unannounced = view.config.announce and isinstance(view.row.phase, Done)
        return isinstance(own, Finished | Blocked) and not unannounced
    # A dying row's letter has been sent a moment before the row says so.
    is_dying = isinstance(view.row.phase, Dying) and not isinstance(own, Finished | Blocked)
    return not (own == NeedsOperator(Trouble.DEAD) or is_dying)
