"""A consumer that behaves as the first word of its payload says."""

import os
import secrets
import signal
import tempfile
import time
from pathlib import Path

from claimcheck import Claim, Later, Reject, consumer


@consumer
def handler(claim: Claim) -> object:
    started = time.time()
    if claim.upstream:
        return {name: each.result for name, each in claim.upstream.items()}
    text = claim.open().read().decode()
    kind = text.split()[0]
    if kind == "callback" and claim.answer is None:
        raise Later(3600, note=claim.token)
    if kind in ("timed", "callback"):
        return started
    if kind == "rejected":
        raise Reject("poison")
    if kind == "failing":
        raise RuntimeError("poison")
    killed_before = Path(tempfile.gettempdir(), claim.idempotency_key)
    if kind == "killed" and not killed_before.exists():
        killed_before.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return [text, secrets.token_hex(4)]  # which tells one commit from the next
