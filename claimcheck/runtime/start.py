"""What Lambda calls. It imports the user's module itself, so that a failure reaches the ledger."""

import json
import os
from contextlib import suppress
from typing import Any

from claimcheck.model.config import CONFIG_VARIABLE, HANDLER_VARIABLE, require_known
from claimcheck.model.errors import CannotStart, describe
from claimcheck.runtime.claim import Claim
from claimcheck.runtime.entry import ConsumerFunction, load


def handler(event: dict[str, Any], context: Any) -> Any:
    # Neither fault is a claim's, so no attempt is spent. Lambda's error sets off the alarm.
    require_known(json.loads(os.environ.get(CONFIG_VARIABLE, "{}")))
    if not os.environ.get(HANDLER_VARIABLE):
        raise CannotStart(f"set {HANDLER_VARIABLE} to module.function in the image's Dockerfile")
    try:
        function = load(os.environ[HANDLER_VARIABLE])
    except BaseException as error:
        cause = error
    else:
        return function(event, context)
    failure = CannotStart("the handler cannot be imported")

    def fail(claim: Claim) -> None:
        raise failure.with_traceback(cause.__traceback__) from cause

    reply = ConsumerFunction(fail)(event, context)
    if reply["batchItemFailures"]:
        # Lambda counts this as an error, which sets off the alarm.
        raise CannotStart(f"{failure}: {describe(cause)}")
    return reply


# Lambda's start-up has more CPU than an invocation. A failure is met again there, and recorded.
with suppress(BaseException):
    load(os.environ[HANDLER_VARIABLE])
