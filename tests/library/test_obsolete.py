"""Work on a deleted or overtaken version runs only when a person asks for it."""

import pytest

from claimcheck import ClaimCheckError, Reject, consumer
from claimcheck.testing import Stage
from claimcheck.testing.stand_ins.services import refusal
from tests.support.memory import intercept
from tests.support.scenes import (
    DAY,
    HOUR,
    KEY,
    MODES,
    begin_a_slow_upload,
    command,
    on_an_existing_bucket,
    recorder,
    redrive_in_the_console,
    states,
    statuses,
    upload_each,
)


def staged(stage=None, **options):
    stage, pay = stage or Stage(), recorder()
    stage.add_consumer("pay", pay, **{"max_attempts": 1} | options)
    return stage, pay


def after_an_outage(*texts, dead, **options):
    """The `dead` versions died in an outage, which is now over."""
    stage, pay = staged(**options)
    pay.faults |= dict.fromkeys(dead, TimeoutError())
    sent = upload_each(stage, *texts)
    pay.faults.clear()
    return stage, pay, sent


def overtaken():
    return after_an_outage("1000", "100", dead=["1000"])


def deleted(**options):
    stage, pay, sent = after_an_outage("1000", dead=["1000"], **options)
    stage.delete(KEY)
    return stage, pay, sent


@pytest.mark.parametrize("claim", [None, KEY])
def test_a_redrive_leaves_a_version_that_a_newer_one_has_overtaken(claim):
    stage, pay, _ = overtaken()
    assert stage.redrive(claim) == []
    stage.settle(seconds=2 * DAY)
    assert (pay.effects, states(stage, "pay")) == (["100"], ["dead", "done"])
    assert [x.stale for x in stage.letters()] == [False]


@pytest.mark.parametrize("scene", [overtaken, deleted])
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_the_redrive_command_says_how_many_it_left_and_how_to_send_them(scene, flags):
    stage, _, _ = scene()
    ran = command(stage, "dlq", "redrive", *flags)
    (said,) = [x for x in (ran.out + ran.err).splitlines() if "--obsolete" in x]
    assert " 1 " in f" {said}"
    assert states(stage, "pay")[0] == "dead"


ASKING = {
    "keyword": lambda stage, sent: stage.redrive(obsolete=True),
    "upload": lambda stage, sent: stage.redrive(sent),
    "flag": lambda stage, sent: command(stage, "dlq", "redrive", "--obsolete"),
    "id": lambda stage, sent: command(
        stage, "dlq", "redrive", KEY, "--version-id", sent.version_id
    ),
    "replay": lambda stage, sent: stage.replay(sent, consumer="pay"),
}


@pytest.mark.parametrize("how", ASKING)
def test_an_overtaken_version_runs_on_request_and_the_newest_then_has_the_last_effect(how):
    stage, pay, sent = overtaken()
    ASKING[how](stage, sent[0])
    stage.settle()
    assert (pay.effects, stage.letters()) == (["100", "1000", "100"], [])


@pytest.mark.parametrize("send", [Stage.redrive, lambda x: redrive_in_the_console(x, "pay")])
def test_versions_that_died_together_are_sent_back_together_and_run_once_each(send):
    stage, pay, _ = after_an_outage("1", "2", "3", dead="123")
    send(stage)
    stage.settle()
    assert (pay.effects, stage.letters()) == (["1", "2", "3"], [])


def test_a_newer_dead_version_that_is_not_sent_back_makes_the_older_obsolete():
    stage, pay = staged()
    pay.faults |= {"1": TimeoutError(), "2": Reject("bad")}
    upload_each(stage, "1", "2")
    assert stage.redrive(reason="retries_exhausted") == []


def test_a_newer_version_of_another_type_overtakes_nothing():
    stage, pay = staged(Stage(types=["invoice", "receipt"]), types=["invoice"])
    pay.faults["1"] = TimeoutError()
    upload_each(stage, "1", type="invoice"), upload_each(stage, "2", type="receipt")
    pay.faults.clear()
    stage.redrive()
    stage.settle()
    assert pay.effects == ["1"]


def test_nothing_is_overtaken_for_a_consumer_that_keeps_no_order():
    stage, pay, _ = after_an_outage("1", "2", dead="1", versions="unordered")
    stage.redrive()
    stage.settle()
    assert pay.effects == ["2", "1"]


@pytest.mark.parametrize("scene", [overtaken, deleted])
def test_the_consoles_redrive_of_an_obsolete_version_comes_back_with_both_commands(scene):
    stage, pay, sent = scene()
    for _ in range(2):
        redrive_in_the_console(stage, "pay")
        stage.settle()
    (letter,) = stage.letters()
    assert (letter.reason, letter.stale, "1000" in pay.effects) == ("obsolete", False, False)
    commands = [x for x in letter.remedy.splitlines() if x.startswith("claimcheck dlq ")]
    assert sorted(x.split()[2] for x in commands) == ["discard", "redrive"]
    (redrive,) = [x for x in commands if " redrive " in x]
    assert command(stage, *redrive.split()[1:]).code == 0
    assert stage.wait(sent[0])[0].state == "done"


def test_an_obsolete_letter_can_be_discarded_by_its_reason():
    stage, pay, _ = overtaken()
    redrive_in_the_console(stage, "pay")
    stage.settle()
    stage.discard(reason="obsolete")
    stage.settle()
    assert (states(stage, "pay"), pay.effects[-1], stage.letters()) == (
        ["discarded", "done"],
        "100",
        [],
    )


@pytest.mark.parametrize("versions", MODES)
def test_a_redrive_leaves_a_deleted_file_unless_it_is_asked_for(versions):
    stage, pay, _ = deleted(versions=versions)
    assert stage.redrive() == []
    stage.settle(seconds=2 * DAY)
    assert pay.effects == []
    assert len(stage.redrive(obsolete=True)) == 1
    stage.settle()
    assert pay.effects == ["1000"]


@pytest.mark.parametrize("versions", MODES)
def test_a_backfill_leaves_a_deleted_file_unless_it_is_asked_for(versions):
    stage = Stage()
    stage.upload(b"kept", id="kept"), upload_each(stage, "deleted"), stage.delete(KEY)
    _, pay = staged(stage, versions=versions)
    ran = command(stage, "reconcile", "--older-than=0", "--fix")
    stage.settle()
    assert (pay.effects, ran.code, "--obsolete" in ran.out + ran.err) == (["kept"], 0, True)
    stage.reconcile(fix=True, obsolete=True)
    stage.settle()
    assert pay.effects == ["kept", "deleted"]


def test_a_backfill_leaves_an_old_version_once_the_consumer_has_run_a_newer():
    stage = Stage()
    upload_each(stage, "old")
    _, pay = staged(stage)
    upload_each(stage, "new")
    stage.reconcile(fix=True)
    stage.settle()
    assert pay.effects == ["new"]


def test_a_backfill_runs_a_keys_versions_in_order_when_none_has_run():
    stage = Stage()
    upload_each(stage, "1", "2", "3")
    _, pay = staged(stage)
    stage.reconcile(fix=True)
    stage.settle()
    assert pay.effects == ["1", "2", "3"]


@pytest.mark.parametrize("why", ["deleted", "overtaken"])
def test_an_obsolete_version_that_nobody_owes_is_neither_reported_nor_held(why):
    stage = Stage()
    (old,) = upload_each(stage, "old")
    staged(stage)
    stage.delete(KEY) if why == "deleted" else upload_each(stage, "new")
    assert (stage.reconcile(), stage.sweep()) == ([], {})
    stage.settle(seconds=25 * DAY)
    with pytest.raises(ClaimCheckError):
        stage.open(old)


@pytest.mark.parametrize("versions", MODES)
def test_a_bulk_replay_leaves_a_deleted_file_unless_it_is_asked_for(versions):
    stage, pay = staged(versions=versions)
    upload_each(stage, "1"), stage.delete(KEY)
    ran = command(stage, "replay", "--consumer=pay", "--since=1h")
    stage.settle()
    assert (pay.effects, "--obsolete" in ran.out + ran.err) == (["1"], True)
    stage.replay(consumer="pay", since="1h", obsolete=True)
    stage.settle()
    assert pay.effects == ["1", "1"]


def test_a_bulk_replay_leaves_a_version_whose_successor_is_outside_its_period():
    stage, pay = staged()
    upload_each(stage, "1"), stage.settle(seconds=2 * HOUR), upload_each(stage, "2")
    assert stage.replay(consumer="pay", since="1d", until="1h") == []
    assert len(stage.replay(consumer="pay", since="1d")) == 2
    stage.settle()
    assert pay.effects == ["1", "2", "1", "2"]


@pytest.mark.variations
@pytest.mark.parametrize(("existing", "effects"), [(False, ["1"]), (True, [])])
def test_a_marker_at_the_end_of_retention_is_a_delete_only_in_an_existing_bucket(existing, effects):
    stage, pay, _ = after_an_outage("1", dead="1", stage=existing and on_an_existing_bucket())
    stage.settle(seconds=31 * DAY)
    stage.delete(KEY)
    stage.redrive()
    stage.settle()
    assert pay.effects == effects


def test_in_an_existing_bucket_latest_skips_a_deleted_file():
    stage, pay = staged(on_an_existing_bucket(), versions="latest")
    stage.upload(b"1", key=KEY), stage.delete(KEY)
    (shown,) = stage.wait(KEY)
    assert (shown.state, shown.reason, pay.calls) == ("skipped", "deleted", [])


@pytest.mark.parametrize("versions", ["ordered", "unordered"])
@pytest.mark.parametrize("event", ["once", "never"])
def test_a_deleted_file_still_gets_its_first_delivery_its_retries_and_its_repair(versions, event):
    stage, pay = staged(versions=versions, max_attempts=10)
    pay.faults["1"] = TimeoutError()
    stage.upload(b"1", key=KEY, event=event), stage.delete(KEY)
    stage.sweep()
    stage.settle(seconds=60)
    assert states(stage, "pay") == ["retrying"]
    pay.faults.clear()
    stage.settle()
    assert pay.effects == ["1"]


def test_under_latest_a_file_that_is_undeleted_runs_after_the_next_sweep():
    stage, pay = staged(versions="latest")
    stage.upload(b"1", key=KEY)
    marker = stage.delete(KEY)
    assert stage.wait(KEY)[0].reason == "deleted"
    stage.delete(KEY, marker)
    assert [x.state for x in stage.reconcile()] == ["pending"]
    stage.settle(seconds=2 * DAY)
    assert (pay.effects, states(stage, "pay"), stage.sweep()) == (["1"], ["done"], {})


@pytest.mark.parametrize("after", [[], ["first"]])
def test_under_latest_a_rollback_runs_the_version_that_had_been_superseded(after):
    stage = Stage()
    stage.add_consumer("first", consumer(lambda claim: None), versions="latest")
    _, pay = staged(stage, versions="latest", after=after)
    stage.upload(b"1", key=KEY)
    stage.wait(mistake := stage.upload(b"2", key=KEY))
    stage.settle()
    assert states(stage, "pay") == ["skipped", "done"]
    stage.delete(KEY, mistake.version_id)
    stage.settle(seconds=2 * DAY)
    assert pay.effects == ["2", "1"]


def test_under_latest_a_rollback_does_not_repeat_a_version_that_was_done():
    stage, pay = staged(versions="latest")
    _, mistake = upload_each(stage, "1", "2")
    stage.delete(KEY, mistake.version_id)
    stage.settle(seconds=2 * DAY)
    assert (pay.effects, stage.sweep()) == (["1", "2"], {})


@pytest.mark.parametrize("before", [[], ["0"]])
def test_an_upload_that_ends_late_runs_and_the_newest_runs_again_after_it(before):
    stage, pay = staged()
    upload_each(stage, *before)
    end = begin_a_slow_upload(stage, "pay", b"slow")
    upload_each(stage, *"123456")
    end()
    stage.settle()
    assert pay.effects == [*before, *"123456", "slow", "6"]


def test_a_discard_is_refused_while_a_seal_keeps_the_newest_version_from_running_again():
    def refuse(call, request):
        raise refusal("AccessDenied")

    stage = Stage(delete_after_done_hours=0)
    _, pay = staged(stage, max_attempts=2, retry_base_seconds=HOUR, retry_max_seconds=HOUR)
    end = begin_a_slow_upload(stage, "pay", b"slow")
    upload_each(stage, "new")
    intercept(stage._s3, "delete_object", refuse)
    stage.sweep()  # seals the newest version, and then fails to delete it
    pay.faults["slow"] = TimeoutError()
    slow = end()
    stage.settle(seconds=60)
    with pytest.raises(ClaimCheckError):
        stage.discard(KEY, consumer="pay", version_id=slow)
    assert statuses(stage, "pay")[0].state == "retrying"
    stage.settle(seconds=HOUR / 2)
    stage.discard(KEY, consumer="pay", version_id=slow)
    stage.settle()
    assert pay.calls == ["new", "slow", "new"]
