"""Text for and from people: users' words made inert, and times as they are typed and shown."""

import math
import re
import shlex
import time
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

from claimcheck.model.errors import UsageError

Notify = Callable[[str], None]  # tells a person what is going on
_INVISIBLE = {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"}


def plain(text: str) -> str:
    """The text with its control and direction characters spelled out as escapes."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _INVISIBLE else char for char in text
    )


def shell_word(text: str) -> str:
    """One printable word that bash or zsh reads back as exactly this text."""
    if plain(text) == text:
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogateescape")) + "'"


_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        604_800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_AMOUNT = r"(\d{1,9}(?:\.\d+)?) ?([a-z]+) ?"
_DAYS_BACK = {"today": 0, "yesterday": 1}


def iso(seconds: float, timespec: str = "seconds") -> str:
    """Formats a time in UTC, for JSON and CSV."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec=timespec)[:-6] + "Z"


def local(stamp: str | None) -> str:
    """Formats a time for a person, in this machine's zone and in a form that --since accepts."""
    return datetime.fromisoformat(stamp).astimezone().isoformat(" ", "seconds") if stamp else ""


def moment(flag: str, text: str, *, end_of_day: bool = False) -> float:
    """Parses an age, a date or a time into epoch seconds. The default zone is this machine's."""
    try:
        return max(0, _read(" ".join(text.lower().split()), end_of_day))
    except (ValueError, KeyError, OverflowError, OSError):
        raise UsageError(
            f"{flag} takes an age (90s, 15m, 1h, 2d), a date with the year first (2026-03-01) "
            f"or a time (14:30, 2026-03-01T14:30Z), not {text!r}"
        ) from None


def period(since: str | date | None, until: str | date | None) -> tuple[float, float]:
    start = 0 if since is None else moment("--since", str(since))
    end = math.inf if until is None else moment("--until", str(until), end_of_day=True)
    if start > end:
        raise UsageError(f"--since {since} is later than --until {until}, so nothing can match")
    return start, end


def age_in_seconds(flag: str, text: str) -> int:
    """Parses an age such as 15m into seconds. A bare number is seconds."""
    age = " ".join(text.lower().split())
    with suppress(ValueError, KeyError):
        seconds = _length(age) if re.fullmatch(f"(?:{_AMOUNT})+", age) else int(age)
        if 0 <= seconds <= 10**9:
            return int(seconds)
    raise UsageError(f"{flag} takes seconds (900) or an age (15m, 2h, 1d), not {text!r}")


def _length(age: str) -> float:
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, age))


def _read(text: str, end_of_day: bool) -> float:
    if text == "now":
        return time.time()
    if re.fullmatch(f"(?:{_AMOUNT})+", age := text.removeprefix("-").removesuffix(" ago")):
        return time.time() - _length(age)
    if text in _DAYS_BACK:
        text = str(date.today() - timedelta(_DAYS_BACK[text]))
    text = re.sub(r" ?(utc|gmt|z)$", "Z", text.replace("/", "-"))
    text = re.sub(r" (?=[+-]\d\d)", "", text)
    text = re.sub(r"(?<![\d.,+])(\d)(?=[-: t]|$)", r"0\1", text)  # 2026-3-1 9:05
    if re.match(r"\d\d:", text):  # the last time that the clock showed this
        zone = datetime.fromisoformat(f"{date.today()} {text}").tzinfo
        found = datetime.fromisoformat(f"{datetime.now(zone).date()} {text}")
        return (found - timedelta(found.timestamp() > time.time())).timestamp()
    if not re.fullmatch(r"\d{4}-\d\d-\d\d([ t].+)?|\d{8}(t.+)?", text):
        raise ValueError(text)
    found = datetime.fromisoformat(text)
    if end_of_day and len(text) <= len("2026-03-01"):
        found += timedelta(days=1, microseconds=-1)
    return found.timestamp()
