"""Judges the order of a key's versions, by when each handler ran and had its effect."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from simulation.faults import MAX_SKEW
from simulation.record import Facts
from simulation.referee import Referee
from simulation.scheduler import current
from simulation.world import World, rank


@dataclass
class Run:
    version: str
    facts: Facts
    began: float
    effect_at: float = math.inf  # never, if it skipped or was killed first
    ended: float = math.inf
    leased: bool = True  # at its effect
    resumed: bool = False  # it only looks at a job that an earlier call began


class Effects:
    def __init__(self, world: World, referee: Referee) -> None:
        self._world, self._referee = world, referee
        self._runs: dict[tuple[str, str], list[Run]] = defaultdict(list)  # by consumer and key

    def begin(self) -> Run:
        actor, world = current(), self._world
        run = Run(actor.version, actor.facts, world.scheduler.now)
        self._runs[actor.consumer, world.uploads[actor.version].check.key].append(run)
        return run

    def land(self, run: Run) -> None:
        if run.resumed:
            return
        run.effect_at = now = self._world.scheduler.now
        history = self._referee.histories[current().consumer, run.version]
        history.effect_at = now
        run.leased = history.holder is run.facts and now < run.facts.lease_until - 2 * MAX_SKEW
        self._world.trace("has its effect")

    def audit_the_last(self) -> None:
        """No older version's effect comes after the last of the newest version that is done."""
        world, referee = self._world, self._referee
        for (name, key), runs in self._runs.items():
            committed = [x for x in world.versions_of(key) if referee.histories[name, x].commits]
            done = [x for x in committed if world.state(name, x) == "done"]
            if "unordered" in world.modes[name] or not done:
                continue
            newest = done[-1]
            own = max(x.effect_at for x in runs if x.version == newest and x.effect_at < math.inf)
            late = [x for x in runs if rank(x.version) < rank(newest) and own < x.effect_at]
            late = [x for x in late if x.effect_at < math.inf]
            world.counts["keys checked for their last effect"] += 1
            if any(not self._is_beyond_repair(name, x, committed, newest) for x in late):
                world.fail(f"an older version's effect came last for {name}", newest)
            world.counts["keys excused from that"] += bool(late)

    def _is_beyond_repair(self, name: str, run: Run, committed: list[str], newest: str) -> bool:
        # Nobody else knows of an effect that came after its lease was lost.
        if not run.leased and run.facts.ending != "fenced":
            return True
        # The repair fell to a version that then could not run: its payload had been deleted, an
        # upstream was no longer done, or its second run ended in some other way.
        return (
            committed[-1] != newest
            or self._referee.is_blocked(name, newest)
            or not self._world.is_stored(newest)
            or not self._referee.covers(name, newest)
            or self._lacked_an_added_upstream(name, newest, run)
        )

    def _lacked_an_added_upstream(self, name: str, newest: str, run: Run) -> bool:
        """A step that is done ignores such an upstream, but cannot run again without it."""
        world, histories = self._world, self._referee.histories
        return any(
            world.state(each, newest) != "done" or histories[each, newest].committed_at > run.ended
            for each in world.added_upstreams[name] - histories[name, newest].inputs.keys()
        )

    def audit_the_calm(self) -> None:
        """With no fault and no operator, each runs once, oldest first, and alone."""
        world = self._world
        for name, config in world.configs.items():
            for key in sorted({each.check.key for each in world.uploads.values()}):
                taken = [x for x in world.versions_of(key) if self._is_taken(name, x)]
                if not taken or not self._came_in_turn(name, taken):
                    continue
                world.counts["calm keys checked"] += 1
                runs = self._runs[name, key]
                ran, due = [each.version for each in runs], set(taken)
                if config.versions == "latest":
                    # A step holds back for a correction, even one that has died upstream.
                    holds_back = self._referee.newer_upstream(name, taken[-1])
                    due = set() if key in world.deleted or holds_back else {taken[-1]}
                if len(set(ran)) < len(ran) or not due <= set(ran) <= set(taken):
                    world.fail(f"with no fault, {name} ran {ran} of {taken}")
                if config.versions == "unordered":
                    continue
                if ran != sorted(ran, key=rank):
                    world.fail(f"with no fault, {name} ran out of order: {ran}")
                if any(first.ended > then.began for first, then in pairwise(runs)):
                    world.fail(f"with no fault, two versions of a key overlapped for {name}")

    def _is_taken(self, name: str, version: str) -> bool:
        types, upload = self._world.configs[name].types, self._world.uploads[version]
        listed = types is None or upload.type in types
        return listed and not self._referee.is_blocked(name, version)

    def _came_in_turn(self, name: str, taken: list[str]) -> bool:
        """After an unordered upstream, a step may be given an older version after a newer one."""
        configs, histories = self._world.configs, self._referee.histories
        if configs[name].versions != "unordered":
            upstreams = [[histories[x, each] for x in configs[name].after] for each in taken]
            ready = [max((x.committed_at for x in own), default=0) for own in upstreams]
            if ready != sorted(ready):
                return False
        return all(len(histories[x, v].commits) == 1 for x in configs[name].after for v in taken)
