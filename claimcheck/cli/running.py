"""The command that runs a handler once here, on a file or on a copy of a deployed claim."""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from claimcheck.cli.handlers import (
    aws_variables,
    only_variables,
    printing_as_text,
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
    json_value,
    pairs,
)
from claimcheck.cli.output import counted, notify, print_json, say
from claimcheck.cli.trials import DeployedTrial, Trial
from claimcheck.local.environment import cut_off
from claimcheck.model.checks import Check
from claimcheck.model.errors import UsageError
from claimcheck.model.labels import Labels
from claimcheck.model.names import key_for_path
from claimcheck.model.text import plain
from claimcheck.s3.files import require_readable, rereadable
from claimcheck.testing import LocalPayload

NoInstall = Annotated[
    bool, typer.Option("--no-install", help="Use the packages installed here, not the handler's.")
]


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
    deleted: Annotated[
        str | None, typer.Option(metavar="KEY", help="In place of PATH, a mirror's deleted key.")
    ] = None,
    previous: Annotated[
        str | None, typer.Option(metavar="JSON", help="A mirror's last result: claim.previous.")
    ] = None,
    aws: Annotated[
        bool, typer.Option("--aws", help="Let the handler reach AWS, with your credentials.")
    ] = False,
    type: Annotated[str | None, typer.Option("--type", help="The claim type.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Save the outputs here.")
    ] = None,
    code: Code = None,
    no_install: NoInstall = False,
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
    if [path, claim, deleted].count(None) != 2:
        raise UsageError(
            "give one of: a PATH, a deployed claim with --claim, or a mirror's key with --deleted"
        )
    if deleted is not None and (not deleted or type or key or tag or metadata):
        raise UsageError("--deleted takes the key, and goes with no type, --key, tags or metadata")
    if claim is not None and (type or key or tag or metadata):
        raise UsageError("--claim brings its own type, key, tags and metadata")
    if claim is None and version_id:
        raise UsageError("--version-id needs --claim")
    last_result = None if previous is None else json_value("--previous", previous)
    labels = Labels(pairs("--tag", tag), pairs("--metadata", metadata))
    if output:
        if output.exists() and not output.is_dir():
            raise UsageError(f"-o takes a folder, and {output} is not one")
        output = output.absolute()  # a handler may change the working directory
    with tempfile.TemporaryDirectory(prefix="claimcheck-run-") as scratch:
        trial: Trial
        if path is not None:
            trial = Trial(_local_payload(path, key, type, labels, Path(scratch)), Path(scratch))
        elif deleted is not None:
            trial = Trial(LocalPayload(_local_check(deleted, 0), b"", deleted=True), Path(scratch))
        else:
            deployment = _locate(stage, name, profile, region)
            trial = DeployedTrial(deployment, consumer, str(claim), version_id, Path(scratch))
        if previous is not None:
            trial.previous[consumer] = last_result
        trial.aws, trial.install = aws, not no_install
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
    ending = ran.ending
    error = f"the upstream {ending.upstream}: {ending.error}" if ending.upstream else ending.error
    report |= {"outcome": ending.outcome, "result": ran.result, "error": error}
    report |= {"traceback": ending.traceback, "outputs": outputs}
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
    check = _local_check(key, file.stat().st_size)
    return LocalPayload(check, file, type, labels.tags, labels.metadata)


def _local_check(key: str, size: int) -> Check:
    # As in S3, each run is of a new version, and so has its own idempotency key.
    now = datetime.now(UTC)
    return Check("local-bucket", key, f"{now:%Y%m%dT%H%M%S.%f}", size, now)


def _as_file(path: Path, spool: Path) -> Path:
    if path != STDIN and path.is_file():
        path.open("rb").close()  # an unreadable file is not the handler's failure
        return path.absolute()
    with rereadable(sys.stdin.buffer if path == STDIN else path) as read, spool.open("wb") as file:
        shutil.copyfileobj(read, file)
    return spool


def _place(folder: Path, name: str, names: Collection[str]) -> Path:
    """Returns where to save an output, with any unsafe name flattened.

    A payload can choose an output's name, so only a plain, visible path is taken as it is.
    """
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
