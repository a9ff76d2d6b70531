"""One test for each gap that claimcheck/local/patches.py closes."""

import io
import json
import threading
import time

import boto3
import pytest
from botocore.exceptions import ClientError
from ministack import app
from ministack.core import iam_actions, lambda_runtime
from ministack.core.arn import parse_arn
from ministack.services import eventbridge, s3, sqs

from claimcheck.local import patches
from tests.support.claims import zipped
from tests.support.stage import eventually


@pytest.fixture
def bucket(stage, request):
    name = f"patch-{abs(hash(request.node.name))}"
    stage.s3.create_bucket(Bucket=name)
    stage.s3.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    return {"Bucket": name, "Key": "a"}


def tags(stage, target):
    return stage.s3.get_object_tagging(**target)["TagSet"]


def test_events_carry_the_version_id(stage, bucket):
    events, name = stage.client("events"), bucket["Bucket"]
    queue = stage.sqs.create_queue(QueueName=name)["QueueUrl"]
    events.put_rule(Name=name, EventPattern=json.dumps({"detail": {"bucket": {"name": [name]}}}))
    target = {"Id": "queue", "Arn": f"arn:aws:sqs:us-east-1:000000000000:{name}"}
    events.put_targets(Rule=name, Targets=[target])
    stage.s3.put_bucket_notification_configuration(
        Bucket=name, NotificationConfiguration={"EventBridgeConfiguration": {}}
    )
    version = stage.s3.put_object(**bucket)["VersionId"]
    (message,) = eventually(lambda: stage.sqs.receive_message(QueueUrl=queue).get("Messages"))
    assert json.loads(message["Body"])["detail"]["object"]["version-id"] == version


def test_a_multipart_upload_keeps_its_tags(stage, bucket):
    body = io.BytesIO(bytes(9 * 2**20))
    stage.s3.upload_fileobj(body, **bucket, ExtraArgs={"Tagging": "a=b"})
    assert tags(stage, bucket) == [{"Key": "a", "Value": "b"}]


def test_a_post_keeps_its_tags(stage, bucket):
    xml = "<Tagging><TagSet><Tag><Key>a</Key><Value>b</Value></Tag></TagSet></Tagging>"
    form = stage.deployment.client("s3").generate_presigned_post(
        **bucket, Fields={"tagging": xml}, Conditions=[{"tagging": xml}]
    )
    assert stage.http().post(form["url"], form["fields"], files={"file": b"1"}).ok
    assert tags(stage, bucket) == [{"Key": "a", "Value": "b"}]


def test_a_version_behind_a_delete_marker_has_tags(stage, bucket):
    version = stage.s3.put_object(**bucket, Tagging="a=b")["VersionId"]
    stage.s3.delete_object(**bucket)
    assert tags(stage, bucket | {"VersionId": version}) == [{"Key": "a", "Value": "b"}]


def test_a_ranged_get_by_version(stage, bucket):
    version = stage.s3.put_object(**bucket, Body=b"0123456789")["VersionId"]
    assert (
        stage.s3.get_object(**bucket, VersionId=version, Range="bytes=2-4")["Body"].read() == b"234"
    )


def test_a_batch_is_allowed_by_its_single_action(stage):
    entries = [{"Id": "1", "ReceiptHandle": "expired", "VisibilityTimeout": 0}]
    with stage.acting_as("operator"):
        sqs = boto3.Session().client("sqs")
    dlq = stage.config("probe").dlq_url
    assert len(sqs.change_message_visibility_batch(QueueUrl=dlq, Entries=entries)["Failed"]) == 1


def test_reading_one_event_source_mapping_is_not_listing_them(stage):
    with stage.acting_as("operator"):
        functions = boto3.Session().client("lambda")
    poller = stage.deployment.consumer("probe").poller
    assert functions.get_event_source_mapping(UUID=poller)["BatchSize"] == 1
    with pytest.raises(ClientError, match="AccessDenied"):
        functions.list_event_source_mappings()


@pytest.fixture
def unpatch():
    modules = (app, eventbridge, iam_actions, lambda_runtime, s3, sqs)
    before = [(names, dict(names)) for names in (*map(vars, modules), sqs._HANDLERS)]
    invoke = lambda_runtime.Worker.invoke
    yield
    lambda_runtime.Worker.invoke = invoke
    for names, saved in before:
        names.update(saved)


def test_an_event_fires_only_once_its_tags_are_stored(unpatch):
    seen = []
    s3._fire_s3_event_async = lambda bucket, key, *_, **__: seen.append(
        s3._object_tags.get((bucket, key, None))
    )
    patches.apply()
    s3._create_bucket("in-process", b"")
    s3._dispatch("PUT", "in-process", "a", {"x-amz-tagging": "a=b"}, b"1", {})
    assert seen == [{"a": "b"}]


def test_port_443_is_left_alone(unpatch):
    assert app._port_is_bindable("127.0.0.1", 0)
    patches.apply()
    assert not app._port_is_bindable("127.0.0.1", 0)


class LateReader(lambda_runtime.Worker):
    """As on a busy machine: each line arrives after ministack has stopped waiting for it."""

    def _read_stderr(self):
        for line in self._proc.stderr:
            time.sleep(0.3)
            self._stderr_queue.put(line.rstrip("\n"))


@pytest.mark.parametrize(
    ("ending", "timeout", "status"),
    [
        ("return 1", 60, "ok"),
        ("raise ValueError", 60, "error"),
        ("os._exit(1)", 60, "error"),
        ("time.sleep(60)", 1, "error"),
    ],
)
def test_an_invocation_logs_all_its_lines_and_only_its_own(unpatch, ending, timeout, status):
    patches.apply()
    say = "print(*event, sep='\\n', end='', flush=True)"
    code = zipped({"f.py": f"import os, time\ndef f(event, _):\n    {say}\n    {ending}"})
    arn = "arn:aws:lambda:us-east-1:000000000000:function:f"
    config = {"Runtime": "python3.14", "Handler": "f.f", "FunctionArn": arn, "Timeout": timeout}
    worker = LateReader("f", config, code)
    try:
        for lines in ("abcd", "e"):
            response = worker.invoke(list(lines), f"request-{lines}")
            assert (response["status"], response["log"]) == (status, "\n".join(lines))
    finally:
        worker.kill()


@pytest.mark.parametrize("sender", ["rule", "client"])
@pytest.mark.parametrize("reader", ["poller", "client"])
def test_a_message_sent_during_a_delete_is_kept(unpatch, sender, reader):
    patches.apply()
    name = f"busy-{sender}-{reader}"
    url = sqs._act_create_queue({"QueueName": name}, "")["QueueUrl"]
    sqs._act_send_message({"MessageBody": "old"}, url)
    (old,) = sqs._receive_messages_for_esm(url, 1)
    queue = sqs._get_q(url)
    senders = {
        "rule": lambda: eventbridge._dispatch_to_sqs(
            parse_arn(queue["attributes"]["QueueArn"]), "new"
        ),
        "client": lambda: sqs._HANDLERS["SendMessage"]({"MessageBody": "new"}, url),
    }
    sending = threading.Thread(target=senders[sender])

    class Interrupted(list):
        def __iter__(self):
            yield from super().__iter__()
            if not sending.ident:  # the delete has copied the list, and is about to replace it
                sending.start()
                sending.join(0.3)

    queue["messages"] = Interrupted(queue["messages"])
    if reader == "poller":
        sqs._delete_messages_for_esm(url, {old["receipt_handle"]})
    else:
        sqs._HANDLERS["DeleteMessage"]({"ReceiptHandle": old["receipt_handle"]}, url)
    sending.join()
    assert [message["body"] for message in queue["messages"]] == ["new"]
