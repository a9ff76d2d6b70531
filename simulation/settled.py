"""Judges `settled`, which promises that nothing more happens to a version without an operator.

It is compared with the record when `status` says it, and is then held against every later write.
"""

from itertools import product

from claimcheck.stage.status import Status
from simulation.record import SENT_BACK, Pair, Record
from simulation.scheduler import current
from simulation.world import World


class Settled:
    def __init__(self, world: World, record: Record) -> None:
        self._world, self._record = world, record
        self._promised_at: dict[Pair, float] = {}

    def shown(self, name: str, version: str, status: Status) -> None:
        world, record = self._world, self._record
        if not status.settled:
            finished = record.is_finished(name, version) and not record.is_blocked(name, version)
            if finished or record.is_dead(name, version):
                world.fail(f"{name} has ended, and `status` says that it is not settled", version)
        elif self._goes_on_by_itself(name, version, status):
            world.fail(f"{name} will go on, and `status` says that it is settled", version)
        elif not self._is_hidden_from_status(name, version):
            self._promised_at[name, version] = world.scheduler.now
            world.counts["promises of settled"] += 1

    def changed(self, name: str, version: str) -> None:
        """As a row's state changes."""
        world, key = self._world, self._world.key_of(version)
        promised = world.prompted_at[key] < self._promised_at.pop((name, version), 0)
        if current().version != version:
            # The key's order outranks the promise: a newer version supersedes this one, or an older
            # one has it run again. Its later steps then follow.
            world.counts["settled versions that another version moved"] += promised
            for pair in product(world.configs, world.versions_of(key)):
                self._promised_at.pop(pair, None)
        elif promised:
            world.fail(f"`status` said settled, and {name} went on with no operator", version)

    def _goes_on_by_itself(self, name: str, version: str, status: Status) -> bool:
        record = self._record
        if (ahead := status.waiting_for_version) in record.newer_upstream(name, version):
            return all(record.is_due(each, ahead) for each in record.obstacles(name, ahead))
        if status.state == "waiting" and (obstacles := record.obstacles(name, version)):
            held_back = any(record.newer_upstream(each, version) for each in obstacles)
            taken = record.covers(name, version) and not held_back
            return taken and all(record.is_due(each, version) for each in obstacles)
        return record.is_due(name, version)

    # `status` reads the bucket and the ledgers. It cannot see a queue, or into a delivery.

    def _is_hidden_from_status(self, name: str, version: str) -> bool:
        return (
            self._may_get_a_check_that_is_not_owed(name, version)
            or self._has_a_delivery_that_looked_earlier(name, version)
            or self._has_a_letter_on_its_way_back(version)
        )

    def _may_get_a_check_that_is_not_owed(self, name: str, version: str) -> bool:
        """Its event can still come after its payload has gone, or from outside the coverage."""
        world, record = self._world, self._record
        for each in (name, *record.obstacles(name, version)):
            ended = record.is_finished(each, version) or record.is_dead(each, version)
            within_reach = world.is_stored(version) and record.covers(each, version)
            if not (ended or (within_reach and record.is_owed(each, version))):
                return True
        return False

    def _has_a_delivery_that_looked_earlier(self, name: str, version: str) -> bool:
        """Before a deploy, or before whatever now holds the step up."""
        world, record = self._world, self._record
        held_up = record.is_blocked(name, version) or bool(record.newer_upstream(name, version))
        return any(
            each.began <= world.deployed_at or (held_up and each.consumer == name)
            for each in world.scheduler.alive
            if each.role == "delivery" and each.version == version
        )

    def _has_a_letter_on_its_way_back(self, version: str) -> bool:
        """For any version of its key. That is an operator's doing, though no row shows it yet."""
        world = self._world
        own = world.versions_of(world.key_of(version))
        queued = [x for pair in product(world.configs, own) for x in self._record.checks(*pair)]
        deliveries = (each for each in world.scheduler.alive if each.role == "delivery")
        taken = [each.facts for each in deliveries if each.version in own]
        return any(SENT_BACK.intersection(each.attributes) for each in (*queued, *taken))
