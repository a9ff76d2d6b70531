"""Putting one payload in the bucket, with its type and SHA-256 in the creating request."""

import hashlib
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, urlencode

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.model.config import Client
from claimcheck.model.errors import UsageError, aws_code
from claimcheck.model.labels import Labels, as_headers
from claimcheck.model.names import TYPE_TAG
from claimcheck.s3.files import rewind_if_at_end, zip_folder

MAX_PARTS = 10_000
PARALLEL_PARTS = 6

# Given the arguments that name a part, its offset and its length: sends it, returns its receipt.
SendPart = Callable[[dict[str, Any], int, int], dict[str, Any]]


def upload_in_parts(
    s3: Client,
    creation: dict[str, Any],
    completion: dict[str, Any],
    *,
    size: int,
    part_bytes: int,
    send_part: SendPart,
) -> dict[str, Any]:
    with parts_sent(s3, creation, size, part_bytes, send_part) as (upload, parts):
        return dict(
            s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts}, **completion)
        )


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
Source = str | os.PathLike[str] | bytes | IO[bytes]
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


def upload(s3: Client, source: Source, **options: Any) -> Upload:
    """Takes the options of `upload_measured`."""
    with rereadable(source) as file:
        return upload_measured(s3, measure(file), **options)


def measure(file: IO[bytes]) -> Measured:
    digest = hashlib.sha256()
    while chunk := file.read(2**20):
        digest.update(chunk)
    return Measured(file, file.tell(), digest.hexdigest())


def upload_measured(
    s3: Client,
    payload: Measured,
    *,
    bucket: str,
    key: str,
    type: str,
    if_absent: bool = False,
    progress: Progress = lambda sent, size: None,
    labels: Labels | None = None,
) -> Upload:
    file, size = payload.file, payload.size
    request = creation_request(payload, bucket, key, type, labels or Labels())
    condition = {"IfNoneMatch": "*"} if if_absent else {}
    progress(0, size)
    try:
        if size <= PART_BYTES:
            file.seek(0)
            response = s3.put_object(**request, **condition, Body=file.read(size))
        else:
            sender = PartSender(s3, file, size, progress)
            response = upload_in_parts(
                s3, request, condition, size=size, part_bytes=PART_BYTES, send_part=sender.send
            )
        version_id = response.get("VersionId", "null")
    except ClientError as error:
        if not (if_absent and aws_code(error) == "PreconditionFailed"):
            raise
        version_id = None
    progress(size, size)
    return Upload(key, version_id, size, payload.sha256)


def creation_request(
    payload: Measured, bucket: str, key: str, type: str, labels: Labels
) -> dict[str, Any]:
    return {
        "Bucket": bucket,
        "Key": key,
        "Tagging": urlencode({TYPE_TAG: type, **labels.tags}, quote_via=quote),
        "Metadata": as_headers(labels.metadata) | {"sha256": payload.sha256},
        "ChecksumAlgorithm": "CRC32",
    }


class PartSender:
    def __init__(self, s3: Client, file: IO[bytes], size: int, progress: Progress) -> None:
        self._s3 = s3
        self._file = file
        self._size = size
        self._progress = progress
        self._sent = 0
        self._lock = threading.Lock()

    def send(self, part: dict[str, Any], offset: int, length: int) -> dict[str, Any]:
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(length)
        response = self._s3.upload_part(**part, Body=data, ChecksumAlgorithm="CRC32")
        with self._lock:
            self._sent += length
            self._progress(self._sent, self._size)
        return {name: response[name] for name in ("ETag", "ChecksumCRC32") if name in response}


@contextmanager
def rereadable(source: Source) -> Iterator[IO[bytes]]:
    """The digest goes in the first request, so every source has to be read twice."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source)
    elif isinstance(source, str | os.PathLike) and Path(source).is_file():
        with Path(source).open("rb") as file:
            yield file
    else:
        with tempfile.TemporaryFile() as spool:
            if not isinstance(source, str | os.PathLike):
                if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
                    raise UsageError(
                        "a payload is bytes, a path or a binary stream, opened with 'rb'"
                    )
                rewind_if_at_end(source)
                shutil.copyfileobj(source, spool)
            elif Path(source).is_dir():
                zip_folder(Path(source), spool)
            else:  # a named pipe, or nothing at all, which `open` reports
                with Path(source).open("rb") as pipe:
                    shutil.copyfileobj(pipe, spool)
            spool.seek(0)
            yield spool
