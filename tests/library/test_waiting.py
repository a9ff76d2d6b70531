"""A wait is an outcome: it spends no attempt, and loses no answer."""

import itertools
import re
from contextlib import suppress
from datetime import datetime, timedelta
from unittest import mock

import pytest

from claimcheck import ClaimCheckError, Later, Reject, Skip, consumer
from claimcheck.cdk import SettingsError
from claimcheck.client import RunEnded
from claimcheck.ledger.events import Cause, Erase, Lease, Restart
from claimcheck.ops.erasure import Erasure
from claimcheck.ops.resend import retag
from claimcheck.runtime.rate import Rate
from claimcheck.stage.queues import depth
from claimcheck.stage.status import stored_check
from claimcheck.testing import Stage, run
from tests.support.memory import intercept
from tests.support.rig import aws_error

HOUR, DAY = 3600, 86_400


def raising(error):
    raise error


@pytest.fixture
def approval():
    """Waits a day at a time for an answer. `during` runs once, inside the handler."""

    @consumer
    def handler(claim):
        handler.seen.append((claim.note, claim.answer))
        handler.token = claim.token
        while handler.during:
            handler.during.pop()(claim)
        if claim.answer is None:
            raise Later(timedelta(days=1), note=claim.note or f"job {len(handler.seen)}")
        return claim.answer

    handler.seen, handler.during = [], []
    return handler


def waiting_stage(handler, **options):
    stage = Stage()
    stage.add_consumer("ask", handler, **options)
    stage.upload(b"", id="a")
    stage.settle(seconds=60)
    return stage


def queued(stage, queue="ask/queue"):
    return list(stage._sqs.queues[queue].values())


@pytest.mark.slow
def test_six_days_of_waiting_spend_no_attempt_and_meet_no_alarms_condition(approval):
    stage = waiting_stage(approval)
    for _ in range(6 * 24):
        stage.settle(seconds=HOUR)
        (check,) = queued(stage)
        assert (stage.now.timestamp() - check.sent_at <= 900, check.receives) == (True, 0)
    (status,) = stage.status("a")
    assert (status.state, status.attempts, status.settled) == ("deferred", 0, False)
    assert datetime.fromisoformat(status.deferred_until) > stage.now
    assert (stage.sweep(), queued(stage, "ask/dlq"), len(queued(stage))) == ({}, [], 1)
    assert [each.key for each in stage.list(state="deferred")] == ["claims/a"]
    assert not list(stage.list(state="retrying"))
    stage.wake(approval.token, {"approved": True})
    (status,) = stage.wait("a", timeout=1)
    assert (status.state, status.attempts, status.result) == ("done", 1, {"approved": True})
    assert approval.seen == [(None, None), *[("job 1", None)] * 6, ("job 1", {"approved": True})]


@pytest.mark.variations
@pytest.mark.parametrize("error", [Later(120), aws_error("ThrottlingException")])
def test_a_three_hour_outage_leaves_no_letter(error):
    stage = Stage()
    ends, calls = stage.now + timedelta(hours=3), []

    @consumer
    def handler(claim):
        calls.append(stage.now)
        if stage.now < ends:
            raise error

    stage.add_consumer("ask", handler)
    stage.upload(b"", id="a")
    stage.settle()
    assert [(x.state, x.attempts) for x in stage.status("a")] == [("done", 1)]
    assert not queued(stage, "ask/dlq")
    gaps = [(b - a).total_seconds() for a, b in itertools.pairwise(calls)]
    if isinstance(error, Later):
        assert 120 <= min(gaps) <= max(gaps) < 122
    else:
        assert 15 <= gaps[0] < gaps[1] < gaps[2] < 900 <= gaps[-1] < 1090


def test_a_wait_expires_and_a_redrive_starts_afresh(approval):
    stage = waiting_stage(approval, max_wait_days=2)
    start = stage.now
    stage.settle()
    assert [(x.state, x.reason) for x in stage.status("a")] == [("dead", "wait_expired")]
    assert abs(stage.now - start - timedelta(days=2)) < timedelta(minutes=2)
    stage.redrive("a")
    stage.settle(seconds=60)
    assert (approval.seen[-1], stage.status("a")[0].state) == ((None, None), "deferred")


def test_what_a_wake_cuts_off_a_wait_is_not_counted(approval):
    stage = waiting_stage(approval, max_wait_days=2)
    for _ in range(10):
        stage.wake(approval.token)
        stage.settle(seconds=60)
    assert (len(approval.seen), stage.status("a")[0].state) == (11, "deferred")
    stage.settle(seconds=HOUR)
    assert (len(approval.seen), len(queued(stage))) == (11, 1)


def test_an_answer_that_comes_before_the_later_is_recorded_is_not_lost(approval):
    stage = Stage()
    approval.during.append(lambda claim: stage.wake(claim.token, "quick"))
    stage.add_consumer("ask", approval)
    assert stage.wait(stage.upload(b"", id="a"), timeout=5)[0].result == "quick"


def test_a_later_consumes_the_answer_and_a_failure_or_a_death_does_not(approval):
    def raising(error):
        def during(claim):
            raise error

        return during

    stage = waiting_stage(approval)
    approval.during.append(raising(Later(HOUR)))
    stage.wake(approval.token, "first")
    stage.settle(seconds=2 * HOUR)
    assert approval.seen[1:] == [("job 1", "first"), ("job 1", None)]
    approval.during += [raising(Reject("no")), raising(ValueError())]
    stage.wake(approval.token, "second")
    stage.wake(approval.token)
    assert stage.wait("a")[0].state == "dead"
    stage.redrive("a")
    assert stage.wait("a")[0].result == "second"


def test_a_waits_spare_check_does_not_restart_an_unordered_death(approval):
    stage = waiting_stage(approval, versions="unordered", max_attempts=1)
    approval.during.append(lambda claim: 1 / 0)
    stage.wake(approval.token, "yes")
    stage.settle()
    assert (stage.status("a")[0].state, len(approval.seen)) == ("dead", 2)


def test_duplicates_of_a_waiting_check_die_out(approval):
    stage = Stage()
    stage.add_consumer("ask", approval)
    stage.upload(b"", id="a", event="twice")
    stage.settle(seconds=1)
    (check,) = queued(stage)
    for _ in range(5):
        stage._sqs.send_message("ask/queue", check.body, check.attributes)
    stage.settle(seconds=HOUR)
    assert (len(queued(stage)), len(approval.seen)) == (1, 1)


def test_a_wait_whose_check_is_lost_is_repaired_once_it_is_overdue(approval):
    stage = waiting_stage(approval)
    stage._sqs.purge_queue("ask/queue")
    assert (stage.sweep(), queued(stage)) == ({}, [])
    stage.settle(seconds=2 * DAY)
    assert len(approval.seen) == 2


def test_status_shows_the_command_that_wakes_a_claim(approval):
    stage = waiting_stage(approval)
    token = re.search(r"wake (\S+)", stage.status("a")[0].next_step)[1]
    stage.wake(token, "yes")
    assert stage.wait("a")[0].result == "yes"


def test_a_token_from_outside_a_stage_counts_as_ended(approval):
    stage = waiting_stage(approval)
    with pytest.raises(RunEnded, match="from `claimcheck run` or a test"):
        stage.wake(run(consumer(lambda claim: claim.token), b"").result)


def test_a_token_is_refused_once_its_run_has_ended(approval):
    stage = waiting_stage(approval)
    first = approval.token
    stage.replay("a", consumer="ask")
    stage.settle(seconds=60)
    assert approval.seen[-1] == (None, None)
    with pytest.raises(RunEnded):
        stage.wake(first, "for the old run")
    stage.wake(approval.token, "yes")
    assert stage.wait("a")[0].result == "yes"
    with pytest.raises(RunEnded, match=r"that run of claims/a$"):
        stage.wake(approval.token, "again")


@pytest.mark.parametrize("token", ["", "x", "WyJhIl0", "bnVsbA", None])
def test_what_is_no_token_is_refused(token):
    with pytest.raises(ClaimCheckError, match="not a whole"):
        Stage().wake(token)


def test_a_step_starts_a_new_run_if_its_upstream_commits_during_its_wait(approval):
    stage = Stage()
    stage.add_consumer("first", consumer(lambda claim: claim.run))
    stage.add_consumer("ask", approval, after=["first"])
    stage.upload(b"", id="a")
    stage.settle(seconds=60)
    old = approval.token
    stage.replay("a", consumer="first")
    stage.settle(seconds=60)
    assert approval.seen == [(None, None)] * 2
    with pytest.raises(RunEnded):
        stage.wake(old, "about the old inputs")
    stage.wake(approval.token, "yes")
    assert [x.result for x in stage.wait("a")] == ["yes", 2]


@pytest.mark.parametrize(("versions", "states"), [
    ("ordered", ["waiting", "deferred"]),
    ("latest", ["deferred", "skipped"]),
    ("unordered", ["deferred", "deferred"]),
])  # fmt: skip
def test_a_newer_version_meets_a_deferred_one(approval, versions, states):
    stage = waiting_stage(approval, versions=versions)
    stage.upload(b"", id="a")
    stage.settle(seconds=HOUR)
    assert [x.state for x in stage.status("a")] == states


def test_a_discarded_wait_can_be_replayed_at_once(approval):
    stage = waiting_stage(approval)
    stage.discard("a")
    stage.replay("a", consumer="ask")
    stage.settle(seconds=5)
    assert approval.seen == [(None, None)] * 2


def test_an_erasure_removes_the_note_and_the_answer_and_does_not_wait(approval):
    stage = waiting_stage(approval)
    stage.wake(approval.token, "private")
    start = stage.now
    with stage._asking():
        Erasure(stage._deployment, "a", print).run()
    assert stage.now - start < timedelta(minutes=1)
    stage.settle()
    stored = str(stage._tables.tables)
    assert ("erased" in stored, "private" in stored, "job 1" in stored) == (True, False, False)


def rated(**options):
    stage, starts = Stage(), {}
    handler = consumer(lambda claim: starts.update({claim.key: stage.now.timestamp()}))
    stage.add_consumer("ask", handler, rate_per_second=5, **options)
    return stage, starts


def closest(times):
    return round(min(b - a for a, b in itertools.pairwise(sorted(times))), 3)


def test_starts_keep_to_the_rate_and_its_row_is_nobodys_claim():
    stage, starts = rated()
    for number in range(100):
        stage.upload(b"", id=str(number))
    stage.settle()
    times = sorted(starts.values())
    assert closest(times) == 0.2
    assert (len(times), times[-1] - times[0] < 23) == (100, True)
    assert [(x.state, x.attempts) for x in stage.list()] == [("done", 1)] * 100
    assert stage.sweep() == {}


@pytest.mark.slow
def test_each_tenant_has_a_rate_of_its_own():
    stage, starts = rated(rate_by="suppliers/*/")
    for number in range(100):
        stage.upload(b"", key=f"suppliers/big/{number}/x")
    stage.upload(b"", key="suppliers/small/x")
    stage.settle()
    first = min(starts.values())
    assert starts["suppliers/small/x"] - first < 3 < 19 < max(starts.values()) - first


@pytest.mark.variations
@pytest.mark.parametrize("stall", [0.5, 0.9, 1.5, 3, HOUR])
@pytest.mark.slow
def test_a_stall_crowds_no_starts_together(stall):
    stage, starts = rated()
    for number in range(50):
        stage.upload(b"", id=str(number))
    stage.settle(seconds=3)
    stage._clock.sleep(stall)
    stage.settle()
    assert (len(starts), closest(starts.values())) == (50, 0.2)
    assert max(starts.values()) - min(starts.values()) < stall + 12


@pytest.mark.slow
def test_an_overwritten_key_keeps_one_place_in_the_line():
    stage = Stage()
    stage.add_consumer("ask", consumer(lambda claim: 1), versions="latest", rate_per_second=0.002)
    for _ in range(60):
        stage.upload(b"", id="busy")
        stage.settle(seconds=60)
    stage.upload(b"", id="other")
    assert stage.wait("other", timeout=1100)[0].state == "done"


def backlog(claims, **options):
    stage = Stage()
    stage.add_consumer("ask", consumer(lambda claim: 1), rate_per_second=0.001, **options)
    for number in range(claims):
        stage.upload(b"", key=f"claims/{number}/a")
    stage.settle(seconds=5)
    return stage


@pytest.mark.variations
@pytest.mark.parametrize(
    "rate", [{"rate_per_second": 5}, {}, {"rate_per_second": 0.001, "rate_by": "claims/*/"}]
)
def test_a_backlog_moves_to_a_new_rate_within_a_quarter_of_an_hour(rate):
    stage = backlog(20)
    stage.redeploy("ask", **{"rate_per_second": None} | rate)
    stage.settle(seconds=910)
    assert [x.state for x in stage.list()] == ["done"] * 20


@pytest.mark.parametrize(("ahead", "writes"), [(0, 4), (5, 3)])
def test_a_claim_joins_a_backlog_in_fewer_writes_than_it_takes_to_run(ahead, writes):
    stage, made = backlog(ahead), []
    intercept(stage._tables, "update_item", lambda call, _: made.append(1) or call())
    stage.upload(b"", id="new")
    stage.settle(seconds=1)
    assert len(made) == writes


def test_new_claims_do_not_wait_for_the_turns_of_claims_that_have_gone():
    stage = backlog(20)
    for number in range(1, 20):
        stage.discard(f"claims/{number}/a")
    stage.settle(seconds=1100)
    new = [stage.upload(b"", id=f"new {number}") for number in range(3)]
    stage.settle(seconds=2010)
    assert [stage.status(each)[0].state for each in new] == ["done"] * 3


def test_a_check_that_is_a_little_late_keeps_its_place_in_the_line():
    stage, order = Stage(), []
    stage.add_consumer("ask", consumer(lambda x: order.append(x.key)), rate_per_second=0.01)
    keys = [stage.upload(b"", id=f"{number:02}").key for number in range(12)]
    for _ in range(4):
        stage.settle(seconds=98)
        stage._clock.sleep(4)  # so one start is late, and the next finds that it is too soon
        stage.settle(seconds=198)
    stage.settle()
    assert order == keys


def test_a_start_that_the_ledger_was_slow_to_give_is_reserved_again():
    stage, starts = rated()
    reserve, stalls = Rate._reserve, [3]

    def slow(*arguments):
        start = reserve(*arguments)
        stage._clock.sleep(stalls.pop() if stalls else 0)
        return start

    for id in "ab":
        stage.upload(b"", id=id)
    with mock.patch.object(Rate, "_reserve", slow):
        stage.settle()
    assert closest(starts.values()) == 0.2


def test_a_throttled_rate_row_spends_no_attempt():
    stage = Stage()
    stage.add_consumer("ask", consumer(lambda claim: 1), rate_per_second=5, max_attempts=1)
    throttled = aws_error("ProvisionedThroughputExceededException", "UpdateItem")
    with mock.patch.object(Rate, "_reserve", side_effect=[throttled, throttled, 0, 0]):
        assert stage.wait(stage.upload(b"", id="a"), timeout=HOUR)[0].state == "done"


def test_lowering_max_wait_days_reports_no_claim_that_is_waiting():
    stage = Stage()
    stage.add_consumer("ask", consumer(lambda claim: raising(Later(6 * DAY))))
    stage.upload(b"", id="a")
    stage.settle(seconds=60)
    stage.redeploy("ask", max_wait_days=2)
    assert stage.sweep() == {}


@pytest.mark.slow
def test_the_sweep_reports_a_line_that_is_longer_than_a_claim_may_wait():
    assert backlog(87, max_wait_days=1).sweep() == {}
    assert backlog(90, max_wait_days=1).sweep() == {"ask": 3}


def test_a_claim_that_crashes_under_a_busy_rate_still_dies():
    stage, starts = Stage(), []

    @consumer
    def handler(claim):
        starts.append(stage.now)
        raise KeyboardInterrupt  # which, like a kill, records nothing

    stage.add_consumer("ask", handler, rate_per_second=0.001)
    stage.upload(b"", id="a")
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            stage.settle()
    with suppress(KeyboardInterrupt):
        stage.settle()
    assert (len(starts), stage.status("a")[0].reason) == (3, "crashed")


def test_a_consumer_may_set_its_own_retry_waits():
    stage = Stage()
    failing = consumer(lambda claim: 1 / 0)
    stage.add_consumer("ask", failing, max_attempts=4, retry_base_seconds=1, retry_max_seconds=2)
    assert stage.wait(stage.upload(b"", id="a"), timeout=10)[0].reason == "retries_exhausted"


@pytest.mark.parametrize(
    "options",
    [
        {"rate_per_second": 0},
        {"rate_per_second": 5, "timeout_seconds": 5, "max_payload_bytes": 1000},
        {"rate_by": "suppliers/*/"},
        {"rate_per_second": 5, "rate_by": "suppliers/"},
        {"rate_per_second": 5, "rate_by": "*.csv"},
        {"rate_per_second": 5, "rate_by": "other/*/", "prefix": "suppliers/"},
        {"max_wait_days": 0},
    ],
)
def test_a_wrong_option_is_refused(approval, options):
    with pytest.raises(SettingsError):
        Stage().add_consumer("ask", approval, **options)


def test_one_handler_can_be_given_a_note_and_an_answer(approval):
    with pytest.raises(Later) as asked:
        run(approval, b"")
    assert (asked.value.seconds, asked.value.note) == (DAY, "job 1")
    assert run(approval, b"", note="job 1", answer=7).result == 7


def test_the_commands_show_a_wait_and_wake_it(rig, deployment, approval):
    event = rig.put()
    assert rig.deliver(approval, event)
    assert "deferred: later" in rig.cli("status", "a").out
    assert "until 20" in rig.cli("list", "--state=deferred").out
    assert depth(rig.sqs, rig.config.queue_url).in_flight == 1
    rig.cli("reconcile", "--older-than=0")
    assert "takes JSON" in rig.cli("wake", approval.token, "--answer=yes", expect=2).err
    rig.cli("wake", approval.token, '--answer="yes"')
    rig.drain(approval)
    assert rig.row(event).result == "yes"


@pytest.mark.parametrize("count", [1, 400])
def test_outputs_from_before_a_wait_are_part_of_the_commit(count):
    @consumer
    def handler(claim):
        if not claim.note:
            for number in range(count):
                claim.write_output(f"{number:0150}", "part")
            raise Later(60, note="split")
        claim.write_output("summary", "all")

    stage = Stage()
    stage.add_consumer("split", handler, output=True)
    stage.add_consumer("sum", consumer(lambda x: len(x.upstream["split"].outputs)), after=["split"])
    assert stage.wait(stage.upload(b"", id="a"), timeout=HOUR)[-1].result == count + 1


def test_a_corrected_type_keeps_the_note_and_the_answer(approval):
    stage = Stage(types=["auto"])
    stage.add_consumer("ask", approval)
    stage.upload(b"", id="a", type="auto")
    stage.settle(seconds=60)
    stage.wake(approval.token, "yes")
    with stage._asking():
        retag(stage._deployment, stored_check(stage._deployment, "a", None), "auto", print)
    stage.settle(seconds=60)
    assert approval.seen == [(None, None), ("job 1", "yes")]


def test_a_version_that_is_woken_behind_a_replayed_one_asks_again_after_it(approval):
    stage = waiting_stage(approval)
    stage.wake(approval.token, "first")
    (first,) = stage.wait("a")
    stage.upload(b"", id="a")
    stage.settle(seconds=60)
    second = approval.token
    stage.replay("a", consumer="ask", version_id=first.version_id)
    stage.settle(seconds=60)
    stage.wake(second, "second")
    stage.settle(seconds=HOUR)
    stage.wake(approval.token, "again")
    stage.settle(seconds=60)
    stage.wake(approval.token, "last")
    stage.settle(seconds=60)
    assert [x.result for x in stage.status("a")] == ["last", "again"]


@pytest.mark.parametrize("newer_dies", [False, True])
def test_a_job_that_began_before_an_older_version_ran_is_begun_again(newer_dies):
    stage, jobs, refused = Stage(), [], {b"old"}

    @consumer
    def handler(claim):
        data = claim.open().read()
        if data in refused:
            raise Reject("not yet")
        if not claim.note:
            jobs.append(data)
            raise Later(600 if data == b"new" else 1, note="begun")

    stage.add_consumer("ask", handler)
    old = stage.upload(b"old", id="a")
    stage.upload(b"new", id="a")
    stage.settle(seconds=60)
    refused = {b"new"}
    stage.settle(seconds=HOUR * newer_dies)
    refused = set()
    stage.replay("a", consumer="ask", version_id=old.version_id)
    stage.settle()
    stage.redrive()
    stage.settle()
    assert jobs == [b"new", b"old", b"new"]


@pytest.mark.parametrize("ending", ["discarded", "skipped"])
def test_a_replay_does_not_hide_that_an_older_version_had_effects(ending):
    stage, effects = Stage(), []

    @consumer
    def handler(claim):
        data = claim.open().read()
        if (data, claim.run) == (b"old", 3):
            raise Skip("no more")
        effects.append(data)
        if (data, claim.run) == (b"old", 2):
            raise ConnectionError

    stage.add_consumer("ask", handler)
    old = stage.upload(b"old", id="a")
    stage.upload(b"new", id="a")
    stage.settle()
    stage.replay(old, consumer="ask")
    stage.settle(seconds=1)
    stage.replay(old, consumer="ask")
    if ending == "discarded":
        stage.discard(old, consumer="ask")
    stage.settle()
    assert (stage.status(old)[0].state, effects) == (ending, [b"old", b"new", b"old", b"new"])


def test_an_answer_that_came_during_a_commit_does_not_reach_the_next_run():
    stage = Stage()

    @consumer
    def handler(claim):
        stage.wake(claim.token, f"for run {claim.run}")
        return {"saw": claim.answer}

    stage.add_consumer("first", consumer(lambda claim: claim.run))
    stage.add_consumer("ask", handler, after=["first"])
    stage.wait(stage.upload(b"", id="a"))
    stage.replay("a", consumer="first")
    stage.settle()
    assert [(x.run, x.result) for x in stage.status("a") if x.consumer == "ask"] == [
        (2, {"saw": None})
    ]


@pytest.mark.parametrize("before", [[], ["first"]])
@pytest.mark.parametrize("scan_is_late", [False, True])
def test_a_wait_goes_on_when_its_step_gains_an_upstream(approval, before, scan_is_late):
    stage = Stage()
    stage.add_consumer("first", consumer(lambda claim: 1))
    stage.add_consumer(
        "scan", consumer(lambda x: x.note or raising(Later(1 + 2000 * scan_is_late, "once")))
    )
    stage.add_consumer("ask", approval, after=before)
    stage.upload(b"", id="a")
    stage.settle(seconds=60)
    stage.redeploy("ask", after=[*before, "scan"])
    stage.settle(seconds=HOUR)
    assert len(queued(stage)) == 1
    stage.wake(approval.token, "yes")
    assert (stage.wait("a")[0].result, approval.seen[-1]) == ("yes", ("job 1", "yes"))


def test_a_wait_starts_anew_when_an_upstream_that_it_gained_and_read_commits_again(approval):
    stage = waiting_stage(approval)
    stage.add_consumer("scan", consumer(lambda claim: 1))
    stage.redeploy("ask", after=["scan"])
    stage.replay("a", consumer="scan")
    stage.settle(seconds=DAY)
    stage.replay("a", consumer="scan")
    stage.settle(seconds=60)
    assert approval.seen == [(None, None), ("job 1", None), (None, None)]


def test_a_waiting_version_whose_upstream_dies_holds_up_no_newer_one(approval):
    stage = Stage()
    stage.add_consumer(
        "first", consumer(lambda x: x.run == 1 or raising(Reject("again"))), versions="unordered"
    )
    stage.add_consumer("ask", approval, after=["first"])
    old = stage.upload(b"", id="a")
    stage.upload(b"", id="a")
    stage.settle(seconds=60)
    stage.replay(old, consumer="first")
    stage.settle(seconds=HOUR)
    assert stage.status("a")[0].state == "deferred"


def test_an_answer_to_a_dead_claim_is_kept_for_its_redrive(approval):
    stage = waiting_stage(approval, max_attempts=1)
    approval.during.append(lambda claim: 1 / 0)
    stage.settle()
    with pytest.raises(RunEnded, match="keeps the answer for a redrive"):
        stage.wake(approval.token, "yes")
    stage.redrive()
    assert stage.wait("a")[0].result == "yes"


def test_scattered_errors_do_not_add_up_over_a_long_poll():
    stage, polls = Stage(), itertools.count()

    @consumer
    def handler(claim):
        if (poll := next(polls)) < 40:
            raise ConnectionError if poll % 2 else Later(30)

    stage.add_consumer("ask", handler)
    assert stage.wait(stage.upload(b"", id="a"), timeout=DAY)[0].state == "done"


@pytest.mark.slow
def test_the_spare_checks_of_a_short_poll_are_dropped():
    stage, tokens = Stage(), []
    stage.add_consumer("ask", consumer(lambda x: tokens.append(x.token) or raising(Later(5))))
    stage.upload(b"", id="a", event="twice")
    for _ in range(10):
        stage.settle(seconds=2)
        stage.wake(tokens[0])
    stage.settle(seconds=600)
    assert (len(queued(stage)), queued(stage, "ask/dlq")) == (1, [])


@pytest.mark.parametrize("error", [ConnectionError(), aws_error("ThrottlingException", "Ask")])
def test_a_token_from_before_an_upstreams_commit_is_refused_with_no_later(error):
    stage, tokens = Stage(), []
    stage.add_consumer("first", consumer(lambda claim: claim.run))
    ask = consumer(lambda claim: tokens.append(claim.token) or raising(error))
    stage.add_consumer("ask", ask, after=["first"])
    stage.upload(b"", id="a")
    stage.settle(seconds=1)
    stage.replay("a", consumer="first")
    stage.settle(seconds=60)
    with pytest.raises(RunEnded):
        stage.wake(tokens[0], "about the old input")
    stage.wake(tokens[-1], "about the new one")


def test_a_waits_own_check_can_be_redriven(approval):
    stage = waiting_stage(approval)
    queues = stage._sqs.queues
    queues["ask/dlq"], queues["ask/queue"] = queues["ask/queue"], {}
    queued(stage, "ask/dlq")[0].visible_at = 0
    stage.redrive()
    stage.settle(seconds=HOUR)
    assert len(queued(stage)) == 1


def test_a_reject_that_throttling_caused_is_a_reject():
    @consumer
    def handler(claim):
        raise Reject("no") from aws_error("ThrottlingException")

    assert waiting_stage(handler).status("a")[0].reason == "rejected"


def test_an_answer_never_approves_other_bytes_under_the_same_version_id(approval):
    stage = Stage()
    stage._s3.put_bucket_versioning("payloads", {"Status": "Suspended"})
    stage.add_consumer("ask", approval)
    stage.upload(b"one", id="a")
    stage.settle(seconds=60)
    stage.wake(approval.token, "one is fine")
    stage.upload(b"two", id="a")
    stage.settle(seconds=60)
    assert approval.seen == [(None, None)] * 2


@pytest.mark.parametrize("command", ["erase", "replay"])
def test_a_wait_that_begins_between_a_commands_read_and_its_write_leaves_no_lease(
    rig, approval, command
):
    rig.apply(event := rig.put(), Lease("token", 0))
    shown = rig.row(event)
    rig.deliver(approval, event)
    rig.ledger.apply(shown, Erase(0) if command == "erase" else Restart(Cause.REPLAY, shown))
    assert (len(approval.seen), rig.row(event).held_until(rig.config)) == (1, 0)


def test_a_delivery_that_stalled_with_old_inputs_does_not_run_on_them():
    stage, calls = Stage(), []

    @consumer
    def step(claim):
        calls.append((claim.upstream["first"].result, claim.note))
        if len(calls) == 2:
            raise OSError

    stage.add_consumer("first", consumer(lambda claim: claim.run))
    stage.add_consumer("step", step, after=["first"])
    stage.wait(stage.upload(b"", id="a"))
    before = dict(stage._tables.tables["first"])
    stage.replay("a", consumer="first")
    stage.settle(seconds=1)
    with mock.patch.dict(stage._tables.tables["first"], before):  # as a stalled delivery read it
        stage.settle(seconds=60)
    stage.settle()
    assert calls == [(1, None), (2, None), (2, None)]
