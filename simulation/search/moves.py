"""What can happen next in a state, what each such move costs, and the state that it leads to.

In the plain order, an actor goes on until it ends or sleeps, and a free worker takes the check that
has been visible longest. Any other choice is a pre-emption, though who goes on after an end or a
sleep is free. Calls take no time, and the clock moves only when nobody can go on.
"""

import math
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from claimcheck.model.checks import PART
from claimcheck.runtime.attempt import Setup
from claimcheck.runtime.delivery import LEASE_MARGIN_SECONDS
from claimcheck.testing.stand_ins.services import refusal
from simulation.scheduler import START
from simulation.search.actors import CLOCK, NOTHING, TIMEOUT, Call, Reply, Step, Who
from simulation.search.aws import BUCKET, CURRENT, Queued, Queues
from simulation.search.handlers import HANDLERS
from simulation.search.workers import version_in, visibility_of, work_on
from simulation.search.world import Parts, Saved, Violation, World, is_a_read

WORKERS = 2
ALL_SERVICES = ("s3", "sqs", "dynamodb", "events", HANDLERS)
_BRIEF_SECONDS = 0.25
_UNAVAILABLE = Reply.of(refusal("ServiceUnavailable").response, is_error=True)


class Fault(StrEnum):
    FAILS = "fails"
    LOSES_REPLY = "takes effect, and its reply is lost"
    REPEATED = "takes effect, and its client is to repeat it"
    DIES = "is never made, as its caller dies"
    FREEZES = "is held up, as its caller freezes"


_OF_A_CALLER = (Fault.DIES, Fault.FREEZES)
# A read that loses its reply has simply failed, and one that is repeated has simply come later.
# To die before a read is the same as to die before the next write.
_OF_A_READ = (Fault.FAILS, Fault.FREEZES)


class Cost(NamedTuple):
    preemptions: int = 0
    faults: int = 0


FREE, PREEMPTION, FAULT = Cost(), Cost(preemptions=1), Cost(faults=1)


class Actor(NamedTuple):
    step: Step
    wakes_at: float = 0  # if it is asleep or frozen
    frozen: bool = False  # now or earlier, so Lambda's deadline has not stopped it


class State(NamedTuple):
    """All that the rest of a schedule, and its verdict, depend on."""

    now: float
    parts: Parts
    others: tuple[Actor, ...] = ()
    actor: Actor | None = None  # whose turn it is
    has_moved: bool = False  # in this turn, it has done something whose order could matter
    had_a_fault: bool = False
    lost_a_worker: bool = False  # that fault was a death or a freeze
    overlapped: bool = False  # two handlers ran at once that should not, and neither was frozen

    @property
    def actors(self) -> tuple[Actor, ...]:
        return (*self.others, self.actor) if self.actor else self.others


Move = tuple[Cost, Callable[[State, Any], State], Any]  # its cost, what makes it, and with what


class Moves:
    def __init__(self, world: World, queues: Queues) -> None:
        self.setups: dict[str, Setup] = {}  # of each consumer that is taking checks
        self.outages: dict[str, float] = {}  # when each ends, by the name of a call
        self.until, self.faulty = math.inf, ALL_SERVICES
        self.is_a_race = self.bucket_is_constant = False
        self.trace: list[str] | None = None  # where moves are told, if anywhere
        self._world, self._queues = world, queues
        self._first_steps: dict[tuple[Any, ...], Step] = {}
        self._all_first_steps: list[Step] = []
        self._checks: dict[Saved, list[Queued]] = {}

    def forget(self) -> None:
        """For a deploy, after which the same check may be delivered differently."""
        self._first_steps, self._checks = {}, {}

    def close(self) -> None:
        for step in self._all_first_steps:
            step.close()

    def new_actor(self, work: Callable[[], object], who: Who, now: float) -> Actor:
        self._all_first_steps.append(step := Step.first(work, who, now))
        return Actor(step)

    # The choices.

    def of(self, state: State, left: Cost) -> list[Move]:
        """Those that `left` can pay for. The first is free. With none, the schedule has ended."""
        if state.actor is None:
            return self._turns(state, left) or self._time_passing(state)
        call = state.actor.step.call
        moves: list[Move] = [(FREE, self._go_on, None)]
        if left.faults and call.service in self.faulty:
            moves += [(FAULT, self._go_on, each) for each in _faults_of(call)]
        if left.preemptions and state.has_moved and self._is_shared(call):
            moves += [(PREEMPTION, move, whom) for _, move, whom in self._turns(state, left)]
        return moves

    def _is_shared(self, call: Call) -> bool:
        """Whether another actor could affect or notice the call. To pre-empt an actor before any
        other call is the same as to pre-empt it after that call, so it is not tried."""
        if call.service == "s3" and is_a_read(call) and call.arguments["Bucket"] == BUCKET:
            return not self.bucket_is_constant
        return call.service != CLOCK and call.name not in ("describe_script", "command_ended")

    def _turns(self, state: State, left: Cost) -> list[Move]:
        moves: list[Move] = [
            (FREE, self._resume, each) for each in state.others if each.wakes_at <= state.now
        ]
        if sum(bool(each.step.who.token) for each in state.actors) < WORKERS:
            visible = [each for each in self._queued(state) if each.visible_at <= state.now]
            moves += [(FREE, self._take, each) for each in visible[:1]]
            moves += [(PREEMPTION, self._take, each) for each in visible[1:] if left.preemptions]
        return moves

    def _queued(self, state: State) -> list[Queued]:
        saved = self._world.state_of(self._queues, state.parts)
        if saved not in self._checks:
            polled = (each for each in saved.copy[0] if each.url in self.setups)
            self._checks[saved] = sorted(polled, key=lambda each: each.visible_at)
        return self._checks[saved]

    def _time_passing(self, state: State) -> list[Move]:
        """A frozen actor thaws when something is next due after its lease, so that it races with
        whoever takes over."""
        due = [x.visible_at for x in self._queued(state)]
        due += [x.wakes_at for x in state.others if x.step.call.service == CLOCK]
        for times in (due, [each.wakes_at for each in state.others]):
            if coming := [each for each in times if state.now < each <= self.until]:
                return [(FREE, lambda state, now: state._replace(now=now), min(coming))]
        return []

    # The moves.

    def _resume(self, state: State, actor: Actor) -> State:
        others = [each for each in self._set_aside(state) if each is not actor]
        return state._replace(others=tuple(others), actor=actor, has_moved=False)

    def _set_aside(self, state: State) -> tuple[Actor, ...]:
        if state.actor:
            self._tell(state, state.actor.step.who, ["IS PRE-EMPTED"])
        return tuple(sorted(state.actors, key=lambda each: each.step.who))

    def _take(self, state: State, check: Queued) -> State:
        setup = self.setups[check.url]
        config, visibility = setup.config, visibility_of(setup.config)
        only_row = "message" if config.intake else CURRENT if config.follows_content else None
        version = (
            version_in(check.body) if PART in check.body else only_row or version_in(check.body)
        )
        # A plan is named after the first 16 characters of a token, so those have to hold all of it.
        about = (
            f"{config.name[0]}-{version[-4:]}"
            if config.each_output_of
            else f"{config.name}-{version}"
        )
        number, token = self._unused_token(state, f"lease-{about}")
        who = Who(
            f"{config.name} {version} #{number}",
            config.name,
            version,
            token,
            is_supervisor=bool(config.lease_seconds),
            deadline=math.inf if config.lease_seconds else state.now + config.timeout_seconds,
            lease_seconds=config.lease_seconds or config.timeout_seconds + LEASE_MARGIN_SECONDS,
        )
        which = {"url": check.url, "id": check.id, "receipt": token, "visibility": visibility}
        taking = Call.of(who, "sqs", "take", **which)
        effect, parts = self._world.make(taking, state.parts, state.now)
        others = self._set_aside(state)
        if effect.reply.text == NOTHING.text:
            self._tell(state, who, ["is moved to the DLQ by the redrive policy"])
            return state._replace(parts=parts, others=others, actor=None, has_moved=False)
        if (key := (who, state.now, effect.reply.text)) not in self._first_steps:
            work = partial(_deliver, setup, effect.reply)
            self._first_steps[key] = self.new_actor(work, who, state.now).step
        self._tell(state, who, ["takes its check"])
        state = state._replace(parts=parts, others=others, has_moved=True)
        return self._arrived(state, Actor(self._first_steps[key]))

    def _unused_token(self, state: State, stem: str) -> tuple[int, str]:
        """A token that nothing remembers is as good as a new one, and lets more states be equal."""
        known = [x.tokens for x in state.parts] + [x.step.tokens for x in state.actors]
        known.append(frozenset(x.step.who.token for x in state.actors))
        tokens = ((number, f"{stem}-{number}") for number in count(1))
        return next(each for each in tokens if not any(each[1] in x for x in known))

    def _go_on(self, state: State, fault: Fault | None) -> State:
        actor, now = state.actor, state.now
        step, call = actor.step, actor.step.call
        if call.service == CLOCK:
            return self._sleep(state, actor)
        if self.trace is not None and (fault or call.service not in (HANDLERS, "record")):
            self._tell(state, call.who, [f"{call.name} {(fault or '').upper()}".rstrip()], "")
        if fault:
            state = state._replace(had_a_fault=True, lost_a_worker=fault in _OF_A_CALLER)
        if fault == Fault.DIES:
            return self._ended(state, actor)
        if fault == Fault.FREEZES:
            return self._asleep(state, Actor(step, now + step.who.lease_seconds, frozen=True))
        parts, reply = state.parts, _UNAVAILABLE
        if fault != Fault.FAILS and now >= self.outages.get(call.name, 0):
            effect, parts = self._world.make(call, parts, now)
            reply = effect.reply
            self._tell(state, call.who, effect.lines)
            if effect.violation:
                raise Violation(effect.violation)
        state = state._replace(parts=parts, has_moved=state.has_moved or self._is_shared(call))
        if fault == Fault.REPEATED:  # so the actor is at the same call, and has heard nothing
            return state
        step = step.after(now, TIMEOUT if fault else reply)
        return self._arrived(state, Actor(step, frozen=actor.frozen))

    def _sleep(self, state: State, actor: Actor) -> State:
        step, now = actor.step, state.now
        seconds = step.call.arguments.get("seconds")
        if seconds is None or (now >= step.who.deadline and not actor.frozen):
            self._tell(state, step.who, ["is killed"], "")
            return self._ended(state, actor)
        # In a race, a delivery's pause before its first retry takes no time. Otherwise everyone
        # else would always finish during it.
        is_brief = seconds <= _BRIEF_SECONDS and step.who.token and not step.who.is_supervisor
        has_slept = bool(actor.wakes_at)
        if has_slept or (self.is_a_race and is_brief):
            return self._arrived(state, Actor(step.after(now, NOTHING), frozen=actor.frozen))
        until = now + seconds if actor.frozen else min(now + seconds, step.who.deadline)
        return self._asleep(state, actor._replace(wakes_at=until))

    def _asleep(self, state: State, actor: Actor) -> State:
        others = sorted([*state.others, actor], key=lambda each: each.step.who)
        return state._replace(others=tuple(others), actor=None, has_moved=False)

    def _arrived(self, state: State, actor: Actor) -> State:
        """The actor has run on to its next call, or to its end."""
        step = actor.step
        self._tell(state, step.who, step.lines)
        if step.call is None:
            return self._ended(state, actor)
        if step.in_handler and not actor.frozen:
            running = (x.step.who for x in state.others if x.step.in_handler and not x.frozen)
            if any(self._exclude_each_other(step.who, each) for each in running):
                state = state._replace(overlapped=True)
        return state._replace(actor=actor)

    def _exclude_each_other(self, one: Who, other: Who) -> bool:
        """Only a scenario with a single key asks whether handlers overlapped."""
        keeps_order = self.setups[one.consumer].config.versions != "unordered"
        return one.consumer == other.consumer and (keeps_order or one.version == other.version)

    def _ended(self, state: State, actor: Actor) -> State:
        parts = state.parts
        if token := actor.step.who.token:
            dropping = Call.of(Who(""), "sqs", "drop_receipt", receipt=token)
            _, parts = self._world.make(dropping, parts, state.now)
        return state._replace(parts=parts, actor=None, has_moved=False)

    def _tell(self, state: State, who: Who, lines: list[str], indent: str = "    ") -> None:
        if self.trace is not None:
            self.trace += [told(state.now, who.name, indent + line) for line in lines]


def told(now: float, who: str, line: str) -> str:
    return f"{now - START:10.2f}  {who:<16} {line}"


def _deliver(setup: Setup, taken: Reply) -> None:
    work_on(setup, taken.value())


def _faults_of(call: Call) -> tuple[Fault, ...]:
    if call.service == HANDLERS:
        return () if is_a_read(call) else _OF_A_CALLER
    return _OF_A_READ if is_a_read(call) else tuple(Fault)
