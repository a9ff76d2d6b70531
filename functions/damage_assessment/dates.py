"""Every day that a typed date could mean.

The parsers of dateutil and dateparser make a day out of "20-21 June 2025". So they supply only the
words, and every word and number here must find its place in one date.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta

from dateutil.parser import parserinfo

from functions.damage_assessment.date_words import Vocabulary, fold, key, tiers, tokens

_MAX_LENGTH = 128
_MAX_TOKENS = 20
_DOTNET = re.compile(r"\\?/date\((-?\d{1,15})(?:([+-]\d\d)(\d\d))?\)\\?/")
# A time and its zone are dropped, never applied: the day is the one that the writer saw.
_TIME = re.compile(
    r"""(?: (?:(?<=\d)t)? (?<![\d:]) (?:[01]?\d|2[0-4])
            (?: :[0-5]\d (?::[0-6]\d (?:[.,]\d+)?)? (?:\ ?(?:[ap]\.?\ ?m\b\.?|uhr|uur|hr?s?\b))?
              | (?:\.[0-5]\d)? \ ?(?:[ap]\.?m\b\.?|uhr|uur)
              | \ ?h(?:\ ?[0-5]\d)?\b
              | [時时点시] (?:\ ?\d\d?[分분])? (?:\ ?\d\d?[秒초])? )
          | \bklo?\.?\ \d\d?[.:]\d\d (?:[.:]\d\d)?
          | (?<=\d)t\d\d (?:\d\d){0,2} (?:\.\d+)?
          | (?<=^\d{8})\d{6}
          | (?<=^\d{4}-\d\d-\d\d)(?=z$|[+-]\d\d:\d\d$)
        ) (?!\d)
        (?:\ ?(?:z|utc|msk|mes?z|(?!oct|sept|sat)[a-z]{1,4}t)\b)?
        (?:\ ?[+-]\d\d?(?::?\d\d)?(?![-/.]?\d) (?:\ \(\D+\)$)?)?
        (?:\ [a-z]{2,4}$ (?<=t|c) | \[[\w/+-]+\]$)?""",
    re.VERBOSE,
)
# Only in these shapes are two digits a year, and not the second day of "June 20-21".
_SHORT_YEAR = re.compile(
    r"""\d ([-/.]|\.?\ ) \d\d? \1 \d\d
      | \d ([-/.]?) [^\W\d]{3,} \2 \d\d
      | \d (?:\.|st|nd|rd|th)? \ [^\W\d]{3,} \.? \ \d\d
      | [^\W\d]{3} ([-/]) \d\d? \3 \d\d
      | ['\u2019]\d\d$""",
    re.VERBOSE,
)
_ROMAN = ["i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x", "xi", "xii"]
_Part = str | tuple[str, int]  # digits, or a month or weekday by name


def readings(text: str) -> list[date]:
    """Returns each day that the text could mean, or none unless it is one whole date."""
    if len(text) > _MAX_LENGTH:
        return []
    text = " ".join(fold(text).split())
    if dotnet := _DOTNET.fullmatch(text):
        return _dotnet(*dotnet.groups("0"))
    text = _TIME.sub(" ", text, count=1).strip()
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
    text = re.sub(r"^令和(\d\d?)(?=年)", lambda era: str(2018 + int(era[1])), text)
    words = tokens(text)
    if len(words) > _MAX_TOKENS or sum(word.isdecimal() for word in words) < 2:
        return []
    if len(words) > 2 and words[1] in _ROMAN and len(words[2]) == 4:  # 14.III.2025
        words[1] = parserinfo.MONTHS[_ROMAN.index(words[1])][0].lower()
    for tier, vocabularies in enumerate(tiers()):
        understood = [parts for each in vocabularies for parts in _parts(words, each)]
        days = {day for parts in understood for day in _days(parts, text)}
        if days or (understood and tier):  # English gets a second look: "mar" is also a Tuesday
            return sorted(days)
    return []


def _dotnet(milliseconds: str, hours: str, minutes: str) -> list[date]:
    offset = timedelta(hours=int(hours), minutes=int(hours[0] + minutes))
    try:
        return [(datetime(1970, 1, 1) + timedelta(milliseconds=int(milliseconds)) + offset).date()]
    except OverflowError:
        return []


def _parts(
    words: list[str], vocabulary: Vocabulary, found: tuple[_Part, ...] = ()
) -> set[tuple[_Part, ...]]:
    """Each way to read all the words in one language, longest phrase first."""
    if len(found) > 4:  # a weekday, a day, a month and a year
        return set()
    if not words:
        return {found}
    for length in range(min(4, len(words)), 0, -1):
        if meanings := vocabulary.get(key(words[:length])):
            return {
                parts
                for meaning in meanings
                for parts in _parts(
                    words[length:], vocabulary, (*found, meaning) if meaning else found
                )
            }
    return _parts(words[1:], vocabulary, (*found, words[0])) if words[0].isdecimal() else set()


def _days(parts: tuple[_Part, ...], text: str) -> Iterator[date]:
    weekday = None
    match parts:
        case [("weekday", number), *rest] | [*rest, ("weekday", number)]:
            weekday, parts = number, tuple(rest)
    for year, month, day in _orders(parts, text):
        if len(day) <= 2 and (len(year) == 4 or (len(year) == 2 and _SHORT_YEAR.search(text))):
            with suppress(ValueError):
                whole = date(
                    parserinfo().convertyear(int(year), len(year) == 4), int(month), int(day)
                )
                if weekday in (None, whole.weekday()):
                    yield whole


def _orders(parts: tuple[_Part, ...], text: str) -> list[tuple[str, int | str, str]]:
    """Each year, month and day that the parts could be. Nobody writes year, day, month."""
    match parts:
        case [str(first), ("month", month), str(last)]:
            year_first = len(first) == 4 or "年" in text or "년" in text
            return [(first, month, last) if year_first else (last, month, first)]
        case [("month", month), str(day), str(year)]:
            return [(year, month, day)]
        case [str(a), str(b), str(c)] if not re.search(r"\d\W*[a-z]+\W*\d", text):  # 2025-W11-5
            year_first = len(a) == 4 or len(a) == len(b) == len(c) == 2
            return [(c, b, a), (c, a, b), *([(a, b, c)] if year_first else [])]
    return []
