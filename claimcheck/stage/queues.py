"""A consumer's queues: counting them, sending checks in batches and at a pace, and pausing."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from botocore.exceptions import ClientError

from claimcheck.model.config import (
    Client,
)
from claimcheck.model.errors import ClaimCheckError, UsageError, aws_code
from claimcheck.stage.deployment import DeployedConsumer, Deployment

T = TypeVar("T")
BATCH = 10
DEFAULT_RATE = 100.0


@dataclass(frozen=True)
class Depth:
    """SQS's approximate counts. `in_flight` includes checks that wait, for a retry or a `Later`."""

    visible: int
    in_flight: int

    @property
    def total(self) -> int:
        return self.visible + self.in_flight


def depth(sqs: Client, queue_url: str) -> Depth:
    names = [f"ApproximateNumberOfMessages{each}" for each in ("", "NotVisible", "Delayed")]
    attributes = sqs.get_queue_attributes(QueueUrl=queue_url, AttributeNames=names)["Attributes"]
    visible, hidden, delayed = (int(attributes.get(name, 0)) for name in names)
    return Depth(visible, hidden + delayed)


def in_batches(operation: Any, queue_url: str, entries: Sequence[dict[str, Any]]) -> dict[int, str]:
    """Calls a batch operation, and returns each failed entry's error code by its index.

    An entry can fail although the batch answers HTTP 200.
    """
    failures: dict[int, str] = {}
    # A body or its attributes can be any size, and a batch is no larger than one message.
    size = 1 if any(len(str(each)) > 6000 for each in entries) else BATCH
    for start in range(0, len(entries), size):
        batch = [{"Id": str(n), **each} for n, each in enumerate(entries[start : start + size])]
        failed = operation(QueueUrl=queue_url, Entries=batch).get("Failed", [])
        failures |= {start + int(each["Id"]): each["Code"] for each in failed}
    return failures


def require_rate(rate: float) -> None:
    if not rate > 0:
        raise UsageError(f"the rate is {rate}, but must be above 0")


def paced(items: Iterable[T], rate: float) -> Iterator[list[T]]:
    """Yields the items in batches, at no more than `rate` items a second."""
    require_rate(rate)
    remaining, started, given = iter(items), time.monotonic(), 0
    while batch := list(islice(remaining, max(1, int(min(BATCH, rate))))):
        time.sleep(max(0, started + given / rate - time.monotonic()))
        yield batch
        given += len(batch)


def send_checks(sqs: Client, consumer: DeployedConsumer, bodies: Sequence[str]) -> None:
    send_entries(sqs, consumer, [{"MessageBody": body} for body in bodies])


def send_entries(sqs: Client, to: DeployedConsumer, entries: Sequence[dict[str, Any]]) -> None:
    if failures := in_batches(sqs.send_message_batch, to.config.queue_url, entries):
        raise ClaimCheckError(
            f"the queue of {to.name} refused a check ({min(failures.values())}). "
            "Nothing is lost: run this again"
        )


def set_polling(deployment: Deployment, consumer: DeployedConsumer, *, enabled: bool) -> None:
    if consumer.poller is None:
        raise ClaimCheckError(f"{consumer.name} has no function: stop or start its workers instead")
    if consumer.config.intake and not enabled:
        raise ClaimCheckError(
            f"{consumer.name} is an intake, whose queue holds the only copy of each message until "
            "that expires. Pause the consumers instead, which loses nothing"
        )
    update = deployment.client("lambda").update_event_source_mapping
    for _ in range(150):
        try:
            update(UUID=consumer.poller, Enabled=enabled)
            return
        except ClientError as error:
            # Lambda refuses while an earlier change takes effect, and botocore does not retry.
            if aws_code(error) != "ResourceInUseException":
                raise
        time.sleep(2)
    again = deployment.command(f"{'resume' if enabled else 'pause'} {consumer.name}")
    raise ClaimCheckError(f"{consumer.name} is still changing state after 5 minutes. Run: {again}")


def is_paused(deployment: Deployment, consumer: DeployedConsumer) -> bool:
    if consumer.poller is None:
        return False
    polling = deployment.client("lambda").get_event_source_mapping(UUID=consumer.poller)["State"]
    return polling in ("Disabled", "Disabling")
