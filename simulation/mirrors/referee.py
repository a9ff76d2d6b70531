"""The record of a stage of mirrors, and the rules that are judged as things happen."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from claimcheck import Claim
from claimcheck.testing.stand_ins.dynamodb import Item
from simulation.mirrors.listener import Listener
from simulation.mirrors.stores import Entry, Store
from simulation.mirrors.world import Content, MirrorWorld, type_in
from simulation.record import Facts
from simulation.scheduler import current
from simulation.writes import text_of

Pair = tuple[str, str]  # a consumer, and a key


@dataclass
class GivingUp:
    """A death or a discard. It speaks only for what the key held at the time."""

    state: str
    at: float
    contents: set[Content]
    of_an_erasure: bool  # whose deletion has to come first, whatever the key holds


@dataclass
class KeyHistory:
    """Of one key with one mirror."""

    holder: Facts | None = None  # of the lease, until anyone ends it
    last_began: float = math.inf  # of the last delivery to take the lease
    committed_at: float = 0
    commits: list[dict[str, Any]] = field(default_factory=list)  # each one's result
    deletions: list[float] = field(default_factory=list)  # when each was written to the store
    given_up: GivingUp | None = None
    erased_versions: set[str] = field(default_factory=set)  # even if the command then stopped
    owes_a_deletion: bool = False  # an erasure has marked its row
    waived_at: float = 0  # when an operator last discarded such a deletion


class MirrorReferee(Listener):
    def __init__(self, world: MirrorWorld) -> None:
        super().__init__(world)
        self.stores = {x: Store(drops_repeats=world.rng.random() < 0.5) for x in world.configs}
        self.histories: dict[Pair, KeyHistory] = defaultdict(KeyHistory)
        # By key: when each erasure that ran to its end began, and when it ended.
        self.erasures: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._given: dict[str, Content] = {}  # by idempotency key
        world.watch_rows(self._written)

    # What the handlers tell it.

    def called(self, claim: Claim) -> None:
        world, actor = self._world, current()
        world.counts["calls"] += 1
        world.counts["calls for a deletion"] += claim.deleted
        world.counts["answers seen"] += claim.answer is not None
        self._require(actor.facts.leased_at, "a handler was called with no lease")
        for what, about in {"a note": claim.note, "an answer": claim.answer}.items():
            self._require(about in (None, claim.idempotency_key), f"{what} reached another run")
        if not claim.deleted:
            self._judge_after_erasures(claim)

    def _judge_after_erasures(self, claim: Claim) -> None:
        actor = current()
        history = self.histories[actor.consumer, claim.key]
        for began, ended in self.erasures[claim.key]:
            if ended < actor.facts.leased_at:
                self._world.counts["calls after an erasure"] += 1
                deleted = any(at > began for at in [*history.deletions, history.waived_at])
                was_empty = self.stores[actor.consumer].entry(claim.key).content is None
                self._require(deleted or was_empty, "a version ran before an erasure's deletion")
                remembered = claim.previous and claim.previous["leased_at"] < began
                self._require(not remembered, "a handler was given a result that had been erased")

    def read(self, claim: Claim, content: Content) -> None:
        world, actor = self._world, current()
        world.trace(f"is given {content} in run {claim.run}, as {claim.idempotency_key[:6]}")
        if content and (types := actor.facts.config.types):
            self._require(type_in(content) in types, "a handler was given a type it does not take")
        same = self._given.setdefault(claim.idempotency_key, content) == content
        self._require(same, "two contents had one idempotency key")
        if claim.upstream:
            self._judge_inputs(claim, content)

    def _judge_inputs(self, claim: Claim, content: Content) -> None:
        results = [each.result for each in claim.upstream.values() if each.result]
        self._world.counts["calls of a step judged"] += 1
        self._world.counts["calls of a join judged"] += len(claim.upstream) > 1
        if claim.deleted:  # one upstream's deletion is enough, and an erased one has no result
            return
        self._require(
            len(results) == len(claim.upstream), "a step ran without an upstream's result"
        )
        calls: dict[str, int] = {}
        for result in results:
            self._require(result["content"] == content, "a step's inputs were of other contents")
            agree = all(calls.setdefault(name, n) == n for name, n in result["calls"].items())
            self._require(agree, "a step's inputs stemmed from two commits of one ancestor")

    def write(self, claim: Claim, content: Content) -> None:
        world, actor = self._world, current()
        history = self.histories[actor.consumer, claim.key]
        entry = Entry(content, actor.facts, is_late=history.holder is not actor.facts)
        if claim.deleted:
            history.deletions.append(world.scheduler.now)
        if self.stores[actor.consumer].write(claim.key, entry, claim.idempotency_key):
            world.counts["effects after a lost lease"] += entry.is_late
            world.trace(f"STORES {content}{', without its lease' * entry.is_late}")
        else:
            world.counts["repeats that a store dropped"] += 1
            world.trace("its write is dropped as a repeat")

    # What the ledgers' stand-in tells it.

    def _written(self, consumer: str, old: Item, new: Item) -> None:
        world, actor, key = self._world, current(), text_of(new, "key")
        if text_of(new, "version_id") == "rate":
            return
        history, now = self.histories[consumer, key], world.scheduler.now
        before, after = text_of(old, "state"), text_of(new, "state")
        changed = sorted(x for x in {*old, *new} - {"revision"} if old.get(x) != new.get(x))
        world.trace(f"{consumer} {key}: {before} -> {after} {text_of(new, 'reason')} {changed}")
        self._require(text_of(new, "version_id") == "current", "a mirror had a row for a version")
        actor.wrote += ((consumer, key, after),)
        if after == "running" and old.get("lease_token") != new.get("lease_token"):
            history.holder, history.last_began = actor.facts, actor.began
            actor.facts.leased_at = now
        elif after != "running":
            if after == "done" and old.get("result") != new.get("result") and "result" in new:
                self._committed(history, json.loads(new["result"]["S"]))
            history.holder = None
        if before != after and after in ("dead", "discarded"):
            world.counts[f"keys {after}"] += 1
            since, owed = min(history.last_began, now), history.owes_a_deletion
            history.given_up = GivingUp(after, now, world.held_since(key, since), owed)
        elif after not in ("dead", "discarded"):
            history.given_up = None
        if actor.role == "erase":
            history.erased_versions |= actor.facts
            history.owes_a_deletion = True
        elif before != after and after in ("done", "discarded"):
            if after == "discarded" and history.owes_a_deletion:
                history.waived_at = now
            history.owes_a_deletion = False

    def _committed(self, history: KeyHistory, result: dict[str, Any]) -> None:
        self._require(history.holder is current().facts, "a result was committed without the lease")
        self._world.counts["commits"] += 1
        history.commits.append(result)
        history.committed_at = self._world.scheduler.now

    def _require(self, holds: object, otherwise: str) -> None:
        if not holds:
            self._world.fail(f"{otherwise}, for {current().consumer}", current().version)
