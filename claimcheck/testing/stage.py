"""A whole stage in memory: the real loop, ledger and sweep, on stand-ins and a clock that jumps."""

import functools
import heapq
import itertools
import json
import logging
import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from graphlib import CycleError, TopologicalSorter
from types import SimpleNamespace
from typing import Any, Literal, Unpack, cast
from unittest import mock

from claimcheck import client
from claimcheck.cdk.options import ConsumerOptions, OptionKeywords
from claimcheck.cdk.settings import SettingKeywords, StageSettings
from claimcheck.cdk.validation import build, one_of, require
from claimcheck.model.checks import Check, record_of
from claimcheck.model.config import (
    CLAIM_DONE,
    ConsumerConfig,
    OperationsConfig,
    parameter_path,
)
from claimcheck.model.errors import SettingsError, UsageError
from claimcheck.producer import Producer
from claimcheck.runtime.attempt import Setup
from claimcheck.runtime.claim import Handler
from claimcheck.runtime.delivery import Delivery
from claimcheck.runtime.entry import handler_in
from claimcheck.runtime.outcomes import Outcome
from claimcheck.runtime.reporting import Telemetry
from claimcheck.s3.clients import Clients
from claimcheck.s3.files import Source
from claimcheck.s3.uploads import Upload
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.status import Status
from claimcheck.sweep.rounds import run_here
from claimcheck.testing.bucket import BucketView
from claimcheck.testing.own_calls import answered_by
from claimcheck.testing.stand_ins.dynamodb import DynamoDB
from claimcheck.testing.stand_ins.s3 import REAL_ID_LENGTH, S3
from claimcheck.testing.stand_ins.services import SSM, EventBridge, pages
from claimcheck.testing.stand_ins.sqs import SQS, Message

_BUCKET, _DAY = "payloads", 86_400
_COPIES = {"once": 1, "twice": 2, "never": 0}


@dataclass(frozen=True)
class Failure:
    """One attempt that raised, with the exception itself."""

    consumer: str
    key: str
    version_id: str
    error: BaseException


class Stage(client.Stage):
    """A whole stage in memory, for tests. It takes the settings of `ClaimCheck`.

    Nothing runs until `settle` or `wait` is called.
    """

    # `reconcile` reports versions of any age, as `sweep` does, since a test has no backlog.
    _usual_age = 0

    def __init__(self, **settings: Unpack[SettingKeywords]) -> None:
        self.failures: list[Failure] = []
        # Counts `deliveries`, `calls` to AWS, `rows_read` and `versions_listed`.
        self.usage = Counter[str]()
        self._settings = chosen = build(StageSettings, settings, "a setting")
        self._clock = clock = _Clock()
        self._next_sweep = clock.now + _DAY
        self._s3 = S3(clock.time, id_length=REAL_ID_LENGTH)
        self._sqs, self._ssm = SQS(clock.time), SSM(clock.time)
        self._tables, self._bus = DynamoDB(), EventBridge(clock.time, self._sqs.send_message)
        self._s3.on_list = lambda count: self.usage.update(versions_listed=count)
        self._tables.on_read = lambda count: self.usage.update(rows_read=count)
        self._s3.on_event = self._send_event
        self._event_copies, self._event_delay = 1, 0.0
        self._sqs.on_send = self._sqs.on_hide = self._schedule
        # A heap: when, the consumer's rank, the order of sending, the consumer and the message.
        self._due: list[tuple[float, int, int, str, str]] = []
        self._sent = itertools.count()
        self._declared: dict[str, tuple[Handler, ConsumerOptions]] = {}  # as the user gave them
        self._options: dict[str, ConsumerOptions] = {}  # with what each step inherits
        self._setups: dict[str, Setup] = {}
        self._describe("storage", asdict(chosen.storage_config(_BUCKET, existing=False)))
        operations = OperationsConfig(
            dashboard_url="",
            sweep_function="",
            sweep_failed_alarm="",
            sweep_log_group="",
            sweep_machine="",
            delete_after_done_hours=chosen.delete_after_done_hours,
        )
        self._describe("operations", asdict(operations))
        self._lock = threading.RLock()
        self._uploading = self._connect(lambda: None)  # an upload is no cost of the stage's own
        with clock.in_charge():
            self._use(self._connect(lambda: self.usage.update(calls=1)))

    @property
    def now(self) -> datetime:
        """The time on the stage's clock. Handlers still see the real time."""
        return datetime.fromtimestamp(self._clock.now, UTC)

    @property
    def _is_on_an_existing_bucket(self) -> bool:
        return self._deployment.storage.existing_bucket

    def add_consumer(
        self, name: str, handler: Callable[..., Any], **options: Unpack[OptionKeywords]
    ) -> None:
        """Adds a `@consumer` handler, with the options of `ClaimCheck.add_consumer`."""
        run = handler_in(handler)
        with _about(name):
            chosen = build(ConsumerOptions, {"name": name, **options}, "an option")
            chosen.validate(self._settings, existing_bucket=self._is_on_an_existing_bucket)
            require(name not in self._declared, "its name", name, "unique")
            chosen.inheriting(self._options)  # refuses an upstream that has not been added
        self._deploy(self._declared | {name: (run, chosen)})

    def redeploy(
        self,
        name: str,
        handler: Callable[..., Any] | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        """Changes a consumer's handler or the given options, and keeps its other options.

        As in a deploy, its queues and its ledger stay, and later steps inherit what it now covers.
        """
        with _about(name):
            require(name in self._declared, "its name", name, one_of(name, self._declared))
            run, before = self._declared[name]
            chosen = build(ConsumerOptions, vars(before) | dict(options), "an option")
            chosen.validate(self._settings, existing_bucket=self._is_on_an_existing_bucket)
        self._deploy(self._declared | {name: (handler_in(handler) if handler else run, chosen)})

    def upload(
        self,
        source: Source,
        *,
        key: str | None = None,
        id: str | None = None,
        type: str | None = None,
        tags: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
        if_absent: bool = False,
        event: Literal["once", "twice", "never"] = "once",
        delay: float = 0,
    ) -> Upload:
        """Uploads as `Producer.upload` does, or to any `key`.

        `event` says how often S3's event is delivered, and `delay` how many seconds late.
        """
        if key is not None and id is not None:
            raise UsageError("give a key or an id, not both")
        with self._sending(event, delay), self._asking():
            uploader = _Uploader._on(self._uploading)
            uploader.key = key
            return uploader.upload(
                source, type=type, id=id or key, tags=tags, metadata=metadata, if_absent=if_absent
            )

    def delete(
        self,
        key: str,
        version_id: str | None = None,
        event: Literal["once", "twice", "never"] = "once",
    ) -> str | None:
        """Deletes as S3 does, and returns the id of the new delete marker, if there is one.

        With `version_id`, that version or marker goes for good. Otherwise the key gets a delete
        marker. Only a mirror or a folder receives S3's `event` about a deletion.
        """
        with self._sending(event), self._lock:
            version = {"VersionId": version_id} if version_id else {}
            return self._s3.delete_object(Bucket=_BUCKET, Key=key, **version).get("VersionId")

    def settle(self, seconds: float | None = None) -> None:
        """Delivers checks until every queue is empty, moving the clock past each wait.

        With `seconds`, exactly that much time passes instead. The sweep runs once for each day that
        passes.
        """
        until = math.inf if seconds is None else self._clock.now + seconds
        with self._asking():
            while self._step(until):
                pass

    def wait(
        self, claim: str | Upload, *, timeout: float = 60, version_id: str | None = None
    ) -> list[Status]:
        until = self._clock.now + timeout
        with self._asking():
            while True:
                found = super().wait(claim, timeout=0, version_id=version_id)
                if all(each.settled for each in found) or not self._step(until):
                    return found

    def sweep(self, older_than: float = 0) -> dict[str, int]:
        """Sweeps everything now, which sends lost checks again. Returns what it would raise its
        alarm for: each consumer's count of unfinished versions."""
        return self._sweep(older_than=older_than, everything=True)

    def _sweep(self, **options: object) -> dict[str, int]:
        with self._asking():
            logger = cast(Any, mock.Mock(logging.Logger))
            return run_here(self._deployment, logger, **options).unfinished

    @contextmanager
    def _sending(self, event: str, delay: float = 0) -> Iterator[None]:
        """Sets how many copies of S3's events are sent, and how late, until the block ends."""
        self._event_copies, self._event_delay = _copies(event), delay
        try:
            yield
        finally:
            self._event_copies, self._event_delay = 1, 0

    def _send_event(self, event: dict[str, Any]) -> None:
        """Sends an S3 event to each queue whose consumer's rule would match it."""
        detail, is_upload = event["detail"], event["detail-type"] == "Object Created"
        for config in [each.config for each in self._setups.values()] * self._event_copies:
            hears_it = (is_upload or config.follows_content) and not config.after
            is_under = detail["object"]["key"].startswith(config.prefix)
            if hears_it and is_under and detail["bucket"]["name"] == _BUCKET:
                message = self._sqs.send_message(config.queue_url, json.dumps(event))["MessageId"]
                self._sqs.change_message_visibility(config.queue_url, message, self._event_delay)

    def _step(self, until: float) -> bool:
        """Runs the next delivery or sweep that is due by `until`. Returns False if none is."""
        clock, (due, name, message_id) = self._clock, self._next_due()
        if (soonest := min(due, until)) == math.inf:
            return False
        clock.now = max(clock.now, min(soonest, self._next_sweep))
        if clock.now >= self._next_sweep:
            self._next_sweep += _DAY
            self._expire()
            self._sweep()
        elif due <= until:
            self._deliver(self._setups[name], self._options[name], message_id)
        else:
            return False
        return True

    def _schedule(self, url: str, message: Message) -> None:
        """Notes when a check can next be received, so that no step searches the queues."""
        for rank, (name, setup) in enumerate(self._setups.items()):
            if url == setup.config.queue_url:
                heapq.heappush(
                    self._due, (message.visible_at, rank, next(self._sent), name, message.id)
                )

    def _next_due(self) -> tuple[float, str, str]:
        """When the next check can be received, by which consumer, and its message's id."""
        while self._due:
            when, _, _, name, id = self._due[0]
            message = self._sqs.queues[self._setups[name].config.queue_url].get(id)
            if message and message.visible_at == when:
                return when, name, id
            heapq.heappop(self._due)  # that check has been deleted or hidden since
        return math.inf, "", ""

    def _expire(self) -> None:
        settings, queues = self._settings, self._sqs.queues
        for url, queue in list(queues.items()):
            is_dlq = url.endswith("/dlq")
            days = settings.dlq_retention_days if is_dlq else settings.queue_retention_days
            queues[url] = {
                k: x for k, x in queue.items() if self._clock.now < x.sent_at + days * _DAY
            }

    def _deliver(self, setup: Setup, options: ConsumerOptions, message_id: str) -> None:
        url = setup.config.queue_url
        reply = self._sqs.receive_message(
            url, options.visibility_seconds, only=message_id, MessageAttributeNames=["All"]
        )
        for message in reply.get("Messages", []):
            record = record_of(message, f"arn:aws:sqs:us-east-1:123456789012:{options.name}")
            environment = options.environment
            self.usage["deliveries"] += 1
            with (
                mock.patch.dict(os.environ, environment) if environment else nullcontext(),
                answered_by(BucketView(self._s3, _BUCKET, options.prefix, self._lock)),
            ):
                if Delivery(setup, record, self._clock.now + options.timeout_seconds).run():
                    self._sqs.delete_message(url, message["ReceiptHandle"])
        self._clock.sleep(0.001)  # so that what comes later is dated later

    def _deploy(self, declared: dict[str, tuple[Handler, ConsumerOptions]]) -> None:
        """Makes the stage match these consumers. If any is refused, nothing changes."""
        options: dict[str, ConsumerOptions] = {}
        for name in _upstreams_first({name: each for name, (_, each) in declared.items()}):
            with _about(name):
                options[name] = declared[name][1].inheriting(options)
        for name, before in self._options.items():
            if before.unit != options[name].unit:  # a new unit gets a new ledger
                self._tables.drop(name)
        self._declared, self._options = declared, options
        # A deploy comes after whatever was uploaded before it.
        self._clock.now = math.ceil(self._clock.now + 1)
        self._bus.rules.clear()
        for name, chosen in options.items():
            self._setups[name] = self._provision(declared[name][0], chosen)
        self._deployment.refresh()

    def _provision(self, handler: Handler, chosen: ConsumerOptions) -> Setup:
        """Does for one consumer what its construct would. Its upstreams are already in place."""
        settings, name, clock = self._settings, chosen.name, self._clock
        above = [self._setups[each].config for each in dict.fromkeys(chosen.after)]
        places = {"queue_url": f"{name}/queue", "dlq_url": f"{name}/dlq", "table": name}
        storage, coverage = self._deployment.storage, chosen.coverage(above)
        config = replace(
            chosen.placed(chosen.config(settings, storage, **places), above),
            output_bucket=f"{name}-outputs" if chosen.output else None,
            announce=chosen.announce or any(name in x.after for x in self._options.values()),
        )
        self._tables.made_at.setdefault(name, clock.now)
        self._sqs.redrive[config.queue_url] = config.dlq_url, chosen.max_receives(settings)
        if above:
            pattern = {"detail-type": [CLAIM_DONE], "detail": {"consumer": list(chosen.after)}}
            self._bus.rules.append((pattern, config.queue_url))
        dated = coverage | {"after": sorted(chosen.after)} | chosen.unit.coverage
        since = self._describe(f"coverage/{name}", dated)
        unused = {"function": None, "log_group": name, "poller": None}
        concurrency = {"max_concurrency": chosen.unusual_concurrency}
        self._describe(f"consumers/{name}", asdict(config) | unused | concurrency)
        clients = Clients(*map(self._deployment.client, ("s3", "sqs", "dynamodb", "events")))
        telemetry = _Recorder(config, self.failures)
        setup = Setup(handler, config, clients, telemetry, clock.time, clock.sleep, lambda: since)
        return replace(setup, code_version=config.code_version)

    def _describe(self, part: str, value: object) -> float:
        """Writes a parameter only if it has changed, as CloudFormation does. Returns its date."""
        name = f"{parameter_path(self._settings.name, self._settings.stage)}/{part}"
        if self._ssm.parameters.get(name) != (text := json.dumps(value)):
            self._ssm.put_parameter(name, text, Overwrite=True)
        return float(self._ssm.get_parameter(name)["Parameter"]["LastModifiedDate"].timestamp())

    def _connect(self, on_call: Callable[[], None]) -> Deployment:
        """A deployment whose clients reach the stand-ins."""
        settings = self._settings
        deployment = Deployment(settings.name, settings.stage, cast(Any, None), paths=False)
        vars(deployment)["idle"] = self.settle  # in memory, a wait has to run the stage
        services = {"s3": self._s3, "sqs": self._sqs, "ssm": self._ssm, "dynamodb": self._tables}
        for name, service in (services | {"events": self._bus}).items():
            deployment._clients[name] = _Client(service, self._lock, on_call)
        return deployment

    @contextmanager
    def _asking(self) -> Iterator[None]:
        with self._clock.in_charge(), super()._asking():
            yield


def _copies(event: str) -> int:
    if event not in _COPIES:
        raise UsageError(f"event is {event!r}, but must be one of: {', '.join(_COPIES)}")
    return _COPIES[event]


def _upstreams_first(options: Mapping[str, ConsumerOptions]) -> list[str]:
    """Sorts the consumers so that each comes after its upstreams.

    The order of adding is not enough: a redeploy may put a step after a consumer added later.
    """
    graph = {name: [x for x in each.upstreams if x in options] for name, each in options.items()}
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        raise SettingsError(f"after would make a cycle: {' -> '.join(error.args[1])}") from None


@contextmanager
def _about(consumer: str) -> Iterator[None]:
    """Names the consumer in a refusal of its options."""
    try:
        yield
    except SettingsError as error:
        raise SettingsError(f"consumer {consumer!r}: {error}") from None


@functools.lru_cache(maxsize=1)
def _our_modules(loaded: tuple[str, ...]) -> list[str]:
    """Names the library's other modules. Every call on a stage needs them, and thousands of modules
    may be loaded, so the search is repeated only when an import has changed `loaded`."""
    return [x for x in loaded if x.startswith("claimcheck.") and x != __name__]


class _Clock:
    """Stands in for the module `time`, in the library's modules alone."""

    def __init__(self) -> None:
        self.now = float(int(time.time()))

    def time(self) -> float:
        return self.now

    monotonic = time

    def sleep(self, seconds: float) -> None:
        self.now += seconds

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        with ExitStack() as patches:
            for name in _our_modules(tuple(sys.modules)):
                module = sys.modules.get(name)
                if module and vars(module).get("time") is time:
                    patches.callback(setattr, module, "time", time)
                    vars(module)["time"] = self
            yield


class _Client:
    """A stand-in, with the parts of a botocore client that the library uses."""

    meta = SimpleNamespace(region_name="us-east-1", config=SimpleNamespace(read_timeout=60))

    def __init__(self, service: object, lock: threading.RLock, on_call: Callable[[], None]) -> None:
        self._service, self._lock, self._on_call = service, lock, on_call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operation = getattr(self._service, name)

        def call(**request: Any) -> Any:
            with self._lock:
                self._on_call()
                return operation(**request)

        return call

    def get_paginator(self, name: str) -> SimpleNamespace:
        return pages(getattr(self, name))


class _Recorder(Telemetry):
    def __init__(self, config: ConsumerConfig, failures: list[Failure]) -> None:
        self._config, self._failures = config, failures

    def note(self, message: str, check: Check | None, level: str = "info", **more: object) -> None:
        pass

    def finished(self, check: Check | None, outcome: Outcome, **more: object) -> None:
        if check and outcome.error:
            self._failures.append(Failure(self._config.name, *check.identity, outcome.error))


class _Uploader(Producer):
    key: str | None = None

    def _key(self, source: Source, id: str | None) -> str:
        return self.key or super()._key(source, id)
