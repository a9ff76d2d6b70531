"""Refusing a wrong setting or option by name, before anything is deployed."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from claimcheck.core.errors import SettingsError

T = TypeVar("T")
_NAME = r"[a-z][a-z0-9]*(-[a-z0-9]+)*"


def require(condition: object, name: str, value: object, wanted: str) -> None:
    if not condition:
        raise SettingsError(f"{name} is {value!r}, but must be {wanted}")


def require_int(name: str, value: object, low: int, high: int, why: str = "") -> None:
    valid = type(value) is int and low <= value <= high
    require(valid, name, value, f"a whole number from {low:,} to {high:,}{why}")


def require_name(name: str, value: object, longest: int) -> None:
    wanted = f"lower-case letters, digits and single hyphens, {longest} at most, first a letter"
    require(matches(_NAME, value) and len(str(value)) <= longest, name, value, wanted)


def require_prefix(prefix: object) -> None:
    literal = isinstance(prefix, str) and not re.search(r"^/|^s3://|\*|\$\{(?!Token)", prefix)
    require(literal, "prefix", prefix, "the literal start of a key, such as 'claims/'")


def one_of(word: object, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(str(word).lower(), choices, n=1)
    return f"one of: {', '.join(choices)}" + (f" (did you mean {close[0]!r}?)" if close else "")


def matches(pattern: str, value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None


def build(kind: type[T], values: Mapping[str, Any], what: str) -> T:
    """A dataclass from keywords, with a misspelled one named."""
    known = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    for name in values:
        require(name in known, what, name, one_of(name, known))
    return kind(**values)
