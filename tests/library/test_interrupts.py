import signal
import subprocess
import sys

import pytest

from claimcheck.local.deploy import run
from claimcheck.local.emulator import Emulator

SLEEPER = [sys.executable, "-c", "import time; time.sleep(600)"]


@pytest.mark.parametrize(
    "start",
    [
        lambda folder: run("sleeping", SLEEPER, folder, {}),
        lambda folder: Emulator.start(folder / "emulator", tied=False),
    ],
    ids=["step", "emulator"],
)
def test_ctrl_c_while_a_child_is_starting_ends_the_child(start, tmp_path, monkeypatch):
    children = []

    class Interrupted(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            children.append(self)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            start(tmp_path)
        assert [child.poll() for child in children] == [-signal.SIGKILL]
    finally:
        signal.signal(signal.SIGINT, before)
        for child in children:
            child.kill()
