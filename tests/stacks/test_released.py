"""Today's templates against the released ones: nothing that holds data is replaced."""

import json
import re
import runpy
from functools import partial
from itertools import product

import pytest

from tests.stacks.conftest import ALL_ON, Template
from tests.support import released
from tests.support.stage import invoke

KEPT = ["S3::Bucket", "SQS::Queue", "DynamoDB::Table", "KMS::Key", "Logs::LogGroup", "SNS::Topic"]
# A change to any other property of these may replace the resource, or its policy's attachments.
IN_PLACE = {"KeyPolicy", "PolicyDocument"}
REASON = {"AttributeName": "reason", "AttributeType": "S"}
# Only the commands of 0.1 read these outputs, and no stack imports them.
RETIRED = ("ClaimTypes", "NoncurrentDays", "KeepExtension", "Sweep", "ConsumerConfig")


def lasting(folder):
    found = {}
    for path in sorted(folder.glob("*.template.json")):
        template = json.loads(path.read_text())
        found[path.name] = {
            "outputs": {name: x.get("Export") for name, x in template["Outputs"].items()},
            "resources": {
                id: {k: v for k, v in each.get("Properties", {}).items() if k not in IN_PLACE}
                for id, each in template["Resources"].items()
                if each["Type"].removeprefix("AWS::") in [*KEPT, "IAM::ManagedPolicy"]
            },
        }
    return found


def noncurrent(bucket):
    return bucket["LifecycleConfiguration"]["Rules"][1]["NoncurrentVersionExpiration"]


def assert_kept(folder, fixture):
    """The fixture is what `lasting` gave for the released code's templates. CloudFormation adds
    an index to a ledger, and changes a lifecycle rule, in place."""
    today = lasting(folder)
    for name, old in released.stored(fixture).items():
        old["outputs"] = {
            id: export
            for id, export in old["outputs"].items()
            if export or not id.startswith(RETIRED)
        }
        for id, was in old["resources"].items():
            now = today[name]["resources"].get(id, {})
            if "Ledger" in id:
                del now["GlobalSecondaryIndexes"]
                now["AttributeDefinitions"].remove(REASON)
            elif "Payloads" in id:
                assert noncurrent(now).pop("NoncurrentDays") > noncurrent(was).pop("NoncurrentDays")
        for part in ("outputs", "resources"):
            assert old[part]
            assert {id: today[name][part].get(id, "gone") for id in old[part]} == old[part]


@pytest.mark.parametrize("fixture", ["templates.json", "679f82a/init_templates.json"])
def test_every_released_resource_of_the_worked_case_keeps_its_id_and_properties(synth, fixture):
    assert_kept(synth(**ALL_ON).folder, fixture)


@pytest.mark.usefixtures("synth")  # loading the CDK once is enough
def test_every_released_resource_of_a_new_app_keeps_its_id_and_properties(tmp_path, monkeypatch):
    import aws_cdk as cdk

    assert invoke("new", tmp_path / "billing", "--types=invoice").code == 0
    monkeypatch.chdir(tmp_path / "billing")
    out = tmp_path / "out"
    monkeypatch.setattr(cdk, "App", partial(cdk.App, outdir=str(out), context={"name": "billing"}))
    runpy.run_path("app.py")
    assert_kept(out, "679f82a/new_templates.json")


@pytest.mark.usefixtures("synth")  # loading the CDK once is enough
def test_no_released_settings_delete_a_payload_sooner_than_they_did(tmp_path):
    """The corners of what 679f82a accepted. Its rule deleted a noncurrent version after
    `noncurrent_days`, or else after one day more than a queue and a DLQ keep a check."""
    import aws_cdk as cdk

    from claimcheck.cdk import StageSettings, Storage

    app, cases = cdk.App(outdir=str(tmp_path)), []
    for retention, (queue, dlq) in product((1, 3650), ((4, 5), (4, 14), (13, 14))):
        for given in (None, 1 + queue + dlq, 3650):
            days = given or 1 + queue + dlq
            settings = StageSettings(
                name=f"case-{len(cases)}",
                retention_days=retention,
                queue_retention_days=queue,
                dlq_retention_days=dlq,
                noncurrent_days=given,
                ledger_ttl_days=retention + days + 3,  # the least that it took
                access_logs=False,
            )
            Storage(stack := cdk.Stack(app, settings.name), "Storage", settings)
            cases.append((stack, retention, days))
    app.synth()
    for stack, retention, days in cases:
        template = Template(tmp_path / stack.template_file)
        bucket = template["StoragePayloads"]
        assert bucket["LifecycleConfiguration"]["Rules"][0]["ExpirationInDays"] == retention
        assert noncurrent(bucket) == {"NoncurrentDays": days + 365}
        # The sweep deletes a finished payload by this number.
        (parameter,) = template.of_type("SSM::Parameter").values()
        assert re.findall(r'noncurrent_days\\":(\d+)', json.dumps(parameter)) == [str(days)]
