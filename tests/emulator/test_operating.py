"""From an alarm to a recovered claim, under the operator's policy."""

import socket
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest

from claimcheck.ledger.table import Ledger
from claimcheck.local.environment import client_environment
from claimcheck.model.checks import Check
from claimcheck.model.letters import letter_attributes
from claimcheck.stage.queues import in_batches
from tests.support.claims import zipped
from tests.support.rig import QUEUE_ARN
from tests.support.stage import CLAIMCHECK, eventually, shell

ASSESSOR = "damage-assessment"


@pytest.fixture
def probe(stage):
    """The probe consumer, left polling and with empty queues."""
    config = stage.config("probe")
    stage.sqs.purge_queue(QueueUrl=config.dlq_url)
    yield config
    for url in (config.queue_url, config.dlq_url):
        stage.sqs.purge_queue(QueueUrl=url)
    stage.cli("resume", "probe")


def unfinished(stage, under, *flags):
    ran = stage.cli(
        "reconcile", "--older-than=0", "--consumer=probe", "--json", *flags, expect=None
    )
    return {
        (x["key"], x["version_id"], x["state"]) for x in ran.items if x["key"].startswith(under)
    }


def test_a_mistyped_tag_is_explained_fixed_and_leaves_no_letter(stage):
    stage.put("claims/typo.zip", zipped(), None, Tagging="ClaimType=atuo&team=north")
    stage.settled("typo", ASSESSOR)
    stage.settled("typo", "archive")
    (letter,) = stage.letters("typo", "--consumer", ASSESSOR)
    assert (letter["reason"], letter["letters"]) == ("unknown_type", 1)
    assert letter["readable_until"] >= str(datetime.now(UTC).date() + timedelta(18))
    shown = stage.cli("status", "typo", expect=1).out.splitlines()
    assert any(line.strip().startswith("claimcheck tag s3://") for line in shown)
    assert "is not one of" in stage.cli("tag", "typo", "--type", "atuo", expect=2).err

    assert f"Reopened for: {ASSESSOR}\n" in stage.cli("tag", "typo", "--type", "Auto").out
    assert stage.settled("typo", ASSESSOR)[0].result["verdict"] == "ready_for_adjuster"
    assert stage.letters("typo", "--consumer", ASSESSOR) == []
    tags = stage.s3.get_object_tagging(Bucket=stage.bucket, Key="claims/typo.zip")["TagSet"]
    assert {tag["Key"]: tag["Value"] for tag in tags} == {"claim-type": "auto", "team": "north"}


def test_tag_reopens_a_skipped_version_even_behind_a_delete_marker(stage):
    version = stage.put("claims/misfiled.zip", zipped(), "home")
    assert stage.settled("misfiled", ASSESSOR)[0].state == "skipped"
    stage.s3.delete_object(Bucket=stage.bucket, Key="claims/misfiled.zip")
    assert "--version-id" in stage.cli("tag", "misfiled", "--type", "auto", expect=1).err
    stage.cli("tag", "misfiled", "--type", "auto", f"--version-id={version}")
    assert stage.settled("misfiled", ASSESSOR)[0].state == "done"


def test_replay_runs_one_consumer_again(stage):
    version = stage.put("probe/again", b"fine")
    stage.settled("probe/again", "probe")
    stage.cli("replay", "probe/again", "--consumer", "probe")
    done = ("probe/again", version, "done")
    eventually(lambda: stage.outcomes("probe").count(done) == 2)
    eventually(lambda: stage.outcomes("archive").count(done) == 1)


def test_a_redrive_ends_even_if_its_letters_fail_again_at_once(stage, probe):
    keys = [f"probe/hopeless-{n}" for n in range(12)]
    for key in keys:
        stage.put(key, b"reject")
    eventually(lambda: stage.depth(probe.dlq_url) == 12)
    assert len(stage.cli("dlq", "redrive", "--consumer=probe", "--json").items) == 12
    eventually(lambda: stage.depth(probe.dlq_url) == 12 and not stage.depth(probe.queue_url))
    assert {x["key"] for x in stage.letters("--consumer=probe")} == set(keys)

    discard = ["dlq", "discard", "--consumer=probe"]
    assert "--rate" in stage.cli(*discard, "--yes", "--rate=nan", expect=2).err
    assert "--yes" in stage.cli(*discard, expect=1).err
    stage.cli(*discard, keys[0], stdin="y\n")
    assert stage.depth(probe.dlq_url) == 11
    stage.cli(*discard, "--yes")
    assert stage.depth(probe.dlq_url) == 0
    assert {stage.settled(key, "probe")[0].state for key in keys} == {"discarded"}


def test_discarding_a_stale_letter_leaves_done_alone(stage, probe):
    version = stage.put("probe/finished", b"fine")
    stage.settled("probe/finished", "probe")
    body = Check(stage.bucket, "probe/finished", version, 4, datetime.now(UTC)).to_body()
    for _ in range(2):
        stage.sqs.send_message(QueueUrl=probe.dlq_url, MessageBody=body)
    assert [(x["state"], x["letters"]) for x in stage.letters("--consumer=probe")] == [("done", 2)]
    stage.cli("dlq", "discard", "--consumer=probe", "--yes")
    assert stage.settled("probe/finished", "probe")[0].state == "done"


def test_reconcile_recovers_a_purged_queue(stage, probe):
    stage.cli("pause", "probe")
    keys = ["probe/lost/a", "probe/lost/a", "probe/lost/b"]
    first, second, other = ((key, stage.put(key, b"fine")) for key in keys)
    lost = {(*first, "pending"), (*other, "pending")}
    eventually(lambda: stage.depth(probe.queue_url) == 3)
    shown = stage.cli("info", "--json").json["consumers"]["probe"]
    assert (shown["paused"], shown["backlog"]) == (True, 3)
    assert "paused or behind" in stage.cli("status", "probe/lost/b").out
    assert stage.cli("reconcile", "--consumer=probe", "--json").json == {
        "items": [],  # too young
        "queues": {"probe": {"queue": 3, "dlq": 0}},
    }
    stage.sqs.purge_queue(QueueUrl=probe.queue_url)
    stage.cli("resume", "probe")

    assert unfinished(stage, "probe/lost/") == lost
    assert unfinished(stage, "probe/lost/", "--fix") == {*lost, (*second, "waiting")}
    assert [len(stage.settled(key, "probe", ["done"])) for key in keys] == [2, 2, 1]
    assert unfinished(stage, "probe/lost/") == set()


def test_the_sweep_sends_a_lost_check_once_its_consumer_is_resumed(stage, probe):
    stage.cli("pause", "probe")
    stage.put(key := "probe/swept", b"fine")
    eventually(lambda: stage.depth(probe.queue_url))
    stage.sqs.purge_queue(QueueUrl=probe.queue_url)
    assert stage.row("probe", key) is None

    swept = stage.sweep()
    assert swept["unfinished"]["probe"] >= 1
    assert ("probe" in swept.get("repaired", {}), stage.depth(probe.queue_url)) == (False, 0)
    kept = stage.row("probe", key)
    assert (kept.reason, kept.expires_at) == ("unfinished", None)

    stage.cli("resume", "probe")
    assert stage.sweep()["repaired"]["probe"] >= 1
    assert stage.settled(key, "probe")[0].state == "done"
    assert stage.row("probe", key).reason is None


def test_the_sweep_makes_a_lost_letter_again_from_a_row_that_the_index_lists(stage, probe):
    stage.put(key := "probe/unlettered", b"reject")
    stage.settled(key, "probe")
    stage.sqs.purge_queue(QueueUrl=probe.dlq_url)
    stage.sweep()
    (letter,) = stage.letters(key, "--consumer=probe")
    assert (letter["reason"], letter["letters"]) == ("rejected", 1)

    # A reader that is refused the index scans instead, which would hide a missing permission.
    with mock.patch.object(Ledger, "_read", autospec=True, side_effect=Ledger._read) as read:
        listed = stage.cli("list", "--state=dead", "--consumer=probe", "--json").items
    assert key in [x["key"] for x in listed]
    assert "scan" not in [call.args[1] for call in read.call_args_list]
    stage.cli("dlq", "discard", "--consumer=probe", "--yes")


def test_reconcile_leaves_a_dead_version_to_redrive_until_its_letter_is_gone(stage, probe):
    dead = {("probe/gone/a", stage.put("probe/gone/a", b"reject"), "dead")}
    stage.settled("probe/gone/a", "probe")
    fix = ["reconcile", "--older-than=0", "--consumer=probe", "--fix", "--json"]

    def sent():
        return [x["sent"] for x in stage.cli(*fix, expect=None).items if "gone/" in x["key"]]

    assert sent() == [False]
    stage.sqs.purge_queue(QueueUrl=probe.dlq_url)
    assert unfinished(stage, "probe/gone/") == dead
    assert sent() == [True]
    eventually(lambda: stage.letters("probe/gone/a", "--consumer=probe"))


def test_reconcile_recovers_a_purged_dlq(stage):
    version = stage.put("claims/forgotten.zip", zipped(), "atuo")
    stage.settled("forgotten", ASSESSOR)
    stage.lose_letters(ASSESSOR, "claims/forgotten.zip")
    tag_set = {"TagSet": [{"Key": "claim-type", "Value": "auto"}]}
    stage.s3.put_object_tagging(Bucket=stage.bucket, Key="claims/forgotten.zip", Tagging=tag_set)
    reconcile = ["reconcile", "--older-than=0", "--consumer", ASSESSOR]
    assert f"dead, sent     {version}" in stage.cli(*reconcile, "--fix", expect=None).out
    stage.settled("forgotten", ASSESSOR, ["done"])
    assert version not in stage.cli(*reconcile, expect=None).out


def test_keys_print_as_plain_text(stage):
    key = "claims/[bold red]x[/] :smile: \u202e\x9b31m.zip"
    stage.put(key, type="atuo")
    stage.settled(key, ASSESSOR)
    for command in (["status", key], ["dlq", "list", key], ["reconcile", "--older-than=0"]):
        out = stage.cli(*command, expect=1).out
        assert "claims/[bold red]x[/] :smile: \\u202e\\x9b31m.zip" in out
        assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "who", "says"),
    [
        (["status", "nothing"], "operator", "no claim 'nothing'"),
        (["status", "s3://other/a"], "operator", "uses the bucket"),
        (["dlq", "redrive", "nothing", "--consumer=probe"], "operator", "no claim 'nothing'"),
        (["pause", "archiv"], "operator", "no consumer 'archiv'; it has: archive"),
        (["info", "--stage", "qa"], "nobody", "access denied"),
        (["info"], "producer", "operator policy"),
        (["info", "--profile", "absent"], "operator", "could not be found"),
    ],
)
def test_a_problem_is_one_line(stage, arguments, who, says):
    ran = stage.cli(*arguments, who=who, expect=1)
    assert (ran.out, ran.err.count("\n")) == ("", 1)
    assert says in ran.err


@pytest.mark.parametrize(
    ("without", "stage_name", "says"),
    [
        ("", "qa", "stage 'qa' is not deployed"),
        ("_ACCESS_KEY", "dev", "no AWS credentials"),
        ("_REGION", "dev", "no AWS region"),
    ],
)
def test_a_missing_stage_credentials_or_region_is_one_line(stage, without, stage_name, says):
    environment = {
        name: value
        for name, value in stage.emulator.environment.items()
        if not (without and without in name)
    }
    command = [*CLAIMCHECK, "info", "--name", stage.name, "--stage", stage_name]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert says in done.stderr


def test_a_shell_that_points_at_a_stopped_emulator_is_told_so(stage):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = client_environment(stage.emulator.folder, closed.getsockname()[1])
        ran = shell("info", cwd=stage.emulator.folder, env=environment)
    assert (ran.code, ran.err.count("\n")) == (1, 1)
    assert "an emulator that has stopped" in ran.err


def test_smoke(stage):
    points = stage.cli("smoke", "--purged", "--json").items
    assert [point["passed"] for point in points] == [True] * 6
    assert "20 quick versions of one key" in str(points)
    assert not [x for x in stage.letters() if "claimcheck-smoke" in str(x["key"])]
    s3, bucket = stage.deployment.client("s3"), stage.deployment.bucket
    assert "Versions" not in s3.list_object_versions(
        Bucket=bucket, Prefix="claims/claimcheck-smoke"
    )


def test_smoke_fails_when_a_consumer_does_not_answer(stage):
    stage.cli("pause", "archive")
    try:
        assert "archive: pending" in stage.cli("smoke", "--timeout=2", expect=1).out
    finally:
        stage.cli("resume", "archive")


# What a killed command had hidden comes back in 6 s rather than 50.
BRIEF_HOLDS = """
from claimcheck.ops import scan
scan.MIN_HOLD_SECONDS, scan._LETTERS_PER_SECOND = 6, 10**6
import claimcheck.cli.__main__
"""


@pytest.mark.scale
def test_a_thousand_letters(stage, probe):
    config = probe
    stage.cli("pause", "probe")
    reasons = {f"probe/bulk-{n}": "rejected" if n % 5 < 3 else "crashed" for n in range(1000)}
    entries = []
    for key, reason in reasons.items():
        check = Check(stage.bucket, key, "v1", 1, datetime.now(UTC))
        attributes = letter_attributes(config, check, reason, "in bulk", QUEUE_ARN)
        entries.append({"MessageBody": check.to_body(), "MessageAttributes": attributes})
    stage.sqs.purge_queue(QueueUrl=config.dlq_url)
    assert in_batches(stage.sqs.send_message_batch, config.dlq_url, entries) == {}
    for _ in range(2):
        assert {x["key"]: x["reason"] for x in stage.letters("--consumer=probe")} == reasons

    redrive = ["dlq", "redrive", "--consumer=probe", "--reason=rejected"]
    assert len(stage.cli(*redrive, "--dry-run", "--json").items) == 600
    assert stage.depth(config.queue_url) == 0
    command = [sys.executable, "-c", BRIEF_HOLDS, *redrive, "--rate=100", "--name", stage.name]
    with subprocess.Popen(command, env=stage.environment()) as first:
        eventually(lambda: stage.depth(config.queue_url) >= 300)
        first.kill()
    assert stage.depth(config.queue_url) < 600
    stage.cli(*redrive, "--rate=1000")  # which waits for whatever the first still hides

    queued = Counter()
    while batch := stage.sqs.receive_message(
        QueueUrl=config.queue_url, MaxNumberOfMessages=10, MessageAttributeNames=["All"]
    ).get("Messages"):
        # The letter's own attributes stay behind. With no dead row to revive, none is added.
        assert not any(message.get("MessageAttributes") for message in batch)
        queued.update(Check.parse(message["Body"], stage.bucket).key for message in batch)
    assert set(queued) == {key for key, reason in reasons.items() if reason == "rejected"}
    assert queued.total() <= 610  # the batch in hand at the kill may go twice
    assert stage.depth(config.dlq_url) == 400
