"""Tickets against a stand-in that forgets a completed upload as S3 does after a while."""

import hashlib
import io
import time

import pytest

from claimcheck import ClaimCheckError
from claimcheck.messages import Store
from claimcheck.producer import Producer


@pytest.fixture
def producer(rig, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    return Producer(bucket="payloads", types=["auto"])


def stored(rig):
    return [
        x["VersionId"] for x in rig.s3.list_object_versions(Bucket="payloads").get("Versions", [])
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("moto")  # for the parts' checksums
@pytest.mark.parametrize("size", [0, 5, 8 * 2**20 + 1])
def test_nothing_exists_until_the_commit_and_a_second_gives_the_same(rig, producer, size):
    body = b"x" * size
    ticket = producer.prepare(body, type="auto", id="café 1", tags={"team": "a"})
    assert (stored(rig), ticket.isascii(), len(ticket) < 400) == ([], True, True)
    upload = producer.commit(ticket)
    assert (upload.key, upload.sha256) == ("claims/café 1", hashlib.sha256(body).hexdigest())
    assert rig.s3.get_object(Bucket="payloads", Key=upload.key)["Body"].read() == body
    later = producer.commit(producer.prepare(body, type="auto", id="café 1"))
    assert producer.commit(f"{ticket}  \n") == upload
    assert sorted(stored(rig)) == sorted([later.version_id, upload.version_id])


def test_an_aborted_ticket_is_not_mistaken_for_another_version_of_its_key(rig, producer):
    producer.upload(b"same", type="auto", id="a")
    ticket = producer.prepare(b"same", type="auto", id="a")
    producer.abort(ticket)
    producer.abort(ticket)
    with pytest.raises(ClaimCheckError, match="was aborted or has expired"):
        producer.commit(ticket)
    assert len(stored(rig)) == 1


def test_a_committed_ticket_cannot_be_aborted_and_says_when_its_version_is_gone(rig, producer):
    upload = producer.commit(ticket := producer.prepare(b"1", type="auto", id="a"))
    with pytest.raises(ClaimCheckError, match=f"committed, as version {upload.version_id}"):
        producer.abort(ticket)
    rig.s3.delete_object(Bucket="payloads", Key=upload.key, VersionId=upload.version_id)
    with pytest.raises(ClaimCheckError, match="has since been deleted"):
        producer.commit(ticket)


def test_what_is_no_ticket_or_another_buckets_is_refused(rig, producer):
    ticket = producer.prepare(b"1", type="auto", id="a")
    for junk in (ticket[:100], "", "é", None, b"t1.", "t1.WzEsMiwzLDQsNSw2XQ=="):
        with pytest.raises(ClaimCheckError, match="not a ticket"):
            producer.commit(junk)
    with pytest.raises(ClaimCheckError, match="for the bucket 'payloads', not outputs"):
        Producer(bucket="outputs", types=["auto"]).commit(ticket)
    with pytest.raises(ClaimCheckError, match="takes 8 others"):
        producer.prepare(b"1", type="auto", id="a", tags=dict.fromkeys("abcdefghi", "1"))


@pytest.mark.parametrize(("position", "stored"), [(0, b"hello"), (2, b"llo"), (5, b"hello")])
def test_every_way_in_rewinds_a_stream_that_stands_at_its_end(rig, position, stored):
    def stream():
        file = io.BytesIO(b"hello")
        file.seek(position)
        return file

    producer, store = Producer(bucket="payloads", types=["auto"]), Store("payloads")
    assert producer.upload(stream(), type="auto", id="a").size == len(stored)
    assert producer.commit(producer.prepare(stream(), type="auto", id="b")).size == len(stored)
    assert store.redeem(store.check_in(stream(), type="auto").body).read() == stored


def test_a_bytearray_is_a_payload_and_a_text_stream_is_not(rig):
    producer = Producer(bucket="payloads", types=["auto"])
    assert producer.upload(bytearray(b"abc"), type="auto", id="a").size == 3
    with pytest.raises(ClaimCheckError, match="binary stream"):
        producer.upload(io.StringIO("abc"), type="auto", id="b")
