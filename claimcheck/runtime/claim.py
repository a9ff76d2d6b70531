"""What a handler is given, and what it hands back."""

import hashlib
import io
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Protocol

from claimcheck.model.checks import Check
from claimcheck.model.errors import NoSuchOutput, Unprocessable
from claimcheck.model.labels import MESSAGE_METADATA, Message, from_headers
from claimcheck.model.names import declared_types
from claimcheck.model.rows import MAX_DEPTH, Reason, is_too_deep
from claimcheck.s3.files import rewind_if_at_end


class Readable(Protocol):
    check: Check
    size: int

    def headers(self) -> dict[str, Any]: ...
    def fetch(self, file: IO[bytes] | None) -> str: ...


class Sink(Protocol):
    def write(self, name: str, data: bytes | IO[bytes], content_type: str | None) -> str: ...
    def copy(self, name: str, headers: dict[str, Any], tags: dict[str, str]) -> str: ...


class Upstream:
    """What a consumer before this one committed for the same version."""

    def __init__(
        self, result: Any, sources: Mapping[str, Readable], open: Callable[[Readable], IO[bytes]]
    ) -> None:
        self.result = result
        self._sources = sources
        self._open = open

    @property
    def outputs(self) -> list[str]:
        return sorted(self._sources)

    def open(self, name: str) -> IO[bytes]:
        """Downloads and verifies one output, and returns it as a seekable file."""
        if name not in self._sources:
            written = ", ".join(self.outputs) or "nothing"
            raise NoSuchOutput(f"the upstream has no output {name!r}; it wrote: {written}")
        return self._open(self._sources[name])


class Claim:
    """One version of one object. Nothing is downloaded until the handler asks.

    The consumer loop makes these; in a test, `claimcheck.testing.run` does.
    """

    def __init__(
        self,
        source: Readable,
        sink: Sink,
        tags: dict[str, str],
        run: int = 1,
        scope: Sequence[str] = (),
    ) -> None:
        self.run = run  # from 1. It rises with each replay or rerun, and not with a retry
        self._scope = scope
        self.bucket = source.check.bucket
        self.key = source.check.key
        self.version_id = source.check.version_id
        self.tags = tags
        self.upstream: dict[str, Upstream] = {}
        self._source = source
        self._sink = sink
        self._files = ExitStack()
        self._integrity: str | None = None
        self._fetch_failures: dict[Check, Exception] = {}
        self._refusal: Unprocessable | None = None

    @property
    def size(self) -> int:
        return self._source.size

    @property
    def metadata(self) -> dict[str, str]:
        with self._remembering_refusal():
            metadata = from_headers(self._source.headers()["Metadata"])
        metadata.pop(MESSAGE_METADATA, None)
        return metadata

    @property
    def message(self) -> Message | None:
        """The attributes and fields that an intake received. None for an upload."""
        with self._remembering_refusal():
            return Message.unpack(self._source.headers()["Metadata"].get(MESSAGE_METADATA, ""))

    @property
    def uploaded_at(self) -> datetime:
        with self._remembering_refusal():
            uploaded: datetime = self._source.headers()["LastModified"]
        return uploaded

    @property
    def type(self) -> str | None:
        """None only in a consumer that takes everything, for an object with no single type."""
        declared = self._declared_types()
        return declared.pop() if len(declared) == 1 else None

    @property
    def idempotency_key(self) -> str:
        """The same on every run of this version by this consumer. Pass it to what you call."""
        identity = json.dumps([self.bucket, self.key, self.version_id, *self._scope])
        return hashlib.sha256(identity.encode()).hexdigest()

    def open(self) -> IO[bytes]:
        """Downloads and verifies the payload, and returns it as a seekable file."""
        if self.size > shutil.disk_usage(tempfile.gettempdir()).total:
            self._refusal = Unprocessable(
                Reason.TOO_LARGE, f"{self.size:,} bytes do not fit the function's /tmp"
            )
            raise self._refusal
        return self._download(self._source)

    def verify(self) -> None:
        """Streams the payload through its checksum and keeps nothing."""
        if self._integrity is None:
            self._fetch(self._source, None)

    def write_output(
        self, name: str, data: bytes | str | IO[Any], *, content_type: str | None = None
    ) -> str:
        """Stores `data` in the consumer's output bucket, under this version. Returns its key."""
        with self._remembering_refusal(), contents(data) as body:
            return self._sink.write(name, body, content_type)

    def copy_to_output(self, name: str) -> str:
        """Verifies the payload, then copies it inside S3 with its metadata and tags, once."""
        self.verify()
        with self._remembering_refusal():
            return self._sink.copy(name, self._source.headers(), self.tags)

    @contextmanager
    def _remembering_refusal(self) -> Iterator[None]:
        try:
            yield
        except Unprocessable as refusal:
            self._refusal = refusal
            raise

    def _declared_types(self) -> set[str]:
        return declared_types(self.tags) or declared_types(self.metadata)

    def _download(self, source: Readable) -> IO[bytes]:
        # The file has no name, so even a killed invocation leaves nothing on the disk.
        file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._fetch(source, file)
        file.seek(0)
        return file

    def _fetch(self, source: Readable, file: IO[bytes] | None) -> None:
        try:
            integrity = source.fetch(file)
        except Exception as error:
            self._fetch_failures[source.check] = error
            raise
        self._fetch_failures.pop(source.check, None)
        if source is self._source:
            self._integrity = integrity


Handler = Callable[[Claim], object]


def run_handler(handler: Handler, claim: Claim) -> tuple[str, str | None]:
    """Runs the handler and returns its result as JSON, with how the payload was verified."""
    with claim._files:
        try:
            result = handler(claim)
        finally:
            # A broad `except` in a handler must not turn these into a result or a Reject.
            if failure := claim._refusal or next(iter(claim._fetch_failures.values()), None):
                raise failure
    return storable(result), claim._integrity


MAX_RESULT_BYTES = 64 * 1024


def storable(result: object) -> str:
    try:
        text = json.dumps(result, allow_nan=False, separators=(",", ":"), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        fault = _first_fault(result, "the result", 0) or "it holds a number that is too long"
        raise Unprocessable(
            Reason.REJECTED,
            f"the handler's result is not JSON: {fault}. "
            "Return only dicts, lists, strings, finite numbers, booleans and None",
        ) from None
    if is_too_deep(result):
        raise Unprocessable(Reason.REJECTED, _TOO_DEEP)
    encoded = text.encode(errors="backslashreplace")  # which is JSON's own escape for a surrogate
    if len(encoded) > MAX_RESULT_BYTES:
        raise Unprocessable(
            Reason.REJECTED,
            f"the handler's result is too large, {len(encoded):,} bytes against a limit of "
            f"{MAX_RESULT_BYTES:,}: store it with claim.write_output() and return its key",
        )
    return encoded.decode()


_TOO_DEEP = f"the handler's result holds itself, or is nested more than {MAX_DEPTH} deep"


def _first_fault(value: object, place: str, depth: int) -> str | None:
    """Gives a place and a type. A dict's keys, like its values, may come from the payload."""
    if depth > MAX_DEPTH:
        raise Unprocessable(Reason.REJECTED, _TOO_DEEP) from None
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str | int | float | None)]:
            return f"{place} has a key of type {type(odd[0]).__name__}"
        noun, parts = "field", list(value.values())
    elif isinstance(value, list | tuple):
        noun, parts = "item", list(value)
    elif isinstance(value, float) and not math.isfinite(value):
        return f"{place} is {value}"
    else:
        plain = isinstance(value, str | int | float | None)
        return None if plain else f"{place} is of type {type(value).__name__}"
    for number, each in enumerate(parts, 1):
        if fault := _first_fault(each, f"{noun} {number} of {place}", depth + 1):
            return fault
    return None


@contextmanager
def contents(data: bytes | str | IO[Any]) -> Iterator[bytes | IO[bytes]]:
    """A file is read from where it stands, or from its start if it stands at its end."""
    if isinstance(data, str | bytes | bytearray | memoryview):
        yield data.encode() if isinstance(data, str) else bytes(data)
    elif getattr(data, "closed", False) or not getattr(data, "readable", lambda: True)():
        if not isinstance(getattr(data, "name", None), str):
            raise Unprocessable(Reason.REJECTED, "write_output was given a file that is not open")
        if not data.closed:
            data.flush()
        with Path(data.name).open("rb") as reopened:
            yield reopened
    else:
        rewind_if_at_end(data)
        textual = isinstance(data, io.TextIOBase) or isinstance(data.read(0), str)
        yield data.read().encode() if textual else data
