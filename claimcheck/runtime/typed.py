"""Turning one typed value, such as a date, a numpy scalar or a pydantic model, into JSON's own.

A handler that returns a library's value has imported that library, so none is imported here.
"""

import copy
import dataclasses
import json
import math
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time
from enum import Enum
from itertools import takewhile
from typing import Any

_COLLECTIONS = (list, tuple, set, frozenset, deque)
# What is stored of a model may be shorter than pydantic's own text, as where aliases are short.
_TEXT_ALLOWANCE = 16


class TooLarge(Exception):
    """A value is over the limit, and was not copied to learn by how much."""


def untyped(value: Any, most_bytes: int) -> Any:
    """A Decimal becomes text, as in pydantic: most readers of JSON would round a number."""
    if _is_missing(value):
        return None
    if isinstance(value, Enum):
        return untyped(value.value, most_bytes)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, (_loaded("decimal", "Decimal"), _loaded("uuid", "UUID"))):
        return str(value)
    if isinstance(value, _loaded("numpy", "datetime64")):  # its item() may be bare nanoseconds
        return str(value)
    if isinstance(value, _loaded("numpy", "timedelta64")):  # an integer, but for its unit
        return value
    if isinstance(value, (_loaded("numpy", "number"), _loaded("numpy", "bool_"))):
        return value.item()
    if dataclasses.is_dataclass(type(value)):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return _as_it_reads(value, fields)
    if hasattr(type(value), "model_dump"):
        base = _loaded("pydantic.main", "BaseModel")
        is_stock = isinstance(value, base) and type(value).model_dump is base.model_dump
        return _pydantics_dump(value, most_bytes) if is_stock else _own_dump(value, most_bytes)
    return value


def _pydantics_dump(model: Any, most_bytes: int) -> Any:
    """The dump that the model reads back best. Among equals, the first keeps computed fields."""

    def dump(**options: bool) -> Any:
        # No warnings, because one would quote the value.
        text = model.__pydantic_serializer__.to_json(model, warnings=False, **options)
        if len(text) > _TEXT_ALLOWANCE * most_bytes:  # text costs far less than dicts do
            raise TooLarge
        return _with_losses(json.loads(text), model)

    dumps = [_readable_by(model, dump())]
    # The first dump stands if a serializer cannot make the others, or if it holds a NaN, which
    # must be refused, and which the others could hide in the text of a `Json` field.
    with suppress(Exception):
        json.dumps(dumps[0], allow_nan=False, default=lambda missing: None)
        by_name, by_alias = dump(round_trip=True), dump(round_trip=True, by_alias=True)
        dumps.append(by_name)
        # A serializer that hides a field by its name would miss it under its alias.
        if _without_keys(by_alias) == _without_keys(by_name):
            dumps.append(by_alias)
    if all(each == dumps[0] for each in dumps):
        return dumps[0]
    return max(dumps, key=lambda each: _reads_back(model, each))


def _reads_back(model: Any, dumped: Any) -> tuple[bool, bool]:
    """Whether the dump validates, and whether it then gives the same model."""
    try:
        back = model.model_validate_json(json.dumps(dumped, default=lambda missing: None))
        text = model.__pydantic_serializer__.to_json
        return True, text(back, warnings=False) == text(model, warnings=False) or back == model
    except Exception:  # a validator may raise anything
        return False, False


def _without_keys(dumped: Any) -> Any:
    if isinstance(dumped, dict):
        dumped = list(dumped.values())
    return list(map(_without_keys, dumped)) if isinstance(dumped, list) else dumped


def _own_dump(model: Any, most_bytes: int) -> Any:
    """What the author's `model_dump` gives. It may leave out the bulk of a huge model, and only
    calling it tells, so it is first tried on a sample that is too large to be stored whole."""
    sampler, size = _Sampler(2 * most_bytes), 0
    with suppress(Exception):  # the author's code may need the whole model
        sample = sampler.of(model)
        if sampler.has_cut:
            dumped = sample.model_dump(mode="json", warnings=False)
            size = len(json.dumps(dumped, separators=(",", ":"), ensure_ascii=False))
    if size > most_bytes:
        raise TooLarge
    dumped = model.model_dump(mode="json", warnings=False)
    return _readable_by(model, _with_losses(dumped, model))


class _Sampler:
    """Copies a model, but cuts each field's collections short after `most_values` values."""

    def __init__(self, most_values: int) -> None:
        self.has_cut = False
        self._most_values = self._room = most_values

    def of(self, value: Any, is_outermost: bool = True) -> Any:
        self._room -= 1
        if type(value) in _COLLECTIONS:
            return type(value)(self.of(x, False) for x in takewhile(self._has_room, value))
        if isinstance(value, dict):
            return {key: self.of(x, False) for key, x in takewhile(self._has_room, value.items())}
        if not (_fields_of(value) or dataclasses.is_dataclass(type(value))):
            return value
        if (sample := copy.copy(value)) is value:  # cutting it would change the result itself
            return value
        for fields in (getattr(sample, x, None) or {} for x in ("__dict__", "__pydantic_extra__")):
            for name, each in fields.items():
                if (
                    is_outermost
                ):  # a field that the dump leaves out must not use up the others' room
                    self._room = self._most_values
                fields[name] = self.of(each, False)
        return sample

    def _has_room(self, _item: object) -> bool:
        self.has_cut |= self._room <= 0
        return self._room > 0


def _is_missing(value: Any) -> bool:
    """Whether it is pandas' NA or NaT, or numpy's NaT. pandas' NaT passes for a datetime."""
    if any(value is _loaded("pandas", name) for name in ("NA", "NaT")):
        return True
    times = _loaded("numpy", "datetime64"), _loaded("numpy", "timedelta64")
    return isinstance(value, times) and bool(value != value)


class _NotLoaded:
    """Stands for a name in a module that nobody has imported. No value is, or is of, this."""


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, _NotLoaded)


def _with_losses(dumped: Any, held: Any) -> Any:
    """Puts back the infinities and NaNs that pydantic made null, which a result may not hold, and
    the missing dates that it made into real ones."""
    held = _opened(held, dumped)
    if isinstance(dumped, dict) and isinstance(held, dict) and len(dumped) == len(held):
        return {
            key: _with_losses(each, held.get(key, was))
            for (key, each), was in zip(dumped.items(), held.values(), strict=True)
        }
    if isinstance(dumped, list) and isinstance(held, _COLLECTIONS) and len(dumped) == len(held):
        return list(map(_with_losses, dumped, held))
    lost = dumped is None and isinstance(held, float) and not math.isfinite(held)
    return held if lost or _is_missing(held) else dumped


def _opened(value: Any, dumped: Any) -> Any:
    """What a model or a dataclass holds, as Python's own values. Anything else is left as it is."""
    if hasattr(type(value), "model_dump"):
        with suppress(TypeError):  # pydantic cannot put the dicts of frozen models in a set
            return value.model_dump(mode="python", warnings=False)
    elif not dataclasses.is_dataclass(type(value)):
        return value
    if getattr(type(value), "__pydantic_root_model__", False):
        return _opened(value.root, dumped)
    names = {x.serialization_alias: name for name, x in _fields_of(value).items()}
    keys = dumped if isinstance(dumped, dict) else ()
    return {key: getattr(value, names.get(key) or key, None) for key in keys}


def _readable_by(value: Any, dumped: Any) -> Any:
    """The dump of a value, changed so that every model in it would validate its own part."""
    if getattr(type(value), "__pydantic_root_model__", False):
        return _readable_by(value.root, dumped)
    if isinstance(dumped, dict) and (fields := _fields_of(value)):
        names = {x.serialization_alias: name for name, x in fields.items()} | {x: x for x in fields}
        if _config_of(value).get("serialize_by_alias"):
            names |= {x.serialization_alias: name for name, x in fields.items()}
        held = {key: getattr(value, names[key], None) for key in dumped if key in names}
        parts = {key: _readable_by(held.get(key), each) for key, each in dumped.items()}
        return _as_it_reads(value, parts, names)
    if isinstance(dumped, dict) and isinstance(value, Mapping) and len(dumped) == len(value):
        pairs = zip(dumped.items(), value.values(), strict=True)
        return {key: _readable_by(value.get(key, was), each) for (key, each), was in pairs}
    if isinstance(dumped, dict) and dataclasses.is_dataclass(type(value)):
        return {key: _readable_by(getattr(value, key, None), each) for key, each in dumped.items()}
    if isinstance(dumped, list) and isinstance(value, _COLLECTIONS) and len(dumped) == len(value):
        return list(map(_readable_by, value, dumped))
    return dumped


def _as_it_reads(
    model: Any, dumped: dict[str, Any], names: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Moves each field to where the model looks for it. `names` gives each key's field.

    `by_alias=True` would not do: it writes serialization aliases, which validation does not read.
    """
    fields, config = _fields_of(model), _config_of(model)
    computed = getattr(type(model), "model_computed_fields", {})
    unwanted = {*computed, *(x.alias for x in computed.values())}
    readable: dict[Any, Any] = {}
    for key, each in dumped.items():
        name = (names or {}).get(key, key)
        if name in fields:
            if any(isinstance(x, _loaded("pydantic.types", "Json")) for x in fields[name].metadata):
                each = json.dumps(each)  # such a field is read from text
            paths = _paths_to(name, fields[name], config)
            _put(readable, [key] if [key] in paths else paths[0], each)
        elif not (key in unwanted and config.get("extra") == "forbid"):
            readable[key] = each
    return readable


def _paths_to(name: str, field: Any, config: Mapping[str, Any]) -> list[list[str | int]]:
    """Each place that validation reads the field from."""
    alias = field.validation_alias
    if alias is None or config.get("validate_by_alias") is False:
        return [[name]]
    paths = [getattr(each, "path", [each]) for each in getattr(alias, "choices", [alias])]
    by_name = config.get("validate_by_name") or config.get("populate_by_name")
    return [*paths, [name]] if by_name else paths


def _put(holder: Any, path: list[str | int], value: Any) -> None:
    """Sets the value at a path of keys and indexes, and makes the dicts and lists on the way."""
    step, *rest = path
    if isinstance(holder, list):
        needed = int(step) + 1 if int(step) >= 0 else -int(step)
        holder.extend([None] * (needed - len(holder)))
    else:
        holder.setdefault(step, None)
    if not rest:
        holder[step] = value
        return
    if holder[step] is None:
        holder[step] = [] if isinstance(rest[0], int) else {}
    _put(holder[step], rest, value)


def _fields_of(value: Any) -> Mapping[str, Any]:
    """Of a pydantic model or a pydantic dataclass. Anything else has none."""
    kind = type(value)
    return getattr(kind, "__pydantic_fields__", None) or getattr(kind, "model_fields", {})


def _config_of(value: Any) -> Mapping[str, Any]:
    kind = type(value)
    return getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
