"""A mirror's one row for a key: whatever happens, its store ends equal to the bucket."""

from simulation.search.aws import CURRENT
from simulation.search.handlers import FAIL, REJECT, SUCCEED, Act, later
from simulation.search.promise import assert_mirrored
from simulation.search.scenario import raced, scenario


def mirror_of(stage, content, **settings):
    """A mirror that has caught up with one upload, whose version this returns."""
    stage.deploy_mirror("a", **settings)
    version = stage.write(content)
    stage.settle()
    return version


@raced(quick=(1, 1))
def mirror_overwrite(stage):
    """The key is overwritten at any moment of its first delivery."""
    stage.deploy_mirror("a")
    stage.write("A")
    stage.meanwhile(stage.write, content="B")
    for _ in stage.race():
        assert_mirrored(stage)
        assert stage.lost_a_worker or not stage.overlapped


@raced(quick=(1, 0))
def mirror_rollback(stage):
    """A change is taken back at any moment of its delivery, so the last commit looks right."""
    mirror_of(stage, "A")
    stage.meanwhile(stage.remove, version=stage.write("B"))
    for _ in stage.race():
        assert_mirrored(stage)


@raced(quick=(1, 0))
def mirror_undelete(stage):
    """The same, for a deletion."""
    mirror_of(stage, "A")
    stage.meanwhile(stage.remove, version=stage.remove())
    for _ in stage.race():
        assert_mirrored(stage)


@scenario
def mirror_follows_every_change(stage):
    """Each change costs one call, and an identical upload none."""
    mirror_of(stage, "A", types=["auto"])
    same = stage.write("A")
    stage.settle()
    for change in (
        lambda: stage.write("B"),
        lambda: stage.remove("v3"),
        stage.remove,
        lambda: stage.remove("v4"),
        lambda: stage.retag(same, "home"),
        lambda: stage.retag(same, "auto"),
        lambda: stage.write("B"),
    ):
        change()
        stage.settle()
    assert stage.mirrored("a") == ["A", "B", "A", None, "A", None, "A", "B"]
    assert_mirrored(stage)


@scenario
def mirror_after_a_failed_change(stage):
    """A, then a B that fails after its effect, then A."""
    mirror_of(stage, "A")
    stage.handler("a", CURRENT, FAIL)
    stage.write("B")
    stage.settle(1)
    stage.write("A")
    stage.settle(1)  # which is within B's backoff
    assert stage.mirrored("a") == ["A", "B", "A"]
    assert_mirrored(stage)


@scenario
def mirror_revived(stage):
    """New content revives a dead key and a discarded one, and a repeated event does neither."""
    stage.deploy_mirror("a")
    stage.handler("a", CURRENT, REJECT, REJECT)
    for content in "AB":
        version = stage.write(content)
        stage.settle()
        stage.send_check("a", version)
        stage.settle()
    assert (stage.mirrored("a"), stage.state("a", CURRENT)) == (["A", "B"], "dead")
    stage.operator.discard("a")
    stage.settle()
    stage.send_check("a", version)
    stage.settle()
    stage.write("C")
    stage.settle()
    assert stage.mirrored("a") == ["A", "B", "C"]


@scenario
def mirror_changes_during_a_wait(stage):
    """New content ends the wait, and starts a run that has no note."""
    stage.deploy_mirror("a")
    stage.handler("a", CURRENT, later(600))
    stage.write("A")
    stage.settle(10)
    stage.write("B")
    stage.settle(10)
    assert [(each.content, each.note) for each in stage.calls("a")] == [("A", None), ("B", None)]


@scenario
def mirror_written_during_a_slow_run(stage):
    """However many checks meet the lease, one reminder stands for them, and costs one more call."""
    stage.deploy_mirror("a")
    stage.handler("a", CURRENT, Act(seconds=20), then=SUCCEED)
    stage.write("A")
    stage.settle_until_a_handler_runs()
    for content in "BCDE":
        stage.write(content)
        stage.settle(0.5)
    assert len(stage.queued("a")) == 2  # the running one's check, and the reminder
    stage.settle()
    assert stage.mirrored("a") == ["A", "E"]


def reminded_of_a_change(stage):
    """B has come during the run on A, which has since ended. Returns the reminder."""
    stage.deploy_mirror("a")
    stage.handler("a", CURRENT, then=Act(seconds=0.5))
    stage.write("A")
    stage.settle(0.1)
    stage.write("B")
    stage.settle(0.5)
    (reminder,) = stage.sqs.queues["a"].values()
    return reminder


@scenario
def mirror_reminder_comes_early(stage):
    """It does by a slow clock. A later check must not rely on a reminder that has been used."""
    reminded_of_a_change(stage).visible_at = stage.now
    stage.settle(0.1)
    stage.write("C")
    stage.settle()
    assert stage.mirrored("a") == ["A", "B", "C"]


@scenario
def mirror_reminder_is_lost(stage):
    """A later check must not rely on a reminder that is overdue."""
    reminded_of_a_change(stage)
    stage.sqs.purge_queue("a")
    stage.settle(60)
    stage.write("C")
    stage.settle(0.1)
    stage.write("D")
    stage.settle()
    assert stage.mirrored("a") == ["A", "C", "D"]


@scenario
def mirror_loses_its_events(stage):
    """The sweep finds an upload, a deletion and a change of type that no event told of."""
    mirror_of(stage, "A", types=["auto"])
    for change in (
        lambda: stage.write("B", event=False),
        stage.delete,
        lambda: stage.delete(version="v3"),
        lambda: stage.set_tag("v2", "home"),
    ):
        change()
        stage.pass_days(1)
        stage.operator.sweep()
        stage.settle()
    assert stage.mirrored("a") == ["A", "B", None, "B", None]


# Chains.


@scenario
def mirror_step_after_an_identical_upload(stage):
    """The commit moves to the new version, so a step can be replayed once the old one has gone."""
    stage.deploy_mirror("a")
    stage.deploy_mirror("b", after=["a"])
    old = stage.write("A")
    stage.settle()
    new = stage.write("A")
    stage.settle()
    stage.delete(version=old)
    stage.operator.replay("b", new)
    stage.settle()
    assert (stage.ran("a"), stage.ran("b")) == ([old], [old, new])


@raced(quick=(0, 1), full=(1, 1))
def mirror_chain(stage):
    """The key is overwritten at any moment of its way through a chain."""
    stage.deploy_mirror("a")
    stage.deploy_mirror("b", after=["a"])
    stage.write("A")
    stage.meanwhile(stage.write, content="B")
    for _ in stage.race():
        assert_mirrored(stage)


@scenario
def mirror_join(stage):
    """One upstream hears of a change late, so the join waits until both stand on the same."""
    stage.deploy_mirror("a")
    stage.deploy_mirror("b")
    stage.deploy_mirror("c", after=["a", "b"])
    stage.write("A")
    stage.settle()
    for change in (lambda: stage.write("B"), stage.remove):
        stage.pause("b")
        change()
        stage.settle(60)
        stage.resume("b")
        stage.settle()
    assert_mirrored(stage)
    assert stage.mirrored("c") == ["A", "B", None]


@scenario
def mirror_step_meets_other_tags(stage):
    """A step does not run on tags that its upstream has yet to see."""
    stage.deploy_mirror("a")
    stage.deploy_mirror("b", after=["a"])
    stage.pause("b")
    version = stage.write("A")
    stage.settle()
    stage.set_tag(version, "home")
    stage.resume("b")
    stage.settle(1)
    assert stage.mirrored("b") == []


# Erasure.


@scenario
def mirror_erased(stage):
    """Each mirror of a chain runs its deletion, and keeps no result."""
    stage.deploy_mirror("a")
    stage.deploy_mirror("b", after=["a"])
    version = stage.write("A")
    stage.settle()
    stage.pause("a")  # so that its commit makes the step run its deletion a second time
    stage.operator.erase(version)
    stage.settle()
    stage.resume("a")
    stage.settle()
    assert_mirrored(stage)
    assert ["result" in stage.row(name, CURRENT) for name in "ab"] == [False, False]


@scenario
def mirror_written_after_an_erasure(stage):
    """The deletion runs first, even for the same bytes, and the new upload has no `previous`."""
    version = mirror_of(stage, "A")
    stage.pause("a")
    stage.operator.erase(version)
    stage.settle(600)
    stage.write("A", event=False)  # so that the erasure's own check has to serve for both
    stage.resume("a")
    stage.settle()
    assert stage.mirrored("a") == ["A", None, "A"]
    assert stage.calls("a")[-1].previous is None


@raced(quick=(1, 0), full=(1, 1))
def mirror_erased_during_a_run(stage):
    """The erasure comes at any moment of a delivery."""
    version = mirror_of(stage, "A")
    stage.write("B")
    erasure = stage.operator.erase(version)
    for _ in stage.race():
        erasure.again_if_stopped()
        stage.settle()
        assert_mirrored(stage)
        assert "result" not in stage.row("a", CURRENT)


@scenario
def mirror_step_retries_an_erasure(stage):
    """A step's deletion fails once, and its upstream commits its own before the retry."""
    stage.deploy_mirror("a")
    stage.deploy_mirror("b", after=["a"])
    version = stage.write("A")
    stage.settle()
    stage.pause("a")
    stage.handler("b", CURRENT, FAIL)
    stage.operator.erase(version)
    stage.settle(1)
    assert stage.mirrored("b") == ["A", None]
    stage.resume("a")
    stage.settle()
    assert (stage.state("b", CURRENT), stage.letters("b")) == ("done", {})


@scenario
def mirror_dies_during_an_erasure(stage):
    """The deletion dies while `erase` waits for another mirror, and then loses its letter to it."""
    stage.deploy_mirror("b")
    version = mirror_of(stage, "A")
    stage.handler("a", CURRENT, then=REJECT)
    stage.handler("b", CURRENT, Act(seconds=5))
    stage.operator.replay("b", version)
    stage.settle_until_a_handler_runs()
    stage.operator.erase(version)
    stage.settle(1)
    stage.send_check("a", version)
    stage.settle()
    assert (stage.state("a", CURRENT), list(stage.letters("a").values())) == ("dead", ["rejected"])
    assert stage.mirrored("a") == ["A", None, None]


@scenario
def mirror_erasure_is_interrupted(stage):
    """The payload that it leaves is not mirrored again."""
    version = mirror_of(stage, "A")
    stage.outage("delete_objects", 60)
    erasure = stage.operator.erase(version)
    stage.settle()
    stage.send_check("a", version)
    stage.settle()
    assert not erasure.finished
    assert stage.mirrored("a") == ["A", None]


@scenario
def mirror_erases_two_versions_of_one_second(stage):
    """S3 dates them alike, and the older is not mirrored when the newer has gone first."""
    mirror_of(stage, "A")
    newer = stage.write("B")
    stage.settle()
    stage.outage("delete_objects", 60)
    stage.operator.erase(newer)
    stage.settle()
    stage.remove(newer)
    stage.settle()
    assert stage.mirrored("a") == ["A", "B", None]
