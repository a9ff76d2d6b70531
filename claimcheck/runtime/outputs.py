"""A consumer's outputs: writing its own, and reading those that its upstreams committed."""

import io
import mimetypes
import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import IO, Any
from urllib.parse import quote, urlencode

from botocore.exceptions import ClientError

from claimcheck.ledger.row import Row
from claimcheck.model.checks import Check
from claimcheck.model.config import Client
from claimcheck.model.errors import Unprocessable, aws_code
from claimcheck.model.labels import as_headers
from claimcheck.model.names import ORDER_METADATA, output_key, version_prefix
from claimcheck.model.states import Reason
from claimcheck.s3.downloads import Payload
from claimcheck.s3.uploads import PART_BYTES, Measured, PartSender, upload_in_parts
from claimcheck.s3.versions import versions

# S3 sends nothing until a copy ends, so each must fit within the client's read timeout.
MAX_SINGLE_COPY_BYTES = COPY_PART_BYTES = 100 * 10**6
MAX_SINGLE_WRITE_BYTES = 100 * 10**6
_SLOW_COPY_BYTES_PER_SECOND = 5 * 10**6
_MIN_PART_BYTES = 5 * 2**20
_MAX_METADATA_BYTES = 2000
_KEPT_HEADERS = (
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
)


class Outputs:
    """They go under the payload's version id, unless the run has a `folder` of its own."""

    def __init__(
        self, s3: Client, bucket: str | None, check: Check, uploaded: str = "", folder: str = ""
    ) -> None:
        self._folder = folder or check.version_id
        self.written: dict[str, str] = {}  # version ids by name; empty where S3 gave none
        self._s3 = s3
        self._bucket = bucket
        self._check = check
        self._order = {ORDER_METADATA: uploaded or check.order}

    def write(self, name: str, data: bytes | IO[bytes], content_type: str | None) -> str:
        target = self._target(name)
        guessed, compression = mimetypes.guess_type(name)  # a.json.gz is no JSON
        kind = content_type or (not compression and guessed) or "application/octet-stream"
        request: dict[str, Any] = {**target, "ContentType": kind, "Metadata": self._order}
        file = io.BytesIO(data) if isinstance(data, bytes) else data
        file.seek(0, os.SEEK_END)
        size = file.tell()
        file.seek(0)
        if size <= MAX_SINGLE_WRITE_BYTES:
            stored = self._s3.put_object(**request, Body=data)
        else:
            request["ChecksumAlgorithm"] = "CRC32"
            send = PartSender(self._s3, Measured(file, size, sha256=""), None).send
            stored = upload_in_parts(self._s3, request, size, PART_BYTES, send)
        self.written[name] = stored.get("VersionId", "")
        return target["Key"]

    def copy(self, name: str, headers: dict[str, Any], tags: dict[str, str]) -> str:
        target = self._target(name)
        self.written[name] = self._version_of(target) or self._copy(target, headers, tags)
        return target["Key"]

    def _copy(self, target: dict[str, str], headers: dict[str, Any], tags: dict[str, str]) -> str:
        request: dict[str, Any] = target | {h: headers[h] for h in _KEPT_HEADERS if h in headers}
        request["Metadata"] = self._copied_metadata(headers["Metadata"])
        if tags:
            request["Tagging"] = urlencode(tags, quote_via=quote)
        try:
            if headers["ContentLength"] <= self._in_time(MAX_SINGLE_COPY_BYTES):
                return self._copy_whole(request)
            return self._copy_in_parts(request, headers["ContentLength"])
        except ClientError as error:
            # Another worker made the copy between our look and our write.
            if aws_code(error) != "PreconditionFailed":
                raise
        return self._version_of(target) or ""

    def _in_time(self, size: int) -> int:
        return min(size, int(self._s3.meta.config.read_timeout * _SLOW_COPY_BYTES_PER_SECOND))

    def _copy_whole(self, request: dict[str, Any]) -> str:
        copied = self._s3.copy_object(
            **request,
            CopySource=self._check.address,
            MetadataDirective="REPLACE",
            TaggingDirective="REPLACE",
            AnnotationDirective="EXCLUDE",  # copying them needs permissions at both ends
            IfNoneMatch="*",
        )
        return str(copied.get("VersionId", ""))

    def _copy_in_parts(self, request: dict[str, Any], size: int) -> str:
        def copy_part(part: dict[str, Any], offset: int, length: int) -> dict[str, Any]:
            response = self._s3.upload_part_copy(
                **part,
                CopySource=self._check.address,
                CopySourceRange=f"bytes={offset}-{offset + length - 1}",
            )
            return {"ETag": response["CopyPartResult"]["ETag"]}

        part_bytes = max(_MIN_PART_BYTES, self._in_time(COPY_PART_BYTES))
        copied = upload_in_parts(self._s3, request, size, part_bytes, copy_part, IfNoneMatch="*")
        return str(copied.get("VersionId", ""))

    def _copied_metadata(self, metadata: dict[str, str]) -> dict[str, str]:
        copied = as_headers(metadata)
        stamped = copied | self._order
        fits = sum(len(name) + len(value) for name, value in stamped.items()) <= _MAX_METADATA_BYTES
        return stamped if fits else copied

    def _version_of(self, target: dict[str, str]) -> str | None:
        try:
            return str(self._s3.head_object(**target)["VersionId"])
        except ClientError as error:
            if aws_code(error) == "404":
                return None
            raise

    def _target(self, name: str) -> dict[str, str]:
        if self._bucket is None:
            raise Unprocessable(
                Reason.REJECTED,
                "the handler wrote an output, so its add_consumer call needs output=True",
            )
        key = output_key(self._check.key, self._folder, name)
        return {"Bucket": self._bucket, "Key": key}


def committed_outputs(
    s3: Client, bucket: str | None, row: Row, out_of_time: Callable[[], bool]
) -> dict[str, Payload]:
    """The versions that the commit names, so that a fenced worker's late write is never read."""
    prefix, named = version_prefix(row.key, row.commit_folder), row.outputs
    if not bucket:
        return {}
    if named is None:  # a row of format 1 names none, so the latest in the bucket stand in
        current = (x.check for x in versions(s3, bucket, prefix) if x.replaced_at is None)
        named = {each.key.removeprefix(prefix): each.version_id for each in current}
    return {
        name: Payload(s3, Check(bucket, prefix + name, id, 0, datetime.now(UTC)), out_of_time)
        for name, id in named.items()
    }
