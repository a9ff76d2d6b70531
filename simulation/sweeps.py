"""The real sweep, run as its state machine runs it: each invocation is an actor of its own."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from unittest import mock

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.model.config import SWEEP_SECONDS
from claimcheck.model.errors import ClaimCheckError
from claimcheck.s3 import versions
from claimcheck.stage.deployment import Deployment
from claimcheck.sweep import walk
from claimcheck.sweep.rounds import Json, next_round, run_task
from simulation.scheduler import current
from simulation.world import World

_ATTEMPTS, _FIRST_PAUSE = 5, 2  # as the state machine retries


class SweepFailed(ClaimCheckError):
    """An invocation failed each time, so the execution ended unfinished."""


class SweepLog:
    def __init__(self, began: float = 0) -> None:
        self.began = began
        self.warnings: set[tuple[str, str | None, str | None]] = set()
        self.keys: set[tuple[str, str | None]] = set()  # each warning, with the key that it names
        self.found: Json = {}  # the counts that the alarms are given

    def warning(self, message: str, extra: dict[str, str] | None = None, **fields: Any) -> None:
        fields |= extra or {}
        self.warnings.add((message, fields.get("consumer"), fields.get("version_id")))
        self.keys.add((message, fields.get("key")))

    def info(self, message: str, **fields: Any) -> None:
        pass


@contextmanager
def pieces_of(size: int) -> Iterator[None]:
    """Has the sweep take a key with more versions than that in pieces, in place of hundreds."""
    in_sight = min(walk._OLDER_IN_SIGHT, size // 2)
    with (
        mock.patch.object(versions, "_KEY_PIECE", size),
        mock.patch.object(walk, "_OLDER_IN_SIGHT", in_sight),
    ):
        yield


def sweep(world: World, stage: Callable[[], Deployment], **options: Any) -> SweepLog:
    """`stage` is read again by each invocation, and `options` are the execution's input."""
    rng, log = world.rng, SweepLog(world.scheduler.now)
    options["ranges"] = rng.choice([1, 2, 3, 8])
    if rng.random() < 0.6:
        options["time_limit"] = 0  # an invocation for each page, and so many rounds and cuts

    def plan(event: Json) -> Json:
        return next_round(stage(), event)

    def task(event: Json) -> Json:
        return run_task(stage(), log, event)

    [state] = _side_by_side(world, plan, [options], 1)
    while "tasks" in state:
        events = [{"shared": state["shared"], "task": each} for each in state["tasks"]]
        world.counts["ranges of sweeps that began at a cut"] += sum(
            "until" in each for each in state["tasks"]
        )
        world.counts["pieces of large keys"] += sum("inside" in each for each in state["tasks"])
        replies = _side_by_side(world, task, events, state["ranges"])
        [state] = _side_by_side(world, plan, [state | {"tasks": replies}], 1)
    log.found = state["found"]
    return log


def _side_by_side(
    world: World, function: Callable[[Json], Json], events: Sequence[Json], most: int
) -> list[Json]:
    """A Map state. Once an item has failed no other starts, and those under way run on."""
    scheduler, execution = world.scheduler, current()
    waiting, running = list(enumerate(map(json.dumps, events))), set[int]()
    replies: dict[int, str] = {}
    failed: list[int] = []

    def start(place: int, event: str, attempt: int = 1) -> None:
        pause = 0 if attempt == 1 else _FIRST_PAUSE * 2 ** (attempt - 2)
        running.add(place)
        scheduler.spawn(
            partial(invoke, place, event, attempt),
            pause,
            name=f"{execution.name}/{function.__name__}{place}",
            role="sweep",
            command=execution.command,
            skew=execution.skew,
            deadline=scheduler.now + pause + SWEEP_SECONDS,
        )

    def invoke(place: int, event: str, attempt: int) -> None:
        try:
            # A queue that refuses one entry of a batch gives a ClaimCheckError.
            with suppress(BotoCoreError, ClientError, ClaimCheckError):
                reply = json.dumps(function(json.loads(event)))
                # Lambda may do all the work, and fail to say so.
                if not (world.faults.active and world.rng.random() < 0.03):
                    replies[place] = reply
        finally:
            execution.wrote += current().wrote
            if place not in replies and attempt < _ATTEMPTS and not (failed or execution.killed):
                world.counts["invocations of sweeps that were run again"] += 1
                start(place, event, attempt + 1)
            else:
                running.discard(place)
                failed.extend([place] * (place not in replies))
                scheduler.wake(execution)

    while running or (waiting and not failed):
        while waiting and len(running) < most and not failed:
            start(*waiting.pop(0))
        scheduler.wait()
    # Someone may also stop an execution between two states.
    if failed or (world.faults.active and world.rng.random() < 0.01):
        world.counts["sweeps that never finished"] += 1
        raise SweepFailed("the execution has failed")
    return [json.loads(replies[place]) for place in range(len(events))]
