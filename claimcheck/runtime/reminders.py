"""Reminders: one delayed check that stands for all the others of its row.

A mirror's check may not be dropped while a run is under way, since that run may have looked
before the check's change. But a key that is written often would fill the queue with checks that
wait. So the first sends a reminder and notes it in the row, and the rest rely on that note. The
reminder takes the note away before it looks, so it sees whatever the dropped checks were about.
"""

from collections.abc import Callable

from claimcheck.ledger import events
from claimcheck.ledger.row import Reminder, Row
from claimcheck.ledger.table import Ledger
from claimcheck.runtime.envelope import Envelope

_SOONEST_SECONDS = 2


class Reminders:
    def __init__(self, ledger: Ledger, envelope: Envelope, clock: Callable[[], float]) -> None:
        self._ledger, self._envelope, self._clock = ledger, envelope, clock

    def arrive(self, row: Row) -> Row:
        """Before the delivery's first look. It does nothing unless the check is a reminder."""
        number = self._envelope.reminder
        is_noted = number == row.reminder.number and row.reminder.due_at
        if not (is_noted or number > row.reminder.number):
            return row
        return self._ledger.apply(row, events.Arrive(number)).row

    def come_back_after_lease(self, row: Row, until: float, renewed_for: int | None) -> None:
        """Most runs end long before their lease would, so it looks often at first."""
        now = self._clock()
        seconds = renewed_for or min(until - now, (now - (row.updated_at or now)) / 2)
        self.come_back(row, max(_SOONEST_SECONDS, seconds))

    def come_back(self, row: Row, seconds: float) -> None:
        """Sees to it that a check arrives within that time, so that this one may be acknowledged.

        A reminder that is overdue may have been lost, so it does not count.
        """
        now = self._clock()
        if now < row.reminder.due_at <= now + seconds + 1:
            return
        # Send, then note: stopping in between leaves a spare check.
        delay = self._envelope.remind(number := row.reminder.number + 1, seconds)
        self._ledger.apply(row, events.Expect(Reminder(number, round(now + delay, 3))))
