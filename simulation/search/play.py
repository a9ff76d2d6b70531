"""Playing a scenario's script, and saying how that went."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from simulation.search import actors
from simulation.search.moves import Cost
from simulation.search.schedules import Search
from simulation.search.stage import SmallStage
from simulation.search.world import Violation
from simulation.virtual import virtual

Script = Callable[[SmallStage], None]
# There is no jitter, and a thread's task is done as early as it could be.
_NO_CHANCE = SimpleNamespace(uniform=lambda low, high: low, random=lambda: 0)


@dataclass(frozen=True)
class Verdict:
    schedules: int
    endings: int
    choices: list[int]  # of the last schedule, which is the one that failed if any did
    failure: str | None = None
    crashed: bool = False  # the failure is an error in the code, and not a wrong outcome
    trace: list[str] = field(default_factory=list)


def search(script: Script, bound: Cost) -> Verdict:
    """Stops at the first failure, and plays that schedule again for its trace."""
    verdict = _play(script, Search(bound), trace=None)
    if not verdict.failure:
        return verdict
    # A failure of the search itself does not come again in one schedule, and must still count.
    again = replay(script, verdict.choices)
    return again if again.failure else verdict


def replay(script: Script, choices: Sequence[int]) -> Verdict:
    return _play(script, Search(Cost(), only=choices), trace=[])


def _play(script: Script, search: Search, trace: list[str] | None) -> Verdict:
    failure, crashed, lines = None, False, [] if trace is None else trace
    with virtual(actors.clock, _NO_CHANCE), closing(SmallStage(search, trace)) as stage:
        try:
            script(stage)
        except Violation as violation:
            failure = str(violation)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            in_script = place.filename == script.__code__.co_filename
            crashed = not (isinstance(error, AssertionError) and in_script)
            where = f"{Path(place.filename).name}:{place.lineno}"
            failure = f"it crashed with {error!r}" if crashed else f"{where}: {place.line}"
            lines += traceback.format_exc().splitlines() if crashed else []
    return Verdict(search.schedules, search.endings, search.choices, failure, crashed, lines)
