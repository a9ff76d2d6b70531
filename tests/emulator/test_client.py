"""`claimcheck.client.Stage` on a deployed stage, as an operator and with only one grant."""

import json
from types import SimpleNamespace

import boto3
import pytest
from botocore.exceptions import ClientError

from claimcheck import ClaimCheckError
from claimcheck.client import NoSuchClaim, RunEnded
from claimcheck.client import Stage as Client
from claimcheck.producer import Producer
from tests.support.either_stage import CONSUMERS, DEAD, EitherStage, done, told
from tests.support.projects import write
from tests.support.stage import Stage, _short_polls, deployed, eventually

pytestmark = pytest.mark.xdist_group("client")
NAME, WEB = "asked", "claims/web/"
APP = f"""
import aws_cdk as cdk
from claimcheck.cdk import ClaimCheck

app = cdk.App()
claims = ClaimCheck(cdk.Stack(app, "Asked"), "Claims", name={NAME!r})
anyone = cdk.aws_iam.AccountRootPrincipal()
claims.grant_status(cdk.aws_iam.Role(claims, "All", role_name="all", assumed_by=anyone))
for name, options in { {name: options for name, (_, options) in CONSUMERS.items()}!r}.items():
    consumer = claims.add_consumer(name, code=f"functions/{{name}}", **options)
    if name == "extract":
        consumer.grant_wake(cdk.aws_iam.Role(claims, "Waker", role_name="waker", assumed_by=anyone))
web = cdk.aws_iam.Role(claims, "Web", role_name="web", assumed_by=anyone)
claims.grant_status(web, prefix={WEB!r})
app.synth()
"""
READING = "    text = claim.open().read().decode()\n"
ASKING = """\
    if text == "ask" and not (text := claim.answer):
        from claimcheck import Later
        raise Later(3600, note=claim.token)
"""


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    app = tmp_path_factory.mktemp("asked")
    write(app, {"infra.py": APP, "cdk.json": json.dumps({"app": "python3 infra.py"})})
    for name, (source, _) in CONSUMERS.items():
        source = source.replace(READING, READING + ASKING)
        write(app / "functions" / name, {"handler.py": source, "aws-services.txt": "s3"})
    with deployed(app) as emulator:
        stage = Stage(emulator, NAME)
        for role in ("all", "web", "waker"):
            arn = stage.client("iam").get_role(RoleName=role)["Role"]["Arn"]
            keys = stage.client("sts").assume_role(RoleArn=arn, RoleSessionName="api")[
                "Credentials"
            ]
            stage.credentials[role] = {
                "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
                "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
                "AWS_SESSION_TOKEN": keys["SessionToken"],
            }
        yield stage


@pytest.fixture(scope="module")
def site(asked):
    with asked.acting_as("operator"):
        return SimpleNamespace(stage=Client(name=NAME), upload=Producer(name=NAME).upload)


class TestDeployed(EitherStage):
    @pytest.fixture(autouse=True)
    def short_polls(self):
        with _short_polls():
            yield


@pytest.fixture(scope="module")
def web(asked, site):
    """The client of a role that has only `grant_status(prefix=WEB)`."""
    for key, body in {f"{WEB}may.txt": b"1 2", f"{WEB}bad": b"bad", "claims/hr/may": b"9"}.items():
        asked.put(key, body, type=None)
    for key in (f"{WEB}may.txt", f"{WEB}bad", "claims/hr/may"):
        site.stage.wait(key)
    with asked.acting_as("web"):
        return Client(name=NAME, prefix=WEB)


def test_a_reader_gets_statuses_and_outputs_under_its_prefix(web):
    for name in ("may", "may.txt", f"{WEB}may.txt"):
        assert told(web.wait(name)) == done(2, 3)
    assert told(web.status("bad")) == DEAD  # which counts the DLQ
    with web.open("may", consumer="extract") as output:
        assert output.read() == b"[1.0, 2.0]"
    for name in ("never-sent", "claims/hr/may"):
        with pytest.raises(NoSuchClaim):
            web.status(name)


def test_the_default_grant_finds_a_claim_by_its_bare_id(asked, site):
    site.stage.wait(site.upload(b"7", id="april.txt"))
    with asked.acting_as("all"):
        stage = Client(name=NAME)
    assert told(stage.status("april")) == told(stage.wait("april.txt")) == done(1, 7)
    with stage.open("april", consumer="extract") as output:
        assert output.read() == b"[7.0]"
    with pytest.raises(NoSuchClaim):
        stage.status("never-sent")


def test_a_role_with_only_grant_wake_ends_a_functions_wait(asked, site):
    sent = site.upload(b"ask", id="asking")
    eventually(lambda: site.stage.status(sent)[0].state == "deferred")
    (row,) = asked.deployment.consumer("extract").ledger.rows_for_key(sent.key)
    with asked.acting_as("waker"):
        waker = Client(name=NAME)
    waker.wake(row.note, "3 4")
    found = site.stage.wait(sent)
    assert told(found) == done(2, 7)
    assert found[0].attempts == 1
    with pytest.raises(RunEnded):
        waker.wake(row.note, "5")
    with pytest.raises(ClaimCheckError, match=r"(?i)denied|not authorized"):
        waker.status(sent)


def test_a_readers_client_opens_no_payload_and_sends_nothing(web):
    before = web.status("bad")
    for ask in (
        lambda: web.open("may"),
        lambda: web.replay("bad", consumer="extract"),
        lambda: web.redrive("bad"),
        lambda: web.discard("bad"),
        lambda: list(web.list()),
    ):
        with pytest.raises(ClaimCheckError, match=r"(?i)denied|not authorized"):
            ask()
    assert web.status("bad") == before


def test_a_readers_own_calls_reach_nothing_else(asked, web):
    """The emulator ignores dynamodb:LeadingKeys, so other prefixes' rows are the simulator's."""
    with asked.acting_as("web"):
        s3, sqs, dynamodb = map(boto3.Session().client, ("s3", "sqs", "dynamodb"))
    config = asked.config("extract")

    def stored(bucket, prefix):
        (found,) = asked.s3.list_object_versions(Bucket=bucket, Prefix=prefix)["Versions"]
        return {"Bucket": bucket, "Key": found["Key"], "VersionId": found["VersionId"]}

    payload, output = stored(asked.bucket, f"{WEB}may"), stored(config.output_bucket, WEB)
    row = {"key": {"S": payload["Key"]}, "version_id": {"S": payload["VersionId"]}}
    for call, request in [
        (s3.get_object, payload),
        (s3.get_object, stored(config.output_bucket, "claims/hr/")),
        (s3.list_object_versions, {"Bucket": asked.bucket, "Prefix": "claims/hr/"}),
        (s3.list_object_versions, {"Bucket": config.output_bucket, "Prefix": "claims/hr/"}),
        (s3.put_object, {"Bucket": asked.bucket, "Key": f"{WEB}new"}),
        (s3.delete_object, output),
        (sqs.receive_message, {"QueueUrl": config.dlq_url}),
        (sqs.send_message, {"QueueUrl": config.queue_url, "MessageBody": "a"}),
        (dynamodb.scan, {"TableName": config.table}),
        (dynamodb.update_item, {"TableName": config.table, "Key": row}),
    ]:
        with pytest.raises(ClientError, match="AccessDenied"):
            call(**request)
