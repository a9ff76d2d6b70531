"""A handler that raises `Later` or is throttled, and the answers that wake it."""

from simulation.search.handlers import FAIL, REJECT, SUCCEED, THROTTLED, later
from simulation.search.promise import assert_promise
from simulation.search.scenario import raced, scenario


def _start_waiting(stage, *acts, **settings):
    """Returns the version and its token, ten seconds after its first call."""
    stage.deploy("a", **settings)
    v1 = stage.upload()
    stage.handler("a", v1, *acts[:-1], then=acts[-1])
    stage.settle(10)
    return v1, stage.calls("a")[0].token


@scenario
def long_wait(stage):
    """It outlasts many checks, and duplicates neither end it nor add to those checks."""
    v1, _ = _start_waiting(stage, later(5000), REJECT)
    for _ in range(3):
        stage.send_check("a", v1)
    stage.settle(2000)
    assert stage.queued("a") == [v1]
    stage.settle()
    first, second = stage.calls("a")
    assert (second.at - first.at, second.note) == (5000, 1)


@raced(quick=(2, 1))
def wait_after_a_lost_check(stage):
    """A plain check stands in for the last wait's. The next wait does not take it for a spare."""
    v1, _ = _start_waiting(stage, later(100), later(1000), REJECT)
    stage.pause("a")
    stage.pass_days(15)
    stage.resume("a")
    stage.send_check("a", v1)
    for _ in stage.race():
        assert_promise(stage)


@scenario
def endless_wait(stage):
    """It ends as a dead letter after `max_wait_days`."""
    v1, _ = _start_waiting(stage, later(1000), max_wait_days=1 / 24)
    stage.settle(3600)
    assert stage.letters("a") == {v1: "wait_expired"}


@scenario
def throttled_handler(stage):
    """However often it is throttled, it keeps all its attempts."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, *[THROTTLED] * 4, FAIL, FAIL)
    stage.settle()
    assert stage.state("a", v1) == "done"


@scenario
def stall_through_overwrites(stage):
    """The version that takes over has been failing for as long as the one that it replaced."""
    stage.deploy("a", versions="latest")
    v1 = stage.upload()
    stage.handler("a", v1, then=THROTTLED)
    stage.settle(100)
    since = stage.row("a", v1)["failing_since"]
    v2 = stage.upload()
    stage.handler("a", v2, then=THROTTLED)
    stage.settle(100)
    assert stage.row("a", v2)["failing_since"] == since


@scenario
def long_poll_with_errors(stage):
    """Failures with a `Later` between them do not add up."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, FAIL, FAIL, later(10), FAIL, FAIL)
    stage.settle()
    assert stage.state("a", v1) == "done"


@scenario
def answer_ends_one_wait(stage):
    """The next call sees it at once. The wait after that is whole, and ends with no answer."""
    _, token = _start_waiting(stage, later(3000), later(3000), REJECT)
    stage.operator.wake(token, "yes")
    stage.settle()
    first, *rest = stage.calls("a")
    assert [(call.at - first.at, call.answer) for call in rest] == [(10, "yes"), (3010, None)]


@raced(quick=(1, 1))
def answer_at_any_moment(stage):
    """A first wake has the handler called. An answer that comes even then is soon seen."""
    _, token = _start_waiting(stage, later(3000))
    stage.operator.wake(token)
    stage.pause("a")
    stage.settle()
    stage.resume("a")
    answer = stage.operator.wake(token, "yes")
    for _ in stage.race(600):
        assert "yes" in [call.answer for call in stage.calls("a")] or not answer.finished


@raced(quick=(2, 1))
def answer_beside_a_commit(stage):
    """It may come too late to be seen, but it is not left in the finished row."""
    v1, token = _start_waiting(stage, later(3000), SUCCEED)
    stage.operator.wake(token)
    stage.operator.wake(token, "yes")
    for _ in stage.race():
        assert stage.state("a", v1) == "done"
        assert "answer" not in stage.row("a", v1)


@raced(quick=(0, 1))
def answer_beside_a_newer_version(stage):
    """The newer version queues behind the wait, or finds it over. Either way it runs last."""
    v1, token = _start_waiting(stage, later(3000), SUCCEED)
    v2 = stage.upload()
    stage.operator.wake(token, "yes")
    for _ in stage.race():
        assert_promise(stage)
        assert stage.lost_a_worker or stage.ran("a") == [v1, v1, v2]


@scenario
def answer_for_a_dead_run(stage):
    """Its sender is told that it came too late, and a redrive still finds it."""
    _, token = _start_waiting(stage, later(5), REJECT)
    wake = stage.operator.wake(token, "yes")
    stage.settle()
    assert wake.refused
    stage.operator.redrive("a")
    stage.settle()
    assert [(call.note, call.answer) for call in stage.calls("a")][-1] == (1, "yes")


@scenario
def replay_during_a_wait(stage):
    """The new run has no note, and the old run's token does not fit it."""
    v1, token = _start_waiting(stage, later(3000))
    stage.operator.replay("a", v1)
    stage.settle(10)
    wake = stage.operator.wake(token, "yes")
    stage.settle(10)
    assert wake.refused
    assert [(call.run, call.note) for call in stage.calls("a")] == [(1, None), (2, None)]


@scenario
def tag_during_a_wait(stage):
    """The run goes on with its note."""
    v1, _ = _start_waiting(stage, later(3000), REJECT)
    stage.operator.tag(v1, "home")
    stage.settle()
    assert [(call.run, call.note) for call in stage.calls("a")] == [(1, None), (1, 1)]
