"""The lines of a stage's log groups, merged by time, each with the claim that it is about."""

import heapq
import json
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

from botocore.exceptions import ClientError

from claimcheck.model.config import Client
from claimcheck.model.errors import aws_code
from claimcheck.model.text import Notify
from claimcheck.stage.deployment import Deployment

Event = dict[str, Any]
POLL_SECONDS = 2
_LATE_SECONDS = 120  # a line can reach CloudWatch after newer ones
_INVOCATION_SECONDS = 960  # the longest Lambda invocation, with time for its report
_STARTED, _ENDED = "handler started", "delivery ended"
_START, _END, _REPORT = "START RequestId:", "END RequestId:", "REPORT RequestId:"
_ROUTINE_FIELDS = ("location", "timestamp", "service", "xray_trace_id")


@dataclass(frozen=True)
class LogSource:
    name: str
    group: str
    one_claim_at_a_time: bool  # Whether each stream handles one claim at a time, as on Lambda.


@dataclass(frozen=True)
class Line:
    id: tuple[str, str, str]
    time: float
    consumer: str
    key: str | None
    version_id: str | None
    level: str | None
    message: str
    fields: dict[str, Any]


def sources(deployment: Deployment, consumer: str | None) -> list[LogSource]:
    chosen = [] if consumer == "sweep" else deployment.select(consumer)
    found = [LogSource(x.name, x.log_group, bool(x.function)) for x in chosen]
    if consumer in (None, "sweep"):
        group = deployment.operations.sweep_log_group
        found.append(LogSource("sweep", group, one_claim_at_a_time=False))
    return found


class LogReader:
    def __init__(self, logs: Client, sources: list[LogSource], key: str | None, notify: Notify):
        self._logs = logs
        self._sources = sources
        self._key = key
        self._notify = notify
        self._missing: set[str] = set()

    def read(self, since: float) -> Iterator[Line]:
        groups = [self._of_source(source, since) for source in self._sources]
        return heapq.merge(*groups, key=lambda line: line.time)

    def follow(self, since: float) -> Iterator[Line]:
        seen: set[tuple[str, str, str]] = set()
        while True:
            next_since, recent = max(since, time.time() - _LATE_SECONDS), set()
            for line in self.read(since):
                if line.time >= next_since - 1:
                    recent.add(line.id)
                if line.id not in seen:
                    yield line
            since, seen = next_since, recent
            time.sleep(POLL_SECONDS)

    def _of_source(self, source: LogSource, since: float) -> Iterable[Line]:
        if self._key is None:
            return _lines(source, self._events(source, since))
        events = self._naming_key(source, since, self._key)
        lines = (x for x in _lines(source, events) if x.key == self._key and x.time >= since)
        return sorted(lines, key=lambda line: line.time) if source.one_claim_at_a_time else lines

    def _naming_key(self, source: LogSource, since: float, key: str) -> Iterator[Event]:
        """Yields the events that name the key, and what was printed during each of its runs.

        A run may have begun before `since`.
        """
        if not source.one_claim_at_a_time:
            yield from self._events(source, since, filterPattern=_pattern(key))
            return
        seen = set()
        for found in self._events(source, since - _INVOCATION_SECONDS, filterPattern=_pattern(key)):
            fields = _fields(found)
            if fields.get("key") == key:
                for event in self._run(source, found) if _says(fields, _STARTED) else [found]:
                    if (id := (event["logStreamName"], event["eventId"])) not in seen:
                        seen.add(id)
                        yield event

    def _run(self, source: LogSource, started: Event) -> Iterator[Event]:
        """Yields a run's events, up to its outcome or, after a crash, the invocation's end."""
        yield started
        events = self._events(
            source,
            started["timestamp"] / 1000,
            endTime=started["timestamp"] + _INVOCATION_SECONDS * 1000,
            logStreamNames=[started["logStreamName"]],
        )
        after = dropwhile(lambda event: event["eventId"] != started["eventId"], events)
        next(after, None)
        for event in after:
            fields = _fields(event)
            if _says(fields, _STARTED):
                return
            yield event
            if _says(fields, _ENDED) or event["message"].startswith((_REPORT, _START)):
                return

    def _events(self, source: LogSource, since: float, **more: Any) -> Iterator[Event]:
        pages = self._logs.get_paginator("filter_log_events").paginate(
            logGroupName=source.group, startTime=max(0, round(since * 1000)), **more
        )
        try:
            for page in pages:
                yield from page["events"]
        except ClientError as error:
            if aws_code(error) != "ResourceNotFoundException":
                raise
            if source.group not in self._missing:
                self._missing.add(source.group)
                self._notify(f"The log group of {source.name} does not exist: {source.group}")


def _pattern(key: str) -> str:
    """Returns a filter pattern that narrows the search to events that may name the key.

    The pattern is the key's longest part that neither JSON nor a filter treats specially.
    """
    part = max(re.findall(r"[A-Za-z0-9_./=-]+", key), key=len, default="key")
    return f'"{part[-200:]}"'


def _fields(event: Event) -> dict[str, Any]:
    try:
        parsed = json.loads(event["message"])
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _says(fields: dict[str, Any], message: str) -> bool:
    return fields.get("message") == message and "consumer" in fields


def _lines(source: LogSource, events: Iterable[Event]) -> Iterator[Line]:
    running: dict[str, tuple[Any, Any]] = {}  # the key and version running in each stream
    for event in events:
        stream, text, fields = event["logStreamName"], event["message"].rstrip(), _fields(event)
        named = fields.get("key"), fields.get("version_id")
        if source.one_claim_at_a_time and _says(fields, _STARTED):
            running[stream] = named
        key, version_id = running.get(stream, named)
        crashed = stream in running or "Status: " in text
        if _says(fields, _ENDED) or text.startswith((_REPORT, _START)):
            running.pop(stream, None)
        is_routine = text.startswith((_START, _END)) or (text.startswith(_REPORT) and not crashed)
        if is_routine or "_aws" in fields:  # a line with `_aws` is a metric
            continue
        level, rest = None, {}
        if "message" in fields:
            message, level = fields.pop("message"), fields.pop("level", None)
            text = message if isinstance(message, str) else json.dumps(message, ensure_ascii=False)
            shown = {"consumer": source.name, "key": key, "version_id": version_id}
            rest = {
                name: value
                for name, value in fields.items()
                if name not in _ROUTINE_FIELDS and value not in (None, shown.get(name))
            }
        id = (source.group, stream, event["eventId"])
        yield Line(id, event["timestamp"] / 1000, source.name, key, version_id, level, text, rest)
