"""Measures each row beside its baseline, prints the ratios and writes them as JSON."""

import argparse
import importlib
import json
import os
import platform
from dataclasses import asdict
from pathlib import Path

from benchmarks.measuring import Row
from tests.support.isolation import isolate

GROUPS = (
    "billed_time",
    "transfers",
    "messages",
    "assessing",
    "cold_start",
    "scaling",
    "sweep_scope",
    "sweeping",
    "sweep_memory",
    "sweep_rounds",
    "ledger_size",
    "status_calls",
    "waiting",
    "reprocessing",
    "mirror",
    "sets",
    "edit_loop",
)


def line(row: Row) -> str:
    text = f"{row.what:<58}{row.ours:>9.2f} {row.unit:<4}"
    text += f"against {row.baseline:>8.2f}  {row.ratio:>6.3f}x" if row.ratio else " " * 25
    if row.limit is not None:
        text += f"  {'met' if row.met else 'MISSED'} (at most {row.limit:.2f})"
    return text + "".join(f"  {value:.1f} {name}" for name, value in row.notes.items())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", action="append", choices=GROUPS)
    parser.add_argument("--json", type=Path, default=Path(__file__).with_name("results.json"))
    arguments = parser.parse_args()
    isolate()
    rows = []
    for group in arguments.only or GROUPS:
        for row in importlib.import_module(f"benchmarks.{group}").rows():
            print(line(row), flush=True)
            rows.append(asdict(row) | {"ratio": row.ratio, "limit": row.limit, "met": row.met})
    machine = {
        "cores": os.cpu_count(),
        "cpu": platform.machine(),
        "python": platform.python_version(),
    }
    arguments.json.write_text(json.dumps({"machine": machine, "items": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
