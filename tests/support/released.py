"""The released commits' real code, from git, and what they stored, for a clone with no history."""

import io
import json
import subprocess
import tarfile
from pathlib import Path

import pytest

V0_1, V0_2 = "9145927", "679f82a"
ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "released"


def checkout(commit, folder):
    done = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip(f"needs the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def stored(name):
    return json.loads((FIXTURES / name).read_text())
