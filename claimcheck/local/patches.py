"""Where ministack 1.5.33 differs from AWS in a way that matters here, made to follow AWS."""

import contextvars
import functools
import json
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from ministack import app
from ministack.core import iam_actions, lambda_runtime
from ministack.services import eventbridge, s3, sqs

_event_version: contextvars.ContextVar[str | None] = contextvars.ContextVar("version", default=None)
_held_events: contextvars.ContextVar[list[Callable[[], None]] | None] = contextvars.ContextVar(
    "held", default=None
)
_multipart_tags: dict[str, dict[str, str]] = {}
_LOG_WAIT_SECONDS = 10  # reached only if a dead worker's child holds its output open


def _wrap(module: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(module, name)
        setattr(module, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return install


def apply() -> None:
    app._port_is_bindable = lambda host, port: False  # or TLS also takes port 443
    _version_ids_in_events()
    _tags_before_events()
    _reads_by_version()
    _iam_action_names()
    _whole_logs()
    _one_writer_of_queues()


def _version_ids_in_events() -> None:
    @_wrap(s3, "_fire_s3_event")
    def fire(original: Any, *args: Any, **kwargs: Any) -> None:
        _event_version.set(kwargs.get("version_id"))
        original(*args, **kwargs)

    @_wrap(eventbridge, "_dispatch_event")
    def dispatch(original: Any, event: dict[str, Any], *args: Any) -> None:
        if event.get("Source") == "aws.s3" and (version_id := _event_version.get()):
            detail = json.loads(event["Detail"])
            detail["object"]["version-id"] = version_id
            event["Detail"] = json.dumps(detail)
        original(event, *args)


def _tags_before_events() -> None:
    @_wrap(s3, "_fire_s3_event_async")
    def fire_later(original: Any, *args: Any, **kwargs: Any) -> None:
        if (held := _held_events.get()) is None:
            original(*args, **kwargs)
        else:
            held.append(lambda: original(*args, **kwargs))

    @_wrap(s3, "_dispatch")
    def request(original: Any, *args: Any) -> Any:
        held: list[Callable[[], None]] = []
        token = _held_events.set(held)
        try:
            return original(*args)
        finally:
            _held_events.reset(token)
            for fire in held:
                fire()

    @_wrap(s3, "_create_multipart_upload")
    def create(original: Any, bucket: str, key: str, headers: dict[str, str]) -> Any:
        before = set(s3._multipart_uploads.keys())
        response = original(bucket, key, headers)
        for upload_id in set(s3._multipart_uploads.keys()) - before:
            pairs = parse_qsl(headers.get("x-amz-tagging", ""), keep_blank_values=True)
            _multipart_tags[upload_id] = dict(pairs)
        return response

    @_wrap(s3, "_complete_multipart_upload")
    def complete(original: Any, bucket: str, key: str, body: bytes, query: Any, *args: Any) -> Any:
        response = original(bucket, key, body, query, *args)
        if response[0] == 200 and (tags := _multipart_tags.pop(s3._qp(query, "uploadId"), None)):
            s3._object_tags[bucket, key, response[1].get("x-amz-version-id")] = tags
        return response

    @_wrap(s3, "_post_object")
    def post(original: Any, bucket: str, body: bytes, headers: dict[str, str]) -> Any:
        response = original(bucket, body, headers)
        parts = s3._parse_multipart_form(headers.get("content-type", ""), body)
        fields = {name: value for name, _, _, value in parts}
        if response[0] < 400 and "tagging" in fields:
            version = (bucket, fields["key"].decode(), response[1].get("x-amz-version-id"))
            s3._object_tags[version] = s3._parse_tags_xml(fields["tagging"])
        return response


def _reads_by_version() -> None:
    def tagging(original: Any, bucket: str, key: str, *args: Any) -> Any:
        """A version has tags even when its key is behind a delete marker."""
        objects = (s3._ensure_bucket(bucket) or {}).get("objects")
        if objects is None or key in objects or not s3._qp(args[-1] or {}, "versionId"):
            return original(bucket, key, *args)
        objects[key] = {}
        try:
            return original(bucket, key, *args)
        finally:
            del objects[key]

    _wrap(s3, "_get_object_tagging")(tagging)
    _wrap(s3, "_put_object_tagging")(tagging)

    @_wrap(s3, "_get_object")
    def get(original: Any, bucket: str, key: str, headers: dict[str, str], *args: Any) -> Any:
        status, reply, body = original(bucket, key, headers, *args)
        span = status == 200 and "range" in headers and s3._parse_range(headers["range"], len(body))
        if not span:
            return status, reply, body
        first, last = span
        reply = {k: v for k, v in reply.items() if not k.startswith("x-amz-checksum")}
        reply["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
        reply["Content-Length"] = str(last - first + 1)
        return 206, reply, body[first : last + 1]


def _iam_action_names() -> None:
    @_wrap(iam_actions, "extract_iam_action")
    def action(original: Any, service: str, method: str, path: str, *args: Any) -> str | None:
        name: str | None = original(service, method, path, *args)
        if name == "lambda:ListEventSourceMappings" and not path.rstrip("/").endswith("mappings"):
            return "lambda:GetEventSourceMapping"
        # IAM has no sqs:SendMessageBatch: sqs:SendMessage covers it, and so for the others.
        return name.removesuffix("Batch") if name and name.startswith("sqs:") else name


def _whole_logs() -> None:
    """ministack reads a function's output on a timer, so a busy machine loses the last lines."""
    call = "result = handler_fn(event, context)"
    # The mark goes before the reply, since a worker that replies with an error is killed at once.
    marked = f"""try:
                {call}
            finally:
                sys.__stderr__.write("END " + _ms_ctx["request_id"] + "\\n")
                sys.__stderr__.flush()"""
    script = lambda_runtime._PYTHON_WORKER_SCRIPT
    lambda_runtime._PYTHON_WORKER_SCRIPT = script.replace(call, marked)

    @_wrap(lambda_runtime.Worker, "invoke")
    def invoke(original: Any, worker: Any, event: Any, request_id: str, **kwargs: Any) -> Any:
        response = original(worker, event, request_id, **kwargs)
        if not worker.config["Runtime"].startswith("python"):
            return response
        end, deadline = f"END {request_id}", time.monotonic() + _LOG_WAIT_SECONDS
        parts = [response.get("log", "")]
        while end not in parts[-1] and time.monotonic() < deadline:
            if not worker._stderr_thread.is_alive() and worker._stderr_queue.empty():
                break
            with suppress(queue.Empty):
                parts.append(worker._stderr_queue.get(timeout=0.05))
        return response | {"log": "\n".join(parts).replace(end, "").strip("\n")}


def _one_writer_of_queues() -> None:
    """ministack deletes by copying a queue's list, which drops a message sent meanwhile."""
    sqs._queues_lock = threading.RLock()  # its pollers already take this one

    def locked(original: Any, *args: Any) -> Any:
        with sqs._queues_lock:
            return original(*args)

    _wrap(eventbridge, "_dispatch_to_sqs")(locked)
    for action, handler in sqs._HANDLERS.items():
        sqs._HANDLERS[action] = functools.partial(locked, handler)
    # ReceiveMessage is a coroutine, which runs after the lock above is released.
    for step in ("_expire_retained", "_dlq_sweep", "_collect_msgs"):
        _wrap(sqs, step)(locked)
