"""A failure names its cause, and only what can be cured is retried."""

import io
import json
import re
import sys
import tempfile
from contextlib import suppress
from datetime import date
from types import SimpleNamespace

import pytest

from claimcheck import Reject, consumer
from claimcheck.model.config import HANDLER_VARIABLE
from claimcheck.model.errors import CannotStart
from claimcheck.runtime import start
from claimcheck.testing import run
from tests.library.test_failures import MARKER, raising
from tests.support.rig import s3_event


def test_while_the_dlq_is_out_of_reach_only_the_letter_is_retried_and_ever_more_slowly(rig):
    rig.configure(max_attempts=1)
    handler, event = raising(ValueError()), rig.put()
    rig.fail("SendMessage")
    for _ in range(5):
        assert not rig.deliver(handler, event)
        rig.end_lease(event)
    floors = [15, 30, 60, 120, 240]
    assert all(low <= wait <= low * 1.2 + 1 for low, wait in zip(floors, rig.waits, strict=True))
    rig.intercepts.clear()
    assert rig.deliver(handler, event)
    (letter,) = rig.letters()
    assert (handler.runs, rig.row(event).attempts, letter["reason"]) == (1, 1, "retries_exhausted")
    assert "ValueError" in letter["detail"]
    rig.redrive(handler)  # which starts afresh
    assert handler.runs == 2


@pytest.mark.parametrize(("size", "seconds"), [(10, 1), (3 * 2**20, 11)])
def test_a_late_fetch_that_can_finish_does(rig, reader, size, seconds):
    assert rig.deliver(reader, rig.put(bytes(size)), seconds=seconds)
    assert reader.seen == [bytes(size)]


def test_a_fetch_that_runs_out_of_time_says_so(rig, reader):
    event = rig.put(bytes(3 * 2**20))
    rig.deliver(reader, event, seconds=4)
    assert "of 3,145,728 bytes fetched: raise timeout_seconds" in rig.row(event).detail


@pytest.mark.parametrize(
    ("operation", "code", "reason", "says"),
    [
        ("GetObject", "InvalidObjectState", "payload_unreadable", "archived"),
        ("GetObject", "InvalidRequest", "payload_unreadable", "SSE-C"),
        ("HeadObject", "400", "payload_unreadable", "SSE-C"),
        ("HeadObject", "405", "payload_missing", "no longer exists"),
    ],
)
def test_a_permanent_error_of_s3_is_dead_lettered_at_once(rig, operation, code, reason, says):
    @consumer
    def handler(claim):
        with suppress(Exception):
            return claim.metadata, claim.verify()

    rig.fail(operation, code)
    assert rig.deliver(handler, rig.put())
    (letter,) = rig.letters()
    assert (letter["reason"], says in letter["detail"]) == (reason, True)


@pytest.mark.parametrize(("timeout", "parts"), [(600, 50), (60, 301)])
def test_each_part_of_a_large_copy_fits_the_read_timeout(rig, timeout, parts):
    rig.configure(timeout_seconds=timeout, max_payload_bytes=10**10)
    event = rig.put()
    rig.intercepts["GetObject"] = lambda call, _: call() | {"ContentLength": 7}
    rig.intercepts["UploadPartCopy"] = lambda *_: {"CopyPartResult": {"ETag": "a"}}
    rig.intercepts["CompleteMultipartUpload"] = lambda *_: {}

    @consumer
    def handler(claim):
        claim.verify()
        claim._source.headers()["ContentLength"] = 5 * 10**9
        claim.copy_to_output("payload")

    assert rig.deliver(handler, event)
    assert (rig.calls.count("CopyObject"), rig.calls.count("UploadPartCopy")) == (0, parts)


@pytest.mark.parametrize("mode", ["w+b", "wb", "w+", "w", "closed", "bytes", "text", "temporary"])
def test_a_file_that_was_just_written_is_stored_whole(rig, tmp_path, mode):
    @consumer
    def handler(claim):
        others = {
            "bytes": io.BytesIO,
            "text": io.StringIO,
            "temporary": tempfile.NamedTemporaryFile,
        }
        file = others.get(mode, lambda: (tmp_path / "a").open(mode.replace("closed", "wb")))()
        with file:
            file.write("café" if mode in ("w+", "w", "text") else "café".encode())
            if mode == "closed":
                file.close()
            return claim.write_output("a", file)

    event = rig.put()
    rig.deliver(handler, event)
    stored = rig.s3.get_object(Bucket="outputs", Key=rig.row(event).result)["Body"].read()
    assert stored == run(handler, b"").outputs["a"] == "café".encode()


@pytest.mark.parametrize(
    ("stated", "limit", "state"), [(1, 4, "dead"), (2**59, 2**60, "dead"), (99, 7, "done")]
)
def test_the_objects_own_size_decides_and_a_broad_except_hides_nothing(rig, stated, limit, state):
    @consumer
    def handler(claim):
        with suppress(Exception):
            claim.open()

    rig.configure(max_payload_bytes=limit)
    event = rig.put(b"1234567")
    event["detail"]["object"]["size"] = stated
    rig.deliver(handler, event)
    assert (rig.row(event).state, rig.reasons()) == (state, ["too_large"] * (state == "dead"))


def test_an_object_from_before_versioning_is_processed(rig, reader):
    rig.s3.create_bucket(Bucket="older")
    rig.s3.put_object(Bucket="older", Key="a", Body=b"old", Tagging="claim-type=auto")
    rig.s3.put_bucket_versioning(Bucket="older", VersioningConfiguration={"Status": "Enabled"})
    rig.configure(bucket="older")
    assert rig.deliver(reader, s3_event("older", "a", "null", 3))
    assert (reader.seen, rig.ledger.rows([("a", "null")])["a", "null"].state) == ([b"old"], "done")


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("import absent_package", "ModuleNotFoundError (absent_package)"),
        (f"import os\nos.environ['{MARKER}']", "KeyError"),
        ("def handler(:", "SyntaxError (broken.py, line 1)"),
    ],
)
def test_a_handler_that_cannot_be_imported_says_so_in_the_ledger(
    rig, monkeypatch, tmp_path, source, says
):
    (tmp_path / "broken.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CLAIMCHECK_HANDLER", "broken.handler")
    rig.configure(max_attempts=2)
    event = rig.put()
    with pytest.raises(CannotStart):
        rig.deliver(start.handler, event)
    row = rig.row(event)
    assert (row.state, row.attempts, MARKER in row.detail) == ("retrying", 1, False)
    assert f"cannot be imported), from {says}" in row.detail
    rig.end_lease(event)
    assert rig.deliver(start.handler, event)
    assert says in rig.letters()[0]["detail"]


def test_a_full_disk_is_named_and_its_file_is_not(rig):
    event = rig.put()
    rig.deliver(raising(OSError(28, MARKER, MARKER)), event)
    assert "OSError (ENOSPC: No space left on device) at" in rig.row(event).detail
    assert MARKER not in rig.row(event).detail


@pytest.mark.parametrize(
    ("result", "says"),
    [
        (
            {"lines": [1, {"due": {date(2025, 3, 14)}}]},
            "field 1 of item 2 of field 1 of the result is of type set",
        ),
        ({"total": float("inf")}, "field 1 of the result is inf"),
        ({(date(2025, 3, 14),): 1}, "result has a key of type tuple"),
    ],
)
def test_a_result_that_is_not_json_says_where(result, says):
    with pytest.raises(Reject, match=says):
        run(consumer(lambda claim: result), b"")


@pytest.mark.parametrize("result", ["ก" * 11_000, "a\udc80"], ids=["thai", "surrogate"])
def test_a_result_is_measured_in_the_bytes_that_are_stored(rig, result):
    event = rig.put()
    rig.deliver(consumer(lambda claim: result), event)
    assert rig.row(event).result == result


def test_an_exceptions_text_is_logged_on_request_and_reaches_nothing_else(rig, capsys):
    rig.configure(max_attempts=1, log_exception_text=True)
    event = rig.put()
    rig.deliver(raising(ValueError(MARKER)), event)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert any(f"ValueError: {MARKER}" in line.get("exception_text", "") for line in lines)
    assert MARKER not in f"{rig.letters()} {rig.row(event)}"


def test_a_failures_place_starts_at_the_handler(rig):
    @consumer
    def mine(claim):
        return {}["absent"]

    rig.deliver(mine, event := rig.put())
    assert re.fullmatch(r"KeyError at test_explaining.py:\d+ in mine", rig.row(event).detail)


def test_a_handler_without_the_decorator_is_told_so_and_a_wrapped_one_runs(
    rig, reader, monkeypatch
):
    module = SimpleNamespace(plain=lambda claim: None, wrapped=lambda *given: reader(*given))
    monkeypatch.setitem(sys.modules, "mine", module)
    monkeypatch.setenv(HANDLER_VARIABLE, "mine.plain")
    with pytest.raises(CannotStart):
        rig.deliver(start.handler, event := rig.put())
    assert "mine.plain is not decorated with @consumer" in rig.row(event).detail
    monkeypatch.setenv(HANDLER_VARIABLE, "mine.wrapped")
    assert rig.deliver(start.handler, rig.put())
