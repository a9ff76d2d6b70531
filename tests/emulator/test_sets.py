"""A folder of 200 files and a file of 300 parts, each under its own role and rule."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from claimcheck.stage.status import status
from tests.support.projects import write
from tests.support.stage import Stage, deployed, eventually

pytestmark = pytest.mark.xdist_group("sets")

APP = """
import os

import aws_cdk as cdk
from claimcheck.cdk import ClaimCheck

app = cdk.App()
claims = ClaimCheck(cdk.Stack(app, "Sets"), "Claims", name="sets")


def add(name, **options):
    environment = {"STEP": name, "NOTES": os.getcwd()}  # functions run on this machine
    claims.add_consumer(
        name, code="functions/step", environment=environment, max_concurrency=2, **options
    )


add("validate", prefix="drops/", match="*.csv", versions="latest")
add("load", after=["validate"], folder="drops/*/", complete_when="_SUCCESS")
add("split", prefix="docs/", output=True)
add("embed", each_output_of="split")
add("publish", after=["embed"])
app.synth()
"""

HANDLER = """
import os
from pathlib import Path

from claimcheck import Later, Reject, consumer

STEP, NOTES = os.environ["STEP"], Path(os.environ["NOTES"])


def validate(claim):
    if (text := claim.open().read()) == b"bad":
        raise Reject("it has no header")
    return int(text)


def load(claim):
    first = claim.members[0].open().read().decode()
    return [first, sum(member.upstream["validate"].result for member in claim.members)]


def split(claim):
    if claim.note:  # the run goes on, and adds to the manifest of its outputs
        claim.write_output("chunk-000", b"0")
        return
    for number in range(1, int(claim.open().read())):
        claim.write_output(f"chunk-{number:03}", str(number).encode())
    raise Later(1, note=True)


def embed(claim):
    if (number := int(claim.open().read())) in (7, 250) and not (NOTES / "mended").exists():
        raise Reject("the service refused it")
    return number


def publish(claim):
    return sum(part.result for part in claim.upstream["embed"].parts.values())


@consumer
def handler(claim):
    with (NOTES / f"{STEP}.calls").open("a") as calls:
        print(claim.part or claim.folder or claim.key, file=calls)
    return globals()[STEP](claim)
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    write(folder, {"infra.py": APP, "cdk.json": json.dumps({"app": "python3 infra.py"})})
    write(folder, {"functions/step/handler.py": HANDLER, "functions/step/aws-services.txt": "s3"})
    return folder


@pytest.fixture(scope="module")
def sets(app):
    with deployed(app) as emulator:
        yield Stage(emulator, "sets")


def calls(app, step):
    path = app / f"{step}.calls"
    return path.read_text().split() if path.exists() else []


def line_once(stage, name, consumer, is_ready):
    """A set's status reads every member's row, so asking often would slow the emulator down."""

    def look():
        time.sleep(1)
        own = (each for each in status(stage.deployment, name) if each.consumer == consumer)
        return next(filter(is_ready, own), None)

    return eventually(look, seconds=300)


def test_a_drop_is_blocked_by_its_bad_file_and_loads_once_when_that_is_corrected(app, sets):
    folder = "drops/2026-12-29/"

    def put(number, body):
        sets.put(f"{folder}part-{number:03}.csv", body, type=None)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(put, range(200), [b"bad" if n == 42 else b"1" for n in range(200)]))
    sets.put(f"{folder}_SUCCESS", b"", type=None)
    eventually(lambda: len(calls(app, "validate")) >= 200, seconds=300)
    line_once(sets, folder, "load", lambda x: x.progress and x.progress.done == 199)
    eventually(lambda: sets.row("load", folder).gathering)  # the consumer has looked, too

    (blocked,) = sets.cli("status", folder, "--json", expect=None).items
    assert (blocked["state"], calls(app, "load")) == ("waiting", [])
    assert blocked["progress"] == {"total": 200, "done": 199, "skipped": 0, "dead": 1}
    (blocker,) = blocked["blocked_by"]
    assert blocker["name"].endswith("part-042.csv")
    assert (blocker["state"], blocker["reason"]) == ("dead", "rejected")

    corrected_at = time.monotonic()
    put(42, b"1000")
    eventually(lambda: sets.row("load", folder).state == "done")
    print(f"It loaded {time.monotonic() - corrected_at:.1f} s after its correction.")
    loaded = line_once(sets, folder, "load", lambda x: x.state == "done")
    assert (loaded.result, calls(app, "load")) == (["1", 1199], [folder])
    assert sets.letters("--consumer=load") == []


def test_two_bad_parts_make_one_letter_and_a_redrive_runs_only_those(app, sets):
    key, bad = "docs/long.txt", ["chunk-007", "chunk-250"]
    sets.put(key, b"300", type=None)
    eventually(lambda: len(calls(app, "embed")) >= 300, seconds=300)
    dead = line_once(sets, key, "embed", lambda x: x.state == "dead")
    assert (dead.progress.done, sorted(each.name for each in dead.blocked_by)) == (298, bad)
    assert [each["reason"] for each in sets.letters("--consumer=embed")] == ["parts_failed"]
    assert sets.depth(sets.config("embed").dlq_url) == 1
    assert sorted(calls(app, "embed")) == [f"chunk-{n:03}" for n in range(300)]

    (app / "mended").touch()
    sets.cli("dlq", "redrive", key, "--consumer=embed")
    published = line_once(sets, key, "publish", lambda x: x.state == "done")
    assert (published.result, sorted(calls(app, "embed")[300:])) == (sum(range(300)), bad)


def test_the_sweep_finds_nothing_unfinished(sets):
    """Under its own role, and on whatever the tests above have left."""
    assert sets.sweep()["unfinished"] == {}
