"""Steps that come after other consumers."""

from simulation.scenarios.order import hide_the_newest
from simulation.search.handlers import FAIL, REJECT, SKIP, later
from simulation.search.promise import assert_promise
from simulation.search.scenario import raced, scenario


def _deploy_a_chain(stage, **settings):
    stage.deploy("a", **settings)
    stage.deploy("b", after=["a"], **settings)


@raced(quick=(2, 1))
def chain_of_two(stage):
    """The step hears of the commit whatever befalls its upstream's delivery."""
    _deploy_a_chain(stage)
    v1 = stage.upload()
    for _ in stage.race():
        assert_promise(stage)
        assert len(stage.commits("a", v1)) == len(stage.commits("b", v1)) == 1


@raced(quick=(0, 1))
def two_versions_through_a_chain(stage):
    """Each step runs each version once, alone, and oldest first."""
    _deploy_a_chain(stage)
    v1, v2 = stage.upload(), stage.upload()
    for _ in stage.race():
        assert_promise(stage)
        assert not stage.overlapped
        assert stage.lost_a_worker or stage.ran("a") == stage.ran("b") == [v1, v2]


@raced(quick=(2, 0))
def step_after_an_unordered_consumer(stage):
    """It may be given the oldest version late, and then runs the newest again. Whichever ran first,
    they leave enough behind for an upload that later turns up between them."""
    stage.deploy("a", versions="unordered")
    stage.deploy("b", after=["a"])
    _, v2, v3 = stage.upload(), stage.start_upload(), stage.upload()
    for _ in stage.race():
        assert_promise(stage)
        hide_the_newest(stage)
        stage.finish_upload(v2)
        stage.settle()
        assert stage.ran("b")[-2:] == [v2, v3]


@raced(quick=(2, 0))
def upstream_is_replayed(stage):
    """The step ends on the new result, although a spare check may have read the old one."""
    _deploy_a_chain(stage)
    v1 = stage.upload()
    stage.settle()
    stage.send_check("b", v1)
    replay = stage.operator.replay("a", v1)
    for _ in stage.race():
        replay.again_if_stopped()
        stage.settle()
        assert_promise(stage)
        inputs = [result["inputs"]["a"]["call"] for result in stage.commits("b", v1)]
        assert inputs == sorted(set(inputs))


@scenario
def commit_cannot_be_announced(stage):
    """The check stays until EventBridge has taken the announcement."""
    _deploy_a_chain(stage)
    v1 = stage.upload()
    stage.outage("put_events", 100)
    stage.settle()
    assert stage.ran("a") == stage.ran("b") == [v1]


@scenario
def one_branch_dies_in_a_replay(stage):
    """`invoice` never puts the new `net` beside a `round` that stands on the old `tax`."""
    stage.deploy("extract")
    stage.deploy("net", after=["extract"])
    stage.deploy("tax", after=["extract"])
    stage.deploy("round", after=["tax"])
    stage.deploy("invoice", after=["net", "round"])
    v1 = stage.upload()
    stage.settle()
    stage.handler("tax", v1, REJECT)
    stage.operator.replay("extract", v1)
    stage.settle()
    assert stage.ran("net") == [v1, v1]
    assert stage.ran("invoice") == [v1]


@raced(quick=(1, 0), full=(1, 1))
def join_beside_a_replay(stage):
    """A spare check reads the branches while a replay flows down them. The join never mixes."""
    stage.deploy("root")
    stage.deploy("left", after=["root"])
    stage.deploy("right", after=["root"])
    stage.deploy("join", after=["left", "right"])
    v1 = stage.upload()
    stage.settle()
    stage.send_check("join", v1)
    stage.operator.replay("root", v1)
    for _ in stage.race():
        assert all(
            x.inputs["left"]["inputs"] == x.inputs["right"]["inputs"] for x in stage.calls("join")
        )


@scenario
def retagged_while_a_step_waits(stage):
    """The step is not called again for a type that it does not take."""
    _deploy_a_chain(stage, types=["auto"])
    v1 = stage.upload()
    stage.handler("b", v1, later(1000))
    stage.settle(10)
    stage.operator.tag(v1, "home")
    stage.settle()
    assert stage.state("b", v1) == "skipped"


@scenario
def upstream_commits_during_a_wait(stage):
    """The step's note is about the old inputs, so it begins a new run."""
    _deploy_a_chain(stage)
    v1 = stage.upload()
    stage.handler("b", v1, later(1000))
    stage.settle(10)
    stage.operator.replay("a", v1)
    stage.settle()
    assert [(call.run, call.note) for call in stage.calls("b")] == [(1, None), (2, None)]


@scenario
def upstream_commits_after_an_approval(stage):
    """A dead step kept an answer for its redrive. That answer does not cover new inputs."""
    _deploy_a_chain(stage)
    v1 = stage.upload()
    stage.handler("b", v1, later(10), REJECT)
    stage.settle()
    stage.operator.wake(stage.calls("b")[0].token, "approved")
    stage.settle()
    stage.operator.replay("a", v1)
    stage.settle()
    assert [call.answer for call in stage.calls("b")] == [None, None, None]


@scenario
def step_is_blocked_after_an_effect(stage):
    """An older version has an effect, and its upstream then skips it. The newest runs again now."""
    _deploy_a_chain(stage)
    v1, v2 = stage.upload(), stage.upload()
    stage.settle()
    stage.handler("b", v1, FAIL)
    stage.operator.replay("b", v1)
    stage.settle(5)
    stage.handler("a", v1, SKIP)
    stage.operator.replay("a", v1)
    stage.settle()
    assert stage.ran("b") == [v1, v2, v1, v2]
