"""One contract for the simulation's stand-ins and for moto, so that they cannot drift apart."""

import json
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError

from claimcheck.testing.stand_ins.dynamodb import DynamoDB
from claimcheck.testing.stand_ins.s3 import S3
from claimcheck.testing.stand_ins.services import SSM, EventBridge
from claimcheck.testing.stand_ins.sqs import SQS
from tests.support.fast_moto import on_moto, shared_session
from tests.support.rig import create_ledger

PATTERN = {"detail-type": ["Claim Done"], "detail": {"consumer": ["a", "b"]}}
MAX_RECEIVES = 3
ROW = {"state": {"S": "running"}, "until": {"N": "10.5"}}


def stand_ins():
    sqs = SQS(time.time)
    sqs.redrive["queue"] = "dlq", MAX_RECEIVES
    events = EventBridge(time.time, sqs.send_message)
    events.rules.append((PATTERN, "queue"))
    services = {"s3": S3(time.time), "sqs": sqs, "dynamodb": DynamoDB(), "events": events}
    return SimpleNamespace(**services, ssm=SSM(), queue="queue", dlq="dlq")


def moto():
    aws = SimpleNamespace(
        **{x: shared_session().client(x) for x in ("s3", "sqs", "dynamodb", "events", "ssm")}
    )
    aws.s3.create_bucket(Bucket="bucket")
    aws.s3.put_bucket_versioning(Bucket="bucket", VersioningConfiguration={"Status": "Enabled"})
    create_ledger(aws.dynamodb, "ledger")
    arn = "arn:aws:sqs:us-east-1:123456789012:"
    policy = json.dumps({"deadLetterTargetArn": f"{arn}dlq", "maxReceiveCount": MAX_RECEIVES})
    aws.dlq = aws.sqs.create_queue(QueueName="dlq")["QueueUrl"]
    aws.queue = aws.sqs.create_queue(QueueName="queue", Attributes={"RedrivePolicy": policy})[
        "QueueUrl"
    ]
    aws.events.put_rule(Name="rule", EventPattern=json.dumps(PATTERN))
    aws.events.put_targets(Rule="rule", Targets=[{"Id": "queue", "Arn": f"{arn}queue"}])
    return aws


@pytest.fixture(params=[stand_ins, pytest.param(moto, marks=pytest.mark.slow)])
def aws(request):
    with on_moto() if request.param is moto else nullcontext():
        yield request.param()


def unlike_moto(how):
    """Runs a test on the stand-ins alone, where moto does not follow AWS."""
    return pytest.mark.parametrize("aws", [stand_ins], ids=[f"moto {how}"], indirect=True)


def refusal(call, *arguments, **request):
    with pytest.raises(ClientError) as raised:
        call(*arguments, **request)
    return raised.value.response


def key(name="a", version="1"):
    return {"key": {"S": name}, "version_id": {"S": version}}


def update(aws, expression, values, condition=None, at=None, **more):
    names = {
        f"#{x}": x for x in ("state", "until", "count") if f"#{x}" in f"{expression}{condition}"
    }
    return aws.dynamodb.update_item(
        TableName="ledger",
        Key=at or key(),
        UpdateExpression=expression,
        ExpressionAttributeNames=names,
        ExpressionAttributeValues=values,
        ReturnValues="ALL_NEW",
        **({"ConditionExpression": condition} if condition else {}),
        **more,
    )["Attributes"]


def store(aws, state="running", at=None):
    values = {":s": {"S": state}, ":u": ROW["until"]}
    update(aws, "SET #state = :s, #until = :u", values, at=at)


def rows(aws, *keys):
    asked = {"ledger": {"Keys": list(keys), "ConsistentRead": True}}
    return aws.dynamodb.batch_get_item(RequestItems=asked)["Responses"]["ledger"]


def test_an_update_makes_a_row_and_counts_and_removes(aws):
    count = "SET #count = if_not_exists(#count, :zero) + :step"
    zero = {":zero": {"N": "0"}}
    assert update(aws, count, zero | {":step": {"N": "2"}}) == key() | {"count": {"N": "2"}}
    store(aws)
    left = update(aws, f"{count} REMOVE #until", zero | {":step": {"N": "-1"}})
    assert (
        [left]
        == rows(aws, key(), key("absent"))
        == [key() | {"count": {"N": "1"}, "state": ROW["state"]}]
    )


@pytest.mark.parametrize(
    ("condition", "on_a_row", "on_no_row"),
    [
        ("#state = :running", True, False),
        ("#state <> :running", False, True),
        ("#state <> :done", True, True),
        ("#state IN (:done, :running)", True, False),
        ("NOT #state IN (:done, :running)", False, True),
        ("attribute_not_exists(#state)", False, True),
        ("attribute_exists(#state)", True, False),
        ("#until <= :same", True, False),
        ("#until < :same", False, False),
        ("#until > :same", False, False),
        ("#until > :nine", True, False),  # as text, it would be less
        ("#until = :same", True, False),
        ("#until > #until", False, False),
        ("#until >= #until", True, False),
        ("#until > #count", False, False),
        ("#state = :running OR #state = :done AND #until < :nine", True, False),
        ("(#state = :running OR #state = :done) AND #until < :nine", False, False),
        ("NOT #state = :done AND #until < :nine", False, False),
    ],
)
def test_a_condition_decides_a_write(aws, condition, on_a_row, on_no_row):
    known = {
        ":running": ROW["state"],
        ":done": {"S": "done"},
        ":same": ROW["until"],
        ":nine": {"N": "9"},
    }
    values = {name: x for name, x in known.items() if name in condition} | {":one": {"N": "1"}}
    store(aws)
    for at, passes, old in ((key(), on_a_row, key() | ROW), (key("b"), on_no_row, None)):
        write = aws, "SET #count = :one", values, condition, at
        if passes:
            assert update(*write)["count"] == {"N": "1"}
        else:
            reply = refusal(update, *write, ReturnValuesOnConditionCheckFailure="ALL_OLD")
            assert reply["Error"]["Code"] == "ConditionalCheckFailedException"
            assert reply.get("Item") == old
            assert rows(aws, at) == ([old] if old else [])


def test_an_unused_value_is_refused(aws):
    reply = refusal(update, aws, "SET #count = :one", {":one": {"N": "1"}, ":two": {"N": "2"}})
    assert reply["Error"]["Code"] == "ValidationException"


def test_a_query_takes_one_key_and_a_scan_filters_after_it_has_paged(aws):
    for state, at in (("done", key()), ("dead", key(version="2")), ("dead", key("a.bak"))):
        store(aws, state, at)

    def equal(name, value):
        return {
            "TableName": "ledger",
            "ExpressionAttributeNames": {"#n": name},
            "ExpressionAttributeValues": {":v": {"S": value}},
        }

    found = aws.dynamodb.query(KeyConditionExpression="#n = :v", **equal("key", "a"))["Items"]
    assert [each["version_id"]["S"] for each in found] == ["1", "2"]
    pages, start = [], {}
    while not pages or start:
        page = aws.dynamodb.scan(
            FilterExpression="#n = :v", Limit=1, **start, **equal("state", "dead")
        )
        pages.append(len(page["Items"]))
        start = (
            {"ExclusiveStartKey": page["LastEvaluatedKey"]} if "LastEvaluatedKey" in page else {}
        )
    assert sorted(pages) == [0, 1, 1]


def put(aws, name, body=b"", **more):
    version = aws.s3.put_object(Bucket="bucket", Key=name, Body=body, **more)["VersionId"]
    return {"Bucket": "bucket", "Key": name, "VersionId": version}


def listed(aws, **request):
    page = aws.s3.list_object_versions(Bucket="bucket", **request)
    return page, [(x["Key"], x["Size"], x["IsLatest"]) for x in page.get("Versions", [])]


def test_each_version_has_its_own_bytes_metadata_and_tags(aws):
    old = put(aws, "a", b"old", Metadata={"sha256": "1"}, Tagging="claim-type=auto")
    new = put(aws, "a", b"newer", Tagging="claim-type=home&x=y")
    aws.s3.put_object_tagging(**new, Tagging={"TagSet": [{"Key": "z", "Value": "1"}]})
    got = aws.s3.get_object(**old)
    assert (got["Body"].read(), got["ContentLength"], got["Metadata"]) == (
        b"old",
        3,
        {"sha256": "1"},
    )
    assert aws.s3.head_object(**new)["ContentLength"] == 5
    assert aws.s3.get_object_tagging(**old)["TagSet"] == [{"Key": "claim-type", "Value": "auto"}]
    assert aws.s3.get_object_tagging(**new)["TagSet"] == [{"Key": "z", "Value": "1"}]


def test_deleting_the_newest_version_makes_the_older_one_current(aws):
    old, new = put(aws, "a", b"1"), put(aws, "a", b"22")
    for _ in range(2):
        aws.s3.delete_object(**new)
    assert listed(aws)[1] == [("a", 1, True)]
    assert refusal(aws.s3.get_object, **new)["Error"]["Code"] == "NoSuchVersion"
    assert refusal(aws.s3.head_object, **new)["Error"]["Code"] == "404"
    entries = [{"Key": "a", "VersionId": old["VersionId"]}]
    reply = aws.s3.delete_objects(Bucket="bucket", Delete={"Objects": entries})
    assert (reply["Deleted"], reply.get("Errors"), listed(aws)[1]) == (entries, None, [])


def test_a_listing_goes_by_key_then_newest_first_in_pages(aws):
    for size, name in enumerate(["b", "a", "a.bak", "a", "a"]):
        put(aws, name, b"x" * size)
    first, shown = listed(aws, Prefix="a", MaxKeys=2)
    assert (first["IsTruncated"], shown) == (True, [("a", 4, True), ("a", 3, False)])
    markers = {name: first[f"Next{name}"] for name in ("KeyMarker", "VersionIdMarker")}
    last, shown = listed(aws, Prefix="a", MaxKeys=2, **markers)
    assert (last["IsTruncated"], shown) == (False, [("a", 1, False), ("a.bak", 2, True)])
    assert "Uploads" not in aws.s3.list_multipart_uploads(Bucket="bucket", Prefix="a")


def receive(aws, hide=60, url=None, most=10):
    reply = aws.sqs.receive_message(
        QueueUrl=url or aws.queue,
        VisibilityTimeout=hide,
        MaxNumberOfMessages=most,
        MessageSystemAttributeNames=["All"],
        MessageAttributeNames=["All"],
    )
    return reply.get("Messages", [])


def depth(aws):
    counts = aws.sqs.get_queue_attributes(QueueUrl=aws.queue, AttributeNames=["All"])["Attributes"]
    return [int(counts[f"ApproximateNumberOfMessages{x}"]) for x in ("", "NotVisible")]


def test_a_received_message_is_hidden_until_it_is_released_or_deleted(aws):
    attributes = {"reason": {"DataType": "String", "StringValue": "rejected"}}
    before = time.time()
    aws.sqs.send_message(QueueUrl=aws.queue, MessageBody="check", MessageAttributes=attributes)
    (first,) = receive(aws)
    assert (first["Body"], first["MessageAttributes"]) == ("check", attributes)
    assert before - 1 < int(first["Attributes"]["SentTimestamp"]) / 1000 <= time.time()
    assert (receive(aws), depth(aws)) == ([], [0, 1])
    aws.sqs.change_message_visibility(
        QueueUrl=aws.queue, ReceiptHandle=first["ReceiptHandle"], VisibilityTimeout=0
    )
    time.sleep(0.002)  # moto counts in milliseconds
    (second,) = receive(aws)
    assert (second["MessageId"], second["Attributes"]["ApproximateReceiveCount"]) == (
        first["MessageId"],
        "2",
    )
    aws.sqs.delete_message(QueueUrl=aws.queue, ReceiptHandle=second["ReceiptHandle"])
    assert depth(aws) == [0, 0]


def test_a_message_moves_to_the_dlq_after_its_last_receive(aws):
    aws.sqs.send_message(QueueUrl=aws.queue, MessageBody="check")
    received = []
    for _ in range(MAX_RECEIVES + 1):
        received.append(len(receive(aws, hide=0)))
        time.sleep(0.002)
    assert received == [1] * MAX_RECEIVES + [0]
    assert ([x["Body"] for x in receive(aws, url=aws.dlq)], depth(aws)) == (["check"], [0, 0])


def test_a_batch_succeeds_or_fails_entry_by_entry(aws):
    entries = [{"Id": name, "MessageBody": name} for name in "abc"]
    sent = aws.sqs.send_message_batch(QueueUrl=aws.queue, Entries=entries)
    assert [each["Id"] for each in sent["Successful"]] == list("abc")
    a, b = ({"Id": x["Body"], "ReceiptHandle": x["ReceiptHandle"]} for x in receive(aws, most=2))
    entries = [each | {"VisibilityTimeout": 0} for each in (a, {"Id": "x", "ReceiptHandle": "x"})]
    changed = aws.sqs.change_message_visibility_batch(QueueUrl=aws.queue, Entries=entries)
    assert [(x["Id"], x["Code"]) for x in changed["Failed"]] == [("x", "ReceiptHandleIsInvalid")]
    aws.sqs.delete_message_batch(QueueUrl=aws.queue, Entries=[b])
    time.sleep(0.002)
    assert depth(aws) == [2, 0]


def test_a_rule_sends_on_the_events_that_match_it(aws):
    events = [
        ("Claim Done", {"consumer": "a"}),
        ("Claim Done", {"consumer": "c"}),
        ("Claim Done", {}),
        ("Claim Dead", {"consumer": "a"}),
    ]
    entries = [{"Source": "app", "DetailType": x, "Detail": json.dumps(y)} for x, y in events]
    reply = aws.events.put_events(Entries=entries)
    assert len([each["EventId"] for each in reply["Entries"]]) == 4
    (event,) = (json.loads(each["Body"]) for each in receive(aws))
    assert (event["source"], event["detail-type"], event["detail"]) == ("app", *events[0])
    assert time.strptime(event["time"], "%Y-%m-%dT%H:%M:%SZ")


def code(call, **request):
    return refusal(call, **request)["Error"]["Code"]


def test_a_row_is_put_read_in_part_emptied_and_deleted(aws):
    at = {"TableName": "ledger", "Key": key()}
    aws.dynamodb.put_item(TableName="ledger", Item=key() | ROW)
    assert rows(aws, key()) == [key() | ROW]
    names = {"ExpressionAttributeNames": {"#s": "state"}}
    part = {"ProjectionExpression": "#s, version_id, missing_one", **names}
    shown = {"state": ROW["state"], "version_id": {"S": "1"}}
    assert aws.dynamodb.scan(TableName="ledger", **part)["Items"] == [shown]
    batch = aws.dynamodb.batch_get_item(RequestItems={"ledger": {"Keys": [key()], **part}})
    assert batch["Responses"]["ledger"] == [shown]
    aws.dynamodb.update_item(**at, UpdateExpression="REMOVE #s", **names)
    assert rows(aws, key()) == [key() | {"until": ROW["until"]}]
    aws.dynamodb.delete_item(**at)
    assert rows(aws, key()) == []


def test_a_query_goes_in_pages(aws):
    for version in "123":
        store(aws, at=key(version=version))
    request = {
        "TableName": "ledger",
        "KeyConditionExpression": "#k = :k",
        "ExpressionAttributeNames": {"#k": "key"},
        "ExpressionAttributeValues": {":k": {"S": "a"}},
        "Limit": 2,
    }
    first = aws.dynamodb.query(**request)
    last = aws.dynamodb.query(**request, ExclusiveStartKey=first["LastEvaluatedKey"])
    assert [[x["version_id"]["S"] for x in page["Items"]] for page in (first, last)] == [
        ["1", "2"],
        ["3"],
    ]


A = {"Bucket": "bucket", "Key": "a"}
PART = bytes(5 * 2**20)


def body(aws, address):
    return aws.s3.get_object(**address)["Body"].read()


def test_a_delete_marker_hides_a_key_and_is_listed_apart(aws):
    old, _ = put(aws, "a", b"1"), put(aws, "b")
    marker = aws.s3.delete_object(**A)["VersionId"]
    page, shown = listed(aws, Prefix="a")
    assert shown == [("a", 1, False)]
    assert [(x["VersionId"], x["IsLatest"]) for x in page["DeleteMarkers"]] == [(marker, True)]
    assert [x["Key"] for x in aws.s3.list_objects_v2(Bucket="bucket")["Contents"]] == ["b"]
    assert (code(aws.s3.get_object, **A), code(aws.s3.head_object, **A)) == ("NoSuchKey", "404")
    assert code(aws.s3.head_object, **A, VersionId=marker) == "405"
    assert body(aws, old) == b"1"
    aws.s3.delete_object(**A, VersionId=marker)
    assert body(aws, A) == b"1"


@unlike_moto("says NoSuchVersion of a marker")
def test_markers_take_their_place_in_pages_which_go_on_after_a_deleted_version(aws):
    ids = [put(aws, "a")["VersionId"], aws.s3.delete_object(**A)["VersionId"]]
    ids += [put(aws, "a")["VersionId"]]
    assert code(aws.s3.get_object, **A, VersionId=ids[1]) == "MethodNotAllowed"
    seen, after = [], {}
    for kind in ("Versions", "DeleteMarkers", "Versions"):
        page, _ = listed(aws, MaxKeys=1, **after)
        seen += [(x["VersionId"], page["IsTruncated"]) for x in page[kind]]
        after = {x: page.get(f"Next{x}") for x in ("KeyMarker", "VersionIdMarker")}
        aws.s3.delete_object(**A, VersionId=seen[-1][0])
    assert seen == [(ids[2], True), (ids[1], True), (ids[0], False)]


@unlike_moto("repeats the key")
def test_a_key_marker_alone_starts_after_that_key(aws):
    put(aws, "a"), put(aws, "a"), put(aws, "b")
    assert listed(aws, KeyMarker="a")[1] == [("b", 0, True)]


def test_headers_are_kept_and_an_archived_version_cannot_be_read(aws):
    at = put(aws, "a", Metadata={"Who": "Me"}, ContentType="text/csv", StorageClass="GLACIER")
    head = aws.s3.head_object(**A)
    assert (head["Metadata"], head["ContentType"]) == ({"who": "Me"}, "text/csv")
    assert head["VersionId"] == at["VersionId"]
    assert code(aws.s3.get_object, **at) == "InvalidObjectState"


def start(aws, *parts, **more):
    upload = A | {"UploadId": aws.s3.create_multipart_upload(**A, **more)["UploadId"]}
    receipts = [
        {"PartNumber": n, "ETag": aws.s3.upload_part(**upload, PartNumber=n, Body=part)["ETag"]}
        for n, part in enumerate(parts, 1)
    ]
    return upload, upload | {"MultipartUpload": {"Parts": receipts}}


def test_an_upload_in_parts_is_no_version_until_it_is_complete(aws):
    upload, whole = start(aws, PART, b"end", Metadata={"a": "1"}, Tagging="x=y")
    (shown,) = aws.s3.list_multipart_uploads(Bucket="bucket", Prefix="a")["Uploads"]
    assert (shown["UploadId"], listed(aws)[1]) == (upload["UploadId"], [])
    assert [x["Size"] for x in aws.s3.list_parts(**upload)["Parts"]] == [len(PART), 3]
    at = A | {"VersionId": aws.s3.complete_multipart_upload(**whole)["VersionId"]}
    got = aws.s3.get_object(**at)
    assert (got["Body"].read() == PART + b"end", got["Metadata"]) == (True, {"a": "1"})
    assert got["TagCount"] == 1
    assert "Uploads" not in aws.s3.list_multipart_uploads(Bucket="bucket")
    assert code(aws.s3.list_parts, **upload) == "NoSuchUpload"


def test_a_small_or_unknown_part_is_refused_and_an_aborted_upload_is_gone(aws):
    upload, whole = start(aws, b"small", b"end")
    assert code(aws.s3.complete_multipart_upload, **whole) == "EntityTooSmall"
    unknown = {"MultipartUpload": {"Parts": [{"PartNumber": 1, "ETag": '"0"'}]}}
    assert code(aws.s3.complete_multipart_upload, **upload, **unknown) == "InvalidPart"
    aws.s3.abort_multipart_upload(**upload)
    assert code(aws.s3.abort_multipart_upload, **upload) == "NoSuchUpload"


def test_a_version_takes_its_place_and_its_date_from_its_uploads_start():
    """moto goes by the upload's end, unlike AWS."""
    clock = SimpleNamespace(now=100)
    aws = SimpleNamespace(s3=S3(lambda: clock.now))
    _, whole = start(aws, b"1")
    clock.now = 200
    put(aws, "a", b"22")
    clock.now = 300
    aws.s3.complete_multipart_upload(**whole)
    page, shown = listed(aws)
    assert (shown, body(aws, A)) == ([("a", 2, True), ("a", 1, False)], b"22")
    assert [x["LastModified"].timestamp() for x in page["Versions"]] == [200, 100]


def test_a_copy_keeps_or_replaces_labels_and_can_go_in_parts(aws):
    source = put(aws, "b", b"bytes", Metadata={"a": "1"}, Tagging="x=1")
    put(aws, "b", b"newer")
    replace = {"MetadataDirective": "REPLACE", "TaggingDirective": "REPLACE"}
    for more, value in (({}, "1"), (replace | {"Metadata": {"a": "2"}, "Tagging": "x=2"}, "2")):
        aws.s3.copy_object(**A, CopySource=source, **more)
        assert (body(aws, A), aws.s3.head_object(**A)["Metadata"]) == (b"bytes", {"a": value})
        assert aws.s3.get_object_tagging(**A)["TagSet"] == [{"Key": "x", "Value": value}]
    upload, _ = start(aws)
    part = aws.s3.upload_part_copy(
        **upload, PartNumber=1, CopySource=source, CopySourceRange="bytes=1-3"
    )
    receipt = {"PartNumber": 1, "ETag": part["CopyPartResult"]["ETag"]}
    aws.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": [receipt]})
    assert body(aws, A) == b"yte"


def test_if_none_match_writes_only_where_no_version_is_current(aws):
    put(aws, "a", b"1", IfNoneMatch="*")
    assert code(aws.s3.put_object, **A, IfNoneMatch="*") == "PreconditionFailed"
    _, whole = start(aws, b"2")
    assert code(aws.s3.complete_multipart_upload, **whole, IfNoneMatch="*") == "PreconditionFailed"
    aws.s3.delete_object(**A)
    assert body(aws, put(aws, "a", b"3", IfNoneMatch="*")) == b"3"


@unlike_moto("ignores the condition on a copy")
def test_if_none_match_refuses_a_copy(aws):
    source = put(aws, "a")
    assert code(aws.s3.copy_object, **A, CopySource=source, IfNoneMatch="*") == "PreconditionFailed"


def test_a_bucket_without_versioning_keeps_the_last_upload_as_null(aws):
    aws.s3.create_bucket(Bucket="plain")
    at = {"Bucket": "plain", "Key": "a"}
    assert "Status" not in aws.s3.get_bucket_versioning(Bucket="plain")
    assert not any("VersionId" in aws.s3.put_object(**at, Body=x) for x in (b"1", b"22"))
    (version,) = aws.s3.list_object_versions(Bucket="plain")["Versions"]
    assert (version["VersionId"], version["Size"]) == ("null", 2)
    aws.s3.delete_object(**at)
    assert not {"Versions", "DeleteMarkers"} & set(aws.s3.list_object_versions(Bucket="plain"))


@unlike_moto("gives no version id")
def test_while_versioning_is_suspended_an_upload_replaces_only_the_null_version(aws):
    old = put(aws, "a", b"1")
    aws.s3.put_bucket_versioning(Bucket="bucket", VersioningConfiguration={"Status": "Suspended"})
    assert [put(aws, "a", x)["VersionId"] for x in (b"22", b"333")] == ["null"] * 2
    assert listed(aws)[1] == [("a", 3, True), ("a", 1, False)]
    assert listed(aws, KeyMarker="a", VersionIdMarker="null")[1] == [("a", 1, False)]
    assert aws.s3.delete_object(**A)["VersionId"] == "null"
    assert (listed(aws)[1], body(aws, old)) == ([("a", 1, False)], b"1")


def test_a_delayed_message_is_counted_apart_and_a_purge_takes_it(aws):
    def delayed():
        counts = aws.sqs.get_queue_attributes(QueueUrl=aws.queue, AttributeNames=["All"])
        return counts["Attributes"]["ApproximateNumberOfMessagesDelayed"]

    aws.sqs.send_message(QueueUrl=aws.queue, MessageBody="later", DelaySeconds=900)
    assert (receive(aws), depth(aws), delayed()) == ([], [0, 0], "1")
    aws.sqs.purge_queue(QueueUrl=aws.queue)
    assert delayed() == "0"


def test_a_delayed_message_comes_when_its_time_is_up():
    now = [0]
    aws = SimpleNamespace(sqs=SQS(lambda: now[0]), queue="queue")
    aws.sqs.send_message(QueueUrl="queue", MessageBody="later", DelaySeconds=5)
    now[0] = 4.9
    assert receive(aws) == []
    now[0] = 5
    assert [each["Body"] for each in receive(aws)] == ["later"]


def text(value):
    return {"DataType": "String", "StringValue": value}


def test_a_message_shows_only_the_attributes_that_are_asked_for(aws):
    attributes = {"a": text("1"), "b": text("2")}
    aws.sqs.send_message(QueueUrl=aws.queue, MessageBody="check", MessageAttributes=attributes)
    (message,) = aws.sqs.receive_message(QueueUrl=aws.queue, MessageAttributeNames=["a"])[
        "Messages"
    ]
    assert message["MessageAttributes"] == {"a": text("1")}


def test_too_long_a_message_or_a_delay_or_a_batch_is_refused(aws):
    for wrong in ({"MessageBody": "x" * (2**20 + 1)}, {"MessageBody": "x", "DelaySeconds": 901}):
        assert code(aws.sqs.send_message, QueueUrl=aws.queue, **wrong) == "InvalidParameterValue"
    entries = [{"Id": str(n), "MessageBody": "x"} for n in range(11)]
    assert "TooManyEntries" in code(aws.sqs.send_message_batch, QueueUrl=aws.queue, Entries=entries)
    assert "EmptyBatch" in code(aws.sqs.send_message_batch, QueueUrl=aws.queue, Entries=[])


@unlike_moto("takes them")
@pytest.mark.parametrize(
    ("attributes", "error"),
    [
        ({"a": text("")}, "InvalidParameterValue"),
        (dict.fromkeys("abcdefghijk", text("1")), "InvalidParameterValue"),
        ({"a": text("\x1b")}, "InvalidMessageContents"),
    ],
)
def test_attributes_are_few_and_are_text_that_xml_can_hold(aws, attributes, error):
    request = {"QueueUrl": aws.queue, "MessageBody": "x", "MessageAttributes": attributes}
    assert code(aws.sqs.send_message, **request) == error


def test_parameters_are_read_by_name_or_by_path_in_pages(aws):
    names = ["/app/a", *(f"/app/deep/{n:02}" for n in range(10))]
    for name in (*names, "/apple/a"):
        aws.ssm.put_parameter(Name=name, Value="old", Type="String")
    again = {"Name": "/app/a", "Value": "new", "Type": "String"}
    assert code(aws.ssm.put_parameter, **again) == "ParameterAlreadyExists"
    aws.ssm.put_parameter(**again, Overwrite=True)
    assert aws.ssm.get_parameter(Name="/app/a")["Parameter"]["Value"] == "new"
    assert code(aws.ssm.get_parameter, Name="/app") == "ParameterNotFound"
    assert [x["Name"] for x in aws.ssm.get_parameters_by_path(Path="/app")["Parameters"]] == names[
        :1
    ]
    first = aws.ssm.get_parameters_by_path(Path="/app", Recursive=True)
    last = aws.ssm.get_parameters_by_path(Path="/app", Recursive=True, NextToken=first["NextToken"])
    assert sorted(x["Name"] for x in first["Parameters"] + last["Parameters"]) == names
    assert (len(first["Parameters"]), last.get("NextToken")) == (10, None)
