"""The payloads' bucket in memory, as a consumer's role finds it on AWS.

The role may list the bucket and read under its prefix, and nothing else. Replies have the shapes
that botocore gives, where the stand-in's have only what the library itself reads.
"""

import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import quote_plus

from botocore.exceptions import ClientError
from botocore.response import StreamingBody
from botocore.utils import parse_to_aware_datetime

from claimcheck.model.errors import aws_code
from claimcheck.testing.stand_ins.s3 import S3
from claimcheck.testing.stand_ins.services import Reply

_PAGE = 1000
_STATUSES = {
    "304": 304,
    "AccessDenied": 403,
    "NoSuchKey": 404,
    "NoSuchVersion": 404,
    "MethodNotAllowed": 405,
    "PreconditionFailed": 412,
    "InvalidRange": 416,
    "InvalidPartNumber": 416,
}
_ENCODED = {"Key", "Prefix", "Delimiter", "StartAfter"}
_ENCODED |= {"Marker", "NextMarker", "KeyMarker", "NextKeyMarker"}


class Refusal(Exception):
    def __init__(self, code: str, message: str = "") -> None:
        self.code, self.status = code, _STATUSES.get(code, 400)
        self.message = message or HTTPStatus(self.status).phrase


class BucketView:
    def __init__(
        self,
        s3: S3,
        name: str,
        prefix: str = "",
        lock: AbstractContextManager[object] | None = None,
    ) -> None:
        self.name = name
        self._s3, self._prefix, self._lock = s3, prefix, lock or nullcontext()

    def answer(self, operation: str, request: Reply) -> Reply:
        allowed: dict[str, Callable[[Reply], Reply]] = {
            "GetObject": self._get,
            "HeadObject": self._head,
            "GetObjectTagging": self._tags,
            "GetObjectAttributes": self._attributes,
            "HeadBucket": lambda request: {"BucketRegion": "us-east-1"},
            "ListObjects": self._list,
            "ListObjectsV2": self._list_v2,
            "ListObjectVersions": self._list_versions,
        }
        if operation not in allowed:
            raise Refusal("AccessDenied", "a consumer may only list and read claim.bucket")
        with self._lock:
            return allowed[operation](request)

    def _read(self, operation: Callable[..., Reply], request: Reply) -> Reply:
        if not request["Key"].startswith(self._prefix):
            raise Refusal("AccessDenied", f"this consumer may read only under {self._prefix!r}")
        address = {x: request[x] for x in ("Bucket", "Key", "VersionId") if x in request}
        try:
            return operation(**address)
        except ClientError as error:
            raise Refusal(str(aws_code(error))) from None

    def _get(self, request: Reply) -> Reply:
        reply = self._read(self._s3.get_object, request)
        reply["AcceptRanges"] = "bytes"
        _require_conditions(request, reply)
        if request.get("PartNumber", 1) != 1:
            raise Refusal("InvalidPartNumber")
        body = reply["Body"].getvalue()
        if part := _range(request.get("Range", ""), len(body)):
            reply["ContentRange"] = f"bytes {part.start}-{part.stop - 1}/{len(body)}"
            body = body[part.start : part.stop]
        stream = StreamingBody(io.BytesIO(body), len(body))
        return reply | {"Body": stream, "ContentLength": len(body)}

    def _head(self, request: Reply) -> Reply:
        try:
            return {name: x for name, x in self._get(request).items() if name != "Body"}
        except Refusal as refusal:  # a reply to HEAD has no body, so its code is the bare status
            refusal.code = str(refusal.status)
            raise

    def _tags(self, request: Reply) -> Reply:
        _require_version(request)
        version = {"VersionId": request["VersionId"]}
        return self._read(self._s3.get_object_tagging, request) | version

    def _attributes(self, request: Reply) -> Reply:
        _require_version(request)
        found = self._read(self._s3.get_object, request)
        known = {
            "ETag": found["ETag"].strip('"'),
            "ObjectSize": found["ContentLength"],
            "StorageClass": "STANDARD",
        }
        wanted = {name: known[name] for name in request["ObjectAttributes"] if name in known}
        return wanted | {name: found[name] for name in ("LastModified", "VersionId")}

    def _list(self, request: Reply) -> Reply:
        marker = request.get("Marker", "")
        page, last = _page(self._current(request, marker), request, marker)
        more = {"NextMarker": _name(last)} if last and request.get("Delimiter") else {}
        return _listing(request, page, last, {"Marker": marker, **more}, Contents=_objects(page))

    def _list_v2(self, request: Reply) -> Reply:
        after = request.get("ContinuationToken") or request.get("StartAfter", "")
        page, last = _page(self._current(request, after), request, after)
        more: Reply = {"KeyCount": len(page)}
        more.update((x, request[x]) for x in ("ContinuationToken", "StartAfter") if x in request)
        if last:
            more["NextContinuationToken"] = _name(last)
        return _listing(request, page, last, more, Contents=_objects(page))

    def _list_versions(self, request: Reply) -> Reply:
        key, version_id = request.get("KeyMarker", ""), request.get("VersionIdMarker") or ""
        # Ids of one length sort by age, and a key's versions are listed newest first.
        entries = self._s3.entries(self.name, request.get("Prefix", ""), key)
        rest = (x for x in entries if x["Key"] > key or x["VersionId"] < version_id)
        page, last = _page(rest, request, key)
        more = {"KeyMarker": key, "VersionIdMarker": version_id}
        if last:
            more["NextKeyMarker"] = _name(last)
            more |= {"NextVersionIdMarker": last["VersionId"]} if "VersionId" in last else {}
        markers = [x for x in page if "Key" in x and "Size" not in x]
        return _listing(request, page, last, more, Versions=_objects(page), DeleteMarkers=markers)

    def _current(self, request: Reply, after: str) -> Iterator[Reply]:
        for each in self._s3.entries(self.name, request.get("Prefix", ""), after):
            if each["IsLatest"] and "Size" in each and each["Key"] > after:
                yield {name: each[name] for name in ("Key", "LastModified", "ETag", "Size")}


def _require_version(request: Reply) -> None:
    """Refuses a request that names no version, as IAM would.

    IAM has one action for a named version and another for the latest. The role lacks the second.
    """
    if not request.get("VersionId"):
        raise Refusal("AccessDenied", "a consumer may ask this only with a VersionId")


def _require_conditions(request: Reply, found: Reply) -> None:
    """Applies conditional headers. As in HTTP, an ETag condition overrules its date condition."""

    def matches(name: str) -> bool:
        return request[name].strip('"') in ("*", found["ETag"].strip('"'))

    def modified_after(name: str) -> bool:
        since: datetime = parse_to_aware_datetime(request[name]).astimezone(UTC)
        return bool(found["LastModified"] > since)

    if "IfMatch" in request:
        if not matches("IfMatch"):
            raise Refusal("PreconditionFailed")
    elif "IfUnmodifiedSince" in request and modified_after("IfUnmodifiedSince"):
        raise Refusal("PreconditionFailed")
    if "IfNoneMatch" in request:
        if matches("IfNoneMatch"):
            raise Refusal("304")
    elif "IfModifiedSince" in request and not modified_after("IfModifiedSince"):
        raise Refusal("304")


def _range(header: str, size: int) -> range | None:
    """Parses a Range header. None means the whole object, since S3 ignores an invalid range."""
    found = re.fullmatch(r"bytes=(\d*)-(\d*)", header)
    first, last = found.groups() if found else ("", "")
    if not (first or last) or (first and last and int(last) < int(first)):
        return None
    whole = range(size)
    if first:
        part = whole[int(first) : int(last) + 1 if last else None]
    else:
        part = whole[max(0, size - int(last)) :]
    if not part:
        raise Refusal("InvalidRange")
    return part


def _page(entries: Iterable[Reply], request: Reply, after: str) -> tuple[list[Reply], Reply | None]:
    """One page, with keys rolled up into their folders, and its last entry if more follow."""
    prefix, delimiter = request.get("Prefix", ""), request.get("Delimiter", "")

    def rolled_up() -> Iterator[Reply]:
        last_folder = after
        for each in entries:
            end = each["Key"].find(delimiter, len(prefix)) if delimiter else -1
            if end < 0:
                yield each
            elif (folder := each["Key"][: end + len(delimiter)]) != last_folder:
                last_folder = folder
                yield {"Prefix": folder}

    rest = rolled_up()
    page = list(itertools.islice(rest, max(0, min(request.get("MaxKeys", _PAGE), _PAGE))))
    has_more = next(rest, None) is not None
    return page, page[-1] if page and has_more else None


def _name(entry: Reply) -> str:
    return str(entry.get("Key") or entry["Prefix"])


def _objects(page: list[Reply]) -> list[Reply]:
    return [each | {"StorageClass": "STANDARD"} for each in page if "Size" in each]


def _listing(
    request: Reply, page: list[Reply], last: Reply | None, more: Reply, **lists: list[Reply]
) -> Reply:
    lists["CommonPrefixes"] = [each for each in page if "Prefix" in each]
    echoed = [name for name in request if name in ("Delimiter", "EncodingType")]
    reply: Reply = {
        "IsTruncated": last is not None,
        "Name": request["Bucket"],
        "Prefix": request.get("Prefix", ""),
        "MaxKeys": request.get("MaxKeys", _PAGE),
        **{name: request[name] for name in echoed},
        **more,
        **{name: entries for name, entries in lists.items() if entries},  # S3 omits an empty list
    }
    return dict(_url_encoded(reply)) if "EncodingType" in request else reply


def _url_encoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: quote_plus(each, safe="/") if name in _ENCODED else _url_encoded(each)
            for name, each in value.items()
        }
    return list(map(_url_encoded, value)) if isinstance(value, list) else value
