"""A diamond on the emulator: a and b, c after both, d after c."""

import json

import pytest

from claimcheck.stage.status import wait_for
from tests.support.stage import Stage, eventually


@pytest.fixture
def diamond(host):
    return Stage(host, "diamond")


def steps(stage, key, version):
    return {x.consumer: x for x in wait_for(stage.deployment, [(key, version)], 120)}


def test_each_step_commits_once_and_a_replay_runs_only_what_follows(diamond):
    claim = "claims/whole", diamond.put("claims/whole", type="invoice")
    first = steps(diamond, *claim)
    assert {(x.state, x.commits) for x in first.values()} == {("done", 1)}
    assert first["d"].result.endswith(f"({first['a'].result},{first['b'].result}))")
    diamond.cli("replay", "whole", "--consumer=a")
    again = steps(diamond, *claim)
    assert {name: x.commits for name, x in again.items()} == {"a": 2, "b": 1, "c": 2, "d": 2}
    assert again["a"].result != first["a"].result
    assert again["d"].result.endswith(f"({again['a'].result},{first['b'].result}))")


def test_a_dead_upstream_is_announced_and_waited_for_and_a_redrive_completes_the_chain(diamond):
    key = "claims/broken"
    version = diamond.put(key, type=None, Tagging="claim-type=invoice&reject=a")
    found = steps(diamond, key, version)
    assert [(found[x].state, found[x].waiting_for) for x in "cd"] == [("waiting", ("a",))] * 2
    assert "a is dead" in diamond.cli("status", "broken", expect=1).out
    assert diamond.sweep() == {"unfinished": {}}

    url = diamond.sqs.get_queue_url(QueueName="deaths")["QueueUrl"]
    (message,) = eventually(lambda: diamond.sqs.receive_message(QueueUrl=url).get("Messages"))
    detail = json.loads(message["Body"])["detail"]
    assert (detail["consumer"], detail["reason"], detail["key"]) == ("a", "rejected", key)
    assert "invoice" not in message["Body"]

    tags = {"TagSet": [{"Key": "claim-type", "Value": "invoice"}]}
    diamond.s3.put_object_tagging(Bucket=diamond.bucket, Key=key, Tagging=tags)
    diamond.cli("dlq", "redrive", "broken", "--consumer=a")
    assert {x.state for x in steps(diamond, key, version).values()} == {"done"}


def test_steps_after_a_skipped_one_are_skipped(diamond):
    upload = ["upload", "-", "--id=other", "--type=letter", "--wait", "--json"]
    (item,) = diamond.cli(*upload, stdin="text").items
    assert [x["state"] for x in item["consumers"]] == ["skipped", "done", "skipped", "skipped"]
    assert diamond.sweep() == {"unfinished": {}}
