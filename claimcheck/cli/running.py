"""The command that runs a handler once here, on a file or on a copy of a deployed claim."""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from claimcheck.cli.handlers import (
    aws_variables,
    locate,
    only_variables,
    printing_as_text,
    upstreams_of,
)
from claimcheck.cli.options import (
    STDIN,
    Code,
    Json,
    Metadata,
    Name,
    Profile,
    Region,
    Stage,
    Tags,
    VersionId,
    _locate,
    pairs,
)
from claimcheck.cli.output import counted, notify, print_json, say
from claimcheck.local.environment import NOWHERE, cut_off
from claimcheck.model.checks import Check
from claimcheck.model.errors import ClaimCheckError, Later, Reject, Skip, Unprocessable, UsageError
from claimcheck.model.labels import Labels
from claimcheck.model.names import key_for_path
from claimcheck.model.states import State
from claimcheck.model.text import plain
from claimcheck.runtime.claim import Claim, Upstream, run_handler
from claimcheck.runtime.entry import handler_in, load
from claimcheck.runtime.results import storable
from claimcheck.s3.files import require_readable, rereadable
from claimcheck.testing import LocalPayload

if TYPE_CHECKING:
    from claimcheck.stage.deployment import Deployment

# In a traceback, the marks of a call to AWS. A child process's reason cannot be seen.
_WANTED_AWS = rf"botocore|[Cc]redentials|CalledProcessError|{re.escape(NOWHERE)}\b"


@dataclass
class Ran:
    consumer: str
    outputs: dict[str, Path] = field(default_factory=dict)  # by name
    result: Any = None
    error: BaseException | None = None


class UpstreamFailed(BaseException):
    """Passes a handler's broad `except`, since a deployed step would never have started."""

    def __init__(self, ran: Ran) -> None:
        self.ran = ran


class Trial:
    """One claim, on which each consumer runs at most once."""

    def __init__(self, payload: LocalPayload, scratch: Path) -> None:
        self.payload = payload
        self.variables: dict[str, str] = {}  # the consumer's own
        self._scratch = scratch
        self._finished: dict[str, Ran] = {}
        self._started: list[str] = []

    def run(self, name: str, code: Path | None = None) -> Ran:
        """Raises only if the handler is not found."""
        if name in self._finished:
            return self._finished[name]
        if name in self._started:
            raise UsageError(f"{name} is its own upstream: {' -> '.join([*self._started, name])}")
        top, path, claim, outputs = self._prepare(name, code)
        self._started.append(name)
        ran = Ran(name, outputs)
        try:
            ran.result = json.loads(run_handler(handler_in(load(path, top)), claim)[0])
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            ran.error = error
        self._finished[self._started.pop()] = ran
        return ran

    def _prepare(self, name: str, code: Path | None) -> tuple[Path, str, Claim, dict[str, Path]]:
        claim, outputs = self.payload.claim(self._scratch, [name])
        claim.upstream = _Upstreams(self, name, claim)  # type: ignore[assignment]
        return *locate(name, code, None), claim, outputs


class DeployedTrial(Trial):
    """Copies all that the handler may read, so that the handler needs no AWS."""

    def __init__(
        self, deployment: "Deployment", name: str, claim: str, version_id: str | None, scratch: Path
    ) -> None:
        # These load botocore, which a run on a file does without.
        from claimcheck.runtime.outputs import committed_outputs
        from claimcheck.s3.downloads import Payload
        from claimcheck.stage.status import stored_check

        def copied(source: Payload) -> Path:
            with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
                try:
                    source.fetch(file)
                except Unprocessable as failure:
                    raise ClaimCheckError(f"{source.check.key}: {failure.detail}") from None
            return Path(file.name)

        self._deployed = deployed = deployment.consumer(name)
        if deployed.config.intake:
            raise UsageError(f"{deployed.name} is an intake, and has no handler of yours")
        s3, check = deployment.client("s3"), stored_check(deployment, claim, version_id)
        self._upstreams = {}
        for each in map(deployment.consumer, deployed.config.after):
            row = each.ledger.row(check)
            if row.state != State.DONE:
                raise ClaimCheckError(
                    f"the upstream {each.name} is not done with this version of {check.key}, so "
                    f"{deployed.name} would not start: `claimcheck status` says why"
                )
            written = committed_outputs(s3, each.config.output_bucket, row, lambda: False)
            self._upstreams[each.name] = row.result, {k: copied(v) for k, v in written.items()}
        self._row = deployed.ledger.row(check)
        stored = Payload(s3, check)
        file, tags = copied(stored), stored.read_tags()
        super().__init__(LocalPayload(check, file, None, tags, {}, stored.headers()), scratch)
        self.variables = deployment.environment_of(deployed) | aws_variables(deployment.region)

    def _prepare(self, name: str, code: Path | None) -> tuple[Path, str, Claim, dict[str, Path]]:
        deployed, row = self._deployed, self._row
        scope = row.idempotency_scope(deployed.config, self.payload.check)
        claim, outputs = self.payload.claim(self._scratch, scope, row.run.number)
        claim.note, claim.answer = row.note, row.unseen_answer
        for each, committed in self._upstreams.items():
            claim.upstream[each] = self.payload.upstream(claim, *committed)
        return *locate(deployed.name, code, deployed.handler), claim, outputs


class _Upstreams(Mapping[str, Upstream]):
    """Runs a consumer when it is first asked for."""

    def __init__(self, trial: Trial, consumer: str, claim: Claim) -> None:
        self._trial = trial
        self._consumer = consumer
        self._claim = claim

    @cached_property
    def _declared(self) -> list[str] | None:
        return upstreams_of(self._consumer)

    def __getitem__(self, name: str) -> Upstream:
        if self._declared is not None and name not in self._declared:
            raise KeyError(f"{name!r} is not in the after of {self._consumer}")
        try:
            ran = self._trial.run(name)
        except UsageError as error:
            raise KeyError(str(error).replace("with --code", "in add_consumer")) from None
        if ran.error:
            raise ran.error if isinstance(ran.error, UpstreamFailed) else UpstreamFailed(ran)
        return self._trial.payload.upstream(self._claim, ran.result, ran.outputs)

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared or ())

    def __len__(self) -> int:
        return len(self._declared or ())


def run(
    consumer: Annotated[
        str, typer.Argument(metavar="CONSUMER", help="The consumer's name, or its folder.")
    ],
    path: Annotated[
        Path | None,
        typer.Argument(metavar="[PATH]", help="A file, a folder (as a zip), or - for stdin."),
    ] = None,
    claim: Annotated[
        str | None, typer.Option(help="In place of PATH, a deployed claim: its id, key or URI.")
    ] = None,
    version_id: VersionId = None,
    aws: Annotated[
        bool, typer.Option("--aws", help="Let the handler reach AWS, with your credentials.")
    ] = False,
    type: Annotated[str | None, typer.Option("--type", help="The claim type.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Save the outputs here.")
    ] = None,
    code: Code = None,
    key: Annotated[
        str | None, typer.Option(help="The claim's key. Default: claims/ and the file's name.")
    ] = None,
    tag: Tags = None,
    metadata: Metadata = None,
    as_json: Json = False,
    stage: Stage = "dev",
    name: Name = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Run a consumer's handler once, here, on a file or a deployed claim, cut off from AWS."""
    if (path is None) == (claim is None):
        raise UsageError("give either a PATH, or a deployed claim with --claim")
    if claim is not None and (type or key or tag or metadata):
        raise UsageError("--claim brings its own type, key, tags and metadata")
    if claim is None and version_id:
        raise UsageError("--version-id needs --claim")
    labels = Labels(pairs("--tag", tag), pairs("--metadata", metadata))
    if output:
        if output.exists() and not output.is_dir():
            raise UsageError(f"-o takes a folder, and {output} is not one")
        output = output.absolute()  # a handler may change the working directory
    with tempfile.TemporaryDirectory(prefix="claimcheck-run-") as scratch:
        if path is None:
            deployment = _locate(stage, name, profile, region)
            trial: Trial = DeployedTrial(
                deployment, consumer, str(claim), version_id, Path(scratch)
            )
        else:
            trial = Trial(_local_payload(path, key, type, labels, Path(scratch)), Path(scratch))
        variables = os.environ | trial.variables | aws_variables(region, profile)
        with only_variables(variables if aws else cut_off(variables)), printing_as_text():
            ran = trial.run(consumer, code)
        file = trial.payload.content
        outputs = [
            {
                "name": each,
                "size": written.stat().st_size,
                "path": output and str(_save(written, _place(output, each, ran.outputs), file)),
            }
            for each, written in ran.outputs.items()
        ]
    report: dict[str, Any] = {"consumer": consumer, "key": trial.payload.check.key}
    report |= {**_ending(ran, aws), "outputs": outputs}
    (print_json if as_json else _show)(report)
    if report["outcome"] not in ("done", "skipped", "deferred"):
        raise typer.Exit(1)


def _local_payload(
    path: Path, key: str | None, type: str | None, labels: Labels, scratch: Path
) -> LocalPayload:
    if path != STDIN:
        require_readable(path)
    key = key or key_for_path(path, "stdin" if path == STDIN else None)
    file = _as_file(path, scratch / "payload")
    # As in S3, each run is of a new version, and so has its own idempotency key.
    now = datetime.now(UTC)
    check = Check("local-bucket", key, f"{now:%Y%m%dT%H%M%S.%f}", file.stat().st_size, now)
    return LocalPayload(check, file, type, labels.tags, labels.metadata)


def _as_file(path: Path, spool: Path) -> Path:
    if path != STDIN and path.is_file():
        path.open("rb").close()  # an unreadable file is not the handler's failure
        return path.absolute()
    with rereadable(sys.stdin.buffer if path == STDIN else path) as read, spool.open("wb") as file:
        shutil.copyfileobj(read, file)
    return spool


def _place(folder: Path, name: str, names: Collection[str]) -> Path:
    """A payload can choose an output's name, so only a plain, visible path is taken as it is."""
    if (
        plain(name) == name
        and all(re.fullmatch(r"[^.\\][^\\]*", part) for part in name.split("/"))
        and not any(other.startswith(f"{name}/") for other in names)
        and (folder / name).parent.resolve().is_relative_to(folder.resolve())
    ):
        return folder / name
    flat = re.sub(r"[^\w.-]", "_", name)
    return folder / f"{hashlib.sha256(name.encode()).hexdigest()[:8]}-{flat}"


def _save(written: Path, target: Path, payload: Path | bytes) -> Path:
    if isinstance(payload, Path) and target.exists() and target.samefile(payload):
        raise UsageError(f"an output would replace the input, {target}: give -o another folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # a link is replaced, and never followed
    return shutil.copyfile(written, target)


def _ending(ran: Ran, aws: bool) -> dict[str, Any]:
    error, whose, trace = ran.error, "", None
    if isinstance(error, UpstreamFailed):
        whose = f"the upstream {error.ran.consumer}: "
        error = error.ran.error
    note = ""
    if isinstance(error, Later) and error.note is not None:
        try:
            note = f", with the note {storable(error.note)}"
        except Unprocessable as refusal:  # as it would be when deployed
            error = refusal
    if error is None:
        outcome, text = "done", None
    elif isinstance(error, Later):
        outcome, text = "deferred", f"{whose}{error}{note}"
    elif isinstance(error, Skip):
        outcome, text = "skipped", f"{whose}{error}"
    elif isinstance(error, Reject | Unprocessable):
        outcome, text = "rejected", whose + str(getattr(error, "detail", error))
    else:
        outcome, text = "failed", f"{whose}{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
    # The words of a handler's own verdict say nothing about AWS, but what led to it may.
    cause = error.__context__ if isinstance(error, Reject | Skip | Later) else error
    if cause and not aws and re.search(_WANTED_AWS, "".join(traceback.format_exception(cause))):
        text = f"{text}. The handler is cut off from AWS: if it needs your account, give --aws"
    return {"outcome": outcome, "result": ran.result, "error": text, "traceback": trace}


def _show(report: dict[str, Any]) -> None:
    for line in (report["traceback"] or "").splitlines():
        notify(line)
    if report["outcome"] == "done":
        for line in json.dumps(report["result"], indent=2, ensure_ascii=False).split("\n"):
            say(line)
    else:
        notify(f"{report['outcome'].title()}: {report['error']}")
    for each in report["outputs"]:
        where = f"saved as {each['path']}" if each["path"] else "not saved without -o DIR"
        say(f"Output {each['name']} ({counted(each['size'], 'byte')}): {where}")
