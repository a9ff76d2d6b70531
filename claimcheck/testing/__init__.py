"""Testing one handler with `run`, or several with `Stage`: no emulator, no AWS."""

import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from claimcheck.model.checks import Check
from claimcheck.model.errors import Later, Reject, Skip, Unprocessable, UsageError
from claimcheck.model.labels import MESSAGE_METADATA, Message, as_headers
from claimcheck.model.names import TYPE_TAG, output_key
from claimcheck.model.signals import deciding
from claimcheck.runtime.claim import Claim, Member, Upstream, Withdrawn, run_handler
from claimcheck.runtime.entry import handler_in
from claimcheck.runtime.results import storable, storable_as

if TYPE_CHECKING:
    from claimcheck.testing.stage import Stage
else:

    def __getattr__(name: str) -> type:
        """Imports `Stage` on first use, since it loads botocore, which `claimcheck run` avoids."""
        if name != "Stage":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from claimcheck.testing.stage import Stage

        return Stage


__all__ = ["Handled", "MemberFile", "Stage", "run"]
_BUCKET = "test-bucket"


@dataclass(frozen=True)
class Handled:
    """What a handler returned and wrote, or what a test says that an upstream did."""

    result: Any  # as the ledger would give it back
    outputs: dict[str, bytes] = field(default_factory=dict)  # by name
    parts: "Mapping[str, Handled] | None" = None  # by name, of an upstream with `each_output_of`


@dataclass(frozen=True)
class MemberFile:
    """One file of a folder, with what each of the folder's upstreams gave for it."""

    payload: bytes
    upstream: Mapping[str, Handled] = field(default_factory=dict)


def run(
    handler: Callable[..., Any],
    payload: bytes | None = None,
    type: str | None = None,
    *,
    key: str | None = None,
    tags: Mapping[str, str] | None = None,
    metadata: Mapping[str, str] | None = None,
    upstream: Mapping[str, Handled] | None = None,
    message: Message | None = None,
    note: object = None,
    answer: object = None,
    deleted: bool = False,
    previous: object = None,
    folder: str | None = None,
    members: Mapping[str, bytes | MemberFile] | None = None,
    part: str | None = None,
) -> Handled:
    """Runs a `@consumer` handler once, and returns its result and outputs.

    The handler's exceptions reach the caller. A result or a note that a stage could not store
    raises `Reject`.

    `upstream` holds what earlier consumers gave, by their names. For a mirror, `deleted=True`
    replaces the payload, and `previous` is the key's last result. With `folder`, the payload is the
    marker, and `members` holds the files by their names within the folder. With `part`, which is a
    part's name, the payload is that part.
    """
    if folder is not None:
        if deleted or part is not None:
            raise UsageError("a folder is never deleted, and has no parts")
        folder, payload = folder.removesuffix("/") + "/", payload or b""
    elif members is not None:
        raise UsageError('members need their folder, such as folder="drops/monday/"')
    if key is None:
        key = f"{folder}_SUCCESS" if folder else "claims/test.zip"
    if deleted and (payload is not None or type or tags or metadata or message):
        raise UsageError("a deleted claim has no payload, type, tags, metadata or message")
    if payload is None and not deleted:
        raise UsageError("give a payload, or deleted=True to try a mirror's deletion")
    # These load botocore, which `claimcheck run` does without.
    from claimcheck.testing.bucket import BucketView
    from claimcheck.testing.own_calls import answered_by
    from claimcheck.testing.stand_ins.s3 import REAL_ID_LENGTH, S3

    now = datetime.now(UTC)
    s3 = S3(now.timestamp, id_length=REAL_ID_LENGTH)
    stored = s3.buckets[_BUCKET][key, s3.put_object(_BUCKET, key, payload or b"")["VersionId"]]
    check = Check(_BUCKET, key, stored.version_id, len(stored.body), now)
    if deleted:
        s3.delete_object(Bucket=_BUCKET, Key=key)
    with tempfile.TemporaryDirectory(prefix="claimcheck-test-") as scratch:
        local = LocalPayload(check, stored.body, type, tags or {}, metadata or {}, deleted=deleted)
        local.stored_headers, local.from_intake = local.headers(), message is not None
        if message:
            local.stored_headers["Metadata"][MESSAGE_METADATA] = message.pack()
        claim, outputs = local.claim(Path(scratch), [part or ""])
        claim.folder, claim.part = folder, part
        stored.metadata, stored.tags = local.stored_headers["Metadata"], dict(claim.tags)
        claim.note, claim.answer = json.loads(storable(note)), json.loads(storable(answer))
        claim.previous = json.loads(storable(previous))
        for name, each in (upstream or {}).items():
            claim.upstream[name] = _as_upstream(local, claim, each)
        for index, (name, given) in enumerate(sorted((members or {}).items())):
            file = given if isinstance(given, MemberFile) else MemberFile(given)
            own = replace(check, key=f"{folder}{name}", size=len(file.payload))
            version_id = s3.put_object(_BUCKET, own.key, file.payload)["VersionId"]
            claim.members.append(
                _as_member(claim, replace(own, version_id=version_id), index, file)
            )
        try:
            with answered_by(BucketView(s3, _BUCKET)):
                result = _result_of(handler, claim)
        except Unprocessable as failure:
            raise Reject(failure.detail) from None
        return Handled(json.loads(result), {k: path.read_bytes() for k, path in outputs.items()})


def _as_upstream(local: "LocalPayload", claim: Claim, handled: Handled) -> Upstream:
    parts = None
    if handled.parts is not None:
        parts = {k: _as_upstream(local, claim, each) for k, each in sorted(handled.parts.items())}
    return local.upstream(claim, json.loads(storable(handled.result)), handled.outputs, parts)


def _as_member(claim: Claim, check: Check, index: int, file: MemberFile) -> Member:
    local = LocalPayload(check, file.payload)
    upstream = {name: _as_upstream(local, claim, each) for name, each in file.upstream.items()}
    return Member(claim, check, index, lambda _: local, lambda _: upstream)


def _result_of(handler: Callable[..., Any], claim: Claim) -> str:
    try:
        return run_handler(handler_in(handler), claim)[0]
    except Exception as error:
        if isinstance(decided := deciding(error), Later):
            storable_as("note", decided.note)  # refuses a note that a stage could not store
        if claim.deleted and isinstance(decided, Skip):
            from claimcheck.runtime.attempt import SKIP_IN_A_MIRROR  # it loads botocore

            raise Reject(SKIP_IN_A_MIRROR) from error
        if decided is error:
            raise
        # Of an exception group, raise the member that would decide the outcome on a stage.
        raise decided from None


@dataclass
class LocalPayload:
    """A claim on bytes or on a file of this machine, for `run` and `claimcheck run` alike."""

    check: Check
    content: bytes | Path
    type: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    stored_headers: dict[str, Any] | None = None  # S3's own, for a copy of a deployed claim
    # A message in the metadata is trusted only if an intake stored the payload.
    from_intake: bool = False
    deleted: bool = False  # a mirror's claim on a key that holds nothing, so `content` is unused
    size: int = field(init=False)

    def __post_init__(self) -> None:
        content = self.content
        self.size = content.stat().st_size if isinstance(content, Path) else len(content)

    def claim(
        self, scratch: Path, scope: Sequence[str] = ("",), run: int = 1
    ) -> tuple[Claim, dict[str, Path]]:
        """Returns a claim and a dict of its outputs, which fills as the handler writes them.

        The outputs are files in `scratch`, by name.
        """
        sink = _Sink(self, scratch)
        typed = {TYPE_TAG: self.type.strip().lower()} if self.type else {}
        source = Withdrawn(self.check) if self.deleted else self
        claim = Claim(source, sink, {**self.tags, **typed}, run, scope)
        claim._is_from_intake = lambda packed: self.from_intake
        return claim, sink.outputs

    def upstream(
        self,
        claim: Claim,
        result: Any,
        outputs: Mapping[str, bytes | Path],
        parts: Mapping[str, Upstream] | None = None,
    ) -> Upstream:
        sources = {name: LocalPayload(self.check, each) for name, each in outputs.items()}
        read_parts = None if parts is None else lambda: parts
        return Upstream(lambda: result, lambda: sources, claim._download, read_parts)

    def open(self) -> IO[bytes]:
        content = self.content
        return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)

    def headers(self) -> dict[str, Any]:
        """Returns the headers that S3 would give for our upload: lower-case names, and a digest."""
        if self.stored_headers:
            return self.stored_headers
        with self.open() as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        lowered = {name.lower(): value for name, value in as_headers(self.metadata).items()}
        return {"Metadata": {"sha256": digest} | lowered, "LastModified": self.check.time}

    def fetch(self, file: IO[bytes] | None) -> str:
        if file:
            with self.open() as source:
                shutil.copyfileobj(source, file)
        return "length_only"


class _Sink:
    def __init__(self, payload: LocalPayload, scratch: Path) -> None:
        self.outputs: dict[str, Path] = {}
        self._payload = payload
        self._scratch = scratch

    def write(self, name: str, data: bytes | IO[bytes], content_type: str | None) -> str:
        key = output_key(*self._payload.check.identity, name)
        with tempfile.NamedTemporaryFile(dir=self._scratch, delete=False) as file:
            shutil.copyfileobj(io.BytesIO(data) if isinstance(data, bytes) else data, file)
        self.outputs[name] = Path(file.name)
        return key

    def copy(self, name: str, headers: dict[str, Any], tags: dict[str, str]) -> str:
        with self._payload.open() as file:
            return self.write(name, file, None)
