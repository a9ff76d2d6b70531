"""How a version leaves its key's line: restore the order, end the row, and tell the next.

A delivery uses it, and so do `discard` and `erase`. The steps are in that order so that stopping
anywhere leaves a check, or a command to repeat, that will do the rest. Only a version that a
newer one supersedes does without it, since that newer one is what comes next.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from claimcheck.ledger import events
from claimcheck.ledger.machine import to_tell
from claimcheck.ledger.row import Row
from claimcheck.ledger.table import Applied, Ledger
from claimcheck.model.checks import Check
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.errors import ClaimCheckError
from claimcheck.runtime.order import Order
from claimcheck.runtime.reporting import Announcer
from claimcheck.runtime.retries import AWS_ERRORS, TimeLeft
from claimcheck.s3.clients import Clients

T = TypeVar("T")


class NotTold(ClaimCheckError):
    """The row is written, but the next step or the next version has not heard."""


class Leaving:
    def __init__(
        self,
        config: ConsumerConfig,
        clients: Clients,
        check: Check,
        covered_since: Callable[[], float],
        clock: Callable[[], float],
        time_left: TimeLeft | None = None,
        also_tell: Callable[[Row], None] | None = None,
    ) -> None:
        self._also_tell = also_tell  # for a part, which sends the next of its lane
        self.order = Order(config, clients, check, covered_since, clock)
        self._config, self._check, self._clock = config, check, clock
        self._ledger = Ledger(clients.dynamodb, config, clock)
        self._announcer = Announcer(clients.events, config)
        self._time_left = time_left

    def leave(
        self,
        row: Row,
        end: Callable[[bool], Applied] | None = None,
        *,
        had_effects: bool | None = None,
    ) -> Applied:
        """`end` writes the row's end, and is told whether the version ran in turn.

        With no `end`, the row stays as it is: it has been erased, or it cannot run because it is
        blocked or no longer covered. Only the holder of the lease gives `had_effects`.

        It raises `Sealed`, and leaves the row alone, if the order cannot be restored yet.
        """
        holds_lease, in_turn = had_effects is not None, False
        last_effect = (math.inf if had_effects else None) if holds_lease else self._last_effect(row)
        # Even with no effects, a delivery finds out whether it ran in turn, for the next version.
        if self._config.keeps_order and (last_effect or holds_lease):
            restoring = partial(self.order.restore, row, last_effect)
            in_turn = self._call(restoring, to_the_end=True)
        left = Applied(row)
        if end:
            left = end(in_turn)
        elif last_effect and last_effect < math.inf:
            self._ledger.apply(row, events.ForgetCalls(row))
        if not left.refused:
            self.tell(left.row, stands_aside=end is None)
        return left

    def _last_effect(self, row: Row) -> float | None:
        """The latest that its handler can have had an effect, or None if that needs no repair."""
        is_running = row.handler_until > self._clock()
        # A live lease's own delivery restores the order.
        if not row.place.calls or (row.lease and is_running):
            return None
        return math.inf if is_running else max(row.updated_at or 1, row.handler_until)

    def after_losing_the_lease(self) -> None:
        """A handler that ran on may have had its effects after those of any newer version."""
        if self._config.keeps_order:
            self._call(self.order.rerun_the_newest)

    def tell(self, row: Row, *, stands_aside: bool = False) -> None:
        """The caller must keep its check until this has returned."""
        told = to_tell(row, self._config, stands_aside=stands_aside)
        try:
            if told.commit:
                self._call(lambda: self._announcer.done(self._check, row))
            self._call(lambda: self.order.wake(told))
            if self._also_tell:
                self._call(partial(self._also_tell, row))
        except AWS_ERRORS as error:
            who = f"what comes after {self._check.key}"
            raise NotTold(f"could not tell {who}, which the sweep will: {error}") from error

    def _call(self, work: Callable[[], T], *, to_the_end: bool = False) -> T:
        """A delivery tries again while it has time. A command is repeated by its operator."""
        return self._time_left.call(work, to_the_end=to_the_end) if self._time_left else work()
