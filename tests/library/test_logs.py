"""`logs`, and the runbook's three questions."""

import json
import time
from dataclasses import asdict
from itertools import islice
from unittest import mock

import pytest

from claimcheck import Reject, consumer
from claimcheck.ops import logs
from tests.support.docs import block, commands
from tests.support.fast_moto import shared_session

pytestmark = [pytest.mark.usefixtures("moto"), pytest.mark.slow]
A, B = "claims/a.zip", "claims/a.zip.zip"


def said(message, key=A, **more):
    return json.dumps({"message": message, "consumer": "reader", "key": key} | more)


def describe(rig, function):
    config = asdict(rig.config) | {"function": function, "log_group": "reader", "poller": None}
    shared_session().client("ssm").put_parameter(
        Name="/claimcheck/app/test/consumers/reader", Value=json.dumps(config), Overwrite=True
    )


@pytest.fixture
def write(rig, deployment):
    describe(rig, "function")
    client, streams = deployment.client("logs"), set()
    for group in ("reader", "sweep"):
        client.create_log_group(logGroupName=group)

    def write(*lines, stream="one", group="reader", age=60):
        where = {"logGroupName": group, "logStreamName": stream}
        if (group, stream) not in streams:
            streams.add((group, stream))
            client.create_log_stream(**where)
        at = int((time.time() - age) * 1000)
        client.put_log_events(**where, logEvents=[{"timestamp": at, "message": x} for x in lines])

    return write


def messages(rig, *arguments):
    return [x["message"] for x in rig.cli("logs", *arguments, "--json").items]


def run(key, *printed):
    return [said("handler started", key), *printed, said("delivery ended", key, outcome="done")]


def test_a_claim_from_days_ago_comes_with_its_prints_and_no_others(rig, write):
    rig.put()
    write("before", *run(B, "b"), *run(A, "a", '{"key": 1}'), "after", *run(B, "b"), age=400_000)
    write(*run(B, "beside"), stream="two", age=400_000)
    assert messages(rig, "a") == ["handler started", "a", '{"key": 1}', "delivery ended"]
    assert messages(rig, "a", "--since=1d") == messages(rig) == []


def test_a_crash_is_read_to_the_end_of_its_invocation(rig, write):
    rig.put()
    report = "REPORT RequestId: 1 Status: timeout"
    write(said("handler started"), age=300)
    write("last words", "END RequestId: 1", report, "START RequestId: 2", "another's")
    assert messages(rig, "a") == ["handler started", "last words", report]
    assert messages(rig, "a", "--since=2m") == ["last words", report]


def test_a_workers_shared_stream_is_never_bracketed(rig, write):
    describe(rig, None)
    rig.put()
    write(*run(A, said("b", B), "nobody's", said("a")))
    assert messages(rig, "a") == ["handler started", "a", "delivery ended"]


@pytest.mark.parametrize("key", ['claims/" ?x -y \\ %a%.zip', "claims/ไทย\x1b[2J.zip", "ไทย"])
def test_an_odd_key_stays_text(rig, write, key):
    write(*run(key, "mine\x1b[2J"), *run(A, "other"))
    assert "\x1b" not in rig.cli("logs").out
    reader = logs.LogReader(
        shared_session().client("logs"), [logs.LogSource("reader", "reader", True)], key, print
    )
    assert [x.message for x in reader.read(0)][1:-1] == ["mine\x1b[2J"]


def test_groups_are_merged_by_time_and_paged_without_metrics(rig, write):
    write("first", '{"_aws": {}}', "START RequestId: 1", "REPORT RequestId: 1", age=90)
    write(said("unfinished version"), group="sweep", age=80)
    for _ in range(2):
        write(*["x"] * 5001, age=70)
    assert messages(rig) == ["first", "unfinished version", *["x"] * 10_002]


def test_following_shows_each_line_once_even_a_late_one(rig, write, deployment):
    write(said("handler started"), "one", age=30)
    later = iter([lambda: write("two", age=20), lambda: write(*run(A), stream="late", age=50)])
    reader = logs.LogReader(deployment.client("logs"), logs.sources(deployment, None), A, print)
    with mock.patch("time.sleep", side_effect=lambda _: next(later)()):
        found = [x.message for x in islice(reader.follow(0), 5)]
    assert found == ["handler started", "one", "two", "handler started", "delivery ended"]


def test_the_runbook_answers_three_questions_as_written(rig, write, capsys):
    def ask(question, expect=0):
        (arguments,) = commands(question)
        return rig.cli(*arguments, expect=expect).out

    @consumer
    def handler(claim):
        print("looking at the photos")
        raise Reject("no photos")

    rig.deliver(handler, rig.put(key="claims/7f3a.zip"))
    write(*capsys.readouterr().out.splitlines())
    rig.deliver(consumer(lambda claim: 1), rig.put(key="claims/fine.zip"))
    rig.put(key="claims/lost.zip")
    failed = ask(block("docs/recipes/answer-an-alarm.md", "What failed in the last hour?"))
    assert "claims/7f3a.zip" in failed
    assert "no photos" in failed
    assert "fine.zip" not in failed
    assert "lost.zip" not in failed
    assert "lost.zip" not in ask(block("docs/recipes/answer-an-alarm.md", "What is stuck?"))
    with mock.patch("time.time", return_value=time.time() + 1000):
        stuck = ask(block("docs/recipes/answer-an-alarm.md", "What is stuck?"), expect=1)
    assert "claims/lost.zip" in stuck
    assert "fine.zip" not in stuck
    log = ask(block("docs/recipes/answer-an-alarm.md", "What does this claim's log say?"))
    assert "looking at the photos" in log
    assert "outcome=dead" in log
