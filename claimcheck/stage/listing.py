"""Every version's status, newest first. A temporary file does the joining and the sorting."""

import os
import pickle
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import groupby

from claimcheck.model.errors import ClaimCheckError
from claimcheck.model.rows import State
from claimcheck.model.text import iso
from claimcheck.s3.downloads import entries
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.status import Status, StatusReader, Upload

_BUCKET = ""  # a source that is no consumer's name


@dataclass(frozen=True)
class Wanted:
    states: Collection[State] = tuple(State)
    since: float | None = None
    until: float | None = None

    def matches(self, status: Status) -> bool:
        at = status.updated_at or ""
        return (
            status.state in self.states
            and (self.since is None or at >= iso(self.since))
            and (self.until is None or at <= iso(self.until))
        )


class Listing:
    """It can be read more than once."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __iter__(self) -> Iterator[Status]:
        query = "SELECT status FROM found ORDER BY updated_at DESC, rowid"
        return (pickle.loads(status) for (status,) in self._database.execute(query))


@contextmanager
def list_statuses(
    deployment: Deployment, consumers: Sequence[DeployedConsumer], wanted: Wanted
) -> Iterator[Listing]:
    try:
        with closing(sqlite3.connect("")) as database:  # a private file, gone when it is closed
            database.execute("CREATE TABLE facts (key, version_id, source, fact)")
            database.execute("CREATE TABLE found (updated_at, status)")
            database.executemany(
                "INSERT INTO facts VALUES (?, ?, ?, ?)", _facts(deployment, consumers)
            )
            found = filter(wanted.matches, _statuses(deployment, consumers, database))
            database.executemany(
                "INSERT INTO found VALUES (?, ?)", ((x.updated_at, pickle.dumps(x)) for x in found)
            )
            yield Listing(database)
    except sqlite3.OperationalError as error:
        raise ClaimCheckError(
            f"cannot sort in a temporary file ({error}): set TMPDIR to a folder with more room"
        ) from None


def _facts(
    deployment: Deployment, consumers: Sequence[DeployedConsumer]
) -> Iterator[tuple[str, str, str, bytes]]:
    for consumer in deployment.with_upstreams(consumers):
        for row in consumer.ledger.scan():
            yield row.key, row.version_id, consumer.name, pickle.dumps(row)
    prefix = os.path.commonprefix([each.config.prefix for each in consumers])  # noqa: RUF071
    previous = None
    for entry in entries(deployment.client("s3"), deployment.bucket, prefix):
        upload = Upload(entry["LastModified"].timestamp(), latest=entry["Key"] != previous)
        previous = entry["Key"]
        yield entry["Key"], entry["VersionId"], _BUCKET, pickle.dumps(upload)


def _statuses(
    deployment: Deployment, consumers: Sequence[DeployedConsumer], database: sqlite3.Connection
) -> Iterator[Status]:
    reader = StatusReader(deployment)
    facts = database.execute("SELECT * FROM facts ORDER BY key, version_id")
    for identity, group in groupby(facts, lambda fact: fact[:2]):
        known = {source: pickle.loads(fact) for _, _, source, fact in group}
        upload = known.pop(_BUCKET, None)
        yield from reader.of_version(identity, consumers, known, upload)
