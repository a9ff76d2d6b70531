"""Today's templates against the released ones: nothing that holds data is replaced."""

import json
import runpy
from functools import partial

import pytest

from tests.stacks.conftest import ALL_ON
from tests.support import released
from tests.support.stage import invoke

KEPT = ["S3::Bucket", "SQS::Queue", "DynamoDB::Table", "KMS::Key", "Logs::LogGroup", "SNS::Topic"]
# A change to any other property of these may replace the resource, or its policy's attachments.
IN_PLACE = {"KeyPolicy", "PolicyDocument"}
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


def assert_kept(folder, fixture):
    """The fixture is what `lasting` gave for the released code's templates."""
    today = lasting(folder)
    for name, old in released.stored(fixture).items():
        old["outputs"] = {
            id: export
            for id, export in old["outputs"].items()
            if export or not id.startswith(RETIRED)
        }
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
