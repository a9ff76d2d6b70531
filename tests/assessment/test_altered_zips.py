"""Zips that something on the way has taken for text."""

import base64
import json
import re
import zipfile

import pytest

from claimcheck import Reject
from tests.support.claims import SAMPLES, clean_files, zipped

AS_TEXT = {
    "UTF-8, replacing": lambda data: data.decode(errors="replace").encode(),
    "UTF-8, dropping": lambda data: data.decode(errors="ignore").encode(),
    "UTF-8, then Latin-1": lambda data: data.decode(errors="replace").encode("latin-1", "replace"),
    "UTF-8, escaping": lambda data: data.decode(errors="backslashreplace").encode(),
    "Latin-1, then UTF-8": lambda data: data.decode("latin-1").encode(),
    "cp1252, then UTF-8 with a BOM": lambda x: x.decode("cp1252", "replace").encode("utf-8-sig"),
    "cp437, then UTF-16": lambda data: data.decode("cp437").encode("utf-16"),
    "ASCII, with question marks": lambda data: re.sub(rb"[\x80-\xff]", b"?", data),
    "seven bits": lambda data: data.translate(bytes(range(128)) * 2),
    "LF to CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "CRLF to LF": lambda data: data.replace(b"\r\n", b"\n"),
    "no CR": lambda data: data.replace(b"\r", b""),
    "no NUL": lambda data: data.replace(b"\0", b""),
    "NUL to space": lambda data: data.replace(b"\0", b" "),
    "a JSON string": lambda data: json.dumps(data.decode("latin-1")).encode(),
}
in_every_way = pytest.mark.parametrize("alter", AS_TEXT.values(), ids=AS_TEXT)


@pytest.mark.variations
@in_every_way
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("notes", [0, 1, 9, 200])
def test_a_zip_that_was_read_as_text_is_called_damaged(assess, alter, compression, notes):
    files = clean_files() | {f"{n}.txt": b"a note\r\n" for n in range(notes)}
    data = zipped({"notes.txt": b"a\r\nb"} | files, compression=compression)
    if alter(data) == data:  # no CRLF happens to be in it
        data = zipped({"notes.txt": b"a\r\nb"} | files)
    with pytest.raises(Reject, match="the zip is damaged"):
        assess(alter(data))


def test_a_zip_in_base64_is_named(assess):
    with pytest.raises(Reject, match="a zip in base64"):
        assess(base64.b64encode(zipped()))


def test_bytes_before_or_after_a_sound_zip_do_no_harm(assess):
    assert assess(b"\xef\xbb\xbf" + zipped() + b"\r\n") == assess()


def test_a_zip64_with_too_many_entries_is_not_called_damaged(assess, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 1)
        payload = zipped({f"{n}.txt": b"" for n in range(501)})
    with pytest.raises(Reject, match="500 entries"):
        assess(payload)


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("zips/*")), ids=lambda path: path.name)
def test_a_real_zip_that_was_read_as_utf_8_is_called_damaged(assess, path):
    data = path.read_bytes()
    if (altered := AS_TEXT["UTF-8, replacing"](data)) == data:
        pytest.skip("this zip is valid UTF-8")
    with pytest.raises(Reject, match="the zip is damaged"):
        assess(altered)
