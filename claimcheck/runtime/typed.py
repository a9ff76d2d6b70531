"""Turning one typed value, such as a date, a numpy scalar or a pydantic model, into JSON's own.

A handler that returns a library's value has imported that library, so none is imported here.
"""

import dataclasses
import json
import math
import sys
from collections import deque
from collections.abc import Mapping
from datetime import date, time
from enum import Enum
from typing import Any

_COLLECTIONS = (list, tuple, set, frozenset, deque)


class TooLarge(Exception):
    """A value is over the limit, and was not copied to learn by how much."""


def untyped(value: Any, most_model_bytes: int) -> Any:
    """A Decimal becomes text, as in pydantic: most readers of JSON would round a number."""
    if _is_missing(value):
        return None
    if isinstance(value, Enum):
        return untyped(value.value, most_model_bytes)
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
        dumped = _dump(value, most_model_bytes)
        dumped = _with_losses(dumped, value.model_dump(mode="python", warnings=False))
        return _readable_by(value, dumped)
    return value


def _dump(model: Any, most_bytes: int) -> Any:
    """pydantic's text takes far less time and memory than its dicts do, so measure that first."""
    base = _loaded("pydantic.main", "BaseModel")
    # No warnings, because one would quote the value.
    if not isinstance(model, base) or type(model).model_dump is not base.model_dump:
        return model.model_dump(mode="json", warnings=False)  # its author's own
    text = model.__pydantic_serializer__.to_json(model, warnings=False)
    if len(text) > most_bytes:
        raise TooLarge
    return json.loads(text)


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
    if isinstance(dumped, dict) and isinstance(held, dict) and len(dumped) == len(held):
        return {
            key: _with_losses(each, held.get(key, was))
            for (key, each), was in zip(dumped.items(), held.values(), strict=True)
        }
    if isinstance(dumped, list) and isinstance(held, _COLLECTIONS) and len(dumped) == len(held):
        return list(map(_with_losses, dumped, held))
    lost = dumped is None and isinstance(held, float) and not math.isfinite(held)
    return held if lost or _is_missing(held) else dumped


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
