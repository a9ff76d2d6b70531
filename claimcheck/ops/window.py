"""Keeping only a few of a bulk command's claims unfinished, so that live uploads get between."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from claimcheck.ledger import judge
from claimcheck.ledger.judge import NeedsOperator
from claimcheck.model.checks import Check, Identity
from claimcheck.model.config import DEFAULT_CONCURRENCY
from claimcheck.model.states import FINAL, Reason, State
from claimcheck.model.text import Notify
from claimcheck.stage.deployment import DeployedConsumer, Deployment, require_rate
from claimcheck.stage.standings import Standing, afresh, read_rows, view_of

_QUICKEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.1, 5.0
_LINE_SECONDS = 2  # the longest that a live upload should wait behind our claims, under a rate
_PROGRESS_SECONDS = 10
_RELIST_SECONDS = 30


class Window:
    """The claims that a command has sent to one consumer, and that are not yet settled.

    A claim stays in it until the later steps have settled too, or they would get the backlog.
    It keeps nothing that matters: the rows say what is left, so an interrupted command resumes.
    """

    def __init__(
        self, deployment: Deployment, consumer: DeployedConsumer, notify: Notify, rate: float
    ) -> None:
        require_rate(rate)
        self.ended: dict[Identity, State] = {}  # `dead` if a later step is
        self.counts = Counter[State]()
        self._deployment, self._notify, self._rate = deployment, notify, rate
        steps = map(deployment.consumer, deployment.steps_after(consumer))
        self._consumers = [consumer, *steps]
        self._size = min(each.max_concurrency or DEFAULT_CONCURRENCY for each in self._consumers)
        self._open: dict[Identity, Check] = {}
        self._in_line = Counter[str]()  # by consumer: those that have yet to get a start
        self._still_outdated = 0
        self._next_send = self._told_at = self._relisted_at = time.monotonic()

    @property
    def in_trouble(self) -> int:
        """How many have died, or cannot go on without an operator."""
        return sum(count for state, count in self.counts.items() if state not in FINAL)

    def make_room(self) -> None:
        """Returns once one more claim may be sent."""
        for _ in self._polls():
            if len(self._open) < self._size and not any(map(self._has_a_line, self._consumers)):
                break
        self._deployment.idle(max(0, self._next_send - time.monotonic()))

    def add(self, check: Check) -> None:
        self._open[check.identity] = check
        self._in_line.update(each.name for each in self._consumers)
        self._next_send = time.monotonic() + 1 / self._rate

    def drain(self) -> None:
        for _ in self._polls():
            if not self._open:
                break
        if self.ended:
            self._tell_progress()
        if self._still_outdated:
            self._notify(
                f"{self._still_outdated:,} ran again and are still outdated, so some of "
                f"{self._consumers[0].name} runs other code. Restart its workers, or end `dev`."
            )

    def _has_a_line(self, consumer: DeployedConsumer) -> bool:
        rate = consumer.config.rate_per_second
        return bool(rate and self._in_line[consumer.name] >= max(1, rate * _LINE_SECONDS))

    def _polls(self) -> Iterator[None]:
        """Yields at once, and then after each look. It looks less often while nothing ends."""
        seconds = _QUICKEST_POLL_SECONDS
        while True:
            yield
            self._deployment.idle(seconds)
            before = len(self._open)
            self._look()
            slower = min(_SLOWEST_POLL_SECONDS, seconds * 1.2)
            seconds = slower if len(self._open) == before else _QUICKEST_POLL_SECONDS
            if time.monotonic() >= self._told_at + _PROGRESS_SECONDS:
                self._tell_progress()

    def _look(self) -> None:
        self._in_line.clear()
        for check, standings in self._standings():
            unsettled = [each for each in standings if not each.is_settled(self._deployment)]
            lines = {each.consumer.name for each in unsettled if _is_in_line(each)}
            # One that waits to start will soon be in the later steps' lines too.
            self._in_line.update(x.name for x in self._consumers if lines & set(x.lineage))
            if not unsettled:
                self._end(check, standings)

    def _standings(self) -> list[tuple[Check, list[Standing]]]:
        """From the rows alone. Now and then it lists the keys too, since only that shows a claim
        whose payload has gone, or that holds back for a newer version which has died."""
        checks, deployment = list(self._open.values()), self._deployment
        found: dict[Identity, list[Standing]] = {each.identity: [] for each in checks}
        if time.monotonic() >= self._relisted_at + _RELIST_SECONDS:
            self._relisted_at = time.monotonic()
            for key in dict.fromkeys(each.key for each in checks):
                open_ones = [each.identity for each in checks if each.key == key]
                for each in afresh(deployment, self._consumers, key, open_ones):
                    found.get(each.check.identity, []).append(each)
        else:
            rows = read_rows(deployment.with_upstreams(self._consumers), checks)
            for consumer in self._consumers:
                for view in (view_of(consumer, each, rows) for each in checks):
                    found[view.check.identity].append(Standing(consumer, view, judge.need(view)))
        return [(each, found[each.identity]) for each in checks]

    def _end(self, check: Check, standings: Sequence[Standing]) -> None:
        own = next((x for x in standings if x.consumer is self._consumers[0]), None)
        state = own.state if own else State.SKIPPED  # a version that has gone, and had no row
        if any(isinstance(each.need, NeedsOperator) for each in standings):
            state = State.DEAD
        self._still_outdated += bool(own and own.state == State.DONE and own.outdated)
        self.ended[check.identity] = state
        self.counts[state] += 1
        del self._open[check.identity]

    def _tell_progress(self) -> None:
        self._told_at = time.monotonic()
        parts = [f"{count:,} {state}" for state, count in sorted(self.counts.items())]
        parts += [f"{len(self._open):,} unfinished"] * bool(self._open)
        self._notify(f"{self._consumers[0].name}: {', '.join(parts)}.")


def _is_in_line(each: Standing) -> bool:
    return isinstance(each.need, judge.Runnable) or each.row.reason == Reason.RATE_LIMITED
