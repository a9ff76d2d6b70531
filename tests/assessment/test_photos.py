import os
import re
import struct
import zlib

import pytest
from PIL import ExifTags, Image, ImageFile, ImageFilter, PngImagePlugin

from functions.damage_assessment.sample import draw_photo
from tests.support.claims import clean_files, codes, form, photo, saved, zipped
from tests.support.large_photos import (
    AT_THE_LIMITS,
    flat_progressive,
    function_memory_mib,
    peak_mib,
    tiled_heic,
)

SCENE = draw_photo(7)


@pytest.fixture
def fourth(assess):
    """The codes and the entry for one more photo in a clean claim."""

    def added(content):
        document = assess(clean_files() | {"extra": content})
        return codes(document), document["photos"][3]

    return added


@pytest.mark.variations
@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "L", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [SCENE]}),
        ("PNG", "RGBA", {}),
        ("PNG", "P", {}),
        ("WEBP", "RGB", {}),
        ("HEIF", "RGB", {"enc_params": {"preset": "ultrafast"}}),
    ],
)
def test_formats(fourth, format, mode, options):
    found, entry = fourth(saved(SCENE.convert(mode), format, **options))
    assert (found, entry["usable"], entry["taken_at"]) == ([], True, None)
    assert entry["brightness"] == pytest.approx(fourth(saved(SCENE))[1]["brightness"], abs=3)


def test_a_sixteen_bit_png_is_not_taken_for_white(fourth):
    deep = SCENE.convert("L").convert("I").point(lambda level: level * 257).convert("I;16")
    assert fourth(saved(deep, "PNG"))[0] == []


@pytest.mark.parametrize(
    ("image", "code"),
    [
        (SCENE.filter(ImageFilter.GaussianBlur(4)), "photo_blurred"),
        (SCENE.point(lambda level: level // 8), "photo_too_dark"),
        (SCENE.point(lambda level: 235 + level // 12), "photo_too_bright"),
        (Image.new("RGB", (800, 600), "grey"), "photo_blank"),
        (SCENE.resize((600, 450)), "photo_low_resolution"),
    ],
)
def test_an_unusable_photo_says_why_and_scores_under_50(fourth, image, code):
    found, entry = fourth(saved(image))
    assert (found, entry["usable"], entry["quality"] < 50) == ([code], False, True)


@pytest.mark.parametrize("size", [(1, 1), (5000, 1)])
def test_a_sliver_is_measured(fourth, size):
    assert "photo_low_resolution" in fourth(saved(SCENE.resize(size)))[0]


def test_a_smaller_rotated_copy_is_a_duplicate_of_the_better_one(fourth):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    copy = draw_photo(1).resize((700, 525)).transpose(Image.Transpose.ROTATE_90)
    found, entry = fourth(saved(copy, quality=40, exif=exif))
    assert (found, entry["duplicate_of"], entry["width"]) == (["photo_duplicate"], "1.jpg", 700)


def test_blank_frames_are_not_duplicates_and_too_few_photos_ask_for_more(assess):
    black = saved(Image.new("RGB", (800, 600)))
    document = assess({"claim.json": form(), "a.jpg": black, "b.jpg": black, "c.jpg": photo(0)})
    assert codes(document) == ["photo_too_dark", "photo_too_dark", "too_few_photos"]
    assert document["verdict"] == "needs_more_photos"


def test_a_position_is_not_copied_and_a_mangled_time_is_unknown(assess):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (51.0, 28.0, 40.12)
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "0000:00:00 00:00:00"
    plain = assess(clean_files() | {"x.jpg": saved(SCENE)})
    assert assess(clean_files() | {"x.jpg": saved(SCENE, exif=exif)}) == plain


def claiming(width, height, **options):
    """A small JPEG whose header says that it is this large."""
    data = saved(SCENE, **options)
    return data.replace(struct.pack(">HH", 600, 800), struct.pack(">HH", height, width), 1)


def png_claiming(width, height):
    return png(width, height, chunk(b"IDAT", zlib.compress(b"")))


def png(width, height, *chunks):
    header = chunk(b"IHDR", struct.pack(">LL5B", width, height, 1, 0, 0, 0, 0))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, chunk(b"IEND")])


def chunk(kind, body=b""):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def in_separate_scans(data):
    at = data.index(b"\xff\xda\x00\x0c")
    return data[:at] + b"\xff\xda\x00\x08\x01\x01\x00\x00\x3f\x00" + data[at + 14 :]


@pytest.mark.parametrize(
    "content",
    [
        claiming(20_000, 12_501),
        claiming(20_000, 12_501, progressive=True),
        in_separate_scans(claiming(20_000, 12_501)),
        flat_progressive((16_000, 12_000), "CMYK"),
        png_claiming(16_000, 8001),
    ],
    ids=["baseline", "progressive", "multi-scan", "memory", "png"],
)
def test_a_photo_over_the_limit_is_a_finding(fourth, content):
    assert fourth(content)[0] == ["photo_too_large"]


@pytest.fixture
def cached(pytestconfig, tmp_path):
    """Making a giant costs more than assessing it."""
    cache = getattr(pytestconfig, "cache", None)

    def content(name, make):
        path = (cache.mkdir("photos") if cache else tmp_path) / re.sub(r"\W+", "-", name)
        if not path.exists():
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(make())
            partial.replace(path)
        return path.read_bytes()

    return content


@pytest.mark.slow
@pytest.mark.parametrize("kind", AT_THE_LIMITS)
def test_photos_at_the_limits_fit_the_functions_memory(tmp_path, cached, kind):
    names = "ab" if "JPEG" in kind else "a"  # two progressive ones fit only by taking turns
    content = cached(kind, AT_THE_LIMITS[kind])
    (tmp_path / "claim.zip").write_bytes(zipped(dict.fromkeys(names, content)))
    peak, document = peak_mib(tmp_path / "claim.zip")
    assert [bool(each["width"]) for each in document["photos"]] == [True] * len(names)
    assert peak < 0.8 * function_memory_mib()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["JPEG", "HEIF"])
def test_a_64_megapixel_phones_photo_is_usable(fourth, cached, format):
    def make():
        if format == "HEIF":
            return tiled_heic(SCENE.resize((512, 512)), (9248, 6936))
        return saved(SCENE.resize((9248, 6936), Image.Resampling.NEAREST), progressive=True)

    found, entry = fourth(cached(f"9248x6936 {format}", make))
    assert (found, entry["width"], entry["height"]) == ([], 9248, 6936)


JPEG, PROGRESSIVE, PNG = saved(SCENE), saved(SCENE, progressive=True), saved(SCENE, "PNG")
WHOLE = {
    "baseline": JPEG,
    "progressive": PROGRESSIVE,
    "progressive, best quality": saved(SCENE, progressive=True, quality=100),
    "progressive, restarts": saved(SCENE, progressive=True, restart_marker_rows=1),
    "png": PNG,
}


@pytest.mark.variations
@pytest.mark.parametrize("junk", [b"", bytes(5000), b"\xff" * 5000, b"<html>" * 99], ids=len)
@pytest.mark.parametrize("kind", WHOLE)
def test_a_file_without_its_end_marker_is_the_same_photo(fourth, kind, junk):
    whole = WHOLE[kind]
    found, entry = fourth(whole[: -12 if kind == "png" else -2] + junk)
    assert (found, entry) == ([], fourth(whole)[1])


@pytest.mark.variations
@pytest.mark.parametrize("share", [0.1, 0.5, 0.75, 0.9])
@pytest.mark.parametrize("kind", WHOLE)
def test_part_of_a_file_is_unreadable(fourth, kind, share):
    part = WHOLE[kind][: int(share * len(WHOLE[kind]))]
    assert fourth(part)[0] == fourth(part + bytes(200_000))[0] == ["photo_unreadable"]


def test_an_end_marker_does_not_make_half_a_baseline_jpeg_whole(fourth):
    assert fourth(JPEG[: len(JPEG) // 2] + b"\xff\xd9")[0] == ["photo_unreadable"]


def test_a_progressive_jpeg_cut_between_scans_is_unreadable(fourth):
    assert fourth(PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xda")])[0] == ["photo_unreadable"]


JUNK = {
    "zeros": lambda: JPEG[:20] + bytes(10 * 2**20),
    "0xFF": lambda: JPEG[:20] + b"\xff" * 10 * 2**20,
    "segments": lambda: JPEG[:20] + b"\xff\xfe\0\2" * 2**18 + JPEG[20:],
    "scans": lambda: PROGRESSIVE[:-2] + b"\xff\xda\0\x08\1\1\0\1\x3f\x10" * 200 + b"\xff\xd9",
    "chunks": lambda: PNG[:33] + chunk(b"juNk") * 2**17 + PNG[33:],
    "empty data chunks": lambda: PNG[:33] + chunk(b"IDAT") * 2**17 + PNG[33:],
}


@pytest.mark.variations
@pytest.mark.parametrize("kind", JUNK)
def test_junk_never_reaches_pillow(assess, monkeypatch, kind):
    opened = []
    monkeypatch.setattr(Image, "open", lambda file, **_: opened.append(file))
    document = assess({"claim.json": form(), "a.jpg": JUNK[kind]()})
    assert (codes(document), opened) == (["photo_unreadable", "too_few_photos"], [])


@pytest.mark.parametrize("size", [(1, 64_000_000), (64_000_000, 1), (64, 10**6), (1, 2**30)])
def test_an_endless_strip_is_refused_from_its_header(assess, monkeypatch, size):
    loaded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: loaded.append(image.size))
    document = assess({"claim.json": form(), "a.png": png_claiming(*size)})
    assert (codes(document), loaded) == (["photo_unreadable", "too_few_photos"], [])


def tiff(main=(), detail=()):
    """EXIF from raw (tag, type, count, value) entries, as Pillow would refuse to write them."""
    detail_at = 8 + 6 + 12 * (len(main) + 1)
    heap_at, heap, tables = detail_at + 6 + 12 * len(detail), b"", b""
    for entries in ([*main, (0x8769, 4, 1, struct.pack("<L", detail_at))], detail):
        tables += struct.pack("<H", len(entries))
        for tag, type, count, value in entries:
            if len(value) > 4:
                value, heap = struct.pack("<L", heap_at + len(heap)), heap + value
            tables += struct.pack("<HHL4s", tag, type, count, value)
        tables += bytes(4)
    return b"Exif\0\0II*\0\x08\0\0\0" + tables + heap


def dated(text, tag=ExifTags.Base.DateTimeOriginal, type=2):
    return (tag, type, len(text) + 1, text.encode() + b"\0")


EARLY = "2025:01:20 10:30:00"
BEFORE_LOSS = (["photo_before_loss"], "2025-01-20T10:30:00")


@pytest.fixture
def timing(assess):
    def of(content):
        files = {"claim.json": form(lossDate="2025-03-14"), "extra": content}
        document = assess(clean_files() | files)
        own = [each["code"] for each in document["findings"] if "extra" in each.values()]
        return own, document["photos"][3]["taken_at"]

    return of


@pytest.mark.variations
@pytest.mark.parametrize(
    ("text", "clock"),
    [
        ("2025-01-20 10:30:00", "10:30:00"),
        ("2025/01/20 10:30:15", "10:30:15"),
        ("2025.01.20 10.30.15", "10:30:15"),
        ("2025-01-20T23:30:00.123-08:00", "23:30:00"),
        ("2025-01-20T10:30Z", "10:30:00"),
        ("2025:01:20:10:30:00", "10:30:00"),
        (" 2025: 1:20 9:30\0\0\0", "09:30:00"),
        ("2025:01:20", "00:00:00"),
        ("2025:01:20   :  :  ", "00:00:00"),
        ("2025:01:20 24:00:00", "00:00:00"),
        ("2025:01:20 10:30:00 PM", "22:30:00"),
        ("20250120_103000", "10:30:00"),
        ("20/01/2025 10:30", "10:30:00"),
        ("20:01:2025 10:30:00", "10:30:00"),
        ("Mon Jan 20 10:30:00 2025", "10:30:00"),
        ("1737369000000", "10:30:00"),
    ],
)
def test_every_spelling_of_an_exif_date_is_read(timing, text, clock):
    content = saved(SCENE, exif=tiff(detail=[dated(text)]))
    assert timing(content) == (["photo_before_loss"], f"2025-01-20T{clock}")


@pytest.mark.parametrize("text", ["    :  :     :  :  ", "2025:13:40", "2025", "01/02/2025"])
def test_a_date_that_names_no_one_day_is_unknown(timing, text):
    assert timing(saved(SCENE, exif=tiff(detail=[dated(text)]))) == ([], None)


def test_the_time_of_the_last_edit_is_not_the_time_taken(timing):
    content = saved(SCENE, exif=tiff([dated(EARLY, ExifTags.Base.DateTime)]))
    assert timing(content) == (["photo_before_loss"], None)


DIGITIZED = ExifTags.Base.DateTimeDigitized
TAGGED = {
    "bytes": tiff(detail=[dated(EARLY, type=7)]),
    "in the main directory": tiff([dated(EARLY)]),
    "digitized": tiff(detail=[dated("0000:00:00 00:00:00"), dated(EARLY, DIGITIZED)]),
    "original first": tiff(detail=[dated(EARLY), dated("2025:03:15 08:00:00", DIGITIZED)]),
    "text resolution": tiff([(0x11A, 2, 2, b"0\0"), (0x128, 3, 1, b"\2")], [dated(EARLY)]),
    "text orientation": tiff([(0x112, 2, 4, b"top\0")], [dated(EARLY)]),
    "two orientations": tiff([(0x112, 3, 2, b"\1\0\1\0")], [dated(EARLY)]),
    "bad offset": tiff([(0x10F, 2, 9, b"\xff\xff\0\0")], [dated(EARLY)]),
}


@pytest.mark.variations
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("kind", TAGGED)
def test_the_date_is_found_whatever_the_other_tags_hold(timing, kind, format):
    content = saved(SCENE, format, exif=TAGGED[kind], method=0, compress_level=1)
    assert timing(content) == BEFORE_LOSS


@pytest.mark.slow
@pytest.mark.parametrize(
    "xmp",
    [
        b'<a xmp:CreateDate="2025-01-20T10:30:00+01:00"/>',
        b"<exif:DateTimeOriginal>2025-01-20T10:30</",
    ],
)
def test_xmp_gives_the_date_when_exif_has_none(timing, xmp):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", xmp.decode(), zip=True)
    assert timing(saved(SCENE, xmp=xmp)) == BEFORE_LOSS
    assert timing(saved(SCENE, "PNG", pnginfo=info)) == BEFORE_LOSS
    assert timing(saved(SCENE, "HEIF", xmp=xmp, enc_params={"preset": "ultrafast"})) == BEFORE_LOSS


def test_imagemagicks_exif_in_a_png_is_read(timing):
    info = PngImagePlugin.PngInfo()
    info.add_text("Raw profile type exif", f"\nexif\n 99\n{TAGGED['bytes'].hex()}\n", zip=True)
    assert timing(saved(SCENE, "PNG", pnginfo=info)) == BEFORE_LOSS


@pytest.mark.parametrize("entry", [(2, 2, b"6\0"), (4, 1, b"\6"), (1, 1, b"\6")])
def test_a_mistyped_orientation_still_turns_the_photo(fourth, entry):
    assert fourth(saved(SCENE, exif=tiff([(0x112, *entry)])))[1]["width"] == 600


def test_other_broken_metadata_spoils_nothing(fourth):
    assert fourth(JPEG[:20] + b"\xff\xe2\0\x0eICC_PROFILE\0" + JPEG[20:])[0] == []
    assert fourth(PNG[:33] + chunk(b"pHYs", b"\0") + PNG[33:])[0] == []
