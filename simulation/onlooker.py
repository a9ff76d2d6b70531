"""Runs `status`, `dlq list` and `reconcile`, and compares what they say with the record.

A look takes no time and meets no fault, so it is sound in the middle of a storm too.
"""

from itertools import product

from claimcheck.ops import dlq
from claimcheck.ops.reconcile import Reconciliation
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.status import Status, status_of_key
from simulation.record import SENT_BACK, Pair, is_by_aws
from simulation.referee import Referee
from simulation.scheduler import current
from simulation.world import World
from simulation.writes import FINAL

_WAITS = ("later", "throttled", "rate_limited")
_UNFINISHED = ("pending", "running", "retrying", "dead")
_LOOKS_PER_WRITE = 0.04


class Onlooker:
    def __init__(self, world: World, referee: Referee) -> None:
        self._world, self._record = world, referee
        self._settled_at: dict[Pair, float] = {}  # when `status` last said that it was settled
        self.reconciled: dict[Pair, str] = {}  # the state of each that `reconcile` last listed
        self.unsettled: list[Pair] = []  # as `status` last showed them
        referee.on_change = self._changed

    def look(self) -> None:
        """Once the actor that is running has had its turn."""
        self._world.scheduler.spawn(self._look, name="onlooker", role="onlooker")

    def _changed(self, name: str, version: str) -> None:
        world, actor = self._world, current()
        key, settled_at = world.key_of(version), self._settled_at.pop((name, version), None)
        promised = settled_at is not None and world.prompted_at[key] < settled_at
        if actor.version != version:
            # The key's order outranks the promise: a newer version supersedes this one, or an older
            # one has it run again. Its later steps then follow.
            world.counts["settled versions that another version moved"] += promised
            for pair in product(world.configs, world.versions_of(key)):
                self._settled_at.pop(pair, None)
        elif promised:
            world.fail(f"`status` said settled, and {name} went on with no operator", version)
        if world.rng.random() < _LOOKS_PER_WRITE:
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
            self._judge_settled(name, version, status)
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
                world.fail(
                    f"`status` says that {name} waits for {ahead}, which it does not", version
                )
        elif status.state not in expected:
            world.fail(f"`status` shows {name} as {status.state}, and not {expected}", version)
        elif self._is_queued(name, version):
            world.fail(f"`status` does not show that {name} is waiting its turn", version)
        if status.commits != len(self._record.histories[name, version].commits) and (
            status.state != "erased"
        ):
            world.fail(f"`status` miscounts the commits of {name}", version)

    def _states_of(self, name: str, version: str) -> list[str]:
        """Leaving aside the other versions of its key. There are two as a lease runs out."""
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
        queued = world.configs[name].versions != "unordered" or version in world.queued_behind(
            name, other
        )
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

    def _judge_settled(self, name: str, version: str, status: Status) -> None:
        world, record = self._world, self._record
        obstacles = record.obstacles(name, version)
        if not status.settled:
            ended = record.is_finished(name, version) and not obstacles
            if ended or record.is_dead(name, version):
                world.fail(
                    f"`status` says that {name} is not settled, though it has ended", version
                )
            return
        if self._goes_on_by_itself(name, version, status):
            world.fail(f"`status` says that {name} is settled, though it will go on", version)
        if not self._has_an_unforeseen_check(name, version):
            self._settled_at[name, version] = world.scheduler.now
            world.counts["promises of settled"] += 1

    def _has_an_unforeseen_check(self, name: str, version: str) -> bool:
        """`status` cannot see a queue, so it knows nothing of a check that no row accounts for."""
        world, record = self._world, self._record
        obstacles = record.obstacles(name, version)
        for each in (name, *obstacles):
            ended = record.is_finished(each, version) or record.is_dead(each, version)
            # Its event may yet come, though its payload has gone or it predates the coverage.
            if not (ended or (world.is_stored(version) and record.is_owed(each, version))):
                return True
        own = world.versions_of(world.key_of(version))
        queued = (x for pair in product(world.configs, own) for x in record.checks(*pair))
        taken = [x for x in world.scheduler.alive if x.role == "delivery" and x.version in own]
        # A delivery that is under way may have looked before a deploy, or before the hold-up began.
        held_up = bool(obstacles or record.newer_upstream(name, version))
        for each in (x for x in taken if x.version == version):
            if each.began <= world.deployed_at or (held_up and each.consumer == name):
                return True
        return any(
            SENT_BACK.intersection(each.attributes) for each in (*queued, *(x.facts for x in taken))
        )

    def _goes_on_by_itself(self, name: str, version: str, status: Status) -> bool:
        record = self._record
        if (ahead := status.waiting_for_version) in record.newer_upstream(name, version):
            return all(record.is_due(each, ahead) for each in record.obstacles(name, ahead))
        if status.state == "waiting" and (obstacles := record.obstacles(name, version)):
            held_back = any(record.newer_upstream(each, version) for each in obstacles)
            taken = record.covers(name, version) and not held_back
            return taken and all(record.is_due(each, version) for each in obstacles)
        return record.is_due(name, version)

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
                    world.fail(
                        f"`reconcile` lists an obsolete version that {name} does not owe", version
                    )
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
        history = record.histories[name, version]
        if record.is_dead(name, version) or (
            history.dying and not record.is_blocked(name, version)
        ):
            return False
        if not any(map(is_by_aws, record.letters(name, version))):
            return None if history.dying else True
        # AWS's letter is the check itself, which has to run the version, or tell others of its end.
        unannounced = world.state(name, version) == "done" and history.announced < len(
            history.commits
        )
        if record.is_due(name, version) or (unannounced and world.configs[name].announce):
            return False
        config = world.configs[name]
        alone = config.versions == "unordered" and not (config.announce or config.after)
        return True if alone and record.is_finished(name, version) else None
