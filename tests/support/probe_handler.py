"""A consumer that fails in the way its payload says."""

import os

from claimcheck import Reject, consumer


@consumer
def handler(claim):
    if "claimcheck-smoke" in claim.key:
        return None
    action, _, text = claim.open().read().decode().partition(" ")
    if action == "reject":
        raise Reject("told to")
    if action == "raise":
        raise RuntimeError(text)
    if action == "die":
        os._exit(1)
    return {1, 2} if action == "set" else action
