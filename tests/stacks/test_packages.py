"""What is installed into a bundle, from which files, and what never is."""

import hashlib
import os
import subprocess
import sys
import threading
import tomllib
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from uv import find_uv_bin

from claimcheck.bundling import bundles, packages
from claimcheck.bundling.bundles import bundle
from claimcheck.bundling.project import cache_folder
from tests.stacks.test_bundles import READ, REPOSITORY, project, refusal  # noqa: F401
from tests.support.projects import names, run, wheel, write

pytestmark = pytest.mark.usefixtures("project")
REQUIREMENTS = "functions/read/requirements.txt"
PROJECT = "functions/read/pyproject.toml"
DEPENDS = '[project]\nname="read"\nversion="1"\ndependencies=["madeuprates"]\n'
ELF_X86_64 = 62
SECRET = "s3cr3t-t0ken"


def given(files):
    write(Path.cwd(), files)


def rate():
    return run(bundle("functions/read", local=True), "import madeuprates; print(madeuprates.RATE)")


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_no_credential_reaches_the_bundle_the_cache_or_the_log(host, tmp_path, capsys):
    address = f"http://ci:{SECRET}@{host}"
    direct = f"madeuprates @ {address}/{wheel(tmp_path, 'RATE=1').name}?token={SECRET}"
    given({REQUIREMENTS: f"--extra-index-url {address}/simple\n{direct}"})
    built = bundle("functions/read", local=True)
    with zipfile.ZipFile(built.path) as archive:
        assert not [name for name in names(built) if SECRET.encode() in archive.read(name)]
    assert {"madeuprates.py", "madeuprates.pyi", "madeuprates-1.dist-info/RECORD"} <= names(built)
    assert not [x for x in cache_folder().glob("bundles/pins/*.txt") if SECRET in x.read_text()]
    assert SECRET not in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "madeuprates @ http://ci:{secret}@{host}/{secret}/madeuprates-1-py3-none-any.whl?token={secret}",
        "madeuprates @@ http://ci:{secret}@{host}/simple",
    ],
)
def test_no_credential_reaches_an_error(host, line):
    given({REQUIREMENTS: line.format(secret=SECRET, host=host)})
    said = refusal()
    assert host in said
    assert SECRET not in said


@pytest.mark.slow
def test_a_hash_must_match():
    right = hashlib.sha256(wheel("wheels", "RATE=1").read_bytes()).hexdigest()
    pin = f"--find-links {Path.cwd()}/wheels\nmadeuprates==1 --hash=sha256:"
    given({REQUIREMENTS: pin + "0" * 64})
    assert "Hash mismatch" in refusal()
    given({REQUIREMENTS: pin + right})
    assert rate() == "1"


@pytest.mark.slow
def test_a_rebuilt_wheel_is_picked_up():
    given({REQUIREMENTS: "--find-links ../../wheels\nmadeuprates==1"})
    for value in "12":
        wheel("wheels", f"RATE={value}")
        assert rate() == value


@pytest.mark.parametrize(
    "text",
    ["-f my wheels # ours", "--find-links=my%20wheels", 'find-links = ["my wheels"]', "-i ."],
)
def test_local_wheels_are_seen_however_they_are_named(text):
    path = wheel("my wheels", "")
    assert any(str(path) in each for each in packages._wheels(text, [Path.cwd()]))


@pytest.mark.slow
def test_pyproject_and_its_lock_are_read():
    wheel("wheels", "RATE=1")
    given({PROJECT: f'{DEPENDS}[tool.uv]\nfind-links=["../../wheels"]'})
    lock = [find_uv_bin(), "lock", "--no-index", f"--python={sys.executable}"]
    subprocess.run(lock, cwd="functions/read", check=True)
    wheel("wheels", "RATE=2", version="2")
    assert rate() == "1"
    Path("functions/read/uv.lock").unlink()
    assert rate() == "2"


def test_a_list_of_packages_that_is_not_read_is_named(capsys):
    given({"functions/read/Pipfile": "", "functions/pyproject.toml": "[tool.poetry]"})
    bundle("functions/read", local=True)
    said = capsys.readouterr().err
    assert "functions/read/Pipfile are not read" in said
    assert "functions/pyproject.toml are not read" in said


def test_a_pin_below_the_librarys_bounds_is_refused():
    declared = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert set(packages.NEEDED) <= set(declared["dependencies"])
    given({REQUIREMENTS: "boto3==1.40.0"})
    said = refusal()
    assert "boto3==1.40.0" in said
    assert "unsatisfiable" in said


@pytest.mark.slow
def test_the_tracer_brings_its_extra():
    given({READ: "from aws_lambda_powertools import Tracer\nhandler = Tracer(disabled=True)"})
    built = bundle("functions/read", local=True)
    assert run(built, "print(type(handler).__name__)") == "Tracer"
    given({READ: "handler = None"})
    assert "aws_xray_sdk/__init__.py" in names(bundle("functions/read", local=True, tracing=True))
    assert "aws_xray_sdk/__init__.py" not in names(bundle("functions/read", local=True))


def test_bytecode_is_left_out_when_only_it_would_not_fit(monkeypatch):
    held = packages.sizes(bundle("functions/read", local=True).path)
    monkeypatch.setattr(bundles, "MAX_UNZIPPED_BYTES", sum(held.values()) - 10_000)
    given({READ: f"handler = None  # {Path.cwd()}"})
    assert names(bundle("functions/read", local=True)) == {x for x in held if x[-4:] != ".pyc"}


@pytest.mark.parametrize(
    ("python", "glibc", "modules"),
    [("3.11", 17, {"imp", "cgi"}), ("3.12", 34, {"cgi"}), ("3.14", 34, {"compression"})],
)
def test_each_runtime_has_its_own_glibc_and_standard_library(python, glibc, modules):
    goal = packages.target(False, python, "x86_64")
    assert f"--python-platform=x86_64-manylinux_2_{glibc}" in goal.uv_arguments
    assert goal.standard_library & {"imp", "cgi", "compression", "winreg"} == modules


@pytest.mark.scale
def test_a_bundle_for_x86_64_and_python_3_12_holds_only_their_binaries():
    given({REQUIREMENTS: "pydantic"})
    built = bundle("functions/read", local=False, python="3.12", architecture="x86_64")
    native = [name for name in names(built) if name.endswith(".so") or ".so." in name]
    with zipfile.ZipFile(built.path) as archive:
        machines = {int.from_bytes(archive.open(name).read(20)[18:], "little") for name in native}
    assert machines == {ELF_X86_64}
    assert {n.split(".cpython-")[1][:3] for n in names(built) if ".cpython-" in n} == {"312"}


@pytest.mark.scale
@pytest.mark.parametrize(
    ("requirements", "imports", "result", "expected"),
    [
        (
            "scikit-image",
            "from skimage import data, filters",
            "filters.sobel(data.coins()).shape",
            "(303, 384)",
        ),
        (
            "pandas\npsycopg[binary]",
            "import pandas, psycopg",
            "pandas.Series([1, 2]).sum(), psycopg.pq.__impl__",
            "3 binary",
        ),
        (
            "",
            "from aws_lambda_powertools.utilities.parser import parse",
            "parse(['7'], list[int])",
            "[7]",
        ),
    ],
)
def test_real_handlers_run_from_their_bundles(requirements, imports, result, expected):
    given({REQUIREMENTS: requirements, READ: f"{imports}\ndef handler(): print({result})"})
    assert run(bundle("functions/read", local=True), "handler()") == expected


@pytest.mark.scale
def test_the_asset_hash_is_the_same_with_and_without_the_runtimes_python(tmp_path):
    pythons = (f"3.{minor}" for minor in (14, 13, 12, 11) if minor != sys.version_info.minor)
    if not (python := next(filter(packages._runtime_interpreter, pythons), None)):
        pytest.skip("needs a second version of Python")
    code = (
        "from claimcheck.bundling.bundles import bundle\n"
        f"print(bundle('functions/read', local=False, python={python!r}).path)"
    )

    def built(machine, path):
        own = str(tmp_path / machine)
        settings = {"XDG_CACHE_HOME": own, "UV_PYTHON_INSTALL_DIR": own, "PATH": path}
        said = subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings)
        return Path(said.decode().strip())

    laptop = built("laptop", str(Path(packages._runtime_interpreter(python)).parent))
    ci = built("ci", str(tmp_path))
    assert laptop.name == ci.name
    assert [any(".pyc" in name for name in packages.sizes(x)) for x in (laptop, ci)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "files",
    [
        {REQUIREMENTS: "--index-url {index}\nmadeuprates"},
        {REQUIREMENTS: "-r more.txt\nmadeuprates", "functions/read/more.txt": "-i {index}"},
        {PROJECT: DEPENDS + '[tool.uv]\nindex-url = "{index}"'},
        {PROJECT: DEPENDS + '[[tool.uv.index]]\nurl = "{index}"\ndefault = true'},
    ],
)
def test_the_index_that_a_project_names_wins_over_pips(host, monkeypatch, files):
    asked = []
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_request", lambda x, _: asked.append(x.path))
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{host}/public")
    given({name: text.format(index=f"http://{host}/private") for name, text in files.items()})
    refusal()  # both indexes are empty
    assert {path.split("/")[1] for path in asked} == {"private"}


def test_packages_from_one_index_are_not_reused_for_another(host, monkeypatch):
    bundle("functions/read", local=True)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{host}/empty")
    assert "not found in the package registry" in " ".join(refusal().split())
