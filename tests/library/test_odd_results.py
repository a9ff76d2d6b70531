"""Whatever a handler returns or raises, no payload leaks and every command still works."""

import asyncio
import json
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from claimcheck import consumer
from claimcheck.ops import logs
from tests.library.test_failures import MARKER, raising


def nested(depth):
    result = 1
    for _ in range(depth):
        result = [result]
    return result


def cyclic():
    result = {}
    result[MARKER] = result
    return result


@pytest.mark.parametrize(
    "result",
    [{MARKER: object()}, {MARKER: [{MARKER: float("nan")}]}, {(MARKER,): 1}, cyclic()],
    ids=["object", "nan", "key", "cycle"],
)
def test_the_keys_of_a_refused_result_reach_no_letter_row_or_log(rig, capsys, result):
    event = rig.put()
    assert rig.deliver(consumer(lambda claim: result), event)
    (letter,) = rig.letters()
    assert letter["reason"] == "rejected"
    assert MARKER not in f"{letter} {rig.row(event)} {capsys.readouterr()}"


@pytest.mark.parametrize(
    "error",
    [
        asyncio.CancelledError(MARKER),
        GeneratorExit(MARKER),
        BaseExceptionGroup(MARKER, [asyncio.CancelledError(MARKER)]),
    ],
)
def test_an_error_that_is_no_exception_is_an_ordinary_failure(rig, capsys, error):
    event = rig.put()
    assert not rig.deliver(raising(error), event)
    row = rig.row(event)
    assert (row.state, row.run.failures) == ("retrying", 1)
    assert row.detail.startswith(type(error).__name__)
    assert MARKER not in f"{row} {capsys.readouterr()}"


def with_response(status):
    error = RuntimeError(MARKER)
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize("error", [HTTPError(MARKER, 429, MARKER, {}, None), with_response(429)])
def test_an_http_error_gives_its_status_and_no_more(rig, error):
    event = rig.put()
    rig.deliver(raising(error), event)
    detail = rig.row(event).detail
    assert "(HTTP 429)" in detail
    assert MARKER not in detail


@pytest.mark.parametrize(("depth", "state"), [(200, "done"), (201, "dead"), (5000, "dead")])
def test_a_result_may_be_nested_200_deep(rig, deployment, depth, state):
    rig.deliver(consumer(lambda claim: nested(depth)), rig.put())
    for command in (["status", "claims/a.zip"], ["list"]):
        (item,) = json.loads(rig.cli(*command, "--json", expect=None).out)["items"]
        assert item["state"] == state
        assert state == "done" or "nested more than 200 deep" in item["detail"]


@pytest.mark.parametrize("depth", [600, 20_000])
def test_a_deeper_result_that_is_already_stored_opens_as_text_and_can_be_erased(
    rig, deployment, reader, depth
):
    event, text = rig.put(), "[" * depth + "]" * depth
    rig.deliver(reader, event)
    check = rig.check(event)
    rig.dynamodb.update_item(
        TableName=rig.config.table,
        Key={"key": {"S": check.key}, "version_id": {"S": check.version_id}},
        UpdateExpression="SET #r = :r",
        ExpressionAttributeNames={"#r": "result"},
        ExpressionAttributeValues={":r": {"S": text}},
    )
    rig.cli("list")
    (item,) = json.loads(rig.cli("status", check.key, "--json").out)["items"]
    assert item["result"] == text
    rig.cli("erase", check.key, "--yes")
    assert (rig.row(event).state, rig.row(event).result) == ("erased", None)


def test_a_period_may_reach_the_end_of_the_calendar(rig, deployment, reader):
    rig.deliver(reader, rig.put())
    assert len(json.loads(rig.cli("list", "--until=9999-12-31", "--json").out)["items"]) == 1


def test_the_sweeps_log_can_be_read_alone(deployment):
    assert [each.name for each in logs.sources(deployment, "sweep")] == ["sweep"]
