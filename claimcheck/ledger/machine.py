"""How a row may change. There is no I/O here, and no clock.

Every rule is harmless when it meets its own result, because a write's reply can be lost, and the
event is then applied again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeVar

from claimcheck.ledger import events
from claimcheck.ledger.content import NOTHING, Content, Erasure
from claimcheck.ledger.events import Cause, Event, Returned
from claimcheck.ledger.row import (
    FORMAT,
    NOBODY,
    Backoff,
    Commit,
    Dead,
    Deferred,
    Discarded,
    Done,
    Dying,
    Erased,
    Follower,
    Pending,
    Phase,
    Reminder,
    Row,
    Run,
    Running,
    Skipped,
)
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.states import Reason

MAX_FOLLOWERS = 10  # a row is billed by its size, and a search can find the rest
LOST_LEASE = "the ledger, or another AWS service, was out of reach when the attempt ended"


class Refused(Enum):
    """Why an event does not apply."""

    ENDED = "the row has ended"
    ERASED = "the row is erased"
    SEALED = "the sweep is deleting the payload"
    HELD = "a handler may be running, or the row is not yet due"
    NO_LEASE = "the token does not hold the lease"
    MOVED_ON = "the row is no longer as it was shown"
    OUTDATED = "the row is for other inputs or other bytes"


def step(row: Row, event: Event, config: ConsumerConfig, now: float) -> Row | Refused:
    """The row after the event. It is the same row if the event has nothing left to do."""
    if isinstance(event, events.Verdict):
        if row.recorded_by == event.token:
            return row
        # A worker's lease is what keeps an erasure waiting, so one that has lapsed records nothing.
        lapsed = config.lease_seconds and row.handler_until <= now
        if lapsed or not row.is_leased_to(event.token):
            return Refused.NO_LEASE
    after = RULES[type(event)](row, event, config, now)
    if isinstance(after, Row) and after.ended and after.content and after.content.members:
        after = replace(after, ended_on=after.content)
    if isinstance(after, Refused) or after == row or isinstance(event, events.Note):
        return after
    expires_at = expiry(config, now) if after.final else None  # unfinished work never expires
    if after.is_forgotten:
        expires_at = int(now) + 86_400
    return replace(after, updated_at=int(now), expires_at=expires_at, kept=False, repaired_at=0)


def expiry(config: ConsumerConfig, now: float) -> int | None:
    """Of a final row that is written now."""
    return config.row_life_seconds and int(now) + config.row_life_seconds


@dataclass(frozen=True)
class Tell:
    """Who has to hear of a row before its check may be acknowledged."""

    commit: bool = False  # the later steps, and the user's own rules
    followers: tuple[Follower, ...] = ()
    unnamed_followers: bool = False


def to_tell(row: Row, config: ConsumerConfig, *, stands_aside: bool = False) -> Tell:
    """This follows from the row alone, so a duplicate repeats what an interrupted delivery owed.

    A version `stands_aside` if it cannot run now, since it is blocked or no longer covered.
    """
    # Only "ordered" has the next version wait out this one's retries.
    gives_way = config.versions != "ordered" and not row.lease
    if not (row.ended or stands_aside or gives_way):
        return Tell()
    return Tell(isinstance(row.phase, Done), row.place.followers, row.place.unnamed_followers)


E = TypeVar("E")
Rule = Callable[[Row, E, ConsumerConfig, float], Row | Refused]
RULES: dict[type, Rule[Any]] = {}


def _rule(kind: type[E]) -> Callable[[Rule[E]], Rule[E]]:
    return lambda rule: RULES.setdefault(kind, rule)


def _with_run(row: Row, **changes: Any) -> Row:
    return replace(row, run=replace(row.run, **changes))


def _with_place(row: Row, **changes: Any) -> Row:
    return replace(row, place=replace(row.place, **changes))


def _fenced(row: Row, phase: Phase) -> Row:
    """Takes the lease away from any handler, and remembers how long that one may yet run."""
    return replace(row, phase=phase, recorded_by=None, fenced_until=row.handler_until)


def _failing(row: Row, now: float) -> Row:
    """Only a commit, a skip or a `Later` clears this time, and no new run does."""
    return replace(row, failing_since=row.failing_since or int(now))


def _not_failing(row: Row) -> Row:
    return replace(_with_run(row, throttles=0), failing_since=0)


# The lease.


@_rule(events.Lease)
def _lease(row: Row, event: events.Lease, config: ConsumerConfig, now: float) -> Row | Refused:
    if row.is_leased_to(event.token):
        return row
    if event.restart:
        if isinstance(restarted := _restart(row, event.restart, config, now), Refused):
            return restarted
        row = restarted
    if row.ended:
        return Refused.ENDED
    if row.held_until(config) > now:
        return Refused.HELD
    if event.content:
        if row.content and not event.content.is_unchanged_from(row.content):
            return Refused.OUTDATED
        row = _aimed(row, event.content, event.token, event.generation)
        row = replace(row, name=event.name or row.name)
    # A run has one set of inputs, or a note about the old ones could reach a commit on the new.
    shared = [(x, row.run.inputs[k]) for k, x in event.inputs.items() if k in row.run.inputs]
    other_bytes = event.stamp and row.stamp and event.stamp != row.stamp
    if other_bytes or any(read.is_after(own) or own.is_after(read) for read, own in shared):
        return Refused.OUTDATED
    phase: Phase = Running(event.token, event.until)
    waited = row.run.waited
    match row.phase:
        case Dying():
            phase = replace(row.phase, token=event.token, until=event.until)
        case Deferred(reason=Reason.LATER, due_at=due_at):  # a wake gives back what it cut off
            waited = max(0, waited - max(0, due_at - now))
    if row.updated_at is None:
        row = replace(row, failing_since=event.failing_since)
    elif isinstance(row.phase, Running):  # the last attempt crashed
        row = _failing(row, now)
    row = _with_run(row, inputs=event.inputs, open_leases=row.run.open_leases + 1, waited=waited)
    ahead = NOBODY if event.has_its_turn else None
    return replace(
        _with_place(row, ahead=ahead, calls=row.place.calls + 1),
        phase=phase,
        recorded_by=None,
        fenced_until=0,
        stamp=event.stamp or row.stamp,
        uploaded=row.uploaded or event.uploaded,
    )


def _aimed(row: Row, content: Content, token: str, generation: str | None = None) -> Row:
    """A mirror's run takes its id from its first lease."""
    row = _with_run(row, id=row.run.id or f"{generation or row.generation}~{token}")
    if content.members:  # the folder is complete, so any later wait is a new one
        row = replace(_with_run(row, replayed=False), gathering=None)
    is_shown = bool(content.taken and not content.deleted)
    return replace(row, content=content, mirrored=row.mirrored or is_shown)


@_rule(events.Retarget)
def _retarget(
    row: Row, event: events.Retarget, config: ConsumerConfig, now: float
) -> Row | Refused:
    if not row.is_leased_to(event.token):
        return Refused.NO_LEASE
    if row.content and not event.content.is_unchanged_from(row.content):
        run = Run(row.run.number + 1, row.run.inputs, open_leases=1, turn=row.run.turn)
        row = replace(row, phase=Running(event.token, row.handler_until), run=run, reopened_at=now)
    return _aimed(row, event.content, event.token)


@_rule(events.Renew)
def _renew(row: Row, event: events.Renew, config: ConsumerConfig, now: float) -> Row | Refused:
    if not (row.lease and row.is_leased_to(event.token)):
        return Refused.NO_LEASE
    return replace(row, phase=replace(row.lease, until=event.until))


@_rule(events.GiveBack)
def _give_back(
    row: Row, event: events.GiveBack, config: ConsumerConfig, now: float
) -> Row | Refused:
    if not row.is_leased_to(event.token):
        return Refused.NO_LEASE
    row = _with_run(row, open_leases=max(0, row.run.open_leases - 1))
    if event.why == Returned.UNUSED:
        row = _uncalled(row)
    if isinstance(row.phase, Dying):
        return replace(row, phase=replace(row.phase, token=None, until=0))
    if event.why != Returned.LOST:
        return replace(row, phase=Pending())
    # It spends an attempt, or a handler whose outcome can never be written would run for ever.
    failures = row.run.failures + 1
    row = _with_run(_failing(row, now), failures=failures, attempts=failures + row.run.open_leases)
    if failures < config.max_attempts:
        return replace(row, phase=Backoff(0, Reason.FAILED, LOST_LEASE))
    detail = f"failed {failures} times, last because {LOST_LEASE}"
    return replace(row, phase=Dying(Reason.RETRIES_EXHAUSTED, detail))


# The verdicts. `step` has seen to it that their token holds the lease.


def _recorded(row: Row, event: events.Verdict, phase: Phase) -> Row:
    """The lease ends here. No check of an earlier wait counts for the next."""
    return replace(_with_run(row, turn=None, hop=0), phase=phase, recorded_by=event.token)


def _counted(row: Row, *, was_an_attempt: bool = True) -> Row:
    """An outcome ends a series of crashes, each of which was an attempt."""
    attempts = row.run.failures + row.run.open_leases - (not was_an_attempt)
    return _with_run(row, attempts=attempts, open_leases=0)


def _uncalled(row: Row) -> Row:
    return _with_place(row, calls=max(0, row.place.calls - 1))


def _in_order(row: Row, *, in_turn: bool) -> Row:
    """`leave` restores the order before it ends a row, so the handler's calls no longer matter."""
    return _with_place(row, calls=0, in_turn=in_turn)


def _without_wait(row: Row) -> Row:
    return _with_run(
        row, paused=False, note=None, answer=None, written=None, written_manifest=None, waited=0
    )


@_rule(events.Succeed)
def _succeed(row: Row, event: events.Succeed, config: ConsumerConfig, now: float) -> Row | Refused:
    if not isinstance(row.phase, Running):
        return Refused.MOVED_ON
    first_at = row.commit.first_at if row.commit else int(now)
    commit = Commit(
        row.commits + 1,
        first_at,
        row.run.inputs,
        event.result,
        event.integrity,
        event.outputs,
        event.code_version,
        row.run.id,
        row.content,
        event.manifest,
    )
    row = _in_order(_without_wait(_counted(_not_failing(row))), in_turn=event.in_turn)
    # A doubt, a replay or an upstream's commit repeats an erased key's deletion, and its wiping.
    is_wiped = not (row.commit and row.commit.run_id)
    if row.erasure and is_wiped and commit.deletion:
        row = replace(row, erasure=replace(row.erasure, pending=True))
    row = replace(_recorded(row, event, Done()), commit=commit, has_parts_out=False)
    # A part that is in doubt has to be removed again, and so keeps its name.
    return _forgotten(row) if row.is_forgotten else _wiped_if_erased(row)


def _forgotten(row: Row) -> Row:
    """What is left of a part, or of a plan's page, has nothing that came from the payload."""
    first_at = row.commit.first_at if row.commit else 0
    commit = Commit(max(1, row.commits), first_at, outputs="{}", content=NOTHING)
    return replace(row, phase=Done(), commit=commit, name=None)


def _wiped_if_erased(row: Row) -> Row:
    """A mirror keeps an erased key's last result only until its handler has removed the key."""
    if not (row.erasure and row.erasure.pending):
        return row
    return replace(
        _without_wait(row),
        commit=row.commit
        and Commit(
            row.commits, row.commit.first_at, row.commit.inputs, outputs="{}", content=NOTHING
        ),
        erasure=replace(row.erasure, pending=False),
    )


@_rule(events.Decline)
def _decline(row: Row, event: events.Decline, config: ConsumerConfig, now: float) -> Row | Refused:
    if not isinstance(row.phase, Running):
        return Refused.MOVED_ON
    row = _in_order(_without_wait(_counted(_not_failing(row))), in_turn=event.in_turn)
    return _recorded(row, event, Skipped(event.reason, event.detail))


@_rule(events.Retry)
def _retry(row: Row, event: events.Retry, config: ConsumerConfig, now: float) -> Row | Refused:
    if not isinstance(row.phase, Running):
        return Refused.MOVED_ON
    row = _counted(row, was_an_attempt=event.reason != Reason.UNTAGGED)
    if event.reason == Reason.FAILED:
        row = _with_run(_failing(row, now), failures=row.run.failures + 1)
    row = row if event.called else _uncalled(row)
    row = _recorded(row, event, Backoff(event.until, event.reason, event.detail))
    return _with_run(row, turn=event.turn)


@_rule(events.Defer)
def _defer(row: Row, event: events.Defer, config: ConsumerConfig, now: float) -> Row | Refused:
    if not isinstance(row.phase, Running):
        return Refused.MOVED_ON
    crashes = row.run.open_leases - 1
    phase = Deferred(
        event.until, event.turn.at if event.turn else event.until, event.reason, event.detail
    )
    row = _counted(row if event.called else _uncalled(row), was_an_attempt=False)
    row = _with_run(_recorded(row, event, phase), turn=event.turn)
    # The crashes still count, or a busy rate would let a claim crash for ever.
    if event.reason == Reason.RATE_LIMITED:
        return _with_run(row, open_leases=crashes)
    if event.reason != Reason.PARTS:  # each part has `max_wait_days` of its own
        row = _with_run(row, waited=row.run.waited + max(0, event.until - now))
    if event.reason == Reason.THROTTLED:
        row = _with_run(_failing(row, now), throttles=row.run.throttles + 1)
    else:
        row = _not_failing(row)
    if pause := event.pause:
        return _with_run(
            row,
            paused=True,
            note=pause.note or row.run.note,
            written=pause.written,
            written_manifest=pause.manifest,
            # The counts that the handler saw, so that an answer that came since is still unseen.
            wakes_seen=pause.wakes_seen,
            answers_seen=pause.answers_seen,
            failures=0,  # or a long poll's scattered errors would add up to a death
        )
    return row


@_rule(events.Doom)
def _doom(row: Row, event: events.Doom, config: ConsumerConfig, now: float) -> Row:
    row = _in_order(row, in_turn=event.in_turn)
    if isinstance(row.phase, Dying):
        return _with_run(row, open_leases=0)
    if event.reason == Reason.PARTS_FAILED:
        row = replace(row, has_parts_out=False)
    if event.reason == Reason.RETRIES_EXHAUSTED:
        row = _failing(row, now)
    row = _counted(row, was_an_attempt=event.reason not in (Reason.CRASHED, Reason.WAIT_EXPIRED))
    return replace(row, phase=Dying(event.reason, event.detail, 1, event.token, row.handler_until))


@_rule(events.RetryLetter)
def _retry_letter(
    row: Row, event: events.RetryLetter, config: ConsumerConfig, now: float
) -> Row | Refused:
    if not isinstance(dying := row.phase, Dying):
        return Refused.MOVED_ON
    later = replace(dying, tries=dying.tries + 1, token=None, until=event.until)
    return _recorded(row, event, later)


@_rule(events.Bury)
def _bury(row: Row, event: events.Bury, config: ConsumerConfig, now: float) -> Row | Refused:
    if not isinstance(dying := row.phase, Dying):
        return Refused.MOVED_ON
    row = _with_run(row, failures=0, waited=0)
    # A redrive resumes the run with its note, unless that is about a wait that came to nothing.
    if dying.reason == Reason.WAIT_EXPIRED:
        row = _with_run(row, note=None, written=None, written_manifest=None)
    return replace(_recorded(row, event, Dead(dying.reason, dying.detail)), deaths=row.deaths + 1)


# Starting again.


@_rule(events.Restart)
def _restart(row: Row, event: events.Restart, config: ConsumerConfig, now: float) -> Row | Refused:
    """The last commit stands, so a run that then fails destroys no result."""
    if event.cause == Cause.OTHER_BYTES:
        return _for_other_bytes(row, event, now)
    if isinstance(row.phase, Erased):
        return Refused.ERASED
    if (run := _next_run(row, event, now)) is None:
        return row
    if isinstance(run, Refused):
        return run
    if row.sealed_until > now:
        return Refused.SEALED
    if event.cause == Cause.ORDER and isinstance(row.phase, Dead | Dying):
        # Only a redrive revives it, which must then not resume. Until then, its plan is how
        # `status` finds the parts that died.
        return replace(row, run=replace(run, plan=row.run.plan))
    if event.cause in (Cause.REPLAY, Cause.REDRIVE):  # a folder gets all of its time again
        row = replace(row, gathering=None)
    if event.cause == Cause.REPLAY:
        run = replace(run, replayed=config.gathers_a_folder)
        row = replace(
            row, replays=row.replays + bool(config.follows_content and config.each_output_of)
        )
    content = event.content or row.content
    return replace(_fenced(row, Pending()), run=run, reopened_at=now, content=content)


def _next_run(row: Row, event: events.Restart, now: float) -> Run | Refused | None:
    """The run that the row is to go on with. None if what was asked for has already happened."""
    shown = event.shown
    # A version that nobody had begun has no run to replace, so its first is the one asked for.
    number = shown.run.number + 1 if shown.updated_at else 1
    new = Run(number, event.inputs, even_if_deleted=event.even_if_deleted)
    has_new_run = row.updated_at is not None and row.run.number >= number
    match event.cause:
        case Cause.REPLAY:
            return None if has_new_run else new
        case Cause.ORDER:
            began_before = isinstance(row.phase, Done | Running) or row.resumes
            return new if began_before and not has_new_run else None
        case Cause.TAG:
            if isinstance(row.phase, Done):
                return Refused.ENDED
            resumed = _resumed(row, event)
            waits_as_it_is = row.phase == Pending() and row.reopened_at and row.run == resumed
            return None if waits_as_it_is else resumed
    # The other causes follow from the row as it was shown, and never interrupt a handler.
    if not row.is_unchanged_since(shown):
        return Refused.MOVED_ON
    if row.handler_until > now:
        return Refused.HELD
    match event.cause, row.phase:
        case Cause.REDRIVE, Dead() | Dying():
            return _resumed(row, event)
        case Cause.CURRENT_AGAIN, _ if row.was_passed_over:
            return new
        case Cause.NEW_INPUTS | Cause.CHANGED | Cause.DOUBT, _ if event.content:
            # It keeps its turn under a rate, or a key that changes often would never get a start.
            return replace(new, turn=row.run.turn)
        case Cause.NEW_INPUTS, _ if not isinstance(row.phase, Discarded):
            return new
    return Refused.MOVED_ON


def _resumed(row: Row, event: events.Restart) -> Run:
    """The same run, with its token, note and answer, and with all its attempts and time again."""
    return replace(
        row.run,
        attempts=0,
        failures=0,
        throttles=0,
        open_leases=0,
        waited=0,
        turn=None,
        hop=0,
        plan=None,  # the next one leaves out the parts that are done
        even_if_deleted=event.even_if_deleted or row.run.even_if_deleted,
    )


def _for_other_bytes(row: Row, event: events.Restart, now: float) -> Row | Refused:
    """Another upload is another claim, so even an erased or sealed row starts again for it.

    Only the counts go on, so that no old token fits, and later steps see that they are behind.
    """
    if not row.is_unchanged_since(event.shown):
        return Refused.MOVED_ON
    if row.handler_until > now:
        return Refused.HELD
    return Row(
        *row.identity,
        run=Run(row.run.number + 1),
        commit=row.commit and Commit(row.commits, row.commit.first_at, outputs="{}"),
        deaths=row.deaths,
        failing_since=0 if row.ended else row.failing_since,
        reopened_at=now,
        stamp=event.stamp,
        has_parts_out=row.has_parts_out,
        format=FORMAT if row.ended else row.format,
        item=row.item,
    )


# Ending a row with no lease.


@_rule(events.Supersede)
def _supersede(
    row: Row, event: events.Supersede, config: ConsumerConfig, now: float
) -> Row | Refused:
    if row.final:
        return Refused.ENDED
    if row.handler_until > now:
        return Refused.HELD
    if not row.is_unchanged_since(event.shown):
        return Refused.MOVED_ON
    return _with_place(_fenced(row, Skipped(event.reason)), calls=0)


@_rule(events.Discard)
def _discard(row: Row, event: events.Discard, config: ConsumerConfig, now: float) -> Row | Refused:
    if isinstance(row.phase, Discarded):
        return row
    if row.final:
        return Refused.ENDED
    if not row.is_unchanged_since(event.shown):
        return Refused.MOVED_ON
    # That delivery may have sent the very letter that is being discarded, and be about to say so.
    if row.lease and row.handler_until > now:
        return Refused.HELD
    row = replace(row, gathering=None, content=row.content or event.content)
    if row.is_being_erased:  # the detail may come from the last result
        return _wiped_if_erased(_with_place(_fenced(row, Discarded(event.reason)), calls=0))
    return _with_place(_fenced(row, Discarded(event.reason, row.detail)), calls=0)


@_rule(events.Erase)
def _erase(row: Row, event: events.Erase, config: ConsumerConfig, now: float) -> Row:
    """Nothing is left that came from the payload or a handler."""
    if row.is_below_a_file:  # the file's row is what absorbs late checks
        return _forgotten(replace(_fenced(row, Done()), run=Run(row.run.number), content=NOTHING))
    if config.folder:
        return _erase_from_a_folder(row, event, config)
    if config.follows_content:
        return _erase_from_a_mirror(row, event, now)
    later_uploads = (x for x in row.place.followers if x.version_id not in event.together_with)
    return replace(
        _with_place(_fenced(row, Erased()), followers=tuple(later_uploads)),
        run=Run(row.run.number),
        commit=row.commit and Commit(row.commits, row.commit.first_at),
        failing_since=0,
        stamp=None,
        stranded=event.stranded,
        updated_at=max(row.updated_at or 0, event.at),  # dates the `null` upload that it is for
    )


def _erase_from_a_mirror(row: Row, event: events.Erase, now: float) -> Row:
    """The row cannot end yet, since only its handler can remove the key from the store."""
    covered = {each.version_id: each.uploaded for each in event.contents}
    if row.erasure:  # which may have found newer versions than this one did
        covered = dict.fromkeys(row.erasure.version_ids, row.erasure.uploaded) | covered
    last = max(covered.values(), default=0)
    newest = tuple(sorted(each for each, uploaded in covered.items() if uploaded == last))
    erasure = Erasure(event.at, newest, last)
    if row.erasure == erasure:
        return row
    run = Run(row.run.number + 1 if row.updated_at else 1)
    return replace(
        _fenced(row, Pending()), run=run, content=NOTHING, erasure=erasure, reopened_at=now
    )


def _erase_from_a_folder(row: Row, event: events.Erase, config: ConsumerConfig) -> Row:
    """Its result goes, and it is given up until it has a new marker or a new file.

    A step forgets what it ran on, so that it follows the folder's next commit, even of a replay.
    """
    content = row.content if config.gathers_a_folder else None
    commit = row.commit and Commit(
        row.commits, row.commit.first_at, outputs="{}", content=row.commit.content
    )
    return replace(
        _fenced(row, Discarded()),
        run=Run(row.run.number),
        commit=commit,
        content=content or NOTHING,
        gathering=None,
        erasure=Erasure(event.at, pending=False),
    )


# The notes of a folder, and of a file with parts.


@_rule(events.Stir)
def _stir(row: Row, event: events.Stir, config: ConsumerConfig, now: float) -> Row:
    return replace(_on_record(row), stirred_at=max(row.stirred_at, event.at), expires_at=None)


@_rule(events.Gather)
def _gather(row: Row, event: events.Gather, config: ConsumerConfig, now: float) -> Row | Refused:
    if not row.is_unchanged_since(event.shown):
        return Refused.MOVED_ON
    row = replace(row, thinned_for=max(row.thinned_for, event.thinned_for))
    if row.gathering == event.gathering:
        return row
    return replace(_on_record(row), gathering=event.gathering, repaired_at=0)


@_rule(events.Planned)
def _planned(row: Row, event: events.Planned, config: ConsumerConfig, now: float) -> Row | Refused:
    if not row.is_leased_to(event.token):
        return Refused.NO_LEASE
    return replace(_with_run(row, plan=event.plan), has_parts_out=True)


@_rule(events.Record)
def _record(row: Row, event: events.Record, config: ConsumerConfig, now: float) -> Row:
    """A page only grows, so a delivery that has lost its lease cannot take entries off it."""
    if row.is_forgotten or (row.commit and len(row.commit.result or "") >= len(event.text)):
        return row
    commit = Commit(1, result=event.text, outputs="{}")
    return replace(
        row, phase=Done(), commit=commit, updated_at=int(now), expires_at=event.expires_at
    )


# A mirror's notes.


@_rule(events.Move)
def _move(row: Row, event: events.Move, config: ConsumerConfig, now: float) -> Row | Refused:
    """The look came after `shown` was read, so it is newer than any that the row knows of."""
    if row.content == event.content:
        return row
    if row.content != event.shown.content or not row.is_unchanged_since(event.shown):
        return Refused.MOVED_ON
    if row.commit and row.content and row.commit.content == row.content:
        row = replace(row, commit=replace(row.commit, content=event.content))
    return replace(row, content=event.content, repaired_at=0, expires_at=None)


@_rule(events.Doubt)
def _doubt(row: Row, event: events.Doubt, config: ConsumerConfig, now: float) -> Row:
    """The doubt is part of the run, so it outlasts that run's commit. A new run ends it."""
    # While the row still knows that lease, nobody else has run.
    if event.token and (row.is_leased_to(event.token) or row.recorded_by == event.token):
        return row
    row = replace(_on_record(row), name=event.name or row.name, expires_at=None)
    return _with_run(row, in_doubt=True)


@_rule(events.Expect)
def _expect(row: Row, event: events.Expect, config: ConsumerConfig, now: float) -> Row:
    """One that has already arrived is not expected again."""
    is_new = event.reminder.number > row.reminder.number
    return replace(row, reminder=event.reminder) if is_new else row


@_rule(events.Arrive)
def _arrive(row: Row, event: events.Arrive, config: ConsumerConfig, now: float) -> Row:
    is_expected = row.exists and event.number >= row.reminder.number
    return replace(row, reminder=Reminder(event.number)) if is_expected else row


# The order of a key's versions.


@_rule(events.TakeOver)
def _take_over(
    row: Row, event: events.TakeOver, config: ConsumerConfig, now: float
) -> Row | Refused:
    # Its handler must have yet to begin. Only a restarted row checks the order as it leaves.
    if row.phase != Pending() or row.resumes or not row.started_again:
        return Refused.MOVED_ON
    row = _with_place(row, calls=max(1, row.place.calls))
    return replace(row, updated_at=max(row.updated_at or 0, event.at))


@_rule(events.Owe)
def _owe(row: Row, event: events.Owe, config: ConsumerConfig, now: float) -> Row:
    return _on_record(row)


def _on_record(row: Row) -> Row:
    return row if row.on_record else replace(row, owed=True)


@_rule(events.Queue)
def _queue(row: Row, event: events.Queue, config: ConsumerConfig, now: float) -> Row | Refused:
    if row.ended:
        return Refused.ENDED
    if row.handler_until > now:
        return Refused.HELD
    return _with_place(_on_record(row), ahead=event.ahead)


@_rule(events.Follow)
def _follow(row: Row, event: events.Follow, config: ConsumerConfig, now: float) -> Row:
    """No follower is ever replaced, since it would lose its wake."""
    named, follower = row.place.followers, event.follower
    if follower in named:
        return row
    if len(named) == MAX_FOLLOWERS:
        return _with_place(_on_record(row), unnamed_followers=True)
    return _with_place(_on_record(row), followers=(*named, follower))


@_rule(events.ForgetUnnamed)
def _forget_unnamed(
    row: Row, event: events.ForgetUnnamed, config: ConsumerConfig, now: float
) -> Row:
    """While its list is full and it has not ended, a version can still queue behind it unnamed."""
    is_full = len(row.place.followers) == MAX_FOLLOWERS and not row.ended
    if is_full or not row.place.unnamed_followers:
        return row
    return _on_record(_with_place(row, unnamed_followers=False))


@_rule(events.ForgetCalls)
def _forget_calls(
    row: Row, event: events.ForgetCalls, config: ConsumerConfig, now: float
) -> Row | Refused:
    return _with_place(row, calls=0) if row.is_unchanged_since(event.shown) else Refused.MOVED_ON


@_rule(events.NoteHop)
def _note_hop(row: Row, event: events.NoteHop, config: ConsumerConfig, now: float) -> Row | Refused:
    if row.ended or not row.is_unchanged_since(event.shown):
        return Refused.MOVED_ON
    return _with_run(row, hop=max(row.run.hop, event.hop))


# The sweep's notes.


@_rule(events.Keep)
def _keep(row: Row, event: events.Keep, config: ConsumerConfig, now: float) -> Row:
    row = replace(row, repaired_at=row.repaired_at or event.repaired_at)
    if row.final:
        return row
    row = _on_record(row) if event.owed else row
    return replace(row, kept=row.kept or not row.reason, expires_at=None)


@_rule(events.Seal)
def _seal(row: Row, event: events.Seal, config: ConsumerConfig, now: float) -> Row | Refused:
    """A restart that came first refuses the seal, and the seal refuses one that comes later."""
    same_seal = row.sealed_until in (event.shown.sealed_until, event.until)
    if not (row.exists and same_seal and row.is_unchanged_since(event.shown)):
        return Refused.MOVED_ON
    return replace(row, sealed_until=event.until)


@_rule(events.Unseal)
def _unseal(row: Row, event: events.Unseal, config: ConsumerConfig, now: float) -> Row:
    return replace(row, sealed_until=0) if row.sealed_until == event.until else row


@_rule(events.SetExpiry)
def _set_expiry(
    row: Row, event: events.SetExpiry, config: ConsumerConfig, now: float
) -> Row | Refused:
    """It cannot bring back a row that has gone."""
    if not (row.exists and row.is_unchanged_since(event.shown)):
        return Refused.MOVED_ON
    return replace(row, expires_at=event.at)


@_rule(events.SetUploaded)
def _set_uploaded(row: Row, event: events.SetUploaded, config: ConsumerConfig, now: float) -> Row:
    return replace(row, uploaded=row.uploaded or event.uploaded)
