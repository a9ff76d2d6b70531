"""For each mutant, a seed that catches it. Some take 300,000 deliveries to find.

A change to the protocol or the simulation moves these seeds, and the tests then search again.
`python -m tests.simulation.seeds` records the new ones in seeds.json.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from simulation.mutants import MUTANTS

TABLE = Path(__file__).with_name("seeds.json")


def simulate(*arguments, hash_seed="0"):
    return subprocess.run(
        [sys.executable, "-m", "simulation", "--jobs=1", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
    )


def recorded():
    return json.loads(TABLE.read_text())


def catching_seed(name):
    """The recorded seed if it still catches the mutant, or else the first that does, or None."""
    only_the_recorded = [f"--first-seed={recorded().get(name, 0)}", "--deliveries=1"]
    for search in (only_the_recorded, []):
        ran = simulate(f"--break={name}", *search)
        if caught := re.search(r"(?m)^Seed (\d+), after ", ran.stdout):
            return int(caught[1])
        assert ran.returncode == 0, ran.stdout + ran.stderr
    return None


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        seeds = dict(zip(MUTANTS, pool.map(catching_seed, MUTANTS), strict=True))
    if missed := [name for name, seed in seeds.items() if seed is None]:
        sys.exit(f"No seed catches {', '.join(missed)}")
    TABLE.write_text(json.dumps(seeds, indent=2) + "\n")
