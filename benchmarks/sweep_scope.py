"""What a daily sweep asks of AWS, counted on a stage in memory that has run for months."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

from benchmarks.measuring import Row
from claimcheck import consumer
from claimcheck.sweep.scope import DAY, ROTATION_DAYS
from claimcheck.testing import Stage

CONSUMERS = ("a", "b", "c")
UPLOADS_A_DAY, RETENTION_DAYS, LEDGER_DAYS = 40, 30, 60
KEPT_KEYS = 1000


def rows() -> Iterator[Row]:
    yield from even_uploads()
    yield from a_bucket_that_keeps_everything()


def counted(stage: Stage, sweep: Callable[[], object]) -> Counter[str]:
    """The calls of each kind that `sweep` makes, and the rows that it looks up and scans."""
    counts, before = Counter[str](), stage.usage.copy()

    def counting(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def call(**request: Any) -> Any:
            counts[name] += 1
            counts["looked up"] += sum(
                len(x["Keys"]) for x in request.get("RequestItems", {}).values()
            )
            return operation(**request)

        return call

    watched = [
        (stage._s3, ("list_object_versions", "get_object_tagging", "delete_object")),
        (stage._tables, ("batch_get_item", "update_item")),
    ]
    with ExitStack() as patches:
        for service, names in watched:
            for name in names:
                spy = counting(name, getattr(service, name))
                patches.enter_context(mock.patch.object(service, name, spy))
        sweep()
    usage = stage.usage - before
    counts["scanned"] = usage["rows_read"] - counts["looked up"]
    return counts + Counter(listed=usage["versions_listed"], calls=usage["calls"])


def next_days_sweep(stage: Stage) -> Counter[str]:
    """Jumps to 06:00 tomorrow. The stage then sweeps only when this is called."""
    stage._next_sweep = float("inf")
    stage._clock.now = (stage._clock.now // DAY + 1.25) * DAY
    return counted(stage, stage._sweep)


def three_consumers(**settings: Any) -> Stage:
    stage = Stage(**settings)
    for name in CONSUMERS:
        stage.add_consumer(name, consumer(lambda claim: None))
    return stage


def stored_versions(stage: Stage) -> int:
    return sum(not each.is_marker for each in stage._s3.buckets["payloads"].values())


def share_looked_up(what: str, month: Counter[str], at_most: float) -> Row:
    """Its baseline is a lookup of each version in each ledger. Its notes are for 1,000 versions."""
    kinds = ("listed", "scanned", "update_item", "delete_object", "list_object_versions")
    notes = {name: 1000 * month[name] / month["versions"] for name in kinds}
    ours, every_row = month["looked up"], month["versions"] * len(CONSUMERS)
    return Row(what, "", ours / ROTATION_DAYS, every_row / ROTATION_DAYS, at_most, notes=notes)


def expire_as_aws_would(stage: Stage) -> None:
    """The stand-ins have no lifecycle rule and no TTL. S3 rounds a rule's days up to midnight."""
    today, s3 = stage._clock.now // DAY, stage._s3
    for (_, key), (newest, *older) in list(s3._history.items()):
        if newest.is_marker and not older:
            stage.delete(key, newest.version_id)
        elif not newest.is_marker and newest.time.timestamp() // DAY + RETENTION_DAYS < today:
            stage.delete(key)
    for table in stage._tables.tables.values():
        for identity, item in list(table.items()):
            if float(item.get("expires_at", {"N": "inf"})["N"]) < stage._clock.now:
                del table[identity]


def even_uploads() -> Iterator[Row]:
    """With the default retention, each day's sweep also deletes a day's payloads."""
    stage, month = three_consumers(), Counter[str]()
    next_days_sweep(stage)
    for day in range(LEDGER_DAYS + ROTATION_DAYS):
        midnight = (stage._clock.now // DAY + 1) * DAY
        for number in range(UPLOADS_A_DAY):
            stage._clock.now += DAY / (UPLOADS_A_DAY + 1)
            if stage._clock.now >= midnight:
                midnight += DAY
                expire_as_aws_would(stage)
            stage.upload(b"x", key=f"claims/{day}-{number}")
            stage.settle(seconds=1)
        versions = stored_versions(stage)
        stage._clock.now -= DAY / 2  # back into the day that began with the last sweep
        counts = next_days_sweep(stage)
        if day >= LEDGER_DAYS:  # by then, as many rows expire as are written
            month += counts + Counter(versions=versions)
    assert month["delete_object"] == ROTATION_DAYS * UPLOADS_A_DAY, month
    yield share_looked_up("51 days of even uploads: rows looked up a day", month, 1 / 5)


def a_bucket_that_keeps_everything() -> Iterator[Row]:
    """Each change overwrites a key, whose older version is then deleted in its time."""
    stage, month, changed = three_consumers(retention_days=None), Counter[str](), 0
    for number in range(KEPT_KEYS):
        stage.upload(b"x", key=f"claims/{number}")
    stage.settle()
    stage._clock.now += 7 * DAY
    for day in range(2 * ROTATION_DAYS):
        versions, counts = stored_versions(stage), next_days_sweep(stage)
        if day >= ROTATION_DAYS:
            month += counts + Counter(versions=versions)
        for _ in range(KEPT_KEYS // 1000):
            stage._clock.now += DAY / 8
            stage.upload(b"changed", key=f"claims/{(changed := changed + 1)}")
            stage.settle(seconds=1)
    yield share_looked_up("Keeping all, 0.1% changed a day: rows looked up a day", month, 1 / 20)
