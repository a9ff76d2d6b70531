"""The emulator behind a layer that fails the functions' calls in spells, and witnesses commits."""

import json
import random
import re
import time
from pathlib import Path
from typing import Any

from ministack import app

from benchmarks.chaos import JOURNAL, SWITCH
from claimcheck.local import server

SERVICES = ("s3", "dynamodb", "sqs", "events")
CYCLE_SECONDS, SPELL_SECONDS = 3, 0.75
_emulator = app.app


def _failing_service() -> str | None:
    cycle, into = divmod(time.monotonic(), CYCLE_SECONDS)
    return (
        SERVICES[int(cycle) % len(SERVICES)]
        if into < SPELL_SECONDS and Path(SWITCH).exists()
        else None
    )


def _note(**entry: object) -> None:
    with Path(JOURNAL).open("a") as journal:
        journal.write(json.dumps(entry) + "\n")


async def faulty(scope: dict[str, Any], receive: Any, send: Any) -> None:
    headers = dict(scope.get("headers", []))
    # Only a function's role has a session key, so the uploads and the audit are left in peace.
    signed = re.search(rb"Credential=ASIA\w+/\d+/[\w-]+/(\w+)/", headers.get(b"authorization", b""))
    if not signed:
        return await _emulator(scope, receive, send)
    service, body, more = signed[1].decode(), b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body", False)
    fault = random.choice(["refused", "reply lost"]) if service == _failing_service() else None
    unread, replies = [{"type": "http.request", "body": body}], []

    async def replay() -> Any:
        return unread.pop() if unread else await receive()

    async def keep(reply: dict[str, Any]) -> None:
        replies.append(reply)

    if fault != "refused":
        await _emulator(scope, replay, keep)
        if service == "dynamodb" and replies[0]["status"] == 200 and b"UpdateExpression" in body:
            _witness(json.loads(body))
    if fault:
        _note(fault=fault, service=service)
        replies = [{"type": "http.response.start", "status": 503}, {"type": "http.response.body"}]
    for reply in replies:
        await send(reply)
    return None


def _witness(request: dict[str, Any]) -> None:
    values = request["ExpressionAttributeValues"]
    if values.get(":new_state", {}).get("S") in ("done", "skipped"):
        version = request["Key"]["version_id"]["S"]
        _note(commit=[request["TableName"], version], revision=values[":new_revision"]["N"])


if __name__ == "__main__":
    app.app = faulty
    server.main()
