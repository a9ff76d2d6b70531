import base64
import io
import json
import random
import re
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import ExifTags, Image, ImageFilter

from claimcheck.testing import Handled, run
from functions.damage_assessment.sample import FORM, draw_photo
from functions.report.handler import handler
from tests.assessment.pictures import centred
from tests.support.claims import clean_files, form, photo, saved, zipped

RELEASED = Path(__file__).parents[1] / "released"
NO_MODEL = "No model has judged what the photos show"


class Page(HTMLParser):
    def __init__(self, payload, document):
        super().__init__()
        earlier = Handled(None, {"assessment.json": json.dumps(document).encode()})
        handled = run(handler, payload, "auto", upstream={"damage-assessment": earlier})
        self.size = len(handled.outputs["report.html"])
        self.tags, self._texts = [], []
        self.feed(handled.outputs["report.html"].decode())
        self.text = " ".join(" ".join(self._texts).split())
        self.cards = re.split(r"Photo \d+ (?=Usable|Not usable)", self.text)[1:]
        sources = [given["src"] for tag, given in self.tags if tag == "img"]
        self.pictures = [base64.b64decode(each.split(",")[1]) for each in sources]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag not in ("style", "title"):
            self._texts.append(data)


@pytest.fixture
def report(assess):
    def page(payload=None, **changes):
        payload = payload if isinstance(payload, bytes) else zipped(payload)
        return Page(payload, assess(payload) | changes)

    return page


def test_the_verdict_leads_then_the_form_then_the_photos(report):
    page = report(clean_files() | {"claim.json": form(policyNumber="P-1", vin="V1")})
    parts = ["Ready for an adjuster", "What to do next", NO_MODEL, "14 March 2025"]
    places = [page.text.index(each) for each in [*parts, "Policy number P-1 VIN V1", "Photo 1"]]
    assert (places, len(page.pictures)) == (sorted(places), 3)


def test_other_fields_are_kept_as_typed(assess, report):
    more = ', "cost": 1.10, "tel": "1", "tel": "2", "car": {"towed": false, "a": [1e3, NaN]}}'
    files = clean_files() | {"claim.json": json.dumps(FORM)[:-1] + more}
    car = [{"name": "towed", "value": False}, {"name": "a", "value": ["1e3", "NaN"]}]
    kept = [(each["name"], each["value"]) for each in assess(files)["other_form_fields"]]
    assert kept == [("cost", "1.10"), ("tel", "1"), ("tel", "2"), ("car", car)]
    assert "Cost 1.10 Tel 1 Tel 2 Car / Towed No Car / A / 1 1e3" in report(files).text


def test_a_deeply_nested_field_is_cut(report):
    deep = json.loads("[" * 400 + "]" * 400)
    assert "nested too deeply" in report(clean_files() | {"claim.json": form(x=deep)}).text


def test_a_refused_value_is_still_shown(report):
    page = report(clean_files() | {"claim.json": form(lossDate="03/04/2025")})
    assert "Confirm the date of loss with the claimant. The form's date of loss," in page.text
    assert "Loss date 03/04/2025" in page.text


def test_an_assessment_from_the_released_code_gives_the_same_page(report):
    payload = (RELEASED / "assessment.zip").read_bytes()
    document = json.loads((RELEASED / "assessment.json").read_text())
    page = Page(payload, document)
    assert "other_form_fields" not in document
    assert "Policy number P-77" in page.text
    assert (page.text, len(page.pictures)) == (report(payload).text, 2)


def test_what_the_claimant_wrote_stays_text(report):
    markup = '"></title><script>x</script><img src=x>{{ 7*7 }}'
    typed = form(claimId=markup, description=markup + "\ud800", type=markup, **{markup: markup})
    names = {f"{markup}.jpg": photo(4), "a\u202egpj.exe": b"MZ"}
    page = report(clean_files() | {"claim.json": typed} | names)
    assert page.text.count(markup) >= 7
    assert "agpj.exe" in page.text
    assert "script" not in {tag for tag, _ in page.tags}
    links = [v for _, given in page.tags for k, v in given.items() if k in ("src", "href")]
    assert [each[:15] for each in links] == ["data:image/jpeg"] * 4
    (policy,) = [given["content"] for _, given in page.tags if "http-equiv" in given]
    assert policy.startswith("default-src 'none'")


def test_a_thumbnail_is_upright_and_has_no_position(report):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (51.0, 30.0, 0.0)
    image = Image.new("L", (800, 600))
    image.paste(255, (0, 0, 400, 600))  # its left is the top
    (picture,) = report(saved(image, exif=exif, comment="at home")).pictures
    shown = Image.open(io.BytesIO(picture))
    assert (shown.size, shown.convert("L").getpixel((500, 50))) == ((600, 800), 255)
    assert [marker for marker, _ in shown.applist] == ["APP0"]


def test_a_lone_photo(report):
    page = report(photo(0))
    for said in ("Needs a review", "Only one photo", "for the claim form", "2 more photos"):
        assert said in page.text
    assert ("no form to show" in page.text, len(page.pictures)) == (True, 1)


def test_a_form_alone(report):
    text = report({"claim.json": form()}).text
    assert "More photos are needed No photos came with this claim" in text


def test_each_finding_is_beside_its_photo(report):
    page = report(clean_files() | {"3.jpg": b"junk", "4.jpg": photo(1), "5.gif": b"GIF89a"})
    assert [card.startswith("Usable") for card in page.cards] == [True] * 3 + [False] * 3
    assert "Cannot be opened" in page.cards[3]
    assert "Photo 2 is counted in its place" in page.cards[4]
    assert "GIF, is not read" in page.cards[5]
    assert not re.search(r"[a-z]_[a-z]", page.text)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_namesakes_keep_their_own_pictures_and_findings(report):
    dark = draw_photo(1).point(lambda level: level // 10)
    blurred = draw_photo(2).filter(ImageFilter.GaussianBlur(12))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for content in (b"junk", saved(dark), photo(0), saved(blurred), photo(0)):
            archive.writestr("a.jpg", content)
    page = report(file.getvalue())
    found = [re.findall("Cannot be|Too dark|Blurred|Photo 3 is", card) for card in page.cards]
    assert found == [["Cannot be"], ["Too dark"], [], ["Blurred"], ["Photo 3 is"]]
    lightest = [Image.open(io.BytesIO(x)).convert("L").getextrema()[1] for x in page.pictures]
    assert [level < 60 for level in lightest] == [True, False, False, False]


def test_photos_from_before_the_loss(report):
    page = report(clean_files() | {"claim.json": form(lossDate="2025-03-20")})
    assert "about 3 photos dated before the loss" in page.text
    assert "6 days earlier" in page.cards[0]


@pytest.mark.variations
@pytest.mark.parametrize(
    ("damage", "parts", "said"),
    [
        ("found", 1, "saw damage Part Damage Severity <b>door Dent Could not tell"),
        ("none_visible", 0, "saw no damage"),
        ("cannot_tell", 0, "could not tell whether"),
        ("no_valid_answer", 1, "judged only some of the photos"),
        ("no_valid_answer", 0, NO_MODEL),
    ],
)
def test_a_models_opinion(report, damage, parts, said):
    dent = {"part": "<b>door", "kind": "dent", "severity": "cannot_tell"}
    text = report(damage=damage, damaged_parts=[dent] * parts, model_id="vendor.model").text
    assert said in text
    assert (NO_MODEL in text) == (said == NO_MODEL)


@pytest.mark.slow
def test_twelve_noisy_photos_and_a_full_form_stay_under_a_megabyte(report):
    noise = (random.Random(n).randbytes(3 * 1024**2) for n in range(12))
    files = {
        f"{n}.jpg": saved(Image.frombytes("RGB", (1024, 1024), x)) for n, x in enumerate(noise)
    }
    typed = form(description="&" * 1_000_000, **{f"k{n}": "&" * 100 for n in range(400)})
    page = report(files | {"claim.json": typed})
    assert (len(page.pictures), page.size < 10**6) == (12, True)
    assert "990,000 more characters" in page.text
    assert "more fields than fit here" in page.text


@pytest.mark.slow
def test_a_hundred_photos(report):
    page = report({f"{n}.jpg": saved(draw_photo(n, (640, 480))) for n in range(100)})
    assert (len(page.cards), len(page.pictures), page.size < 3 * 10**6) == (100, 100, True)


@pytest.mark.slow
def test_among_namesakes_the_picture_that_is_small_inside_its_margins_gets_the_note(report):
    small = saved(centred(draw_photo(8).resize((600, 450)), (800, 1400), "black"))
    payload = zipped(clean_files() | {"a.jpg": small, "b.jpg": photo(7)})
    page = report(payload.replace(b"b.jpg", b"a.jpg"))
    assert page.text.count("Without margins, it is 600x450") == 1
