"""Trying AWS calls again, beyond the client's own retries, for as long as an invocation allows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.model.errors import NotAnnounced

T = TypeVar("T")
AWS_ERRORS = (BotoCoreError, ClientError, NotAnnounced)
_PAUSES = (0.2, 0.5, 1, 2, 4)
_OUTCOME_PAUSES = (*_PAUSES, *[4] * 10)


@dataclass(frozen=True)
class TimeLeft:
    deadline: float
    timeout_seconds: int
    clock: Callable[[], float]
    sleep: Callable[[float], None]

    def call(self, work: Callable[[], T], *, to_the_end: bool = False) -> T:
        """Unless it is tried `to_the_end`, it stops once another try might overrun."""
        for pause in _OUTCOME_PAUSES if to_the_end else _PAUSES:
            began = self.clock()
            try:
                return work()
            except AWS_ERRORS:
                took = 0 if to_the_end else self.clock() - began
                if self.is_nearly_up(after=pause + took):
                    raise
                self.sleep(pause)
        return work()

    def is_nearly_up(self, after: float = 0) -> bool:
        """Whether only enough time is left to record an outcome."""
        return self.deadline - self.clock() - after < min(5, self.timeout_seconds / 10)
