"""Checking a payload in, and redeeming the check."""

import base64
import codecs
import hashlib
import io
import json
import tempfile
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO, TYPE_CHECKING, Any, Literal

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError

from claimcheck.messages import wire
from claimcheck.messages.wire import (
    EXTENDED,
    BucketNotAllowed,
    ChecksumMismatch,
    Inline,
    PayloadMissing,
    PayloadUnreadable,
    Pointer,
    TooLarge,
    is_utf8,
)
from claimcheck.model.checks import Check
from claimcheck.model.config import Client
from claimcheck.model.errors import Unprocessable, UsageError, aws_code
from claimcheck.model.labels import Labels
from claimcheck.model.names import MAX_KEY_BYTES, key_for
from claimcheck.s3 import uploads
from claimcheck.s3.clients import s3_client
from claimcheck.s3.downloads import Payload
from claimcheck.s3.files import Source, rereadable
from claimcheck.s3.uploads import Measured

if TYPE_CHECKING:
    import boto3

_USUAL_VERSION_ID = "v" * 40  # S3's have 32 characters, though it promises no length


@dataclass(frozen=True)
class CheckedIn:
    body: str
    attributes: dict[str, dict[str, str]]  # as SQS and SNS take them


class Store:
    """Keeps payloads in a bucket while their checks travel. Threads may share a store."""

    def __init__(
        self,
        bucket: str,
        *,
        prefix: str = "",
        also_read: Iterable[str] = (),
        max_message_bytes: int = 64 * 2**10,
        session: "boto3.Session | None" = None,
    ) -> None:
        self._buckets = [bucket, *also_read]
        if isinstance(also_read, str) or not all(x and isinstance(x, str) for x in self._buckets):
            raise UsageError("give bucket as a name, and also_read as a list of names")
        if not isinstance(max_message_bytes, int) or max_message_bytes < 0:
            raise UsageError("max_message_bytes is a number of bytes, or 0 for never inline")
        self._bucket = bucket
        self._prefix = prefix
        self._limit = max_message_bytes
        core = botocore.session.get_session() if session is None else session._session
        self._s3 = s3_client(core, Config(retries={"mode": "standard"}))

    def check_in(
        self,
        payload: Source,
        *,
        type: str,
        id: str | None = None,
        fields: Mapping[str, Any] | None = None,
        format: Literal["claimcheck", "extended", "extended-legacy"] = "claimcheck",
    ) -> CheckedIn:
        """Returns the body and attributes of a message that carries the payload or points to it.

        The payload is bytes, text, a `Path` or a binary stream. A `str` is never a file's name.
        """
        require_writable(id, type, fields := fields or {})
        if format not in ("claimcheck", *EXTENDED):
            raise UsageError('the format is "claimcheck", "extended" or "extended-legacy"')
        if format in EXTENDED and fields:
            raise UsageError("an extended client's pointer has no room for fields")
        attributes = {"type": {"DataType": "String", "StringValue": type}}
        with rereadable(_source(payload)) as file:
            measured = uploads.measure(file)
            if format == "claimcheck":
                body = self._check(measured, type, id or measured.sha256, fields)
            else:
                class_name, mark = EXTENDED[format]
                # Each message gets its own key, because the pointer names no version, and Java's
                # reader deletes the object.
                name = f"{id}/{uuid.uuid4()}" if id else str(uuid.uuid4())
                body = self._extended(measured, type, name, class_name)
                attributes[mark] = {"DataType": "Number", "StringValue": str(measured.size)}
        return CheckedIn(body, attributes)

    def redeem(self, body: str | bytes, *, max_bytes: int | None = None) -> IO[bytes]:
        """Returns a message's payload as a file, after verifying it. Nothing is deleted."""
        return redeem(self._s3, body, self._buckets, max_bytes)

    def _check(self, payload: Measured, type: str, id: str, fields: Mapping[str, Any]) -> str:
        def body(**where: str) -> str:
            facts = {"size": payload.size, "sha256": payload.sha256}
            return _json({"claimId": id, "type": type, **fields, "payload": where | facts})

        key = self._key(id)
        if len(body(inline="")) + 4 * -(-payload.size // 3) <= self._limit:
            payload.file.seek(0)
            return body(inline=base64.b64encode(payload.file.read(payload.size)).decode())
        ref = f"s3://{self._bucket}/{key}"
        self._fitting(body(ref=ref, versionId=_USUAL_VERSION_ID))
        version_id = self._put(payload, key, type)
        return self._fitting(body(ref=ref, versionId=version_id) if version_id else body(ref=ref))

    def _extended(self, payload: Measured, type: str, id: str, class_name: str) -> str:
        key = self._key(id)
        body = self._fitting(_json([class_name, {"s3BucketName": self._bucket, "s3Key": key}]))
        require_utf8(payload.file)
        self._put(payload, key, type)
        return body

    def _put(self, payload: Measured, key: str, type: str) -> str | None:
        # Upload even if the key exists, because the existing object may be about to expire.
        stored = uploads.upload(self._s3, payload, uploads.Target(self._bucket, key, type))
        return None if stored.version_id == "null" else stored.version_id

    def _key(self, id: str) -> str:
        if len((key := self._prefix + id).encode()) > MAX_KEY_BYTES:
            raise UsageError(f"the prefix and the id make a key of over {MAX_KEY_BYTES:,} bytes")
        return key

    def _fitting(self, body: str) -> str:
        if 0 < self._limit < len(body):
            raise UsageError(
                f"the check needs {len(body):,} bytes without its payload, "
                f"and max_message_bytes is {self._limit:,}"
            )
        return body


def _source(payload: Source) -> Source:
    if not isinstance(payload, str):
        return payload
    if not is_utf8(payload):
        raise UsageError("the text holds a lone surrogate, which UTF-8 cannot carry")
    return payload.encode()


_OURS = ("claimId", "type", "payload")


def require_writable(id: str | None, type: str, fields: Mapping[str, Any]) -> None:
    Labels(tags={"type": type})  # validates the type, which becomes the object's tag
    if not type.strip():
        raise UsageError("the type is blank")
    if id is not None:
        if not isinstance(id, str):
            raise UsageError("an id is text")
        key_for(id)
    if not isinstance(fields, Mapping) or not all(isinstance(name, str) for name in fields):
        raise UsageError("fields is a mapping whose names are text")
    if taken := [name for name in _OURS if name in fields]:
        raise UsageError(f"the field {taken[0]!r} is one that the check itself sets")
    try:
        _json(dict(fields))
    except (TypeError, ValueError, RecursionError):
        raise UsageError("fields holds a value that JSON cannot carry") from None


def require_utf8(file: IO[bytes]) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")()
    file.seek(0)
    try:
        while chunk := file.read(2**20):
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        raise UsageError("AWS's extended clients read only UTF-8, and the payload is not") from None


def _json(value: object) -> str:
    # The JSON is ASCII, so its length is its size in bytes, and no broker objects to a character.
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


_BY_REASON = {
    each.reason: each for each in (ChecksumMismatch, PayloadMissing, PayloadUnreadable, TooLarge)
}
# The last two are S3's answers to a version id and a key that it could never have stored.
_MISSING = {"NoSuchKey", "404", "NoSuchBucket", "InvalidArgument", "InvalidURI"}


class _MaybeUnversioned(Check):
    @property
    def address(self) -> dict[str, str]:
        return {name: value for name, value in super().address.items() if value}


def redeem(
    s3: Client, body: str | bytes, buckets: Sequence[str], max_bytes: int | None
) -> IO[bytes]:
    """Fetches and verifies a body's payload. A ref with no bucket means the first of `buckets`."""
    found = wire.read(body)
    if isinstance(found, Inline):
        return _inline(found, max_bytes)
    bucket = next(iter(buckets), "") if found.bucket is None else found.bucket
    if bucket not in buckets:
        raise BucketNotAllowed(f"the bucket {bucket[:80]!r} is not one that this reader may use")
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        _fetch(s3, bucket, found, file, max_bytes)
        _require_size(file.tell(), found.size)
        file.seek(0)
        on_failure.pop_all()
    return file


def _inline(found: Inline, max_bytes: int | None) -> IO[bytes]:
    if max_bytes is not None and len(found.data) > max_bytes:
        raise TooLarge(f"{len(found.data):,} bytes against a limit of {max_bytes:,}")
    _require_size(len(found.data), found.size)
    if found.sha256 not in (None, hashlib.sha256(found.data).hexdigest()):
        raise ChecksumMismatch("the bytes do not match the check's sha256")
    return io.BytesIO(found.data)


def _fetch(s3: Client, bucket: str, found: Pointer, file: IO[bytes], max_bytes: int | None) -> None:
    check = _MaybeUnversioned(bucket, found.key, found.version_id or "", 0, datetime.now(UTC))
    try:
        Payload(s3, check, max_bytes=max_bytes, sha256=found.sha256).fetch(file)
    except Unprocessable as failure:
        raise _BY_REASON[failure.reason](f"{check.uri!r}: {failure.detail}") from None
    except ClientError as error:
        if (code := aws_code(error)) not in _MISSING:
            raise
        raise PayloadMissing(f"{check.uri!r} does not exist; S3 answered {code}") from None


def _require_size(size: int, declared: int | None) -> None:
    if declared not in (None, size):
        raise ChecksumMismatch(f"the payload has {size:,} bytes, and its check says {declared:,}")
