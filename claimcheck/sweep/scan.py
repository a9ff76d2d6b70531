"""The scan of one segment of a ledger.

It deals with the rows that the bucket does not lead to, or no longer does. For any other that may
need something, it only marks the key, so that the walk judges it with all its versions.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime

from claimcheck.ledger import events, judge
from claimcheck.ledger.content import Content
from claimcheck.ledger.judge import Blocked, Finished, Held, NeedsOperator, Trouble, View
from claimcheck.ledger.row import Row
from claimcheck.model.checks import Check, Identity, upload_rank
from claimcheck.model.names import output_prefix, payload_of, version_and_name
from claimcheck.model.states import State
from claimcheck.s3.versions import Version, current_of, history, stored_among, versions
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.queues import send_checks
from claimcheck.stage.standings import (
    Standing,
    is_older,
    newest_version,
    read_lineage,
    unlisted,
    view_of,
    view_of_key,
)
from claimcheck.sweep.deletion import keep_for_get, let_expire, outputs_for
from claimcheck.sweep.repairs import Repairs
from claimcheck.sweep.tasks import Task

_THREADS = 16
_MANY_ROWS = 200  # of one key, on one page


class LedgerScan:
    def __init__(self, deployment: Deployment, repairs: Repairs) -> None:
        self._deployment, self._repairs, self._scope = deployment, repairs, repairs.scope
        self._s3 = deployment.client("s3")
        self._large_key: tuple[str, float, set[str]] = "", 0, set()

    def page(self, task: Task) -> None:
        deployment, consumer = self._deployment, self._deployment.consumer(task.name)
        config, place = consumer.config, (task.segment, task.segments)
        if task.every_row:
            scanned, task.marker = consumer.ledger.page_of_final_rows(task.marker, place)
            self._find_what_has_gone(consumer, scanned)
        else:
            # An announcement may have been lost. That matters only if someone listens for it.
            listeners = [
                x
                for x in deployment.consumers
                if config.name in {*x.config.after, *x.config.gathers}
            ]
            written_since = self._scope.lately if listeners else None
            scanned, task.marker = consumer.ledger.page_of_loose_ends(
                task.marker, place, written_since
            )
            self._mind_loose_ends(consumer, scanned)
            for each in listeners:
                self._mind_a_listener(each, scanned)
        task.finished = task.marker is None

    def _alone(self, consumer: DeployedConsumer, identities: Sequence[Identity]) -> list[Standing]:
        """As their rows stand now, with no listing. A scan's own rows may be out of date."""
        lineage, found = read_lineage(consumer, identities), []
        for row in lineage[consumer.name].values():
            uploaded = datetime.fromtimestamp(_uploaded(row), UTC)
            view = view_of(
                consumer, Check(self._deployment.bucket, *row.identity, 0, uploaded), lineage
            )
            found.append(Standing(consumer, view, judge.need(view)))
        return found

    def _mind_loose_ends(self, consumer: DeployedConsumer, scanned: Sequence[Row]) -> None:
        now = time.time()
        # A waiting row has its check, and a backlog must not cost a listing for each row.
        loose = [
            row
            for row in scanned
            if consumer.ledger.is_a_loose_end(row) and not _waits_in_peace(consumer, row, now)
        ]
        found = [x for x in self._alone(consumer, [row.identity for row in loose]) if x.row.exists]
        if consumer.config.follows_content:
            self._mirrored(consumer, [each.row for each in found], are_loose=True)
        else:
            self._versions(consumer, found)
        if passed_over := [row for row in scanned if row.was_passed_over]:
            self._find_what_is_current_again(passed_over)

    def _mind_a_listener(self, listener: DeployedConsumer, scanned: Sequence[Row]) -> None:
        """For the commits of late that are on old versions, which the walk would pass by."""
        scope, config = self._scope, listener.config
        rows = [x for x in scanned if x.final and (x.updated_at or 0) >= scope.lately]
        # A key that has gone is not listed, however lately it went.
        rows = [
            x
            for x in rows
            if not scope.has_changed(_uploaded(x)) or (x.content and x.content.deleted)
        ]
        if config.gathers_a_folder:
            for name in filter(None, (config.folder_of(row.key) for row in rows)):
                self._repairs.mark(name)
            return
        found = self._alone(listener, [row.identity for row in rows])
        wanting = [each.row for each in found if each.open and not isinstance(each.need, Held)]
        if config.follows_content:
            self._mirrored(listener, wanting, are_loose=True)
            return
        for row in wanting:
            self._repairs.mark(row.key)

    def _find_what_is_current_again(self, passed_over: Sequence[Row]) -> None:
        """No event says that a rollback or an undelete has brought such a version back."""
        keys = list(dict.fromkeys(row.key for row in passed_over))
        identities = {row.identity for row in passed_over}
        for current in map(current_of, self._newest(keys)):
            if current and current.identity in identities:
                self._repairs.mark(current.key)

    def _newest(self, keys: Sequence[str]) -> list[Version | None]:
        with ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(lambda key: newest_version(self._deployment, key), keys))

    def _find_what_has_gone(self, consumer: DeployedConsumer, scanned: Sequence[Row]) -> None:
        """Among rows that would otherwise be kept for ever. Loose ends have a scan of their own."""
        rows = [x for x in scanned if x.exists and not consumer.ledger.is_a_loose_end(x)]
        if consumer.config.follows_content:
            self._mirrored(consumer, rows, are_loose=False)
            return
        counts = Counter(row.key for row in rows)
        large = {key for key, count in counts.items() if count > _MANY_ROWS}
        stored = self._stored([row for row in rows if row.key not in large])
        gone = [
            row.identity
            for row in rows
            if not (self._is_in_a_large_key(row) if row.key in large else row.identity in stored)
        ]
        for row in (each for each in consumer.ledger.rows(gone).values() if each.final):
            self._let_go(consumer, row)

    def _is_in_a_large_key(self, row: Row) -> bool:
        """A large key's rows go on for many pages, so the ids of its versions are listed once."""
        key, listed_at, ids = self._large_key
        if key != row.key:
            listed_at, listed = time.time(), history(self._s3, self._deployment.bucket, row.key)
            ids = {each.check.version_id for each in listed}
            self._large_key = row.key, listed_at, ids
        # A row that was written since may be for a version that the listing came too soon for.
        return row.version_id in ids or (row.updated_at or 0) > listed_at - judge.MAX_SKEW_SECONDS

    # The rows of versions.

    def _stored(self, rows: Sequence[Row], *, any_version: bool = False) -> dict[Identity, Check]:
        wanted: dict[str, set[str]] = defaultdict(set)
        for row in rows:
            wanted[row.key].add(row.version_id)
        if any_version:
            return {x.check.identity: x.check for x in self._newest(list(wanted)) if x}
        bucket = self._deployment.bucket
        with ThreadPoolExecutor(_THREADS) as pool:
            listed = pool.map(lambda key: stored_among(self._s3, bucket, key, wanted[key]), wanted)
            return {each.identity: each for own in listed for each in own}

    def _versions(self, consumer: DeployedConsumer, found: Sequence[Standing]) -> None:
        config, repairs, rows = consumer.config, self._repairs, [each.row for each in found]
        # A dead row stays as it is, unless it is a step's and an upstream has been withdrawn.
        in_doubt = [x for x in rows if x.state != State.DEAD or config.after or x.is_unreadable]
        in_doubt = [row for row in in_doubt if row.state == State.DONE or not config.intake]
        stored = self._stored(in_doubt, any_version=bool(config.intake))
        stored_keys = {key for key, _ in stored}
        for each in found:
            row, check = each.row, stored.get(each.row.identity)
            if config.intake and row.key in stored_keys:  # it is the proof of that claim's message
                continue
            if check and self._erased_long_ago(row) and self._is_first_to_find(consumer, row):
                repairs.left_behind("erased claim still has its payload", check)
            # S3 has no fence, so a worker that was frozen during an erasure can write later.
            outputs = config.output_bucket if self._erased_long_ago(row) else None
            if outputs and any(outputs_for(self._s3, outputs, row)):
                repairs.left_behind("erased claim still has an output", row, consumer=config.name)
            elif not row.final:
                version = check or unlisted(self._deployment, row.identity)
                self._mind(consumer, replace(each.view, check=version, stored=bool(check)))
            elif not check:
                self._let_go(consumer, row)

    def _let_go(self, consumer: DeployedConsumer, row: Row) -> None:
        """A sweep that deleted the version has seen whether it was the newest."""
        if not keep_for_get(self._s3, consumer, row, not row.sealed_until):
            let_expire(consumer, row)

    def _mind(self, consumer: DeployedConsumer, view: View) -> None:
        """Keeps and reports a row that is not final, unless the walk of the bucket can."""
        row, need, repairs = view.row, judge.need(view), self._repairs
        if need == NeedsOperator(Trouble.DEAD) and not row.is_unreadable:
            if row.expires_at:  # as an earlier release wrote it
                consumer.ledger.apply(row, events.Keep())
        elif view.stored and view.covered:
            if repairs.wants_attention(Standing(consumer, view, need)):
                repairs.mark(row.key)
        elif row.is_unreadable:
            repairs.report("row cannot be read", consumer.name, row)
        elif not view.stored and judge.was_let_go(row):
            let_expire(consumer, row)  # in case the sweep that deleted it was killed just then
        elif not isinstance(need, Finished):
            consumer.ledger.apply(row, events.Keep())
            is_held = row.held_until(consumer.config) > time.time()
            if is_older(row.updated_at or 0, self._scope.older_than) and not is_held:
                repairs.report("unfinished version", consumer.name, row)
        elif not view.stored:  # as its deletion would have, had the row been there to seal
            sealed, refused = consumer.ledger.apply(row, events.Seal(round(time.time(), 3), row))
            if not (refused or keep_for_get(self._s3, consumer, sealed, newest=True)):
                let_expire(consumer, sealed)

    def _is_first_to_find(self, consumer: DeployedConsumer, erased: Row) -> bool:
        """Every consumer's row is erased, and one report is enough."""
        earlier = (each for each in self._deployment.consumers if each.name < consumer.name)
        return not any(self._erased_long_ago(each.ledger.row(erased)) for each in earlier)

    def _erased_long_ago(self, row: Row) -> bool:
        return row.state == State.ERASED and is_older(row.updated_at or 0, self._scope.older_than)

    # The rows of keys and folders.

    def _mirrored(
        self, consumer: DeployedConsumer, rows: Sequence[Row], *, are_loose: bool
    ) -> None:
        """For those that have no version left, are no longer covered, or were erased."""
        deployment, repairs = self._deployment, self._repairs
        unlisted_rows = []
        for row, newest in zip(rows, self._newest([row.key for row in rows]), strict=True):
            if row.erasure and is_older(row.erasure.at, self._scope.older_than):
                self._find_leftovers(consumer, row, newest)
            if newest is None or not consumer.config.covers(row.key):
                unlisted_rows.append((row, newest))
            elif are_loose and (row.gathering or row.state != State.DEAD or row.is_unreadable):
                repairs.mark(row.key)
        lineage = read_lineage(consumer, [row.identity for row, _ in unlisted_rows])
        vanished = list[Standing]()
        for row, newest in unlisted_rows:
            view = view_of_key(deployment, consumer, row.key, newest, lineage)
            if not view.covered and not view.row.final:
                self._mind(consumer, view)
            elif view.row.exists and (newest is None or view.covered):
                vanished.append(Standing(consumer, view, judge.need(view)))
        repairs.repair(vanished)
        for each in vanished:
            # No walk leads to it, so its row must lead the next scan here, if no check has.
            if each.open and each.row.final:
                consumer.ledger.apply(each.row, events.Keep(repaired_at=time.time()))
            if isinstance(each.need, Blocked) and not each.row.final:
                self._recall_upstreams(each.view, each.need)
        self._let_vanished_keys_expire(consumer, vanished)

    def _let_vanished_keys_expire(self, consumer: DeployedConsumer, found: list[Standing]) -> None:
        """While a version is left, an undelete may come, and only a row would hear of it. And a
        step's deletion cannot run without its upstream's row."""
        deployment = self._deployment
        ended = [x.row for x in found if x.need == Finished() and not x.row.expires_at]
        identities, needed = [row.identity for row in ended], set[str]()
        for step in map(deployment.consumer, deployment.steps_after(consumer)):
            later = step.ledger.rows(identities).values()
            needed |= {x.key for x in later if x.exists and not x.expires_at}
        for row in (each for each in ended if each.key not in needed):
            let_expire(consumer, row)

    def _recall_upstreams(self, view: View, need: Blocked) -> None:
        """A step that was replayed may have outlived its upstream's row, and no event is coming."""
        for name in (each for each in need.by if not view.ancestors[each].exists):
            upstream = self._deployment.consumer(name)
            send_checks(self._deployment.client("sqs"), upstream, [view.check.to_body()])

    def _find_leftovers(self, consumer: DeployedConsumer, row: Row, newest: Version | None) -> None:
        """Of a key that was erased from a mirror. Its first consumer speaks for the payload."""
        config, repairs = consumer.config, self._repairs
        stored = Content.of(newest.check if newest else None)
        if newest and row.erasure and row.erasure.covers(stored) and not config.after:
            repairs.left_behind("erased claim still has its payload", newest.check)
        if config.output_bucket:
            outputs = versions(self._s3, config.output_bucket, output_prefix(row.key))
            folders = (version_and_name(row.key, each.check.key)[0] for each in outputs)
            if any(payload_of(each) != row.generation for each in folders):
                repairs.left_behind("erased claim still has an output", row, consumer=config.name)


def _uploaded(row: Row) -> int:
    """0 if the row does not say."""
    return row.content.uploaded if row.content else upload_rank(row.uploaded)[0]


def _waits_in_peace(consumer: DeployedConsumer, row: Row, now: float) -> bool:
    config = consumer.config
    if row.gathering and row.reminder.due_at > now:  # a folder that is looking by itself
        return True
    is_far_back = judge.is_far_back_in_line(row, config, now)
    is_troubled = judge.is_stalled(row, now) or is_far_back or row.expires_at or row.erasure
    return not row.ended and row.held_until(config) > now and not is_troubled
