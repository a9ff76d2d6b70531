"""Where each listed version stands with each consumer, for `status`, `reconcile` and the sweep."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby, islice
from typing import Any

from claimcheck.ledger import judge
from claimcheck.ledger.content import NOTHING, Content, digest_of
from claimcheck.ledger.folders import Lack, assess
from claimcheck.ledger.judge import Held, Need, Obsolete, Position, Runnable, View
from claimcheck.ledger.row import Row, Skipped
from claimcheck.ledger.table import Rows
from claimcheck.model.checks import CURRENT, Check, Identity
from claimcheck.model.errors import Unprocessable
from claimcheck.model.states import State
from claimcheck.s3.downloads import Payload
from claimcheck.s3.versions import (
    PAGE,
    Version,
    current_of,
    history,
    versions,
    versions_of,
    whole_keys,
)
from claimcheck.sets.folders import Folder
from claimcheck.stage.deployment import DeployedConsumer, Deployment

DEFAULT_AGE_SECONDS = 2 * 3600
_DEFAULT_ROW_DAYS = 60
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Standing:
    """Where one version stands with one consumer."""

    consumer: DeployedConsumer
    view: View
    need: Need
    obsolete: Obsolete | None = None
    of_its_key: Sequence[View] = field(default=(), repr=False, compare=False)  # newest first

    @property
    def check(self) -> Check:
        return self.view.check

    @property
    def row(self) -> Row:
        return self.view.row

    @cached_property
    def position(self) -> Position:
        return judge.position(self.view, self.need)

    @property
    def state(self) -> State:
        return self.position.state

    def is_settled(self, deployment: Deployment) -> bool:
        def as_seen_by(view: View, name: str) -> View:
            rows = {each: {row.identity: row} for each, row in view.ancestors.items()}
            facts = {"stored": view.stored, "current": view.current, "held": view.held}
            return view_of(deployment.consumer(name), view.check, rows, **facts)

        return judge.is_settled(self.view, self.need, as_seen_by)

    @property
    def open(self) -> bool:
        return judge.is_open(self.view, self.need)

    @property
    def reported(self) -> bool:
        return judge.is_reported(self.view, self.need, self.obsolete)

    @property
    def stalled(self) -> bool:
        """Whether the key has long been failing. A dead version is not: its letter reports it."""
        goes_on = isinstance(self.need, Held | Runnable) and not self.row.ended
        return goes_on and judge.is_stalled(self.row, self.view.now)

    @property
    def is_far_back(self) -> bool:
        return judge.is_far_back_in_line(self.row, self.view.config, self.view.now)

    @property
    def outdated(self) -> bool:
        return judge.is_outdated(self.view)

    @property
    def holds(self) -> bool:
        return judge.holds_its_payload(self.view, self.need, self.obsolete)

    @property
    def changed_at(self) -> float:
        """When its row last changed, or the upstreams' rows from which its state follows."""
        view = self.view
        sources = [*self.position.because_of, *([] if self.row.updated_at else view.config.after)]
        rows = [self.row, *(view.ancestors[name] for name in sources)]
        changed_at = max(row.updated_at or 0 for row in rows)
        # A mirror's row is older than its new work.
        if view.held and (view.lack or judge.restart_cause(view)):
            return max(changed_at, self.check.time.timestamp())
        return changed_at or self.check.time.timestamp()

    @property
    def row_may_have_expired(self) -> bool:
        """Whether the version is so old that it may be done, although it has no row.

        Its row would have had the lifetime that was set at the time, which may have been shorter.
        """
        days = self.consumer.config.ledger_ttl_days
        is_kept = self.consumer.config.keeps_rows
        if days is None or is_kept or self.row.exists or judge.is_owed(self.view):
            return False
        return time.time() - self.check.time.timestamp() > min(days, _DEFAULT_ROW_DAYS) * 86_400


def view_of(consumer: DeployedConsumer, check: Check, rows: Rows, **facts: Any) -> View:
    """Builds the judge's view of one version. A row that `rows` leaves out counts as absent."""
    check = check.for_consumer(config := consumer.config)
    identity = check.identity
    own, *above = (rows.get(x, {}).get(identity) or Row(*identity) for x in consumer.lineage)
    return View(
        config,
        check,
        own,
        dict(zip(config.ancestors, above, strict=True)),
        time.time(),
        lambda: consumer.covered_since,
        # Assume that the consumer takes the version's type unless its row was skipped, since
        # reading every version's tags would cost too much.
        lambda: own.phase != Skipped(),
        **facts,
    )


def of_key(
    deployment: Deployment,
    consumer: DeployedConsumer,
    listed: Sequence[Version],
    rows: Rows,
    gone: Sequence[Identity] = (),
) -> list[Standing]:
    """Returns a standing for each version that the consumer covers or has a row for.

    The newest comes first. Rows outlast their versions, and `gone` names such versions.
    """
    config, own = consumer.config, rows.get(consumer.name, {})
    if config.follows_content:
        return _in_a_mirror(deployment, consumer, listed, rows, gone)

    def has_row(identity: Identity) -> bool:
        return identity in own and own[identity].exists

    deleted = bool(listed and listed[0].deleted_at(deployment.storage.retention_days))
    views = [
        view_of(consumer, each.check, rows, current=not each.replaced_at, deleted=deleted)
        for each in listed
        if has_row(each.check.identity) or config.covers(each.check.key, each.check.time)
    ]
    obsolete = {view.check.identity: why for view, why in judge.obsolete(views)}
    found = []
    for index, view in enumerate(views):
        older = (views[n] for n in range(index + 1, len(views)))
        need = judge.need(view, older, newer=(views[n] for n in range(index)))
        found.append(Standing(consumer, view, need, obsolete.get(view.check.identity), views))
    for identity in filter(has_row, gone):
        view = view_of(consumer, unlisted(deployment, identity), rows, stored=False)
        found.append(Standing(consumer, view, judge.need(view)))
    return found


def _in_a_mirror(
    deployment: Deployment,
    consumer: DeployedConsumer,
    listed: Sequence[Version],
    rows: Rows,
    gone: Sequence[Identity],
) -> list[Standing]:
    """Returns the key's one standing with a mirror or a folder, or none if it is not concerned."""
    if not (listed or gone):
        return []
    key = listed[0].check.key if listed else gone[0][0]
    if consumer.config.folder and not consumer.config.covers(key):
        return []
    view = view_of_key(deployment, consumer, key, listed[0] if listed else None, rows)
    has_files = bool(listed)
    if consumer.config.folder:  # A step knows of a folder only if a consumer before it has a row.
        is_empty = view.census is None or (view.lack is not None and view.lack.is_empty)
        has_files = not is_empty or any(row.exists for row in view.ancestors.values())
    is_concerned = view.row.exists or (has_files and view.covered)
    return [Standing(consumer, view, judge.need(view), None, [view])] if is_concerned else []


def view_of_key(
    deployment: Deployment, consumer: DeployedConsumer, key: str, newest: Version | None, rows: Rows
) -> View:
    """Builds a mirror's view of a key. The check is dated by the last change that is listed."""
    if consumer.config.folder:
        return _view_of_folder(deployment, consumer, key, rows)
    changed = (newest.replaced_at or newest.check.time) if newest else _EPOCH
    check = Check(deployment.bucket, key, CURRENT, 0, changed)
    return view_of(consumer, check, rows, held=Content.of(current_of(newest)))


def _view_of_folder(
    deployment: Deployment, consumer: DeployedConsumer, name: str, rows: Rows
) -> View:
    """Builds the view of a folder, by listing all of it and reading its members' rows."""
    config, check = consumer.config, Check(deployment.bucket, name, CURRENT, 0, _EPOCH)
    view = view_of(consumer, check, rows)
    if not (config.gathers_a_folder and view.covered):
        return view
    s3, dynamodb = deployment.client("s3"), deployment.client("dynamodb")
    census = Folder(s3, dynamodb, config, name, view.now).census()
    check = replace(check, time=datetime.fromtimestamp(census.changed_at, UTC))
    if isinstance(found := assess(view.row, census, config, view.now), Lack):
        return replace(view, check=check, census=census, held=NOTHING, lack=found)
    return replace(view, check=check, census=census, held=found)


def of_page(
    deployment: Deployment,
    consumer: DeployedConsumer,
    keys: Sequence[Sequence[Version]],
    rows: Rows,
    after: str,
) -> list[list[Standing]]:
    """Returns the standings of each key on a listing's page, or of each folder that begins there.

    `after` is the last key of the page before.
    """
    config = consumer.config
    if not config.folder:
        return [of_key(deployment, consumer, listed, rows) for listed in keys]
    names = dict.fromkeys(config.folder_of(listed[0].check.key) for listed in keys)
    identities = [(name, CURRENT) for name in names if name and name != config.folder_of(after)]
    lineage = read_lineage(consumer, identities)
    return [of_key(deployment, consumer, [], lineage, [each]) for each in identities]


def newest_version(deployment: Deployment, key: str) -> Version | None:
    """Returns the key's newest version. For a folder, it is that of the first key in the folder."""
    if key.endswith("/"):
        return next(versions(deployment.client("s3"), deployment.bucket, key, first_page=1), None)
    return next(history(deployment.client("s3"), deployment.bucket, key), None)


def with_their_tags(deployment: Deployment, found: Sequence[Standing]) -> list[Standing]:
    """Judges mirrored keys again with their present tags, which a listing does not show.

    It costs a call for each key that seems settled, and nothing if there is no mirror.
    """
    s3 = deployment.client("s3")

    def content_to_confirm(each: Standing) -> Content | None:
        view, held = each.view, each.view.held
        seems_settled = not view.census and each.row.ended and not judge.restart_cause(view)
        is_tagged = held and held.version_id and each.row.content and each.row.content.tags
        return (
            held if is_tagged and seems_settled and view.covered and not view.config.after else None
        )

    def read(check: Check) -> str | None:
        # The version has been deleted since, and that has its own event.
        with suppress(Unprocessable):
            return digest_of(Payload(s3, check).read_tags())
        return None

    def judged(each: Standing) -> Standing:
        if not (held := content_to_confirm(each)):
            return each
        tags = digests[held.check(deployment.bucket, each.check.key)]
        view = replace(each.view, held=replace(held, tags=tags))
        return replace(each, view=view, need=judge.need(view))

    contents = ((each.check.key, content_to_confirm(each)) for each in found)
    checks = list({held.check(deployment.bucket, key) for key, held in contents if held})
    if not checks:
        return list(found)
    with ThreadPoolExecutor(16) as pool:
        digests = dict(zip(checks, pool.map(read, checks), strict=True))
    return list(map(judged, found))


def afresh(
    deployment: Deployment,
    consumers: Sequence[DeployedConsumer],
    key: str,
    even_if_gone: Sequence[Identity] = (),
) -> list[Standing]:
    """Reads one key's standings as they are now, by consumer and then newest first."""
    listed = versions_of(deployment.client("s3"), deployment.bucket, key)
    stored = [each.check.identity for each in listed]
    gone = [each for each in even_if_gone if each not in stored]
    # A mirror's row may be all that is left of the key.
    if any(each.config.follows_content for each in consumers):
        gone = [*gone, (key, CURRENT)]
    rows = {x.name: x.ledger.rows([*stored, *gone]) for x in deployment.with_upstreams(consumers)}
    found = [each for x in consumers for each in of_key(deployment, x, listed, rows, gone)]
    return with_their_tags(deployment, found)


def unlisted(deployment: Deployment, identity: Identity) -> Check:
    """Returns a check for a version that the bucket no longer holds."""
    return Check(deployment.bucket, *identity, 0, datetime.fromtimestamp(time.time(), UTC))


def obsolete_among(chosen: Sequence[Standing]) -> dict[Identity, Obsolete]:
    """Those of one consumer's versions that are obsolete even if all of them are sent together."""
    sent, found = {each.check.identity for each in chosen}, dict[Identity, Obsolete]()
    for _, own in groupby(chosen, lambda each: each.check.key):
        judged = judge.obsolete(next(own).of_its_key, lambda view: view.check.identity in sent)
        found |= {view.check.identity: why for view, why in judged if view.check.identity in sent}
    return found


def read_rows(consumers: Sequence[DeployedConsumer], checks: Sequence[Check]) -> Rows:
    return {each.name: each.ledger.rows([x.identity for x in checks]) for each in consumers}


def read_lineage(consumer: DeployedConsumer, identities: Sequence[Identity]) -> Rows:
    """Those versions' rows with the consumer and with every one before it."""
    own = consumer.ledger.rows(identities)
    return {consumer.name: own, **consumer.ledger.rows_of_ancestors(identities)}


def all_versions(deployment: Deployment) -> Iterator[Version]:
    s3, bucket = deployment.client("s3"), deployment.bucket
    return (x for prefix in deployment.listed_prefixes for x in versions(s3, bucket, prefix))


def all_standings(
    deployment: Deployment, consumers: Sequence[DeployedConsumer], older_than: float
) -> Iterator[list[Standing]]:
    """Yields the standings of the whole bucket, in a list for each page and consumer.

    A list may be empty. No key is split between two pages.
    """
    mirrors = [each for each in consumers if each.config.follows_content]
    # The keys go in a private file, since there may be millions.
    with closing(sqlite3.connect("")) as listed_keys:
        listed_keys.execute("CREATE TABLE keys (consumer, key, PRIMARY KEY (consumer, key))")
        after = ""
        for keys in whole_keys(all_versions(deployment)):
            checks = [each.check for listed in keys for each in listed]
            rows = read_rows(deployment.with_upstreams(consumers), checks)
            for consumer in consumers:
                found = [x for own in of_page(deployment, consumer, keys, rows, after) for x in own]
                found = with_their_tags(deployment, found)
                yield [each for each in found if is_old_enough(each, older_than)]
                if consumer.config.follows_content:
                    names = ([consumer.name, each.check.key] for each in found)
                    listed_keys.executemany("INSERT OR IGNORE INTO keys VALUES (?, ?)", names)
            after = checks[-1].key
        # Only its row shows that a mirror has yet to remove a key that has no version left.
        was_listed = "SELECT 1 FROM keys WHERE consumer = ? AND key = ?"
        for consumer in mirrors:
            scanned = (row for row in consumer.ledger.scan() if row.exists)
            left = (
                x
                for x in scanned
                if not listed_keys.execute(was_listed, [consumer.name, x.key]).fetchone()
            )
            while page := list(islice(left, PAGE)):
                found = [each for each, _ in of_mirrored_rows(deployment, consumer, page)]
                yield [each for each in found if is_old_enough(each, older_than)]


def of_mirrored_rows(
    deployment: Deployment, consumer: DeployedConsumer, rows: Sequence[Row]
) -> list[tuple[Standing, Version | None]]:
    """Returns each row's standing with its key's newest version, at one listing for each row."""
    own = {row.identity: row for row in rows}
    lineage = {consumer.name: own, **consumer.ledger.rows_of_ancestors(list(own))}
    deployment.client("s3")  # a session cannot make clients on several threads
    with ThreadPoolExecutor(16) as pool:
        listed = list(pool.map(lambda row: newest_version(deployment, row.key), rows))
    pairs = zip(rows, listed, strict=True)
    views = ((view_of_key(deployment, consumer, row.key, x, lineage), x) for row, x in pairs)
    return [(Standing(consumer, x, judge.need(x), None, [x]), newest) for x, newest in views]


def is_old_enough(each: Standing, older_than: float) -> bool:
    """Whether the version is old enough to report. A stalled one is, as its trouble is older."""
    return each.stalled or is_older(each.check.time.timestamp(), older_than)


def is_older(moment: float, seconds: float) -> bool:
    """Whether a moment is at least `seconds` ago. Zero always passes, in case clocks disagree."""
    return not seconds or moment <= time.time() - seconds
