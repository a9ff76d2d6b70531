"""The programs of docs/recipes/go-to-production.md, which deploy with no CDK CLI or bootstrap."""

import os
import subprocess
import sys
from pathlib import Path

import boto3
import pytest

from claimcheck.local.emulator import Emulator
from claimcheck.local.environment import BUNDLE_FOR_EMULATOR
from tests.support.docs import block, write_block
from tests.support.stage import shell

pytestmark = pytest.mark.scale


@pytest.fixture
def app(tmp_path):
    folder = tmp_path / "billing"
    assert shell("new", folder, cwd=tmp_path).code == 0
    (folder / "functions/count/aws-services.txt").write_text("s3")  # unpacks faster
    source = block("docs/recipes/go-to-production.md", "app.py")
    usual = 'stack = Stack(app, f"billing-{stage}")\n'
    assert source.count(usual) == 1
    plain = block("docs/recipes/go-to-production.md", "In app.py")
    (folder / "app.py").write_text(source.replace(usual, plain))
    write_block("docs/recipes/go-to-production.md", "deploy.py", folder)
    return folder


@pytest.fixture
def empty_account(tmp_path):
    emulator = Emulator.start(tmp_path / "emulator", tied=True)
    yield emulator
    emulator.stop()


def test_a_template_deployed_through_cloudformation_processes_a_claim(app, empty_account):
    with empty_account.as_aws():
        session = boto3.Session()
        s3, cloudformation = session.client("s3"), session.client("cloudformation")
    s3.create_bucket(Bucket="our-assets")
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    env = empty_account.environment | BUNDLE_FOR_EMULATOR
    env |= {"PATH": path, "ASSET_BUCKET": "our-assets"}

    def run(lines):
        done = subprocess.run(lines, shell=True, cwd=app, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    run(block("docs/recipes/go-to-production.md", "Synthesize, deploy and try it"))
    (status,) = shell("status", "hello", "--stage", "prod", "--json", cwd=app, env=env).items
    assert (status["state"], status["result"]) == ("done", {"lines": 1, "bytes": 9})
    assert "cdk-bootstrap" not in (app / "cdk.out/billing-prod.template.json").read_text()

    run("python deploy.py billing-prod")  # a pipeline runs it again, with nothing changed
    (stack,) = cloudformation.describe_stacks()["Stacks"]
    assert stack["StackName"] == "billing-prod"
    assert stack["StackStatus"] in ("CREATE_COMPLETE", "UPDATE_COMPLETE")
