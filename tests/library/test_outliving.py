"""Once payloads and rows have expired, a claim's name still leads to the right answer or none."""

import pytest

from claimcheck import ClaimCheckError, Later, Reject, Skip, consumer
from claimcheck.model.checks import Check
from claimcheck.model.errors import NoSuchClaim
from claimcheck.ops.erasure import Erasure
from claimcheck.ops.resend import retag
from claimcheck.stage.status import stored_check
from claimcheck.testing import Stage
from claimcheck.testing.stand_ins.services import refusal
from tests.support.memory import add_intake, intercept, outlive

KEY = "claims/a.csv"
ENDINGS = {b"skipped": Skip("withdrawn"), b"rejected": Reject("bad"), b"waiting": Later(86_400)}


@consumer
def read(claim):
    """Does as the payload's words say, one line for each run."""
    words = claim.open().read().splitlines()[claim.run - 1].split()
    if b"writes" in words:
        claim.write_output("out.txt", words[0])
    if words[-1] in ENDINGS:
        raise ENDINGS[words[-1]]
    return words[0].decode()


@pytest.fixture
def stage():
    stage = Stage()
    stage.add_consumer("read", read, output=True)
    return stage


def upload(stage, *versions):
    for each in versions:
        stage.upload(each, id="a.csv")
        stage.settle(seconds=60)


def output(stage):
    return stage.open(KEY, consumer="read").read()


def test_the_newest_version_still_comes_first(stage):
    upload(stage, *(b"%d writes" % number for number in range(12)), b"last skipped")
    newest_first = [each.version_id for each in stage.status(KEY)]
    outlive(stage, KEY, days=55)
    assert [(x.version_id, x.payload_readable) for x in stage.status(KEY)] == [
        (each, False) for each in newest_first
    ]
    assert stage.wait(KEY)[0].state == "skipped"


@pytest.mark.variations
@pytest.mark.parametrize("days", [55, 70])
@pytest.mark.parametrize("newer", [b"new skipped", b"new rejected", b"new"])
def test_a_replaced_versions_output_is_never_served(stage, newer, days):
    upload(stage, b"old writes", newer)
    stage.discard(reason="rejected")
    outlive(stage, KEY, days)
    with pytest.raises(ClaimCheckError, match="has no output for version"):
        output(stage)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["read", "step"])
def test_nor_is_it_after_a_sweep_was_cut_short(stage, name):
    def lose_the_reply(call, request):
        reply = call()
        if "VersionId" in request:
            raise refusal("InternalError")
        return reply

    step = consumer(lambda claim: claim.write_output("page", "old") and None)
    stage.add_consumer("step", step, after=["read"], output=True)
    upload(stage, b"old writes", b"new skipped")
    intercept(stage._s3, "delete_object", lose_the_reply)
    outlive(stage, KEY, days=70)
    with pytest.raises(ClaimCheckError, match="has no output for version"):
        stage.open(KEY, consumer=name)


@pytest.mark.variations
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_draft_is_never_served(stage, ending):
    upload(stage, b"draft writes " + ending)
    stage.discard(KEY)
    outlive(stage, KEY, days=70)
    with pytest.raises(ClaimCheckError, match="has no output for version"):
        output(stage)


def test_a_failed_replays_output_never_replaces_the_commit(stage):
    upload(stage, b"good writes\nhalf writes rejected")
    stage.replay(KEY, consumer="read")
    stage.settle()
    stage.discard(KEY)
    outlive(stage, KEY, days=70)
    assert output(stage) == b"good"


def test_a_slow_upload_that_ended_last_does_not_pass_for_the_newest(stage):
    s3, slow = stage._s3, {"Bucket": "payloads", "Key": KEY}
    slow["UploadId"] = s3.create_multipart_upload(**slow)["UploadId"]
    part = s3.upload_part(**slow, PartNumber=1, Body=b"slow writes")
    stage.settle(seconds=60)
    upload(stage, b"current writes\ncurrent writes")  # which runs again after the slow one
    parts = {"Parts": [{"PartNumber": 1, "ETag": part["ETag"]}]}
    version = s3.complete_multipart_upload(**slow, MultipartUpload=parts)["VersionId"]
    stage._sqs.send_message("read/queue", Check("payloads", KEY, version, 11, stage.now).to_body())
    outlive(stage, KEY, days=70)
    assert output(stage) == b"current"


def test_a_draft_that_the_commit_left_out_is_never_served(stage):
    upload(stage, b"draft writes\nnothing")
    stage.replay(KEY, consumer="read")
    outlive(stage, KEY, days=70)
    with pytest.raises(ClaimCheckError, match="has no output for version"):
        output(stage)


@pytest.mark.slow
def test_a_row_that_is_kept_for_its_outputs_does_not_pass_for_the_newest(stage):
    upload(stage, b"old writes skipped", b"new writes")
    outlive(stage, KEY, days=70)
    assert output(stage) == b"new"
    with pytest.raises(NoSuchClaim):
        stage.wait(KEY)


def test_the_newest_row_is_shown_for_as_long_as_an_older_one_is(stage):
    upload(stage, b"old writes rejected", b"new writes skipped")
    stage.settle(seconds=10 * 86_400)
    stage.discard(reason="rejected")
    outlive(stage, KEY, days=55)
    assert [x.state for x in stage.status(KEY)] == ["skipped", "discarded"]


@pytest.mark.slow
def test_older_versions_that_a_step_never_saw_leave_no_rows(stage):
    step = consumer(lambda claim: claim.write_output("out.txt", "page"))
    stage.add_consumer("step", step, after=["read"], output=True)
    upload(stage, b"a skipped", b"b skipped", b"new writes")
    outlive(stage, KEY, days=70)
    assert [rows_in(stage, name) for name in stage._tables.tables] == [[], []]


@pytest.mark.slow
def test_a_replay_keeps_its_place_among_the_versions_of_one_second(stage):
    stage.upload(b"old writes", id="a.csv")
    stage.upload(b"new writes\nagain writes", id="a.csv")
    stage.settle()
    stage.replay(KEY, consumer="read")
    outlive(stage, KEY, days=70)
    assert output(stage) == b"again"


@pytest.mark.slow
def test_a_step_that_never_saw_the_newest_version_serves_no_older_output(stage):
    step = consumer(lambda claim: claim.write_output("out.txt", "page"))
    stage.add_consumer("step", step, after=["read"], output=True)
    upload(stage, b"old writes", b"new skipped")
    outlive(stage, KEY, days=70)
    assert stage.sweep() == {}
    with pytest.raises(ClaimCheckError, match="has no output for version"):
        stage.open(KEY, consumer="step")


def test_a_held_version_does_not_become_the_latest(stage):
    upload(stage, b"old rejected", b"new skipped")
    outlive(stage, KEY, days=55)
    assert stage.open(KEY).read() == b"new skipped"


@pytest.mark.slow
def test_a_step_stays_done_when_its_upstreams_row_expires_first(stage):
    failing = [True]
    stage.add_consumer("step", consumer(lambda x: failing and 1 / 0), after=["read"])
    upload(stage, b"a")
    outlive(stage, KEY, days=65)
    failing.clear()
    stage.redrive()
    outlive(stage, KEY, days=33)
    assert [(x.state, x.settled) for x in stage.status(KEY)] == [("done", True)]


@pytest.mark.slow
def test_discarding_an_old_letter_does_not_hide_a_commit(stage):
    sent = stage.upload(b"good writes", id="a.csv", event="never")
    body = Check("payloads", KEY, sent.version_id, 11, stage.now).to_body()
    by_eventbridge = {"ERROR_CODE": {"DataType": "String", "StringValue": "NO_PERMISSIONS"}}
    stage._sqs.send_message("read/dlq", body, by_eventbridge)
    outlive(stage, KEY, days=70)
    stage.discard(reason="undeliverable")
    assert output(stage) == b"good"
    outlive(stage, KEY, days=33)
    assert (output(stage), rows_in(stage, "read")) == (b"good", [])


def test_the_loss_of_an_intakes_letter_that_had_no_row_is_reported(stage):
    add_intake(stage, "legacy")
    stage._sqs.send_message("legacy/dlq", "moved by the redrive policy")
    stage.sweep()
    stage._sqs.queues["legacy/dlq"].clear()
    assert stage.sweep() == {"legacy": 1}


def test_erasing_leftovers_keeps_a_later_upload_under_an_intakes_prefix(stage):
    add_intake(stage, "legacy")
    for data, only_leftovers in ((b"old", False), (b"new", True)):
        sent = stage.upload(data, key="claims/legacy/a.csv")
        stage.settle()
        with stage._asking():
            Erasure(stage._deployment, sent.key, print, only_leftovers=only_leftovers).run()
    assert stage.open(sent).read() == b"new"


def test_tag_sends_no_old_version_to_a_consumer_that_was_added_since():
    stage = Stage(types=["invoice", "receipt"])
    stage.add_consumer("read", read, types=["invoice"])
    stage.upload(b"old", id="a.csv", type="receipt")
    old = stored_check(stage._deployment, KEY, None)
    stage.upload(b"new\nagain", id="a.csv", type="invoice")
    stage.settle(seconds=60)
    stage.add_consumer("since", read, types=["invoice"])
    with stage._asking():
        assert retag(stage._deployment, old, "invoice", print) == ["read"]


def test_rows_that_explain_nothing_expire(stage):
    upload(stage, b"old writes", b"new writes")
    outlive(stage, KEY, days=70)
    assert (output(stage), rows_in(stage, "read")) == (b"new", [])


def rows_in(stage, name):
    return list(stage._deployment.consumer(name).ledger.scan())
