"""mypy finds the mistakes that a user makes in app.py."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A line that is added to the app, mypy's code for its mistake, and the option that mypy names.
MISTAKES = [
    ('ClaimCheck(stack, "A", types=["a"], retention_day=3)', "call-arg", "retention_day"),
    ('ClaimCheck(stack, "B", types=["a"], retention_days="3")', "arg-type", "retention_days"),
    ('claims.add_consumer("a", code="a", memory=1024)', "call-arg", "memory"),
    ('claims.add_consumer("b", code="b", memory_mb="1 GB")', "arg-type", "memory_mb"),
    ('claims.add_consumer("c", code="c", versions="newest")', "arg-type", "versions"),
]


@pytest.mark.scale  # mypy takes a minute over the CDK, unless `make lint` has filled its cache
def test_a_wrong_option_name_and_a_wrong_type_are_flagged_and_nothing_else_is(tmp_path):
    right = Path(__file__).with_name("app.py").read_text().splitlines()
    (app := tmp_path / "users_app.py").write_text("\n".join(right + [x[0] for x in MISTAKES]))
    # From the root, it has the settings and the cache of `make lint`.
    mypy = [sys.executable, "-m", "mypy", app]
    said = subprocess.run(mypy, cwd=ROOT, capture_output=True, text=True).stdout
    flagged = re.findall(r'(?m)users_app.py:(\d+): error: [^"]*"(\w+)".*\[([a-z-]+)\]$', said)
    assert flagged == [
        (str(line), option, code) for line, (_, code, option) in enumerate(MISTAKES, len(right) + 1)
    ], said
