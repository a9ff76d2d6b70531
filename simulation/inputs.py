"""Judges what a handler is called on: its type, and results that belong together."""

from collections.abc import Iterator

from simulation.record import Record
from simulation.scheduler import current
from simulation.world import World


class Inputs:
    def __init__(self, world: World, record: Record) -> None:
        self._world, self._record = world, record

    def handed(self, runs: dict[str, int]) -> None:
        """As a handler is called. `runs` names the run of each upstream whose result it has."""
        world, actor = self._world, current()
        self._judge_the_type()
        if not runs or actor.killed or world.deployed_at >= actor.began:
            return
        world.counts["calls of a step judged"] += 1
        history = self._record.histories[actor.consumer, actor.version]
        named = self._counts(actor.version, runs).items() <= history.inputs.items()
        if history.holder is actor.facts and not named:
            world.fail("a step's row names other inputs than its handler was given", actor.version)
        seen: dict[str, int] = {}
        for name, run in self._ancestry(actor.version, runs):
            if seen.setdefault(name, run) != run:
                world.fail(f"a step was called on two different results of {name}", actor.version)
        # What happened after a delivery had looked is no fault of that delivery.
        if not world.is_quiet_for(actor):
            return
        if self._record.is_blocked(actor.consumer, actor.version):
            world.fail("a step was called while an ancestor was unfinished", actor.version)
        newer = self._record.newer_upstream(actor.consumer, actor.version)
        if any(self._is_coming(actor.consumer, each) for each in newer):
            world.fail("a step was called while a newer version was upstream", actor.version)

    def _judge_the_type(self) -> None:
        world, actor = self._world, current()
        types, facts = actor.facts.config.types, actor.facts
        # A delivery may read the tag before its lease, unless `tag` has reopened the row.
        read_after = facts.leased_at if facts.retagged else actor.began
        known = world.is_stored(actor.version) and world.tagged_at[actor.version] < read_after
        if types and known and world.type_of(actor.version) not in types:
            world.fail("a handler was called on a type that it does not take", actor.version)

    def _counts(self, version: str, runs: dict[str, int]) -> dict[str, int]:
        """Which of each upstream's commits that run made."""
        return {
            name: [x["run"] for x in self._record.histories[name, version].commits].index(run) + 1
            for name, run in runs.items()
        }

    def _ancestry(self, version: str, runs: dict[str, int]) -> Iterator[tuple[str, int]]:
        """Those runs, and the runs that each was made from, along today's `after`."""
        for name, run in runs.items():
            yield name, run
            commits, after = (
                self._record.histories[name, version].commits,
                self._world.configs[name].after,
            )
            (made_from,) = (each["inputs"] for each in commits if each["run"] == run)
            yield from self._ancestry(version, {k: x for k, x in made_from.items() if k in after})

    def _is_coming(self, name: str, version: str) -> bool:
        """Whether the step would take that version, and has yet to be given it."""
        world, record = self._world, self._record
        types = world.configs[name].types
        taken = not types or world.type_of(version) in types
        owed = all(record.is_owed(x, version) for x in (name, *record.obstacles(name, version)))
        return taken and owed and world.state(name, version) is None
