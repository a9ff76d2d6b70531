"""Searches the named scenarios, or runs seeds until enough checks have been delivered."""

import argparse
import gc
import itertools
import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from simulation.mutants import MUTANTS, install

# The rest of the simulation is imported only where it is used, after any mutant is installed.

_BATCH = 200
_FAILED, _CRASHED = 1, 3  # argparse exits with 2


# Seeds.


def results(first_seed: int, jobs: int) -> Iterator[Any]:
    from simulation.episode import run

    gc.freeze()
    gc.set_threshold(50_000)
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        for first in itertools.count(first_seed, _BATCH):
            yield from pool.imap(run, range(first, first + _BATCH))


def in_every_stage(totals: Counter[str], what: str) -> int:
    """A seed's further stages put a label before each of their counts."""
    return sum(count for name, count in totals.items() if name.endswith(what))


def run_seeds(arguments: argparse.Namespace) -> int:
    started, totals = time.monotonic(), Counter[str]()
    with closing(results(arguments.first_seed, arguments.jobs)) as found:
        for result in found:
            totals += result.counts + Counter(seeds=1)
            if result.violation or in_every_stage(totals, "deliveries") >= arguments.deliveries:
                break
    delivered = in_every_stage(totals, "deliveries")
    deliveries = f"{delivered:,} deliveries"
    if result.violation:
        print("\n".join(result.trace[-arguments.lines :]))
        print(f"For the whole trace: {command(arguments, f'--seed {result.seed}')}")
        print(f"Seed {result.seed}, after {deliveries}: {result.violation}")
        return _FAILED
    print("\n".join(f"{count:>10,} {what}" for what, count in sorted(totals.items())))
    share, seconds = in_every_stage(totals, "faulted") / delivered, time.monotonic() - started
    print(f"No violation in {deliveries}, {share:.0%} of them faulted, in {seconds:.0f} s.")
    return 0


def run_one_seed(seed: int) -> int:
    from simulation.episode import run

    result = run(seed, whole_trace=True)
    print("\n".join(result.trace))
    return _FAILED if result.violation else 0


# Scenarios.


def search_one(name: str, *, quick: bool) -> tuple[str, Any, Any, float]:
    from simulation.scenarios import SCENARIOS
    from simulation.search.play import search

    gc.disable()  # it would keep walking the states that are remembered, and this process ends soon
    scenario, started = SCENARIOS[name], time.process_time()
    bound = scenario.quick if quick else scenario.full
    return name, bound, search(scenario.script, bound), time.process_time() - started


def search_scenarios(arguments: argparse.Namespace, names: list[str]) -> int:
    totals, searching = Counter[str](), partial(search_one, quick=arguments.quick)
    print(f"{'':<42}pre-emptions faults{'schedules':>14} endings seconds")
    # Each has a process of its own, which gives its memory back.
    with multiprocessing.get_context("fork").Pool(arguments.jobs, maxtasksperchild=1) as pool:
        for name, bound, verdict, seconds in pool.imap_unordered(searching, names):
            if verdict.failure:
                return tell_of_failure(arguments, name, verdict, verdict.trace[-arguments.lines :])
            totals += Counter(schedules=verdict.schedules, seconds=seconds)
            counts = f"{verdict.schedules:>14,} {verdict.endings:>7,} {seconds:>7.1f}"
            print(f"{name:<42}{bound.preemptions:>12} {bound.faults:>6}{counts}", flush=True)
    searched = f"{totals['schedules']:,} schedules of {len(names)} scenario{'s' * (len(names) > 1)}"
    print(f"No violation in {searched}, in {totals['seconds']:.0f} s of one core.")
    return 0


def tell_of_failure(
    arguments: argparse.Namespace, name: str, verdict: Any, lines: list[str]
) -> int:
    choices = re.sub(r"(\.0)+$", "", ".".join(map(str, verdict.choices))) or "0"
    print("\n".join(lines))
    print(f"For the whole trace: {command(arguments, f'--scenario {name} --schedule {choices}')}")
    print(f"Scenario {name}: {verdict.failure}")
    return _CRASHED if verdict.crashed else _FAILED


def run_scenarios(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    from simulation.scenarios import SCENARIOS
    from simulation.search.play import replay

    name = arguments.scenario
    if not __debug__:
        parser.error("scenarios judge with `assert`, which -O turns off")
    if name not in SCENARIOS and (name != "all" or arguments.schedule):
        parser.error(f"no scenario is called {name}. These are: {', '.join(SCENARIOS)}")
    if not arguments.schedule:
        return search_scenarios(arguments, list(SCENARIOS) if name == "all" else [name])
    verdict = replay(SCENARIOS[name].script, arguments.schedule)
    if verdict.failure:
        return tell_of_failure(arguments, name, verdict, verdict.trace)
    print("\n".join(verdict.trace))
    return 0


def break_each(arguments: argparse.Namespace) -> int:
    def is_caught(name: str) -> bool:
        breaking = [sys.executable, "-m", "simulation", f"--break={name}", "--jobs=1"]
        ran = subprocess.run(breaking, capture_output=True, text=True)
        last = (ran.stdout or ran.stderr).splitlines()[-1]
        print(f"{name:<26} {last}", flush=True)
        return ran.returncode == _FAILED and last.startswith("Scenario ")

    with ThreadPoolExecutor(arguments.jobs) as pool:
        missed = list(pool.map(is_caught, MUTANTS)).count(False)
    print(f"{len(MUTANTS) - missed} of {len(MUTANTS)} broken rules were caught.")
    return _FAILED if missed else 0


# The command.


def command(arguments: argparse.Namespace, options: str) -> str:
    broken = f" --break {arguments.mutant}" if arguments.mutant else ""
    return f"python -m simulation {options}{broken}"


def schedule(text: str) -> list[int]:
    return [int(each) for each in text.split(".")]


def main() -> int:
    parser = argparse.ArgumentParser("python -m simulation", description=__doc__)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--lines", type=int, default=60, help="of a failure's trace")
    parser.add_argument(
        "--break",
        dest="mutant",
        choices=[*MUTANTS, "each"],
        metavar="RULE",
        help="break a rule of mutants.py in the real code first. Unless a scenario or seeds are "
        "named, the scenario that catches it is searched. `each` passes only if all are caught",
    )
    scenarios = parser.add_argument_group("scenarios")
    scenarios.add_argument("--scenario", metavar="NAME", help="search this one, or `all`")
    scenarios.add_argument("--quick", action="store_true", help="to the bound that the tests use")
    scenarios.add_argument(
        "--schedule", type=schedule, help="play only this one, and print its trace. 0 is the plain"
    )
    seeds = parser.add_argument_group("seeds")
    seeds.add_argument("--deliveries", type=int, help="a million, unless given")
    seeds.add_argument("--first-seed", type=int)
    seeds.add_argument("--seed", type=int, help="run only this one, and print its whole trace")
    arguments = parser.parse_args()
    if arguments.mutant == "each":
        return break_each(arguments)
    if arguments.mutant:
        install(arguments.mutant)
        if {arguments.scenario, arguments.deliveries, arguments.first_seed, arguments.seed} == {
            None
        }:
            arguments.scenario, arguments.quick = MUTANTS[arguments.mutant].caught_by, True
    if arguments.scenario:
        return run_scenarios(arguments, parser)
    if arguments.quick or arguments.schedule:
        parser.error("--quick and --schedule are for a --scenario")
    if arguments.seed is not None:
        return run_one_seed(arguments.seed)
    arguments.first_seed = arguments.first_seed or 0
    arguments.deliveries = 1_000_000 if arguments.deliveries is None else arguments.deliveries
    return run_seeds(arguments)


if __name__ == "__main__":
    sys.exit(main())
