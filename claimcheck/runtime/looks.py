"""How a mirror's delivery feeds the judge, and what it then hands to the attempt.

A folder and a part are rows of the same kind, and each has a subclass that looks in its own way.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from claimcheck.ledger import events
from claimcheck.ledger.content import NOTHING
from claimcheck.ledger.judge import View
from claimcheck.ledger.row import Row
from claimcheck.ledger.table import Ledger
from claimcheck.model.checks import Check, News
from claimcheck.runtime.attempt import Setup, Subject
from claimcheck.runtime.claim import Claim, Withdrawn
from claimcheck.runtime.envelope import Envelope
from claimcheck.runtime.mirror import Pinned, Sight, look_at
from claimcheck.runtime.outcomes import Outcome
from claimcheck.runtime.reminders import Reminders


class KeyLooks:
    """A first consumer looks at the key in S3, and a step at its ancestors' rows."""

    uses_reminders = True

    def __init__(
        self, setup: Setup, envelope: Envelope, check: Check, out_of_time: Callable[[], bool]
    ) -> None:
        self._setup, self._config, self._clock = setup, setup.config, setup.clock
        self._ledger = Ledger(setup.clients.dynamodb, setup.config, setup.clock)
        self._envelope, self._check, self._out_of_time = envelope, check, out_of_time
        self._reminders = Reminders(self._ledger, envelope, setup.clock)
        self._sight: Sight | None = None

    def first_row(self) -> Row:
        return self._reminders.arrive(self._ledger.row(self._check))

    def sift(self, row: Row) -> Outcome | None:
        """How the delivery ends, if its check is not worth a look."""
        return None

    def view(self, row: Row) -> View | Outcome:
        """It looks after the row was read, so what it finds is no older than what that says."""
        setup, identity = self._setup, self._check.identity
        above = self._ledger.rows_of_ancestors([identity])
        ancestors = {name: rows[identity] for name, rows in above.items()}
        view = View(self._config, self._check, row, ancestors, setup.clock(), setup.covered_since)
        if row.handler_until > view.now:  # the judge will hold it, whatever the key holds
            return replace(view, has_check=True)
        view = self._with_what_it_holds(view)
        content = view.content or NOTHING
        # Any other event may be about an old version, and must not start a backfill.
        is_asked_for = self._check.news in (News.UPLOAD, News.REQUEST)
        is_deletion = view.held == NOTHING
        check = replace(self._check, time=datetime.fromtimestamp(content.uploaded, UTC))
        return replace(view, check=check, has_check=is_asked_for or is_deletion)

    def _with_what_it_holds(self, view: View) -> View:
        config = self._config
        if config.after or view.row.is_being_erased or not config.covers(self._check.key):
            return view
        self._sight = look_at(self._setup.clients.s3, self._config, self._check.key)
        return replace(view, held=self._sight.content)

    def lease(self, event: events.Lease) -> events.Lease:
        return event

    def under_the_lease(self, leased: View, token: str) -> View | None:
        """None if it must not run after all. A step need not look again, since its lease was
        refused if its inputs were out of date."""
        return self._retargeted(self._with_what_it_holds(leased), token)

    def _retargeted(self, view: View, token: str) -> View:
        if view.content is None or view.content == view.row.content:
            return view
        row = self._ledger.apply(view.row, events.Retarget(token, view.content)).row
        return view.with_row(row, self._setup.clock())

    def subject(self, leased: View) -> Subject | Outcome:
        """What the attempt is to run on, or else how it ends with no handler."""
        config, content, sight = self._config, leased.row.content or NOTHING, self._sight
        key = self._check.key + (config.complete_when or "")  # a folder's payload is its marker

        def furnish(claim: Claim) -> None:
            claim._row = self._check
            claim.folder = self._check.key if config.folder else None

        if content.deleted:
            return Subject(Withdrawn(self._check), dict, furnish)
        payload = Pinned(
            self._setup.clients.s3,
            content.check(config.bucket, key),
            self._out_of_time,
            config.max_payload_bytes,
            headers=sight.headers if sight else None,
        )
        if sight:
            return Subject(payload, lambda: sight.tags, furnish)
        if config.folder:  # which does not follow its marker's tags
            return Subject(payload, payload.read_tags, furnish)
        return Subject(payload, partial(payload.read_tags_unless_changed, content), furnish)

    def doubt(self, row: Row, token: str) -> Row:
        """For a lease whose handler may have run on after losing it."""
        return self._ledger.apply(row, events.Doubt(token)).row

    def tell(self, row: Row) -> None:
        """Whoever must hear of the row, besides the later steps."""
