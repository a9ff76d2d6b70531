import signal
import subprocess
import sys
from unittest import mock

import pytest

from claimcheck.cli import working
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


@pytest.mark.variations
@pytest.mark.parametrize(("inherited", "stops"), [("SIG_DFL", True), ("SIG_IGN", False)])
def test_a_hangup_stops_a_command_unless_it_runs_under_nohup(inherited, stops):
    code = f"""
import signal
from claimcheck.cli import main

signal.signal(signal.SIGHUP, signal.{inherited})
main.run = lambda: signal.raise_signal(signal.SIGHUP)
main.main()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ("KeyboardInterrupt" in done.stderr, done.returncode != 0) == (stops, stops)


@pytest.mark.parametrize(("inherited", "stops"), [(print, True), (signal.SIG_IGN, False)])
def test_a_hangup_stops_a_worker_unless_it_runs_under_nohup(
    rig, deployment, monkeypatch, tmp_path, inherited, stops
):
    supervisor = mock.Mock(**{"run.side_effect": lambda _: signal.raise_signal(signal.SIGHUP)})
    program = mock.Mock(root=tmp_path, handler="reader.handler.handler")
    monkeypatch.setattr(working, "_programs", lambda *_: (program, None))
    monkeypatch.setattr(working, "_supervisor", lambda *_: supervisor)
    before = {x: signal.getsignal(x) for x in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)}
    signal.signal(signal.SIGHUP, inherited)
    try:
        rig.cli("work", "reader")
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert supervisor.stop.called == stops
