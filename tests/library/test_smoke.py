"""`smoke`, and what it and `info` say of an existing bucket."""

import functools
import io
import json
import shlex
import ssl
from contextlib import redirect_stdout
from datetime import datetime

import pytest
import trustme
from botocore.client import BaseClient

from claimcheck import Reject, consumer
from claimcheck.ops import smoke
from claimcheck.ops.overview import bucket_problems
from claimcheck.producer import UploadForm
from claimcheck.stage.deployment import Deployment, new_session
from claimcheck.stage.status import wait_for
from tests.support.object_server import ObjectServer
from tests.support.rig import aws_error, s3_event


@pytest.fixture
def consuming(rig, monkeypatch):
    """Stands for EventBridge and Lambda: delivers each version that smoke waits for."""

    @consumer
    def only_csv(claim):
        if not claim.open().read().startswith(b"day,"):
            raise Reject("not a CSV")

    @functools.cache  # once for each version
    def deliver(key, version):
        size = rig.s3.head_object(Bucket="payloads", Key=key)["ContentLength"]
        with redirect_stdout(io.StringIO()):  # its log is no part of the command's output
            rig.deliver(only_csv, s3_event("payloads", key, version, size))

    def deliver_then_wait(deployment, identities, seconds):
        for identity in identities:
            deliver(*identity)
        return wait_for(deployment, identities, 0)

    def post(s3, form, body):
        rig.put(body, form.fields["key"], "claim-type=auto" if "tagging" in form.fields else None)
        return 204

    monkeypatch.setattr(smoke, "wait_for", deliver_then_wait)
    monkeypatch.setattr(smoke, "_post", post)
    rig.configure(versions="unordered")  # smoke's burst for an ordered consumer has its own test
    rig.publish()
    return only_csv


def test_a_rejected_made_up_payload_passes_and_leaves_only_other_letters(rig, consuming):
    rig.deliver(consuming, rig.put(key="claims/real.pdf"))
    points = rig.cli("smoke", "--json").items
    assert len(points) == 3
    assert all("--payload" in point["detail"] and point["passed"] for point in points)
    [letter] = rig.letters()
    assert "claims/real.pdf" in letter["body"]


def test_the_post_trusts_the_authority_that_the_profile_names(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "config").write_text(f"[default]\nca_bundle = {tmp_path / 'ca.pem'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    server = ObjectServer()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = server.url.replace("http:", "https:")
    with server:
        assert smoke._post(server.client(), UploadForm(f"{server.url}/bucket", {}), b"1") == 200


def test_a_given_payload_keeps_its_extension(rig, account, consuming, tmp_path):
    (tmp_path / "march.csv").write_text("day,total\n")
    stored = []
    account.s3.on_put = stored.append
    points = rig.cli("smoke", "--payload", tmp_path / "march.csv", "--json").items
    assert [point["detail"] for point in points] == ["reader: done"] * 3
    assert {each.key[-4:] for each in stored} == {".csv"}


def test_a_rejected_given_payload_fails(rig, consuming, tmp_path):
    (tmp_path / "a.pdf").write_text("%PDF")
    assert "not a CSV" in rig.cli("smoke", "--payload", tmp_path / "a.pdf", expect=1).out
    assert rig.letters() == []


def test_a_missing_or_empty_payload_is_refused(rig, consuming, tmp_path):
    assert "no file" in rig.cli("smoke", "--payload", tmp_path / "a", expect=2).err
    (tmp_path / "a").touch()
    assert "empty" in rig.cli("smoke", "--payload", tmp_path / "a", expect=2).err


def test_a_stage_with_no_types_is_tested_with_untagged_claims(rig, consuming):
    rig.configure(known_types=[], types=None)
    rig.publish()
    assert [point["passed"] for point in rig.cli("smoke", "--json").items] == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("deployed", "rounds", "said"),
    [("ordered", 99, "done"), ("ordered", 16, "pending"), ("unordered", 99, "out of order")],
)
def test_quick_versions_must_run_in_order_and_each_wake_the_next(
    rig, account, consuming, monkeypatch, deployed, rounds, said
):
    """Lambda drops a function's own message after `rounds`. The events come newest first."""
    rig.configure(versions="ordered")
    rig.publish()
    rig.configure(versions=deployed)
    events, handler = [], consumer(lambda claim: None)
    account.s3.on_put = lambda x: events.append(
        s3_event(x.bucket, x.key, x.version_id, len(x.body))
    )

    def deliver(event):
        rig.ahead += 1
        with redirect_stdout(io.StringIO()):
            assert rig.deliver(handler, event)

    def deliver_then_wait(deployment, identities, seconds):
        limit = 99 if events else rounds  # S3's own events start new chains
        while events:
            deliver(events.pop())
        for count, message in enumerate(iter(rig.take, None)):
            if count < limit:
                deliver(message["Body"])
        return wait_for(deployment, identities, 0)

    monkeypatch.setattr(smoke, "wait_for", deliver_then_wait)
    *others, point = rig.cli("smoke", "--json", expect=int(said != "done")).items
    assert [each["passed"] for each in others] == [True] * 3
    assert point["point"] == "20 quick versions of one key all run, in order"
    assert (point["passed"], said in point["detail"]) == (said == "done", True)


@pytest.fixture
def existing(rig, monkeypatch):
    """An existing bucket that is set up well. Returns its answers, for a test to change."""
    rig.publish(noncurrent_days=None)
    days = {rig.config.queue_url: 4, rig.config.dlq_url: 14}
    answers = {
        "GetBucketNotificationConfiguration": {"EventBridgeConfiguration": {}},
        "GetBucketLifecycleConfiguration": aws_error("NoSuchLifecycleConfiguration"),
        "GetEventSourceMapping": {"State": "Enabled"},
    }
    real = BaseClient._make_api_call

    def call(client, operation, parameters):
        if parameters.get("AttributeNames") == ["MessageRetentionPeriod"]:
            seconds = days[parameters["QueueUrl"]] * 86_400
            return {"Attributes": {"MessageRetentionPeriod": str(seconds)}}
        if isinstance(answer := answers.get(operation), Exception):
            raise answer
        return real(client, operation, parameters) if answer is None else answer

    monkeypatch.setattr(BaseClient, "_make_api_call", call)
    return answers


def problems():
    return bucket_problems(Deployment("app", "test", new_session()))


def test_a_bucket_that_is_set_up_has_no_problems(rig, existing):
    assert rig.cli("info", "--json").json["bucket_problems"] == []


def test_the_stages_own_bucket_is_not_read(rig, existing):
    existing["GetBucketVersioning"] = aws_error("InternalError")
    rig.publish()
    assert problems() == []


def test_info_and_smoke_say_what_to_change_and_smoke_uploads_nothing(rig, existing):
    rig.s3.put_bucket_versioning(Bucket="payloads", VersioningConfiguration={"Status": "Suspended"})
    others = {"QueueConfigurations": [{"Id": "it's", "QueueArn": "arn", "Events": ["s3:*"]}]}
    existing["GetBucketNotificationConfiguration"] = others | {"ResponseMetadata": {}}
    found = rig.cli("info", "--json").json["bucket_problems"]
    assert [each["setting"] for each in found] == ["versioning", "notifications"]
    for out in (rig.cli("info").out, rig.cli("smoke", expect=1).out):
        assert "--versioning-configuration Status=Enabled" in out
        assert "replaces all" in out
        [command] = [line for line in out.splitlines() if "--notification-configuration" in line]
        assert json.loads(shlex.split(command)[-1]) == others | {"EventBridgeConfiguration": {}}
    assert "Versions" not in rig.s3.list_object_versions(Bucket="payloads")


SOON = {"NoncurrentVersionExpiration": {"NoncurrentDays": 18}}


@pytest.mark.parametrize(
    ("rule", "fix"),
    [
        (SOON, "NoncurrentDays to 19"),
        (SOON | {"Filter": {"And": {"Prefix": "claims/web/"}}}, "NoncurrentDays to 19"),
        ({"Transitions": [{"Days": 0, "StorageClass": "GLACIER"}]}, "Transitions.Days to 19"),
        ({"Transitions": [{"Days": 0, "StorageClass": "GLACIER_IR"}]}, None),
        ({"NoncurrentVersionExpiration": {"NoncurrentDays": 19}, "Expiration": {"Days": 1}}, None),
        (SOON | {"Status": "Disabled"}, None),
        (SOON | {"Filter": {"Prefix": "logs/"}}, None),
    ],
)
def test_a_lifecycle_rule_is_a_problem_if_a_check_could_outlive_its_payload(
    rig, existing, rule, fix
):
    rig.configure(prefix="claims/")
    rig.publish(noncurrent_days=None)
    existing["GetBucketLifecycleConfiguration"] = {"Rules": [{"Status": "Enabled"} | rule]}
    assert [fix in each.fix for each in problems()] == ([True] if fix else [])


def test_a_setting_that_cannot_be_read_names_the_permission(existing):
    existing["GetBucketLifecycleConfiguration"] = aws_error("AccessDenied")
    [problem] = problems()
    assert "s3:GetLifecycleConfiguration" in problem.fix
    assert not problem.stops_delivery


@pytest.mark.parametrize(
    ("rule", "says"),
    [
        ({"Expiration": {"Days": 400}}, "'tidy' can expire keys after 400 days"),
        ({"Expiration": {"Date": datetime(2030, 1, 1)}}, "'tidy' can expire keys from 2030-01-01"),
        ({"Expiration": {"Days": 400}, "Filter": {"Prefix": "logs/"}}, None),
        ({"Expiration": {"Days": 400}, "Status": "Disabled"}, None),
        ({"Expiration": {"ExpiredObjectDeleteMarker": True}}, None),
    ],
)
def test_a_rule_that_expires_a_mirrors_keys_is_named(rig, existing, rule, says):
    rig.configure(prefix="claims/", versions="mirror")
    rig.publish(noncurrent_days=None)
    rules = [{"ID": "tidy", "Status": "Enabled"} | rule]
    existing["GetBucketLifecycleConfiguration"] = {"Rules": rules}
    assert [says in each.problem for each in problems()] == ([True] if says else [])


@pytest.mark.parametrize(
    ("storage", "says"),
    [
        ({"retention_days": 30}, "30 days after an upload"),
        ({"retention_days": None}, "none for a current version"),
        ({"retention_days": None, "noncurrent_days": None}, "by the bucket's own lifecycle rules"),
    ],
)
def test_info_says_when_a_payload_expires(rig, existing, storage, says):
    rig.publish(**storage)
    assert f"Expiry:    {says}\n" in rig.cli("info").out
