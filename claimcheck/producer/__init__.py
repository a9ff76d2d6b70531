"""Sending claims to a deployed stage, and handing out valet keys to it."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from claimcheck.model.config import StorageConfig
from claimcheck.model.errors import UsageError
from claimcheck.model.labels import Labels
from claimcheck.model.names import CLAIMS_PREFIX, key_for, key_for_path, requested_type
from claimcheck.producer import tickets, valet
from claimcheck.producer.valet import UploadForm
from claimcheck.s3 import uploads
from claimcheck.s3.files import Source
from claimcheck.s3.uploads import Progress, Target, Upload
from claimcheck.stage.deployment import Deployment, default_name, new_session
from claimcheck.stage.names import find_version

if TYPE_CHECKING:
    import boto3

__all__ = ["Producer", "Upload", "UploadForm"]


class Producer:
    """Uploads claims to a stage. Threads may share a producer.

    It finds the bucket and the claim types in the stage's description.

    Given `bucket`, it looks nothing up, and checks a claim's type only if `types` is given too.
    `prefix` is the one given to `grant_upload`.
    """

    _knows_types = True

    def __init__(
        self,
        stage: str = "dev",
        *,
        name: str | None = None,
        session: "boto3.Session | None" = None,
        bucket: str | None = None,
        types: Sequence[str] | None = None,
        prefix: str = CLAIMS_PREFIX,
    ) -> None:
        core = new_session() if session is None else session._session
        if bucket is None and types is None:
            deployment = Deployment(name or default_name(), stage, core, prefix)
        else:
            deployment = Deployment(name or "", stage, core, prefix)
            deployment.storage = _given_storage(bucket, types)
            self._knows_types = types is not None
        self._use(deployment)

    @classmethod
    def _on(cls, deployment: Deployment) -> Self:
        """Makes a producer for a deployment that the caller has already found."""
        (producer := cls.__new__(cls))._use(deployment)
        return producer

    def _use(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._bucket = deployment.bucket
        self._s3 = deployment.client("s3")

    def upload(
        self,
        source: Source,
        *,
        type: str | None = None,
        id: str | None = None,
        if_absent: bool = False,
        progress: Progress | None = None,
        tags: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Upload:
        """Uploads a file, a folder (as a zip), bytes or a binary stream, under `claims/`.

        A path's own name is the default id. With `if_absent`, a key that exists is left alone.
        """
        target = self._target(source, id, type, Labels(tags or {}, metadata or {}))
        return uploads.upload(self._s3, source, target, if_absent=if_absent, progress=progress)

    def prepare(
        self,
        source: Source,
        *,
        type: str | None = None,
        id: str | None = None,
        progress: Progress | None = None,
        tags: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> str:
        """Sends the bytes, but makes no object and no event. Returns a ticket for `commit`."""
        target = self._target(source, id, type, Labels(tags or {}, metadata or {}))
        return tickets.prepare(self._s3, source, target, progress).to_text()

    def commit(self, ticket: str) -> Upload:
        """Creates the object that a ticket stands for. A repeated call returns the same version."""
        return tickets.commit(self._s3, self._ticket(ticket))

    def abort(self, ticket: str) -> None:
        """Drops a ticket's bytes. An abort may be repeated, but is refused after a `commit`."""
        tickets.abort(self._s3, self._ticket(ticket))

    def upload_url(
        self,
        id: str,
        *,
        type: str | None = None,
        max_bytes: int = valet.DEFAULT_MAX_BYTES,
        sha256: str | None = None,
        expires_in: int = valet.UPLOAD_SECONDS,
    ) -> UploadForm:
        """Returns a presigned POST with which someone without credentials uploads one claim.

        The form fixes the key, the type, a size limit and, with `sha256`, the bytes.
        """
        target = self._target(b"", id, type, Labels())
        form = valet.upload_form(self._s3, target, max_bytes, sha256, expires_in)
        self._warn_of_early_expiry(expires_in)
        return form

    def share(
        self, claim: str, *, version_id: str | None = None, expires_in: int = valet.READ_SECONDS
    ) -> str:
        """Returns a read-only URL for one version. The caller needs the operator's policy."""
        # A program may build the name from a user's text, and "mine/../theirs" must find nothing.
        as_path = len(Path(claim).parts) == 1
        version = find_version(self._deployment, claim, version_id, as_path=as_path)
        url = valet.read_url(self._s3, version.check, expires_in)
        self._warn_of_early_expiry(expires_in)
        return url

    def _ticket(self, text: str) -> tickets.Ticket:
        ticket = tickets.Ticket.parse(text, self._bucket)
        if not self._deployment.may_touch(ticket.key):
            raise UsageError(f"the ticket is for a key outside {self._deployment.prefix!r}")
        return ticket

    def _warn_of_early_expiry(self, expires_in: int) -> None:
        if warning := valet.early_expiry(self._s3, expires_in):
            warnings.warn(warning, stacklevel=3)

    def _target(self, source: Source, id: str | None, type: str | None, labels: Labels) -> Target:
        key = self._key(source, id)
        known = self._deployment.types if self._knows_types else _any_type(type)
        return Target(self._bucket, key, requested_type(type, known), labels)

    def _key(self, source: Source, id: str | None) -> str:
        if isinstance(source, str | os.PathLike):
            return key_for_path(Path(source), id, self._deployment.prefix)
        if id is None:
            raise UsageError("bytes and streams have no name, so give the claim an id")
        return key_for(id, self._deployment.prefix)


def _given_storage(bucket: str | None, types: Sequence[str] | None) -> StorageConfig:
    if not bucket:
        raise UsageError("give bucket a name, or leave out both bucket and types to find the stage")
    if isinstance(types, str):
        raise UsageError(f"types is {types!r}, but must be a list")
    cleaned = [each.strip().lower() for each in types or ()]
    return StorageConfig(bucket=bucket, types=cleaned)


def _any_type(type: str | None) -> list[str]:
    """Returns the types to allow when the stage's are unknown: `type`, if it is well formed."""
    if type is None:
        return []
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", cleaned := type.strip().lower()):
        raise UsageError(f"the type {type!r} is not a word of up to 64 letters, digits and _.-")
    return [cleaned]
