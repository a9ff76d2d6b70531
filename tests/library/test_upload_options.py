import io
from pathlib import Path

import pytest

from claimcheck import ClaimCheckError, consumer
from claimcheck.model.labels import from_headers
from claimcheck.producer import Producer
from tests.support.rig import TYPES, s3_event


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans.v2").mkdir()
    for name in ("march.csv", "march.pdf", "logs.tar.gz", "README", "a.zip", "scans.v2/1.jpg"):
        Path(name).write_text(name)


def keys(rig):
    return sorted(x["Key"] for x in rig.s3.list_objects_v2(Bucket="payloads").get("Contents", []))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["march.csv"], "march.csv"),
        (["march.csv", "--id=x"], "x.csv"),
        (["march.csv", "--id=x.CSV"], "x.CSV"),
        (["logs.tar.gz", "--id=x"], "x.tar.gz"),
        (["README"], "README"),
        (["scans.v2"], "scans.v2.zip"),
        (["-", "--id=x"], "x"),
    ],
)
def test_a_key_keeps_the_files_extension(rig, arguments, name):
    rig.publish()
    ran = rig.cli("upload", *arguments, "--type=auto", "--json")
    assert [item["key"] for item in ran.items] == keys(rig) == [f"claims/{name}"]
    assert not ran.err


@pytest.mark.parametrize("prefix", ["in/acme/", ""])
def test_an_upload_goes_under_its_prefix(rig, prefix):
    rig.publish()
    ran = rig.cli("upload", "march.csv", f"--prefix={prefix}", "--type=auto", "--json")
    assert [item["key"] for item in ran.items] == keys(rig) == [f"{prefix}march.csv"]


@pytest.mark.parametrize("prefix", ["in", "/in/", "./in/", "s3://payloads/in/", "\n/", "\udcff/"])
def test_a_prefix_that_is_no_folder_is_refused(rig, prefix):
    rig.publish()
    ran = rig.cli("upload", "march.csv", f"--prefix={prefix}", "--type=auto", expect=2)
    assert "--prefix takes a folder" in ran.err


def test_an_extension_does_not_hide_an_empty_id(rig):
    rig.publish()
    assert "empty" in rig.cli("upload", "march.csv", "--id=", "--type=auto", expect=2).err


def test_upload_url_takes_the_id_as_given(rig):
    rig.publish()
    form = rig.cli("upload-url", "march.csv", "--type=auto", "--json").json
    assert form["fields"]["key"] == "claims/march.csv"


def test_a_bare_id_finds_its_one_claim_and_lists_several(rig):
    rig.publish()
    assert "claims/march.*" in rig.cli("status", "march", expect=1).err
    for key in ("march.csv", "march.csv", "march.old.csv", "march.d/a.csv", "marches.csv"):
        rig.put(key=f"claims/{key}")
    assert {x["key"] for x in rig.cli("status", "march", "--json").items} == {"claims/march.csv"}
    rig.put(key="claims/march.zip")
    assert "claims/march.csv, claims/march.zip" in rig.cli("status", "march", expect=1).err
    assert rig.cli("status", "march.zip", "--json").items[0]["key"] == "claims/march.zip"


def test_a_bare_id_finds_an_output_even_after_the_payload_expired(rig):
    rig.publish()
    event = rig.put(key="claims/march.csv")
    rig.deliver(consumer(lambda claim: claim.write_output("sum.txt", "42")), event)
    rig.cli("get", "march", "--consumer=reader", "-o", "before")
    rig.s3.delete_object(**rig.check(event).address)
    rig.cli("get", "march", "--consumer=reader", "-o", "after")
    assert Path("before").read_text() == Path("after").read_text() == "42"


def test_a_producer_given_its_bucket_needs_no_stage(rig):
    producer = Producer(bucket="payloads", types=TYPES)
    assert producer.upload("march.csv", type="auto").key == "claims/march.csv"
    assert producer.upload(io.BytesIO(b"a"), id="b", type="auto").key == "claims/b"
    assert producer.upload_url("c.pdf", type="auto").fields["key"] == "claims/c.pdf"
    assert "/claims/march.csv?" in producer.share("march")
    with pytest.raises(ClaimCheckError, match="no claim"):
        producer.share("april")


def test_a_stage_that_was_deployed_to_store_zips_now_keeps_extensions(rig):
    rig.publish(keep_extension=False)
    assert Producer("test", name="app").upload("march.csv", type="auto").key == "claims/march.csv"


@pytest.mark.parametrize(
    ("given", "said"),
    [({"types": TYPES}, "give bucket"), ({"bucket": "b", "types": "a"}, "must be a list")],
)
def test_a_producers_types_are_a_list_that_goes_with_a_bucket(given, said):
    with pytest.raises(ClaimCheckError, match=said):
        Producer(**given)


def test_a_producer_given_only_a_bucket_sends_any_type_or_none(rig):
    producer = Producer(bucket="payloads")
    for type, tags in ((None, []), (" Auto", [{"Key": "claim-type", "Value": "auto"}])):
        key = producer.upload(b"a", id="a", type=type).key
        assert rig.s3.get_object_tagging(Bucket="payloads", Key=key)["TagSet"] == tags
    with pytest.raises(ClaimCheckError, match="not a word"):
        producer.upload_url("a", type="</Value>")


@pytest.mark.slow
@pytest.mark.usefixtures("moto")  # for the encoding of headers
@pytest.mark.parametrize("size", [1, 9 * 2**20])
def test_tags_and_metadata_arrive(rig, size):
    rig.publish()
    Path("a.zip").write_bytes(bytes(size))
    note = "ใบแจ้งหนี้, Zoë & co " * 9 + "!"
    flags = ["--tag=team=a b+c=d", "--tag=é=", f"--metadata=Note={note}", "--metadata=n=1"]
    [item] = rig.cli("upload", "a.zip", "--type=auto", "--json", *flags).items
    check = rig.check(s3_event("payloads", item["key"], item["version_id"], size))
    tags = {x["Key"]: x["Value"] for x in rig.s3.get_object_tagging(**check.address)["TagSet"]}
    assert tags == {"claim-type": "auto", "team": "a b+c=d", "é": ""}
    stored = from_headers(rig.s3.head_object(**check.address)["Metadata"])
    assert stored == {"note": note, "n": "1", "sha256": item["sha256"]}


def test_metadata_that_only_looks_encoded_is_kept():
    odd = {"a": "=?nonsense?b?YQ==?=", "b": "=?utf-8?b?/w==?=", "c": "=?"}
    assert from_headers(odd) == odd


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--tag=team"], "NAME=VALUE"),
        (["--tag=a=1", "--tag=a=2"], "two values"),
        (["--tag==a"], "no name"),
        (["--tag=ClaimType=home"], "clash"),
        (["--tag=aws:a=b"], "aws:"),
        (["--tag=a=b,c"], "','"),
        ([f"--tag=a={'b' * 257}"], "256"),
        ([f"--tag={'a' * 129}=b"], "128"),
        ([f"--tag={n}=a" for n in range(10)], "9 tags"),
        (["--metadata=claim_type=home"], "clash"),
        (["--metadata=SHA256=0"], "clash"),
        (["--metadata=a b=c"], "header"),
        (["--metadata=a=b\nc"], "control"),
        (["--metadata=a= b"], "space"),
        (["--metadata=a=1", "--metadata=A=2"], "case"),
        ([f"--metadata=a={'é' * 900}"], "limit"),
    ],
)
def test_bad_tags_and_metadata_are_refused_before_anything_is_sent(rig, flags, said):
    rig.publish()
    assert said in rig.cli("upload", "a.zip", "--type=auto", *flags, expect=2).err
    assert not keys(rig)


def test_a_producer_refuses_a_value_that_is_not_text(rig):
    with pytest.raises(ClaimCheckError, match="text"):
        Producer(bucket="payloads", types=TYPES).upload("a.zip", type="auto", metadata={"n": 1})
