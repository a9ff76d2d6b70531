"""The sweep's function. A state machine calls it again for as long as it returns a cursor."""

import os
import time
from dataclasses import asdict
from typing import Any

from aws_lambda_powertools import Logger

from claimcheck.consuming.telemetry import count
from claimcheck.core.config import SWEEP_SECONDS, service_name
from claimcheck.ops.reconcile import DEFAULT_AGE_SECONDS
from claimcheck.ops.sweeping import Cursor, Sweep
from claimcheck.stage.deployment import Deployment, new_session

RESERVE_SECONDS = 120  # for the page that is under way


def handler(event: dict[str, Any], context: Any) -> dict[str, Any]:
    """It sends no checks. It raises if it cannot go on, so that silence means all is well."""
    name, stage = os.environ["CLAIMCHECK_NAME"], os.environ["CLAIMCHECK_STAGE"]
    service = service_name(name, stage, "sweep")
    options = {
        "older_than": event.get("older_than", DEFAULT_AGE_SECONDS),
        "time_limit": event.get("time_limit", SWEEP_SECONDS),
    }
    left = context.get_remaining_time_in_millis() / 1000 - RESERVE_SECONDS
    stop_at = time.monotonic() + min(left, options["time_limit"])
    cursor = Cursor(**event["cursor"]) if "cursor" in event else None
    deployment = Deployment(name, stage, new_session())
    sweep = Sweep(deployment, Logger(service=service), options["older_than"], cursor)
    while sweep.advance():
        if time.monotonic() >= stop_at:
            return options | {"cursor": asdict(sweep.cursor)}
    found = sweep.finish()
    count(
        service,
        Unfinished=sum(found.unfinished.values()),
        LeftBehind=found.left_behind,
        **({"Deleted": found.deleted} if found.deleted else {}),
    )
    more = {"deleted": found.deleted, "left_behind": found.left_behind}
    return {"unfinished": found.unfinished} | {k: v for k, v in more.items() if v}
