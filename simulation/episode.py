"""One seed: an hour of faults, then calm, an audit, the runbook's repairs, and a last audit.

Then the same stage runs again with no fault, where order has to be exact. One seed in eight is
instead a stage's months with no operator. The others go on to one more stage: its handlers wait, or
it is deployed again and again, or its bucket's versioning is suspended, or it is made of mirrors,
or it has folders, or parts.
"""

import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

from claimcheck.model.names import version_prefix
from simulation.aging import AgingWorld
from simulation.changes import ChangingWorld
from simulation.consumers import Consumers
from simulation.effects import Effects
from simulation.mirrors.episode import MirrorEpisode
from simulation.mirrors.world import MirrorWorld
from simulation.months import Months
from simulation.onlooker import Onlooker
from simulation.operators import Operators
from simulation.record import is_by_aws
from simulation.referee import Referee
from simulation.scheduler import START
from simulation.sets.episodes import FolderEpisode, PartEpisode
from simulation.sets.worlds import FolderWorld, PartWorld
from simulation.suspended import Overwrites, SuspendedWorld
from simulation.sweeps import pieces_of
from simulation.virtual import virtual
from simulation.waits import WaitingConsumers, WaitingWorld, WaitReferee
from simulation.world import BUCKET, World, version_in

STORM_SECONDS = 3600
_MAX_REPAIRS = 12
_LAPSE_SECONDS = 180  # by which every lease and backoff has, since a sweep leaves those alone
# By the seed's remainder of eight: the stage that it goes on to, and the label of its counts.
_FURTHER_STAGES: dict[int, tuple[type[World], str]] = {
    **dict.fromkeys([0, 2], (ChangingWorld, "with deploys")),
    1: (WaitingWorld, "with waits"),
    3: (MirrorWorld, "with mirrors"),
    4: (SuspendedWorld, "with suspended versioning"),
    5: (FolderWorld, "with folders"),
    6: (PartWorld, "with parts"),
}


@dataclass(frozen=True)
class Result:
    seed: int
    counts: Counter[str]
    violation: str | None
    trace: list[str]


def run(seed: int, *, whole_trace: bool = False) -> Result:
    if seed % 8 == 7:
        return play(seed, AgingWorld(seed), whole_trace)
    stormy = play(seed, World(seed), whole_trace)
    if stormy.violation:
        return stormy
    calm = play(seed, World(seed, calm=True), whole_trace)
    counts = stormy.counts + Counter({"calm deliveries": calm.counts["deliveries"]})
    counts["calm keys checked"] = calm.counts["calm keys checked"]
    if calm.violation or seed % 8 not in _FURTHER_STAGES:
        return Result(seed, counts, calm.violation, stormy.trace + calm.trace)
    stage, label = _FURTHER_STAGES[seed % 8]
    further = play(seed, stage(seed), whole_trace)
    counts += Counter({f"{label}: {what}": n for what, n in further.counts.items()})
    return Result(seed, counts, further.violation, stormy.trace + calm.trace + further.trace)


def play(seed: int, world: World, whole_trace: bool = False) -> Result:
    with virtual(world.scheduler, world.rng), pieces_of(world.key_piece):
        try:
            plays = {
                World: Episode,
                AgingWorld: Months,
                WaitingWorld: WaitingEpisode,
                ChangingWorld: ChangingEpisode,
                SuspendedWorld: Overwrites,
                MirrorWorld: MirrorEpisode,
                FolderWorld: FolderEpisode,
                PartWorld: PartEpisode,
            }
            plays[type(world)](world).run()
        except Exception:
            world.fail(f"an exception escaped:\n{traceback.format_exc()}")
        finally:
            world.scheduler.close()
    what, version = world.violation or (None, "")
    shown = _trace(world, "" if whole_trace else version) if what or whole_trace else []
    return Result(seed, world.counts, what, list(shown))


def _trace(world: World, version: str) -> Iterator[str]:
    """With a version, only the lines that bear on its key."""
    shown = set(world.related_to(version)) if version else set()
    for moment, actor, text in world.lines:
        own, role = getattr(actor, "version", ""), getattr(actor, "role", "")
        is_last = text.startswith("VIOLATION")
        if is_last or not version or shown & {own, *text.replace(":", " ").split()}:
            who = getattr(actor, "name", "") + (" supervisor" if role == "supervisor" else "")
            yield f"{moment:9.2f}  {who:<18} {own:<5} {text}"
        if is_last:
            return


class Episode:
    def __init__(self, world: World) -> None:
        self._world, self._referee = world, Referee(world)
        self._operators = Operators(world, self._referee)
        self._effects = Effects(world, self._referee)
        self._onlooker = Onlooker(world, self._referee)
        self._consumers = Consumers(world, self._referee, self._effects)

    def run(self) -> None:
        world, rng, at = self._world, self._world.rng, self._world.scheduler.call_at
        keys = ["claims/a", "claims/a.bak", "claims/b"][: rng.randint(1, 3)]
        span = rng.choice([5, 60]) if world.calm else 1200
        for _ in range(rng.randint(3, 10)):
            at(START + rng.random() ** 3 * span, lambda: world.upload(rng.choice(keys)))
        for _ in range(rng.choice([0, 0, 1, 2])):
            at(START + rng.random() ** 2 * span, lambda: world.delete(rng.choice(keys)))
        if world.calm:
            world.trace("the same stage, with no fault")
            self._settle()
            self._effects.audit_the_calm()
            return
        for _ in range(rng.choice([0, 0, 1, 2])):
            at(START + rng.random() ** 2 * span, lambda: world.take_back(rng.choice(keys)))
        if rng.random() < 0.4:
            at(START + rng.random() * span, lambda: self._change_ones_mind(rng.choice(keys)))
        if rng.random() < 0.5:
            world.upload(rng.choice(keys), stalls=True)
            at(START + span * (1 + rng.random()), partial(self._operators.start, "sweep"))
        at(START + span * (1 + rng.random()), self._send_a_deleted_key_back)
        for _ in range(20):
            at(START + rng.random() * STORM_SECONDS, self._operators.provoke)
        at(START + STORM_SECONDS, lambda: setattr(world.faults, "active", False))
        self._settle()
        world.trace("the faults have stopped")
        self._audit_the_checks()  # before a sweep makes up for any that vanished
        self._sweep_and_audit()
        if rng.random() < 0.2:
            self._let_the_letters_expire()
            self._sweep_and_audit()
        self._repair_everything()

    def _change_ones_mind(self, key: str) -> None:
        """A user deletes or overwrites an upload before its delivery, and then takes that back."""
        world, rng = self._world, self._world.rng
        world.upload(key)
        rng.choice([world.delete, world.upload])(key)
        later = world.scheduler.now + rng.choice([5, 60, 900]) * rng.random()
        world.scheduler.call_at(later, lambda: world.take_back(key))

    def _send_a_deleted_key_back(self) -> None:
        """With a command that has to leave it alone."""
        world, rng = self._world, self._world.rng
        if deleted := [x for x in world.uploads if world.is_deleted(world.key_of(x))]:
            command = rng.choice(["period", "period", "redrive", "console", "fix"])
            self._operators.start(command, rng.choice(list(world.configs)), deleted[0])

    def _repair_everything(self) -> None:
        world = self._world
        for _ in range(_MAX_REPAIRS):
            if world.violation or not self._repair():
                break
        else:
            world.fail("the runbook's repairs did not settle everything")
        self._audit_the_end()
        self._effects.audit_the_last()

    def _settle(self) -> None:
        if not self._world.scheduler.run(until=self._world.scheduler.now + 2 * 86_400):
            self._world.fail("the queues never drained")
        self._onlooker.look()
        self._world.scheduler.run(until=self._world.scheduler.now)

    def _do(self, command: str, consumer: str = "", version: str = "", **options: object) -> None:
        self._operators.start(command, consumer, version, **options)
        self._settle()

    def _let_the_letters_expire(self) -> None:
        world = self._world
        world.scheduler.now += 15 * 86_400
        world.trace("nobody has answered the alarms, and every letter has expired")
        for name in world.configs:
            world.excused.update(product([name, *world.next_steps(name)], self._lettered(name)))
            world.unwoken.update(product([name], self._moved(name)))
            world.sqs.queues[f"{name}-dlq"].clear()

    def _lettered(self, consumer: str) -> set[str]:
        return {version_in(x.body) for x in self._world.sqs.queues[f"{consumer}-dlq"].values()}

    def _moved(self, consumer: str) -> set[str]:
        """The versions of the checks that the redrive policy took away with their work undone."""
        letters = self._world.sqs.queues[f"{consumer}-dlq"].values()
        return {version_in(x.body) for x in letters if x.moved_from}

    def _is_held_up(self, name: str, version: str) -> bool:
        """By an older version that is audited in its turn, or whose wake was lost for it."""
        world, referee = self._world, self._referee
        if world.configs[name].versions == "unordered":
            return False
        for each in world.around(version)[0]:
            if (name, each) in world.unwoken or each in self._moved(name):
                return True
            ended = referee.is_finished(name, each) or world.state(name, each) == "dead"
            if referee.is_blocked(name, each):
                if (name, each) in world.excused:  # its check would have passed the turn on
                    return True
            elif world.is_stored(each) and not ended:
                return True
        return False

    def _unfinished(self) -> Iterator[tuple[str, str]]:
        """All but the dead, which must have a letter."""
        world, referee = self._world, self._referee
        for version in filter(world.is_stored, world.uploads):
            if any(world.state(name, version) == "erased" for name in world.configs):
                continue
            for name in world.configs:
                if referee.is_due(name, version):
                    yield name, version
                elif referee.is_dead(name, version) and not (
                    referee.letters(name, version) or (name, version) in world.unlettered
                ):
                    world.fail(f"a version is dead for {name}, and has no letter", version)

    def _audit_the_checks(self) -> None:
        """Whatever is unfinished has a letter, or lost its check through no fault of ours."""
        world = self._world
        world.excused |= self._referee.unsent
        for name, version in self._unfinished():
            if self._referee.is_current_again(name, version):  # S3 sends no check for that
                world.excused.add((name, version))
            lettered = any(version in self._lettered(x) for x in (name, *world.configs[name].after))
            if not (
                (name, version) in world.excused or self._is_held_up(name, version) or lettered
            ):
                world.fail(f"a version is unfinished for {name}, and its check vanished", version)

    def _sweep_and_audit(self) -> None:
        """The sweep and `reconcile` name the same versions, but a letter speaks for the dead."""
        world = self._world
        world.scheduler.now += _LAPSE_SECONDS
        self._settle()
        listed = self._onlooker.reconciled
        self._do("sweep")
        world.unlettered.clear()
        warnings = self._operators.report.warnings
        for name, version in sorted(listed):
            world.counts["versions that `reconcile` and the sweep had to agree on"] += 1
            told = any((name, version) == (who, each) for _, who, each in warnings)
            if listed[name, version] != "dead" and not told:
                world.fail(
                    f"only `reconcile`, and not the sweep, names a version of {name}", version
                )
        for _, name, version in sorted(x for x in warnings if x[0] == "unfinished version"):
            within_reach = world.is_stored(version) and self._referee.covers(name, version)
            if within_reach and (name, version) not in listed:
                world.fail(
                    f"only the sweep, and not `reconcile`, names a version of {name}", version
                )
        self._audit()

    def _audit(self) -> None:
        """Whatever a sweep leaves unfinished has a letter, or it or the one ahead is reported."""
        world, warnings = self._world, self._operators.report.warnings
        self._audit_the_checks()
        reported = {(name, id) for what, name, id in warnings if not what.startswith("erased")}
        for name, version in self._unfinished():
            if self._referee.newer_upstream(name, version):  # which is audited in its turn
                continue
            ahead = world.around(version)[0] if self._is_held_up(name, version) else []
            told = {x for who, x in reported if who == name} | self._moved(name)
            if told.isdisjoint([version, *ahead]):
                world.fail(f"a version is unfinished for {name}, and is not reported", version)
        for version, upload in world.uploads.items():
            stored = upload.check.identity in world.s3.buckets[BUCKET]
            erased = [name for name in world.configs if world.state(name, version) == "erased"]
            left = (
                [("erased claim still has its payload", None, version)] if erased and stored else []
            )
            prefix = version_prefix(*upload.check.identity) if erased else ""
            for name in erased:
                if any(key.startswith(prefix) for key, _ in world.s3.buckets[name]):
                    left.append(("erased claim still has an output", name, version))
            if not warnings.issuperset(left):
                world.fail("something of an erased claim is left, and is not reported", version)

    def _repair(self) -> bool:
        """Whether there was anything to repair."""
        world, warnings = self._world, self._operators.report.warnings
        lettered = [name for name in world.configs if world.sqs.queues[f"{name}-dlq"]]
        if not (warnings or lettered):
            return False
        for version in sorted({id for what, _, id in warnings if what.startswith("erased")}):
            self._do("erase", version=version, only_leftovers=True)
        for name in lettered:
            self._do("discard", name, only=partial(self._is_hopeless, name))
            if world.sqs.queues[f"{name}-dlq"]:
                self._redrive(name)
        for _, name, version in sorted(x for x in warnings if x[0] == "unfinished version"):
            if not (world.is_stored(version) and self._referee.covers(name, version)):
                self._do("stop", name, version)
        if warnings:
            self._do("fix")
        self._do("sweep")
        return True

    def _redrive(self, name: str) -> None:
        """In bulk, which may leave only what is obsolete. The rest is then asked for."""
        world, referee, began = self._world, self._referee, self._world.scheduler.now
        dead = (each for each in sorted(self._lettered(name)) if referee.is_dead(name, each))
        wanted = [each for each in dead if not referee.may_be_obsolete(name, each)]
        self._do("redrive", name)
        for version in wanted:
            if referee.histories[name, version].reopened_at < began:
                world.fail(f"a redrive of {name} left a version that is not obsolete", version)
        if world.sqs.queues[f"{name}-dlq"]:
            self._do("insist", name)

    def _is_hopeless(self, consumer: str, version: str) -> bool:
        """Whether the runbook discards its letters. It redrives the rest."""
        world, referee, upload = self._world, self._referee, self._world.uploads[version]
        if not (world.is_stored(version) and referee.covers(consumer, version)):
            return True
        if not referee.is_dead(consumer, version):
            return not any(map(is_by_aws, referee.letters(consumer, version)))
        poison = upload.victim == consumer and upload.kind not in ("healthy", "flaky")
        mistyped = bool(world.configs[consumer].types) and world.type_of(version) == "atuo"
        return (
            poison or mistyped or upload.kind == "corrupt" or referee.is_obsolete(consumer, version)
        )

    def _audit_the_end(self) -> None:
        world, referee = self._world, self._referee
        for version, name in product(world.uploads, world.configs):
            if referee.is_due(name, version) or referee.is_dead(name, version):
                world.fail(f"a version never finished for {name}, on its last inputs", version)
        for name, version in self._onlooker.unsettled:
            world.fail(f"nothing more happens for {name}, yet `status` is not settled", version)


class ChangingEpisode(Episode):
    """The same storm and audits, with deploys in the thick of it."""

    _world: ChangingWorld

    def run(self) -> None:
        world, rng = self._world, self._world.rng
        world.trace("another stage, which is deployed again and again")
        for _ in range(rng.randint(1, 5)):
            world.scheduler.call_at(START + rng.random() ** 2 * 1500, self._deploy)
        super().run()

    def _deploy(self) -> None:
        world, referee = self._world, self._referee
        if self._operators.running:  # a command goes by the description that it read at its start
            world.scheduler.call_at(world.scheduler.now + 5, self._deploy)
            return
        pairs = list(product(world.configs, world.uploads))
        idle = [pair for pair in pairs if not referee.is_due(*pair)]
        alive = [pair for pair in pairs if not referee.is_dead(*pair)]
        world.counts["unfinished claims at a deploy"] += len(pairs) - len(idle)
        world.redeploy()
        self._consumers.deploy()
        # No check stands for work that the deploy itself has made due. The sweep has to send one.
        world.excused.update(pair for pair in idle if referee.is_due(*pair))
        # Its letter was stale while an upstream held it up, so the sweep may have to write another.
        revealed = (pair for pair in alive if referee.is_dead(*pair))
        world.unlettered.update(revealed)
        self._onlooker.look()


class WaitingEpisode(Episode):
    """A shorter storm with the same audits, and then a burst to two folders with no fault."""

    def __init__(self, world: World) -> None:
        self._world, self._referee = world, WaitReferee(world)
        self._operators = Operators(world, self._referee)
        self._effects = Effects(world, self._referee)
        self._onlooker = Onlooker(world, self._referee)
        WaitingConsumers(world, self._referee, self._effects, self._operators)

    def run(self) -> None:
        world, rng, at = self._world, self._world.rng, self._world.scheduler.call_at
        world.trace("another stage, whose handlers wait")
        keys = ["claims/x/a", "claims/x/b", "claims/y/a"][: rng.randint(1, 3)]
        for _ in range(rng.randint(2, 5)):
            at(START + rng.random() ** 3 * 300, lambda: world.upload(rng.choice(keys)))
        for _ in range(8):
            at(START + rng.random() * STORM_SECONDS / 2, self._operators.provoke)
        at(START + STORM_SECONDS / 2, lambda: setattr(world.faults, "active", False))
        self._settle()
        world.trace("the faults have stopped")
        self._audit_the_checks()
        self._sweep_and_audit()
        self._repair_everything()
        world.calm = True
        for key in ("claims/x/a", "claims/x/new", "claims/y/new"):
            world.upload(key)
        self._settle()
        self._audit_the_checks()
