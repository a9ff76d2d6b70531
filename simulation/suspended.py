"""One seed: a key is overwritten while versioning is suspended, so each upload has the id `null`.

The other plays take a version id for one upload, so this one has a small referee of its own. Each
result, note and answer names the upload that it is about, and none may reach another.
"""

import hashlib
import json
from typing import Any

from claimcheck import Claim, Later, Reject
from claimcheck.model.checks import NULL_VERSION, Token
from claimcheck.model.errors import RunEnded
from claimcheck.ops import resend
from claimcheck.runtime.outcomes import Outcome
from claimcheck.stage.status import status_of_key
from claimcheck.testing.stand_ins.dynamodb import Item
from claimcheck.testing.stand_ins.sqs import Message
from simulation.consumers import Consumers
from simulation.effects import Effects
from simulation.operators import REFUSALS, Operators
from simulation.record import Facts, Record
from simulation.scheduler import START, current
from simulation.world import BUCKET, World
from simulation.writes import text_of

KEY = "claims/a"
_STORM_SECONDS = 1200
_COMMANDS = ["replay", "redrive", "insist", "console", "discard", "fix", "sweep"]


class SuspendedWorld(World):
    def __init__(self, seed: int) -> None:
        super().__init__(seed + 3 * 10**9, deletes=False)  # another stage than its other plays'
        self.last_upload = 0  # they are numbered, and each one's bytes are its number

    def upload(self, key: str) -> None:
        self.last_upload += 1
        body = str(self.last_upload).encode()
        digest = {"sha256": hashlib.sha256(body).hexdigest()}
        id = self.s3.put_object(BUCKET, key, body, digest, "claim-type=auto")["VersionId"]
        self.counts["uploads that took over the id"] += id in self.uploads
        self.uploaded(key, id, body, "healthy", "auto")

    def suspend(self) -> None:
        self.s3.put_bucket_versioning(BUCKET, {"Status": "Suspended"})


class SuspendedReferee(Record):
    _world: SuspendedWorld

    def __init__(self, world: SuspendedWorld) -> None:
        super().__init__(world)
        self.committed: dict[str, int] = {}  # the upload that each consumer's result is about
        self.discarded: dict[str, int] = {}  # the last upload, when each consumer's row was
        self._called_on: dict[str, int] = {}  # the last upload that each handler was given
        self._upload_of: dict[str, int] = {}  # by token, and by idempotency key
        world.watch_rows(self._written)

    def received(self, record: dict[str, Any], consumer: str) -> Facts:
        return Facts(self._world.configs[consumer], record["messageId"], frozenset())

    def sent(self, url: str, message: Message) -> None:
        self._world.trace(f"sends to {url}")

    def acknowledged(self) -> None:
        self._world.trace("is acknowledged")

    def note(self, message: str, *more: Any, **fields: Any) -> None:
        self._world.trace(message)

    def finished(self, check: Any, outcome: Outcome, **more: Any) -> None:
        self._world.trace(f"ends as {outcome.ending}")
        if outcome.ending == "error" and not outcome.detail.startswith(("Client", "ReadTimeout")):
            self._world.fail(f"the loop raised {outcome.detail}")

    def called(self, claim: Claim, upload: int) -> None:
        world, name = self._world, current().consumer
        world.trace(f"reads upload {upload}, in run {claim.run}")
        # S3 cannot pin `null`, so bytes that came after the delivery had looked go to the old run.
        if world.rearranged_at[KEY] >= current().began:
            world.counts["calls that an overwrite overtook"] += 1
            return
        self._called_on[name] = upload
        given = {"a note": claim.note, "an answer": claim.answer}
        given |= {f"the result of {k}": x.result for k, x in claim.upstream.items()}
        for what, about in given.items():
            if about and about["upload"] != upload:
                world.fail(f"{name} was given {what} that is about other bytes")
        world.counts["answers seen"] += claim.answer is not None
        if self._upload_of.setdefault(claim.idempotency_key, upload) != upload:
            world.fail(f"two uploads had one idempotency key for {name}")
        self._upload_of.setdefault(claim.token, upload)

    def _written(self, consumer: str, old: Item, new: Item) -> None:
        world, actor, version = self._world, current(), text_of(new, "version_id")
        before, after = text_of(old, "state"), text_of(new, "state")
        world.trace(f"{consumer} {version}: {before} -> {after} {text_of(new, 'reason') or ''}")
        if before != after:
            actor.wrote += ((consumer, version, after),)
        if version != NULL_VERSION:
            return
        if actor.role == "wake":
            issued_for = self._upload_of.get(actor.facts)
            if issued_for and issued_for < self._called_on[consumer]:
                world.fail("an upload's token was accepted for the bytes that replaced it")
        elif before != after == "done":
            self.committed[consumer] = json.loads(new["result"]["S"])["upload"]
        elif before != after == "discarded":
            self.discarded[consumer] = world.last_upload


class SuspendedConsumers(Consumers):
    _referee: SuspendedReferee

    def _handle(self, claim: Claim) -> dict[str, Any]:
        world, rng = self._world, self._world.rng
        about = {"upload": int(claim.open().read())}
        if claim.version_id == NULL_VERSION:
            self._referee.called(claim, about["upload"])
        self._scheduler.sleep(3 * rng.random())
        if not world.faults.active:
            return about
        for _ in range(rng.choice([0, 1, 2])):  # some come long after the next overwrite
            self._answer(claim.token, about, rng.choice([5, 60, 600]) * rng.random())
        endings = [Later(rng.choice([20, 300]), about), Reject("bad"), ValueError(), None]
        if ending := rng.choices(endings, [5, 1, 1, 5])[0]:
            raise ending
        return about

    def _answer(self, token: str, answer: dict[str, int], after: float) -> None:
        def wake() -> None:
            try:
                resend.wake(self._world.deployment, Token.parse(token), answer)
            except RunEnded:
                self._world.counts["late answers refused"] += 1
            except REFUSALS as error:
                self._world.trace(f"stops: {error!r}")

        self._scheduler.spawn(wake, after, name="wake", role="wake", facts=token)


class Overwrites:
    def __init__(self, world: SuspendedWorld) -> None:
        self._world, self._referee = world, SuspendedReferee(world)
        self._operators = Operators(world, self._referee, _COMMANDS)
        SuspendedConsumers(world, self._referee, Effects(world, self._referee))

    def run(self) -> None:
        world, rng, at = self._world, self._world.rng, self._world.scheduler.call_at
        world.trace("another stage, whose bucket's versioning is suspended")
        if rng.random() < 0.5:  # an ordinary version, for `null` to queue behind
            world.upload(KEY)
        world.suspend()
        for _ in range(rng.randint(2, 5)):
            at(START + rng.random() ** 2 * _STORM_SECONDS, lambda: world.upload(KEY))
        for _ in range(6):
            at(START + rng.random() * _STORM_SECONDS, self._operators.provoke)
        for _ in range(10):
            at(START + rng.random() * _STORM_SECONDS, self._look)
        at(START + _STORM_SECONDS, lambda: setattr(world.faults, "active", False))
        self._settle()
        world.trace("the faults have stopped")
        lettered = any(world.sqs.queues[f"{name}-dlq"] for name in world.configs)
        if not (lettered or world.excused or world.unwoken):
            world.counts["stages that needed no repair"] += 1
            self._audit()
        for name in world.configs:  # in the order of the chain
            for command in ("sweep", "insist", "sweep"):
                self._operators.start(command, name)
                self._settle()
        self._audit()

    def _settle(self) -> None:
        if not self._world.scheduler.run(until=self._world.scheduler.now + 2 * 86_400):
            self._world.fail("the queues never drained")

    def _look(self) -> None:
        def look() -> None:
            for each in status_of_key(world.undisturbed_deployment(), KEY):
                if each.version_id == NULL_VERSION and each.state == "done":
                    world.counts["statuses judged"] += 1
                    if referee.committed[each.consumer] != world.last_upload:
                        world.fail(f"`status` shows {each.consumer} as done, for other bytes")

        world, referee = self._world, self._referee
        world.scheduler.spawn(look, name="onlooker", role="onlooker")

    def _audit(self) -> None:
        """Each consumer has committed on the last upload, unless an operator gave that up."""
        world, referee, given_up = self._world, self._referee, set[str]()
        for name, config in world.configs.items():
            if referee.discarded.get(name) == world.last_upload or given_up & set(config.after):
                given_up.add(name)
            elif referee.committed.get(name) != world.last_upload:
                world.fail(f"{name} never committed on the last upload")
            elif world.state(name, NULL_VERSION) != "done":
                world.fail(f"{name} did not finish the last upload")
