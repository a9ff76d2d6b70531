"""The sweep's state machine over 100,000 versions, with a low time limit and one kill."""

import json
import os
import signal
import time
from collections.abc import Iterator

from benchmarks.measuring import Row
from benchmarks.scaling import SERVER, WORKER, peak_mib, seed, workers
from benchmarks.staging import staged
from claimcheck.stage.deployment import set_polling
from tests.support.stage import eventually

VERSIONS = 100_000


def rows(versions: int = VERSIONS) -> Iterator[Row]:
    with staged(WORKER, {}, SERVER) as (emulator, deployment):
        # Paused, so that the sweep counts each gap and sends no check that would close it.
        set_polling(deployment, deployment.consumers[0], enabled=False)
        seed(deployment, 0, versions)
        machines, started = deployment.client("stepfunctions"), time.monotonic()
        run = machines.start_execution(
            stateMachineArn=deployment.operations.sweep_machine,
            input=json.dumps({"older_than": 0, "time_limit": 2}),
        )["executionArn"]

        def events(kind: str) -> int:
            pages = machines.get_paginator("get_execution_history").paginate(executionArn=run)
            return sum(x["type"].endswith(kind) for page in pages for x in page["events"])

        def ended() -> dict[str, str] | None:
            described = machines.describe_execution(executionArn=run)
            return described if described["status"] != "RUNNING" else time.sleep(0.5)

        eventually(lambda: events("TaskStateExited") >= 3)
        time.sleep(1)
        (sweeper,) = workers(emulator)
        os.kill(sweeper, signal.SIGKILL)
        outcome = eventually(ended, 900)
        seconds = time.monotonic() - started
        assert json.loads(outcome["output"]) == {"unfinished": {"worker": versions // 100}}, outcome
        (successor,) = workers(emulator)
        assert successor != sweeper
        notes = {"invocations": events("TaskStateExited") + 1, "MiB": peak_mib(successor)}
        yield Row(f"Sweeping {versions:,} versions, with one kill", "s", seconds, notes=notes)
