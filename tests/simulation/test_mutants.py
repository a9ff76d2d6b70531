"""Each broken rule through the simulation's command, so that it stays in its own process."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from simulation.mutants import MUTANTS, broken_source
from tests.simulation.seeds import catching_seed, recorded, simulate


def test_a_failure_prints_a_trace_and_a_command_that_repeats_it():
    seed = recorded()["rerun-on-newer"]
    ran = simulate("--break=rerun-on-newer", f"--first-seed={seed}", "--lines=10000")
    *trace, command, verdict = ran.stdout.splitlines()
    assert ran.returncode == 1
    assert verdict.startswith("Seed ")
    assert any("running -> done" in line for line in trace)
    again = simulate(*command.partition("python -m simulation ")[2].split())
    assert (again.returncode, again.stdout.splitlines()[-1]) == (1, trace[-1])


@pytest.mark.scale
@pytest.mark.parametrize("name", MUTANTS)
def test_each_broken_rule_is_caught_by_a_seed_that_the_real_code_passes(name):
    seed = catching_seed(name)
    assert seed is not None, "the simulation misses it"
    unbroken = simulate(f"--seed={seed}")
    assert unbroken.returncode == 0, unbroken.stdout + unbroken.stderr


def test_each_way_to_break_a_rule_changes_todays_code_and_has_a_recorded_seed():
    for name in MUTANTS:
        module, source = broken_source(name)
        assert source != Path(find_spec(module).origin).read_text(), name
    assert set(recorded()) == set(MUTANTS), "run: python -m tests.simulation.seeds"
