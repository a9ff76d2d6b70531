import base64
import hashlib
import io
import os
import tempfile
import zlib
from itertools import accumulate
from pathlib import Path

import pytest
from awscrt import checksums as crt
from botocore.response import StreamingBody

from claimcheck import Reject, consumer
from tests.support.object_server import ObjectServer

BODY = os.urandom(3 * 2**20 + 17)
SHA256 = hashlib.sha256(BODY).digest()
DIGESTS = {
    "CRC32": lambda data: zlib.crc32(data).to_bytes(4),
    "CRC32C": lambda data: crt.crc32c(data).to_bytes(4),
    "CRC64NVME": lambda data: crt.crc64nvme(data).to_bytes(8),
    "XXHASH64": crt.XXHash.compute_xxhash64,
    "XXHASH3": crt.XXHash.compute_xxhash3_64,
    "XXHASH128": crt.XXHash.compute_xxhash3_128,
} | {
    name: lambda data, name=name: hashlib.new(name, data).digest()
    for name in ("SHA1", "SHA256", "SHA512", "MD5")
}


def b64(digest):
    return base64.b64encode(digest).decode()


def serve(rig, body, **headers):
    rig.intercepts["GetObject"] = lambda call, parameters: {
        "Body": StreamingBody(io.BytesIO(body), len(body)),
        "ContentLength": len(body),
        "Metadata": {},
        **headers,
    }


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize(
    "declared",
    [
        SHA256.hex(),
        SHA256.hex().upper(),
        f"{SHA256.hex()}  claim.zip",
        b64(SHA256),
        base64.urlsafe_b64encode(SHA256).decode().rstrip("="),
    ],
    ids=["hex", "upper", "sha256sum", "base64", "urlsafe"],
)
def test_the_producers_sha256_in_any_spelling(rig, reader, declared):
    event = rig.put(BODY, Metadata={"sha256": declared})
    rig.deliver(reader, event)
    assert (reader.seen, rig.row(event).integrity) == ([BODY], "sha256")


def test_a_mismatch_is_fetched_once_more_and_never_reaches_the_handler(rig, reader):
    assert rig.deliver(reader, rig.put(flipped(BODY), Metadata={"sha256": SHA256.hex()}))
    assert rig.calls.count("GetObject") == 2
    assert (reader.seen, rig.reasons()) == ([], ["checksum_mismatch"])


def test_a_mismatch_on_the_wire_is_cured_by_the_second_fetch(rig, reader):
    bad = [flipped(BODY)]

    def corrupt_once(call, parameters):
        return call() | ({"Body": io.BytesIO(bad.pop())} if bad else {})

    rig.intercepts["GetObject"] = corrupt_once
    rig.deliver(reader, rig.put(BODY))
    assert reader.seen == [BODY]


def test_a_sha256_that_is_no_digest_is_named_as_the_cause(rig, reader):
    rig.deliver(reader, rig.put(Metadata={"sha256": "undefined"}))
    assert "not a SHA-256" in rig.letters()[0]["detail"]


@pytest.mark.variations
@pytest.mark.parametrize("algorithm", DIGESTS)
def test_s3s_full_object_checksums(rig, reader, algorithm):
    headers = {f"Checksum{algorithm}": b64(DIGESTS[algorithm](BODY))}
    good, bad = rig.put(), rig.put()
    serve(rig, BODY, **headers)
    rig.deliver(reader, good)
    serve(rig, flipped(BODY), **headers)
    rig.deliver(reader, bad)
    assert (reader.seen, rig.row(good).integrity) == ([BODY], "s3_checksum")
    assert rig.row(bad).reason == "checksum_mismatch"


def test_a_multipart_upload_with_a_full_object_crc(rig, reader):
    body = BODY * 3
    checksum = b64(DIGESTS["CRC64NVME"](body))
    serve(rig, body, ChecksumCRC64NVME=checksum, ChecksumType="FULL_OBJECT", ETag='"0-2"')
    event = rig.put()
    rig.deliver(reader, event)
    assert rig.row(event).integrity == "s3_checksum"
    assert "GetObjectAttributes" not in rig.calls


@pytest.mark.variations
@pytest.mark.parametrize("algorithm", DIGESTS)
@pytest.mark.parametrize(
    "sizes",
    [[2**20, 5, 2**20 + 12, 2**20], [len(BODY), 0], [1000, 1400] * 1310 + [1745]],
    ids=["uneven", "empty-last", "2621-parts"],
)
def test_composite_checksums(rig, reader, algorithm, sizes):
    digest = DIGESTS[algorithm]
    parts = [BODY[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]
    assert b"".join(parts) == BODY
    value = f"{b64(digest(b''.join(map(digest, parts))))}-{len(parts)}"

    def page(call, parameters):
        start = parameters["PartNumberMarker"]
        listed = [{"Size": size} for size in sizes[start : start + 1000]]
        more = {"IsTruncated": start + 1000 < len(sizes), "NextPartNumberMarker": start + 1000}
        return {"ObjectParts": {"Parts": listed, **more}}

    rig.intercepts["GetObjectAttributes"] = page
    good, bad = rig.put(), rig.put(key="claims/b.zip")
    serve(rig, BODY, **{f"Checksum{algorithm}": value})
    rig.deliver(reader, good)
    assert len(rig.calls) == 5 + -(-len(sizes) // 1000)
    serve(rig, flipped(BODY), **{f"Checksum{algorithm}": value})
    rig.deliver(reader, bad)
    assert (reader.seen, rig.row(good).integrity) == ([BODY], "s3_checksum")
    assert rig.row(bad).reason == "checksum_mismatch"


def test_with_no_checksum_the_ledger_says_so(rig, reader):
    event = rig.put()
    serve(rig, BODY)
    rig.deliver(reader, event)
    assert rig.row(event).integrity == "length_only"


def test_s3_is_asked_for_its_checksum_but_botocore_does_not_hash_as_well():
    with ObjectServer() as server:
        response = server.client().get_object(Bucket="payloads", Key="1000")
        assert type(response["Body"]) is StreamingBody
        assert "ChecksumCRC32" in response


def test_a_connection_cut_mid_body_is_a_retry_never_a_short_payload(request, reader):
    with ObjectServer() as server:
        cut = server.client().get_object(Bucket="payloads", Key="cut/3000000")
        rig = request.getfixturevalue("rig")  # only now, since it makes every later client thin
        event = rig.put()
        rig.intercepts["GetObject"] = lambda call, parameters: cut
        assert not rig.deliver(reader, event)
    assert (reader.seen, rig.row(event).state, rig.letters()) == ([], "retrying", [])


def test_a_fetch_too_slow_to_finish_is_a_retry_not_a_crash(rig, reader):
    event = rig.put(BODY)
    assert not rig.deliver(reader, event, seconds=5)
    assert "FetchInterrupted" in rig.row(event).detail


@pytest.mark.parametrize(
    "cover", [lambda: {"ok": True}, lambda: (_ for _ in ()).throw(Reject("x"))]
)
def test_a_handler_cannot_hide_a_failed_fetch(rig, cover):
    @consumer
    def handler(claim):
        try:
            claim.open()
        except Exception:
            return cover()

    rig.deliver(handler, rig.put(Metadata={"sha256": "0" * 64}))
    assert rig.reasons() == ["checksum_mismatch"]


@pytest.mark.parametrize("ending", [None, Reject("no"), ValueError()])
def test_a_payloads_file_has_no_name_and_is_closed_after_any_outcome(rig, tmp_path, ending):
    files, names = [], []

    @consumer
    def handler(claim):
        files.append(claim.open())  # and never closes it
        names.extend(Path(tmp_path).iterdir())  # what a kill at this moment would leave
        if ending:
            raise ending

    event = rig.put(BODY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        rig.deliver(handler, event)
    assert (files[0].closed, names) == (True, [])


def test_verify_after_open_does_not_fetch_again(rig):
    rig.deliver(consumer(lambda claim: [claim.open().seekable(), claim.verify()]), rig.put())
    assert rig.calls.count("GetObject") == 1
