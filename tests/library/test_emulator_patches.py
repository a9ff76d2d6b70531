"""The gaps that claimcheck/local/patches closes, shown on ministack's code in this process."""

import asyncio
import json
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import unquote_plus
from xml.etree.ElementTree import fromstring

import pytest
from awscrt import checksums
from ministack import app
from ministack.core import iam_actions, iam_evaluator, lambda_runtime
from ministack.core.arn import parse_arn
from ministack.services import (
    cloudformation,
    cloudwatch_logs,
    eventbridge,
    lambda_svc,
    s3,
    secretsmanager,
    sqs,
    stepfunctions,
)
from ministack.services.cloudformation import provisioners

from claimcheck.local import patches
from tests.support.claims import zipped

pytestmark = pytest.mark.slow
SECRET = "AWS::SecretsManager::Secret"


@pytest.fixture
def unpatch():
    modules = (app, cloudformation, eventbridge, iam_actions, lambda_runtime, lambda_svc, s3, sqs)
    modules += (provisioners, cloudwatch_logs)
    modules += (iam_evaluator, stepfunctions)
    tables = (*map(vars, modules), sqs._HANDLERS, provisioners._RESOURCE_HANDLERS[SECRET])
    before = [(names, dict(names)) for names in tables]
    methods = {k: v for k, v in vars(lambda_runtime.Worker).items() if callable(v)}
    yield
    for name, method in methods.items():
        setattr(lambda_runtime.Worker, name, method)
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


def test_a_map_runs_as_many_items_at_once_as_its_input_says(unpatch, monkeypatch):
    pools = Mock(wraps=stepfunctions.ThreadPoolExecutor)
    monkeypatch.setattr(stepfunctions, "ThreadPoolExecutor", pools)
    each = {"StartAt": "Same", "States": {"Same": {"Type": "Pass", "End": True}}}
    state = {"ItemsPath": "$.tasks", "MaxConcurrencyPath": "$.ranges", "ItemProcessor": each}
    given = {"tasks": [1, 2, 3, 4, 5], "ranges": 2}
    stepfunctions._run_map_items(state, given, {"events": []}, {})
    patches.apply()
    assert stepfunctions._run_map_items(state, given, {"events": []}, {})[0] == given["tasks"]
    assert [call.kwargs["max_workers"] for call in pools.call_args_list] == [5, 2]


def test_port_443_is_left_alone(unpatch):
    assert app._port_is_bindable("127.0.0.1", 0)
    patches.apply()
    assert not app._port_is_bindable("127.0.0.1", 0)


class LateReader(lambda_runtime.Worker):
    """As on a busy machine: each line arrives after ministack has stopped waiting for it."""

    def _read_stderr(self):
        for line in self._proc.stderr:
            time.sleep(0.1)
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


def test_a_secret_is_known_by_its_arn_from_creation_to_deletion(unpatch):
    patches.apply()
    resource = provisioners._RESOURCE_HANDLERS[SECRET]
    first, changed = {"Name": "first"}, {"Name": "first", "Description": "changed"}
    arn, _ = resource["create"]("Key", first, "stack")
    assert arn == secretsmanager._secrets["first"]["ARN"]
    assert resource["update"](arn, first, changed, "stack", "Key")[0] == arn
    assert secretsmanager._secrets["first"]["Description"] == "changed"
    renamed, _ = resource["update"](arn, changed, {"Name": "second"}, "stack", "Key")
    assert renamed == secretsmanager._secrets["second"]["ARN"]
    resource["delete"](renamed, {})
    assert not {"first", "second"} & set(secretsmanager._secrets.keys())


@pytest.fixture
def worker(unpatch, tmp_path, monkeypatch):
    """Makes a worker for the function `f` in a zip. All their files are under tmp_path."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    patches.apply()
    arn = "arn:aws:lambda:us-east-1:000000000000:function:f"
    config = {"Runtime": "python3.14", "Handler": "f.f", "FunctionArn": arn, "Timeout": 60}
    made = []

    def make(code):
        made.append(lambda_runtime.Worker("f", config, code))
        return made[-1]

    yield make
    lambda_runtime.kill_workers(made)


def test_workers_share_one_copy_of_a_zip_until_the_last_one_ends(worker, tmp_path):
    source = "import os\nf = lambda *_: [os.getcwd(), os.environ['LAMBDA_TASK_ROOT'], __file__]"
    code = zipped({"f.py": source})
    first, second, other = worker(code), worker(code), worker(zipped({"f.py": source + "\n"}))
    places = [each.invoke({}, "id")["result"] for each in (first, second, other)]
    assert places[0] == places[1] != places[2]
    folder, task_root, module = map(Path, places[0])
    assert folder.samefile(task_root)
    assert folder.samefile(module.parent)
    assert len(list(tmp_path.rglob("f.py"))) == 2
    first.kill()
    assert module.exists()
    second.kill()
    assert not folder.exists()
    other.kill()
    assert list(tmp_path.iterdir()) == []


def test_the_poller_sleeps_only_until_the_next_message_is_due(unpatch):
    lambda_svc._esm_wake = SimpleNamespace(set=None, clear=lambda: None, wait=lambda limit: limit)
    patches.apply()
    url = sqs._act_create_queue({"QueueName": "due"}, "")["QueueUrl"]
    sqs._act_send_message({"MessageBody": "later", "DelaySeconds": 900}, url)
    assert sqs._receive_messages_for_esm(url, 1) == []
    assert lambda_svc._esm_wake.wait(1) == 1
    assert 0 < lambda_svc._esm_wake.wait(5000) <= 900
    lambda_svc._esm_wake.clear()
    assert lambda_svc._esm_wake.wait(5000) == 5000


@pytest.mark.parametrize(("visibility", "tries", "left"), [(3600, 2, 0), (0, 1, 1)])
def test_a_throttled_batch_is_retried_while_it_is_hidden(unpatch, visibility, tries, left):
    throttled = lambda_svc._throttle_response("ConcurrentInvocationLimitExceeded", "")
    lambda_svc._execute_function = execute = Mock(side_effect=[throttled, {"body": None}])
    patches.apply()
    name, hidden = f"throttled-{visibility}", {"VisibilityTimeout": str(visibility)}
    url = sqs._act_create_queue({"QueueName": name, "Attributes": hidden}, "")["QueueUrl"]
    sqs._act_send_message({"MessageBody": "a"}, url)
    batch = sqs._receive_messages_for_esm(url, 1)
    lambda_svc._run_sqs_batch({"UUID": name, "FunctionName": "f"}, {}, {}, batch, url, name)
    assert (execute.call_count, len(sqs._get_q(url)["messages"])) == (tries, left)


@pytest.mark.parametrize(
    ("status", "shown"),
    [("UPDATE_IN_PROGRESS", "UPDATE_COMPLETE"), ("REVIEW_IN_PROGRESS", "REVIEW_IN_PROGRESS")],
)
def test_a_look_at_a_changing_stack_waits_for_its_end(unpatch, monkeypatch, status, shown):
    patches.apply()
    stack = {"StackName": "slow", "StackId": "id", "StackStatus": status}
    monkeypatch.setitem(cloudformation._stacks, "slow", stack)

    async def look():
        asyncio.get_running_loop().call_soon(stack.update, {"StackStatus": "UPDATE_COMPLETE"})
        form = b"Action=DescribeStacks&StackName=slow"
        return await cloudformation.handle_request("POST", "/", {}, form, {})

    assert f"<StackStatus>{shown}<".encode() in asyncio.run(look())[2]


@pytest.mark.parametrize("name", ["crc32c", "crc64nvme"])
def test_native_checksums_replace_ministacks_and_agree_with_them(unpatch, name):
    before = s3._compute_s3_checksum(name.upper(), b"123456789")
    patches.apply()
    assert getattr(s3, f"_{name}") is getattr(checksums, name)
    assert s3._compute_s3_checksum(name.upper(), b"123456789") == before is not None


def test_a_read_by_path_is_judged_on_that_path(unpatch):
    patches.apply()
    request = ("ssm", "POST", "/", {}, b'{"Path": "/a/b"}', {}, "eu-west-2", "1")
    assert iam_actions.extract_resource_arn(*request) == "arn:aws:ssm:eu-west-2:1:parameter/a/b"


def test_a_version_listing_is_url_encoded_on_request(unpatch):
    patches.apply()
    s3._create_bucket("odd-keys", b"")
    keys = ["a\x01+%41 é", "a\r\nb"]
    for key in keys:
        s3._dispatch("PUT", "odd-keys", key, {}, b"1", {})
    query = {"encoding-type": ["url"], "max-keys": ["1"]}
    first = fromstring(s3._list_object_versions("odd-keys", query)[2])
    assert first.findtext("{*}EncodingType") == "url"
    query["key-marker"] = [unquote_plus(first.findtext("{*}NextKeyMarker"))]
    second = fromstring(s3._list_object_versions("odd-keys", query)[2])
    assert [unquote_plus(page.findtext(".//{*}Key")) for page in (first, second)] == keys
    assert b"EncodingType" not in s3._list_object_versions("odd-keys", {})[2]


def test_a_wildcard_in_a_policy_matches_a_newline(unpatch):
    patches.apply()
    assert iam_evaluator.fnmatch_iam_cs("bucket/claims/a\nb", "bucket/claims/*")
    assert not iam_evaluator.fnmatch_iam_cs("bucket/other/a\nb", "bucket/claims/*")
    assert not iam_evaluator.fnmatch_iam_cs("bucket/a\n", "bucket/a")


def test_a_batch_is_judged_on_the_attributes_that_it_asks_for(unpatch):
    batch = b'{"RequestItems": {"ledger": {"Keys": [], "ProjectionExpression": "revision"}}}'
    assert iam_actions.dynamodb_service_context(batch) == {"dynamodb:Select": "ALL_ATTRIBUTES"}
    patches.apply()
    assert iam_actions.dynamodb_service_context(batch) == {
        "dynamodb:Select": "SPECIFIC_ATTRIBUTES",
        "dynamodb:Attributes": ["revision"],
    }


def test_an_alarm_may_use_metric_math(unpatch):
    patches.apply()
    stat = {"MetricStat": {"Metric": {"Namespace": "AWS/Lambda", "MetricName": "Errors"}}}
    record = provisioners._cw_metric_alarm_record(
        "a",
        {
            "Metrics": [{"Expression": "e"}, stat],
            "ComparisonOperator": "GreaterThanThreshold",
            "Threshold": 1,
        },
    )
    assert record["MetricName"] == "Errors"


def test_tags_and_deletes_have_events_with_the_fields_that_aws_gives_them(unpatch):
    events = []
    eventbridge._dispatch_event = events.append
    s3._fire_s3_event_async = lambda *args, **kwargs: s3._fire_s3_event(*args, **kwargs)
    patches.apply()
    s3._create_bucket("announcing", b"")
    s3._bucket_versioning["announcing"] = "Enabled"
    version_id = s3._dispatch("PUT", "announcing", "a", {}, b"1", {})[1]["x-amz-version-id"]
    s3._bucket_notifications["announcing"] = "<EventBridgeConfiguration/>"
    tags = b"<Tagging><TagSet><Tag><Key>a</Key><Value>b</Value></Tag></TagSet></Tagging>"
    s3._dispatch("PUT", "announcing", "a", {}, tags, {"tagging": [""]})
    s3._dispatch("PUT", "announcing", "missing", {}, tags, {"tagging": [""]})
    s3._dispatch("DELETE", "announcing", "a", {}, b"", {"tagging": [""]})
    s3._dispatch("DELETE", "announcing", "a", {}, b"", {"versionId": [version_id]})
    kinds = ["Object Tags Added", "Object Tags Deleted", "Object Deleted"]
    assert [each["DetailType"] for each in events] == kinds
    objects = [json.loads(each["Detail"])["object"] for each in events]
    assert [(x["version-id"], x.keys() & {"size", "sequencer"}) for x in objects] == [
        (version_id, fields) for fields in (set(), set(), {"sequencer"})
    ]
