"""A bucket's versions, in the order that S3 lists them. Timestamps are too coarse to tell it."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby, islice, takewhile
from typing import Any

from claimcheck.model.checks import Check
from claimcheck.model.config import Client

PAGE = 1000
SHORT_PAGE = 100
_KEY_PIECE = 500  # of a key with more versions, the sweep takes this many at a time
FIRST_PAGE = 3  # most keys have one version, and the rest of a page is other keys'


@dataclass(frozen=True)
class Version:
    check: Check
    replaced_at: datetime | None  # when it stopped being current

    def deleted_at(self, retention_days: int | None) -> datetime | None:
        """Returns when the key was deleted, given that this is its newest version, or None.

        A delete marker from the end of the retention is the lifecycle's, and is no deletion.
        """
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


def listed_current(s3: Client, bucket: str, key: str) -> Check | None:
    """The version that the key holds now, by one short listing."""
    return current_of(next(history(s3, bucket, key), None))


def versions_of(s3: Client, bucket: str, key: str) -> list[Version]:
    return list(_versions(s3, {"Bucket": bucket, "Prefix": key}, key))


def stored_among(s3: Client, bucket: str, key: str, version_ids: Collection[str]) -> list[Check]:
    """Returns those of the versions that are stored, listing only as far as the oldest of them."""
    found = (x.check for x in history(s3, bucket, key) if x.check.version_id in version_ids)
    return list(islice(found, len(version_ids)))


def first_key(s3: Client, bucket: str, prefix: str, after: str) -> str | None:
    """Returns the first key under the prefix and beyond `after`, even one with only a marker."""
    request = {"Bucket": bucket, "Prefix": prefix, "KeyMarker": after, "MaxKeys": 1}
    page = s3.list_object_versions(**{k: v for k, v in request.items() if v})
    # S3 may answer with no entry, and only say where it has got to.
    return min(
        _keys_on(page), default=page.get("NextKeyMarker") if page.get("IsTruncated") else None
    )


@dataclass(frozen=True)
class Stretch:
    """About a page of a listing: whole keys, or else a piece of one that has many versions."""

    versions: list[Version]
    last_key: str | None = None  # the last key passed, or None at the listing's end
    is_part_of_a_key: bool = False  # the key has older versions too


def stretch(s3: Client, bucket: str, prefix: str, after: str, below: Version | None) -> Stretch:
    """Lists about a page, starting beyond the key `after`, or else `below` a key's version."""
    request = {"Bucket": bucket, "Prefix": prefix, "KeyMarker": after}
    if below:
        request |= {"KeyMarker": below.check.key, "VersionIdMarker": below.check.version_id}
    found: list[Version] = []
    newer = below.check if below else None
    first = newer.key if newer else None
    for page, listed in _pages(s3, request, None, newer):
        found += listed
        first = first or min(_keys_on(page), default=None)
        if len(found) > _KEY_PIECE and found[_KEY_PIECE].check.key == first:
            return Stretch(found[:_KEY_PIECE], is_part_of_a_key=True)
        if not page.get("IsTruncated"):
            break
        # The page's last key may go on, so it is left for the next stretch.
        if first and first < page["NextKeyMarker"]:
            last = max(x for x in (first, *_keys_on(page)) if x < page["NextKeyMarker"])
            return Stretch([each for each in found if each.check.key <= last], last)
    return Stretch(found)


def _keys_on(page: dict[str, Any]) -> list[str]:
    return [each["Key"] for each in (*page.get("Versions", []), *page.get("DeleteMarkers", []))]


def first_keys(s3: Client, bucket: str, prefix: str) -> tuple[set[str], bool]:
    """The keys of one short page under the prefix, and whether they are all that it has."""
    page = s3.list_object_versions(Bucket=bucket, Prefix=prefix, MaxKeys=SHORT_PAGE)
    return set(_keys_on(page)), not page.get("IsTruncated")


def whole_keys(listed: Iterator[Version]) -> Iterator[list[list[Version]]]:
    """Groups versions by key, and yields about a page of whole keys at a time."""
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
    return (each for _, listed in _pages(s3, request, only, None) for each in listed)


def _pages(
    s3: Client, request: dict[str, Any], only: str | None, newer: Check | None
) -> Iterator[tuple[dict[str, Any], list[Version]]]:
    """Each of S3's answers, with its versions. `newer` is the one that the listing starts below."""
    markers: dict[str, deque[datetime]] = defaultdict(deque)
    bucket = request["Bucket"]
    while True:
        page = s3.list_object_versions(**{k: v for k, v in request.items() if v})
        for marker in page.get("DeleteMarkers", []):
            markers[marker["Key"]].append(marker["LastModified"])
        listed = []
        # With `only`, stop at the first other key, which merely starts with that one.
        for entry in takewhile(lambda x: only in (None, x["Key"]), page.get("Versions", [])):
            key, time = entry["Key"], entry["LastModified"]
            replaced_at = newer.time if newer and newer.key == key else None
            # S3 lists markers apart from versions. A marker from the same second as a version may
            # be the older of the two, so only later markers count.
            while markers.get(key) and markers[key][0] > time:
                replaced_at = markers[key].popleft()
            etag = entry.get("ETag", "")
            newer = Check(bucket, key, entry["VersionId"], entry["Size"], time, etag=etag)
            listed.append(Version(newer, None if entry["IsLatest"] else replaced_at or time))
        yield page, listed
        if not page.get("IsTruncated") or (only and set(_keys_on(page)) - {only}):
            return
        size = request.get("MaxKeys")
        request["MaxKeys"] = size and min(PAGE, 2 * size)
        request["KeyMarker"] = last = page["NextKeyMarker"]
        request["VersionIdMarker"] = page.get("NextVersionIdMarker")
        markers = defaultdict(deque, {only or last: markers[only or last]})
