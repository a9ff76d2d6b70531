"""What a mirrored key holds. A mirror's row is due when this differs from what it last ran on."""

import hashlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime

from claimcheck.model.checks import NULL_VERSION, Check


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Members:
    """All that a folder's row keeps of its members."""

    count: int = 0
    versions: str = ""  # a digest of their keys and version ids
    commits: int = 0  # that its upstreams have made for them
    oldest: int = 0  # upload
    newest: int = 0
    touched_at: int = 0  # when an upstream last changed the row of one

    def has_new_version(self, earlier: "Members") -> bool:
        """If their versions differ in any other way, some have only been removed."""
        may_be_a_removal = self.count < earlier.count and self.newest <= earlier.newest
        return self.versions != earlier.versions and not may_be_a_removal


@dataclass(frozen=True)
class Content:
    """As one look found it. With no version id, the key holds nothing.

    A listing shows only which version it is, and so leaves the two digests unknown.
    """

    version_id: str = ""
    size: int = 0
    uploaded: int = 0
    etag: str = ""
    digest: str | None = None  # of its bytes and its metadata
    tags: str | None = None  # a digest too
    taken: bool | None = True  # whether the consumer takes its type. None if it has no valid one
    members: Members | None = None  # of a folder, for which the rest describes the marker

    @staticmethod
    def of(listed: Check | None) -> "Content":
        if listed is None:
            return NOTHING
        return Content(listed.version_id, listed.size, int(listed.time.timestamp()), listed.etag)

    def check(self, bucket: str, key: str) -> Check:
        uploaded = datetime.fromtimestamp(self.uploaded, UTC)
        return Check(bucket, key, self.version_id, self.size, uploaded, etag=self.etag)

    @property
    def deleted(self) -> bool:
        """To the consumer, a version of a type that it does not take is as good as none."""
        return not self.version_id or self.taken is False

    def is_same_upload(self, other: "Content") -> bool:
        """The version id `null` passes from upload to upload."""
        if self.version_id == other.version_id == NULL_VERSION:
            return (self.etag, self.uploaded) == (other.etag, other.uploaded)
        return self.version_id == other.version_id

    def is_unchanged_from(self, earlier: "Content") -> bool:
        """Whether a handler would be given the same. When in doubt, it would not."""
        if self.members != earlier.members:
            return False
        if self.version_id and self.digest is None:
            return self.is_same_upload(earlier) and self.tags in (None, earlier.tags)
        if earlier.version_id and earlier.digest is None:  # as a discard saw it
            return self.is_same_upload(earlier)
        if self.deleted or earlier.deleted:
            return self.deleted and earlier.deleted
        return (self.digest, self.tags, self.taken) == (earlier.digest, earlier.tags, earlier.taken)


NOTHING = Content()


@dataclass(frozen=True)
class Erasure:
    """The last erasure of a mirrored key, and the newest versions that it covered.

    S3 dates a version only to the second, so all that it covered of that second are named.
    """

    at: int
    version_ids: tuple[str, ...] = ()
    uploaded: int = 0
    pending: bool = True  # the handler has yet to remove the key from its store

    def covers(self, content: Content) -> bool:
        """`erase` deletes the payload last, and until then it must not be mirrored again."""
        if content.version_id == NULL_VERSION:
            return content.uploaded <= self.uploaded
        return content.version_id in self.version_ids or content.uploaded < self.uploaded
