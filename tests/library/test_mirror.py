"""A mirror keeps a store equal to the bucket, through deletes, undeletes and rollbacks."""

import json

import pytest

from claimcheck import Later, Reject, Skip, consumer
from claimcheck.model.errors import ClaimCheckError
from claimcheck.testing import Stage
from claimcheck.testing.stand_ins.services import refusal
from tests.support.scenes import (
    DAY,
    HOUR,
    KEY,
    MINUTE,
    command,
    on_an_existing_bucket,
    redrive_in_the_console,
    suspend_versioning,
)


def indexer():
    """It keeps `store`, notes each call's text (None for a deletion), and raises `faults[text]`."""

    @consumer
    def handler(claim):
        text = None if claim.deleted else claim.open().read().decode()
        handler.calls.append(text)
        handler.claims.append(claim)
        if during := handler.during.pop(text, None):
            during()
        if text in handler.faults:
            raise handler.faults[text].with_traceback(None)
        if claim.deleted:
            handler.store.pop(claim.key, None)
        else:
            handler.store[claim.key] = text
        return text

    handler.store, handler.calls, handler.claims = {}, [], []
    handler.faults, handler.during = {}, {}
    return handler


def mirrored(stage=None, **options):
    stage, index = stage or Stage(retention_days=None), indexer()
    stage.add_consumer("index", index, versions="mirror", **options)
    return stage, index


def put(stage, text, **options):
    sent = stage.upload(text.encode(), key=options.pop("key", KEY), **options)
    stage.settle(seconds=MINUTE)
    return sent


def line(stage, name="index"):
    [found] = [each for each in stage.status(KEY) if each.consumer == name]
    return found


def stored_text(stage, name="index"):
    return json.dumps(list(stage._tables.tables[name].values()))


@pytest.mark.variations
@pytest.mark.parametrize("event", ["once", "twice", "never"])
@pytest.mark.parametrize("existing", [False, True])
def test_the_store_follows_overwrites_deletes_undeletes_and_rollbacks(event, existing):
    stage, index = mirrored(on_an_existing_bucket() if existing else None)

    def store(days=2):
        """A lost event for what leaves no trace in a listing takes up to a month to make up for."""
        stage.settle(seconds=days * DAY if event == "never" else MINUTE)
        assert stage.reconcile() == []
        return index.store.get(KEY)

    first = stage.upload(b"A", key=KEY, event=event)
    assert store() == "A"
    second = stage.upload(b"B", key=KEY, event=event)
    assert store() == "B"
    marker = stage.delete(KEY, event=event)
    assert store() is None
    assert (line(stage).state, line(stage).reason) == ("done", "deleted")
    stage.delete(KEY, marker, event=event)
    stage.sweep()
    assert store() == "B"
    stage.delete(KEY, second.version_id, event=event)
    assert store(days=31) == "A"
    assert (line(stage).version_id, line(stage).unit) == (first.version_id, "key")
    stage.delete(KEY, first.version_id, event=event)
    assert store(days=31) is None
    assert index.calls == ["A", "B", None, "B", "A", None]
    assert [claim.previous for claim in index.claims] == [None, "A", "B", None, "B", "A"]
    assert len({claim.idempotency_key for claim in index.claims}) == 6


def test_status_says_pending_while_a_lost_rollback_is_unrepaired():
    stage, _ = mirrored()
    put(stage, "A")
    stage.delete(KEY, put(stage, "B").version_id, event="never")
    assert (line(stage).state, line(stage).settled) == ("pending", False)
    assert [each.sent for each in stage.reconcile(fix=True)] == [True]
    assert [(each.state, each.result) for each in stage.wait(KEY)] == [("done", "A")]


def test_an_identical_upload_calls_no_handler_unless_it_is_replayed():
    stage, index = mirrored()
    put(stage, "A")
    again = put(stage, "A")
    assert index.calls == ["A"]
    assert [(each.state, each.version_id) for each in stage.wait(again)] == [
        ("done", again.version_id)
    ]
    stage.replay(KEY, consumer="index")
    stage.settle()
    assert index.calls == ["A", "A"]


@pytest.mark.parametrize("labels", [{"tags": {"a": "b"}}, {"metadata": {"a": "b"}}])
def test_other_tags_or_metadata_are_a_change(labels):
    stage, index = mirrored()
    put(stage, "A")
    put(stage, "A", **labels)
    assert index.calls == ["A", "A"]


def test_the_sweep_finds_a_change_of_tags_whose_event_was_lost():
    stage, index = mirrored()
    put(stage, "A")
    with stage._sending("never"):
        tags = {"TagSet": [{"Key": "owner", "Value": "new"}]}
        stage._s3.put_object_tagging(tags, Bucket="payloads", Key=KEY)
    stage.settle(seconds=31 * DAY)
    assert [claim.tags for claim in index.claims] == [{}, {"owner": "new"}]


def test_a_then_a_failed_b_then_a_runs_a_again():
    stage, index = mirrored()
    index.faults["B"] = OSError()
    put(stage, "A")
    stage.upload(b"B", key=KEY)
    stage.settle(seconds=1)
    stage.upload(b"A", key=KEY)
    stage.settle(seconds=1)  # the backoff has not ended
    assert index.calls == ["A", "B", "A"]


@pytest.mark.slow
def test_a_key_that_is_written_often_during_one_run_costs_one_more():
    stage, index = mirrored()

    def write():
        for number in range(200):
            stage.upload(f"{number}".encode(), key=KEY)
            stage.settle(seconds=0.01)

    index.during["A"] = write
    stage.upload(b"A", key=KEY)
    stage.settle(seconds=10)
    assert index.calls == ["A", "199"]
    assert stage.usage["deliveries"] < 210


@pytest.mark.parametrize("discarded", [False, True])
def test_a_new_upload_revives_a_dead_key_and_a_spare_check_does_not(discarded):
    stage, index = mirrored()
    index.faults["A"] = Reject("no")
    put(stage, "A", event="twice")
    assert (index.calls, [x.stale for x in stage.letters()]) == (["A"], [False])
    if discarded:
        stage.discard(KEY)
    stage.sweep()
    stage.settle()
    assert index.calls == ["A"]
    index.faults.clear()
    put(stage, "A")
    assert index.store == {KEY: "A"}
    assert all(each.stale for each in stage.letters())


@pytest.mark.variations
@pytest.mark.parametrize("how", ["command", "console", "replay"])
def test_a_deletion_that_died_can_be_sent_back(how):
    stage, index = mirrored()
    index.faults[None] = Reject("no")
    stage.delete(KEY, put(stage, "A").version_id)
    stage.settle(seconds=20 * DAY)
    assert (line(stage).state, len(stage.letters())) == ("dead", 1)
    index.faults.clear()
    if how == "console":
        redrive_in_the_console(stage, "index")
    else:
        stage.redrive() if how == "command" else stage.replay(KEY, consumer="index")
    stage.settle()
    assert (index.store, stage.letters()) == ({}, [])


def test_a_wait_ends_with_a_wake_and_outlasts_an_identical_upload():
    stage, seen = Stage(retention_days=None), []

    @consumer
    def approve(claim):
        seen.append((claim.run, claim.token, claim.idempotency_key))
        if not claim.answer:
            raise Later(DAY)
        return claim.version_id

    stage.add_consumer("index", approve, versions="mirror")
    put(stage, "A")
    again = put(stage, "A")
    assert (len(seen), line(stage).state) == (1, "deferred")
    assert seen[0][1] in line(stage).next_step
    stage.wake(seen[0][1], "yes")
    stage.settle(seconds=MINUTE)
    assert (line(stage).result, seen[1]) == (again.version_id, seen[0])


def test_new_content_ends_a_wait_with_a_new_run():
    stage, index = mirrored()
    index.faults["A"] = Later(DAY)
    put(stage, "A")
    put(stage, "B")
    assert (index.store, line(stage).run) == ({KEY: "B"}, 2)


@pytest.mark.slow
def test_a_key_that_keeps_changing_keeps_its_turn_under_a_rate():
    stage, index = mirrored(rate_per_second=1)
    for number in range(20):
        stage.upload(b"other", key=f"claims/{number}")
    for number in range(30):
        stage.upload(f"{number}".encode(), key=KEY)
        stage.upload(b"other", key=f"claims/late-{number}")
        stage.settle(seconds=1)
    assert KEY in index.store


def test_a_type_that_is_not_taken_is_a_deletion_only_for_a_key_that_was_mirrored():
    stage, index = mirrored(Stage(retention_days=None, types=["doc", "draft"]), types=["doc"])
    put(stage, "A", type="draft")
    assert (index.calls, line(stage).state) == ([], "skipped")
    stage.tag(KEY, type="doc")
    stage.settle()
    assert index.store == {KEY: "A"}
    stage.tag(KEY, type="draft")
    stage.settle()
    assert (index.store, line(stage).reason) == ({}, "deleted")


def test_an_untagged_version_waits_for_its_tag_and_deletes_nothing():
    stage, index = mirrored(Stage(retention_days=None, types=["doc"]), types=["doc"])
    put(stage, "A", type="doc")
    stage._s3.put_object("payloads", KEY, b"B")
    stage.settle()
    assert (index.store, line(stage).reason) == ({KEY: "A"}, "untagged")
    stage.tag(KEY, type="doc")
    stage.settle()
    assert index.store == {KEY: "B"}


@pytest.mark.parametrize(("slip", "advice"), [("read", "claim.deleted"), ("skip", "Skip")])
def test_an_ambiguous_deletion_is_refused_at_once(slip, advice):
    @consumer
    def handler(claim):
        if slip == "skip":
            raise Skip("not this")
        claim.path()

    stage = Stage(retention_days=None)
    stage.add_consumer("index", handler, versions="mirror")
    stage.delete(KEY)
    stage.settle(seconds=1)
    [letter] = stage.letters()
    assert (letter.reason, advice in letter.detail) == ("rejected", True)


def test_narrowing_the_coverage_deletes_nothing():
    stage, index = mirrored()
    put(stage, "A")
    stage.redeploy("index", match="*.txt")
    stage.delete(KEY)
    stage.settle(seconds=40 * DAY)
    assert (index.store, stage.sweep()) == ({KEY: "A"}, {})


def test_a_rollback_to_before_since_is_followed():
    stage = Stage(retention_days=None)
    put(stage, "old")
    stage, index = mirrored(stage, since=stage.now.isoformat())
    stage.delete(KEY, put(stage, "new").version_id)
    stage.settle()
    assert index.store == {KEY: "old"}


def test_only_a_command_starts_a_backfill_and_it_sees_a_later_undelete():
    stage = Stage(retention_days=None)
    put(stage, "older")
    put(stage, "old")
    put(stage, "gone", key="claims/gone")
    stage.settle(seconds=25 * DAY - 3 * MINUTE)
    put(stage, "newer", key="claims/twice")
    put(stage, "newest", key="claims/twice")
    marker = stage.delete("claims/gone")
    stage.settle(seconds=MINUTE)
    stage, index = mirrored(stage)
    stage.settle(seconds=3 * DAY)
    stage.delete("claims/twice", stage._s3._history["payloads", "claims/twice"][1].version_id)
    stage.settle(seconds=MINUTE)
    assert index.calls == []
    assert [(x.key, x.backfill) for x in stage.reconcile()] == [(KEY, True), ("claims/twice", True)]
    stage.reconcile(fix=True)
    stage.settle()
    stage.delete("claims/gone", marker)
    stage.settle()
    assert index.store == {KEY: "old", "claims/twice": "newest", "claims/gone": "gone"}


@pytest.mark.slow
def test_500_quiet_days_call_no_handler_and_delete_nothing():
    stage, index = mirrored()
    put(stage, "A")
    current = put(stage, "B")
    stage.settle(seconds=500 * DAY)
    assert (index.calls, index.store) == (["A", "B"], {KEY: "B"})
    assert list(stage._s3.buckets["payloads"]) == [(KEY, current.version_id)]
    assert "expires_at" not in stored_text(stage)
    assert (line(stage).state, stage.sweep()) == ("done", {})


def test_a_row_expires_only_once_its_key_has_no_version_left():
    stage, index = mirrored()
    put(stage, "A")
    stage.delete(KEY)
    stage.settle(seconds=10 * DAY)
    assert "expires_at" not in stored_text(stage)
    stage.settle(seconds=42 * DAY)
    for _ in range(25):
        stage.settle(seconds=DAY)
        assert ("expires_at" in stored_text(stage), index.calls) == (True, ["A", None])
    put(stage, "B")
    assert "expires_at" not in stored_text(stage)


def test_uploads_that_share_the_id_null_are_told_apart():
    stage = on_an_existing_bucket()
    suspend_versioning(stage)
    stage, index = mirrored(stage)
    put(stage, "A")
    put(stage, "B", event="never")
    stage.settle(seconds=2 * DAY)
    stage.delete(KEY)
    stage.settle()
    assert index.calls == ["A", "B", None]


# Erasure.


def test_an_erased_key_leaves_the_store_and_then_its_row():
    stage, index = mirrored()
    put(stage, "secret")
    receipt = stage.erase(KEY)
    assert "mirror" in [each["kind"] for each in receipt.remaining]
    stage.settle()
    assert (index.store, index.claims[-1].previous) == ({}, "secret")
    assert "secret" not in stored_text(stage)
    assert stage.sweep() == {}


def test_an_erased_key_runs_its_deletion_before_a_new_version():
    stage, index = mirrored()
    put(stage, "secret")
    stage.erase(KEY)
    stage.upload(b"new", key=KEY, event="never")
    stage.settle(seconds=MINUTE)
    assert (index.calls, index.claims[-1].previous) == (["secret", None, "new"], None)


def test_a_payload_that_an_interrupted_erasure_left_is_not_mirrored_again(monkeypatch):
    stage, index = mirrored()
    put(stage, "secret")
    with monkeypatch.context() as patch:
        patch.setattr(stage._s3, "delete_objects", lambda **_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            stage.erase(KEY)
    stage.settle(seconds=3 * DAY)
    assert index.store == {}
    stage.erase(KEY, only_leftovers=True)
    assert not stage._s3.buckets["payloads"]


def test_discarding_an_erased_keys_deletion_wipes_the_row_too():
    stage, index = mirrored()
    put(stage, "secret")
    index.faults[None] = Reject("no")
    stage.erase(KEY)
    stage.settle()
    stage.discard(KEY)
    assert "secret" not in stored_text(stage)


# Chains and outputs.


def chain(**settings):
    @consumer
    def extract(claim):
        if not claim.deleted:
            claim.write_output("text", claim.open().read().upper())

    stage, index = Stage(retention_days=None, **settings), indexer()
    stage.add_consumer("extract", extract, versions="mirror", output=True)
    stage.add_consumer("index", index, after=["extract"])
    return stage, index


def test_a_step_follows_and_get_serves_no_output_for_a_deleted_key():
    stage, index = chain()
    put(stage, "a")
    put(stage, "b")
    assert stage.open(KEY, consumer="extract").read() == b"B"
    stage.delete(KEY)
    with pytest.raises(ClaimCheckError, match="is deleted"):
        stage.open(KEY, consumer="extract")
    stage.settle()
    assert (index.calls, index.store) == (["a", "b", None], {})


def test_a_step_reads_the_version_that_its_upstream_has_moved_to():
    stage, index = chain()
    put(stage, "a")
    again = put(stage, "a")
    stage.settle(seconds=25 * DAY)  # the sweep deletes the first version
    stage.replay(KEY, consumer="index")
    stage.settle()
    assert (index.calls, index.claims[-1].version_id) == (["a", "a"], again.version_id)


def test_a_join_waits_until_both_mirrors_stand_on_the_same_content():
    stage, pairs = Stage(retention_days=None), []

    @consumer
    def join(claim):
        pairs.append([claim.upstream[name].result for name in "ab"])

    for name in "ab":
        stage.add_consumer(name, indexer(), versions="mirror")
    stage.add_consumer("join", join, after=["a", "b"])
    put(stage, "1")
    stage.upload(b"2", key=KEY)
    stage._sqs.queues["b/queue"].clear()
    stage.settle(seconds=HOUR)
    assert (pairs, line(stage, "join").state) == ([["1", "1"]], "waiting")
    stage.settle(seconds=2 * DAY)
    assert pairs == [["1", "1"], ["2", "2"]]


def test_an_erasure_reaches_a_step_whose_upstream_is_dead_and_deletes_every_output():
    stage, index = chain()
    put(stage, "a")
    put(stage, "b")

    @consumer
    def broken(claim):
        raise Reject("no")

    stage.redeploy("extract", broken)
    assert stage.erase(KEY).finished
    stage.settle()
    assert (index.store, stage._s3.buckets["extract-outputs"]) == ({}, {})


def test_a_waited_replay_of_what_is_outdated_leaves_deleted_keys():
    stage, index = mirrored(code_version="1")
    put(stage, "A")
    put(stage, "B", key="claims/b")
    stage.delete("claims/b")
    stage.settle()
    stage.redeploy("index", code_version="2")
    sent = stage.replay(consumer="index", outdated=True, wait=True)
    assert [(each.key, each.state) for each in sent] == [(KEY, "done")]
    assert (index.calls, list(stage.list(outdated=True))) == (["A", "B", None, "A"], [])


def test_a_consumer_that_becomes_a_mirror_starts_empty_and_the_way_back_runs_nothing():
    stage, index = Stage(retention_days=None), indexer()
    stage.add_consumer("index", index)
    put(stage, "A")
    stage.redeploy("index", versions="mirror")
    assert (line(stage).state, line(stage).commits) == ("pending", 0)
    stage.reconcile(fix=True)
    stage.redeploy("index", versions="ordered")  # with the mirror's check still queued
    stage.settle(seconds=3 * DAY)
    assert (index.calls, stage.letters()) == (["A"], [])


def test_the_remedy_of_a_dead_key_can_be_pasted():
    stage, index = mirrored()
    index.faults["A"] = Reject("no")
    put(stage, "A")
    index.faults.clear()
    words = line(stage).next_step.splitlines()[-1].split()[1:]
    command(stage, *words)
    stage.settle()
    assert index.store == {KEY: "A"}


def test_leftovers_of_an_interrupted_erasure_include_a_mirrors_outputs(monkeypatch):
    stage, _ = chain()
    put(stage, "a")
    with monkeypatch.context() as patch:
        patch.setattr(stage._s3, "delete_objects", lambda **_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            stage.erase(KEY)
    stage.settle()
    assert stage.erase(KEY, only_leftovers=True).finished
    assert stage._s3.buckets["extract-outputs"] == {}


def test_an_erasure_reaches_a_key_that_is_no_longer_covered():
    stage, index = mirrored()
    put(stage, "secret")
    stage.redeploy("index", match="*.txt")
    stage.erase(KEY)
    stage.settle()
    assert (index.store, "secret" in stored_text(stage)) == ({}, False)


@pytest.mark.slow
def test_an_upstreams_row_outlasts_a_steps_deletion_and_is_made_again_if_it_has_gone():
    stage, index = chain()
    index.faults[None] = Reject("no")
    stage.delete(KEY, put(stage, "a").version_id)
    stage.settle(seconds=90 * DAY)
    assert "expires_at" not in stored_text(stage, "extract")
    stage._tables.tables["extract"].clear()
    index.faults.clear()
    stage.redrive()
    stage.settle(seconds=2 * DAY)
    assert index.store == {}


def test_a_head_that_is_refused_still_gives_the_handler_its_tags(monkeypatch):
    stage, index = mirrored()

    def refuse(**_):
        raise refusal("400")

    monkeypatch.setattr(stage._s3, "head_object", refuse)
    put(stage, "A", tags={"acl": "private"})
    assert [claim.tags for claim in index.claims] == [{"acl": "private"}]


def test_files_that_share_a_crc_32_are_not_the_same(monkeypatch):
    stage, index = mirrored()
    head = stage._s3.head_object
    monkeypatch.setattr(stage._s3, "head_object", lambda **x: head(**x) | {"ChecksumCRC32": "AA=="})
    for body in (b"A", b"B"):
        stage._s3.put_object("payloads", KEY, body)
        stage.settle()
    assert index.calls == ["A", "B"]


def test_get_serves_no_output_that_was_made_from_other_content():
    @consumer
    def extract(claim):
        if (body := claim.open().read()) == b"B":
            raise Reject("no")
        claim.write_output("text", body)

    stage = Stage(retention_days=None)
    stage.add_consumer("extract", extract, versions="mirror", output=True)
    put(stage, "A")
    assert stage.open(put(stage, "A"), consumer="extract").read() == b"A"
    with pytest.raises(ClaimCheckError, match="holds now"):
        stage.open(put(stage, "B"), consumer="extract")


@pytest.mark.slow
def test_a_failing_key_that_keeps_changing_leaves_no_checks_behind():
    stage, index = mirrored()
    for number in range(300):
        index.faults[f"{number}"] = OSError()
        stage.upload(f"{number}".encode(), key=KEY)
        stage.settle(seconds=5)
    assert (stage.usage["deliveries"] < 1000, stage.letters()) == (True, [])


def test_a_deploy_of_other_types_changes_nothing_until_a_replay():
    stage, index = mirrored(Stage(retention_days=None, types=["doc", "draft"]), types=["doc"])
    put(stage, "older", type="doc")
    put(stage, "A", type="doc")
    stage.redeploy("index", types=["draft"])
    stage.settle(seconds=30 * DAY)  # the sweep's deletion of the older version sends an event
    assert index.store == {KEY: "A"}
    stage.replay(KEY, consumer="index")
    stage.settle()
    assert index.store == {}


def test_wait_follows_a_tag():
    stage, _ = mirrored(Stage(retention_days=None, types=["doc", "draft"]), types=["doc"])
    put(stage, "A", type="draft")
    stage.tag(KEY, type="doc")
    assert [each.state for each in stage.wait(KEY)] == ["done"]


def test_a_step_removes_a_key_that_an_added_upstream_skips():
    stage, index = Stage(retention_days=None, types=["doc", "draft"]), indexer()
    stage.add_consumer("all", indexer(), versions="mirror")
    stage.add_consumer("index", index, after=["all"])
    put(stage, "A", type="draft")
    stage.add_consumer("docs", indexer(), versions="mirror", types=["doc"])
    stage.redeploy("index", after=["all", "docs"])
    stage.reconcile(fix=True)
    stage.settle()
    stage.delete(KEY)
    stage.settle()
    assert index.store == {}


def test_reconcile_finds_a_key_whose_last_version_went_unheard():
    stage, index = mirrored()
    stage.delete(KEY, put(stage, "A").version_id, event="never")
    assert [(each.key, each.sent) for each in stage.reconcile(fix=True)] == [(KEY, True)]
    stage.settle()
    assert index.store == {}
