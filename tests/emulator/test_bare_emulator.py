"""The patches that need a running emulator, but no app deployed on it."""

import json
import os

import boto3
import pytest
from botocore.exceptions import ClientError

from claimcheck.stage.names import open_uploads
from tests.support.claims import zipped
from tests.support.stage import eventually

pytestmark = pytest.mark.xdist_group("bare")
LAMBDA = "lambda.amazonaws.com"


@pytest.fixture
def aws(emulator):
    with emulator.as_aws():
        yield boto3.Session().client


def deploy(aws, name, resources, **outputs):
    stacks = aws("cloudformation")
    template = {"Resources": resources, "Outputs": {k: {"Value": v} for k, v in outputs.items()}}
    stacks.create_stack(
        StackName=name, TemplateBody=json.dumps(template), Capabilities=["CAPABILITY_IAM"]
    )
    stacks.get_waiter("stack_create_complete").wait(
        StackName=name, WaiterConfig={"Delay": 0.1, "MaxAttempts": 600}
    )
    (stack,) = stacks.describe_stacks(StackName=name)["Stacks"]
    return {each["OutputKey"]: each["OutputValue"] for each in stack["Outputs"]}


def test_a_grant_on_a_secrets_ref_allows_reading_that_secret_alone(aws):
    secret = {"Type": "AWS::SecretsManager::Secret", "Properties": {"SecretString": "hush"}}
    grant = {"Effect": "Allow", "Action": "secretsmanager:Get*", "Resource": {"Ref": "Ours"}}
    trust = {"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"AWS": "*"}}
    role = {
        "Type": "AWS::IAM::Role",
        "Properties": {
            "AssumeRolePolicyDocument": {"Statement": [trust]},
            "Policies": [{"PolicyName": "read", "PolicyDocument": {"Statement": [grant]}}],
        },
    }
    made = deploy(
        aws,
        "secrets",
        {"Ours": secret, "Theirs": secret, "Role": role},
        Ours={"Ref": "Ours"},
        Theirs={"Ref": "Theirs"},
        Role={"Fn::GetAtt": ["Role", "Arn"]},
    )
    keys = aws("sts").assume_role(RoleArn=made["Role"], RoleSessionName="reader")["Credentials"]
    reader = aws(
        "secretsmanager",
        aws_access_key_id=keys["AccessKeyId"],
        aws_secret_access_key=keys["SecretAccessKey"],
        aws_session_token=keys["SessionToken"],
    )
    read = reader.get_secret_value(SecretId=made["Ours"])
    assert (read["ARN"], read["SecretString"]) == (made["Ours"], "hush")
    with pytest.raises(ClientError, match="AccessDenied"):
        reader.get_secret_value(SecretId=made["Theirs"])


def create_function(aws, name, files):
    trust = {"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"Service": LAMBDA}}
    role = aws("iam").create_role(
        RoleName=name, AssumeRolePolicyDocument=json.dumps({"Statement": [trust]})
    )
    functions = aws("lambda")
    functions.create_function(
        FunctionName=name,
        Runtime="python3.14",
        Role=role["Role"]["Arn"],
        Handler="f.f",
        Timeout=600,
        Code={"ZipFile": zipped(files)},
    )
    return functions


def call(functions, name, event=None):
    return json.load(functions.invoke(FunctionName=name, Payload=json.dumps(event))["Payload"])


HELD = """
import pathlib, time
folder = pathlib.Path({folder!r})
assert not (folder / "broken").exists(), "cannot start"

def hold():
    (folder / "held").touch()
    while not (folder / "go").exists():
        time.sleep(0.02)

if {while_starting}:
    hold()

def f(event, context):
    hold()
    return "old"
"""


@pytest.mark.parametrize("while_starting", [False, True])
@pytest.mark.parametrize("upset", ["code", "settings", "failed-start"])
def test_a_message_in_hand_is_finished_whatever_befalls_the_function(
    aws, emulator, tmp_path, upset, while_starting
):
    name, sqs = f"{upset}-{while_starting}", aws("sqs")
    source = HELD.format(folder=str(tmp_path), while_starting=while_starting)
    functions = create_function(aws, name, {"f.py": source, f"{name}.txt": ""})
    url = sqs.create_queue(QueueName=name, Attributes={"VisibilityTimeout": "3600"})["QueueUrl"]
    mapping = functions.create_event_source_mapping(
        FunctionName=name, EventSourceArn=f"arn:aws:sqs:us-east-1:000000000000:{name}"
    )
    sqs.send_message(QueueUrl=url, MessageBody="a")
    eventually((tmp_path / "held").exists)

    if upset == "code":
        new = zipped({"f.py": "f = lambda *_: 'new'"})
        functions.update_function_code(FunctionName=name, ZipFile=new)
        assert call(functions, name) == "new"
    elif upset == "settings":
        functions.update_function_configuration(FunctionName=name, Timeout=500)
    else:
        (tmp_path / "broken").touch()
        assert "cannot start" in call(functions, name)["errorMessage"]
    (tmp_path / "go").touch()

    def result():
        last = functions.get_event_source_mapping(UUID=mapping["UUID"])["LastProcessingResult"]
        return last.startswith(("OK", "FAILED")) and last

    assert eventually(result) == "OK - 1 records"
    counts = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
    assert counts["ApproximateNumberOfMessagesNotVisible"] == "0"
    functions.delete_function(FunctionName=name)
    eventually(lambda: not any(f"{name}.txt" in files for *_, files in os.walk(emulator.folder)))


def test_a_function_imports_its_bundle_then_the_sdk_and_nothing_else_of_the_host(aws):
    source = "import importlib\nf = lambda name, _: importlib.import_module(name).__version__"
    functions = create_function(aws, "imports", {"f.py": source, "jmespath.py": "__version__ = 0"})
    assert call(functions, "imports", "boto3") == boto3.__version__
    assert call(functions, "imports", "jmespath") == 0
    for name in ("pytest", "claimcheck", "on_the_hosts_path"):
        assert call(functions, "imports", name)["errorMessage"] == f"No module named {name!r}"


def test_uploads_can_be_listed_under_a_prefix_with_a_control_character(aws):
    s3 = aws("s3")
    s3.create_bucket(Bucket="control")
    upload = s3.create_multipart_upload(Bucket="control", Key="a +%41")["UploadId"]
    assert list(open_uploads(s3, "control", "a\x01")) == []
    assert list(open_uploads(s3, "control", "a ")) == [("a +%41", upload)]
