"""The command that runs a handler once on a file, with no stack and no AWS."""

import hashlib
import json
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Collection
from contextlib import redirect_stdout
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from claimcheck.cli.options import Json, pairs
from claimcheck.cli.output import counted, notify, print_json, say
from claimcheck.cli.trial import Ran, StoredFile, Trial, UpstreamFailed
from claimcheck.core.checks import Check
from claimcheck.core.claim_types import TYPE_TAG
from claimcheck.core.errors import Reject, Unprocessable, UsageError
from claimcheck.core.folders import require_readable, zip_folder
from claimcheck.core.ids import key_for_path
from claimcheck.core.labels import Labels
from claimcheck.core.text import plain

STDIN = Path("-")
Ignored = Annotated[str | None, typer.Option(hidden=True)]  # what other commands take


def run(
    consumer: Annotated[
        str, typer.Argument(metavar="CONSUMER", help="The consumer's name, or its folder.")
    ],
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A file, a folder (as a zip), or - for stdin.")
    ],
    type: Annotated[str | None, typer.Option("--type", help="The claim type.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Save the outputs here.")
    ] = None,
    code: Annotated[
        Path | None, typer.Option(help="The folder with its handler.py, if it is not found.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="The claim's key. Default: claims/ and the file's name.")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="Another tag. Repeat it for more.")
    ] = None,
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="User metadata. Repeat it for more.")
    ] = None,
    as_json: Json = False,
    stage: Ignored = None,
    name: Ignored = None,
) -> None:
    """Run a consumer's handler once on a file, here, with no stack and no AWS."""
    labels = Labels(pairs("--tag", tag), pairs("--metadata", metadata))
    tags = {**({TYPE_TAG: type.strip().lower()} if type else {}), **labels.tags}
    if path != STDIN:
        require_readable(path)
    key = key or key_for_path(path, "stdin" if path == STDIN else None)
    if output:
        if output.exists() and not output.is_dir():
            raise UsageError(f"-o takes a folder, and {output} is not one")
        output = output.absolute()  # a handler may change the working directory
    with tempfile.TemporaryDirectory(prefix="claimcheck-run-") as scratch:
        file = _as_file(path, Path(scratch, "payload"))
        # As in S3, each run is of a new version, and so has its own idempotency key.
        now = datetime.now(UTC)
        check = Check("local-bucket", key, f"{now:%Y%m%dT%H%M%S.%f}", file.stat().st_size, now)
        trial = Trial(StoredFile(check, file, labels.metadata), tags, Path(scratch))
        with redirect_stdout(sys.stderr):
            ran = trial.run(consumer, code)
        outputs = [
            {
                "name": each,
                "size": written.stat().st_size,
                "path": output and str(_save(written, _place(output, each, ran.outputs), file)),
            }
            for each, written in ran.outputs.items()
        ]
    report = {"consumer": consumer, "key": key, **_ending(ran), "outputs": outputs}
    (print_json if as_json else _show)(report)
    if ran.error:
        raise typer.Exit(1)


def _as_file(path: Path, spool: Path) -> Path:
    if path != STDIN and path.is_file():
        path.open("rb").close()  # an unreadable file is not the handler's failure
        return path.absolute()
    with spool.open("wb") as file:
        if path == STDIN:
            shutil.copyfileobj(sys.stdin.buffer, file)
        elif path.is_dir():
            zip_folder(path, file)
        else:
            with path.open("rb") as pipe:
                shutil.copyfileobj(pipe, file)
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


def _save(written: Path, target: Path, payload: Path) -> Path:
    if target.exists() and target.samefile(payload):
        raise UsageError(f"an output would replace the input, {target}: give -o another folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # a link is replaced, and never followed
    return shutil.copyfile(written, target)


def _ending(ran: Ran) -> dict[str, Any]:
    error, whose, trace = ran.error, "", None
    if isinstance(error, UpstreamFailed):
        whose = f"the upstream {error.ran.consumer}: "
        error = error.ran.error
    if error is None:
        outcome, text = "done", None
    elif isinstance(error, Reject | Unprocessable):
        outcome, text = "rejected", whose + str(getattr(error, "detail", error))
    else:
        outcome, text = "failed", f"{whose}{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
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
