"""Reading claim.json as people save it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import Any

from functions.damage_assessment.bundle import DAMAGED, Member
from functions.damage_assessment.dates import readings
from functions.damage_assessment.findings import Finding

FIELDS = ("claimId", "type", "lossDate", "description")
MAX_DEPTH = 8


@dataclass(frozen=True)
class Form:
    claim_id: str | None
    type: str | None
    loss_date: date | None
    description: str | None
    others: list[dict[str, Any]] = field(default_factory=list)  # whatever gave none of the above


class _Pairs(list[tuple[str, object]]):
    """A JSON object that keeps repeated keys, so that a second value is not lost in silence."""


def read_form(members: Sequence[Member]) -> tuple[Form | None, list[Finding]]:
    if not members:
        return None, [Finding("form_missing", "There is no claim.json.")]
    try:
        contents = {member.read() for member in members}
    except (*DAMAGED, NotImplementedError):
        return None, [Finding("form_unreadable", "The form is damaged inside the zip.")]
    if len(contents) > 1:
        names = ", ".join(member.name for member in members)
        return None, [
            Finding("form_conflict", f"There are several forms, and they differ: {names}.")
        ]
    try:
        # Given bytes, json itself handles a BOM and UTF-16. Not strict: people type line breaks.
        pairs = json.loads(
            contents.pop(), strict=False, object_pairs_hook=_Pairs, parse_int=str, parse_float=str
        )
    except UnicodeDecodeError:
        problem = "is not UTF-8 or UTF-16 text: save it as UTF-8"
    except json.JSONDecodeError as error:
        problem = f"is not JSON: {error.msg} at line {error.lineno}, column {error.colno}"
    except RecursionError:
        problem = "is nested too deeply"
    else:
        if isinstance(pairs, _Pairs):
            return _parse(pairs)
        problem = "must be one JSON object"
    return None, [Finding("form_unreadable", f"The form {problem}.")]


def _parse(pairs: _Pairs) -> tuple[Form, list[Finding]]:
    findings: list[Finding] = []
    claim_id, type, loss_date, description = (_field(pairs, name, findings) for name in FIELDS)
    day = _loss_date(loss_date, findings) if loss_date else None
    values = zip(FIELDS, (claim_id, type, day, description), strict=True)
    read = {name.lower(): value for name, value in values}
    others = _Pairs(
        (key, value)
        for key, value in pairs
        if _plain(key) not in read or (read[_plain(key)] is None and value not in (None, ""))
    )
    return Form(claim_id, type and type.lower(), day, description, _as_given(others)), findings


def _plain(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()


def _as_given(value: object, depth: int = 0) -> Any:
    """Turns each object into a list of names and values, which keeps order and repeated keys."""
    if not isinstance(value, list):
        return json.dumps(value) if isinstance(value, float) else value  # NaN and Infinity
    if depth > MAX_DEPTH:
        return "(nested too deeply to show)"
    if isinstance(value, _Pairs):
        return [{"name": key, "value": _as_given(each, depth + 1)} for key, each in value]
    return [_as_given(each, depth + 1) for each in value]


def _field(pairs: _Pairs, name: str, findings: list[Finding]) -> str | None:
    given = [v for k, v in pairs if _plain(k) == name.lower()]
    values = {value.strip() for value in given if isinstance(value, str)} - {""}
    if any(not isinstance(value, str | None) for value in given):
        findings.append(Finding("form_field_invalid", f"The form's {name} must be text."))
    elif len(values) > 1:
        findings.append(Finding("form_field_invalid", f"The form gives two values for {name}."))
    elif not values:
        findings.append(Finding("form_field_missing", f"The form has no {name}."))
    else:
        return values.pop()
    return None


def _loss_date(text: str, findings: list[Finding]) -> date | None:
    days = readings(text)
    said = f"The form's lossDate, {text[:64]!r},"
    if len(days) > 1:
        either = " or ".join(day.isoformat() for day in days)
        message = f"{said} is ambiguous: it could be {either}. Write it as YYYY-MM-DD."
        findings.append(Finding("loss_date_ambiguous", message))
    elif not days or days[0].year < 1900:
        message = f"{said} is not a whole date, or is not one day. Write it as YYYY-MM-DD."
        findings.append(Finding("form_field_invalid", message))
    elif days[0] > date.today() + timedelta(days=1):
        findings.append(Finding("form_field_invalid", f"{said} is in the future."))
    else:
        return days[0]
    return None
