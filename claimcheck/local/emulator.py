"""Starting, finding and stopping the emulator. All its files live in one folder."""

import fcntl
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from unittest.mock import patch

import trustme
from botocore.httpsession import DEFAULT_CA_BUNDLE

from claimcheck.local.environment import client_environment, server_environment
from claimcheck.model.errors import ClaimCheckError

SERVER_MODULE = "claimcheck.local.server"


@dataclass
class Emulator:
    folder: Path
    port: int
    pid: int
    _process: "subprocess.Popen[bytes] | None" = None

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Finds the emulator running from this folder.

        Its lock proves that its pid is not reused.
        """
        if not _locked(folder):
            return None
        return cls(folder, **json.loads((folder / "emulator.json").read_text()))

    @classmethod
    def start(cls, folder: Path, *, tied: bool, module: str = SERVER_MODULE) -> Self:
        """Starts an emulator. A `tied` one ends when this process does, even if this is killed."""
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "tmp").mkdir(parents=True)
        folder.chmod(0o700)
        _write_certificates(folder)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with ExitStack() as on_failure:
            with (
                uninterrupted(),
                (folder / "lock").open("w") as lock,
                (folder / "emulator.log").open("w") as log,
            ):
                fcntl.flock(lock, fcntl.LOCK_EX)
                process = subprocess.Popen(
                    [sys.executable, "-m", module, *(["--tied"] if tied else [])],
                    cwd=folder,
                    env=server_environment(folder, port),
                    stdin=subprocess.PIPE if tied else subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,  # so that its functions can be stopped with it
                )
                emulator = cls(folder, port, process.pid, process)
                on_failure.callback(emulator.stop)
            (folder / "emulator.json").write_text(json.dumps({"port": port, "pid": process.pid}))
            emulator._wait_until_listening(process)
            on_failure.pop_all()
        return emulator

    @property
    def environment(self) -> dict[str, str]:
        return client_environment(self.folder, self.port)

    def as_aws(self) -> AbstractContextManager[object]:
        """Points this process's own clients at the emulator."""
        return patch.dict(os.environ, self.environment, clear=True)

    def stop(self) -> None:
        # The emulator keeps no data, so there is nothing to shut down gently.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        if self._process:
            self._process.communicate()
        deadline = time.monotonic() + 10
        while _locked(self.folder) and time.monotonic() < deadline:
            time.sleep(0.02)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _wait_until_listening(self, process: "subprocess.Popen[bytes]") -> None:
        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
                return
            time.sleep(0.05)
        log = (self.folder / "emulator.log").read_text(errors="replace").strip().splitlines()
        raise ClaimCheckError(f"the emulator did not start: {log[-1] if log else 'no output'}")


def _locked(folder: Path) -> bool:
    try:
        with (folder / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _write_certificates(folder: Path) -> None:
    """Writes TLS certificates, since the buckets refuse plain HTTP.

    The authority's key is never stored, so it can sign nothing else.
    """
    authority = trustme.CA()
    server = authority.issue_cert("127.0.0.1", "localhost")
    server.cert_chain_pems[0].write_to_path(folder / "server.pem")
    server.private_key_pem.write_to_path(folder / "server.key")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    usual = Path(ssl.get_default_verify_paths().cafile or DEFAULT_CA_BUNDLE).read_bytes()
    (folder / "trusted.pem").write_bytes(usual + b"\n" + authority.cert_pem.bytes())


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds signals back. One that lands inside Popen leaves a child that nobody can stop."""
    held: list[int] = []
    # Handlers and not a signal mask, which the child would inherit.
    handlers = {
        number: signal.signal(number, lambda number, _: held.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in held:
            signal.raise_signal(each)
