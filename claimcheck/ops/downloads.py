"""Finding a payload or the output that a consumer committed, and saving it once verified."""

import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO

from claimcheck.ledger.judge import is_ready
from claimcheck.ledger.row import Row
from claimcheck.model.checks import CURRENT, Check, upload_rank
from claimcheck.model.config import Client
from claimcheck.model.errors import ClaimCheckError, NoSuchClaim, UsageError
from claimcheck.model.names import (
    ORDER_METADATA,
    extension_of,
    output_prefix,
    payload_of,
    version_and_name,
    version_prefix,
)
from claimcheck.model.states import State
from claimcheck.model.text import plain
from claimcheck.runtime.outputs import CommittedOutputs
from claimcheck.s3.downloads import Payload
from claimcheck.s3.versions import Version, versions, versions_of
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.names import confined_if_denied, possible_keys
from claimcheck.stage.standings import read_lineage, view_of_key
from claimcheck.stage.status import stored_check


@dataclass(frozen=True)
class Download:
    stored: Check
    file_name: str
    # None for a payload, or for an output that no row names, since outputs outlive rows.
    committed: bool | None = None


@confined_if_denied
def find(
    deployment: Deployment,
    claim: str,
    version_id: str | None,
    consumer: str | None,
    name: str | None,
) -> Download:
    """Finds the consumer's output, or else the payload. `name` picks one of several outputs."""
    if consumer is not None:
        return _find_output(deployment, deployment.consumer(consumer), claim, version_id, name)
    if name is not None:
        raise UsageError(f"{name!r} names an output, so give its consumer too")
    try:
        stored = stored_check(deployment, claim, version_id)
    except NoSuchClaim:
        folders = (x.folder_of(claim) for x in deployment.configs.values() if x.gathers_a_folder)
        if claim in folders:
            raise UsageError(
                f"{claim} is a folder: name one of its files, or a consumer whose output you want"
            ) from None
        raise
    return Download(stored, PurePosixPath(stored.key).name)


def _find_output(
    deployment: Deployment,
    consumer: DeployedConsumer,
    claim: str,
    version_id: str | None,
    name: str | None,
) -> Download:
    s3, bucket = deployment.client("s3"), consumer.config.output_bucket
    if bucket is None:
        raise ClaimCheckError(f"{consumer.name} has no output bucket; its result is in `status`")
    if consumer.config.each_output_of:
        raise ClaimCheckError(
            f"the outputs of {consumer.name} belong to its parts, and only a step after it can "
            f'read them, from claim.upstream["{consumer.name}"].parts'
        )
    for key in possible_keys(deployment, claim):
        outputs = _outputs_by_version(s3, bucket, key)
        live = versions_of(s3, deployment.bucket, key)
        if not (
            outputs
            or live
            or (consumer.config.follows_content and consumer.ledger.row(Row(key, CURRENT)).exists)
        ):
            continue
        if consumer.config.follows_content:
            row = _mirrored(deployment, consumer, key, live, version_id)
            chosen = row.commit_folder
        else:
            chosen = version_id or (
                live[0].check.version_id
                if live
                else _newest(s3, outputs, consumer.ledger.rows_for_key(key))
            )
            row = consumer.ledger.row(Row(key, chosen))
        named = outputs.get(chosen, {})
        if row.exists and (not row.commits or row.state == State.ERASED):
            named = {}
        elif (
            committed := _committed(s3, bucket, row)
        ) is not None:  # Serve exactly the committed versions, whatever has been written since.
            prefix = version_prefix(key, chosen)
            stored = {x.check.identity: x.check for x in versions(s3, bucket, prefix)}
            named = {
                k: stored[prefix + k, v] for k, v in committed.items() if (prefix + k, v) in stored
            }
        if not named and consumer.config.follows_content:
            raise ClaimCheckError(f"{consumer.name} has committed no output for {key}")
        if not named:
            others = ", ".join(each for each in outputs if each != chosen)
            raise ClaimCheckError(
                f"{consumer.name} has no output for version {chosen} of {key} that it committed; "
                f"`claimcheck status` says why.{others and f' It has output for: {others}'}"
            )
        if name is None and len(named) == 1:
            name = next(iter(named))
        if name not in named:
            more = f", and {len(named) - 100:,} more" if len(named) > 100 else ""
            names = ", ".join(islice(named, 100))
            raise UsageError(f"pick an output with --output-name: {names}{more}")
        payload, output = PurePosixPath(key), PurePosixPath(name)
        file_name = f"{payload.stem}.{output.name}" if output.suffix else payload.name
        return Download(named[name], file_name, _names_its_outputs(row) or None)
    raise NoSuchClaim(f"no claim {claim!r}, in the bucket or in the output of {consumer.name}")


def _names_its_outputs(row: Row) -> bool:
    return row.outputs is not None or bool(row.commit and row.commit.manifest)


def _committed(s3: Client, bucket: str, row: Row) -> dict[str, str] | None:
    if not _names_its_outputs(row):
        return None
    stored = CommittedOutputs(s3, bucket, row, lambda: False).stored
    return {name: version_id for name, (version_id, _) in stored.items()}


def _mirrored(
    deployment: Deployment,
    consumer: DeployedConsumer,
    key: str,
    listed: list[Version],
    version_id: str | None,
) -> Row:
    """Returns a mirror's row, unless its last commit was not made from what the key now holds."""
    rows = read_lineage(consumer, [(key, CURRENT)])
    if consumer.config.folder:  # a folder's outputs outlive its files
        return rows[consumer.name][key, CURRENT]
    view = view_of_key(deployment, consumer, key, listed[0] if listed else None, rows)
    content, made_from = view.content, view.row.commit and view.row.commit.content
    if any(each and each.deleted for each in (view.held, content)):
        raise ClaimCheckError(f"{key} is deleted, so the mirror {consumer.name} has no output")
    if version_id not in (None, CURRENT, listed[0].check.version_id):
        raise ClaimCheckError(f"the mirror {consumer.name} has output only for a current version")
    if not (content and made_from and content.is_unchanged_from(made_from) and is_ready(view)):
        raise ClaimCheckError(
            f"{consumer.name} has committed no output for what {key} holds now; "
            "`claimcheck status` says why"
        )
    return view.row


def destination(given: str, name: str) -> Path:
    """Returns the file to write. If `given` is a folder or ends in a slash, it is `name` there."""
    path = Path(given)
    if given.endswith(("/", "/.", os.sep)):
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is not a folder")
        path.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        # A producer chose this name, so it must not make a hidden file or replace an existing one.
        path /= _fitted(plain(name).replace("\\", "_").lstrip(".") or "claim", path)
        if path.exists():
            raise ClaimCheckError(f"{path} exists; name it with -o to replace it")
    if not path.parent.is_dir():
        raise UsageError(f"there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file")
    return path


def _fitted(name: str, folder: Path) -> str:
    """Shortens a name that is too long for the folder's file system.

    The name keeps its start and its extension, and gains a digest that sets it apart.
    """
    limit = os.pathconf(folder, "PC_NAME_MAX") if hasattr(os, "pathconf") else 255
    if limit < 0 or len(name.encode()) <= limit:
        return name
    end = f"~{hashlib.sha256(name.encode()).hexdigest()[:8]}{extension_of(name[-20:])}"
    return name.encode()[: limit - len(end.encode())].decode(errors="ignore") + end


def verified(s3: Client, check: Check) -> IO[bytes]:
    """Downloads into a temporary file, and returns that once it is verified.

    The bytes are not streamed, since what has gone into a pipe cannot be taken back.
    """
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        Payload(s3, check).fetch(file)
        file.seek(0)
        on_failure.pop_all()
        return file


def save(s3: Client, check: Check, destination: Path) -> str:
    """Downloads to a file, which appears only once it is verified. Returns how it was verified."""
    draft = destination.with_name(f".claimcheck-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            integrity = Payload(s3, check).fetch(file)
        draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)
    return integrity


def _outputs_by_version(s3: Client, bucket: str, key: str) -> dict[str, dict[str, Check]]:
    found: dict[str, dict[str, Check]] = {}
    for each in (x.check for x in versions(s3, bucket, output_prefix(key)) if not x.replaced_at):
        version_id, name = version_and_name(key, each.key)
        # This leaves out manifests, parts and a mirror's runs.
        if payload_of(version_id) == version_id:
            found.setdefault(version_id, {})[name] = each
    return found


def _newest(s3: Client, outputs: dict[str, dict[str, Check]], rows: Iterable[Row]) -> str:
    """Returns the id of the version that was uploaded last, which may have no output.

    The order is that of the payloads' uploads, never that in which the outputs were written.
    """
    stamps = {x.version_id: x.uploaded for x in rows if x.uploaded and x.state != State.ERASED}
    if len(candidates := {*outputs, *stamps}) == 1:
        return candidates.pop()
    for version_id in outputs.keys() - stamps.keys():
        metadata = Payload(s3, next(iter(outputs[version_id].values()))).headers()["Metadata"]
        stamps[version_id] = metadata.get(ORDER_METADATA, "")
    ranks = {version_id: upload_rank(stamp) for version_id, stamp in stamps.items()}
    newest = max(ranks, key=lambda each: ranks[each])
    # S3's sequencer is exact, but a check sent by `reconcile` has only the time.
    tied = [sequencer for second, sequencer in ranks.values() if second == ranks[newest][0]]
    if all(stamps.values()) and (len(tied) == 1 or all(tied)):
        return newest
    raise ClaimCheckError(
        f"cannot tell which version was the last; pick one with --version-id: {', '.join(outputs)}"
    )
