"""The manual's examples that need no deployed stage, taken from their pages."""

import base64
import hashlib
import json
import os
import shlex
import subprocess
import sys
import zipfile
from email.header import decode_header, make_header
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from claimcheck import Reject
from claimcheck.messages import Store
from tests.library.test_failures import raising
from tests.support.chain import Chain
from tests.support.docs import ROOT, block, commands, write_block
from tests.support.fast_moto import shared_session

MARCH = b"item,amount\nbolts,2.5\n"
UNKNOWN = ("…", "<base64>")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("march.csv").write_bytes(MARCH)


@pytest.fixture
def billing(rig):
    """The rig's bucket, under the name that the manual's programs look up too."""
    storage = {"bucket": "payloads", "types": ["invoice"]}
    rig.publish(**storage)
    shared_session().client("ssm").put_parameter(
        Name="/claimcheck/billing/prod/storage", Value=json.dumps(storage), Type="String"
    )
    return rig


def in_a_shell(script, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | variables
    return subprocess.check_output(["sh", "-ec", script], env=environment, text=True)


def filled(shown, real):
    """What the manual shows, with the real value wherever it gives a placeholder."""
    if isinstance(shown, dict):
        return {name: filled(value, real[name]) for name, value in shown.items()}
    return real if shown in UNKNOWN else shown


def versions(rig, bucket="payloads"):
    return [x["Key"] for x in rig.s3.list_object_versions(Bucket=bucket).get("Versions", [])]


def labels(rig, key):
    tags = rig.s3.get_object_tagging(Bucket="payloads", Key=key)["TagSet"]
    return {each["Key"]: each["Value"] for each in tags}


def assert_valet_keys(rig, fields, url):
    conditions = json.loads(base64.b64decode(fields["policy"]))["conditions"]
    assert {"key": "claims/march.csv"} in conditions
    assert [x[2] for x in conditions if "content-length-range" in x] == [50_000_000]
    version = rig.s3.head_object(Bucket="payloads", Key="claims/march.csv")["VersionId"]
    assert urlsplit(url).path.endswith("/claims/march.csv")
    assert parse_qs(urlsplit(url).query)["versionId"] == [version]


def test_uploading_and_sharing_with_the_command(billing):
    Path("scans").mkdir()
    for name in ("april.csv", "scans/1.txt"):
        Path(name).write_text(name)
    for line in commands(block("docs/reference/uploads.md", "claimcheck upload march.csv")):
        billing.cli(*line)
    assert sorted(versions(billing)) == [
        *("claims/7f3a.zip", "claims/april.csv", "claims/march.csv", "claims/march.csv")
    ]
    assert labels(billing, "claims/march.csv") == {"claim-type": "invoice", "team": "billing"}
    sender = billing.s3.head_object(Bucket="payloads", Key="claims/march.csv")["Metadata"]["sender"]
    assert str(make_header(decode_header(sender))) == "Zoë"

    lines = commands(block("docs/reference/uploads.md", "claimcheck upload-url"))
    curl, url = (billing.cli(*line).out.strip() for line in lines)
    program, *words = shlex.split(curl)
    fields = dict(each.split("=", 1) for each in words if "=" in each)
    assert (program, fields["file"]) == ("curl", '@"./march.csv"')
    assert_valet_keys(billing, fields, url)


def test_uploading_and_sharing_from_python(billing, capsys):
    exec(block("docs/recipes/upload-from-python.md", "from claimcheck.producer"), names := {})
    key, _, *rest = capsys.readouterr().out.split()
    assert (key, rest) == ("claims/march.csv", ["22", hashlib.sha256(MARCH).hexdigest(), "True"])
    assert labels(billing, key) == {"claim-type": "invoice", "team": "billing"}
    exec(block("docs/recipes/upload-from-python.md", "form = "), names)
    assert_valet_keys(billing, names["form"].fields, names["url"])


@pytest.mark.slow
def test_a_handler_runs_on_standard_input(tmp_path):
    write_block("docs/tutorial.md", "functions/word_count/handler.py", tmp_path)
    assert '"words": 3' in in_a_shell(
        block("docs/recipes/edit-a-handler-live.md", 'echo "one two three"')
    )


@pytest.mark.slow
def test_the_sample_form_is_assessed_from_the_command_line():
    with zipfile.ZipFile("claim.zip", "w") as archive:
        archive.writestr("claim.json", block("functions/README.md", '{ "claimId"'))
    printed = in_a_shell(block("functions/README.md", "python -m"), PYTHONPATH=str(ROOT))
    document = json.loads(printed)
    assert list(document["form"].values()) == ["7f3a", "auto", "2025-03-14", "Rear-ended."]
    assert [each["code"] for each in document["findings"]] == ["too_few_photos"]


def test_check_in_writes_the_two_bodies(rig):
    store = Store("my-bucket", prefix="payloads/")
    rig.s3.create_bucket(Bucket="my-bucket")
    rig.s3.put_bucket_versioning(Bucket="my-bucket", VersioningConfiguration={"Status": "Enabled"})
    for shown in map(json.loads, block("docs/reference/messages.md", '{"claimId"').splitlines()):
        payload = bytes(shown["payload"]["size"])
        body = json.loads(store.check_in(payload, type="auto", id=shown["claimId"]).body)
        assert body == filled(shown, body)


def test_a_consumer_announces_the_event(rig):
    chain = Chain(rig, read=[])
    rig.configure(app="billing", stage="prod")
    rig.deliver(chain.handlers["read"], rig.put(b"123456789"))
    (event,) = chain.events
    del event["time"]  # which EventBridge adds
    assert event == filled(
        json.loads(block("docs/recipes/tell-another-system.md", '{"source"')), event
    )


def test_a_later_step_is_given_the_earlier_claims(rig):
    chain = Chain(rig, assess=[], report=["assess"])
    chain.upload()
    chain.unread.clear()  # it was announced before the step existed
    (line,) = commands(block("functions/README.md", "claimcheck reconcile"))
    rig.cli(*line)
    chain.flow()
    assert (chain.statuses()["report"]["state"], chain.runs) == ("done", {"assess": 1, "report": 1})


def test_a_dry_redrive_and_a_discard(rig):
    chain = Chain(rig, **{"archive": [], "damage-assessment": []})
    event = rig.put(key="claims/7f3a.zip")
    chain.deliver("damage-assessment", event, raising(Reject("no photos")))
    chain.use("archive")
    rig.configure(max_attempts=1)
    rig.deliver(raising(OSError()), event)
    redrive, discard = commands(block("docs/recipes/answer-an-alarm.md", "claimcheck dlq redrive"))
    assert "claims/7f3a.zip" in rig.cli(*redrive).out
    rig.cli(*discard, stdin="y\n")
    states = {
        x["consumer"]: x["state"] for x in rig.cli("status", "7f3a", "--json", expect=1).items
    }
    assert states == {"archive": "dead", "damage-assessment": "discarded"}
    assert rig.reasons() == ["retries_exhausted"]


def test_erasing_after_a_dry_run(rig):
    Chain(rig, read=[]).upload(key="claims/7f3a.zip")
    look, (*erase, redirect, _) = commands(
        block("docs/recipes/erase-a-claim.md", "claimcheck erase")
    )
    assert "claims/7f3a.zip" in rig.cli(*look).out
    assert (versions(rig), redirect) == (["claims/7f3a.zip"], ">")
    receipt = rig.cli(*erase).json
    assert {each["kind"] for each in receipt["deleted"]} == {"payload", "output", "row"}
    assert versions(rig) + versions(rig, "outputs-read") == []
