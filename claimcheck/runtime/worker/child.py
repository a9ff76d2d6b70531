"""A process that runs deliveries one at a time: how its supervisor sees it, and what it prints."""

import io
import json
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TextIO

from claimcheck.model.checks import PART, Check
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.errors import StepFailed
from claimcheck.model.text import plain
from claimcheck.runtime.outcomes import Outcome
from claimcheck.runtime.reporting import Telemetry
from claimcheck.s3.files import remove_abandoned_folders

LEASED = "leased"


@dataclass(frozen=True)
class Program:
    """What a child runs."""

    config: ConsumerConfig
    root: Path  # imports start here
    handler: str  # module.function
    environment: Mapping[str, str] = field(default_factory=dict)
    for_terminal: bool = False  # readable lines with exception text, in place of JSON
    covered_since: float = 0  # a child reads this date once, so a new date needs a new child


class Child:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.channel, theirs = Pipe()
        # Its watcher reads this until we close it or die, and then ends its whole group.
        lifeline, self._lifeline = os.pipe()
        inherited = (theirs.fileno(), lifeline)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.child_main", *map(str, inherited)],
            env=os.environ | dict(program.environment),
            stdin=subprocess.DEVNULL,
            pass_fds=inherited,
            process_group=0,  # a signal for the supervisor is not for a handler
        )
        theirs.close()
        os.close(lifeline)
        self.channel.send(program)

    @property
    def alive(self) -> bool:
        return not self.channel.closed and self._process.poll() is None

    def wait_until_ready(self) -> None:
        try:
            failure: Any = self.channel.recv()
        except (EOFError, OSError):
            failure = f"The process ended with the status {self._process.wait()}."
        if failure:
            self.kill()
            raise StepFailed("importing the handler", failure.splitlines())

    def kill(self) -> None:
        """Takes along whatever the handler started."""
        if self.channel.closed:
            return
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        os.close(self._lifeline)
        self._process.wait()
        self.channel.close()
        remove_abandoned_folders()


class TerminalTelemetry(Telemetry):
    """For a developer's own terminal, where an exception's text is welcome."""

    def note(self, message: str, check: Check | None, level: str = "info", **more: object) -> None:
        subject = check.key if check else self._config.name
        if check and not check.version_id:
            subject += " (deleted)"
        elif check and check.version_id.startswith(PART):  # a check does not hold the part's name
            subject += f" (part {check.version_id.rpartition(' ')[2][:8]})"
        print(plain(" ".join([f"{subject}: {message}", *map(str, more.values())])), flush=True)

    def finished(self, check: Check | None, outcome: Outcome, **more: object) -> None:
        for line in "".join(
            traceback.format_exception(outcome.error) if outcome.error else []
        ).splitlines():
            print(plain(line))
        said = [
            outcome.ending,
            outcome.reason,
            outcome.result,
            not outcome.error and outcome.detail,
        ]
        self.note(" ".join(map(str, filter(None, said))), check)


class TaggingTelemetry(Telemetry):
    def __init__(self, config: ConsumerConfig) -> None:
        self._running: Check | None = None
        sys.stdout, sys.stderr = (_Lines(each, self._tagged) for each in (sys.stdout, sys.stderr))
        super().__init__(config)

    def note(self, message: str, check: Check | None, level: str = "info", **more: object) -> None:
        self._running = check
        super().note(message, check, level, **more)

    def finished(self, check: Check | None, outcome: Outcome, **more: object) -> None:
        print(end="", flush=True)
        super().finished(check, outcome, **more)
        self._running = None

    def _tagged(self, line: str) -> str:
        if self._running is None:
            return line
        fields = {"message": line}
        with suppress(ValueError):
            logged = json.loads(line) if line.startswith('{"') else {}
            if logged.keys() & {"_aws", "version_id"}:  # a metric, or one of our own lines
                return line
            if "message" in logged:  # the handler's own logger
                fields = logged
        identity = {"key": self._running.key, "version_id": self._running.version_id}
        return json.dumps(fields | {"consumer": self._config.name, **identity})


class _Lines(io.TextIOWrapper):
    """Writes each whole line in one call, so that two children's lines never mix."""

    def __init__(self, stream: TextIO, edit: Callable[[str], str]) -> None:
        super().__init__(os.fdopen(stream.fileno(), "wb", 0, closefd=False), "utf-8", "replace")
        self._edit = edit
        self._unended = ""

    def write(self, text: str, /) -> int:
        *lines, self._unended = (self._unended + text).split("\n")
        for line in lines:
            super().write(f"{self._edit(line)}\n")
            super().flush()
        return len(text)

    def flush(self) -> None:
        if self._unended:
            self.write("\n")
