"""Buckets. Any name is a versioned bucket, unless `create_bucket` made it. No checksum is kept."""

import bisect
import hashlib
import io
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import IO, Any
from urllib.parse import parse_qsl, quote_plus

from claimcheck.testing.stand_ins.services import Reply, refusal

REAL_ID_LENGTH = 32  # of the version ids that S3 gives
_MIN_PART_BYTES = 5 * 2**20
_HEADERS = ("CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage")
_ARCHIVES = ("GLACIER", "DEEP_ARCHIVE")


@dataclass
class Stored:
    """A version, a delete marker, or an upload that is not complete."""

    bucket: str
    key: str
    number: int  # its place among the key's versions, which is taken when its upload starts
    time: datetime
    headers: dict[str, str]
    metadata: dict[str, str]
    tags: dict[str, str]
    version_id: str = "null"
    body: bytes = b""
    etag: str = ""
    is_marker: bool = False
    parts: dict[int, bytes] = field(default_factory=dict)


class S3:
    """S3 in memory. Version ids are v1, v2 and so on, padded with zeros to `id_length`."""

    def __init__(self, clock: Callable[[], float], page: int = 1000, id_length: int = 0) -> None:
        self._id_length = id_length
        self.buckets: dict[str, dict[tuple[str, str], Stored]] = defaultdict(dict)
        self.on_put: Callable[[Stored], None] = lambda stored: None
        self.on_delete: Callable[[Stored], None] = lambda stored: None
        # Hears every event that a bucket would give EventBridge.
        self.on_event: Callable[[Reply], None] = lambda event: None
        self.on_list: Callable[[int], None] = lambda entries: None
        self._clock, self._page, self._numbers = clock, page, itertools.count(1)
        self._versioning: dict[str, str | None] = defaultdict(lambda: "Enabled")
        self._uploads: dict[tuple[str, str, str], Stored] = {}
        self._keys: dict[str, list[str]] = defaultdict(list)  # sorted
        self._history: dict[tuple[str, str], list[Stored]] = {}  # newest first
        self._null_numbers: dict[tuple[str, str], int] = {}  # a listing may resume after `null`

    def create_bucket(self, Bucket: str) -> Reply:
        self._versioning[Bucket] = None
        return {}

    def put_bucket_versioning(self, Bucket: str, VersioningConfiguration: Reply) -> Reply:
        self._versioning[Bucket] = VersioningConfiguration["Status"]
        return {}

    def get_bucket_versioning(self, Bucket: str) -> Reply:
        return {"Status": status} if (status := self._versioning[Bucket]) else {}

    def put_object(
        self,
        Bucket: str,
        Key: str,
        Body: bytes | str | IO[bytes] = b"",
        Metadata: dict[str, str] | None = None,
        Tagging: str = "",
        **more: Any,
    ) -> Reply:
        started = self._start(Bucket, Key, more | {"Metadata": Metadata, "Tagging": Tagging})
        return self._commit(started, _bytes(Body), more.get("IfNoneMatch"))

    def copy_object(self, Bucket: str, Key: str, CopySource: Reply, **more: Any) -> Reply:
        source, copy = self._find(**CopySource), self._start(Bucket, Key, more)
        if more.get("MetadataDirective") != "REPLACE":
            copy.headers, copy.metadata = source.headers, source.metadata
        if more.get("TaggingDirective") != "REPLACE":
            copy.tags = dict(source.tags)
        return self._commit(copy, source.body, more.get("IfNoneMatch"))

    def head_object(self, **address: Any) -> Reply:
        return self._described(self._find(**address, is_head=True))

    def get_object(self, **address: Any) -> Reply:
        stored = self._find(**address)
        if stored.headers.get("StorageClass") in _ARCHIVES:
            raise refusal("InvalidObjectState")
        tags = {"TagCount": len(stored.tags)} if stored.tags else {}
        return {"Body": io.BytesIO(stored.body), **tags} | self._described(stored)

    def get_object_tagging(self, **address: Any) -> Reply:
        return {"TagSet": [{"Key": k, "Value": v} for k, v in self._find(**address).tags.items()]}

    def put_object_tagging(self, Tagging: Reply, **address: Any) -> Reply:
        stored = self._find(**address)
        stored.tags = {each["Key"]: each["Value"] for each in Tagging["TagSet"]}
        self._announce("Object Tags Added", stored)
        return {}

    def delete_object_tagging(self, **address: Any) -> Reply:
        (stored := self._find(**address)).tags = {}
        self._announce("Object Tags Deleted", stored)
        return {}

    def delete_object(self, Bucket: str, Key: str, VersionId: str = "") -> Reply:
        if VersionId or not self._versioning[Bucket]:
            stored = self.buckets[Bucket].get((Key, VersionId or "null"))
            self._remove(Bucket, Key, VersionId or "null")
            if stored:
                self._announce("Object Deleted", stored, "Permanently Deleted")
            return {}
        marker = self._start(Bucket, Key, {})
        marker.is_marker = True
        return self._commit(marker, b"") | {"DeleteMarker": True}

    def delete_objects(self, Bucket: str, Delete: Reply) -> Reply:
        for each in Delete["Objects"]:
            self.delete_object(Bucket, **each)
        return {"Deleted": Delete["Objects"]}

    def create_multipart_upload(self, Bucket: str, Key: str, **more: Any) -> Reply:
        upload = self._start(Bucket, Key, more)
        self._uploads[Bucket, Key, id := f"u{upload.number}"] = upload
        return {"UploadId": id}

    def upload_part(
        self, PartNumber: int, Body: bytes | IO[bytes], ChecksumAlgorithm: str = "", **upload: str
    ) -> Reply:
        self._upload(**upload).parts[PartNumber] = part = _bytes(Body)
        return {"ETag": _etag(part)}

    def upload_part_copy(self, CopySource: Reply, CopySourceRange: str, **part: Any) -> Reply:
        first, last = map(int, CopySourceRange.removeprefix("bytes=").split("-"))
        body = self._find(**CopySource).body[first : last + 1]
        return {"CopyPartResult": self.upload_part(Body=body, **part)}

    def list_parts(self, **upload: str) -> Reply:
        parts = sorted(self._upload(**upload).parts.items())
        return _lists(Parts=[{"PartNumber": n, "ETag": _etag(x), "Size": len(x)} for n, x in parts])

    def complete_multipart_upload(
        self, MultipartUpload: Reply, IfNoneMatch: str = "", **address: str
    ) -> Reply:
        upload, receipts = self._upload(**address), MultipartUpload["Parts"]
        parts = [upload.parts.get(each["PartNumber"], b"") for each in receipts]
        if [each["ETag"] for each in receipts] != list(map(_etag, parts)):
            raise refusal("InvalidPart")
        if any(len(part) < _MIN_PART_BYTES for part in parts[:-1]):
            raise refusal("EntityTooSmall")
        reply = self._commit(upload, b"".join(parts), IfNoneMatch)
        return reply | self.abort_multipart_upload(**address)

    def abort_multipart_upload(self, Bucket: str, Key: str, UploadId: str) -> Reply:
        self._upload(Bucket, Key, UploadId).parts.clear()
        del self._uploads[Bucket, Key, UploadId]
        return {}

    def list_multipart_uploads(
        self,
        Bucket: str,
        Prefix: str = "",
        KeyMarker: str = "",
        UploadIdMarker: str = "",
        MaxUploads: int = 1000,
        EncodingType: str = "",
    ) -> Reply:
        found = [
            {"Key": quote_plus(key, safe="/") if EncodingType else key, "UploadId": id}
            for bucket, key, id in sorted(self._uploads)
            if bucket == Bucket and key.startswith(Prefix)
            if (key, id) > (KeyMarker, UploadIdMarker)
        ]
        reply = _lists(Uploads=found[:MaxUploads])
        if found[MaxUploads:]:
            last = found[MaxUploads - 1]
            reply |= {"NextKeyMarker": last["Key"], "NextUploadIdMarker": last["UploadId"]}
            reply["IsTruncated"] = True
        return reply | ({"EncodingType": EncodingType} if EncodingType else {})

    def list_objects_v2(self, Bucket: str, Prefix: str = "") -> Reply:
        current = [x for x in map(self._entry, self._from(Bucket, Prefix)) if x["IsLatest"]]
        return _lists(Contents=[each for each in current if "Size" in each])

    def list_object_versions(
        self,
        Bucket: str,
        Prefix: str = "",
        KeyMarker: str = "",
        VersionIdMarker: str = "v0",
        MaxKeys: int | None = None,
    ) -> Reply:
        is_null = VersionIdMarker == "null"
        last = self._null_numbers[Bucket, KeyMarker] if is_null else int(VersionIdMarker[1:])
        rest = self._from(Bucket, Prefix, KeyMarker, last)
        page = list(itertools.islice(rest, MaxKeys or self._page))
        self.on_list(len(page))
        reply = _lists(
            Versions=[self._entry(each) for each in page if not each.is_marker],
            DeleteMarkers=[self._entry(each) for each in page if each.is_marker],
        )
        if next(rest, None):
            reply |= {"NextKeyMarker": page[-1].key, "NextVersionIdMarker": page[-1].version_id}
            reply["IsTruncated"] = True
        return reply

    def entries(self, bucket: str, prefix: str, first_key: str) -> Iterator[Reply]:
        """Every version and marker from that key on, with no pages. A marker has no `Size`."""
        return map(self._entry, self._from(bucket, prefix, first_key, sys.maxsize))

    def _from(
        self, bucket: str, prefix: str, first_key: str = "", before: int = 0
    ) -> Iterator[Stored]:
        """Yields versions in listing order.

        Those of `first_key` must be numbered below `before`.
        """
        keys = self._keys[bucket]
        for index in range(bisect.bisect_left(keys, max(prefix, first_key)), len(keys)):
            if not keys[index].startswith(prefix):
                return
            own, start = self._history[bucket, keys[index]], 0
            if keys[index] == first_key:
                start = bisect.bisect_right(own, -before, key=lambda each: -each.number)
            yield from itertools.islice(own, start, None)

    def _entry(self, stored: Stored) -> Reply:
        entry: Reply = {"Key": stored.key, "VersionId": stored.version_id}
        newest = self._history[stored.bucket, stored.key][0]
        entry |= {"LastModified": stored.time, "IsLatest": stored is newest}
        return (
            entry if stored.is_marker else entry | {"Size": len(stored.body), "ETag": stored.etag}
        )

    def _described(self, stored: Stored) -> Reply:
        sizes = {
            "ContentLength": len(stored.body),
            "LastModified": stored.time,
            "ETag": stored.etag,
        }
        return {"Metadata": dict(stored.metadata), **sizes, **stored.headers, **self._id(stored)}

    def _id(self, stored: Stored) -> Reply:
        return {"VersionId": stored.version_id} if self._versioning[stored.bucket] else {}

    def _start(self, bucket: str, key: str, request: Reply) -> Stored:
        headers = {name: request[name] for name in (*_HEADERS, "StorageClass") if name in request}
        headers["ContentType"] = request.get("ContentType", "binary/octet-stream")
        metadata = {name.lower(): x for name, x in (request.get("Metadata") or {}).items()}
        tags = dict(parse_qsl(request.get("Tagging", ""), keep_blank_values=True))
        now = datetime.fromtimestamp(int(self._clock()), UTC)
        return Stored(bucket, key, next(self._numbers), now, headers, metadata, tags)

    def _commit(self, stored: Stored, body: bytes, if_none_match: str | None = None) -> Reply:
        bucket, key = place = stored.bucket, stored.key
        if if_none_match and place in self._history and not self._history[place][0].is_marker:
            raise refusal("PreconditionFailed")
        if self._versioning[bucket] == "Enabled":
            stored.version_id = "v" + str(stored.number).zfill(self._id_length - 1)
        else:
            self._remove(bucket, key, "null")
            self._null_numbers[place] = stored.number
        if place not in self._history:
            bisect.insort(self._keys[bucket], key)
        bisect.insort(self._history.setdefault(place, []), stored, key=lambda each: -each.number)
        stored.body, self.buckets[bucket][key, stored.version_id] = body, stored
        stored.etag = _etag(body)
        if stored.is_marker:
            self._announce("Object Deleted", stored, "Delete Marker Created")
        else:
            self.on_put(stored)
            self._announce("Object Created", stored)
        return self._id(stored)

    def _announce(self, kind: str, stored: Stored, deletion: str = "") -> None:
        about: Reply = {"key": stored.key, "version-id": stored.version_id}
        if "Tags" not in kind:
            about["sequencer"] = f"{stored.number:018X}"
        if kind == "Object Created":
            about["size"] = len(stored.body)
        detail = {"bucket": {"name": stored.bucket}, "object": about}
        time = datetime.fromtimestamp(int(self._clock()), UTC).isoformat()
        event = {"version": "0", "source": "aws.s3", "detail-type": kind, "time": time}
        self.on_event(
            event | {"detail": detail | ({"deletion-type": deletion} if deletion else {})}
        )

    def _remove(self, bucket: str, key: str, version_id: str) -> None:
        if stored := self.buckets[bucket].pop((key, version_id), None):
            self._history[bucket, key].remove(stored)
            if not self._history[bucket, key]:
                del self._history[bucket, key]
                del self._keys[bucket][bisect.bisect_left(self._keys[bucket], key)]
            if not stored.is_marker:
                self.on_delete(stored)

    def _find(
        self,
        Bucket: str,
        Key: str,
        VersionId: str = "",
        is_head: bool = False,
        ChecksumMode: str = "",
    ) -> Stored:
        """Finds a version, or raises S3's error.

        For HEAD, which has no body, that is the status.
        """
        newest = next(iter(self._history.get((Bucket, Key), [])), None)
        stored = self.buckets[Bucket].get((Key, VersionId)) if VersionId else newest
        if stored and not stored.is_marker:
            return stored
        if stored and VersionId:
            raise refusal("405" if is_head else "MethodNotAllowed")
        code = "404" if is_head else "NoSuchVersion" if VersionId else "NoSuchKey"
        headers = {"x-amz-delete-marker": "true"} if stored else {}
        raise refusal(code, ResponseMetadata={"HTTPHeaders": headers})

    def _upload(self, Bucket: str, Key: str, UploadId: str) -> Stored:
        if (Bucket, Key, UploadId) not in self._uploads:
            raise refusal("NoSuchUpload")
        return self._uploads[Bucket, Key, UploadId]


def _lists(**lists: list[Reply]) -> Reply:
    """Builds a listing's reply. As in S3, an empty list is left out."""
    return {"IsTruncated": False} | {name: entries for name, entries in lists.items() if entries}


def _bytes(body: bytes | str | IO[bytes]) -> bytes:
    if isinstance(body, str):
        return body.encode()
    return bytes(body) if isinstance(body, bytes | bytearray) else body.read()


def _etag(part: bytes) -> str:
    return f'"{hashlib.md5(part, usedforsecurity=False).hexdigest()}"'
