"""`erase` is never finished while a copy remains that its receipt omits."""

from unicodedata import normalize
from unittest import mock

import pytest
from botocore.client import BaseClient

from claimcheck import Later, consumer
from claimcheck.model.errors import ClaimCheckError
from claimcheck.model.names import output_key
from claimcheck.producer import Producer
from tests.library.test_erasure import erase

WHOLE, APART = (normalize(form, "claims/é.zip") for form in ("NFC", "NFD"))


def remaining(ran, kind):
    return [each for each in ran.json["remaining"] if each["kind"] == kind]


def producer():
    return Producer(bucket="payloads", types=["auto"])


@pytest.mark.parametrize("bucket", [None, "made-later"])
def test_outputs_in_a_bucket_that_the_consumer_gave_up_show_on_every_run(rig, bucket):
    event = rig.put()
    assert rig.deliver(consumer(lambda claim: claim.write_output("out", "1") and None), event)
    rig.configure(output_bucket=bucket)
    rig.publish()
    key = output_key(*rig.check(event).identity, "out")
    for ran in (erase(rig, "a", "--dry-run"), erase(rig, expect=1), erase(rig, expect=1)):
        assert [each["key"] for each in remaining(ran, "output")] == [key]
        assert not ran.json["finished"]
    assert (rig.row(event).state, rig.row(event).result) == ("erased", None)
    with mock.patch("claimcheck.ops.erasure.Erasure.run", side_effect=ClaimCheckError("cut off")):
        assert "--outputs-gone" in erase(rig, "a", "--outputs-gone", expect=1).err
    assert erase(rig, "a", "--outputs-gone").json["finished"]
    assert rig.row(event).outputs is None


@pytest.mark.parametrize("waits_first", [True, False])
def test_an_output_in_the_new_bucket_does_not_hide_one_in_the_old(rig, waits_first):
    def writing(name, waits):
        @consumer
        def handler(claim):
            claim.write_output(name, "1")
            if waits:
                raise Later(60)

        return handler

    event = rig.put()
    assert rig.deliver(writing("old", waits_first), event)
    rig.configure(output_bucket=rig.add_bucket("made-later"))
    rig.publish()
    if waits_first:
        rig.end_lease(event)
    else:
        rig.cli("replay", "a", "--consumer=reader")
    assert rig.deliver(writing("new", not waits_first), event)
    assert [x["key"][-3:] for x in remaining(erase(rig, expect=1), "output")] == ["old"]


@pytest.mark.parametrize("given_up", [True, False])
@pytest.mark.parametrize(("waits", "room"), [(True, 1000), (True, 1), (False, 1)])
def test_so_do_outputs_from_before_a_wait_or_too_many_to_list(rig, waits, room, given_up):
    @consumer
    def handler(claim):
        claim.write_output("out", "1")
        if waits:
            raise Later(60)

    with mock.patch("claimcheck.runtime.outputs.MAX_LISTED_BYTES", room):
        assert rig.deliver(handler, rig.put())
    if given_up:
        rig.configure(output_bucket=None)
    rig.publish()
    for _ in range(2):
        assert erase(rig, "a", expect=None).json["finished"] != given_up


@pytest.mark.parametrize(
    ("claim", "first", "twin"),
    [
        (WHOLE, WHOLE, APART),
        (f"s3://payloads/{APART}", APART, WHOLE),
        ("é", WHOLE, APART),
        ("a", "claims/a", "claims/a.pdf"),
        ("a", "a", "claims/a"),
    ],
)
def test_another_claim_of_that_name_is_named_on_every_run(rig, claim, first, twin):
    rig.publish()
    rig.put(key=first), rig.put(key=twin)
    for _ in range(2):
        assert [x["key"] for x in remaining(erase(rig, claim, expect=1), "payload")] == [twin]
    erase(rig, f"s3://payloads/{twin}")
    assert not rig.s3.list_object_versions(Bucket="payloads").get("Versions")


@pytest.mark.slow
@pytest.mark.parametrize(("claim", "key"), [("a", "claims/a.pdf"), (WHOLE, APART)])
def test_a_ticket_of_that_name_is_named_or_aborted(rig, claim, key):
    rig.publish()
    id = key.removeprefix("claims/")
    ticket = producer().prepare(b"1", type="auto", id=id)
    assert [x["kind"] for x in erase(rig, claim).json["deleted"]] == ["upload"]
    with pytest.raises(ClaimCheckError, match="aborted"):
        producer().commit(ticket)
    rig.put(key="claims/a.zip"), rig.put(key=WHOLE)
    producer().prepare(b"1", type="auto", id=id)
    assert [x["key"] for x in remaining(erase(rig, claim, expect=1), "upload")] == [key]


def test_an_intakes_queue_is_named(rig):
    rig.configure(types=None, output_bucket=None, intake={"buckets": [], "type": "auto"})
    rig.publish()
    rig.put(key="claims/reader/m")
    (queue,) = remaining(erase(rig, "claims/reader/m"), "intake_queue")
    assert queue["until"]


def test_uploads_are_listed_in_a_form_that_xml_can_hold(rig):
    rig.publish()
    key, real = "claims/a\x01 +%41.zip", BaseClient._make_api_call
    for _ in range(3):
        rig.s3.create_multipart_upload(Bucket="payloads", Key=key)

    def one_a_page(client, name, parameters):
        if name == "ListMultipartUploads":
            assert parameters["EncodingType"] == "url"
            parameters = parameters | {"MaxUploads": 1}
        return real(client, name, parameters)

    with mock.patch.object(BaseClient, "_make_api_call", one_a_page):
        assert [x["key"] for x in erase(rig, key).json["deleted"]] == [key] * 3
