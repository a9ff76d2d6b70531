"""The sweep's memory on one key of very many versions, with the stand-ins' own left out."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.largest_sets import IDLE, resident_mib
from benchmarks.measuring import Row, python
from benchmarks.sweeping import Seeded
from claimcheck.sweep.rounds import Json

VERSIONS_OF_ONE_KEY, MOST_MIB = 300_000, 256


def rows() -> Iterator[Row]:
    # A fresh process has no freed memory that the sweep could use unnoticed.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        yield process.submit(one_large_key).result()


def one_large_key() -> Row:
    """The key is written every 5 s. A later key's event was lost, and has to be found."""
    seeded, invocations = Seeded(days_ago=18), list[int]()
    for _ in range(VERSIONS_OF_ONE_KEY):
        seeded.stage._clock.now += 5
        seeded.add("claims/written-often")
    seeded.add("claims/zzz", is_a_gap=True)

    def run_tasks(events: list[Json]) -> list[Json]:
        invocations.extend(1 for each in events if each["task"].get("inside"))
        return [seeded.run_task(each) for each in events]

    idle_mib = int(python("-c", IDLE)) / 1024
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak, to leave the stand-ins out
    before = resident_mib("VmRSS")
    found = seeded.sweep(run_tasks, time_limit=2)
    grown = resident_mib("VmHWM") - before
    assert (found["repaired"], found["unfinished"]) == ({"worker": 1}, {}), found
    assert seeded.stage.usage["rows_read"] > 2 * VERSIONS_OF_ONE_KEY  # scanned, and looked up
    notes = {"MiB grown": grown, "invocations began inside the key": len(invocations)}
    what = f"Sweeping one key of {VERSIONS_OF_ONE_KEY:,} versions: memory"
    return Row(what, "MiB", idle_mib + grown, at_most=MOST_MIB, notes=notes)
