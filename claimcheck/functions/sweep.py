"""The sweep's function. Its state machine calls it to plan each round, and for each task of one."""

import functools
import os
from typing import Any

from aws_lambda_powertools import Logger

from claimcheck.model.config import service_name
from claimcheck.runtime.reporting import count
from claimcheck.stage.deployment import Deployment, new_session
from claimcheck.stage.standings import DEFAULT_AGE_SECONDS
from claimcheck.sweep.rounds import next_round, run_task
from claimcheck.sweep.tasks import Findings

RESERVE_SECONDS = 180  # for the page that is under way


@functools.cache
def _deployment(name: str, stage: str) -> Deployment:
    """Returns the stage, kept between invocations since its clients are slow to make."""
    return Deployment(name, stage, new_session(), results=False)


def handler(event: dict[str, Any], context: Any) -> dict[str, Any]:
    """Runs one task, or plans the next round. It raises if it cannot go on, to set off an alarm."""
    name, stage = os.environ["CLAIMCHECK_NAME"], os.environ["CLAIMCHECK_STAGE"]
    service = service_name(name, stage, "sweep")
    deployment = _deployment(name, stage)
    deployment.refresh(with_storage=True)
    if "task" in event:
        left = context.get_remaining_time_in_millis() / 1000
        seconds = min(event["shared"]["seconds"], left - RESERVE_SECONDS)
        event = event | {"shared": event["shared"] | {"seconds": seconds}}
        return run_task(deployment, Logger(service=service), event, left - RESERVE_SECONDS / 3)
    if "tasks" in (state := next_round(deployment, event)):
        return state
    found = Findings(**state["found"])
    # A sweep that leaves out more young versions than the daily one must not clear its alarms.
    if state["older_than"] <= DEFAULT_AGE_SECONDS:
        counts = {"Unfinished": sum(found.unfinished.values()), "LeftBehind": found.left_behind}
        others = {"Repaired": sum(found.repaired.values()), "Deleted": found.deleted}
        count(service, **counts, **{name: value for name, value in others.items() if value})
    more = {"repaired": found.repaired, "deleted": found.deleted, "left_behind": found.left_behind}
    return {"unfinished": found.unfinished} | {k: v for k, v in more.items() if v}
