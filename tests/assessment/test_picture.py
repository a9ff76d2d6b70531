"""The picture is judged, and not its margins or hidden pixels."""

import io

import pytest
from PIL import Image, ImageDraw, ImageFilter

from functions.damage_assessment.bundle import open_bundle
from functions.damage_assessment.photos import examine
from functions.damage_assessment.sample import draw_photo
from tests.assessment.pictures import MARGINS, PHONE, centred, night, paint, screenshot
from tests.support.claims import saved

SCENE = draw_photo(7)
BLURRED = SCENE.filter(ImageFilter.GaussianBlur(4))
DARK = SCENE.point(lambda level: 8 + level // 8)
QUICKLY = {"compress_level": 1, "method": 0, "enc_params": {"preset": "ultrafast"}}
in_every_margin = pytest.mark.parametrize("frame", MARGINS.values(), ids=MARGINS)


@pytest.fixture
def judged(assess):
    """The codes for those photos, and the first one's entry."""

    def of(*contents):
        document = assess({f"{n}.jpg": content for n, content in enumerate(contents)})
        found = [each["code"] for each in document["findings"] if each["photo"]]
        return found, document["photos"][0]

    return of


@pytest.mark.variations
@in_every_margin
def test_a_good_photo_is_usable_in_any_margin(judged, frame):
    found, entry = judged(saved(frame(SCENE)))
    assert (found, (entry["width"], entry["height"])) == ([], frame(SCENE).size)
    assert (entry["picture_width"], entry["picture_height"]) in [(800, 600), (1170, 878)]
    assert entry["brightness"] == pytest.approx(judged(saved(SCENE))[1]["brightness"], abs=2)


@pytest.mark.variations
@in_every_margin
def test_a_margin_makes_no_bad_photo_good(judged, frame):
    found, _ = judged(saved(frame(BLURRED)), saved(frame(DARK)))
    assert found == ["photo_blurred", "photo_too_dark"]


@pytest.mark.variations
@in_every_margin
@pytest.mark.slow
def test_a_margin_neither_hides_a_copy_nor_makes_one(judged, frame):
    framed = saved(frame(SCENE))
    assert judged(framed, saved(SCENE))[0] == ["photo_duplicate"]
    assert judged(framed, saved(frame(draw_photo(8))))[0] == []


@pytest.mark.variations
@pytest.mark.parametrize("format", ["PNG", "WEBP", "HEIF"])
def test_a_screenshot_in_any_format(judged, format):
    found, entry = judged(saved(screenshot(SCENE), format, **QUICKLY))
    assert (found, entry["picture_height"]) == ([], 878)


@pytest.mark.variations
@pytest.mark.parametrize("colour", ["black", "white"])
@pytest.mark.parametrize(("height", "found"), [(480, []), (470, ["photo_low_resolution"])])
def test_margins_do_not_count_towards_size(judged, colour, height, found):
    assert judged(saved(centred(SCENE.resize((640, height)), PHONE, colour)))[0] == found


def test_the_pictures_size_is_upright(judged):
    exif = Image.Exif()
    exif[0x112] = 6
    entry = judged(saved(screenshot(SCENE), exif=exif))[1]
    assert (entry["picture_width"], entry["picture_height"]) == (878, 1170)


NIGHTS = {
    "a torch's beam": ("ellipse", (500, 350, 1100, 850), 0, 0),
    "a beam with a glow": ("ellipse", (500, 350, 1100, 850), 10, 25),
    "a garage in the grainy dark": ("rectangle", (480, 350, 1120, 850), 14, 0),
    "a garage with a glow": ("rectangle", (480, 350, 1120, 850), 0, 25),
    "a window to one side": ("rectangle", (100, 100, 740, 600), 0, 0),
    "a small window": ("rectangle", (650, 450, 950, 750), 0, 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", NIGHTS)
def test_a_night_shot_with_one_lit_patch_is_too_dark(judged, kind):
    shape, box, noise, glow = NIGHTS[kind]
    shot = night(SCENE.resize((1600, 1200)), shape, box, noise=noise, glow=glow)
    found, entry = judged(saved(shot, quality=90), saved(screenshot(shot, "white", "black")))
    assert (found, entry["picture_width"]) == (["photo_too_dark"] * 2, 1600)


def test_a_black_sky_that_merges_with_its_bar_is_part_of_the_picture(judged):
    skyline = SCENE.copy()
    ImageDraw.Draw(skyline).polygon([(0, 0), (800, 0), (800, 260), (0, 120)], "black")
    found, entry = judged(saved(centred(skyline, (800, 2400), "black"), "PNG", **QUICKLY))
    assert (found, entry["picture_height"]) == ([], 600)


def test_dark_ground_under_a_level_horizon_is_no_margin_but_a_lone_bar_is(judged):
    dusk = Image.new("RGB", (800, 1400))
    dusk.paste(SCENE.point(lambda level: 10 + level // 3))
    assert judged(saved(dusk))[1]["picture_height"] == 600
    ImageDraw.Draw(dusk).polygon([(0, 480), (240, 600), (0, 600)], "black")  # a roof
    assert judged(saved(dusk))[0] == ["photo_too_dark"]


def cut_out(image, shape="ellipse", box=(100, 50, 700, 550), hidden=None):
    """Only that shape is opaque. The rest holds `hidden`, or what it held before."""
    opacity = Image.new("L", image.size)
    getattr(ImageDraw.Draw(opacity), shape)(box, 255)
    result = Image.composite(image, hidden or image, opacity)
    result.putalpha(opacity)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("format", ["PNG", "WEBP", "HEIF"])
def test_hidden_pixels_make_no_bad_photo_good(judged, format):
    photos = [
        cut_out(BLURRED, hidden=SCENE),
        cut_out(DARK, hidden=SCENE),
        cut_out(SCENE, "rectangle", (200, 150, 600, 450)),
        cut_out(SCENE, box=(-9, -9, -5, -5)),
    ]
    found, _ = judged(*(saved(each, format, exact=True, **QUICKLY) for each in photos))
    assert found == ["photo_blurred", "photo_too_dark", "photo_low_resolution", "photo_blank"]


@pytest.mark.slow
def test_hidden_pixels_change_nothing_and_are_shown_to_nobody(judged):
    behind = (Image.new("RGB", SCENE.size), draw_photo(8))
    files = [saved(cut_out(SCENE, hidden=each), "PNG") for each in behind]
    assert judged(files[0]) == judged(files[1])
    assert judged(*files)[0] == ["photo_duplicate"]
    members = [open_bundle(io.BytesIO(each)).photos[0] for each in files]
    first, second = examine(members, previews=True)
    assert first.preview == second.preview


@pytest.mark.slow
def test_cut_outs_of_one_shape_are_not_duplicates(judged):
    assert judged(*(saved(cut_out(draw_photo(n)), "PNG") for n in (7, 8)))[0] == []


@pytest.mark.variations
@pytest.mark.parametrize(("mode", "key"), [("P", 0), ("L", 0), ("RGB", (0, 0, 0))])
@pytest.mark.slow
def test_a_pngs_transparent_colour_is_hidden(judged, mode, key):
    lit = night(SCENE.resize((1600, 1200)), "ellipse", (500, 350, 1100, 850), noise=0, glow=0)
    assert judged(saved(lit.convert(mode), "PNG", **QUICKLY))[0] == ["photo_too_dark"]
    assert judged(saved(lit.convert(mode), "PNG", transparency=key, **QUICKLY))[0] == []


PANELS = {
    "three scratches": {},
    "one scratch": {"scratches": 1},
    "many scratches": {"scratches": 25},
    "even light": {"shading": 0},
    "beside one seam": {"scratches": 1, "seam": True},
}


@pytest.mark.variations
@pytest.mark.parametrize("panel", PANELS.values(), ids=PANELS)
@pytest.mark.slow
def test_close_ups_with_different_scratches_are_not_duplicates(judged, panel):
    assert judged(*(saved(paint(seed, **panel)) for seed in range(4)))[0] == []


@pytest.mark.variations
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("panel", PANELS.values(), ids=PANELS)
def test_copies_of_a_close_up_are_duplicates(judged, panel, seed):
    original = paint(seed, **panel)
    copies = [
        saved(original, quality=30),
        saved(original.resize((680, 510)), quality=35),
        saved(original.transpose(Image.Transpose.ROTATE_90), "WEBP", method=0),
    ]
    assert judged(saved(original, quality=90), *copies)[0] == ["photo_duplicate"] * 3
