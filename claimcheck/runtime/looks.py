"""How a mirror's delivery feeds the judge, and what it then hands to the attempt."""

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
from claimcheck.runtime.attempt import Setup
from claimcheck.runtime.claim import Withdrawn
from claimcheck.runtime.mirror import Pinned, Sight, look_at
from claimcheck.s3.downloads import Payload


class KeyLooks:
    """A first consumer looks at the key in S3, and a step at its ancestors' rows."""

    def __init__(
        self, setup: Setup, ledger: Ledger, check: Check, out_of_time: Callable[[], bool]
    ) -> None:
        self._setup, self._config, self._ledger = setup, setup.config, ledger
        self._check, self._out_of_time = check, out_of_time
        self._sight: Sight | None = None

    def view(self, row: Row) -> View:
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

    def under_the_lease(self, leased: View, token: str) -> View:
        """A step need not look again: its lease was refused if its inputs were out of date."""
        view = self._with_what_it_holds(leased)
        if view.content is None or view.content == view.row.content:
            return view
        row = self._ledger.apply(view.row, events.Retarget(token, view.content)).row
        return view.with_row(row, self._setup.clock())

    def payload(self, leased: View) -> tuple[Payload | Withdrawn, Callable[[], dict[str, str]]]:
        """With a way to get its tags."""
        config, content, sight = self._config, leased.row.content or NOTHING, self._sight
        if content.deleted:
            return Withdrawn(self._check), dict
        check = content.check(config.bucket, self._check.key)
        payload = Pinned(
            self._setup.clients.s3,
            check,
            self._out_of_time,
            config.max_payload_bytes,
            headers=sight.headers if sight else None,
        )
        if sight:
            return payload, lambda: sight.tags
        return payload, partial(payload.read_tags_unless_changed, content)
