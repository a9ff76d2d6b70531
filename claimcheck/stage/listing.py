"""Every version's status, newest first. A temporary file does the joining and the sorting."""

import math
import pickle
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

from claimcheck.model.errors import ClaimCheckError, UsageError
from claimcheck.model.states import Reason, State
from claimcheck.s3.versions import versions, versions_of
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.status import Status, StatusReader, status_of_key

# A filter can name this as a state. It selects the claims that a throttle deferred.
THROTTLED = Reason.THROTTLED
_MAX_KEYS_LOOKED_UP = 500
_BUCKET = ""  # marks a fact from the bucket, since no consumer has this name


@dataclass(frozen=True)
class Wanted:
    states: Collection[str] = tuple(State)
    since: float = 0
    until: float = math.inf
    only_outdated: bool = False
    prefix: str = ""

    def matches(self, status: Status) -> bool:
        at = datetime.fromisoformat(status.updated_at or "").timestamp()
        is_throttled = (status.state, status.reason) == (State.DEFERRED, THROTTLED)
        is_chosen = status.state in self.states or (is_throttled and THROTTLED in self.states)
        is_chosen &= status.outdated or not self.only_outdated
        is_chosen &= status.key.startswith(self.prefix)
        return is_chosen and int(self.since) <= at <= self.until


def states_named(given: str | Sequence[str] | None) -> list[str]:
    text = given if isinstance(given, str) else " ".join(given or State)
    names = text.replace(",", " ").lower().split()
    for name in names or [""]:
        if name not in (choices := [*State, THROTTLED]):
            hint = ". What has failed is dead, retrying or throttled" if name == "failed" else ""
            raise UsageError(f"the state {name!r} is not one of: {', '.join(choices)}{hint}")
    return names


class Listing:
    """Statuses in a temporary database, the latest change first. It can be read more than once."""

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
        # A private file, gone when it is closed. A program may read its listing on any thread.
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.execute("CREATE TABLE facts (key, source, fact)")
            database.execute("CREATE TABLE found (updated_at, status)")
            indexed = _in_trouble(deployment, consumers, wanted)
            every = indexed or _statuses(deployment, consumers, wanted.prefix, database)
            found = (x for x in every if wanted.matches(x) and deployment.may_touch(x.key))
            database.executemany(
                "INSERT INTO found VALUES (?, ?)", ((x.updated_at, pickle.dumps(x)) for x in found)
            )
            yield Listing(database)
    except sqlite3.OperationalError as error:
        raise ClaimCheckError(
            f"cannot sort in a temporary file ({error}): set TMPDIR to a folder with more room"
        ) from None


def _facts(
    deployment: Deployment, consumers: Sequence[DeployedConsumer], prefix: str
) -> Iterator[tuple[str, str, bytes]]:
    for consumer in deployment.with_upstreams(consumers):
        for row in consumer.ledger.scan():
            if row.key.startswith(prefix):
                yield row.key, consumer.name, pickle.dumps(row)
    for covered in deployment.listed_prefixes:
        wider, narrower = sorted([covered, prefix], key=len)
        if narrower.startswith(wider):
            for each in versions(deployment.client("s3"), deployment.bucket, narrower):
                yield each.check.key, _BUCKET, pickle.dumps(each)


def _in_trouble(
    deployment: Deployment, consumers: Sequence[DeployedConsumer], wanted: Wanted
) -> Iterator[Status] | None:
    """Finds dead, retrying or throttled versions through the ledgers' indexes.

    Returns None if other states are wanted, or if a scan would take fewer calls.
    """
    states = wanted.states
    if not set(states) <= {State.DEAD, State.RETRYING, THROTTLED}:
        return None
    keys: set[str] = set()
    own, throttled = [State(each) for each in states if each != THROTTLED], THROTTLED in states
    for row in (x for each in consumers for x in each.ledger.in_trouble(own, throttled=throttled)):
        if row.key.startswith(wanted.prefix):
            keys.add(row.key)
        if len(keys) > _MAX_KEYS_LOOKED_UP:
            return None
    return (each for key in sorted(keys) for each in status_of_key(deployment, key, consumers))


def _statuses(
    deployment: Deployment,
    consumers: Sequence[DeployedConsumer],
    prefix: str,
    database: sqlite3.Connection,
) -> Iterator[Status]:
    database.executemany(
        "INSERT INTO facts VALUES (?, ?, ?)", _facts(deployment, consumers, prefix)
    )
    reader = StatusReader(deployment)
    facts = database.execute("SELECT * FROM facts ORDER BY key, rowid")
    prefixes = tuple(deployment.listed_prefixes)
    for key, group in groupby(facts, lambda fact: fact[0]):
        known = defaultdict(list)
        for _, source, fact in group:
            known[source].append(pickle.loads(fact))
        listed = known.pop(_BUCKET, [])
        if not key.startswith(prefixes):
            listed = versions_of(deployment.client("s3"), deployment.bucket, key)
        yield from reader.of_key(consumers, listed, known, key)
