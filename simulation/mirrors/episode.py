"""One seed: a storm of changes and faults, a sweep, the repairs, and changes that must be free."""

from functools import partial

from simulation.mirrors.audit import Audit
from simulation.mirrors.consumers import MirrorConsumers
from simulation.mirrors.operators import MirrorOperators
from simulation.mirrors.referee import MirrorReferee
from simulation.mirrors.world import MirrorWorld
from simulation.scheduler import START

_STORM_SECONDS = 1800
_LAPSE_SECONDS = 180  # by which every lease and backoff has, since a sweep leaves those alone


class MirrorEpisode:
    def __init__(self, world: MirrorWorld) -> None:
        self._world, self._referee = world, MirrorReferee(world)
        self._operators = MirrorOperators(world, self._referee)
        self._consumers = MirrorConsumers(world, self._referee)
        self._audit = Audit(world, self._referee)

    def run(self) -> None:
        self._world.trace("another stage, whose consumers are mirrors")
        self._storm()
        self._audit.before_the_sweep()
        self._sweep()
        self._audit.after_the_sweep(self._operators.half_erased)
        self._repair()
        self._audit.after_the_repairs()
        self._audit.count_the_verdicts()
        self._change_nothing()

    def _storm(self) -> None:
        world, rng, at = self._world, self._world.rng, self._world.scheduler.call_at
        span = rng.choice([60, 600, _STORM_SECONDS])
        self._begin(span)
        for _ in range(rng.randint(2, 12)):
            at(START + rng.random() * span, partial(world.change, rng.choice(world.keys)))
        for _ in range(rng.choice([0, 3, 10])):
            at(START + rng.random() * _STORM_SECONDS, self._operators.provoke)
        for _ in range(rng.choice([0, 1, 2])):
            at(START + rng.random() * span, self._deploy)
        at(START + _STORM_SECONDS, lambda: setattr(world.faults, "active", False))
        self._settle()
        world.trace("the faults have stopped")

    def _begin(self, span: float) -> None:
        world = self._world
        for key in world.keys:
            world.scheduler.call_at(START + world.rng.random(), partial(world.upload, key))

    def _deploy(self) -> None:
        world = self._world
        if self._operators.running:  # a command goes by the description that it read at its start
            world.scheduler.call_at(world.scheduler.now + 5, self._deploy)
            return
        world.redeploy(name := world.rng.choice(list(world.configs)))
        self._consumers.deploy()
        if world.rng.random() < 0.5:
            outdated = partial(self._operators.start, "outdated", name)
            world.scheduler.call_at(world.scheduler.now + 300 * world.rng.random(), outdated)

    def _sweep(self) -> None:
        self._world.scheduler.now += _LAPSE_SECONDS
        self._do("sweep")

    def _repair(self) -> None:
        """The handlers are mended, erasures are finished, and the letters are redriven."""
        self._world.trace("every handler has been mended")
        self._world.kinds.clear()
        for key in sorted(self._operators.half_erased):
            self._do("leftovers", key=key)
        for name in self._world.configs:  # in the order of the chain
            self._do("redrive", name)
        self._sweep()

    def _change_nothing(self) -> None:
        """With no fault, the same content again costs no call, and outlives its old version."""
        world, histories = self._world, self._referee.histories
        calls = world.counts["calls"]
        for key in world.keys:
            if not any(histories[name, key].given_up for name in world.configs):
                world.upload_the_same(key)
                world.counts["unchanged keys judged"] += 1
            for name, body in world.rng.sample(world.events_of[key], 1):
                world.sqs.send_message(name, body)
        self._settle()
        for key in world.keys:
            world.expire_old_versions(key)
        self._settle()
        self._sweep()
        if world.counts["calls"] != calls:
            world.fail("a handler was called, though nothing had changed")
        for key in world.keys:
            self._do("replay", list(world.configs)[-1], key)
        self._audit.after_the_repairs()

    def _do(self, command: str, consumer: str = "", key: str = "") -> None:
        self._operators.start(command, consumer, key)
        self._settle()

    def _settle(self) -> None:
        if not self._world.scheduler.run(until=self._world.scheduler.now + 2 * 86_400):
            self._world.fail("the queues never drained")
