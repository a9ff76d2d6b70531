"""Finding everything that a stage stores for one claim."""

import mimetypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from claimcheck.core.errors import UsageError
from claimcheck.core.ids import CLAIMS_PREFIX, extension_of, intake_prefix
from claimcheck.core.intakes import NO_VERSION
from claimcheck.core.output_keys import output_prefix, version_and_name
from claimcheck.core.states import State
from claimcheck.ops.scan import Notify, scan
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.spellings import composed
from claimcheck.stage.versions import listing, no_such_claim, possible_keys

Kind = Literal["payload", "output", "delete_marker", "upload", "row", "erased_row", "letter"]


@dataclass(frozen=True)
class Trace:
    kind: Kind
    consumer: str | None
    place: str  # a bucket, a table or a queue
    key: str
    version_id: str  # for an unfinished upload, its id


def find_claim(deployment: Deployment, claim: str, notify: Notify) -> tuple[str, list[Trace]]:
    """Its key, and its traces. Outputs outlive the payload and the rows, so any of them counts."""
    for key in possible_keys(deployment, claim):
        if found := traces(deployment, key) or _in_an_intakes_dlq(deployment, key, notify):
            if not _is_called(deployment, key, claim):
                raise UsageError(f"no claim is called {claim!r}. To erase {key!r}, name it in full")
            return key, found
    raise no_such_claim(deployment, claim, None)


def traces(deployment: Deployment, key: str) -> list[Trace]:
    """All but its letters."""
    found = [x for x in _stored(deployment, deployment.bucket, key, None) if x.key == key]
    for consumer in deployment.consumers:
        name, config = consumer.name, consumer.config
        for row in consumer.ledger.rows_for_key(key):
            kind: Kind = "erased_row" if row.state == State.ERASED else "row"
            found.append(Trace(kind, name, config.table, *row.identity))
        if config.output_bucket:
            found += _stored(deployment, config.output_bucket, output_prefix(key), name)
    return found


def payload_version(key: str, trace: Trace) -> str | None:
    """The version of the claim that a trace belongs to. A marker or an upload may have none."""
    if trace.kind in ("payload", "row", "erased_row", "letter"):
        return trace.version_id
    return version_and_name(key, trace.key)[0] if trace.consumer else None


def _in_an_intakes_dlq(deployment: Deployment, key: str, notify: Notify) -> list[Trace]:
    """A message that the redrive policy moved may have no row, and its letter holds the data."""
    if intake := intake_of(deployment, key):
        config = intake.config
        with scan(deployment.client("sqs"), config, notify, hold=False) as scanned:
            if any(each.identity == (key, NO_VERSION) for each in scanned.seen.values()):
                return [Trace("letter", config.name, config.dlq_url, key, NO_VERSION)]
    return []


def intake_of(deployment: Deployment, key: str) -> DeployedConsumer | None:
    intakes = (each for each in deployment.consumers if each.config.intake)
    return next((each for each in intakes if key.startswith(intake_prefix(each.name))), None)


def _stored(
    deployment: Deployment, bucket: str, prefix: str, consumer: str | None
) -> Iterator[Trace]:
    s3 = deployment.client("s3")
    # No operator may list uploads, so that one who tries to erase is refused before any change.
    for page in s3.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=prefix):
        for each in page.get("Uploads", []):
            yield Trace("upload", consumer, bucket, each["Key"], each["UploadId"])
    for page in listing(s3, bucket, prefix):
        for each in page.get("Versions", []):
            kind: Kind = "output" if consumer else "payload"
            yield Trace(kind, consumer, bucket, each["Key"], each["VersionId"])
        for each in page.get("DeleteMarkers", []):
            yield Trace("delete_marker", consumer, bucket, each["Key"], each["VersionId"])
        if not consumer and page.get("NextKeyMarker") != prefix:  # the rest only start with it
            return


def _is_called(deployment: Deployment, key: str, claim: str) -> bool:
    """Other commands also take a local path, and `a.zip` for `a.zip.bak`. This one destroys."""
    names = [claim.removeprefix(f"s3://{deployment.bucket}/"), CLAIMS_PREFIX + claim]
    # The end of `john.smith` is no extension, so `john` must not erase it.
    if not extension_of(claim) and any(mimetypes.MimeTypes().guess_type(key.lower())):
        names.append(CLAIMS_PREFIX + claim + extension_of(key))
    return composed(key) in map(composed, names)
