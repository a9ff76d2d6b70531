"""Async handlers, typed results, the payload as a path, and outputs from paths and pipes."""

import asyncio
import enum
import gc
import gzip
import io
import os
import sqlite3
import subprocess
import sys
import tempfile
import uuid
import zipfile
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from unittest.mock import MagicMock

import pytest

from claimcheck import ClaimCheckError, Message, Reject, consumer
from claimcheck.ledger.row import Row
from claimcheck.runtime import outputs
from claimcheck.runtime.claim import Claim
from claimcheck.testing import run


@pytest.fixture
def tmp(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_async_handlers_share_a_loop_and_its_tasks_even_inside_a_running_loop():
    tasks = []

    @consumer
    async def handler(claim):
        tasks.append(asyncio.create_task(asyncio.sleep(60)))
        await asyncio.sleep(0)
        return claim.message.fields

    async def inside():
        return run(handler, b"", message=Message(fields={"n": 2})).result

    assert run(handler, b"", message=Message(fields={"n": 1})).result == {"n": 1}
    assert asyncio.run(inside()) == {"n": 2}
    assert tasks[0].get_loop() is tasks[1].get_loop()
    assert all(each.cancel() for each in tasks)  # they were still running


@pytest.mark.slow
def test_a_leftover_task_cannot_write_and_its_failure_is_not_quoted(caplog):
    go = asyncio.Event()

    async def late(claim):
        await go.wait()
        claim.write_output("late", b"")

    async def careless():
        await go.wait()
        raise ValueError("private")

    @consumer
    async def first(claim):
        asyncio.create_task(late(claim))  # noqa: RUF006
        asyncio.create_task(careless())  # noqa: RUF006

    @consumer
    async def second(claim):
        go.set()
        await asyncio.sleep(0)

    handled = run(first, b"")
    run(second, b"")
    gc.collect()
    assert not handled.outputs
    assert "UsageError (this claim's handler has ended" in caplog.text
    assert "private" not in caplog.text


def test_a_result_that_json_would_change_is_refused():
    model = pytest.importorskip("pydantic").create_model("Model", x=(object, ...))
    for result, fault in [({1: "a", "1": "b"}, "alike"), (model(x={1: [float("inf")]}), "is inf")]:
        with pytest.raises(Reject, match=fault):
            run(consumer(lambda claim, result=result: result), b"")


def stored(file):
    return run(consumer(lambda claim: claim.write_output("a", file)), b"").outputs["a"]


def test_only_a_plain_file_is_reopened_by_its_name(tmp_path):
    with tempfile.NamedTemporaryFile("w", dir=tmp_path, delete=False) as local:
        local.write("local")
    assert stored(local) == b"local"
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        archive.writestr(local.name, "member")
        (member := archive.open(local.name)).close()
    with gzip.open(tmp_path / "a.gz", "wb") as unfinished:
        for file in (member, unfinished):
            with pytest.raises(Reject, match="pass its Path"):
                stored(file)


def test_a_text_file_is_stored_as_written_or_from_its_next_line(tmp_path):
    with (tmp_path / "a").open("w+", encoding="utf-8-sig", newline="\r\n") as file:
        file.write("a\nb\n")
        assert stored(file) == b"\xef\xbb\xbfa\r\nb\r\n"
        file.seek(0)
        next(file)
        assert stored(file) == b"b\r\n"


def test_typed_results_become_json_and_a_decimal_keeps_its_digits():
    pydantic = pytest.importorskip("pydantic")
    digits = "12345678901234567890.10"

    class Line(pydantic.BaseModel):
        price: Decimal

    @dataclass
    class Bill:
        parts: list

    kind, id = enum.Enum("Kind", {"A": "a"}).A, uuid.uuid4()
    bill = Bill([Line(price=digits), {date(2025, 3, 14): Decimal(digits)}, kind, id])
    assert run(consumer(lambda claim: bill), b"").result == {
        "parts": [{"price": digits}, {"2025-03-14": digits}, "a", str(id)]
    }


def test_a_serializer_that_fails_is_not_quoted():
    class Model:
        def model_dump(self, **options):
            raise ValueError("secret")

    with pytest.raises(Reject, match="field 1 of the result raised ValueError") as refusal:
        run(consumer(lambda claim: {"secret": Model()}), b"")
    assert "secret" not in str(refusal.value)


def test_sqlite_and_a_subprocess_read_the_path(tmp, tmp_path):
    with closing(sqlite3.connect(tmp_path / "a")) as database:
        database.executescript("create table t as select 7")
    payload = (tmp_path / "a").read_bytes()

    @consumer
    def handler(claim):
        assert subprocess.check_output(["cat", claim.path()]) == payload
        claim.write_output("copy", claim.path())
        with closing(sqlite3.connect(claim.path())) as database:
            return claim.path().name, *database.execute("select * from t").fetchone()

    handled = run(handler, payload, key="a.b/-x; y.db")
    assert (handled.result, handled.outputs) == (["payload.db", 7], {"copy": payload})
    assert not list(tmp.iterdir())


HOLDER = """
from claimcheck.s3.files import lent_folder
with lent_folder() as folder:
    (folder / "payload").touch()
    print(folder / "payload", flush=True)
    input()
"""


def test_a_delivery_removes_a_killed_handlers_file_and_not_a_living_ones(tmp):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        path = holder.stdout.readline().strip()
        run(consumer(lambda claim: None), b"")
        assert list(map(str, tmp.glob("*/payload"))) == [path]
        holder.kill()
    run(consumer(lambda claim: None), b"")
    assert not list(tmp.iterdir())


@pytest.mark.variations
@pytest.mark.parametrize("died_first", [False, True])
def test_a_workers_watcher_removes_the_file_when_its_supervisor_has_gone(tmp, died_first):
    lifeline, life = os.pipe()
    watch = "from claimcheck.runtime.worker.child_main import _end_with_supervisor as watch\n"
    code = f"{watch}import os\nwatch({lifeline}, os.dup(0)){HOLDER}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [lifeline]}
    with subprocess.Popen([sys.executable, "-c", code], process_group=0, **pipes) as child:
        os.close(lifeline)
        assert child.stdout.readline()
        if died_first:
            child.kill()
        os.close(life)
        child.stdout.read()  # ends with the watcher
    assert not list(tmp.iterdir())


@pytest.mark.parametrize("text", [False, True])
def test_a_pipe_is_stored_once_and_then_refused(text):
    with subprocess.Popen(["echo", "hi"], stdout=subprocess.PIPE, text=text) as echo:
        handler = consumer(lambda claim: claim.write_output("a", echo.stdout))
        assert run(handler, b"").outputs == {"a": b"hi\n"}
        with pytest.raises(ClaimCheckError, match="already read"):
            run(handler, b"")


def test_a_large_output_goes_in_parts_from_where_the_file_stands(monkeypatch):

    monkeypatch.setattr(outputs, "MAX_SINGLE_WRITE_BYTES", 4)
    monkeypatch.setattr(outputs, "PART_BYTES", 4)
    s3, check = MagicMock(), MagicMock(key="k", version_id="v")
    s3.complete_multipart_upload.return_value = {"VersionId": "7"}
    sink, file = outputs.Outputs(s3, "b", check, Row("k", "v")), io.BytesIO(b"0123456789")
    file.read(1)
    Claim(MagicMock(), sink, {}).write_output("a", file)
    sent = {x.kwargs["PartNumber"]: x.kwargs["Body"] for x in s3.upload_part.call_args_list}
    assert (sent, sink.record()[0]) == ({1: b"1234", 2: b"5678", 3: b"9"}, {"a": "7"})
