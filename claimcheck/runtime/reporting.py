"""What a delivery tells: logs, metrics, traces and events. They hold identifiers, not contents."""

import hashlib
import json
import os
import socket
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass

from aws_lambda_powertools import Logger
from aws_lambda_powertools.metrics import EphemeralMetrics, MetricUnit

from claimcheck.ledger.row import Row
from claimcheck.model.checks import Check
from claimcheck.model.config import (
    CLAIM_DEAD,
    CLAIM_DONE,
    EVENT_SOURCE,
    LATENCY_METRIC,
    METRIC_NAMESPACE,
    Client,
    ConsumerConfig,
)
from claimcheck.model.errors import NotAnnounced
from claimcheck.model.states import State
from claimcheck.runtime.outcomes import Ending, Outcome

_TROUBLE = {
    Ending.LETTER_UNSENT: "error",
    Ending.UNANNOUNCED: "error",
    Ending.DEAD: "error",
    Ending.ERROR: "error",
    Ending.FAILED: "warning",
    Ending.FENCED: "warning",
}


def count(service: str, latency: float | None = None, **values: int) -> None:
    metrics = EphemeralMetrics(namespace=METRIC_NAMESPACE, service=service)
    if latency is not None:
        metrics.add_metric(LATENCY_METRIC, MetricUnit.Seconds, latency)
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
        latency = more.get("upload_to_commit")
        seconds = latency if isinstance(latency, float) else None
        stalled = {"Stalled": 1} if "stalled_for" in more else {}
        count(self._config.service, seconds, **{ending.title(): 1}, **stalled)


class Span:
    """One delivery, as a subsegment of Lambda's trace. It is sent at the start too, so that a
    handler that is killed can be found. The X-Ray SDK would record exceptions' text."""

    def __init__(self, config: ConsumerConfig, check: Check) -> None:
        # A key may name a person, and X-Ray can neither delete a trace nor limit who reads one.
        claim = hashlib.sha256(check.key.encode()).hexdigest()
        self._labels = {"claim": claim, "version_id": check.version_id, "consumer": config.name}
        self._start = {"name": config.name, "id": os.urandom(8).hex(), "start_time": time.time()}
        self._send(in_progress=True, annotations=self._labels)

    def end(self, ending: Ending) -> None:
        labels = self._labels | {"outcome": ending}
        self._send(end_time=time.time(), fault=ending in _TROUBLE, annotations=labels)

    def _send(self, **more: object) -> None:
        with suppress(Exception):  # no trace is worth a delivery
            trace = dict(x.partition("=")[::2] for x in os.environ["_X_AMZN_TRACE_ID"].split(";"))
            if trace["Sampled"] != "1":
                return
            place = {"type": "subsegment", "trace_id": trace["Root"], "parent_id": trace["Parent"]}
            lines = {"format": "json", "version": 1}, self._start | place | more
            host, port = os.environ["AWS_XRAY_DAEMON_ADDRESS"].split(":")
            with socket.socket(type=socket.SOCK_DGRAM) as daemon:
                daemon.setblocking(False)
                daemon.sendto("\n".join(map(json.dumps, lines)).encode(), (host, int(port)))


@dataclass(frozen=True)
class Announcer:
    """An event's id comes from the row, so that every repeat of one outcome has the same."""

    events: Client
    config: ConsumerConfig

    def done(self, check: Check, row: Row) -> None:
        occasion = list(filter(None, [row.commits, row.commit and row.commit.first_at]))
        self._put(check, row, State.DONE, None, occasion)

    def dead(self, check: Check, leased: Row, reason: str) -> None:
        occasion = [leased.deaths, float(leased.reopened_at) or 0, reason]
        self._put(check, leased, State.DEAD, reason, occasion)

    def _put(
        self, check: Check, row: Row, state: State, reason: str | None, occasion: object
    ) -> None:
        config, kind = self.config, CLAIM_DEAD if reason else CLAIM_DONE
        if not config.announce:
            return
        # No result and no tag: the bus is not private.
        subject = {"app": config.app, "stage": config.stage, "consumer": config.name}
        subject |= {"bucket": check.bucket, "key": check.key, "version_id": check.version_id}
        id = hashlib.sha256(json.dumps([subject, state, occasion]).encode()).hexdigest()[:32]
        outcome = {"size": check.size, "state": state, "reason": reason, "commit": row.commits}
        if content := row.content:  # not part of the id, since an identical upload changes it
            outcome |= {"version_id": content.version_id or None, "size": content.size}
            outcome["deleted"] = content.deleted
        detail = json.dumps({"id": id, **subject, **outcome})
        reply = self.events.put_events(
            Entries=[{"Source": EVENT_SOURCE, "DetailType": kind, "Detail": detail}]
        )
        if reply.get("FailedEntryCount"):  # which comes with HTTP 200
            raise NotAnnounced(f"EventBridge answered {reply['Entries'][0].get('ErrorCode')}")
