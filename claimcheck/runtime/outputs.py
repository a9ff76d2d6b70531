"""A consumer's outputs: writing its own, and reading those that its upstreams committed."""

import hashlib
import io
import json
import mimetypes
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import IO, Any
from urllib.parse import quote, urlencode

from botocore.exceptions import ClientError

from claimcheck.ledger.content import digest_of
from claimcheck.ledger.row import Row
from claimcheck.model.checks import Check
from claimcheck.model.config import Client
from claimcheck.model.errors import Unprocessable, aws_code
from claimcheck.model.labels import as_headers
from claimcheck.model.names import ORDER_METADATA, manifest_key, output_key, version_prefix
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


# Every delivery of a later step, and so of each of its parts, reads the row that lists them.
MAX_LISTED_BYTES = 10_000


class Outputs:
    """One run's. They go under the payload's version id, unless the run has a folder of its own.

    `check` is the payload's. With `digests`, each is summed, so that a mirror can tell which of its
    parts are unchanged. Threads may write at the same time.
    """

    def __init__(
        self, s3: Client, bucket: str | None, check: Check, row: Row, *, digests: bool = False
    ) -> None:
        self._s3, self._bucket, self._check, self._row = s3, bucket, check, row
        self._digests = digests
        self._order = {ORDER_METADATA: row.uploaded or check.order}
        self._written: dict[str, str] = {}  # version ids by name; empty where S3 gave none

    def record(self) -> tuple[dict[str, str] | None, str | None]:
        """All that the run has written: as a list for the row or else, if they are too many, as a
        manifest, which this stores. With neither, the bucket's latest have to stand in."""
        row, key = self._row, manifest_key(self._row.key, self._row.run_folder)
        manifest = row.run.written_manifest
        if manifest and not self._written:
            return None, manifest
        earlier = (
            read_manifest(self._s3, str(self._bucket), key, manifest) if manifest else row.written
        )
        if not all((written := earlier | self._written).values()):
            return None, None
        if len(text := json.dumps(written)) <= MAX_LISTED_BYTES:
            return written, None
        stored = self._s3.put_object(
            Bucket=self._bucket,
            Key=key,
            Body=text.encode(),
            ContentType="application/json",
            Metadata=self._order,
        )
        if not (version_id := stored.get("VersionId")):
            return None, None
        ids = digest_of(sorted(each.partition(" ")[0] for each in written.values()))
        return None, f"{version_id} {len(written)} {ids}"

    def write(self, name: str, data: bytes | IO[bytes], content_type: str | None) -> str:
        target = self._target(name)
        guessed, compression = mimetypes.guess_type(name)  # a.json.gz is no JSON
        kind = content_type or (not compression and guessed) or "application/octet-stream"
        request: dict[str, Any] = {**target, "ContentType": kind, "Metadata": self._order}
        file = io.BytesIO(data) if isinstance(data, bytes) else data
        file.seek(0, os.SEEK_END)
        size = file.tell()
        file.seek(0)
        digest = ""
        if self._digests:
            digest = " " + hashlib.file_digest(file, "sha256").hexdigest()[:32]  # type: ignore[call-overload]
            file.seek(0)
        if size <= MAX_SINGLE_WRITE_BYTES:
            stored = self._s3.put_object(**request, Body=data)
        else:
            request["ChecksumAlgorithm"] = "CRC32"
            send = PartSender(self._s3, Measured(file, size, sha256=""), None).send
            stored = upload_in_parts(self._s3, request, size, PART_BYTES, send)
        self._written[name] = (version_id := stored.get("VersionId", "")) and version_id + digest
        return target["Key"]

    def copy(self, name: str, headers: dict[str, Any], tags: dict[str, str]) -> str:
        target = self._target(name)
        self._written[name] = self._version_of(target) or self._copy(target, headers, tags)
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
        key = output_key(self._row.key, self._row.run_folder, name)
        return {"Bucket": self._bucket, "Key": key}


class CommittedOutputs(Mapping[str, Payload]):
    """The versions that a commit names, so that a fenced worker's late write is never read.

    A manifest is read only when someone asks for a name.
    """

    def __init__(
        self, s3: Client, bucket: str | None, row: Row, out_of_time: Callable[[], bool]
    ) -> None:
        self._s3, self._bucket, self._row, self._out_of_time = s3, bucket, row, out_of_time
        self._prefix = version_prefix(row.key, row.commit_folder)
        self._manifest = row.commit and row.commit.manifest

    @cached_property
    def stored(self) -> dict[str, tuple[str, str]]:
        """By name: its version id and, in a mirror, a digest of its bytes."""
        s3, bucket, row = self._s3, self._bucket, self._row
        if not (bucket and row.commit):
            return {}
        named = row.listed_outputs
        if self._manifest:
            key = manifest_key(row.key, row.commit_folder)
            named = read_manifest(s3, bucket, key, self._manifest)
        elif named is None:  # an early release named none, so the latest in the bucket stand in
            current = (x.check for x in versions(s3, bucket, self._prefix) if not x.replaced_at)
            named = {each.key.removeprefix(self._prefix): each.version_id for each in current}
        return {name: value.partition(" ")[::2] for name, value in named.items()}

    def __getitem__(self, name: str) -> Payload:
        key, (version_id, _) = self._prefix + name, self.stored[name]
        check = Check(str(self._bucket), key, version_id, 0, datetime.now(UTC))
        return Payload(self._s3, check, self._out_of_time)

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        if self._manifest and self._bucket:
            return int(self._manifest.split(" ")[1])
        return len(self.stored)


def read_manifest(s3: Client, bucket: str, key: str, manifest: str) -> dict[str, str]:
    file, version_id = io.BytesIO(), manifest.partition(" ")[0]
    Payload(s3, Check(bucket, key, version_id, 0, datetime.now(UTC))).fetch(file)
    return dict(json.loads(file.getvalue()))
