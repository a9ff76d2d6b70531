"""How a delivery can end, and when its check should come back."""

import json
import random
from dataclasses import dataclass, replace
from enum import StrEnum

from claimcheck.ledger import events
from claimcheck.ledger.row import UNLISTED, Dying, RateSlot, Row
from claimcheck.model.config import MAX_BUSY_WAIT_SECONDS, TAG_POLL_SECONDS, ConsumerConfig
from claimcheck.model.errors import describe
from claimcheck.model.letters import MAX_DETAIL_CHARS
from claimcheck.model.states import Reason
from claimcheck.model.text import plain
from claimcheck.model.throttling import retry_after

MAX_CRASHES = 3


class Ending(StrEnum):
    """Each is also a log field's value and, capitalized, a metric."""

    DONE = "done"
    SKIPPED = "skipped"
    DEAD = "dead"
    FAILED = "retry"
    LETTER_UNSENT = "unsent"
    AWAITING_TAG = "waiting"
    DEFERRED = "deferred"
    HELD = "held"  # it ran out of turn, and the newest version cannot be reopened yet
    # These record nothing in the ledger.
    DUPLICATE = "duplicate"
    IGNORED = "ignored"
    BLOCKED = "blocked"  # an upstream is not done, and will announce it when it is
    QUEUED = "queued"  # behind an older version, which will wake it
    UNANNOUNCED = "unannounced"
    RELAYED = "relayed"  # its wait goes on, and a fresh check has taken its place
    BUSY = "busy"
    FENCED = "fenced"
    ERROR = "error"


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    reason: Reason | None = None
    detail: str | None = None
    result: str | None = None
    integrity: str | None = None
    code_version: str | None = None
    outputs: dict[str, str] | None = None
    manifest: str | None = None  # in their place, if they are too many for a row
    paused: bool = False  # the handler raised `Later`, if only beside a longer wait
    note: str | None = None
    turn: RateSlot | None = None  # of a claim that has yet to get its start from the rate
    started: bool = False  # the handler was called
    retry_after: float | None = None  # None acknowledges the check
    error: BaseException | None = None  # its text is for the log alone, and only on request


def dead(reason: Reason, detail: str) -> Outcome:
    return Outcome(Ending.DEAD, reason, readable(detail))


def readable(detail: str) -> str:
    return plain(detail.strip()[:MAX_DETAIL_CHARS]) or "no cause was given"


def backoff(config: ConsumerConfig, failures: int) -> float:
    """Jitter only lengthens a wait, so the retries always outlast the outage they promise to."""
    wait = min(config.retry_max_seconds, config.retry_base_seconds << min(failures - 1, 30))
    return wait * random.uniform(1, 1.2)


def after_failure(config: ConsumerConfig, failures: int, error: BaseException) -> Outcome:
    detail = describe(error)
    if failures >= config.max_attempts:
        last = dead(Reason.RETRIES_EXHAUSTED, f"failed {failures} times, last with {detail}")
        return replace(last, error=error)
    wait = backoff(config, failures)
    return Outcome(Ending.FAILED, Reason.FAILED, detail, retry_after=wait, error=error)


def deferral(
    config: ConsumerConfig, row: Row, seconds: float, reason: Reason, detail: str
) -> Outcome:
    """The last wait is cut to what is left, so the handler has one more look before the end."""
    if (left := config.max_wait_days * 86_400 - row.run.waited) < 1:
        return dead(Reason.WAIT_EXPIRED, f"it waited for {config.max_wait_days:g} days: {detail}")
    return Outcome(Ending.DEFERRED, reason, detail, retry_after=min(seconds, left))


def after_throttling(config: ConsumerConfig, row: Row, error: BaseException) -> Outcome:
    """It backs off as for a failure, unless the service has asked for longer."""
    wait = max(backoff(config, row.run.throttles + 1), retry_after(error))
    return replace(deferral(config, row, wait, Reason.THROTTLED, describe(error)), error=error)


def without_type(config: ConsumerConfig, age: float) -> Outcome:
    left = config.tag_wait_seconds - age
    if left <= 0:
        waited = config.tag_wait_seconds
        return dead(Reason.UNTAGGED, f"no claim-type tag or metadata {waited} s after the upload")
    # A late tag usually follows within seconds, so look often at first.
    wait = min(TAG_POLL_SECONDS, max(2, age / 2), left)
    return Outcome(
        Ending.AWAITING_TAG, Reason.UNTAGGED, "waiting for a claim-type tag", retry_after=wait
    )


def busy(config: ConsumerConfig, row: Row, until: float, receives: int, now: float) -> Outcome:
    wait = max(1, until - now)
    if config.lease_seconds and row.lease:
        # That lease may be renewed for hours, and each look uses up one of this check's receives.
        wait = max(wait, min(MAX_BUSY_WAIT_SECONDS, config.lease_seconds << min(receives - 1, 30)))
    return Outcome(Ending.BUSY, retry_after=wait)


def known_beforehand(row: Row) -> Outcome | None:
    """The outcome of a leased row whose handler must not run again."""
    if isinstance(row.phase, Dying):
        return dead(Reason(row.phase.reason), str(row.phase.detail))
    if (crashes := row.run.open_leases - 1) >= MAX_CRASHES:
        return dead(
            Reason.CRASHED,
            f"{crashes} invocations in a row ended with no outcome: "
            "timed out, out of memory or killed",
        )
    return None


def event_for(
    outcome: Outcome, leased: Row, token: str, now: float, in_turn: bool = False
) -> events.Verdict:
    """How to record an attempt's outcome."""
    if outcome.ending == Ending.DONE:
        listed = None if outcome.outputs is None else json.dumps(outcome.outputs)
        return events.Succeed(
            token,
            outcome.result,
            outcome.integrity,
            listed,
            in_turn,
            outcome.code_version,
            outcome.manifest,
        )
    if outcome.ending == Ending.SKIPPED:
        return events.Decline(token, outcome.reason, outcome.detail, in_turn)
    assert outcome.reason
    if outcome.ending == Ending.DEAD:
        return events.Doom(token, outcome.reason, outcome.detail, in_turn)
    until = now + (outcome.retry_after or 0)
    if outcome.ending == Ending.DEFERRED:
        pause = _pause(outcome, leased) if outcome.paused else None
        return events.Defer(
            token, outcome.reason, outcome.detail, until, outcome.started, pause, outcome.turn
        )
    # A failure holds the row until it is due, so that duplicates cannot spend the attempts.
    held_until = until if outcome.ending == Ending.FAILED else 0
    return events.Retry(
        token, outcome.reason, outcome.detail, held_until, outcome.started, outcome.turn
    )


def _pause(outcome: Outcome, leased: Row) -> events.Pause:
    written = json.dumps(UNLISTED if outcome.outputs is None else outcome.outputs)
    return events.Pause(
        outcome.note, written, leased.run.wakes, leased.run.answers, outcome.manifest
    )
