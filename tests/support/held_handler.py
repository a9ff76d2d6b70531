"""A consumer that is held up in the way its payload says, and prints what each call was given."""

import json
import os

from claimcheck import Later, Reject, consumer


@consumer
def handler(claim):
    name, release = os.environ["CONSUMER"], os.environ["RELEASE"]
    text = claim.open().read().decode()
    given = {x: getattr(claim, x) for x in ("token", "idempotency_key", "note", "answer")}
    print(json.dumps({"called": f"{name} {text}", "release": release} | given))
    if name == "extract":
        return text
    if text in ("deferred", "answered") and claim.answer is None:
        raise Later(86_400, f"job for {text}")
    if text in ("retrying", "dead") and claim.note is None:
        raise Later(1, f"job for {text}")
    if release == "old" and text == "retrying":
        raise TimeoutError
    if release == "old" and text in ("dead", "dying"):
        raise Reject(f"told to be {text}")
    return text
