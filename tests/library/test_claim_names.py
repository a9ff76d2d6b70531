"""Finding a claim by a name that is not quite its key."""

import shutil
from pathlib import Path

import pytest
from botocore.client import BaseClient

from claimcheck import ClaimCheckError
from claimcheck.client import Stage
from claimcheck.model.errors import NoSuchClaim
from claimcheck.producer import Producer
from claimcheck.stage.names import similar_keys

NFC, NFD = "caf\u00e9", "cafe\u0301"


def keys(rig, claim):
    return {each["key"] for each in rig.cli("status", claim, "--json").items}


@pytest.mark.parametrize(("stored", "typed"), [(NFD, NFC), (NFC, NFD), (NFC + NFD, NFC + NFC)])
def test_either_unicode_form_finds_the_claim(rig, stored, typed):
    rig.publish()
    rig.put(key=f"claims/{stored}.zip")
    for claim in (typed, f"{typed}.zip", f"./{typed}/", f"s3://payloads/claims/{typed}.zip"):
        assert keys(rig, claim) == {f"claims/{stored}.zip"}


def test_an_exact_match_wins_and_twins_are_told_apart(rig, deployment):
    for name in (NFC + NFC, NFD + NFD):
        rig.put(key=f"claims/{name}.zip")
    for name in (NFC + NFC, NFD + NFD):
        assert keys(rig, name) == keys(rig, f"./{name}.zip") == {f"claims/{name}.zip"}
    error = rig.cli("status", NFC + NFD, expect=1).err
    assert "caf\\xc3\\xa9" in error
    assert "cafe\\xcc\\x81" in error


def test_an_expired_claim_is_found_in_the_other_form(rig, deployment, reader):
    event = rig.put(key=f"claims/{NFD}.zip")
    rig.deliver(reader, event)
    rig.s3.delete_object(**rig.check(event).address)
    assert keys(rig, NFC) == {f"claims/{NFD}.zip"}


@pytest.mark.variations
@pytest.mark.parametrize(
    "given", ["UP.ZIP", "d1/", "d.v2/", "./dir/up.zip", "march.csv", "dir/a.tar.gz", "dir/bare"]
)
def test_what_upload_was_given_names_the_claim(rig, tmp_path, monkeypatch, given):
    rig.publish()
    monkeypatch.chdir(tmp_path)
    file = Path(given + "a" if given.endswith("/") else given)
    file.parent.mkdir(exist_ok=True)
    file.write_text("bytes")
    [sent] = rig.cli("upload", given, "--type=auto", "--json").items
    assert keys(rig, given) == {sent["key"]}
    shutil.rmtree(file.parent) if file.parent.name else file.unlink()
    assert keys(rig, given) == {sent["key"]}


def test_other_claims_are_not_taken_for_it(rig, deployment):
    rig.put(key="claims/2025.zip")
    for claim in ("2025.17", "claims/web/2025.zip", "s3://payloads/web/2025.zip", "x" * 1100):
        assert "no claim" in rig.cli("status", claim, expect=1).err
    with pytest.raises(ClaimCheckError, match="no claim"):
        Producer("test", name="app").share("mine/../2025.zip")


def test_a_stored_zip_is_found_by_its_bare_id_even_once_only_its_row_is_left(
    rig, deployment, reader
):
    rig.deliver(reader, event := rig.put(key="claims/x.zip"))
    assert keys(rig, "x") == {"claims/x.zip"}
    assert "/claims/x.zip?" in Producer("test", name="app").share("x")
    rig.s3.delete_object(**rig.check(event).address)
    assert keys(rig, "x") == {"claims/x.zip"}


@pytest.fixture
def asked(monkeypatch):
    """The prefix of each listing, with how many entries it gave."""
    call, listings = BaseClient._make_api_call, []

    def counting(client, operation, parameters):
        reply = call(client, operation, parameters)
        if operation in ("ListObjectVersions", "ListMultipartUploads"):
            size = sum(len(reply.get(x, [])) for x in ("Versions", "DeleteMarkers", "Uploads"))
            listings.append((parameters["Prefix"], size))
        elif operation == "Query":
            (key,) = parameters["ExpressionAttributeValues"].values()
            listings.append((key["S"], 0))
        elif operation == "BatchGetItem":
            tables = parameters["RequestItems"].values()
            listings.extend((key["key"]["S"], 0) for each in tables for key in each["Keys"])
        return reply

    monkeypatch.setattr(BaseClient, "_make_api_call", counting)
    return listings


@pytest.mark.variations
@pytest.mark.parametrize("folder", [NFC, NFD])
@pytest.mark.parametrize(("stored", "typed"), [("a", "a"), (NFC, NFC), (NFD, NFC), (NFC, NFD)])
@pytest.mark.parametrize("expired", [False, True])
def test_a_reader_of_an_accented_folder_asks_only_for_what_its_grant_allows(
    rig, deployment, reader, asked, folder, stored, typed, expired
):
    prefix = f"claims/{folder}/"
    rig.deliver(reader, event := rig.put(key=f"{prefix}{stored}.zip"))
    if expired:
        rig.s3.delete_object(**rig.check(event).address)
    asked.clear()
    stage = Stage("test", name="app", prefix=prefix)
    for claim in (typed, f"{typed}.zip"):
        assert [each.key for each in stage.status(claim)] == [f"{prefix}{stored}.zip"]
    with pytest.raises(NoSuchClaim):
        stage.status(f"{typed}-missing")
    assert asked
    assert [each for each, _ in asked if not each.startswith(prefix)] == []


def test_a_lookup_costs_the_same_however_large_its_accented_folder_is(rig, deployment, asked):
    wanted = f"claims/{NFC}/{NFD}-{NFC}.csv"
    rig.put(key=wanted)

    def cost(numbers):
        for number in numbers:
            rig.put(key=f"claims/{NFC}/{NFD}-{number}.csv")
        asked.clear()
        assert keys(rig, f"{NFD}/{NFC}-{NFD}") == {wanted}
        rig.cli("status", f"{NFC}/missing", expect=1)
        assert wanted in similar_keys(deployment, f"claims/{NFD}/{NFC}-{NFD}")
        return len(asked), sum(size for _, size in asked)

    assert cost(range(120)) == cost(range(120, 300))


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ("vi\u00ea\u0323t", "vi\u1ec7t"),  # as Vietnamese keyboards leave it
        ("\u00e9\u212b", "e\u0301\u00c5"),  # the sign for ångström
        ("\u1112\u1161\u11ab\uae00", "\ud55c\u1100\u1173\u11af"),
    ],
)
def test_a_partly_composed_name_is_found(rig, deployment, stored, typed):
    rig.put(key=f"claims/{stored}.csv")
    assert keys(rig, typed) == keys(rig, f"{typed}.csv") == {f"claims/{stored}.csv"}
