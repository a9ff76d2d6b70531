"""What a message says beside its payload reaches the handler, and no stream is stored cut short."""

import base64
import io
import json
import os
import tempfile
import time
import uuid
from unittest import mock

import pytest

from claimcheck import consumer
from claimcheck.functions import intake
from claimcheck.messages import Store
from claimcheck.model.config import INTAKES_VARIABLE
from claimcheck.model.errors import UsageError
from claimcheck.producer import Producer
from claimcheck.s3.files import rereadable
from claimcheck.sweep.letters import tend_letters
from tests.library.test_intake import claims, pointer
from tests.support.rig import s3_event

# As many as SQS allows, and some with the names of a letter's own.
SENT = {"reason": "mine", "detail": "Zoë", "blob": b"\0\xff"} | dict.fromkeys("abcdefg", "1")


def for_sqs(attributes):
    return {
        name: {"DataType": "Binary", "BinaryValue": x}
        if isinstance(x, bytes)
        else {"DataType": "String", "StringValue": x}
        for name, x in attributes.items()
    }


@pytest.fixture
def send(rig, monkeypatch):
    monkeypatch.setenv(INTAKES_VARIABLE, rig.config.name)
    rig.configure(types=None, output_bucket=None, intake={"buckets": ["outputs"], "type": "auto"})
    rig.publish()

    def deliver(body, attributes=None):
        given = {
            name: {"binaryValue": base64.b64encode(x["BinaryValue"]).decode()}
            if "BinaryValue" in x
            else {"stringValue": x["StringValue"]}
            for name, x in (attributes or {}).items()
        }
        assert rig.deliver(intake._IntakeFunction(lambda claim: None), body, attributes=given)

    return deliver


def handled(rig):
    """The message and the metadata's names, as a handler sees them on the only payload."""
    (stored,) = rig.s3.list_object_versions(Bucket="payloads")["Versions"]
    rig.configure(intake=None, table="the handler's own")
    seen = []
    handler = consumer(lambda claim: seen.append((claim.message, list(claim.metadata))))
    assert rig.deliver(handler, s3_event("payloads", stored["Key"], stored["VersionId"], 1))
    ((message, names),) = seen
    assert names == ["sha256"]
    return message


def test_attributes_and_fields_reach_the_handler(rig, send):
    check = Store("outputs").check_in(b"1", type="home", id="7", fields={"to": ["Zoë", 1]})
    send(check.body, for_sqs(SENT))
    message = handled(rig)
    assert (message.attributes, message.fields) == (SENT, {"claimId": "7", "to": ["Zoë", 1]})


def test_the_attributes_in_an_envelope_reach_the_handler(rig, send):
    inner = {"n": {"Type": "Number", "Value": "1"}, "b": {"Type": "Binary", "Value": "AP8="}}
    send(json.dumps({"Type": "Notification", "Message": "text", "MessageAttributes": inner}))
    assert handled(rig).attributes == {"n": "1", "b": b"\0\xff"}


def test_an_upload_or_an_earlier_releases_payload_has_no_message(rig):
    rig.put()
    assert handled(rig) is None


@pytest.mark.parametrize("by_policy", [False, True])
@pytest.mark.parametrize("renewed", [False, True])
@pytest.mark.parametrize("in_console", [False, True])
def test_attributes_outlive_a_dead_letter(rig, send, deployment, by_policy, renewed, in_console):
    sent = dict(list(SENT.items())[:9]) | {"ExtendedPayloadSize": "1"}
    if by_policy:
        where = {"QueueUrl": rig.config.dlq_url, "MessageBody": pointer()}
        rig.sqs.send_message(**where, MessageAttributes=for_sqs(sent))
    else:
        send(pointer(), for_sqs(sent))
    if renewed:
        with mock.patch("claimcheck.sweep.letters.time", wraps=time) as clock:
            clock.time = lambda: time.time() + 10 * 86_400
            tend_letters(deployment, deployment.consumers[0], mock.Mock(), 0)
        assert "first_sent_at" in rig.letters()[0]
    rig.s3.put_object(Bucket="outputs", Key="there", Body=b"1")
    if not in_console:
        rig.cli("dlq", "redrive")
    again = rig.take(rig.config.dlq_url if in_console else None)
    send(again["Body"], again["MessageAttributes"])
    assert handled(rig).attributes == sent


def test_what_does_not_fit_is_a_dead_letter_that_says_so(rig, send):
    send("text", for_sqs({"big": os.urandom(3000)}))
    (letter,) = rig.letters()
    assert (letter["reason"], claims(rig)) == ("too_large", [])
    assert "attributes and fields" in letter["detail"]


def test_a_body_with_more_than_a_pointer_is_the_payload(rig, send):
    send(body := json.dumps({"s3BucketName": "b", "s3Key": "k", "amount": 12}))
    assert [data for _, data, _ in claims(rig)] == [body.encode()]


@pytest.mark.parametrize(("sent", "stored"), [("home", "home"), ("OrderCreated", "auto")])
def test_an_extended_pointer_gives_a_listed_type_and_takes_one_file(rig, send, sent, stored):
    check = Store("outputs").check_in("text", type=sent, format="extended")
    with mock.patch.object(tempfile, "TemporaryFile", wraps=tempfile.TemporaryFile) as files:
        send(check.body, check.attributes)
    assert ([type for *_, type in claims(rig)], files.call_count) == ([stored], 1)


def test_extended_pointers_with_one_id_redeem_their_own_payloads(rig):
    store, id = Store("outputs"), str(uuid.uuid4())
    checks = [store.check_in(x, type="auto", id=id, format="extended") for x in "ab"]
    assert [store.redeem(each.body).read() for each in checks] == [b"a", b"b"]


@pytest.mark.parametrize("call", ["check_in", "upload", "prepare"])
def test_a_drained_pipe_is_refused(rig, call):
    owner = Store("outputs") if call == "check_in" else Producer(bucket="payloads", types=["auto"])
    reading, writing = os.pipe()
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe, pytest.raises(UsageError, match="pipe"):
        getattr(owner, call)(pipe, type="auto", id="a")


def test_a_failed_call_leaves_a_file_where_it_stood():
    (file := io.BytesIO(b"head body")).seek(5)
    with pytest.raises(ConnectionError), rereadable(file):
        raise ConnectionError
    assert file.read() == b"body"


def test_a_pipe_that_a_failed_call_half_read_is_refused():
    pipe = mock.Mock(
        seekable=lambda: False, read=mock.Mock(side_effect=[b"a", EOFError, b"b", b""])
    )
    with pytest.raises(EOFError), rereadable(pipe):
        pass
    with pytest.raises(UsageError, match="pipe"), rereadable(pipe):
        pass
