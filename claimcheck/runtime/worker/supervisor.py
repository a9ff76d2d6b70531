"""Taking checks from a queue, handing each to an idle child, and watching over its lease."""

import math
import queue
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from enum import StrEnum
from typing import Any, TypeVar

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.ledger import events
from claimcheck.ledger.events import Returned
from claimcheck.ledger.row import Row
from claimcheck.ledger.table import Ledger
from claimcheck.model.checks import CHECK_ATTRIBUTES, Check, record_of
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.errors import ClaimCheckError, Unprocessable, describe
from claimcheck.runtime.envelope import Envelope
from claimcheck.runtime.reporting import Telemetry
from claimcheck.runtime.worker.child import LEASED, Child, Program
from claimcheck.s3.clients import Clients

_TICK_SECONDS = 0.1


class Stop(StrEnum):
    DIED = "the handler's process died"
    TIMED_OUT = "the handler was stopped at its timeout"
    LEASE_LAPSED = "the handler was stopped, as its lease could not be renewed"
    LEASE_TAKEN = "the handler was stopped, as its lease had been taken from it"
    SHUT_DOWN = "the handler was stopped by a shutdown"


def visibility_for(lease_seconds: int) -> int:
    """A little longer, or a check would come back just in time to find its own lease."""
    return lease_seconds + 1


class Job:
    def __init__(
        self,
        config: ConsumerConfig,
        clients: Clients,
        telemetry: Telemetry,
        record: dict[str, Any],
    ) -> None:
        assert config.lease_seconds
        self._config = config
        self._lease_seconds = config.lease_seconds
        self._envelope = Envelope(clients.sqs, config, record)
        self._ledger = Ledger(clients.dynamodb, config)
        self._telemetry = telemetry
        self._record = record
        self.receipt = record["receiptHandle"]
        self._token = secrets.token_hex(16)
        self._leased = False
        self._check: Check | None = None
        with suppress(Unprocessable):  # the child sends its letter
            self._check = Check.read(record["body"], config)
        self._row = self._check and Row(*self._check.identity)  # as it was last seen

    def run(self, child: Child, out_of_grace: Callable[[], bool]) -> bool:
        """Whether the check may be acknowledged."""
        try:
            ended = self._watch(child, out_of_grace)
        except (EOFError, OSError):
            ended = Stop.DIED
        if isinstance(ended, Stop):
            child.kill()
        try:
            if isinstance(ended, Stop):
                return self._after_stop(ended)
            if ended is not None:
                self._envelope.hide(ended)
        except (BotoCoreError, ClientError) as error:
            self._warn("the check will return when its visibility ends", error)
        return ended is None

    def hand_back(self) -> None:
        with suppress(BotoCoreError, ClientError):  # it then returns when its visibility ends
            self._envelope.hide(0)

    def _watch(self, child: Child, out_of_grace: Callable[[], bool]) -> Stop | float | None:
        """Returns why it was stopped, or when its check should return, or None to acknowledge."""
        renewed = time.time()
        deadline = renewed + self._config.timeout_seconds
        child.channel.send((self._record, deadline, self._token))
        while True:
            if child.channel.poll(_TICK_SECONDS):
                if (said := child.channel.recv()) != LEASED:
                    return None if said is None else float(said)
                self._leased = True
                continue
            now = time.time()
            if not child.alive:
                return Stop.DIED
            if now > deadline:
                return Stop.TIMED_OUT
            if out_of_grace():
                return Stop.SHUT_DOWN
            if now > renewed + self._lease_seconds:
                return Stop.LEASE_LAPSED
            if now > renewed + self._lease_seconds / 3:
                try:
                    if not self._renew(now):
                        return Stop.LEASE_TAKEN
                    renewed = now
                except (BotoCoreError, ClientError) as error:
                    self._warn("the lease could not be renewed", error)
                    time.sleep(min(1, self._lease_seconds / 20))

    def _renew(self, now: float) -> bool:
        if self._leased and self._row:
            renewal = events.Renew(self._token, now + self._lease_seconds)
            self._row, refused = self._ledger.apply(self._row, renewal)
            if refused and self._row.recorded_by != self._token:
                return False
        try:
            self._envelope.hide(visibility_for(self._lease_seconds))
        except (BotoCoreError, ClientError) as error:  # a rival then meets the lease, and waits
            self._warn("the check could not be kept hidden", error)
        return True

    def _after_stop(self, why: Stop) -> bool:
        """Whether the check may be acknowledged."""
        self._telemetry.note(why, self._check, "warning" if why == Stop.SHUT_DOWN else "error")
        if why == Stop.LEASE_LAPSED:
            return self._envelope.report_lost_lease(self._token)
        # Any other stop leaves the lease open, which counts as a crash, as it does on Lambda.
        if why == Stop.SHUT_DOWN:
            if self._row:
                self._ledger.apply(self._row, events.GiveBack(self._token, Returned.SHUT_DOWN))
            self._envelope.hide(0)
        return False

    def _warn(self, message: str, error: Exception) -> None:
        self._telemetry.note(message, self._check, "warning", detail=describe(error))


T = TypeVar("T")
POLL_SECONDS = 2  # short, since a shutdown waits for the poll in progress
FRESH_SECONDS = 5  # between reads of the stage's description: SSM allows an account 40 a second
_BATCH = 10


class Supervisor:
    """`receiving` is an SQS client whose timeout outlasts a poll; `clients` fit within a lease.

    `latest` reads the program as it is now deployed.
    """

    def __init__(
        self,
        program: Program,
        latest: Callable[[], Program],
        receiving: Any,
        clients: Callable[[int], Clients],
        telemetry: Telemetry,
    ) -> None:
        self._program = program
        self._latest = latest
        self._read_at = -math.inf
        self._reading = threading.Lock()
        self._receiving = receiving
        self._clients_within = clients
        self._clients = clients(self._config.lease_seconds or 0)
        self._telemetry = telemetry
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[str] = queue.SimpleQueue()  # receipts
        self._acknowledging = ThreadPoolExecutor(1)
        self._kill_at = math.inf
        self._failure: BaseException | None = None

    def stop(self, grace: float) -> None:
        """Safe in a signal handler. A second call can only shorten the wait."""
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def run(self, concurrency: int) -> None:
        """Raises, before it takes any check, if the handler cannot be imported."""
        children = [Child(self._program) for _ in range(concurrency)]
        try:
            for child in children:
                child.wait_until_ready()
                self._idle.put(child)
            # The first call shows a missing permission, which no retry would cure.
            arn = self._receiving.get_queue_attributes(
                QueueUrl=self._config.queue_url, AttributeNames=["QueueArn"]
            )["Attributes"]["QueueArn"]
            self._telemetry.note("waiting for checks", None)
            with self._acknowledging, ThreadPoolExecutor(concurrency) as pool:
                while not self._stopping:
                    self._take(pool, arn)
                if not self._program.for_terminal:
                    self._telemetry.note("taking no more checks", None)
        finally:
            for child in children + _waiting(self._idle, concurrency):
                child.kill()
        if self._failure:
            raise self._failure

    @property
    def _stopping(self) -> bool:
        return self._kill_at < math.inf

    @property
    def _config(self) -> ConsumerConfig:
        return self._program.config

    def _current(self) -> Program:
        """Asked only as a check starts or ends, so that an idle worker reads nothing."""
        with self._reading:
            if time.monotonic() >= self._read_at + FRESH_SECONDS:
                try:
                    self._program = self._latest()
                    self._clients = self._clients_within(self._config.lease_seconds or 0)
                except (BotoCoreError, ClientError, ClaimCheckError) as error:
                    message = "the configuration cannot be read, so the last one stays in use"
                    self._telemetry.note(message, None, "warning", detail=describe(error))
                self._read_at = time.monotonic()
            return self._program

    def _take(self, pool: ThreadPoolExecutor, arn: str) -> None:
        """Receives no more than can start at once, so that nothing waits here unrenewed."""
        try:
            children = [self._idle.get(timeout=0.2), *_waiting(self._idle, _BATCH - 1)]
        except queue.Empty:
            return
        for record in self._receive(len(children), arn):
            program = self._current()
            job = Job(program.config, self._clients, self._telemetry, record)
            if self._stopping:
                job.hand_back()
            else:
                working = pool.submit(self._work, children.pop(), job, program)
                working.add_done_callback(self._note_failure)
        for child in children:
            self._idle.put(child)

    def _receive(self, count: int, arn: str) -> list[dict[str, Any]]:
        """In the form that Lambda gives a message."""
        try:
            reply = self._receiving.receive_message(
                QueueUrl=self._config.queue_url,
                MaxNumberOfMessages=count,
                WaitTimeSeconds=POLL_SECONDS,
                VisibilityTimeout=visibility_for(self._config.lease_seconds or 0),
                MessageAttributeNames=list(CHECK_ATTRIBUTES),
                MessageSystemAttributeNames=["ApproximateReceiveCount"],
            )
        except (BotoCoreError, ClientError) as error:
            self._telemetry.note("the queue cannot be read", None, "error", detail=describe(error))
            time.sleep(POLL_SECONDS)
            return []
        return [record_of(each, arn) for each in reply.get("Messages", [])]

    def _work(self, child: Child, job: Job, program: Program) -> None:
        try:
            # The check waits here: if every worker handed it back, it would use up its receives.
            if child.program != program:
                child.kill()
                child = Child(program)
                child.wait_until_ready()
            if not child.alive:  # it died while idle, which is no fault of this claim
                job.hand_back()
            elif job.run(child, lambda: time.monotonic() > self._kill_at):
                if not program.config.announce and self._current().config.announce:
                    job.hand_back()  # a later step was added meanwhile, and a duplicate tells it
                else:
                    self._finished.put(job.receipt)
                    self._acknowledging.submit(self._acknowledge)
            if not child.alive and not self._stopping:
                child.kill()
                child = Child(self._program)
                child.wait_until_ready()
        finally:
            self._idle.put(child)

    def _acknowledge(self) -> None:
        """In batches, while the children go on. One that fails comes back as a duplicate."""
        receipts = _waiting(self._finished, _BATCH)
        entries = [{"Id": str(n), "ReceiptHandle": each} for n, each in enumerate(receipts)]
        try:
            if entries:
                self._clients.sqs.delete_message_batch(
                    QueueUrl=self._config.queue_url, Entries=entries
                )
        except (BotoCoreError, ClientError) as error:
            self._telemetry.note("checks were not deleted", None, "warning", detail=describe(error))

    def _note_failure(self, done: Future[None]) -> None:
        if failure := done.exception():
            self._failure = failure
            self.stop(grace=0)


def _waiting(items: queue.SimpleQueue[T], most: int) -> list[T]:
    found: list[T] = []
    with suppress(queue.Empty):
        while len(found) < most:
            found.append(items.get_nowait())
    return found
