"""Draining and reconciling at two sizes, with the emulator's own CPU time apart. Needs /proc."""

import json
import os
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import urllib3

from benchmarks.measuring import Row
from benchmarks.staging import NAME, staged
from claimcheck.local.emulator import Emulator
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.queues import depth, set_polling
from claimcheck.stage.standings import all_standings
from tests.support.large_photos import measured

WORKER = ['"worker", code="functions/worker", max_concurrency=3']
# An ordered delivery lists its key. The emulator walks the whole bucket for that, and S3 does not.
UNORDERED_WORKER = [f'{WORKER[0]}, versions="unordered"']
SERVER = "benchmarks.seeding_server"
FLAT_MIB = 10
RECONCILE = """
from claimcheck.cli.main import run
try:
    run(["reconcile", "--older-than=0", "--json", "--name", {!r}])
except SystemExit:
    pass
"""


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def workers(emulator: Emulator) -> list[int]:
    listed = Path(f"/proc/{emulator.pid}/task").glob("*/children")
    return [int(pid) for path in listed for pid in path.read_text().split()]


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def drain(emulator: Emulator, deployment: Deployment, claims: int) -> dict[str, float]:
    (consumer,), s3, sqs = deployment.consumers, deployment.client("s3"), deployment.client("sqs")
    set_polling(deployment, consumer, enabled=False)
    with ThreadPoolExecutor(2) as pool:
        target = {"Bucket": deployment.bucket, "Body": b"healthy"}
        list(pool.map(lambda n: s3.put_object(**target, Key=f"{claims}/{n}"), range(claims)))
    while depth(sqs, consumer.config.queue_url).total < claims:
        time.sleep(0.2)
    set_polling(deployment, consumer, enabled=True)
    # The poller starts up to a second late, which would pad the small run and flatter the ratio.
    while depth(sqs, consumer.config.queue_url).visible >= claims:
        time.sleep(0.01)
    before = cpu_seconds(emulator.pid), sum(map(cpu_seconds, workers(emulator))), time.monotonic()
    while depth(sqs, consumer.config.queue_url).total:
        time.sleep(0.2)
    figures = {
        "seconds": time.monotonic() - before[2],
        "emulator": cpu_seconds(emulator.pid) - before[0],
        "own": sum(map(cpu_seconds, workers(emulator))) - before[1],
        "peak": max(map(peak_mib, workers(emulator))),
    }
    pages = all_standings(deployment, [consumer], 0)
    assert not any(each.open for page in pages for each in page)
    return figures


def seed(deployment: Deployment, start: int, stop: int, *, gaps: bool = True) -> None:
    where = {"bucket": deployment.bucket, "table": deployment.consumers[0].config.table}
    http = urllib3.PoolManager(ca_certs=os.environ["AWS_CA_BUNDLE"])
    url = f"{os.environ['AWS_ENDPOINT_URL']}/_seed"
    wanted = where | {"start": start, "stop": stop, "gaps": gaps}
    assert http.request("POST", url, json=wanted).status == 204


def reconcile(
    emulator: Emulator, deployment: Deployment, start: int, stop: int
) -> dict[str, float]:
    seed(deployment, start, stop)

    def own() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = cpu_seconds(emulator.pid), own(), time.monotonic()
    peak, output = measured("-c", RECONCILE.format(NAME))
    assert len(json.loads(output)["items"]) == stop // 100
    return {
        "seconds": time.monotonic() - before[2],
        "emulator": cpu_seconds(emulator.pid) - before[0],
        "own": own() - before[1],
        "peak": peak,
    }


def compare(what: str, small: dict[str, float], large: dict[str, float]) -> Iterator[Row]:
    yield Row(what, "s", large["seconds"], small["seconds"], at_most_ratio=11)
    yield Row(f"{what}: our CPU time", "s", large["own"], small["own"], at_most_ratio=11)
    yield Row(f"{what}: the emulator's CPU time", "s", large["emulator"], small["emulator"])
    yield Row(f"{what}: peak memory", "MiB", large["peak"], small["peak"], at_most_more=FLAT_MIB)


def rows() -> Iterator[Row]:
    with staged(UNORDERED_WORKER, {}, SERVER) as stage:
        drain(*stage, 50)  # starts the workers
        yield from compare("Draining 5,000 claims", drain(*stage, 500), drain(*stage, 5000))
    with staged(WORKER, {}, SERVER) as stage:
        pair = reconcile(*stage, 0, 10_000), reconcile(*stage, 10_000, 100_000)
        yield from compare("Reconciling 100,000 versions", *pair)
