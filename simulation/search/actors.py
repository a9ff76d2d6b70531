"""Runs a delivery or a command from one call to the next, and remembers what it did.

An actor touches nothing but by its calls, so the replies that it has heard decide its next call.
Its code therefore runs only for a series of replies that is new. To go on from the middle of an
old series, it starts again and is given that prefix.
"""

import math
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from botocore.exceptions import ClientError, ReadTimeoutError
from greenlet import getcurrent, greenlet

from simulation.scheduler import Killed

CLOCK = "clock"  # the service that an actor calls to sleep, or to die
TOKEN = re.compile(r"lease-\w+-\w+-\d+")


class Who(NamedTuple):
    name: str
    consumer: str = ""
    version: str = ""
    token: str = ""  # of a delivery's lease, and also the receipt for its check
    is_supervisor: bool = False
    deadline: float = math.inf  # when it is killed, unless it is frozen
    lease_seconds: float = 40  # for which it stays frozen at least, even if it takes no lease


class Call(NamedTuple):
    who: Who
    service: str
    name: str
    arguments: dict[str, Any]
    text: str  # all of the above, to tell whether the same call has been made before

    @classmethod
    def of(cls, who: Who, service: str, name: str, /, **arguments: Any) -> "Call":
        return cls(who, service, name, arguments, sys.intern(repr((who, service, name, arguments))))


class Reply(NamedTuple):
    text: str
    pickled: bytes  # so that each actor that hears it gets a copy
    is_error: bool

    @classmethod
    def of(cls, value: Any, *, is_error: bool = False) -> "Reply":
        return cls(sys.intern(repr((value, is_error))), pickle.dumps(value), is_error)

    def value(self) -> Any:
        value = pickle.loads(self.pickled)
        if not self.is_error:
            return value
        raise ClientError(value, "a call") if value else ReadTimeoutError(endpoint_url="simulated")


NOTHING, TIMEOUT = Reply.of(None), Reply.of(None, is_error=True)


class Thread(greenlet):
    """An actor's code. A worker's child is a second thread of its supervisor's actor."""

    skew = 0

    def __init__(self, work: Callable[[], object], who: Who, run: "_Run") -> None:
        super().__init__(work)
        self.who, self.of = who, run

    def sleep(self, seconds: float) -> None:
        if seconds > 0:
            call(CLOCK, "sleep", seconds=seconds)


class _Run:
    """One execution of an actor's code, which waits at a call until it is told the reply."""

    def __init__(self, work: Callable[[], object], who: Who, now: float) -> None:
        self.now, self.in_handler, self.is_over = now, False, False
        self.lines: list[str] = []
        self.error: BaseException | None = None  # that the product caught, and should not have met
        self.caller = getcurrent()
        self.first = self.waiting = Thread(work, who, self)
        self.call: Call | None = self._went_on(self.first.switch())

    def tell(self, now: float, reply: Reply) -> None:
        self.now, self.lines = now, []
        self.call = self._went_on(self.waiting.switch(reply))

    def _went_on(self, said: Any) -> Call | None:
        if self.error:
            raise self.error
        return None if self.first.dead else said

    def end(self) -> None:
        self.is_over = True
        for thread in (self.waiting, self.first):
            try:
                thread.parent = getcurrent()
                thread.throw(Killed)
            except Killed:
                continue


def current() -> Thread:
    thread: Thread = getcurrent()
    return thread


def call(service: str, name: str, /, **arguments: Any) -> Any:
    thread = current()
    if thread.of.is_over:
        raise Killed
    thread.of.waiting = thread
    return thread.of.caller.switch(Call.of(thread.who, service, name, **arguments)).value()


def log(line: str) -> None:
    current().of.lines.append(line)


class _Clock:
    """What `virtual` gives the product. It shows an actor the time of its last reply."""

    @property
    def now(self) -> float:
        return current().of.now

    def sleep(self, seconds: float) -> None:
        current().sleep(seconds)


clock = _Clock()


class Step:
    """An actor that has heard certain replies. `call` is its next, or None if it has ended."""

    def __init__(
        self, start: Callable[[], _Run], run: _Run, last: "tuple[Step, float, Reply] | None" = None
    ) -> None:
        self.who, self.call = run.first.who, run.call
        self.lines, self.in_handler = run.lines, run.in_handler
        self.tokens: frozenset[str] = frozenset()  # all that it has heard of
        if last:
            self.tokens = last[0].tokens.union(TOKEN.findall(last[2].text))
        self._start, self._last = start, last
        self._run = run if run.call else None  # until it is used to go on from here
        self._next: dict[tuple[float, str], Step] = {}

    @classmethod
    def first(cls, work: Callable[[], object], who: Who, now: float) -> "Step":
        def start() -> _Run:
            return _Run(work, who, now)

        return cls(start, start())

    def after(self, now: float, reply: Reply) -> "Step":
        if (step := self._next.get((now, reply.text))) is None:
            run, self._run = self._run or self._replayed(), None
            run.tell(now, reply)
            step = self._next[now, reply.text] = Step(self._start, run, (self, now, reply))
        return step

    def _replayed(self) -> _Run:
        if self._last is None:
            run = self._start()
        else:
            before, now, reply = self._last
            run = before._replayed()
            run.tell(now, reply)
        if run.call is None or run.call.text != self.call.text:
            raise RuntimeError(f"{self.who.name} heard the same replies, and made another call")
        return run

    def close(self) -> None:
        """Ends the code that is still waiting at this step, or at any after it."""
        steps = [self]
        while steps:
            step = steps.pop()
            steps += step._next.values()
            if step._run:
                step._run.end()
