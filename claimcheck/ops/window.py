"""Keeping only a few of a bulk command's claims unfinished, so that live uploads get between."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from claimcheck.ledger import judge
from claimcheck.ledger.judge import Blocked, Held, Hold, NeedsOperator, Runnable
from claimcheck.model.checks import Check, Identity
from claimcheck.model.config import DEFAULT_CONCURRENCY
from claimcheck.model.errors import ClaimCheckError
from claimcheck.model.states import FINAL, Reason, State
from claimcheck.model.text import Notify
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.queues import require_rate, send_checks
from claimcheck.stage.standings import Standing, afresh, read_rows, view_of

_QUICKEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.1, 5.0
_LINE_SECONDS = 2  # the longest that a live upload should wait behind our claims, under a rate
_PROGRESS_SECONDS = 10
# How long a claim may stand still before its key is listed. The wait then doubles.
_FIRST_DOUBT_SECONDS = 30
# After this long, a claim's check is sent again, since a spare check is harmless.
_LOST_SECONDS = 240


@dataclass
class _Sent:
    check: Check
    still_since: float  # since when it has been due, with nothing happening to it
    patience: float = _FIRST_DOUBT_SECONDS


class Window:
    """The claims that a command has sent to one consumer, and that are not yet settled.

    A claim stays in the window until the later steps have settled too, or those would get the
    backlog. Losing the window loses nothing: the rows say what is left, so an interrupted command
    can resume.
    """

    def __init__(
        self, deployment: Deployment, consumer: DeployedConsumer, notify: Notify, rate: float
    ) -> None:
        require_rate(rate)
        self.ended: dict[Identity, State] = {}  # `dead` or `waiting` if a later step is stuck
        self._deployment, self._notify, self._rate = deployment, notify, rate
        steps = map(deployment.consumer, deployment.steps_after(consumer))
        self._consumers = [consumer, *steps]
        self._size = min(each.max_concurrency or DEFAULT_CONCURRENCY for each in self._consumers)
        self._open: dict[Identity, _Sent] = {}
        self._in_line = Counter[str]()  # by consumer, how many claims have yet to start
        self._still_outdated = 0
        self._next_send = self._told_at = time.monotonic()

    @property
    def in_trouble(self) -> int:
        """How many have died, or cannot go on without an operator."""
        return sum(state not in FINAL for state in self.ended.values())

    def make_room(self) -> None:
        """Returns once one more claim may be sent."""
        for _ in self._polls():
            if len(self._open) < self._size and not any(map(self._has_a_line, self._consumers)):
                break
        self._deployment.idle(max(0, self._next_send - time.monotonic()))

    def add(self, check: Check) -> None:
        self._open[check.identity] = _Sent(check, time.monotonic())
        self._in_line.update(each.name for each in self._consumers)
        self._next_send = time.monotonic() + 1 / self._rate

    def drain(self) -> None:
        for _ in self._polls():
            if not self._open:
                break
        if self.ended:
            self._tell_progress()
        if self._still_outdated:
            self._require_no_deploy()
            self._notify(
                f"{self._still_outdated:,} ran again and are still outdated, so some of "
                f"{self._consumers[0].name} runs other code. Restart its workers, or end `dev`."
            )

    def _has_a_line(self, consumer: DeployedConsumer) -> bool:
        rate = consumer.config.rate_per_second
        return bool(rate and self._in_line[consumer.name] >= max(1, rate * _LINE_SECONDS))

    def _polls(self) -> Iterator[None]:
        """Yields at once, and then after each poll of the rows.

        Polls slow down while nothing ends.
        """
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
                self._require_no_deploy()

    def _require_no_deploy(self) -> None:
        """Raises if a deploy has changed the settings on which the command's choices rest."""
        self._deployment.refresh()
        for each in self._consumers:
            if self._deployment.configs.get(each.name) != each.config:
                raise ClaimCheckError(
                    f"{each.name} has been deployed with other settings. Nothing is lost: "
                    "run this again"
                )

    def _look(self) -> None:
        self._in_line.clear()
        checks = [each.check for each in self._open.values()]
        rows = read_rows(self._deployment.with_upstreams(self._consumers), checks)
        for sent in list(self._open.values()):
            views = [(each, view_of(each, sent.check, rows)) for each in self._consumers]
            standings = [Standing(each, view, judge.need(view)) for each, view in views]
            if not any(map(self._stands_still, standings)):
                sent.still_since, sent.patience = time.monotonic(), _FIRST_DOUBT_SECONDS
            elif time.monotonic() >= sent.still_since + sent.patience:
                standings = self._look_closely(sent)
            awaited = list(filter(self._is_awaited, standings))
            lines = {each.consumer.name for each in awaited if _is_in_line(each)}
            # A claim that waits to start will soon be in the later steps' lines too.
            self._in_line.update(x.name for x in self._consumers if lines & set(x.lineage))
            if not awaited:
                self._end(sent.check, standings)

    def _stands_still(self, each: Standing) -> bool:
        is_queued = (each.check.key, each.row.place.ahead) in self._open
        return isinstance(each.need, Runnable) and not is_queued

    def _look_closely(self, sent: _Sent) -> list[Standing]:
        """Judges a claim that stands still from a listing, and resends its check if it seems lost.

        Only a listing shows that its payload has gone, or that it waits for another version.
        """
        identity = sent.check.identity
        found = afresh(self._deployment, self._consumers, sent.check.key, [identity])
        standings = [each for each in found if each.check.identity == identity]
        for each in standings:
            if sent.patience >= _LOST_SECONDS and judge.needs_a_check(each.view, each.need):
                send_checks(self._deployment.client("sqs"), each.consumer, [each.check.to_body()])
        sent.patience *= 2
        return standings

    def _is_awaited(self, each: Standing) -> bool:
        """Whether the window must still wait for this consumer to finish the claim.

        It does not wait for a later step that waits for another branch or a newer version, because
        this very command may have yet to send those.
        """
        if each.consumer is not self._consumers[0]:
            match each.need:
                case Blocked(by) if by.keys().isdisjoint(x.name for x in self._consumers):
                    return False
                case Held(Hold.CORRECTION):
                    return False
        return not each.is_settled(self._deployment)

    def _end(self, check: Check, standings: Sequence[Standing]) -> None:
        own = next((x for x in standings if x.consumer is self._consumers[0]), None)
        state = own.state if own else State.SKIPPED  # a version that has gone, and had no row
        if any(isinstance(each.need, NeedsOperator) for each in standings):
            state = State.DEAD
        elif any(x.state == State.WAITING and x.is_settled(self._deployment) for x in standings):
            state = State.WAITING
        self._still_outdated += bool(own and own.state == State.DONE and own.outdated)
        self.ended[check.identity] = state
        del self._open[check.identity]

    def _tell_progress(self) -> None:
        self._told_at = time.monotonic()
        counts = Counter(self.ended.values())
        parts = [f"{count:,} {state}" for state, count in sorted(counts.items())]
        parts += [f"{len(self._open):,} unfinished"] * bool(self._open)
        self._notify(f"{self._consumers[0].name}: {', '.join(parts)}.")


def _is_in_line(each: Standing) -> bool:
    return isinstance(each.need, Runnable) or each.row.reason == Reason.RATE_LIMITED
