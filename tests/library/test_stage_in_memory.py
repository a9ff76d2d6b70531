import os
import subprocess
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import boto3
import pytest

from claimcheck import ClaimCheckError, Reject, consumer
from claimcheck.cdk import SettingsError
from claimcheck.client import NoSuchClaim
from claimcheck.client import Stage as Client
from claimcheck.ledger import table as ledger_table
from claimcheck.testing import Stage
from tests.support.either_stage import CONSUMERS, EitherStage


class TestInMemory(EitherStage):
    @pytest.fixture
    def site(self):
        stage = Stage()
        for name, (source, options) in CONSUMERS.items():
            exec(source, module := {})
            stage.add_consumer(name, module["handler"], **options)
        return SimpleNamespace(stage=stage, upload=stage.upload)


@pytest.fixture
def stage(loader):
    stage = Stage()
    stage.add_consumer("load", loader)
    return stage


CHAIN = """
import sys
sys.modules.update(dict.fromkeys(["aws_cdk", "jsii", "constructs", "typer", "rich", "click"]))
from claimcheck import consumer
from claimcheck.ledger import table as ledger_table
from claimcheck.testing import Stage

stage = Stage()

@consumer
def first(claim):
    if len(stage.failures) < 9:
        raise TimeoutError("the service is down")
    return 1

stage.add_consumer("a", first)
stage.add_consumer("b", consumer(lambda claim: claim.upstream["a"].result + 1), after=["a"])
stage.add_consumer("c", consumer(lambda claim: claim.upstream["b"].result + 1), after=["b"])
stage.upload(b"", id="x")
start = stage.now
stage.settle()
assert [(x.attempts, x.result) for x in stage.status("x")] == [(10, 1), (1, 2), (1, 3)]
assert (stage.now - start).total_seconds() > 3600
assert str(stage.failures[0].error) == "the service is down"
"""


@pytest.mark.slow
def test_an_hour_of_retries_in_a_chain_needs_no_cdk_node_or_account():
    subprocess.run([sys.executable, "-c", CHAIN], env={"PATH": ""}, check=True)


def test_a_test_sees_what_a_handler_raised(stage, loader):
    loader.faults["a"] = refusal = Reject("no")
    sent = stage.upload(b"a", id="a")
    stage.settle()
    (failure,) = stage.failures
    assert (failure.consumer, failure.key, failure.error) == ("load", sent.key, refusal)


def test_an_event_that_comes_twice_runs_once(stage, loader):
    stage.upload(b"a", id="a", event="twice")
    assert len(stage._sqs.queues["load/queue"]) == 2
    stage.settle()
    assert loader.loaded == ["a"]


@pytest.mark.parametrize(("versions", "order"), [("ordered", "12"), ("unordered", "21")])
def test_a_late_event_reorders_only_an_unordered_consumer(loader, versions, order):
    stage = Stage()
    stage.add_consumer("load", loader, versions=versions)
    stage.upload(b"1", key="suppliers/a.csv", delay=3600)
    stage.upload(b"2", key="suppliers/a.csv")
    stage.settle()
    assert "".join(loader.loaded) == order


def test_an_event_that_never_comes_is_repaired_by_the_days_sweep(stage, loader):
    stage.upload(b"a", id="a", event="never")
    stage.settle()
    start = stage.now
    stage.settle(seconds=3600)
    assert (loader.loaded, stage.now - start) == ([], timedelta(hours=1))
    stage.settle(seconds=86_400)
    assert (loader.loaded, stage.sweep()) == (["a"], {})


def test_a_consumer_that_is_added_later_is_not_backfilled(stage, loader):
    stage.upload(b"a", id="a")
    stage.add_consumer("later", loader)
    assert stage.sweep() == {"later": 1}
    stage.settle()
    assert [x.state for x in stage.status("a")] == ["pending", "done"]


def test_a_letter_outlasts_its_queues_retention(stage, loader):
    loader.faults["a"] = Reject("no")
    stage.upload(b"a", id="a")
    stage.settle(seconds=40 * 86_400)
    assert len(stage.redrive(reason="rejected")) == 1
    assert stage.wait("a")[0].state == "done"


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"max_atempts": 3}, "did you mean 'max_attempts'"),
        ({"after": ["nobody"]}, "unknown consumer"),
        ({"types": ["auto"]}, "the stage lists none"),
    ],
)
def test_options_are_refused_as_the_construct_refuses_them(stage, loader, options, says):
    with pytest.raises(SettingsError, match=says):
        stage.add_consumer("other", loader, **options)


def test_a_handler_has_its_environment_and_the_real_clock_and_both_are_put_back():
    stage = Stage(types=["auto"])
    handler = consumer(lambda claim: [os.environ["TABLE"], time.time()])
    stage.add_consumer("read", handler, types=["auto"], environment={"TABLE": "t"})
    stage.upload(b"", id="a", type="auto", delay=7200)
    stage.settle()
    table, seen = stage.status("a")[0].result
    assert (table, seen <= time.time()) == ("t", True)
    assert ("TABLE" in os.environ, ledger_table.time) == (False, time)


@pytest.mark.slow
def test_it_works_beside_moto(moto):
    @consumer
    def handler(claim):
        boto3.client("s3").put_object(Bucket="mine", Key=claim.key, Body=claim.open())

    boto3.client("s3").create_bucket(Bucket="mine")
    stage = Stage()
    stage.add_consumer("copy", handler)
    assert stage.wait(stage.upload(b"abc", id="a"))[0].state == "done"
    assert boto3.client("s3").get_object(Bucket="mine", Key="claims/a")["Body"].read() == b"abc"


def test_a_name_never_means_a_file_of_this_machine(stage, tmp_path):
    (path := tmp_path / "theirs.csv").write_text("a")
    stage.upload(path)
    with pytest.raises(NoSuchClaim):
        stage.status(str(path))


def test_discarding_everything_must_be_asked_for(stage):
    with pytest.raises(ClaimCheckError, match="name a claim or a reason"):
        stage.discard(None)


def test_a_client_with_a_prefix_keeps_to_it(rig, deployment):
    for key in ("claims/web/a", "claims/other/a"):
        rig.deliver(consumer(lambda claim: object()), rig.put(key=key))
    web = Client("test", name="app", prefix="claims/web/")
    assert [x.key for x in web.list()] == [web.status("a")[0].key] == ["claims/web/a"]
    assert [x.key for x in web.redrive()] == ["claims/web/a"]
    assert [x.key for x in web.replay(consumer="reader", since="1h")] == ["claims/web/a"]
    with pytest.raises(NoSuchClaim):
        web.status("s3://payloads/claims/other/a")


def test_a_client_that_is_kept_learns_of_a_new_consumer(rig, deployment, monkeypatch):
    rig.put()
    client = Client("test", name="app")
    assert len(client.status("a")) == 1
    rig.configure(name="second", table="second")
    rig.publish()
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert len(client.status("a")) == 2
