"""How closely a rate is kept, how soon a woken claim runs, and what a small tenant waits."""

import os
import statistics
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.measuring import Row
from benchmarks.staging import NAME, staged
from claimcheck.client import Stage
from claimcheck.model.states import State
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.queues import depth, set_polling
from tests.support.stage import eventually

RATE = 5
TENANT_RATES = (5, 2)
CONSUMERS = [
    '"woken", code="functions/worker", prefix="woken/"',
    f'"rated", code="functions/worker", prefix="rated/", rate_per_second={RATE}',
    *(
        f'"tenants{n}", code="functions/worker", prefix="tenants{n}/", rate_per_second={n}, '
        f'rate_by="tenants{n}/*/"'
        for n in TENANT_RATES
    ),
]


def upload(deployment: Deployment, keys: Sequence[str], body: bytes = b"timed") -> None:
    put, bucket = deployment.client("s3").put_object, deployment.bucket
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda key: put(Bucket=bucket, Key=key, Body=body), keys))


def start_of(consumer: DeployedConsumer, key: str) -> Any:
    """When its handler started, once it is done."""
    return next((x.result for x in consumer.ledger.rows_for_key(key) if x.state == State.DONE), 0)


def starts(consumer: DeployedConsumer, keys: Sequence[str]) -> list[float]:
    """Waits for one key at a time, so as not to slow the emulator."""
    return sorted(eventually(partial(start_of, consumer, key), 300) for key in keys)


def load() -> dict[str, float]:
    return {"load": os.getloadavg()[0]}


def wake_delay(deployment: Deployment, stage: Stage, key: str) -> float:
    consumer = deployment.consumer("woken")
    upload(deployment, [key], b"callback")
    (row,) = eventually(lambda: [x for x in consumer.ledger.rows_for_key(key) if x.run.hop])
    called = time.time()
    stage.wake(row.note, "yes")
    return eventually(lambda: start_of(consumer, key)) - called


def woken(deployment: Deployment) -> Iterator[Row]:
    stage = Stage(name=NAME)
    delays = [wake_delay(deployment, stage, f"woken/{n}") for n in range(9)]
    notes = {"s median": statistics.median(delays)} | load()
    yield Row("From a wake to its handler, slowest of 9", "s", max(delays), at_most=2, notes=notes)


def rated(deployment: Deployment) -> Iterator[Row]:
    upload(deployment, keys := [f"rated/{n}" for n in range(300)])
    times = starts(deployment.consumer("rated"), keys)
    most = max(bisect_left(times, each + 1) - n for n, each in enumerate(times))
    what, gaps, span = f"300 claims at {RATE} a second", len(times) - 1, times[-1] - times[0]
    yield Row(f"{what}: most starts in any second", "", most, at_most=7)
    notes = {"a second": gaps / span} | load()
    yield Row(f"{what}: first start to last", "s", span, at_most=gaps / 4.5, notes=notes)


def tenants(deployment: Deployment, rate: int) -> Iterator[Row]:
    """The worst case: all 500 are still in the queue, and the functions are cold."""
    consumer, sqs = deployment.consumer(name := f"tenants{rate}"), deployment.client("sqs")
    set_polling(deployment, consumer, enabled=False)
    upload(deployment, keys := [f"{name}/large/{n}" for n in range(500)])
    eventually(lambda: depth(sqs, consumer.config.queue_url).total == len(keys))
    upload(deployment, [f"{name}/small/0"])
    set_polling(deployment, consumer, enabled=True)
    began = time.time()
    large = starts(consumer, keys)[-1] - began
    (small,) = starts(consumer, [f"{name}/small/0"])
    what = f"A small tenant's file behind 500 others at {rate} a second"
    yield Row(what, "s", small - began, large, at_most_ratio=0.1, notes=load())


def rows() -> Iterator[Row]:
    with staged(CONSUMERS, {}) as (_, deployment):
        yield from woken(deployment)
        yield from rated(deployment)
        for rate in TENANT_RATES:
            yield from tenants(deployment, rate)
