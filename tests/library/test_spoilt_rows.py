"""What someone else has written to a ledger, or a row's size, stops no other claim."""

from unittest import mock

import pytest

from claimcheck import Later
from claimcheck.client import RunEnded
from claimcheck.ledger import codec
from claimcheck.model.errors import ClaimCheckError
from claimcheck.testing import Stage
from tests.support.memory import intercept
from tests.support.scenes import DAY, KEY, command, recorder, states

JUNK = [{"S": "junk"}, {"N": "-1.5"}, {"L": []}, {"NULL": True}, {"BOOL": True}]
SPOILT = [
    ("state", {"S": "finished"}),
    ("followers", {"S": "[1]"}),
    ("basis", {"S": "["}),
    ("outputs", {"S": "[]"}),
    ("revision", {"S": "one"}),
    ("updated_at", {"S": "today"}),
    ("lease_until", {"L": []}),
]


def item_of(stage, upload, name="ask"):
    return stage._tables.tables[name][upload.key, upload.version_id]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), SPOILT)
def test_a_row_that_cannot_be_read_is_kept_and_reported_and_the_sweep_goes_on(name, value):
    stage, handler = Stage(), recorder()
    stage.add_consumer("ask", handler)
    stage.add_consumer("step", recorder(), after=["ask"])
    spoilt = stage.upload(b"a", key=KEY)
    stage.settle()
    item_of(stage, spoilt)[name] = value
    stage.upload(b"b", key=KEY)
    stage.upload(b"lost", key="claims/z.csv", event="never")
    stage.settle(seconds=60)
    assert stage.sweep() == {"ask": 1}
    stage.settle(seconds=60 * DAY)
    stage.reconcile(fix=True)
    stage.settle()
    assert handler.calls == ["a", "b", "lost"]
    status = stage.status(KEY, version_id=spoilt.version_id)[0]
    assert (status.reason, status.payload_readable) == ("unreadable_row", True)
    assert "claimcheck replay" in status.next_step
    assert command(stage, "reconcile").code == 1
    stage.replay(KEY, version_id=spoilt.version_id, consumer="ask")
    stage.settle()
    assert (states(stage, "ask"), stage.sweep()) == (["done", "done"], {})


@pytest.mark.parametrize("action", ["discard", "erase"])
def test_such_a_row_can_be_given_up(action):
    stage = Stage()
    stage.add_consumer("ask", recorder())
    spoilt = stage.upload(b"a", key=KEY)
    stage.settle()
    item_of(stage, spoilt)["state"] = {"S": "finished"}
    getattr(stage, action)(KEY)
    assert (states(stage, "ask"), stage.sweep()) == ([action.rstrip("e") + "ed"], {})


def waiting():
    stage, handler = Stage(), recorder()
    handler.faults["a"] = Later(DAY)
    stage.add_consumer("ask", handler)
    stage.add_consumer("step", step := recorder(), after=["ask"])
    upload = stage.upload(b"a", key=KEY)
    stage.settle(seconds=60)
    token = stage.status(KEY)[0].next_step.split(" wake ")[1].split()[0]
    return stage, handler, step, upload, token


@pytest.mark.variations
@pytest.mark.parametrize("value", JUNK)
@pytest.mark.parametrize("name", codec.WAKER_WRITES[2:])
def test_nothing_that_a_waker_may_set_starts_a_step_or_spoils_a_row(name, value):
    stage, handler, step, upload, _ = waiting()
    item_of(stage, upload)[name] = value
    stage.settle(seconds=3600)
    assert (states(stage, "ask"), step.calls, stage.sweep()) == (["deferred"], [], {})
    handler.faults.clear()
    stage.settle()
    item_of(stage, upload)[name] = value
    assert (states(stage, "ask"), step.calls, stage.sweep()) == (["done"], ["a"], {})


def test_an_answer_does_not_land_in_a_row_that_was_erased_after_the_waker_read_it():
    stage, _, _, upload, token = waiting()
    waking = codec.waking

    def erase_first(*arguments):
        stage.erase(KEY)
        return waking(*arguments)

    with mock.patch.object(codec, "waking", erase_first), pytest.raises(RunEnded):
        stage.wake(token, "private")
    assert "private" not in str(item_of(stage, upload))


@pytest.mark.parametrize("ending", [{"state": {"S": "done"}}, {"reruns": {"N": "1"}}])
def test_a_run_that_an_earlier_release_ended_takes_no_answer(ending):
    stage, _, _, upload, token = waiting()
    item_of(stage, upload).update(ending)
    with pytest.raises(RunEnded):
        stage.wake(token, "late")
    assert "answer" not in item_of(stage, upload)


@pytest.mark.slow
def test_a_hundred_large_rows_are_read_with_no_pause():
    stage = Stage()
    stage.add_consumer("ask", recorder())
    sent = [stage.upload(b"a", id=str(number)) for number in range(100)]
    stage.settle()
    for each in sent:
        item_of(stage, each)["result"] = {"S": f'"{"x" * 200_000}"'}
    ledger, before = stage._deployment.consumer("ask").ledger, stage.usage["calls"]
    with mock.patch("time.sleep") as sleep:
        rows = ledger.rows([(each.key, each.version_id) for each in sent])
    assert {len(each.result) for each in rows.values()} == {200_000}
    assert (stage.usage["calls"] - before, sleep.call_count) == (17, 0)  # six rows pass 1 MB


def test_a_batch_that_makes_no_progress_is_waited_for_and_then_given_up():
    stage = Stage()
    stage.add_consumer("ask", recorder())

    def skip_all(call, request):
        return {"Responses": {}, "UnprocessedKeys": request["RequestItems"]}

    intercept(stage._tables, "batch_get_item", skip_all)
    with mock.patch("time.sleep") as sleep, pytest.raises(ClaimCheckError, match="throttling"):
        stage._deployment.consumer("ask").ledger.rows([(KEY, "v1")])
    assert 20 < sum(call.args[0] for call in sleep.call_args_list) < 30
