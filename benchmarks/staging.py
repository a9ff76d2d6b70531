"""A stage on the emulator with consumers of the caller's choosing."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from claimcheck.cli.new import write_app
from claimcheck.local.deploy import deploy
from claimcheck.local.emulator import SERVER_MODULE, Emulator
from claimcheck.stage.deployment import Deployment, new_session

ROOT = Path(__file__).resolve().parents[1]
NAME = "bench"


def app_of(emulator: Emulator) -> Path:
    """The folder of the app that `staged` deployed there."""
    return emulator.folder.with_name("app")


@contextmanager
def staged(
    consumers: Sequence[str], settings: Mapping[str, Any], server: str = SERVER_MODULE
) -> Iterator[tuple[Emulator, Deployment]]:
    """Each of `consumers` is add_consumer's arguments. They replace those in app.py.

    functions/worker and functions/joiner run benchmarks/worker.py.
    """
    with tempfile.TemporaryDirectory(prefix="claimcheck-bench-") as scratch:
        app = Path(scratch, "app")
        write_app(app, NAME)
        calls = "".join(f"    claims.add_consumer({each})\n" for each in consumers)
        source = (app / "app.py").read_text()
        usual = r"(    claims\.add_consumer\(\n.*?\n    \)\n)+"
        (app / "app.py").write_text(re.sub(usual, calls, source, flags=re.S))
        for name in ("worker", "joiner"):
            folder = app / "functions" / name
            folder.mkdir()
            (folder / "handler.py").write_text((ROOT / "benchmarks" / "worker.py").read_text())
            (folder / "aws-services.txt").write_text("s3")
        with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
            emulator = Emulator.start(Path(scratch, "emulator"), tied=True, module=server)
        try:
            deploy(emulator, app, {"claimcheck:local": dict(settings)})
            with emulator.as_aws():
                yield emulator, Deployment(NAME, "dev", new_session())
        finally:
            emulator.stop()
