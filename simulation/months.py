"""One seed: months of uploads, faults, deploys and expiry, with sweeps and no operator."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from claimcheck.model.checks import POINTER_MARKS
from claimcheck.testing.stand_ins.s3 import Stored
from simulation.aging import DAY, AgingWorld, midnight_after
from simulation.consumers import Consumers
from simulation.effects import Effects
from simulation.record import Facts, Pair
from simulation.referee import Referee
from simulation.scheduler import START, current
from simulation.sweeps import SweepFailed, SweepLog, sweep
from simulation.world import BUCKET, INTAKE, UNFINISHED_DAYS, version_in
from simulation.writes import FINAL

DAYS, BUSY_DAYS = 220, 110
_OLDER_THAN = 2 * 3600
_KEYS = ["claims/a", "claims/a.bak", "claims/b", "claims/c"]


class Keeper(Referee):
    """Also knows who owes what, from the uploads, deploys and sweeps that it has seen."""

    _world: AgingWorld

    def __init__(self, world: AgingWorld) -> None:
        super().__init__(world)
        self.recorded: set[Pair] = set()  # owed when a sweep finished, so owed for good
        world.on_row_expiry = self._row_expired

    def owes(self, name: str, version: str) -> bool:
        """Whether it is unfinished, and this consumer's to finish now."""
        world = self._world
        if self.is_finished(name, version) or self.is_blocked(name, version):
            return False
        if (state := world.state(name, version)) or (name, version) in self.recorded:
            return state not in FINAL or self.covers(name, version)
        since = world.covered_since[name]
        return self.covers(name, version) and world.uploads[version].check.time.timestamp() >= since

    def is_held(self, version: str) -> bool:
        return any(self.owes(name, version) for name in self._world.configs)

    def may_be_held(self, version: str) -> bool:
        """A step's row can hold it too, while an upstream is not done."""
        world, identity = self._world, self._world.uploads[version].check.identity
        return self.is_held(version) or any(
            identity in world.dynamodb.tables[name] and world.state(name, version) not in FINAL
            for name in world.configs
        )

    def is_needed_last(self, version: str) -> bool:
        world = self._world
        newer = list(filter(world.is_stored, world.around(version)[1]))
        return not newer or any(
            world.state(name, version) == "done"
            and all(world.state(name, each) != "done" for each in newer)
            for name in world.configs
        )

    def handler_started(self, facts: Facts) -> None:
        super().handler_started(facts)
        name, version, world = current().consumer, current().version, self._world
        # A wake can come before the event, for a version that was uploaded under this coverage.
        covered = world.uploads[version].check.time.timestamp() >= world.covered_since[name]
        offered = (name, version) in world.offered or (covered and self.covers(name, version))
        self._require(offered, "a handler ran by itself, on a version that it was never sent")

    def _row_expired(self, name: str, version: str) -> None:
        world = self._world
        if name not in world.configs:
            return
        if (state := world.state(name, version)) not in FINAL:
            world.fail(f"a row of {name} expired before it was final", version)
        elif world.is_stored(version):
            world.fail(f"a row of {name} expired before its version", version)
        world.expired[name, version] = state

    def _stored(self, stored: Stored) -> None:
        if stored.bucket == BUCKET and getattr(current(), "role", "") == INTAKE:
            self._world.uploaded(stored.key, stored.version_id, stored.body, "healthy", "auto")
        super()._stored(stored)

    def _deleted(self, stored: Stored) -> None:
        world, version, now = self._world, stored.version_id, self._world.scheduler.now
        world.trace(f"{stored.key} {version} is deleted")
        if getattr(current(), "role", "") != "sweep":  # the lifecycle, after `unfinished_days`
            world.counts["held payloads that expired"] += self.is_held(version)
            return
        world.counts["payloads deleted on their date"] += 1
        self._swept.add(version)
        since = world.replaced_at.get(version, now)
        older = filter(world.is_stored, world.around(version)[0])
        if self.is_held(version):
            world.fail(f"a held payload was deleted within {UNFINISHED_DAYS} days", version)
        elif now < midnight_after(since, world.noncurrent_days):
            world.fail("a payload was deleted before its date", version)
        elif self.is_needed_last(version) and any(map(self.is_held, older)):
            world.fail(
                "a key's newest or last done version went while an older one was held", version
            )


class Months:
    def __init__(self, world: AgingWorld) -> None:
        self._world, self._keeper = world, Keeper(world)
        self._consumers = Consumers(world, self._keeper, Effects(world, self._keeper))
        self._consumers.add_intake(world.intake)
        self._report = SweepLog()
        self._messages: dict[str, float] = {}  # each body that was sent to the intake, and when
        self._unswept_at = 0.0  # the last day on which no sweep ran
        self._lost: set[Pair] = set()  # what the last sweep should have sent again
        self._overdue: dict[str, int] = {}  # what is due, and how many sweeps in a row have left it
        self._slow_uploads: list[tuple[float, Callable[[], None]]] = []  # when each ends, and how
        self._alarms: dict[Pair, object] = {}  # what the last sweep reported, and how each stood

    def run(self) -> None:
        world, rng = self._world, self._world.rng
        first = rng.choice([rng.randrange(5), rng.randrange(BUSY_DAYS), DAYS])
        spell = range(first, first + rng.choice([20, 70, 85]))  # with no sweep
        for day in range(DAYS):
            if world.violation:
                return
            world.scheduler.now = max(world.scheduler.now, START + day * DAY)
            world.faults.active = False
            world.expire()
            self._end_slow_uploads()
            if day and rng.random() < 0.05:
                self._deploy()
            if day < 2 or (day < BUSY_DAYS and rng.random() < 0.05):
                self._have_a_busy_hour(sweeps=day not in spell)
            self._settle()
            world.scheduler.now = max(world.scheduler.now + _OLDER_THAN, START + (day + 0.5) * DAY)
            if day in spell:
                self._unswept_at = world.scheduler.now
                world.counts["days with no sweep"] += 1
            elif day < BUSY_DAYS or day % 3 == 0:  # a letter's renewal allows for missed days
                self._sweep_and_audit()
        world.counts["days"] += DAYS

    def _settle(self) -> None:
        world = self._world
        if not world.scheduler.run(until=world.scheduler.now + DAY):
            world.fail("the queues never drained")
        for key in sorted({key for key, _ in world.s3.buckets[BUCKET]}):
            world.note_replacements(key)

    def _deploy(self) -> None:
        world, rng = self._world, self._world.rng
        changes = [world.change_prefix, world.change_prefix, world.remove_consumer, self._pause]
        rng.choice([*changes, self._pause, *[world.add_consumer] * (len(world.configs) < 4)])()
        self._consumers.deploy()
        world.scheduler.now += 60

    def _pause(self) -> None:
        world = self._world
        name = world.rng.choice(sorted(world.paused) or list(world.configs))
        world.paused ^= {name}
        world.trace(f"{name} is {'paused' if name in world.paused else 'resumed'}")
        world.counts["pauses"] += name in world.paused

    def _have_a_busy_hour(self, *, sweeps: bool) -> None:
        world, rng, now = self._world, self._world.rng, self._world.scheduler.now + 5
        at = world.scheduler.call_at
        world.faults.active = True
        for _ in range(rng.randint(1, 3)):
            at(now + rng.random() ** 3 * 1200, lambda: world.upload(rng.choice(_KEYS)))
        if rng.random() < 0.1:
            at(now + rng.random() * 1200, lambda: world.delete(rng.choice(_KEYS)))
        if rng.random() < 0.3:
            at(now, self._send_to_the_intake)
        if rng.random() < 0.15:  # enough versions for the sweep to take the key in pieces
            key = rng.choice(_KEYS)
            for _ in range(5):
                at(now + rng.random() * 1200, lambda: world.upload(key))
        if rng.random() < 0.15:
            at(now, self._start_a_slow_upload)
        if sweeps and rng.random() < 0.4:  # they meet the faults, overlap, and may not finish
            first = now + rng.random() * 1200
            for _ in range(rng.choice([1, 2, 3])):
                at(first + rng.random() * 10, self._start_a_sweep)
        at(now + 3600, lambda: setattr(world.faults, "active", False))

    def _start_a_slow_upload(self) -> None:
        """It ends days later, and S3 dates it by today."""
        world, key = self._world, self._world.rng.choice(_KEYS)
        world.upload(key, stalls=True)
        ends_at = world.scheduler.now + world.rng.uniform(1, 2.9) * DAY
        self._slow_uploads.append((ends_at, world.stalled_uploads.pop(key)))

    def _end_slow_uploads(self) -> None:
        world, now = self._world, self._world.scheduler.now
        for each in [x for x in self._slow_uploads if x[0] <= now]:
            self._slow_uploads.remove(each)
            world.counts["uploads that took days"] += 1
            world.faults.active = True  # so that its event may be lost
            each[1]()
            world.faults.active = False

    def _send_to_the_intake(self) -> None:
        world, body = self._world, f"message {len(self._messages)}"
        marks: dict[str, Any] = {}
        if world.rng.random() < 0.5:  # it says that it is a pointer, and so it dies
            marks[min(POINTER_MARKS)] = {"DataType": "Number", "StringValue": "1"}
        self._messages[body] = world.scheduler.now
        world.counts["messages to the intake"] += 1
        world.sqs.send_message(INTAKE, body, marks)

    def _start_a_sweep(self) -> None:
        def run() -> None:
            with suppress(*[SweepFailed] * world.faults.active):
                self._report = sweep(world, world.read_deployment, older_than=_OLDER_THAN)

        world = self._world
        world.scheduler.spawn(run, name="sweep", role="sweep", skew=world.faults.skew())

    def _sweep_and_audit(self) -> None:
        world, keeper = self._world, self._keeper
        owed = {(x, v) for x in world.configs for v in world.uploads if keeper.owes(x, v)}
        keeper.recorded |= {(name, v) for name, v in owed if world.is_stored(v)}
        # A step that holds back for a newer version leaves it to that one to be reported.
        owed -= {x for x in owed if world.state(*x) != "dead" and keeper.newer_upstream(*x)}
        stood = {(x, v): self._standing(v) for x in world.configs for v in world.uploads}
        sizes = Counter(x.key for x in world.s3.buckets[BUCKET].values() if not x.is_marker)
        self._start_a_sweep()
        self._settle()
        world.counts["sweeps"] += 1
        self._audit_the_alarms(stood)
        self._audit_the_unfinished(owed)
        self._audit_the_payloads(sizes)
        self._audit_the_intake()

    def _standing(self, version: str) -> object:
        """All that could give a sweep a reason to stop reporting that version."""
        world = self._world
        key = world.key_of(version)
        states = [world.state(x, v) for x in world.configs for v in world.versions_of(key)]
        stored = [each.version_id for each in world.history(key)]
        return states, stored, dict(world.configs), dict(world.covered_since), set(world.paused)

    def _audit_the_alarms(self, stood: dict[Pair, object]) -> None:
        """An alarm clears only when something has changed, even for a version that is not owed."""
        world, warnings = self._world, self._report.warnings
        told = {(name, v) for what, name, v in warnings if what == "unfinished version"}
        for (name, version), before in sorted(self._alarms.items()):
            if before == stood.get((name, version)) == self._standing(version):
                world.counts["alarms that had to stand"] += 1
                if (name, version) not in told and not self._is_told_of_ahead(name, version, told):
                    world.fail(f"an alarm of {name} cleared, though nothing had changed", version)
        for name, version in sorted(told):
            if not self._report.found["unfinished"].get(name):
                world.fail(f"a sweep warned of {name}, and counted nothing for its alarm", version)
        self._alarms = {pair: stood[pair] for pair in told if pair in stood}

    def _is_told_of_ahead(self, name: str, version: str, told: set[Pair]) -> bool:
        """A piece sees only a few older versions. So a version that waits for a far older one is
        reported beside that one on some days, and left to it on others."""
        world = self._world
        if not world.is_stored(version):
            return False
        size = sum(map(world.is_stored, world.versions_of(world.key_of(version))))
        return size > world.key_piece and any((name, x) in told for x in world.around(version)[0])

    def _audit_the_unfinished(self, owed: set[Pair]) -> None:
        world, keeper, lost = self._world, self._keeper, set[Pair]()
        told = {(name, version) for _, name, version in self._report.warnings}
        for name, version in sorted(owed):
            state, stored = world.state(name, version), world.is_stored(version)
            if not keeper.owes(name, version):
                world.counts["repairs that ended done"] += state == "done"
                continue
            if state == "dead":
                letters = world.sqs.queues[f"{name}-dlq"].values()
                if version not in {version_in(each.body) for each in letters}:
                    world.fail(f"after a sweep, a dead row of {name} has no letter", version)
                continue
            ahead = world.around(version)[0] if stored else []
            if not any((name, each) in told for each in [version, *ahead]):
                world.fail(f"a sweep said nothing of what {name} has not finished", version)
            world.counts["losses reported"] += not stored
            if stored and keeper.covers(name, version) and name not in world.paused:
                lost.add((name, version))
        for name, version in sorted(lost & self._lost):
            world.fail(f"two sweeps did not make up for a check that {name} lost", version)
        self._lost = lost
        for name in sorted(world.paused):
            if any(x.sent_at > self._report.began for x in world.sqs.queues[name].values()):
                woken = any(x not in world.paused for x in world.configs[name].after)
                if not woken:
                    world.fail(f"a sweep sent checks to {name}, which is paused")

    def _audit_the_payloads(self, sizes: Counter[str]) -> None:
        """`sizes` has how many versions each key had before the sweep."""
        world, keeper, overdue = self._world, self._keeper, set[str]()
        for version in filter(world.is_stored, world.uploads):
            since = world.replaced_at.get(version, world.scheduler.now)
            if self._report.began < midnight_after(since, world.noncurrent_days):
                continue
            older = filter(world.is_stored, world.around(version)[0])
            needed = keeper.is_needed_last(version) and any(map(keeper.may_be_held, older))
            if needed or keeper.may_be_held(version):
                world.counts["days that a payload was kept past its date"] += 1
            else:
                overdue.add(version)
        for key in (key for key, size in sizes.items() if size > world.key_piece):
            # It keeps each piece's last version, its newest, and each consumer's last done one.
            left = {each for each in overdue if world.key_of(each) == key}
            pieces = math.ceil((sizes[key] - world.key_piece) / (world.key_piece // 2))
            has_shrunk = sum(map(world.is_stored, world.versions_of(key))) < sizes[key]
            if left and has_shrunk and len(left) <= pieces + 1 + len(world.configs):
                world.counts["days that a piece kept a payload"] += 1
                overdue -= left
        self._overdue = {each: self._overdue.get(each, 0) + 1 for each in sorted(overdue)}
        for version, sweeps in self._overdue.items():
            # The first sweep may itself have freed it, and the second have ended a piece on it.
            allowed = 2 if sizes[world.key_of(version)] > world.key_piece else 1
            if sweeps > allowed:
                world.fail(f"a payload that nothing holds outlasted {sweeps} sweeps", version)

    def _audit_the_intake(self) -> None:
        """Each message was stored, or has a letter. Only a spell with no sweep may lose one."""
        world = self._world
        safe = {each.body.decode("latin-1") for each in world.uploads.values()}
        safe |= {each.body for each in world.sqs.queues[f"{INTAKE}-dlq"].values()}
        for body in sorted(self._messages.keys() - safe):
            if self._messages[body] > self._unswept_at:
                world.fail("an intake's letter expired, though sweeps ran")
            elif all(name != INTAKE for _, name, _ in self._report.warnings):
                world.fail("an intake's message was lost, and a sweep said nothing")
            world.counts["losses reported"] += 1
