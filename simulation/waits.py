"""A stage whose handlers wait, are answered, and start at a rate: a storm, then a calm burst."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from claimcheck import Claim, Later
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
from simulation.referee import FINAL, Facts, Referee, _text
from simulation.scheduler import current
from simulation.world import RETRY_SECONDS, World

LONGEST_WAIT = 3 * 3600  # in place of days, which would cost a hundred checks each
_ENDED = (*FINAL, "dead")
_PROMPT_SECONDS = 60


class WaitingWorld(World):
    def __init__(self, seed: int) -> None:
        super().__init__(seed + 10**9)  # another stage than the seed's other plays have

    def consumer(self, name: str, shape: dict[str, list[str]]) -> ConsumerConfig:
        return replace(
            super().consumer(name, shape),
            max_wait_days=LONGEST_WAIT / 86_400,
            rate_per_second=self.rng.choice([None, 0.05, 0.2]),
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
    wakes_seen: int = 0
    answer: Any = None
    answered_at: int = 0  # the count of wakes when it came
    note: Any = None
    wait: Wait | None = None
    first_wait: float = math.inf

    @property
    def woken(self) -> bool:
        return bool(self.wait and self.wait.note and self.wakes > self.wakes_seen)


class WaitReferee(Referee):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.asked: dict[Facts, Wait] = {}
        self._boxes: dict[tuple[str, str], Mailbox] = defaultdict(Mailbox)
        self._at_lease: dict[Facts, Mailbox] = {}
        self._hops: dict[Facts, list[int]] = defaultdict(list)
        self._last_start: dict[tuple[str, str], float] = defaultdict(float)  # by folder
        self._starts: dict[tuple[str, str], list[tuple[float, Facts]]] = defaultdict(list)
        self._used: dict[Facts, tuple[float, Facts]] = {}
        self._update, world.dynamodb.update_item = world.dynamodb.update_item, self._updating

    def _updating(self, **request: Any) -> Any:
        """A handler is owed what its row held at its last try for the lease, even a refused one."""
        try:
            return self._update(**request)
        finally:
            if ":new_lease_token" in request.get("ExpressionAttributeValues", ()):
                actor = current()
                self._at_lease[actor.facts] = replace(self._boxes[actor.consumer, actor.version])

    def handed(self, claim: Claim, inputs: dict[str, int]) -> None:
        actor = current()
        box = self._at_lease[actor.facts]
        answer = box.answer if box.answered_at > box.wakes_seen else None
        self._require(claim.answer == answer, f"a handler got {claim.answer}, and not {answer}")
        self._require(claim.note == box.note, "a handler did not get its run's last note")
        stale = claim.note and any(n > claim.note["inputs"][x] for x, n in inputs.items())
        self._require(not stale, "a handler got a note about older inputs")
        self._world.counts["answers seen"] += answer is not None
        if self._world.configs[actor.consumer].rate_per_second:
            clock = self._world.scheduler.now + actor.skew
            own = self._starts[actor.consumer, actor.version]
            due = [(at, by) for at, by in own if at - 0.01 <= clock]
            due = [(at, by) for at, by in due if by is actor.facts or clock <= at + 1.01]
            self._require(due, "a handler started at a time that its rate had not given it")
            if due:
                self._used[actor.facts] = due[-1]
                own.remove(due[-1])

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
        spare = wait and any(at < actor.began and n >= hop for at, n in wait.relays)
        self._require(not spare, "a spare check of a wait was passed on")

    def finished(self, check: Any, outcome: Outcome, **more: Any) -> None:
        super().finished(check, outcome, **more)
        actor, now = current(), self._world.scheduler.now
        box = self._boxes[actor.consumer, actor.version]
        if (wait := box.wait) and self._hops[actor.facts] and not (actor.faults or box.woken):
            own = wait.asker is actor.facts or wait.recorded_at < actor.began
            if own and wait.due > now + 30:
                wait.relays.append((now, self._hops[actor.facts][-1]))

    def refused(self, token: Token) -> None:
        self._world.counts["late answers refused"] += 1
        row = self._world.dynamodb.tables[token.consumer][token.key, token.version_id]
        self._require(not _is_open(row, token), "an answer to an open run was refused")

    def _written(self, consumer: str, old: Item, new: Item) -> None:
        actor, version = current(), new["version_id"]["S"]
        if version == "rate":
            self._reserved(consumer, _number(new, "free_at") / 1e6)
        elif actor.role == "wake":
            self._woken(consumer, version, old)
        elif {**old, "hop": None} != {**new, "hop": None}:
            anew = old.get("reruns") != new.get("reruns")
            same_lease = old.get("lease_token") == new.get("lease_token")
            if not (anew and same_lease and _text(new, "state") == "running"):
                super()._written(consumer, old, new)
            if old.get("revision") != new.get("revision"):
                self._changed(consumer, version, old, new)

    def _reserved(self, consumer: str, free_at: float) -> None:
        """Each start is the earliest that the rate allows, so a dead worker costs one at most."""
        world, actor = self._world, current()
        step = 1 / world.configs[consumer].rate_per_second
        folder = world.uploads[actor.version].check.key.rpartition("/")[0]
        start, earliest = free_at - step, self._last_start[consumer, folder] + step
        world.trace(f"reserves a start in {start - world.scheduler.now:.2f} s")
        world.counts["starts reserved"] += 1
        self._require(start > earliest - 0.01, "two starts were closer than the rate allows")
        latest = max(earliest, world.scheduler.now + actor.skew)
        self._require(start < latest + 0.01, "a start was put off though its rate had room")
        self._last_start[consumer, folder] = start
        self._starts[consumer, actor.version].append((start, actor.facts))

    def _woken(self, consumer: str, version: str, old: Item) -> None:
        (token, answer), box = current().facts, self._boxes[consumer, version]
        self._world.trace(f"{consumer} {version}: is woken with {answer}")
        self._require(_is_open(old, token), "an answer was taken for a run that had ended")
        self._world.counts["early answers"] += _text(old, "state") == "running"
        self._world.counts["repeated answers"] += box.wakes > box.wakes_seen
        box.wakes += 1
        if answer is not None:
            box.answer, box.answered_at = answer, box.wakes
        self._expect_a_run(consumer, version)

    def _changed(self, consumer: str, version: str, old: Item, new: Item) -> None:
        world, actor, box = self._world, current(), self._boxes[consumer, version]
        now, state, reason = world.scheduler.now, _text(new, "state"), _text(new, "reason")
        own = actor.role == "delivery" and actor.version == version
        was_running = _text(old, "state") == "running"
        leases = own and state == "running" and old.get("lease_token") != new.get("lease_token")
        anew = old.get("reruns") != new.get("reruns")
        if leases and (wait := box.wait):
            last = {x: self.histories[x, version].commits for x in world.configs[consumer].after}
            moved_on = box.note and box.note["inputs"] != {x: y[-1]["run"] for x, y in last.items()}
            due = min(wait.due, box.first_wait + LONGEST_WAIT - 60) - 2 * MAX_SKEW
            self._require(now > due or box.woken or moved_on, "a wait ended early, with no answer")
        if actor.role == "tag" and state == "pending":  # the run goes on, with its note and answer
            box.first_wait = math.inf
        if anew or state in ("done", "skipped", "erased"):
            box.note = box.answer = box.wait = None
            box.first_wait = math.inf
        if state == "erased" and {"note", "answer"} & set(new):
            world.fail("an erasure left a note or an answer", version)
        if state != "retrying":
            box.wait = None
        if actor.role == "supervisor" and state == "pending" and actor.facts in self._used:
            self._starts[consumer, version].append(self._used.pop(actor.facts))
        elif own and was_running and state == "dead":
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
        spent = _number(new, "failures") - _number(old, "failures")
        self._require(not spent, "a wait spent an attempt")
        if not world.configs[actor.consumer].after:  # whatever it lost before, it has a check now
            world.excused.discard(place)
        if reason == "rate_limited":
            return
        wait = box.wait = self.asked[actor.facts]
        wait.recorded_at = now
        box.first_wait = min(box.first_wait, actor.facts.leased_at)
        if reason == "later":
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

    def _work(self, claim: Claim, run: Run) -> dict[str, Any]:
        world, rng, actor = self._world, self._world.rng, current()
        inputs = {name: each.result["run"] for name, each in claim.upstream.items()}
        self._referee.handed(claim, inputs)
        upload, place = world.uploads[claim.version_id], (actor.consumer, actor.version)
        endless = upload.kind == "rejected" and upload.victim == actor.consumer and not world.calm
        if world.calm:
            waits = place not in self._calm_waits
            self._calm_waits.add(place)
        else:
            waits = endless or (world.faults.active and rng.random() < 0.55)
        if not waits:
            return super()._work(claim, run)
        self._referee.handler_started(actor.facts)
        self._effects.land(run)
        if not endless and rng.random() < 0.15:
            self._referee.asked[actor.facts] = Wait(
                actor.facts, world.scheduler.now + RETRY_SECONDS
            )
            raise refusal("ThrottlingException")
        seconds = 5000 if endless else rng.choice([1, 20, 300, 300, 2000])
        for _ in range(rng.choice([0, 1, 1, 2, 3]) if world.faults.active or world.calm else 0):
            self._answer(Token.parse(claim.token), rng.choice([0, 5, seconds, 900]) * rng.random())
        self._scheduler.sleep(3 * rng.random())
        if world.faults.active and rng.random() < 0.4:
            world.faults.provoke(actor)
        elif world.faults.active and inputs and rng.random() < 0.4:
            self._operators.start("replay", rng.choice(list(inputs)), actor.version)
        note = {"asked": next(self._runs), "inputs": inputs}
        self._referee.asked[actor.facts] = Wait(actor.facts, world.scheduler.now + seconds, note)
        world.trace(f"asks to wait for {seconds} s")
        raise Later(seconds, note)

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
    return _text(row, "state") not in _ENDED and _number(row, "reruns") + 1 == token.run


def _number(item: Item, name: str) -> float:
    return float(item[name]["N"]) if name in item else 0
