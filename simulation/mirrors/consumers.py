"""The handler of every mirror. It copies what it is given into its consumer's store."""

from functools import partial
from typing import Any

from claimcheck import Claim, Later, Reject, Skip
from claimcheck.model.checks import Token
from claimcheck.model.errors import RunEnded
from claimcheck.ops import resend
from claimcheck.testing.stand_ins.services import refusal
from simulation.consumers import Consumers
from simulation.mirrors.referee import MirrorReferee
from simulation.mirrors.world import Content, MirrorWorld, content_of
from simulation.operators import REFUSALS
from simulation.scheduler import Killed, current


class MirrorConsumers(Consumers):
    _world: MirrorWorld
    _referee: MirrorReferee

    def __init__(self, world: MirrorWorld, referee: MirrorReferee) -> None:
        super().__init__(world, referee, effects=None)
        self._waiting_share = world.rng.choice([0, 0.1, 0.4])

    def _handle(self, claim: Claim) -> dict[str, Any]:
        """Its result names its call, and the call of each ancestor that it stands on."""
        world, referee, number = self._world, self._referee, next(self._runs)
        referee.called(claim)
        content = self._read(claim)
        referee.read(claim, content)
        self._take_time()
        if world.rng.random() < 0.8:  # the rest write last, and so not at all if they stop short
            referee.write(claim, content)
            self._perhaps_stop_short(claim, content)
        else:
            self._perhaps_stop_short(claim, content)
            referee.write(claim, content)
        if not claim.deleted:
            claim.write_output("out", str(number), content_type="text/plain")
        calls = {current().consumer: number}
        for each in claim.upstream.values():
            calls |= each.result["calls"] if each.result else {}  # an erasure leaves none
        return {"content": content, "calls": calls, "leased_at": current().facts.leased_at}

    def _read(self, claim: Claim) -> Content:
        if claim.deleted:
            return None
        for name, each in claim.upstream.items():
            if int(each.open("out").read()) != each.result["calls"][name]:
                self._world.fail("a step read an output that was not committed", claim.key)
        return content_of(claim.open().read(), claim.metadata, claim.tags)

    def _take_time(self) -> None:
        """A slow call is when a change of the key, a command or a freeze does most harm."""
        world, rng, actor, seconds = self._world, self._world.rng, current(), 3
        if world.faults.active and rng.random() < 0.25:
            seconds = 70 if actor.facts.config.lease_seconds else 24
            world.faults.provoke(actor)
            if rng.random() < 0.2:  # for long enough that a rival can run
                actor.frozen, actor.faults = True, actor.faults + 1
                self._scheduler.sleep(rng.choice([60, 200, 400]))
        self._scheduler.sleep(seconds * rng.random())

    def _perhaps_stop_short(self, claim: Claim, content: Content) -> None:
        world, rng, actor = self._world, self._world.rng, current()
        if world.faults.active and rng.random() < self._waiting_share:
            self._wait(claim)
        match world.kinds.get((actor.consumer, (content or "-")[0])):
            case "crashing":
                actor.killed = True
                raise Killed
            case "rejected":
                raise Reject("bad")
            case "skipped":
                raise Skip("which a mirror refuses")
            case "failing":
                raise ValueError
            case "flaky" if world.faults.active and rng.random() < 0.6:
                raise ValueError

    def _wait(self, claim: Claim) -> None:
        world, rng = self._world, self._world.rng
        world.counts["waits"] += 1
        if rng.random() < 0.2:
            raise refusal("ThrottlingException")
        seconds, about = rng.choice([1, 20, 300, 2000]), claim.idempotency_key
        for _ in range(rng.choice([0, 1, 2])):
            wake = partial(self._wake, Token.parse(claim.token), about)
            after = rng.choice([0, 5, seconds, 900]) * rng.random()
            self._scheduler.spawn(wake, after, name="wake", role="wake", version=claim.key)
        raise Later(seconds, about)

    def _wake(self, token: Token, answer: str) -> None:
        try:
            resend.wake(self._world.deployment, token, answer)
        except RunEnded:
            self._world.counts["late answers refused"] += 1
        except REFUSALS as error:
            self._world.trace(f"stops: {error!r}")
