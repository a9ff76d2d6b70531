"""A file's parts run side by side, each with its own row, and the file's row speaks for them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from claimcheck import Later, Reject, Skip, consumer
from claimcheck.ledger import events
from claimcheck.ledger.row import Row
from claimcheck.model.progress import Progress
from claimcheck.sets.parts import part_id
from claimcheck.testing import Stage
from tests.support.scenes import DAY, HOUR, KEY, MINUTE


@consumer
def split(claim):
    """The payload is JSON, with each part's text under its name."""
    if not claim.deleted:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda part: claim.write_output(*part), json.load(claim.open()).items()))


def embedder():
    """It keeps `store`, notes each call's name and text, and raises `faults[text]`."""

    @consumer
    def handler(claim):
        text = None if claim.deleted else claim.open().read().decode()
        handler.calls.append((claim.part, text))
        handler.claims.append(claim)
        if during := handler.during.pop(text, None):
            during()
        if text in handler.faults and not claim.answer:
            raise handler.faults[text].with_traceback(None)
        if claim.deleted:
            handler.store.pop((claim.key, claim.part), None)
            return None
        handler.store[claim.key, claim.part] = text
        claim.write_output("vector", text * 2)
        return text.upper()

    handler.store, handler.calls, handler.claims = {}, [], []
    handler.faults, handler.during = {}, {}
    return handler


@consumer
def publish(claim):
    found = claim.upstream["embed"].parts
    if len(found) > 50:
        return len(found)
    return {name: [x.result, x.open("vector").read().decode()] for name, x in found.items()}


def pipeline(versions="ordered", **options):
    stage, embed = Stage(retention_days=None if versions == "mirror" else 30), embedder()
    stage.add_consumer("split", split, output=True, versions=versions)
    stage.add_consumer(
        "embed", embed, each_output_of="split", output=True, versions=versions, **options
    )
    stage.add_consumer("publish", publish, after=["embed"], versions=versions)
    return stage, embed


def numbered(count, **others):
    return {f"p{number}": f"t{number}" for number in range(count)} | others


def put(stage, parts, key=KEY, seconds=5):
    sent = stage.upload(json.dumps(parts).encode(), key=key)
    stage.settle(seconds=seconds)
    return sent


def line(stage, name="embed", key=KEY):
    return next(each for each in stage.status(key) if each.consumer == name)


def stored_text(stage):
    return json.dumps([list(table.values()) for table in stage._tables.tables.values()])


@pytest.mark.variations
@pytest.mark.parametrize("versions", ["ordered", "latest", "unordered", "mirror"])
def test_each_part_runs_once_and_the_next_step_gets_them_all(versions):
    stage, embed = pipeline(versions)
    sent = put(stage, {"a": "x", "b": "y"})
    assert sorted(embed.calls) == [("a", "x"), ("b", "y")]
    assert line(stage, "publish").result == {"a": ["X", "xx"], "b": ["Y", "yy"]}
    assert line(stage).progress == Progress(2, 2, 0, 0)
    assert {(x.key, x.version_id, x.size) for x in embed.claims} == {(KEY, sent.version_id, 1)}
    assert len({claim.idempotency_key for claim in embed.claims}) == 2
    stage.settle(seconds=3 * DAY)
    assert (len(embed.calls), stage.reconcile(), stage.sweep()) == (2, [], {})
    assert len(list(stage.list())) == 3


def test_a_file_with_no_parts_is_done():
    stage, embed = pipeline()
    put(stage, {})
    assert (embed.calls, line(stage, "publish").result) == ([], {})


def test_a_skipped_part_is_counted_and_left_out():
    stage, embed = pipeline()
    embed.faults["y"] = Skip("blank")
    put(stage, {"a": "x", "b": "y"})
    assert (line(stage).progress, list(line(stage, "publish").result)) == (
        Progress(2, 1, 1, 0),
        ["a"],
    )


@pytest.mark.slow
@pytest.mark.parametrize("versions", ["ordered", "mirror"])
def test_dead_parts_make_one_letter_and_a_redrive_runs_only_those(versions):
    stage, embed = pipeline(versions)
    embed.faults["bad"] = Reject("it is too long")
    put(stage, numbered(298, secret1="bad", secret2="bad"))
    [letter] = stage.letters()
    assert (letter.reason, "secret" in letter.detail) == ("parts_failed", False)
    found = line(stage)
    assert (found.state, str(found.progress)) == ("dead", "298 of 300 done, 2 dead")
    assert [(x.name, x.reason) for x in found.blocked_by] == [
        (f"secret{n}", "rejected") for n in "12"
    ]
    assert [each.consumer for each in stage.list(state="dead")] == ["embed"]
    embed.faults.clear()
    embed.calls.clear()
    stage.redrive()
    stage.settle(seconds=5)
    assert (len(embed.calls), line(stage, "publish").result) == (2, 300)
    stage.replay(KEY, consumer="embed")
    stage.settle(seconds=5)
    assert len(embed.calls) == 302


@pytest.mark.slow
def test_a_part_that_waits_passes_its_lane_on_and_can_be_woken():
    stage, embed = pipeline(max_concurrency=2)
    embed.faults["wait"] = Later(5 * DAY)
    put(stage, numbered(20, a="wait", b="wait", c="wait"), seconds=DAY)
    found = line(stage)
    assert (found.state, found.reason, str(found.progress)) == ("running", None, "20 of 23 done")
    assert [(x.name, x.state) for x in found.blocked_by] == [(name, "deferred") for name in "abc"]
    assert (stage.reconcile(), len(embed.calls)) == ([], 23)
    for claim in [each for each in embed.claims if each.part in "abc"]:
        stage.wake(claim.token, "go on")
    stage.settle(seconds=5)
    assert len(line(stage, "publish").result) == 23


@pytest.mark.slow
def test_a_small_file_does_not_wait_for_a_large_one():
    stage, _ = pipeline(rate_per_second=10)
    put(stage, numbered(400))
    put(stage, numbered(2), key="claims/small", seconds=10)
    assert (line(stage, key="claims/small").state, line(stage).state) == ("done", "running")


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["checks", "pages"])
def test_the_files_row_makes_up_for_what_was_lost(lost):
    stage, embed = pipeline(rate_per_second=5)
    put(stage, numbered(100))
    queue, table = stage._sqs.queues["embed/queue"], stage._tables.tables["embed"]
    held, mark = (queue, "~part") if lost == "checks" else (table, "~plan")
    for id in [id for id, each in held.items() if mark in str(each)]:
        del held[id]
    stage.settle(seconds=10 * MINUTE)
    assert (len(embed.calls), line(stage, "publish").result) == (100, 100)


@pytest.mark.slow
def test_a_part_takes_at_most_eight_calls():
    def calls(count):
        stage = Stage()
        stage.add_consumer("split", split, output=True)
        stage.add_consumer("embed", consumer(lambda claim: None), each_output_of="split")
        put(stage, numbered(count))
        assert line(stage).state == "done"
        return stage.usage["calls"] - count  # without the writing of each output

    assert (calls(400) - calls(200)) / 200 <= 8


@pytest.mark.variations
@pytest.mark.parametrize("how", ["discard", "erase", "supersede"])
def test_ending_the_file_stops_its_parts(how):
    stage, embed = pipeline("latest", rate_per_second=1)
    put(stage, numbered(50))
    if how == "supersede":
        put(stage, {}, seconds=1)
    else:
        getattr(stage, how)(KEY)
    before = len(embed.calls)
    stage.settle(seconds=3 * DAY)
    assert (len(embed.calls), stage.letters(), stage.sweep()) == (before, [], {})
    assert 0 < before < 50


@pytest.mark.variations
@pytest.mark.parametrize("how", ["replay", "overwrite", "mirror"])
def test_the_next_run_waits_out_a_parts_lease(how):
    stage, embed = pipeline("mirror" if how == "mirror" else "latest")
    seen = []

    def meanwhile():
        if how == "replay":
            stage.replay(KEY, consumer="embed")
        else:
            stage.upload(b'{"b": "new"}', key=KEY)
        stage.settle(seconds=30)
        seen.extend(embed.calls)

    embed.during["slow"] = meanwhile
    put(stage, {"a": "slow"}, seconds=5 * MINUTE)
    assert [each for each in seen if each[0] == "a"] == [("a", "slow")]
    assert how == "mirror" or seen == [("a", "slow")]
    assert ("b", "new") not in seen
    assert list(line(stage, "publish").result) == ["a" if how == "replay" else "b"]


def test_versions_take_turns_with_all_their_parts():
    stage, embed = pipeline(rate_per_second=5)
    put(stage, dict.fromkeys("abcdefghij", "old"), seconds=0.5)
    put(stage, dict.fromkeys("abcdefghij", "new"), seconds=MINUTE)
    assert [text for _, text in embed.calls] == ["old"] * 10 + ["new"] * 10


@pytest.mark.slow
@pytest.mark.parametrize("versions", ["ordered", "mirror"])
def test_an_erasure_leaves_nothing_of_any_part(versions):
    stage, embed = pipeline(versions)
    put(stage, {f"secret-name-{number}": "secret" for number in range(200)})
    assert stage.erase(KEY).finished
    stage.settle(seconds=HOUR)
    assert "secret" not in stored_text(stage).lower()
    assert not any(stage._s3.buckets.values())
    assert (bool(embed.store), stage.sweep()) == (versions != "mirror", {})
    put(stage, {"secret-name-1": "new"})
    assert line(stage, "publish").result == {"secret-name-1": ["NEW", "newnew"]}


@pytest.mark.slow
def test_a_mirror_runs_only_the_parts_that_changed():
    stage, embed = pipeline("mirror", code_version="1")
    put(stage, numbered(200))
    embed.calls.clear()
    edited = numbered(199, p7="edited", fresh="new")
    put(stage, edited)
    assert sorted(embed.calls, key=str) == [("fresh", "new"), ("p199", None), ("p7", "edited")]
    assert {claim.part: claim.previous for claim in embed.claims[-3:]}["p199"] == "T199"
    assert embed.store == {(KEY, name): text for name, text in edited.items()}
    assert (line(stage).progress, line(stage, "publish").result) == (Progress(200, 200, 0, 0), 200)
    stage.delete(KEY)
    stage.settle(seconds=5)
    assert (embed.store, line(stage).reason) == ({}, "deleted")


@pytest.mark.parametrize("change", ["tags", "code"])
def test_other_tags_or_code_run_every_part_of_a_mirror(change):
    stage, embed = pipeline("mirror", code_version="1")
    put(stage, numbered(3))
    if change == "code":
        stage.redeploy("embed", code_version="2")
    tags = {"owner": "new"} if change == "tags" else {}
    stage.upload(json.dumps(numbered(4)).encode(), key=KEY, tags=tags)
    stage.settle(seconds=5)
    assert (len(embed.calls), embed.claims[-1].tags) == (7, tags)


@pytest.mark.slow
def test_a_mirror_that_is_edited_in_mid_run_ends_equal_to_the_last_edit():
    stage, embed = pipeline("mirror", rate_per_second=5)
    put(stage, numbered(40), seconds=3)
    put(stage, dict.fromkeys(numbered(30), "second"), seconds=3)
    put(stage, numbered(20), seconds=10 * MINUTE)
    assert embed.store == {(KEY, name): text for name, text in numbered(20).items()}
    assert len(line(stage, "publish").result) == 20


def test_a_part_that_is_put_in_doubt_during_its_removal_is_removed_again():
    stage, embed = pipeline("mirror")
    put(stage, {"a": "x"})
    ledger, part = stage._deployment.consumer("embed").ledger, f"~part current {part_id('a')}"

    def a_late_handler_ends():
        for row_id in (part, "current"):
            ledger.apply(ledger.row(Row(KEY, row_id)), events.Doubt("a lost lease"))

    embed.during[None] = a_late_handler_ends
    put(stage, {}, seconds=HOUR)
    assert (embed.calls[1:], line(stage).state) == ([("a", None)] * 2, "done")


def test_a_step_takes_a_file_as_deleted_if_an_erasure_has_reached_only_its_upstream():
    stage, _ = pipeline("mirror")
    stage.redeploy("publish", consumer(lambda claim: claim.deleted))
    put(stage, {"a": "x"})
    ledger = stage._deployment.consumer("embed").ledger
    row = ledger.row(Row(KEY, "current"))
    ledger.apply(row, events.Erase(row.updated_at, contents=(row.content,)))
    stage.settle(seconds=2 * DAY)
    assert (line(stage).reason, line(stage, "publish").result) == ("deleted", True)


def test_parts_rows_expire_with_their_files():
    stage, _ = pipeline()
    put(stage, {"a": "x"})
    put(stage, {"a": "y"})
    stage.settle(seconds=25 * DAY)
    rows = stage._tables.tables["embed"].items()
    ends = {
        id: item["expires_at"] for (_, id), item in rows if not id.startswith(("~plan", "rate"))
    }
    for id, end in ends.items():
        assert abs(int(end["N"]) - int(ends[id.split(" ")[-2 if " " in id else 0]]["N"])) < 5
    assert len(ends) == 4


def test_too_many_parts_are_refused_at_once(monkeypatch):
    monkeypatch.setattr("claimcheck.runtime.lead.MAX_MEMBERS", 5)
    stage, embed = pipeline()
    put(stage, numbered(6))
    assert (embed.calls, "at most 5 parts" in line(stage).detail) == ([], True)


@pytest.mark.slow
def test_planning_goes_on_across_deliveries(monkeypatch):
    stage, embed = pipeline("mirror")
    put(stage, numbered(70))
    monkeypatch.setattr("claimcheck.runtime.lead.Lead._is_out_of_time", property(every(9)))
    put(stage, dict.fromkeys(numbered(50), "new") | {"p3": "t3"}, seconds=HOUR)
    assert (len(embed.calls), len(line(stage, "publish").result)) == (70 + 49 + 20, 50)


def every(nth):
    asked = iter(range(1, 10**9))
    return lambda self: not next(asked) % nth


def test_a_commit_names_its_outputs_exactly_however_many_and_across_a_wait():
    @consumer
    def many(claim):
        first = 0 if claim.note else 300
        for number in range(first, first + (300 if claim.run == 1 else 200)):
            claim.write_output(f"output-{number}", "x")
        if not claim.note:
            raise Later(1, note=True)

    stage = Stage()
    stage.add_consumer("many", many, output=True)
    stage.add_consumer("count", consumer(lambda c: len(c.upstream["many"].outputs)), after=["many"])
    put(stage, {})
    assert line(stage, "count").result == 600
    stage.replay(KEY, consumer="many")
    stage.settle()
    assert line(stage, "count").result == 400
    assert stage.open(KEY, consumer="many", name="output-1").read() == b"x"
    with pytest.raises(ValueError, match="pick an output"):
        stage.open(KEY, consumer="many", name="output-299")


@pytest.mark.slow
def test_no_row_of_a_large_file_is_kept_once_its_payload_has_gone():
    stage, embed = pipeline()
    embed.faults["t1"] = Reject("no")
    put(stage, numbered(200))
    stage.discard(KEY)
    stage.delete(KEY)
    stage.settle(seconds=23 * DAY)
    latest = stage.now.timestamp() + 60 * DAY
    items = [item for name in ("split", "embed") for item in stage._tables.tables[name].values()]
    rows = [item for item in items if item["key"]["S"] == KEY]
    assert [row for row in rows if float(row.get("expires_at", {"N": "inf"})["N"]) > latest] == []


def test_an_edit_does_not_show_the_last_runs_progress():
    stage, _ = pipeline("mirror")
    put(stage, numbered(3))
    stage.upload(json.dumps(numbered(4)).encode(), key=KEY)
    assert (line(stage).state, line(stage).progress) == ("waiting", None)
