"""Lambda: a function's code, imports and log, its poller, and its pool of workers."""

import contextvars
import io
import queue
import shutil
import tempfile
import threading
import time
import weakref
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ministack.core import lambda_runtime
from ministack.services import cloudwatch_logs, lambda_svc, sqs

from claimcheck.local.patches import edit_worker_script, is_python, patch, wrap


@dataclass
class _Unpacked:
    folder: str
    workers: set[Any] = field(default_factory=set)


@patch
def _bundles_unpack_once() -> None:
    """A Python function's code: unpacked once, however many workers run it.

    Sharing the folder also shares its compiled modules, which is most of a worker's start.
    """
    unpacked: dict[bytes, _Unpacked] = {}
    lock = threading.Lock()

    # What ministack unpacks for each worker is only a file that names the shared folder.
    edit_worker_script(
        'code_dir = init["code_dir"]',
        """with open("shared", encoding="utf-8") as pointer:
        code_dir = os.environ["LAMBDA_TASK_ROOT"] = pointer.read()
    os.chdir(code_dir)""",
    )

    @wrap(lambda_runtime.Worker, "_spawn")
    def spawn(original: Any, worker: Any) -> None:
        code = worker.code_zip
        if is_python(worker):
            with lock:
                if code not in unpacked:
                    unpacked[code] = _Unpacked(_unpack(code))
                unpacked[code].workers.add(worker)
                worker.code_zip = _pointer_to(unpacked[code].folder)
        try:
            original(worker)
        finally:
            worker.code_zip = code

    @wrap(lambda_runtime.Worker, "_discard_tmpdir")
    def discard(original: Any, worker: Any) -> None:
        original(worker)
        with lock:
            for code, bundle in list(unpacked.items()):
                bundle.workers.discard(worker)
                if not bundle.workers:
                    shutil.rmtree(unpacked.pop(code).folder, ignore_errors=True)


def _unpack(code: bytes) -> str:
    folder = tempfile.mkdtemp(prefix="bundle-")
    try:
        with zipfile.ZipFile(io.BytesIO(code)) as archive:
            archive.extractall(folder)
    except Exception:
        shutil.rmtree(folder)
        raise
    return folder


def _pointer_to(folder: str) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("shared", folder)
    return file.getvalue()


_SDK = ("boto3", "botocore", "dateutil", "jmespath", "s3transfer", "six", "urllib3")
_START = """
import os, site, sys
from importlib.machinery import PathFinder

if not sys.flags.no_site:
    os.execv(sys.executable, [sys.executable, "-S", *sys.argv])  # again, with no site-packages
site.setquit()

class Sdk:
    folders = {folders!r}

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return PathFinder.find_spec(name, [cls.folders[name]]) if name in cls.folders else None

sys.meta_path.append(Sdk)

def run():"""


@patch
def _imports_are_lambdas() -> None:
    """What a Python function can import: its bundle, the standard library and, last, the AWS SDK.

    Lambda's runtime has no more, so a package that is missing from a bundle must be missing here.
    """
    folders = {name: _folder_holding(name) for name in _SDK}
    edit_worker_script("def run():", _START.format(folders=folders))


def _folder_holding(name: str) -> str:
    spec: Any = find_spec(name)
    return str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])


_PAGE_EVENTS = 10_000
_LOG_WAIT_SECONDS = 10  # reached only if a dead worker's child holds its output open


@patch
def _page_events() -> None:
    """Gives log events ids and pages. ministack has no ids, and drops all after the 10,000th."""

    @wrap(cloudwatch_logs, "_filter_log_events")
    def filter_log_events(original: Any, data: dict[str, Any]) -> Any:
        group = cloudwatch_logs._log_groups.get(cloudwatch_logs._resolve_log_group_name(data))
        if group is None:
            return original(data)
        matches = cloudwatch_logs._compile_filter_pattern(data.get("filterPattern", ""))
        start, end = data.get("startTime", 0), data.get("endTime", float("inf"))
        with cloudwatch_logs._log_events_lock:
            events = [
                event | {"logStreamName": name, "eventId": f"{event['timestamp']}{id(event)}"}
                for name, stream in list(group["streams"].items())
                if name in data.get("logStreamNames", [name])
                for event in stream["events"]
                if start <= event["timestamp"] <= end and matches(event["message"])
            ]
        events.sort(key=lambda event: event["timestamp"])
        first = int(data.get("nextToken", 0))
        last = first + min(data.get("limit", _PAGE_EVENTS), _PAGE_EVENTS)
        more = {"nextToken": str(last)} if last < len(events) else {}
        return cloudwatch_logs.json_response({"events": events[first:last], **more})


@patch
def _keep_last_lines() -> None:
    """Waits for a function's last lines, which ministack's timer loses on a busy machine."""
    call = "result = handler_fn(event, context)"
    # The mark goes before the reply, since a worker that replies with an error is killed at once.
    marked = f"""try:
                {call}
            finally:
                sys.__stderr__.write("END " + _ms_ctx["request_id"] + "\\n")
                sys.__stderr__.flush()"""
    edit_worker_script(call, marked)

    @wrap(lambda_runtime.Worker, "invoke")
    def invoke(original: Any, worker: Any, event: Any, request_id: str, **kwargs: Any) -> Any:
        response = original(worker, event, request_id, **kwargs)
        if not is_python(worker):
            return response
        end, deadline = f"END {request_id}", time.monotonic() + _LOG_WAIT_SECONDS
        parts = [response.get("log", "")]
        while end not in parts[-1] and time.monotonic() < deadline:
            if not worker._stderr_thread.is_alive() and worker._stderr_queue.empty():
                break
            with suppress(queue.Empty):
                parts.append(worker._stderr_queue.get(timeout=0.05))
        return response | {"log": "\n".join(parts).replace(end, "").strip("\n")}


_THROTTLE_PAUSE_SECONDS = 0.2
_retry_until: contextvars.ContextVar[float] = contextvars.ContextVar("retry_until", default=0)


@patch
def _throttled_batches_are_retried() -> None:
    """Retries a throttled batch until its visibility timeout ends, as Lambda does."""

    @wrap(lambda_svc, "_run_sqs_batch")
    def run(original: Any, mapping: Any, function: Any, event: Any, batch: Any, *args: Any) -> None:
        token = _retry_until.set(batch[0]["visible_at"])
        try:
            original(mapping, function, event, batch, *args)
        finally:
            _retry_until.reset(token)

    @wrap(lambda_svc, "_execute_function")
    def execute(original: Any, *args: Any) -> Any:
        last_try = _retry_until.get() - _THROTTLE_PAUSE_SECONDS
        while (result := original(*args)).get("throttle") and time.time() < last_try:
            time.sleep(_THROTTLE_PAUSE_SECONDS)
        return result


@patch
def _wakes_when_a_message_is_due() -> None:
    """Wakes the poller when a hidden message is due. ministack notices up to a second late."""
    wake = lambda_svc._esm_wake
    due: list[float] = []

    @wrap(sqs, "_receive_messages_for_esm")
    def receive(original: Any, url: str, most: int) -> Any:
        now, batch = time.time(), original(url, most)
        if not batch:
            hidden = (message["visible_at"] for message in sqs._get_q(url)["messages"])
            due.extend(moment for moment in hidden if moment > now)
        return batch

    def clear() -> None:  # each round of the poller starts with this
        due.clear()
        wake.clear()

    def wait(seconds: float) -> Any:
        now = time.time()
        return wake.wait(max(0, min([seconds, *(moment - now for moment in due)])))

    lambda_svc._esm_wake = SimpleNamespace(set=wake.set, clear=clear, wait=wait)


@patch
def _busy_workers_finish() -> None:
    """An invocation that has begun runs to its end, as on Lambda.

    ministack kills all of a function's workers, busy or not, when the function is updated or when
    one worker fails to start. A worker killed while starting is itself such a failure, so one kill
    can set off more. Each loses a message for the whole of its queue's visibility timeout.
    """
    retired: weakref.WeakSet[Any] = weakref.WeakSet()  # out of the pool, on their last invocation

    @wrap(lambda_runtime, "kill_workers")
    def kill(original: Any, workers: list[Any]) -> None:
        with lambda_runtime._lock:
            # A custom runtime's worker is a subclass, which is not always released.
            busy = [w for w in workers if type(w) is lambda_runtime.Worker and w.in_use]
            retired.update(busy)
        original([worker for worker in workers if worker not in busy])

    @wrap(lambda_svc, "release_worker")
    def release(original: Any, worker: Any) -> None:
        original(worker)
        if worker in retired:
            worker.kill()


@patch
def _a_failed_start_fails_alone() -> None:
    @wrap(lambda_runtime.Worker, "invoke")
    def invoke(original: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(worker, *args, **kwargs)
        except Exception as error:
            process, worker._proc = worker._proc, None
            lambda_runtime._collect(process, deadline=0)
            return {"status": "error", "error": str(error)}
