"""A result, a note or an answer, as the JSON that a row stores."""

import json
import math
from contextlib import suppress
from typing import Any

from claimcheck.ledger.row import MAX_DEPTH
from claimcheck.model.errors import Unprocessable
from claimcheck.model.states import Reason
from claimcheck.runtime.typed import TooLarge, untyped

MAX_RESULT_BYTES = 64 * 1024
_TOO_DEEP = f"the handler's result holds itself, or is nested more than {MAX_DEPTH} deep"


def storable(result: object) -> str:
    try:
        plain = _Copier().plain(result, "the result", 0)
    except TooLarge:
        raise _too_large("with more bytes than the") from None
    try:
        text = json.dumps(plain, allow_nan=False, separators=(",", ":"), ensure_ascii=False)
    except ValueError:
        raise _not_json("it holds a number that is too long") from None
    encoded = text.encode(errors="backslashreplace")  # which is JSON's own escape for a surrogate
    if len(encoded) > MAX_RESULT_BYTES:
        raise _too_large(f"{len(encoded):,} bytes against a")
    return encoded.decode()


def storable_as(what: str, value: object) -> str:
    try:
        return storable(value)
    except Unprocessable as refusal:
        raise Unprocessable(
            refusal.reason, f"its {what} has a result's limits, and {refusal.detail}"
        ) from None


def _not_json(fault: str) -> Unprocessable:
    return Unprocessable(
        Reason.REJECTED,
        f"the handler's result is not JSON: {fault}. Return only JSON's own types, dataclasses, "
        "pydantic models, dates, times, Decimals, UUIDs and enums",
    )


def _too_large(size: str) -> Unprocessable:
    return Unprocessable(
        Reason.REJECTED,
        f"the handler's result is too large, {size} limit of {MAX_RESULT_BYTES:,}: "
        "store it with claim.write_output() and return its key",
    )


class _Copier:
    """Copies a result into JSON's own types, and stops as soon as the copy cannot fit."""

    def __init__(self) -> None:
        self._room = MAX_RESULT_BYTES

    def plain(self, value: Any, place: str, depth: int) -> object:
        """A refusal gives a place and a type. A dict's keys and values may be the payload's."""
        value = _untyped(value, place)
        if depth == MAX_DEPTH and isinstance(value, dict | list | tuple):
            raise Unprocessable(Reason.REJECTED, _TOO_DEEP) from None
        self._take_room_for(value)
        if isinstance(value, dict):
            fields = {}
            for number, (key, each) in enumerate(value.items(), 1):
                if (name := self._name(key, place)) in fields:
                    raise _not_json(f"{place} has two keys that are written alike")
                fields[name] = self.plain(each, f"field {number} of {place}", depth + 1)
            return fields
        if isinstance(value, list | tuple):
            items = enumerate(value, 1)
            return [self.plain(x, f"item {n} of {place}", depth + 1) for n, x in items]
        if isinstance(value, float) and not math.isfinite(value):
            raise _not_json(f"{place} is {value}, which JSON lacks, so put None in its place")
        if not isinstance(value, str | int | float | None):
            raise _not_json(f"{place} is of type {type(value).__name__}")
        return value

    def _name(self, key: object, place: str) -> object:
        name = _untyped(key, f"a key of {place}")
        is_scalar = isinstance(name, str | int | float | None)
        if not is_scalar or (isinstance(name, float) and not math.isfinite(name)):
            raise _not_json(f"{place} has a key of type {type(key).__name__}")
        self._take_room_for(name)
        with suppress(ValueError):  # `storable` refuses a number that is too long
            return name if isinstance(name, str) else json.dumps(name)
        return name

    def _take_room_for(self, value: object) -> None:
        """Never takes more than JSON will: a byte for each character, and a comma for each item."""
        self._room -= len(value) + 1 if isinstance(value, str | dict | list | tuple) else 1
        if self._room < 0:
            raise TooLarge


def _untyped(value: object, place: str) -> Any:
    try:
        return untyped(value, MAX_RESULT_BYTES)
    except TooLarge:
        raise
    except Exception as error:  # a serializer's message may quote the value
        raise _not_json(f"converting {place} raised {type(error).__name__}") from None
