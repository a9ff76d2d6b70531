"""The bodies that `check_in` writes, and what it refuses to put in one."""

import codecs
import json
from collections.abc import Mapping
from typing import IO, Any

from claimcheck.core.errors import UsageError
from claimcheck.core.ids import key_for
from claimcheck.core.labels import Labels

_OURS = ("claimId", "type", "payload")


def check_body(id: str, type: str, fields: Mapping[str, Any], payload: dict[str, Any]) -> str:
    return _json({"claimId": id, "type": type, **fields, "payload": payload})


def extended_body(class_name: str, bucket: str, key: str) -> str:
    return _json([class_name, {"s3BucketName": bucket, "s3Key": key}])


def require_writable(id: str | None, type: str, fields: Mapping[str, Any]) -> None:
    Labels(tags={"type": type})  # it becomes the object's tag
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
    # ASCII, so that its length is its size and no broker objects to a character.
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
