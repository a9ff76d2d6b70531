"""In a test, a handler's own boto3 calls on `claim.bucket` are answered from memory."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import boto3
import pytest
from boto3.s3.transfer import TransferConfig
from botocore.client import BaseClient
from botocore.exceptions import ClientError, ParamValidationError
from botocore.httpsession import URLLib3Session
from botocore.stub import Stubber

from claimcheck import Later, Skip, consumer
from claimcheck.testing import Stage, run

KEY = "claims/eu/a.csv"


@pytest.fixture(autouse=True)
def nothing_is_sent(monkeypatch):
    def send(session, request):
        pytest.fail(f"a request left the process: {request.method} {request.url}")

    monkeypatch.setattr(URLLib3Session, "send", send)


@pytest.fixture
def s3():
    """Made before any handler runs, as a handler's module would."""
    return boto3.Session().client("s3")


@pytest.fixture
def memory():
    return Stage()


@pytest.fixture
def inside(memory):
    """Calls a function as the handler of one claim, and gives what it returned or raised."""

    def inside(function, payload=b"0123456789"):
        returned = []
        handler = consumer(lambda claim: returned.append(function(claim)))
        memory.add_consumer("read", handler, prefix="claims/eu/", max_attempts=1)
        memory.upload(payload, key=KEY, tags={"to": "me"}, metadata={"by": "you"})
        memory.settle()
        if memory.failures:
            raise memory.failures[0].error
        return returned[0]

    return inside


def refusal(call, **request):
    with pytest.raises(ClientError) as raised:
        call(**request)
    response = raised.value.response
    return response["Error"]["Code"], response["ResponseMetadata"]["HTTPStatusCode"]


@pytest.mark.variations
@pytest.mark.parametrize(
    ("files", "ending"), [(["a.csv"], ("done", {"lines": 2})), ([], ("skipped", None))]
)
def test_a_handler_can_wait_for_a_neighbour_with_no_mock(memory, s3, files, ending):
    @consumer
    def handler(claim):
        folder, _, name = claim.key.rpartition("/")
        try:
            manifest = s3.get_object(Bucket=claim.bucket, Key=f"{folder}/manifest.json")
        except s3.exceptions.NoSuchKey:
            raise Later(300) from None
        if name not in json.load(manifest["Body"])["files"]:
            raise Skip("not in the manifest")
        return {"lines": sum(1 for _ in claim.open())}

    memory.add_consumer("read", handler, match="*.csv")
    memory.upload(b"one\ntwo\n", key=KEY)
    memory.settle(seconds=3600)
    assert (memory.status(KEY)[0].state, memory.failures) == ("deferred", [])
    memory.upload(json.dumps({"files": files}).encode(), key="claims/eu/manifest.json")
    memory.settle()
    assert (memory.status(KEY)[0].state, memory.status(KEY)[0].result) == ending


def test_every_way_of_reading_gives_the_payload(inside, s3, tmp_path):
    in_parts = {"multipart_threshold": 3, "multipart_chunksize": 3}

    def read(claim):
        place = {"Bucket": claim.bucket, "Key": claim.key}
        found = [b"".join(s3.get_object(**place)["Body"].iter_chunks(4))]
        for options in ({}, in_parts, {"preferred_transfer_client": "crt"}):
            s3.download_file(**place, Filename=tmp_path / "a", Config=TransferConfig(**options))
            found.append((tmp_path / "a").read_bytes())
        stored = boto3.Session().resource("s3").Object(claim.bucket, claim.key)
        stored.wait_until_exists()
        stored.download_fileobj(file := io.BytesIO())
        with ThreadPoolExecutor() as pool:
            found.append(pool.submit(stored.get).result()["Body"].read())
        assert (stored.content_length, stored.version_id) == (10, claim.version_id)
        assert stored.metadata["by"] == "you"
        return [*found, file.getvalue()]

    assert inside(read) == [b"0123456789"] * 6


def test_ranges_and_conditions_are_honoured(inside, s3):
    def read(claim):
        place = {"Bucket": claim.bucket, "Key": claim.key}
        etag = s3.head_object(**place)["ETag"]
        assert [
            refusal(s3.get_object, **place, **more)
            for more in (
                {"Range": "bytes=10-"},
                {"IfMatch": '"other"'},
                {"IfNoneMatch": etag},
                {"IfUnmodifiedSince": datetime(2000, 1, 1, tzinfo=UTC)},
            )
        ] == [
            ("InvalidRange", 416),
            ("PreconditionFailed", 412),
            ("304", 304),
            ("PreconditionFailed", 412),
        ]
        parts = [s3.get_object(**place, Range=f"bytes={x}") for x in ("2-3", "8-99", "-1")]
        return [(each["Body"].read(), each["ContentRange"]) for each in parts]

    assert inside(read) == [
        (b"23", "bytes 2-3/10"),
        (b"89", "bytes 8-9/10"),
        (b"9", "bytes 9-9/10"),
    ]


def test_a_handler_may_do_only_what_its_role_could(memory, inside, s3):
    memory.upload(b"theirs", key="claims/us/a.csv")

    def attempt(claim):
        place = {"Bucket": claim.bucket, "Key": claim.key}
        denied = [
            refusal(s3.get_object, **place | {"Key": "claims/us/a.csv"}),
            refusal(s3.get_object_tagging, **place),
            refusal(s3.put_object, **place, Body=b"new"),
            refusal(s3.put_object_tagging, **place, Tagging={"TagSet": []}),
            refusal(s3.delete_object, **place),
            refusal(s3.copy_object, **place, CopySource=dict(place)),
            refusal(s3.create_multipart_upload, **place),
            refusal(s3.upload_fileobj, **place, Fileobj=io.BytesIO(b"new")),
            refusal(s3.get_bucket_location, Bucket=claim.bucket),
        ]
        assert set(denied) == {("AccessDenied", 403)}
        assert refusal(s3.head_object, **place | {"Key": "claims/us/a.csv"}) == ("403", 403)
        assert refusal(s3.head_object, **place | {"Key": "claims/eu/no"}) == ("404", 404)
        with pytest.raises(ParamValidationError):
            s3.get_object(**place, Misspelt=1)
        return s3.get_object_tagging(**place, VersionId=claim.version_id)["TagSet"]

    assert inside(attempt) == [{"Key": "to", "Value": "me"}]
    assert memory.open(KEY).read() == b"0123456789"


@pytest.mark.variations
@pytest.mark.parametrize("size", [1, 2, 1000])
def test_listings_have_pages_and_folders(memory, inside, s3, size):
    for key in ("b+c d.csv", "b+c d.csv", "gone", "m/1", "m/2", "z"):
        memory.upload(b"1", key=f"claims/eu/{key}", event="never")
    memory.delete("claims/eu/gone")

    def listed(claim):
        def names(operation, path, **more):
            pages = s3.get_paginator(operation).paginate(
                Bucket=claim.bucket,
                Prefix="claims/eu/",
                PaginationConfig={"PageSize": size},
                **more,
            )
            return [each.removeprefix("claims/eu/") for each in pages.search(path) if each]

        for operation in ("list_objects", "list_objects_v2"):
            assert names(operation, "Contents[].Key") == ["a.csv", "b+c d.csv", "m/1", "m/2", "z"]
            assert names(operation, "Contents[].Key", Delimiter="/") == ["a.csv", "b+c d.csv", "z"]
            assert names(operation, "CommonPrefixes[].Prefix", Delimiter="/") == ["m/"]
        versions = names("list_object_versions", "Versions[].Key", Delimiter="/")
        assert versions == ["a.csv", "b+c d.csv", "b+c d.csv", "gone", "z"]
        assert names("list_object_versions", "DeleteMarkers[].Key") == ["gone"]
        assert "Contents" not in s3.list_objects_v2(Bucket=claim.bucket, Prefix="claims/us/")
        return [x.size for x in boto3.Session().resource("s3").Bucket(claim.bucket).objects.all()]

    assert inside(listed) == [10, 1, 1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, 9 * 2**20])
def test_other_buckets_and_services_are_the_users_own(moto, inside, size):
    session, payload = boto3.Session(), b"x" * size
    s3, sqs = session.client("s3"), session.client("sqs")
    s3.create_bucket(Bucket="mine")

    def work(claim):
        s3.put_object(Bucket="mine", Key="put", Body=b"put")
        s3.copy({"Bucket": claim.bucket, "Key": claim.key}, "mine", "copy")
        return sqs.create_queue(QueueName="mine")["QueueUrl"]

    assert inside(work, payload).endswith("/mine")
    stored = [s3.get_object(Bucket="mine", Key=key)["Body"].read() for key in ("put", "copy")]
    assert stored == [b"put", payload]


def test_run_answers_for_its_one_payload_and_then_leaves_botocore_as_it_was(s3):
    before = dict(vars(BaseClient))

    @consumer
    def handler(claim):
        place = {"Bucket": claim.bucket, "Key": claim.key}
        with pytest.raises(s3.exceptions.NoSuchKey):
            s3.get_object(**place | {"Key": "claims/manifest.json"})
        assert refusal(s3.put_object, **place) == ("AccessDenied", 403)
        found = s3.get_object(**place, VersionId=claim.version_id)
        return [found["Body"].read().decode(), found["Metadata"]["by"]]

    assert run(handler, b"text", metadata={"by": "you"}).result == ["text", "you"]
    assert dict(vars(BaseClient)) == before


def test_a_users_stub_comes_first(s3):
    handler = consumer(lambda claim: s3.head_object(Bucket=claim.bucket, Key="b")["ETag"])
    with Stubber(s3) as stubber:
        stubber.add_response("head_object", {"ETag": "stubbed"})
        assert run(handler, b"").result == "stubbed"


def test_if_absent_leaves_a_taken_key_alone_and_sends_no_event(memory, reader):
    memory.add_consumer("read", reader)
    sent = [memory.upload(text, key=KEY, if_absent=True) for text in (b"first", b"second")]
    memory.settle()
    assert ([each.created for each in sent], reader.seen) == ([True, False], [b"first"])
    assert memory.usage["deliveries"] == 1
