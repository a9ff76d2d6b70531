"""The worked case with `private_network`. The emulator judges policies, and routes nothing."""

import json
import subprocess
import sys

import boto3
import pytest
from botocore.exceptions import ClientError

from tests.support.stage import Stage, deployed, shell

pytestmark = pytest.mark.scale
OUTSIDE = [f"arn:aws:iam::000000000000:{each}" for each in ("user/user-*", "role/staff/on-*")]


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    app = tmp_path_factory.mktemp("app") / "private"
    assert shell("init", app, cwd=app.parent).code == 0
    config = json.loads((app / "cdk.json").read_text())
    config["context"]["stages"]["dev"] = {"private_network": True, "outside_principals": OUTSIDE}
    (app / "cdk.json").write_text(json.dumps(config))
    with deployed(app) as emulator:
        yield Stage(emulator, "private")


def as_operator_role(stage, name):
    iam = stage.client("iam")
    trust = {"Effect": "Allow", "Principal": {"AWS": "000000000000"}, "Action": "sts:AssumeRole"}
    document = json.dumps({"Version": "2012-10-17", "Statement": [trust]})
    role = iam.create_role(RoleName=name, Path="/staff/", AssumeRolePolicyDocument=document)["Role"]
    for policy in stage.policies("Operate"):
        iam.attach_role_policy(RoleName=name, PolicyArn=policy)
    keys = stage.client("sts").assume_role(RoleArn=role["Arn"], RoleSessionName="sam")
    keys = [keys["Credentials"][x] for x in ("AccessKeyId", "SecretAccessKey", "SessionToken")]
    with stage.emulator.as_aws():
        session = boto3.Session(*keys)
        return session.client("s3"), session.client("sqs")


def test_the_sample_claim_is_processed_and_only_a_named_role_reads_it(private, tmp_path):
    sample = [sys.executable, "-m", "functions.damage_assessment.sample", tmp_path / "auto-1.zip"]
    subprocess.run(sample, check=True, cwd=private.emulator.folder.parents[1])
    items = private.cli("upload", sample[-1], "--type=auto", "--wait", "--json").items
    states = {each["consumer"]: each for each in items[0]["consumers"]}
    assert [x["state"] for x in states.values()] == ["done"] * 3
    assert private.sweep()["unfinished"] == {}

    config = private.config("report")
    page = {"Bucket": config.output_bucket, "Key": states["report"]["result"]["output_key"]}
    page["VersionId"] = private.s3.head_object(**page)["VersionId"]
    payload = {"Bucket": private.bucket, "Key": items[0]["key"]}
    calls = [
        lambda s3, sqs: s3.get_object(**payload, VersionId=items[0]["version_id"])["Body"].read(),
        lambda s3, sqs: s3.get_object(**page)["Body"].read(),
        lambda s3, sqs: sqs.receive_message(QueueUrl=config.dlq_url),
    ]
    named, other = (as_operator_role(private, name) for name in ("on-call", "visitor"))
    for call in calls:
        assert call(*named)
        with pytest.raises(ClientError, match="AccessDenied"):
            call(*other)
