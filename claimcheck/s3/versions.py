"""A bucket's versions, in the order that S3 lists them. Timestamps are too coarse to tell it."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any

from claimcheck.model.checks import Check
from claimcheck.model.config import Client

PAGE = 1000
SHORT_PAGE = 100
FIRST_PAGE = 3  # most keys have one version, and the rest of a page is other keys'


@dataclass(frozen=True)
class Version:
    check: Check
    replaced_at: datetime | None  # when it stopped being current

    def deleted_at(self, retention_days: int | None) -> datetime | None:
        """For a key's newest version. A marker at the end of its retention is the lifecycle's."""
        if self.replaced_at and retention_days:
            expired = self.replaced_at - self.check.time >= timedelta(retention_days)
            return None if expired else self.replaced_at
        return self.replaced_at


def current_of(newest: Version | None) -> Check | None:
    """What S3 serves for a key, given its newest version."""
    return newest.check if newest and not newest.replaced_at else None


def listing(s3: Client, bucket: str, prefix: str = "") -> Iterator[dict[str, Any]]:
    yield from s3.get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=prefix)


def versions(
    s3: Client, bucket: str, prefix: str = "", after: str = "", first_page: int = 0
) -> Iterator[Version]:
    """Every version under the prefix, each key's newest first, for keys beyond `after`.

    With `first_page`, the pages start that small and grow, for a reader who may stop early.
    """
    request = {"Bucket": bucket, "Prefix": prefix, "KeyMarker": after, "MaxKeys": first_page}
    return _versions(s3, request, None)


def history(s3: Client, bucket: str, key: str, older_than: str = "") -> Iterator[Version]:
    """One key's versions, newest first, in pages that grow as they are read.

    With a version's id, the listing starts below that version.
    """
    start = {"KeyMarker": key, "VersionIdMarker": older_than} if older_than else {}
    return _versions(s3, {"Bucket": bucket, "Prefix": key, "MaxKeys": FIRST_PAGE} | start, key)


def versions_of(s3: Client, bucket: str, key: str) -> list[Version]:
    return list(_versions(s3, {"Bucket": bucket, "Prefix": key}, key))


def first_keys(s3: Client, bucket: str, prefix: str) -> tuple[set[str], bool]:
    """The keys of one short page under the prefix, and whether they are all that it has."""
    page = s3.list_object_versions(Bucket=bucket, Prefix=prefix, MaxKeys=SHORT_PAGE)
    entries = [*page.get("Versions", []), *page.get("DeleteMarkers", [])]
    return {each["Key"] for each in entries}, not page.get("IsTruncated")


def whole_keys(listed: Iterator[Version]) -> Iterator[list[list[Version]]]:
    """About a page at a time, and never part of a key."""
    keys: list[list[Version]] = []
    size = 0
    for _, own in groupby(listed, lambda each: each.check.key):
        keys.append(list(own))
        if (size := size + len(keys[-1])) >= PAGE:
            yield keys
            keys, size = [], 0
    if keys:
        yield keys


def _versions(s3: Client, request: dict[str, Any], only: str | None) -> Iterator[Version]:
    markers: dict[str, deque[datetime]] = defaultdict(deque)
    bucket, newer = request["Bucket"], None
    while True:
        page = s3.list_object_versions(**{k: v for k, v in request.items() if v})
        for marker in page.get("DeleteMarkers", []):
            markers[marker["Key"]].append(marker["LastModified"])
        for entry in page.get("Versions", []):
            key, time = entry["Key"], entry["LastModified"]
            if only not in (None, key):  # the rest only start with that key
                return
            replaced_at = newer.time if newer and newer.key == key else None
            # Markers come in a list apart. One of the same second may be the older of the two.
            while markers.get(key) and markers[key][0] > time:
                replaced_at = markers[key].popleft()
            etag = entry.get("ETag", "")
            newer = Check(bucket, key, entry["VersionId"], entry["Size"], time, etag=etag)
            yield Version(newer, None if entry["IsLatest"] else replaced_at or time)
        if not page.get("IsTruncated") or (only and markers.keys() - {only}):
            return
        size = request.get("MaxKeys")
        request["MaxKeys"] = size and min(PAGE, 2 * size)
        request["KeyMarker"] = last = page["NextKeyMarker"]
        request["VersionIdMarker"] = page.get("NextVersionIdMarker")
        markers = defaultdict(deque, {only or last: markers[only or last]})
