"""A ticket names a multipart upload whose parts are sent. Completing it makes the claim."""

import base64
import json
import secrets
import time
from dataclasses import astuple, dataclass, replace
from typing import Self

from botocore.exceptions import ClientError

from claimcheck.model.config import Client
from claimcheck.model.errors import ClaimCheckError, UsageError, aws_code
from claimcheck.model.labels import MAX_TAGS
from claimcheck.s3.files import Source, rereadable
from claimcheck.s3.uploads import (
    PART_BYTES,
    PartSender,
    Progress,
    Target,
    Upload,
    measure,
    parts_sent,
)
from claimcheck.s3.versions import versions_of

TICKET_TAG = "claimcheck-ticket"
_FORMAT = "t1."
_PAUSES = (0, 0.2, 1)  # another relay's commit may be under way


@dataclass(frozen=True)
class Ticket:
    bucket: str
    key: str
    upload_id: str
    # The value of the ticket's tag, which finds the version once S3 has forgotten the upload.
    mark: str
    size: int
    sha256: str

    def to_text(self) -> str:
        packed = json.dumps(astuple(self), separators=(",", ":"), ensure_ascii=False)
        return _FORMAT + base64.urlsafe_b64encode(packed.encode()).decode()

    @classmethod
    def parse(cls, text: str, bucket: str) -> Self:
        try:
            ticket = cls(*json.loads(base64.urlsafe_b64decode(text.strip().removeprefix(_FORMAT))))
            if [type(each) for each in astuple(ticket)] != [str, str, str, str, int, str]:
                raise TypeError
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise UsageError(
                "this is not a ticket from prepare. If it was one, its column may have cut it short"
            ) from None
        if ticket.bucket != bucket:
            raise UsageError(f"this ticket is for the bucket {ticket.bucket!r}, not {bucket}")
        return ticket

    @property
    def address(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key, "UploadId": self.upload_id}


def prepare(s3: Client, source: Source, target: Target, progress: Progress | None) -> Ticket:
    labels = target.labels
    if TICKET_TAG in labels.tags or len(labels.tags) >= MAX_TAGS:
        raise UsageError(f"a ticket sets the tag {TICKET_TAG}, and takes {MAX_TAGS - 1} others")
    mark = secrets.token_hex(8)
    marked = replace(target, labels=replace(labels, tags={**labels.tags, TICKET_TAG: mark}))
    with rereadable(source) as file:
        payload = measure(file)
        size, sender = payload.size, PartSender(s3, payload, progress)
        with parts_sent(s3, marked.request(payload), size, PART_BYTES, sender.send) as (upload, _):
            return Ticket(target.bucket, target.key, upload["UploadId"], mark, size, payload.sha256)


def commit(s3: Client, ticket: Ticket) -> Upload:
    version_id = _complete(s3, ticket)
    for pause in _PAUSES:
        if version_id is None:
            time.sleep(pause)
            version_id = _committed_version(s3, ticket)
    if version_id is None:
        raise ClaimCheckError(
            f"the ticket for {ticket.key!r} was aborted or has expired, or it was committed and "
            "its version has since been deleted"
        )
    return Upload(ticket.key, version_id, ticket.size, ticket.sha256)


def abort(s3: Client, ticket: Ticket) -> None:
    try:
        s3.abort_multipart_upload(**ticket.address)
    except ClientError as error:
        if aws_code(error) != "NoSuchUpload":
            raise
    # S3's answer does not say whether the upload had been completed.
    if version_id := _committed_version(s3, ticket):
        raise ClaimCheckError(
            f"the ticket for {ticket.key!r} is already committed, as version {version_id}"
        )


def _complete(s3: Client, ticket: Ticket) -> str | None:
    """Completes the upload, and returns its version id, or None if S3 no longer knows it."""
    try:
        pages = s3.get_paginator("list_parts").paginate(**ticket.address)
        parts = [part for page in pages for part in page.get("Parts", [])]
        # An abort that is under way may have removed some parts, and the rest must not become a
        # payload.
        if not parts or sum(part["Size"] for part in parts) != ticket.size:
            return None
        receipts = [
            {name: part[name] for name in ("PartNumber", "ETag", "ChecksumCRC32") if name in part}
            for part in parts
        ]
        reply = s3.complete_multipart_upload(**ticket.address, MultipartUpload={"Parts": receipts})
    except ClientError as error:
        if aws_code(error) != "NoSuchUpload":
            raise
        return None
    return str(reply["VersionId"]) if "VersionId" in reply else None


def _committed_version(s3: Client, ticket: Ticket) -> str | None:
    for version in versions_of(s3, ticket.bucket, ticket.key):
        if version.check.size == ticket.size:
            try:
                tags = s3.get_object_tagging(**version.check.address)["TagSet"]
            except ClientError as error:
                if aws_code(error) not in ("NoSuchVersion", "NoSuchKey"):
                    raise
                continue
            if {"Key": TICKET_TAG, "Value": ticket.mark} in tags:
                return version.check.version_id
    return None
