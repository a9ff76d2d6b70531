"""The versions of one key under "ordered": taking turns, and restoring the order afterwards."""

from simulation.search.deploys import RETRY_SECONDS
from simulation.search.handlers import FAIL, REJECT, SKIP, Act, later
from simulation.search.promise import assert_promise
from simulation.search.scenario import raced, scenario


@raced(quick=(1, 1))
def two_versions(stage):
    """Whichever check comes first, each version runs once, alone, and oldest first."""
    stage.deploy("a")
    v1, v2 = stage.upload(), stage.upload()
    for _ in stage.race():
        assert_promise(stage)
        assert not stage.overlapped
        assert stage.lost_a_worker or stage.ran("a") == [v1, v2]


@raced(quick=(0, 1))
def three_versions(stage):
    """The same, with a version in the middle that both waits and is waited for."""
    stage.deploy("a")
    v1, v2, v3 = stage.upload(), stage.upload(), stage.upload()
    for _ in stage.race():
        assert_promise(stage)
        assert stage.lost_a_worker or not stage.overlapped
        assert stage.lost_a_worker or stage.ran("a") == [v1, v2, v3]


@raced(quick=(1, 1))
def overwrite(stage):
    """A newer version comes at any moment of the older one's delivery."""
    stage.deploy("a")
    v1, v2 = stage.upload(), stage.start_upload()
    stage.meanwhile(stage.finish_upload, version=v2)
    for _ in stage.race():
        assert_promise(stage)
        assert not stage.overlapped
        assert stage.lost_a_worker or stage.ran("a") == [v1, v2]


@raced(quick=(1, 1))
def older_version_dies(stage):
    """A death passes the turn on."""
    stage.deploy("a")
    v1, v2 = stage.upload(), stage.upload()
    stage.handler("a", v1, then=REJECT)
    for _ in stage.race():
        assert_promise(stage)
        assert (stage.state("a", v1), stage.state("a", v2)) == ("dead", "done")


@raced(quick=(1, 1))
def upload_ends_late(stage):
    """A multipart upload turns up between two versions, at any moment of the newest's delivery."""
    stage.deploy("a")
    stage.upload()
    stage.settle()
    v2, v3 = stage.start_upload(), stage.upload()
    stage.meanwhile(stage.finish_upload, version=v2)
    for _ in stage.race():
        assert_promise(stage)
        assert stage.ran("a")[-1] == v3


@raced(quick=(1, 1))
def replay_beside_a_newer_version(stage):
    """An older version is replayed at any moment of the newest's delivery."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.settle()
    v2 = stage.upload()
    replay = stage.operator.replay("a", v1)
    for _ in stage.race():
        replay.again_if_stopped()
        stage.settle()
        assert_promise(stage)
        assert len(stage.commits("a", v1)) > 1
        assert stage.ran("a")[-1] == v2


@raced(quick=(0, 1))
def redrive_of_two_versions(stage):
    """Both died, and a newer one is done. The operator sends them anyway, so that runs again."""
    stage.deploy("a")
    v1, v2, v3 = stage.upload(), stage.upload(), stage.upload()
    stage.handler("a", v1, REJECT)
    stage.handler("a", v2, REJECT)
    stage.settle()
    redrive = stage.operator.redrive("a", obsolete=True)
    for _ in stage.race():
        redrive.again_if_stopped()
        stage.settle()
        assert_promise(stage)
        assert stage.ran("a")[-1] == v3


@raced(quick=(1, 1))
def discard_beside_an_attempt(stage):
    """A replayed older version is given up, at any moment of an attempt that fails."""
    v1, v2 = _replay_the_older(stage, FAIL, FAIL, FAIL)
    stage.settle(RETRY_SECONDS - 1)
    stage.pause("a")
    stage.settle(1)
    stage.resume("a")
    discard = stage.operator.discard("a", v1)
    for _ in stage.race():
        discard.again_if_stopped()
        stage.settle()
        assert_promise(stage)
        assert stage.ran("a")[-1] == v2


@scenario
def older_event_is_lost(stage):
    """A version does not wait for a check that may never come."""
    stage.deploy("a")
    v1, v2 = stage.upload(event=False), stage.upload()
    stage.settle()
    assert stage.ran("a") == [v1, v2]


# A version that is queued, when a deploy comes.


def _queue_behind_a_retry(stage):
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, FAIL)
    stage.settle(5)
    v2 = stage.upload()
    stage.settle(5)
    return v1, v2


@scenario
def queued_as_the_mode_changes(stage):
    """It gave up its check, so it is woken even though the consumer no longer keeps order."""
    _, v2 = _queue_behind_a_retry(stage)
    stage.deploy("a", versions="unordered")
    stage.settle()
    assert stage.state("a", v2) == "done"


@scenario
def queued_behind_one_that_is_dropped(stage):
    """`since` moves past the version ahead, which will now never end."""
    _, v2 = _queue_behind_a_retry(stage)
    stage.deploy("a", since=stage.checks[v2].time.timestamp())
    stage.settle()
    assert stage.state("a", v2) == "done"


@scenario
def queued_as_the_coverage_widens(stage):
    """Both are still owed, so the sweep repairs them even after their checks have expired."""
    v1, v2 = _queue_behind_a_retry(stage)
    stage.deploy("a", match=[["*"]])
    stage.pause("a")
    stage.pass_days(15)
    stage.resume("a")
    stage.operator.sweep()
    stage.settle()
    assert stage.ran("a") == [v1, v1, v2]


@scenario
def queued_as_the_coverage_narrows(stage):
    """Neither can run any more, and the sweep reports both."""
    v1, v2 = _queue_behind_a_retry(stage)
    stage.deploy("a", prefix="elsewhere/")
    stage.pass_days(1)
    sweep = stage.operator.sweep()
    stage.settle()
    assert sweep.result == [("a", v1), ("a", v2)]


# A version that runs out of turn.


def _replay_the_older(stage, *acts):
    stage.deploy("a")
    v1, v2 = stage.upload(), stage.upload()
    stage.settle()
    stage.handler("a", v1, *acts)
    stage.operator.replay("a", v1)
    return v1, v2


@scenario
def replayed_older_version_dies(stage):
    """Its effects count although it has no commit, and its earlier commit stands."""
    v1, v2 = _replay_the_older(stage, REJECT)
    stage.settle()
    assert stage.ran("a") == [v1, v2, v1, v2]
    assert "result" in stage.row("a", v1)


@scenario
def replayed_older_version_waits_and_skips(stage):
    """It had its effects before its wait."""
    v1, v2 = _replay_the_older(stage, later(10), SKIP)
    stage.settle()
    assert stage.ran("a") == [v1, v2, v1, v2]


@scenario
def replayed_older_version_is_discarded(stage):
    """No delivery ends it, so the command has to restore the order."""
    v1, v2 = _replay_the_older(stage, FAIL)
    stage.settle(5)
    stage.operator.discard("a", v1)
    stage.settle()
    assert stage.ran("a") == [v1, v2, v1, v2]


@scenario
def replay_while_the_newest_waits(stage):
    """The newest began its job before the older version's effects, so it begins again."""
    stage.deploy("a")
    v1, v2 = stage.upload(), stage.upload()
    stage.handler("a", v2, later(1000))
    stage.settle(10)
    stage.operator.replay("a", v1)
    stage.settle()
    assert [(call.run, call.note) for call in stage.calls("a", v2)] == [(1, None), (2, None)]


@scenario
def redriven_together(stage):
    """The first leaves it to the second to restore the order, and the second has no effect."""
    stage.deploy("a")
    v1, v2, v3 = stage.upload(), stage.upload(), stage.upload()
    stage.handler("a", v1, REJECT, then=Act(seconds=5))
    stage.handler("a", v2, REJECT, then=SKIP)
    stage.settle()
    stage.operator.redrive("a", obsolete=True)
    stage.settle()
    assert stage.ran("a") == [v1, v2, v3, v1, v3]


# What shows that a version ran in turn.


def hide_the_newest(stage):
    """A delivery looks at a key's newest three versions anyway. So this puts three more on top,
    whose events are still on their way."""
    for _ in range(3):
        stage.upload(event=False)


@scenario
def late_upload_deep_in_a_key(stage):
    """The version before it shows that another went past."""
    stage.deploy("a")
    v1, v2, v3 = stage.upload(), stage.start_upload(), stage.upload()
    stage.settle()
    hide_the_newest(stage)
    stage.finish_upload(v2)
    stage.settle()
    assert stage.ran("a") == [v1, v3, v2, v3]


@scenario
def two_late_uploads_deep_in_a_key(stage):
    """The first has no follower but the second, yet it was out of turn itself."""
    stage.deploy("a")
    v1, v2, v3 = stage.start_upload(), stage.start_upload(), stage.upload()
    stage.handler("a", v1, SKIP)
    stage.settle()
    hide_the_newest(stage)
    for version in (v1, v2):
        stage.finish_upload(version)
        stage.settle()
    assert stage.ran("a") == [v3, v2, v3]


@scenario
def late_upload_after_another_mode(stage):
    """The newest ran under "unordered", and so left no sign on the version before."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.settle()
    stage.deploy("a", versions="unordered")
    v2, v3 = stage.start_upload(), stage.upload()
    stage.settle()
    stage.deploy("a", versions="ordered")
    stage.finish_upload(v2)
    stage.settle()
    assert stage.ran("a") == [v1, v3, v2, v3]
