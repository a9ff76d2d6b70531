"""Running again what old code made, a few claims at a time."""

from collections import Counter
from unittest import mock

import pytest

from claimcheck import Later, Reject, Skip, consumer
from claimcheck.model.config import CODE_VERSION_VARIABLE
from claimcheck.model.errors import ClaimCheckError, SettingsError, UsageError
from claimcheck.ops import resend
from claimcheck.testing import Stage
from tests.support.scenes import DAY, KEY, MODES, command, recorder, states, upload_each


def made_by_old_code(count, **options):
    """Returns a stage whose consumer `index` now has new code, and that code's handler."""
    stage = Stage()
    stage.add_consumer("index", recorder(), code_version="1", **options)
    for number in range(count):
        stage.upload(b"%d" % number, id=f"{number:04}")
    stage.settle()
    stage.redeploy("index", new := recorder(), code_version="2")
    return stage, new


def outdated(stage):
    return sorted((each.consumer, each.key) for each in stage.list(outdated=True))


def once_it_idles(stage, times, act):
    """Acts when a command has let the consumers get on that many times."""
    left, idle = iter(range(times, -(10**9), -1)), stage._deployment.idle

    def idling(seconds):
        idle(seconds)
        if next(left) == 1:
            act()

    stage._deployment.idle = idling


def test_a_new_code_version_runs_nothing_and_shows_what_is_outdated():
    stage = Stage()
    stage.add_consumer("index", handler := recorder())
    stage.upload(b"a", id="a")
    stage.settle()
    assert [(x.code_version, x.outdated) for x in stage.status("a")] == [(None, False)]
    stage.redeploy("index", code_version="1")
    stage.upload(b"b", id="b")
    stage.settle(seconds=2 * DAY)
    assert (handler.calls, stage.sweep()) == (["a", "b"], {})
    assert [(x.code_version, x.outdated) for x in stage.status("b")] == [("1", False)]
    assert [x["key"] for x in command(stage, "list", "--outdated", "--json").items] == ["claims/a"]
    assert "Outdated: its code_version was not set" in command(stage, "status", "a").out


@pytest.mark.parametrize("wait", [False, True])
def test_only_what_is_outdated_runs_and_only_once(wait):
    stage, new = made_by_old_code(3)
    stage.upload(b"live", id="live")
    stage.settle()
    for expected in (3, 0):
        assert len(stage.replay(consumer="index", outdated=True, wait=wait)) == expected
        stage.settle()
    assert (new.calls, outdated(stage)) == (["live", "0", "1", "2"], [])


def test_asking_again_before_any_has_run_starts_no_second_run():
    stage, new = made_by_old_code(3)
    for _ in range(2):
        stage.replay(consumer="index", outdated=True)
    stage.settle()
    assert (new.calls, {each.run for each in stage.list()}) == (["0", "1", "2"], {2})


@pytest.mark.slow
@pytest.mark.parametrize("rate", [None, 5])
def test_an_interrupted_replay_resumes_and_runs_none_twice(rate):
    stage, new = made_by_old_code(100, rate_per_second=rate)
    sending, sent = resend.send_checks, []

    def stop_before_a_check(*arguments):
        sent.append(arguments)
        if len(sent) in (30, 31, 70):  # its row has been restarted
            raise KeyboardInterrupt
        sending(*arguments)

    with mock.patch.object(resend, "send_checks", stop_before_a_check):
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                stage.replay(consumer="index", outdated=True, wait=True)
        stage.replay(consumer="index", outdated=True, wait=True)
    assert (Counter(Counter(new.calls).values()), outdated(stage)) == ({1: 100}, [])


@pytest.mark.scale
@pytest.mark.parametrize("concurrency", [10, 100])
@pytest.mark.parametrize("slow", ["index", "step"])
def test_a_live_upload_is_not_stuck_behind_a_replay(slow, concurrency):
    stage, times = Stage(), {}

    def options(name):
        return {"max_concurrency": concurrency, "rate_per_second": 5 if name == slow else None}

    noting = consumer(lambda claim: times.update({claim.key: stage.now}))
    stage.add_consumer("index", recorder(), **options("index"))
    stage.add_consumer("step", noting, after=["index"], **options("step"))
    for number in range(100):
        stage.upload(b"a", id=str(number))
    stage.settle()
    stage.redeploy("index", code_version="2")
    began = stage.now

    def upload():
        stage.upload(b"a", id="live")
        times["uploaded"] = stage.now

    once_it_idles(stage, 60, upload)
    stage.replay(consumer="index", outdated=True, wait=True)
    assert (times["claims/live"] - times["uploaded"]).total_seconds() < 5
    assert times["claims/live"] < max(times.values())
    assert (stage.now - began).total_seconds() < 30  # the rate is still used: 20 s at best


@pytest.mark.variations
@pytest.mark.parametrize("how", ["outdated", "since", "named", "reconcile"])
def test_only_max_concurrency_claims_are_unfinished_at_a_time(how):
    stage, started, most = Stage(), set(), []

    @consumer
    def slow(claim):
        if claim.note:
            return started.remove(claim.key)
        started.add(claim.key)
        most.append(len(started))
        raise Later(60, note="begun")

    sent = [stage.upload(b"a", id=str(number)) for number in range(10)]
    stage.add_consumer("index", recorder(), max_concurrency=3)
    if how != "reconcile":
        stage.reconcile(fix=True)
        stage.settle()
    stage.redeploy("index", slow, code_version="2")
    if how == "reconcile":
        stage.reconcile(fix=True, wait=True)
    else:
        chosen = {"outdated": {"outdated": True}, "since": {"since": "1d"}}.get(how, {})
        stage.replay(*sent * (how == "named"), consumer="index", wait=True, **chosen)
    assert (max(most), len(most), started) == (3, 10, set())


def test_a_waited_replay_keeps_to_its_own_rate():
    stage, _ = made_by_old_code(10)
    began = stage.now
    stage.replay(consumer="index", outdated=True, wait=True, rate=0.5)
    assert 18 <= (stage.now - began).total_seconds() < 20


@pytest.mark.parametrize("dies", ["index", "step"])
def test_a_death_is_reported_and_leaves_the_old_result(dies):
    stage, new = made_by_old_code(2)
    stage.add_consumer("step", step := recorder(), after=["index"])
    (new if dies == "index" else step).faults["1"] = Reject("no")
    ran = command(stage, "replay", "--consumer=index", "--outdated", "--wait")
    assert (ran.code, "index: 1 dead, 1 done." in ran.err) == (1, True)
    assert stage.status("0001")[0].result == "1"
    again = command(stage, "replay", "--consumer=index", "--outdated", "--wait")
    assert (again.code, "Sent 0 versions" in again.out) == (0, True)
    assert ("Left 1 outdated and dead alone" in again.err) == (dies == "index")


def test_a_program_learns_how_each_ended():
    stage, new = made_by_old_code(3)
    new.faults |= {"1": Reject("no"), "2": Skip("not any more")}
    sent = stage.replay(consumer="index", outdated=True, wait=True)
    assert [each.state for each in sent] == ["done", "dead", "skipped"]
    assert outdated(stage) == [("index", "claims/0001")]
    assert stage.replay(consumer="index", outdated=True) == []


def test_a_backfill_that_is_waited_for_exits_with_1_if_any_died():
    stage = Stage()
    stage.upload(b"a", id="a")
    stage.add_consumer("index", handler := recorder())
    handler.faults["a"] = Reject("no")
    assert command(stage, "reconcile", "--older-than=0", "--fix", "--wait").code == 1
    assert [each.state for each in stage.status("a")] == ["dead"]


@pytest.mark.variations
@pytest.mark.parametrize("versions", MODES)
def test_the_newest_version_has_the_last_effect(versions):
    stage = Stage()
    stage.add_consumer("index", recorder(), versions=versions)
    upload_each(stage, *map(str, range(15)))  # more than the window holds
    stage.redeploy("index", new := recorder(), code_version="2")
    stage.replay(consumer="index", outdated=True, wait=True)
    stage.settle()
    assert new.calls == (["14"] if versions == "latest" else list(map(str, range(15))))


@pytest.mark.slow
@pytest.mark.parametrize("versions", ["ordered", "latest"])
@pytest.mark.parametrize("change", ["overwrite", "delete", "erase"])
def test_a_key_that_changes_while_the_window_is_full_is_judged_again(versions, change):
    stage, new = made_by_old_code(30, versions=versions)
    acts = {
        "overwrite": lambda: stage.upload(b"newer", id="0029"),
        "delete": lambda: stage.delete("claims/0029"),
        "erase": lambda: stage.erase("0029"),
    }
    once_it_idles(stage, 1, acts[change])
    assert len(stage.replay(consumer="index", outdated=True, wait=True)) == 29
    assert "29" not in new.calls


def test_what_has_no_payload_is_left():
    stage, new = made_by_old_code(2)
    gone = stage.status("0000")[0]
    stage.delete(gone.key, gone.version_id)
    stage.replay(consumer="index", outdated=True, wait=True)
    assert new.calls == ["1"]


def test_a_step_whose_upstream_was_given_up_keeps_its_result():
    stage, new = made_by_old_code(1)
    stage.add_consumer("step", recorder(), after=["index"])
    stage.replay("0000", consumer="index", wait=True)
    new.faults["0"] = Reject("no")
    stage.replay("0000", consumer="index", wait=True)
    stage.discard("0000", consumer="index")
    stage.redeploy("step", code_version="2")
    assert stage.replay(consumer="step", outdated=True, wait=True) == []
    assert stage.status("0000")[1].result == "0"


def test_the_wait_ends_for_a_step_that_holds_back_for_a_dead_correction():
    stage, first = Stage(), recorder()
    stage.add_consumer("first", first)
    stage.add_consumer("step", recorder(), after=["first"], versions="latest")
    first.faults["correction"] = Reject("no")
    older, _ = upload_each(stage, "a", "correction")
    (sent,) = stage.replay(older, consumer="step", wait=True)
    assert (sent.state, states(stage, "step")) == ("waiting", ["waiting", "waiting"])


def test_an_erased_row_keeps_no_code_version():
    stage, _ = made_by_old_code(1)
    stage.erase("0000")
    assert [(x.code_version, x.outdated) for x in stage.status("0000")] == [(None, False)]


def test_code_that_lags_behind_its_setting_is_not_taken_for_new(rig, reader, monkeypatch):
    rig.configure(code_version="new")
    monkeypatch.setenv(CODE_VERSION_VARIABLE, "old")
    rig.deliver(reader, event := rig.put())
    assert rig.row(event).code_version == "old"


@pytest.mark.slow
def test_ten_times_the_claims_cost_about_ten_times_as_much():
    def cost(count):
        stage, _ = made_by_old_code(count)
        stage.usage.clear()
        stage.replay(consumer="index", outdated=True, wait=True)
        return stage.usage

    few, many = cost(20), cost(200)
    assert [name for name in few if many[name] > 12 * few[name]] == []


@pytest.mark.parametrize("version", ["", 2, "a b", "a\n", "x" * 65, "${Token[TOKEN.1]}"])
def test_a_code_version_that_is_not_plain_text_is_refused(version):
    with pytest.raises(SettingsError, match="code_version"):
        Stage().add_consumer("index", recorder(), code_version=version)


def test_a_request_that_makes_no_sense_is_refused():
    stage = Stage()
    stage.add_consumer("index", recorder())
    stage.upload(b"a", key=KEY)
    with pytest.raises(UsageError, match="has no code_version"):
        stage.replay(consumer="index", outdated=True)
    with pytest.raises(UsageError, match="name claims, or give"):
        stage.replay(KEY, consumer="index", outdated=True)
    with pytest.raises(UsageError, match="goes with --fix"):
        stage.reconcile(wait=True)


def test_a_backfill_of_a_join_does_not_wait_for_a_branch_that_it_has_yet_to_send():
    stage = Stage()
    for number in range(15):
        stage.upload(b"a", id=str(number))
    stage.add_consumer("a", recorder())
    stage.add_consumer("b", recorder())
    stage.add_consumer("join", join := recorder(), after=["a", "b"])
    began = stage.now
    stage.reconcile(fix=True, wait=True)
    assert (len(join.calls), (stage.now - began).total_seconds() < 10) == (15, True)


def test_a_join_that_waits_for_a_dead_branch_is_trouble():
    stage, _ = made_by_old_code(1)
    stage.add_consumer("other", other := recorder())
    stage.add_consumer("join", recorder(), after=["index", "other"])
    other.faults["0"] = Reject("no")
    stage.replay("0000", consumer="other", wait=True)
    assert command(stage, "replay", "--consumer=index", "--outdated", "--wait").code == 1


@pytest.mark.variations
@pytest.mark.parametrize("wait", [False, True])
def test_in_a_backfill_a_step_under_latest_runs_only_the_newest(wait):
    stage = Stage()
    upload_each(stage, *map(str, range(15)))

    @consumer
    def slow(claim):
        if not claim.note:
            raise Later(5, note="begun")

    stage.add_consumer("index", slow)
    stage.add_consumer("step", step := recorder(), after=["index"], versions="latest")
    stage.reconcile(fix=True, wait=wait)
    stage.settle()
    assert step.calls == ["14"]


@pytest.mark.variations
@pytest.mark.parametrize("change", ["delete", "erase", "overwrite"])
@pytest.mark.slow
def test_a_named_key_that_changes_while_the_window_is_full_is_left(change):
    stage, new = made_by_old_code(30)
    acts = {
        "overwrite": lambda: stage.upload(b"newer", id="0025"),
        "delete": lambda: stage.delete("claims/0025"),
        "erase": lambda: stage.erase("0025"),
    }
    once_it_idles(stage, 1, acts[change])
    sent = stage.replay(*(f"{number:04}" for number in range(30)), consumer="index", wait=True)
    assert (len(sent), "25" in new.calls) == (29, False)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"match": "*.csv"}, {"code_version": "3"}])
def test_a_deploy_stops_a_replay_that_is_waiting(change):
    stage, _ = made_by_old_code(100, rate_per_second=2)
    once_it_idles(stage, 5, lambda: stage.redeploy("index", **change))
    with pytest.raises(ClaimCheckError, match="deployed with other settings"):
        stage.replay(consumer="index", outdated=True, wait=True)


def test_a_lost_check_is_sent_again_within_minutes():
    stage, new = made_by_old_code(1)
    began = stage.now
    with mock.patch.object(resend, "send_checks"):
        stage.replay(consumer="index", outdated=True, wait=True)
    assert (new.calls, (stage.now - began).total_seconds() < 300) == (["0"], True)


@pytest.mark.scale
def test_waiting_for_a_key_of_many_slow_versions_is_not_quadratic():
    @consumer
    def slow(claim):
        if not claim.note:
            raise Later(40, note="begun")

    def listed(count):
        stage = Stage()
        stage.add_consumer("index", recorder())
        upload_each(stage, *["a"] * count)
        stage.redeploy("index", slow, code_version="2")
        stage.usage.clear()
        stage.replay(consumer="index", outdated=True, wait=True)
        return stage.usage["versions_listed"]

    assert listed(60) < 4 * listed(20)
