"""What the stage in memory does not do by itself: failing calls, intakes, and expiry."""

from dataclasses import asdict
from functools import partial

DAY = 86_400


def intercept(service, operation, around):
    """`around` gets a function that makes the call, and its request."""
    real = getattr(service, operation)
    setattr(service, operation, lambda **request: around(partial(real, **request), request))


def add_intake(stage, name):
    """Its queue, DLQ and ledger, with no function."""
    places = {"queue_url": f"{name}/queue", "dlq_url": f"{name}/dlq", "table": name}
    other = asdict(next(iter(stage._setups.values())).config)
    own = {"name": name, "output_bucket": None, "intake": {"buckets": [], "type": None}}
    unused = dict.fromkeys(["function", "log_group", "poller"])
    stage._tables.made_at[name] = stage.now.timestamp()
    stage._describe(f"consumers/{name}", other | places | own | unused)
    stage._deployment.refresh()


def outlive(stage, key, days):
    """The key gets the lifecycle rule's marker on day 30, and rows go as they expire."""
    stage.settle(seconds=30 * DAY)
    stage.delete(key)
    stage.settle(seconds=(days - 30) * DAY)
    for table, rows in stage._tables.tables.items():
        for row in list(rows.values()):
            if float(row.get("expires_at", {"N": "inf"})["N"]) < stage.now.timestamp():
                stage._tables.delete_item(table, {x: row[x] for x in ("key", "version_id")})
