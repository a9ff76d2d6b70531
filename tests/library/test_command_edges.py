"""`get`'s destinations, an interrupted `upload`, `info`, and valet keys that would die early."""

import signal
import threading
import warnings
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from botocore.client import BaseClient

from claimcheck import consumer
from claimcheck.cli import producing
from claimcheck.cli.main import run
from claimcheck.producer import Producer
from tests.support.rig import aws_error


@pytest.fixture(autouse=True)
def elsewhere(deployment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_final_slash_makes_a_folder(rig):
    rig.put(b"first")
    rig.put(b"second", "claims/b.zip")
    for claim in "ab":
        rig.cli("get", claim, "-o", "new/dir/")
    assert [Path(f"new/dir/{x}.zip").read_text() for x in "ab"] == ["first", "second"]
    assert "not a folder" in rig.cli("get", "b", "-o", "new/dir/a.zip/", expect=2).err


def test_an_outputs_name_without_its_consumer_does_not_get_the_payload(rig):
    rig.put()
    assert "consumer" in rig.cli("get", "a", "--output-name", "report", expect=2).err
    assert not list(Path().iterdir())


def test_an_id_finds_its_output_for_one_who_may_list_only_claims(rig, monkeypatch):
    rig.deliver(consumer(lambda claim: claim.write_output("out.txt", b"made")), rig.put())
    call = BaseClient._make_api_call

    def under_grant_status(client, operation, parameters):
        if operation == "ListObjectVersions" and not parameters["Prefix"].startswith("claims/"):
            raise aws_error("AccessDenied", operation)
        return call(client, operation, parameters)

    monkeypatch.setattr(BaseClient, "_make_api_call", under_grant_status)
    assert [x["state"] for x in rig.cli("status", "a", "--json").items] == ["done"]
    rig.cli("get", "a", "--consumer", "reader")
    assert Path("a.out.txt").read_text() == "made"


def test_a_dash_prints_only_verified_bytes(rig, capsysbinary):
    rig.put(b"\xff\r\n\x00")
    rig.put(b"bad", "claims/b.zip", Metadata={"sha256": "0" * 64})
    for claim, code, out in [("a", 0, b"\xff\r\n\x00"), ("b", 1, b"")]:
        with pytest.raises(SystemExit) as exit:
            run(["get", claim, "-o", "-", "--name=app", "--stage=test"])
        assert (exit.value.code, capsysbinary.readouterr().out) == (code, out)
    assert rig.cli("get", "a", "-o", "-", "--json", expect=2).out == ""
    assert not list(Path().iterdir())


@pytest.mark.parametrize("start", ["x" * 1012, "ก" * 337])
def test_long_names_are_shortened_and_stay_apart(rig, start):
    for last in "12":
        rig.put(last.encode(), f"claims/{start}{last}.zip")
        path = Path(rig.cli("get", start + last, "--json").json["path"])
        assert (path.suffix, path.read_text()) == (".zip", last)
    assert "too long for the file system" in rig.cli("get", start + "1", "-o", start, expect=1).err


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_an_interrupted_upload_reports_exactly_what_arrived(rig, monkeypatch, flags):
    names = [f"{n}.zip" for n in range(3)]
    for name in names:
        Path(name).write_text(name)
    real = Producer.upload

    def upload(producer, source, **options):
        if source.name == "1.zip":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if source.name != "0.zip":
            raise KeyboardInterrupt
        return real(producer, source, **options)

    monkeypatch.setattr(producing, "FILES_AT_ONCE", 1)
    monkeypatch.setattr(Producer, "upload", upload)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        ran = rig.cli("upload", *names, "--type=auto", *flags, expect=130)
    finally:
        signal.signal(signal.SIGINT, before)
    [stored] = rig.s3.list_object_versions(Bucket="payloads")["Versions"]
    assert stored["VersionId"] in ran.out
    assert "1.zip" not in ran.out
    assert "Not finished: 2.zip" in ran.err
    assert not flags or ran.json["interrupted"]


def test_an_interrupted_wait_still_prints_its_json(rig, monkeypatch):
    real = producing.wait_for

    def wait_for(deployment, identities, timeout, notify):
        if timeout:
            raise KeyboardInterrupt
        return real(deployment, identities, 0)

    monkeypatch.setattr(producing, "wait_for", wait_for)
    Path("a.zip").write_text("a")
    [item] = rig.cli("upload", "a.zip", "--type=auto", "--wait", "--json", expect=130).items
    assert (item["key"], item["consumers"][0]["state"]) == ("claims/a.zip", "pending")


@pytest.mark.parametrize(("types", "takes"), [(None, "any type"), (["auto"], "auto")])
def test_info_shows_a_consumers_prefix(rig, monkeypatch, types, takes):
    monkeypatch.setattr("claimcheck.ops.overview.is_paused", lambda *_: False)
    rig.configure(types=types, prefix="claims/web/")
    rig.publish()
    assert f"{takes} under claims/web/" in rig.cli("info").out
    assert rig.cli("info", "--json").json["consumers"]["reader"]["prefix"] == "claims/web/"


@pytest.mark.variations
@pytest.mark.parametrize(
    ("token", "left", "seconds", "warning"),
    [
        ("token", 1800, 3000, "expire at"),
        ("token", 40_000, 7200, None),
        ("token", None, 7200, "temporary"),
        ("token", None, 900, None),
        ("", None, 600_000, None),
    ],
)
def test_a_url_that_may_outlast_its_signer_warns(rig, monkeypatch, token, left, seconds, warning):
    rig.put()
    for name in ("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"):
        monkeypatch.setenv(name, token)
    if left:
        expiry = datetime.now(UTC) + timedelta(seconds=left)
        monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", expiry.isoformat())
    producer = Producer("test", name="app")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        producer.share("a", expires_in=seconds)
        producer.upload_url("a", type="auto", expires_in=seconds)
    said = [str(each.message) for each in caught if each.filename == __file__]
    for command in (["share", "a"], ["upload-url", "a", "--type=auto"]):
        ran = rig.cli(*command, f"--expires-in={seconds}", "--json")
        assert ran.json["url"]
        said += ran.err.splitlines()
    assert [warning in each for each in said] == ([True] * 4 if warning else [])
