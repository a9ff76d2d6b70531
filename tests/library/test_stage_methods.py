"""The client's `tag`, `erase`, `reconcile` and `letters`, and what the stage in memory adds."""

import pytest

from claimcheck import ClaimCheckError, Reject, consumer
from claimcheck.cdk import SettingsError
from claimcheck.client import NoSuchClaim, Sent
from claimcheck.client import Stage as Client
from claimcheck.testing import Stage
from tests.support.memory import DAY, intercept

KEY = "claims/a.csv"


@pytest.fixture
def stage(loader):
    stage = Stage()
    stage.add_consumer("load", loader)
    return stage


def test_a_delete_adds_a_marker_and_removing_that_brings_the_key_back(stage):
    stage.wait(stage.upload(b"a", key=KEY))
    marker = stage.delete(KEY)
    assert stage.status(KEY)[0].deleted_at
    assert stage.delete(KEY, marker) is None
    assert [(x.deleted_at, x.latest) for x in stage.status(KEY)] == [(None, True)]


def test_deleting_the_newest_version_makes_the_one_before_it_current(stage):
    stage.upload(b"old", key=KEY)
    assert stage.delete(KEY, stage.upload(b"new", key=KEY).version_id) is None
    assert stage.open(KEY).read() == b"old"


def test_a_delete_with_an_unknown_event_deletes_nothing(stage):
    stage.upload(b"a", key=KEY)
    with pytest.raises(ClaimCheckError, match="once, twice, never"):
        stage.delete(KEY, event="thrice")
    assert stage.status(KEY)[0].deleted_at is None


def test_a_redeploy_keeps_the_other_options_the_queue_and_the_ledger():
    stage = Stage()
    stage.add_consumer("load", consumer(lambda claim: "old"), match="*.csv")
    stage.wait(stage.upload(b"", key="claims/done.csv"))
    stage.upload(b"", key="claims/queued.csv")
    stage.redeploy("load", consumer(lambda claim: "new"))
    stage.redeploy("load", max_attempts=2)
    stage.upload(b"", key="claims/other.txt")
    stage.settle()
    results = {x.key: x.result for x in stage.list(state="done")}
    assert results == {"claims/done.csv": "old", "claims/queued.csv": "new"}


@pytest.mark.parametrize(
    ("change", "still_owed"),
    [
        ({"max_attempts": 2}, True),
        ({"versions": "latest"}, True),
        ({"match": "*.csv"}, False),
        ({"after": ["first"]}, False),
    ],
)
def test_only_a_new_coverage_or_upstream_moves_the_date_from_which_versions_are_owed(
    stage, loader, change, still_owed
):
    stage.add_consumer("first", consumer(lambda claim: None))
    stage.upload(b"a", key=KEY, event="never")
    stage.redeploy("load", **change)
    assert [x.consumer for x in stage.reconcile("first")] == ["first"]
    dates = {x.name: x.covered_since for x in stage._deployment.consumers}
    assert (dates["load"] < dates["first"]) == still_owed
    if "after" not in change:
        stage.settle(seconds=2 * DAY)
        assert loader.loaded == ["a"] * still_owed


def test_later_steps_inherit_a_redeployed_coverage(loader):
    stage = Stage(types=["invoice", "receipt"])
    stage.add_consumer("a", consumer(lambda claim: None), match="*.csv", types=["invoice"])
    stage.add_consumer("b", consumer(lambda claim: None), after=["a"])
    stage.add_consumer("c", loader, after=["b"])
    stage.redeploy("a", match=["*.csv", "*.tsv"], types=["invoice", "receipt"])
    stage.upload(b"taken", key="claims/a.tsv", type="receipt")
    stage.upload(b"left", key="claims/b.txt", type="receipt")
    stage.settle()
    assert loader.loaded == ["taken"]


def test_a_step_that_loses_its_upstream_hears_from_s3_instead(stage, loader):
    stage.add_consumer("step", consumer(lambda claim: list(claim.upstream)), after=["load"])
    stage.redeploy("step", after=[])
    loader.faults["a"] = Reject("no")
    found = stage.wait(stage.upload(b"a", key=KEY))
    assert [(x.state, x.result) for x in found] == [("dead", None), ("done", [])]


@pytest.mark.variations
@pytest.mark.parametrize(
    ("name", "options", "says"),
    [
        ("laod", {}, "did you mean 'load'"),
        ("load", {"max_atempts": 3}, "did you mean 'max_attempts'"),
        ("load", {"versions": "newest"}, "versions is 'newest'"),
        ("load", {"after": ["nobody"]}, "unknown consumer"),
        ("load", {"after": ["step"]}, "cycle"),
        ("load", {"prefix": "other/"}, "'step': its upstreams have no type or prefix in common"),
    ],
)
def test_a_redeploy_that_is_refused_changes_nothing(stage, name, options, says):
    stage.add_consumer("scan", consumer(lambda claim: None), prefix="claims/")
    stage.add_consumer("step", consumer(lambda claim: None), after=["load", "scan"])
    with pytest.raises(SettingsError, match=says):
        stage.redeploy(name, **options)
    stage.redeploy("load")
    assert [x.state for x in stage.wait(stage.upload(b"a", key=KEY))] == ["done"] * 3


def test_usage_counts_what_a_delivery_asks_of_aws_and_not_the_upload(loader):
    stage = Stage()
    stage.add_consumer("load", loader, versions="unordered")
    stage.usage.clear()
    stage.upload(b"a", key=KEY)
    stage.settle()
    # The lease, the tags, the payload and the commit.
    assert +stage.usage == {"deliveries": 1, "calls": 4}


def test_usage_counts_markers_absent_rows_and_filtered_rows(stage):
    for text in (b"1", b"2"):
        stage.upload(text, key=KEY, event="never")
    stage.delete(KEY)
    stage.reconcile()
    assert (stage.usage["versions_listed"], stage.usage["rows_read"]) == (3, 2)
    stage.wait(stage.upload(b"3", id="other"))
    stage.usage.clear()
    assert list(stage.list(state="running")) == []
    assert stage.usage["rows_read"] == 1


def test_a_tag_reopens_a_claim_for_the_consumer_that_skipped_it(loader):
    stage = Stage(types=["invoice", "receipt"])
    stage.add_consumer("pay", loader, types=["invoice"])
    sent = stage.upload(b"a", key=KEY, type="receipt")
    assert stage.wait(sent)[0].state == "skipped"
    with pytest.raises(ClaimCheckError, match="invoice"):
        stage.tag(sent, type="bill")
    assert stage.tag(sent, type="invoice") == [Sent("pay", KEY, sent.version_id)]
    assert (stage.wait(sent)[0].state, loader.loaded) == ("done", ["a"])
    assert stage.tag("a", type="invoice") == []


def test_an_erasure_takes_every_version_and_letter_but_a_dry_run_takes_none(stage, loader):
    loader.faults["bad"] = Reject("no")
    first = stage.upload(b"bad", key=KEY)
    stage.wait(stage.upload(b"good", key=KEY))
    planned = stage.erase("a", dry_run=True)
    assert (planned.dry_run, planned.finished, len(stage.letters())) == (True, False, 1)
    done = stage.erase(first)
    assert (done.key, done.finished, set(done.deleted)) == (KEY, True, set(planned.deleted))
    assert sorted(x.kind for x in done.deleted) == ["letter", "payload", "payload", "row", "row"]
    assert "log" in [x["kind"] for x in done.remaining]
    assert ([x.state for x in stage.status(KEY)], stage.letters()) == (["erased"] * 2, [])
    with pytest.raises(NoSuchClaim):
        stage.erase("never-sent")


def test_an_erasure_that_leaves_a_payload_raises(stage):
    sent = stage.upload(b"a", key=KEY)
    refused = {"Key": KEY, "VersionId": sent.version_id, "Code": "AccessDenied"}
    intercept(stage._s3, "delete_objects", lambda call, request: {"Errors": [refused]})
    with pytest.raises(ClaimCheckError, match=r"payload claims/a\.csv: S3 answered AccessDenied"):
        stage.erase(sent)


def test_reconcile_lists_a_backfill_and_sends_it_only_when_asked(stage, loader):
    stage.wait(sent := stage.upload(b"a", key=KEY))
    stage.add_consumer("later", loader)
    (found,) = stage.reconcile()
    assert (found.consumer, found.version_id, found.sent) == ("later", sent.version_id, False)
    assert stage.reconcile("load") == stage.reconcile(older_than=3600, fix=True) == []
    stage.settle()
    assert loader.loaded == ["a"]
    assert [x.sent for x in stage.reconcile("later", fix=True)] == [True]
    stage.settle()
    assert (loader.loaded, stage.reconcile()) == (["a", "a"], [])


def test_letters_can_be_narrowed_and_stay_in_place(stage, loader):
    stage.add_consumer("other", consumer(lambda claim: 1 / 0), max_attempts=1, match="*b")
    loader.faults |= {"a": Reject("no a"), "b": Reject("no b")}
    first, _ = stage.upload(b"a", id="a"), stage.upload(b"b", id="b")
    stage.settle()
    assert [x.detail for x in stage.letters("load")] == ["no a", "no b"]
    assert [x.key for x in stage.letters(claim=first)] == [first.key]
    assert [x.consumer for x in stage.letters(reason="retries_exhausted")] == ["other"]
    assert len(stage.letters()) == 3
    stage.settle(seconds=7200)
    assert stage.letters(since="1h") == []


def test_letters_that_another_reader_hides_are_not_taken_for_none(stage, loader):
    loader.faults["a"] = Reject("no")
    stage.wait(stage.upload(b"a", id="a"))
    stage._sqs.receive_message("load/dlq", VisibilityTimeout=3600)
    with pytest.raises(ClaimCheckError, match="hiding"):
        stage.letters()


def test_a_client_with_a_prefix_reconciles_and_lists_letters_only_under_it(rig, deployment):
    for folder in ("web", "other"):
        rig.deliver(consumer(lambda claim: object()), rig.put(key=f"claims/{folder}/dead"))
        rig.put(key=f"claims/{folder}/lost")
    web = Client("test", name="app", prefix="claims/web/")
    assert [x.key for x in web.letters()] == ["claims/web/dead"]
    assert web.reconcile() == []  # as for the command, they are too young
    found = [(x.key, x.sent) for x in web.reconcile(fix=True, older_than=0)]
    assert found == [("claims/web/dead", False), ("claims/web/lost", True)]
