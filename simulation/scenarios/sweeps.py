"""The sweep: what it repairs, reports, keeps and deletes."""

from claimcheck.model.checks import SIZE_MARK
from simulation.search.deploys import NONCURRENT_DAYS
from simulation.search.handlers import FAIL, REJECT
from simulation.search.scenario import raced, scenario

_PAST_ITS_DATE = NONCURRENT_DAYS + 2


def _sweep(stage):
    """Returns its warnings, once all that it sent has been delivered."""
    sweep = stage.operator.sweep()
    stage.settle()
    return sweep.result


# Repairs and reports.


@scenario
def lost_event(stage):
    """The first sweep comes after the payload's date. It keeps the payload, and has it run."""
    stage.deploy("a")
    v1, _ = stage.upload(event=False), stage.delete()
    stage.pass_days(_PAST_ITS_DATE)
    _sweep(stage)
    assert stage.state("a", v1) == "done"


@scenario
def paused_until_the_payload_goes(stage):
    """The sweep sends nothing to a paused consumer, and reports the claim even once it has gone."""
    stage.deploy("a")
    stage.pause("a")
    v1 = stage.upload()
    stage.pass_days(15)
    assert _sweep(stage) == [("a", v1)]
    assert stage.queued("a") == []
    stage.delete(version=v1)
    assert _sweep(stage) == [("a", v1)]


@scenario
def wider_prefix(stage):
    """An old file that is newly covered is reported, and is not run."""
    stage.deploy("a", prefix="elsewhere/")
    v1 = stage.upload()
    stage.pass_days(1)
    stage.deploy("a", prefix="")
    assert _sweep(stage) == [("a", v1)]
    assert stage.ran("a") == []


@scenario
def months_with_no_sweep(stage):
    """Finished work does not look owed, since its row is still there."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.pass_days(85)
    assert _sweep(stage) == []
    assert stage.ran("a") == [v1]


# Payloads.


@scenario
def payload_goes_on_its_date(stage):
    """S3 counts a replaced version's days from the next midnight, and so does the sweep."""
    stage.deploy("a")
    v1, _ = stage.upload(), stage.upload()
    stage.pass_days(NONCURRENT_DAYS)
    _sweep(stage)
    assert stage.record.deleted == ()
    stage.pass_days(1)
    _sweep(stage)
    assert stage.record.deleted == (v1,)


@scenario
def unfinished_and_no_longer_covered(stage):
    """Its row holds its payload."""
    stage.deploy("a")
    v1, _ = stage.upload(), stage.delete()
    stage.handler("a", v1, FAIL)
    stage.settle(5)
    stage.deploy("a", prefix="elsewhere/")
    stage.pass_days(_PAST_ITS_DATE)
    _sweep(stage)
    assert stage.is_stored(v1)


@scenario
def newest_outlasts_a_dead_version(stage):
    """It would have to run again after a redrive, so it stays although it is due."""
    stage.deploy("a")
    v1, v2, _ = stage.upload(), stage.upload(), stage.delete()
    stage.handler("a", v1, REJECT)
    stage.pass_days(_PAST_ITS_DATE)
    _sweep(stage)
    assert stage.is_stored(v1)
    assert stage.is_stored(v2)


@scenario
def finished_payloads_go_oldest_first(stage):
    """At no moment is an older version the current one."""
    stage.deploy("a")
    stage.delete_finished_payloads()
    v1, v2 = stage.upload(), stage.upload()
    stage.settle()
    _sweep(stage)
    assert stage.record.deleted == (v1, v2)


@raced(quick=(1, 1))
def replay_beside_a_deletion(stage):
    """A replay that is accepted has its payload."""
    stage.deploy("a")
    stage.delete_finished_payloads()
    v1 = stage.upload()
    stage.settle()
    stage.operator.sweep()
    replay = stage.operator.replay("a", v1)
    for _ in stage.race():
        assert len(stage.commits("a", v1)) == 2 or not replay.finished
        assert stage.state("a", v1) == "done" or stage.is_stored(v1)


def _turn_up_behind_a_seal(stage, *acts):
    """The sweep seals the newest version and fails to delete it. An older upload then ends."""
    stage.deploy("a", retry_base_seconds=3600, retry_max_seconds=3600)
    stage.delete_finished_payloads()
    v1, v2 = stage.start_upload(), stage.upload()
    stage.settle()
    stage.outage("delete_object", 10)
    _sweep(stage)
    stage.handler("a", v1, *acts)
    return stage.finish_upload(v1), v2


@scenario
def late_upload_behind_a_seal(stage):
    """It does not end until the newest version can run again."""
    _, v2 = _turn_up_behind_a_seal(stage)
    stage.settle()
    assert stage.ran("a")[-1] == v2


@scenario
def discard_behind_a_seal(stage):
    """The discard is refused until the newest version can run again."""
    v1, v2 = _turn_up_behind_a_seal(stage, FAIL)
    stage.settle(10)
    stage.operator.discard("a", v1)
    stage.settle(2000)
    assert stage.state("a", v1) == "retrying"
    stage.operator.discard("a", v1)
    stage.settle()
    assert stage.ran("a") == [v2, v1, v2]


# Letters.


@scenario
def letter_expires(stage):
    """Its dead row is given another."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, REJECT)
    stage.pass_days(15)
    assert stage.letters("a") == {}
    _sweep(stage)
    assert stage.letters("a") == {v1: "rejected"}


def _send_a_bad_pointer(stage):
    stage.deploy("intake", intake={"buckets": [], "type": "auto"}, versions="unordered")
    mark = {SIZE_MARK: {"DataType": "Number", "StringValue": "1"}}
    stage.sqs.send_message("intake", "no pointer", mark)


@scenario
def intakes_letter_is_renewed(stage):
    """It is the only copy of the message."""
    _send_a_bad_pointer(stage)
    for _ in range(4):
        stage.pass_days(5)
        _sweep(stage)
    assert [each.body for each in stage.sqs.queues["intake-dlq"].values()] == ["no pointer"]


@scenario
def intakes_letter_expires(stage):
    """No sweep came in time. The next one reports the loss."""
    _send_a_bad_pointer(stage)
    stage.pass_days(15)
    assert _sweep(stage) == [("intake", "message")]
