"""Dates and files that must not slip past the assessment or its page."""

import json
from datetime import date, timedelta

import pytest
from PIL import ExifTags, Image, PngImagePlugin

from functions.damage_assessment.sample import draw_photo
from tests.assessment.test_report import RELEASED, Page
from tests.support.claims import clean_files, codes, form, photo, saved, zipped

SCENE = draw_photo(3)
EARLY, AFTER, BUDDHIST = "2024:07:14 10:00:00", "2025:03:15 10:00:00", "2567:07:14 10:00:00"


def dated(**tags):
    exif = Image.Exif()
    exif.update({ExifTags.Base[name]: text for name, text in tags.items()})
    return saved(SCENE, exif=exif)


def claim(content):
    return zipped(clean_files() | {"claim.json": form(lossDate="2025-03-14"), "3.jpg": content})


@pytest.mark.variations
@pytest.mark.parametrize(
    ("tags", "found"),
    [
        ({"DateTime": EARLY}, ["photo_before_loss"]),
        ({"DateTime": "2025:03:13 10:00:00"}, []),
        ({"DateTime": "2025:12:01 10:00:00"}, []),  # a late edit does not make a late photo
        ({"DateTime": EARLY, "DateTimeOriginal": AFTER}, []),
        ({"DateTime": EARLY, "DateTimeOriginal": "0000:00:00 00:00:00"}, ["photo_before_loss"]),
        ({"DateTimeOriginal": BUDDHIST}, ["photo_in_future"]),
        ({"DateTimeOriginal": "14/07/2567 10:00"}, ["photo_in_future"]),
        ({"DateTimeOriginal": "2567:02:29 10:00:00"}, ["photo_before_loss"]),
        ({"DateTimeOriginal": "9999:12:31 23:59:59"}, ["photo_in_future"]),
        ({"DateTime": BUDDHIST}, ["photo_in_future"]),
    ],
)
def test_an_early_or_impossible_date_calls_for_review(assess, tags, found):
    document = assess(claim(dated(**tags)))
    assert codes(document) == found
    assert document["verdict"] == ("needs_review" if found else "ready_for_adjuster")


@pytest.mark.parametrize(("days", "flagged"), [(1, False), (3, True)])
def test_the_future_allows_for_time_zones_and_needs_no_form(assess, days, flagged):
    content = dated(DateTimeOriginal=str(date.today() + timedelta(days)))
    assert ("photo_in_future" in codes(assess(content))) == flagged


@pytest.mark.parametrize("name", ["xmp:ModifyDate", "xmp:MetadataDate", "tiff:DateTime"])
def test_an_edit_date_in_xmp(assess, name):
    document = assess(claim(saved(SCENE, xmp=f'<x {name}="2024-07-14T10:00:00"/>'.encode())))
    entry = document["photos"][3]
    assert codes(document) == ["photo_before_loss"]
    assert (entry["taken_at"], entry["modified_at"]) == (None, "2024-07-14T10:00:00")


@pytest.mark.parametrize(
    "chunk",
    [(b"tIME", b"\x07\xe8\x07\x0e\x0a\0\0"), (b"tEXt", b"Creation Time\0" + EARLY.encode())],
)
def test_a_date_in_a_png_chunk(assess, chunk):
    info = PngImagePlugin.PngInfo()
    info.add(*chunk)
    content = saved(SCENE, "PNG", pnginfo=info, compress_level=1)
    assert codes(assess(claim(content))) == ["photo_before_loss"]


@pytest.mark.variations
@pytest.mark.parametrize(
    ("tags", "step", "card"),
    [
        ({"DateTime": EARLY}, "1 photo dated before the loss", "last saved 243 days earlier"),
        ({"DateTime": BUDDHIST}, "1 photo dated in the future", "Last saved 14 July 2567"),
        ({"DateTimeOriginal": BUDDHIST}, "1 photo dated in the future", "Dated in the future."),
    ],
)
def test_the_page_words_it_and_tells_namesakes_apart(assess, tags, step, card):
    files = clean_files() | {"3.jpg": dated(**tags), "4.jpg": photo(4)}
    payload = zipped(files).replace(b"4.jpg", b"3.jpg")
    page = Page(payload, assess(payload))
    assert f"Ask the claimant about {step}." in page.text
    assert card in page.cards[3]
    assert "Dated" not in page.cards[4]


def test_a_stored_assessment_with_no_edit_dates_opens():
    document = json.loads((RELEASED / "assessment.json").read_text())
    first = document["photos"][0]
    first["taken_at"] = "2024-07-14T10:00:00"
    message = "It was taken on 2024-07-14, before the loss on 2025-03-14."
    document["findings"] = [
        {"code": "photo_before_loss", "message": message, "photo": first["name"]}
    ]
    cards = Page(zipped(), document).cards
    assert "The camera's date is 243 days earlier" in cards[0]
    assert "Date unknown" in cards[1]


@pytest.mark.parametrize(
    "raw",
    [
        *(each.encode("cp932") for each in ("損傷一覧表", "ゴミ")),
        "成功".encode("big5"),
        b"dent\\",
        b"dent/",
    ],
)
def test_a_photo_is_kept_whatever_byte_ends_its_name(assess, raw):
    stand_in = "X" * len(raw)
    files = clean_files() | {stand_in: photo(3), stand_in + ".jpg": photo(4)}
    if raw.isascii():
        del files[stand_in + ".jpg"]
    document = assess(zipped(files).replace(stand_in.encode(), raw))
    assert (document["usable_photos"], document["findings"]) == (len(files) - 1, [])


@pytest.mark.variations
@pytest.mark.parametrize("turn", Image.Transpose)
def test_a_turned_or_mirrored_copy_is_a_duplicate(assess, turn):
    files = clean_files() | {"3.jpg": saved(SCENE), "4.jpg": saved(SCENE.transpose(turn))}
    assert codes(assess(files)) == ["photo_duplicate"]
