"""The ledger's distinct requests give the same rows and replies on dynalite as on the stand-in.

The quick tests and the simulation rest on the stand-in, which was written for these very requests.
dynalite was written by others, and checks expressions as strictly as DynamoDB does.
"""

import pytest

from claimcheck.ledger import codec
from claimcheck.testing.stand_ins import dynamodb as stand_in
from tests.dynalite import workloads
from tests.dynalite.recording import Recorder

pytestmark = [pytest.mark.scale, pytest.mark.xdist_group("dynalite")]
WRITTEN, REFUSED = ("update_item", None), ("update_item", "ConditionalCheckFailedException")
BATCH, QUERY, SCAN = (("batch_get_item", None), ("query", None), ("scan", None))


def recorded(workload):
    workload(recorder := Recorder())
    return recorder.exchanges


@pytest.mark.parametrize(
    ("workload", "kinds"),
    [
        (workloads.every_event, {WRITTEN, REFUSED, BATCH}),
        (workloads.races, {WRITTEN, REFUSED, BATCH}),
        (workloads.wakes, {WRITTEN, REFUSED, BATCH}),
        (workloads.rates, {WRITTEN, REFUSED}),
        (workloads.reads, {WRITTEN, REFUSED, BATCH, QUERY, SCAN}),
        (workloads.parts_of_a_file, {QUERY}),
    ],
    ids=lambda value: getattr(value, "__name__", "requests"),
)
def test_dynalite_agrees_with_the_stand_in(dynalite, workload, kinds):
    exchanges = recorded(workload)
    print(len(exchanges), "distinct requests")
    assert {(each.operation, each.outcome["error"]) for each in exchanges} == kinds
    for exchange, outcome in dynalite.differences(exchanges):
        assert outcome == exchange.outcome, exchange.request


def _without(part):
    return lambda shown: lambda items, request: shown(items, request | {part: None})


# Each replaces a function of the stand-in with a wrong one, made from the right one.
MISTAKES = {
    "a comparison with an absent attribute holds": (
        workloads.rates,
        "_compare",
        lambda compare: lambda stored, *rest: stored is None or compare(stored, *rest),
    ),
    "nothing is removed": (
        workloads.races,
        "_updated",
        lambda updated: lambda item, *rest: item | updated(item, *rest),
    ),
    "a count starts again at each write": (
        workloads.wakes,
        "_updated",
        lambda updated: lambda item, *rest: item | updated({}, *rest),
    ),
    "a projection is ignored": (workloads.wakes, "_shown", _without("ProjectionExpression")),
    "a filter is ignored": (workloads.reads, "_shown", _without("FilterExpression")),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_stand_in_is_found(dynalite, monkeypatch, request, mistake):
    workload, name, spoil = MISTAKES[mistake]
    monkeypatch.setattr(stand_in, name, spoil(getattr(stand_in, name)))
    # Compiled conditions keep the comparison that they were made with.
    stand_in._condition.cache_clear()
    request.addfinalizer(stand_in._condition.cache_clear)
    assert next(dynalite.differences(recorded(workload)), None)


def test_a_request_that_only_the_stand_in_takes_is_found(dynalite, monkeypatch):
    careless = codec.Update(codec.Condition("attribute_exists(state)"), {}, {"wakes": 1})
    monkeypatch.setattr(codec, "waking", lambda *_: careless)
    recorder = Recorder()
    workloads.store(recorder, list(workloads.rows())[1])
    workloads.ledger_on(recorder).wake(workloads.CHECK, 1, None)
    ((exchange, outcome),) = dynalite.differences(recorder.exchanges)
    assert (exchange.outcome["error"], outcome["error"]) == (None, "ValidationException")
    assert "reserved keyword" in outcome["message"]
