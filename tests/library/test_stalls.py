"""A key that has been failing or throttled for two hours is reported, whatever else happens."""

from unittest import mock

import pytest

from claimcheck import Later, Reject, Skip, consumer
from claimcheck.runtime.reporting import Telemetry
from claimcheck.testing import Stage
from claimcheck.testing.stand_ins.services import refusal
from tests.support.scenes import DAY, HOUR, KEY, MINUTE, MODES, command, recorder, states


def unavailable(**headers):
    reply = {"HTTPStatusCode": 503, "HTTPHeaders": headers}
    return refusal("503", ResponseMetadata=reply)


@pytest.fixture
def stage():
    """Its `stalls` holds the minutes at which a real function would emit the metric `Stalled`."""
    stage = Stage()
    stage.stalls, began = [], stage.now

    def count(service, latency=None, **values):
        if values.get("Stalled"):
            stage.stalls.append((stage.now - began).total_seconds() / MINUTE)

    with (
        mock.patch("claimcheck.runtime.reporting.count", count),
        mock.patch("claimcheck.testing.stage._Recorder.finished", Telemetry.finished),
    ):
        yield stage


def failing(stage, fault, texts="a", **options):
    handler = recorder()
    handler.faults.update(dict.fromkeys(texts, fault))
    stage.add_consumer("ask", handler, **options)
    return handler


@pytest.mark.variations
@pytest.mark.parametrize("versions", MODES)
@pytest.mark.parametrize("headers", [{}, {"retry-after": "10000"}])
def test_a_three_hour_outage_is_reported_after_two_and_leaves_no_letter(stage, versions, headers):
    handler = failing(stage, unavailable(**headers), versions=versions)
    stage.upload(b"a", key=KEY)
    stage.settle(seconds=2 * HOUR - MINUTE)
    assert (stage.stalls, stage.sweep(), stage.status(KEY)[0].stalled) == ([], {}, False)
    stage.settle(seconds=HOUR + MINUTE)
    assert 120 <= stage.stalls[0] < 140 < 160 < stage.stalls[-1]
    assert (stage.sweep(), stage.status(KEY)[0].stalled) == ({"ask": 1}, True)
    handler.faults.clear()
    stage.stalls.clear()
    stage.settle(seconds=3 * HOUR)
    (status,) = stage.status(KEY)
    assert (status.state, status.stalled, status.failing_since) == ("done", False, None)
    assert (stage.letters(), stage.sweep()) == ([], {})


@pytest.mark.slow
def test_a_six_day_later_raises_nothing(stage):
    failing(stage, Later(6 * DAY, note={"job": 7}))
    stage.upload(b"a", key=KEY)
    stage.settle(seconds=6 * DAY - HOUR)
    assert (stage.stalls, stage.sweep(), stage.reconcile()) == ([], {}, [])
    assert "has a final state, except for 1 waiting." in command(stage, "reconcile").out
    assert 'Note: {"job": 7}' in command(stage, "status", KEY).out


def test_one_bad_file_dies_before_it_counts_as_a_stall(stage):
    failing(stage, ValueError())
    stage.upload(b"a", key=KEY)
    stage.settle(seconds=DAY)
    assert (states(stage, "ask"), stage.stalls) == (["dead"], [])


def test_broken_versions_that_hold_up_a_good_one_are_a_stall(stage):
    failing(stage, ValueError())
    for text in "aaaaab":
        stage.upload(text.encode(), key=KEY)
    stage.settle(seconds=3 * HOUR)
    assert 120 <= stage.stalls[0] < 140
    assert [x.state for x in stage.reconcile() if x.stalled] == ["retrying"]
    assert stage.sweep(2 * HOUR) == {"ask": 1}
    stage.settle()
    assert states(stage, "ask") == [*["dead"] * 5, "done"]


@pytest.mark.variations
@pytest.mark.parametrize("fault", [ValueError(), unavailable()])
@pytest.mark.parametrize("after", [[], ["first"]])
def test_overwrites_do_not_hide_a_stall(stage, fault, after):
    stage.add_consumer("first", recorder(), versions="latest")
    failing(stage, fault, versions="latest", after=after)
    for _ in range(13):
        stage.upload(b"a", key=KEY)
        stage.settle(seconds=10 * MINUTE)
    assert 120 <= stage.stalls[0] < 121
    ran = command(stage, "reconcile")  # which leaves out other versions of under two hours
    assert (ran.code, ran.out.split()[:2]) == (1, ["ask", "stalled"])


@pytest.mark.parametrize("versions", ["ordered", "latest"])
def test_a_death_of_long_ago_is_no_stall_for_the_next_upload(stage, versions):
    failing(stage, ValueError(), versions=versions)
    for _ in range(2):
        stage.upload(b"a", key=KEY)
        stage.settle(seconds=DAY)
    assert stage.stalls == []


@pytest.mark.variations
@pytest.mark.parametrize(
    ("between", "stalls"), [(None, False), (Skip("no"), False), (Reject("no"), True)]
)
def test_a_commit_or_a_skip_clears_the_time_and_a_rejection_passes_it_on(stage, between, stalls):
    handler = failing(stage, ValueError())
    handler.faults.update({"b": between} if between else {})
    for text in "abaa":
        stage.upload(text.encode(), key=KEY)
    stage.settle(seconds=2.5 * HOUR)
    assert bool(stage.stalls) == stalls


@pytest.mark.slow
def test_a_later_clears_the_time_for_good(stage):
    calls = []

    @consumer
    def handler(claim):
        if claim.open().read() == b"a":
            raise ValueError
        calls.append(claim)
        raise Later(HOUR) if len(calls) % 2 else unavailable()

    stage.add_consumer("ask", handler)
    for text in "ab":
        stage.upload(text.encode(), key=KEY)
    stage.settle(seconds=DAY)
    assert (len(calls) > 20, stage.stalls) == (True, [])


def test_a_replay_does_not_hide_a_stall(stage):
    failing(stage, unavailable())
    stage.upload(b"a", key=KEY)
    stage.settle(seconds=2 * HOUR - MINUTE)
    stage.replay(KEY, consumer="ask")
    stage.settle(seconds=3 * MINUTE)
    assert stage.stalls


def test_throttled_claims_are_listed_and_intended_waits_are_not(stage):
    handler = failing(stage, unavailable())
    handler.faults |= {"b": Later(DAY), "c": ValueError()}
    for text in "abc":
        stage.upload(text.encode(), id=text)
    stage.settle(seconds=20 * MINUTE)

    def listed(*words):
        return sorted(each["key"][-1] for each in command(stage, *words, "--json").items)

    assert listed("list", "--state=dead,retrying,throttled", "--since=1h") == ["a", "c"]
    assert listed("list", "--state=throttled") == listed("list", "--state=throttled,done") == ["a"]
    assert listed("list", "--state=retrying") == ["c"]
    assert listed("reconcile", "--older-than=900") == ["a", "c"]
