"""What is stored of a typed result, note or output, and how little it takes to refuse one."""

import dataclasses
import json
import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, RootModel
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from claimcheck import Later, Reject, consumer
from claimcheck.model import labels
from claimcheck.model.errors import UsageError
from claimcheck.runtime import results
from claimcheck.testing import Stage, run


def stored(result):
    return run(consumer(lambda claim: result), b"").result


def ending(function):
    stage = Stage()
    stage.add_consumer("read", consumer(function), output=True)
    (status,) = stage.wait(stage.upload(b"", key="claims/a"))
    return status


@pytest.fixture
def pandas(monkeypatch):
    """Stands in for pandas' missing values. Its NaT, too, is a datetime that prints as NaT."""
    nat = type("NaTType", (datetime,), {"isoformat": lambda self: "NaT"})(1, 1, 1)
    monkeypatch.setitem(sys.modules, "pandas", module := SimpleNamespace(NaT=nat, NA=object()))
    return module


@pytest.fixture
def numpy(monkeypatch):
    """Stands in for numpy's scalars, with their family tree."""

    class Scalar:
        def __init__(self, item, text=""):
            self.item, self.text = lambda: item, text

        def __str__(self):
            return self.text

        def __ne__(self, other):
            return self.text == "NaT"

    module = SimpleNamespace(
        **{x: type(x, (Scalar,), {}) for x in ("number", "bool_", "datetime64")}
    )
    module.timedelta64 = type("timedelta64", (module.number,), {})
    monkeypatch.setitem(sys.modules, "numpy", module)
    return module


def test_a_missing_value_is_null_and_nan_is_refused(pandas):
    model = pydantic.create_model("Model", at=(datetime | None, ...))
    assert stored([pandas.NaT, pandas.NA, model(at=pandas.NaT)]) == [None, None, {"at": None}]
    with pytest.raises(Reject, match=r"item 1 of the result is nan.*put None"):
        stored([float("nan")])


def test_a_numpy_scalar_is_its_plain_value_and_no_time_becomes_a_bare_count(numpy):
    values = [numpy.bool_(True), numpy.datetime64(5, "2025-03-14"), numpy.timedelta64(None, "NaT")]
    assert stored({numpy.number(7): values}) == {"7": [True, "2025-03-14", None]}
    with pytest.raises(Reject, match="of type timedelta64"):
        stored(numpy.timedelta64(5))


class Aliased(BaseModel):
    plain: int = Field(0, alias="Plain")
    read: int = Field(0, validation_alias="In")
    written: int = Field(0, serialization_alias="Out")
    both: int = Field(0, validation_alias=AliasChoices("a", "b"), serialization_alias="c")
    deep: int = Field(0, validation_alias=AliasPath("names", 1, "first"))


class ByAlias(Aliased, serialize_by_alias=True):
    pass


class Camel(BaseModel, alias_generator=to_camel, extra="forbid"):
    unit_price: int
    raw_text: pydantic.Json[list[int]]

    @pydantic.computed_field
    def with_tax(self) -> int:
        return self.unit_price * 2


@pydantic.dataclasses.dataclass
class Point:
    x: int = Field(0, alias="X")


class Nest(BaseModel):
    parts: dict[int, list[Aliased]] = Field(alias="Parts")
    point: Point


class Keyed(TypedDict, total=False):
    unit_price: Annotated[int, Field(alias="unitPrice")]


@dataclasses.dataclass(frozen=True)
class Plain:
    unit_price: Annotated[float, Field(alias="unitPrice")]


class Frozen(BaseModel, frozen=True):
    unit_price: float = Field(alias="unitPrice")


def holding(kind):
    return pydantic.create_model("Holder", held=(kind, Field(alias="Held")))


PRICES = [{"unitPrice": 1}, {"unitPrice": 2}]
ALIASED = {"Plain": 1, "In": 2, "written": 3, "b": 4, "names": [None, {"first": 5}]}


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (Aliased, ALIASED),
        (ByAlias, ALIASED),
        (Camel, {"unitPrice": 1, "rawText": "[1]"}),
        (Point, {"X": 1}),
        (Nest, {"Parts": {1: [ALIASED]}, "point": {"X": 1}}),
        (RootModel[list[Aliased]], [ALIASED]),
        (holding(list[Keyed]), {"Held": PRICES}),
        (holding(list[Plain]), {"Held": PRICES}),
        (holding(pydantic.Json[dict] | None), {"Held": '{"a": 1}'}),
        (holding(pydantic.Json[dict] | None), {"Held": None}),
        (holding(list[pydantic.Json[int]]), {"Held": ["1"]}),
        (holding(frozenset[Frozen]), {"Held": PRICES}),
        (holding(set[Plain]), {"Held": PRICES}),
        (RootModel[frozenset[Frozen]], PRICES),
    ],
)
def test_a_model_validates_back_from_what_is_stored(kind, given):
    validate = pydantic.TypeAdapter(kind).validate_python
    assert validate(stored(validate(given))) == validate(given)


def test_a_model_keeps_the_names_and_computed_fields_that_it_can_read():
    class Lenient(Camel, populate_by_name=True, extra="ignore"):
        pass

    result = stored(Lenient(unit_price=1, raw_text="[]"))
    assert (result["unit_price"], result["with_tax"]) == (1, 2)


@pytest.mark.parametrize("kind", [Frozen, Plain])
def test_nan_is_refused_in_a_set_of_frozen_values(kind):
    with pytest.raises(Reject, match="is nan"):
        stored(holding(frozenset[kind])(Held=[{"unitPrice": float("nan")}]))


def test_nan_is_refused_in_an_optional_json_field():
    with pytest.raises(Reject, match="is nan"):
        stored(holding(pydantic.Json[list[float]] | None)(Held="[NaN]"))


def test_a_field_that_a_serializer_hides_is_not_stored_under_its_alias():
    class Discreet(BaseModel, alias_generator=to_camel):
        api_key: str

        @pydantic.model_serializer(mode="wrap")
        def hide(self, dump):
            return {name: x for name, x in dump(self).items() if name != "api_key"}

    assert stored(Discreet(apiKey="secret")) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [list, lambda rows: dict(enumerate(rows)), lambda rows: [holding(Any)(Held=rows)]],
    ids=["list", "dict", "nested"],
)
def test_a_huge_model_with_its_own_dump_is_refused_before_it_is_copied(wrap):
    sizes = []

    class Own(BaseModel):
        left_out: Any
        rows: Any

        def model_dump(self, **options):
            dumped = super().model_dump(exclude={"left_out"}, **options)
            sizes.append(str(dumped).count("row"))
            return dumped

    rows = [{"row": 1}] * 300_000
    with pytest.raises(results.Unprocessable, match="too large"):
        results.storable(Own(left_out=rows, rows=wrap(rows)))
    assert sum(sizes) < 100_000


@pytest.mark.slow
def test_a_huge_model_whose_own_dump_is_small_is_dumped_whole():
    class Summary(BaseModel):
        rows: list[int]

        def model_dump(self, **options):
            return {"count": len(super().model_dump(**options)["rows"])}

    assert stored(Summary(rows=[1] * 300_000)) == {"count": 300_000}


def test_a_models_own_dump_is_used():
    class Discreet(BaseModel):
        secret: str

        def model_dump(self, **options):
            return super().model_dump(exclude={"secret"}, **options)

    assert stored(Discreet(secret="x" * 2_000_000)) == {}


@pytest.mark.parametrize("note", [object(), "x" * 70_000, float("nan")], ids=type)
@pytest.mark.parametrize("grouped", [False, True])
def test_run_rejects_a_note_in_a_stages_words(note, grouped):
    def wait(claim):
        later = Later(5, note=note)
        raise ExceptionGroup("tasks", [later]) if grouped else later

    with pytest.raises(Reject, match="its note") as refusal:
        run(consumer(wait), b"")
    assert str(refusal.value) == ending(wait).detail


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (("a", {"secret": 1}), "not dict: encode it first"),
        (("a", ["secret"]), "not list"),
        (("a", None), "not NoneType"),
        ((Path("secret"), b""), "name must be text"),
        (("secret\udc80", b""), "not UTF-8"),
        (("a", b"", {"secret": 1}), "content_type must be text"),
    ],
)
def test_an_output_of_the_wrong_type_is_rejected_at_once(arguments, fault):
    status = ending(lambda claim: claim.write_output(*arguments))
    assert (status.reason, status.attempts) == ("rejected", 1)
    assert fault in status.detail
    assert "secret" not in status.detail


@pytest.mark.variations
@pytest.mark.parametrize(
    ("result", "most"),
    [
        ([{"id": 1}] * 1_000_000, 1),
        ("é" * 1_000_000, 1),
        ([[[1] * 100] * 100] * 100, results.MAX_RESULT_BYTES),
        (RootModel[list[int]].model_construct([1] * 1_000_000), 1),
    ],
    ids=["rows", "text", "nested", "model"],
)
def test_a_huge_result_is_refused_before_it_is_copied_or_encoded(monkeypatch, result, most):
    visits, untyped = [], results.untyped
    monkeypatch.setattr(results, "untyped", lambda *given: visits.append(1) or untyped(*given))
    monkeypatch.setattr(results, "json", None)
    monkeypatch.setattr(BaseModel, "model_dump", lambda *_, **__: pytest.fail("it was dumped"))
    with pytest.raises(results.Unprocessable, match="too large"):
        results.storable(result)
    assert len(visits) <= most


@pytest.mark.variations
@pytest.mark.parametrize("item", [1, "", [], {}, {"": 1}], ids=repr)
def test_a_result_of_exactly_the_limit_is_stored(item):
    size = len(json.dumps(item, separators=(",", ":"))) + 1
    count, spare = divmod(results.MAX_RESULT_BYTES - len('[""]'), size)
    assert len(results.storable([*[item] * count, "x" * spare])) == results.MAX_RESULT_BYTES
    with pytest.raises(results.Unprocessable, match="65,537 bytes"):
        results.storable([*[item] * count, "x" * (spare + 1)])


@pytest.mark.parametrize("kind", ["metadata", "tags"])
@pytest.mark.parametrize(
    "pairs",
    [{"a": "é" * 100_000}, {"é" * 100_000: "a"}, dict.fromkeys(map(str, range(5000)), "")],
    ids=["value", "name", "count"],
)
def test_huge_labels_are_refused_before_a_character_is_read(monkeypatch, kind, pairs):
    for name in ("as_headers", "unicodedata", "names_the_type"):
        monkeypatch.setattr(labels, name, None)
    with pytest.raises(UsageError, match=r"the limit is|more than|9 tags"):
        labels.Labels(**{kind: pairs})
