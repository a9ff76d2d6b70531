"""Trying a mirror's handler with `testing.run` and `claimcheck run`, and what commands print."""

import json
from pathlib import Path
from unittest import mock

import boto3
import pytest

from claimcheck import Reject, Skip, consumer, testing
from claimcheck.model.errors import UsageError
from claimcheck.stage.deployment import Deployment
from tests.library.test_running import own_imports, run, write
from tests.support.scenes import KEY, command

SEEN = "[claim.deleted, claim.key, claim.size, claim.previous]"


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    (tmp_path / "cdk.json").write_text("{}")
    (tmp_path / "in.txt").write_text("one two")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Deployment, "environment_of", lambda *_: {})
    monkeypatch.setattr(Deployment, "region", "us-east-1")


@pytest.fixture
def stage():
    """Its mirror has indexed `KEY`, and rejects the text `bad` and the deletion that follows."""

    @consumer
    def index(claim):
        if claim.size == len("bad") or claim.previous == "stuck":
            raise Reject("no")
        stage.idempotency_key = claim.idempotency_key
        return None if claim.deleted else claim.open().read().decode()

    stage = testing.Stage(retention_days=None, types=["text", "photo"])
    stage.add_consumer("index", index, versions="mirror", types=["text"])
    stage.add_consumer("step", consumer(lambda claim: "stepped"), after=["index"])
    put(stage, "first")
    return stage


def put(stage, text, type="text"):
    stage.upload(text.encode(), key=KEY, type=type)
    stage.settle()


def run_deployed(stage, name, expression, *flags):
    write("functions/tried", f"return {expression}")
    with own_imports():
        return command(stage, "run", name, "--claim", KEY, "--code", "functions/tried", *flags)


def test_a_tested_deletion_is_empty_and_has_the_last_result_as_json():
    @consumer
    def handler(claim):
        listed = boto3.client("s3").list_objects_v2(Bucket=claim.bucket).get("Contents", [])
        return [claim.deleted, claim.version_id, claim.tags, claim.metadata, claim.previous, listed]

    ran = testing.run(handler, deleted=True, previous={"ids": (1, 2)})
    assert ran.result == [True, "", {}, {}, {"ids": [1, 2]}, []]


def test_an_empty_payload_is_no_deletion():
    handler = consumer(lambda claim: [claim.deleted, claim.previous])
    assert testing.run(handler, b"", previous=3).result == [False, 3]


@pytest.mark.parametrize(
    "given", [{}, {"deleted": True, "payload": b""}, {"deleted": True, "tags": {"a": "b"}}]
)
def test_a_test_gives_a_payload_or_a_deletion(given):
    with pytest.raises(UsageError, match="deleted"):
        testing.run(consumer(lambda claim: None), **given)


def skip(claim):
    raise Skip("not mine")


@pytest.mark.parametrize(
    ("slip", "says"), [(lambda claim: claim.path(), "Test claim.deleted"), (skip, "raised Skip")]
)
def test_a_tested_deletion_refuses_what_a_stage_would(slip, says):
    with pytest.raises(Reject, match=says):
        testing.run(consumer(slip), deleted=True)


def test_run_tries_a_deletion_and_only_its_own_consumer_gets_the_last_result():
    write("functions/index", f"return {SEEN}")
    write("functions/step", f"return {SEEN}, claim.upstream['index'].result")
    ran = run("step", "--deleted", "docs/a.txt", "--previous", '{"n": 2}')
    assert json.loads(ran.out) == [[True, "docs/a.txt", 0, {"n": 2}], [True, "docs/a.txt", 0, None]]


@pytest.mark.parametrize(
    "words", ["in.txt --deleted a", "--deleted a --type t", "--deleted=", "in.txt --previous {"]
)
def test_run_refuses_flags_that_do_not_fit(words):
    write("functions/index", "pass")
    assert run("index", *words.split()).code == 2


@pytest.mark.parametrize(("mode", "outcome"), [("mirror", "rejected"), ("latest", "skipped")])
def test_run_refuses_a_skip_if_the_app_declares_a_mirror(mode, outcome):
    write("functions/index", "raise Skip('not mine')")
    Path("app.py").write_text(f"claims.add_consumer('index', versions={mode!r})")
    assert run("index", "in.txt", "--json").json["outcome"] == outcome


@pytest.mark.parametrize("name", ["index", "step"])
def test_run_copies_what_a_deployed_mirror_would_be_given(stage, name):
    last = {"index": "first", "step": "stepped"}[name]
    assert run_deployed(stage, name, SEEN).json == [False, KEY, 5, last]
    put(stage, "a picture", type="photo")
    assert run_deployed(stage, name, SEEN).json[:3] == [True, KEY, 0]


def test_run_sees_a_delete_that_the_mirror_has_not_and_its_step_would_not_start(stage):
    stage.delete(KEY)
    assert run_deployed(stage, "index", SEEN).json == [True, KEY, 0, "first"]
    assert "would not start" in run_deployed(stage, "step", SEEN).err


def test_run_has_the_deployed_idempotency_key_only_while_the_key_is_unchanged(stage):
    assert run_deployed(stage, "index", "claim.idempotency_key").json == stage.idempotency_key
    stage.upload(b"second", key=KEY, type="text")
    assert run_deployed(stage, "index", "claim.idempotency_key").json != stage.idempotency_key


def test_run_takes_no_version_of_a_mirrored_key(stage):
    assert run_deployed(stage, "index", SEEN, "--version-id", "v1").code == 2


def test_a_dead_deletion_is_blamed_on_no_version_and_needs_no_payload(stage):
    put(stage, "stuck")
    stage.delete(KEY)
    stage.settle()
    version_id = stage.status(KEY)[0].version_id
    for words in (["status", KEY], ["list"], ["dlq", "list"]):
        shown = command(stage, *words).out
        assert ("current" in shown, "rejected" in shown, version_id in shown) == (True, True, False)
    assert "not needed" in shown


def test_replay_counts_keys(stage):
    shown = command(stage, "replay", "--consumer", "index", "--since", "1d").out
    assert shown.splitlines()[:2] == [f"Sent {KEY} to index.", "Sent 1 key in all."]


@pytest.mark.parametrize(("text", "code"), [("first", 0), ("second", 0), ("bad", 1)])
def test_a_waited_upload_ends_whether_or_not_the_handler_is_called(stage, text, code):
    Path("a.csv").write_text(text)
    with mock.patch.object(stage._clock, "sleep") as sleep:
        # Nothing runs in memory unless it is made to, so the command's first pause delivers.
        def deliver(seconds):
            sleep.side_effect = None
            stage.settle()

        sleep.side_effect = deliver
        ran = command(stage, "upload", "a.csv", "--type", "text", "--wait")
    assert (ran.code, "pending" in ran.out) == (code, False)
