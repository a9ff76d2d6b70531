"""Putting one payload in the bucket, with its type and SHA-256 in the creating request."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any
from urllib.parse import quote, urlencode

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.model.config import Client
from claimcheck.model.errors import aws_code
from claimcheck.model.labels import MESSAGE_METADATA, Labels, as_headers
from claimcheck.model.names import TYPE_TAG
from claimcheck.s3.files import Source, rereadable

MAX_PARTS = 10_000
PARALLEL_PARTS = 6

# Given the arguments that name a part, its offset and its length: sends it, returns its receipt.
SendPart = Callable[[dict[str, Any], int, int], dict[str, Any]]


def upload_in_parts(
    s3: Client,
    creation: dict[str, Any],
    size: int,
    part_bytes: int,
    send: SendPart,
    **completion: str,
) -> dict[str, Any]:
    with parts_sent(s3, creation, size, part_bytes, send) as (upload, parts):
        listed = {"Parts": parts}
        return dict(s3.complete_multipart_upload(**upload, MultipartUpload=listed, **completion))


@contextmanager
def parts_sent(
    s3: Client, creation: dict[str, Any], size: int, part_bytes: int, send_part: SendPart
) -> Iterator[tuple[dict[str, str], list[dict[str, Any]]]]:
    """Gives the arguments that name the upload, and its parts' receipts. Any error aborts it."""
    part_bytes = max(part_bytes, -(-size // MAX_PARTS))
    upload = {"Bucket": creation["Bucket"], "Key": creation["Key"]}
    upload["UploadId"] = s3.create_multipart_upload(**creation)["UploadId"]

    def send(offset: int) -> dict[str, Any]:
        number = {"PartNumber": offset // part_bytes + 1}
        return number | send_part(upload | number, offset, min(part_bytes, size - offset))

    pool = ThreadPoolExecutor(PARALLEL_PARTS)
    try:
        yield upload, list(pool.map(send, range(0, size or 1, part_bytes)))  # at least one part
    except BaseException:
        pool.shutdown(cancel_futures=True)
        # If this fails too, the bucket's lifecycle rule clears the parts.
        with suppress(BotoCoreError, ClientError):
            s3.abort_multipart_upload(**upload)
        raise
    finally:
        pool.shutdown()


PART_BYTES = 8 * 2**20
Progress = Callable[[int, int], None]  # bytes sent, bytes in all


@dataclass(frozen=True)
class Upload:
    key: str
    version_id: str | None  # None when `if_absent` found the key taken
    size: int
    sha256: str

    @property
    def created(self) -> bool:
        return self.version_id is not None


@dataclass(frozen=True)
class Measured:
    file: IO[bytes]
    size: int
    sha256: str


@dataclass(frozen=True)
class Target:
    """Where a payload goes, and what is said of it there."""

    bucket: str
    key: str
    type: str | None
    labels: Labels = field(default_factory=Labels)
    packed_message: str = ""

    def request(self, payload: Measured) -> dict[str, Any]:
        tags = {**({TYPE_TAG: self.type} if self.type else {}), **self.labels.tags}
        message = {MESSAGE_METADATA: self.packed_message} if self.packed_message else {}
        return {
            "Bucket": self.bucket,
            "Key": self.key,
            **({"Tagging": urlencode(tags, quote_via=quote)} if tags else {}),
            "Metadata": as_headers(self.labels.metadata) | message | {"sha256": payload.sha256},
            "ChecksumAlgorithm": "CRC32",
        }


def measure(file: IO[bytes]) -> Measured:
    digest = hashlib.sha256()
    while chunk := file.read(2**20):
        digest.update(chunk)
    return Measured(file, file.tell(), digest.hexdigest())


def upload(
    s3: Client,
    source: Source | Measured,
    target: Target,
    *,
    if_absent: bool = False,
    progress: Progress | None = None,
) -> Upload:
    if not isinstance(source, Measured):
        with rereadable(source) as file:
            return upload(s3, measure(file), target, if_absent=if_absent, progress=progress)
    file, size, request = source.file, source.size, target.request(source)
    condition = {"IfNoneMatch": "*"} if if_absent else {}
    sender = PartSender(s3, source, progress)
    try:
        if size <= PART_BYTES:
            file.seek(0)
            response = s3.put_object(**request, **condition, Body=file.read(size))
        else:
            response = upload_in_parts(s3, request, size, PART_BYTES, sender.send, **condition)
        version_id = response.get("VersionId", "null")
    except ClientError as error:
        if not (if_absent and aws_code(error) == "PreconditionFailed"):
            raise
        version_id = None
    sender.progress(size, size)
    return Upload(target.key, version_id, size, source.sha256)


class PartSender:
    def __init__(self, s3: Client, payload: Measured, progress: Progress | None) -> None:
        self._s3, self._file, self._size = s3, payload.file, payload.size
        self._sent = 0
        self._lock = threading.Lock()
        self.progress = progress or (lambda sent, size: None)
        self.progress(0, payload.size)

    def send(self, part: dict[str, Any], offset: int, length: int) -> dict[str, Any]:
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(length)
        response = self._s3.upload_part(**part, Body=data, ChecksumAlgorithm="CRC32")
        with self._lock:
            self._sent += length
            self.progress(self._sent, self._size)
        return {name: response[name] for name in ("ETag", "ChecksumCRC32") if name in response}
