"""Whether an interrupted `replay --outdated --wait` resumes, and what a live upload waits."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from benchmarks.measuring import Row
from benchmarks.staging import NAME, staged
from benchmarks.waiting import load, starts, upload
from claimcheck.ledger import events
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.queues import depth, set_polling
from claimcheck.stage.standings import all_versions
from tests.support.stage import eventually

CLAIMS, RATE = 1000, 5
CONSUMER = f'"index", code="functions/worker", rate_per_second={RATE}, code_version="new"'
_REPLAY = ["replay", "--consumer=index", "--outdated", "--wait", f"--name={NAME}"]


def as_old_code_left_them(deployment: Deployment, consumer: DeployedConsumer) -> None:
    """Commits each row directly, since running them at the rate would take as long again."""
    sqs, url = deployment.client("sqs"), consumer.config.queue_url
    set_polling(deployment, consumer, enabled=False)
    upload(deployment, [f"old/{n}" for n in range(CLAIMS)])
    eventually(lambda: depth(sqs, url).total == CLAIMS)
    sqs.purge_queue(QueueUrl=url)
    for each in all_versions(deployment):
        lease = events.Lease("old", time.time() + 60, has_its_turn=True)
        leased = consumer.ledger.apply(consumer.ledger.row(each.check), lease).row
        consumer.ledger.apply(leased, events.Succeed("old", "0", in_turn=True, code_version="old"))
    set_polling(deployment, consumer, enabled=True)


def live_waits(deployment: Deployment, consumer: DeployedConsumer, seconds: float) -> list[float]:
    """Replays for at most that long, with a live upload every ten seconds."""
    waits, stop_at = [], time.time() + seconds
    command = [sys.executable, "-m", "claimcheck.cli", *_REPLAY]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet) as replay:  # type: ignore[call-overload]
        while time.time() < stop_at:
            with suppress(subprocess.TimeoutExpired):
                if code := replay.wait(10):
                    raise RuntimeError(f"the replay exited with {code}")
                break
            began = time.time()
            upload(deployment, keys := [f"live/{began}"])
            waits.append(starts(consumer, keys)[0] - began)
        replay.kill()
    return waits


def rows() -> Iterator[Row]:
    with staged([CONSUMER], {}) as (_, deployment):
        consumer = deployment.consumer("index")
        as_old_code_left_them(deployment, consumer)
        began = time.time()
        waits = live_waits(deployment, consumer, 60)
        midway = sum(row.commits == 2 for row in consumer.ledger.scan())
        waits += live_waits(deployment, consumer, 900)
        took = time.time() - began
        old = [row for row in consumer.ledger.scan() if row.key.startswith("old/")]
    once = sum((row.commits, row.run.number, row.code_version) == (2, 2, "new") for row in old)
    what, notes = (
        f"Replaying {CLAIMS:,} at {RATE} a second",
        {"done at the kill": midway, "s": took},
    )
    yield Row(f"{what}: not run exactly once", "", CLAIMS - once, at_most=0, notes=notes)
    notes = {"uploads": len(waits)} | load()
    yield Row(f"{what}: a live upload's longest wait", "s", max(waits), at_most=5, notes=notes)
