"""Uploads, from any client, to their results."""

import io
import json
import os
import shutil
import subprocess

import pytest

from claimcheck.stage.names import find_version
from claimcheck.stage.queues import send_checks
from tests.support.claims import SAMPLES, form, zipped
from tests.support.stage import eventually

ASSESSOR = "damage-assessment"


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the sample photos")
def test_real_photos_sent_with_plain_boto3_are_assessed_and_archived_byte_for_byte(stage):
    photos = {path.name: path.read_bytes() for path in (SAMPLES / "photos").iterdir()}
    body = zipped({"claim.json": form(lossDate="2001-01-01")} | photos)
    tagged = {"Tagging": "claim-type=auto"}
    stage.s3.upload_fileobj(io.BytesIO(body), stage.bucket, "claims/real.zip", ExtraArgs=tagged)
    (assessed,), (archived,) = stage.settled("real", ASSESSOR), stage.settled("real", "archive")
    assert stage.output("archive", archived) == body
    document = json.loads(stage.output(ASSESSOR, assessed))
    assert (document["verdict"], len(document["photos"])) == ("ready_for_adjuster", len(photos))
    assert assessed.integrity == archived.integrity == "s3_checksum"


def test_a_multipart_upload_with_uneven_parts_is_verified_by_its_composite_checksum(stage):
    target = {"Bucket": stage.bucket, "Key": "claims/uneven.zip"}
    created = stage.s3.create_multipart_upload(
        **target, ChecksumAlgorithm="SHA256", Tagging="claim-type=home"
    )
    target["UploadId"] = created["UploadId"]
    bodies, parts = [os.urandom(size) for size in (6 * 2**20 + 1, 5 * 2**20, 3)], []
    for number, body in enumerate(bodies, 1):
        sent = stage.s3.upload_part(
            **target, PartNumber=number, Body=body, ChecksumAlgorithm="SHA256"
        )
        parts.append({"PartNumber": number} | {k: sent[k] for k in ("ETag", "ChecksumSHA256")})
    stage.s3.complete_multipart_upload(**target, MultipartUpload={"Parts": parts})
    (archived,) = stage.settled("uneven", "archive")
    assert archived.integrity == "s3_checksum"
    assert stage.output("archive", archived) == b"".join(bodies)
    assert "s3_checksum" in stage.cli("status", "uneven").out


def test_two_quick_uploads_to_one_key_are_each_processed_once(stage):
    key, first = "claims/twice.zip", zipped()
    versions = [stage.put(key, first, "auto"), stage.put(key, b"second", "home")]
    archived = stage.settled(key, "archive")
    assert [stage.output("archive", each) for each in archived] == [b"second", first]
    assert [each.state for each in stage.settled(key, ASSESSOR)] == ["skipped", "done"]
    items = stage.cli("status", "twice", "--json").items
    assert {
        (x["version_id"], x["latest"], x["attempts"]) for x in items if x["consumer"] != "report"
    } == {
        (versions[0], False, 1),
        (versions[1], True, 1),
    }


def test_awkward_names_are_different_claims(stage):
    keys = [f"claims/{name}.zip" for name in ("a+b", "a b", "a%2Bb", "ใบเคลม")]
    for key in keys:
        stage.put(key, key.encode())
    for key in keys:
        (archived,) = stage.settled(f"s3://{stage.bucket}/{key}", "archive")
        assert stage.output("archive", archived) == key.encode()


def test_only_a_completed_object_starts_anything(stage):
    version = stage.put("quiet/kept")
    stage.settled("quiet/kept", "archive")
    kept = {"Bucket": stage.bucket, "Key": "quiet/kept"}
    stage.put("quiet/folder/", b"")
    stage.put("probe/folder/", b"")
    unfinished = {"Bucket": stage.bucket, "Key": "quiet/unfinished"}
    upload = stage.s3.create_multipart_upload(**unfinished)["UploadId"]
    stage.s3.upload_part(**unfinished, UploadId=upload, PartNumber=1, Body=b"part")
    stage.s3.put_object_tagging(**kept, Tagging={"TagSet": [{"Key": "a", "Value": "b"}]})
    stage.s3.delete_object(**kept)
    last = stage.put("quiet/last")

    def deliveries():
        seen = [each for each in stage.outcomes("archive") if each[0].startswith("quiet/")]
        return len(seen) > 1 and not stage.depth(stage.config("archive").queue_url) and seen

    assert eventually(deliveries) == [("quiet/kept", version, "done"), ("quiet/last", last, "done")]
    eventually(lambda: ("probe/folder/", "ignored") in [o[::2] for o in stage.outcomes("probe")])


def test_a_repeated_event_is_ignored(stage):
    version = stage.put("claims/repeat.zip")
    stage.settled("repeat", "archive")
    body = find_version(stage.deployment, "repeat").check.to_body()
    send_checks(stage.sqs, stage.deployment.consumer("archive"), [body])
    eventually(lambda: ("claims/repeat.zip", version, "duplicate") in stage.outcomes("archive"))


@pytest.fixture
def aws_s3_cp(stage, tmp_path):
    """The AWS CLI where it is installed; otherwise the request that it makes."""
    path = tmp_path / "claim.zip"
    path.write_bytes(zipped())

    def copy(key, **metadata):
        if not shutil.which("aws"):
            return stage.s3.upload_file(path, stage.bucket, key, ExtraArgs={"Metadata": metadata})
        flags = [f"--metadata={name}={value}" for name, value in metadata.items()]
        command = ["aws", "s3", "cp", path, f"s3://{stage.bucket}/{key}", *flags]
        return subprocess.run(command, env=stage.environment("producer"), check=True)

    return copy


def test_a_file_that_is_tagged_after_its_check_arrives_is_assessed(stage, aws_s3_cp):
    aws_s3_cp("claims/late.zip")
    eventually(lambda: any(key == "claims/late.zip" for key, *_ in stage.outcomes(ASSESSOR)))
    tag_set = {"TagSet": [{"Key": "claim-type", "Value": "auto"}]}
    stage.s3.put_object_tagging(Bucket=stage.bucket, Key="claims/late.zip", Tagging=tag_set)
    (assessed,) = stage.settled("late", ASSESSOR)
    assert (assessed.state, assessed.attempts) == ("done", 1)


def test_a_type_given_as_metadata_is_assessed(stage, aws_s3_cp):
    aws_s3_cp("claims/described.zip", **{"claim-type": "auto"})
    assert stage.settled("described", ASSESSOR)[0].result["verdict"] == "ready_for_adjuster"


def test_get_downloads_the_current_version_unless_told_otherwise(stage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old, new = stage.put("claims/got.zip", b"old"), stage.put("claims/got.zip", zipped(), "auto")
    stage.settled("got", ASSESSOR)
    stage.cli("get", "got")
    stage.cli("get", "got", "--version-id", old, "-o", "old.bin")
    stage.cli("get", "got", "--consumer", ASSESSOR)
    stored = stage.s3.get_object(Bucket=stage.bucket, Key="claims/got.zip", VersionId=new)
    assert (tmp_path / "got.zip").read_bytes() == stored["Body"].read()
    assert (tmp_path / "old.bin").read_bytes() == b"old"
    assert json.loads((tmp_path / "got.assessment.json").read_text())["usable_photos"] == 3
    assert "exists" in stage.cli("get", "got", expect=1).err
    assert (
        "no output"
        in stage.cli("get", "got", "--consumer", ASSESSOR, "--version-id", old, expect=1).err
    )


def test_get_leaves_no_file_when_verification_fails(stage, tmp_path):
    stage.put("claims/tampered.zip", Metadata={"sha256": "0" * 64})
    assert "do not match" in stage.cli("get", "tampered", "-o", tmp_path / "x", expect=1).err
    assert list(tmp_path.iterdir()) == []


def test_the_archive_outlasts_the_payload_and_the_ledger_row(stage, tmp_path):
    key = "claims/expired.zip"
    versions = [stage.put(key, body) for body in (b"old", b"older", b"new")]
    stage.settled(key, "archive")
    stage.settled(key, ASSESSOR)
    for version in versions:
        stage.s3.delete_object(Bucket=stage.bucket, Key=key, VersionId=version)
    assert (
        len(stage.cli("status", "expired", "--json").items) == 6
    )  # the rows remain, and report has none
    for version in versions:
        for consumer in ("archive", ASSESSOR):
            identity = {"key": {"S": key}, "version_id": {"S": version}}
            stage.client("dynamodb").delete_item(
                TableName=stage.config(consumer).table, Key=identity
            )
    get = ["get", "expired", "--consumer", "archive", "-o", tmp_path / "copy"]
    stage.cli(*get)
    assert (tmp_path / "copy").read_bytes() == b"new"
    stage.cli(*get, "--version-id", versions[0])
    assert (tmp_path / "copy").read_bytes() == b"old"
