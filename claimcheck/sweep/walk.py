"""The walk of one range of the bucket, a page at a time: judge its keys, repair, and delete."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain, groupby
from typing import Any

from claimcheck.ledger import judge
from claimcheck.ledger.table import Rows
from claimcheck.model.checks import CURRENT, Check
from claimcheck.model.errors import describe
from claimcheck.model.states import State
from claimcheck.s3.versions import Version, stretch, versions
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.standings import (
    Standing,
    newest_version,
    of_key,
    read_lineage,
    with_their_tags,
)
from claimcheck.sweep.deletion import Listed, NotDeleted, Retention
from claimcheck.sweep.repairs import Repairs
from claimcheck.sweep.scope import DAY, Scope
from claimcheck.sweep.tasks import Task

_THREADS = 16
_OLDER_IN_SIGHT = 10  # of a key that is taken in pieces, so that a version sees what it waits for


@dataclass
class _Key:
    """One key's versions, newest first, or a piece of them."""

    own: list[Version]  # those that this page acts on
    # A piece is judged with the few newer versions that matter, and the next older ones.
    newer: list[Version] = field(default_factory=list)
    older: list[Version] = field(default_factory=list)
    listed: list[Listed] = field(default_factory=list)  # all of those, once they are judged

    @property
    def name(self) -> str:
        return self.own[0].check.key

    @property
    def versions(self) -> list[Version]:
        return [*self.newer, *self.own, *self.older]

    def has_changed(self, scope: Scope) -> bool:
        """What has replaced a key's newest version is a delete marker. A later piece's first
        version was replaced by an upload, which may have been slow."""
        uploaded, replaced_at = self.own[0].check.time, self.own[0].replaced_at
        if self.newer or not replaced_at:
            return scope.has_changed((replaced_at or uploaded).timestamp())
        is_new = scope.has_changed(uploaded.timestamp())
        return is_new or scope.has_been_deleted(replaced_at.timestamp())

    @property
    def acted_on(self) -> list[Listed]:
        return self.listed[len(self.newer) :][: len(self.own)]


class Walk:
    def __init__(
        self, deployment: Deployment, repairs: Repairs, out_of_time: Callable[[], bool]
    ) -> None:
        self._deployment, self._repairs, self._scope = deployment, repairs, repairs.scope
        self._out_of_time = out_of_time

    def page(self, task: Task) -> None:
        deployment, carried = self._deployment, task.inside or {}
        newer = [_from_json(deployment.bucket, carried["key"], x) for x in carried.get("newer", [])]
        below = newer[-1] if newer else None
        found = stretch(deployment.client("s3"), deployment.bucket, task.name, task.after, below)
        is_ours = [x for x in found.versions if task.until is None or x.check.key <= task.until]
        keys = [_Key(list(own)) for _, own in groupby(is_ours, lambda each: each.check.key)]
        if keys and keys[0].name == carried.get("key"):
            keys[0].newer = newer
        if keys and found.is_part_of_a_key:
            [key] = keys
            # A piece's last version is not deleted, so tomorrow's pieces must end elsewhere.
            in_sight = _OLDER_IN_SIGHT + (0 if key.newer else int(self._scope.began // DAY) % 2)
            key.own, key.older = key.own[:-in_sight], key.own[-in_sight:]
            self._look_at(keys, task.after)
            task.inside = {"key": key.name, "newer": list(map(_to_json, _to_carry(key)))}
            return
        self._look_at(keys, task.after)
        task.after, task.inside = found.last_key or task.after, None
        is_past_its_end = task.until is not None and task.after >= task.until
        task.finished = found.last_key is None or is_past_its_end

    def _look_at(self, keys: Sequence[_Key], after: str) -> None:
        deployment, scope = self._deployment, self._scope
        retention = Retention(deployment)
        if due := {key.name for key in keys if retention.may_delete_from(key.own)}:
            deployment.refresh()  # a consumer that has just been added must hold deletion off
        # The first piece of a large key is always read, since its later pieces are judged by it.
        chosen = [
            key
            for key in keys
            if key.name in due
            or key.has_changed(scope)
            or scope.takes(key.name)
            or (key.older and not key.newer)
        ]
        checks = [each.check for key in chosen for each in key.versions]
        rows = {
            # A row holds its version whether or not its consumer still covers it.
            each.name: each.ledger.rows(
                [x.identity for x in checks if x.key in due or each.config.covers(x.key)]
            )
            for each in deployment.consumers
            if not (each.config.intake or each.config.folder)
        }
        for key in chosen:
            key.listed = self._judged(key.versions, rows)
        standings = [x for key in chosen for each in key.acted_on for x in each.standings]
        standings += with_their_tags(deployment, self._in_mirrors(chosen, rows))
        for consumer in (each for each in deployment.consumers if each.config.folder):
            standings += self._in_folders(consumer, keys, after)
        self._repairs.repair([each for each in standings if each.view.covered])
        self._delete(retention, [key for key in chosen if key.name in due])

    def _judged(self, versions: list[Version], rows: Rows) -> list[Listed]:
        """A mirror has no say in what is deleted, since it needs no version but the current."""
        found = {each.check: Listed(each) for each in versions}
        for consumer in (
            each for each in self._deployment.consumers if not each.config.follows_content
        ):
            for each in of_key(self._deployment, consumer, versions, rows):
                found[each.check].standings.append(each)
                found[each.check].held |= each.holds or self._repairs.predates_upgrade(each)
        return list(found.values())

    def _in_mirrors(self, keys: Sequence[_Key], rows: Rows) -> list[Standing]:
        deployment = self._deployment
        mirrors = [each for each in deployment.consumers if each.config.versions == "mirror"]
        tops = [key.own for key in keys if not key.newer]
        return [x for each in mirrors for own in tops for x in of_key(deployment, each, own, rows)]

    def _in_folders(
        self, consumer: DeployedConsumer, keys: Sequence[_Key], after: str
    ) -> list[Standing]:
        """A folder is judged whole, by the page on which it begins. It has a cell of its own."""
        scope, config, names = self._scope, consumer.config, []
        s3, bucket = self._deployment.client("s3"), self._deployment.bucket
        for name, group in groupby(keys, lambda key: config.folder_of(key.name)):
            own = list(group)
            if not name or own[0].newer:
                continue
            if name == config.folder_of(after):  # the keys before may be only delete markers
                first = newest_version(self._deployment, name)
                if first and first.check.key <= after:
                    continue
            under: Iterable[_Key] = own
            if own[-1] is keys[-1]:  # it may go on, and listing the rest costs less than its rows
                rest = groupby(versions(s3, bucket, name, own[-1].name), lambda x: x.check.key)
                under = chain(own, (_Key([next(each)]) for _, each in rest))
            if scope.takes(name) or any(key.has_changed(scope) for key in under):
                names.append(name)
        identities = [(name, CURRENT) for name in names]
        rows = read_lineage(consumer, identities)
        # Each takes a listing and its members' rows, and a page may begin a thousand folders.
        with ThreadPoolExecutor(_THREADS) as pool:
            found = pool.map(
                lambda x: of_key(self._deployment, consumer, [], rows, [x]), identities
            )
            return [each for own in found for each in own]

    def _delete(self, retention: Retention, keys: Sequence[_Key]) -> None:
        def delete(key: _Key) -> tuple[int, NotDeleted | None]:
            # The next piece is listed from the last of this one, so that stays until tomorrow.
            candidates = key.acted_on[:-1] if key.older else key.acted_on
            deleting = retention.delete_due(key.listed, candidates, has_more=bool(key.older))
            deleted = 0
            try:
                # What it has no time for is still due tomorrow.
                while not self._out_of_time() and (check := next(deleting, None)):
                    logger.info("payload deleted", key=check.key, version_id=check.version_id)
                    deleted += 1
            except NotDeleted as error:
                return deleted, error
            return deleted, None

        repairs, logger = self._repairs, self._repairs.logger
        with ThreadPoolExecutor(_THREADS) as pool:
            for deleted, error in pool.map(delete, keys):
                repairs.found.deleted += deleted
                if error:
                    detail = describe(error.__cause__ or error)
                    repairs.left_behind("payload could not be deleted", error.check, detail=detail)


def _to_carry(key: _Key) -> list[Version]:
    """Returns those of a large key's versions so far that its older ones are judged by.

    They are the newest, and the last, where the listing goes on. For each consumer they are also
    the newest that has run, the newest that is done, and the newest that "latest" would prefer.
    """
    if not key.listed:  # this piece was not read
        return [*key.newer[:-1], key.own[-1]] if len(key.newer) > 1 else [*key.newer, key.own[-1]]
    seen, wanted = key.listed[: len(key.newer) + len(key.own)], dict[tuple[str, str], Version]()
    for each in seen:
        for standing in each.standings:
            if judge.has_run(standing.row):
                wanted.setdefault((standing.consumer.name, "run"), each.version)
            if standing.row.state == State.DONE:
                wanted.setdefault((standing.consumer.name, "done"), each.version)
            if standing.consumer.config.versions == "latest" and judge.may_replace(standing.view):
                wanted.setdefault((standing.consumer.name, "preferred"), each.version)
    kept = {seen[0].version, *wanted.values(), seen[-1].version}
    return [each.version for each in seen if each.version in kept]


def _to_json(version: Version) -> list[Any]:
    check, replaced_at = version.check, version.replaced_at
    times = check.time.timestamp(), replaced_at and replaced_at.timestamp()
    return [check.version_id, check.size, check.etag, *times]


def _from_json(bucket: str, key: str, stored: Sequence[Any]) -> Version:
    version_id, size, etag, uploaded, replaced_at = stored
    check = Check(bucket, key, version_id, size, datetime.fromtimestamp(uploaded, UTC), etag=etag)
    return Version(check, replaced_at and datetime.fromtimestamp(replaced_at, UTC))
