"""One delivery of one check: look, lease, run, leave. docs/protocol.md gives the reasons."""

import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, partial
from itertools import chain
from typing import Any

from claimcheck.ledger import events, judge
from claimcheck.ledger.events import Cause, Event, Returned
from claimcheck.ledger.judge import (
    Blocked,
    Finished,
    Held,
    Hold,
    NeedsOperator,
    Runnable,
    Trouble,
    View,
)
from claimcheck.ledger.machine import Refused, to_tell
from claimcheck.ledger.row import Dead, Deferred, Dying, Row
from claimcheck.ledger.table import Applied, Ledger
from claimcheck.model.checks import CURRENT, NULL_VERSION, Check, News
from claimcheck.model.errors import KeyChanged, Unprocessable, describe
from claimcheck.model.states import Reason
from claimcheck.runtime.attempt import Attempt, Setup, Subject
from claimcheck.runtime.envelope import Envelope
from claimcheck.runtime.folder_looks import FolderLooks
from claimcheck.runtime.leaving import Leaving, NotTold
from claimcheck.runtime.looks import KeyLooks
from claimcheck.runtime.neighbours import has_taken_type
from claimcheck.runtime.order import CLOCK_DOUBT_SECONDS, Sealed
from claimcheck.runtime.outcomes import (
    Ending,
    Outcome,
    backoff,
    busy,
    dead,
    event_for,
    known_beforehand,
)
from claimcheck.runtime.part_looks import PartLooks
from claimcheck.runtime.reminders import Reminders
from claimcheck.runtime.reporting import Announcer, Span
from claimcheck.runtime.retries import AWS_ERRORS, TimeLeft
from claimcheck.s3.downloads import Payload

LEASE_MARGIN_SECONDS = 10
_MAX_LOOKS = 8  # each look after the first follows a write to the row, ours or another's
_FIRST_LOOK_AGAIN_SECONDS = 5


class Delivery:
    """Lambda calls `run`. A worker's supervisor picks the token, to renew the lease once it is told
    of it, and settles the message itself."""

    def __init__(
        self,
        setup: Setup,
        record: dict[str, Any],
        deadline: float,
        token: str | None = None,
        on_lease: Callable[[], None] = lambda: None,
    ) -> None:
        self._setup = setup
        self._config = setup.config
        self._clock = setup.clock
        self._ledger = Ledger(setup.clients.dynamodb, setup.config, setup.clock)
        self._record = record
        self._envelope = Envelope(setup.clients.sqs, setup.config, record)
        self._deadline = deadline
        self._time = TimeLeft(deadline, setup.config.timeout_seconds, setup.clock, setup.sleep)
        self._token = token or secrets.token_hex(16)
        self._on_lease = on_lease
        self._check: Check | None = None
        self._leaving: Leaving
        self._reminders = Reminders(self._ledger, self._envelope, setup.clock)
        self._looks: KeyLooks | None = None  # for a mirrored key, a folder or a part
        self._uploaded = ""  # its place among its key's versions
        # Guessing that the version has no row saves a first delivery a read.
        self._is_guessing = False
        self._may_hold_lease = False
        self._timing: dict[str, float] = {}  # for its log line and its metrics

    def run(self) -> bool:
        """Whether the check may be acknowledged."""
        outcome = self.deliver()
        if outcome.retry_after is None:
            return True
        try:
            self._envelope.hide(outcome.retry_after)
        except AWS_ERRORS as error:
            message = "check will return after the queue's own visibility timeout"
            self._setup.telemetry.note(message, self._check, "warning", detail=describe(error))
        return False

    def deliver(self) -> Outcome:
        """Nothing escapes: Lambda would log its text."""
        span = None
        try:
            try:
                check = self._check = self._read_check()
            except Unprocessable as failure:
                outcome = dead(failure.reason, failure.detail)
                self._send_letter(outcome)
            else:
                span = Span(self._config, check) if self._config.tracing else None
                outcome = self._deliver(check)
        except NotTold as failure:
            wait = backoff(self._config, self._envelope.receives)
            detail = describe(failure.__cause__ or failure)
            outcome = Outcome(Ending.UNANNOUNCED, detail=detail, retry_after=wait)
        except KeyChanged as change:
            wait = backoff(self._config, self._envelope.receives)
            outcome = Outcome(Ending.BUSY, detail=describe(change), retry_after=wait)
        except Exception as error:
            outcome = self._after_an_outage(error)
        if span:
            span.end(outcome.ending)
        message = {"message_id": self._record["messageId"], "receives": self._envelope.receives}
        self._setup.telemetry.finished(self._check, outcome, **message, **self._timing)
        return outcome

    def _read_check(self) -> Check:
        return Check.read(self._record["body"], self._config)

    def _deliver(self, check: Check) -> Outcome:
        config = self._config
        given = self._setup, self._envelope, check, self._time.is_nearly_up
        if check.is_of_a_part:
            if not config.each_output_of:  # it is from before a deploy
                return Outcome(Ending.IGNORED)
            self._config = config.of_parts
            self._setup = replace(self._setup, config=self._config)
            self._ledger = Ledger(self._setup.clients.dynamodb, self._config, self._clock)
            return self._deliver_with(PartLooks(*given), check)
        # An erasure has to reach a mirror even for a key that it no longer covers.
        if config.follows_content and (config.covers(check.key) or check.news == News.REQUEST):
            looks = FolderLooks if config.gathers_a_folder else KeyLooks
            return self._deliver_with(looks(*given), check)
        # The second is a check from when the consumer was a mirror.
        if not config.covers(check.key) or check.version_id == CURRENT:
            return Outcome(Ending.IGNORED)
        return self._deliver_version(check)

    def _deliver_version(self, check: Check) -> Outcome:
        config, s3 = self._config, self._setup.clients.s3
        with ThreadPoolExecutor(1) as pool:
            early_tags = pool.submit(Payload(s3, check).read_tags).result
            view = self._look(check)
            check = view.check if view.check.stamp else check
            payload = Payload(s3, check, self._time.is_nearly_up, config.max_payload_bytes)
            taken = cache(partial(has_taken_type, config, payload, early_tags))
            leased = self._get_the_lease(replace(view, has_taken_type=taken))
        if isinstance(leased, Outcome):
            return leased
        # The early read may predate an operator's `tag`, whose restart predates our lease.
        # Acting on it would close the row under the old type, with no fence to stop us.
        read_tags = payload.read_tags if leased.row.reopened_at else early_tags
        return self._run(leased, self._attempt(leased, Subject(payload, read_tags)).run)

    def _deliver_with(self, looks: KeyLooks, check: Check) -> Outcome:
        """For a row that follows what something holds now: a key, a folder or a part."""
        self._looks = looks
        self._begin_leaving(check, looks.tell)
        row = self._give_back_lost_leases(looks.first_row())
        if self._envelope.lost_leases:  # or each retry of this check would raise the doubt again
            self._envelope.relay(row.run.hop + 1, 0)
            return Outcome(Ending.RELAYED)
        if isinstance(view := looks.sift(row) or looks.view(row), Outcome):
            return view
        if isinstance(leased := self._get_the_lease(view), Outcome):
            return leased
        if isinstance(subject := looks.subject(leased), Outcome):
            return self._run(leased, lambda: subject)
        return self._run(leased, self._attempt(leased, subject).run)

    def _attempt(self, leased: View, subject: Subject) -> Attempt:
        order = self._leaving.order
        return Attempt(
            self._setup,
            subject,
            leased.row,
            leased.upstreams,
            self._time.is_nearly_up,
            self._ledger,
            order.superseded,
            lambda: order.look_again().older(),
        )

    # Look.

    def _look(self, check: Check) -> View:
        setup, config = self._setup, self._config
        is_null = check.version_id == NULL_VERSION
        self._is_guessing = self._envelope.seems_first and not is_null
        row = Row(*check.identity) if self._is_guessing else self._ledger.row(check)
        row = self._give_back_lost_leases(row)
        if is_null:  # after the row was read, so that an older upload never passes for a newer
            check = self._as_stored(check)
        above = self._ledger.rows_of_ancestors([check.identity])
        ancestors = {name: rows[check.identity] for name, rows in above.items()}
        # A step's check is dated by the step before it, and not by the upload.
        dates = (ancestors[name].uploaded for name in config.after)
        self._uploaded = next(filter(None, dates), check.order)
        if not check.stamp:
            uploaded = float(self._uploaded.partition(" ")[0])
            check = replace(check, time=datetime.fromtimestamp(uploaded, UTC))
        self._begin_leaving(check)
        view = View(
            config, check, row, ancestors, self._clock(), setup.covered_since, has_check=True
        )
        is_latest = config.versions == "latest"
        return self._leaving.order.neighbours.with_key_facts(view) if is_latest else view

    def _begin_leaving(self, check: Check, also_tell: Callable[[Row], None] | None = None) -> None:
        setup = self._setup
        self._leaving = Leaving(
            setup.config,
            setup.clients,
            check,
            setup.covered_since,
            self._clock,
            self._time,
            also_tell,
        )

    def _as_stored(self, check: Check) -> Check:
        """The id `null` passes from upload to upload, so the event may be about an earlier one."""
        with suppress(Unprocessable):  # the attempt meets that again, and records it
            stored = Payload(self._setup.clients.s3, check).headers()
            return replace(check, time=stored["LastModified"], etag=stored["ETag"])
        return check

    def _give_back_lost_leases(self, row: Row) -> Row:
        for token in self._envelope.lost_leases:
            if row.is_leased_to(token):
                row = self._ledger.apply(row, events.GiveBack(token, Returned.LOST)).row
            elif self._looks:
                row = self._looks.doubt(row, token)
        return row

    # Lease.

    def _get_the_lease(self, view: View) -> View | Outcome:
        """The view with the leased row, or how the delivery ends without one."""
        for _ in range(_MAX_LOOKS):
            if isinstance(after := self._act_on(view), Outcome):
                return after
            view, self._is_guessing = view.with_row(after, self._clock()), False
            if self._looks:
                if isinstance(again := self._look_again(self._looks, view), Outcome):
                    return again
                view = again
            if view.row.is_leased_to(self._token):
                self._on_lease()
                return view
        return Outcome(Ending.BUSY, retry_after=1)

    def _look_again(self, looks: KeyLooks, view: View) -> View | Outcome:
        """A mirror runs on what it finds under its lease. Any earlier look may be out of date."""
        if not view.row.is_leased_to(self._token):
            return looks.view(view.row)
        try:
            confirmed = looks.under_the_lease(view, self._token)
        except (*AWS_ERRORS, KeyChanged):
            self._give_back(view.row)
            raise
        if confirmed is None:
            return looks.view(self._give_back(view.row))
        self._may_hold_lease = confirmed.row.is_leased_to(self._token)
        return confirmed if self._may_hold_lease else looks.view(confirmed.row)

    def _act_on(self, view: View) -> Row | Outcome:
        """Does what the judge says. It returns the row if there is more to do."""
        if view.content and judge.has_moved(view):
            moved, refused = self._ledger.apply(view.row, events.Move(view.content, view.row))
            if refused:
                return moved
            view = view.with_row(moved, self._clock())
        match need := judge.need(view):
            case Runnable(restart=cause) if self._config.follows_content:
                restart = None
                if cause:  # in the lease's own write, which saves a call
                    restart = events.Restart(cause, view.row, view.inputs, content=view.content)
                return self._lease(view, has_its_turn=False, restart=restart)
            case Runnable(restart=Cause() as cause):
                return self._restart(view, cause)
            case Runnable():
                return self._take_turn(view)
            case _ if self._is_guessing:
                return self._ledger.row(view.check)
            case Held(Hold.WAIT, until):
                self._time_stall(view.row)  # or a long Retry-After would keep the alarm quiet
                self._leaving.tell(view.row)  # since a deploy, its followers may not have to wait
                return self._keep_waiting(view.row, until, anew=self._may_be_the_only_check)
            case Held(Hold.MEMBERS, until) if isinstance(self._looks, FolderLooks):
                return self._looks.wait_for_members(view, until)
            case Held(Hold.LEASE, until) if self._can_be_folded:
                # That run may be on what the key held before, so a check has to come after it.
                self._reminders.come_back_after_lease(view.row, until, self._config.lease_seconds)
                return Outcome(Ending.RELAYED)
            case Held(Hold.RETRY, until) if self._can_be_folded:
                self._reminders.come_back(view.row, until - self._clock())
                return Outcome(Ending.RELAYED)
            case Held(until=until):
                return busy(self._config, view.row, until, self._envelope.receives, self._clock())
            case NeedsOperator(Trouble.DEAD) if self._is_sent_back:
                return self._redrive(view)
            case NeedsOperator(Trouble.DEAD) | Finished() if view.row.ended:
                # Whoever ended it may have died before it could tell anyone.
                self._leaving.tell(view.row)
                return Outcome(Ending.DUPLICATE)
        is_blocked = isinstance(need, Blocked | Finished)
        return self._stand_aside(view, Ending.BLOCKED if is_blocked else Ending.IGNORED)

    def _restart(self, view: View, cause: Cause) -> Row | Outcome:
        order = self._leaving.order
        if cause == Cause.OTHER_BYTES:  # the new upload has another place among the versions
            order.wake(to_tell(view.row, self._config, stands_aside=True))
        # The row may have been superseded since the listing that showed the version as current.
        if cause == Cause.CURRENT_AGAIN and not order.look_again().with_key_facts(view).current:
            return Outcome(Ending.DUPLICATE)
        restart = events.Restart(cause, view.row, view.inputs, view.check.stamp)
        row, refused = self._ledger.apply(view.row, restart)
        if refused == Refused.SEALED:
            return Outcome(Ending.BUSY, retry_after=max(1, row.sealed_until - self._clock()))
        # What the row has moved on to may be newer than the bytes or inputs that we read.
        return Outcome(Ending.BUSY, retry_after=1) if refused and cause != Cause.REDRIVE else row

    @property
    def _is_sent_back(self) -> bool:
        """A spare check, from a wake or a duplicate event, must not revive a dead version. A dead
        part is revived only by its file's next plan."""
        return self._envelope.was_a_letter and not isinstance(self._looks, PartLooks)

    @property
    def _can_be_folded(self) -> bool:
        """Into a reminder, which would not say that it was a letter."""
        return bool(self._looks and self._looks.uses_reminders and not self._is_sent_back)

    @property
    def _may_be_the_only_check(self) -> bool:
        """A wait's own check is dropped while a folder is incomplete, or with an old plan."""
        return isinstance(self._looks, FolderLooks | PartLooks)

    def _redrive(self, view: View) -> Row | Outcome:
        """`dlq redrive` chooses what it sends. The console cannot, so we leave what is obsolete."""
        if not (self._envelope.was_chosen or self._config.intake or self._config.follows_content):
            neighbours = self._leaving.order.neighbours
            own = neighbours.with_key_facts(view)
            newer = neighbours.newer() if view.config.keeps_order and not own.deleted else ()
            # The console sends every letter back, and so any newer version that is dead.
            for _, why in judge.obsolete(chain(newer, [own]), _is_dead):
                died = f"It had died as {view.row.reason}: {view.row.detail}"
                outcome = dead(Reason.OBSOLETE, f"it was not run, because {why}. {died}")
                self._send_letter(outcome)
                return outcome
        return self._restart(view, Cause.REDRIVE)

    def _take_turn(self, view: View) -> Row | Outcome:
        order = self._leaving.order
        if not self._config.keeps_order:
            return self._lease(view, has_its_turn=False)
        if self._is_guessing and not order.neighbours.is_alone:
            return self._ledger.row(view.check)
        match order.take_turn(view):
            case None:
                return self._ledger.row(view.check)
            case Held(Hold.CORRECTION, by=View() as correction):
                return self._hold_back(view.row, correction)
            case Held():
                return Outcome(Ending.QUEUED)
            case Runnable(skip=Reason() as reason):
                return self._pass_over(view.row, reason)
        return self._lease(view, has_its_turn=order.takes_a_turn(view))

    def _lease(
        self, view: View, *, has_its_turn: bool, restart: events.Restart | None = None
    ) -> Row | Outcome:
        until = self._deadline + LEASE_MARGIN_SECONDS
        if self._config.lease_seconds:
            until = self._clock() + self._config.lease_seconds
        self._uploaded = self._leaving.order.dated(self._uploaded)
        lease = events.Lease(
            self._token,
            until,
            view.inputs,
            has_its_turn,
            self._uploaded,
            view.check.stamp,
            self._leaving.order.failing_since,
            view.content,
            restart,
        )
        lease = self._looks.lease(lease) if self._looks else lease
        self._may_hold_lease = True
        try:
            row, refused = self._ledger.apply(view.row, lease)
            if not (refused or self._leaving.order.is_still_its_turn()):
                return self._give_back(row)
        except AWS_ERRORS:
            # If only the reply was lost, the lease is ours, and left open it counts as a crash.
            self._give_back(view.row)
            raise
        self._may_hold_lease = not refused
        if refused == Refused.OUTDATED and not self._is_guessing:  # what we read is the older
            return Outcome(Ending.BUSY, retry_after=1)
        return row

    def _give_back(self, row: Row) -> Row:
        giving = partial(self._ledger.apply, row, events.GiveBack(self._token, Returned.UNUSED))
        row, self._may_hold_lease = self._time.call(giving).row, False
        return row

    # Run.

    def _run(self, leased: View, attempt: Callable[[], Outcome]) -> Outcome:
        row = leased.row
        outcome = known_beforehand(row) or attempt()
        if outcome.retry_after is None:
            try:
                return self._end(leased, outcome)
            except Sealed as seal:
                detail = "a newer version has to run again after it, and is sealed"
                wait = max(1, seal.until - self._clock())
                held = Outcome(Ending.HELD, Reason.OVERTAKEN, detail, retry_after=wait)
                outcome = replace(held, started=outcome.started)
        left, refused = self._write(row, event_for(outcome, row, self._token, self._clock()))
        if refused:
            return self._fenced(left, outcome)
        self._leaving.tell(left)
        if isinstance(left.phase, Deferred):
            # Its hops count on from the last wait's, so that any check left from that one is spare.
            return self._relay(left, left.held_until(self._config), outcome, after_hop=row.run.hop)
        # A mirror retries by reminder, or each change of a failing key would leave a check behind.
        if self._looks and self._looks.uses_reminders:
            self._time.call(lambda: self._reminders.come_back(left, outcome.retry_after or 0))
            return replace(outcome, retry_after=None)
        return outcome

    # Leave.

    def _end(self, leased: View, outcome: Outcome) -> Outcome:
        row = leased.row

        def end(in_turn: bool) -> Applied:
            nonlocal outcome
            left = self._write(row, event_for(outcome, row, self._token, self._clock(), in_turn))
            # The death is settled before anyone is told, so a rival can only finish the telling.
            if not left.refused and isinstance(dying := left.row.phase, Dying):
                outcome, event = self._tell_of_death(leased.check, left.row, dying, outcome)
                left = self._write(left.row, event)
            if not left.refused and outcome.ending == Ending.DONE:
                self._time_first_commit(leased)
            return left

        # This lease is one of the row's calls, and counts only if the handler did something.
        had_effects = row.place.calls > 1 or (outcome.started and outcome.ending != Ending.SKIPPED)
        left = self._leaving.leave(row, end, had_effects=had_effects)
        if left.refused:
            return self._fenced(left.row, outcome)
        # An erased key may hold a new version by now, and this may be the only check for it.
        # A death keeps no check, since one that was redriven would revive it again and again.
        ended_an_erasure = row.is_being_erased and outcome.ending == Ending.DONE
        return replace(outcome, retry_after=1) if ended_an_erasure else outcome

    def _write(self, row: Row, event: Event) -> Applied:
        """Giving up on an outcome would cost the handler's run, so it is tried to the end."""
        left = self._time.call(partial(self._ledger.apply, row, event), to_the_end=True)
        self._may_hold_lease = not left.refused and left.row.is_leased_to(self._token)
        self._time_stall(left.row)
        return left

    def _tell_of_death(
        self, check: Check, row: Row, dying: Dying, outcome: Outcome
    ) -> tuple[Outcome, Event]:
        """Before the row is dead and the check acknowledged, so that stopping loses nothing."""
        announcer = Announcer(self._setup.clients.events, self._config)
        if row.is_below_a_file:  # its file makes one letter for all its parts
            return outcome, events.Bury(self._token)
        try:
            self._send_letter(outcome)
            self._time.call(lambda: announcer.dead(check, row, dying.reason))
        except AWS_ERRORS as error:
            # Left open, the lease would count as a crash and hide the real reason.
            message = "its dead letter could not be sent or announced"
            self._setup.telemetry.note(message, check, "error", detail=describe(error))
            wait = backoff(self._config, dying.tries)
            unsent = replace(outcome, ending=Ending.LETTER_UNSENT, retry_after=wait)
            return unsent, events.RetryLetter(self._token, self._clock() + wait)
        return outcome, events.Bury(self._token)

    def _fenced(self, row: Row, outcome: Outcome) -> Outcome:
        """Whoever took the lease may yet die, so this check stays until it sees the row ended."""
        if outcome.started and self._looks:
            self._may_hold_lease = True  # if this write fails, the next check has to make it
            doubting = partial(self._looks.doubt, row, self._token)
            doubted, self._may_hold_lease = self._time.call(doubting, to_the_end=True), False
            if self._looks.uses_reminders:
                # Meanwhile, a rival may have been given this very check, and deleted it.
                self._time.call(lambda: self._reminders.come_back(doubted, 1), to_the_end=True)
                return Outcome(Ending.FENCED)
        elif outcome.started:
            with suppress(Sealed):
                self._leaving.after_losing_the_lease()
        return Outcome(Ending.FENCED, retry_after=1)

    def _pass_over(self, row: Row, reason: Reason) -> Row | Outcome:
        """Skips a version under "latest". That takes no lease, since no handler is called."""
        superseding = partial(self._ledger.apply, row, events.Supersede(reason, row))
        try:
            left = self._leaving.leave(row, lambda in_turn: superseding())
        except Sealed as seal:
            return Outcome(Ending.HELD, retry_after=max(1, seal.until - self._clock()))
        return left.row if left.refused else Outcome(Ending.SKIPPED, reason)

    def _stand_aside(self, view: View, ending: Ending) -> Outcome:
        """It cannot run now, and may never, so the versions behind it must not wait for its end."""
        try:
            self._leaving.leave(view.row)
        except Sealed as seal:
            return Outcome(ending, retry_after=max(1, seal.until - self._clock()))
        # An upstream that it gains does not end its wait, so the wait's check must go on.
        until = view.row.held_until(self._config)
        waits = (
            isinstance(view.row.phase, Deferred) and self._envelope.hop and until > self._clock()
        )
        if waits and ending == Ending.BLOCKED:
            return self._keep_waiting(view.row, until)
        return Outcome(ending)

    def _after_an_outage(self, error: Exception) -> Outcome:
        """Nothing could be recorded, so SQS's own count has to pace the retries."""
        wait = backoff(self._config, self._envelope.receives + len(self._envelope.lost_leases))
        outcome = Outcome(Ending.ERROR, detail=describe(error), retry_after=wait, error=error)
        if self._may_hold_lease:
            with suppress(*AWS_ERRORS):
                if self._envelope.report_lost_lease(self._token):
                    return replace(outcome, retry_after=None)
        return outcome

    # Waits.

    def _hold_back(self, row: Row, correction: View) -> Outcome:
        """No event says that the correction was skipped or discarded, so it has to look again."""
        now = self._clock()
        age = now - correction.check.time.timestamp()
        if age > self._config.max_wait_days * 86_400:  # from here on, the daily sweep looks
            return Outcome(Ending.BLOCKED)
        return self._keep_waiting(row, now + max(_FIRST_LOOK_AGAIN_SECONDS, age / 2), anew=True)

    def _keep_waiting(self, row: Row, until: float, *, anew: bool = False) -> Outcome:
        """Drops a check numbered below the row's, unless the wait's own check may be lost."""
        # Near its end, another clock may have found it due, and given up the wait's check to an
        # older version. That version's wake then has to take over.
        in_doubt = anew or until < self._clock() + CLOCK_DOUBT_SECONDS
        if self._envelope.hop < row.run.hop and (self._envelope.is_of_a_wait or not in_doubt):
            return Outcome(Ending.DUPLICATE)
        return self._relay(row, until, Outcome(Ending.RELAYED), after_hop=row.run.hop)

    def _relay(self, row: Row, until: float, outcome: Outcome, *, after_hop: int) -> Outcome:
        """A fresh check takes over, so that a wait outlasts a queue's retention and receives.
        Send, note, then acknowledge: stopping anywhere leaves a check that will go on."""
        hop = max(self._envelope.hop, after_hop) + 1
        delay = self._time.call(lambda: self._envelope.relay(hop, until - self._clock()))
        # A new turn goes unnoted, since each write for a backlog's claims delays other tenants.
        if delay and outcome.reason != Reason.RATE_LIMITED:
            with suppress(*AWS_ERRORS):  # spare checks are then dropped a hop later
                self._ledger.apply(row, events.NoteHop(hop, row))
        return replace(outcome, retry_after=None)

    # The letter, and the metrics.

    def _send_letter(self, outcome: Outcome) -> None:
        reason, detail = str(outcome.reason), str(outcome.detail)
        self._time.call(lambda: self._envelope.dead_letter(self._check, reason, detail))

    def _time_first_commit(self, leased: View) -> None:
        """Not for a check that a command made, which may be for an upload of months ago. Only
        S3's own has a sequencer. Ordering makes checks too, and its wait is part of the time."""
        if self._config.follows_content:  # each change that S3 tells of is new work
            if self._check and self._check.sequencer and not self._config.folder:
                waited = self._clock() - self._check.time.timestamp()
                self._timing["upload_to_commit"] = max(0.0, round(waited, 3))
            return
        rows = (leased.row, *leased.upstreams.values())
        if self._config.intake or leased.row.commit or any(x.run.number > 1 for x in rows):
            return
        at, _, sequencer = self._uploaded.partition(" ")
        timed = bool(sequencer and self._check and self._record["body"] != self._check.to_body())
        if self._config.keeps_order and not timed:
            with suppress(*AWS_ERRORS):
                timed = float(at) + 1 > self._setup.covered_since()
        if timed:
            self._timing["upload_to_commit"] = max(0.0, round(self._clock() - float(at), 3))

    def _time_stall(self, row: Row) -> None:
        if judge.is_stalled(row, now := self._clock()):
            self._timing["stalled_for"] = round(now - row.failing_since)


def _is_dead(view: View) -> bool:
    return isinstance(view.row.phase, Dead)
