"""Stages that the released code deployed, from apps that it wrote, updated by today's code."""

import json
import os
import re
import shutil
import subprocess
import sys

import boto3
import pytest

from claimcheck.messages import Store
from claimcheck.producer import Producer
from tests.emulator.conftest import PROBE
from tests.support import released
from tests.support.claims import zipped
from tests.support.stage import Stage, deployed, eventually, local_up, shell

pytestmark = pytest.mark.scale
ASSESSOR, NAME, KMS = "damage-assessment", "our-claims", ("-c", "kms=true")
SEND_WITH_THE_OLD_LIBRARY = """
import sys
from claimcheck.messages import Store
from claimcheck.producer import Producer
print(Producer(name="our-claims").prepare(b"a\\nb\\n", type="invoice", id="ticket.txt"))
print(Store(sys.argv[1], max_message_bytes=0).check_in(b"carried", type="invoice").body)
"""


class Release:
    """A released commit's library, and an app that its `new` or `init` wrote."""

    def __init__(self, commit, folder, command, *options):
        library = released.checkout(commit, folder / "old")
        self.path, self.app = {"PYTHONPATH": str(library)}, folder / "Our Claims"
        self.env = os.environ | self.path
        where = self.python("import claimcheck; print(claimcheck.__file__)", env=os.environ)
        assert where.startswith(str(library))
        assert shell(command, self.app, *options, cwd=folder, env=self.env).code == 0

    def python(self, code, *arguments, env):
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.check_output(command, cwd=self.app.parent, env=env | self.path, text=True)

    def add_probe(self):
        """To the worked case: a consumer that fails on request."""
        (folder := self.app / "functions" / "probe").mkdir()
        (folder / "handler.py").write_text(PROBE)
        source, start = (self.app / "app.py").read_text(), "    return [\n"
        assert source.count(start) == 1
        line = "        Consumer('probe', prefix='probe/'),\n"
        (self.app / "app.py").write_text(source.replace(start, start + line))

    def commands(self, emulator):
        return lambda *words: shell(*words, cwd=self.app, env=emulator.environment | self.path)


def todays(stage):
    return lambda *words: stage.cli(*words, expect=None)


def shown(cli, claims, consumers):
    """The rows of these claims, and every letter."""
    rows = [
        {name: row[name] for name in ("consumer", "state", "reason", "attempts", "result")}
        for claim in claims
        for row in cli("status", claim, "--json").items
        if row["consumer"] in consumers
    ]
    return rows, [(x["key"], x["reason"], x["detail"]) for x in cli("dlq", "list", "--json").items]


def fill_the_worked_case(emulator, cli, consumers):
    """A claim that is done, one that is dead, and one whose check waits in the archive's queue."""
    with emulator.as_aws():
        s3 = boto3.Session().client("s3")
    (bucket,) = [x["Name"] for x in s3.list_buckets()["Buckets"] if "payloads" in x["Name"]]

    def send(claim, type, **wanted):
        key, tag = f"claims/{claim}.zip", f"claim-type={type}"
        s3.put_object(Bucket=bucket, Key=key, Body=zipped(), Tagging=tag)

        def states():
            return {x["consumer"]: x["state"] for x in cli("status", claim, "--json").items}

        eventually(lambda: wanted.items() <= states().items())

    send("good", "auto", **dict.fromkeys(consumers, "done"))
    send("typo", "atuo", **{ASSESSOR: "dead", "archive": "done"})
    assert cli("pause", "archive").code == 0
    send("queued", "home", **{ASSESSOR: "skipped", "archive": "pending"})


def worked_case(cli, consumers, folder):
    outputs = {}
    for name in consumers:
        assert cli("get", "good", "--consumer", name, "-o", folder / "output").code == 0
        outputs[name] = (folder / "output").read_bytes()
    rows, letters = shown(cli, ["good", "typo"], consumers)
    usable = json.loads(outputs[ASSESSOR])["usable_photos"]
    assert (len(rows), len(letters), usable) == (2 * len(consumers), 1, 3)
    return rows, letters, outputs


def finish_the_worked_case(stage):
    """What was left waiting or dead goes on, and so does a new claim."""
    assert stage.sweep()["unfinished"]["archive"] == 1
    stage.cli("resume", "archive")
    assert stage.settled("queued", "archive")[0].state == "done"
    stage.cli("tag", "typo", "--type=auto")
    stage.put("claims/second.zip", zipped(), "auto")
    for claim in ("typo", "second"):
        for consumer in (ASSESSOR, "archive", "report"):
            assert stage.settled(claim, consumer)[0].state == "done"
    assert stage.letters() == []


def leave_one_retrying(stage, cli):
    stage.put("probe/flaky", b"raise")
    stage.settled("probe/flaky", "archive")
    stage.settled("probe/flaky", "probe", ["retrying"])
    assert cli("pause", "probe").code == 0


def stores(stage):
    """Each bucket and table, with the time when it was made."""
    tables = stage.client("dynamodb")
    found = {x["Name"]: x["CreationDate"] for x in stage.s3.list_buckets()["Buckets"]}
    for name in tables.list_tables()["TableNames"]:
        found[name] = tables.describe_table(TableName=name)["Table"]["CreationDateTime"]
    return found


def work_on(stage, key, consumers):
    """What running a handler again would change."""
    found = []
    for name in consumers:
        row, bucket = stage.row(name, key), stage.config(name).output_bucket
        outputs = stage.s3.list_object_versions(Bucket=bucket, Prefix=key)["Versions"]
        found.append((row.state, row.commits, row.recorded_by, [x["VersionId"] for x in outputs]))
    return found


def assert_kept_and_listed(stage, unfinished):
    assert stage.sweep() == {"unfinished": {"archive": 1, "probe": 1}}
    for consumer, key in unfinished:
        row = stage.row(consumer, key)
        assert (bool(row.reason), row.expires_at) == (True, None), row
        table = stage.client("dynamodb").describe_table(TableName=stage.config(consumer).table)
        assert len(table["Table"]["GlobalSecondaryIndexes"]) == 1
    for states in (["dead"], ["dead", "retrying"], ["dead", "retrying", "pending"]):
        listed = stage.cli("list", f"--state={','.join(states)}", "--json").items
        wanted = {where: state for where, state in unfinished.items() if state in states}
        assert {(x["consumer"], x["key"]): x["state"] for x in listed} == wanted


def test_a_stage_of_0_1_keeps_everything_when_its_app_is_replaced_by_todays(tmp_path):
    old, consumers = Release(released.V0_1, tmp_path, "init"), (ASSESSOR, "archive")
    with deployed(old.app, *KMS, env=old.env) as emulator:
        fill_the_worked_case(emulator, old.commands(emulator), consumers)
        before = worked_case(old.commands(emulator), consumers, tmp_path)

        assert shell("init", "today", f"--name={NAME}", cwd=tmp_path).code == 0
        for part in ("stacks", "functions", "app.py"):
            shutil.move(old.app / part, tmp_path / part)
            shutil.move(tmp_path / "today" / part, old.app / part)
        local_up(old.app, *KMS)
        stage = Stage(emulator, NAME)
        assert worked_case(todays(stage), consumers, tmp_path) == before
        stage.cli("reconcile", "--older-than=0", "--consumer=report", "--fix")
        assert stage.settled("good", "report")[0].state == "done"  # on a row of format 1
        finish_the_worked_case(stage)

        wrong = shell("local", "up", "-c", "retention_days=soon", cwd=old.app)
        assert (wrong.code, "retention_days is 'soon'" in wrong.err) == (1, True)
        assert "Traceback" not in wrong.err


def test_an_app_from_the_init_of_0_2_updates_its_stage_after_one_renaming(tmp_path):
    old, consumers = Release(released.V0_2, tmp_path, "init"), (ASSESSOR, "archive", "report")
    old.add_probe()
    unfinished = {
        (ASSESSOR, "claims/typo.zip"): "dead",
        ("probe", "probe/flaky"): "retrying",
        ("archive", "claims/queued.zip"): "pending",
    }
    with deployed(old.app, *KMS, env=old.env) as emulator:
        stage = Stage(emulator, NAME)
        leave_one_retrying(stage, old.commands(emulator))
        fill_the_worked_case(emulator, old.commands(emulator), consumers)
        before = worked_case(old.commands(emulator), consumers, tmp_path)
        assert worked_case(todays(stage), consumers, tmp_path) == before
        dead, retrying, queued = (stage.row(*each) for each in unfinished)
        assert (bool(dead.expires_at), bool(retrying.expires_at), queued) == (True, True, None)
        stored, finished = stores(stage), work_on(stage, "claims/good.zip", consumers)

        # The changelog's step: this app's own property has the name of an option.
        own = old.app / "stacks" / "consumers_stack.py"
        own.write_text(re.sub(r"(def |each\.)folder\b", r"\1code_folder", own.read_text()))
        local_up(old.app, *KMS)
        stage = Stage(emulator, NAME)
        assert stores(stage) == stored
        assert_kept_and_listed(stage, unfinished)
        assert worked_case(todays(stage), consumers, tmp_path) == before
        finish_the_worked_case(stage)
        assert work_on(stage, "claims/good.zip", consumers) == finished

        (tmp_path / "big.zip").write_bytes(bytes(9 * 2**20))  # in parts, under the key
        upload = ["upload", "big.zip", "--type=travel", f"--name={NAME}"]
        sent = shell(*upload, cwd=tmp_path, env=stage.environment("producer") | old.path)
        assert sent.code == 0, sent.err
        assert stage.settled("big", "archive")[0].state == "done"


def test_an_app_from_the_new_of_0_2_updates_its_stage_and_runs_unchanged(tmp_path):
    old = Release(released.V0_2, tmp_path, "new", "--types=invoice")
    with deployed(old.app, env=old.env) as emulator:
        stage, bodies = Stage(emulator, NAME), {"good.txt": b"a\n", "empty.txt": b""}
        for claim, body in bodies.items():
            stage.put(f"claims/{claim}", body, "invoice")
            stage.settled(claim, "count")
        before = shown(old.commands(emulator), bodies, ["count"])
        assert ([x["state"] for x in before[0]], len(before[1])) == (["done", "dead"], 1)
        sent = old.python(SEND_WITH_THE_OLD_LIBRARY, stage.bucket, env=emulator.environment)
        ticket, message = sent.splitlines()

        local_up(old.app)
        stage = Stage(emulator, NAME)
        assert shown(todays(stage), bodies, ["count"]) == before
        with emulator.as_aws():
            Producer(name=NAME).commit(ticket)
            with Store(stage.bucket).redeem(message) as payload:
                assert payload.read() == b"carried"
        assert stage.settled("ticket.txt", "count")[0].result == {"lines": 2, "bytes": 4}
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=old.app, check=True)
