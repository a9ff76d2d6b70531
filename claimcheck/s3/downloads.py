"""Read-only access to one version's bytes, verified in one pass."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import IO, Any, Protocol

from botocore import httpchecksum
from botocore.exceptions import ClientError

from claimcheck.model.checks import Check
from claimcheck.model.config import Client
from claimcheck.model.errors import FetchInterrupted, Unprocessable, aws_code
from claimcheck.model.states import Reason


class Hash(Protocol):
    def update(self, data: bytes, /) -> None: ...
    def digest(self) -> bytes: ...


ALGORITHMS: dict[str, Callable[[], Hash]] = {
    "SHA256": hashlib.sha256,
    "SHA512": hashlib.sha512,
    "SHA1": hashlib.sha1,
    "CRC64NVME": httpchecksum.CrtCrc64NvmeChecksum,
    "CRC32C": httpchecksum.CrtCrc32cChecksum,
    "CRC32": httpchecksum.CrtCrc32Checksum,
    "XXHASH128": httpchecksum.CrtXxhash128Checksum,
    "XXHASH3": httpchecksum.CrtXxhash3Checksum,
    "XXHASH64": httpchecksum.CrtXxhash64Checksum,
    "MD5": hashlib.md5,
}


class CompositeHash:
    """The hash of the parts' joined digests, which is how S3 sums a multipart upload."""

    def __init__(self, new: Callable[[], Hash], part_sizes: Iterable[int]) -> None:
        self._new = new
        self._sizes = iter(part_sizes)
        self._whole = new()
        self._part = new()
        self._left = next(self._sizes, None)

    def update(self, data: bytes, /) -> None:
        # Slices are copied, since awscrt's XXHASH takes no memoryview.
        view = memoryview(data)
        while self._left is not None and len(view) >= self._left:
            self._part.update(bytes(view[: self._left]))
            view = view[self._left :]
            self._whole.update(self._part.digest())
            self._part = self._new()
            self._left = next(self._sizes, None)
        if self._left is not None:
            self._part.update(bytes(view))
            self._left -= len(view)

    def digest(self) -> bytes:
        self.update(b"")  # closes the one empty part of an empty object
        return self._whole.digest()


@dataclass(frozen=True)
class Expectation:
    integrity: str
    source: str
    digest: bytes
    hash: Hash


def expectation(
    response: Mapping[str, Any], part_sizes: Callable[[], list[int]], sha256: str | None = None
) -> Expectation | None:
    """The strongest verification that a GetObject response allows; None leaves only its length."""
    if sha256:  # a check's own digest also catches an object that was replaced, metadata and all
        return Expectation("sha256", "the check's sha256", _sha256(sha256), hashlib.sha256())
    declared = response["Metadata"].get("sha256")
    if declared is not None:
        return Expectation("sha256", "its sha256 metadata", _sha256(declared), hashlib.sha256())
    for name, new in ALGORITHMS.items():
        if value := response.get(f"Checksum{name}"):
            encoded, _, parts = value.partition("-")
            digest, source = base64.b64decode(encoded), f"S3's {name} checksum"
            if not parts:
                return Expectation("s3_checksum", source, digest, new())
            if sizes := part_sizes():
                return Expectation("s3_checksum", source, digest, CompositeHash(new, sizes))
    return None


def _sha256(text: str) -> bytes:
    # Allows for the file name that sha256sum prints after the digest.
    if found := re.fullmatch(r"\s*(?:sha256:)?([0-9a-f]{64})(\s.*)?", text, re.IGNORECASE):
        return bytes.fromhex(found[1])
    if found := re.fullmatch(r"\s*([A-Za-z0-9+/_-]{43})=?\s*", text):
        return base64.urlsafe_b64decode(found[1] + "=")
    raise Unprocessable(
        Reason.CHECKSUM_MISMATCH, "its sha256 metadata is not a SHA-256 digest in hex or base64"
    )


CHUNK_BYTES = 2**20
_GONE = (Reason.PAYLOAD_MISSING, "that version no longer exists")
_CUSTOMER_KEY = "it is encrypted with a key that only its uploader holds (SSE-C)"
# NoSuchKey is not among them: a newly versioned bucket says that for a while, wrongly.
# A reply to HEAD has no body, so its code is the bare status.
_PERMANENT = dict.fromkeys(["NoSuchVersion", "MethodNotAllowed", "405"], _GONE) | {
    "InvalidObjectState": (Reason.PAYLOAD_UNREADABLE, "it is archived, and must be restored"),
    "InvalidRequest": (Reason.PAYLOAD_UNREADABLE, _CUSTOMER_KEY),
    "400": (Reason.PAYLOAD_UNREADABLE, f"most likely {_CUSTOMER_KEY}"),
}


class Payload:
    def __init__(
        self,
        s3: Client,
        check: Check,
        out_of_time: Callable[[], bool] = lambda: False,
        max_bytes: int | None = None,
        sha256: str | None = None,
        headers: dict[str, Any] | None = None,
    ) -> None:
        self.check = check
        self.size = check.size  # as the event gave it, until S3 has answered
        self._s3 = s3
        self._out_of_time = out_of_time
        self._max_bytes = max_bytes
        self._sha256 = sha256
        self._headers = headers

    def require_within_limit(self) -> None:
        """Refuses a payload over the limit. It calls S3 only if the event's size is over."""
        if self._max_bytes is None or self.size <= self._max_bytes:
            return
        if self.headers()["ContentLength"] > self._max_bytes:
            detail = f"{self.size:,} bytes against a limit of {self._max_bytes:,}"
            raise Unprocessable(Reason.TOO_LARGE, detail)

    def read_tags(self) -> dict[str, str]:
        response = self._call(self._s3.get_object_tagging)
        return {tag["Key"]: tag["Value"] for tag in response["TagSet"]}

    def headers(self) -> dict[str, Any]:
        """Metadata, content type and the like. They cost no call once a fetch has brought them."""
        if self._headers is None:
            try:
                self._headers = self._call(self._s3.head_object)
            except ClientError as error:
                if aws_code(error) == "404":  # a 404 may also mean NoSuchKey
                    # This call's error has a body, which says if the version has gone.
                    self.read_tags()
                raise
            self.size = self._headers["ContentLength"]
        return self._headers

    def fetch(self, file: IO[bytes] | None) -> str:
        """Streams the bytes into `file`, or nowhere, and says how they were verified."""
        try:
            return self._fetch_once(file)
        except Unprocessable as failure:
            if failure.reason != Reason.CHECKSUM_MISMATCH:
                raise
        # The fault may have been on the wire rather than in the object.
        if file:
            file.seek(0)
            file.truncate()
        return self._fetch_once(file)

    def _fetch_once(self, file: IO[bytes] | None) -> str:
        response = self._call(self._s3.get_object)
        with closing(response.pop("Body")) as body:
            self._headers, self.size = response, response["ContentLength"]
            self.require_within_limit()
            expected = expectation(response, self._part_sizes, self._sha256)
            received = self._drain(body, file, expected.hash if expected else None)
        if received != response["ContentLength"]:
            raise FetchInterrupted("the connection closed before the whole payload had arrived")
        if expected is None:
            return "length_only"
        if expected.hash.digest() != expected.digest:
            raise Unprocessable(
                Reason.CHECKSUM_MISMATCH, f"the bytes do not match {expected.source}"
            )
        return expected.integrity

    def _drain(self, body: IO[bytes], file: IO[bytes] | None, hash: Hash | None) -> int:
        received = 0
        hashing: Future[None] | None = None
        # One chunk is hashed while the next arrives, and never more, so memory stays flat.
        with ThreadPoolExecutor(1) as hasher:
            while chunk := body.read(CHUNK_BYTES):
                received += len(chunk)
                if received < self.size and self._out_of_time():
                    raise FetchInterrupted(
                        f"time ran out with {received:,} of {self.size:,} bytes fetched: "
                        "raise timeout_seconds, or open the payload earlier"
                    )
                if hashing:
                    hashing.result()
                if hash and received >= self.size:  # nothing more will arrive meanwhile
                    hash.update(chunk)
                elif hash:
                    hashing = hasher.submit(hash.update, chunk)
                if file:
                    file.write(chunk)
            if hashing:
                hashing.result()
        return received

    def _part_sizes(self) -> list[int]:
        sizes: list[int] = []
        marker = 0
        while True:
            page = self._call(
                self._s3.get_object_attributes,
                ObjectAttributes=["ObjectParts"],
                MaxParts=1000,
                PartNumberMarker=marker,
            ).get("ObjectParts", {})
            sizes += [part["Size"] for part in page.get("Parts", [])]
            if not page.get("IsTruncated"):
                return sizes
            marker = page["NextPartNumberMarker"]

    def _call(self, operation: Callable[..., dict[str, Any]], **more: Any) -> dict[str, Any]:
        try:
            return operation(**self.check.address, **more)
        except ClientError as error:
            if (code := aws_code(error)) in _PERMANENT:
                reason, detail = _PERMANENT[code]
                raise Unprocessable(reason, f"{detail}; S3 answered {code}") from None
            raise
