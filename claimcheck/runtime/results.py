"""A result, a note or an answer, as the JSON that a row stores."""

import dataclasses
import json
import math
import sys
from contextlib import suppress
from datetime import date, time
from enum import Enum
from typing import Any

from claimcheck.ledger.row import MAX_DEPTH
from claimcheck.model.errors import Unprocessable
from claimcheck.model.states import Reason

MAX_RESULT_BYTES = 64 * 1024
_TOO_DEEP = f"the handler's result holds itself, or is nested more than {MAX_DEPTH} deep"


def storable(result: object) -> str:
    plain = _plain(result, "the result", 0)
    try:
        text = json.dumps(plain, allow_nan=False, separators=(",", ":"), ensure_ascii=False)
    except ValueError:
        raise _not_json("it holds a number that is too long") from None
    encoded = text.encode(errors="backslashreplace")  # which is JSON's own escape for a surrogate
    if len(encoded) > MAX_RESULT_BYTES:
        raise Unprocessable(
            Reason.REJECTED,
            f"the handler's result is too large, {len(encoded):,} bytes against a limit of "
            f"{MAX_RESULT_BYTES:,}: store it with claim.write_output() and return its key",
        )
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


def _plain(value: Any, place: str, depth: int) -> object:
    """A refusal gives a place and a type. A dict's keys, like its values, may be the payload's."""
    try:
        value = _untyped(value)
    except Exception as error:  # a serializer's message may quote the value
        raise _not_json(f"converting {place} raised {type(error).__name__}") from None
    if depth == MAX_DEPTH and isinstance(value, dict | list | tuple):
        raise Unprocessable(Reason.REJECTED, _TOO_DEEP) from None
    if isinstance(value, dict):
        fields = {}
        for number, (key, each) in enumerate(value.items(), 1):
            if isinstance(key, Enum) or _is_text(key):
                key = _untyped(key)
            if not isinstance(key, str | int | float | None) or key in (math.inf, -math.inf):
                raise _not_json(f"{place} has a key of type {type(key).__name__}")
            with suppress(ValueError):  # `storable` refuses such a number
                key = key if isinstance(key, str) else json.dumps(key, allow_nan=False)
            if key in fields:
                raise _not_json(f"{place} has two keys that are written alike")
            fields[key] = _plain(each, f"field {number} of {place}", depth + 1)
        return fields
    if isinstance(value, list | tuple):
        return [_plain(x, f"item {n} of {place}", depth + 1) for n, x in enumerate(value, 1)]
    if isinstance(value, float) and not math.isfinite(value):
        raise _not_json(f"{place} is {value}")
    if not isinstance(value, str | int | float | None):
        raise _not_json(f"{place} is of type {type(value).__name__}")
    return value


def _untyped(value: Any) -> Any:
    """A Decimal becomes text, as in pydantic: most readers of JSON would round a number."""
    if isinstance(value, Enum):
        return _untyped(value.value)
    if _is_text(value):
        return value.isoformat() if isinstance(value, date | time) else str(value)
    if dataclasses.is_dataclass(type(value)):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if hasattr(type(value), "model_dump"):
        dumped = value.model_dump(mode="json", warnings=False)  # a warning would quote the value
        return _with_losses(dumped, value.model_dump(mode="python", warnings=False))
    return value


def _with_losses(dumped: Any, held: Any) -> Any:
    """Puts back the infinities and NaNs that pydantic made null, for `_plain` to refuse."""
    if isinstance(dumped, dict) and isinstance(held, dict) and len(dumped) == len(held):
        return {
            key: _with_losses(each, held.get(key, was))
            for (key, each), was in zip(dumped.items(), held.values(), strict=True)
        }
    if (
        isinstance(dumped, list)
        and isinstance(held, list | tuple | set | frozenset)
        and len(dumped) == len(held)
    ):
        return list(map(_with_losses, dumped, held))
    lost = dumped is None and isinstance(held, float) and not math.isfinite(held)
    return held if lost else dumped


def _is_text(value: object) -> bool:
    """A handler that returns a Decimal or a UUID has imported its module, so we need not."""
    decimal = getattr(sys.modules.get("decimal"), "Decimal", ())
    return isinstance(value, (date, time, decimal, getattr(sys.modules.get("uuid"), "UUID", ())))
