"""`python -m simulation`, in a process of its own, where a broken rule stays."""

import os
import subprocess
import sys
from pathlib import Path


def simulate(*arguments, hash_seed="0"):
    return subprocess.run(
        [sys.executable, "-m", "simulation", "--jobs=1", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
    )
