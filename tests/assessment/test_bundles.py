import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import zipfile

import pytest
from PIL import Image

from claimcheck import Reject
from claimcheck.testing import run
from functions.damage_assessment.handler import handler
from tests.support.claims import clean_files, codes, form, photo, saved, zipped


def renamed(rename):
    return {rename(name): content for name, content in clean_files().items()}


def with_directory_field(offset, value):
    """The clean zip, with a field of its last entry overwritten."""
    data = bytearray(zipped())
    at = data.rindex(b"PK\x01\x02") + offset
    data[at : at + len(value)] = value
    return bytes(data)


def test_a_clean_claim():
    handled = run(handler, zipped(), "auto")
    document = json.loads(handled.outputs["assessment.json"])
    assert handled.result.pop("output_key").endswith(f"/v{1:031}/assessment.json")
    assert handled.result == {"verdict": "ready_for_adjuster", "usable_photos": 3}
    assert (document["schema_version"], document["findings"]) == (1, [])
    assert (document["damage"], document["damaged_parts"]) == ("not_assessed", [])
    assert document["form"]["loss_date"] == "2025-03-14"


CLUTTER = ["__MACOSX/._0.jpg", "__MACOSX/x/claim.json", "._claim.json", "Thumbs.db", ".DS_Store"]


@pytest.mark.variations
@pytest.mark.parametrize(
    "files",
    [
        renamed(lambda name: f"My claim/{name}") | {"My claim/": b""},
        renamed(lambda name: f"outer\\inner\\{name}"),
        renamed(lambda name: f"เคลม/{name}") | dict.fromkeys(CLUTTER, b"\0\5\26\7"),
        dict(reversed(clean_files().items())),
        renamed(lambda name: name.replace("claim.json", "CLAIM.JSON")),
        renamed(lambda name: name.replace("claim.json", "claim.json.txt")),
        renamed(lambda name: name.replace("claim.json", "claim")),
        clean_files() | {"copy/claim.json": form()},
        renamed(lambda name: f"../../{name}"),
    ],
    ids=range(9),
)
def test_bundles_as_people_make_them_give_the_same_document(assess, files):
    assert assess(files) == assess()


def test_deflate(assess):
    assert assess(zipped(compression=zipfile.ZIP_DEFLATED)) == assess()


def test_zip64(assess, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 1)
        payload = zipped()
    assert b"PK\x06\x06" in payload
    assert assess(payload) == assess()


def test_contents_decide_what_a_file_is_not_its_name(assess):
    files = {"claim.json": form(), "a.PNG": photo(0), "b": photo(1), "cXXXX.txt": photo(2)}
    files |= {"estimate.pdf": b"%PDF-1.7", "scan.jpg": b"%PDF-1.4"}
    document = assess(zipped(files).replace(b"cXXXX", b"c" + "写真".encode("cp932")))
    assert (document["verdict"], document["findings"]) == ("ready_for_adjuster", [])
    assert (document["usable_photos"], document["other_files"]) == (3, ["estimate.pdf", "scan.jpg"])


def test_a_lone_photo_is_a_finding(assess):
    document = assess(photo(0))
    assert codes(document) == ["not_a_zip", "form_missing", "too_few_photos"]
    assert (document["verdict"], document["usable_photos"]) == ("needs_review", 1)


@pytest.mark.parametrize(
    "payload",
    [
        zipped(clean_files() | {"bad.jpg": photo(3)[:-9000]}),
        zipped(clean_files() | {"bad.jpg": b""}),
        zipped(clean_files() | {"bad.jpg": photo(3)}).replace(photo(3)[-900:-890], bytes(10)),
    ],
    ids=["truncated", "empty", "bad-crc"],
)
def test_one_corrupt_photo_is_a_finding(assess, payload):
    document = assess(payload)
    assert [(x["code"], x["photo"]) for x in document["findings"]] == [
        ("photo_unreadable", "bad.jpg")
    ]
    assert document["verdict"] == "ready_for_adjuster"


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"", "empty"),
        (zipped({}), "empty"),
        (zipped({"folder/": b"", ".DS_Store": b"x"}), "empty"),
        (zipped()[:-30], "truncated"),
        (zipped()[5000:], "truncated"),
        (b"%PDF-1.7 and so on", "neither a zip nor a photo"),
        (with_directory_field(8, b"\1"), "encrypted"),
        (with_directory_field(10, b"\x09"), "Deflate64"),
        (zipped({"a": b"a"}, compression=zipfile.ZIP_BZIP2), "bzip2"),
        (zipped({"é": b"a"}).replace("é".encode(), b"\xe9x"), "name as UTF-8"),
        (with_directory_field(24, (2**30).to_bytes(4, "little")), "1 GiB"),
        (zipped({f"{n}.txt": b"" for n in range(501)}), "500 entries"),
        (zipped({f"{n}.jpg": b"\xff\xd8\xff" for n in range(101)}), "limit is 100"),
        (zipped({"claim.json": b" " * (2**20 + 1)}), "1 MiB"),
    ],
    ids=range(14),
)
def test_rejections_name_their_cause(assess, payload, cause):
    with pytest.raises(Reject, match=cause):
        assess(payload)


def test_the_limits_themselves_are_allowed(assess):
    files = {f"{n}.txt": b"" for n in range(399)} | {f"{n}.jpg": b"" for n in range(100)}
    assert len(assess(files | {"claim.json": form().ljust(2**20)})["photos"]) == 100


@pytest.mark.slow
def test_damage_anywhere_in_a_zip_gives_a_verdict_or_a_rejection(assess):
    small = io.BytesIO()
    with zipfile.ZipFile(small, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("claim.json", form())
        archive.writestr("é.jpg", photo(0, (16, 16)))
    endings = set()
    for at in range(len(small.getvalue())):
        damaged = bytearray(small.getvalue())
        damaged[at] ^= 0xFF
        try:
            endings.add(assess(bytes(damaged))["verdict"])
        except Reject:
            endings.add("rejected")
    assert endings == {"needs_more_photos", "needs_review", "rejected"}


@pytest.mark.slow
def test_the_module_prints_the_same_document(assess, tmp_path):
    (tmp_path / "claim.zip").write_bytes(zipped())
    command = [sys.executable, "-m", "functions.damage_assessment", tmp_path / "claim.zip"]
    assert json.loads(subprocess.check_output(command)) == assess()


def hidden(name):
    entry = zipfile.ZipInfo(name)
    entry.create_system, entry.external_attr = 0, 0x02
    return entry


@pytest.mark.variations
@pytest.mark.parametrize(
    "extra",
    [
        *(
            {name: photo(3)}
            for name in (".trashed-1744700000-3.jpg", ".pending-1-3.jpg", "~$3.jpg")
        ),
        *({f"{name}/3.jpg": photo(3)} for name in (".thumbnails", "$RECYCLE.BIN/S-1", "a/.cache")),
        {".Trashes/501/claim.json": form(claimId="old")},
        {hidden("3.jpg"): photo(3)},
        {hidden("secret/"): b"", "secret/3.jpg": photo(3)},
    ],
    ids=range(9),
)
def test_hidden_files_are_not_evidence(assess, extra):
    assert assess(clean_files() | extra) == assess()


@pytest.mark.parametrize("folder", [".claim/", "./", "./.claim/", "home/.local/claim/"])
def test_a_wrapping_folder_may_start_with_a_dot(assess, folder):
    extra = {f"{folder}.old/3.jpg": photo(3), ".DS_Store": b"x", ".Trashes/4.jpg": photo(4)}
    assert assess(renamed(lambda name: folder + name) | extra) == assess()


@pytest.mark.parametrize(
    ("stem", "encoding"), [("表面", "cp932"), ("表", "cp932"), ("乗用", "gbk"), ("許功", "big5")]
)
def test_a_backslash_byte_inside_a_character_does_not_split_a_name(assess, stem, encoding):
    raw = stem.encode(encoding)
    files = renamed(lambda name: name.replace("2", "X" * len(raw)))
    document = assess(zipped(files).replace(b"X" * len(raw) + b".jpg", raw + b".jpg"))
    assert [each["name"] for each in document["photos"]][2] == raw.decode("cp437") + ".jpg"
    assert (document["usable_photos"], document["findings"]) == (3, [])


@pytest.mark.parametrize(
    "raw", ["café".encode("cp437"), "画像".encode("cp932"), "表".encode("cp932")]
)
def test_a_backslash_after_a_folder_of_unknown_encoding_still_splits(assess, raw):
    stand_in = "dir" + "X" * len(raw)
    payload = zipped(renamed(lambda name: f"{stand_in}\\{name}"))
    assert assess(payload.replace(stand_in.encode(), b"dir" + raw)) == assess()


@pytest.mark.parametrize(("directory", "local"), [("\\", "/"), ("/", "\\")])
def test_local_headers_with_the_other_slash(assess, directory, local):
    payload = zipped(renamed(lambda name: f"folder{directory}{name}"))
    assert (
        assess(payload.replace(f"folder{directory}".encode(), f"folder{local}".encode(), 4))
        == assess()
    )


@pytest.mark.variations
@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        *(("3", saved(Image.new("RGB", (8, 8)), each), each) for each in ("TIFF", "GIF", "BMP")),
        *((f"3.{each}", b"II*\0\x08\0\0\0", "camera raw") for each in ("dng", "NEF", "arw")),
        ("3.jpg", b"\0\0\0\x1cftypavif", "AVIF"),
        ("3.jxl", b"\xff\x0a\xfa", "JPEG XL"),
        ("3.CR2", b"II*\0\x10\0\0\0CR\2\0", "camera raw"),
        ("3.CR3", b"\0\0\0\x18ftypcrx ", "camera raw"),
        ("3.RAF", b"FUJIFILMCCD-RAW 0201", "camera raw"),
        ("3.tga", bytes(18), "TGA"),
    ],
    ids=range(12),
)
def test_a_picture_that_is_not_read_is_named_in_a_finding(assess, name, content, format):
    document = assess(clean_files() | {name: content})
    (finding,) = document["findings"]
    assert (finding["code"], finding["photo"]) == ("photo_unsupported", name)
    assert format in finding["message"]
    assert (document["verdict"], document["other_files"]) == ("ready_for_adjuster", [name])


@pytest.mark.parametrize(
    ("format", "wrap"),
    [
        ("gzip", gzip.compress),
        ("gzip", lambda data: gzip.compress(data, 0)),
        ("bzip2", bz2.compress),
        ("xz", lambda data: lzma.compress(data, preset=0)),
        ("tar", lambda data: tarfile.TarInfo("claim.zip").tobuf() + data),
        ("7z", b"7z\xbc\xaf\x27\x1c".__add__),
        ("rar", b"Rar!\x1a\x07\x01\0".__add__),
        ("zstd", b"\x28\xb5\x2f\xfd".__add__),
    ],
)
def test_another_archive_format_is_named(assess, format, wrap):
    with pytest.raises(Reject, match=f"in {format} format"):
        assess(wrap(zipped()))


@pytest.mark.variations
@pytest.mark.parametrize("form_name", ["claim.json", "claim.json.txt"])
@pytest.mark.parametrize("name", ["docs/claim.txt", "claim"])
@pytest.mark.parametrize("content", [b"notes", b"notes " * 190_000, b"{\\rtf" * 230_000], ids=len)
def test_a_file_that_is_only_named_like_the_form(assess, form_name, name, content):
    files = renamed(lambda each: each.replace("claim.json", form_name))
    assert assess(files | {name: content}) == assess() | {"other_files": [name]}


def test_a_large_text_is_not_taken_for_a_missing_form(assess):
    document = assess({"claim": b"notes " * 190_000, "0.jpg": photo(0)})
    assert (codes(document)[0], document["other_files"]) == ("form_missing", ["claim"])
