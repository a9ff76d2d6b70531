"""A folder's consumer runs once, when its marker is there and all its files are through."""

import pytest

from claimcheck import Later, Reject, Skip, consumer
from claimcheck.model.progress import Progress
from claimcheck.ops.erasure import Erasure
from claimcheck.testing import Stage
from tests.support.scenes import DAY, HOUR, MINUTE

FOLDER = "drops/monday/"


@consumer
def validate(claim):
    text = claim.open().read().decode()
    if text == "bad":
        raise Reject("it has no header")
    if text == "skip":
        raise Skip("it is empty")
    if text.startswith("wait") and not claim.note:
        raise Later(int(text.split()[1]), note=True)
    return text.upper()


def loader():
    """It notes each run's members' texts in `loads`, and raises whatever is in `faults`."""

    @consumer
    def handler(claim):
        handler.claims.append(claim)
        if handler.faults:
            raise handler.faults.pop(0)
        handler.loads.append([member.path().read_text() for member in claim.members])
        handler.results = [{k: x.result for k, x in m.upstream.items()} for m in claim.members]
        return len(claim.members)

    handler.loads, handler.claims, handler.faults = [], [], []
    return handler


def drop(*, validated=True, settings=None, versions="latest", **options):
    stage, load = Stage(**settings or {}), loader()
    if validated:
        stage.add_consumer("validate", validate, match="*.csv", versions=versions)
        options["after"] = ["validate"]
    stage.add_consumer("load", load, folder="drops/*/", complete_when="_SUCCESS", **options)
    return stage, load


def put(stage, marker=False, event="once", **files):
    for name, text in files.items():
        stage.upload(text.encode(), key=f"{FOLDER}{name}.csv", event=event)
    if marker:
        stage.upload(b"" if marker is True else marker, key=f"{FOLDER}_SUCCESS", event=event)
    stage.settle(seconds=30)


def line(stage, name="load"):
    [found] = [each for each in stage.status(FOLDER) if each.consumer == name]
    return found


@pytest.mark.variations
@pytest.mark.parametrize("event", ["once", "twice"])
@pytest.mark.parametrize("versions", ["ordered", "latest", "unordered", "mirror"])
def test_it_runs_once_on_the_files_that_are_done(event, versions):
    stage, load = drop(versions=versions, settings={"retention_days": None})
    put(stage, b="2", a="1", event=event)
    assert (load.loads, line(stage).state) == ([], "waiting")
    assert "_SUCCESS is missing" in line(stage).detail
    put(stage, True, event=event)
    stage.settle(seconds=3 * DAY)
    assert (load.loads, load.results) == ([["1", "2"]], [{"validate": "1"}, {"validate": "2"}])
    assert (load.claims[0].folder, load.claims[0].key) == (FOLDER, f"{FOLDER}_SUCCESS")
    assert (line(stage).state, line(stage).result, line(stage).unit) == ("done", 2, "folder")
    assert (stage.reconcile(), stage.sweep()) == ([], {})


def test_with_no_upstream_it_takes_what_it_covers_itself():
    stage, load = drop(validated=False, match="*.csv")
    stage.upload(b"notes", key=f"{FOLDER}README")
    stage.upload(b"other", key="drops/tuesday/a.csv")
    put(stage, True, a="1")
    assert load.loads == [["1"]]


def test_an_empty_set_runs():
    stage, load = drop()
    put(stage, True)
    assert load.loads == [[]]


def test_a_skipped_file_is_left_out_even_if_it_is_the_last_to_end():
    stage, load = drop()
    stage.redeploy("validate", rate_per_second=0.02)
    put(stage, True, a="1", b="skip")
    stage.settle(seconds=2 * MINUTE)
    assert (load.loads, line(stage).progress) == ([["1"]], Progress(2, 1, 1, 0))


def test_files_that_trail_their_marker_by_a_few_seconds_are_waited_for():
    stage, load = drop()
    stage.upload(b"", key=f"{FOLDER}_SUCCESS")
    for name in "abcde":
        stage.settle(seconds=7)
        stage.upload(name.encode(), key=f"{FOLDER}{name}.csv")
    stage.settle(seconds=15)
    assert load.loads == [list("abcde")]


@pytest.mark.variations
@pytest.mark.parametrize("mend", ["replace", "delete", "redrive"])
def test_a_dead_file_blocks_it_and_is_named(mend):
    stage, load = drop()
    put(stage, True, a="1", b="bad")
    stage.settle(seconds=HOUR)
    found = line(stage)
    assert (found.state, found.settled, str(found.progress)) == (
        "waiting",
        True,
        "1 of 2 done, 1 dead",
    )
    [blocker] = found.blocked_by
    assert (blocker.name, blocker.state, blocker.reason) == (f"{FOLDER}b.csv", "dead", "rejected")
    assert "no header" in blocker.detail
    if mend == "replace":
        stage.upload(b"2", key=blocker.name)
    elif mend == "delete":
        stage.delete(blocker.name)
    else:
        stage.redeploy("validate", consumer(lambda claim: None))
        stage.redrive()
    stage.settle(seconds=15)
    assert load.loads == [{"replace": ["1", "2"], "delete": ["1"], "redrive": ["1", "bad"]}[mend]]


@pytest.mark.variations
@pytest.mark.parametrize("missing", ["_SUCCESS", "b.csv"])
def test_an_incomplete_folder_dies_naming_what_is_missing_and_that_revives_it(missing):
    stage, load = drop(max_wait_days=0.25)
    put(stage, missing != "_SUCCESS", a="1", b="2" if missing == "_SUCCESS" else "bad")
    stage.settle(seconds=6 * HOUR - MINUTE)
    assert stage.letters("load") == []
    stage.settle(seconds=3 * DAY)
    [letter] = stage.letters("load")
    assert (letter.key, letter.reason, letter.stale) == (FOLDER, "incomplete", False)
    assert missing in letter.detail
    put(stage, True, b="2")
    assert (load.loads, [x.stale for x in stage.letters("load")]) == ([["1", "2"]], [True])


@pytest.mark.parametrize("waited", [6 * HOUR - 25, 7 * HOUR])
def test_a_folder_that_is_dead_or_dying_runs_once_it_has_gone_quiet(waited):
    stage, load = drop(validated=False, max_wait_days=0.25)
    put(stage, a="1")
    stage.settle(seconds=waited)
    stage.upload(b"", key=f"{FOLDER}_SUCCESS")
    stage.settle(seconds=1.5)  # so soon that the row does not note the second event
    put(stage, b="2")
    assert load.loads == [["1", "2"]]


def test_a_folder_that_was_given_up_is_reported_again_only_after_a_new_file():
    stage, _ = drop(max_wait_days=0.25)
    put(stage, a="1")
    stage.settle(seconds=DAY)
    stage.discard(FOLDER)
    stage.settle(seconds=3 * DAY)
    assert (line(stage).state, stage.letters()) == ("discarded", [])
    put(stage, b="2")
    assert line(stage).state == "waiting"
    stage.settle(seconds=DAY)
    assert [each.reason for each in stage.letters()] == ["incomplete"]


def test_a_folder_whose_files_were_all_withdrawn_makes_no_letter():
    stage, _ = drop(max_wait_days=0.25)
    put(stage, a="1")
    stage.delete(f"{FOLDER}a.csv")
    stage.settle(seconds=3 * DAY)
    assert (line(stage).state, stage.letters()) == ("skipped", [])


@pytest.mark.variations
@pytest.mark.parametrize("then", ["marker", "replay", "nothing"])
@pytest.mark.parametrize("marker_is_removed", [False, True])
def test_a_rewritten_folder_needs_a_new_marker(then, marker_is_removed):
    stage, load = drop()
    put(stage, True, a="1", b="2")
    if marker_is_removed:
        stage.delete(f"{FOLDER}_SUCCESS")
    put(stage, a="3")
    stage.settle(seconds=HOUR)
    put(stage, b="4")
    assert (load.loads, line(stage).state) == ([["1", "2"]], "waiting")
    if then == "marker":
        put(stage, True)
    elif then == "replay":
        stage.replay(FOLDER, consumer="load")
    stage.settle(seconds=8 * DAY)
    runs = then == "marker" or (then == "replay" and not marker_is_removed)
    assert load.loads[1:] == [["3", "4"]] * runs
    assert [each.reason for each in stage.letters()] == ["incomplete"] * (not runs)


@pytest.mark.slow
def test_the_same_marker_again_and_a_removal_run_nothing():
    stage, load = drop()
    put(stage, True, a="1", b="2")
    put(stage, True)
    stage.delete(f"{FOLDER}a.csv")
    stage.settle(seconds=2 * DAY)
    stage.delete(f"{FOLDER}_SUCCESS")
    stage.settle(seconds=90 * DAY)
    assert (load.loads, line(stage).state, stage.letters()) == ([["1", "2"]], "done", [])


@pytest.mark.slow
def test_the_sweeps_own_deletion_does_not_revive_a_discarded_folder():
    stage, _ = drop(validated=False)
    put(stage, a="0")
    put(stage, a="1")
    stage.settle(seconds=8 * DAY)
    stage.discard(FOLDER)
    stage.settle(seconds=21 * DAY)
    assert (line(stage).state, stage.letters()) == ("discarded", [])


def test_rolling_back_a_drop_loads_no_mixture_of_two():
    stage, load = drop(validated=False)
    put(stage, b"one", a="1", b="2")
    again = {"_SUCCESS": b"two", "a.csv": b"3", "b.csv": b"4"}
    uploads = [stage.upload(body, key=FOLDER + name) for name, body in again.items()]
    for each in uploads:
        stage.settle(seconds=30)
        stage.delete(each.key, each.version_id)
    stage.settle(seconds=MINUTE)
    assert load.loads == [["1", "2"], ["3", "4"]]


def test_another_manifest_and_an_upstreams_replay_each_run_it_again():
    stage, load = drop()
    put(stage, b"one", a="1")
    put(stage, b"two")
    stage.replay(f"{FOLDER}a.csv", consumer="validate")
    stage.settle(seconds=MINUTE)
    assert len(load.loads) == len({claim.idempotency_key for claim in load.claims}) == 3


@pytest.mark.slow
def test_a_stray_file_that_is_taken_away_again_leaves_it_done():
    stage, load = drop()
    put(stage, True, a="1")
    put(stage, stray="2")
    stage.delete(f"{FOLDER}stray.csv")
    stage.settle(seconds=9 * DAY)
    assert (load.loads, line(stage).state, stage.letters()) == ([["1"]], "done", [])


def test_a_new_file_ends_the_handlers_wait():
    stage, load = drop()
    load.faults.append(Later(DAY))
    put(stage, True, a="1")
    assert line(stage).state == "deferred"
    put(stage, b="2")
    assert load.loads == [["1", "2"]]


def test_a_wait_goes_on_after_a_stray_file_has_come_and_gone():
    stage, load = drop()
    load.faults.append(Later(2 * HOUR))
    put(stage, True, a="1")
    put(stage, stray="bad")
    stage.settle(seconds=HOUR)
    stage.delete(f"{FOLDER}stray.csv")
    stage.settle(seconds=HOUR + MINUTE)
    assert load.loads == [["1"]]


@pytest.mark.slow
@pytest.mark.parametrize("days", [31, 52])
def test_it_never_runs_on_a_set_that_retention_has_thinned(days):
    stage, load = drop(max_wait_days=30)
    put(stage, a="1")
    stage.settle(seconds=25 * DAY)
    put(stage, True, b="2")
    stage.settle(seconds=5 * DAY)
    stage.delete(f"{FOLDER}a.csv")  # as the lifecycle would
    stage.settle(seconds=(days - 30) * DAY)
    assert line(stage).state == "done"
    stage.replay(FOLDER, consumer="load")
    stage.settle(seconds=MINUTE)
    assert (len(load.loads), line(stage).reason) == (1, "payload_missing")


@pytest.mark.slow
def test_a_thinned_folder_stays_dead_after_the_sweep_has_deleted_the_evidence():
    stage, load = drop(max_wait_days=40)
    put(stage, a="1")
    stage.settle(seconds=30 * DAY)
    stage.delete(f"{FOLDER}a.csv")  # as the lifecycle would
    put(stage, True, b="2")
    stage.settle(seconds=25 * DAY)
    stage.redrive()
    stage.settle(seconds=MINUTE)
    assert (load.loads, line(stage).reason) == ([], "payload_missing")


def test_the_sweep_finds_a_folder_whose_events_were_all_lost():
    stage, load = drop(validated=False)
    put(stage, True, a="1", event="never")
    stage.settle(seconds=2 * DAY)
    assert load.loads == [["1"]]


@pytest.mark.slow
def test_the_sweep_restarts_a_wait_whose_reminder_was_lost():
    stage, _ = drop(max_wait_days=3)
    put(stage, a="1")
    stage._sqs.queues["load/queue"].clear()
    stage.settle(seconds=4 * DAY)
    assert [each.reason for each in stage.letters()] == ["incomplete"]


def test_a_folder_from_before_the_consumer_runs_only_in_a_backfill():
    stage, load = Stage(), loader()
    put(stage, True, a="1")
    stage.add_consumer("load", load, folder="drops/*/", complete_when="_SUCCESS")
    stage.settle(seconds=3 * DAY)
    assert (load.loads, [each.key for each in stage.reconcile(fix=True)]) == ([], [FOLDER])
    stage.settle(seconds=MINUTE)
    assert load.loads == [["1"]]


def test_a_step_after_a_folder_gets_the_folder_and_its_result():
    stage, _ = drop()
    stage.add_consumer(
        "tell", consumer(lambda c: [c.folder, c.upstream["load"].result]), after=["load"]
    )
    marker = stage.upload(b"", key=f"{FOLDER}_SUCCESS")
    stage.upload(b"1", key=f"{FOLDER}a.csv")
    assert [(x.consumer, x.result) for x in stage.wait(marker)] == [
        ("load", 1),
        ("tell", [FOLDER, 1]),
    ]
    assert [each.key for each in stage.status(FOLDER.removesuffix("/"))] == [FOLDER, FOLDER]


def test_erasing_a_file_names_the_folders_result_which_can_be_erased_too():
    stage, load = drop()
    put(stage, True, a="1", b="2")
    receipt = stage.erase(f"{FOLDER}a.csv")
    assert "folder" in [each["kind"] for each in receipt.remaining]
    assert stage.erase(FOLDER).finished
    stage.settle(seconds=9 * DAY)
    assert (line(stage).result, len(load.loads), stage.letters()) == (None, 1, [])


def test_a_folder_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("claimcheck.sets.folders.MAX_MEMBERS", 20)
    stage, load = drop(validated=False)
    put(stage, True, **{f"n{number}": "1" for number in range(21)})
    assert (load.loads, line(stage).state, line(stage).reason) == ([], "dead", "too_large")


@pytest.mark.parametrize(("slow_looks", "reasons"), [(2, []), (100, ["too_large"])])
def test_only_a_look_that_keeps_running_out_of_time_is_refused(monkeypatch, slow_looks, reasons):
    stage, load = drop(validated=False)
    answers = iter([True] * slow_looks)
    monkeypatch.setattr(
        "claimcheck.runtime.retries.TimeLeft.is_nearly_up", lambda *_: next(answers, False)
    )
    put(stage, True, **{f"n{number}": "1" for number in range(20)})
    stage.settle(seconds=10 * MINUTE)
    assert [each.reason for each in stage.letters()] == reasons
    assert len(load.loads) == (0 if reasons else 1)


@pytest.mark.scale
@pytest.mark.parametrize("order", [1, 7])
def test_its_cost_follows_its_size_even_if_files_end_a_minute_apart(order):
    def cost(count):
        stage, load = drop()
        waits = {f"n{n:04}": f"wait {60 * (n * order % count + 1)}" for n in range(count)}
        stage.redeploy("validate", versions="unordered")
        before = stage.usage.copy()
        put(stage, True, **waits)
        stage.settle(seconds=count * MINUTE + HOUR)
        assert [len(each) for each in load.loads] == [count]
        return stage.usage - before

    small, large = cost(10), cost(100)
    assert all(large[what] <= 15 * small[what] for what in small)


@pytest.mark.slow
def test_a_large_folder_is_counted_before_its_rows_are_read(monkeypatch):
    monkeypatch.setattr("claimcheck.sets.folders.MAX_MEMBERS", 60)
    monkeypatch.setattr("claimcheck.sets.folders._COUNTED_FROM", 10)
    stage, load = drop()
    put(stage, **{f"n{number}": "1" for number in range(61)})
    before = stage.usage["rows_read"]
    put(stage, True)
    assert stage.usage["rows_read"] - before < 61
    assert line(stage).reason == "too_large"
    stage.delete(f"{FOLDER}n0.csv")
    stage.settle(seconds=MINUTE)
    assert [len(each) for each in load.loads] == [60]


def test_a_replay_excuses_no_later_rewrite():
    stage, load = drop()
    put(stage, True, a="1", b="2")
    stage.replay(FOLDER, consumer="load")
    stage.settle(seconds=DAY)
    put(stage, a="3")
    assert (load.loads, line(stage).state) == ([["1", "2"]] * 2, "waiting")


def test_a_marker_whose_run_died_does_not_vouch_for_the_next_rewrite():
    stage, load = drop(max_wait_days=0.25)
    put(stage, True, a="1", b="2")
    load.faults.append(Reject("no"))
    put(stage, True, a="3", b="4")
    put(stage, a="5")
    stage.settle(seconds=3 * DAY)
    assert (load.loads, line(stage).reason) == ([["1", "2"]], "incomplete")


def test_removing_a_stray_file_after_its_letter_loads_nothing_twice():
    stage, load = drop(max_wait_days=0.25)
    put(stage, True, a="1")
    put(stage, stray="2")
    stage.settle(seconds=DAY)
    stage.delete(f"{FOLDER}stray.csv")
    stage.settle(seconds=3 * DAY)
    assert (load.loads, line(stage).state) == ([["1"]], "dead")


@pytest.mark.variations
@pytest.mark.parametrize("how", ["discard", "erase"])
def test_a_removal_does_not_load_a_folder_that_was_given_up(how):
    stage, load = drop(max_wait_days=0.25)
    put(stage, True, a="1", b="bad")
    stage.settle(seconds=DAY)
    getattr(stage, how)(FOLDER)
    stage.delete(f"{FOLDER}b.csv")
    stage.settle(seconds=3 * DAY)
    assert (load.loads, line(stage).state) == ([], "discarded")


@pytest.mark.slow
def test_a_new_marker_does_not_hide_that_an_old_file_has_expired():
    stage, load = drop(settings={"retention_days": 60})
    put(stage, True, a="1")
    stage.settle(seconds=50 * DAY)
    put(stage, True, b="2")
    stage.settle(seconds=10 * DAY)
    stage.delete(f"{FOLDER}a.csv")  # as the lifecycle would
    stage.settle(seconds=22 * DAY)
    put(stage, True, c="3")
    assert (len(load.loads), line(stage).reason) == (2, "payload_missing")


def test_since_cuts_no_folder_in_two():
    stage, load = Stage(), loader()
    put(stage, a="1")
    stage.add_consumer("load", load, folder="drops/*/", complete_when="_SUCCESS", since=stage.now)
    put(stage, True, b="2")
    assert load.loads == [["1", "2"]]


def test_a_mirrors_deletions_list_no_finished_folder():
    stage, load = Stage(retention_days=None), loader()
    stage.add_consumer("copy", consumer(lambda claim: None), match="*.csv", versions="mirror")
    stage.add_consumer("load", load, after=["copy"], folder="drops/*/", complete_when="_SUCCESS")
    put(stage, True, a="1", b="2")
    before = stage.usage["versions_listed"]
    stage.delete(f"{FOLDER}a.csv")
    stage.settle(seconds=MINUTE)
    assert (stage.usage["versions_listed"], len(load.loads)) == (before, 1)


def test_a_members_parts_can_be_read():
    @consumer
    def load(claim):
        return [{k: x.result for k, x in m.upstream["embed"].parts.items()} for m in claim.members]

    stage = Stage()
    split = consumer(lambda claim: claim.write_output("part", claim.open()))
    stage.add_consumer("split", split, match="*.csv", output=True)
    stage.add_consumer("embed", validate, each_output_of="split")
    stage.add_consumer("load", load, after=["embed"], folder="drops/*/", complete_when="_SUCCESS")
    put(stage, True, a="x")
    assert line(stage).result == [{"part": "X"}]


@pytest.mark.parametrize("step", ["announce", "tell"])  # names before and after "load"
def test_a_replay_after_its_erasure_runs_its_step_too(step):
    stage, _ = drop(validated=False)
    stage.add_consumer(step, consumer(lambda c: c.upstream["load"].result), after=["load"])
    put(stage, True, a="1", b="2")
    stage.erase(FOLDER)
    stage.settle(seconds=HOUR)
    assert (line(stage, step).state, line(stage, step).result) == ("discarded", None)
    stage.replay(FOLDER, consumer="load")
    stage.settle(seconds=MINUTE)
    assert [line(stage, name).result for name in ("load", step)] == [2, 2]


def test_an_interrupted_erasure_runs_no_step_on_what_it_has_yet_to_erase(monkeypatch):
    stage, _ = drop(validated=False)
    told = []
    stage.add_consumer("announce", consumer(lambda c: told.append(c.folder)), after=["load"])
    put(stage, True, a="1")

    def interrupt(*_):
        raise KeyboardInterrupt

    # `_erase_parts` runs after each consumer's rows, so only the first consumer is erased.
    monkeypatch.setattr(Erasure, "_erase_parts", interrupt)
    with pytest.raises(KeyboardInterrupt):
        stage.erase(FOLDER)
    stage.sweep()
    stage.settle(seconds=2 * DAY)
    assert told == [FOLDER]
