"""The other versions of a key, as the judge sees them. S3's listing says which is newer.

Nothing is listed or read until the judge asks, so a delivery does not pay for a key's history.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import islice

from claimcheck.ledger.judge import View
from claimcheck.ledger.table import MAX_BATCH, Ledger
from claimcheck.model.checks import Check
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.errors import Unprocessable
from claimcheck.model.names import declared_types
from claimcheck.model.states import Reason
from claimcheck.s3.clients import Clients
from claimcheck.s3.downloads import Payload
from claimcheck.s3.versions import FIRST_PAGE, Version, history


class Neighbours:
    """One listing of a key, made only as far as it is read, and the judge's views of it."""

    def __init__(
        self,
        config: ConsumerConfig,
        clients: Clients,
        check: Check,
        covered_since: Callable[[], float],
        clock: Callable[[], float],
    ) -> None:
        self._config, self._s3, self._check = config, clients.s3, check
        self._covered_since, self._clock = covered_since, clock
        self._ledger = Ledger(clients.dynamodb, config, clock, results=False)
        self._unread = history(self._s3, check.bucket, check.key)
        self._read: list[Version] = []

    def _listed(self) -> Iterator[Version]:
        """Newest first. It can be read again at no cost."""
        index = 0
        while True:
            if index == len(self._read):
                if (version := next(self._unread, None)) is None:
                    return
                self._read.append(version)
            yield self._read[index]
            index += 1

    def _is_own(self, version: Version) -> bool:
        return version.check.version_id == self._check.version_id

    @property
    def is_newest(self) -> bool:
        return all(map(self._is_own, islice(self._listed(), 1)))

    @property
    def is_alone(self) -> bool:
        return all(map(self._is_own, islice(self._listed(), 2)))

    def with_key_facts(self, view: View) -> View:
        """With whether S3 serves this version, and whether its key is deleted."""
        newest = next(self._listed(), None)
        return replace(
            view,
            current=bool(newest and self._is_own(newest) and not newest.replaced_at),
            deleted=bool(newest and newest.deleted_at(self._config.retention_days)),
        )

    @cached_property
    def own_check(self) -> Check | None:
        """Dated by S3, or None if the version has gone."""
        for each in islice(self._listed(), FIRST_PAGE):
            if self._is_own(each):
                return each.check
        if len(self._read) < FIRST_PAGE:
            return None
        try:
            uploaded = Payload(self._s3, self._check).headers()["LastModified"]
        except Unprocessable as failure:
            return None if failure.reason == Reason.PAYLOAD_MISSING else self._check
        return replace(self._check, time=uploaded)

    def newer_versions(self) -> Iterator[Version]:
        """Newest first. If this version has gone, every listed version counts as newer."""
        for each in self._listed():
            if self._is_own(each):
                return
            yield each

    def newer(self) -> Iterator[View]:
        return self.views(self.newer_versions())

    def older(self) -> Iterator[View]:
        """Nearest first. Deep in a key, the listing starts at this version, unless it has gone."""
        if self.own_check is None:
            return iter(())
        listed = self._listed()
        if not any(map(self._is_own, islice(listed, FIRST_PAGE))):
            listed = history(self._s3, self._check.bucket, self._check.key, self._check.version_id)
        return self.views(listed)

    def views(self, versions: Iterable[Version], at_once: int = 1) -> Iterator[View]:
        """In batches that grow, since the first is nearly always enough."""
        remaining = iter(versions)
        while batch := list(islice(remaining, at_once)):
            views = self._views([each.check for each in batch])
            yield from (
                replace(view, current=not version.replaced_at)
                for version, view in zip(batch, views, strict=True)
            )
            at_once = min(MAX_BATCH, 2 * at_once)

    def view(self, check: Check) -> View:
        return self._views([check])[0]

    def _views(self, checks: Sequence[Check]) -> list[View]:
        identities = [each.identity for each in checks]
        own, above = self._ledger.rows(identities), self._ledger.rows_of_ancestors(identities)
        return [
            View(
                self._config,
                check,
                own[check.identity],
                {name: rows[check.identity] for name, rows in above.items()},
                self._clock(),
                self._covered_since,
                cache(partial(has_taken_type, self._config, Payload(self._s3, check))),
            )
            for check in checks
        ]


def has_taken_type(
    config: ConsumerConfig, payload: Payload, read_tags: Callable[[], dict[str, str]] | None = None
) -> bool:
    if config.types is None:
        return True
    with suppress(Unprocessable):
        tagged = declared_types((read_tags or payload.read_tags)())
        declared = tagged or declared_types(payload.headers()["Metadata"])
        return len(declared) == 1 and declared <= set(config.types)
    return False
