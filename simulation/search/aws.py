"""The stand-ins as parts of a world, and the clients by which an actor calls them."""

import copy
import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from claimcheck.model.checks import record_of
from claimcheck.testing.stand_ins.dynamodb import DynamoDB
from claimcheck.testing.stand_ins.s3 import S3
from claimcheck.testing.stand_ins.services import Reply, pages, refusal
from claimcheck.testing.stand_ins.sqs import SQS, Message
from simulation.search import actors

BUCKET = "payloads"
CURRENT = "current"  # stands for the version in a mirror's one row for a key
DAY = 86_400
_QUEUE_DAYS = 14


class Client:
    """A service as botocore would offer it. An empty poll returns at once, since everyone else
    would otherwise finish while a command waited."""

    def __init__(self, service: str) -> None:
        self._service = service

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)

    def _call(self, name: str, /, **request: Any) -> Any:
        if isinstance(request.get("Body"), io.IOBase):  # a call is told from others by its text
            request["Body"] = request["Body"].read()
        return actors.call(self._service, name, **request)

    def get_paginator(self, name: str) -> SimpleNamespace:
        return pages(getattr(self, name))


class _Numbers:
    """A count that can be copied."""

    last = 0

    def __next__(self) -> int:
        self.last += 1
        return self.last


class Buckets(S3):
    checks_markers = False

    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self._numbers = _Numbers()

    def list_object_versions(self, Bucket: str, **request: Any) -> Reply:
        marker = request.get("KeyMarker"), request.get("VersionIdMarker")
        if self.checks_markers and marker[1] and marker not in self.buckets[Bucket]:
            raise refusal("InvalidArgument")
        return super().list_object_versions(Bucket, **request)

    def save(self) -> tuple[object, Any]:
        stored = sorted((name, *x) for name, own in self.buckets.items() for x in own.items())
        data = {name: value for name, value in vars(self).items() if not callable(value)}
        versioning = self.get_bucket_versioning(BUCKET)
        return (stored, self._uploads, self._numbers.last, versioning), copy.deepcopy(data)

    def load(self, saved: Any) -> None:
        vars(self).update(copy.deepcopy(saved))


class Tables(DynamoDB):
    lagging: DynamoDB | None = None  # what a scan that is not consistent reads

    def scan(self, TableName: str, **request: Any) -> Reply:
        if self.lagging and not request.get("ConsistentRead"):
            return self.lagging.scan(TableName, **request)
        return super().scan(TableName, **request)

    def save(self) -> tuple[object, Any]:
        """A write never changes an item, but replaces it. Sorting makes equal replies alike."""
        rows = [
            (name, identity, dict(sorted(item.items())))
            for name, table in sorted(self.tables.items())
            for identity, item in sorted(table.items())
        ]
        self.load(rows)
        return rows, rows

    def load(self, saved: Any) -> None:
        self.tables.clear()
        for name, identity, item in saved:
            self.tables[name][identity] = item

    def update_item(self, **request: Any) -> Reply:
        reply = super().update_item(**request)
        return {name: dict(sorted(item.items())) for name, item in reply.items()}

    def expire(self, now: float) -> None:
        for table in self.tables.values():
            for identity, item in list(table.items()):
                if float(item.get("expires_at", {}).get("N", math.inf)) <= now:
                    del table[identity]


class Queued(NamedTuple):
    """A message, as it is saved."""

    url: str
    id: str
    body: str
    attributes: dict[str, Any]
    sent_at: float
    visible_at: float
    receives: int
    moved_from: str | None
    receipts: tuple[str, ...]  # of the deliveries that have it, and may still delete or hide it


class Queues(SQS):
    """Only a letter has an id that lasts. A check is known by its place and by its receipts, so
    that queues with the same checks are the same, however many have come and gone."""

    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self._sent: list[tuple[str, Message]] = []  # with their queues
        self._receipts: dict[str, Message] = {}
        self._letters = 0
        self.on_send = lambda url, message: self._sent.append((url, message))

    def save(self) -> tuple[object, Any]:
        saved = []
        for url, x in (each for each in self._sent if each[1].id in self.queues[each[0]]):
            id = x.id if url.endswith("-dlq") else f"check{len(saved)}"
            receipts = tuple(sorted(k for k, held in self._receipts.items() if held is x))
            times = x.sent_at, x.visible_at
            saved.append(
                Queued(url, id, x.body, x.attributes, *times, x.receives, x.moved_from, receipts)
            )
        self.load((saved, self._letters))
        return (saved, self._letters), (saved, self._letters)

    def load(self, saved: Any) -> None:
        self.queues.clear()
        self._sent, self._receipts, self._letters = [], {}, saved[1]
        for each in saved[0]:
            message = self.queues[each.url][each.id] = Message(*each[1:-1])
            self._sent.append((each.url, message))
            self._receipts |= dict.fromkeys(each.receipts, message)

    def send_message(self, QueueUrl: str, *body: Any, **request: Any) -> Reply:
        id = super().send_message(QueueUrl, *body, **request)["MessageId"]
        return {"MessageId": self._name_letter(QueueUrl, id) if QueueUrl.endswith("-dlq") else ""}

    def _name_letter(self, url: str, id: str) -> str:
        letter, self._letters = self.queues[url].pop(id), self._letters + 1
        letter.id = f"letter{self._letters}"
        self.queues[url][letter.id] = letter
        return letter.id

    def take(self, url: str, id: str, receipt: str, visibility: float) -> dict[str, Any] | None:
        """That check, as Lambda would give it. None if the redrive policy moves it instead."""
        # The stand-in gives out a queue's first message, so it is shown only this one.
        whole, message = self.queues[url], self.queues[url][id]
        self.queues[url] = {id: message}
        received = self.receive_message(url, visibility, MessageAttributeNames=["All"])
        self.queues[url] = whole
        if not received:
            del whole[id]
            self._name_letter(dlq := f"{url}-dlq", id)
            self._sent.append((dlq, message))
            return None
        self._receipts[receipt] = message
        shown = received["Messages"][0] | {"MessageId": "message", "ReceiptHandle": receipt}
        return record_of(shown, "arn:aws:sqs:us-east-1:0:queue")

    def count_checks(self) -> int:
        return sum(not url.endswith("-dlq") for url, _ in self._sent)

    def reorder_checks(self, order: Sequence[int]) -> None:
        checks = [each for each in self._sent if not each[0].endswith("-dlq")]
        letters = [each for each in self._sent if each[0].endswith("-dlq")]
        self._sent = letters + [checks[place] for place in order]

    def drop_receipt(self, receipt: str) -> None:
        self._receipts.pop(receipt, None)

    def delete_message(self, QueueUrl: str, ReceiptHandle: str) -> Reply:
        return super().delete_message(QueueUrl, self._id_for(ReceiptHandle))

    def change_message_visibility(
        self, QueueUrl: str, ReceiptHandle: str, VisibilityTimeout: float
    ) -> Reply:
        id = self._id_for(ReceiptHandle)
        return super().change_message_visibility(QueueUrl, id, VisibilityTimeout)

    def _id_for(self, receipt: str) -> str:
        return self._receipts[receipt].id if receipt in self._receipts else receipt

    def expire(self, now: float) -> None:
        for queue in self.queues.values():
            for id in [id for id, x in queue.items() if now - x.sent_at >= _QUEUE_DAYS * DAY]:
                del queue[id]
