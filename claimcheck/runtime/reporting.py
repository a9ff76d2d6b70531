"""What a delivery tells: log lines, metrics and events. They hold identifiers, never contents."""

import hashlib
import json
import traceback
from dataclasses import dataclass

from aws_lambda_powertools import Logger
from aws_lambda_powertools.metrics import EphemeralMetrics, MetricUnit

from claimcheck.model.checks import Check
from claimcheck.model.config import (
    CLAIM_DEAD,
    CLAIM_DONE,
    EVENT_SOURCE,
    METRIC_NAMESPACE,
    Client,
    ConsumerConfig,
)
from claimcheck.model.errors import NotAnnounced
from claimcheck.model.rows import Row, State
from claimcheck.runtime.outcomes import Ending, Outcome

_TROUBLE = {
    Ending.LETTER_UNSENT: "error",
    Ending.UNANNOUNCED: "error",
    Ending.DEAD: "error",
    Ending.ERROR: "error",
    Ending.FAILED: "warning",
    Ending.FENCED: "warning",
}


def count(service: str, **values: int) -> None:
    metrics = EphemeralMetrics(namespace=METRIC_NAMESPACE, service=service)
    for name, value in values.items():
        metrics.add_metric(name, MetricUnit.Count, value)
    metrics.flush_metrics()


class Telemetry:
    def __init__(self, config: ConsumerConfig) -> None:
        self._config = config
        self._logger = Logger(service=config.service)

    def note(self, message: str, check: Check | None, level: str = "info", **more: object) -> None:
        identity = {"key": check.key, "version_id": check.version_id} if check else {}
        getattr(self._logger, level)(
            message, extra={"consumer": self._config.name, **identity, **more}
        )

    def finished(self, check: Check | None, outcome: Outcome, **more: object) -> None:
        if outcome.error and self._config.log_exception_text:
            more["exception_text"] = "".join(traceback.format_exception(outcome.error))[-8000:]
        self.note(
            "delivery ended",
            check,
            _TROUBLE.get(outcome.ending, "info"),
            outcome=outcome.ending,
            reason=outcome.reason,
            detail=outcome.detail,
            integrity=outcome.integrity,
            retry_after=outcome.retry_after and round(outcome.retry_after, 1),
            **more,
        )
        # These share the alarm of a ledger that is out of reach.
        unsent = outcome.ending in (Ending.LETTER_UNSENT, Ending.UNANNOUNCED)
        ending = Ending.ERROR if unsent else outcome.ending
        count(self._config.service, **{ending.title(): 1})


@dataclass(frozen=True)
class Announcer:
    """An event's id comes from the row, so that every repeat of one outcome has the same."""

    events: Client
    config: ConsumerConfig

    def done(self, check: Check, row: Row) -> None:
        occasion = list(filter(None, [row.commits, row.first_commit_at]))
        self._put(check, State.DONE, None, row.commits, occasion)

    def dead(self, check: Check, leased: Row, reason: str) -> None:
        occasion = [leased.deaths, leased.reopened_at, reason]
        self._put(check, State.DEAD, reason, leased.commits, occasion)

    def _put(
        self, check: Check, state: State, reason: str | None, commit: int, occasion: object
    ) -> None:
        config, kind = self.config, CLAIM_DEAD if reason else CLAIM_DONE
        if not config.announce:
            return
        # No result and no tag: the bus is not private.
        subject = {"app": config.app, "stage": config.stage, "consumer": config.name}
        subject |= {"bucket": check.bucket, "key": check.key, "version_id": check.version_id}
        id = hashlib.sha256(json.dumps([subject, state, occasion]).encode()).hexdigest()[:32]
        outcome = {"size": check.size, "state": state, "reason": reason, "commit": commit}
        detail = json.dumps({"id": id, **subject, **outcome})
        reply = self.events.put_events(
            Entries=[{"Source": EVENT_SOURCE, "DetailType": kind, "Detail": detail}]
        )
        if reply.get("FailedEntryCount"):  # which comes with HTTP 200
            raise NotAnnounced(f"EventBridge answered {reply['Entries'][0].get('ErrorCode')}")
