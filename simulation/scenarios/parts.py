"""A file's parts: each has a row of its own, and the file's row speaks for them all."""

from claimcheck.sets.parts import part_id
from simulation.search.aws import CURRENT
from simulation.search.handlers import REJECT, SPLIT, SUCCEED, Act, later
from simulation.search.scenario import raced, scenario

SLOW = Act(seconds=20)


def pipeline(stage, versions="ordered", width=1):
    deploy = stage.deploy_mirror if versions == "mirror" else stage.deploy
    settings = {} if versions == "mirror" else {"versions": versions}
    deploy("split", **settings)
    deploy("embed", ["split"], each_output_of="split", parts_in_flight=width, **settings)
    stage.handler("split", CURRENT, then=SPLIT)


def put(stage, letters):
    """A file with a part for each letter."""
    stage.handler("split", version := stage.write(letters), then=SPLIT)
    return version


def script(stage, version, place, *acts):
    stage.handler("embed", f"~part {version} {part_id(f'part{place}')}", *acts)


def first_of(count):
    """The place of the part that a plan runs first."""
    return min(range(count), key=lambda place: part_id(f"part{place}"))


def embedded(stage):
    """What each call wrote, in the order of effects. A dash is a removal."""
    return "".join(each or "-" for each in stage.mirrored("embed"))


def store(stage):
    last = {each.part: each.content for each in stage.calls("embed")}
    return "".join(last[name] or "" for name in sorted(last))


@scenario
def parts_run_once(stage):
    """With no waiting, however narrow the lanes. A file with no parts is done too."""
    pipeline(stage)
    version = put(stage, "ABC")
    stage.settle(1)
    assert (sorted(embedded(stage)), stage.state("embed", version)) == (list("ABC"), "done")
    stage.send_check("embed", version)
    empty = put(stage, "")
    stage.settle()
    assert (len(embedded(stage)), stage.state("embed", empty)) == (3, "done")


@raced(quick=(0, 1), full=(1, 1))
def parts_side_by_side(stage):
    pipeline(stage, width=2)
    version = put(stage, "AB")
    for _ in stage.race(faulty=["sqs", "dynamodb"]):
        assert (store(stage), stage.state("embed", version)) == ("AB", "done")


@scenario
def part_waits(stage):
    pipeline(stage)
    script(stage, version := put(stage, "AB"), first_of(2), later(3600))
    stage.settle(1)
    assert store(stage) == "AB"
    stage.settle()
    assert (len(embedded(stage)), stage.state("embed", version)) == (3, "done")


@scenario
def part_loses_its_check(stage):
    pipeline(stage)
    script(stage, version := put(stage, "A"), 0, Act("fails"))
    stage.settle(1)
    queue = stage.sqs.queues["embed"]
    del queue[next(id for id, each in queue.items() if "~part" in each.body)]
    stage.settle(600)
    assert (embedded(stage), stage.state("embed", version)) == ("AA", "done")


@scenario
def parts_die(stage):
    """They make one letter, and a redrive runs only those."""
    pipeline(stage)
    version = put(stage, "ABC")
    for place in (0, 1):
        script(stage, version, place, REJECT)
    stage.settle()
    assert stage.letters("embed") == {version: "parts_failed"}
    stage.operator.redrive("embed")
    stage.settle()
    assert (sorted(embedded(stage)), stage.state("embed", version)) == (list("AABBC"), "done")


@scenario
def parts_are_replayed(stage):
    """The new run waits for a part of the old one, and then runs every part."""
    pipeline(stage, width=2)
    script(stage, version := put(stage, "AB"), 0, SLOW, SLOW)
    script(stage, version, 1, SUCCEED, Act(seconds=25))
    stage.settle(1)
    stage.operator.replay("embed", version)
    stage.settle(30)
    assert embedded(stage) == "BA"
    stage.settle()
    stage.operator.replay("embed", version)
    stage.settle()
    assert sorted(embedded(stage)) == list("AAABBB")


@scenario
def parts_are_discarded(stage):
    pipeline(stage)
    script(stage, version := put(stage, "AB"), first_of(2), SLOW)
    stage.settle(1)
    stage.operator.discard("embed", version)
    stage.settle()
    assert (len(embedded(stage)), stage.state("embed", version)) == (1, "discarded")


@scenario
def part_is_superseded(stage):
    pipeline(stage, "latest")
    script(stage, put(stage, "A"), 0, SLOW)
    stage.settle(1)
    put(stage, "B")
    stage.settle()
    assert embedded(stage) == "AB"


@raced(quick=(1, 0), full=(1, 1))
def part_beside_a_new_version(stage):
    """The old version's part comes back from a wait just as the new version arrives."""
    pipeline(stage, "latest")
    script(stage, old := put(stage, "A"), 0, later(5), SLOW)
    stage.settle(4)
    stage.operator.wake(stage.calls("embed")[0].token)
    new = put(stage, "B")
    for _ in stage.race():
        assert stage.state("embed", new) == "done" != stage.state("embed", old)
        assert store(stage) == "B" or stage.lost_a_worker


@scenario
def parts_are_erased(stage):
    """While one of them is running."""
    pipeline(stage, width=2)
    script(stage, version := put(stage, "AB"), 0, SLOW)
    stage.settle(1)
    erase = stage.operator.erase(version)
    stage.settle(10)
    assert not erase.finished
    stage.settle()
    assert erase.result
    assert not any(name in str(stage.tables.tables) for name in ("part0", "part1"))


@scenario
def parts_in_a_mirror(stage):
    """An edit runs one part and removes one, a replay runs all, and a deletion removes all."""
    pipeline(stage, "mirror")
    for change, calls, stored in (
        (lambda: stage.write("ABC"), 3, "ABC"),
        (lambda: stage.write("AD"), 5, "AD"),
        (lambda: stage.operator.replay("embed", CURRENT), 7, "AD"),
        (stage.remove, 9, ""),
    ):
        change()
        stage.settle()
        assert (len(embedded(stage)), store(stage)) == (calls, stored)


@raced(quick=(0, 1), full=(1, 1))
def part_in_a_mirror_is_edited(stage):
    """While the old part runs, which may lose its lease and have its effect last."""
    pipeline(stage, "mirror")
    script(stage, CURRENT, 0, Act(seconds=5))
    stage.write("A")
    stage.settle(1)
    stage.write("B")
    for _ in stage.race(faulty=["handlers"]):
        assert store(stage) == "B"
