"""What the sweep does about a version that is unfinished: it sends its check, or reports it."""

import functools
import time
from collections.abc import Sequence

from aws_lambda_powertools import Logger

from claimcheck.ledger import events, judge
from claimcheck.ledger.judge import Held, NotOurs
from claimcheck.ledger.machine import expiry
from claimcheck.ledger.row import Row
from claimcheck.model.checks import Check
from claimcheck.model.states import State
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.queues import send_checks
from claimcheck.stage.standings import Standing, is_older
from claimcheck.sweep.deletion import set_expiry
from claimcheck.sweep.scope import DAY, ROTATION_DAYS, Scope, cell_of
from claimcheck.sweep.tasks import Findings

MAX_LOGGED = 100  # of each kind, by one invocation
# The rotation reaches each row this long before it would expire, with days to spare.
_EXPIRY_NOTICE_SECONDS = (ROTATION_DAYS + 15) * DAY


class Repairs:
    def __init__(
        self, deployment: Deployment, logger: Logger, scope: Scope, found: Findings
    ) -> None:
        self.deployment, self.logger, self.scope, self.found = deployment, logger, scope, found
        self._made_at = functools.cache(lambda name: deployment.consumer(name).ledger.made_at())

    def wants_attention(self, each: Standing) -> bool:
        """Whether `repair` would send, keep or report it."""
        if each.row.is_unreadable:
            return True
        if not each.open or each.state == State.DEAD:  # which its letter speaks for
            return False
        return each.stalled or each.is_far_back or not self._can_wait(each)

    def _can_wait(self, each: Standing) -> bool:
        need = each.need
        is_held = isinstance(need, Held) and not (need.by or judge.needs_a_check(each.view, need))
        return is_held or not is_older(each.changed_at, self.scope.older_than)

    def repair(self, found: Sequence[Standing]) -> None:
        sending = list[Standing]()
        for each in found:
            consumer, row, view, need = each.consumer, each.row, each.view, each.need
            self._keep_from_expiring(each)
            if not self.wants_attention(each):
                continue
            if row.is_unreadable:
                self.report("row cannot be read", consumer.name, row)
            elif each.is_far_back:
                self.report("version is far back in its rate's line", consumer.name, row)
            elif self._can_wait(each):
                self.report("stalled version", consumer.name, row)
            elif judge.needs_a_check(view, need) and consumer.name not in self.scope.held_back:
                sending.append(each)
            else:
                if (owed := not isinstance(need, NotOurs)) or self.predates_upgrade(each):
                    consumer.ledger.apply(row, events.Keep(owed))
                if each.reported:
                    self.report("unfinished version", consumer.name, row)
        for name in dict.fromkeys(each.consumer.name for each in sending):
            self._send([each for each in sending if each.consumer.name == name])

    def _keep_from_expiring(self, each: Standing) -> None:
        """A row has to outlast its version, which has just been listed."""
        row, held, now = each.row, each.view.held, time.time()
        is_expiring = row.final and row.expires_at and row.expires_at < now + _EXPIRY_NOTICE_SECONDS
        if is_expiring and not (held and held.deleted):
            set_expiry(each.consumer, row, expiry(each.consumer.config, now))

    def _send(self, own: Sequence[Standing]) -> None:
        """Send, then note it: stopping in between sends a spare check, and raises no alarm."""
        consumer = own[0].consumer
        send_checks(self.deployment.client("sqs"), consumer, [x.check.to_body() for x in own])
        for each in own:
            consumer.ledger.apply(each.row, events.Keep(True, repaired_at=time.time()))
            # This sweep may have sent it itself, from a range that was killed and run again.
            if 0 < each.row.repaired_at <= self.scope.began and each.reported:
                self.report("unfinished version", consumer.name, each.row)
            else:
                self._note(self.found.repaired, "lost check sent again", consumer.name, each.row)

    def predates_upgrade(self, each: Standing) -> bool:
        """An earlier release dated no coverage, so a version that it left with no row may have
        been owed. It is kept and put on record, but only `reconcile --fix` sends it."""
        consumer = each.consumer
        unowed = isinstance(each.need, NotOurs) and each.reported
        if (
            not unowed
            or each.row.exists
            or each.row_may_have_expired
            or consumer.config.follows_content
        ):
            return False
        unchanged = consumer.coverage_changes == 0 and not self.deployment.storage.existing_bucket
        return unchanged and each.check.time.timestamp() > self._made_at(consumer.name)

    def report(self, message: str, consumer: str, row: Row) -> None:
        self._note(self.found.unfinished, message, consumer, row)

    def _note(self, counts: dict[str, int], message: str, consumer: str, row: Row) -> None:
        self.mark(row.key)  # it may have no row that would lead the next sweep to it
        counts[consumer] = counts.get(consumer, 0) + 1
        if counts[consumer] <= MAX_LOGGED:
            where = {"consumer": consumer, "key": row.key, "version_id": row.version_id}
            self.logger.warning(message, extra=where | {"state": row.state})

    def mark(self, key: str) -> None:
        """Has the next walk of the bucket look at that key, in this sweep or the next."""
        self.found.mark(cell_of(key))

    def left_behind(self, message: str, version: Check | Row, **more: str) -> None:
        self.found.left_behind += 1
        if self.found.left_behind <= MAX_LOGGED:
            where = {"key": version.key, "version_id": version.version_id}
            self.logger.warning(message, extra=where | more)
