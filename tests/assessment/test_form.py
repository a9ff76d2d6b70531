import json
import subprocess
import sys

import pytest

from functions.damage_assessment.sample import FORM
from tests.support.claims import clean_files, codes, form, zipped

TEXT = json.dumps(FORM, indent=2)


@pytest.fixture
def with_form(assess):
    return lambda content: assess(clean_files() | {"claim.json": content})


@pytest.mark.variations
@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(each) for each in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps({key.upper(): value for key, value in FORM.items()}).encode(),
        TEXT.replace("claimId", "claim_id").replace("lossDate", "Loss Date").encode(),
        form(type=" Auto "),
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


@pytest.mark.parametrize("day", ["2025-03-04", "2025/03/04", "4 March 2025", "mar, 4 mar 2025"])
def test_a_date_with_a_low_day_is_not_swapped(with_form, day):
    assert with_form(form(lossDate=day))["form"]["loss_date"] == "2025-03-04"


@pytest.mark.variations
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


@pytest.mark.variations
@pytest.mark.parametrize(
    "day",
    [
        *("14. März 2025", "Freitag, den 14. Marz 2025 um 10.30 Uhr", "14 maart 2025"),
        *("vendredi 14 mars 2025 à 10h30", "14 de marzo de 2025", "14 marzo 2025"),
        *("sexta-feira, 14 de março de 2025", "14 marca 2025 r.", "14 марта 2025 г."),  # noqa: RUF001
        *("2025年3月14日", "2025年03月14日(金) 10時30分", "令和7年3月14日", "2025년 3월 14일"),
        *("14 Mart 2025", "2025. március 14.", "ngày 14 tháng 03 năm 2025", "١٤ مارس ٢٠٢٥"),
        *("14.III.2025", "14 มี.ค. 2025", "14 Μαρτίου 2025", "14. maaliskuuta 2025 klo 10.30"),
        *("/Date(1741910400000+0100)/", "/Date(1741908600000+0100)/", "/Date(1741910400000)/"),
        *("/Date(1742008500000-0330)/", "2025-03-14T00:30:00.1234567+13:00"),
        "Fri Mar 14 2025 00:30:00 GMT+0100 (Central European Standard Time)",
        "Fri Mar 14 2025 23:30:00 GMT-0800 (Nordamerikanische Westküsten-Normalzeit)",
        *("Fri, 14 Mar 2025 23:30:00 GMT", "3/14/2025, 11:30:00\u202fPM", "20250314T103000Z"),
        *("Fri Mar 14 10:30:00 CET 2025", "2025-03-14T10:30+01:00[Europe/Paris]", "2025-03-14Z"),
        *("Friday the 14th of March, 2025 at 3pm", "14 March 25", "3/14/25", "14MAR25"),
        *("2025-03-14 10:30:00 +0000 UTC", "2025-03-14+01:00", "20250314103000", "2025:03:14"),
    ],
)
def test_dates_in_other_languages_and_from_programs(with_form, day):
    document = with_form(form(lossDate=day))
    assert (document["form"]["loss_date"], document["findings"]) == ("2025-03-14", [])


@pytest.mark.variations
@pytest.mark.parametrize(
    "day",
    [
        *("20-21 June 2025", "20/21 June 2025", "June 20-21, 2025", "20, 21 June 2025"),
        *("20 and 21 June 2025", "20-21 June", "June 20-21", "June 20, 21", "20 June - 21"),
        *("between 20 and 21 June 2025", "20.-21. Juni 2025", "20 y 21 de junio", "2025-03-14/15"),
        *("2025-03-14 - 2025-03-15", "14 March 2025 15", "March-April 2025", "14 March 10:30"),
        *("before 14 March 2025", "2nd Sunday of March 2025", "Monday 14 March 2025", "gestern"),
        *("2025-W11-5", "3 y 14 2025"),
        *("März 2025", "vor 3 Tagen", "2025年3月14日〜15日", "/Date(999999999999999)/"),
    ],
)
def test_no_day_is_guessed_from_fragments(with_form, day):
    document = with_form(form(lossDate=day))
    assert (document["form"]["loss_date"], codes(document)) == (None, ["form_field_invalid"])


def test_a_month_that_differs_between_languages_is_ambiguous(with_form):
    (finding,) = with_form(form(lossDate="14 listopada 2024"))["findings"]  # Croatian, Polish
    assert "2024-10-14 or 2024-11-14" in finding["message"]


@pytest.mark.slow
@pytest.mark.parametrize(("day", "imported"), [("14 March 2025", False), ("14 mars 2025", True)])
def test_dateparser_is_imported_only_for_other_languages(day, imported):
    script = (
        "import sys; from claimcheck.testing import run;"
        "from functions.damage_assessment.handler import handler;"
        "run(handler, sys.stdin.buffer.read(), 'auto'); print('dateparser' in sys.modules)"
    )
    claim = zipped({"claim.json": form(lossDate=day)})
    said = subprocess.check_output([sys.executable, "-c", script], input=claim)
    assert said.split()[-1].decode() == str(imported)


@pytest.mark.parametrize("typed", ["\n", "\r\n", "\t"])
def test_a_line_break_or_tab_typed_inside_a_value(with_form, typed):
    document = with_form(form(description="Hit.|Dented.").replace(b"|", typed.encode()))
    assert (document["form"]["description"], document["findings"]) == (f"Hit.{typed}Dented.", [])
