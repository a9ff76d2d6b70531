"""What a folder and a file's parts ask of AWS as they grow, counted on a stage in memory."""

import json
import random
from collections import Counter
from collections.abc import Iterator

from benchmarks import largest_sets
from benchmarks.measuring import Row
from benchmarks.metered_stage import MeteredStage
from claimcheck import Claim, consumer

SMALL, LARGE, CHUNKS = 500, 5000, 3000
FOLDER, KEY = "drops/monday/", "claims/handbook.json"
COUNTED = {"calls": "AWS calls", "rows_read": "rows read", "versions_listed": "versions listed"}


def rows() -> Iterator[Row]:
    yield from growth_of_parts()
    yield from a_small_file_behind_a_large_one()
    yield from an_edit_in_a_mirror()
    for order in ("key order", "reversed", "shuffled"):
        yield from growth(f"members, {order}", folder_cost(SMALL, order), folder_cost(LARGE, order))
    yield from largest_sets.rows()


def growth(what: str, small: Counter[str], large: Counter[str]) -> Iterator[Row]:
    for name, label in COUNTED.items():
        yield Row(f"{LARGE:,} {what}: {label}", "", large[name], small[name], at_most_ratio=12)


def folder_cost(count: int, order: str) -> Counter[str]:
    """The folder's own deliveries, while its members finish a minute apart after the marker."""
    stage, loads = MeteredStage(), []
    stage.add_consumer("validate", consumer(lambda claim: None), match="*.csv", versions="latest")
    load = consumer(lambda claim: loads.append(len(claim.members)))
    stage.add_consumer(
        "load", load, after=["validate"], folder="drops/*/", complete_when="_SUCCESS"
    )
    for number in range(count):
        stage._s3.put_object("payloads", f"{FOLDER}{number:06}.csv", b"1")
    checks = list(stage._sqs.queues["validate/queue"])
    if order == "reversed":
        checks.reverse()
    elif order == "shuffled":
        random.Random(count).shuffle(checks)
    for minute, check in enumerate(checks, 1):
        stage._sqs.change_message_visibility("validate/queue", check, 60 * minute)
    stage.upload(b"", key=f"{FOLDER}_SUCCESS")
    stage.settle()
    assert (loads, stage.failures) == ([count], [])
    return stage.usage_of["load"]


@consumer
def split(claim: Claim) -> None:
    for text in json.load(claim.open()):
        claim.write_output(text, text)


def chunks(count: int) -> list[str]:
    return [f"chunk-{number}" for number in range(count)]


def parts_cost(count: int, rate: float | None = None) -> Counter[str]:
    """The file's row and all its parts, with a handler that makes no call of its own."""
    stage, ran = MeteredStage(), []
    stage.add_consumer("split", split, output=True)
    embed = consumer(lambda claim: ran.append(claim.part))
    stage.add_consumer("embed", embed, each_output_of="split", rate_per_second=rate)
    stage.upload(json.dumps(chunks(count)).encode(), key=KEY)
    stage.settle()
    assert (len(ran), {each.state for each in stage.status(KEY)}) == (count, {"done"})
    return stage.usage_of["embed"]


def growth_of_parts() -> Iterator[Row]:
    large = parts_cost(LARGE)
    yield from growth("parts", parts_cost(SMALL), large)
    notes = {name: large[name] / LARGE for name in ("deliveries", "rows_read")}
    yield Row("A part: AWS calls", "", large["calls"] / LARGE, at_most=8, notes=notes)
    rated = parts_cost(SMALL, rate=10)
    notes = {name: rated[name] / SMALL for name in ("deliveries", "rows_read")}
    yield Row(
        "A part at 10 a second: AWS calls", "", rated["calls"] / SMALL, at_most=8, notes=notes
    )


def a_small_file_behind_a_large_one() -> Iterator[Row]:
    stage = MeteredStage()
    stage.add_consumer("split", split, output=True)
    embed = consumer(lambda claim: None)
    stage.add_consumer("embed", embed, each_output_of="split", rate_per_second=10)
    stage.upload(json.dumps(chunks(CHUNKS)).encode(), key=KEY)
    stage.settle(seconds=5)
    began = stage.now
    small = stage.upload(json.dumps(chunks(2)).encode(), key="claims/small.json")
    assert {each.state for each in stage.wait(small, timeout=600)} == {"done"}
    assert "running" in {each.state for each in stage.status(KEY)}
    what = f"Two parts behind {CHUNKS:,} at 10 a second"
    yield Row(what, "s", (stage.now - began).total_seconds(), at_most=10)


def an_edit_in_a_mirror() -> Iterator[Row]:
    stage, deletions = MeteredStage(retention_days=None), []
    stage.add_consumer("split", split, output=True, versions="mirror")
    embed = consumer(lambda claim: deletions.append(claim.deleted))
    stage.add_consumer("embed", embed, each_output_of="split", versions="mirror")
    stage.upload(json.dumps(texts := chunks(CHUNKS)).encode(), key=KEY)
    stage.settle()
    deletions.clear()
    stage.usage_of.clear()
    texts[CHUNKS // 2] = "edited"
    stage.upload(json.dumps(texts).encode(), key=KEY)
    stage.settle()
    assert set(deletions) == {False, True}
    notes = {f"calls by {name}": float(each["calls"]) for name, each in stage.usage_of.items()}
    notes["rows read"] = stage.usage_of["embed"]["rows_read"]
    what = f"Editing one chunk of {CHUNKS:,}"
    yield Row(f"{what}: parts run", "", deletions.count(False), at_most=1, notes=notes)
    yield Row(f"{what}: parts removed", "", deletions.count(True), at_most=1)
