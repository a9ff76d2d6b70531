"""Finding the claim that someone named: by id, key, URI, path or another Unicode form."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar
from unicodedata import normalize
from urllib.parse import unquote_plus

from botocore.exceptions import ClientError

from claimcheck.model.config import Client
from claimcheck.model.errors import DENIED, ClaimCheckError, NoSuchClaim, UsageError, aws_code
from claimcheck.model.names import (
    CLAIMS_PREFIX,
    MAX_KEY_BYTES,
    extension_of,
    intake_prefix,
    key_for,
    key_for_path,
    output_prefix,
)
from claimcheck.s3.versions import SHORT_PAGE, Version, first_keys, versions, versions_of
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.spellings import Peek, forms, stored_spellings

P = ParamSpec("P")
T = TypeVar("T")


def confined_if_denied(
    find: Callable[Concatenate[Deployment, P], T],
) -> Callable[Concatenate[Deployment, P], T]:
    """Makes a lookup try again within the prefix if access is denied.

    An id is first tried as a whole key, which `grant_status` does not allow.
    """

    @functools.wraps(find)
    def finding(deployment: Deployment, /, *arguments: P.args, **options: P.kwargs) -> T:
        try:
            return find(deployment, *arguments, **options)
        except ClientError as error:
            if aws_code(error) not in DENIED or deployment.confined:
                raise
        (confined := copy.copy(deployment)).confined = True
        return find(confined, *arguments, **options)

    return finding


def composed(text: str) -> str:
    return normalize("NFC", text)


def keys_from_upload(given: str, prefix: str) -> list[str]:
    """Returns the keys that `upload` makes of a path. A missing path may have been a folder."""
    path, keys = Path(given), []
    with suppress(UsageError, OSError):  # `upload` would have refused it too
        if path.exists():
            return [key_for_path(path, None, prefix)]
        # This is a key and no path: claims/web/a.zip must not find claims/a.zip.
        if given.startswith(CLAIMS_PREFIX):
            return []
        keys.append(key_for(f"{path.name.removesuffix('.zip')}.zip", prefix))
        if not given.endswith(("/", os.sep)):
            keys.append(key_for_path(path, None, prefix))
    return keys


def told_apart(keys: list[str]) -> str:
    """Joins keys for a message. Those that look alike are spelled in bytes, for a shell."""
    looks = [composed(key) for key in keys]
    return ", ".join(_in_bytes(key) if looks.count(composed(key)) > 1 else key for key in keys)


def _in_bytes(key: str) -> str:
    safe = (
        chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\x{b:02x}" for b in key.encode()
    )
    return f"$'{''.join(safe)}'"


def intake_of(deployment: Deployment, key: str) -> DeployedConsumer | None:
    intakes = (each for each in deployment.consumers if each.config.intake)
    return next((each for each in intakes if key.startswith(intake_prefix(each.name))), None)


def possible_keys(
    deployment: Deployment, claim: str, *, expired: bool = True, as_path: bool = True
) -> Iterator[str]:
    """What a CLAIM may mean, in order: an s3:// URI, an exact key, a file's name, an id.

    Last, for a caller that found none of those, comes the one claim that has this name in another
    Unicode form, or that `upload` makes of this path. With `expired`, a claim is also found when
    only a consumer's row or output is left.
    """
    tried = _exact_keys(deployment, claim)
    yield from tried
    if expired:  # a folder has no version of its own
        yield from _as_folders(deployment, tried)
    is_uri, named = claim.startswith("s3://"), deployment.prefix + claim
    near: set[str] = set()
    if not is_uri:
        near = _with_extension(deployment, named, expired)
        exact = {key for key in near if key.startswith(f"{named}.")}
        # A ledger cannot be searched by the start of a key, so try the commonest extension.
        keys = _only(claim, exact) or _short_enough([f"{named.removesuffix('.zip')}.zip"])
        yield from keys
        tried += keys
    if as_path and deployment.paths and not is_uri:
        uploaded = set(keys_from_upload(claim, deployment.prefix)) - set(tried)
        # Like any exact key, the key that `upload` made wins over its twin in another Unicode form.
        yield from _only(claim, {key for key in uploaded if is_known(deployment, key, expired)})
        tried += uploaded
    twins = {twin for key in tried for twin in _twins(deployment, key)} - set(tried)
    near |= {key for key in _short_enough(list(twins)) if is_known(deployment, key, expired)}
    yield from _only(claim, near - set(tried))


def similar_keys(deployment: Deployment, name: str) -> set[str]:
    """Keys that may be this one in any Unicode form, with or without an extension."""
    keys = {name, *_twins(deployment, name), *_with_extension(deployment, name, True)}
    keys |= {*_forms(deployment, f"{name}.zip")}  # a zip of which only a row may be left
    s3 = deployment.client("s3")

    def first_uploads(prefix: str) -> tuple[set[str], bool]:
        found = list(islice(open_uploads(s3, deployment.bucket, prefix), SHORT_PAGE))
        return {key for key, _ in found}, len(found) < SHORT_PAGE

    for prefix in _spellings(deployment, name, first_uploads):  # an open ticket has no version yet
        keys |= {key for key, _ in open_uploads(s3, deployment.bucket, prefix)}
    return set(_short_enough(list(keys)))


def open_uploads(s3: Client, bucket: str, prefix: str) -> Iterator[tuple[str, str]]:
    """Yields the key and the upload id of each open multipart upload under the prefix.

    XML cannot hold every key, so keys come URL-encoded, and botocore does not decode this listing.
    """
    request = {"Bucket": bucket, "Prefix": prefix, "EncodingType": "url"}
    while True:
        page = s3.list_multipart_uploads(**request)
        for each in page.get("Uploads", []):
            yield unquote_plus(each["Key"]), each["UploadId"]
        if not page.get("IsTruncated"):
            return
        request["KeyMarker"] = unquote_plus(page["NextKeyMarker"])
        request["UploadIdMarker"] = page["NextUploadIdMarker"]


def _only(claim: str, keys: set[str]) -> list[str]:
    if len(keys) > 1:
        choices = told_apart(sorted(keys))
        raise ClaimCheckError(f"{claim!r} could be any of these, so name one: {choices}")
    return list(keys)


def _with_extension(deployment: Deployment, stem: str, expired: bool) -> set[str]:
    """The keys that are the stem, in any Unicode form, and one extension."""
    start, s3, bucket = f"{stem}.", deployment.client("s3"), deployment.bucket
    keys = [x for each in _starts(deployment, bucket, start) for x in _keys_under(s3, bucket, each)]
    if expired:
        keys += _keys_with_output(deployment, start)
    return _extended(stem, keys)


def _twins(deployment: Deployment, key: str) -> list[str]:
    if key.isascii():
        return []
    return _forms(deployment, key) + _starts(deployment, deployment.bucket, key)


def _fixed_part(deployment: Deployment, key: str) -> str:
    """Returns the start of the key that must not be tried in other Unicode forms.

    IAM compares bytes, so a reader who is confined to a prefix may ask for no other form of it.
    """
    return deployment.prefix if deployment.confined and key.startswith(deployment.prefix) else ""


def _forms(deployment: Deployment, key: str) -> list[str]:
    """Returns the key with all of it, or only its file's name, in each Unicode form.

    These are guesses, for a key that no listing shows.
    """
    fixed = _fixed_part(deployment, key)
    heads = dict.fromkeys([fixed, max(fixed, key[: key.rfind("/") + 1], key=len)])
    return [head + each for head in heads for each in forms(key.removeprefix(head))]


def _starts(deployment: Deployment, bucket: str, start: str) -> list[str]:
    peek = functools.partial(first_keys, deployment.client("s3"), bucket)
    return _spellings(deployment, start, peek)


def _spellings(deployment: Deployment, start: str, peek: Peek) -> list[str]:
    fixed = _fixed_part(deployment, start)
    return stored_spellings(fixed, start.removeprefix(fixed), peek)


def is_known(deployment: Deployment, key: str, expired: bool = True) -> bool:
    """Whether the key has a version or, with `expired`, a row or an output, which outlast it."""
    s3 = deployment.client("s3")
    if versions_of(s3, deployment.bucket, key):
        return True
    for consumer in deployment.consumers if expired else []:
        outputs = consumer.config.output_bucket
        if any(consumer.ledger.rows_for_key(key)) or (
            outputs and any(_keys_under(s3, outputs, output_prefix(key)))
        ):
            return True
    return False


def _exact_keys(deployment: Deployment, claim: str) -> list[str]:
    keys = [claim, deployment.prefix + claim]
    if claim.startswith("s3://"):
        bucket, _, key = claim.removeprefix("s3://").partition("/")
        if bucket != deployment.bucket:
            raise ClaimCheckError(f"this stage uses the bucket {deployment.bucket}, not {bucket}")
        keys = [key]
    if not keys[0] or claim.encode(errors="replace").decode() != claim:
        raise UsageError("name a claim by its id, its key or its s3:// URI, in UTF-8")
    return _short_enough(list(filter(deployment.may_touch, keys)))


def _as_folders(deployment: Deployment, keys: list[str]) -> list[str]:
    """Returns the folders that these keys name, since people leave out a folder's last slash."""
    configs = [each for each in deployment.configs.values() if each.folder]
    return [f"{key}/" for key in keys if any(each.covers(f"{key}/") for each in configs)]


def _short_enough(keys: list[str]) -> list[str]:
    return [key for key in keys if len(key.encode()) <= MAX_KEY_BYTES]


def _extended(stem: str, keys: Iterable[str]) -> set[str]:
    """Returns the keys that are the stem and one extension: march.csv, but not march.old.csv."""
    return {k for k in keys if composed(k) == composed(stem + extension_of(k))}


def _keys_under(s3: Client, bucket: str, prefix: str) -> Iterator[str]:
    return (each.check.key for each in versions(s3, bucket, prefix))


def _keys_with_output(deployment: Deployment, start: str) -> Iterator[str]:
    for consumer in deployment.consumers:
        if not (bucket := consumer.config.output_bucket):
            continue
        for each in _starts(deployment, bucket, start):
            for key in _keys_under(deployment.client("s3"), bucket, each):
                claim_key = each + key.removeprefix(each).partition("/")[0].rpartition("~")[0]
                if key.startswith(output_prefix(claim_key)):
                    yield claim_key


def no_such_claim(deployment: Deployment, claim: str, version_id: str | None) -> NoSuchClaim:
    what = f"version {version_id!r} of claim" if version_id else "claim"
    keys = _exact_keys(deployment, claim)
    hint = ""
    if keys and not claim.startswith("s3://"):
        keys.append(f"{deployment.prefix}{claim}.*")
        if not extension_of(claim):
            hint = ". If its payload is gone or was never committed, name it with its extension"
    tried = (", ".join(map(repr, keys)) or "nothing: it is too long, or outside the prefix") + hint
    return NoSuchClaim(f"no {what} {claim!r} in s3://{deployment.bucket}; looked for {tried}")


def find_version(
    deployment: Deployment, claim: str, version_id: str | None = None, *, as_path: bool = True
) -> Version:
    """The version with this id, or the newest one."""
    for key in possible_keys(deployment, claim, expired=False, as_path=as_path):
        for version in versions_of(deployment.client("s3"), deployment.bucket, key):
            if version_id in (None, version.check.version_id):
                return version
    raise no_such_claim(deployment, claim, version_id)
