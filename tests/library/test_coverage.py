"""Which files a consumer takes, what becomes of the rest, and replaying a period of them."""

import hashlib
import json
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from claimcheck import Reject, Skip, testing
from claimcheck.model.errors import UsageError
from claimcheck.producer import Producer
from tests.support import released
from tests.support.rig import s3_event


@pytest.fixture(autouse=True)
def ordered(rig):
    deploy(rig, versions="ordered")


def deploy(rig, **changes):
    rig.configure(**changes)
    rig.publish()


def shown(rig, *words):
    items = rig.cli(*words, "--json", expect=None).items
    return sorted((x["key"], x["consumer"], x["state"]) for x in items)


@pytest.mark.parametrize(
    ("settings", "taken", "left"),
    [
        ({"prefix": "in/"}, ["in/a"], ["out/a", "IN/b"]),
        ({"match": [["*.csv", "*.tsv"]]}, ["a/b/M.CSV", "m.tsv"], ["m.csv.filepart", "csv"]),
        ({"match": [["in/*"], ["*.csv"]]}, ["in/a.csv"], ["in/a.pdf", "out/a.csv"]),
        ({"ignore": ["*.TMP", "*/old/*"]}, ["a.tmp.csv"], ["a/b.tmp", "a/old/b/c"]),
        ({}, ["day=1/part-0"], ["day=1/", "day=1_$folder$"]),
    ],
)
def test_the_loop_status_and_reconcile_agree_on_which_keys_count(
    rig, loader, settings, taken, left
):
    deploy(rig, **settings)
    events = {key: rig.put(key.encode(), key=key) for key in taken + left}
    owed = rig.cli("reconcile", "--older-than=0", "--json", expect=1).items
    assert sorted(each["key"] for each in owed) == sorted(taken)
    assert all(rig.deliver(loader, event) for event in events.values())
    assert (loader.loaded, rig.letters()) == (taken, [])
    for key in left:
        assert not rig.row(events[key]).exists
        assert shown(rig, "status", f"s3://payloads/{key}") == [(key, None, "unclaimed")]


def test_since_leaves_older_versions_to_nobody(rig, loader, backdate):
    deploy(rig, since=time.time() - 3600)
    [old], new = backdate(rig.put(b"old"), days=1), rig.put(b"new")
    assert rig.deliver(loader, new)
    assert rig.deliver(loader, old)
    rig.cli("reconcile", "--older-than=0", "--fix")
    assert (loader.loaded, rig.take()) == (["new"], None)
    assert [x["state"] for x in rig.cli("status", "a", "--json").items] == ["done", "unclaimed"]


def test_an_upload_that_nobody_covers_is_unclaimed_and_fails_the_wait(rig):
    deploy(rig, prefix="claims/web/")
    ran = rig.cli("upload", "-", "--id=a.zip", "--type=auto", "--wait", stdin="a", expect=1)
    assert "unclaimed" in ran.out
    rig.put(key="claims/web/b.zip")
    unclaimed = [("claims/a.zip", None, "unclaimed")]
    assert shown(rig, "status", "a") == shown(rig, "list", "--state=unclaimed") == unclaimed
    assert unclaimed[0] in shown(rig, "list")


def test_work_stays_in_sight_after_a_prefix_is_narrowed(rig, loader):
    loader.faults = {"dead": Reject("no"), "retrying": OSError()}
    for state in list(loader.faults):
        rig.deliver(loader, rig.put(state.encode(), key=f"claims/{state}.zip"))
    deploy(rig, prefix="claims/web/")
    both = [(f"claims/{state}.zip", "reader", state) for state in ("dead", "retrying")]
    assert shown(rig, "list") == shown(rig, "status", "dead") + shown(rig, "status", "retrying")
    assert shown(rig, "list") == both
    assert "no longer covers it" in rig.cli("status", "retrying", expect=1).out
    assert "claims/retrying.zip" in rig.cli("reconcile", "--older-than=0", "--fix", expect=1).out
    assert "no longer covers it" in rig.cli("dlq", "redrive", expect=1).err
    assert (rig.reasons(), rig.take()) == (["rejected"], None)
    for claim in ("dead", "retrying"):
        rig.cli("dlq", "discard", claim, "--yes")
    assert [state for *_, state in shown(rig, "list")] == ["discarded"] * 2


def test_a_handler_can_skip_a_version_and_say_why(rig, loader):
    loader.faults["empty"] = Skip("no rows")
    assert rig.deliver(loader, rig.put(b"empty"))
    [status] = rig.cli("status", "a", "--json").items
    assert [status[x] for x in ("state", "reason", "detail")] == [
        "skipped",
        "by_handler",
        "no rows",
    ]
    assert rig.letters() == []


def test_a_handlers_own_test_sees_its_skip(loader):
    loader.faults["empty"] = Skip("no rows")
    with pytest.raises(Skip, match="no rows"):
        testing.run(loader, b"empty")


def test_uploaded_at_is_the_versions_time_and_not_the_checks(rig, loader, backdate):
    [event] = backdate(rig.put(), days=2)
    uploaded = datetime.fromisoformat(event["time"])
    assert rig.deliver(loader, event | {"time": datetime.now(UTC).isoformat()})
    assert loader.claims[0].uploaded_at == uploaded
    [status] = rig.cli("status", "a", "--json").items
    assert datetime.fromisoformat(status["uploaded_at"]) == uploaded


def test_run_rises_with_a_replay_and_not_with_a_retry(loader):
    stage, loader.faults["payload"] = testing.Stage(), OSError()
    stage.add_consumer("reader", loader)
    assert stage.wait(stage.upload(b"payload", id="a"))[0].attempts == 2
    for _ in range(2):
        stage.replay("a", consumer="reader")
        stage.settle()
    assert [claim.run for claim in loader.claims] == [1, 2, 3]
    assert len({claim.idempotency_key for claim in loader.claims}) == 1


def test_each_consumer_has_its_own_idempotency_key(loader):
    stage = testing.Stage()
    for name in ("billing", "mail"):
        stage.add_consumer(name, loader)
    assert [x.state for x in stage.wait(stage.upload(b"payload", id="a"))] == ["done", "done"]
    assert len({claim.idempotency_key for claim in loader.claims}) == 2


@pytest.mark.parametrize("state", ["pending", "retrying", "running", "dead", "done"])
def test_a_row_that_released_code_wrote_keeps_that_codes_idempotency_key(rig, loader, state):
    key, version_id = rig.check(event := rig.put(key=f"claims/{state}.zip")).identity
    row = released.stored("679f82a/stored.json")["rows"][state] | {"version_id": {"S": version_id}}
    rig.dynamodb.put_item(TableName="ledger", Item=row)
    rig.end_lease(event)
    assert rig.deliver(loader, event)
    assert rig.deliver(loader, rig.put(b"newer", key=key))
    rig.cli("replay", state, "--consumer=reader", "--version-id", version_id)
    rig.drain(loader)
    shared = hashlib.sha256(json.dumps(["payloads", key, version_id]).encode()).hexdigest()
    assert {x.idempotency_key for x in loader.claims if x.version_id == version_id} == {shared}


def test_a_stage_with_no_types_awaits_no_tag_and_refuses_a_type(rig, loader):
    deploy(rig, known_types=[], types=None)
    upload = ["upload", "-", "--id=a.zip", "--json"]
    [sent] = rig.cli(*upload, stdin="plain").items
    assert rig.deliver(loader, s3_event("payloads", sent["key"], sent["version_id"], 5))
    assert (loader.loaded, loader.claims[0].type, loader.claims[0].tags) == (["plain"], None, {})
    form = rig.cli("upload-url", "b.zip", "--json").json
    assert (form["fields"]["key"], "claim-type" in json.dumps(form)) == ("claims/b.zip", False)
    for words in (upload, ["upload-url", "b.zip"]):
        assert "lists no types" in rig.cli(*words, "--type=auto", stdin="a", expect=2).err
    producer = Producer(bucket="payloads", types=[])
    assert producer.upload(b"a", id="c.zip").key == "claims/c.zip"
    with pytest.raises(UsageError, match="lists no types"):
        producer.upload(b"a", id="c.zip", type="auto")


def set_versioning(rig, status):
    rig.s3.put_bucket_versioning(Bucket="payloads", VersioningConfiguration={"Status": status})


@pytest.mark.variations
@pytest.mark.parametrize("versions", ["ordered", "latest", "unordered"])
@pytest.mark.parametrize("named", [True, False], ids=["null", "no version-id"])
def test_with_versioning_suspended_each_upload_runs_once(rig, loader, versions, named):
    deploy(rig, versions=versions)
    set_versioning(rig, "Suspended")
    for text in ("first", "second"):
        event = rig.put(text.encode())
        if not named:
            del event["detail"]["object"]["version-id"]
        assert [x["state"] for x in rig.cli("status", "a", "--json").items] == ["pending"]
        assert rig.deliver(loader, event)
        assert rig.deliver(loader, event)
    assert (loader.loaded, rig.letters()) == (["first", "second"], [])
    assert len({claim.idempotency_key for claim in loader.claims}) == 2
    assert shown(rig, "status", "a") == [("claims/a.zip", "reader", "done")]


def test_an_object_from_before_versioning_runs_before_the_version_that_replaced_it(rig, loader):
    rig.s3.create_bucket(Bucket="payloads")
    rig.s3.put_object(Bucket="payloads", Key="claims/a.zip", Body=b"old", Tagging="claim-type=auto")
    set_versioning(rig, "Enabled")
    rig.put(b"new")
    for _ in range(2):
        rig.cli("reconcile", "--older-than=0", "--fix")
        rig.drain(loader)
    assert [(x.version_id == "null", x.run) for x in loader.claims] == [(True, 1), (False, 1)]
    assert loader.loaded == ["old", "new"]


@pytest.fixture
def week(rig, backdate):
    """Uploads that no consumer has seen. Each is named for its age in days."""
    for key in ("in/1", "in/3", "out/3", "in/5"):
        backdate(rig.put(key.encode(), key=key), days=int(key[-1]))


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        (["--since=4d"], ["in/1", "in/3", "out/3"]),
        (["--since=4d", "--until=2d"], ["in/3", "out/3"]),
        (["--since=4d", "--prefix=in/"], ["in/1", "in/3"]),
        (["--since=1h"], []),
    ],
)
def test_replay_takes_a_period_and_a_dry_run_only_names_it(rig, loader, week, options, keys):
    out = rig.cli("replay", "--consumer=reader", *options, "--dry-run").out
    assert [line.split()[2].rstrip(",") for line in out.splitlines()[:-1]] == keys
    assert (rig.take(), rig.dynamodb.scan(TableName="ledger")["Items"]) == (None, [])
    rig.cli("replay", "--consumer=reader", *options)
    rig.drain(loader)
    assert loader.loaded == keys


def test_replay_takes_what_was_handled_in_the_period_but_not_what_was_discarded(
    rig, loader, backdate
):
    loader.faults["bad"] = Reject("no")
    for event in backdate(rig.put(b"good"), rig.put(b"bad", key="claims/b.zip"), days=5):
        assert rig.deliver(loader, event)
    rig.cli("dlq", "discard", "--yes")
    rig.cli("replay", "--consumer=reader", "--since=1h")
    rig.drain(loader)
    assert loader.loaded == ["good", "good"]


@pytest.mark.parametrize(
    "options", [[], ["a", "--since=1d"], ["a", "--until=1d"], ["--since=1d", "--rate=0"]]
)
def test_replay_refuses_options_that_do_not_go_together(rig, options):
    rig.put()
    rig.cli("replay", "--consumer=reader", *options, expect=2)
    assert rig.take() is None


@pytest.mark.parametrize(
    "send", [["reconcile", "--older-than=0", "--fix"], ["replay", "--since=9d"]]
)
def test_rate_spreads_the_checks_out(rig, account, week, monkeypatch, send):
    slept, sent_at = [], []
    clock = SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append, time=time.time)
    monkeypatch.setattr("claimcheck.stage.queues.time", clock)
    account.sqs.on_send = lambda url, message: sent_at.append(sum(slept))
    rig.cli(*send, "--consumer=reader", "--rate=2")
    assert sent_at == [0, 0, 1, 1]
