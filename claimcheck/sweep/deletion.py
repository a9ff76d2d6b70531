"""Deleting the payloads whose time has come, and that nothing holds. When in doubt, one stays."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.ledger import events
from claimcheck.ledger.content import digest_of
from claimcheck.ledger.judge import Finished, NotOurs
from claimcheck.ledger.row import Row
from claimcheck.ledger.table import Ledger
from claimcheck.model.checks import Check
from claimcheck.model.config import SWEEP_SECONDS, Client
from claimcheck.model.names import output_prefix, payload_of, version_and_name, version_prefix
from claimcheck.model.states import Reason, State
from claimcheck.s3.versions import Version, versions
from claimcheck.sets import parts
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.standings import Standing, is_older

# A seal outlasts the invocation that set it, and then lapses, so a killed sweep blocks nobody.
SEAL_SECONDS = 2 * SWEEP_SECONDS
_DAY = 86_400


@dataclass
class Listed:
    """One version, with each consumer that covers it or has a row for it."""

    version: Version
    standings: list[Standing] = field(default_factory=list)
    held: bool = False


class NotDeleted(Exception):
    """A call failed while this version was being deleted. Its key's newer versions then stay."""

    def __init__(self, check: Check) -> None:
        self.check = check


class Retention:
    def __init__(self, deployment: Deployment) -> None:
        self._s3 = deployment.client("s3")
        self._hours = deployment.operations.delete_after_done_hours
        # Without `unfinished_days`, the bucket's own rule does this, or its owner.
        storage = deployment.storage
        self._days = None if storage.unfinished_days is None else storage.noncurrent_days

    def may_delete_from(self, key: Sequence[Version]) -> bool:
        return self._hours is not None or any(map(self._is_out_of_date, key))

    def delete_due(
        self, newest_first: Sequence[Listed], candidates: Sequence[Listed], *, has_more: bool
    ) -> Iterator[Check]:
        """Deletes from the `candidates` among one key's versions, oldest first.

        If the key `has_more` versions than these, any of those older ones may stay or be held.
        """
        older_stays, older_is_held = has_more, has_more
        last_done = {
            x.consumer.name: each
            for each in reversed(newest_first)
            for x in each.standings
            if x.row.state == State.DONE
        }
        for each in reversed(candidates):
            # The held version must not become the latest, and a done one runs again after it.
            needed = older_is_held and any(
                each is x for x in (newest_first[0], *last_done.values())
            )
            # Deleting early must not make an older version current.
            due = self._is_out_of_date(each.version) or (not older_stays and self._is_done(each))
            try:
                if due and not (each.held or needed) and _seal(each.standings):
                    yield from self._delete(each, newest=each is newest_first[0])
                    continue
            except (BotoCoreError, ClientError) as error:
                raise NotDeleted(each.version.check) from error
            # A refused seal means that someone has just reopened it.
            older_stays, older_is_held = True, older_is_held or each.held or due

    def _delete(self, sealed: Listed, *, newest: bool) -> Iterator[Check]:
        check, expiring = sealed.version.check, []
        for each in sealed.standings:
            row = each.row
            # First, since once the version has gone, nothing shows that it was the newest.
            if not keep_for_get(self._s3, each.consumer, row, newest, check):
                expiring.append((each.consumer, row))
        self._s3.delete_object(**check.address)
        yield check
        for consumer, row in expiring:
            let_expire(consumer, row)

    def _is_out_of_date(self, version: Version) -> bool:
        """As S3 counts the days of a noncurrent version: up to the next midnight, in UTC."""
        if self._days is None or version.replaced_at is None:
            return False
        return (
            time.time()
            >= (math.floor(version.replaced_at.timestamp() / _DAY) + 1 + self._days) * _DAY
        )

    def _is_done(self, each: Listed) -> bool:
        if self._hours is None:
            return False
        rows = [x.row for x in each.standings if x.row.exists]
        return (
            all(map(_is_through, each.standings))
            and all(is_older(row.updated_at or 0, self._hours * 3600) for row in rows)
            and any(row.state == State.DONE for row in rows)
            and not any(row.state == State.ERASED for row in rows)  # `erase` has that in hand
        )


def _is_through(each: Standing) -> bool:
    """Deleting early must not rule out a backfill, unless the version is obsolete."""
    return isinstance(each.need, Finished) or (isinstance(each.need, NotOurs) and not each.reported)


def keep_for_get(
    s3: Client, consumer: DeployedConsumer, row: Row, newest: bool, check: Check | None = None
) -> bool:
    """Keeps a row for good if `get` needs it. `newest` is whether it may be its key's last."""
    if kept := _disowns_outputs(s3, consumer, row, newest):
        if check and not row.uploaded:
            consumer.ledger.apply(row, events.SetUploaded(check.order))
        if row.expires_at:
            consumer.ledger.apply(row, events.SetExpiry(None, row))
    return kept


def let_expire(consumer: DeployedConsumer, row: Row) -> None:
    """For a row whose version has gone, so that it need no longer outlast it."""
    if row.exists and (days := consumer.config.ledger_ttl_days):
        now = int(time.time())
        # Never at once, since the same sweep may yet find a letter that needs the row.
        soonest = min(row.expires_at or now, now + _DAY)
        until = max((row.updated_at or now) + days * _DAY, soonest)
        if consumer.config.keeps_rows:  # its time starts now, however long ago it was written
            until = row.expires_at or now + days * _DAY
        if until != row.expires_at:
            set_expiry(consumer, row, until)


def set_expiry(consumer: DeployedConsumer, row: Row, at: int | None) -> None:
    """A file's parts last as long as its row. They come first, so that stopping repeats them."""
    if consumer.config.each_output_of:
        with ThreadPoolExecutor(8) as pool:
            own = (x for x in parts.rows_of(consumer.ledger, row) if not x.is_forgotten)
            while batch := list(islice(own, 1000)):
                due = (each for each in batch if each.expires_at != at)
                list(pool.map(lambda x: consumer.ledger.apply(x, events.SetExpiry(at, x)), due))
    consumer.ledger.apply(row, events.SetExpiry(at, row))


def outputs_for(s3: Client, bucket: str, row: Row) -> Iterator[Version]:
    """All that were written for that version, with its manifests and its parts' outputs."""
    listed = versions(s3, bucket, version_prefix(*row.identity).removesuffix("/"))
    folders = ((payload_of(version_and_name(row.key, x.check.key)[0]), x) for x in listed)
    return (each for version_id, each in folders if version_id == row.version_id)


def _disowns_outputs(s3: Client, consumer: DeployedConsumer, row: Row, newest: bool) -> bool:
    """Whether, without it, `get` would serve an uncommitted output or a replaced version's."""
    if not (bucket := consumer.config.output_bucket) or row.state == State.ERASED:
        return False
    if consumer.config.each_output_of:  # `get` serves no part's output
        return False
    listed = versions(s3, bucket, version_prefix(*row.identity)) if row.exists else ()
    if not (own := {each.check.version_id for each in listed if not each.replaced_at}):
        if not newest or row.reason == Reason.SUPERSEDED:
            return False
        return any(not each.replaced_at for each in versions(s3, bucket, output_prefix(row.key)))
    if row.state != State.DONE:
        return True
    whole = consumer.ledger.with_results(row)
    if whole.commit and whole.commit.manifest:  # which the sweep may not read
        return not whole.commit.manifest.endswith(digest_of(sorted(own)))
    committed = whole.outputs
    return committed is not None and not own <= set(committed.values())


def _seal(standings: list[Standing]) -> bool:
    """A `replay` or `tag` that came first fails a seal, and one that comes later is refused.

    Each standing is left with its sealed row, or the next write to that row would fail once.
    """
    now, ours = time.time(), list[tuple[Ledger, Row]]()
    until = round(now + SEAL_SECONDS, 3)  # as it is stored
    for index, each in ((n, x) for n, x in enumerate(standings) if x.row.exists):
        sealed, refused = each.consumer.ledger.apply(each.row, events.Seal(until, each.row))
        if refused:
            for ledger, row in ours:
                ledger.apply(row, events.Unseal(until))
            return False
        standings[index] = replace(each, view=each.view.with_row(sealed, now))
        if each.row.sealed_until <= now:  # otherwise another sweep may be relying on it
            ours.append((each.consumer.ledger, sealed))
    return True
