"""The rounds in which 100 million keys would be walked, by the real planning and on paper.

No key is stored. A listing's answer is worked out, and a task gets as far as its time allows.
"""

import bisect
import heapq
import json
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, cast

from benchmarks.measuring import Row
from claimcheck.functions.sweep import RESERVE_SECONDS
from claimcheck.model.config import SWEEP_RANGES, SWEEP_SECONDS
from claimcheck.sweep import rounds
from claimcheck.sweep.scope import Scope
from claimcheck.sweep.tasks import Kind, Task

KEYS = range(100_000_000)
# The walk's hours in one line of calls, from docs/performance.md.
WALKS = {"A day's walk": 22, "With its deletions": 34, "A full pass's walk": 60}
LISTING_SECONDS = 0.03  # of one key, as planning asks for
# A round enters, runs and leaves Plan, More and the Map. A task is an iteration and one call.
EVENTS_A_ROUND, EVENTS_A_TASK, MOST_EVENTS = 11, 7, 25_000


def rows() -> Iterator[Row]:
    for what, hours in WALKS.items():
        yield walk(what, hours * 3600 / len(KEYS))


def key_of(number: int) -> str:
    """Ids in hexadecimal, evenly spread under one prefix."""
    return f"claims/{number * 16**12 // len(KEYS):012x}"


def keys_up_to(place: str | None) -> int:
    return len(KEYS) if place is None else bisect.bisect_right(KEYS, place, key=key_of)


def walk(what: str, seconds_a_key: float) -> Row:
    listings = list[str]()

    def list_object_versions(KeyMarker: str = "", **_: object) -> dict[str, Any]:
        listings.append(KeyMarker)
        return {"Versions": [{"Key": key_of(x)} for x in KEYS[keys_up_to(KeyMarker) :][:1]]}

    s3 = SimpleNamespace(list_object_versions=list_object_versions)
    stage = cast(Any, SimpleNamespace(client=lambda _: s3, bucket="b", listed_prefixes=[""]))
    progress = rounds.SweepState(Scope(0, 0), {}, SWEEP_RANGES, SWEEP_SECONDS - RESERVE_SECONDS)
    tasks = rounds._begin_with(stage, progress, Kind.BUCKET)
    seconds, count, events, largest = 0.0, 0, 0, 0
    while tasks:
        largest = max(largest, len(json.dumps([each.to_json() for each in tasks])))
        limit, free_at = min(progress.seconds, progress.time_limit), [0.0] * SWEEP_RANGES
        for task in tasks:  # the Map gives each to the first of its places that is free
            taken = advance(task, int(limit / seconds_a_key)) * seconds_a_key
            heapq.heapreplace(free_at, free_at[0] + taken)
        seconds, count = seconds + max(free_at), count + 1
        events += EVENTS_A_ROUND + EVENTS_A_TASK * len(tasks)
        tasks = rounds._carried_on(stage, progress, [x for x in tasks if not x.finished])
    assert events < MOST_EVENTS
    hours = (seconds + len(listings) * LISTING_SECONDS) / 3600
    notes = {"rounds": count, "events": events, "KB of tasks at most": largest / 1024}
    return Row(f"{what}, 100 million keys, on paper", "h", hours, notes=notes)


def advance(task: Task, most: int) -> int:
    """Moves it on by at most that many keys, and returns how many."""
    start, end = keys_up_to(task.after), keys_up_to(task.until)
    task.finished = end - start <= most
    task.after = task.after if task.finished else key_of(start + most - 1)
    return min(most, end - start)
