"""The operator's side, where it takes a fault or a size that the emulator cannot stage."""

import json
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from claimcheck import ClaimCheckError, Reject, consumer
from claimcheck.client import Stage
from claimcheck.ledger import events
from claimcheck.ledger.row import Row
from claimcheck.model.checks import NO_VERSION
from claimcheck.ops import dlq, scan, smoke
from claimcheck.stage.queues import in_batches
from claimcheck.stage.status import status, wait_for
from claimcheck.testing import run
from tests.support.sweeps import swept_by_the_handler


def test_a_letter_stays_when_its_entry_fails_in_a_batch(rig, deployment, reader, monkeypatch):
    rig.deliver(reader, rig.put(tags="claim-type=atuo"))
    refused = {"Failed": [{"Id": "0", "Code": "InternalError"}]}
    monkeypatch.setattr(deployment.client("sqs"), "send_message_batch", lambda **_: refused)
    with (
        pytest.raises(ClaimCheckError, match="InternalError"),
        dlq.select(deployment, deployment.consumers[0], dlq.Selection(), print) as selected,
    ):
        selected.redrive(10, print)
    assert rig.reasons() == ["unknown_type"]


def test_messages_with_large_attributes_are_not_sent_in_one_batch():
    attributes = {"claimcheck_attributes": {"DataType": "String", "StringValue": "a" * 200_000}}
    send = mock.Mock(return_value={})
    in_batches(send, "queue", [{"MessageBody": "short", "MessageAttributes": attributes}] * 10)
    assert [len(call.kwargs["Entries"]) for call in send.call_args_list] == [1] * 10


def test_waiting_for_an_intakes_message_follows_it_to_its_version(rig, monkeypatch):
    rig.configure(intake={"buckets": [], "type": "auto"})
    rig.publish()
    rig.ledger.apply(Row("claims/reader/m", NO_VERSION), events.Owe())
    stored = []
    clock = SimpleNamespace(
        time=time.time,
        monotonic=time.monotonic,
        sleep=lambda seconds: stored.append(rig.check(rig.put(key="claims/reader/m"))),
    )
    monkeypatch.setattr("claimcheck.stage.status.time", clock)
    found = Stage("test", name="app").wait("claims/reader/m")
    assert [each.version_id for each in found] == [stored[0].version_id]


def test_a_dry_run_leaves_out_what_a_redrive_would_leave_alone(rig, reader):
    for key in ("claims/a.zip", "claims/web/b.zip"):
        rig.deliver(reader, rig.put(key=key, tags="claim-type=atuo"))
    rig.configure(prefix="claims/web/")
    rig.publish()
    for flags in (["--dry-run"], []):
        ran = rig.cli("dlq", "redrive", "--json", *flags, expect=1)
        assert [each["key"] for each in ran.items] == ["claims/web/b.zip"]
        assert "Left claims/a.zip alone" in ran.err
    assert rig.cli("dlq", "redrive", expect=1).out == ""


def test_keys_that_dynamodb_skips_are_asked_for_again(rig, reader, monkeypatch):
    event, real = rig.put(), rig.dynamodb.batch_get_item
    rig.deliver(reader, event)
    replies = [real, lambda RequestItems: {"Responses": {}, "UnprocessedKeys": RequestItems}]
    monkeypatch.setattr(rig.dynamodb, "batch_get_item", lambda **request: replies.pop()(**request))
    assert rig.row(event).state == "done"


def test_reopening_keeps_a_live_leases_end_but_not_a_backoff(rig):
    running, waiting = rig.put(), rig.put()
    rig.apply(running, events.Lease("token", time.time() + 500))
    rig.deliver(consumer(lambda claim: 1 / 0), waiting)
    for event in (running, running, waiting):
        assert rig.restart(event, events.Cause.TAG)
    assert (
        rig.row(running).held_until(rig.config)
        > time.time()
        > rig.row(waiting).held_until(rig.config)
    )
    assert not rig.apply(running, events.Succeed("token"))


def test_the_current_version_is_the_newest_not_the_last_finished(rig, deployment, reader):
    old, new = rig.put(), rig.put()
    rig.put(key="claims/a.zip.bak")
    rig.deliver(reader, old)
    assert [(x.version_id, x.latest, x.state) for x in status(deployment, "a")] == [
        (rig.check(new).version_id, True, "pending"),
        (rig.check(old).version_id, False, "done"),
    ]


def test_a_file_copied_under_claims_is_found_by_its_name(rig, deployment):
    rig.put(key="claims/dent.jpg")
    for name in ("dent.jpg", "dent"):
        assert [each.key for each in status(deployment, name)] == ["claims/dent.jpg"]
    with pytest.raises(ClaimCheckError, match=r"for 'den', 'claims/den', 'claims/den\.\*'"):
        status(deployment, "den")


def test_waiting_says_once_that_a_handler_is_failing(rig, deployment, monkeypatch):
    event, told, pauses = rig.put(), [], []
    clock = SimpleNamespace(time=time.time, monotonic=lambda: sum(pauses), sleep=pauses.append)
    monkeypatch.setattr("claimcheck.stage.status.time", clock)
    rig.deliver(consumer(lambda claim: 1 / 0), event)
    check = rig.check(event)
    (found,) = wait_for(deployment, [(check.key, check.version_id)], 1, told.append)
    assert (found.state, len(pauses) > 1) == ("retrying", True)
    assert told == [f"reader will try claims/a.zip again: {found.detail}"]
    assert "ZeroDivisionError" in found.detail


def test_the_sweep_counts_unfinished_versions_and_not_folder_markers(
    rig, deployment, reader, capsys
):
    rig.deliver(reader, rig.put())
    rig.put(key="lost")
    rig.put(key="folder/")
    assert swept_by_the_handler() == {"unfinished": {}}
    assert swept_by_the_handler(older_than=0)["repaired"] == {"reader": 1}
    assert swept_by_the_handler(older_than=0) == {"unfinished": {"reader": 1}}
    metric = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (metric["Unfinished"], metric["service"]) == ([1], "app-test-sweep")


def test_a_sweep_reports_only_once_its_last_round_has_ended(rig, deployment, capsys):
    rig.put()
    assert swept_by_the_handler(seconds=5, older_than=0)["repaired"] == {"reader": 1}
    assert capsys.readouterr().out.count('"Unfinished":') == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("summaries", "passed"),
    [(["Successfully executed action"], True), (["Failed to execute action"], False), ([], False)],
)
def test_smoke_judges_the_alarm_by_its_action_history(deployment, monkeypatch, summaries, passed):
    history = {"AlarmHistoryItems": [{"HistorySummary": each} for each in summaries]}
    cloudwatch = mock.Mock(**{"describe_alarm_history.return_value": history})
    deployment._clients["cloudwatch"] = cloudwatch
    monkeypatch.setattr(smoke, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    *_, point = smoke.Smoke(deployment, "auto", 0, print).points(alarm=True, purged=False)
    assert (point.point, point.passed) == ("an alarm reaches its topic", passed)
    states = [call.kwargs["StateValue"] for call in cloudwatch.set_alarm_state.call_args_list]
    assert states == ["ALARM", "OK"]


def test_the_testing_helper_gives_results_outputs_and_rejections():
    @consumer
    def handler(claim):
        claim.write_output("upper.txt", claim.open().read().upper())
        return (claim.type, claim.size) if claim.type else {claim.size}

    handled = run(handler, b"abc", "home")
    assert (handled.result, handled.outputs) == (["home", 3], {"upper.txt": b"ABC"})
    with pytest.raises(Reject, match="not JSON"):
        run(handler, b"abc")


def test_discarding_a_stale_letter_does_not_cancel_a_run(rig):
    shown = rig.row(event := rig.put())
    rig.apply(event, events.Lease("token", time.time() + 500))
    assert not rig.apply(event, events.Discard("rejected", shown))
    assert rig.apply(event, events.Succeed("token"))


class SlowQueue:
    """Deals one letter a call, oldest first, and each call takes a tenth of a second."""

    def __init__(self, letters, hidden=0):
        self.now, self.total = 0, letters + hidden
        self.visible_at = dict.fromkeys(map(str, range(letters)), 0)

    def get_queue_attributes(self, AttributeNames, **_):
        return {"Attributes": dict(zip(AttributeNames, (self.total, 0, 0), strict=True))}

    def receive_message(self, VisibilityTimeout, **_):
        self.now += 0.1
        for id in (id for id, at in self.visible_at.items() if at <= self.now):
            self.visible_at[id] = self.now + VisibilityTimeout
            letter = {"MessageId": id, "ReceiptHandle": id, "Body": ""}
            return {"Messages": [letter | {"Attributes": {"SentTimestamp": "0"}}]}
        return {}

    def change_message_visibility_batch(self, Entries, **_):
        self.now += 0.1
        self.visible_at |= {x["ReceiptHandle"]: self.now + x["VisibilityTimeout"] for x in Entries}
        return {}


@pytest.mark.parametrize("letters", [400, pytest.param(1000, marks=pytest.mark.scale)])
@pytest.mark.parametrize("hidden", [0, 5])
def test_a_slow_scan_sees_every_letter_or_says_that_it_did_not(rig, monkeypatch, hidden, letters):
    queue = SlowQueue(letters, hidden)
    clock = SimpleNamespace(time=time.time, monotonic=lambda: queue.now, sleep=lambda _: None)
    monkeypatch.setattr(scan, "time", clock)
    with scan.scan(queue, rig.config, print) as scanned:
        assert (len(scanned.letters), scanned.complete) == (letters, not hidden)
    assert max(queue.visible_at.values()) <= queue.now


def test_dev_asks_before_it_touches_a_stage_that_is_not_local(rig, deployment):
    ran = rig.cli("dev", "reader", "--code=functions/archive", stdin="n\n", expect=1)
    assert all(x in ran.err for x in ("is not local", "Nothing was changed"))
