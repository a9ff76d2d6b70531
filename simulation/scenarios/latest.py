"""The versions of one key under "latest"."""

from simulation.search.handlers import SKIP, SUCCEED, Act, later
from simulation.search.promise import assert_promise
from simulation.search.scenario import raced, scenario


@raced(quick=(2, 1))
def overwrite_under_latest(stage):
    """A newer version comes at any moment. Neither runs twice, nor beside the other."""
    stage.deploy("a", versions="latest")
    v1, v2 = stage.upload(), stage.start_upload()
    stage.meanwhile(stage.finish_upload, version=v2)
    for _ in stage.race():
        assert_promise(stage)
        assert stage.state("a", v2) == "done"
        assert not stage.overlapped
        assert stage.lost_a_worker or stage.ran("a") in ([v2], [v1, v2])


@raced(quick=(1, 1))
def three_versions_under_latest(stage):
    """Whichever check comes first, only the newest runs."""
    stage.deploy("a", versions="latest")
    _, _, v3 = stage.upload(), stage.upload(), stage.upload()
    for _ in stage.race():
        assert_promise(stage)
        assert set(stage.ran("a")) == {v3}


@raced(quick=(1, 1))
def replay_under_latest(stage):
    """The current version is replayed as it is overwritten. The newer one has the last effect."""
    stage.deploy("a", versions="latest")
    v1 = stage.upload()
    stage.settle()
    v2 = stage.start_upload()
    stage.meanwhile(stage.finish_upload, version=v2)
    replay = stage.operator.replay("a", v1)
    for _ in stage.race():
        replay.again_if_stopped()
        stage.settle()
        assert_promise(stage)
        assert stage.ran("a")[-1] == v2


@raced(quick=(0, 1), full=(1, 1))
def correction_through_a_chain(stage):
    """Two versions reach a step that runs only the latest. The newer one has the last effect."""
    stage.deploy("a")
    stage.deploy("b", after=["a"], versions="latest")
    _, v2 = stage.upload(), stage.upload()
    for _ in stage.race():
        assert_promise(stage)
        assert not stage.overlapped
        assert set(stage.ran("b")) == {v2}


@scenario
def burst_behind_a_slow_version(stage):
    """More versions queue behind it than its row can name, and the newest still runs."""
    stage.deploy("a", versions="latest")
    first = stage.upload()
    stage.handler("a", first, Act(seconds=20))
    for _ in range(12):
        stage.settle(1)
        last = stage.upload()
    stage.settle()
    assert stage.ran("a") == [first, last]


@scenario
def newer_version_of_another_type(stage):
    """It replaces nothing, since the consumer will not run it."""
    stage.deploy("a", versions="latest", types=["auto"])
    v1, _ = stage.upload(type="auto"), stage.upload(type="home")
    stage.settle()
    assert stage.ran("a") == [v1]


@scenario
def undeleted(stage):
    """The key is deleted before its delivery. Once the marker has gone, the sweep has it run."""
    stage.deploy("a", versions="latest")
    v1, marker = stage.upload(), stage.delete()
    stage.settle()
    assert stage.ran("a") == []
    stage.delete(version=marker)
    stage.pass_days(1)
    stage.operator.sweep()
    stage.settle()
    assert stage.ran("a") == [v1]


def _correct_while_a_step_waits(stage, upstreams_act):
    stage.deploy("a")
    stage.deploy("b", after=["a"], versions="latest")
    v1 = stage.upload()
    stage.handler("b", v1, later(15))
    stage.settle(10)
    v2 = stage.upload()
    stage.handler("a", v2, upstreams_act._replace(seconds=20))
    stage.settle()
    return v1, v2


@scenario
def correction_upstream(stage):
    """A step's wait ends while its upstream is busy with a correction. It is not called again."""
    v1, v2 = _correct_while_a_step_waits(stage, SUCCEED)
    assert stage.ran("b") == [v1, v2]
    assert stage.state("b", v1) == "skipped"


@scenario
def correction_is_skipped_upstream(stage):
    """No event says so, and the step goes on all the same."""
    v1, _ = _correct_while_a_step_waits(stage, SKIP)
    assert stage.state("b", v1) == "done"
