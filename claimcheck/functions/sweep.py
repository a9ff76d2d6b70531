"""The daily sweep: the bucket against the ledgers, then each ledger by itself, then its letters.

It puts what is unfinished on record, sends the checks that were lost, and deletes what is due.
A state machine calls `handler` again for as long as it returns a cursor.
"""

import functools
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

from aws_lambda_powertools import Logger
from botocore.exceptions import BotoCoreError, ClientError
from botocore.exceptions import ConnectionError as BotoConnectionError

from claimcheck.functions.deletion import (
    Listed,
    Retention,
    keep_for_get,
    let_expire,
    outputs_for,
    set_expiry,
)
from claimcheck.functions.letters import tend_letters
from claimcheck.ledger import events, judge
from claimcheck.ledger.content import Content
from claimcheck.ledger.judge import Blocked, Finished, Held, NeedsOperator, NotOurs, Trouble, View
from claimcheck.ledger.machine import expiry
from claimcheck.ledger.row import Row
from claimcheck.ledger.table import Marker, Rows
from claimcheck.model.checks import Check
from claimcheck.model.config import SWEEP_SECONDS, service_name
from claimcheck.model.errors import describe
from claimcheck.model.names import output_prefix, payload_of, version_and_name
from claimcheck.model.states import State
from claimcheck.runtime.reporting import count
from claimcheck.s3.versions import Version, versions, versions_of, whole_keys
from claimcheck.stage.deployment import (
    DeployedConsumer,
    Deployment,
    depth,
    is_paused,
    new_session,
    send_checks,
)
from claimcheck.stage.standings import (
    DEFAULT_AGE_SECONDS,
    Standing,
    is_older,
    of_key,
    of_mirrored_rows,
    of_page,
    unlisted,
    view_of,
    with_their_tags,
)

MAX_LOGGED = 100
MAX_BACKLOG = 1000  # behind more checks than this, one that seems lost is probably just queued
RESERVE_SECONDS = 180  # for the step that is under way
_WEEK = 7 * 86_400
_THREADS = 16
BUCKET, LEDGER, LETTERS = "bucket", "ledger", "letters"


@dataclass
class Cursor:
    """Where a sweep is, and what it has found so far. It travels as JSON."""

    step: tuple[str, str] | None = None  # a part, and its prefix or consumer
    marker: Marker = None
    unfinished: dict[str, int] = field(default_factory=dict)
    repaired: dict[str, int] = field(default_factory=dict)
    held_back: dict[str, bool] = field(default_factory=dict)  # as each queue was at the first look
    reaches_lambda: bool = True
    deleted: int = 0
    left_behind: int = 0


class Sweep:
    def __init__(
        self, deployment: Deployment, logger: Logger, older_than: float, cursor: Cursor | None
    ) -> None:
        self.cursor = cursor or Cursor()
        self._deployment, self._logger, self._older_than = deployment, logger, older_than
        self._s3, self._sqs = deployment.client("s3"), deployment.client("sqs")
        self._pages: Iterator[list[list[Version]]] | None = None
        self._made_at = functools.cache(lambda name: deployment.consumer(name).ledger.made_at())

    def advance(self) -> bool:
        """Does one page, and says whether there is more."""
        cursor, deployment = self.cursor, self._deployment
        # The steps sort in the order that they are taken, so a deploy meanwhile skips none.
        steps = [(BUCKET, each) for each in deployment.listed_prefixes]
        steps += [(part, name) for part in (LEDGER, LETTERS) for name in sorted(deployment.configs)]
        step = tuple(cursor.step or ())
        if not (cursor.marker and step in steps):
            cursor.step, cursor.marker = next((x for x in steps if x > step), None), None
            self._pages = None
        if cursor.step is None:
            return False
        part, name = cursor.step
        if part == BUCKET:
            cursor.marker = self._bucket(name, (cursor.marker or {}).get("after", ""))
        elif part == LEDGER:
            cursor.marker = self._ledger(deployment.consumer(name), cursor.marker)
        else:
            consumer = deployment.consumer(name)
            unlettered, more = tend_letters(deployment, consumer, self._logger, self._older_than)
            cursor.marker = {"again": True} if more else None
            for row in unlettered:
                self._note(cursor.unfinished, "dead version has no letter", name, row)
        return True

    def _bucket(self, prefix: str, after: str) -> Marker:
        deployment = self._deployment
        if self._pages is None:  # kept from page to page, since it reads ahead
            self._pages = whole_keys(versions(self._s3, deployment.bucket, prefix, after))
        if not (keys := next(self._pages, None)):
            return None
        retention = Retention(deployment)
        if due := {own[0].check.key for own in keys if retention.may_delete_from(own)}:
            deployment.refresh()  # a consumer that has just been added must hold deletion off
        checks = [each.check for own in keys for each in own]
        rows = {
            # A row holds its version whether or not its consumer still covers it.
            each.name: each.ledger.rows(
                [x.identity for x in checks if x.key in due or each.config.covers(x.key)]
            )
            for each in deployment.consumers
            if not each.config.intake
        }
        found = [self._of_key(own, rows) for own in keys]
        standings = (x for own in found for each in own for x in each.standings)
        mirrors = [each for each in deployment.consumers if each.config.mirrors]
        pages = (of_page(deployment, each, keys, rows, after) for each in mirrors)
        mirrored = [each for page in pages for own in page for each in own]
        self._repair(
            [x for x in [*standings, *with_their_tags(deployment, mirrored)] if x.view.covered]
        )
        self._delete(retention, [own for own in found if own[0].version.check.key in due])
        return {"after": checks[-1].key}

    def _of_key(self, listed: list[Version], rows: Rows) -> list[Listed]:
        """A mirror has no say in what is deleted, since it needs no version but the current."""
        found = {each.check: Listed(each) for each in listed}
        for consumer in (each for each in self._deployment.consumers if not each.config.mirrors):
            for each in of_key(self._deployment, consumer, listed, rows):
                found[each.check].standings.append(each)
                found[each.check].held |= each.holds or self._predates_upgrade(each)
        return list(found.values())

    def _predates_upgrade(self, each: Standing) -> bool:
        """An earlier release dated no coverage, so a version that it left with no row may have
        been owed. It is kept and put on record, but only `reconcile --fix` sends it."""
        consumer = each.consumer
        unowed = isinstance(each.need, NotOurs) and each.reported
        if not unowed or each.row.exists or each.row_may_have_expired or consumer.config.mirrors:
            return False
        unchanged = consumer.coverage_changes == 0 and not self._deployment.storage.existing_bucket
        return unchanged and each.check.time.timestamp() > self._made_at(consumer.name)

    def _repair(self, found: Sequence[Standing]) -> None:
        cursor, sending = self.cursor, list[Standing]()
        for each in found:
            consumer, row, view, need = each.consumer, each.row, each.view, each.need
            is_expiring = row.final and row.expires_at and row.expires_at < time.time() + _WEEK
            if is_expiring and not (view.held and view.held.deleted):
                outlasting = expiry(consumer.config, time.time())  # since its version lives on
                set_expiry(consumer, row, outlasting)
            if row.is_unreadable:
                self._note(cursor.unfinished, "row cannot be read", consumer.name, row)
                continue
            if not each.open or each.state == State.DEAD:  # which its letter speaks for
                continue
            if judge.is_far_back_in_line(view):
                far_back = "version is far back in its rate's line"
                self._note(cursor.unfinished, far_back, consumer.name, row)
                continue
            is_held_for_now = isinstance(need, Held) and not (
                need.by or judge.needs_a_check(view, need)
            )
            if is_held_for_now or not is_older(each.changed_at, self._older_than):
                if each.stalled:
                    self._note(cursor.unfinished, "stalled version", consumer.name, row)
                continue
            if judge.needs_a_check(view, need) and not self._holds_back(consumer):
                sending.append(each)
                continue
            if (owed := not isinstance(need, NotOurs)) or self._predates_upgrade(each):
                consumer.ledger.apply(row, events.Keep(owed))
            if each.reported:
                self._note(cursor.unfinished, "unfinished version", consumer.name, row)
        for name in dict.fromkeys(each.consumer.name for each in sending):
            own = [each for each in sending if each.consumer.name == name]
            # Send, then note it: stopping in between sends a spare check, and raises no alarm.
            send_checks(self._sqs, own[0].consumer, [each.check.to_body() for each in own])
            for each in own:
                each.consumer.ledger.apply(each.row, events.Keep(True, repaired_at=time.time()))
                if each.row.repaired_at and each.reported:
                    self._note(cursor.unfinished, "unfinished version", name, each.row)
                else:
                    self._note(cursor.repaired, "lost check sent again", name, each.row)

    def _holds_back(self, consumer: DeployedConsumer) -> bool:
        held = self.cursor.held_back
        if consumer.name not in held:
            held[consumer.name] = depth(self._sqs, consumer.config.queue_url).visible > MAX_BACKLOG
            try:
                if self.cursor.reaches_lambda:
                    held[consumer.name] |= is_paused(self._deployment, consumer)
            except BotoCoreError as error:
                # A VPC may have no way to Lambda's own API, and finding that out is slow.
                self.cursor.reaches_lambda = not isinstance(error, BotoConnectionError)
        return held[consumer.name]

    def _delete(self, retention: Retention, keys: Sequence[Sequence[Listed]]) -> None:
        def delete(own: Sequence[Listed]) -> tuple[int, Exception | None]:
            deleted = 0
            try:
                for check in retention.delete_due(own):
                    self._logger.info("payload deleted", key=check.key, version_id=check.version_id)
                    deleted += 1
            except (BotoCoreError, ClientError) as error:
                return deleted, error
            return deleted, None

        with ThreadPoolExecutor(_THREADS) as pool:
            for own, (deleted, error) in zip(keys, pool.map(delete, keys), strict=True):
                self.cursor.deleted += deleted
                if error:
                    kept = own[max(-len(own), -1 - deleted)].version.check
                    self._left_behind("payload could not be deleted", kept, detail=describe(error))

    def _ledger(self, consumer: DeployedConsumer, marker: Marker) -> Marker:
        """For the rows that the bucket does not lead to, or no longer does."""
        config, bucket = consumer.config, self._deployment.bucket
        rows, following = consumer.ledger.page_of_loose_ends(marker)
        rows = [row for row in rows if row.exists]
        if config.mirrors:
            self._mirrored(consumer, rows)
            return following
        # A dead row stays as it is, unless it is a step's and an upstream has been withdrawn.
        in_doubt = [x for x in rows if x.state != State.DEAD or config.after or x.is_unreadable]
        keys = list({row.key for row in in_doubt if row.state == State.DONE or not config.intake})
        unfinished = {row.identity: row for row in rows if not row.final}
        lineage = {config.name: unfinished, **consumer.ledger.rows_of_ancestors(list(unfinished))}
        with ThreadPoolExecutor(_THREADS) as pool:
            listed = pool.map(lambda key: versions_of(self._s3, bucket, key), keys)
            stored = {each.check.identity: each.check for own in listed for each in own}
        stored_keys = {key for key, _ in stored}
        for row in rows:
            if config.intake and row.key in stored_keys:  # it is the proof of that claim's message
                continue
            check = stored.get(row.identity)
            if check and self._erased_long_ago(row) and self._is_first_to_find(consumer, row):
                self._left_behind("erased claim still has its payload", check)
            # S3 has no fence, so a worker that was frozen during an erasure can write later.
            outputs = config.output_bucket if self._erased_long_ago(row) else None
            if outputs and any(outputs_for(self._s3, outputs, row)):
                self._left_behind("erased claim still has an output", row, consumer=config.name)
                continue
            if not row.final:
                version = check or unlisted(self._deployment, row.identity)
                self._mind(consumer, view_of(consumer, version, lineage, stored=bool(check)))
            # A sweep that deleted it has seen whether it was the newest.
            elif not (check or keep_for_get(self._s3, consumer, row, not row.sealed_until)):
                let_expire(consumer, row)
        return following

    def _mirrored(self, consumer: DeployedConsumer, rows: Sequence[Row]) -> None:
        """For a mirror's keys that have no version left, are no longer covered, or were erased."""
        deployment, vanished = self._deployment, list[Standing]()
        for each, newest in of_mirrored_rows(deployment, consumer, rows):
            if each.row.erasure and is_older(each.row.erasure.at, self._older_than):
                self._find_leftovers(consumer, each.row, newest)
            if not each.view.covered and not each.row.final:
                self._mind(consumer, each.view)
            elif newest is None:
                vanished.append(each)
        self._repair(vanished)
        for each in vanished:
            if isinstance(each.need, Blocked) and not each.row.final:
                self._recall_upstreams(each.view, each.need)
        # While a version is left, an undelete may come, and only a row would hear of it.
        ended = [x.row for x in vanished if x.need == Finished() and not x.row.expires_at]
        identities, needed = [row.identity for row in ended], set[str]()
        for step in map(deployment.consumer, deployment.steps_after(consumer)):
            later = step.ledger.rows(identities).values()
            needed |= {x.key for x in later if x.exists and not x.expires_at}
        for row in (each for each in ended if each.key not in needed):
            let_expire(consumer, row)

    def _recall_upstreams(self, view: View, need: Blocked) -> None:
        """A step that was replayed may have outlived its upstream's row, and no event is coming."""
        for name in (each for each in need.by if not view.ancestors[each].exists):
            send_checks(self._sqs, self._deployment.consumer(name), [view.check.to_body()])

    def _find_leftovers(self, consumer: DeployedConsumer, row: Row, newest: Version | None) -> None:
        """Of a key that was erased from a mirror. Its first consumer speaks for the payload."""
        config = consumer.config
        stored = Content.of(newest.check if newest else None)
        if newest and row.erasure and row.erasure.covers(stored) and not config.after:
            self._left_behind("erased claim still has its payload", newest.check)
        if config.output_bucket:
            outputs = versions(self._s3, config.output_bucket, output_prefix(row.key))
            folders = (version_and_name(row.key, each.check.key)[0] for each in outputs)
            if any(payload_of(each) != row.generation for each in folders):
                self._left_behind("erased claim still has an output", row, consumer=config.name)

    def _mind(self, consumer: DeployedConsumer, view: View) -> None:
        """Keeps and reports a row that is not final, unless the walk of the bucket has."""
        row, need = view.row, judge.need(view)
        if row.is_unreadable:
            if not (view.stored and view.covered):
                self._note(self.cursor.unfinished, "row cannot be read", consumer.name, row)
        elif need == NeedsOperator(Trouble.DEAD):
            if row.expires_at:  # as an earlier release wrote it
                consumer.ledger.apply(row, events.Keep())
        elif view.covered if view.stored else judge.was_let_go(row):
            return
        elif not isinstance(need, Finished):
            consumer.ledger.apply(row, events.Keep())
            is_held = row.held_until(consumer.config) > time.time()
            if is_older(row.updated_at or 0, self._older_than) and not is_held:
                self._note(self.cursor.unfinished, "unfinished version", consumer.name, row)
        elif not view.stored:  # as its deletion would have, had the row been there to seal
            sealed, refused = consumer.ledger.apply(row, events.Seal(round(time.time(), 3), row))
            if not (refused or keep_for_get(self._s3, consumer, sealed, newest=True)):
                let_expire(consumer, sealed)

    def _is_first_to_find(self, consumer: DeployedConsumer, erased: Row) -> bool:
        """Every consumer's row is erased, and one report is enough."""
        earlier = (each for each in self._deployment.consumers if each.name < consumer.name)
        return not any(self._erased_long_ago(each.ledger.row(erased)) for each in earlier)

    def _erased_long_ago(self, row: Row) -> bool:
        return row.state == State.ERASED and is_older(row.updated_at or 0, self._older_than)

    def _note(self, counts: dict[str, int], message: str, consumer: str, row: Row) -> None:
        counts[consumer] = counts.get(consumer, 0) + 1
        if counts[consumer] <= MAX_LOGGED:
            where = {"consumer": consumer, "key": row.key, "version_id": row.version_id}
            self._logger.warning(message, extra=where | {"state": row.state})

    def _left_behind(self, message: str, version: Check | Row, **more: str) -> None:
        self.cursor.left_behind += 1
        if self.cursor.left_behind <= MAX_LOGGED:
            where = {"key": version.key, "version_id": version.version_id}
            self._logger.warning(message, extra=where | more)


def handler(event: dict[str, Any], context: Any) -> dict[str, Any]:
    """It raises if it cannot go on, so that silence means all is well."""
    name, stage = os.environ["CLAIMCHECK_NAME"], os.environ["CLAIMCHECK_STAGE"]
    service = service_name(name, stage, "sweep")
    options = {
        "older_than": event.get("older_than", DEFAULT_AGE_SECONDS),
        "time_limit": event.get("time_limit", SWEEP_SECONDS),
    }
    left = context.get_remaining_time_in_millis() / 1000 - RESERVE_SECONDS
    stop_at = time.monotonic() + min(left, options["time_limit"])
    cursor = Cursor(**event["cursor"]) if "cursor" in event else None
    deployment = Deployment(name, stage, new_session(), results=False)
    sweep = Sweep(deployment, Logger(service=service), options["older_than"], cursor)
    while sweep.advance():
        if time.monotonic() >= stop_at:
            return options | {"cursor": asdict(sweep.cursor)}
    found = sweep.cursor
    # One that looked at less than the daily sweep does must not clear its alarms.
    if options["older_than"] <= DEFAULT_AGE_SECONDS:
        counts = {"Unfinished": sum(found.unfinished.values()), "LeftBehind": found.left_behind}
        others = {"Repaired": sum(found.repaired.values()), "Deleted": found.deleted}
        count(service, **counts, **{name: value for name, value in others.items() if value})
    more = {"repaired": found.repaired, "deleted": found.deleted, "left_behind": found.left_behind}
    return {"unfinished": found.unfinished} | {k: v for k, v in more.items() if v}
