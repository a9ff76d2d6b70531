"""Looking at a mirrored key: what it holds now, and the payload that a handler is given for it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from botocore.exceptions import ClientError

from claimcheck.ledger.content import NOTHING, Content, digest_of
from claimcheck.model.checks import NULL_VERSION
from claimcheck.model.config import Client, ConsumerConfig
from claimcheck.model.errors import KeyChanged, Unprocessable, aws_code
from claimcheck.model.names import declared_types, listed_type
from claimcheck.model.states import Reason
from claimcheck.s3.downloads import ALGORITHMS, Payload
from claimcheck.s3.versions import listed_current

_HEADERS = (
    *("Metadata", "ContentType", "ContentEncoding", "ContentLanguage"),
    *("ContentDisposition", "CacheControl"),
)


@dataclass(frozen=True)
class Sight:
    """What one look found, with the answers that it was made from."""

    content: Content
    headers: dict[str, Any] | None = None
    tags: dict[str, str] = field(default_factory=dict)


def look_at(s3: Client, config: ConsumerConfig, key: str, *, trusts_a_404: bool = False) -> Sight:
    """It takes a HEAD and the version's tags. It raises `KeyChanged` if the two do not fit.

    A folder `trusts_a_404`, since it only waits for its marker, and looks again.
    """
    try:
        headers = s3.head_object(Bucket=config.bucket, Key=key, ChecksumMode="ENABLED")
    except ClientError as error:
        if trusts_a_404 and aws_code(error) == "404":
            return Sight(NOTHING)
        content = _after_a_refusal(s3, config.bucket, key, error)
        return Sight(content) if content.deleted else _with_tags(s3, config, key, content, None)
    content = Content(
        headers.get("VersionId") or NULL_VERSION,
        headers["ContentLength"],
        int(headers["LastModified"].timestamp()),
        headers["ETag"],
    )
    digest = digest_of([_checksum(headers), content.size, *map(headers.get, _HEADERS)])
    return _with_tags(s3, config, key, replace(content, digest=digest), headers)


def _with_tags(
    s3: Client, config: ConsumerConfig, key: str, content: Content, headers: dict[str, Any] | None
) -> Sight:
    try:
        tags = Payload(s3, content.check(config.bucket, key)).read_tags()
    except Unprocessable:
        raise KeyChanged("its current version was deleted while it was being looked at") from None
    taken = _is_taken(config, tags, headers["Metadata"] if headers else {})
    return Sight(replace(content, tags=digest_of(tags), taken=taken), headers, tags)


def _after_a_refusal(s3: Client, bucket: str, key: str, error: ClientError) -> Content:
    """A new bucket may answer 404 wrongly, so one with no delete marker needs a listing."""
    code, headers = aws_code(error), error.response.get("ResponseMetadata", {}).get("HTTPHeaders")
    if code not in ("404", "400"):
        raise error
    if (headers or {}).get("x-amz-delete-marker") == "true":
        return NOTHING
    content = Content.of(listed_current(s3, bucket, key))
    if content.deleted:
        return NOTHING
    if code == "404":
        raise KeyChanged("S3 lists a current version that it does not serve yet")
    # Most likely, only its uploader has its encryption key. The attempt then meets that again.
    return replace(content, digest=digest_of([content.version_id, content.etag]))


def _checksum(headers: Mapping[str, Any]) -> str:
    """A checksum of the whole object is the same however that was cut up or encrypted.

    One of 32 bits is not enough alone: all files that end in their own CRC-32 share one.
    """
    trusted = [x for x in ALGORITHMS if "32" not in x or "sha256" in headers["Metadata"]]
    sums = ((name, headers.get(f"Checksum{name}", "")) for name in trusted)
    whole = (f"{name} {value}" for name, value in sums if value and "-" not in value)
    return next(whole, str(headers["ETag"]))


def _is_taken(
    config: ConsumerConfig, tags: Mapping[str, str], metadata: Mapping[str, str]
) -> bool | None:
    """A missing or unknown type is no deletion: the attempt waits for a tag, or reports it."""
    if config.types is None:
        return True
    with suppress(Unprocessable):
        if declared := declared_types(tags) or declared_types(metadata):
            return listed_type(declared, config.known_types) in config.types
    return None


class Pinned(Payload):
    """The version that a look found. If it has gone or changed, the key has to be looked at again,
    so that is a failure to retry, and no dead letter."""

    def read_tags_unless_changed(self, content: Content) -> dict[str, str]:
        """For a step, whose upstreams' results were made with the tags that they saw."""
        if digest_of(tags := self.read_tags()) != content.tags:
            raise KeyChanged("its tags have changed since the step before this one ran")
        return tags

    def _call(self, operation: Any, **more: Any) -> dict[str, Any]:
        try:
            reply = super()._call(operation, **more)
        except Unprocessable as failure:
            if failure.reason != Reason.PAYLOAD_MISSING:
                raise
            raise KeyChanged("the version that it was to run on has been deleted") from None
        # Another upload may have taken over the id `null`.
        if self.check.stamp and "Metadata" in reply and reply["ETag"] != self.check.etag:
            raise KeyChanged("the version that it was to run on has been overwritten")
        return reply
