"""With nobody watching: what is kept, what is repaired, and that only commits are served."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from claimcheck import ClaimCheckError, Reject, consumer
from claimcheck.ops import dlq, scan
from claimcheck.stage.queues import depth, set_polling
from claimcheck.sweep import rounds
from tests.library.test_failures import Killed, raising
from tests.support.chain import Chain
from tests.support.rig import aws_error
from tests.support.sweeps import swept_by_the_handler

DAY = 86_400
STORAGE = {"retention_days": 30, "unfinished_days": 365}


@pytest.fixture(autouse=True)
def calendar(rig, account, deployment, monkeypatch):
    """Moves the clock of the library and of the stand-ins on by some days."""
    ahead = [0]
    clock = SimpleNamespace(**vars(time) | {"time": lambda: time.time() + ahead[0]})
    for name, module in list(sys.modules.items()):
        if name.startswith("claimcheck.") and vars(module).get("time") is time:
            monkeypatch.setattr(module, "time", clock)
    account.s3._clock = account.sqs._clock = account.ssm._clock = clock.time
    account.dynamodb.made_at["ledger"] = time.time() - 2
    rig.configure(versions="ordered", **STORAGE)
    rig.publish(**STORAGE)

    def on(days):
        ahead[0] += days * DAY

    return on


def swept(**event):
    return swept_by_the_handler(**event)


def kept(rig):
    return len(rig.s3.list_object_versions(Bucket="payloads").get("Versions", []))


def hide(rig, key="claims/a.zip"):
    """What the 30-day rule does."""
    rig.s3.delete_object(Bucket="payloads", Key=key)


def status(rig, name="a"):
    return rig.cli("status", name, "--json", expect=None).items


def queued(rig):
    return depth(rig.sqs, rig.config.queue_url).total


def test_a_finished_payload_goes_on_the_day_that_the_rule_would_have_taken_it(
    rig, reader, calendar
):
    rig.deliver(reader, event := rig.put())
    done = rig.row(event)
    assert done.expires_at - done.updated_at == pytest.approx((60 + 365) * DAY, abs=2)
    calendar(30), hide(rig), calendar(19)
    assert ("deleted" in swept(), kept(rig)) == (False, 1)
    calendar(1)
    assert (swept()["deleted"], kept(rig)) == (1, 0)
    assert rig.row(event).expires_at == done.updated_at + 60 * DAY


def test_a_dead_payload_and_its_row_stay_until_it_is_discarded(rig, calendar):
    rig.deliver(raising(Reject("bad")), event := rig.put())
    hide(rig), calendar(200), swept()
    assert (kept(rig), rig.row(event).expires_at) == (1, None)
    rig.cli("dlq", "discard", "a", "--yes")
    assert (swept()["deleted"], kept(rig)) == (1, 0)


def test_a_row_holds_its_payload_after_the_prefix_is_narrowed(rig, calendar):
    rig.deliver(raising(OSError()), rig.put())
    rig.configure(prefix="other/"), rig.publish(**STORAGE)
    hide(rig), calendar(100)
    assert (swept(), kept(rig), queued(rig)) == ({"unfinished": {"reader": 1}}, 1, 0)


def test_the_newest_done_version_stays_while_an_older_one_is_held(rig, reader, calendar):
    rig.deliver(raising(Reject("bad")), rig.put(b"1"))
    for body in (b"2", b"3"):
        rig.deliver(reader, rig.put(body))
    hide(rig), calendar(100), swept()
    assert [x["payload_readable"] for x in status(rig)] == [True, True]  # the second has gone
    rig.cli("dlq", "redrive", "--obsolete"), rig.drain(reader)
    assert reader.seen[-2:] == [b"1", b"3"]


def test_a_lost_event_is_sent_again_and_is_unfinished_only_if_that_fails(rig, reader, calendar):
    event = rig.put()
    assert (swept(), queued(rig)) == ({"unfinished": {}}, 0)
    calendar(1)
    assert swept() == {"unfinished": {}, "repaired": {"reader": 1}}
    rig.take(), calendar(1)
    assert swept() == {"unfinished": {"reader": 1}}
    rig.drain(reader)
    assert (rig.row(event).state, swept()) == ("done", {"unfinished": {}})


@pytest.mark.parametrize("why", ["paused", "behind"])
def test_work_that_is_held_back_stays_on_record_after_its_payload_has_gone(
    rig, calendar, monkeypatch, why
):
    monkeypatch.setattr(rounds, "is_paused", lambda *_: why == "paused")
    monkeypatch.setattr(rounds, "MAX_BACKLOG", -1 if why == "behind" else 1000)
    event = rig.put()
    hide(rig), calendar(100)
    assert (swept(), kept(rig), queued(rig)) == ({"unfinished": {"reader": 1}}, 1, 0)
    rig.s3.delete_object(**rig.check(event).address)
    assert swept() == {"unfinished": {"reader": 1}}
    (item,) = status(rig, "a.zip")
    assert (item["reason"], "replay" in item["next_step"]) == ("unfinished", False)
    rig.cli(
        "dlq", "discard", "a.zip", f"--version-id={item['version_id']}", "--consumer=reader", "-y"
    )
    assert swept() == {"unfinished": {}}


def test_a_wider_prefix_is_reported_and_never_run_or_held(rig, calendar):
    rig.configure(prefix="other/"), rig.publish(**STORAGE)
    rig.put(), calendar(1)
    rig.configure(prefix=""), rig.publish(**STORAGE), calendar(1)
    assert (swept(), queued(rig)) == ({"unfinished": {"reader": 1}}, 0)
    hide(rig), calendar(21)
    assert swept()["deleted"] == 1


def test_a_letter_is_renewed_with_its_first_date_and_a_stale_one_is_dropped(
    rig, account, reader, calendar
):
    rig.deliver(raising(Reject("bad")), event := rig.put())
    (before,) = rig.cli("dlq", "list", "--json", expect=1).items
    calendar(10), swept()
    (message,) = account.sqs.queues[rig.config.dlq_url].values()
    assert message.sent_at > time.time() + 9 * DAY
    (after,) = rig.cli("dlq", "list", "--json", expect=1).items
    assert [after[x] for x in ("sent_at", "reason", "detail")] == [
        before["sent_at"],
        "rejected",
        "bad",
    ]
    rig.deliver(reader, event, attributes={"reason": {}})
    swept()
    assert rig.letters() == []


def test_a_sweep_that_looks_at_less_does_not_clear_the_alarm(rig, capsys):
    swept(older_than=30 * DAY)
    assert "Unfinished" not in capsys.readouterr().out
    swept()
    assert "Unfinished" in capsys.readouterr().out


def test_in_an_existing_bucket_it_lists_only_what_is_covered_and_deletes_nothing(
    rig, account, reader, calendar, monkeypatch
):
    rig.configure(prefix="claims/", ledger_ttl_days=None), rig.publish(noncurrent_days=None)
    rig.deliver(reader, rig.put()), hide(rig), calendar(500)
    asked, real = [], account.s3.list_object_versions
    monkeypatch.setattr(
        account.s3, "list_object_versions", lambda **x: asked.append(x.get("Prefix")) or real(**x)
    )
    assert (swept(), asked) == ({"unfinished": {}}, ["claims/"])


def test_the_sweep_reads_no_result(rig, reader, deployment):
    rig.deliver(reader, event := rig.put())
    lean = type(deployment)("app", "test", deployment.session, results=False)
    row = lean.consumer("reader").ledger.row(rig.check(event))
    assert (row.state, row.result, row.outputs) == ("done", None, None)


@pytest.mark.parametrize("building", [False, True])
def test_the_dead_are_listed_from_the_index_or_while_it_is_built(
    rig, account, reader, monkeypatch, building
):
    rig.deliver(reader, rig.put(key="claims/fine.zip"))
    rig.deliver(raising(Reject("bad")), rig.put())
    real = account.dynamodb.query

    def query(**request):
        if "IndexName" in request:
            raise aws_error("ValidationException")
        return real(**request)

    monkeypatch.setattr(account.dynamodb, *(("query", query) if building else ("scan", None)))
    assert [x["key"] for x in rig.cli("list", "--state=dead", "--json").items] == ["claims/a.zip"]


def writing(*names, then=None):
    @consumer
    def handler(claim):
        for name in names:
            claim.write_output(name, f"{name} of run {claim.run}")
        if then:
            raise then
        return claim.run

    return handler


def output(rig, *flags, expect=0):
    ran = rig.cli("get", "a", "--consumer=reader", "-o", "-", *flags, expect=expect)
    return ran.err if expect else ran


def saved(rig, folder, *flags):
    ran = rig.cli("get", "a", "--consumer=reader", "-o", folder / "out", "--json", *flags)
    return (folder / "out").read_text(), ran.json["committed"]


def test_a_dead_claims_output_is_never_served_even_after_its_payload_has_gone(rig, calendar):
    rig.deliver(writing("out", then=Reject("half way")), event := rig.put())
    assert "that it committed" in output(rig, expect=1)
    rig.cli("dlq", "discard", "a", "-y"), hide(rig), calendar(21), swept()
    assert (kept(rig), rig.row(event).expires_at) == (0, None)
    assert "that it committed" in output(rig, expect=1)


def test_only_the_last_commits_own_outputs_are_served(rig, tmp_path):
    rig.deliver(writing("out", "earlier"), event := rig.put())
    rig.cli("replay", "a", "--consumer=reader"), rig.drain(writing("out"))
    (key,) = (
        x["Key"]
        for x in rig.s3.list_objects_v2(Bucket="outputs")["Contents"]
        if x["Key"].endswith("/out")
    )
    rig.s3.put_object(Bucket="outputs", Key=key, Body=b"late")
    assert saved(rig, tmp_path) == ("out of run 2", True)
    assert "pick an output" in output(rig, "--output-name=earlier", expect=2)
    check = rig.check(event)
    identity = {"key": {"S": check.key}, "version_id": {"S": check.version_id}}
    rig.dynamodb.delete_item(TableName="ledger", Key=identity)
    assert saved(rig, tmp_path, "--output-name=out") == ("late", None)


def test_a_failed_replay_leaves_the_commit(rig, tmp_path):
    rig.deliver(writing("out"), rig.put())
    rig.cli("replay", "a", "--consumer=reader")
    rig.drain(writing("out", then=Reject("a new bug")))
    (item,) = status(rig)
    assert (item["state"], item["result"]) == ("dead", 1)
    assert saved(rig, tmp_path) == ("out of run 1", True)


def test_every_step_after_a_dead_replay_shows_that_it_waits(rig):
    chain = Chain(rig, first=[], second=["first"], third=["second"])
    chain.upload(), chain.flow()
    rig.cli("replay", "a", "--consumer=first")
    assert [x["settled"] for x in chain.statuses().values() if x["consumer"] == "third"] == [False]
    chain.handlers["first"] = raising(Reject("a new bug"))
    chain.flow()
    shown = chain.statuses()
    assert [(shown[x]["state"], shown[x]["waiting_for"]) for x in ("second", "third")] == [
        ("waiting", ["first"])
    ] * 2


def test_an_upstream_with_a_new_ledger_makes_the_next_step_run_again(rig, account):
    chain = Chain(rig, first=[], second=["first"])
    event = chain.upload()
    chain.flow()
    rig.store(event, basis='{"first": 1, "first@": 5}')
    account.dynamodb.tables["ledger-first"].clear()
    chain.deliver("first", event)
    assert chain.statuses()["second"]["behind"]
    chain.flow()
    assert chain.statuses()["second"]["result"] == "second2(first2())"


def test_a_basis_that_was_stored_as_counts_runs_nothing_again(rig):
    chain = Chain(rig, first=[], second=["first"])
    event = chain.upload()
    chain.flow()
    rig.store(event, basis='{"first": 1}')
    chain.deliver("first", event), chain.flow()
    assert chain.runs == {"first": 1, "second": 1}


def test_a_worker_that_lost_its_lease_tells_nobody_of_a_death(rig, reader):
    chain = Chain(rig, only=[])
    event = rig.put()

    @consumer
    def frozen(claim):
        rig.end_lease(event)
        assert rig.deliver(reader, event)
        raise Reject("too late")

    assert not chain.deliver("only", event, frozen)
    assert ([x["detail-type"] for x in chain.events], rig.letters()) == (["Claim Done"], [])


def test_a_404_on_a_head_is_retried_unless_the_version_has_gone(rig):
    handler = consumer(lambda claim: claim.metadata)
    rig.fail("HeadObject", "404", times=1)
    event = rig.put()
    assert not rig.deliver(handler, event)
    rig.end_lease(event)

    @consumer
    def deleting(claim):
        rig.s3.delete_object(**rig.check(event).address)
        return claim.metadata

    assert (rig.deliver(deleting, event), rig.reasons()) == (True, ["payload_missing"])


def test_status_counts_the_attempts_of_a_handler_that_times_out(rig):
    event = rig.put()
    for _ in range(2):
        rig.intercepts["GetObject"] = raising_in_call
        with pytest.raises(Killed):
            rig.deliver(consumer(lambda claim: claim.verify()), event)
        rig.end_lease(event)
    (item,) = status(rig)
    assert (item["attempts"], "timed out" in item["next_step"]) == (2, True)


def raising_in_call(call, parameters):
    raise Killed


@pytest.mark.slow
def test_two_redrives_at_once_take_turns(rig, account, deployment, monkeypatch):
    for number in range(200):
        body = json.dumps(rig.put(key=f"claims/{number}"))
        rig.sqs.send_message(QueueUrl=rig.config.dlq_url, MessageBody=body)
    real = scan.Scan._receive
    monkeypatch.setattr(scan.Scan, "_receive", lambda self: time.sleep(0.01) or real(self))
    said, reader = [], deployment.consumer("reader")
    deployment.client("sqs"), deployment.client("s3")

    def redrive(_):
        with dlq.select(deployment, reader, dlq.Selection(), said.append) as selected:
            selected.redrive(10_000, lambda count: None)
            return selected.scanned.complete

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(redrive, range(2))) == [True, True]
    assert said, "the two never met"
    assert (queued(rig), depth(rig.sqs, rig.config.dlq_url).total) == (200, 0)


@pytest.mark.parametrize(("confirmed", "pending", "says"), [(0, 0, "alarm_email"), (0, 1, "link")])
def test_info_says_when_the_alarms_reach_nobody(rig, account, confirmed, pending, says):
    counts = {"SubscriptionsConfirmed": str(confirmed), "SubscriptionsPending": str(pending)}
    account.sns = SimpleNamespace(get_topic_attributes=lambda TopicArn: {"Attributes": counts})
    rig.operations["alarm_topic"] = "arn:aws:sns:us-east-1:123456789012:alarms"
    rig.publish()
    assert says in rig.cli("info").out
    counts["SubscriptionsConfirmed"] = "1"
    assert rig.cli("info", "--json").json["alarm_problem"] is None


def test_an_intake_cannot_be_paused_since_its_messages_would_expire(rig, deployment):
    intake = replace(deployment.consumer("reader"), poller="poller")
    intake = replace(intake, config=replace(intake.config, intake={"buckets": [], "type": "auto"}))
    with pytest.raises(ClaimCheckError, match="only copy"):
        set_polling(deployment, intake, enabled=False)


def test_a_held_version_never_becomes_the_latest_of_an_unordered_consumer(rig, reader, calendar):
    rig.configure(versions="unordered"), rig.publish(**STORAGE)
    rig.deliver(raising(Reject("bad")), rig.put(b"1"))
    rig.deliver(reader, rig.put(b"2"))
    hide(rig), calendar(100), swept()
    assert kept(rig) == 2


def test_a_step_that_is_added_later_is_woken_for_a_version_from_before_it(rig, calendar):
    older, newer = rig.put(b"1"), rig.put(b"2")
    calendar(1)
    chain = Chain(rig, first=[], second=["first"])
    for event in (older, newer):
        chain.deliver("first", event)
    of_older, of_newer = (x | {"time": "2100-01-01T00:00:00Z"} for x in chain.events)
    assert not chain.deliver("second", of_older, raising(OSError()))
    assert chain.deliver("second", of_newer)
    rig.end_lease(older), chain.deliver("second", of_older), rig.drain(chain.handlers["second"])
    assert rig.row(newer).state == "done"


@pytest.mark.slow
def test_a_dlq_that_is_too_large_for_one_pass_is_renewed_whole(rig, account, calendar, monkeypatch):
    for number in range(25):
        rig.deliver(raising(Reject("bad")), rig.put(key=f"claims/{number}"))
    calendar(10)
    real = scan.Scan.batches

    def out_of_time(self, seconds):
        self.complete = False
        yield next(real(self, seconds))

    monkeypatch.setattr(scan.Scan, "batches", out_of_time)
    swept()
    dates = [each.sent_at for each in account.sqs.queues[rig.config.dlq_url].values()]
    assert (len(dates), min(dates) > time.time() + 9 * DAY) == (25, True)
