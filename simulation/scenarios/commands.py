"""An operator's commands, beside deliveries and beside each other."""

from simulation.search.aws import BUCKET
from simulation.search.handlers import FAIL, REJECT, Act, later
from simulation.search.promise import assert_promise
from simulation.search.scenario import raced, scenario


def _let_it_die(stage):
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, REJECT)
    stage.settle()
    return v1


@raced(quick=(2, 1))
def redrive(stage):
    """However the command is interrupted, the claim has run again or still has its letter."""
    v1 = _let_it_die(stage)
    stage.operator.redrive("a")
    for _ in stage.race():
        assert stage.state("a", v1) == "done" or v1 in stage.letters("a")


@raced(quick=(2, 1))
def replay_beside_its_own_delivery(stage):
    """The new run does not begin while the old one's handler may be running."""
    stage.deploy("a")
    v1 = stage.upload()
    replay = stage.operator.replay("a", v1)
    for _ in stage.race():
        replay.again_if_stopped()
        stage.settle()
        assert_promise(stage)
        assert not stage.overlapped


@raced(quick=(1, 1))
def backfill_of_two_versions(stage):
    """A new consumer owes neither. Whichever check it takes first, each runs once, in order."""
    v1, v2 = stage.upload(), stage.upload()
    stage.pass_days(1)
    stage.deploy("a")
    fix = stage.operator.reconcile_fix()
    for _ in stage.race():
        fix.again_if_stopped()
        stage.settle()
        assert_promise(stage)
        assert stage.had_a_fault or stage.ran("a") == [v1, v2]


@raced(quick=(1, 1))
def discard_beside_a_replay(stage):
    """The discard was about the death, so it never gives up on the replay."""
    v1 = _let_it_die(stage)
    stage.operator.discard("a")
    replay = stage.operator.replay("a", v1)
    for _ in stage.race():
        assert stage.state("a", v1) == "done" or not replay.finished


@scenario
def discard_wakes_the_next(stage):
    """The version behind it has given up its check, and does not wait out the retries."""
    stage.deploy("a")
    v1, v2 = stage.upload(), stage.upload()
    stage.handler("a", v1, then=FAIL)
    stage.settle(5)
    stage.operator.discard("a", v1)
    stage.settle(5)
    assert stage.ran("a") == [v1, v2]


@raced(quick=(2, 1))
def tag_for_a_dead_claim(stage):
    """However the command is interrupted, the claim has run or still has its letter."""
    stage.deploy("a", types=["auto"])
    v1 = stage.upload(type="atuo")
    stage.settle()
    stage.operator.tag(v1, "auto")
    for _ in stage.race():
        assert stage.state("a", v1) == "done" or v1 in stage.letters("a")


@raced(quick=(2, 1))
def tag_beside_a_delivery(stage):
    """The claim is not closed under the type that it had before."""
    stage.deploy("a", types=["auto"])
    v1 = stage.upload(type="home")
    tag = stage.operator.tag(v1, "auto")
    for _ in stage.race():
        tag.again_if_stopped()
        stage.settle()
        assert stage.state("a", v1) == "done"


@raced(quick=(1, 1))
def erase_beside_a_delivery(stage):
    """Nothing is left, unless a frozen handler wrote it afterwards. The sweep reports that."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, then=Act(writes_output=True))
    erase = stage.operator.erase(v1)
    for _ in stage.race():
        erase.again_if_stopped()
        stage.settle()
        assert stage.state("a", v1) == "erased"
        assert not stage.is_stored(v1)
        if stage.s3.buckets["a"]:
            assert stage.lost_a_worker
            stage.pass_days(1)
            sweep = stage.operator.sweep()
            stage.settle()
            assert sweep.result == [("a", v1)]


@scenario
def erase_during_a_wait(stage):
    """No handler is running, so the command need not wait. The note and the answer go too."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, later(5000))
    stage.settle(10)
    stage.pause("a")
    stage.operator.wake(stage.calls("a")[0].token, "private")
    stage.settle(10)
    erase = stage.operator.erase(v1)
    stage.settle(10)
    assert erase.finished
    assert not {"note", "answer"} & set(stage.row("a", v1))


# Which letters are stale.


@scenario
def revived_step_keeps_running(stage):
    """An upstream's replay revives a dead step. Discarding its old letter leaves the new run."""
    stage.deploy("a")
    stage.deploy("b", after=["a"])
    v1 = stage.upload()
    stage.handler("b", v1, REJECT, later(1000))
    stage.settle()
    stage.operator.replay("a", v1)
    stage.settle(10)
    stage.operator.discard("b", reason="rejected")
    stage.settle()
    assert stage.state("b", v1) == "done"
    assert stage.letters("b") == {}


@raced(quick=(2, 1))
def stale_letters_are_cleared_beside_a_death(stage):
    """A letter is sent a moment before its row is dead, and is not stale in between."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, then=REJECT)
    stage.operator.discard("a", only_stale=True)
    for _ in stage.race():
        assert_promise(stage)
        assert stage.state("a", v1) == "dead"


@scenario
def moved_check_still_owes_an_announcement(stage):
    """Its row is done, but its letter is all that will tell the next step."""
    stage.deploy("a")
    stage.deploy("b", after=["a"])
    v1 = stage.upload()
    stage.outage("put_events", 3600)
    stage.settle(3600)
    stage.operator.discard("a", only_stale=True)
    stage.settle()
    stage.operator.redrive("a")
    stage.settle()
    assert stage.ran("b") == [v1]


@scenario
def status_of_a_revived_step(stage):
    """A dead step whose upstream is being replayed is about to run again, so it is not settled."""
    stage.deploy("a")
    stage.deploy("b", after=["a"])
    v1 = stage.upload()
    stage.handler("b", v1, REJECT)
    stage.settle()
    stage.pause("b")
    stage.operator.replay("a", v1)
    stage.settle()
    status = stage.operator.status("b", v1)
    stage.settle()
    assert status.result == ("pending", False)


@scenario
def other_bytes_under_the_same_id(stage):
    """With versioning suspended, an ended upload's token does not fit the one that replaced it."""
    stage.deploy("a")
    stage.s3.put_bucket_versioning(BUCKET, {"Status": "Suspended"})
    null = stage.upload()
    stage.handler("a", null, later(10))
    stage.settle(100)
    stage.upload()
    stage.handler("a", null, later(1000))
    stage.settle(10)
    wake = stage.operator.wake(stage.calls("a")[0].token, "approved")
    stage.settle()
    assert wake.refused
    assert len(stage.commits("a", null)) == 2
