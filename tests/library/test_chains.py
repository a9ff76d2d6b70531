"""Steps that run on each other's output, and the events that link them."""

import json
import subprocess
import sys

import pytest

from claimcheck import Reject, Skip, consumer
from claimcheck.ledger.events import Cause, Lease, Restart
from claimcheck.ledger.row import Input
from claimcheck.model.names import output_key
from claimcheck.testing import Handled, Stage, run
from tests.library.test_failures import Killed, raising
from tests.support import released
from tests.support.chain import Chain
from tests.support.docs import write_block
from tests.support.sweeps import swept_by_the_handler

REFUSED = {"FailedEntryCount": 1, "Entries": [{"ErrorCode": "InternalFailure"}]}


@pytest.fixture
def diamond(rig, monkeypatch):
    monkeypatch.setenv("CLAIMCHECK_NAME", "app")
    monkeypatch.setenv("CLAIMCHECK_STAGE", "test")
    return Chain(rig, a=[], b=[], c=["a", "b"], d=["c"])


@pytest.fixture
def pair(rig):
    return Chain(rig, a=[], b=["a"])


def swept():
    return swept_by_the_handler(older_than=0)["unfinished"]


def test_a_replay_flows_down_the_chain_and_repeats_run_nothing(rig, diamond):
    diamond.upload()
    diamond.flow()
    assert diamond.statuses()["d"]["result"] == "d1(c1(a1(),b1()))"
    assert "these run again, unless discarded: c, d." in rig.cli("replay", "a", "--consumer=a").out
    diamond.flow()
    diamond.unread += diamond.events
    diamond.flow()
    assert diamond.statuses()["d"]["result"] == "d2(c2(a2(),b1()))"
    commits = {name: each["commits"] for name, each in diamond.statuses().items()}
    assert commits == diamond.runs == {"a": 2, "b": 1, "c": 2, "d": 2}


@pytest.mark.variations
@pytest.mark.parametrize("before", [[], ["extract"]])
@pytest.mark.parametrize("scan_is_new", [False, True])
def test_a_finished_step_does_not_run_again_when_it_gains_an_upstream(before, scan_is_new):
    stage, counting = Stage(), consumer(lambda claim: claim.run)
    for name in ("extract", "scan")[: 2 - scan_is_new]:
        stage.add_consumer(name, counting)
    stage.add_consumer("pay", counting, after=before)
    stage.wait(stage.upload(b"", id="a"))
    if scan_is_new:
        stage.add_consumer("scan", counting)
    stage.redeploy("pay", after=[*before, "scan"])
    assert stage.status("a")[1].state == "done"
    stage.replay("a", consumer="scan")
    stage.settle(seconds=2 * 86_400)
    assert [(x.consumer, x.state, x.result) for x in stage.status("a")][1] == ("pay", "done", 1)


def test_a_step_that_is_behind_waits_for_an_upstream_that_it_has_gained():
    stage, counting = Stage(), consumer(lambda claim: claim.run)
    stage.add_consumer("extract", counting)
    stage.add_consumer("pay", counting, after=["extract"])
    stage.wait(stage.upload(b"", id="a"))
    stage.add_consumer("scan", counting)
    stage.redeploy("pay", after=["extract", "scan"])
    stage.replay("a", consumer="extract")
    stage.settle()
    assert stage.status("a")[1].waiting_for == ("scan",)
    stage.replay("a", consumer="scan")
    assert stage.wait("a")[1].result == 2


@pytest.mark.parametrize("announcement_is_lost", [False, True])
def test_a_step_that_skipped_sees_its_upstreams_corrected_result(announcement_is_lost):
    @consumer
    def flag(claim):
        if (total := claim.upstream["extract"].result) < 1000:
            raise Skip("too small")
        return total

    stage = Stage()
    stage.add_consumer("extract", consumer(lambda claim: 100**claim.run))
    stage.add_consumer("flag", flag, after=["extract"])
    stage.add_consumer("tell", consumer(lambda claim: "told"), after=["flag"])
    assert stage.wait(stage.upload(b"", id="a"))[1].state == "skipped"
    if announcement_is_lost:
        del stage._bus.rules[0]
    stage.replay("a", consumer="extract")
    stage.settle(seconds=2 * 86_400)
    assert [x.result for x in stage.status("a")] == [10_000, 10_000, "told"]


def test_inputs_that_were_read_too_early_get_no_lease(rig):
    event = rig.put()
    assert rig.apply(event, Restart(Cause.NEW_INPUTS, rig.row(event), {"a": Input(2)}))
    assert not rig.apply(event, Lease("token", 2**32, {"a": Input(1)}))
    assert rig.apply(event, Lease("token", 2**32, {"a": Input(2)}))


def test_a_join_writes_nothing_until_all_its_upstreams_are_done(rig, diamond):
    diamond.deliver("a", rig.put())
    assert diamond.deliver("c", diamond.events[0])
    assert set(rig.calls) == {"BatchGetItem", "GetObjectTagging"}


def test_steps_wait_for_a_dead_upstream_and_a_redrive_completes_them(loader):
    stage, loader.faults["payload"] = Stage(), Reject("bad")
    stage.add_consumer("a", loader)
    for name, after in {"b": [], "c": ["a", "b"], "d": ["c"]}.items():
        stage.add_consumer(name, consumer(lambda claim: None), after=after)
    steps = stage.wait(stage.upload(b"payload", id="x"))[2:]
    waits = [(x.state, x.waiting_for, x.detail, x.settled) for x in steps]
    assert (waits, stage.sweep()) == ([("waiting", ("a",), "a is dead", True)] * 2, {})
    stage.redrive()
    stage.settle()
    assert [each.state for each in stage.status("x")] == ["done"] * 4


@pytest.mark.parametrize("ending", ["skipped", "discarded"])
def test_steps_after_an_upstream_that_will_never_be_done_are_skipped(rig, diamond, ending):
    diamond.upload(tags="claim-type=" + ("home" if ending == "skipped" else "atuo"))
    rig.cli("dlq", "discard", "--yes")
    assert [x["state"] for x in diamond.statuses().values()] == [
        ending,
        ending,
        "skipped",
        "skipped",
    ]
    assert swept() == {}
    assert "Reopened for: a, b\n" in rig.cli("tag", "a", "--type=auto").out
    diamond.flow()
    assert diamond.statuses()["d"]["state"] == "done"


def test_a_step_that_missed_an_announcement_is_reported_and_mended(rig, diamond):
    diamond.upload()
    for expected in ("d1(c1(a1(),b1()))", "d2(c2(a2(),b1()))"):  # with no row, then behind
        diamond.unread.clear()
        assert (swept(), swept()) == ({}, {"c": 1})  # sent again at first, and then reported
        fixed = rig.cli("reconcile", "--older-than=0", "--fix", "--json").items
        assert [each["consumer"] for each in fixed] == ["c"]
        diamond.flow()
        assert (diamond.statuses()["d"]["result"], swept()) == (expected, {})
        diamond.use("a")
        rig.cli("replay", "a", "--consumer=a")
        (queued,) = rig.sqs.receive_message(QueueUrl=rig.config.queue_url)["Messages"]
        diamond.deliver("a", queued["Body"])


def test_a_worker_that_dies_between_its_commit_and_its_announcement_loses_nothing(rig, pair):
    event = rig.put()
    rig.intercepts["PutEvents"] = lambda *_: (_ for _ in ()).throw(Killed())
    with pytest.raises(Killed):
        pair.deliver("a", event)
    assert (rig.row(event).state, pair.events) == ("done", [])
    rig.intercepts["PutEvents"] = pair.put_events
    assert [pair.deliver("a", event) for _ in range(2)] == [True, True]
    assert pair.events[0] == pair.events[1]
    pair.flow()
    assert pair.runs == {"a": 1, "b": 1}


@pytest.mark.parametrize("dies", [False, True])
def test_an_event_refused_inside_a_200_keeps_the_check_and_the_handler_runs_once(rig, pair, dies):
    event, handler = rig.put(), raising(Reject("bad")) if dies else None
    rig.intercepts["PutEvents"] = lambda *_: REFUSED
    assert not pair.deliver("a", event, handler)
    rig.intercepts["PutEvents"] = pair.put_events
    rig.end_lease(event)
    assert pair.deliver("a", event, handler)
    assert [each["detail"]["state"] for each in pair.events] == ["dead" if dies else "done"]
    assert (handler.runs if dies else pair.runs["a"]) == 1


def test_a_failed_announcement_is_made_although_an_upstream_was_replayed_meanwhile(rig, pair):
    pair.upload()
    rig.intercepts["PutEvents"] = lambda *_: REFUSED
    assert not pair.deliver("b", pair.events[0])
    rig.intercepts["PutEvents"] = pair.put_events
    rig.cli("replay", "a", "--consumer=a")
    assert pair.deliver("b", pair.events[0])
    assert pair.events[-1]["detail"]["consumer"] == "b"


def test_each_outcome_has_its_own_id_and_an_event_holds_only_identifiers(rig, pair):
    event = rig.put(tags="claim-type=auto&secret=tag")
    pair.deliver("a", event, raising(Reject("bad")))
    for handler in (raising(Reject("bad")), pair.handlers["a"]):
        rig.redrive(handler)
    details = [each["detail"] for each in pair.events]
    assert len({each.pop("id") for each in details}) == 3
    subject = {"app": "app", "stage": "test", "consumer": "a", "bucket": "payloads", "size": 7}
    subject |= {"key": "claims/a.zip", "version_id": rig.check(event).version_id}
    assert details[1:] == [
        subject | {"state": "dead", "reason": "rejected", "commit": 0},
        subject | {"state": "done", "reason": None, "commit": 1},
    ]


def test_a_late_write_by_a_fenced_worker_is_never_read(rig, pair):
    check = rig.check(pair.upload())
    rig.s3.put_object(Bucket="outputs-a", Key=output_key(*check.identity, "out"), Body=b"late")
    pair.flow()
    assert pair.statuses()["b"]["result"] == "b1(a1())"


def test_a_later_steps_outputs_are_ordered_by_the_upload(rig, pair):
    key = output_key(*rig.check(pair.upload()).identity, "out")
    pair.flow()
    first, later = (rig.s3.head_object(Bucket=f"outputs-{x}", Key=key)["Metadata"] for x in "ab")
    assert first == later != {}


def test_a_row_of_the_released_format_is_an_upstream_and_its_replay_flows_down(rig, pair):
    event = rig.put()
    check = rig.check(event)
    item = released.stored("done_row.json") | {"version_id": {"S": check.version_id}}
    rig.dynamodb.put_item(TableName="ledger-a", Item=item)
    rig.s3.put_object(Bucket="outputs-a", Key=output_key(*check.identity, "out"), Body=b"old")
    seen = []
    pair.deliver("b", event, consumer(lambda claim: seen.append(claim.upstream["a"].result)))
    assert seen == [json.loads(item["result"]["S"])]
    for name, expected in (("b", "b1(old)"), ("a", "b2(a1())")):
        rig.cli("replay", "a", f"--consumer={name}")
        pair.flow()
        assert pair.statuses()["b"]["result"] == expected


def test_the_testing_helper_takes_upstreams():
    @consumer
    def handler(claim):
        earlier = claim.upstream["a"]
        return [
            earlier.result,
            earlier.outputs,
            earlier.open(claim.open().read().decode()).read().decode(),
        ]

    upstream = {"a": Handled({"n": 1}, {"out": b"text"})}
    assert run(handler, b"out", upstream=upstream).result == [{"n": 1}, ["out"], "text"]
    with pytest.raises(LookupError, match="no output 'other'\nIt wrote: out"):
        run(handler, b"other", upstream=upstream)


@pytest.mark.slow
def test_the_manuals_step_passes_its_test(tmp_path):
    write_block("docs/recipes/chain-consumers.md", "functions/total/handler.py", tmp_path)
    write_block("docs/recipes/chain-consumers.md", "test_total.py", tmp_path)
    script = "import test_total; test_total.test_it_adds_up()"
    (tmp_path / "functions" / "__init__.py").touch()
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
