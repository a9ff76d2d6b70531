"""What takes checks from the queues: Lambda's poller, or a worker with its real supervision."""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck import Claim, Reject, Skip
from claimcheck.functions.intake import IntakeDelivery
from claimcheck.model.checks import record_of
from claimcheck.model.config import ConsumerConfig
from claimcheck.runtime.attempt import Setup
from claimcheck.runtime.delivery import Delivery
from claimcheck.runtime.worker.child import LEASED
from claimcheck.runtime.worker.supervisor import Job, visibility_for
from claimcheck.s3.clients import Clients
from claimcheck.testing.stand_ins.sqs import Message
from simulation.effects import Effects, Run
from simulation.referee import Referee
from simulation.scheduler import Actor, Killed, current
from simulation.world import INTAKE, World

Record = dict[str, Any]


class Consumers:
    def __init__(self, world: World, referee: Referee, effects: Effects) -> None:
        self._effects = effects
        self._world, self._referee, self._scheduler = world, referee, world.scheduler
        self._clients = Clients(
            **{x: world.clients[x] for x in ("s3", "sqs", "dynamodb", "events")}
        )
        self._runs = itertools.count(1)
        self._intake: Setup | None = None
        self.deploy()
        world.sqs.on_hide = self._poll_later
        world.sqs.on_send = self._sent

    def deploy(self) -> None:
        """Starts each consumer as it is now configured."""
        self._workers = {name: self._setup(x) for name, x in self._world.configs.items()}
        for name in self._workers:
            for message in self._world.sqs.queues[name].values():  # sent while it was paused
                self._poll_later(name, message)

    def add_intake(self, config: ConsumerConfig) -> None:
        unheard = SimpleNamespace(note=lambda *x, **y: None, finished=lambda *x, **y: None)
        self._intake = replace(self._setup(config), telemetry=unheard)

    def _setup(self, config: ConsumerConfig) -> Setup:
        covered_since = self._world.coverage_date(config.name)  # which a function reads only once
        return Setup(
            self._handle,
            config,
            self._clients,
            self._referee,
            self._clock,
            self._scheduler.sleep,
            lambda: covered_since,
            code_version=config.code_version,
        )

    def _clock(self) -> float:
        return self._scheduler.now + current().skew

    def _sent(self, url: str, message: Message) -> None:
        self._referee.sent(url, message)
        self._poll_later(url, message)

    def _poll_later(self, url: str, message: Message) -> None:
        if url in self._workers or url == INTAKE:
            self._scheduler.call_at(message.visible_at, lambda: self._poll(url))

    def _poll(self, name: str) -> None:
        world = self._world
        if name in world.paused:
            return
        config = (self._intake if name == INTAKE else self._workers[name]).config
        lease = config.lease_seconds
        visibility = visibility_for(lease) if lease else 6 * config.timeout_seconds
        received = world.sqs.receive_message(name, visibility, 100, MessageAttributeNames=["All"])
        for message in received.get("Messages", []):
            record = record_of(message, "arn:aws:sqs:us-east-1:0:queue")
            world.counts["deliveries"] += 1
            if name == INTAKE:
                deadline = self._scheduler.now + config.timeout_seconds
                names = dict.fromkeys(["name", "role", "consumer"], INTAKE)
                self._scheduler.spawn(self._invoking(record), deadline=deadline, **names)
                continue
            traits = {
                "name": f"{name}/{world.counts['deliveries']}",
                "consumer": name,
                "version": world.subject_of(record["body"]),
                "skew": world.faults.skew(),
                "facts": self._referee.received(record, name),
            }
            if lease:
                self._scheduler.spawn(
                    self._supervising(record, traits), role="supervisor", **traits
                )
            else:
                deadline = self._scheduler.now + config.timeout_seconds
                self._scheduler.spawn(
                    self._invoking(record), role="delivery", deadline=deadline, **traits
                )

    def _invoking(self, record: Record) -> Callable[[], None]:
        def invoke() -> None:
            actor = current()
            try:
                deadline = actor.deadline + actor.skew
                if actor.role == INTAKE:
                    delivery: Delivery = IntakeDelivery(self._intake, record, deadline)
                else:
                    delivery = Delivery(self._workers[actor.consumer], record, deadline)
                self._acknowledge(delivery.run(), record)
            finally:
                self._world.counts["faulted"] += bool(actor.faults)

        return invoke

    def _supervising(self, record: Record, traits: dict[str, Any]) -> Callable[[], None]:
        def supervise() -> None:
            world, worker = self._world, self._workers[traits["consumer"]]
            child = _Child(world, worker, traits)
            shuts_down = world.faults.active and world.rng.random() < 0.05
            grace_ends = self._scheduler.now + 10 * world.rng.random() if shuts_down else math.inf
            try:
                job = Job(worker.config, self._clients, self._referee, record)
                self._acknowledge(job.run(child, lambda: self._scheduler.now > grace_ends), record)
            finally:
                child.kill()
                world.counts["faulted"] += bool(current().faults or child.faults)

        return supervise

    def _acknowledge(self, finished: bool, record: Record) -> None:
        if finished:
            if current().role != INTAKE:
                self._referee.acknowledged()
            with suppress(BotoCoreError, ClientError):
                address = {"QueueUrl": current().consumer, "ReceiptHandle": record["receiptHandle"]}
                self._clients.sqs.delete_message(**address)

    def _handle(self, claim: Claim) -> dict[str, Any]:
        self._referee.inputs.handed({name: x.result["run"] for name, x in claim.upstream.items()})
        run = self._effects.begin()
        try:
            return self._work(claim, run)
        finally:
            run.ended = self._scheduler.now

    def _disturb_the_chain(self) -> None:
        """A step is running, so its ancestors have results for a command to overturn."""
        self._world.faults.aim(
            self._world.rng.choice(["retype", "replay first"]), current().version
        )

    def _work(self, claim: Claim, run: Run) -> dict[str, Any]:
        world, actor = self._world, current()
        upload, facts = world.uploads[claim.version_id], actor.facts
        self._referee.handler_started(facts)
        if claim.open().read() != upload.body or upload.kind == "corrupt":
            world.fail("a handler saw bytes that failed verification", actor.version)
        inputs = {name: each.result["run"] for name, each in claim.upstream.items()}
        if inputs != {name: int(x.open("out").read()) for name, x in claim.upstream.items()}:
            world.fail("a step read an output that its upstream did not commit", actor.version)
        seconds = 3
        renews = world.faults.gap == "renewal" and world.configs[actor.consumer].lease_seconds
        if world.faults.active and inputs and world.rng.random() < 0.1:
            self._disturb_the_chain()
        if world.faults.active and world.rng.random() < (0.7 if renews else 0.15):
            world.faults.provoke(actor)
            seconds = 70 if world.configs[actor.consumer].lease_seconds else 24
            if world.rng.random() < (0.25 if seconds == 70 else 0.02):
                world.faults.aim("erase", actor.version)
            elif world.rng.random() < 0.2:  # for long enough that newer versions can run
                actor.frozen, actor.faults = True, actor.faults + 1
                self._scheduler.sleep(400)
        self._scheduler.sleep(seconds * world.rng.random())
        kind = upload.kind if upload.victim == actor.consumer else "healthy"
        if kind == "skipped":
            raise Skip("not wanted")
        self._effects.land(run)  # a handler that goes on to fail has had its effect too
        if kind == "crashing":
            actor.killed = True
            raise Killed
        if kind == "rejected":
            raise Reject("bad")
        if kind == "failing" or (
            kind == "flaky" and world.faults.active and world.rng.random() < 0.6
        ):
            facts.raised = True
            newest = world.around(actor.version)[1][-1:]
            overtaken = newest and world.state(actor.consumer, newest[0]) == "done"
            if overtaken and world.faults.active and world.rng.random() < 0.5:
                world.faults.aim("stop", actor.version)  # while its effect is the last
            raise ValueError
        claim.write_output("out", str(number := next(self._runs)), content_type="text/plain")
        return {"run": number, "inputs": inputs}


class _Child:
    """A worker's child process, and the channel to it."""

    def __init__(self, world: World, worker: Setup, traits: dict[str, Any]) -> None:
        self.channel = self
        self._scheduler, self._worker, self._traits = world.scheduler, worker, traits
        self._supervisor, self._waiting = current(), False
        self._said: list[Any] = []
        self._actor: Actor | None = None

    @property
    def alive(self) -> bool:
        return bool(self._said or (self._actor is not None and not self._actor.dead))

    @property
    def faults(self) -> int:
        return 0 if self._actor is None else self._actor.faults

    def kill(self) -> None:
        if self._actor is not None and not self._actor.dead:
            self._scheduler.kill(self._actor)

    def send(self, work: tuple[Record, float, str]) -> None:
        def deliver() -> None:
            delivery = Delivery(self._worker, *work, lambda: self._say(LEASED))
            self._say(delivery.deliver().retry_after)

        self._actor = self._scheduler.spawn(deliver, role="delivery", **self._traits)

    def poll(self, seconds: float) -> bool:
        if not self._said:
            self._waiting = True
            self._scheduler.sleep(3)  # longer than it asks, which saves idle turns
            self._waiting = False
        return bool(self._said)

    def recv(self) -> Any:
        return self._said.pop(0)

    def _say(self, word: Any) -> None:
        self._said.append(word)
        if self._waiting:
            self._scheduler.wake(self._supervisor)
