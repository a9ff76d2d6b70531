"""Options that could never work are refused, and those near them are not."""

from itertools import product

import pytest

from claimcheck import Later, consumer
from claimcheck.cdk.options import ConsumerOptions
from claimcheck.cdk.settings import StageSettings
from claimcheck.model.errors import SettingsError
from claimcheck.testing import Stage

handler = consumer(lambda claim: None)


def chain(*steps):
    stage = Stage()
    for number, options in enumerate(steps):
        after = {"after": [f"c{number - 1}"]} if number else {}
        stage.add_consumer(f"c{number}", handler, **after | options)
    return stage


@pytest.mark.variations
@pytest.mark.parametrize(
    "steps",
    [
        [{"match": "*.csv"}, {"match": "*/_SUCCESS"}],
        [{"match": "*.csv"}, {}, {"match": ["*.pdf", "*.tsv"]}],
        [{"match": "*.csv"}, {"ignore": "*.CSV"}],
        [{"ignore": "*.pdf"}, {"match": "*.pdf"}],
        [{"prefix": "in/"}, {"match": "out/*"}],
        [{"match": "*.csv"}, {"after": [], "match": "*.pdf"}, {"after": ["c0", "c1"]}],
        [{"match": "*[0-9].csv"}, {"match": "*[a-z].csv"}],
        [{"match": "*.filepart"}],
        [{"prefix": "in/", "ignore": "in/*"}],
        [{"match": "in/*/"}],
    ],
)
def test_a_consumer_that_no_key_can_reach_is_refused(steps):
    chain(*steps[:-1])
    with pytest.raises(SettingsError, match=f"c{len(steps) - 1}.*could never run"):
        chain(*steps)


@pytest.mark.variations
@pytest.mark.parametrize(
    ("steps", "key"),
    [
        ([{"match": "*.csv"}, {"match": "*/eu/*"}], "in/eu/a.csv"),
        ([{"match": "*.csv*"}, {"match": "*/_SUCCESS"}], "a.csv/_SUCCESS"),
        ([{"match": "*.CSV"}, {"match": ["*.pdf", "*.csv"]}], "a.csv"),
        ([{"prefix": "In/"}, {"match": "in/*", "ignore": "in/?"}], "In/ab"),
        ([{"match": "*.filepart", "ignore": []}, {}], "a.filepart"),
        ([{"match": "Łódź/*"}, {"match": "łÓdŹ/[!a-z]"}], "Łódź/é"),
    ],
)
def test_a_step_that_some_key_can_reach_is_accepted_and_runs(steps, key):
    stage = chain(*steps)
    assert [each.state for each in stage.wait(stage.upload(b"a", key=key))] == ["done", "done"]


def test_a_redeploy_that_starves_a_later_step_is_refused_but_ignoring_everything_is_not():
    stage = chain({}, {"match": "*.pdf"})
    with pytest.raises(SettingsError, match=r"c1.*only keys that c0 took"):
        stage.redeploy("c0", match="*.csv")
    stage.redeploy("c0", ignore="*")
    assert [each.state for each in stage.wait(stage.upload(b"a", id="a.pdf"))] == ["unclaimed"]


def test_a_rate_needs_enough_invocations_unless_workers_run_it():
    with pytest.raises(SettingsError, match="max_concurrency is 2, but must be at least 5"):
        chain({"rate_per_second": 200, "max_concurrency": 2})
    chain({"rate_per_second": 200, "max_concurrency": 5})
    chain({"rate_per_second": 200, "max_concurrency": 2, "worker": True})


def test_every_accepted_worker_has_a_number_of_receives_that_sqs_takes():
    accepted = set()
    for days, hours, attempts, wait in product(
        (4, 9, 13), (1, 5, 10, 11), (1, 10, 22, 23, 24, 48, 96), (1, 900, 21_600)
    ):
        settings = StageSettings(queue_retention_days=days)
        limits = {"timeout_seconds": hours * 3600, "max_attempts": attempts}
        options = ConsumerOptions("a", worker=True, retry_max_seconds=wait, **limits)
        try:
            options.validate(settings)
        except SettingsError:
            continue
        accepted.add(receives := options.max_receives(settings))
        assert receives > attempts * hours * 4  # a duplicate looks every 15 minutes
    assert (min(accepted) > 1, max(accepted)) == (True, 1000)


def test_a_worker_that_needs_more_receives_than_sqs_allows_is_refused():
    options = {"worker": True, "timeout_seconds": 36_000, "max_attempts": 25}
    with pytest.raises(SettingsError, match="SQS allows 1,000: lower max_attempts"):
        Stage(queue_retention_days=13).add_consumer("slow", handler, **options)


def test_a_wait_can_be_limited_to_part_of_a_day():
    @consumer
    def ask(claim):
        raise Later(600)

    stage = Stage()
    stage.add_consumer("ask", ask, max_wait_days=0.25)
    sent = stage.upload(b"a", id="a")
    stage.settle(seconds=5.9 * 3600)
    assert [each.reason for each in stage.status(sent)] == ["later"]
    stage.settle(seconds=0.2 * 3600)
    assert [each.reason for each in stage.status(sent)] == ["wait_expired"]


@pytest.mark.parametrize("days", [0, -1, 365.5, float("nan"), True, "7", None])
def test_a_wrong_longest_wait_is_refused(days):
    with pytest.raises(SettingsError, match="max_wait_days is"):
        chain({"max_wait_days": days})
