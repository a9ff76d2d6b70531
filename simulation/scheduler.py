"""A virtual clock, and actors that take turns on it. Only one runs at a time."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any

from greenlet import getcurrent, greenlet

START = 1_800_000_000.0


class Killed(KeyboardInterrupt):
    """Raised again at each later call, so that no clean-up takes effect."""


class Actor(greenlet):
    """A delivery, a worker's supervisor, a sweep or an operator's command."""

    name = role = consumer = version = ""
    command = ""  # an operator's, which `role` groups with those that write the same way
    insists = False  # the operator has named the version, or asked for the obsolete ones too
    skew = 0.0  # how far its clock is off
    deadline = math.inf  # when it is killed, unless it is frozen
    killed = frozen = False
    faults = 0
    faulted_calls: tuple[str, ...] = ()
    began = 0.0
    wrote: tuple[tuple[str, str, str], ...] = ()  # each consumer, version and new state
    turn = 0  # of the wake-up that it waits for
    facts: Any = None  # the referee's notes on it


def current() -> Actor:
    actor: Actor = getcurrent()  # type: ignore[assignment]
    return actor


class Scheduler:
    def __init__(self) -> None:
        self.now = START
        self.stopped = False
        self._due: list[tuple[float, int, Any]] = []
        self._turns = itertools.count(1)
        self._main = getcurrent()
        self._alive: dict[Actor, None] = {}

    @property
    def alive(self) -> list[Actor]:
        return list(self._alive)

    def call_at(self, moment: float, action: Callable[[], object]) -> None:
        """For an action that never waits."""
        heapq.heappush(self._due, (moment, next(self._turns), action))

    def spawn(self, work: Callable[[], object], after: float = 0, **traits: Any) -> Actor:
        def live() -> None:
            try:
                work()
            except Killed:
                pass
            finally:
                del self._alive[actor]

        actor = Actor(live, self._main)
        vars(actor).update(traits, began=self.now)
        self._alive[actor] = None
        self.wake(actor, after)
        return actor

    def wake(self, actor: Actor, after: float = 0) -> None:
        actor.turn = next(self._turns)
        heapq.heappush(self._due, (self.now + after, actor.turn, actor))

    def kill(self, actor: Actor) -> None:
        actor.killed = True
        self.wake(actor)

    def sleep(self, seconds: float) -> None:
        actor = current()
        if actor.killed:
            raise Killed
        until = self.now + seconds
        overdue = until > actor.deadline and not actor.frozen
        if overdue:
            until = max(self.now, actor.deadline)
        if self._due and self._due[0][0] <= until:
            self.wake(actor, until - self.now)
            self._main.switch()
        else:
            self.now = until
        if overdue or actor.killed:
            actor.killed = True
            raise Killed

    def wait(self) -> None:
        """Until another actor wakes it."""
        self._main.switch()
        if current().killed:
            raise Killed

    def run(self, until: float) -> bool:
        """Whether nothing was left to do by then."""
        while self._due and self.now <= until and not self.stopped:
            moment, turn, what = heapq.heappop(self._due)
            if type(what) is not Actor:
                self.now = max(self.now, moment)
                what()
            elif what.turn == turn and not what.dead:
                self.now = max(self.now, moment)
                what.switch()
        return not self._due

    def close(self) -> None:
        for actor in list(self._alive):
            actor.killed = True
            if actor:  # it has started
                actor.throw(Killed)
