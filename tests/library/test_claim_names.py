"""Finding a claim by a name that is not quite its key."""

import shutil
from pathlib import Path

import pytest

from claimcheck import ClaimCheckError
from claimcheck.producer import Producer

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
