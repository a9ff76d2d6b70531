"""Timing two things fairly, and reporting the pair."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    what: str
    unit: str
    ours: float
    baseline: float | None = None
    at_most_ratio: float | None = None
    at_most_more: float | None = None
    at_most: float | None = None
    notes: dict[str, float] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        return self.ours / self.baseline if self.baseline else None

    @property
    def limit(self) -> float | None:
        if self.baseline is not None and self.at_most_ratio is not None:
            return self.baseline * self.at_most_ratio
        if self.baseline is not None and self.at_most_more is not None:
            return self.baseline + self.at_most_more
        return self.at_most

    @property
    def met(self) -> bool | None:
        return None if self.limit is None else self.ours <= self.limit


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def seconds() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return seconds


def medians(ours: Callable[[], float], baseline: Callable[[], float], rounds: int) -> list[float]:
    """One warm-up each, then turn about, with the order swapped every round."""
    samples: dict[Callable[[], float], list[float]] = {ours: [], baseline: []}
    for round in range(rounds + 1):
        for each in (ours, baseline) if round % 2 else (baseline, ours):
            samples[each].append(each())
    return [statistics.median(taken[1:]) for taken in samples.values()]


def python(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)
