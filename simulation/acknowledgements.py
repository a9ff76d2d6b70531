"""Judges that a check is acknowledged only if something else will bring its version back.

This is judged at once, since a duplicate, a command or the sweep would later hide the loss.
"""

from simulation.record import Record
from simulation.scheduler import current
from simulation.world import World


class Acknowledgements:
    def __init__(self, world: World, record: Record) -> None:
        self._world, self._record = world, record

    def judge(self) -> None:
        """Just before a delivery's check is deleted."""
        world, actor = self._world, current()
        name, version = actor.consumer, actor.version
        # Whoever has changed the key since the delivery looked has the duty to send a check.
        if not (world.is_quiet_for(actor) and self._record.is_due(name, version)):
            return
        if self._record.has_held_back_too_long(name, version):
            return
        world.counts["acknowledgements of unfinished versions judged"] += 1
        if not (self._has_another_check(name, version) or self._will_be_woken(name, version)):
            world.fail("a check was acknowledged, and nothing will bring its version back", version)

    def _has_another_check(self, name: str, version: str) -> bool:
        others = [*self._record.checks(name, version), *self._record.letters(name, version)]
        return any(each.id != current().facts.message_id for each in others)

    def _will_be_woken(self, name: str, version: str) -> bool:
        """By an older version that has yet to end, and that knows of this one."""
        world, record = self._world, self._record

        def has_yet_to_leave(older: str) -> bool:
            """Even one that will never run again has a check, if it was left with its lease."""
            return not record.is_finished(name, older) or world.state(name, older) == "running"

        return record.histories[name, version].on_record and any(
            version in world.queued_behind(name, each) and has_yet_to_leave(each)
            for each in world.around(version)[0]
        )
