"""Doing what the sweep's state machine does, one task after another."""

import json
from types import SimpleNamespace


def through_rounds(invoke, **options):
    """`invoke` takes the function's event, and gives its reply. Returns the sweep's output."""
    state = invoke(options)
    while "tasks" in state:
        replies = [invoke({"shared": state["shared"], "task": each}) for each in state["tasks"]]
        state = invoke(state | {"tasks": replies})
    return state


def swept_by_the_handler(seconds=900, **options):
    """In this process, with events that have been through JSON. Each call has that much time."""
    from claimcheck.functions import sweep

    sweep._deployment.cache_clear()
    context = SimpleNamespace(get_remaining_time_in_millis=lambda: seconds * 1000)
    return through_rounds(lambda x: sweep.handler(json.loads(json.dumps(x)), context), **options)
