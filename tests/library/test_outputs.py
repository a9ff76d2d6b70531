import pytest

from claimcheck import consumer
from claimcheck.model.names import output_key
from claimcheck.runtime import outputs
from functions.archive import handler as archive_module
from tests.support.rig import aws_error


@pytest.fixture
def archive(rig):
    rig.configure(types=None, max_payload_bytes=10 * 2**30)
    return consumer(archive_module.handler.__wrapped__)


def stored(rig, event):
    return rig.s3.get_object(Bucket="outputs", Key=rig.row(event).result["output_key"])


def copies(rig):
    return rig.s3.list_object_versions(Bucket="outputs").get("Versions", [])


def test_the_archive_keeps_bytes_metadata_and_tags(rig, archive):
    event = rig.put(
        b"bytes", tags="claim-type=auto&by=a%2Bb%20c", Metadata={"a": "1"}, ContentType="text/csv"
    )
    rig.deliver(archive, event)
    copy = stored(rig, event)
    assert (copy["Body"].read(), copy["ContentType"]) == (b"bytes", "text/csv")
    assert copy["Metadata"]["a"] == "1"
    tags = rig.s3.get_object_tagging(Bucket="outputs", Key=copies(rig)[0]["Key"])["TagSet"]
    assert {tag["Key"]: tag["Value"] for tag in tags} == {"claim-type": "auto", "by": "a+b c"}


@pytest.mark.parametrize(
    ("name", "given", "kind"),
    [
        ("a.json", None, "application/json"),
        ("a.json.gz", None, "application/octet-stream"),
        ("a.json", "text/plain", "text/plain"),
    ],
)
def test_an_outputs_type_is_the_given_one_or_follows_its_name(rig, name, given, kind):
    handler = consumer(lambda claim: {"output_key": claim.write_output(name, b"1", given)})
    rig.deliver(handler, event := rig.put())
    assert stored(rig, event)["ContentType"] == kind


def test_a_repeat_makes_no_second_copy_and_an_overwrite_keeps_both(rig, archive):
    first, second = rig.put(b"one"), rig.put(b"two")
    rig.deliver(archive, first)
    rig.deliver(archive, second)
    rig.restart(first)
    rig.deliver(archive, first)
    assert [stored(rig, each)["Body"].read() for each in (first, second)] == [b"one", b"two"]
    assert len(copies(rig)) == 2


def test_losing_the_race_to_copy_is_success(rig, archive):
    def taken(call, parameters):
        assert (parameters["IfNoneMatch"], parameters["AnnotationDirective"]) == ("*", "EXCLUDE")
        raise aws_error("PreconditionFailed")

    event = rig.put()
    rig.intercepts["CopyObject"] = taken
    rig.deliver(archive, event)
    assert rig.row(event).state == "done"


def test_the_longest_keys_get_distinct_output_keys_that_fit(rig, archive):
    events = [rig.put(key="ก" * 341 + last) for last in "ab"]
    for event in events:
        rig.deliver(archive, event)
    keys = {rig.row(event).result["output_key"] for event in events}
    assert len(keys) == 2
    assert max(len(key.encode()) for key in keys) <= 1024


def test_output_keys_are_a_stored_format():
    key = output_key("claims/7f3a.zip", "3/L4k+q", "payload")
    assert key == "claims/7f3a.zip~ce0cf73d37a0da4b/3%2FL4k%2Bq/payload"


def test_a_payload_that_fails_verification_is_not_archived(rig, archive):
    rig.deliver(archive, rig.put(Metadata={"sha256": "0" * 64}))
    assert (rig.reasons(), copies(rig)) == (["checksum_mismatch"], [])


def test_metadata_at_s3s_limit_is_copied_whole(rig, archive):
    event = rig.put(Metadata={"long": "x" * 2030})
    rig.deliver(archive, event)
    assert stored(rig, event)["Metadata"] == {"long": "x" * 2030}


@pytest.fixture
def large(rig, monkeypatch):
    """S3's 5 GB, scaled down to what a test can hold."""
    monkeypatch.setattr(outputs, "MAX_SINGLE_COPY_BYTES", 2**20)
    monkeypatch.setattr(outputs, "COPY_PART_BYTES", 5 * 2**20)
    body = bytes(range(251)) * 45_000
    return body, rig.put(body, Metadata={"a": "1"})


def test_a_large_payload_is_copied_in_parts_with_its_tags(rig, archive, large):
    body, event = large
    rig.deliver(archive, event)
    assert (rig.calls.count("UploadPartCopy"), rig.calls.count("CopyObject")) == (3, 0)
    copy = stored(rig, event)
    assert (copy["Body"].read() == body, copy["Metadata"]["a"], copy["TagCount"]) == (True, "1", 1)


def test_a_failed_copy_leaves_no_parts(rig, archive, large):
    rig.fail("UploadPartCopy", times=1)
    assert not rig.deliver(archive, large[1])
    assert "Uploads" not in rig.s3.list_multipart_uploads(Bucket="outputs")


def test_writing_with_no_output_bucket_says_what_to_set(rig):
    rig.configure(output_bucket=None)
    rig.deliver(consumer(lambda claim: claim.write_output("a.txt", "text")), rig.put())
    assert "output=True" in rig.letters()[0]["detail"]
