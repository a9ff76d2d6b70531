"""Standard queues, with delays, visibility and a redrive policy. A queue's URL is any name."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import ClientError

from claimcheck.testing.stand_ins.services import Reply, refusal

Entries = list[dict[str, Any]]
_MAX_BYTES, _MAX_DELAY_SECONDS, _MAX_ENTRIES, _MAX_ATTRIBUTES = 2**20, 900, 10, 10
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass
class Message:
    id: str
    body: str
    attributes: dict[str, Any]
    sent_at: float
    visible_at: float
    receives: int = 0
    moved_from: str | None = None


class SQS:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.queues: dict[str, dict[str, Message]] = defaultdict(dict)
        self.redrive: dict[str, tuple[str, int]] = {}  # a queue's DLQ, and its most receives
        self.on_send: Callable[[str, Message], None] = lambda url, message: None
        self.on_hide: Callable[[str, Message], None] = lambda url, message: None
        self._clock, self._numbers = clock, itertools.count(1)

    def send_message(
        self,
        QueueUrl: str,
        MessageBody: str,
        MessageAttributes: dict[str, Any] | None = None,
        DelaySeconds: int = 0,
    ) -> Reply:
        attributes = MessageAttributes or {}
        texts = [MessageBody, *(each.get("StringValue", "binary") for each in attributes.values())]
        if _NOT_XML.search(text := "".join(texts)):
            raise refusal("InvalidMessageContents")
        too_much = len(text.encode()) > _MAX_BYTES or len(attributes) > _MAX_ATTRIBUTES
        if too_much or not all(texts) or not 0 <= DelaySeconds <= _MAX_DELAY_SECONDS:
            raise refusal("InvalidParameterValue")
        id, now = f"m{next(self._numbers)}", self._clock()
        message = Message(id, MessageBody, attributes, now, now + DelaySeconds)
        self.queues[QueueUrl][id] = message
        self.on_send(QueueUrl, message)
        return {"MessageId": id}

    def receive_message(
        self,
        QueueUrl: str,
        VisibilityTimeout: float = 30,
        MaxNumberOfMessages: int = 1,
        *,
        only: str | None = None,
        **asked: Any,
    ) -> Reply:
        """Receives the oldest visible messages, or the one that `only` names: SQS may give any."""
        now, queue = self._clock(), self.queues[QueueUrl]
        candidates = [queue[only]] if only else queue.values()
        taken: Entries = []
        dlq, limit = self.redrive.get(QueueUrl, ("", 0))
        spent = []
        for message in (each for each in candidates if each.visible_at <= now):
            if dlq and message.receives >= limit:
                spent.append(message)
                continue
            message.receives += 1
            self.change_message_visibility(QueueUrl, message.id, VisibilityTimeout)
            taken.append(_shown(message, asked.get("MessageAttributeNames", [])))
            if len(taken) == MaxNumberOfMessages:  # so a receive does not walk a whole backlog
                break
        for message in spent:
            message.moved_from, self.queues[dlq][message.id] = QueueUrl, queue.pop(message.id)
        return {"Messages": taken} if taken else {}

    def change_message_visibility(
        self, QueueUrl: str, ReceiptHandle: str, VisibilityTimeout: float
    ) -> Reply:
        if (message := self.queues[QueueUrl].get(ReceiptHandle)) is None:
            raise refusal("ReceiptHandleIsInvalid")
        message.visible_at = self._clock() + VisibilityTimeout
        self.on_hide(QueueUrl, message)
        return {}

    def delete_message(self, QueueUrl: str, ReceiptHandle: str) -> Reply:
        self.queues[QueueUrl].pop(ReceiptHandle, None)
        return {}

    def purge_queue(self, QueueUrl: str) -> Reply:
        self.queues[QueueUrl].clear()
        return {}

    def send_message_batch(self, QueueUrl: str, Entries: Entries) -> Reply:
        return _each(self.send_message, QueueUrl, Entries)

    def delete_message_batch(self, QueueUrl: str, Entries: Entries) -> Reply:
        return _each(self.delete_message, QueueUrl, Entries)

    def change_message_visibility_batch(self, QueueUrl: str, Entries: Entries) -> Reply:
        return _each(self.change_message_visibility, QueueUrl, Entries)

    def get_queue_attributes(self, QueueUrl: str, AttributeNames: list[str]) -> Reply:
        counts, now = dict.fromkeys(["", "NotVisible", "Delayed"], 0), self._clock()
        for each in self.queues[QueueUrl].values():
            hidden_as = "NotVisible" if each.receives else "Delayed"
            counts[hidden_as if each.visible_at > now else ""] += 1
        numbers = {f"ApproximateNumberOfMessages{k}": str(n) for k, n in counts.items()}
        arn = f"arn:aws:sqs:us-east-1:123456789012:{QueueUrl.rpartition('/')[2]}"
        return {"Attributes": numbers | {"QueueArn": arn}}


def _shown(message: Message, names: list[str]) -> Reply:
    system = {
        "SentTimestamp": str(int(message.sent_at * 1000)),
        "ApproximateReceiveCount": str(message.receives),
    } | ({"DeadLetterQueueSourceArn": message.moved_from} if message.moved_from else {})
    shown = {"MessageId": message.id, "ReceiptHandle": message.id, "Body": message.body}
    own = {name: x for name, x in message.attributes.items() if {name, "All"} & set(names)}
    return {**shown, "Attributes": system, **({"MessageAttributes": own} if own else {})}


def _each(operation: Callable[..., Any], url: str, entries: Entries) -> Reply:
    if not 0 < len(entries) <= _MAX_ENTRIES:
        raise refusal("TooManyEntriesInBatchRequest" if entries else "EmptyBatchRequest")
    reply: dict[str, Entries] = {"Successful": [], "Failed": []}
    for entry in entries:
        try:
            operation(url, **{name: value for name, value in entry.items() if name != "Id"})
            reply["Successful"].append({"Id": entry["Id"]})
        except ClientError as error:
            reply["Failed"].append({"Id": entry["Id"], "Code": error.response["Error"]["Code"]})
    return reply
