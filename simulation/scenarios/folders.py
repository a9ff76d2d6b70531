"""A folder's one row: it runs once on a complete set, or says what is missing."""

from simulation.search.aws import CURRENT, DAY
from simulation.search.handlers import REJECT, Act
from simulation.search.scenario import raced, scenario
from simulation.search.stage import FOLDER, MARKER


def drop(stage, **files):
    """Each file holds one letter. It returns their versions."""
    return [stage.write(letter, key=f"{FOLDER}{name}.csv") for name, letter in files.items()]


def mark(stage):
    stage.write("M", key=MARKER)


def loads(stage):
    return [each.members for each in stage.calls("load")]


def checked_folder(stage):
    stage.deploy("check", versions="latest", match=[["*.csv"]])
    stage.deploy_folder("load", ["check"])


@scenario
def folder_runs_once(stage):
    """Neither a duplicate, the same marker again nor a removal runs it a second time."""
    stage.deploy_folder("load")
    first, _ = drop(stage, a="A", b="B")
    stage.settle(60)
    stage.send_check("load", CURRENT)  # which, unlike an event, has it list every file
    stage.settle(60)
    assert (loads(stage), stage.letters("load")) == ([], {})
    mark(stage)
    stage.settle(15)
    assert loads(stage) == ["AB"]
    for change in (
        lambda: stage.send_check("load", first),
        lambda: mark(stage),
        lambda: stage.remove(key=f"{FOLDER}a.csv"),
        lambda: stage.send_check("load", CURRENT),
    ):
        change()
        stage.settle(60)
    assert (loads(stage), stage.state("load", CURRENT)) == (["AB"], "done")


@scenario
def folder_is_empty(stage):
    checked_folder(stage)
    mark(stage)
    stage.settle()
    assert loads(stage) == [""]


@scenario
def folder_file_trails_its_marker(stage):
    """Even if something looks at it in between."""
    stage.deploy_folder("load")
    mark(stage)
    stage.send_check("load", CURRENT)
    stage.settle(5)
    drop(stage, a="A")
    stage.settle(60)
    assert loads(stage) == ["A"]


@raced(quick=(1, 0), full=(1, 1))
def folder_gains_a_file(stage):
    """At any moment of the delivery that finds it complete. No run may be on half a look."""
    stage.deploy_folder("load", max_wait_days=0.01)
    stage.write("A", key=f"{FOLDER}a.csv", event=False)
    stage.write("M", key=MARKER, event=False)
    stage.settle(60)
    stage.send_check("load", CURRENT)
    stage.meanwhile(stage.write, content="B", key=f"{FOLDER}b.csv")
    began = stage.now
    for _ in stage.race():
        assert set(loads(stage)) <= {"A", "AB"}
        assert all(each.at >= began + 10 for each in stage.calls("load") if each.members == "AB")
        assert loads(stage)[-1] == "AB" or "incomplete" in stage.letters("load").values()


@scenario
def folder_with_a_dead_member(stage):
    checked_folder(stage)
    _, bad = drop(stage, a="A", b="B")
    stage.handler("check", bad, REJECT)
    mark(stage)
    stage.settle(60)
    stage.send_check("load", CURRENT)
    stage.settle(60)
    assert loads(stage) == []
    stage.remove(key=f"{FOLDER}b.csv")
    stage.settle(15)
    assert loads(stage) == ["A"]


@scenario
def folder_whose_last_member_is_skipped(stage):
    checked_folder(stage)
    _, slow = drop(stage, a="A", b="B")
    stage.handler("check", slow, Act("skips", seconds=25))
    mark(stage)
    stage.settle(60)
    assert loads(stage) == ["A"]


@scenario
def folder_is_incomplete(stage):
    """It dies at its deadline, and what was missing revives it."""
    stage.deploy_folder("load", max_wait_days=0.01)
    drop(stage, a="A")
    stage.settle(900)
    assert list(stage.letters("load").values()) == ["incomplete"]
    mark(stage)
    stage.settle(1)
    drop(stage, b="B")  # so soon that the first reminder finds it still settling
    stage.settle(60)
    assert loads(stage) == ["AB"]


@scenario
def folder_is_rewritten(stage):
    stage.deploy_folder("load")
    drop(stage, a="A", b="B")
    mark(stage)
    for name, letter in (("a", "C"), ("b", "D")):
        stage.settle(60)
        drop(stage, **{name: letter})
    mark(stage)
    stage.settle(60)
    drop(stage, a="E")
    stage.settle(60)
    assert loads(stage) == ["AB", "CD"]
    stage.operator.replay("load", CURRENT)
    stage.settle(60)
    assert loads(stage) == ["AB", "CD", "ED"]


@scenario
def folder_member_is_replayed(stage):
    """First during the folder's run, which must not go on, and then after it."""
    checked_folder(stage)
    [member] = drop(stage, a="A")
    mark(stage)
    stage.handler("load", CURRENT, Act(seconds=5))
    stage.settle(11)
    for _ in range(2):
        stage.operator.replay("check", member)
        stage.settle(120)
    assert [each.inputs[member][0]["call"] for each in stage.calls("load")] == [2, 3]


@scenario
def folder_is_thinned(stage):
    stage.deploy_folder("load")
    drop(stage, a="A")
    mark(stage)
    stage.settle(20 * DAY)
    drop(stage, b="B")
    mark(stage)
    stage.settle(12 * DAY)
    stage.delete(f"{FOLDER}a.csv")  # as the lifecycle would
    stage.settle(60)
    stage.operator.replay("load", CURRENT)
    stage.settle(60)
    assert (loads(stage), stage.state("load", CURRENT)) == (["A", "AB"], "dead")
