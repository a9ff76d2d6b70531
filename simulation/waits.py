"""A stage whose handlers wait, are answered, and start at a rate: a storm, then a calm burst."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from claimcheck import Claim, Later, Reject, Skip
from claimcheck.model.checks import HOP, Token
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.errors import RunEnded
from claimcheck.ops import resend
from claimcheck.runtime.outcomes import Outcome
from claimcheck.testing.stand_ins.dynamodb import Item
from claimcheck.testing.stand_ins.services import refusal
from claimcheck.testing.stand_ins.sqs import Message
from simulation.consumers import Consumers
from simulation.effects import Effects, Run
from simulation.faults import MAX_SKEW
from simulation.operators import REFUSALS, Operators
from simulation.record import Facts
from simulation.referee import Referee
from simulation.scheduler import Actor, current
from simulation.world import LONGEST_WAIT, RETRY_SECONDS, World, version_in
from simulation.writes import FINAL, Write, kind_of, number_of, reason_of, text_of

_PROMPT_SECONDS = 60


class WaitingWorld(World):
    def __init__(self, seed: int) -> None:
        super().__init__(seed + 10**9)  # another stage than the seed's other plays have

    def consumer(self, name: str, shape: dict[str, list[str]]) -> ConsumerConfig:
        return replace(
            super().consumer(name, shape),
            rate_per_second=self.rng.choice([None, None, 0.001, 0.05, 0.2, 1, 1]),
            rate_by="claims/*/",
        )


@dataclass(eq=False)
class Wait:
    asker: Facts
    due: float
    note: Any = None  # None if it was throttled
    recorded_at: float = math.inf
    relays: list[tuple[float, int]] = field(default_factory=list)  # each clean one's end and hop


@dataclass
class Mailbox:
    """What one run has been told, and has asked."""

    wakes: int = 0
    woken_at: float = 0
    wakes_seen: int = 0
    answer: Any = None
    answered_at: int = 0  # the count of wakes when it came
    note: Any = None
    inputs: dict[str, int] | None = None  # as its handler first saw them
    wait: Wait | None = None
    first_wait: float = math.inf

    @property
    def woken(self) -> bool:
        return bool(self.wait and self.wait.note and self.wakes > self.wakes_seen)


class WaitReferee(Referee):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.asked: dict[Facts, Wait] = {}
        self.erasing: tuple[str, str] | None = None  # the row that an erasure last tried to write
        self._stored: set[Actor] = set()  # the wakes that reached a row
        self._boxes: dict[tuple[str, str], Mailbox] = defaultdict(Mailbox)
        self._at_lease: dict[Facts, Mailbox] = {}
        self._came_as: dict[Facts, int] = {}  # the hop of each delivery's own check
        self._hops: dict[Facts, list[int]] = defaultdict(list)
        self._last_reserved: dict[tuple[str, ...], float] = defaultdict(float)  # by line and folder
        self._starts: dict[Facts, float] = {}
        self._turns: dict[Facts, float] = {}  # the turn that its row had, as it took the lease
        self._update, world.dynamodb.update_item = world.dynamodb.update_item, self._updating

    def _updating(self, **request: Any) -> Any:
        """A handler is owed what its row held at its last try for the lease, even a refused one."""
        try:
            return self._update(**request)
        finally:
            actor, row = current(), (request["TableName"], request["Key"]["version_id"]["S"])
            if actor.role == "erase":
                self.erasing = row
            own = actor.role == "delivery" and row == (actor.consumer, actor.version)
            if own and not actor.facts.ran:
                self._at_lease[actor.facts] = replace(self._boxes[row])

    def received(self, record: dict[str, Any], consumer: str) -> Facts:
        facts, hop = super().received(record, consumer), record["messageAttributes"].get(HOP)
        self._came_as[facts] = int(hop["stringValue"]) if hop else 0
        return facts

    def handed(self, claim: Claim, inputs: dict[str, int]) -> None:
        actor = current()
        box = self._at_lease[actor.facts]
        answer = box.answer if box.answered_at > box.wakes_seen else None
        self._require(claim.answer == answer, f"a handler got {claim.answer}, and not {answer}")
        self._require(claim.note == box.note, "a handler did not get its run's last note")
        stale = claim.note and any(n > claim.note["inputs"][x] for x, n in inputs.items())
        self._require(not stale, "a handler got a note about older inputs")
        stale = claim.answer and box.inputs and any(n > box.inputs[x] for x, n in inputs.items())
        self._require(not stale, "a handler got an answer about older inputs")
        own = self._boxes[actor.consumer, actor.version]
        if self.histories[actor.consumer, actor.version].holder is actor.facts:
            own.inputs = own.inputs or inputs
        self._world.counts["answers seen"] += answer is not None
        if self._world.configs[actor.consumer].rate_per_second:
            start = self._starts.pop(actor.facts, math.inf)
            given = start - 0.01 <= self._world.scheduler.now + actor.skew
            self._require(given, "a handler started at a time that its rate had not given it")

    def sent(self, url: str, message: Message) -> None:
        actor = current()
        if HOP not in message.attributes or actor.role != "delivery":
            super().sent(url, message)
            return
        hop, own = int(message.attributes[HOP]["StringValue"]), self._hops[actor.facts]
        self._world.trace(f"sends hop {hop}")
        own.append(hop)
        self._require(len(own) <= 1 + actor.faults, "one check of a wait became two")
        wait = self._boxes[url, actor.version].wait
        near_its_end = not wait or wait.due < self._world.scheduler.now + 30
        spare = not near_its_end and any(
            at < actor.began and n > self._came_as[actor.facts] for at, n in wait.relays
        )
        self._require(not spare, "a spare check of a wait was passed on")

    def finished(self, check: Any, outcome: Outcome, **more: Any) -> None:
        super().finished(check, outcome, **more)
        actor, now = current(), self._world.scheduler.now
        box = self._boxes[actor.consumer, actor.version]
        if outcome.ending == "relayed" and box.wait and box.woken:
            known = max(box.woken_at, box.wait.recorded_at) < actor.began
            self._require(not known, "a wait was carried on though it had been woken")
        if outcome.ending == "duplicate":
            self._dropped(actor.consumer, actor.version, more["message_id"])
        if (wait := box.wait) and self._hops[actor.facts] and not (actor.faults or box.woken):
            own = wait.asker is actor.facts or wait.recorded_at < actor.began
            if own and wait.due > now + 30:
                wait.relays.append((now, self._hops[actor.facts][-1]))

    def _dropped(self, consumer: str, version: str, message_id: str) -> None:
        """Judged here, since a sweep would later make up for it."""
        world = self._world
        row = world.dynamodb.tables[consumer][world.uploads[version].check.identity]
        waits = text_of(row, "state") == "retrying" and not self._boxes[consumer, version].woken
        if waits and number_of(row, "due_at") > world.scheduler.now + 30:
            queued = (
                x for url in (consumer, f"{consumer}-dlq") for x in world.sqs.queues[url].values()
            )
            others = [x for x in queued if version_in(x.body) == version and x.id != message_id]
            same_wait = number_of(row, "updated_at") < current().began - 2 * MAX_SKEW
            self._require(others or not same_wait, "a wait's only check was dropped")

    def refused(self, token: Token) -> None:
        self._world.counts["late answers refused"] += 1
        row = self._world.dynamodb.tables[token.consumer][token.key, token.version_id]
        lost = _is_open(row, token) and current() not in self._stored
        self._require(not lost, "an answer was lost, though its run could go on")

    def _written(self, consumer: str, old: Item, new: Item) -> None:
        actor, version = current(), new["version_id"]["S"]
        if version == "rate":
            line = "turn" if old.get("next_start") == new.get("next_start") else "start"
            self._reserved(consumer, line, old, new)
        elif actor.role == "wake":
            self._woken(consumer, version, old)
        else:
            super()._written(consumer, old, new)
            if kind_of(old, new) != Write.NOTE:
                self._changed(consumer, version, old, new)

    def _reserved(self, consumer: str, line: str, old: Item, new: Item) -> None:
        """Each time is the earliest that the rate allows, so a dead worker costs one at most."""
        world, actor, last = self._world, current(), self._last_reserved
        step, now = 1 / world.configs[consumer].rate_per_second, world.scheduler.now + actor.skew
        folder = world.uploads[actor.version].check.key.rpartition("/")[0]
        at = number_of(new, f"next_{line}") / 1e6 - step
        earliest = last[consumer, line, folder] + step
        world.trace(f"reserves a {line} in {at - world.scheduler.now:.2f} s")
        world.counts[f"{line}s reserved"] += 1
        self._require(at > earliest - 0.01, f"two {line}s were closer than the rate allows")
        latest = max(earliest, last[consumer, "start", folder] + step, now)
        self._require(at < latest + 0.01, f"a {line} was put off though its rate had room")
        last[consumer, line, folder] = at
        if line == "start":
            self._starts[actor.facts] = at
            if at > earliest + 60:  # nobody has come for a start, so the turns ahead are void
                last[consumer, "turn", folder] = 0
            latest = world.configs[consumer].versions == "latest"  # which takes turns over
            in_turn = latest or actor.facts.leased_at + actor.skew < self._turns[actor.facts] + 5
            self._require(at < now + (1.51 if in_turn else 0.06), "a function slept out of turn")

    def _woken(self, consumer: str, version: str, old: Item) -> None:
        (token, answer), box = current().facts, self._boxes[consumer, version]
        self._world.trace(f"{consumer} {version}: is woken with {answer}")
        resumable = _is_open(old, token)
        self._require(resumable, "an answer was taken for a run that had ended")
        self._world.counts["answers kept for a redrive"] += text_of(old, "state") == "dead"
        self._stored.add(current())
        self._world.counts["early answers"] += text_of(old, "state") == "running"
        self._world.counts["repeated answers"] += box.wakes > box.wakes_seen
        box.wakes, box.woken_at = box.wakes + 1, self._world.scheduler.now
        if answer is not None:
            box.answer, box.answered_at = answer, box.wakes
        self._expect_a_run(consumer, version)

    def _changed(self, consumer: str, version: str, old: Item, new: Item) -> None:
        world, actor, box = self._world, current(), self._boxes[consumer, version]
        now, state, reason = world.scheduler.now, text_of(new, "state"), reason_of(new)
        own = actor.role == "delivery" and actor.version == version
        was_running = kind_of(old, new) == Write.OUTCOME
        leases = kind_of(old, new) == Write.LEASE
        anew = old.get("reruns") != new.get("reruns")
        if leases:
            # Only a turn has a rate, and the row keeps both if a lease is given back.
            self._turns[actor.facts] = number_of(old, "due_at") if "rate" in old else 0
        if leases and (wait := box.wait):
            due = min(wait.due, box.first_wait + LONGEST_WAIT - 60) - 2 * MAX_SKEW
            self._require(now > due or box.woken, "a wait ended early, with no answer")
        if actor.role == "tag" and state == "pending":  # the run goes on, with its note and answer
            box.first_wait = math.inf
        if anew or state in ("done", "skipped", "erased"):
            box.note = box.answer = box.wait = box.inputs = None
            box.first_wait, box.wakes_seen = math.inf, box.wakes
        if state == "erased" and {"note", "answer"} & set(new):
            world.fail("an erasure left a note or an answer", version)
        if state == "erased" and number_of(new, "lease_until") == number_of(old, "due_at") > 0:
            world.fail("an erasure had to sit out a wait", version)
        if state != "retrying":
            box.wait = None
        if own and was_running and state == "dead":
            waited = now - box.first_wait > LONGEST_WAIT - 60
            if reason == "wait_expired":
                world.counts["waits expired"] += 1
                self._require(waited, "a wait expired before its time")
                box.note = None
            box.first_wait = math.inf
        elif own and was_running and state == "retrying":
            failed = reason == "failed" and actor.facts in self.asked
            self._require(not failed, "a wait was recorded as a failure")
            if reason in ("later", "throttled", "rate_limited"):
                self._deferred(box, reason, old, new)

    def _deferred(self, box: Mailbox, reason: str, old: Item, new: Item) -> None:
        world, actor = self._world, current()
        now, place = world.scheduler.now, (actor.consumer, actor.version)
        world.counts[f"waits: {reason}"] += 1
        spent = number_of(new, "failures") - number_of(old, "failures")
        self._require(spent <= 0, "a wait spent an attempt")
        queued = world.sqs.queues[actor.consumer].values()
        own = (x.attributes.get(HOP, {}) for x in queued if version_in(x.body) == actor.version)
        last_hop = max((int(x.get("StringValue", 0)) for x in own), default=math.inf)
        self._require(number_of(new, "hop") <= last_hop, "a wait began with only spare checks")
        if not world.configs[actor.consumer].after:  # whatever it lost before, it has a check now
            world.excused.discard(place)
        if reason == "rate_limited":
            return
        wait = box.wait = self.asked[actor.facts]
        wait.recorded_at = now
        box.first_wait = min(box.first_wait, actor.facts.leased_at)
        if reason == "later":
            self.histories[place].failures = 0
            box.note, box.wakes_seen = wait.note, self._at_lease[actor.facts].wakes
            self._expect_a_run(*place)

    def _expect_a_run(self, consumer: str, version: str) -> None:
        """In the calm burst, where nothing else can hold a claim up."""
        world, box = self._world, self._boxes[consumer, version]
        wait = box.wait

        def judge() -> None:
            world.counts["wakes timed"] += 1
            if box.wait is wait:
                world.fail("an answer did not end its wait", version)

        if world.calm and box.woken:
            world.scheduler.call_at(world.scheduler.now + _PROMPT_SECONDS, judge)


class WaitingConsumers(Consumers):
    def __init__(
        self, world: World, referee: WaitReferee, effects: Effects, operators: Operators
    ) -> None:
        super().__init__(world, referee, effects)
        self._operators = operators
        self._calm_waits: set[tuple[str, str]] = set()
        self._redriven: set[tuple[str, str]] = set()  # whose next wait outlasts one check

    def _work(self, claim: Claim, run: Run) -> dict[str, Any]:
        world, rng, actor = self._world, self._world.rng, current()
        inputs = {name: each.result["run"] for name, each in claim.upstream.items()}
        self._referee.handed(claim, inputs)
        run.resumed = bool(claim.note)
        upload, place = world.uploads[claim.version_id], (actor.consumer, actor.version)
        endless = upload.kind == "rejected" and upload.victim == actor.consumer and not world.calm
        redriven = place in self._redriven
        self._redriven.discard(place)
        if world.calm:
            waits = place not in self._calm_waits
            self._calm_waits.add(place)
        else:
            waits = endless or redriven or (world.faults.active and rng.random() < 0.55)
        if not waits:
            if world.faults.active:
                self._disturb_the_end(claim)
            return super()._work(claim, run)
        self._referee.handler_started(actor.facts)
        self._effects.land(run)
        if not endless and rng.random() < 0.15:
            if inputs and world.faults.active:  # it has handed out its token, but has no note
                self._after(1, "replay", next(iter(inputs)), actor.version)
                self._answer(Token.parse(claim.token), 60 * rng.random())
            due = world.scheduler.now + RETRY_SECONDS
            self._referee.asked[actor.facts] = Wait(actor.facts, due)
            raise refusal("ThrottlingException")
        seconds = 5000 if endless else 2000 if redriven else rng.choice([1, 20, 20, 300, 300, 2000])
        for _ in range(rng.choice([0, 1, 1, 2, 3]) if world.faults.active or world.calm else 0):
            self._answer(Token.parse(claim.token), rng.choice([0, 5, seconds, 900]) * rng.random())
        self._scheduler.sleep(3 * rng.random())
        if world.faults.active and rng.random() < 0.4:
            world.faults.provoke(actor)
        elif world.faults.active and inputs and rng.random() < 0.4:
            self._operators.start("replay", rng.choice(list(inputs)), actor.version)
        elif world.faults.active and rng.random() < 0.03:
            self._erase_as_it_waits(actor.version)
        note = {"asked": next(self._runs), "inputs": inputs}
        self._referee.asked[actor.facts] = Wait(actor.facts, world.scheduler.now + seconds, note)
        world.trace(f"asks to wait for {seconds} s")
        raise Later(seconds, note)

    def _disturb_the_end(self, claim: Claim) -> None:
        """Aims at what chance alone would seldom put beside a wait."""
        actor, rng = current(), self._world.rng
        older, newer = self._world.around(actor.version)
        if claim.note and newer and rng.random() < 0.5:
            self._referee.handler_started(actor.facts)
            raise Skip("its effects came before its wait")
        if claim.note and rng.random() < 0.3:
            self._referee.handler_started(actor.facts)
            self._redriven.add((actor.consumer, actor.version))
            self._after(20, "redrive", actor.consumer)
            raise Reject("it dies part-way through its waits")
        if older and rng.random() < 0.3:
            self._operators.start("replay", actor.consumer, older[-1])
        if claim.upstream and rng.random() < 0.3:  # an answer that its commit does not see
            self._answer(Token.parse(claim.token), 0)
            self._after(30, "replay", next(iter(claim.upstream)), actor.version)

    def _after(self, seconds: float, *command: str) -> None:
        at = self._scheduler.now + seconds
        self._scheduler.call_at(at, partial(self._operators.start, *command))

    def _erase_as_it_waits(self, version: str) -> None:
        """Goes on once the erasure has tried its first write to the row."""
        self._referee.erasing = None
        self._operators.start("erase", version=version)
        for _ in range(200):
            if self._referee.erasing == (current().consumer, version):
                return
            self._scheduler.sleep(0.05)

    def _answer(self, token: Token, after: float) -> None:
        world = self._world
        answer = f"answer {next(self._runs)}" if world.rng.random() < 0.8 else None

        def wake() -> None:
            try:
                resend.wake(world.deployment, token, answer)
            except RunEnded:
                self._referee.refused(token)
            except REFUSALS as error:
                world.trace(f"stops: {error!r}")

        traits = {"consumer": token.consumer, "version": token.version_id, "facts": (token, answer)}
        self._scheduler.spawn(wake, after, name="wake", role="wake", **traits)


def _is_open(row: Item, token: Token) -> bool:
    return text_of(row, "state") not in FINAL and number_of(row, "reruns") + 1 == token.run
