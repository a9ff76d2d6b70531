"""The daily sweep looks up what has changed or is in trouble, in ranges that leave no key out."""

import json
import random
from collections import Counter
from unittest import mock

import pytest

from claimcheck import Later, Skip, consumer
from claimcheck.s3 import versions
from claimcheck.sweep import rounds
from claimcheck.sweep.ranges import cut_up
from claimcheck.sweep.scope import Scope
from claimcheck.sweep.tasks import Task
from claimcheck.testing import Stage
from tests.support.scenes import DAY, HOUR, KEY, MINUTE, recorder, states


def daily(stage, **options):
    """What a scheduled sweep finds now, and the keys whose rows it looks up."""
    looked_up, read = set(), stage._tables.batch_get_item

    def noting(RequestItems):
        looked_up.update(x["key"]["S"] for own in RequestItems.values() for x in own["Keys"])
        return read(RequestItems)

    with stage._asking(), mock.patch.object(stage._tables, "batch_get_item", noting):
        found = rounds.run_here(stage._deployment, mock.Mock(), **options)
    return found, looked_up - {"sweep"}


def later(stage, days):
    """That long passes with no sweep."""
    stage._clock.now += days * DAY
    stage._next_sweep = float("inf")


def settled(count=300, **options):
    stage, handler = Stage(retention_days=None), recorder()
    stage.add_consumer("a", handler, **options)
    for number in range(count):
        stage.upload(b"x", key=f"claims/{number}")
    stage.settle()
    later(stage, 10)
    assert len(daily(stage)[1]) == count
    return stage, handler


@pytest.mark.slow
def test_a_month_of_sweeps_looks_up_each_quiet_key_once():
    stage, _ = settled()
    seen = Counter()
    for _ in range(30):
        later(stage, 1)
        seen.update(daily(stage)[1])
    assert (len(seen), set(seen.values())) == (300, {1})


@pytest.mark.slow
def test_days_with_no_sweep_are_made_up_for():
    stage, _ = settled()
    stage.upload(b"lost", key=KEY, event="never")
    later(stage, 12)
    found, first = daily(stage)
    later(stage, 18)
    assert (found.repaired, len(first | daily(stage)[1])) == ({"a": 1}, 301)


@pytest.mark.slow
def test_a_slow_upload_that_is_dated_before_the_last_sweep_is_found():
    stage, handler = settled()
    s3, address = stage._s3, {"Bucket": "payloads", "Key": KEY}
    address |= s3.create_multipart_upload(**address)
    for _ in range(3):
        later(stage, 1)
        daily(stage)
    part = s3.upload_part(PartNumber=1, Body=b"slow", **address) | {"PartNumber": 1}
    with stage._sending("never"):
        s3.complete_multipart_upload({"Parts": [part]}, **address)
    later(stage, 1)
    daily(stage)
    stage.settle()
    assert handler.effects[-1] == "slow"


def test_a_delete_is_looked_up_by_two_sweeps_and_an_upload_by_five():
    stage, _ = settled(0)
    stage.upload(b"old", key="claims/deleted")
    stage.settle()
    later(stage, 10)
    daily(stage)
    later(stage, 0.5)
    stage.delete("claims/deleted")
    stage.upload(b"new", key="claims/uploaded")
    stage.settle()
    seen = Counter()
    with mock.patch.object(Scope, "takes", return_value=False):  # leaves the rotation out
        for _ in range(8):
            later(stage, 1)
            seen.update(daily(stage)[1])
    assert seen == {"claims/deleted": 2, "claims/uploaded": 5}


@pytest.mark.variations
@pytest.mark.parametrize("change", ["consumer", "coverage", "request"])
def test_a_new_consumer_or_coverage_gets_a_full_pass(change):
    stage, _ = settled(60)
    if change == "consumer":
        stage.add_consumer("b", recorder())
    elif change == "coverage":
        stage.redeploy("a", match="claims/*")
    assert len(daily(stage, everything=change == "request")[1]) == 60


@pytest.mark.slow
def test_an_alarm_for_a_version_with_no_row_stands_until_that_is_settled():
    stage, _ = settled(60)
    stage.add_consumer("b", recorder(), match="claims/7")
    for _ in range(4):
        later(stage, 1)
        found, looked_up = daily(stage)
        assert found.unfinished == {"b": 1}
    assert len(looked_up) < 15
    stage.reconcile(fix=True)
    stage.settle()
    assert daily(stage)[0].unfinished == {}


def test_a_sweep_that_leaves_more_to_time_does_not_stand_in_for_the_daily_one():
    stage, _ = settled(30)
    stage.upload(b"lost", key=KEY, event="never")
    later(stage, 9)
    assert daily(stage, older_than=20 * DAY)[0].repaired == {}
    assert daily(stage)[0].repaired == {"a": 1}


@pytest.mark.variations
@pytest.mark.parametrize("versions", ["ordered", "mirror"])
@pytest.mark.parametrize("lost", ["a", "b"])
def test_a_lost_check_of_an_old_versions_replay_is_sent_the_next_day(lost, versions):
    stage, step = Stage(retention_days=None), recorder()
    stage.add_consumer("a", recorder(), versions=versions)
    stage.add_consumer("b", step, after=["a"])
    keys = [stage.upload(b"x", key=f"claims/{number}").key for number in range(5)]
    stage.settle(seconds=10 * DAY)
    stage.replay(*keys, consumer="a")
    with mock.patch.object(stage._bus, "rules", []):
        if lost == "a":
            stage._sqs.queues["a/queue"].clear()
        stage.settle(seconds=MINUTE)
    stage.settle(seconds=DAY + HOUR)
    assert len(step.effects) == 10


def test_an_old_version_that_was_passed_over_runs_the_day_after_it_is_current_again():
    stage = Stage(retention_days=None)
    stage.add_consumer("a", recorder(), versions="latest")
    stage.upload(b"old", key=KEY)
    newer = stage.upload(b"new", key=KEY)
    stage.settle(seconds=10 * DAY)
    stage.delete(KEY, newer.version_id)
    stage.settle(seconds=DAY + HOUR)
    assert states(stage, "a")[-1] == "done"


def test_waiting_claims_cost_no_lookups():
    @consumer
    def waits(claim):
        raise Later(100 * DAY)

    stage = Stage(retention_days=None)
    stage.add_consumer("a", waits, max_wait_days=300)
    for number in range(60):
        stage.upload(b"x", key=f"claims/{number}")
    stage.settle(seconds=1)
    later(stage, 10)
    daily(stage)
    later(stage, 1)
    assert len(daily(stage)[1]) < 10


def test_a_range_that_is_run_again_raises_no_alarm_and_clears_none():
    stage, _ = settled(10)
    stage.upload(b"lost", key=KEY, event="never")
    run_task = rounds.run_task

    def twice(*arguments):
        stage._clock.sleep(1)
        run_task(*arguments)
        return run_task(*arguments)

    with mock.patch.object(rounds, "run_task", twice):
        for expected in ({}, {"a": 1}):
            later(stage, 1)
            assert daily(stage)[0].unfinished == expected


def test_a_row_that_would_be_kept_for_ever_expires_once_someone_deletes_its_version():
    stage = Stage(retention_days=None)
    stage.add_consumer("a", recorder())
    sent = stage.upload(b"x", key=KEY)
    stage.settle()
    stage.delete(KEY, sent.version_id)
    stage.sweep()
    assert "expires_at" in stage._tables.tables["a"][KEY, sent.version_id]


def test_a_claim_behind_a_rate_writes_nothing_to_the_index():
    stage, indexed = Stage(), []
    stage.add_consumer("a", recorder(), rate_per_second=1)
    stage._tables.on_write = lambda table, old, new: indexed.append("reason" in new)
    for number in range(10):
        stage.upload(b"x", key=f"claims/{number}")
    stage.settle(seconds=2)
    assert stage.status("claims/9")[0].reason == "rate_limited"
    stage.settle()
    assert set(indexed) == {False}


def test_an_alarm_for_a_mirrored_key_that_has_vanished_stands_until_it_is_removed(monkeypatch):
    stage, removed = Stage(retention_days=None), []
    stage.add_consumer("a", consumer(lambda c: removed.append(c.deleted)), versions="mirror")
    sent = stage.upload(b"x", key=KEY)
    stage.settle()
    stage.delete(KEY, sent.version_id, event="never")
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "is_paused", lambda *_: True)
        for everything in (True, False, False):
            later(stage, 1)
            assert daily(stage, everything=everything)[0].unfinished == {"a": 1}
    daily(stage)
    stage.settle()
    assert removed == [False, True]


def test_a_folder_that_spans_many_pages_is_judged_once_if_its_last_file_has_changed():
    stage = Stage(retention_days=None)
    stage.add_consumer("a", consumer(lambda claim: None), folder="d/*/", complete_when="z")
    stage._s3._page = 5
    stage.delete("d/x/-only-a-marker", event="never")
    for number in range(40):
        stage.upload(b"x", key=f"d/x/{number:02}", event="never")
    later(stage, 10)
    daily(stage)
    stage._sqs.queues["a/queue"].clear()
    stage._tables.tables["a"].pop(("d/x/", "current"))
    stage.upload(b"", key="d/x/z", event="never")
    later(stage, 1)
    found, _ = daily(stage, time_limit=0, ranges=4)
    assert (found.repaired, len(stage._sqs.queues["a/queue"])) == ({"a": 1}, 1)


# Ranges.

SPREADS = {
    "deep": [f"a/very/deep/prefix/2026/{number:05}" for number in range(2000)],
    "nested": ["d/" + "x" * length for length in range(200)],
    "wide": [f"{chr(0x4E00 + number)}/a" for number in range(300)],
    "edges": ["\U0010ffff" * n + end for n in (0, 1, 2, 255) for end in ("a", "b", "\U0010ffff")],
    "long": ["k" * 1022 + a + b for a in "abc" for b in "abc"],
    "one": ["only"],
}


@pytest.mark.parametrize("spread", SPREADS)
def test_however_often_ranges_are_cut_each_key_is_in_exactly_one(spread):
    keys = sorted(SPREADS[spread])

    def first_key(prefix, after):
        assert len(after.encode()) <= 1024
        return next((key for key in keys if key > after), None)

    def within(task):
        return [x for x in keys if x > task.after and (task.until is None or x <= task.until)]

    tasks = cut_up([Task("bucket", "")], 24, first_key)
    if spread in ("deep", "wide"):
        assert max(len(within(each)) for each in tasks) <= len(keys) / 8
    for _ in range(3):
        tasks += cut_up([tasks.pop(random.Random(0).randrange(len(tasks)))], 24, first_key)
        assert sorted(key for each in tasks for key in within(each)) == keys
    assert len(json.dumps([each.to_json() for each in tasks[:64]], ensure_ascii=False)) < 100_000


@pytest.mark.slow
def test_a_sweep_in_many_rounds_finds_every_gap_once():
    stage = Stage()
    stage.add_consumer("a", recorder(), versions="unordered")
    stage._s3._page = 3
    for number in range(120):
        for _ in range(1 + number % 5):
            stage.upload(b"x", key=f"claims/deep/{number:04}", event="never")
        stage.delete(f"claims/deep/{number:04}-only-a-marker")
    found, _ = daily(stage, older_than=0, time_limit=0, ranges=4)
    assert (found.repaired, len(stage._sqs.queues["a/queue"])) == ({"a": 360}, 360)


def big_key(count, monkeypatch, **settings):
    monkeypatch.setattr(versions, "_KEY_PIECE", 25)
    stage, handler = Stage(**settings), recorder()
    stage.add_consumer("a", handler)
    stage._s3._page = 20
    sent = []
    for number in range(count):
        sent.append(stage.upload(f"{number}".encode(), key=KEY))
        stage.settle(seconds=5)
    stage.upload(b"neighbour", key=KEY + "z", event="never")
    return stage, handler, sent


def stored(stage):
    return [version for key, version in stage._s3.buckets["payloads"] if key == KEY]


@pytest.mark.slow
def test_a_key_with_many_versions_is_swept_in_pieces(monkeypatch):
    stage, handler, sent = big_key(200, monkeypatch)
    later(stage, 18)
    assert daily(stage, time_limit=0)[0].deleted == 0
    stage.settle()
    assert handler.effects[-1] == "neighbour"
    later(stage, 3)
    found, _ = daily(stage, time_limit=0)
    assert (found.deleted > 180, found.unfinished) == (True, {})
    daily(stage)
    assert stored(stage) == [sent[-1].version_id]


@pytest.mark.slow
def test_a_piece_that_begins_with_an_old_version_dates_it_by_its_successor(monkeypatch):
    stage, _, sent = big_key(40, monkeypatch, retention_days=None)
    later(stage, 100)
    for number in range(15):  # one piece's worth, so that the next begins with the old current one
        stage.upload(f"new {number}".encode(), key=KEY)
    stage.settle()
    daily(stage, time_limit=0)
    assert (sent[-1].version_id in stored(stage), sent[-2].version_id in stored(stage)) == (
        True,
        False,
    )


@pytest.mark.slow
def test_what_a_large_keys_oldest_version_needs_is_not_deleted_before_it_is_seen(monkeypatch):
    stage, _, sent = big_key(100, monkeypatch)
    with stage._asking():
        stage.replay(sent[0], consumer="a")
    stage._sqs.queues["a/queue"].clear()
    stage.delete(KEY)
    later(stage, 25)
    daily(stage, time_limit=0)
    assert {sent[0].version_id, sent[-1].version_id} <= set(stored(stage))
    assert len(stored(stage)) < 12


@pytest.mark.slow
def test_a_step_still_holds_back_for_a_correction_that_lay_in_an_earlier_piece(monkeypatch):
    monkeypatch.setattr(versions, "_KEY_PIECE", 25)
    stage, upstream, step = Stage(), recorder(), recorder()
    upstream.faults["draft"] = Skip("a draft")
    stage.add_consumer("a", upstream, versions="unordered")
    stage.add_consumer("b", step, after=["a"], versions="latest")
    stage._s3._page = 20
    for text in ["first", *["draft"] * 60]:
        stage.upload(text.encode(), key=KEY)
    stage.upload(b"correction", key=KEY, event="never")
    stage.upload(b"draft", key=KEY)
    stage.settle(seconds=MINUTE)
    stage._sqs.queues["b/queue"].clear()
    later(stage, 1)
    found, _ = daily(stage, time_limit=0)
    assert (step.calls, found.repaired, found.unfinished) == ([], {"a": 1}, {})
