"""The emulator, with a way to fill a bucket and a ledger faster than HTTP could."""

import json
from typing import Any

from ministack import app
from ministack.services import dynamodb, s3

from claimcheck.local import server

_emulator = app.app


def _seed(bucket: str, table: str, start: int, stop: int) -> None:
    """Versions that send no event. All but one in a hundred are already done."""
    notifications = s3._bucket_notifications.pop(bucket)
    for number in range(start, stop):
        key = f"seeded/{number:06}"
        version = s3._put_object(bucket, key, b"x", {})[1]["x-amz-version-id"]
        if number % 100:
            item = {"key": {"S": key}, "version_id": {"S": version}, "state": {"S": "done"}}
            dynamodb._put_item({"TableName": table, "Item": item})
    s3._bucket_notifications[bucket] = notifications


async def seeding(scope: dict[str, Any], receive: Any, send: Any) -> None:
    if scope.get("path") != "/_seed":
        return await _emulator(scope, receive, send)
    _seed(**json.loads((await receive())["body"]))
    await send({"type": "http.response.start", "status": 204})
    return await send({"type": "http.response.body"})


if __name__ == "__main__":
    app.app = seeding
    server.main()
