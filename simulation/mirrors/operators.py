"""The operator's real commands and the real sweep, aimed at a mirror's keys."""

from functools import partial

from claimcheck.model.states import State
from claimcheck.ops import dlq, resend
from claimcheck.ops.erasure import Erasure
from claimcheck.ops.replays import Choice, Replay
from claimcheck.stage.status import stored_check
from simulation.mirrors.referee import MirrorReferee
from simulation.mirrors.world import MirrorWorld
from simulation.operators import COMMANDS, Operators
from simulation.scheduler import Actor, current
from simulation.world import BUCKET


class MirrorOperators(Operators):
    usual_weights = COMMANDS | {"outdated": 1.5, "erase": 1.5}
    _world: MirrorWorld
    _referee: MirrorReferee

    def __init__(self, world: MirrorWorld, referee: MirrorReferee) -> None:
        super().__init__(world, referee)
        self._changes = 12  # that are aimed at a stalled actor

    @property
    def half_erased(self) -> set[str]:
        """The keys that the last sweep reported for what an erasure had left."""
        return {key for what, key in self.report.keys if what.startswith("erased")}

    def provoke(self, stalled: Actor | None = None) -> None:
        """What most disturbs a mirror's delivery is a change of its key."""
        world = self._world
        if stalled is not None and stalled.version and self._changes and world.rng.random() < 0.4:
            self._changes -= 1
            world.scheduler.call_at(world.scheduler.now, partial(world.change, stalled.version))
        else:
            super().provoke(stalled)

    def _aim(self, command: str, key: str) -> bool:
        world, consumer = self._world, current().consumer
        if key not in world.keys:
            return False
        if command == "duplicate":
            self._duplicate(consumer, key)
        elif world.counts["commands"] < 30 and world.rng.random() < 0.3:
            world.counts["commands"] += 1
            self.start(command, consumer, key)
        else:
            return False
        return True

    def _duplicate(self, consumer: str, key: str) -> None:
        """Any event that the key has ever had, of any kind and however old."""
        world = self._world
        if bodies := [body for name, body in world.events_of[key] if name == consumer]:
            send = partial(world.sqs.send_message, consumer, world.rng.choice(bodies))
            world.scheduler.call_at(world.scheduler.now, send)

    def _interrupted(self, command: str, consumer: str, key: str) -> None:
        """It may have changed a row, and not sent its check."""
        self._world.excused.update((name, each) for name, each, _ in current().wrote)

    def _uri(self, key: str) -> str:
        return f"s3://{BUCKET}/{key}"

    def _replay(self, consumer: str, key: str) -> None:
        check = stored_check(self._deployment, self._uri(key), None)
        chosen = self._deployment.consumer(consumer)
        resend.replay(self._deployment, chosen, [check], self._world.trace)
        self._world.counts["replays"] += 1

    def _period(self, consumer: str, key: str) -> None:
        self._world.counts["replayed by period"] += self._replay_all(consumer, Choice())

    def _outdated(self, consumer: str, key: str) -> None:
        outdated = Choice(only_outdated=True)
        self._world.counts["replayed as outdated"] += self._replay_all(consumer, outdated)

    def _replay_all(self, consumer: str, choice: Choice) -> int:
        replay = Replay(self._deployment, self._deployment.consumer(consumer), self._world.trace)
        return len(list(replay.chosen(choice)))

    def _tag(self, consumer: str, key: str, type: str = "auto") -> None:
        check = stored_check(self._deployment, self._uri(key), None)
        resend.retag(self._deployment, check, type, self._world.trace)

    def _insist(self, consumer: str, key: str) -> None:
        """A mirror's row is never obsolete, so this is only a redrive that names its key."""
        self._redrive(consumer, key, dlq.Selection(claim=self._uri(key)))

    def _stop(self, consumer: str, key: str) -> None:
        """Discards one key, whether or not it has died."""
        states = (State.DEAD, State.RETRYING, State.DEFERRED, State.RUNNING, State.PENDING)
        self._discard(consumer, key, dlq.Selection(claim=self._uri(key), states=states))

    def _discard(self, consumer: str, key: str, selection: dlq.Selection | None = None) -> None:
        world = self._world
        with self._letters(consumer, selection) as selected:
            if world.faults.active and selected.groups:
                self.provoke(current())
                world.scheduler.sleep(world.rng.choice([0, 5, 60]))  # at the prompt
            # A letter that the redrive policy made is a check, and may be the key's only one.
            for letter in world.sqs.queues[f"{consumer}-dlq"].values():
                if letter.moved_from:
                    world.excused.add((consumer, world.subject_of(letter.body)))
            selected.discard(100, lambda count: None)

    def _leftovers(self, consumer: str, key: str) -> None:
        Erasure(self._deployment, self._uri(key), self._world.trace, only_leftovers=True).run()
        self._world.counts["erasures finished later"] += 1

    def _erase(self, consumer: str, key: str) -> None:
        world, began = self._world, self._world.scheduler.now
        erasure = Erasure(self._deployment, self._uri(key), world.trace)
        current().facts = {each.version_id for each in erasure.found if each.kind == "payload"}
        erasure.run()
        world.counts["erasures"] += 1
        self._referee.erasures[key].append((began, world.scheduler.now))
