"""What the consumers' loop tells the referee of a stage whose subjects are keys."""

from typing import Any

from claimcheck.runtime.outcomes import Outcome
from claimcheck.testing.stand_ins.sqs import Message
from simulation.mirrors.world import MirrorWorld
from simulation.record import Facts
from simulation.scheduler import current


class Listener:
    def __init__(self, world: MirrorWorld) -> None:
        self._world = world

    def received(self, record: dict[str, Any], consumer: str) -> Facts:
        attributes = frozenset(record["messageAttributes"])
        return Facts(self._world.configs[consumer], record["messageId"], attributes)

    def sent(self, url: str, message: Message) -> None:
        key, delay = self._world.subject_of(message.body), message.visible_at - message.sent_at
        self._world.trace(f"sends {key} to {url} in {delay:.0f} s {list(message.attributes)}")

    def acknowledged(self) -> None:
        self._world.trace("is acknowledged")

    def note(self, message: str, *more: Any, **fields: Any) -> None:
        self._world.trace(message)

    def finished(self, check: Any, outcome: Outcome, **more: Any) -> None:
        world, actor = self._world, current()
        if actor.killed:
            return
        # One that could reach neither the ledger nor the queue leaves as little trace as a death.
        if not (outcome.ending == "error" and outcome.retry_after):
            actor.facts.ending = outcome.ending
        world.counts[f"ended {outcome.ending}"] += 1
        world.trace(f"ends as {outcome.ending} {outcome.reason or ''} {outcome.detail or ''}")
        if outcome.ending == "error" and not outcome.detail.startswith(("Client", "ReadTimeout")):
            world.fail(f"the loop raised {outcome.error!r}", actor.version)
