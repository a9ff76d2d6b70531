"""One delivery's memory at the largest set, and the refusal of a set that is one larger.

Only one member or part runs. The others' rows are copies of its row.
"""

import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.measuring import Row, python
from benchmarks.metered_stage import MeteredStage
from claimcheck import Claim, consumer
from claimcheck.ledger.codec import PART_NAME
from claimcheck.model.progress import MAX_MEMBERS
from claimcheck.sets.parts import part_id

FOLDER, KEY = "drops/2026-12-29/", "claims/handbook.txt"
DEFAULT_MEMORY_MIB = 512
# Prints the resident memory of a process that is ready for its first delivery.
IDLE = """
import re, boto3, claimcheck.runtime.delivery
clients = [boto3.client(x, "us-east-1") for x in ("s3", "sqs", "dynamodb", "events")]
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def rows() -> Iterator[Row]:
    idle_mib = int(python("-c", IDLE)) / 1024
    yield from largest_file(idle_mib)
    yield from too_many_parts()
    # A fresh process has no freed memory that the folder's run could use unnoticed.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        yield from process.submit(rows_of_the_largest_folder, idle_mib).result()


def rows_of_the_largest_folder(idle_mib: float) -> list[Row]:
    return list(largest_folder(idle_mib))


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def memory(what: str, stage: MeteredStage, idle_mib: float) -> Row:
    peak, stage.peak_mib, stage.traced = stage.peak_mib, 0, None
    notes = {"MiB allocated": peak, "AWS calls": float(stage.usage["calls"])}
    stage.usage.clear()
    what = f"Memory at {MAX_MEMBERS:,}: {what}"
    return Row(what, "MiB", idle_mib + peak, at_most=DEFAULT_MEMORY_MIB, notes=notes)


def refusal(what: str, stage: MeteredStage, name: str) -> Row:
    (letter,) = stage.letters(name)
    assert f"{MAX_MEMBERS:,}" in letter.detail, letter.detail
    notes = {"s of CPU": stage.seconds_of[name]}
    what = f"Refusing {MAX_MEMBERS + 1:,} {what}: AWS calls"
    return Row(what, "", stage.usage_of[name]["calls"], notes=notes)


def largest_folder(idle_mib: float) -> Iterator[Row]:
    @consumer
    def load(claim: Claim) -> int:
        return sum(member.upstream["validate"].result for member in claim.members)

    stage = MeteredStage()
    stage.add_consumer("validate", consumer(lambda claim: 1), match="*.csv", versions="latest")
    stage.add_consumer(
        "load", load, after=["validate"], folder="drops/*/", complete_when="_SUCCESS"
    )
    stage.upload(b"1", key=f"{FOLDER}part-000000.csv")
    stage.settle(seconds=1)
    (done,) = stage._tables.tables["validate"].values()

    def add_member(number: int) -> None:
        key = f"{FOLDER}part-{number:06}.csv"
        version_id = stage._s3.put_object("payloads", key, b"1")["VersionId"]
        stage._tables.put_item(
            "validate", done | {"key": {"S": key}, "version_id": {"S": version_id}}
        )

    with stage._sending("never"):
        for number in range(1, MAX_MEMBERS):
            add_member(number)
    stage.upload(b"", key=f"{FOLDER}_SUCCESS")
    stage.usage.clear()
    # Tracing this run's allocations would take minutes, so the kernel's peak is used, once reset.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mib("VmRSS")
    stage.settle()
    stage.peak_mib = resident_mib("VmHWM") - before
    yield memory("a folder's run", stage, idle_mib)
    assert [each.result for each in stage._deployment.consumer("load").ledger.scan()] == [
        MAX_MEMBERS
    ]
    add_member(MAX_MEMBERS)
    stage.upload(b"again", key=f"{FOLDER}_SUCCESS")
    stage.usage_of.clear()
    stage.seconds_of.clear()
    stage.settle()
    yield refusal("members", stage, "load")


def name_of(number: int) -> str:
    return f"{number:032}.txt"  # as long as a name that is made from a digest


def split_into(count: int) -> MeteredStage:
    """Returns once the file has been split, and before its parts are planned."""

    @consumer
    def split(claim: Claim) -> None:
        for number in range(count):
            claim.write_output(name_of(number), b"text")

    @consumer
    def publish(claim: Claim) -> int:
        return sum(part.result for part in claim.upstream["embed"].parts.values())

    stage = MeteredStage()
    stage.add_consumer("split", split, output=True)
    stage.add_consumer(
        "embed", consumer(lambda claim: len(claim.open().read())), each_output_of="split"
    )
    stage.add_consumer("publish", publish, after=["embed"])
    stage.upload(b"", key=KEY)
    stage.deliver_until("split", 1)
    stage.usage.clear()
    return stage


def largest_file(idle_mib: float) -> Iterator[Row]:
    stage = split_into(MAX_MEMBERS)
    for what in ("a file's planning", "a part"):
        stage.traced = "embed"
        stage.deliver_until("embed", 1)
        yield memory(what, stage, idle_mib)
    (done,) = (each for each in stage._tables.tables["embed"].values() if PART_NAME in each)
    start = done["version_id"]["S"].rpartition(" ")[0]
    for id, name in sorted((part_id(name), name) for name in map(name_of, range(MAX_MEMBERS))):
        own = {"version_id": {"S": f"{start} {id}"}, PART_NAME: {"S": name}}
        stage._tables.put_item("embed", done | own)
    queue = stage._sqs.queues["embed/queue"]
    for id in [id for id, check in queue.items() if start in check.body]:
        del queue[id]
    stage.traced = "publish"
    stage.settle()
    stage.usage = stage.usage_of["publish"]
    yield memory("the step that reads .parts", stage, idle_mib)
    assert stage.status(KEY)[1].result == len(b"text") * MAX_MEMBERS


def too_many_parts() -> Iterator[Row]:
    stage = split_into(MAX_MEMBERS + 1)
    stage.settle()
    yield refusal("parts", stage, "embed")
