"""What is left of a claim after a deploy, an erasure, or the expiry of its upstreams' rows."""

from unittest import mock

import pytest

from claimcheck import Later, Reject, Skip, consumer
from claimcheck.ops.erasure import Erasure
from claimcheck.ops.scan import Scan
from claimcheck.sweep.rounds import run_here
from claimcheck.testing import Stage
from claimcheck.testing.stand_ins.services import refusal
from tests.support.memory import intercept
from tests.support.scenes import DAY, HOUR, KEY, command, recorder, states, upload_each


@pytest.mark.parametrize("versions", ["latest", "unordered"])
def test_a_version_stops_waiting_for_a_deferred_one_once_a_deploy_allows_it(versions):
    stage, load = Stage(), recorder()
    stage.add_consumer("load", load)
    load.faults["old"] = Later(3 * DAY)
    upload_each(stage, "old", "new")
    stage.redeploy("load", versions=versions)
    stage.settle(seconds=HOUR)
    assert load.effects == ["new"]


def test_a_step_does_not_wait_for_a_current_version_that_is_no_longer_covered():
    stage = Stage()
    stage.add_consumer("first", recorder(), versions="latest")
    stage.add_consumer("step", recorder(), after=["first"], versions="latest")
    (old,) = upload_each(stage, "old")
    stage.replay(old, consumer="first")  # so that the step has a row when this is superseded
    new = stage.upload(b"new", key=KEY)
    stage.settle()
    stage.redeploy("first", match="*.pdf")
    stage.delete(KEY, new.version_id)
    assert [(x.state, x.settled) for x in stage.status(old)] == [("skipped", True), ("done", True)]


def with_a_dead_step():
    @consumer
    def step(claim):
        claim.write_output("draft", b"")
        raise Reject("no")

    stage, first = Stage(), recorder()
    stage.add_consumer("first", first)
    stage.add_consumer("step", step, after=["first"], output=True)
    (sent,) = upload_each(stage, "1")
    return stage, first, sent


def test_a_dead_step_keeps_its_letter_when_its_upstreams_row_has_expired():
    stage, _, sent = with_a_dead_step()
    stage.delete(KEY, sent.version_id)
    stage._tables.tables["first"].clear()
    stage.settle(seconds=20 * DAY)
    assert [(each.reason, each.stale) for each in stage.letters()] == [("rejected", False)]


def test_a_death_that_an_upstream_made_moot_does_not_come_back():
    stage, first, _ = with_a_dead_step()
    first.faults["1"] = Skip("withdrawn")
    stage.replay(KEY, consumer="first")
    stage.settle()
    stage.delete(KEY)
    stage.settle(seconds=30 * DAY)
    stage._tables.tables["first"].clear()
    stage.settle(seconds=2 * DAY)
    assert (stage.letters(), states(stage, "step")) == ([], ["skipped"])


def test_a_discard_says_which_later_steps_it_ends():
    stage, first, _ = with_a_dead_step()
    first.faults["1"] = Reject("no")
    stage.replay(KEY, consumer="first")
    stage.settle()
    said = command(stage, "dlq", "discard", "--consumer=first", "--yes").out
    assert "later steps skip whatever they had not finished: step." in said


def test_tag_acts_on_a_claim_that_dies_while_it_looks_for_letters(monkeypatch):
    stage, load = Stage(types=["auto"]), recorder()
    stage.add_consumer("load", load)
    upload_each(stage, "1", type="auto")
    stage.replay(KEY, consumer="load")
    glance = Scan.glance

    def dies_first(scan, wanted):
        load.faults["1"] = Reject("no")
        stage.settle()
        load.faults.clear()
        glance(scan, wanted)

    monkeypatch.setattr(Scan, "glance", dies_first)
    stage.tag(KEY, type="auto")
    stage.settle()
    assert states(stage, "load") == ["done"]


def test_an_erasure_reads_no_payload_however_many_uploads_come_meanwhile(monkeypatch):
    """An eraser's policy allows no HEAD."""
    stage, load = Stage(), recorder()
    stage.add_consumer("load", load)
    load.faults["old"] = OSError()
    upload_each(stage, "old")

    def uploads(erasure, rows):
        for text in "abc":
            stage.upload(text.encode(), key=KEY)
        intercept(stage._s3, "head_object", lambda call, request: pytest.fail("a HEAD"))

    monkeypatch.setattr(Erasure, "_wait", uploads)
    assert "belongs to a new claim" in command(stage, "erase", KEY, "--yes", "--json").out


def test_an_erased_row_keeps_nothing_of_the_next_erased_version():
    stage = Stage()
    stage.add_consumer("load", recorder())
    upload_each(stage, "1", "2" * 12_345)
    assert "12345," in str(stage._tables.tables["load"])
    stage.erase(KEY)
    assert "12345," not in str(stage._tables.tables["load"])


def test_an_interrupted_erasure_is_reported_once_though_nobody_covers_its_key():
    def refuse(call, request):
        raise refusal("InternalError")

    stage = Stage()
    for name in ("a", "b"):
        stage.add_consumer(name, recorder())
    upload_each(stage, "1")
    intercept(stage._s3, "delete_objects", refuse)
    assert command(stage, "erase", KEY, "--yes").code == 1
    for name in ("a", "b"):
        stage.redeploy(name, prefix="elsewhere/")
    with stage._asking():
        assert run_here(stage._deployment, mock.Mock(), older_than=0).left_behind == 1
