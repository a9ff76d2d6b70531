"""Runs `status`, `dlq list` and `reconcile`, and compares what they say with the record.

A look takes no time and meets no fault, so it is sound in the middle of a storm too.
"""

from claimcheck.ops import dlq
from claimcheck.ops.reconcile import Reconciliation
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.status import Status, status_of_key
from simulation.record import Pair, is_by_aws
from simulation.referee import Referee
from simulation.settled import Settled
from simulation.world import World
from simulation.writes import FINAL

_WAITS = ("later", "throttled", "rate_limited")
_UNFINISHED = ("pending", "running", "retrying", "dead")
_LOOKS_PER_WRITE = 0.04


class Onlooker:
    def __init__(self, world: World, referee: Referee) -> None:
        self._world, self._record = world, referee
        self._settled = Settled(world, referee)
        self.reconciled: dict[Pair, str] = {}  # the state of each that `reconcile` last listed
        self.unsettled: list[Pair] = []  # as `status` last showed them
        referee.on_change = self._changed

    def look(self) -> None:
        """Once the actor that is running has had its turn."""
        self._world.scheduler.spawn(self._look, name="onlooker", role="onlooker")

    def _changed(self, name: str, version: str) -> None:
        self._settled.changed(name, version)
        if self._world.rng.random() < _LOOKS_PER_WRITE:
            self.look()

    def _look(self) -> None:
        world, deployment = self._world, self._world.undisturbed_deployment()
        shown = {
            (each.consumer, each.version_id): each
            for key in sorted({each.check.key for each in world.uploads.values()})
            for each in status_of_key(deployment, key)
            if each.consumer
        }
        for (name, version), status in shown.items():
            world.counts["statuses judged"] += 1
            self._judge_the_state(name, version, status)
            self._settled.shown(name, version, status)
        self.unsettled = [pair for pair, status in shown.items() if not status.settled]
        self._judge_omissions(shown)
        self._judge_reconcile(deployment, shown)
        for name in world.configs:
            self._judge_letters(deployment, name)

    # `status`.

    def _judge_omissions(self, shown: dict[Pair, Status]) -> None:
        world, record = self._world, self._record
        for name in world.configs:
            for version in (each for each in world.uploads if (name, each) not in shown):
                covered = world.is_stored(version) and record.covers(name, version)
                if covered or world.state(name, version) not in (None, *FINAL):
                    world.fail(f"`status` left out a version of {name}", version)

    def _judge_the_state(self, name: str, version: str, status: Status) -> None:
        world, expected = self._world, self._states_of(name, version)
        if ahead := status.waiting_for_version:
            world.counts["statuses that wait for a version"] += 1
            if not (status.state == "waiting" and self._may_wait_for(name, version, ahead)):
                world.fail(f"`status` wrongly says that {name} waits for {ahead}", version)
        elif status.state not in expected:
            world.fail(f"`status` shows {name} as {status.state}, and not {expected}", version)
        elif self._is_queued(name, version):
            world.fail(f"`status` does not show that {name} is waiting its turn", version)
        commits = len(self._record.histories[name, version].commits)
        if status.commits != commits and status.state != "erased":
            world.fail(f"`status` miscounts the commits of {name}", version)

    def _states_of(self, name: str, version: str) -> list[str]:
        """Leaving aside the other versions of its key. A held-up step may still have a lease."""
        world, record = self._world, self._record
        state, history = world.state(name, version) or "pending", record.histories[name, version]
        if record.is_current_again(name, version):
            state = "pending"
        elif state == "retrying" and history.reason in _WAITS:
            state = "deferred"
        elif state in FINAL and not record.follows_upstreams(name, version):
            return [state]
        if not record.is_blocked(name, version):
            outdated = record.has_missed_a_commit(name, version, dead=state == "dead")
            return ["pending" if outdated and state in ("dead", "retrying", "deferred") else state]
        if record.is_moot(name, version):
            held_up = state if state in FINAL else "skipped"
        else:
            held_up = "waiting"
        return ["running", held_up] if state == "running" else [held_up]

    def _may_wait_for(self, name: str, version: str, other: str) -> bool:
        world, record = self._world, self._record
        if record.is_dead(name, version) or record.is_finished(name, version):
            return False
        if other in record.newer_upstream(name, version):
            return True
        ended = record.is_finished(name, other) or record.is_dead(name, other)
        ended &= world.state(name, other) != "running"
        keeps_order = world.configs[name].versions != "unordered"
        queued = keeps_order or version in world.queued_behind(name, other)
        return queued and other in world.around(version)[0] and not ended

    def _is_queued(self, name: str, version: str) -> bool:
        """In the plain case: it has never begun, and the version just before it is still due."""
        world, record = self._world, self._record
        older = list(filter(world.is_stored, world.around(version)[0]))
        return (
            world.configs[name].versions == "ordered"
            and world.state(name, version) is None
            and bool(older)
            and all(record.is_due(name, each) for each in (older[-1], version))
        )

    # `reconcile`.

    def _judge_reconcile(self, deployment: Deployment, shown: dict[Pair, Status]) -> None:
        world, record = self._world, self._record
        found = Reconciliation(deployment, None, world.trace, older_than=0).run()
        self.reconciled = {(each.consumer, each.version_id): each.state for each in found}
        for (name, version), status in shown.items():
            listed = self.reconciled.get((name, version))
            unfinished = status.state in _UNFINISHED or (status.behind and status.state in FINAL)
            if listed and not (listed == status.state and (unfinished or listed == "deferred")):
                said = f"`reconcile` lists {name} as {listed}, and `status` as {status.state}"
                world.fail(said, version)
            if not (unfinished and world.is_stored(version) and record.covers(name, version)):
                continue
            owed = record.is_owed(name, version)
            if not owed and record.is_obsolete(name, version):
                world.counts["obsolete versions that nobody owes"] += 1
                if listed:
                    world.fail(f"`reconcile` lists obsolete work that {name} does not owe", version)
            elif not listed and (owed or not world.around(version)[1]):
                world.fail(f"`reconcile` leaves out what {name} has not finished", version)

    # `dlq list`.

    def _judge_letters(self, deployment: Deployment, name: str) -> None:
        world = self._world
        letters = world.sqs.queues[f"{name}-dlq"].values()
        # The listing would wait for those that a command holds, and the world would move on.
        if not letters or any(each.visible_at > world.scheduler.now for each in letters):
            return
        consumer = deployment.consumer(name)
        reports, _ = dlq.list_letters(deployment, consumer, dlq.Selection(), world.trace)
        for report in reports:
            version = str(report.version_id)
            world.counts["stale letters judged" if report.stale else "live letters judged"] += 1
            if self._is_stale(name, version) not in (None, report.stale):
                said = "stale" if report.stale else "live"
                world.fail(f"`dlq list` wrongly calls a letter of {name} {said}", version)

    def _is_stale(self, name: str, version: str) -> bool | None:
        """None where either answer is safe."""
        world, record = self._world, self._record
        config, history = world.configs[name], record.histories[name, version]
        # A dying row's letter is sent a moment before the row says that it is dead.
        dying = history.dying and not record.is_blocked(name, version)
        if dying or record.is_dead(name, version):
            return False
        if not any(map(is_by_aws, record.letters(name, version))):
            return None if history.dying else True
        # AWS's letter is the check itself, which has to run the version, or tell others of its end.
        announces = config.announce and world.state(name, version) == "done"
        if record.is_due(name, version) or (announces and history.announced < len(history.commits)):
            return False
        if world.state(name, version) == "running":  # its worker may die, and leave the row open
            return None
        # Nothing shows whether an announcement was made, so its letter may rightly be kept.
        return True if record.is_finished(name, version) and not announces else None
