"""`list`, and the times that the other commands show."""

import csv
import io
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from unittest import mock

import pytest
from botocore.client import BaseClient

from claimcheck import Reject, consumer
from claimcheck.client import Stage
from claimcheck.model.errors import UsageError
from claimcheck.model.text import iso, local, moment
from tests.support.chain import Chain
from tests.support.rig import aws_error


def rejects(claim):
    raise Reject("no good")


def finish(rig, name, result=None, handler=None, age=0):
    event = rig.put(key=f"claims/{name}.zip")
    rig.deliver(consumer(handler or (lambda claim: result)), event)
    check = rig.check(event)
    rig.dynamodb.update_item(
        TableName="ledger",
        Key={"key": {"S": check.key}, "version_id": {"S": check.version_id}},
        UpdateExpression="SET updated_at = :then",
        ExpressionAttributeValues={":then": {"N": str(int(time.time() - age))}},
    )


def names(rig, *flags):
    return [x["key"][7:-4] for x in rig.cli("list", "--json", *flags).items]


def test_rows_come_newest_first_and_can_be_chosen(rig, deployment):
    finish(rig, "a", age=7200)
    finish(rig, "b", handler=rejects, age=60)
    finish(rig, "c", age=600)
    rig.put(key="claims/no-row.zip")
    assert names(rig) == ["no-row", "b", "c", "a"]
    assert names(rig, "--state=dead, Pending") == ["no-row", "b"]
    assert names(rig, "--state=dead", "--state=done", "--since=1h") == ["b", "c"]
    assert names(rig, "--until=5m") == ["c", "a"]
    assert "rejected: no good" in rig.cli("list").out
    assert rig.cli("list", "--state=running").out == "Nothing matches.\n"


def test_a_listing_made_on_one_thread_can_be_read_on_another(rig, deployment):
    finish(rig, "a")
    with ThreadPoolExecutor(1) as pool:
        listing = pool.submit(Stage("test", name="app").list).result()
    assert [each.key for each in listing] == ["claims/a.zip"]


@pytest.mark.parametrize(
    "flags",
    [["--state=failed"], ["--state="], ["--since=1h", "--until=2h"], ["--csv", "--json"]],
)
def test_wrong_flags_are_refused(rig, deployment, flags):
    assert flags[0].strip("-").partition("=")[0] in rig.cli("list", *flags, expect=2).err


def test_a_chain_is_listed_as_status_shows_it_without_a_call_for_each_row(rig):
    chain = Chain(rig, first=[], second=["first"], third=["second"])
    for _ in range(3):
        chain.deliver("first", rig.put(), consumer(rejects))
    chain.upload(tags="claim-type=home")
    calls, real = Counter(), BaseClient._make_api_call

    def counted(client, operation, parameters):
        calls[operation] += 1
        return real(client, operation, parameters)

    with mock.patch.object(BaseClient, "_make_api_call", counted):
        listed = rig.cli("list", "--json").items
    shown = rig.cli("status", "a", "--json", expect=1).items
    assert sorted(listed, key=str) == sorted(shown, key=str)
    assert (calls["Scan"], calls["GetQueueAttributes"], calls["ListObjectVersions"]) == (3, 1, 1)
    assert not calls["Query"] + calls["BatchGetItem"]
    third = rig.cli("list", "--json", "--consumer=third", "--since=1h").items
    assert Counter(x["state"] for x in third) == {"waiting": 3, "skipped": 1}


def test_csv_has_each_result_field_as_a_column_and_no_formula(rig, deployment):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\uff1d1"]
    finish(rig, "a", {"key": "ไทย", "n": -1.5, "x": {"y": 1}, "x.y": 2, "=h": [1]}, age=1)
    finish(rig, "b", {f"f{i}": text for i, text in enumerate(formulas)} | {"s": "a;=1"}, age=20)
    finish(rig, "c", "=2", age=30)
    out = rig.cli("list", "--csv").out
    assert out[0] == "\ufeff"
    a, b, c = csv.DictReader(io.StringIO(out[1:]))
    assert (a["key"], a["result.key"], a["result.n"]) == ("claims/a.zip", "ไทย", "-1.5")
    assert (a["result.x.y"], a['result."x.y"'], a["result.=h"]) == ("1", "2", "[1]")
    assert [b[f"result.f{i}"] for i in range(6)] == [f"'{text}" for text in formulas]
    assert (b["result.s"], b["result.n"], c["result"], a["result"]) == ("a;'=1", "", "'=2", "")


def test_too_many_columns_are_refused_before_anything_is_printed(rig, deployment):
    finish(rig, "a", dict.fromkeys(map(str, range(1001)), 1))
    ran = rig.cli("list", "--csv", expect=1)
    assert not ran.out
    assert "--json" in ran.err


def test_a_list_that_is_denied_names_the_policy(rig, deployment):
    denied = aws_error("AccessDeniedException", "Scan")
    with mock.patch("claimcheck.ledger.table.Ledger.scan", side_effect=denied):
        assert "operator policy" in rig.cli("list", expect=1).err


def test_a_closed_pipe_ends_quietly():
    code = "from claimcheck.cli.output import *\nwith until_pipe_closes(): stream_items([{}])"
    reading, writing = os.pipe()
    os.close(reading)
    ran = subprocess.run([sys.executable, "-c", code], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (ran.returncode, ran.stderr) == (0, b"")


def test_letters_statuses_and_unfinished_versions_show_their_times(rig, deployment):
    before = iso(time.time() - 1)
    finish(rig, "a", handler=rejects)
    for command, field in [
        (["dlq", "list", "--since=1h"], "sent_at"),
        (["status", "a"], "updated_at"),
        (["reconcile", "--older-than=0"], "uploaded_at"),
    ]:
        (item,) = rig.cli(*command, "--json", expect=None).items
        assert before <= item[field] <= iso(time.time())
        assert local(item[field]) in rig.cli(*command, expect=None).out
    assert "No dead letters since" in rig.cli("dlq", "list", "--since=2999-01-01").out


@pytest.mark.parametrize(
    ("text", "age"),
    [("90s", 90), ("15m", 900), ("1H", 3600), ("2 days ago", 172_800), ("1h30m", 5400)],
)
def test_ages(text, age):
    with mock.patch("time.time", return_value=10**9):
        assert moment("--since", text) == 10**9 - age


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("2026-03-01", "2026-03-01T00:00"),
        ("2026/3/1 9:05", "2026-03-01T09:05"),
        ("2026-03-01t09:05:07.5z", "2026-03-01T09:05:07.5Z"),
        ("2026-03-01 09:05 UTC", "2026-03-01T09:05Z"),
        ("2026-03-01 09:05:00 +0700", "2026-03-01T02:05Z"),
        (local("2026-03-01T09:05:00Z"), "2026-03-01T09:05Z"),
    ],
)
def test_dates_and_times(text, meant):
    assert moment("--since", text) == datetime.fromisoformat(meant).timestamp()


def test_a_clock_time_is_its_last_occurrence_and_until_takes_the_whole_day():
    assert 0 <= time.time() - moment("--since", "23:59") <= 90_000
    assert moment("--until", "2026-03-01", end_of_day=True) > moment("", "2026-03-01 23:59:59")


@pytest.mark.parametrize("text", ["", "5", "1y", "03/01/2026", "2026-02-30", "25:00", "soon"])
def test_anything_else_is_refused_with_examples(text):
    with pytest.raises(UsageError, match="--since takes an age"):
        moment("--since", text)
