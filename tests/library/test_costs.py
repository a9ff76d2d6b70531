"""What a key's versions cost grows in step with their number, and no faster."""

import random
from collections import Counter

import pytest

from claimcheck import Later, Reject, Skip, consumer
from claimcheck.testing import Stage
from tests.support.scenes import KEY, MODES

COSTS = ("calls", "rows_read", "versions_listed")
FEW, MANY = 30, 300
# The default is the one case that is quick enough for `make test`.
everywhere = pytest.mark.parametrize(
    ("versions", "step"),
    [
        pytest.param(
            mode,
            step,
            id=f"{mode}-{'step' if step else 'alone'}",
            marks=[pytest.mark.scale] if step or mode != "ordered" else [],
        )
        for step in (False, True)
        for mode in MODES
    ],
)


class Key:
    """One key's versions, with the consumer `load`, which is a step or stands alone."""

    def __init__(self, versions, step):
        self.stage, self.calls, self.fault = Stage(), 0, None
        if step:
            self.stage.add_consumer("first", consumer(lambda claim: None), versions=versions)
        after = ["first"] if step else []
        self.stage.add_consumer("load", consumer(self._handle), versions=versions, after=after)

    def _handle(self, claim):
        self.calls += 1
        if self.fault:
            raise self.fault()

    def one_by_one(self, count):
        for _ in range(count):
            self.stage.upload(b"", key=KEY)
            self.stage.settle()

    def at_once(self, delays):
        for delay in delays:
            self.stage.upload(b"", key=KEY, delay=delay)

    def behind_a_retry(self, count):
        self.fault = TimeoutError
        self.stage.upload(b"", key=KEY)
        self.stage.settle(seconds=1)
        self.at_once([0] * (count - 1))
        self.stage.settle(seconds=10)
        self.fault = None

    def start_counting(self):
        self.calls = 0
        self.stage.usage.clear()

    def cost(self, newest="done"):
        """Delivers the rest, and makes sure that a low cost does not come from work left undone."""
        self.stage.settle()
        used = Counter(self.stage.usage)
        own = [x for x in self.stage.status(KEY) if x.consumer == "load"]
        assert (own[0].state, all(x.settled for x in own)) == (newest, True)
        return used


def assert_grows_at_most(times, cost):
    few, many = cost(FEW), cost(MANY)
    assert few["calls"]
    assert {x: (few[x], many[x]) for x in COSTS if many[x] > times * few[x]} == {}


ORDERS = {
    "in order": lambda count: [0] * count,
    "reversed": lambda count: range(count, 0, -1),
    "shuffled": lambda count: random.Random(count).sample(range(count), count),
}


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("order", ORDERS)
def test_a_burst(versions, step, order):
    def cost(count):
        key = Key(versions, step)
        key.at_once(ORDERS[order](count))
        used = key.cost()
        assert key.calls == (1 if versions == "latest" else count)
        return used

    assert_grows_at_most(12, cost)


@pytest.mark.slow
@everywhere
def test_a_backlog_behind_a_retrying_version(versions, step):
    def cost(count):
        key = Key(versions, step)
        key.behind_a_retry(count)
        return key.cost()

    assert_grows_at_most(12, cost)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("burst", [False, True], ids=["one by one", "burst"])
@pytest.mark.parametrize(
    ("fault", "ending"),
    [(lambda: Skip("no"), "skipped"), (lambda: Reject("no"), "dead")],
    ids=["skips", "rejects"],
)
def test_a_handler_that_skips_or_rejects_every_version(versions, step, burst, fault, ending):
    def cost(count):
        key = Key(versions, step)
        key.fault = fault
        key.at_once([0] * count) if burst else key.one_by_one(count)
        return key.cost(ending)

    assert_grows_at_most(12, cost)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("backlog", [1, 110])
def test_new_versions_cost_no_more_after_a_long_history(versions, step, backlog):
    """A backlog of 110 is more than one batch of rows. The allowance is for reading ahead, since
    a short history ends before the last page or batch is full."""

    def cost(history):
        key = Key(versions, step)
        key.one_by_one(history)
        key.start_counting()
        key.behind_a_retry(backlog)
        return key.cost()

    assert_grows_at_most(1.5, cost)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize(("action", "ending"), [("discard", "discarded"), ("redrive", "done")])
def test_settling_a_keys_dead_versions_in_bulk(versions, step, action, ending):
    def cost(count):
        key = Key(versions, step)
        key.fault = lambda: Reject("no")
        key.one_by_one(count)
        key.fault = None
        key.start_counting()
        getattr(key.stage, action)(reason="rejected")
        used = key.cost(ending)
        assert key.calls == (0 if action == "discard" else 1 if versions == "latest" else count)
        assert versions == "latest" or used["deliveries"] == key.calls
        return used

    assert_grows_at_most(12, cost)


@pytest.mark.slow
@everywhere
def test_a_bulk_replay(versions, step):
    def cost(count):
        key = Key(versions, step)
        key.one_by_one(count)
        key.start_counting()
        key.stage.replay(consumer="first" if step else "load", since="1d")
        used = key.cost()
        assert key.calls == (1 if versions == "latest" else count)
        return used

    assert_grows_at_most(12, cost)


def test_ten_versions_through_a_chain_of_three_take_at_most_45_deliveries():
    stage, runs = Stage(), []
    for name, after in {"a": [], "b": ["a"], "c": ["b"]}.items():
        stage.add_consumer(name, consumer(lambda claim: runs.append(1)), after=after)
    for _ in range(10):
        stage.upload(b"", key=KEY)
    stage.settle()
    assert len(runs) == 30
    assert stage.usage["deliveries"] <= 45


@pytest.mark.parametrize(("versions", "calls"), [("ordered", 5), ("latest", 5), ("unordered", 4)])
def test_a_first_delivery_makes_four_or_five_calls(loader, versions, calls):
    stage = Stage()
    stage.add_consumer("load", loader, versions=versions)
    stage.usage.clear()
    stage.upload(b"a", key=KEY)
    stage.settle()
    assert (stage.usage["calls"], stage.usage["rows_read"]) == (calls, 0)


@pytest.mark.slow
def test_a_backlog_that_an_earlier_release_queued():
    """That release only marked the row ahead as followed."""

    def cost(count):
        key = Key("ordered", step=False)
        key.behind_a_retry(count)
        for item in key.stage._tables.tables["load"].values():
            for name in ("followers", "ahead", "owed"):
                item.pop(name, None)
        key.start_counting()
        used = key.cost()
        assert used["deliveries"] == key.calls == count
        return used

    assert_grows_at_most(12, cost)


def test_more_followers_than_a_row_can_name_are_each_woken_once():
    key = Key("ordered", step=False)
    key.fault = lambda: Later(86_400)
    first, *rest = (key.stage.upload(b"", key=KEY) for _ in range(25))
    for each in rest[:12]:  # each discard has the next version queue behind the first
        key.stage.settle(seconds=1)
        key.stage.discard(each, consumer="load")
    key.stage.settle(seconds=1)
    key.fault = None
    key.stage.discard(first, consumer="load")
    key.start_counting()
    key.stage.settle(seconds=60)
    assert key.calls == key.stage.usage["deliveries"] == 12


@pytest.mark.slow
def test_a_bulk_replay_of_an_upstream_that_is_slower_than_its_step():
    def cost(count):
        key = Key("ordered", step=True)
        key.one_by_one(count)
        key.stage.redeploy("first", rate_per_second=1)
        key.start_counting()
        key.stage.replay(consumer="first", since="1d")
        return key.cost()

    assert_grows_at_most(12, cost)
