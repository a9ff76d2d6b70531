"""The daily sweep looks up few keys, in ranges and in pieces, and still misses nothing."""

from claimcheck.sweep.scope import ROTATION_DAYS, cell_of
from simulation.search.aws import DAY
from simulation.search.deploys import NONCURRENT_DAYS
from simulation.search.handlers import FAIL, REJECT
from simulation.search.scenario import scenario
from simulation.search.stage import KEY
from simulation.sweeps import pieces_of

_PAST_ITS_DATE = NONCURRENT_DAYS + 2


def _sweep(stage, after_days=1, **options):
    """Returns its warnings, once all that it sent has been delivered."""
    stage.pass_days(after_days)
    sweep = stage.operator.sweep(**options)
    stage.settle(600)
    return sweep.result


def _have_its_turn(stage):
    """`KEY` grows old and is swept, so the rotation will not reach it for a month."""
    _sweep(stage, 6 + (cell_of(KEY) - int(stage.now // DAY) - 6) % ROTATION_DAYS)


def _round(stage, event):
    """Returns the event for the next round."""
    command = stage.operator.sweep_round(event)
    stage.settle(10)
    return command.result


def _finish(stage, event):
    while "found" not in event:
        event = _round(stage, event)


def _lose_checks(stage, consumer):
    """Those that came while it was paused."""
    stage.settle(600)
    stage.sqs.queues[consumer].clear()
    stage.resume(consumer)


# Which keys it looks up.


@scenario
def old_mirrored_key_is_deleted(stage):
    """Only its delete marker is new."""
    stage.deploy_mirror("a")
    stage.write("A")
    _have_its_turn(stage)
    stage.delete()
    _sweep(stage)
    assert stage.mirrored("a") == ["A", None]


@scenario
def slow_upload_loses_its_event(stage):
    """S3 dates it by its start, which was three sweeps ago."""
    stage.deploy("a")
    _have_its_turn(stage)
    v1 = stage.start_upload()
    for _ in range(3):
        _sweep(stage)
    stage.finish_upload(v1, event=False)
    _sweep(stage)
    assert stage.ran("a") == [v1]


@scenario
def days_that_no_sweep_stood_in_for(stage):
    """Neither a sweep that failed nor one that left more to time counts as the last."""
    stage.deploy("a")
    _have_its_turn(stage)
    v1 = stage.upload(event=False)
    _sweep(stage, 9, older_than=20 * DAY)
    stage.outage("list_object_versions", 2 * DAY)
    _sweep(stage)
    assert stage.ran("a") == []
    _sweep(stage, 2)
    assert stage.ran("a") == [v1]


@scenario
def upload_behind_a_long_sweep(stage):
    """The walk had passed its key, so the next sweep goes back to when that one began."""
    stage.deploy("a")
    _have_its_turn(stage)
    after_the_walk = _round(stage, _round(stage, {}))
    v1 = stage.upload(event=False)
    stage.pass_days(6)
    _finish(stage, after_the_walk)
    _sweep(stage)
    assert stage.ran("a") == [v1]


@scenario
def mirror_has_its_turn_late(stage):
    """No listing shows a change of tags, and no sweep ran on the day of the key's turn."""
    stage.deploy_mirror("a", types=["auto"])
    v1 = stage.write("A")
    _have_its_turn(stage)
    stage.set_tag(v1, "home")
    _sweep(stage, ROTATION_DAYS - 1)
    _sweep(stage, 3)
    assert stage.mirrored("a") == ["A", None]


@scenario
def mirrored_keys_go_without_trace(stage):
    """Only their rows lead to them. Each week's sweep has more scans than one round takes."""
    for name in "abc":
        stage.deploy_mirror(name)
    keys = [f"claims/{number}" for number in range(4)]
    versions = [stage.write("A", key=key) for key in keys]
    _sweep(stage)
    for key, version in zip(keys, versions, strict=True):
        stage.delete(key, version)
    for days in (7, 7, 7, 7, 2):
        _sweep(stage, days, ranges=1)
    assert [stage.mirrored(name).count(None) for name in "abc"] == [len(keys)] * 3


@scenario
def old_key_is_due(stage):
    """Its payload goes on its date, although it is not the key's turn."""
    stage.deploy("a")
    _have_its_turn(stage)
    v1, _ = stage.upload(), stage.upload()
    _sweep(stage, 10)
    _sweep(stage, NONCURRENT_DAYS + 1 - 10)
    assert stage.record.deleted == (v1,)


def _replay_an_old_version_and_lose_the_check_of(stage, consumer):
    stage.deploy("a")
    stage.deploy("b", ["a"])
    v1 = stage.upload()
    _have_its_turn(stage)
    stage.pause(consumer)
    stage.operator.replay("a", v1)
    _lose_checks(stage, consumer)
    _sweep(stage)
    assert stage.ran("b") == [v1, v1]


@scenario
def old_version_loses_its_replay(stage):
    """The scan finds its row, and has the walk look at its key."""
    _replay_an_old_version_and_lose_the_check_of(stage, "a")


@scenario
def old_version_loses_its_announcement(stage):
    """Both rows are `done`, and only the time of the upstream's shows that the step is behind."""
    _replay_an_old_version_and_lose_the_check_of(stage, "b")


@scenario
def old_version_is_current_again(stage):
    """It was passed over, and no event tells of the rollback."""
    stage.deploy("a", versions="latest")
    _have_its_turn(stage)
    v1, v2 = stage.upload(), stage.upload()
    _sweep(stage, 10)
    stage.delete(version=v2)
    _sweep(stage)
    assert stage.ran("a") == [v2, v1]


@scenario
def row_outlasts_a_quiet_version(stage):
    """Only the rotation reads it, so that has to put its expiry off in time."""
    stage.deploy("a")
    v1 = stage.upload()
    for _ in range(40):
        _sweep(stage, 5)
        assert stage.state("a", v1) == "done"
    assert stage.ran("a") == [v1]


@scenario
def scan_is_out_of_date(stage):
    """It shows a row as unfinished that is `done`, and whose version has gone."""
    stage.deploy("a")
    v1 = stage.upload()
    stage.handler("a", v1, FAIL)
    stage.settle(5)
    stage.let_scans_lag()
    stage.settle()
    stage.delete(version=v1)
    assert _sweep(stage) == []


# Alarms.


@scenario
def alarm_for_a_new_consumer(stage):
    """It has no row for the old version, and each day's sweep still reports that."""
    stage.deploy("a")
    v1 = stage.upload()
    _have_its_turn(stage)
    stage.deploy("b")
    for _ in range(3):
        assert _sweep(stage) == [("b", v1)]


@scenario
def alarm_for_a_wider_coverage(stage):
    """The old version has not changed, but what it needs has."""
    stage.deploy("a", prefix="elsewhere/")
    v1 = stage.upload()
    _have_its_turn(stage)
    stage.deploy("a", prefix="")
    assert _sweep(stage) == [("a", v1)]


@scenario
def consumer_is_added_during_a_sweep(stage):
    """That sweep was no full pass for it, so the next is."""
    stage.deploy("a")
    v1 = stage.upload()
    _have_its_turn(stage)
    stage.pass_days(1)
    begun = _round(stage, {})
    stage.deploy("b")
    _finish(stage, begun)
    assert _sweep(stage) == [("b", v1)]


@scenario
def range_is_run_again(stage):
    """The check that it sent itself raises no alarm, and hides none that is due the next day."""
    stage.deploy("a")
    stage.upload(event=False)
    for unfinished in ({}, {"a": 1}):
        stage.pass_days(1)
        begun = _round(stage, {})
        stage.pause("a")  # too late for this sweep to know
        _round(stage, begun)
        again = _round(stage, begun)
        assert again["tasks"][0]["found"]["unfinished"] == unfinished
        _lose_checks(stage, "a")


# Ranges, and the pieces of a large key.


@scenario
def keys_at_the_cuts(stage):
    """Some are themselves a cut, and some have versions on two pages. Each is repaired once."""
    stage.deploy("a", versions="unordered")
    stage.list_in_pages_of(3)
    names = ["a", "a", "b", "b", "c", "cc", "ccc", "cccc", "d/1", "d/2", "d/2", "e"]
    versions = [stage.upload(f"claims/{name}", event=False) for name in names]
    warned = _sweep(stage, time_limit=0, ranges=4)
    assert sorted(warned) == sorted(("a", each) for each in versions)


@scenario
def cut_beside_a_large_key(stage):
    """Only the first piece of the range goes on within that key."""
    stage.deploy("a", versions="unordered")
    stage.list_in_pages_of(3)
    names = [*"a" * 7, "b", "c", "d"]
    versions = [stage.upload(f"claims/{name}", event=False) for name in names]
    with pieces_of(4):
        warned = _sweep(stage, time_limit=0, ranges=4)
    assert sorted(warned) == sorted(("a", each) for each in versions)


@scenario
def large_key_with_a_dead_version(stage):
    """Its newest stays for the oldest, which is in a later piece. The rest go within days."""
    stage.deploy("a")
    oldest, *_, newest = (stage.upload() for _ in range(8))
    stage.handler("a", oldest, REJECT)
    stage.delete()
    stage.refuse_markers_that_have_gone()
    with pieces_of(4):
        for days in (_PAST_ITS_DATE, 1, 1):
            assert _sweep(stage, days) == []
    assert [each for each in stage.checks if stage.is_stored(each)] == [oldest, newest]


@scenario
def large_key_goes_oldest_first(stage):
    """No finished payload goes early until every older version has, in whichever piece."""
    stage.deploy("a")
    stage.delete_finished_payloads()
    versions = [stage.upload() for _ in range(8)]
    with pieces_of(4):
        for _ in range(3):
            _sweep(stage)
    assert stage.record.deleted == tuple(versions)


@scenario
def piece_ends_on_the_only_one_due(stage):
    """Nothing else is deleted that would move the pieces, and it still goes within two days."""
    stage.deploy("a", versions="unordered")
    *dead, due, _ = (stage.upload() for _ in range(7))
    for each in dead:
        stage.handler("a", each, REJECT)
    with pieces_of(4):
        for days in (_PAST_ITS_DATE, 1):
            _sweep(stage, days)
    assert stage.record.deleted == (due,)


@scenario
def piece_begins_with_an_old_version(stage):
    """Its days count from its successor, which is in the piece before."""
    stage.deploy("a")
    old = {count: [stage.upload(f"claims/{count}") for _ in range(4)] for count in (1, 2)}
    stage.pass_days(_PAST_ITS_DATE)
    for count in (1, 2, 2):  # the first piece has one version or two, by the day
        stage.upload(f"claims/{count}")
    with pieces_of(4):
        _sweep(stage)
    for *replaced, was_current in old.values():
        assert stage.is_stored(was_current)
        assert not stage.is_stored(replaced[0])


@scenario
def large_key_in_a_mirror(stage):
    """Only the first piece says what the key holds."""
    stage.deploy_mirror("a")
    for content in "ABCDEFG":
        stage.write(content)
    with pieces_of(4):
        assert _sweep(stage) == []


@scenario
def large_key_waits_in_line(stage):
    """A piece sees that its versions wait for an older one, and sends them no check."""
    stage.deploy("a", retry_base_seconds=3600, retry_max_seconds=3600)
    oldest, *_ = (stage.upload() for _ in range(7))
    stage.handler("a", oldest, FAIL)
    stage.settle(600)
    with pieces_of(4):
        event = _round(stage, _round(stage, {"older_than": 0}))
    assert [each["found"]["repaired"] for each in event["tasks"]] == [{}]


# The index.


@scenario
def only_trouble_is_indexed(stage):
    """The index is keyed by `reason`, and a claim behind a rate has none there."""
    stage.deploy("a", rate_per_second=0.01)
    rejected, waiting = stage.upload("claims/1"), stage.upload("claims/2")
    stage.handler("a", rejected, REJECT)
    stage.settle(10)
    assert stage.row("a", rejected).get("reason") == {"S": "rejected"}
    assert (stage.state("a", waiting), stage.row("a", waiting).get("reason")) == ("retrying", None)
