"""What a worker does with a check: what Lambda would, or what the real supervisor does."""

import json
from contextlib import suppress
from functools import cache
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.functions.intake import IntakeDelivery
from claimcheck.model.config import ConsumerConfig
from claimcheck.runtime.attempt import Setup
from claimcheck.runtime.delivery import Delivery
from claimcheck.runtime.outcomes import Outcome
from claimcheck.runtime.worker.child import LEASED
from claimcheck.runtime.worker.supervisor import Job, visibility_for
from claimcheck.s3.clients import Clients
from simulation.search import actors
from simulation.search.aws import CURRENT, Client
from simulation.search.handlers import handle

_TICK_SECONDS = 4  # longer than a supervisor asks for, which saves idle turns
_CLIENTS = Clients(**{name: Client(name) for name in ("s3", "sqs", "dynamodb", "events")})
Record = dict[str, Any]


def setup_for(config: ConsumerConfig, covered_since: float) -> Setup:
    clock = actors.clock
    return Setup(
        handle, config, _CLIENTS, _Log(), lambda: clock.now, clock.sleep, lambda: covered_since
    )


def visibility_of(config: ConsumerConfig) -> float:
    lease = config.lease_seconds
    return visibility_for(lease) if lease else 6 * config.timeout_seconds


def work_on(setup: Setup, record: Record) -> None:
    who, config = actors.current().who, setup.config
    if config.lease_seconds:
        job = Job(config, setup.clients, setup.telemetry, record)
        vars(job)["_token"] = who.token  # or it would have another each time that it is replayed
        may_acknowledge = job.run(_Child(setup), lambda: False)
    else:
        kind = IntakeDelivery if config.intake else Delivery
        may_acknowledge = kind(setup, record, who.deadline, who.token).run()
    if may_acknowledge:
        with suppress(BotoCoreError, ClientError):
            setup.clients.sqs.delete_message(QueueUrl=config.queue_url, ReceiptHandle=who.token)


class _Child(actors.Thread):
    """A worker's child process, and the channel to it. It runs while its supervisor polls, until it
    sleeps or ends, so the two freeze and die together."""

    def __init__(self, setup: Setup) -> None:
        supervisor = actors.current()
        super().__init__(self._deliver, supervisor.who._replace(is_supervisor=False), supervisor.of)
        self.channel, self.alive = self, True
        self._setup = setup
        self._said: list[Any] = []
        self._wakes_at = 0.0

    def send(self, work: tuple[Record, float, str]) -> None:
        self._work = work

    def _deliver(self) -> None:
        delivery = Delivery(self._setup, *self._work, lambda: self._said.append(LEASED))
        self._said.append(delivery.deliver().retry_after)

    def sleep(self, seconds: float) -> None:
        self._wakes_at = self.of.now + seconds
        self.parent.switch()

    def poll(self, seconds: float) -> bool:
        if not self._said:
            if self._wakes_at <= self.of.now:
                self.switch()
            else:
                actors.clock.sleep(min(_TICK_SECONDS, self._wakes_at - self.of.now))
        return bool(self._said)

    def recv(self) -> Any:
        return self._said.pop(0)

    def kill(self) -> None:
        self.alive = self.of.in_handler = False


class _Log:
    """A delivery's telemetry, which goes into the trace."""

    def note(self, message: str, *more: Any, **fields: Any) -> None:
        actors.log(f"logs: {message}")

    def finished(self, check: Any, outcome: Outcome, **more: Any) -> None:
        actors.log(f"ends as {outcome.ending}")
        if outcome.ending == "error" and not isinstance(outcome.error, BotoCoreError | ClientError):
            actors.current().of.error = outcome.error


@cache
def version_in(body: str) -> str:
    detail = json.loads(body)["detail"]
    if "deleted" in detail:  # only a mirror's announcement says
        return CURRENT
    return str(detail.get("version_id") or detail["object"].get("version-id", "null"))
