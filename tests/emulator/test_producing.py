"""Uploading, under the producer's policy, and valet keys."""

import hashlib
import io
import os
import subprocess

import pytest

from claimcheck.producer import Producer
from tests.support.claims import clean_files, zipped

ASSESSOR = "damage-assessment"


def versions(stage, prefix):
    return stage.s3.list_object_versions(Bucket=stage.bucket, Prefix=prefix).get("Versions", [])


def test_many_files_and_a_folder_at_once(stage, tmp_path):
    (tmp_path / "folder.v2").mkdir()
    for name, content in clean_files().items():
        (tmp_path / "folder.v2" / name).write_bytes(content)
    large = zipped(clean_files() | {"scan.pdf": os.urandom(17 * 2**20)})
    (tmp_path / "large.zip").write_bytes(large)
    paths = [tmp_path / "large.zip", tmp_path / "folder.v2"]
    items = stage.cli("upload", *paths, "--type", "auto", "--json", who="producer").items
    assert [item["key"] for item in items] == ["claims/large.zip", "claims/folder.v2.zip"]
    assert (items[0]["size"], items[0]["sha256"]) == (len(large), hashlib.sha256(large).hexdigest())
    for item in items:
        (assessed,) = stage.settled(item["key"], ASSESSOR)
        assert (assessed.version_id, assessed.integrity) == (item["version_id"], "sha256")
        assert assessed.result["verdict"] == "ready_for_adjuster"


@pytest.mark.parametrize("size", [10, 9 * 2**20])
def test_a_retried_upload_makes_no_second_version(stage, tmp_path, size):
    path = tmp_path / f"once-{size}.zip"
    path.write_bytes(bytes(size))
    upload = ["upload", path, "--type", "home", "--if-absent", "--json"]
    created = [stage.cli(*upload, who="producer").items[0]["created"] for _ in range(2)]
    assert (created, len(versions(stage, f"claims/{path.name}"))) == ([True, False], 1)
    pending = stage.s3.list_multipart_uploads(Bucket=stage.bucket, Prefix="claims/")
    assert not pending.get("Uploads")


def test_wait_reports_the_outcomes_and_needs_the_operators_policy(stage):
    upload = ["upload", "-", "--id", "waited", "--wait", "--type"]
    assert "operator policy" in stage.cli(*upload, "home", who="producer", expect=1).err
    assert versions(stage, "claims/waited") == []
    assert "skipped" in stage.cli(*upload, "home", stdin="text").out
    assert "neither a zip nor a photo" in stage.cli(*upload, "auto", stdin="text", expect=1).out


def test_one_bad_argument_stops_every_upload(stage, tmp_path):
    good, twin = tmp_path / "refused.zip", tmp_path / "other" / "refused.zip"
    twin.parent.mkdir()
    good.touch()
    twin.touch()
    for arguments, says in [
        ([good, "--type", "atuo"], "'atuo' is not one of"),
        ([good, "--type", "auto", "--id", "refused/../x"], "holds a slash"),
        ([good, tmp_path / "absent", "--type", "auto"], "no file or folder"),
        ([good, twin, "--type", "auto"], "would both be"),
    ]:
        assert says in stage.cli("upload", *arguments, who="producer", expect=2).err
    assert versions(stage, "claims/refused") == []


def test_the_library_takes_bytes_and_streams(stage):
    seen = []
    with stage.acting_as("producer"):
        producer = Producer(name=stage.name)
        producer.upload(b"bytes", type="home", id="lib", progress=lambda *now: seen.append(now))
        producer.upload(io.BytesIO(b"stream"), type="home", id="lib")
        form = producer.upload_url("lib", type="home")
    assert stage.http().post(form.url, form.fields, files={"file": b"form"}).ok
    archived = [stage.output("archive", each) for each in stage.settled("lib", "archive")]
    assert (archived, seen[-1]) == ([b"form", b"stream", b"bytes"], (5, 5))
    with stage.acting_as("operator"):
        assert stage.http().get(Producer(name=stage.name).share("lib")).content == b"form"


def test_the_curl_line_works_as_pasted(stage, tmp_path):
    claim_id, body = 'it\'s a "valet", $HOME; key.zip', zipped()
    (tmp_path / claim_id).write_bytes(body)
    fixed = ["--type", "auto", "--sha256", hashlib.sha256(body).hexdigest()]
    line = stage.cli("upload-url", claim_id, *fixed, who="producer").out
    subprocess.run(["sh", "-c", line], cwd=tmp_path, env=stage.environment("nobody"), check=True)
    (assessed,) = stage.settled(claim_id, ASSESSOR)
    assert (assessed.state, assessed.integrity) == ("done", "sha256")
    assert not any("amz-signature" in line.lower() for line in stage.log(ASSESSOR))


@pytest.mark.parametrize(
    ("changes", "body"),
    [({"key": "claims/other.zip"}, b"1"), ({"tagging": "<Tagging/>"}, b"1"), ({}, b"12345")],
)
def test_an_upload_url_fixes_key_type_and_size(stage, changes, body):
    arguments = ["upload-url", "fixed", "--type=home", "--max-bytes=4", "--json"]
    form = stage.cli(*arguments, who="producer").json
    assert not stage.http().post(form["url"], form["fields"] | changes, files={"file": body}).ok


def test_share_reads_one_version_for_five_minutes(stage):
    first = stage.put("claims/shared.zip", b"first")
    url = stage.cli("share", "shared", "--json").json["url"]
    stage.put("claims/shared.zip", b"second")
    assert all(part in url for part in (first, "X-Amz-Expires=300", "AWS4-HMAC-SHA256"))
    assert stage.http().get(url).content == b"first"
    assert not stage.http().put(url, b"other").ok
