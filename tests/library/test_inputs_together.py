"""A step runs only on inputs that belong together, and only on a file that is still its to run."""

from contextlib import suppress

import pytest

from claimcheck import Later, Reject, Skip, consumer
from claimcheck.client import RunEnded
from claimcheck.testing import Stage
from tests.support.scenes import (
    DAY,
    HOUR,
    KEY,
    MODES,
    recorder,
    states,
    statuses,
    suspend_versioning,
    upload_each,
)


def billing(versions="ordered"):
    """extract leads to net and to tax, tax leads to round, and invoice joins net and round.

    Each passes on the number of extract's run. `faults` holds what tax raises on its next calls.
    """
    stage, invoiced, faults = Stage(), [], []

    @consumer
    def tax(claim):
        if faults:
            raise faults.pop(0)
        return claim.upstream["extract"].result

    @consumer
    def invoice(claim):
        invoiced.append([claim.upstream[name].result for name in ("net", "round")])
        return invoiced[-1]

    def passing_on(name):
        return consumer(lambda claim: claim.upstream[name].result)

    stage.add_consumer("extract", consumer(lambda claim: claim.run), versions=versions)
    stage.add_consumer("net", passing_on("extract"), after=["extract"], versions=versions)
    stage.add_consumer("tax", tax, after=["extract"], versions=versions)
    stage.add_consumer("round", passing_on("tax"), after=["tax"], versions=versions)
    stage.add_consumer("invoice", invoice, after=["net", "round"], versions=versions)
    stage.wait(stage.upload(b"", key=KEY))
    return stage, invoiced, faults


@pytest.mark.variations
@pytest.mark.parametrize("versions", MODES)
@pytest.mark.parametrize("delays", [[], [TimeoutError()] * 3, [Later(HOUR)]], ids=len)
def test_a_join_waits_for_the_longer_branch_after_a_replay(versions, delays):
    stage, invoiced, faults = billing(versions)
    faults += delays
    stage.replay(KEY, consumer="extract")
    stage.settle()
    assert invoiced == [[1, 1], [2, 2]]


def test_a_join_keeps_its_last_result_while_a_far_ancestor_is_dead():
    stage, invoiced, faults = billing()
    faults.append(Reject("no rate"))
    stage.replay(KEY, consumer="extract")
    stage.settle(seconds=3 * DAY)
    (shown,) = statuses(stage, "invoice")
    assert (shown.state, shown.waiting_for, shown.settled) == ("waiting", ("tax",), True)
    assert (shown.result, invoiced) == ([1, 1], [[1, 1]])
    stage.redrive()
    stage.settle()
    assert invoiced == [[1, 1], [2, 2]]


@pytest.mark.variations
@pytest.mark.parametrize("ending", [Skip("exempt"), Reject("no rate")], ids=["skip", "discard"])
def test_a_join_stays_done_on_its_old_inputs_when_a_far_ancestor_gives_up(ending):
    stage, invoiced, faults = billing()
    faults.append(ending)
    stage.replay(KEY, consumer="extract")
    stage.settle()
    stage.discard(reason="rejected")
    stage.settle(seconds=3 * DAY)
    assert (states(stage, "invoice"), invoiced, stage.sweep()) == (["done"], [[1, 1]], {})


def test_a_replayed_join_waits_for_a_far_ancestor_that_is_running_again():
    stage, invoiced, faults = billing()
    faults.append(Later(HOUR))
    stage.replay(KEY, consumer="tax")
    stage.replay(KEY, consumer="invoice")
    stage.settle(seconds=HOUR / 2)
    assert len(invoiced) == 1
    stage.settle()
    assert len(invoiced) == 2


def approving():
    """A handler that pays once it has an answer, and until then asks for one each day."""

    @consumer
    def pay(claim):
        text = claim.open().read().decode()
        if claim.answer is None:
            pay.tokens[text] = claim.token
            raise Later(DAY, "asked")
        pay.paid.append(text)

    pay.tokens, pay.paid = {}, []
    return pay


def payables(versions="ordered"):
    stage, extract, pay = Stage(types=["invoice", "receipt"]), recorder(), approving()
    stage.add_consumer("extract", extract, types=["invoice"], versions=versions)
    stage.add_consumer("pay", pay, after=["extract"], versions=versions)
    upload_each(stage, "1000", type="invoice")
    assert states(stage, "pay") == ["deferred"]
    return stage, extract, pay


@pytest.mark.variations
@pytest.mark.parametrize("versions", MODES)
@pytest.mark.parametrize("seconds_between", [0, HOUR])
def test_a_step_that_awaits_approval_is_not_paid_once_its_type_is_corrected(
    versions, seconds_between
):
    stage, _, pay = payables(versions)
    stage.tag(KEY, type="receipt")
    stage.settle(seconds=seconds_between)
    with suppress(RunEnded):
        stage.wake(pay.tokens["1000"], "approved")
    stage.settle(seconds=2 * DAY)
    assert (pay.paid, states(stage, "pay")) == ([], ["skipped"])


def test_a_step_judges_a_type_that_was_changed_in_s3_itself():
    stage, _, pay = payables()
    tags = {"TagSet": [{"Key": "claim-type", "Value": "receipt"}]}
    stage._s3.put_object_tagging(Bucket="payloads", Key=KEY, Tagging=tags)
    stage.wake(pay.tokens["1000"], "approved")
    stage.settle(seconds=HOUR)
    assert (pay.paid, states(stage, "pay")) == ([], ["skipped"])


def test_a_step_that_a_wrong_tag_stopped_asks_again_when_the_tag_is_put_back():
    stage, _, pay = payables()
    for type, state in (("receipt", "skipped"), ("invoice", "deferred")):
        stage.tag(KEY, type=type)
        stage.settle(seconds=HOUR)
        assert states(stage, "pay") == [state]
    stage.wake(pay.tokens["1000"], "approved")
    stage.settle()
    assert pay.paid == ["1000"]


BUSY = {"retrying": TimeoutError(), "deferred": Later(600), "dead": Reject("unreadable")}


def approved_during_a_correction(upstream):
    stage, extract, pay = payables("latest")
    extract.faults["100"] = BUSY[upstream]
    (correction,) = upload_each(stage, "100", type="invoice")
    stage.wake(pay.tokens["1000"], "approved")
    stage.settle(seconds=600)
    assert states(stage, "extract") == ["done", upstream]
    return stage, extract, pay, correction


@pytest.mark.parametrize("upstream", BUSY)
def test_under_latest_a_step_holds_back_while_a_correction_is_unfinished_upstream(upstream):
    stage, extract, pay, correction = approved_during_a_correction(upstream)
    held = statuses(stage, "pay")[0]
    assert (pay.paid, held.state) == ([], "waiting")
    assert (held.waiting_for_version, held.settled) == (correction.version_id, upstream == "dead")
    extract.faults.clear()
    stage.redrive()
    stage.settle(seconds=HOUR)
    stage.wake(pay.tokens["100"], "approved")
    stage.settle()
    assert (pay.paid, states(stage, "pay")) == (["100"], ["skipped", "done"])


def test_a_step_that_held_back_goes_on_with_its_answer_when_the_correction_is_skipped():
    stage, extract, pay, _ = approved_during_a_correction("retrying")
    assert pay.paid == []
    extract.faults["100"] = Skip("a copy")
    stage.settle(seconds=2 * HOUR)
    assert pay.paid == ["1000"]


@pytest.mark.variations
@pytest.mark.parametrize(("days", "within"), [(0, HOUR), (3, HOUR), (20, 2 * DAY)])
def test_a_step_that_held_back_goes_on_when_the_correction_is_discarded(days, within):
    stage, _, pay, correction = approved_during_a_correction("dead")
    stage.settle(seconds=days * DAY)
    assert pay.paid == []
    stage.discard(correction, consumer="extract")
    stage.settle(seconds=within)
    assert (pay.paid, stage.letters()) == (["1000"], [])


def test_under_latest_a_step_does_not_hold_back_for_a_newer_file_of_another_type():
    stage, _, pay = payables("latest")
    upload_each(stage, "100", type="receipt")
    stage.wake(pay.tokens["1000"], "approved")
    stage.settle(seconds=60)
    assert pay.paid == ["1000"]


@pytest.mark.variations
@pytest.mark.parametrize("versions", MODES)
@pytest.mark.parametrize("ending", ["done", "discarded", "dead", "deferred"])
def test_with_versioning_suspended_an_approval_is_not_taken_for_the_bytes_that_replaced_it(
    versions, ending
):
    stage, pay = Stage(), approving()
    suspend_versioning(stage)
    stage.add_consumer("pay", pay, versions=versions, max_wait_days=1)
    upload_each(stage, "100")
    if ending == "done":
        stage.wake(pay.tokens["100"], "approved")
    elif ending == "discarded":
        stage.discard(KEY)
    stage.settle(seconds=2 * DAY if ending == "dead" else 60)
    assert states(stage, "pay") == [ending]
    upload_each(stage, "9999")
    with pytest.raises(RunEnded):
        stage.wake(pay.tokens["100"], "approved")
    stage.settle(seconds=60)
    assert "9999" not in pay.paid
    stage.wake(pay.tokens["9999"], "approved")
    stage.settle(seconds=60)
    assert pay.paid[-1] == "9999"
