import json

import pytest

from functions.damage_assessment.sample import FORM
from tests.support.claims import clean_files, codes, form

TEXT = json.dumps(FORM, indent=2)


@pytest.fixture
def with_form(assess):
    return lambda content: assess(clean_files() | {"claim.json": content})


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(each) for each in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps({key.upper(): value for key, value in FORM.items()}).encode(),
        TEXT.replace("claimId", "claim_id").replace("lossDate", "Loss Date").encode(),
        form(type=" Auto ", policy={"extra": 1}),
        *(
            form(lossDate=day)
            for day in [
                *("2025/3/14", "14/03/2025", "03/14/2025", "14.03.2025", "20250314", 20250314),
                *("March 14, 2025", "14 Mar 2025", "14-Mar-25", "2025-03-14T23:30:00-08:00"),
            ]
        ),
    ],
)
def test_forms_as_people_save_them(assess, with_form, content):
    assert with_form(content) == assess()


@pytest.mark.parametrize("day", ["2025-03-04", "2025/03/04", "4 March 2025"])
def test_a_date_with_a_low_day_is_not_swapped(with_form, day):
    assert with_form(form(lossDate=day))["form"]["loss_date"] == "2025-03-04"


@pytest.mark.parametrize(
    ("content", "code", "says"),
    [
        (form(lossDate="03/04/2025"), "loss_date_ambiguous", "2025-03-04 or 2025-04-03"),
        (form(lossDate="14-03-25"), "loss_date_ambiguous", "2014-03-25 or 2025-03-14"),
        (form(lossDate="24/03/05"), "loss_date_ambiguous", "2005-03-24 or 2024-03-05"),
        (form(lossDate="12:" + "9" * 40), "form_field_invalid", "not a whole date"),
        (form(lossDate="March 2025"), "form_field_invalid", "not a whole date"),
        (form(lossDate="2025-02-30"), "form_field_invalid", "not a whole date"),
        (form(lossDate=45730), "form_field_invalid", "not a whole date"),
        (form(lossDate="2568-03-14"), "form_field_invalid", "future"),
        (form(lossDate=None), "form_field_missing", "lossDate"),
        (form(description=["a"]), "form_field_invalid", "must be text"),
        (form(LossDate="2025-01-01"), "form_field_invalid", "two values"),
        (form(type="home"), "type_mismatch", "'home'"),
        (b'{"claimId": "1",\n', "form_unreadable", "line 2"),
        (b"[]", "form_unreadable", "one JSON object"),
        (b"[" * 200_000, "form_unreadable", "The form is"),
        (
            TEXT.replace("bollard", "caf\xe9").encode("cp1252"),
            "form_unreadable",
            "save it as UTF-8",
        ),
    ],
    ids=range(16),
)
def test_a_doubtful_form_needs_review_and_says_why(with_form, content, code, says):
    document = with_form(content)
    assert (document["verdict"], codes(document)) == ("needs_review", [code])
    assert says in document["findings"][0]["message"]


def test_a_missing_form_and_two_different_ones(assess):
    photos = {name: content for name, content in clean_files().items() if name != "claim.json"}
    assert codes(assess(photos)) == ["form_missing"]
    assert codes(assess(clean_files() | {"old/claim.json": form(claimId="2")})) == ["form_conflict"]


@pytest.mark.parametrize(
    ("loss", "code", "verdict"),
    [
        ("2025-03-15", None, "ready_for_adjuster"),
        ("2025-03-16", "photo_before_loss", "needs_review"),
        ("2024-01-01", "photo_long_after_loss", "ready_for_adjuster"),
    ],
)
def test_capture_time_against_the_loss_date(with_form, loss, code, verdict):
    document = with_form(form(lossDate=loss))
    assert (set(codes(document)), document["verdict"]) == ({code} - {None}, verdict)
