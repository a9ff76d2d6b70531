"""Keeping a key's versions in order: taking a turn, waking the next, and rerunning the newest.

The judge decides who is ahead. This file makes the writes and sends the checks that follow.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain, islice

from claimcheck.ledger import events, judge
from claimcheck.ledger.events import Cause
from claimcheck.ledger.judge import Blocked, Held, Hold, Need, Runnable, View
from claimcheck.ledger.machine import Refused, Tell
from claimcheck.ledger.row import NOBODY, Deferred, Follower, Pending, Row
from claimcheck.ledger.table import Ledger
from claimcheck.model.checks import Check
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.states import Reason, State
from claimcheck.runtime.neighbours import Neighbours
from claimcheck.s3.clients import Clients
from claimcheck.s3.versions import FIRST_PAGE

CLOCK_DOUBT_SECONDS = 10


class Sealed(Exception):
    """The newest version has to run again, and cannot while the sweep may be deleting it."""

    def __init__(self, until: float) -> None:
        self.until = until


class Order:
    """It makes no call until it is asked something."""

    def __init__(
        self,
        config: ConsumerConfig,
        clients: Clients,
        check: Check,
        covered_since: Callable[[], float],
        clock: Callable[[], float],
    ) -> None:
        self.superseded: Row | None = None  # the newest version that this one ended while it waited
        self.failing_since = 0  # what the versions before it leave to this one
        self._config, self._sqs, self._check, self._clock = config, clients.sqs, check, clock
        self._ledger = Ledger(clients.dynamodb, config, clock, results=False)
        self._list_again = partial(Neighbours, config, clients, check, covered_since, clock)
        self.neighbours = self._list_again()
        self._began_as_newest = False
        self._came_after: Check | None = None
        self._passed_over = False  # an older version that may become due at any moment
        self._uploaded = check.time

    def look_again(self) -> Neighbours:
        self.neighbours = self._list_again()
        return self.neighbours

    # Before the lease.

    def take_turn(self, view: View) -> Need | None:
        """Says whether the version may run, and makes that so. None if its row has changed.

        If an older version holds it, that one will wake it, so its check may be acknowledged.
        """
        self._began_as_newest = self.neighbours.is_newest
        own = self.neighbours.own_check or self._check
        self._uploaded, older = own.time, self.neighbours.older()
        follower = Follower(view.check.version_id, view.check.size, int(self._uploaded.timestamp()))
        if self._config.versions == "ordered":
            return self._follow_the_one_before(view, follower, older)
        need = judge.need(view, newer=self.neighbours.newer())
        if (isinstance(need, Runnable) and need.skip) or not self.takes_a_turn(view):
            return need
        turn = self._make_way(view, follower, older)
        if not (isinstance(turn, Runnable) and isinstance(need, Held)):
            return turn
        # It holds back for a correction, and the next version need not look below it again.
        return None if self._ledger.apply(view.row, events.Queue(NOBODY)).refused else need

    def takes_a_turn(self, view: View) -> bool:
        """Under "latest", a version of a type that the consumer does not take ends no other."""
        is_ordered = self._config.versions == "ordered"
        return is_ordered or self.neighbours.is_alone or view.has_taken_type()

    def _follow_the_one_before(
        self, view: View, follower: Follower, older: Iterator[View]
    ) -> Need | None:
        def noting_those_passed(each: View) -> View:
            self._passed_over |= judge.predecessor([each]) is None
            return each

        older, self._passed_over = map(noting_those_passed, older), False
        while ahead := judge.predecessor(older):
            self._came_after = ahead.check
            if not judge.is_due(ahead):
                # Its id there shows a version that turns up in between that this one went past.
                self._ledger.apply(ahead.row, events.Follow(follower))
                self._take_trouble_from(ahead)
                return Runnable()
            if (ahead := self._queue_behind(ahead, view, follower)) is None:
                return None
            if judge.is_due(ahead):
                return Held(Hold.TURN, by=ahead)
            older = chain([ahead], older)
        self._came_after = None
        return Runnable()

    def _make_way(self, view: View, follower: Follower, older: Iterator[View]) -> Need | None:
        """Ends each older version that has not ended, unless a handler may be running it."""
        for each in judge.in_the_way(map(self._take_trouble_from, self._with_shortcuts(older))):
            row = each.row
            while not row.final:
                waited = row if isinstance(row.phase, Deferred) else None
                row, refused = self._ledger.apply(row, events.Supersede(Reason.SUPERSEDED, row))
                if refused == Refused.HELD:
                    ahead = self._queue_behind(each.with_row(row, self._clock()), view, follower)
                    if ahead is None:
                        return None
                    if ahead.row.handler_until > self._clock():
                        return Held(Hold.TURN, by=ahead)
                    row = ahead.row
                elif not refused:
                    self.superseded = self.superseded or waited
        return Runnable()

    def _take_trouble_from(self, older: View) -> View:
        left = judge.trouble_left_by(older.row, self._uploaded.timestamp())
        self.failing_since = self.failing_since or left
        return older

    def _with_shortcuts(self, older: Iterator[View]) -> Iterator[View]:
        """A version that queued had ended all between itself and the one that it waited for."""
        for each in older:
            yield each
            if ahead := each.row.place.ahead:
                yield self.neighbours.view(replace(each.check, version_id=ahead, etag=""))

    def _queue_behind(self, ahead: View, view: View, follower: Follower) -> View | None:
        """Returns that version as it is afterwards. None if this one's own row has changed.

        Its own row comes first, so that it is owed whatever a deploy does while it waits. The
        other's last write returns that row, so either it sees this follower, or is seen to have
        ended.
        """
        # Its check may be lost. Send, then queue: after a failure in between, a retry sends again.
        is_idle = isinstance(judge.need(ahead), Runnable) and not ahead.row.place.ahead
        if is_idle and view.row.place.ahead != ahead.row.version_id:
            self._send(ahead.check)
        if self._ledger.apply(view.row, events.Queue(ahead.row.version_id)).refused:
            return None
        self._ledger.apply(ahead.row, events.Follow(follower))
        return self.neighbours.view(ahead.check)

    def is_still_its_turn(self) -> bool:
        """Under the lease, for a version that passed over one that was not ready.

        That one may have begun in between, and found no sign of this one.
        """
        if not self._passed_over:
            return True
        ahead = judge.predecessor(self.look_again().older())
        is_the_same = ahead and self._came_after and ahead.row.identity == self._came_after.identity
        return not ahead or bool(is_the_same and not judge.is_due(ahead))

    def dated(self, uploaded: str) -> str:
        """An event is dated by its upload's end, so a slow one could pass for the newest."""
        if self._began_as_newest or not self._config.keeps_order:
            return uploaded
        return replace(self._check, time=self._uploaded, sequencer=uploaded.partition(" ")[2]).order

    # As it leaves.

    def restore(self, row: Row, last_effect: float | None) -> bool:
        """Has the newest version run again, if this one's effects may have come after the newest's.

        Returns whether this one ran in turn. It may raise `Sealed`.
        """
        had_effects = last_effect is not None
        # A newer version waits for one that it finds due, and this one has been due all along.
        if self._began_as_newest and row.lease and not (row.started_again or self._config.after):
            return True
        if not had_effects and (row.started_again or self._config.versions == "latest"):
            return False  # nothing is out of order, and the answer would only save a search
        if self.look_again().is_newest:
            return True
        if last_effect is not None and self._hand_over(row):
            return False
        if self._is_vouched_for(row):
            return True
        if last_effect is None:
            return not any(judge.has_begun(each.row) for each in self.neighbours.newer())
        return self.rerun_the_newest(last_effect)

    def _is_vouched_for(self, row: Row) -> bool:
        if not judge.has_held_its_place(row, self._config):
            return False
        if self._came_after:
            ahead: View | None = self.neighbours.view(self._came_after)
        else:  # a command has taken no turn
            ahead = judge.predecessor(self.neighbours.older())
        if not judge.vouches_for(ahead, row):
            return False
        # The newest few are listed anyway, and may have run under another mode, leaving no sign.
        newest = self.neighbours.views(
            islice(self.neighbours.newer_versions(), FIRST_PAGE), FIRST_PAGE
        )
        return not any(judge.has_begun(each.row) for each in newest)

    def _hand_over(self, row: Row) -> bool:
        """If the next version was restarted too, it can restore the order for both.

        Otherwise each version of a bulk redrive would search through all the rest.
        """
        place = row.place
        only_one = len(place.followers) == 1 and not place.unnamed_followers
        if not (only_one and row.started_again and self._config.versions == "ordered"):
            return False
        check = self._check_of(place.followers[0])
        taking = events.TakeOver(int(self._clock()))
        if self._ledger.apply(self._ledger.row(check), taking).refused:
            return False
        follower = self.neighbours.view(check)
        # This version may have begun that new run itself, and failed to send its check.
        if follower.row.run.number > 1 and follower.row.place.ahead != self._check.version_id:
            self._send(check)
        return judge.is_due(follower)

    def rerun_the_newest(self, last_effect: float = math.inf) -> bool:
        """Returns whether no newer version had begun. It may raise `Sealed`."""
        none_had_begun = True
        for each in self.look_again().newer():
            row = each.row
            none_had_begun &= not judge.has_begun(row)
            # Its upstream's next commit will run it again, and so after this version.
            if row.commit and isinstance(judge.need(each), Blocked):
                break
            if not (each.covered and judge.is_ready(each)):
                continue
            if each.check.time.timestamp() < last_effect + CLOCK_DOUBT_SECONDS:
                row, refused = self._ledger.apply(row, events.Restart(Cause.ORDER, row))
                if refused == Refused.SEALED:
                    raise Sealed(row.sealed_until)
            # Whoever started it again may have died before sending its check.
            if row.phase == Pending() and row.started_again and not row.place.ahead:
                self._send(each.check)
            # One that has never committed may yet be skipped, so the search goes on past it.
            if row.commit and (row.state == State.DONE or not row.ended):
                break
        return none_had_begun

    def wake(self, told: Tell) -> None:
        """Sends the check of each version that is queued behind this one."""
        if told.unnamed_followers:
            self._search_for_followers()
            return
        checks = list(map(self._check_of, told.followers))
        rows = self._ledger.rows([each.identity for each in checks])
        for check in checks:
            row = rows[check.identity]
            if row.place.ahead == self._check.version_id and not row.ended:
                self._send(check)

    def _search_for_followers(self) -> None:
        """For a row with more followers than it can name, or one that an earlier release marked.

        That release named nobody, and gave a queued version no row. So every newer version that
        is not known to be queued gets a check and queues afresh, and no later row has to search.
        """
        # Each may have queued under an earlier coverage, so it counts as asked for.
        newer = [replace(each, has_check=True) for each in self.look_again().newer()]
        idle = [x for x in reversed(newer) if isinstance(judge.need(x), Runnable)]
        unqueued = [each for each in idle if each.row.place.ahead is None]
        for each in unqueued:  # all the rows before any check, or one might find nobody ahead
            self._ledger.apply(each.row, events.Owe())
        queued = [x for x in reversed(newer) if x.row.place.ahead == self._check.version_id]
        for each in [*unqueued, *(x for x in queued if not x.row.ended)]:
            self._send(each.check)
        for row in [*(each.row for each in newer), self._ledger.row(self._check)]:
            if row.place.unnamed_followers:
                self._ledger.apply(row, events.ForgetUnnamed())

    def _check_of(self, follower: Follower) -> Check:
        uploaded = datetime.fromtimestamp(follower.uploaded, UTC)
        bucket, key = self._check.bucket, self._check.key
        return Check(bucket, key, follower.version_id, follower.size, uploaded)

    def _send(self, check: Check) -> None:
        self._sqs.send_message(QueueUrl=self._config.queue_url, MessageBody=check.to_body())
