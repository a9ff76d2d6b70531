"""Real photos and zips, where the variable SAMPLES names a folder of them."""

import pytest
from PIL import Image, ImageFilter

from claimcheck import Reject
from tests.assessment.pictures import MARGINS, night
from tests.support.claims import SAMPLES, codes, saved

pytestmark = pytest.mark.skipif(not SAMPLES.exists(), reason="needs the sample files")
CARS = sorted(SAMPLES.glob("photos/car-*"))
REJECTED = {
    "empty": "empty",
    "encryption": "encrypted",
    "aes": "encrypted",
    "deflate64": "Deflate64",
}


@pytest.mark.slow
def test_every_photo_is_read_and_the_rotated_ones_are_one_scene(assess):
    files = {path.name: path.read_bytes() for path in SAMPLES.glob("photos/*")}
    photos = {each["name"]: each for each in assess(files)["photos"]}
    assert (photos.keys(), all(each["width"] for each in photos.values())) == (files.keys(), True)
    rotated = [each for name, each in photos.items() if name.startswith("orientation")]
    assert sum(each["usable"] for each in rotated) == 1
    assert all(each["usable"] for name, each in photos.items() if name.startswith("car-"))
    assert photos["iphone13.heic"]["taken_at"]
    assert photos["nokia-no-date.heif"]["taken_at"] is None


@pytest.mark.parametrize("path", CARS, ids=lambda path: path.name)
def test_a_blurred_or_blacked_out_car_is_not_usable(assess, path):
    with Image.open(path) as image:
        blurred = image.filter(ImageFilter.GaussianBlur(max(image.size) / 300))
        dark = image.point(lambda level: level * 0.15)
    assert "photo_blurred" in codes(assess({"a.jpg": saved(blurred, quality=90)}))
    assert "photo_too_dark" in codes(assess({"a.jpg": saved(dark)}))


@pytest.mark.slow
@pytest.mark.parametrize("path", CARS, ids=lambda path: path.name)
def test_a_car_is_the_same_photo_in_any_margin_or_copy(assess, path):
    with Image.open(path) as image:
        copies = {name: saved(frame(image)) for name, frame in MARGINS.items()}
        copies["re-saved"] = saved(image, quality=20)
        copies["resized"] = saved(image.resize((750, 750 * image.height // image.width)))
    found = codes(assess(copies | {"original": path.read_bytes()}))
    assert found == ["form_missing", *["photo_duplicate"] * len(copies), "too_few_photos"]


@pytest.mark.parametrize("path", CARS, ids=lambda path: path.name)
def test_a_car_in_the_beam_of_a_torch_is_too_dark(assess, path):
    with Image.open(path) as image:
        beam = [share * side for share in (0.3, 0.7) for side in image.size]
        lit = night(image, "ellipse", beam, noise=0, glow=10)
    assert "photo_too_dark" in codes(assess({"a.jpg": saved(lit)}))


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("zips/*")), ids=lambda path: path.name)
def test_every_zip_gives_a_verdict_or_a_named_rejection(assess, path):
    if causes := [cause for word, cause in REJECTED.items() if word in path.name]:
        with pytest.raises(Reject, match=causes[0]):
            assess(path.read_bytes())
    else:
        assert assess(path.read_bytes())["verdict"] == "needs_review"
