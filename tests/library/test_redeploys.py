"""A version that is queued behind another comes back, whatever a deploy changes meanwhile."""

from datetime import timedelta

import pytest

from claimcheck import Later, consumer
from claimcheck.testing import Stage
from tests.support.scenes import (
    DAY,
    HOUR,
    KEY,
    command,
    recorder,
    states,
    statuses,
    upload_each,
)

HOLDS = {"retrying": TimeoutError(), "deferred": Later(600)}
CHANGES = {
    "a new glob": {"match": ["*.csv", "*.tsv"]},
    "a new prefix": {"prefix": "claims/"},
    "unordered": {"versions": "unordered"},
    "latest": {"versions": "latest"},
    "unordered with a new glob": {"versions": "unordered", "match": ["*.csv", "*.tsv"]},
}


def backlog(hold="retrying", **options):
    """The first version is held up, and two more are queued behind it."""
    stage, load = Stage(), recorder()
    if options.get("after"):
        stage.add_consumer("first", consumer(lambda claim: None))
    stage.add_consumer("load", load, match="*.csv", **options)
    load.faults["1"] = HOLDS[hold]
    upload_each(stage, "1", "2", "3")
    assert states(stage, "load") == [hold, "waiting", "waiting"]
    return stage, load


@pytest.mark.variations
@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("change", CHANGES)
def test_queued_versions_go_on_with_no_sweep_after_a_deploy(hold, change):
    stage, load = backlog(hold)
    stage.redeploy("load", **CHANGES[change])
    load.faults.clear()
    stage.settle(seconds=HOUR)
    if change == "latest":
        assert (states(stage, "load"), load.effects) == (["skipped", "skipped", "done"], ["3"])
    else:
        assert (states(stage, "load"), load.effects) == (["done"] * 3, ["1", "2", "3"])


@pytest.mark.variations
@pytest.mark.parametrize("change", CHANGES)
def test_queued_versions_go_on_when_the_one_ahead_dies_after_a_deploy(change):
    stage, load = backlog(max_attempts=6)
    stage.redeploy("load", **CHANGES[change])
    stage.settle(seconds=HOUR)
    assert load.effects == (["3"] if change == "latest" else ["2", "3"])


@pytest.mark.parametrize("change", ["a new glob", "unordered"])
def test_queued_versions_go_on_when_the_one_ahead_is_discarded_after_a_deploy(change):
    stage, load = backlog()
    stage.redeploy("load", **CHANGES[change])
    stage.discard(KEY, consumer="load", version_id=statuses(stage, "load")[0].version_id)
    stage.settle(seconds=HOUR)
    assert load.effects == ["2", "3"]


@pytest.mark.parametrize("hold", HOLDS)
def test_queued_versions_go_on_when_the_one_ahead_is_no_longer_covered(hold):
    stage, load = backlog(hold)
    stage.redeploy("load", since=stage.now - timedelta(seconds=150))
    stage.settle(seconds=HOUR)
    assert load.effects == ["2", "3"]
    # The first was begun and never ended, so it is reported until a person settles it.
    assert (stage.sweep(), command(stage, "status", KEY).code) == ({"load": 1}, 1)


def test_a_steps_queued_versions_go_on_when_it_inherits_a_new_coverage():
    stage, load = backlog(after=["first"])
    stage.redeploy("first", match=["*.csv", "*.tsv"])
    load.faults.clear()
    stage.settle(seconds=HOUR)
    assert load.effects == ["1", "2", "3"]


def test_a_steps_queued_versions_go_on_when_it_loses_its_upstream():
    stage, load = backlog(after=["first"])
    stage.redeploy("load", after=[])
    load.faults.clear()
    stage.settle(seconds=HOUR)
    assert load.effects == ["1", "2", "3"]


@pytest.mark.slow
def test_a_queued_version_that_is_no_longer_covered_is_kept_and_reported_until_it_is_again():
    stage, load = backlog()
    second = statuses(stage, "load")[1].version_id
    stage.redeploy("load", match="*.tsv")
    load.faults.clear()
    stage.settle(seconds=60 * DAY)
    assert (stage.sweep(), stage.open(KEY, version_id=second).read()) == ({"load": 3}, b"2")
    stage.redeploy("load", match="*.csv")
    stage.settle(seconds=2 * DAY)
    assert (load.effects, stage.sweep()) == (["1", "2", "3"], {})


def test_queued_versions_whose_wake_is_lost_after_a_deploy_are_still_owed():
    stage, load = backlog()
    stage.redeploy("load", **CHANGES["a new glob"])
    stage._sqs.purge_queue("load/queue")
    load.faults.clear()
    stage.settle(seconds=2 * DAY)
    assert load.effects == ["1", "2", "3"]
