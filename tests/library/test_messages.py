"""Checking in and redeeming: the forms, the refusals and the errors."""

import hashlib
import io
import json
import subprocess
import sys

import pytest

from claimcheck import ClaimCheckError, messages
from claimcheck.messages import NotACheck, RedeemError, Store, wire
from claimcheck.model.errors import UsageError
from tests.support.messages import BUCKET, OTHER, POINTER, envelope, keys, redeemed
from tests.support.messages import s3 as s3
from tests.support.rig import s3_event

KEY = "a b+é"


def ref(key=KEY, bucket=BUCKET, **more):
    return {"claimId": "a", "payload": {"ref": f"s3://{bucket}/{key}", **more}}


def classic(name="ObjectCreated:Put", **more):
    found = {"bucket": {"name": BUCKET}, "object": {"key": "a+b%2B%C3%A9", **more}}
    return {"Records": [{"eventName": name, "s3": found}]}


def test_a_check_names_the_version_and_holds_the_fields(s3):
    store = Store(BUCKET, prefix="p/", max_message_bytes=0)
    check = store.check_in("é", type="auto", id="7f3a", fields={"region": "eu"})
    version = s3.head_object(Bucket=BUCKET, Key="p/7f3a")["VersionId"]
    digest = hashlib.sha256("é".encode()).hexdigest()
    payload = {"ref": f"s3://{BUCKET}/p/7f3a", "versionId": version, "size": 2, "sha256": digest}
    expected = {"claimId": "7f3a", "type": "auto", "region": "eu", "payload": payload}
    assert json.loads(check.body) == expected
    assert check.attributes == {"type": {"DataType": "String", "StringValue": "auto"}}
    store.check_in("later", type="auto", id="7f3a")
    assert redeemed(store, check.body) == "é".encode()


def test_every_kind_of_source_is_written_again_under_its_digest(s3, tmp_path):
    (path := tmp_path / "file").write_bytes(data := str(path).encode())
    store = Store(BUCKET, max_message_bytes=0)
    for source in (data, bytearray(data), data.decode(), path, io.BytesIO(data)):
        assert redeemed(store, store.check_in(source, type="auto").body) == data
    assert keys(s3) == [hashlib.sha256(data).hexdigest()] * 5


def test_every_form_is_read_bare_as_bytes_and_in_an_envelope(s3):
    version = s3.put_object(Bucket=BUCKET, Key=KEY, Body=b"first")["VersionId"]
    s3.put_object(Bucket=BUCKET, Key=KEY, Body=b"newest")
    s3.put_object(Bucket=OTHER, Key=KEY, Body=b"other")
    where = {"s3BucketName": BUCKET, "s3Key": KEY}
    forms = {
        b"first": [
            ref(versionId=version),
            classic(versionId=version, size=5),
            s3_event(BUCKET, KEY, version, 5),
        ],
        b"newest": [[POINTER, where], where, classic(), {"claimId": "a", "payload": {"ref": KEY}}],
        b"other": [ref(bucket=OTHER), f"s3://{OTHER}/{KEY}"],
    }
    store = Store(BUCKET, also_read=[OTHER])
    for expected, values in forms.items():
        for value in values:
            body = value if isinstance(value, str) else json.dumps(value)
            assert {redeemed(store, x) for x in (body, body.encode(), envelope(body))} == {expected}


@pytest.mark.parametrize(
    "fields",
    [{"Type": "Notification", "Message": "x"}, {"Event": "s3:TestEvent"}, {"s3BucketName": OTHER}],
)
def test_fields_cannot_make_a_check_pass_for_another_form(s3, fields):
    body = (store := Store(BUCKET)).check_in(b"ours", type="home", fields=fields).body
    assert redeemed(store, body) == b"ours"
    assert (wire.declared_type(envelope(body)), wire.is_test_event(body)) == ("home", False)


@pytest.mark.parametrize(
    ("value", "error", "reason"),
    [
        (ref(bucket=OTHER), "BucketNotAllowed", "bucket_not_allowed"),
        (ref("absent"), "PayloadMissing", "payload_missing"),
        (ref(versionId="gone"), "PayloadMissing", "payload_missing"),
        (ref(sha256="0" * 64), "ChecksumMismatch", "checksum_mismatch"),
        (classic(size=4), "ChecksumMismatch", "checksum_mismatch"),
        ({"payload": {"inline": "", "sha256": "0" * 64}}, "ChecksumMismatch", "checksum_mismatch"),
        (ref("long"), "TooLarge", "too_large"),
        ({"claimId": "a", "payload": {"inline": "A" * 8}}, "TooLarge", "too_large"),
        (ref("archived"), "PayloadUnreadable", "payload_unreadable"),
        ("hello", "NotACheck", "malformed_check"),
    ],
)
def test_each_fault_has_its_own_error(s3, value, error, reason):
    for bucket in (BUCKET, OTHER):
        s3.put_object(Bucket=bucket, Key=KEY, Body=b"there")
    s3.put_object(Bucket=BUCKET, Key="long", Body=b"longer")
    s3.put_object(Bucket=BUCKET, Key="archived", Body=b"", StorageClass="GLACIER")
    with pytest.raises(ClaimCheckError) as caught:
        Store(BUCKET).redeem(json.dumps(value), max_bytes=5)
    assert (type(caught.value), caught.value.reason) == (getattr(messages, error), reason)


def test_a_payload_replaced_along_with_its_metadata_is_a_mismatch(s3):
    store = Store(OTHER, max_message_bytes=0)  # not versioned
    first, second = (store.check_in(x, type="auto", id="a").body for x in (b"one", b"two"))
    assert redeemed(store, second) == b"two"
    with pytest.raises(messages.ChecksumMismatch):
        store.redeem(first)


@pytest.mark.parametrize(
    "text",
    ["", "hi", "[1, 2]", '{"claimId": "a", "type": "b"}', '{"payload": {"ref": "refs/heads/a"}}'],
)
def test_an_ordinary_message_keeps_its_text(s3, text):
    for body in (text, envelope(text)):
        with pytest.raises(NotACheck) as caught:
            Store(BUCKET).redeem(body)
        assert (caught.value.plain_text, wire.declared_type(body)) == (text, None)


@pytest.mark.parametrize(
    "body",
    [
        json.dumps(ref())[:-3],
        f'["{POINTER}", {{"s3Buc',
        envelope("text", MessageAttributes={"ExtendedPayloadSize": {}}),
        envelope("\ud800"),
        *map(json.dumps, [[POINTER], {"s3BucketName": BUCKET}, ref(size=True), ref(inline="")]),
        *map(json.dumps, [ref(f"a/../../{OTHER}/a"), ref("k" * 1025), ref(versionId="")]),
        json.dumps(classic("ObjectRemoved:Delete")),
        json.dumps({"Records": classic()["Records"] * 2}),
    ],
    ids=lambda body: body[:40],
)
def test_a_broken_check_does_not_pass_for_plain_text(s3, body):
    with pytest.raises(RedeemError) as caught:
        Store(BUCKET).redeem(body)
    assert (caught.value.reason, caught.value.plain_text) == ("malformed_check", None)


@pytest.mark.parametrize(
    ("wrong", "says"),
    [
        ({"payload": {"a": 1}}, "binary stream"),
        ({"payload": io.StringIO("a")}, "binary stream"),
        ({"payload": "\ud800"}, "surrogate"),
        ({"type": " "}, "blank"),
        ({"type": "a&b"}, "S3 allows only"),
        ({"id": "../a"}, "slash"),
        ({"id": ""}, "empty"),
        ({"fields": {"payload": 1}}, "itself sets"),
        ({"fields": {"a": float("nan")}}, "JSON cannot"),
        ({"fields": {"a": "x" * 2**16}}, "max_message_bytes"),
        ({"format": "java"}, "the format is"),
        ({"format": "extended", "fields": {"a": 1}}, "no room"),
        ({"format": "extended", "payload": b"a\xc3"}, "only UTF-8"),
    ],
)
def test_a_wrong_request_is_refused_before_anything_is_stored(s3, wrong, says):
    with pytest.raises(UsageError, match=says):
        Store(BUCKET).check_in(**{"payload": b"x" * 2**16, "type": "auto"} | wrong)
    assert keys(s3) == []


@pytest.mark.parametrize("wrong", [{"also_read": OTHER}, {"max_message_bytes": -1}, {"bucket": ""}])
def test_a_wrong_option_is_refused(wrong):
    with pytest.raises(UsageError):
        Store(**{"bucket": BUCKET} | wrong)


@pytest.mark.slow
def test_a_store_loads_no_stage_and_no_framework():
    program = "import sys, claimcheck.messages as m; m.Store('b'); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "claimcheck.messages.store" in loaded
    assert not loaded & {"claimcheck.stage", "aws_cdk", "aws_lambda_powertools", "typer", "rich"}
