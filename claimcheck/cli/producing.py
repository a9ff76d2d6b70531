"""Commands for getting claims in and out: upload, upload-url, share."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from claimcheck.cli.claims import show_statuses
from claimcheck.cli.options import (
    STDIN,
    ClaimArgument,
    Json,
    Metadata,
    Tags,
    Type,
    VersionId,
    on_deployment,
    pairs,
)
from claimcheck.cli.output import notify, print_json, progress_bar, say
from claimcheck.model.errors import UsageError
from claimcheck.model.labels import Labels
from claimcheck.model.names import CLAIMS_PREFIX, key_for_path, requested_type
from claimcheck.model.states import FINAL, Unit
from claimcheck.model.text import plain
from claimcheck.producer import Producer, valet
from claimcheck.s3 import uploads
from claimcheck.s3.files import require_readable
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.names import find_version
from claimcheck.stage.problems import EXPECTED, one_line
from claimcheck.stage.status import Status, wait_for

FILES_AT_ONCE = 4
ExpiresIn = Annotated[int, typer.Option("--expires-in", help="Seconds that the URL lasts.")]


@on_deployment
def upload(
    deployment: Deployment,
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Files, folders (sent as zips), or - for stdin."),
    ],
    type: Type = None,
    id: Annotated[
        str | None, typer.Option("--id", help="The claim id. Default: the file's name.")
    ] = None,
    prefix: Annotated[str, typer.Option(help="The folder in the bucket.")] = CLAIMS_PREFIX,
    if_absent: Annotated[
        bool, typer.Option("--if-absent", help="Leave a claim that exists alone.")
    ] = False,
    tag: Tags = None,
    metadata: Metadata = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for every consumer.")] = False,
    timeout: Annotated[int, typer.Option(min=0, help="Seconds that --wait waits.")] = 600,
    as_json: Json = False,
) -> None:
    """Upload claims, with their type and SHA-256."""
    labels = Labels(pairs("--tag", tag), pairs("--metadata", metadata))
    _require_sources(paths, id)
    *folders, rest = prefix.split("/")
    if rest or not all(each.isprintable() and each.strip(".") for each in folders):
        raise UsageError(f"--prefix takes a folder, such as suppliers/acme/, and not {prefix!r}")
    deployment.prefix, planned = prefix, _plan(paths, id, prefix)
    type = requested_type(type, deployment.types)
    if wait:
        # A producer may not read the consumers, so find that out before uploading.
        _ = deployment.consumers
    arrived: dict[str, uploads.Upload] = {}
    found: list[Status] = []
    interrupted = False
    try:
        options: dict[str, Any] = {"type": type, "id": id, "if_absent": if_absent, **vars(labels)}
        _send(partial(Producer._on(deployment).upload, **options), planned, arrived)
    except KeyboardInterrupt:
        interrupted = True
    sent = [arrived[key] for key in planned if key in arrived]
    try:
        for each in [] if as_json else sent:
            version = f"version {each.version_id}" if each.created else "exists, left as it is"
            say(f"{each.key}: {version} ({each.size:,} bytes)")
        if wait and not interrupted:
            sys.stdout.flush()
            notify(f"Waiting for the consumers, for up to {timeout:,} s")
            found = _wait(deployment, sent, timeout)
    except KeyboardInterrupt:
        interrupted = True
        with suppress(KeyboardInterrupt, *EXPECTED):
            found = _wait(deployment, sent, 0) if wait else []
    finally:  # however the wait ends, the uploads were made
        if as_json:
            items = [_item(each, found if wait else None) for each in sent]
            print_json({"items": items} | ({"interrupted": True} if interrupted else {}))
        else:
            show_statuses(found)
    if interrupted:
        notify(f"Interrupted, with {len(sent):,} of {len(planned):,} in the bucket.")
        for key in planned:
            if key not in arrived:
                notify(f"Not finished: {planned[key]}")
        raise KeyboardInterrupt
    if len(sent) < len(planned) or any(each.state not in FINAL for each in found):
        raise typer.Exit(1)


def _item(sent: uploads.Upload, found: list[Status] | None) -> dict[str, Any]:
    item = asdict(sent) | {"created": sent.created}
    if found is not None:
        item["consumers"] = [asdict(each) for each in found if _concerns(each, sent.key)]
    return item


def _concerns(status: Status, key: str) -> bool:
    return key.startswith(status.key) if status.unit == Unit.FOLDER else key == status.key


def _require_sources(paths: list[Path], id: str | None) -> None:
    if id is not None and len(paths) > 1:
        raise UsageError("--id goes with one path")
    for path in paths:
        if path == STDIN and id is None:
            raise UsageError("standard input has no name, so give --id")
        if path != STDIN:
            require_readable(path)


def _plan(paths: list[Path], id: str | None, prefix: str) -> dict[str, Path]:
    """Returns each path by its key, so that a clash is refused before the first byte is sent."""
    planned: dict[str, Path] = {}
    for path in paths:
        key = key_for_path(path, id, prefix)
        if planned.setdefault(key, path) != path:
            raise UsageError(f"{planned[key]} and {path} would both be {key}")
    return planned


def _send(
    upload: Callable[..., uploads.Upload],
    planned: dict[str, Path],
    arrived: dict[str, uploads.Upload],
) -> None:
    """Uploads the files, and fills `arrived` as it goes, in case it is interrupted."""
    stopping = False
    all_queued = threading.Event()

    def send(key: str) -> None:
        def progress(sent: int, size: int) -> None:
            if stopping and sent < size:
                raise KeyboardInterrupt  # aborts this thread's multipart upload too
            bar.update(task, completed=sent, total=size)

        # Wait until every file is queued. A pool that is interrupted while it starts a thread would
        # not wait for that thread.
        all_queued.wait()
        if stopping:
            return
        task = bar.add_task(plain(key), total=None)
        source = sys.stdin.buffer if planned[key] == STDIN else planned[key]
        try:
            arrived[key] = upload(source, progress=progress)
        except EXPECTED as error:
            # One failure must not hide which of the others arrived.
            notify(f"Error: {planned[key]} was not uploaded: {one_line(error)}")
        finally:
            bar.remove_task(task)

    with progress_bar(of_bytes=True) as bar, ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        try:
            results = pool.map(send, planned)
            all_queued.set()
            list(results)
        finally:
            stopping = True
            all_queued.set()


def _wait(deployment: Deployment, sent: list[uploads.Upload], timeout: int) -> list[Status]:
    identities = [
        (each.key, each.version_id or find_version(deployment, each.key).check.version_id)
        for each in sent
    ]
    return wait_for(deployment, identities, timeout, notify)


@on_deployment
def upload_url(
    deployment: Deployment,
    id: Annotated[str, typer.Argument(metavar="ID", help="The claim id.")],
    type: Type = None,
    max_bytes: Annotated[int, typer.Option(help="The limit, in bytes.")] = valet.DEFAULT_MAX_BYTES,
    sha256: Annotated[str | None, typer.Option(help="Accept only bytes with this digest.")] = None,
    expires_in: ExpiresIn = valet.UPLOAD_SECONDS,
    file: Annotated[
        str | None,
        typer.Option(help="The file that the curl line sends. Default: named as the key."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a curl line with which someone without credentials can upload one claim."""
    with _printing_warnings():
        form = Producer._on(deployment).upload_url(
            id, type=type, max_bytes=max_bytes, sha256=sha256, expires_in=expires_in
        )
    if as_json:
        print_json(asdict(form))
    else:
        say(form.curl(file or f"./{id}"))


@on_deployment
def share(
    deployment: Deployment,
    claim: ClaimArgument,
    version_id: VersionId = None,
    expires_in: ExpiresIn = valet.READ_SECONDS,
    as_json: Json = False,
) -> None:
    """Print a short-lived, read-only URL for one version."""
    check = find_version(deployment, claim, version_id).check  # a person may also name a path
    with _printing_warnings():
        url = Producer._on(deployment).share(
            check.uri, version_id=check.version_id, expires_in=expires_in
        )
    if as_json:
        print_json({"url": url})
    else:
        say(url)


@contextmanager
def _printing_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        yield
    for each in caught or []:
        notify(f"Warning: {each.message}")
