"""The operator's commands, aimed at a set or at one of its files."""

from claimcheck.ops import resend
from claimcheck.ops.erasure import Erasure
from claimcheck.stage.status import mirrored_key
from simulation.mirrors.operators import MirrorOperators
from simulation.scheduler import current
from simulation.sets.record import SetRecord
from simulation.sets.worlds import SetWorld


class SetOperators(MirrorOperators):
    _world: SetWorld
    _referee: SetRecord

    def start(self, command: str, consumer: str = "", version: str = "") -> None:
        """A command for a folder's consumer names the folder, and so do some erasures."""
        world = self._world
        if version and consumer and world.configs[consumer].folder:
            version = world.set_of(version)
        super().start(command, consumer, version)

    def _interrupted(self, command: str, consumer: str, key: str) -> None:
        super()._interrupted(command, consumer, key)
        if command == "erase":  # whose earlier try may have written the rows
            self._world.excused.add((consumer, key))

    def _replay(self, consumer: str, key: str) -> None:
        chosen = self._deployment.consumer(consumer)
        if not chosen.config.follows_content:
            super()._replay(consumer, key)
            return
        check = mirrored_key(self._deployment, chosen, self._uri(key))
        resend.replay(self._deployment, chosen, [check], self._world.trace)
        self._world.counts["replays"] += 1

    def _erase(self, consumer: str, key: str, **options: bool) -> None:
        world, record = self._world, self._referee
        erasure = Erasure(self._deployment, self._uri(key), world.trace, **options)
        current().facts = {each.version_id for each in erasure.found if each.kind == "payload"}
        erasure.run()
        if not erasure.left:
            world.counts["erasures"] += 1
            record.erased[key] |= current().facts
            if not options:
                record.erased_at[key] = world.scheduler.now

    def _leftovers(self, consumer: str, key: str) -> None:
        self._erase(consumer, key, only_leftovers=True)
