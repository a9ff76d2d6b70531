"""Erasing a claim: find its traces, fence its rows, wait out their leases, delete, look again."""

import mimetypes
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby
from typing import Literal

from botocore.exceptions import ClientError

from claimcheck.model.checks import NO_VERSION, Check
from claimcheck.model.errors import UsageError, aws_code
from claimcheck.model.names import (
    CLAIMS_PREFIX,
    extension_of,
    intake_prefix,
    output_prefix,
    version_and_name,
)
from claimcheck.model.rows import Row, State
from claimcheck.model.text import Notify, iso
from claimcheck.ops.resend import order_of
from claimcheck.ops.scan import scan
from claimcheck.s3.versions import listing
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.names import composed, no_such_claim, possible_keys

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


_MAX_BULK = 1000


class Erasure:
    """It covers the versions that exist when it is made. Any later upload is a new claim."""

    def __init__(
        self, deployment: Deployment, claim: str, notify: Notify, *, only_leftovers: bool = False
    ) -> None:
        self._deployment, self._notify = deployment, notify
        self._s3, self._sqs = deployment.client("s3"), deployment.client("sqs")
        self.key, self.found = find_claim(deployment, claim, notify)
        self._only_leftovers = only_leftovers
        if only_leftovers:
            erased = {each.version_id for each in self.found if each.kind == "erased_row"}
            if not erased:
                raise UsageError(f"no ledger shows {self.key!r} as erased, so it has no leftovers")
            self.found = [x for x in self.found if payload_version(self.key, x) in erased]
        self._versions = self._versions_in(self.found)
        self._consumers = [
            each
            for each in deployment.consumers
            if each.config.covers(self.key) or any(x.consumer == each.name for x in self.found)
        ]
        self._cut_short: set[str] = set()  # whose attempts may have run after a later upload's
        self.deleted: list[Trace] = []
        self.left: dict[Trace, str] = {}  # with why

    def plan(self) -> list[Trace]:
        stored = [each for each in self.found if each.kind not in ("erased_row", "letter")]
        return stored + self._letters(delete=False)

    def run(self) -> None:
        """The payload goes last, so that the claim's id still finds it after an interruption."""
        self._wait(self._fence())
        if intake_of(self._deployment, self.key):  # which may have stored the message meanwhile
            self._versions |= self._versions_in(traces(self._deployment, self.key))
            self._wait(self._fence())
        self.deleted += self._letters(delete=True)
        now = traces(self._deployment, self.key)
        ours = [each for each in now if self._is_ours(each)]
        for each in (each for each in ours if each.kind == "upload"):
            self._abort(each)
        self._delete([each for each in ours if each.kind == "output"])
        self._delete([each for each in reversed(ours) if each.kind == "payload"])
        if not self.left:  # or a version that would not go could become current again
            self._delete([each for each in ours if each.kind == "delete_marker"])
        for consumer in self._consumers:  # a later upload may have been waiting for these
            unlisted = Check(self._deployment.bucket, self.key, NO_VERSION, 0, datetime.now(UTC))
            if order := order_of(self._deployment, consumer, unlisted):
                if consumer.name in self._cut_short:
                    order.reopen_newest()
                order.wake_next()
        for each in traces(self._deployment, self.key):
            if each.kind != "erased_row" and (self._is_ours(each) or not self._only_leftovers):
                late = "it was still there afterwards"
                new = "it came after this erasure began, so it belongs to a new claim"
                self.left.setdefault(each, late if self._is_ours(each) else new)
        self.deleted = [each for each in dict.fromkeys(self.deleted) if each not in self.left]

    def _versions_in(self, found: list[Trace]) -> set[str]:
        return set(filter(None, (payload_version(self.key, each) for each in found)))

    def _is_ours(self, trace: Trace) -> bool:
        version = payload_version(self.key, trace)
        return version in self._versions if version else trace in self.found

    def _fence(self) -> list[Row]:
        """Makes the rows that are absent too, since a check may still be on its way."""
        rows = []
        for consumer in self._consumers:
            own = [each for each in self.found if each.consumer == consumer.name]
            # An intake's row stands for a message, and not for a version.
            versions = [NO_VERSION] if consumer.config.intake else self._versions - {NO_VERSION}
            for version_id in sorted(versions):
                rows.append(row := consumer.ledger.erase(Row(self.key, version_id)))
                if row.open_leases or (row.failures and not row.commits):
                    self._cut_short.add(consumer.name)
                self.deleted += [x for x in own if (x.kind, x.version_id) == ("row", version_id)]
        return rows

    def _wait(self, rows: list[Row]) -> None:
        if (seconds := max((row.lease_until for row in rows), default=0) - time.time()) > 0:
            self._notify(f"Waiting {seconds:.0f} s for the lease of a running handler to end.")
            time.sleep(seconds)

    def _letters(self, *, delete: bool) -> list[Trace]:
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(lambda each: self._letters_of(each, delete), self._consumers)
            return [trace for own in found for trace in own]

    def _letters_of(self, consumer: DeployedConsumer, delete: bool) -> list[Trace]:
        def trace(version_id: str) -> Trace:
            return Trace("letter", consumer.name, consumer.config.dlq_url, self.key, version_id)

        with scan(self._sqs, consumer.config, self._notify, hold=delete) as scanned:
            ours = {
                letter: trace(letter.check.version_id)
                for letter in scanned.seen.values()
                if letter.check
                and letter.check.key == self.key
                and letter.check.version_id in self._versions
            }
            if not scanned.complete:
                self.left[trace("")] = "another reader hid some of this DLQ's letters"
            for letter in scanned.delete(list(ours)) if delete else []:
                self.left[ours[letter]] = "SQS refused to delete it"
        return list(ours.values())

    def _abort(self, upload: Trace) -> None:
        try:
            self._s3.abort_multipart_upload(
                Bucket=upload.place, Key=upload.key, UploadId=upload.version_id
            )
        except ClientError as error:
            if aws_code(error) != "NoSuchUpload":
                raise
        else:
            self.deleted.append(upload)

    def _delete(self, stored: Sequence[Trace]) -> None:
        # A bulk delete names its keys in XML, which cannot hold a control character.
        for each in (each for each in stored if not each.key.isprintable()):
            self._s3.delete_object(Bucket=each.place, Key=each.key, VersionId=each.version_id)
            self.deleted.append(each)
        printable = (each for each in stored if each.key.isprintable())
        for bucket, group in groupby(printable, lambda each: each.place):
            own = list(group)
            for batch in (
                own[start : start + _MAX_BULK] for start in range(0, len(own), _MAX_BULK)
            ):
                entries = [{"Key": each.key, "VersionId": each.version_id} for each in batch]
                reply = self._s3.delete_objects(Bucket=bucket, Delete={"Objects": entries})
                # An entry can fail under HTTP 200.
                failed = {
                    (x["Key"], x.get("VersionId")): x["Code"] for x in reply.get("Errors", [])
                }
                for each in batch:
                    if code := failed.get((each.key, each.version_id)):
                        self.left[each] = f"S3 answered {code}"
                    else:
                        self.deleted.append(each)


_RECOVERY_DAYS = 35


@dataclass(frozen=True)
class Remainder:
    kind: str
    detail: str
    until: str | None  # None if it does not go by itself, or if nobody here can know


def out_of_reach(deployment: Deployment, key: str) -> Iterator[Remainder]:
    def after(days: int | None) -> str | None:
        return iso(time.time() + days * 86_400) if days else None

    operations, configs = deployment.operations, list(deployment.configs.values())
    yield Remainder(
        "erased_row",
        "The ledgers keep the key and its version ids, to absorb late checks.",
        after(configs[0].ledger_ttl_days if configs else None),
    )
    if operations.point_in_time_recovery:
        detail = "The ledgers' point-in-time recovery holds the results."
        yield Remainder("backup", detail, after(_RECOVERY_DAYS))
    yield Remainder(
        "log",
        "Function logs and access logs name the key, and hold whatever a handler printed.",
        after(operations.log_retention_days),
    )
    if intake := intake_of(deployment, key):
        detail = f"The sender's own copy, if {intake.name} read one from the sender's bucket."
        yield Remainder("intake_source", detail, None)
    detail = "The retained ledger, outputs and letters of any consumer that was removed or renamed."
    yield Remainder("removed_consumer", detail, None)
    detail = "Whatever handlers, or subscribers to their events, stored elsewhere."
    yield Remainder("elsewhere", detail, None)
