"""The emulator for large sizes: it fills a bucket and a ledger fast, and walks no long queue."""

import json
from collections import deque
from typing import Any

from ministack import app
from ministack.services import dynamodb, s3, sqs

from claimcheck.local import server
from claimcheck.local.patches import wrap

FRONT = 20  # more than the benchmark's workers hold at once
_emulator = app.app


def _seed(bucket: str, table: str, start: int, stop: int, gaps: bool) -> None:
    """Versions that send no event and are done. With `gaps`, one in a hundred has no row."""
    notifications = s3._bucket_notifications.pop(bucket)
    for number in range(start, stop):
        key = f"seeded/{number:06}"
        version = s3._put_object(bucket, key, b"x", {})[1]["x-amz-version-id"]
        if number % 100 or not gaps:
            item = {"key": {"S": key}, "version_id": {"S": version}, "state": {"S": "done"}}
            dynamodb._put_item({"TableName": table, "Item": item})
    s3._bucket_notifications[bucket] = notifications


async def seeding(scope: dict[str, Any], receive: Any, send: Any) -> None:
    if scope.get("path") != "/_seed":
        return await _emulator(scope, receive, send)
    _seed(**json.loads((await receive())["body"]))
    await send({"type": "http.response.start", "status": 204})
    return await send({"type": "http.response.body"})


def _walk_only_the_front_of_a_queue() -> None:
    """ministack walks a queue's whole list at each receive, delete and count.

    So the poller leaves FRONT messages in that list. The rest wait behind it, and still count.
    """

    @wrap(sqs, "_receive_messages_for_esm")
    def receive(original: Any, url: str, most: int) -> Any:
        with sqs._queues_lock:
            queue = sqs._get_q(url)
            front, behind = queue["messages"], queue.setdefault("behind", deque())
            behind.extend(front[FRONT:])
            del front[FRONT:]
            while behind and len(front) < FRONT:
                front.append(behind.popleft())
            return original(url, most)

    @wrap(sqs, "_refresh_counts")
    def count(original: Any, queue: dict[str, Any]) -> None:
        original(queue)
        attributes, visible = queue["attributes"], "ApproximateNumberOfMessages"
        attributes[visible] = str(int(attributes[visible]) + len(queue.get("behind", ())))


if __name__ == "__main__":
    _walk_only_the_front_of_a_queue()
    app.app = seeding
    server.main()
