"""What must not grow with a ledger: the time to list its dead, and the sweep's memory."""

import json
import os
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchmarks.measuring import Row, python, timed
from benchmarks.scaling import FLAT_MIB, SERVER, WORKER, seed
from benchmarks.staging import NAME, staged
from claimcheck.model.states import State
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.listing import Wanted, list_statuses
from tests.support.large_photos import measured
from tests.support.stage import eventually

DEAD, SMALL, LARGE, ROUNDS = 10, 1000, 100_000, 5
SWEEP = """
import json
from tests.support.sweeps import swept_by_the_handler
print(json.dumps(swept_by_the_handler(everything=True)))
"""
LIST = f"""
from claimcheck.cli.main import run
run(["list", "--state=dead", "--json", "--name", {NAME!r}])
"""


def sweep_mib(deployment: Deployment, result_bytes: int) -> float:
    """The peak of the sweep's handler, in a process of its own, once each result has that size."""
    (consumer,), result = deployment.consumers, json.dumps("x" * (result_bytes - 2))
    for key, version_id in [row.identity for row in consumer.ledger.scan()]:
        deployment.client("dynamodb").update_item(
            TableName=consumer.config.table,
            Key={"key": {"S": key}, "version_id": {"S": version_id}},
            AttributeUpdates={"result": {"Value": {"S": result}}},
        )
    with mock.patch.dict(os.environ, CLAIMCHECK_NAME=NAME, CLAIMCHECK_STAGE="dev"):
        peak, output = measured("-c", SWEEP)
    assert json.loads(output.splitlines()[-1]) == {"unfinished": {}}, output
    return peak


def dead(deployment: Deployment) -> int:
    with list_statuses(deployment, deployment.consumers, Wanted([State.DEAD])) as found:
        return len(list(found))


def listing_work(deployment: Deployment) -> Counter[str]:
    """What one listing asks of AWS, which does not depend on the emulator's speed."""
    work = Counter[str]()

    def note(parsed: dict[str, Any], **_: object) -> None:
        batches = parsed.get("Responses", {}).values()
        work["calls"] += 1
        work["rows read"] += parsed.get("ScannedCount", 0) + sum(map(len, batches))
        work["versions listed"] += len(parsed.get("Versions", ()))

    events = [deployment.client(name).meta.events for name in ("dynamodb", "s3", "sqs")]
    for each in events:
        each.register("after-call", note)
    assert dead(deployment) == DEAD
    for each in events:
        each.unregister("after-call", note)
    return work


def listing_seconds(deployment: Deployment) -> list[float]:
    """The whole command, and then its reading alone, since Python's start could hide growth."""

    def command() -> None:
        assert len(json.loads(python("-c", LIST))["items"]) == DEAD

    def reading() -> None:
        assert dead(deployment) == DEAD

    return [statistics.median(timed(x)() for _ in range(ROUNDS)) for x in (command, reading)]


def memory_rows() -> Iterator[Row]:
    with staged(WORKER, {}, SERVER) as (_, deployment):
        seed(deployment, 0, SMALL, gaps=False)
        tiny, large = sweep_mib(deployment, 3), sweep_mib(deployment, 65_536)
        what = f"The sweep's peak memory, {SMALL:,} results of 64 KB"
        yield Row(what, "MiB", large, tiny, at_most_more=FLAT_MIB)


def listing_rows() -> Iterator[Row]:
    with staged(WORKER, {}, SERVER) as (_, deployment):
        for number in range(DEAD):
            where = {"Bucket": deployment.bucket, "Key": f"dead/{number}"}
            deployment.client("s3").put_object(**where, Body=b"rejected")
        eventually(lambda: dead(deployment) == DEAD)
        seed(deployment, DEAD, SMALL, gaps=False)
        few, least = listing_seconds(deployment), listing_work(deployment)
        seed(deployment, SMALL, LARGE, gaps=False)
        many, load = listing_seconds(deployment), {"load": os.getloadavg()[0]}
        what = f"Listing {DEAD} dead among {LARGE:,} rows"
        yield Row(what, "s", many[0], few[0], at_most_ratio=2, notes=load)
        yield Row(f"{what}: its reading", "s", many[1], few[1], at_most_ratio=2)
        for name, figure in listing_work(deployment).items():
            yield Row(f"{what}: {name}", "", figure, least[name], at_most_ratio=1)


def rows() -> Iterator[Row]:
    yield from memory_rows()
    yield from listing_rows()
