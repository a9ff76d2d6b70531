"""Judges that obsolete work runs only when a person asks for it."""

from simulation.record import Record
from simulation.scheduler import current
from simulation.world import World


class ObsoleteWork:
    def __init__(self, world: World, record: Record) -> None:
        self._world, self._record = world, record

    def sent_back(self, name: str, version: str, before: str | None) -> None:
        """As a row that had ended becomes `pending`, or a version is given its first row."""
        world, record, actor = self._world, self._record, current()
        if world.deployed_at >= actor.began or not record.is_obsolete(name, version, actor.began):
            return
        if actor.insists:
            world.counts["obsolete versions sent on request"] += 1
        elif self._had_to_leave_it(name, version, before):
            world.fail("an obsolete version was sent back, and nobody had asked for that", version)

    def _had_to_leave_it(self, name: str, version: str, before: str | None) -> bool:
        world, record, actor = self._world, self._record, current()
        if actor.role == "delivery":  # of a letter that the console has moved back
            moved = "reason" in actor.facts.attributes and version == actor.version
            revived = record.has_missed_a_commit(name, version, dead=True)
            return moved and before == "dead" and not revived
        if actor.command == "period":  # which reaches to the present, so the newer ones go too
            return world.is_deleted(world.key_of(version), since=actor.began)
        backfill = not record.is_owed(name, version)
        return actor.command in ("redrive", "fix") and (before == "dead" or backfill)
