"""Named scenarios: short scripts on a small stage, each with the outcome that must hold.

A script that loops over `stage.race()` is searched through every schedule within its bound, and the
loop's body judges each way that the race can end. Any other script has just one schedule.
"""

from simulation.scenarios import (  # noqa: F401, since each adds its own
    chains,
    commands,
    daily_sweeps,
    deliveries,
    folders,
    latest,
    mirrors,
    obsolete,
    order,
    parts,
    rates,
    sweeps,
    waits,
)
from simulation.search.scenario import SCENARIOS

__all__ = ["SCENARIOS"]
