"""Every scenario passes within its quick bound, and the search's shortcuts lose nothing."""

import re

import pytest

from simulation.scenarios import SCENARIOS
from simulation.search import schedules
from simulation.search.moves import Cost, Moves
from simulation.search.play import search
from tests.simulation.command import simulate

RACES = [name for name, scenario in SCENARIOS.items() if any(scenario.full)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_scenario_holds_with_no_preemption_or_fault(name):
    verdict = search(SCENARIOS[name].script, Cost())
    assert verdict.failure is None, "\n".join([*verdict.trace, verdict.failure])
    assert bool(verdict.choices) == (name in RACES), "a script with a race needs a bound"


@pytest.mark.scale
@pytest.mark.parametrize("name", RACES)
def test_the_race_holds_within_its_quick_bound(name):
    verdict = search(SCENARIOS[name].script, SCENARIOS[name].quick)
    assert verdict.failure is None, "\n".join([*verdict.trace, verdict.failure])


def test_the_command_counts_the_schedules():
    ran = simulate("--scenario=chain-of-two", "--quick")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert re.search(r"No violation in \d,\d\d\d schedules of 1 scenario,", ran.stdout)


def outcomes(bound):
    """How many schedules two versions have, and what their handlers and rows can come to."""
    found = set()

    def script(stage):
        stage.deploy("a")
        versions = stage.upload(), stage.upload()
        for _ in stage.race():
            found.add(repr((stage.calls("a"), [stage.row("a", each) for each in versions])))

    verdict = search(script, bound)
    assert verdict.failure is None
    return verdict.schedules, found


@pytest.mark.parametrize("bound", [Cost(preemptions=2), Cost(faults=1)])
def test_remembering_states_changes_neither_the_count_nor_the_outcomes(bound, monkeypatch):
    class Forgetful(dict):
        def get(self, key):
            return None

    remembering, start = outcomes(bound), schedules.Search.__init__

    def start_forgetful(self, *arguments):
        start(self, *arguments)
        self._counts = Forgetful()

    monkeypatch.setattr(schedules.Search, "__init__", start_forgetful)
    assert outcomes(bound) == remembering


def test_preempting_before_every_call_finds_no_other_outcome(monkeypatch):
    count, found = outcomes(Cost(preemptions=2))
    monkeypatch.setattr(Moves, "_is_shared", lambda self, call: True)
    larger_count, the_same = outcomes(Cost(preemptions=2))
    assert larger_count > count
    assert the_same == found


def test_an_error_in_the_product_is_told_apart_from_a_wrong_outcome(monkeypatch):
    monkeypatch.setattr("claimcheck.runtime.delivery.known_beforehand", lambda row: 1 / 0)
    verdict = search(SCENARIOS["late-tag"].script, Cost())
    assert verdict.crashed
    assert "ZeroDivisionError" in verdict.failure
