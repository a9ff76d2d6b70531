"""Senders' messages, through the delivery loop, to claims."""

import json
import time
import uuid
from types import SimpleNamespace

import pytest

from claimcheck.functions import intake
from claimcheck.ledger.events import Cause, Restart
from claimcheck.ledger.row import Row
from claimcheck.messages import Store
from claimcheck.ops import erasure
from tests.library.test_failures import Killed

MARK = {"ExtendedPayloadSize": "5"}


def pointer(bucket="outputs", key="there"):
    where = {"s3BucketName": bucket, "s3Key": key}
    return json.dumps(["software.amazon.payloadoffloading.PayloadS3Pointer", where])


@pytest.fixture
def send(rig):
    """Says whether the message was acknowledged. The senders' bucket is `outputs`."""
    rig.configure(types=None, output_bucket=None, intake={"buckets": ["outputs"], "type": "auto"})
    rig.s3.put_object(Bucket="outputs", Key="there", Body=b"there")
    function = intake._IntakeFunction(lambda claim: None)

    def deliver(body, id=None, attributes=None):
        given = {name: {"stringValue": value} for name, value in (attributes or {}).items()}
        more = {"messageId": id or str(uuid.uuid4()), "messageAttributes": given}
        return rig.deliver(
            lambda event, context: function({"Records": [event["Records"][0] | more]}, context),
            body,
        )

    return deliver


def claims(rig):
    found = []
    for each in rig.s3.list_object_versions(Bucket="payloads").get("Versions", []):
        where = {"Bucket": "payloads", "Key": each["Key"], "VersionId": each["VersionId"]}
        (tag,) = rig.s3.get_object_tagging(**where)["TagSet"]
        found.append((each["Key"], rig.s3.get_object(**where)["Body"].read(), tag["Value"]))
    return found


def test_pointers_checks_and_plain_bodies_become_claims(rig, send):
    bodies = {
        "a": pointer(),
        "b": Store("outputs").check_in(b"inline", type="home").body,
        "c": '{"payload": 7}',
        "d": json.dumps({"Type": "Notification", "Message": "wrapped"}),
        "e": json.dumps({"Service": "Amazon S3", "Event": "s3:TestEvent"}),
    }
    assert all(send(body, id) for id, body in bodies.items())
    assert claims(rig) == [
        ("claims/reader/a", b"there", "auto"),
        ("claims/reader/b", b"inline", "home"),
        ("claims/reader/c", b'{"payload": 7}', "auto"),
        ("claims/reader/d", b"wrapped", "auto"),
    ]
    assert rig.letters() == []


def test_one_message_gives_one_version_even_once_it_is_gone_and_two_give_two(rig, send):
    assert all(send("same", id) for id in "aab")
    assert [key for key, *_ in claims(rig)] == ["claims/reader/a", "claims/reader/b"]
    version = rig.s3.head_object(Bucket="payloads", Key="claims/reader/a")["VersionId"]
    rig.s3.delete_object(Bucket="payloads", Key="claims/reader/a", VersionId=version)
    assert send("same", "a")
    assert len(claims(rig)) == 1


def test_a_death_between_storing_and_committing_makes_no_second_version(rig, send):
    rig.intercepts["PutObject"] = lambda call, _: (call(), (_ for _ in ()).throw(Killed()))
    with pytest.raises(Killed):
        send("text", "a")
    rig.intercepts.clear()
    key = {"key": {"S": "claims/reader/a"}, "version_id": {"S": "message"}}
    rig.dynamodb.update_item(TableName="ledger", Key=key, UpdateExpression="REMOVE lease_until")
    assert (send("text", "a"), len(claims(rig))) == (True, 1)


def changed(rig):
    check = json.loads(Store("outputs", max_message_bytes=0).check_in(b"first", type="auto").body)
    check["payload"]["sha256"] = "0" * 64
    return json.dumps(check)


@pytest.mark.parametrize(
    ("body", "attributes", "reason"),
    [
        (lambda rig: pointer("payloads"), MARK, "bucket_not_allowed"),
        (lambda rig: pointer(key="absent"), MARK, "payload_missing"),
        (changed, {}, "checksum_mismatch"),
        (lambda rig: "no pointer", MARK, "malformed_check"),
        (lambda rig: pointer(key=None), {}, "malformed_check"),
        (lambda rig: Store("outputs").check_in(b"1", type="boat").body, {}, "unknown_type"),
    ],
)
def test_each_fault_is_a_dead_letter_with_its_own_reason(rig, send, body, attributes, reason):
    assert send(sent := body(rig), attributes=attributes)
    (letter,) = rig.letters()
    assert (letter["reason"], letter["body"], claims(rig)) == (reason, sent, [])


def test_an_erased_message_is_not_stored_again_and_its_letter_goes(rig, send):
    rig.publish()
    send("text", "a"), send(pointer(key="absent"), "b")
    for id in "ab":
        assert "intake_source" in rig.cli("erase", f"claims/reader/{id}", "--yes").out
    assert (send("text", "a"), claims(rig), rig.letters()) == (True, [], [])


def test_a_redriven_message_keeps_its_key_and_the_stage_does_not_wait_for_an_intake(rig, send):
    rig.publish()
    send(pointer(key="late"), "first")
    (letter,) = rig.cli("dlq", "list", "--json", expect=1).items
    assert (letter["key"], letter["state"]) == ("claims/reader/first", "dead")
    assert "payload_missing" in rig.cli("status", letter["key"], expect=1).out
    rig.s3.put_object(Bucket="outputs", Key="late", Body=b"late")
    rig.cli("dlq", "redrive", letter["key"])
    (again,) = rig.sqs.receive_message(
        QueueUrl=rig.config.queue_url, MessageAttributeNames=["All"]
    )["Messages"]
    send(
        again["Body"],
        attributes={k: v["StringValue"] for k, v in again["MessageAttributes"].items()},
    )
    assert claims(rig) == [("claims/reader/first", b"late", "auto")]
    assert rig.cli("reconcile", "--older-than=0", "--json").items == []
    assert [x["state"] for x in rig.cli("list", "--json").items if x["consumer"]] == ["done"]


def redriven(rig, send):
    rig.cli("dlq", "redrive")
    reply = rig.sqs.receive_message(QueueUrl=rig.config.queue_url, MessageAttributeNames=["All"])
    (message,) = reply["Messages"]
    attributes = {name: x["StringValue"] for name, x in message["MessageAttributes"].items()}
    return send(message["Body"], attributes=attributes)


def moved_by_the_redrive_policy(rig, body, id):
    attributes = {"claimcheck_message_id": {"DataType": "String", "StringValue": id}}
    rig.sqs.send_message(
        QueueUrl=rig.config.dlq_url, MessageBody=body, MessageAttributes=attributes
    )


def test_a_bad_pointer_is_still_refused_after_a_redrive(rig, send):
    rig.publish()
    send("not a pointer", "m", MARK)
    assert redriven(rig, send)
    assert (claims(rig), rig.reasons()) == ([], ["malformed_check"])


def test_a_message_whose_letter_could_not_be_sent_is_stored_after_a_redrive(rig, send):
    rig.configure(max_attempts=1, retry_base_seconds=0)
    rig.publish()
    rig.fail("PutObject")
    rig.fail("SendMessage")
    assert not send("large", "m")
    rig.intercepts.clear()
    moved_by_the_redrive_policy(rig, "large", "m")
    assert redriven(rig, send)
    assert claims(rig) == [("claims/reader/m", b"large", "auto")]


def test_a_letter_that_kept_its_messages_first_date_is_not_stale(rig, send):
    rig.publish()
    moved_by_the_redrive_policy(rig, "the only copy", "m")
    row = Row("claims/reader/m", "message")
    rig.ledger.apply(row, Restart(Cause.REPLAY, row))
    assert rig.cli("dlq", "discard", "--stale", "--json").items == []
    assert [x["stale"] for x in rig.cli("dlq", "list", "--json", expect=1).items] == [False]


def test_a_message_that_is_only_a_letter_is_found_beside_other_consumers(rig, send):
    own, dlq = rig.config, rig.add_queue("other-dlq")
    rig.configure(name="other", intake=None, dlq_url=dlq)
    rig.publish()
    rig.config = own
    rig.publish()
    moved_by_the_redrive_policy(rig, "the only copy", "m")
    found = rig.cli("dlq", "list", "claims/reader/m", "--json", expect=1).items
    assert [(x["consumer"], x["key"]) for x in found] == [("reader", "claims/reader/m")]
    assert "no claim" in rig.cli("dlq", "list", "claims/reader/other", expect=1).err


def test_a_message_that_is_only_a_letter_can_be_erased(rig, send):
    rig.publish()
    moved_by_the_redrive_policy(rig, "personal", "m")
    assert "no claim" in rig.cli("erase", "claims/reader/other", "--yes", expect=1).err
    (gone,) = rig.cli("erase", "claims/reader/m", "--yes", "--json").json["deleted"]
    assert (gone["kind"], rig.letters()) == ("letter", [])


def test_what_an_intake_stores_while_an_erasure_waits_for_it_is_erased(rig, send, monkeypatch):
    def killed(call, parameters):
        raise Killed

    rig.publish()
    rig.intercepts["PutObject"] = killed
    with pytest.raises(Killed):
        send("personal", "m")
    rig.intercepts.clear()
    stores = [lambda: rig.put(key="claims/reader/m"), lambda: None]
    clock = SimpleNamespace(time=time.time, sleep=lambda seconds: stores.pop(0)())
    monkeypatch.setattr(erasure, "time", clock)
    receipt = rig.cli("erase", "claims/reader/m", "--yes", "--json").json
    assert ([x["kind"] for x in receipt["deleted"]], claims(rig)) == (["row", "payload"], [])


def test_in_a_stage_with_no_types_a_message_becomes_an_untagged_claim(rig, send):
    rig.configure(known_types=[], intake={"buckets": ["outputs"], "type": None})
    assert send("plain", "a")
    where = {"Bucket": "payloads", "Key": "claims/reader/a"}
    assert rig.s3.get_object(**where)["Body"].read() == b"plain"
    assert (rig.s3.get_object_tagging(**where)["TagSet"], rig.letters()) == ([], [])


def test_hours_of_throttling_spend_no_attempt_and_keep_the_message(rig, send):
    rig.fail("PutObject", "SlowDown")
    for _ in range(20):
        assert not send("text", id="m")
        assert not send("text", id="m")  # a duplicate, before it is due
        rig.ahead += 1100
    assert (rig.letters(), rig.take(), max(rig.waits)) == ([], None, 900)
    rig.intercepts.clear()
    assert send("text", id="m")
    assert claims(rig) == [("claims/reader/m", b"text", "auto")]
