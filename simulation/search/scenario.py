"""How a script becomes a named scenario."""

from collections.abc import Callable
from typing import NamedTuple

from simulation.search.moves import FREE, Cost
from simulation.search.play import Script


class Scenario(NamedTuple):
    script: Script
    quick: Cost  # the most pre-emptions and faults that the tests try
    full: Cost  # and that `make simulate` does


SCENARIOS: dict[str, Scenario] = {}


def scenario(script: Script, quick: Cost = FREE, full: Cost = FREE) -> Script:
    SCENARIOS[script.__name__.replace("_", "-")] = Scenario(script, quick, full)
    return script


def raced(quick: tuple[int, int], full: tuple[int, int] = (2, 1)) -> Callable[[Script], Script]:
    """For a script with a race. Each bound is a number of pre-emptions and a number of faults."""
    return lambda script: scenario(script, Cost(*quick), Cost(*full))
