"""What the simulation itself saw of each row of a stage with sets."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from claimcheck import Claim
from claimcheck.testing.stand_ins.dynamodb import Item
from simulation.faults import MAX_SKEW
from simulation.mirrors.listener import Listener
from simulation.record import Facts
from simulation.scheduler import current
from simulation.sets.timeline import Timeline
from simulation.sets.worlds import SetWorld
from simulation.writes import PASSED_OVER, reason_of, text_of

RowName = tuple[str, str, str]  # a consumer, a key, and a version id or what stands for one


@dataclass
class RowRecord:
    states: Timeline = field(default_factory=Timeline)
    results: Timeline = field(default_factory=Timeline)  # None whenever it is not done
    declined: Timeline = field(default_factory=Timeline)  # whether its handler has skipped it
    last_commit: Any = None  # its result
    reason: str | None = None
    run: int = 0
    holder: Facts | None = None  # of the lease, until anyone ends it
    replayed_at: float = 0
    gave_up_erasure_at: float = 0  # when an operator discarded the deletion that an erasure began

    @property
    def state(self) -> str | None:
        return self.states.last


class SetRecord(Listener):
    """Its subclasses judge."""

    _world: SetWorld

    def __init__(self, world: SetWorld) -> None:
        super().__init__(world)
        self.rows: dict[RowName, RowRecord] = defaultdict(RowRecord)
        self.erased: dict[str, set[str]] = defaultdict(set)  # by key, once `erase` has said so
        self.erased_at: dict[str, float] = defaultdict(float)  # the same
        self.half_erased: set[str] = set()  # versions that any erasure has begun on
        world.watch_rows(self._written)

    def called(self, claim: Claim) -> None:
        actor = current()
        self._world.counts["calls"] += 1
        self._world.counts[f"calls of {actor.consumer}"] += 1
        self._world.counts["answers seen"] += claim.answer is not None
        self.require(actor.facts.leased_at, "a handler was called with no lease")
        for what, about in {"a note": claim.note, "an answer": claim.answer}.items():
            self.require(about in (None, claim.idempotency_key), f"{what} reached another run")

    @property
    def is_late(self) -> bool:
        """Whether the caller's lease has run out, by any clock."""
        return self._world.scheduler.now > current().facts.lease_until - MAX_SKEW

    def has_letter(self, consumer: str, key: str) -> bool:
        world = self._world
        letters = (x for x in world.sqs.queues[f"{consumer}-dlq"].values() if not x.moved_from)
        return any(world.set_of(world.subject_of(each.body)) == key for each in letters)

    def has_a_moved_check(self, key: str) -> bool:
        """Whether the redrive policy has made a letter of a check that bears on that set."""
        world = self._world
        letters = (x for name in world.configs for x in world.sqs.queues[f"{name}-dlq"].values())
        return any(x.moved_from and world.set_of(world.subject_of(x.body)) == key for x in letters)

    def has_lost_a_check(self, key: str) -> bool:
        """Through no fault of the product's."""
        return any(self._world.set_of(each) == key for _, each in self._world.excused)

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            self._world.fail(f"{otherwise}, for {current().consumer}", current().version)

    def _written(self, consumer: str, old: Item, new: Item) -> None:
        world, actor, now = self._world, current(), self._world.scheduler.now
        name = _, key, id = consumer, text_of(new, "key"), text_of(new, "version_id")
        if id == "rate":
            return
        row, before, after = self.rows[name], text_of(old, "state"), text_of(new, "state")
        changed = sorted(x for x in {*old, *new} - {"revision"} if old.get(x) != new.get(x))
        row.reason, row.run = reason_of(new), int(new.get("reruns", {"N": 0})["N"])
        world.trace(f"{consumer} {key} {id[:20]}: {before} -> {after} {row.reason} {changed}")
        actor.wrote += ((consumer, key, after),)
        # Discarding a mirror's erasure wipes its parts too.
        is_erasing = id.startswith("~") and actor.role in ("erase", "leftovers", "discard")
        if id.startswith("~part") and "part_name" not in new:
            # A part's own delivery wipes it, if it finds that its file has been erased.
            file = world.dynamodb.tables[consumer].get((key, id.split()[1]), {})
            is_erasing = is_erasing or text_of(file, "state") == "erased"
        result = json.loads(text_of(new, "result") or "null")
        if after == "running" and old.get("lease_token") != new.get("lease_token"):
            row.holder, actor.facts.leased_at = actor.facts, now
            self._leased(name)
        elif after == "done" != before and not (is_erasing or id.startswith("~plan")):
            self.require(row.holder is actor.facts, "a result was committed without the lease")
            row.last_commit = result
            self._committed(name)
        if after != "running":
            row.holder = None
        elif row.holder:
            row.holder.lease_until = float(new["lease_until"]["N"])
        row.states.set(now, after)
        row.declined.set(now, after == "skipped" and row.reason not in PASSED_OVER)
        row.results.set(now, result if after == "done" else None)
        if after == "discarded" and "erasure" in changed and actor.role != "erase":
            row.gave_up_erasure_at = now
        if actor.role == "replay":
            row.replayed_at = now
        elif actor.role == "erase":
            self.half_erased |= actor.facts
        if before != after:
            world.counts[f"{consumer} {after}: {row.reason}"] += after in ("dead", "skipped")

    def _leased(self, name: RowName) -> None:
        """By the present actor."""

    def _committed(self, name: RowName) -> None:
        """The same."""
