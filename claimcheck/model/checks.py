"""The check: an event that says which row to look at. S3 sends it, or an earlier step.

It names one version of one object or, for a mirror, only the key.
"""

import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, field, fields, replace
from datetime import UTC, datetime
from enum import Enum
from typing import Any, Self

from claimcheck.model.config import CLAIM_DONE, EVENT_SOURCE, ConsumerConfig
from claimcheck.model.errors import Unprocessable, UsageError
from claimcheck.model.labels import Attributes, Message
from claimcheck.model.names import MAX_KEY_BYTES, intake_prefix
from claimcheck.model.states import Reason

Identity = tuple[str, str]  # key, version id
NULL_VERSION = "null"
CURRENT = "current"  # in place of a version id, for a row that follows whatever its key holds
# A file's parts and its plan have rows under its key, whose ids sort after every version's.
BELOW_A_FILE, PART, PLAN_PAGE = "~", "~part", "~plan"
# The attributes that a check may have.
REDRIVEN = "redriven"  # a person has chosen to send it back, with `dlq redrive`
# A letter's own attributes, which the console's redrive keeps.
LETTER_MARKS = frozenset({"reason", "ERROR_CODE"})
HOP = "claimcheck_hop"  # On a check that a wait or a wake sent: the number of checks before it.
LOST_LEASES = "claimcheck_lost_leases"  # the tokens of leases that could not be given back
# On a delayed check that stands for dropped checks: the reminder's number.
REMINDER = "claimcheck_reminder"
CHECK_ATTRIBUTES = (REDRIVEN, *sorted(LETTER_MARKS), HOP, LOST_LEASES, REMINDER)
# Where each kind of event holds the bucket, the key, the version id and the size.
_PATHS = {
    ("aws.s3", "Object Created"): ("bucket.name", "object.key", "object.version-id", "object.size"),
    (EVENT_SOURCE, CLAIM_DONE): ("bucket", "key", "version_id", "size"),
}


class News(Enum):
    """What a check was sent about."""

    UPLOAD = "a version was uploaded"
    REMOVAL = "a version or a marker was removed, a marker was added, or a mirror dropped the key"
    TAGS = "a version's tags were changed"
    COMMIT = "an earlier step committed"
    REQUEST = "a command, the sweep or a wake asks for a look"


S3_EVENTS = {
    "Object Created": News.UPLOAD,
    "Object Deleted": News.REMOVAL,
    "Object Tags Added": News.TAGS,
    "Object Tags Deleted": News.TAGS,
}


@dataclass(frozen=True)
class Check:
    bucket: str
    key: str
    version_id: str
    size: int
    time: datetime
    sequencer: str = ""
    etag: str = field(default="", compare=False)  # only where S3 itself was asked
    news: News = field(default=News.REQUEST, compare=False)  # only a mirror's check has other news
    # A part's plan, and its place in that plan.
    slot: tuple[str, int] | None = field(default=None, compare=False)

    @classmethod
    def read(cls, body: str, config: ConsumerConfig) -> Self:
        """Parses a body into the check that it means to this consumer."""
        if not config.follows_content:
            return cls.parse(body, config.bucket)
        check = cls._parse_for_a_mirror(body, config.bucket)
        if config.gathers_a_folder and (folder := config.folder_of(check.key)):
            is_marker = check.key == folder + str(config.complete_when)
            if is_marker or config.of_members.covers(check.key):
                return replace(check, key=folder)
        return check

    @classmethod
    def parse(cls, body: str, bucket: str) -> Self:
        event = _event(body)
        kind = (_field(event, "source", str), _field(event, "detail-type", str))
        if kind not in _PATHS:
            raise _malformed("the body is not an S3 Object Created event")
        bucket_at, key_at, version_at, size_at = (f"detail.{path}" for path in _PATHS[kind])
        key = _key(event, bucket_at, key_at, bucket)
        size = _field(event, size_at, int)
        # While versioning is suspended, S3's event names no version.
        unnamed = "aws.s3" in kind and "version-id" not in event["detail"]["object"]
        version_id = NULL_VERSION if unnamed else _storable(_field(event, version_at, str))
        return cls(
            bucket, key, version_id, size, _time(event), _sequencer(event), slot=_slot(event)
        )

    @classmethod
    def _parse_for_a_mirror(cls, body: str, bucket: str) -> Self:
        """Parses any event about a key into a check that only asks for the key to be looked at."""
        event = _event(body)
        source, kind = _field(event, "source", str), _field(event, "detail-type", str)
        if (source, kind) == (EVENT_SOURCE, CLAIM_DONE):
            key = _key(event, "detail.bucket", "detail.key", bucket)
            news = News.REMOVAL if event["detail"].get("deleted") else News.COMMIT
        elif source == "aws.s3" and kind in S3_EVENTS:
            key = _key(event, "detail.bucket.name", "detail.object.key", bucket)
            if (version_id := str(event["detail"]["object"].get("version-id"))).startswith(PART):
                return cls.parse(body, bucket)
            news = News.REQUEST if version_id == CURRENT else S3_EVENTS[kind]
        else:
            raise _malformed("the body is not an S3 event about an object")
        return cls(bucket, key, CURRENT, 0, _time(event), _sequencer(event), news=news)

    def for_consumer(self, config: ConsumerConfig) -> Self:
        """Returns the check for this version's row with that consumer. A mirror's is the key's."""
        return (
            replace(self, version_id=CURRENT, size=0, etag="") if config.follows_content else self
        )

    @property
    def is_of_a_part(self) -> bool:
        return self.version_id.startswith(f"{PART} ")

    @property
    def of_its_file(self) -> Self:
        return replace(self, version_id=file_version(self.version_id), slot=None)

    def to_body(self) -> str:
        """Returns the event that S3 would have sent, so that the check can be sent again."""
        details: dict[str, Any] = {
            "key": self.key,
            "size": self.size,
            "version-id": self.version_id,
        }
        details |= {"part": self.slot} if self.slot else {}
        return json.dumps(
            {
                "version": "0",
                "source": "aws.s3",
                "detail-type": "Object Created",
                "time": self.time.isoformat(),
                "detail": {"bucket": {"name": self.bucket}, "object": details},
            }
        )

    @property
    def identity(self) -> Identity:
        return self.key, self.version_id

    @property
    def order(self) -> str:
        """Tells which of a key's versions was uploaded last."""
        return f"{self.time.timestamp()} {self.sequencer}".strip()

    @property
    def stamp(self) -> str | None:
        """A text that tells apart the uploads that share the id `null`, each replacing the last.

        An event may be about an earlier upload, so only a check made from S3's answer has a stamp.
        """
        known = self.version_id == NULL_VERSION and self.etag
        return f"{self.etag} {self.time.timestamp():.0f}" if known else None

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def address(self) -> dict[str, str]:
        """The arguments that pin an S3 call to this version."""
        return {"Bucket": self.bucket, "Key": self.key, "VersionId": self.version_id}


def file_version(version_id: str) -> str:
    """Returns the id of the version that a row belongs to, even if the row is a part's."""
    is_below = version_id.startswith(BELOW_A_FILE) and " " in version_id
    return version_id.split(" ")[1] if is_below else version_id


def upload_rank(order: str | None) -> tuple[int, str]:
    """Sorts a key's versions by their `Check.order`, once the bucket no longer can."""
    at, _, sequencer = (order or "0").partition(" ")
    return int(float(at)), sequencer and sequencer.zfill(64)


@dataclass(frozen=True)
class Token:
    """Names one run of one version by one consumer, and holds enough to make its check."""

    consumer: str
    run: int
    key: str
    version_id: str
    size: int
    uploaded: int

    def __str__(self) -> str:
        text = json.dumps(astuple(self), separators=(",", ":"), ensure_ascii=False)
        return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")

    @classmethod
    def of(cls, consumer: str, run: int, check: Check) -> Self:
        """Makes a run's token.

        A mirror's is undated, since its run may move to an identical upload.
        """
        is_undated = check.version_id == CURRENT or check.is_of_a_part
        uploaded = 0 if is_undated else int(check.time.timestamp())
        return cls(consumer, run, *check.identity, check.size, uploaded)

    @classmethod
    def parse(cls, text: str) -> Self:
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            parts = json.loads(base64.urlsafe_b64decode(text.strip() + "==").decode())
            typed = list(map(type, parts)) == [each.type for each in fields(cls)]
            if typed and str(token := cls(*parts)) == text.strip() and 0 <= token.uploaded < 2**33:
                return token
        raise UsageError("that is not a whole claim.token")

    def check(self, bucket: str) -> Check:
        time = datetime.fromtimestamp(self.uploaded, UTC)
        return Check(bucket, self.key, self.version_id, self.size, time)


def hop_attributes(hop: int | str) -> dict[str, dict[str, str]]:
    return {HOP: {"DataType": "Number", "StringValue": str(hop)}}


def _event(body: str) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise _malformed("the body is not JSON") from None


def _key(event: Any, bucket_at: str, key_at: str, bucket: str) -> str:
    if _field(event, bucket_at, str) != bucket:
        raise _malformed(f"the event is for a bucket other than {bucket}")
    # EventBridge carries the key raw: decoding it would turn a+b into another claim.
    return _storable(_field(event, key_at, str))


def _storable(text: str) -> str:
    encoded = text.encode(errors="replace")
    if len(encoded) > MAX_KEY_BYTES or encoded.decode() != text:
        raise _malformed("the event's key or version id is not one that S3 could have")
    return text


def _time(event: Any) -> datetime:
    try:
        time = datetime.fromisoformat(_field(event, "time", str))
    except ValueError:
        raise _malformed("the event's time is not a date") from None
    return time.replace(tzinfo=time.tzinfo or UTC)


def _slot(event: Any) -> tuple[str, int] | None:
    match event["detail"]["object"].get("part") if event["source"] == "aws.s3" else None:
        case [str(plan), int(index)] if index >= 0:
            return plan, index
    return None


def _sequencer(event: Any) -> str:
    is_from_s3 = event["source"] == "aws.s3"
    return str(event["detail"]["object"].get("sequencer", "")) if is_from_s3 else ""


def _field(event: Any, path: str, kind: type) -> Any:
    value = event
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    if not isinstance(value, kind) or value == "":
        raise _malformed(f"the body is not an S3 event for an object version: it has no {path}")
    return value


def _malformed(detail: str) -> Unprocessable:
    return Unprocessable(Reason.MALFORMED_CHECK, detail)


# A letter and a redriven message get new ids from SQS, so this attribute carries the first.
FIRST_ID = "claimcheck_message_id"
NO_VERSION = "message"
# AWS's extended clients mark a pointer with a size attribute. A letter keeps that as _WAS_MARKED.
SIZE_MARK, LEGACY_SIZE_MARK = "ExtendedPayloadSize", "SQSLargePayloadSize"
_WAS_MARKED = "claimcheck_pointer"
POINTER_MARKS = frozenset({SIZE_MARK, LEGACY_SIZE_MARK, _WAS_MARKED})

# SQS allows ten attributes and a renewed letter uses nine, so the sender's share the last.
_PACKED = "claimcheck_attributes"
FIRST_SENT = "first_sent_at"  # on a letter that the sweep has renewed
_LETTERS_OWN = {"reason", "detail", "remedy", "consumer", "object", "console_url"}
_LETTERS_OWN |= {FIRST_ID, FIRST_SENT, REDRIVEN, _WAS_MARKED, _PACKED}


def record_of(message: Mapping[str, Any], queue_arn: str) -> dict[str, Any]:
    """A message that SQS returned, in the form that Lambda gives it. Its attributes are text."""
    return {
        "messageId": message["MessageId"],
        "receiptHandle": message["ReceiptHandle"],
        "body": message["Body"],
        "attributes": message["Attributes"],
        "messageAttributes": {
            name: {"stringValue": value.get("StringValue", "")}
            for name, value in message.get("MessageAttributes", {}).items()
        },
        "eventSourceARN": queue_arn,
    }


def record_attributes(record: Mapping[str, Any]) -> Attributes:
    """Returns the message attributes in a record of Lambda's event, with bytes decoded."""
    return {
        name: each.get("stringValue") or base64.b64decode(each.get("binaryValue") or "")
        for name, each in (record.get("messageAttributes") or {}).items()
    }


def senders_attributes(attributes: Attributes) -> Attributes:
    """Returns the attributes that the sender gave, even if the message has been a dead letter."""
    if FIRST_ID not in attributes:
        return attributes
    loose = {name: value for name, value in attributes.items() if name not in _LETTERS_OWN}
    return {**loose, **(Message.unpack(attributes.get(_PACKED, "")) or Message()).attributes}


def message_check(config: ConsumerConfig, message_id: str, attributes: Attributes) -> Check:
    """Returns the check for an intake's message. Its key is where the payload is stored."""
    first = str(attributes.get(FIRST_ID, ""))
    key = intake_prefix(config.name) + (
        first if re.fullmatch(r"[\w-]{1,100}", first, re.ASCII) else message_id
    )
    return Check(config.bucket, key, NO_VERSION, 0, datetime.now(UTC))


def carried_attributes(
    config: ConsumerConfig, check: Check | None, attributes: Attributes
) -> dict[str, dict[str, str]]:
    """Returns the attributes that an intake's letter or redriven message must carry on.

    `attributes` are the message's present ones. For any other consumer the result is empty.
    """
    if not (config.intake and check):
        return {}
    values = {FIRST_ID: check.key.rpartition("/")[2]}
    if sent := senders_attributes(attributes):
        values[_PACKED] = Message(sent).pack()
    # Without this mark, a bad pointer would be redriven as a plain body.
    if not POINTER_MARKS.isdisjoint(attributes):
        values[_WAS_MARKED] = "true"
    return {name: {"DataType": "String", "StringValue": text} for name, text in values.items()}
