"""The daily sweep: the bucket against every ledger, a page at a time.

A state machine calls `handler` again for as long as it returns a cursor.
"""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

from aws_lambda_powertools import Logger
from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.model.checks import Check
from claimcheck.model.config import SWEEP_SECONDS, Client, service_name
from claimcheck.model.errors import describe
from claimcheck.model.ledger import Ledger, Marker
from claimcheck.model.names import version_prefix
from claimcheck.model.rows import FINAL, Row, State
from claimcheck.runtime.reporting import count
from claimcheck.s3.versions import Version, versions, whole_keys
from claimcheck.stage.deployment import DeployedConsumer, Deployment, depth, new_session
from claimcheck.stage.standings import (
    DEFAULT_AGE_SECONDS,
    Rows,
    Standing,
    is_older,
    of_key,
    read_rows,
)

# A seal outlasts the invocation that set it, and then lapses, so a killed sweep blocks nobody.
SEAL_SECONDS = 2 * SWEEP_SECONDS
Standings = Sequence[Standing]  # with each consumer that covers it


def delete_finished(s3: Client, newest_first: Sequence[Standings], hours: int) -> Iterator[Check]:
    """For all the versions of one key. Oldest first, or an old one would become current."""
    for version in reversed(newest_first):
        if not (is_due(version, hours) and _seal(version)):
            return
        s3.delete_object(**version[0].check.address)
        yield version[0].check


def is_due(version: Standings, hours: int) -> bool:
    rows = [each.row for each in version if each.row.updated_at is not None]
    return (
        # A step with no row may be final too: it is skipped when its upstream is.
        all(each.state in FINAL and not each.position.behind for each in version)
        and all(row.state in FINAL and is_older(row.updated_at or 0, hours * 3600) for row in rows)
        and any(row.state == State.DONE for row in rows)
        and not any(row.state == State.ERASED for row in rows)  # `erase` has that in hand
    )


def _seal(version: Standings) -> bool:
    """A `replay` or `tag` that came first fails a seal, and one that comes later is refused."""
    now = time.time()
    ours: list[tuple[Ledger, Row]] = []
    for each in (each for each in version if each.row.updated_at is not None):
        sealed = each.consumer.ledger.seal(each.row, now + SEAL_SECONDS)
        if sealed is None:
            for ledger, row in ours:
                ledger.seal(row, None)
            return False
        if each.row.sealed_until <= now:  # otherwise another sweep may be relying on it
            ours.append((each.consumer.ledger, sealed))
    return True


MAX_LOGGED = 100
_WEEK = 7 * 86_400
_COUNTS_LAG_SECONDS = 300
_DELETING_THREADS = 16


@dataclass
class Cursor:
    """Where a sweep is, and what it has found so far. It travels as JSON."""

    letters: dict[str, int]  # each DLQ's count, taken at the start
    counted_before: float  # a version that died before this has its letter in that count
    ledger: str | None = None  # the consumer whose ledger is being read; None for the bucket
    marker: Marker = None
    unfinished: dict[str, int] = field(default_factory=dict)
    dead: dict[str, int] = field(default_factory=dict)
    deleted: int = 0
    left_behind: int = 0


class Sweep:
    def __init__(
        self, deployment: Deployment, logger: Logger, older_than: float, cursor: Cursor | None
    ) -> None:
        self._deployment, self._logger, self._older_than = deployment, logger, older_than
        self._s3, sqs = deployment.client("s3"), deployment.client("sqs")
        self._pages: Iterator[list[list[Version]]] | None = None
        self.cursor = cursor or Cursor(
            counted_before=time.time() - min(older_than, _COUNTS_LAG_SECONDS),
            letters={
                each.name: depth(sqs, each.config.dlq_url).total
                for each in deployment.consumers
                if not each.config.intake  # which has no versions to sweep
            },
        )

    def advance(self) -> bool:
        """Does one page, and says whether there is more."""
        cursor, deployment = self.cursor, self._deployment
        if cursor.ledger:
            cursor.marker = self._erased_rows(deployment.consumer(cursor.ledger), cursor.marker)
        else:
            cursor.marker = self._versions(cursor.marker or {})
        if cursor.marker:
            return True
        writers = [each.name for each in deployment.consumers if each.config.output_bucket]
        cursor.ledger = min((x for x in writers if x > (cursor.ledger or "")), default=None)
        return cursor.ledger is not None

    def finish(self) -> Cursor:
        # A DLQ that was purged has no alarm left to speak for its dead versions.
        for name, dead in self.cursor.dead.items():
            if (missing := dead - self.cursor.letters.get(name, 0)) > 0:
                self._logger.warning(
                    "dead versions have no letter", consumer=name, versions=missing
                )
                _add(self.cursor.unfinished, name, missing)
        return self.cursor

    def _versions(self, marker: dict[str, Any]) -> Marker:
        deployment = self._deployment
        if deployment.operations.delete_after_done_hours is not None:
            deployment.refresh()  # a consumer that has just been added must hold deletion off
        if self._pages is None:  # kept from page to page, since it reads ahead
            listed = versions(self._s3, deployment.bucket, after=marker.get("after", ""))
            self._pages = whole_keys(listed)
        keys = next(self._pages, [])
        checks = [each.check for own in keys for each in own]
        rows = read_rows([x for x in deployment.consumers if not x.config.intake], checks)
        found = [self._of_key(own, rows) for own in keys]
        for version in (each for own in found for each in own):
            self._report(version)
        if (hours := deployment.operations.delete_after_done_hours) is not None:
            self._delete(found, hours)
        return {"after": checks[-1].key} if checks else None

    def _of_key(self, listed: list[Version], rows: Rows) -> list[Standings]:
        """Newest first. A version that is no consumer's concern is left out."""
        found: dict[Check, list[Standing]] = {each.check: [] for each in listed}
        for consumer in self._deployment.consumers:
            for each in of_key(self._deployment, consumer, listed, rows):
                found[each.check].append(each)
        return [each for each in found.values() if each]

    def _report(self, version: Standings) -> None:
        cursor, check = self.cursor, version[0].check
        for each in version:
            _keep_row(each)
        if any(self._erased_long_ago(each.row) for each in version):
            self._left_behind("erased claim still has its payload", check)
        if not is_older(check.time.timestamp(), self._older_than):
            return
        for each in version:
            name = each.consumer.name
            if each.lettered and (each.row.updated_at or 0) <= cursor.counted_before:
                _add(cursor.dead, name)
            if each.unfinished and _add(cursor.unfinished, name) <= MAX_LOGGED:
                where = {"key": check.key, "version_id": check.version_id}
                self._logger.warning(
                    "unfinished version", extra={"consumer": name, **where, "state": each.state}
                )

    def _delete(self, keys: Sequence[Sequence[Standings]], hours: int) -> None:
        def delete(versions: Sequence[Standings]) -> tuple[list[Check], Exception | None]:
            deleted: list[Check] = []
            try:
                for check in delete_finished(self._s3, versions, hours):
                    self._logger.info("payload deleted", key=check.key, version_id=check.version_id)
                    deleted.append(check)
            except (BotoCoreError, ClientError) as error:
                return deleted, error
            return deleted, None

        with ThreadPoolExecutor(_DELETING_THREADS) as pool:
            for own, (deleted, error) in zip(keys, pool.map(delete, keys), strict=True):
                self.cursor.deleted += len(deleted)
                if error:
                    kept = own[-1 - len(deleted)][0].check
                    self._left_behind("payload could not be deleted", kept, detail=describe(error))

    def _erased_rows(self, consumer: DeployedConsumer, marker: Marker) -> Marker:
        """S3 has no fence, so a worker that was frozen during an erasure can write afterwards."""
        rows, following = consumer.ledger.page(State.ERASED, marker)
        for row in filter(self._erased_long_ago, rows):
            found = self._s3.list_object_versions(
                Bucket=consumer.config.output_bucket, Prefix=version_prefix(*row.identity)
            )
            if found.get("Versions"):
                self._left_behind("erased claim still has an output", row, consumer=consumer.name)
        return following

    def _erased_long_ago(self, row: Row) -> bool:
        return row.state == State.ERASED and is_older(row.updated_at or 0, self._older_than)

    def _left_behind(self, message: str, version: Check | Row, **more: str) -> None:
        self.cursor.left_behind += 1
        if self.cursor.left_behind <= MAX_LOGGED:
            where = {"key": version.key, "version_id": version.version_id}
            self._logger.warning(message, extra=where | more)


def _add(counts: dict[str, int], name: str, more: int = 1) -> int:
    counts[name] = counts.get(name, 0) + more
    return counts[name]


def _keep_row(standing: Standing) -> None:
    """A version that outlived its row, as after the retention is raised, would look unprocessed."""
    expires_at, now = standing.row.expires_at, int(time.time())
    if expires_at and expires_at < now + _WEEK:
        standing.consumer.ledger.keep_longer(standing.row, now + 4 * _WEEK)


RESERVE_SECONDS = 120  # for the page that is under way


def handler(event: dict[str, Any], context: Any) -> dict[str, Any]:
    """It sends no checks. It raises if it cannot go on, so that silence means all is well."""
    name, stage = os.environ["CLAIMCHECK_NAME"], os.environ["CLAIMCHECK_STAGE"]
    service = service_name(name, stage, "sweep")
    options = {
        "older_than": event.get("older_than", DEFAULT_AGE_SECONDS),
        "time_limit": event.get("time_limit", SWEEP_SECONDS),
    }
    left = context.get_remaining_time_in_millis() / 1000 - RESERVE_SECONDS
    stop_at = time.monotonic() + min(left, options["time_limit"])
    cursor = Cursor(**event["cursor"]) if "cursor" in event else None
    deployment = Deployment(name, stage, new_session())
    sweep = Sweep(deployment, Logger(service=service), options["older_than"], cursor)
    while sweep.advance():
        if time.monotonic() >= stop_at:
            return options | {"cursor": asdict(sweep.cursor)}
    found = sweep.finish()
    count(
        service,
        Unfinished=sum(found.unfinished.values()),
        LeftBehind=found.left_behind,
        **({"Deleted": found.deleted} if found.deleted else {}),
    )
    more = {"deleted": found.deleted, "left_behind": found.left_behind}
    return {"unfinished": found.unfinished} | {k: v for k, v in more.items() if v}
