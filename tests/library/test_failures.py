import gc
import json
import subprocess
import sys
from unittest import mock

import pytest

from claimcheck import Reject, consumer
from claimcheck.ledger import events
from claimcheck.ledger.machine import Refused
from claimcheck.ledger.table import Applied, Ledger
from claimcheck.s3.clients import Clients, fitted_config
from tests.support.rig import QUEUE_ARN, aws_error, s3_event

MARKER = "SECRET-7731"


class Killed(KeyboardInterrupt):
    """Stands for a time-out: nothing after it runs."""


def raising(error):
    @consumer
    def handler(claim):
        handler.runs += 1
        raise error

    handler.runs = 0
    return handler


def changed(**details):
    event = s3_event("payloads", "claims/a.zip", "v1", 1)
    event["detail"]["object"] |= details
    return json.dumps(event)


@pytest.mark.parametrize(
    "body",
    [
        "not json",
        "[1]",
        "[" * 5000,
        json.dumps({"Records": [{"eventSource": "aws:s3"}]}),
        json.dumps(s3_event("another-bucket", "claims/a.zip", "v1", 1)),
        json.dumps(s3_event("payloads", "a", "v1", 1) | {"detail-type": "Object Deleted"}),
        json.dumps(s3_event("payloads", "a", "v1", 1) | {"time": "yesterday"}),
        changed(**{"version-id": None}),
        changed(size="big"),
        changed(key=7),
        changed(key="k" * 1025),
        changed(key="\ud800"),
    ],
    ids=range(12),
)
def test_malformed_check(rig, reader, body):
    assert rig.deliver(reader, body)
    (letter,) = rig.letters()
    assert (letter["reason"], letter["body"]) == ("malformed_check", body)
    assert rig.calls == ["SendMessage"]


@pytest.mark.parametrize("operation", ["GetObjectTagging", "GetObject"])
def test_payload_missing(rig, reader, operation):
    rig.fail(operation, "NoSuchVersion")
    assert rig.deliver(reader, rig.put())
    assert rig.reasons() == ["payload_missing"]


def test_a_new_buckets_no_such_key_is_retried(rig, reader):
    event = rig.put()
    rig.fail("GetObject", "NoSuchKey", times=1)
    assert not rig.deliver(reader, event)
    rig.end_lease(event)
    assert rig.deliver(reader, event)
    assert (rig.row(event).state, rig.row(event).attempts) == ("done", 2)


def test_too_large_applies_only_to_a_wanted_type(rig, reader):
    rig.configure(max_payload_bytes=4)
    fits, over, other = (
        rig.put(b"1234", key="claims/fits"),
        rig.put(b"12345", key="claims/over"),
        rig.put(b"12345", key="claims/other", tags="claim-type=home"),
    )
    for event in (fits, other, over):
        rig.deliver(reader, event)
    assert "GetObject" not in rig.calls
    assert [rig.row(each).state for each in (fits, over, other)] == ["done", "dead", "skipped"]
    assert rig.reasons() == ["too_large"]


def test_opening_what_cannot_fit_on_the_disk_is_too_large(rig, reader):
    rig.configure(max_payload_bytes=2**60)
    event = rig.put()
    event["detail"]["object"]["size"] = 2**59
    rig.deliver(reader, event)
    assert rig.reasons() == ["too_large"]


@pytest.mark.parametrize(
    ("tags", "detail"),
    [("claim-type=atuo", "'atuo' is not one of"), ("claim-type=auto&claimType=home", "disagree")],
)
def test_unknown_type(rig, reader, tags, detail):
    assert rig.deliver(reader, rig.put(tags=tags))
    (letter,) = rig.letters()
    assert letter["reason"] == "unknown_type"
    assert detail in letter["detail"]


def test_untagged_counts_from_the_events_time(rig, reader):
    assert not rig.deliver(reader, rig.put(tags=None, age=290))
    assert rig.waits[0] <= 10
    assert rig.deliver(reader, rig.put(key="claims/b.zip", tags=None, age=301))
    assert rig.reasons() == ["untagged"]


def test_a_letter_explains_itself_and_keeps_its_body(rig):
    event = rig.put(key="claims/it's \x1b[31m $(x).zip")
    version = rig.check(event).version_id
    assert rig.deliver(raising(Reject("no form\x00")), event)
    (letter,) = rig.letters()
    assert json.loads(letter.pop("body")) == event
    assert set(letter) == {"reason", "detail", "remedy", "consumer", "object", "console_url"}
    lines = [*letter["remedy"].split("\n"), *(v for k, v in letter.items() if k != "remedy")]
    assert all(line and line.isprintable() for line in lines)
    assert (letter["reason"], letter["detail"]) == ("rejected", "no form\\x00")
    assert letter["consumer"] == "reader"
    assert letter["object"] == f"s3://payloads/claims/it's \\x1b[31m $(x).zip (version {version})"
    assert letter["remedy"].endswith(f"custom destination {QUEUE_ARN}")
    assert letter["console_url"].startswith("https://us-east-1.console.aws.amazon.com/s3/object/")
    assert letter["console_url"].endswith(version)
    assert (rig.row(event).state, rig.row(event).reason) == ("dead", "rejected")


@pytest.mark.parametrize("key", ["claims/it's; $(x) | y.zip", "claims/two\nlines.zip"])
def test_each_command_of_a_remedy_is_a_line_that_can_be_pasted(rig, key):
    event = rig.put(key=key)
    rig.deliver(raising(Reject("bad")), event)
    lines = rig.letters()[0]["remedy"].split("\n")
    script = "\n".join(line for line in lines if line.startswith("claimcheck "))
    echo = """claimcheck() { printf '%s\\0' "$2" "$3"; }\n"""
    words = subprocess.run(["bash", "-c", echo + script], capture_output=True, check=True).stdout
    uri = rig.check(event).uri
    assert words.decode().split("\0") == ["discard", uri, "redrive", uri, ""]


@pytest.mark.parametrize("why", ["", "x" * 2_000_000], ids=["empty", "huge"])
def test_any_rejection_makes_a_valid_letter(rig, why):
    rig.deliver(raising(Reject(why)), rig.put())
    assert 0 < len(rig.letters()[0]["detail"]) <= 1000


@pytest.mark.parametrize(
    ("result", "cause"),
    [({1, 2}, "not JSON"), (float("nan"), "not JSON"), (b"x", "not JSON"), ("x" * 70_000, "large")],
    ids=["set", "nan", "bytes", "large"],
)
def test_a_result_that_cannot_be_stored_is_rejected_at_once(rig, result, cause):
    assert rig.deliver(consumer(lambda claim: result), rig.put())
    (letter,) = rig.letters()
    assert letter["reason"] == "rejected"
    assert cause in letter["detail"]


def test_retries_back_off_then_are_exhausted_then_a_redrive_starts_afresh(rig):
    handler, event = raising(ValueError()), rig.put()
    for _ in range(9):
        assert not rig.deliver(handler, event)
        rig.end_lease(event)
    floors = [15, 30, 60, 120, 240, 480, 900, 900, 900]
    assert all(low <= wait <= low * 1.2 + 1 for low, wait in zip(floors, rig.waits, strict=True))
    assert rig.deliver(handler, event)
    assert (handler.runs, rig.row(event).attempts) == (10, 10)
    assert rig.reasons() == ["retries_exhausted"]
    assert rig.deliver(handler, event)  # a duplicate is no redrive
    assert (handler.runs, rig.row(event).state) == (10, "dead")
    assert not rig.redrive(handler)
    assert (rig.row(event).state, rig.row(event).attempts) == ("retrying", 1)


def test_duplicates_wait_for_a_retry_and_spend_no_attempts(rig):
    handler, event = raising(ValueError()), rig.put()
    assert [rig.deliver(handler, event) for _ in range(12)] == [False] * 12
    assert handler.runs == 1


def crash(rig, event):
    with pytest.raises(Killed):
        rig.deliver(raising(Killed()), event)
    rig.end_lease(event)


def test_crashed_after_three_leases_with_no_outcome(rig, reader):
    event = rig.put()
    for _ in range(3):
        crash(rig, event)
    assert rig.deliver(reader, event)
    assert (rig.reasons(), reader.seen, rig.row(event).attempts) == (["crashed"], [], 3)


def test_any_outcome_resets_the_crash_count(rig, reader):
    event = rig.put()
    for _ in range(2):
        crash(rig, event)
        crash(rig, event)
        rig.deliver(raising(ValueError()), event)
        rig.end_lease(event)
    rig.deliver(reader, event)
    assert rig.row(event).state == "done"


def test_a_live_lease_sends_others_away_until_ten_seconds_past_its_deadline(rig, reader):
    event = rig.put()
    with pytest.raises(Killed):
        rig.deliver(raising(Killed()), event, seconds=600)
    assert not rig.deliver(reader, event)
    assert reader.seen == []
    assert 600 < rig.waits[0] <= 610


def test_a_lease_whose_reply_was_lost_is_still_ours(rig, reader):
    def twice(call, parameters):
        call()
        return call()

    event = rig.put()
    rig.intercepts["UpdateItem"] = twice
    assert rig.deliver(reader, event)
    assert (rig.row(event).state, rig.row(event).attempts) == ("done", 1)


def test_a_lease_whose_every_reply_was_lost_is_no_crash(rig, reader):
    def lose_the_reply(call, parameters):
        reply = call()
        if ":new_lease_token" in parameters["ExpressionAttributeValues"]:
            raise aws_error("InternalServerError")
        return reply

    event = rig.put()
    rig.intercepts["UpdateItem"] = lose_the_reply
    for _ in range(4):
        assert not rig.deliver(reader, event)
        rig.end_lease(event)
    rig.intercepts.clear()
    assert rig.deliver(reader, event)
    assert (rig.row(event).state, rig.row(event).attempts, rig.letters()) == ("done", 1, [])


def test_an_outcome_is_retried_harder_than_the_client_would(rig):
    errors = [None, "InternalServerError", "ThrottlingException", None]

    def flaky(call, parameters):
        if code := errors.pop(0):
            raise aws_error(code)
        return call()

    rig.intercepts["UpdateItem"] = flaky
    rig.configure(timeout_seconds=600)
    assert rig.deliver(consumer(lambda claim: "late"), rig.put(), seconds=100)
    assert (errors, rig.pauses) == ([], [0.2, 0.5])


def test_without_its_ledger_a_check_backs_off_by_its_receives(rig, reader):
    rig.fail("UpdateItem")
    assert not rig.deliver(reader, rig.put(), receives=4)
    assert 120 <= rig.waits[0] <= 145
    assert reader.seen == []


def test_a_letter_that_cannot_be_sent_is_not_acknowledged_or_mistaken_for_a_crash(rig):
    handler, event = raising(Reject("bad")), rig.put()
    rig.fail("SendMessage")
    for _ in range(5):
        assert not rig.deliver(handler, event, seconds=5)
        rig.end_lease(event)
    rig.intercepts.clear()
    assert rig.deliver(handler, event)
    assert rig.reasons() == ["rejected"]


def test_a_tag_read_just_before_an_operators_fix_is_not_acted_on(rig, reader):
    event = rig.put(tags="claim-type=auto")
    rig.restart(event, events.Cause.TAG)
    stale = [{"TagSet": [{"Key": "claim-type", "Value": "home"}]}]
    rig.intercepts["GetObjectTagging"] = lambda call, _: stale.pop() if stale else call()
    rig.deliver(reader, event)
    assert rig.row(event).state == "done"


@pytest.mark.parametrize(
    "fail",
    [
        lambda: int(MARKER),
        lambda: sys.exit(MARKER),
        lambda: {}["SECRET-7731"],
        lambda: (_ for _ in ()).throw(ExceptionGroup(MARKER, [OSError(MARKER)])),
    ],
)
def test_an_exceptions_text_reaches_no_log_letter_or_row(rig, capsys, fail):
    rig.configure(max_attempts=1)
    event = rig.put(MARKER.encode())
    rig.deliver(consumer(lambda claim: fail()), event)
    (letter,) = rig.letters()
    assert "test_failures.py" in letter["detail"]
    assert MARKER not in f"{capsys.readouterr()} {letter} {rig.row(event)}"


def test_an_aws_errors_code_is_reported(rig, reader):
    rig.configure(max_attempts=1)
    rig.fail("GetObject", "AccessDenied")
    rig.deliver(reader, rig.put())
    assert "ClientError (AccessDenied on GetObject)" in rig.letters()[0]["detail"]


@pytest.mark.parametrize("timeout", [3, 10, 29, 30, 60, 300, 900])
def test_a_call_that_hangs_leaves_time_to_record_it(timeout):
    config = fitted_config(timeout, longest_read=60)
    tries = config.retries["total_max_attempts"]
    pauses = sum(2**retry for retry in range(tries - 1))
    assert tries * (config.connect_timeout + config.read_timeout) + pauses <= timeout / 2


@pytest.mark.parametrize("collecting", [True, False])
def test_making_clients_leaves_the_collector_as_it_was(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        Clients.for_function(60)
        assert gc.isenabled() is collecting
    finally:
        gc.enable()


def test_a_death_that_was_refused_is_not_recorded_if_the_lease_then_comes_back(rig):
    apply, refusals = Ledger.apply, [Refused.NO_LEASE]

    def lapsed_once(ledger, row, event):
        refuses = refusals and isinstance(event, events.Doom)
        return Applied(row, refusals.pop()) if refuses else apply(ledger, row, event)

    with mock.patch.object(Ledger, "apply", lapsed_once):
        assert not rig.deliver(raising(Reject("bad")), event := rig.put())
    assert (rig.row(event).state, rig.letters()) == ("running", [])
