"""Every reason for a dead letter, in the deployed system."""

import json

import pytest

from claimcheck.stage.names import find_version
from tests.support.claims import clean_files, form, zipped
from tests.support.rig import s3_event
from tests.support.stage import eventually

ASSESSOR = "damage-assessment"


def reason_of(stage, claim, consumer):
    (row,) = stage.settled(claim, consumer, ["dead"])
    (letter,) = stage.letters(claim, "--consumer", consumer)
    assert (letter["reason"], letter["state"]) == (row.reason, "dead")
    assert letter["detail"]
    return row.reason


@pytest.mark.parametrize(
    ("body", "metadata", "reason"),
    [
        (b"reject", {}, "rejected"),
        (b"set", {}, "rejected"),
        (b"raise", {}, "retries_exhausted"),
        (b"x" * 1001, {}, "too_large"),
        (b"fine", {"sha256": "0" * 64}, "checksum_mismatch"),
    ],
    ids=["reject", "set", "raise", "large", "mismatch"],
)
def test_reasons_that_lie_in_the_payload(stage, body, metadata, reason):
    key = f"probe/{body[:6].decode()}"
    stage.put(key, body, Metadata=metadata)
    assert reason_of(stage, key, "probe") == reason


def test_malformed_check(stage):
    stage.sqs.send_message(QueueUrl=stage.config("probe").queue_url, MessageBody="hello")
    (letter,) = eventually(lambda: stage.letters("--consumer=probe", "--reason=malformed_check"))
    assert (letter["key"], letter["state"], letter["payload_readable"]) == (None, None, False)
    stage.cli("dlq", "discard", "--consumer=probe", "--reason=malformed_check", "--yes")
    assert stage.letters("--consumer=probe", "--reason=malformed_check") == []


def test_payload_missing(stage):
    stage.cli("pause", "probe")
    version = stage.put("probe/purged")
    stage.settled("probe/purged", "archive")
    stage.s3.delete_object(Bucket=stage.bucket, Key="probe/purged", VersionId=version)
    stage.cli("resume", "probe")
    (letter,) = eventually(lambda: stage.letters("probe/purged", "--consumer=probe"))
    assert (letter["reason"], letter["payload_readable"]) == ("payload_missing", False)


def test_untagged_is_dead_for_one_consumer_and_archived_by_the_other(stage):
    assert reason_of(stage, "never-tagged", ASSESSOR) == "untagged"
    assert stage.settled("never-tagged", "archive")[0].state == "done"


def test_undeliverable(stage):
    """The emulator has no rule DLQs, so this letter is written as EventBridge writes it."""
    said = {"ERROR_CODE": "NO_PERMISSIONS", "ERROR_MESSAGE": "Access denied", "RULE_ARN": "arn"}
    stage.sqs.send_message(
        QueueUrl=stage.config("probe").dlq_url,
        MessageBody=json.dumps(s3_event(stage.bucket, "probe/undelivered", "v1", 1)),
        MessageAttributes={k: {"DataType": "String", "StringValue": v} for k, v in said.items()},
    )
    (letter,) = stage.letters("--consumer=probe", "--reason=undeliverable")
    assert (letter["key"], letter["state"]) == ("probe/undelivered", "pending")
    assert "NO_PERMISSIONS" in letter["detail"]


def test_receives_exhausted_even_with_an_earlier_letters_attributes(stage):
    stage.cli("pause", "probe")
    queue = stage.config("probe").queue_url
    stage.put("probe/stuck", b"fine")
    eventually(lambda: stage.depth(queue))
    stage.sqs.purge_queue(QueueUrl=queue)
    stage.sqs.send_message(
        QueueUrl=queue,
        MessageBody=find_version(stage.deployment, "probe/stuck").check.to_body(),
        MessageAttributes={"reason": {"DataType": "String", "StringValue": "rejected"}},
    )
    while stage.sqs.receive_message(QueueUrl=queue, VisibilityTimeout=0).get("Messages"):
        pass
    stage.cli("resume", "probe")
    (letter,) = stage.letters("probe/stuck", "--consumer=probe")
    assert (letter["reason"], letter["payload_readable"]) == ("receives_exhausted", True)
    stage.cli("dlq", "redrive", "probe/stuck", "--consumer=probe")
    assert stage.settled("probe/stuck", "probe")[0].state == "done"


def test_contents_reach_no_log_line_and_no_letter(stage):
    marker = "MARKER-4417"
    described = form(description=marker, claimId=marker, lossDate=f"1 May 2025 10:00 {marker[:5]}")
    files = clean_files() | {"claim.json": described, f"{marker}.jpg": marker}
    locked = bytearray(zipped({f"{marker}.jpg": marker}))
    locked[locked.rindex(b"PK\x01\x02") + 8] |= 1
    stage.put("claims/marked.zip", zipped(files), "auto")
    stage.put("claims/marked-locked.zip", bytes(locked), "auto")
    stage.put("probe/marked", f"raise {marker}".encode())
    assert marker.encode() in stage.output(ASSESSOR, stage.settled("marked", ASSESSOR)[0])
    assert reason_of(stage, "marked-locked", ASSESSOR) == "rejected"
    assert reason_of(stage, "probe/marked", "probe") == "retries_exhausted"
    seen = ""
    for consumer in (ASSESSOR, "archive", "probe"):
        seen += "\n".join(stage.log(consumer))
        seen += json.dumps(
            stage.sqs.receive_message(
                QueueUrl=stage.config(consumer).dlq_url,
                MaxNumberOfMessages=10,
                MessageAttributeNames=["All"],
                VisibilityTimeout=0,
            )
        )
    seen += json.dumps(stage.letters())
    assert all(key in seen for key in ("claims/marked.zip", "marked-locked", "RuntimeError"))
    assert marker[:5] not in seen


def test_crashed(stage):
    assert reason_of(stage, "crash/always", "crasher") == "crashed"
