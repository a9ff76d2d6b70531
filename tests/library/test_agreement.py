"""`status`, `wait`, `reconcile`, the sweep and the letters give one answer about a claim."""

import pytest

from claimcheck import Later, Reject, Skip, consumer
from claimcheck.testing import Stage
from claimcheck.testing.stand_ins.services import refusal
from tests.support.memory import intercept
from tests.support.scenes import (
    DAY,
    HOUR,
    KEY,
    MODES,
    command,
    recorder,
    states,
    statuses,
    upload_each,
)


def with_a_dead_step(versions="ordered"):
    stage, extract, pay = Stage(), recorder(), recorder()
    stage.add_consumer("extract", extract, versions=versions)
    stage.add_consumer("pay", pay, after=["extract"], versions=versions)
    pay.faults["1"] = Reject("no account")
    upload_each(stage, "1")
    assert states(stage, "pay") == ["dead"]
    pay.faults.clear()
    return stage, extract, pay


@pytest.mark.parametrize("versions", MODES)
def test_a_wait_follows_a_dead_step_through_its_upstreams_replay(versions):
    stage, _, _ = with_a_dead_step(versions)
    stage.replay(KEY, consumer="extract")
    assert [x.state for x in stage.wait(KEY)] == ["done", "done"]


def test_a_dead_step_whose_upstream_has_committed_again_is_pending_everywhere():
    stage, _, pay = with_a_dead_step()
    intercept(stage._bus, "put_events", lambda call, request: {"FailedEntryCount": 0})
    stage.replay(KEY, consumer="extract")
    stage.settle()
    (shown,) = statuses(stage, "pay")
    assert (shown.state, shown.behind, shown.settled) == ("pending", True, False)
    assert [(x.consumer, x.state) for x in stage.reconcile()] == [("pay", "pending")]
    assert ([x.stale for x in stage.letters()], list(stage.list(state="dead"))) == ([True], [])
    stage.settle(seconds=2 * DAY)
    assert pay.effects == ["1"]


@pytest.mark.variations
@pytest.mark.parametrize("versions", MODES)
@pytest.mark.parametrize("fault", [Later(600), TimeoutError()], ids=["deferred", "retrying"])
def test_discarding_by_reason_spares_a_step_that_its_upstreams_replay_has_revived(versions, fault):
    stage, _, pay = with_a_dead_step(versions)
    pay.faults["1"] = fault
    stage.replay(KEY, consumer="extract")
    stage.settle(seconds=60)
    stage.discard(reason="rejected")
    pay.faults.clear()
    stage.settle()
    assert (states(stage, "pay"), stage.letters()) == (["done"], [])


@pytest.mark.parametrize(
    ("fault", "state"),
    [
        (None, "done"),
        (Skip("a copy"), "skipped"),
        (Reject("unreadable"), "waiting"),
        (Later(HOUR), "waiting"),
    ],
    ids=["commits", "skips", "dies", "waits"],
)
def test_a_steps_letter_is_stale_once_its_upstreams_replay_has_moved_it_on(fault, state):
    stage, extract, _ = with_a_dead_step()
    assert [x.stale for x in stage.letters("pay")] == [False]
    extract.faults |= {"1": fault} if fault else {}
    stage.replay(KEY, consumer="extract")
    stage.settle(seconds=60)
    assert states(stage, "pay") == [state]
    assert [(x.state, x.stale) for x in stage.letters("pay")] == [(state, True)]


def test_a_step_that_dies_again_after_its_upstreams_replay_has_a_live_letter():
    stage, _, pay = with_a_dead_step()
    pay.faults["1"] = Reject("still no account")
    stage.replay(KEY, consumer="extract")
    stage.settle()
    assert states(stage, "pay") == ["dead"]
    assert [(x.detail, x.stale) for x in stage.letters()] == [("still no account", False)]


def test_under_latest_a_letter_is_stale_once_a_newer_version_has_superseded_it():
    stage, load = Stage(), recorder()
    stage.add_consumer("load", load, versions="latest")
    load.faults["1"] = Reject("bad")
    upload_each(stage, "1", "2")
    assert (states(stage, "load"), [x.stale for x in stage.letters()]) == (
        ["skipped", "done"],
        [True],
    )


@pytest.mark.parametrize(
    ("fault", "listed"), [(Later(DAY), []), (TimeoutError(), ["retrying"])], ids=["waits", "fails"]
)
def test_a_version_that_waits_its_turn_is_not_called_unfinished(fault, listed):
    stage, load = Stage(), recorder()
    stage.add_consumer("load", load)
    load.faults["1"] = fault
    upload_each(stage, "1", "2")
    assert (states(stage, "load")[1], stage.sweep()) == ("waiting", {})
    assert [x.state for x in stage.reconcile()] == listed
    assert command(stage, "reconcile", "--older-than=0").code == len(listed)


def with_a_discarded_retry():
    stage, load = Stage(retry_base_seconds=900), recorder()
    stage.add_consumer("load", load)
    load.faults["1"] = TimeoutError()
    upload_each(stage, "1")
    stage.discard(KEY)
    load.faults.clear()
    return stage


def test_a_replay_of_a_discarded_retry_waits_for_no_handler():
    stage = with_a_discarded_retry()
    stage.replay(KEY, consumer="load")
    assert stage.wait(KEY, timeout=5)[0].state == "done"


def test_an_erasure_of_a_discarded_retry_waits_for_no_handler():
    stage = with_a_discarded_retry()
    ran = command(stage, "erase", KEY, "--yes")
    assert (ran.code, "Waiting" in ran.err) == (0, False)


def test_an_erasure_still_waits_for_a_handler_that_is_running():
    stage, said = Stage(), []
    erasing = consumer(lambda claim: said.append(command(stage, "erase", KEY, "--yes").err))
    stage.add_consumer("load", erasing)
    upload_each(stage, "1")
    assert "for the lease of a running handler" in said[0]


@pytest.mark.parametrize("recorded_by", ["sweep", "reconcile", "queueing"])
def test_status_fails_for_a_version_whose_payload_went_before_it_ran(recorded_by):
    stage, load = Stage(), recorder()
    stage.add_consumer("load", load)
    if recorded_by == "queueing":
        load.faults["ahead"] = Later(DAY)
        _, lost = upload_each(stage, "ahead", "lost")
    else:
        (lost,) = upload_each(stage, "lost", event="never")
        stage.sweep() if recorded_by == "sweep" else stage.reconcile(fix=True)
        stage._sqs.purge_queue("load/queue")
    stage.delete(KEY, lost.version_id)
    (shown,) = stage.status(lost)
    assert (shown.state, shown.payload_readable, shown.settled) == ("pending", False, True)
    assert (command(stage, "status", KEY).code, stage.sweep()) == (1, {"load": 1})


def test_status_tells_how_to_backfill_a_version_that_a_new_consumer_does_not_owe():
    stage = Stage()
    upload_each(stage, "1")
    stage.add_consumer("load", recorder())
    (shown,) = stage.status(KEY)
    assert "should be queued" not in shown.next_step
    assert (shown.state, shown.settled, command(stage, "status", KEY).code) == ("pending", True, 0)
    (advice,) = [x for x in shown.next_step.splitlines() if x.startswith("claimcheck reconcile")]
    command(stage, *advice.split()[1:], "--older-than=0")
    assert stage.wait(KEY)[0].state == "done"


def losing_leases(count, **options):
    """In that many deliveries, the ledger goes out of reach while the handler runs."""
    stage, unlucky = Stage(), []

    @consumer
    def handler(claim):
        if len(unlucky) < count:
            unlucky.append(stage.usage["deliveries"])

    def write(call, request):
        if stage.usage["deliveries"] in unlucky:
            raise refusal("InternalServerError")
        return call()

    stage.add_consumer("load", handler, **options)
    intercept(stage._tables, "update_item", write)
    stage.upload(b"", key=KEY)
    stage.settle()
    assert len(unlucky) == count
    return stage


@pytest.mark.parametrize("versions", MODES)
def test_leases_lost_to_a_ledger_outage_are_no_crashes(versions):
    stage = losing_leases(3, versions=versions)
    assert (states(stage, "load"), stage.letters()) == (["done"], [])


def test_a_letter_after_too_many_lost_leases_blames_the_ledger():
    (letter,) = losing_leases(3, max_attempts=3).letters()
    assert (letter.reason, "ledger" in letter.detail) == ("retries_exhausted", True)
    assert "memory" not in letter.detail + letter.remedy


def test_a_step_is_settled_behind_an_upstream_that_does_not_owe_the_version():
    stage, handler = Stage(), consumer(lambda claim: None)
    sent = stage.upload(b"", id="old")
    stage.add_consumer("first", handler)
    stage.add_consumer("step", handler, after=["first"])
    shown = [(each.state, each.settled) for each in stage.status(sent)]
    assert shown == [("pending", True), ("waiting", True)]
    stage.reconcile(fix=True)
    assert [each.settled for each in stage.status(sent)] == [False, False]
