"""What a mirror asks of AWS for each kind of change, counted on a stage in memory."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from unittest import mock

from benchmarks.measuring import Row
from benchmarks.sweep_scope import counted, next_days_sweep
from claimcheck import Claim, consumer
from claimcheck.sweep.scope import DAY, ROTATION_DAYS
from claimcheck.testing import Stage

KEY, WRITES, RUN_SECONDS, KEYS = "claims/handbook.txt", 1000, 600, 1000


def rows() -> Iterator[Row]:
    yield from single_changes()
    yield from writes_during_a_run()
    yield from a_quiet_sweep()


def counting_listings(stage: Stage) -> AbstractContextManager[mock.Mock]:
    """`usage` counts the versions that were listed, and so would miss an empty listing."""
    s3 = stage._s3
    return mock.patch.object(s3, "list_object_versions", wraps=s3.list_object_versions)


def single_changes() -> Iterator[Row]:
    stage, runs = Stage(retention_days=None), []

    @consumer
    def handler(claim: Claim) -> None:
        runs.append(None if claim.deleted else claim.open().read())

    def cost(what: str, change: Callable[[], object], at_most: int | None) -> Iterator[Row]:
        change()
        stage.usage.clear()
        runs.clear()
        with counting_listings(stage) as listed:
            stage.settle()
        notes = {"runs": float(len(runs)), "deliveries": float(stage.usage["deliveries"])}
        yield Row(f"{what}: AWS calls", "", stage.usage["calls"], at_most=at_most, notes=notes)
        yield Row(f"{what}: listings", "", listed.call_count, at_most=0)

    stage.add_consumer("index", handler, versions="mirror")
    yield from cost("A mirror, a new key", lambda: stage.upload(b"one", key=KEY), 8)
    yield from cost("A mirror, an unchanged upload", lambda: stage.upload(b"one", key=KEY), 5)
    yield from cost("A mirror, a changed upload", lambda: stage.upload(b"two", key=KEY), 8)
    yield from cost("A mirror, a delete", lambda: stage.delete(KEY), None)


def writes_during_a_run() -> Iterator[Row]:
    stage, runs = Stage(retention_days=None), []

    @consumer
    def handler(claim: Claim) -> None:
        runs.append(claim.open().read())
        # The first run lets the stage deliver meanwhile, so that each check meets its live lease.
        for number in range(1, WRITES + 1) if len(runs) == 1 else ():
            stage.upload(b"%d" % number, key=KEY)
            stage.settle(seconds=RUN_SECONDS / WRITES)

    stage.add_consumer("index", handler, versions="mirror", timeout_seconds=900)
    stage.upload(b"0", key=KEY)
    stage.usage.clear()
    stage.settle()
    assert (runs[-1], stage.failures) == (b"%d" % WRITES, [])
    notes = {name: float(stage.usage[name]) for name in ("deliveries", "calls")}
    what = f"A mirror, {WRITES:,} writes during one run: more runs"
    yield Row(what, "", len(runs) - 1, at_most=1, notes=notes)


def a_quiet_sweep() -> Iterator[Row]:
    stage = Stage(retention_days=None)
    stage.add_consumer("index", consumer(lambda claim: None), versions="mirror")
    for number in range(KEYS):
        stage.upload(b"text", key=f"claims/{number}.txt")
    stage.settle()
    stage._clock.now += 7 * DAY  # after which no key counts as new
    next_days_sweep(stage)
    month = sum((next_days_sweep(stage) for _ in range(ROTATION_DAYS)), Counter[str]())
    sweeps = [("a daily", month, ROTATION_DAYS), ("a full", counted(stage, stage.sweep), 1)]
    for which, counts, days in sweeps:
        kinds = ("list_object_versions", "get_object_tagging", "looked up", "scanned")
        notes = {name: counts[name] / days for name in kinds}
        what = f"A mirror, {which} sweep of {KEYS:,} settled keys: AWS calls"
        yield Row(what, "", counts["calls"] / days, notes=notes)
