"""Reading a message's body, in any of the forms that docs/reference/messages.md lists.

Anyone may have written it, so every field is checked. No error quotes a payload.
"""

import base64
import json
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar
from urllib.parse import unquote_plus

from claimcheck.model.checks import LEGACY_SIZE_MARK, POINTER_MARKS, SIZE_MARK
from claimcheck.model.errors import ClaimCheckError
from claimcheck.model.labels import Attributes, Message
from claimcheck.model.names import MAX_KEY_BYTES
from claimcheck.model.states import Reason


class RedeemError(ClaimCheckError):
    """A fault in a message or its payload. `reason` is the reason a dead letter would give."""

    reason: ClassVar[Reason]


class NotACheck(RedeemError):
    """The message is not a check or a pointer.

    `plain_text` is the message's own text, or None if the message looks like a broken check.
    """

    reason = Reason.MALFORMED_CHECK

    def __init__(self, detail: str, plain_text: str | None = None) -> None:
        super().__init__(detail)
        self.plain_text = plain_text


class BucketNotAllowed(RedeemError):
    reason = Reason.BUCKET_NOT_ALLOWED


class PayloadMissing(RedeemError):
    reason = Reason.PAYLOAD_MISSING


class PayloadUnreadable(RedeemError):
    reason = Reason.PAYLOAD_UNREADABLE


class ChecksumMismatch(RedeemError):
    reason = Reason.CHECKSUM_MISMATCH


class TooLarge(RedeemError):
    reason = Reason.TOO_LARGE


@dataclass(frozen=True)
class Inline:
    data: bytes
    size: int | None
    sha256: str | None


@dataclass(frozen=True)
class Pointer:
    bucket: str | None  # None means the reader's own bucket
    key: str
    version_id: str | None
    size: int | None
    sha256: str | None


def inline(encoded: Any, size: Any, sha256: Any) -> Inline:
    try:
        data = base64.b64decode(encoded, validate=True)
    except (ValueError, TypeError):
        raise NotACheck("the check's inline payload is not base64") from None
    return Inline(data, _size(size), _sha256(sha256))


def pointer(
    bucket: str | None, key: Any, version_id: Any = None, size: Any = None, sha256: Any = None
) -> Pointer:
    # S3 refuses a key that climbs out of its bucket, and a proxy might follow it into another.
    if not _is_name(key) or posixpath.normpath(key.lstrip("/")).split("/")[0] == "..":
        raise NotACheck("the check's key is not one that S3 could have")
    if version_id is not None and not _is_name(version_id):
        raise NotACheck("the check's version id is not one that S3 could have")
    return Pointer(bucket, key, version_id, _size(size), _sha256(sha256))


def is_utf8(text: str) -> bool:
    """Whether UTF-8 can encode the text. It cannot encode a lone surrogate, which JSON allows."""
    return not re.search("[\ud800-\udfff]", text)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and is_utf8(value) and 0 < len(value.encode()) <= MAX_KEY_BYTES


def _size(value: Any) -> int | None:
    if value is None or (type(value) is int and 0 <= value < 2**63):
        return value
    raise NotACheck("the check's size is not a number of bytes")


def _sha256(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str) and re.fullmatch("[0-9a-fA-F]{64}", value):
        return value.lower()
    raise NotACheck("the check's sha256 is not a SHA-256 digest in hex")


# AWS's extended clients send a class's name with the pointer, and mark it with an attribute.
EXTENDED = {
    "extended": ("software.amazon.payloadoffloading.PayloadS3Pointer", SIZE_MARK),
    "extended-legacy": ("com.amazon.sqs.javamessaging.MessageS3Pointer", LEGACY_SIZE_MARK),
}
_CLASSES = tuple(name for name, _ in EXTENDED.values())
_WHERE = {"s3BucketName", "s3Key"}
_OPENING = re.compile(
    rf'\s*(\[\s*"({"|".join(map(re.escape, _CLASSES))})"|\{{\s*"(claimId|s3BucketName|s3Key)")'
)
_URI = re.compile(r"s3://([^/\s]+)/(.*)", re.DOTALL)


def read(body: str | bytes) -> Inline | Pointer:
    text, value, attributes = _opened(body)
    marked = not POINTER_MARKS.isdisjoint(attributes)
    if _is_check(value):
        return _check(value["payload"])
    if found := _extended_pointer(value) or _s3_event(value):
        return found
    if "\n" not in text and (uri := _URI.fullmatch(text)):
        return pointer(uri[1], uri[2])
    if marked or (value is None and _OPENING.match(text)):
        raise NotACheck("the message looks like a pointer or a check, but is not a whole one")
    raise NotACheck("the body is not a check or a pointer", text if is_utf8(text) else None)


def declared_type(body: str) -> str | None:
    """Returns the type that a check declares. A `type` in any other JSON is ignored."""
    _, value, _ = _opened(body)
    declared = value.get("type") if _is_check(value) else None
    return declared if isinstance(declared, str) and declared.strip() else None


def is_extended(body: str) -> bool:
    _, value, _ = _opened(body)
    return _extended_pointer(value) is not None


def message_of(body: str, attributes: Attributes) -> Message:
    """Returns a message's attributes and fields, without its payload, type and location."""
    _, value, enveloped = _opened(body)
    fields: dict[str, Any] = {}
    if _is_check(value):
        fields = _without(value, "payload", *(["type"] if declared_type(body) else []))
        if more := _without(value["payload"], "ref", "inline", "versionId", "size", "sha256"):
            fields["payload"] = more
    elif isinstance(value, list) and _extended_pointer(value):
        fields = _without(value[1], *_WHERE)
    return Message({**attributes, **enveloped}, fields)


def _without(pairs: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in pairs.items() if name not in names}


def is_test_event(body: str) -> bool:
    _, value, _ = _opened(body)
    return isinstance(value, dict) and value.get("Event") == "s3:TestEvent" and not _is_check(value)


def _opened(body: str | bytes) -> tuple[str, Any, Attributes]:
    """The text inside any SNS envelope, its JSON value, and the envelope's attributes."""
    text = body.decode(errors="surrogateescape") if isinstance(body, bytes) else body
    if not isinstance(text, str):
        raise NotACheck(f"a body is text or bytes, not {type(body).__name__}")
    match value := _parsed(text):
        case {"Type": "Notification", "Message": str(inner)} if not _is_check(value):
            given = value.get("MessageAttributes")
            pairs = given.items() if isinstance(given, dict) else ()
            return inner, _parsed(inner), {name: _attribute(each) for name, each in pairs}
    return text, value, {}


def _attribute(given: Any) -> str | bytes:
    match given:
        case {"Type": str(kind), "Value": str(text)}:
            with suppress(ValueError):
                return base64.b64decode(text, validate=True) if kind.startswith("Binary") else text
    return json.dumps(given)  # The attribute is not in SNS's form, so keep all of it.


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_check(value: Any) -> bool:
    """Whether the JSON is a check. Ordinary messages use these names too, so one is not enough."""
    match value:
        case {"payload": {"ref": str(ref)}} if ref.startswith("s3://"):
            return True
        case {"payload": {"ref": _} | {"inline": _} as payload}:
            return "claimId" in value or "sha256" in payload
        case {"claimId": _, "payload": {"sha256": _}}:
            return True
    return False


def _check(payload: dict[str, Any]) -> Inline | Pointer:
    size, sha256 = payload.get("size"), payload.get("sha256")
    if ("inline" in payload) == ("ref" in payload):
        raise NotACheck("a check's payload has either a ref or inline bytes")
    if "inline" in payload:
        return inline(payload["inline"], size, sha256)
    bucket, key = None, payload["ref"]
    if isinstance(key, str) and "://" in key:
        if not (uri := _URI.fullmatch(key)):
            raise NotACheck("the check's ref is neither s3://bucket/key nor a key")
        bucket, key = uri.groups()
    return pointer(bucket, key, payload.get("versionId"), size, sha256)


def _extended_pointer(value: Any) -> Pointer | None:
    match value:
        case [str(name), *rest] if name in _CLASSES:
            where = rest[0] if len(rest) == 1 else None
        # An object with more fields than these is the sender's data, not a pointer.
        case {"s3BucketName": _} if value.keys() <= _WHERE:
            where = value
        case _:
            return None
    match where:
        case {"s3BucketName": str(bucket), "s3Key": key}:
            return pointer(bucket, key)
    raise NotACheck("the pointer does not name a bucket and a key")


def _s3_event(value: Any) -> Pointer | None:
    match value:
        case {"source": "aws.s3", "detail-type": kind, "detail": detail}:
            created, classic = kind == "Object Created", False
        case {"Records": [{"s3": detail} as record, *others]}:
            name = record.get("eventName", "ObjectCreated")
            created, classic = isinstance(name, str) and "ObjectCreated" in name, True
            if others:
                raise NotACheck("the event names several objects, and a check names one")
        case _:
            return None
    match detail:
        case {"bucket": {"name": str(bucket)}, "object": {"key": str(key)} as found} if created:
            # Only the classic form encodes its key.
            key = unquote_plus(key, errors="surrogateescape") if classic else key
            version_id = found.get("versionId" if classic else "version-id")
            return pointer(bucket, key, version_id, found.get("size"))
    raise NotACheck("the S3 event does not name a new object")
