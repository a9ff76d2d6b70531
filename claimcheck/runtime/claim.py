"""What a handler is given, and what it hands back."""

import atexit
import contextvars
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NoReturn, Protocol, TypeVar

from claimcheck.model.checks import Check, Token
from claimcheck.model.errors import NoSuchOutput, Unprocessable, UsageError, describe
from claimcheck.model.labels import MESSAGE_METADATA, Message, from_headers
from claimcheck.model.names import declared_types
from claimcheck.model.states import Reason
from claimcheck.runtime.results import storable
from claimcheck.s3.files import lent_folder, remove_abandoned_folders, rereadable, rewind_if_at_end

T = TypeVar("T")


class Readable(Protocol):
    check: Check
    size: int

    def headers(self) -> dict[str, Any]: ...
    def fetch(self, file: IO[bytes] | None) -> str: ...


class Withdrawn:
    """Stands for the payload of a deleted claim."""

    size = 0

    def __init__(self, check: Check) -> None:
        self.check = replace(check, version_id="", size=0)

    def headers(self) -> dict[str, Any]:
        return {"Metadata": {}, "LastModified": self.check.time}

    def fetch(self, file: IO[bytes] | None) -> NoReturn:
        raise Unprocessable(
            Reason.REJECTED,
            "the handler read the payload of a deleted key. Test claim.deleted first, and remove "
            "the key from your store",
        )


class Sink(Protocol):
    def write(self, name: str, data: bytes | IO[bytes], content_type: str | None) -> str: ...
    def copy(self, name: str, headers: dict[str, Any], tags: dict[str, str]) -> str: ...


def _unguarded(read: Callable[[], T]) -> T:
    return read()


class Upstream:
    """What a consumer before this one committed: for the same version, or for one part of it.

    It is given ways to read those things, since a set may have 100,000 that nobody asks for.
    """

    __slots__ = (
        "_guarded",
        "_open",
        "_parts",
        "_read_outputs",
        "_read_parts",
        "_read_result",
        "_result",
    )

    def __init__(
        self,
        result: Callable[[], Any],
        outputs: Callable[[], Mapping[str, Readable]],
        open: Callable[[Readable], IO[bytes]],
        parts: Callable[[], Mapping[str, "Upstream"]] | None = None,
        guarded: Callable[[Callable[[], Any]], Any] = _unguarded,
    ) -> None:
        self._read_result, self._read_outputs, self._read_parts = result, outputs, parts
        self._open, self._guarded = open, guarded
        self._result: list[Any] = []  # once it has been read
        self._parts: Mapping[str, Upstream] | None = None

    @property
    def result(self) -> Any:
        self._result = self._result or [self._guarded(self._read_result)]
        return self._result[0]

    @property
    def outputs(self) -> list[str]:
        return sorted(self._guarded(lambda: list(self._read_outputs())))

    @property
    def parts(self) -> Mapping[str, "Upstream"]:
        """Of a consumer with `each_output_of`: each part that is done, in the order of names."""
        if self._read_parts is None:
            raise UsageError("that upstream has no parts, since it has no each_output_of")
        if self._parts is None:
            self._parts = self._guarded(self._read_parts)
        return self._parts

    def open(self, name: str) -> IO[bytes]:
        """Downloads and verifies one output, and returns it as a seekable file."""
        if (source := self._guarded(lambda: self._read_outputs().get(name))) is None:
            missing = NoSuchOutput(f"the upstream has no output {name!r}")
            # Not in its text, which goes into a letter: a zip's members may have given the names.
            missing.add_note(f"It wrote: {', '.join(self.outputs) or 'nothing'}")
            raise missing
        return self._open(source)


class Member:
    """One file of a folder, exactly as it was when the folder was found complete."""

    __slots__ = ("_claim", "_index", "_payload", "_upstream", "key", "size", "version_id")

    def __init__(
        self,
        claim: "Claim",
        check: Check,
        index: int,
        payload: Callable[[int], Readable],
        upstream: Callable[[int], dict[str, Upstream]],
    ) -> None:
        self.key, self.version_id, self.size = check.key, check.version_id, check.size
        self._claim, self._index, self._payload, self._upstream = claim, index, payload, upstream

    @property
    def upstream(self) -> dict[str, Upstream]:
        """What each of the folder's upstreams committed for this file."""
        return self._claim._guarded(lambda: self._upstream(self._index))

    def open(self) -> IO[bytes]:
        """Downloads and verifies it, and returns a seekable file. Closing that frees the disk."""
        return self._claim._download_one_of_many(self._payload(self._index))

    def path(self) -> Path:
        """It as a verified file with its key's extension, until the handler ends."""
        return self._claim._saved(self._payload(self._index), f"member-{self._index}", self.key)

    def __repr__(self) -> str:
        return f"Member({self.key!r}, {self.version_id!r})"


class Claim:
    """One version of one object or, in a mirror, its deletion.

    Nothing is downloaded until the handler asks. The consumer loop makes these; in a test,
    `claimcheck.testing.run` does.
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
        self.note: Any = None  # from this run's last `Later`
        self.answer: Any = None  # from `Stage.wake`, until the next `Later`
        self.previous: Any = None  # the last result that was committed
        self._consumer = ""
        self._row: Check | None = None  # the check of its row, if that does not name its version
        # Says whether an intake stored this version, given the message in its metadata.
        self._is_from_intake: Callable[[str], bool] = lambda packed: False
        self._vouched: bool | None = None
        self._scope = scope
        self.bucket = source.check.bucket
        self.key = source.check.key
        self.version_id = source.check.version_id
        self.upstream: dict[str, Upstream] = {}
        self.folder: str | None = None  # for a folder's consumer and its steps, with its last slash
        self.members: list[
            Member
        ] = []  # a folder's files that are done, in the order of their keys
        self.part: str | None = None  # the name of the upstream's output that this is the run for
        self._read_tags: Callable[[], dict[str, str]] = lambda: tags
        self._source = source
        self._file = source  # whose labels it shows. For a part, that is not what it reads
        self._sink = sink
        self._files = ExitStack()
        self._ended = False
        self._folder: Path | None = None  # for the files that `path` gives
        self._lock = threading.Lock()
        self._integrity: str | None = None
        self._fetch_failures: dict[Check | None, Exception] = {}  # None is for the message
        self._refusal: Unprocessable | None = None
        self._read_failure: Exception | None = None

    def _as_a_part(
        self, name: str, file: Readable, read_tags: Callable[[], dict[str, str]]
    ) -> None:
        self.part, self._file, self._read_tags = name, file, read_tags
        self.bucket, self.key = file.check.bucket, file.check.key
        self.version_id = "" if self.deleted else file.check.version_id

    @property
    def tags(self) -> dict[str, str]:
        return self._guarded(self._read_tags)

    @tags.setter
    def tags(self, tags: dict[str, str]) -> None:
        self._read_tags = lambda: tags

    @property
    def deleted(self) -> bool:
        """Only in a mirror: the key holds nothing for this consumer, which is to remove it."""
        return not self.version_id

    @property
    def size(self) -> int:
        if self.part is not None:  # no event has said it
            self._guarded(self._source.headers)
        return self._source.size

    @property
    def metadata(self) -> dict[str, str]:
        with self._remembering_refusal():
            metadata = from_headers(self._file.headers()["Metadata"])
        metadata.pop(MESSAGE_METADATA, None)
        return metadata

    @property
    def message(self) -> Message | None:
        """The attributes and fields that an intake received. None for anyone else's upload."""
        with self._remembering_refusal():
            packed = self._file.headers()["Metadata"].get(MESSAGE_METADATA, "")
        if packed and self._vouched is None:
            try:
                self._vouched = self._is_from_intake(packed)
            except Exception as error:
                self._fetch_failures[None] = error
                raise
            self._fetch_failures.pop(None, None)
        return Message.unpack(packed) if self._vouched else None

    @property
    def uploaded_at(self) -> datetime:
        with self._remembering_refusal():
            uploaded: datetime = self._file.headers()["LastModified"]
        return uploaded

    @property
    def type(self) -> str | None:
        """None only in a consumer that takes everything, for an object with no single type."""
        declared = self._declared_types()
        return declared.pop() if len(declared) == 1 else None

    @property
    def idempotency_key(self) -> str:
        """A key for an effect that must happen once, such as a payment.

        It is the same on every run of this version by this consumer, so do not use it to set a
        value that a replay should set again. A mirror and a folder get a new one for each run.
        """
        identity = json.dumps(
            [self.bucket, *(self._row or self._source.check).identity, *self._scope]
        )
        return hashlib.sha256(identity.encode()).hexdigest()

    @property
    def token(self) -> str:
        """For `Stage.wake`. It names this run, is the same on each attempt, and is no secret."""
        check = self._row or replace(self._source.check, time=self.uploaded_at, size=self.size)
        return str(Token.of(self._consumer, self.run, check))

    def open(self) -> IO[bytes]:
        """Downloads and verifies the payload, and returns it as a seekable file."""
        self._require_room()
        return self._download(self._source)

    def path(self) -> Path:
        """The verified payload as a file with the key's extension, until the handler ends."""
        self._require_room()
        return self._saved(self._source, "payload", self.key if self.part is None else self.part)

    def verify(self) -> None:
        """Streams the payload through its checksum and keeps nothing."""
        if self._integrity is None:
            self._fetch(self._source, None)

    def write_output(
        self, name: str, data: bytes | str | Path | IO[Any], content_type: str | None = None
    ) -> str:
        """Stores `data` in the consumer's output bucket, under this version. Returns its key."""
        self._require_running()
        with self._remembering_refusal():
            _require_writable(data, content_type)
            with contents(data) as body:
                return self._sink.write(name, body, content_type)

    def copy_to_output(self, name: str) -> str:
        """Verifies the payload, then copies it inside S3 with its metadata and tags, once."""
        self._require_running()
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

    def _require_running(self) -> None:
        if self._ended:
            raise UsageError("this claim's handler has ended: await a task before you return")

    def _require_room(self) -> None:
        if self._source.size > shutil.disk_usage(tempfile.gettempdir()).total:
            self._refusal = Unprocessable(
                Reason.TOO_LARGE, f"{self.size:,} bytes do not fit the function's /tmp"
            )
            raise self._refusal

    def _declared_types(self) -> set[str]:
        return declared_types(self.tags) or declared_types(self.metadata)

    def _download(self, source: Readable) -> IO[bytes]:
        # The file has no name, so even a killed invocation leaves nothing on the disk.
        file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._fetch(source, file)
        file.seek(0)
        return file

    def _download_one_of_many(self, source: Readable) -> IO[bytes]:
        """The claim does not hold on to it, or a set's files would use up the descriptors."""
        self._require_running()
        with ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile())
            self._fetch(source, file)
            file.seek(0)
            on_failure.pop_all()
        return file

    def _saved(self, source: Readable, stem: str, key: str) -> Path:
        with self._lock:
            self._folder = self._folder or self._files.enter_context(lent_folder())
        # The rest of the key is the uploader's text, which must not reach a command line.
        extension = re.search(r"(\.[A-Za-z0-9]{1,16}){0,2}\Z", key)
        if not (path := self._folder / f"{stem}{extension and extension[0]}").exists():
            self._folder.mkdir(0o700, exist_ok=True)  # the handler may have removed it
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as draft:
                try:
                    self._fetch(source, draft)
                except BaseException:
                    Path(draft.name).unlink()
                    raise
            Path(draft.name).replace(path)
        return path

    def _guarded(self, read: Callable[[], T]) -> T:
        """A handler's broad `except` must not turn a failed read into a result."""
        try:
            return read()
        except Exception as error:
            self._read_failure = error
            raise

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
    remove_abandoned_folders()
    with claim._files:
        try:
            result = awaited(handler(claim))
        finally:
            claim._ended = True
            # A broad `except` in a handler must not turn these into a result or a Reject.
            unfetched = next(iter(claim._fetch_failures.values()), None)
            if failure := claim._refusal or unfetched or claim._read_failure:
                raise failure
    return storable(result), claim._integrity


# Loops are kept, since a client that a handler's module holds is tied to its first loop.
_idle_runners: list[Any] = []


def awaited(result: object) -> object:
    """Runs what an `async def` handler returned. Tasks that it leaves go on during the next."""
    if not isinstance(result, Awaitable):
        return result
    import asyncio  # slow to import, and most handlers do without it

    async def finish() -> object:
        return await result

    def report(loop: object, event: dict[str, Any]) -> None:
        """asyncio's own report quotes the exception and the task, which may quote a payload."""
        import logging

        what = describe(error) if (error := event.get("exception")) else "no exception was given"
        logging.getLogger("asyncio").error("A background task or callback failed: %s", what)

    def run() -> object:
        try:
            runner = _idle_runners.pop()
        except IndexError:
            atexit.register((runner := asyncio.Runner(loop_factory=asyncio.new_event_loop)).close)
            runner.get_loop().set_exception_handler(report)
        try:
            return runner.run(finish(), context=context)
        finally:
            _idle_runners.append(runner)

    context = contextvars.copy_context()
    if asyncio._get_running_loop() is None:
        return run()
    with ThreadPoolExecutor(1) as thread:  # an async test's thread already runs a loop
        return thread.submit(run).result()


def _require_writable(data: object, content_type: object) -> None:
    """A retry would make the same mistake, so it ends the claim at once."""
    is_whole = isinstance(data, str | bytes | bytearray | memoryview | os.PathLike)
    if not (is_whole or hasattr(data, "read")):
        raise Unprocessable(
            Reason.REJECTED,
            f"write_output takes bytes, text, a Path or an open file, not {type(data).__name__}: "
            "encode it first, as with json.dumps()",
        )
    if not isinstance(content_type, str | None):
        raise Unprocessable(
            Reason.REJECTED, f"content_type must be text, not {type(content_type).__name__}"
        )


@contextmanager
def contents(data: Any) -> Iterator[bytes | IO[bytes]]:
    """Gives bytes, or a seekable file at its start, which is where botocore's retries go back to.

    A file is read from where it stands, or from its start if it stands at its end.
    """
    if isinstance(data, str | bytes | bytearray | memoryview):
        yield data.encode() if isinstance(data, str) else bytes(data)
        return
    if isinstance(data, os.PathLike):
        source: Any = data
    elif getattr(data, "closed", False) or not getattr(data, "readable", lambda: True)():
        # Only a plain file's name is a path to its bytes. A zip member's is the uploader's text.
        raw = data
        for wrapped in ("file", "buffer", "raw"):
            raw = getattr(raw, wrapped, raw)
        if not (isinstance(raw, io.FileIO) and isinstance(data.name, str)):
            raise Unprocessable(
                Reason.REJECTED,
                "write_output was given a file that is not open for reading: "
                "close it and pass its Path",
            )
        if not data.closed:
            data.flush()
        source = data.name
    else:
        seekable = getattr(data, "seekable", bool)()
        if seekable and hasattr(data, "buffer") and "+" in getattr(data, "mode", ""):
            with suppress(OSError):  # after next(), a text file cannot tell where it stands
                if data.seek(data.tell()) == data.buffer.tell():
                    data = data.buffer  # the bytes as written, with their BOM and line ends
        source = data
        if isinstance(data, io.TextIOBase) or isinstance(data.read(0), str):
            if not (first := data.read(1)) and seekable:
                data.seek(0)
                first = data.read(1)
            head = [first.encode()]  # an empty file is stored, and an empty pipe refused
            encoded = SimpleNamespace(read=lambda n: head.pop() if head else data.read(n).encode())
            source = b"" if seekable and not head[0] else encoded
        elif seekable:
            rewind_if_at_end(data)
            if not data.tell():
                yield data
                return
    with rereadable(source) as file:
        yield file
