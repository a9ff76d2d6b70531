"""Each rule is broken in turn, and is caught. `test_search.py` has the same scenarios pass."""

import pytest

from simulation.mutants import MUTANTS, broken_source
from simulation.scenarios import SCENARIOS
from tests.simulation.command import simulate


def repeated(ran, **options):
    """Runs the command that a failure gives for its whole trace."""
    command = ran.stdout.splitlines()[-2].partition("python -m simulation ")[2]
    return simulate(*command.split(), **options)


def test_each_way_to_break_a_rule_changes_todays_code_and_names_a_scenario():
    for name, mutant in MUTANTS.items():
        path, source = broken_source(name)
        assert source != path.read_text(), name
        assert mutant.caught_by in SCENARIOS, name


@pytest.mark.scale
@pytest.mark.parametrize("name", MUTANTS)
def test_each_broken_rule_gives_a_wrong_outcome_in_its_scenario(name):
    ran = simulate(f"--break={name}")
    assert ran.returncode == 1, ran.stdout + ran.stderr  # a crash in the product exits with 3
    assert ran.stdout.splitlines()[-1].startswith(f"Scenario {MUTANTS[name].caught_by}: ")


def test_a_scenarios_failure_prints_a_trace_and_a_command_that_repeats_it():
    ran = simulate("--break=lease-token", "--lines=10000")
    assert "ITS CALLER FREEZES" in ran.stdout
    assert "IS PRE-EMPTED" in ran.stdout
    again = repeated(ran, hash_seed="1")
    assert again.returncode == 1
    assert again.stdout.splitlines() == ran.stdout.splitlines()[1:]  # all but the table's heading


@pytest.mark.parametrize(("name", "first_seed"), [("wake-next", 0), ("delete-when-due", 7)])
def test_the_seeds_catch_a_broken_rule_too_and_give_a_command_that_repeats_it(name, first_seed):
    """Nearly any seed of the right kind catches these. Seed 7 is months with no operator."""
    ran = simulate(f"--break={name}", f"--first-seed={first_seed}", "--deliveries=35000")
    *trace, _, verdict = ran.stdout.splitlines()
    assert ran.returncode == 1
    assert verdict.startswith("Seed ")
    again = repeated(ran)
    assert (again.returncode, again.stdout.splitlines()[-1]) == (1, trace[-1])
