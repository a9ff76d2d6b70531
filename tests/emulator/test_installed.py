"""The package as pip installs it, used far from the checkout."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from importlib.metadata import Distribution
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pytest

from claimcheck.local.emulator import Emulator
from tests.support.docs import block, commands, write_block
from tests.support.stage import CLAIMCHECK, Stage, eventually, processes_using, shell

ROOT = Path(__file__).parents[2]
SHIPPED = ["claimcheck", "stacks", "functions"]
FILES = [
    "app.py",
    "demo.py",
    "cdk.json",
    "package.json",
    "requirements.txt",
    "pyproject.toml",
    "README.md",
]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """From a git URL, which builds the wheel. The dependencies are this environment's."""
    repository, site = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("site")
    for name in SHIPPED:
        shutil.copytree(ROOT / name, repository / name)
    for name in [*FILES, ".gitignore"]:
        shutil.copy(ROOT / name, repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Copy"]):
        subprocess.run([*git, *command], cwd=repository, check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [*pip, "--no-index", f"--target={site}", f"git+{repository.as_uri()}"], check=True
    )
    return site


@pytest.fixture
def elsewhere(installed, tmp_path):
    """An empty folder, and an environment whose temporary files go beside it."""
    for name in ("empty", "tmp"):
        (tmp_path / name).mkdir()
    more = {"PYTHONPATH": str(installed), "TMPDIR": str(tmp_path / "tmp"), "AWS_PROFILE": "prod"}
    return {"cwd": tmp_path / "empty", "env": os.environ | more}


def test_it_is_one_typed_package_with_light_dependencies(installed):
    (info,) = installed.glob("*.dist-info")
    assert {path.name for path in installed.iterdir()} == {"claimcheck", "bin", info.name}
    assert (installed / "claimcheck" / "py.typed").exists()
    plain = [each for each in Distribution.at(info).requires if "extra ==" not in each]
    assert [each.split(">")[0].split("<")[0] for each in plain] == [
        *("aws-lambda-powertools", "boto3[crt]", "rich", "typer", "watchfiles"),
    ]


@pytest.mark.scale
def test_the_demo_runs_from_an_empty_folder_and_leaves_nothing(elsewhere, tmp_path):
    (tmp_path / "started").touch()
    demo = shell("demo", **elsewhere)
    assert demo.code == 0, demo.err
    for shown in ("25.", "12 usable photos", "skipped", "ignored", "dead: unknown_type"):
        assert shown in demo.out
    assert re.search(r"report +done +wrote the adjuster's page", demo.out)
    page = Path(unquote(demo.out.splitlines()[-1].partition("file://")[2]))
    assert page.stat().st_mtime > (tmp_path / "started").stat().st_mtime
    assert page.read_text("utf-8").count("<img ") == 12
    assert list(elsewhere["cwd"].iterdir()) == []
    assert processes_using(Path(elsewhere["env"]["TMPDIR"])) == []


@pytest.mark.scale
@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_leaves_no_process(elsewhere, interrupt):
    command = [*CLAIMCHECK, "demo", "--claim", ROOT / "cdk.json"]
    scratch = Path(elsewhere["env"]["TMPDIR"])
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **elsewhere) as demo:
        assert any("Bundling" in line for line in demo.stderr)
        assert len(processes_using(scratch)) > 1  # the command and its emulator
        demo.send_signal(interrupt)
        assert "Traceback" not in demo.stderr.read()
    assert demo.returncode != 0
    eventually(lambda: not processes_using(scratch), seconds=20)
    assert list(scratch.glob("claimcheck-*")) == []


def test_a_missing_node_is_named(elsewhere):
    elsewhere["env"]["PATH"] = os.devnull
    demo = shell("demo", **elsewhere)
    assert (demo.code, demo.err.startswith("Error: Node.js is missing")) == (1, True)


def test_a_missing_extra_is_named(elsewhere):
    absent = "dict.fromkeys(['ministack', 'trustme', 'aws_cdk', 'cdk_nag', 'PIL'])"
    code = f"import sys; sys.modules.update({absent}); import claimcheck.cli.__main__"
    demo = subprocess.run([sys.executable, "-c", code, "demo"], capture_output=True, **elsewhere)
    assert (demo.returncode, b"claimcheck-aws[local]" in demo.stderr) == (1, True)


def test_init_names_its_source_and_overwrites_nothing(elsewhere):
    app = elsewhere["cwd"] / "intake"
    assert shell("init", "intake", **elsewhere).code == 0
    source = (app / "requirements.txt").read_text().splitlines()[1]
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-deps", "--no-index"]
    more = ["--no-build-isolation", "--ignore-installed", source]
    found = subprocess.run([*pip, *more], capture_output=True, text=True)
    assert source.startswith("git+file://")
    assert "Would install claimcheck" in found.stdout, found.stderr
    assert '"name": "intake"' in (app / "cdk.json").read_text()
    shutil.rmtree(app / "stacks")
    (app / "app.py").write_text("mine")
    again = shell("init", "intake", **elsewhere)
    assert (again.code, "nothing was written" in again.err) == (1, True)
    assert ((app / "app.py").read_text(), (app / "stacks").exists()) == ("mine", False)


# The README's block ends by stopping its emulator. This holds that line back until standard input
# closes, so that the tutorial's steps can use the same deploy.
HOLD_LOCAL_DOWN = """
claimcheck() {
  if [ "$*" = "local down" ]; then echo held; cat >/dev/null; fi
  command claimcheck "$@"
}
"""


@pytest.mark.scale
def test_a_new_app_from_the_readme_to_local_down(installed, elsewhere):
    (folder := elsewhere["cwd"] / "Our Papers").mkdir()
    app = elsewhere["cwd"] = folder / "billing"
    environment = elsewhere["env"]
    environment["PATH"] = f"{installed / 'bin'}{os.pathsep}{environment['PATH']}"
    # `local env` overrides whatever account the shell had.
    environment["AWS_ENDPOINT_URL_SQS"] = "http://127.0.0.1:9"
    script = ["sh", "-c", HOLD_LOCAL_DOWN + block("README.md", "claimcheck new")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    try:
        with subprocess.Popen(script, cwd=folder, env=environment, **pipes) as readme:
            said = "".join(takewhile(lambda line: line != "held\n", readme.stdout))
            assert re.search(r"count +done", said), said
            emulator = Emulator.find(app / ".claimcheck" / "local")
            subprocess.run([sys.executable, "-m", "pytest", "-q"], check=True, **elsewhere)

            source = (app / "app.py").read_text()
            wrong = source.replace("types=", "retention_days='soon', types=", 1)
            (app / "app.py").write_text(wrong)
            up = shell("local", "up", **elsewhere)
            assert (up.code, "retention_days is 'soon'" in up.err) == (1, True)
            assert Emulator.find(emulator.folder)

            follow_the_tutorial(app, source, emulator, elsewhere)
            readme.communicate()
        left = emulator.folder.exists(), processes_using(emulator.folder)
        assert (readme.returncode, *left) == (0, False, [])
    finally:
        shell("local", "down", **elsewhere)  # if the block stopped early
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", emulator.port))
    assert "local up" in shell("local", "env", **elsewhere).err


def follow_the_tutorial(app, source, emulator, elsewhere):
    """The tutorial deploys after each edit. To save time, one deploy here takes all three edits."""
    readme = [line.strip() for line in block("README.md", "claimcheck new").splitlines()]
    assert set(block("docs/tutorial.md", "claimcheck new").splitlines()) <= set(readme)

    def typed(lines):
        script = f'eval "$(claimcheck local env)"\n{lines}'
        return subprocess.run(["sh", "-c", script], stdout=subprocess.PIPE, text=True, **elsewhere)

    stage = Stage(emulator, "billing")
    for number in range(48):
        stage.put(f"claims/early-{number}.txt", b"one two three", "receipt")
    failed = typed(block("docs/tutorial.md", "Send an empty invoice")).stdout
    assert re.search(r"count +dead", failed), failed
    (letter,) = stage.cli("dlq", "list", "--json", expect=None).items
    assert (letter["reason"], letter["detail"]) == ("rejected", "the file is empty")

    lines = block("docs/tutorial.md", "app.py") + block("docs/tutorial.md", "In app.py, the second")
    (app / "app.py").write_text(source.replace("app.synth()", f"{lines}app.synth()"))
    write_block("docs/tutorial.md", "functions/word_count/handler.py", app)
    write_block("docs/tutorial.md", "functions/count/handler.py", app)
    write_block("docs/tutorial.md", "functions/price/handler.py", app)
    write_block("docs/tutorial.md", "test_word_count.py", app)
    subprocess.run([sys.executable, "-m", "pytest", "test_word_count.py"], check=True, **elsewhere)
    deploy = block("docs/tutorial.md", "Start the emulator")
    subprocess.run(["sh", "-ec", deploy], check=True, **elsewhere)

    stage = Stage(emulator, "billing")
    assert typed(block("docs/tutorial.md", "Send a receipt\n")).returncode == 0
    assert stage.settled("notes", "word-count")[0].result == {"words": 3}
    assert typed(block("docs/tutorial.md", "Redrive the letter")).returncode == 0
    eventually(lambda: stage.settled("empty", "count")[0].result == {"lines": 0, "bytes": 0})
    assert typed(block("docs/tutorial.md", "Send a receipt through")).returncode == 0
    assert stage.settled("lunch", "price")[0].result == {"cents": 8}
    backfill_the_new_consumer(stage)


def backfill_the_new_consumer(stage):
    """The 50 earlier files go to it and its step, and not again to the first consumer."""

    def behind():
        found = stage.cli("reconcile", "--older-than=0", "--json", expect=None).items
        return Counter(each["consumer"] for each in found)

    eventually(lambda: not behind()["count"])
    assert behind()["word-count"] == 50
    (backfill,) = commands(block("docs/recipes/reprocess.md", "claimcheck reconcile"))
    stage.cli(*backfill)
    eventually(lambda: not behind())
    assert stage.settled("early-7", "price")[0].result == {"cents": 6}
    # 52 files, of which the empty one had two outcomes.
    eventually(lambda: len(stage.outcomes("count")) == 53)
    assert len(stage.s3.list_object_versions(Bucket=stage.bucket)["Versions"]) == 52
