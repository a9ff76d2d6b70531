"""Handlers outside Lambda: `run`, an edit under `dev`, and `work` against a hand-written loop."""

import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measuring import Row, medians, timed
from benchmarks.staging import ROOT, app_of, staged
from benchmarks.thread_loop import create_idempotency_table
from claimcheck.stage.deployment import Deployment

CLAIMS, CONCURRENCY, ROUNDS, POLL_SECONDS = 200, 8, 3, 2
CLAIMCHECK = (sys.executable, "-m", "claimcheck.cli")
CONSUMERS = [
    '"worker", code="functions/worker", worker=True, types=["auto"], prefix="drained/"',
    '"joiner", code="functions/joiner", types=["auto"], prefix="claims/"',
]
HANDLER = """from claimcheck import consumer


@consumer
def handler(claim):
    return [{mark!r}, len(claim.open().read())]
"""
READY, DONE = "waiting for checks", '"outcome":"done"'


def _edit(app: Path, consumer: str) -> str:
    """Returns a word that only this edit's result holds."""
    mark = secrets.token_hex(8)
    (app / "functions" / consumer / "handler.py").write_text(HANDLER.format(mark=mark))
    return mark


def _environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}


def _command(app: Path, *arguments: str) -> str:
    return subprocess.check_output(
        [*CLAIMCHECK, *arguments], cwd=app, env=_environment(), text=True
    )


def _until(happened: Callable[[], bool], explain: Callable[[], str]) -> None:
    deadline = time.monotonic() + 120
    while not happened():
        if time.monotonic() > deadline:
            raise TimeoutError(explain())
        time.sleep(0.02)


@contextmanager
def _started(app: Path, *command: str) -> Iterator[Callable[[str, int], None]]:
    """Once the process is ready, yields a way to wait until it has printed a text so often."""
    with tempfile.NamedTemporaryFile("a") as log:
        printed = Path(log.name).read_text
        process = subprocess.Popen(command, cwd=app, env=_environment(), stdout=log, stderr=log)

        def wait_for(text: str, times: int) -> None:
            _until(lambda: printed().count(text) >= times or process.poll() is not None, printed)
            assert process.poll() is None, printed()

        try:
            wait_for(READY, 1)
            yield wait_for
        finally:
            process.terminate()
            process.wait()


def _upload(deployment: Deployment, key: str) -> None:
    deployment.client("s3").put_object(
        Bucket=deployment.bucket, Key=key, Body=os.urandom(1000), Tagging="claim-type=auto"
    )


def _run_seconds(app: Path) -> float:
    (app / "small.bin").write_bytes(os.urandom(1000))

    def once() -> None:
        mark = _edit(app, "worker")
        assert mark in _command(app, "run", "worker", "small.bin", "--type", "auto")

    return statistics.median(timed(once)() for _ in range(5))


def _edit_seconds(app: Path, deployment: Deployment) -> float:
    """The time includes the whole `replay` command, started as the edit is saved."""
    first = _edit(app, "joiner")
    with _started(app, *CLAIMCHECK, "dev", "joiner") as wait_for:
        _upload(deployment, "claims/edited.zip")
        wait_for(first, 1)

        def once() -> None:
            mark = _edit(app, "joiner")
            _command(app, "replay", "edited", "--consumer", "joiner")
            wait_for(mark, 1)

        return statistics.median(timed(once)() for _ in range(5))


def _drain_seconds(app: Path, deployment: Deployment) -> list[float]:
    """From a full queue and a process that is ready, until the last check is deleted."""
    queue_url = deployment.consumer("worker").config.queue_url
    create_idempotency_table(deployment.client("dynamodb"))

    def queued() -> int:
        names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        counts = deployment.client("sqs").get_queue_attributes(
            QueueUrl=queue_url, AttributeNames=names
        )["Attributes"]
        return sum(int(counts[name]) for name in names)

    def drain(*command: str) -> float:
        time.sleep(POLL_SECONDS)  # the last process's open polls would take checks
        for _ in range(CLAIMS):
            _upload(deployment, f"drained/{secrets.token_hex(8)}")
        _until(lambda: queued() == CLAIMS, lambda: "the checks did not all arrive")
        with _started(app, *command, str(CONCURRENCY)) as wait_for:
            started = time.perf_counter()
            wait_for(DONE, CLAIMS)
            _until(lambda: queued() == 0, lambda: "checks were left in the queue")
            return time.perf_counter() - started

    return medians(
        lambda: drain(*CLAIMCHECK, "work", "worker", "--concurrency"),
        lambda: drain(sys.executable, "-m", "benchmarks.thread_loop", queue_url),
        ROUNDS,
    )


def _load() -> dict[str, float]:
    return {"load": os.getloadavg()[0]}


def rows() -> Iterator[Row]:
    with staged(CONSUMERS, {}) as (emulator, deployment):
        app = app_of(emulator)
        yield Row("`run`, a small handler", "s", _run_seconds(app), at_most=1, notes=_load())
        seconds = _edit_seconds(app, deployment)
        yield Row("`dev`, from an edit to its result", "s", seconds, at_most=3, notes=_load())
        ours, baseline = _drain_seconds(app, deployment)
        what = f"`work`, {CLAIMS} small claims, {CONCURRENCY} at once"
        yield Row(what, "s", ours, baseline, at_most_ratio=1, notes=_load())
