"""A consumer's rate: two lines of times for each tenant, in one row of the ledger.

A start is reserved only moments ahead, so no late check can crowd the rate. A claim that finds
none free reserves a turn, which is when to come back and look again. A time cannot leak: one that
nobody uses just passes.
"""

import hashlib
from collections.abc import Callable
from typing import Literal

from claimcheck.ledger.codec import RATE_ROW, Condition, Update, Value, plain_values
from claimcheck.ledger.row import RateSlot
from claimcheck.ledger.table import Ledger
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.states import Reason
from claimcheck.runtime.outcomes import Ending, Outcome

_EARLY_SECONDS = 1.0  # SQS delays by whole seconds, so a check comes early and the rest is slept
_TURN_SECONDS = 5.0  # after which a claim goes to the back of the line
_STALE_START_SECONDS = 0.4  # a stalled ledger would otherwise release many starts at once
_SLEEP_IN_TURN_SECONDS = 1.5
_SLEEP_OUT_OF_TURN_SECONDS = 0.05  # or one tenant's backlog would fill every function with sleepers
_ABANDONED_SECONDS = 60  # if no start is wanted for this long, nobody holds the turns ahead
_ROW_SECONDS = 90 * 86_400
Line = Literal["next_start", "next_turn"]


class Rate:
    def __init__(
        self,
        config: ConsumerConfig,
        ledger: Ledger,
        tenant: str,
        clock: Callable[[], float],
        sleep: Callable[[float], None],
    ) -> None:
        assert config.rate_per_second
        self._config, self._ledger, self._clock, self._sleep = config, ledger, clock, sleep
        self._step = round(1e6 / config.rate_per_second)
        # A digest, since a folder may name a person, and no erasure finds this row.
        # Each rate has its own row, or new claims would queue behind an old rate's backlog.
        name = f"{config.rate_per_second:g} {tenant}"
        self._identity = hashlib.sha256(name.encode()).hexdigest(), RATE_ROW
        self._shown: dict[str, int] | None = None  # by the last write, which tells what to try next

    def wait(self, turn: float, *, may_repeat: bool = True) -> Outcome | None:
        """Sleeps until the handler may start, or else says when the claim is to come back."""
        now = self._clock()
        in_turn = turn - _EARLY_SECONDS <= now < turn + _TURN_SECONDS
        latest = now + (_SLEEP_IN_TURN_SECONDS if in_turn else _SLEEP_OUT_OF_TURN_SECONDS)
        # A backlog's new claims delay other tenants, so each gets its turn with one write.
        backlog = "#next_start > :last AND #next_turn > #next_start", {"last": int(latest * 1e6)}
        if not turn and (turn := self._take("next_turn", *backlog)):
            return self._deferral(turn, turn)
        if (start := self._reserve("next_start", now, latest)) <= latest:
            if may_repeat and self._clock() > start + _STALE_START_SECONDS:
                return self.wait(turn, may_repeat=False)
            self._sleep(max(0, start - self._clock()))
            return None
        if start >= turn + _TURN_SECONDS:
            turn = self._reserve("next_turn", start)
        return self._deferral(turn, max(turn, start))

    def _deferral(self, turn: float, until: float) -> Outcome:
        detail = f"it waits its turn at {self._config.rate_per_second:g} a second"
        wait, own = (
            max(0, until - _EARLY_SECONDS - self._clock()),
            RateSlot(turn, self._config.rate),
        )
        return Outcome(Ending.DEFERRED, Reason.RATE_LIMITED, detail, turn=own, retry_after=wait)

    def _reserve(self, line: Line, earliest: float, latest: float = 1e12) -> float:
        """The line's next free time, which is left free if it comes after `latest`."""
        first, last = int(earliest * 1e6), int(latest * 1e6)
        busy = f"#{line} > :first AND #{line} <= :last", {"first": first, "last": last}
        idle = f"attribute_not_exists(#{line}) OR #{line} <= :first", {"first": first}
        while (free := last if self._shown is None else self._shown.get(line, 0)) <= last:
            changes: dict[str, Value] = {line: first + self._step}
            if line == "next_start" and first - free > _ABANDONED_SECONDS * 1e6:
                changes["next_turn"] = None
            if free <= first and self._write(changes, *idle, {}):
                return earliest
            if free > first and (taken := self._take(line, *busy)):
                return taken
        return free / 1e6

    def _take(self, line: Line, condition: str, operands: dict[str, int]) -> float:
        """The line's next time, or 0 if the condition fails."""
        if not self._write({}, condition, operands, {line: self._step}):
            return 0
        return ((self._shown or {})[line] - self._step) / 1e6

    def _write(
        self,
        changes: dict[str, Value],
        condition: str,
        operands: dict[str, int],
        steps: dict[str, int],
    ) -> bool:
        changes = changes | {"expires_at": int(self._clock()) + _ROW_SECONDS}
        update = Update(Condition(condition, operands), changes, steps)
        written, item = self._ledger.update(self._identity, update)
        self._shown = plain_values(item)
        return written
