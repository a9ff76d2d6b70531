"""The marks that follow from a test's folder, or from its place among its function's cases."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
# These folders deploy, simulate, synthesize or run mypy, and together take about half an hour.
COSTLY = ("emulator/", "simulation/", "stacks/", "typing/")
# `make test` runs only these files of them. A file costs least if it shares a listed one's fixture.
WIRING = (
    "emulator/test_claims.py",
    "emulator/test_patches.py",
    "emulator/test_permissions.py",
    "simulation/test_stand_ins.py",
    "stacks/policies/test_who_can_do_what.py",
    "stacks/test_released.py",
    "stacks/test_templates.py",
)


def mark_tiers(items):
    seen = set()
    for item in items:
        file = item.path.relative_to(TESTS).as_posix()
        if file.startswith(COSTLY) and file not in WIRING:
            item.add_marker(pytest.mark.scale)
        if item.get_closest_marker("variations"):
            if (file, item.originalname) in seen:
                item.add_marker(pytest.mark.slow)
            seen.add((file, item.originalname))
