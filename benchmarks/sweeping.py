"""A full sweep's time with one range and with eight.

AWS is the stand-ins, since the emulator's own work would take the cores and hide the sweep's.
The rounds are the real ones, by the real clock, and a pool of processes plays the Map.
"""

import json
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, cast

from benchmarks.measuring import Row
from claimcheck import consumer
from claimcheck.sweep.rounds import Json, next_round, run_task
from claimcheck.sweep.scope import DAY
from claimcheck.testing import Stage
from claimcheck.testing.stand_ins.dynamodb import _size

VERSIONS, RANGES, ADDED_SECONDS = 100_000, 8, 0.02
DEEP_PREFIX = "claims/tenants/acme/exports/2026/12/31/"


class Seeded:
    """A stage with one consumer. Only its first version runs, and other rows are copies."""

    def __init__(self, days_ago: float) -> None:
        self.stage = stage = Stage()
        stage._clock.now -= days_ago * DAY
        stage._next_sweep = float("inf")
        stage.add_consumer("worker", consumer(lambda claim: None))
        stage.upload(b"x", key=f"{DEEP_PREFIX}0")
        stage.settle()
        (self._done,) = stage._tables.tables["worker"].values()
        stage._tables._page = 2**20 // _size(self._done)  # a scan's page is 1 MB
        stage._s3.on_event = lambda event: None
        self.calls, self.added_seconds = 0, 0.0
        self.deployment = stage._connect(self._on_call)

    def _on_call(self) -> None:
        self.calls += 1
        time.sleep(self.added_seconds)

    def add(self, key: str, *, is_a_gap: bool = False) -> None:
        version_id = self.stage._s3.put_object("payloads", key, b"x")["VersionId"]
        if not is_a_gap:
            own = {"key": {"S": key}, "version_id": {"S": version_id}}
            self.stage._tables.put_item("worker", self._done | own)

    def run_task(self, event: Json) -> Json:
        logger = logging.Logger("unheard", logging.CRITICAL)
        self.deployment.refresh(with_storage=True)  # as each invocation does
        return run_task(self.deployment, cast(Any, logger), event)

    def sweep(self, run_tasks: Callable[[list[Json]], list[Json]], **options: float) -> Json:
        state: Json = options
        while True:
            self.deployment.refresh(with_storage=True)
            state = json.loads(json.dumps(next_round(self.deployment, state)))
            if "tasks" not in state:
                return state["found"]
            events = [{"shared": state["shared"], "task": each} for each in state["tasks"]]
            state["tasks"] = run_tasks(events)


_forked: list[Seeded] = []  # how a process of the pool finds the stage that it was forked with


def _run_in_the_pool(event: Json) -> tuple[Json, int, int]:
    (seeded,), before = _forked, _forked[0].calls
    return seeded.run_task(event), os.getpid(), seeded.calls - before


def timed_sweep(seeded: Seeded, ranges: int) -> dict[str, float]:
    """A process writes only to its own copy of the stand-ins. No two ranges share a row."""
    totals, calls_before = Counter[str](), seeded.calls
    with ProcessPoolExecutor(ranges, get_context("fork")) as pool:
        pool.submit(os.getpid).result()  # forks them all before the clock starts

        def run_tasks(events: list[Json]) -> list[Json]:
            ended, by_process = list(pool.map(_run_in_the_pool, events)), Counter[int]()
            for _, process, calls in ended:
                by_process[process] += calls
            totals.update(calls=by_process.total(), longest=max(by_process.values()))
            totals.update(tasks=len(events), rounds=1)
            return [reply for reply, _, _ in ended]

        started = time.monotonic()
        found = seeded.sweep(run_tasks, ranges=ranges, everything=True)
        seconds = time.monotonic() - started
    assert (found["repaired"], found["unfinished"]) == ({"worker": VERSIONS // 100}, {}), found
    planning = seeded.calls - calls_before
    totals.update(calls=planning, longest=planning)
    return dict(totals) | {"planning": planning, "seconds": seconds, "load": os.getloadavg()[0]}


def rows() -> Iterator[Row]:
    _forked[:] = [seeded := Seeded(days_ago=1)]
    for number in range(1, VERSIONS):
        seeded.add(f"{DEEP_PREFIX}{number:06}", is_a_gap=number % 100 == 1)
    seeded.added_seconds = ADDED_SECONDS
    one, many = timed_sweep(seeded, 1), timed_sweep(seeded, RANGES)
    _forked.clear()
    what = f"{VERSIONS:,} versions in {RANGES} ranges"
    notes = {name: many[name] for name in ("rounds", "tasks", "load")}
    yield Row(f"{what}, against one", "s", many["seconds"], one["seconds"], 1 / 3, notes=notes)
    # The critical path is all the planning, and in each round the process that made most calls.
    notes = {"in planning": many["planning"], "in all with one range": one["calls"]}
    yield Row(
        f"{what}: calls on the critical path", "", many["longest"], many["calls"], notes=notes
    )
