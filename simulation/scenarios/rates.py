"""A consumer with a rate."""

from itertools import pairwise

from simulation.search.handlers import CRASH
from simulation.search.promise import assert_promise
from simulation.search.scenario import raced, scenario


def _upload_many(stage, count, folder="x"):
    return [stage.upload(f"claims/{folder}/{number}") for number in range(count)]


def _gaps(stage):
    return [round(then.at - first.at, 3) for first, then in pairwise(stage.calls("a"))]


@raced(quick=(2, 1))
def two_claims_at_a_rate(stage):
    """They start ten seconds apart. Only a frozen handler may have its effect late."""
    stage.deploy("a", versions="unordered", rate_per_second=0.1)
    _upload_many(stage, 2)
    for _ in stage.race():
        assert_promise(stage)
        assert stage.lost_a_worker or min(_gaps(stage)) >= 10


@scenario
def burst_at_a_rate(stage):
    """Each start comes exactly one interval after the last."""
    stage.deploy("a", rate_per_second=0.1)
    _upload_many(stage, 4)
    stage.settle()
    assert _gaps(stage) == [10, 10, 10]


@scenario
def backlog_after_a_pause(stage):
    """Their turns have all passed, and they still start at the rate."""
    stage.deploy("a", rate_per_second=0.1)
    _upload_many(stage, 3)
    stage.settle(1)
    stage.pause("a")
    stage.settle(100)
    stage.resume("a")
    stage.settle()
    assert _gaps(stage) == [101, 10]


@scenario
def late_check_meets_the_next_turn(stage):
    """A check comes late but in its turn, just as the next one's turn comes."""
    stage.deploy("a", rate_per_second=0.5)
    _upload_many(stage, 3)
    stage.settle(0.5)
    stage.pause("a")
    stage.settle(3.5)
    stage.resume("a")
    stage.settle()
    assert _gaps(stage) == [4, 2]


@scenario
def other_tenant_after_a_pause(stage):
    """One folder's backlog has missed its turns. It does not keep both workers asleep."""
    stage.deploy("a", rate_per_second=2, rate_by="claims/*/")
    _upload_many(stage, 8)
    stage.settle(0)
    stage.pause("a")
    stage.settle(100)
    (other,) = _upload_many(stage, 1, folder="y")
    stage.resume("a")
    stage.settle(0)
    assert other in stage.ran("a")


@scenario
def backlog_is_discarded(stage):
    """Nobody holds its turns any more, so new claims do not wait behind them."""
    stage.deploy("a", rate_per_second=0.01)
    _, *backlog = _upload_many(stage, 5)
    for version in backlog:
        stage.settle(1)
        stage.operator.discard("a", version)
    stage.settle(200)
    _upload_many(stage, 2, folder="y")
    stage.settle()
    assert _gaps(stage)[-1] == 100


@scenario
def crashes_at_a_rate(stage):
    """A wait for its turn comes between each two, and the third is still the last."""
    stage.deploy("a", rate_per_second=0.002)
    v1 = stage.upload()
    stage.handler("a", v1, then=CRASH)
    stage.settle(3000)
    assert stage.letters("a") == {v1: "crashed"}
