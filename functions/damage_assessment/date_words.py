"""The words that a date may hold, language by language."""

import functools
import importlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from dateutil.parser import parserinfo

# A phrase's meanings: ("month", 3), ("weekday", 0), or None for one that says nothing, like "of".
Meaning = tuple[str, int] | None
Vocabulary = Mapping[str, set[Meaning]]

_CJK = "\u3040-\u9fff\uac00-\ud7af"  # written without spaces, so each character stands alone
_TOKEN = re.compile(rf"\d+|[{_CJK}]|[^\d\s{_CJK},.:/'\u2019()\u3001\u060c\u200e\u200f\u2013-]+")
_ENGLISH_FILLERS = ("at", "on", "of", "the", "st", "nd", "rd", "th")
# Articles, ordinal endings and "at", where dateparser's lists lack them.
_FILLERS = ("den", "dem", "der", "el", "il", "op", "om", "alle", "ore", "kl", "klo", "o", "°", "号")
_WIDELY_USED = 48  # dateparser lists languages in order of use


def fold(text: str) -> str:
    """Removes case, accents and full-width forms, which people type either way."""
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    return unicodedata.normalize("NFC", bare)


def tokens(folded: str) -> list[str]:
    return _TOKEN.findall(folded)


def key(phrase: Iterable[str]) -> str:
    return "".join(token.lstrip("0") or token for token in phrase)


def tiers() -> Iterator[list[Vocabulary]]:
    """English, the widely used languages, then the rest. dateparser is imported only if needed."""
    yield [_vocabulary(parserinfo.MONTHS, parserinfo.WEEKDAYS, _ENGLISH_FILLERS)]
    from dateparser.data import language_order

    yield [_language(code) for code in language_order[:_WIDELY_USED]]
    yield [_language(code) for code in language_order[_WIDELY_USED:]]


@functools.cache
def _language(code: str) -> Vocabulary:
    info = importlib.import_module(f"dateparser.data.date_translation_data.{code}").info
    months, weekdays = (
        [info.get(english[-1].lower(), []) for english in names]
        for names in (parserinfo.MONTHS, parserinfo.WEEKDAYS)
    )
    kinds = ("skip", "pertain", "year", "month", "day", "am", "pm")
    fillers = [word for kind in kinds for word in info.get(kind, [])]
    return _vocabulary(months, weekdays, [*fillers, *_FILLERS])


def _vocabulary(
    months: Iterable[Iterable[str]], weekdays: Iterable[Iterable[str]], fillers: Iterable[str]
) -> Vocabulary:
    meanings: dict[Meaning, Iterable[str]] = {None: fillers}
    meanings |= {("month", n): names for n, names in enumerate(months, 1)}
    meanings |= {("weekday", n): names for n, names in enumerate(weekdays)}
    vocabulary = defaultdict(set)
    for meaning, names in meanings.items():
        for name in names:
            if not (phrase := key(tokens(fold(name)))).isdecimal():
                vocabulary[phrase].add(meaning)
    return dict(vocabulary)
