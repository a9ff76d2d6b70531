"""One version with one consumer: its lease, its attempts, its crashes and its death."""

from itertools import pairwise

from simulation.search.deploys import MAX_ATTEMPTS, RETRY_SECONDS
from simulation.search.handlers import CRASH, FAIL, REJECT, Act
from simulation.search.promise import assert_promise
from simulation.search.scenario import raced, scenario


@raced(quick=(2, 1))
def duplicate_check(stage):
    """Two checks of one version commit once, and its handler never runs beside itself."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.send_check("a", v1)
    for _ in stage.race():
        assert len(stage.commits("a", v1)) == 1
        assert not stage.overlapped
        assert stage.lost_a_worker or stage.ran("a") == [v1]


@raced(quick=(2, 1))
def ledger_fault_costs_nothing(stage):
    """The claim has no attempt and no crash to spare, and a fault in the ledger takes neither."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, FAIL, FAIL, CRASH, CRASH)
    for _ in stage.race(faulty=["dynamodb"]):
        assert stage.lost_a_worker or stage.state("a", v1) == "done"


@raced(quick=(1, 1))
def failing_handler(stage):
    """A duplicate neither hurries the attempts nor adds to them, and the death has a letter."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, then=FAIL)
    stage.send_check("a", v1)
    for _ in stage.race():
        assert stage.letters("a") == {v1: "retries_exhausted"}
        assert stage.state("a", v1) == "dead"
        if not stage.lost_a_worker:
            times = [call.at for call in stage.calls("a")]
            assert all(then - first >= RETRY_SECONDS for first, then in pairwise(times))
            assert len(times) == MAX_ATTEMPTS or (stage.had_a_fault and len(times) < MAX_ATTEMPTS)


@raced(quick=(2, 1))
def rejection_or_success(stage):
    """Its first call rejects it and a second would not, so only one of the two may be told."""
    stage.deploy("a", announce=True)
    v1 = stage.upload()
    stage.handler("a", v1, REJECT)
    for _ in stage.race():
        assert_promise(stage)
        assert bool(stage.record.deaths) == (stage.state("a", v1) == "dead")


@scenario
def row_from_a_later_release(stage):
    """An attribute that this release does not know survives its writes."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, FAIL)
    stage.settle(5)
    stage.tables.put_item("a", stage.row("a", v1) | {"new": {"S": "value"}})
    stage.settle()
    assert (stage.state("a", v1), stage.row("a", v1).get("new")) == ("done", {"S": "value"})


@scenario
def dead_stays_dead(stage):
    """A duplicate event is no request to try again."""
    stage.deploy("a", versions="unordered")
    v1 = stage.upload()
    stage.handler("a", v1, REJECT)
    stage.settle()
    stage.send_check("a", v1)
    stage.settle()
    assert stage.state("a", v1) == "dead"


@scenario
def letter_cannot_be_sent(stage):
    """The letter is tried again until SQS takes it, and the handler is not."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, then=REJECT)
    stage.outage("send_message", 100)
    stage.settle()
    assert stage.letters("a") == {v1: "rejected"}
    assert stage.ran("a") == [v1]


@scenario
def late_tag(stage):
    """A claim that has waited for its tag still has all its attempts."""
    stage.deploy("a", types=["auto"])
    v1 = stage.upload(type=None)
    stage.handler("a", v1, FAIL, FAIL)
    stage.settle(40)
    stage.set_tag(v1, "auto")
    stage.settle()
    assert stage.state("a", v1) == "done"


@scenario
def crashes_with_an_outcome_between(stage):
    """Only three crashes in a row are a death."""
    stage.deploy("a")
    v1, v2 = stage.upload("claims/a"), stage.upload("claims/b")
    stage.handler("a", v1, CRASH, CRASH, FAIL, CRASH, CRASH)
    stage.handler("a", v2, CRASH, CRASH, CRASH)
    stage.settle()
    assert stage.state("a", v1) == "done"
    assert stage.letters("a") == {v2: "crashed"}


@scenario
def leases_lost_to_an_outage(stage):
    """Three outcomes that the ledger could not take are three failures, and no crashes."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, then=Act(seconds=5))
    for _ in range(MAX_ATTEMPTS):
        stage.settle_until_a_handler_runs()
        stage.outage("update_item", 30)
        stage.settle(30)
    stage.settle()
    assert stage.letters("a") == {v1: "retries_exhausted"}


@scenario
def endless_outage(stage):
    """A check that can never be seen through ends in the DLQ, where it raises the alarm."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.outage("update_item", 7200)
    stage.settle(3600)
    assert stage.letters("a") == {v1: "moved"}


@raced(quick=(2, 1))
def worker_renews_its_lease(stage):
    """A worker's handler outlasts its lease. If the worker freezes, a rival takes over."""
    stage.deploy("a", lease_seconds=30, timeout_seconds=120)
    v1 = stage.upload()
    stage.handler("a", v1, then=Act(seconds=40))
    for _ in stage.race():
        assert len(stage.commits("a", v1)) == 1
        assert stage.lost_a_worker or stage.ran("a") == [v1]
