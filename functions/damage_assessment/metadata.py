"""Which way up a photo is, and when it was taken and saved. A bad tag spoils only that tag."""

import calendar
import re
import struct
from contextlib import suppress
from datetime import UTC, date, datetime, time

from PIL.ExifTags import IFD, Base

from functions.damage_assessment.dates import readings

_NUMBERS = {3: "H", 4: "L", 8: "h", 9: "l", 13: "L"}
_BYTES = (1, 2, 6, 7, 129)
_YEAR_FIRST = re.compile(
    r"(\d{4})(?:[-:/._ 年] ?(\d\d?)[-:/._ 月] ?(\d\d?)(?!\d)|(\d\d)(\d\d))", re.ASCII
)
_CLOCK = re.compile(r"[\sT_:,.日-]*(\d\d?)[-:.h]?(\d\d)(?:[-:.]?(\d\d))?(?:\.\d+)? ?([AP]M)?", re.I)

Tags = dict[int, int | str]


def read_metadata(
    exif: bytes, xmp: bytes, file_dates: tuple[str, ...]
) -> tuple[int, datetime | None, datetime | None]:
    """The orientation, when the photo was taken, and the earliest record of its being saved."""
    tags = _tags(exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0"))
    turn = str(tags.get(Base.Orientation) or _property(xmp, b"tiff:Orientation"))
    written = (
        tags.get(Base.DateTimeOriginal, ""),
        _property(xmp, b"exif:DateTimeOriginal"),
        _property(xmp, b"photoshop:DateCreated"),
        tags.get(Base.DateTimeDigitized, ""),
        _property(xmp, b"exif:DateTimeDigitized"),
        _property(xmp, b"x[am]p:CreateDate"),
    )
    saved = (
        str(tags.get(Base.DateTime, "")),
        _property(xmp, b"tiff:DateTime"),
        _property(xmp, b"x[am]p:ModifyDate"),
        _property(xmp, b"x[am]p:MetadataDate"),
        *file_dates,
    )
    taken_at = next(filter(None, (_moment(str(text)) for text in written)), None)
    modified_at = min(filter(None, map(_moment, saved)), default=None)
    return int(turn) if re.fullmatch("[1-8]", turn) else 1, taken_at, modified_at


def _tags(tiff: bytes) -> Tags:
    """Reads EXIF tags. Pillow's reader gives up on every tag after one with a bad offset."""
    order = "<" if tiff.startswith(b"II") else ">"

    def number(code: str, at: int) -> int:
        return int(struct.unpack_from(order + code, tiff, at)[0])

    def directory(start: int) -> Tags:
        found: Tags = {}
        with suppress(struct.error):
            for at in range(start + 2, start + 2 + 12 * number("H", start), 12):
                tag, type, count, offset = struct.unpack_from(order + "HHLL", tiff, at)
                if type in _NUMBERS:
                    found.setdefault(tag, number(_NUMBERS[type], at + 8))
                elif type in _BYTES and count == 1 and tiff[at + 8] <= 8:
                    found.setdefault(tag, tiff[at + 8])
                elif type in _BYTES:
                    begin = offset if count > 4 else at + 8
                    text = tiff[begin : begin + min(count, 64)].replace(b"\0", b"")
                    found.setdefault(tag, text.decode(errors="ignore").strip())
        return found

    first = directory(number("L", 4)) if len(tiff) >= 8 else {}
    pointer = first.get(IFD.Exif)
    return first | directory(pointer) if isinstance(pointer, int) else first


def _property(xmp: bytes, name: bytes) -> str:
    """Returns an XMP property, which may be an attribute or an element."""
    match = re.search(name + rb"""\s*(?:=\s*["']|>)\s*([^"'<]{0,64})""", xmp)
    return match[1].decode(errors="ignore").strip() if match else ""


def _moment(text: str) -> datetime | None:
    """The day and time on the camera's own clock, whatever zone follows them."""
    if re.fullmatch(r"1\d{9}(\d{3})?", text):  # some Android apps write Unix time
        return datetime.fromtimestamp(int(text[:10]), UTC).replace(tzinfo=None)
    if match := _YEAR_FIRST.match(text):
        year, month, day = (int(field) for field in match.groups() if field)
        if (month, day) == (2, 29) and year > 2500 and calendar.isleap(year - 543):
            year -= 543  # only the Buddhist calendar has this leap day
        with suppress(ValueError):  # such as the zeros of a clock that was never set
            return datetime.combine(date(year, month, day), _clock(text[match.end() :]))
    elif re.search(r"(19|2\d)\d\d", text):
        text = re.sub(r"^(\d\d):(\d\d):(\d{4})", r"\1/\2/\3", text)
        if len(days := readings(text)) == 1:
            clock = re.search(r"\d\d?:\d\d.*", text)
            return datetime.combine(days[0], _clock(clock[0] if clock else ""))
    return None


def _clock(text: str) -> time:
    """Parses a time of day. A missing or mangled one is midnight, since the day is what counts."""
    if match := _CLOCK.match(text):
        hour, minute, second = (int(field or 0) for field in match.groups()[:3])
        if match[4]:
            hour = hour % 12 + (12 if match[4].upper() == "PM" else 0)
        with suppress(ValueError):  # some phones call a day's first hour 24
            return time(0 if hour == 24 else hour, minute, second)
    return time()
