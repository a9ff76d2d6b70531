import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from claimcheck.local.emulator import Emulator
from tests.emulator.site import serving
from tests.support.docs import ROOT, block, write_block
from tests.support.stage import Stage, add_consumer, deployed, shell

PROBE = (Path(__file__).parents[1] / "support" / "probe_handler.py").read_text()
QUICK = ["-c", "tag_wait_seconds=20", "-c", "retry_base_seconds=1", "-c", "retry_max_seconds=1"]


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    """The real app, with two more consumers that fail on request."""
    app = tmp_path_factory.mktemp("app") / "tested"
    assert shell("init", app, cwd=app.parent).code == 0
    small = {"max_payload_bytes": 1000, "max_attempts": 3, "max_concurrency": 2}
    add_consumer(app, "probe", PROBE, prefix="probe/", **small)
    add_consumer(app, "crasher", PROBE, prefix="crash/", timeout_seconds=3, **small)
    with deployed(app, *QUICK) as emulator:
        stage = Stage(emulator, "tested")
        stage.subscribe_to_alarms()
        # These two take a while to fail, and do so while other tests run.
        stage.put("crash/always", b"die")
        stage.put("claims/never-tagged.zip", type=None)
        yield stage


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    """One with nothing deployed on it. Its host has a module that no function may import."""
    folder = tmp_path_factory.mktemp("bare")
    (folder / "on_the_hosts_path.py").touch()
    with mock.patch.dict(os.environ, PYTHONPATH=str(folder)):
        started = Emulator.start(folder / "emulator", tied=True)
    yield started
    started.stop()


@pytest.fixture(scope="session")
def listed_site():
    """A site that the host app's stage `web` lists in `upload_origins`."""
    with serving() as site:
        yield site


@pytest.fixture(scope="session")
def host(tmp_path_factory, listed_site):
    """An emulator that holds the stages of tests/support/host_app.py."""
    app = tmp_path_factory.mktemp("host")
    shutil.copy(ROOT / "tests" / "support" / "host_app.py", app / "infra.py")
    context = {"kms": "own", "site": listed_site.origin}
    (app / "cdk.json").write_text(json.dumps({"app": "python3 infra.py", "context": context}))
    (app / "readme.txt").write_text(block("README.md", "In your stack"))
    (app / "secret.txt").write_text(
        block("docs/recipes/use-a-secret-and-a-table.md", "In your stack, with a table")
    )
    write_block("README.md", "functions/read/handler.py", app)
    write_block("docs/recipes/use-a-secret-and-a-table.md", "functions/record/handler.py", app)
    (app / "intake.txt").write_text(
        block("docs/recipes/take-existing-messages.md", "In your stack")
    )
    (app / "deleting.txt").write_text(block("docs/reference/retention.md", "In your stack"))
    (app / "deaths.txt").write_text(
        block("docs/recipes/tell-another-system.md", "In your stack, with a consumer")
    )
    for name in ("step", "prices"):
        (folder := app / "functions" / name).mkdir()
        shutil.copy(ROOT / "tests" / "support" / f"{name}_handler.py", folder / "handler.py")
    for name in ("read", "step", "prices"):
        (app / "functions" / name / "aws-services.txt").write_text("s3")  # unpacks faster
    with deployed(app) as emulator:
        yield emulator
