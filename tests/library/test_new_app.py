import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from claimcheck import ClaimCheckError
from claimcheck.cli.local import load_demo
from claimcheck.ops.smoke import _made_up
from claimcheck.testing import run
from tests.support.stage import invoke


@pytest.fixture
def app(tmp_path):
    assert invoke("new", tmp_path / "My Billing", "--types", "Invoice, receipt").code == 0
    return tmp_path / "My Billing"


def test_it_is_small_named_and_about_nothing_in_particular(app):
    assert sum(len(path.read_text().splitlines()) for path in app.rglob("*.py")) < 80
    assert json.loads((app / "cdk.json").read_text())["context"] == {"name": "my-billing"}
    assert 'types=["invoice", "receipt"]' in (app / "app.py").read_text()
    assert ".claimcheck/" in (app / ".gitignore").read_text()
    ours, pytests = map(Requirement, (app / "requirements.txt").read_text().splitlines())
    assert (ours.name, ours.extras, pytests.name) == ("claimcheck-aws", {"local"}, "pytest")
    for path in (*app.rglob("*.py"), app / "README.md"):
        assert not re.search(r"insur|zip|damage|\bform\b", path.read_text(), re.IGNORECASE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [[Path(sys.executable).with_name("pytest")], [sys.executable, "-m", "pytest"]]
)
def test_its_own_tests_pass(app, command, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    ran = subprocess.run(command, cwd=app, capture_output=True, text=True)
    assert "2 passed" in ran.stdout, ran.stdout


@pytest.mark.parametrize("command", ["new", "init"])
def test_cdk_watch_is_told_what_to_watch(tmp_path, command):
    """It refuses an app with no `watch`, and would deploy again for what synthesis itself wrote."""
    assert invoke(command, tmp_path / "app").code == 0
    watch = json.loads((tmp_path / "app" / "cdk.json").read_text())["watch"]
    assert watch["include"] == ["**"]
    assert {"**/__pycache__/**", "cdk.context.json"} <= set(watch["exclude"])


def test_its_handler_takes_the_smoke_payload(app):
    handler = runpy.run_path(app / "functions/count/handler.py")["handler"]
    assert run(handler, _made_up(), "invoice").result["bytes"] == len(_made_up())


def test_it_overwrites_nothing(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    ran = invoke("new", tmp_path, "--name=a")
    assert (ran.code, "nothing was written" in ran.err) == (1, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("flag", ["--types=a b", "--types=", '--types=a"', "--name=A_"])
def test_a_bad_name_or_type_is_refused(tmp_path, flag):
    assert invoke("new", tmp_path / "a", flag).code == 2
    assert not (tmp_path / "a").exists()


def test_the_worked_examples_demo_stops_at_a_step_that_fails(tmp_path):
    (tmp_path / "functions").mkdir()
    (tmp_path / "functions/__init__.py").touch()  # an app that cannot make its sample claim
    steps = []
    with pytest.raises(ClaimCheckError, match="making a claim"):
        load_demo()["run_demo"](tmp_path, None, tmp_path, steps.append)
    assert steps == ["Making the sample claims"]
