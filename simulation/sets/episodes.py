"""One seed: a storm of changes and faults, a sweep, the repairs, repeats, and then old age."""

from functools import partial

from simulation.mirrors.episode import MirrorEpisode
from simulation.sets.consumers import FolderConsumers, PartConsumers
from simulation.sets.folder_referee import FolderReferee
from simulation.sets.operators import SetOperators
from simulation.sets.part_referee import PartReferee
from simulation.sets.worlds import MARKER, PRIVATE, FolderWorld, PartWorld, SetWorld


class _SetEpisode(MirrorEpisode):
    _world: SetWorld
    _referee: FolderReferee | PartReferee
    _sets: list[str]

    def run(self) -> None:
        self._world.trace("another stage, which has sets")
        self._storm()
        # A sweep would hide a check that the product dropped, so only outside losses excuse.
        self._audit_each("and no check was lost", excusing_losses=True)
        self._sweep()
        self._audit_each("even after a sweep")
        self._repair()
        self._audit_each("even after the repairs")
        self._upload_afresh()
        self._settle()
        self._audit_each("even after a new upload", strictly=True)
        self._repeat_events()
        self._grow_old()

    def _audit_each(
        self, when: str, *, excusing_losses: bool = False, strictly: bool = False
    ) -> None:
        referee = self._referee
        for key in self._sets:
            has_lost = excusing_losses and referee.has_lost_a_check(key)
            is_excused = has_lost or (referee.has_a_moved_check(key) and not strictly)
            if not is_excused and (wrong := referee.audit(key, strictly=strictly)):
                self._world.fail(f"{key}: {wrong}, {when}", key)

    def _repeat_events(self) -> None:
        """With no fault, no event of any age may call a handler, and nor may a sweep."""
        world, calls = self._world, self._world.counts["calls"]
        for events in list(world.events_of.values()):
            for name, body in world.rng.sample(events, min(3, len(events))):
                world.sqs.send_message(name, body)
                world.counts["late duplicates judged"] += 1
        self._change_nothing()
        self._settle()
        self._sweep()
        if world.counts["calls"] != calls:
            world.fail("a handler was called, though nothing had changed")

    def _pass_days(self, days: float) -> None:
        self._world.pass_days(days)
        self._settle()
        self._sweep()

    def _upload_afresh(self) -> None:
        raise NotImplementedError

    def _grow_old(self) -> None:
        raise NotImplementedError


class FolderEpisode(_SetEpisode):
    _world: FolderWorld

    def __init__(self, world: FolderWorld) -> None:
        self._world, self._referee, self._sets = world, FolderReferee(world), world.folders
        self._operators = SetOperators(world, self._referee)
        self._consumers = FolderConsumers(world, self._referee)

    def _begin(self, span: float) -> None:
        """Files and markers come in any order, or not at all. Some folders are written twice."""
        world, rng = self._world, self._world.rng
        for start in [0, *[span] * rng.randint(0, 1)]:
            for key in (each for each in world.keys if rng.random() < 0.85):
                after = start + rng.choice([1, 20, 200]) * rng.random()
                world.scheduler.call_at(world.scheduler.now + after, partial(world.upload, key))

    def _upload_afresh(self) -> None:
        for folder in self._sets:
            for key in self._referee.unfinished(folder):
                self._world.write(key, "D")
            self._world.write(folder + MARKER, "D")

    def _change_nothing(self) -> None:
        for folder in self._sets:
            self._world.upload_the_same(folder + MARKER)

    def _grow_old(self) -> None:
        """The files expire before a later marker does. The referee judges any run after that."""
        self._pass_days(20)
        for folder in self._sets:
            self._world.write(folder + MARKER, "E")
        self._settle()
        for days in (12, 10):
            self._pass_days(days)
            for folder in self._sets:
                self._do(self._world.rng.choice(["replay", "redrive"]), "load", folder)


class PartEpisode(_SetEpisode):
    _world: PartWorld

    def __init__(self, world: PartWorld) -> None:
        self._world, self._referee, self._sets = world, PartReferee(world), world.keys
        self._operators = SetOperators(world, self._referee)
        self._consumers = PartConsumers(world, self._referee)

    def _upload_afresh(self) -> None:
        for key in self._sets:
            self._world.write(key, "DA.D")

    def _change_nothing(self) -> None:
        for key in self._sets if self._world.mode == "mirror" else ():
            self._world.upload_the_same(key)

    def _grow_old(self) -> None:
        """Parts' rows have to last as long as their file's, and no longer."""
        world = self._world
        self._pass_days(29)
        for key in self._sets:
            self._do("replay", list(world.configs)[-1], key)
        self._audit_each("after 29 days", strictly=True)
        if world.mode != "mirror":
            for days in (5, 30, 200):
                self._pass_days(days)
            rows = world.dynamodb.tables["embed"]
            for (key, row_id), item in rows.items():
                if PRIVATE in str(item) and (key, row_id.split()[1]) not in rows:
                    world.fail(f"the row of a part outlived its file's: {row_id}", key)
