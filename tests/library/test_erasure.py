"""What `erase` destroys, what it leaves alone, and what it says of the rest."""

import time
from unittest import mock

import pytest
from botocore.client import BaseClient

from claimcheck import Reject, consumer
from claimcheck.ledger.events import Succeed
from claimcheck.model.names import output_key
from claimcheck.producer import Producer
from tests.library.test_deletion import before, chain, finished, kept, swept
from tests.library.test_failures import Killed, raising
from tests.support.rig import aws_error

__all__ = ["chain"]


def stored(rig):
    found = []
    for bucket in ("payloads", "outputs-first", "outputs-second"):
        listed = rig.s3.list_object_versions(Bucket=bucket)
        listed |= rig.s3.list_multipart_uploads(Bucket=bucket)
        found += [
            x["Key"]
            for kind in ("Versions", "DeleteMarkers", "Uploads")
            for x in listed.get(kind, [])
        ]
    return found


def erase(rig, claim="a", *more, expect=0):
    return rig.cli("erase", claim, "--yes", "--json", *more, expect=expect)


def test_everything_goes_and_similar_keys_stay(rig, chain):
    for key in ("claims/a.zip.bak", "claims/ab.zip"):
        finished(chain, key=key)
    others = stored(rig)
    finished(chain)
    dead = rig.put()
    chain.deliver("first", dead, raising(Reject("secret")))
    rig.s3.delete_object(Bucket="payloads", Key="claims/a.zip")
    Producer(bucket="payloads", types=["auto"]).prepare(b"1", type="auto", id="a.zip")
    everything = stored(rig)
    planned = erase(rig, "a", "--dry-run").json["deleted"]
    assert "Not erased" in rig.cli("erase", "a", stdin="n\n", expect=1).err
    assert (stored(rig), rig.reasons()) == (everything, ["rejected"])
    receipt = erase(rig).json
    assert sorted(receipt["deleted"], key=str) == sorted(planned, key=str)
    kinds = {"payload", "output", "delete_marker", "upload", "row", "letter"}
    assert {each["kind"] for each in receipt["deleted"]} == kinds
    assert {x["kind"] for x in receipt["remaining"] if x["until"]} == {
        "erased_row",
        "backup",
        "log",
    }
    assert chain.deliver("first", dead)
    assert (stored(rig), rig.letters()) == (others, [])
    rows = rig.cli("status", "a", "--json").items
    assert [(x["state"], x["result"], x["detail"]) for x in rows] == [("erased", None, None)] * 4
    assert erase(rig).json["deleted"] == []


def test_a_running_handler_is_fenced_and_waited_for(rig, chain, monkeypatch):
    event, claims = rig.put(), []

    def stops(claim):
        claims.append(claim)
        raise Killed

    with pytest.raises(Killed):
        chain.deliver("first", event, consumer(stops))
    token, waits = rig.row(event).lease.token, []

    def goes_on(seconds):
        waits.append(seconds)
        claims[0]._ended = False  # the handler was only frozen
        claims[0].write_output("out", "late")
        assert not rig.apply(event, Succeed(token, result="1"))

    monkeypatch.setattr(time, "sleep", goes_on)
    erase(rig)
    assert (stored(rig), rig.row(event).state, len(waits), waits[0] > 40) == ([], "erased", 1, True)


def test_an_entry_that_fails_is_listed_and_a_second_run_finishes(rig, chain):
    finished(chain)
    real = BaseClient._make_api_call

    def one_fails(client, name, parameters):
        if name == "DeleteObjects" and parameters["Bucket"] == "payloads":
            return {"Errors": [parameters["Delete"]["Objects"][0] | {"Code": "InternalError"}]}
        return real(client, name, parameters)

    with mock.patch.object(BaseClient, "_make_api_call", one_fails):
        first = erase(rig, expect=1)
    assert first.json["remaining"][0]["detail"] == "S3 answered InternalError"
    assert "payload" not in {each["kind"] for each in first.json["deleted"]}
    assert swept() == {"unfinished": {}, "left_behind": 1}
    for command in (["replay", "a", "--consumer=first"], ["tag", "a", "--type=home"]):
        assert "is being erased" in rig.cli(*command, expect=1).err
    assert ([x["kind"] for x in erase(rig).json["deleted"]], stored(rig)) == (["payload"], [])


def test_a_claim_of_which_only_outputs_are_left_and_a_late_output(rig, chain):
    check = rig.check(finished(chain))
    swept()
    for name in chain.configs:
        key = {"key": {"S": check.key}, "version_id": {"S": check.version_id}}
        rig.dynamodb.delete_item(TableName=f"ledger-{name}", Key=key)
    assert ([x["kind"] for x in erase(rig).json["deleted"]], stored(rig)) == (["output"] * 2, [])
    assert swept() == {"unfinished": {}}
    rig.s3.put_object(Bucket="outputs-second", Key=output_key(*check.identity, "out"), Body=b"1")
    assert swept() == {"unfinished": {}, "left_behind": 1}
    erase(rig)
    assert (swept(), stored(rig)) == ({"unfinished": {}}, [])


def test_an_upload_made_meanwhile_is_a_new_claim(rig, chain):
    finished(chain)
    with before("UpdateItem", lambda: finished(chain)):
        assert "belongs to a new claim" in erase(rig, expect=1).out
    assert (len(kept(rig)), len(stored(rig))) == (1, 3)


def test_a_name_that_only_resembles_a_claims_is_refused(rig, chain):
    rig.publish()
    rig.put(key="claims/a.zip.bak"), rig.put(key="claims/b.csv")
    assert "name it in full" in erase(rig, "a.zip", expect=2).err
    erase(rig, "b")
    assert stored(rig) == ["claims/a.zip.bak"]


def test_without_the_erasers_policy_nothing_changes(rig, chain):
    event = finished(chain)
    with before("ListMultipartUploads", mock.Mock(side_effect=aws_error("AccessDenied"))):
        assert "eraser policy" in erase(rig, expect=1).err
    assert rig.row(event).state == "done"


def test_an_id_that_could_mean_a_swept_claim_or_a_stored_one_erases_neither(rig, chain):
    rig.publish()
    finished(chain, key="claims/march.csv")
    swept()
    rig.put(key="claims/march.pdf")
    everything = stored(rig)
    assert "could be any of these" in erase(rig, "march", expect=1).err
    assert stored(rig) == everything


def test_only_a_known_extension_may_be_left_out(rig, chain):
    rig.publish()
    for key in ("claims/john.smith", "claims/mary.PDF"):
        rig.put(key=key)
    assert "name it in full" in erase(rig, "john", expect=2).err
    assert "with its extension" in erase(rig, "april", expect=1).err
    erase(rig, "mary")
    assert stored(rig) == ["claims/john.smith"]


def test_only_leftovers_keeps_a_newer_claim_of_the_same_key(rig, chain):
    old = rig.check(finished(chain))
    assert "no leftovers" in erase(rig, "a", "--only-leftovers", expect=2).err
    erase(rig)
    finished(chain)
    newer = stored(rig)
    rig.s3.put_object(Bucket="outputs-first", Key=output_key(*old.identity, "late"))
    assert [x["kind"] for x in erase(rig, "a", "--only-leftovers").json["deleted"]] == ["output"]
    assert stored(rig) == newer


def test_a_key_that_xml_may_not_hold_is_erased_without_a_bulk_delete(rig, chain):
    key = "claims/a\x7fb.zip"
    finished(chain, key=key)
    with before("DeleteObject", lambda: None, call=3):  # the payload and two outputs
        erase(rig, key)
    assert stored(rig) == []
