"""What the commands, the client and `testing.run` make of folders and parts."""

import csv
import io
import json
from datetime import UTC, datetime

import pytest

from claimcheck import Member, Reject, consumer
from claimcheck.cli.listing import _short_version
from claimcheck.client import Blocker, Progress
from claimcheck.model.checks import Check
from claimcheck.model.errors import UsageError
from claimcheck.runtime.worker.child import TerminalTelemetry
from claimcheck.sets.parts import part_id
from claimcheck.testing import Handled, MemberFile, run
from tests.library import test_folders as folders
from tests.library import test_parts as parts
from tests.support.scenes import KEY, command
from tests.support.stage import invoke

FOLDER, AWKWARD = folders.FOLDER, "=1+1;=2 [red]\u202e"


@pytest.fixture
def with_a_dead_part():
    stage, embed = parts.pipeline()
    embed.faults["bad"] = Reject("too long")
    parts.put(stage, {"a": "x", AWKWARD: "bad"})
    return stage


@pytest.mark.parametrize("words", [["status", KEY], ["list"]])
def test_progress_and_the_reason_are_shown_as_plain_text(with_a_dead_part, words):
    shown = command(with_a_dead_part, *words).out
    assert "1 of 2 done, 1 dead" in shown
    assert "is dead (rejected: too long)" in shown
    assert ("[red]" in shown, "\u202e" in shown) == (True, False)


@pytest.mark.parametrize("words", [["status", KEY], ["list"]])
def test_json_has_both_as_objects(with_a_dead_part, words):
    items = command(with_a_dead_part, *words, "--json").json["items"]
    found = {each["consumer"]: (each["progress"], each["blocked_by"]) for each in items}
    assert found["split"] == (None, [])
    assert found["embed"] == (
        {"total": 2, "done": 1, "skipped": 0, "dead": 1},
        [{"name": AWKWARD, "state": "dead", "reason": "rejected", "detail": "too long"}],
    )


def test_csv_keeps_a_members_name_from_becoming_a_formula(with_a_dead_part):
    text = command(with_a_dead_part, "list", "--csv", "--consumer", "embed").out
    (row,) = csv.DictReader(io.StringIO(text))
    assert row["progress"] == "1 of 2 done, 1 dead"
    assert json.loads(row["blocked_by"])[0]["name"].startswith("=1+1;'=2")


def test_the_client_gives_them_as_its_own_types(with_a_dead_part):
    (found,) = with_a_dead_part.list(state="dead")
    assert found.progress == Progress(2, 1, 0, 1)
    assert found.blocked_by == (Blocker(AWKWARD, "dead", "rejected", "too long"),)


@pytest.mark.variations
@pytest.mark.parametrize("state", [None, "dead"])
def test_a_prefix_keeps_the_listing_to_that_part_of_the_bucket(state):
    stage, _ = folders.drop()
    for number in range(50):
        stage.upload(b"bad", key=f"drops/tuesday/{number}.csv")
    folders.put(stage, True, a="1", b="bad")
    stage.usage.clear()
    found = {each.key.removeprefix(FOLDER) for each in stage.list(prefix=FOLDER, state=state)}
    assert found == ({"b.csv"} if state else {"", "_SUCCESS", "a.csv", "b.csv"})
    assert stage.usage["versions_listed"] < 20
    assert "tuesday" not in command(stage, "list", "--prefix", FOLDER).out


def test_a_listed_marker_points_to_its_folder():
    stage, _ = folders.drop()
    folders.put(stage, True)
    (marker,) = stage.list(prefix=f"{FOLDER}_")
    assert f"see the status of {FOLDER}" in marker.detail


def test_waiting_for_a_marker_reports_its_folder(tmp_path, monkeypatch):
    stage, _ = folders.drop()
    folders.put(stage, a="1", b="skip")
    monkeypatch.setattr("claimcheck.stage.status.time", Waiting(stage))
    (marker := tmp_path / "_SUCCESS").touch()
    ran = command(stage, "upload", marker, "--prefix", FOLDER, "--wait", "--json")
    (found,) = ran.json["items"][0]["consumers"]
    assert (ran.code, found["key"], found["progress"]["skipped"]) == (0, FOLDER, 1)
    assert f"load, {FOLDER}: 1 of 2 done, 1 skipped" in ran.err


class Waiting:
    """Stands in for `time`, and lets the stage deliver while a command sleeps."""

    def __init__(self, stage):
        self.time = self.monotonic = stage._clock.time
        self.sleep = stage.settle


def test_get_says_what_it_cannot_fetch(with_a_dead_part):
    assert "belong to its parts" in command(with_a_dead_part, "get", KEY, "--consumer", "embed").err
    stage, _ = folders.drop()
    folders.put(stage, True, a="1")
    assert "is a folder" in command(stage, "get", FOLDER).err


def test_logs_and_dev_tell_parts_apart(with_a_dead_part, capsys):
    version_id, short = f"~part abcdefghij {part_id('a')}", part_id("a")[:8]
    assert _short_version(version_id) == f"abcdefgh part {short}"
    telemetry = TerminalTelemetry(with_a_dead_part._setups["embed"].config)
    telemetry.note("done", Check("payloads", KEY, version_id, 0, datetime.now(UTC)))
    assert capsys.readouterr().out == f"{KEY} (part {short}): done\n"


@pytest.mark.parametrize("name", ["embed", "publish"])
def test_run_refuses_a_deployed_consumer_of_parts(with_a_dead_part, name):
    ran = command(with_a_dead_part, "run", name, "--claim", KEY)
    assert (ran.code, "claimcheck.testing.run" in ran.err) == (2, True)


@pytest.mark.parametrize("name", ["load", "tell", "embed", "publish"])
def test_run_refuses_what_the_app_declares_as_a_set(tmp_path, monkeypatch, name):
    (tmp_path / "app.py").write_text(
        'claims.add_consumer("load", folder="drops/*/", complete_when="_SUCCESS")\n'
        'claims.add_consumer("tell", after=["load"])\n'
        'claims.add_consumer("embed", each_output_of="split")\n'
        'claims.add_consumer("publish", after=["embed"])\n'
    )
    monkeypatch.chdir(tmp_path)
    ran = invoke("run", name, "app.py")
    assert (ran.code, "claimcheck.testing.run" in ran.err) == (2, True)


def test_a_folders_handler_gets_its_members_in_order_with_their_upstreams():
    @consumer
    def handler(claim):
        first, second = claim.members
        assert isinstance(first, Member)
        made = second.upstream["validate"]
        texts = [first.path().read_text(), second.open().read().decode()]
        return [claim.key, first.key, second.size, texts, made.open("out").read().decode()]

    second = MemberFile(b"22", {"validate": Handled(None, {"out": b"made"})})
    ran = run(handler, folder=FOLDER.rstrip("/"), members={"b.csv": second, "a.csv": b"1"})
    assert ran.result == [f"{FOLDER}_SUCCESS", f"{FOLDER}a.csv", 2, ["1", "22"], "made"]


def test_a_parts_handler_and_the_next_step_give_what_a_stage_would():
    embed = parts.embedder()
    done = {name: run(embed, text, part=name) for name, text in {"b": b"y", "a": b"x"}.items()}
    published = run(parts.publish, b"", upstream={"embed": Handled(None, parts=done)})
    assert list(published.result.items()) == [("a", ["X", "xx"]), ("b", ["Y", "yy"])]
    assert len({claim.idempotency_key for claim in embed.claims}) == 2
    run(embed, part="a", deleted=True)
    assert [name for _, name in embed.store] == ["b"]


@pytest.mark.parametrize(
    "given", [{"members": {}}, {"folder": FOLDER, "part": "a"}, {"folder": FOLDER, "deleted": True}]
)
def test_arguments_that_no_stage_would_give_are_refused(given):
    with pytest.raises(UsageError, match="folder"):
        run(consumer(lambda claim: None), **given)
