"""Two buckets, for tests of checks in messages. Only the first is versioned."""

import json

import pytest

from tests.support.fast_moto import shared_session

BUCKET, OTHER = "ours", "other"
POINTER = "software.amazon.payloadoffloading.PayloadS3Pointer"


@pytest.fixture
def s3(account):
    client = shared_session().client("s3", region_name="us-east-1")
    for bucket in (BUCKET, OTHER):
        client.create_bucket(Bucket=bucket)
    client.put_bucket_versioning(Bucket=BUCKET, VersioningConfiguration={"Status": "Enabled"})
    return client


def keys(s3):
    return [each["Key"] for each in s3.list_object_versions(Bucket=BUCKET).get("Versions", [])]


def redeemed(store, body):
    with store.redeem(body) as file:
        assert file.seekable()
        return file.read()


def envelope(body, **more):
    return json.dumps({"Type": "Notification", "Message": body, **more})
