import os
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from claimcheck.bundling import bundles, packages
from claimcheck.bundling.bundles import bundle, library_bundle
from claimcheck.bundling.project import project_root
from claimcheck.model.errors import SettingsError
from tests.support.projects import HANDLER, names, run, write

REPOSITORY = Path(__file__).parents[2]
ELF_AARCH64 = 183
CLIENTS = {"damage_assessment": "bedrock-runtime", "archive": "sqs", "sweep": "ssm"}
READ = "functions/read/handler.py"
FEW_MODELS = {"functions/read/aws-services.txt": ""}


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "app"
    write(root, {"cdk.json": "{}", READ: HANDLER, **FEW_MODELS})
    monkeypatch.chdir(root)
    return root


def shipped(function, local):
    if function == "sweep":
        return library_bundle("claimcheck.functions.sweep", local=local)
    return bundle(REPOSITORY / "functions" / function, local=local)


def library_parts(built):
    parts = {name.split("/")[1] for name in names(built) if name.startswith("claimcheck/")}
    return parts - {"__pycache__"}


def refusal(code="functions/read", shared=(), local=True):
    with pytest.raises(SettingsError) as raised:
        bundle(code, shared, local=local)
    return str(raised.value)


@pytest.mark.parametrize("function", CLIENTS)
def test_a_local_bundle_needs_only_itself_and_the_standard_library(function):
    built = shipped(function, local=True)
    code = (
        "from claimcheck.s3.clients import Clients; Clients.for_function(60)\n"
        "from claimcheck.s3.downloads import ALGORITHMS; [new() for new in ALGORITHMS.values()]\n"
        f"import boto3; boto3.client({CLIENTS[function]!r}); print(handler.__name__)"
    )
    assert run(built, code) == "handler"
    assert ("PIL/__init__.py" in names(built)) == (function == "damage_assessment")
    assert not library_parts(built) & {"bundling", "cdk", "cli", "local", "testing", "_app"}
    assert any(n.startswith("claimcheck/runtime/__pycache__/delivery.") for n in names(built))


@pytest.mark.parametrize("function", CLIENTS)
def test_after_a_local_run_bundles_for_aws_are_arm64_for_the_runtime(function):
    shipped(function, local=True)
    with zipfile.ZipFile(shipped(function, local=False).path) as archive:
        native = [name for name in archive.namelist() if name.endswith(".so") or ".so." in name]
        machines = {int.from_bytes(archive.open(name).read(20)[18:], "little") for name in native}
        versioned = [name for name in archive.namelist() if ".cpython-" in name]
    assert machines == {ELF_AARCH64}
    assert all(".cpython-314" in name for name in versioned)


def test_only_a_changed_function_is_rebuilt(project, tmp_path, monkeypatch):
    write(project, {"functions/other/handler.py": HANDLER, "functions/other/aws-services.txt": ""})
    before = {name: bundle(f"functions/{name}", local=True).path for name in ("read", "other")}
    inode = before["other"].stat().st_ino
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy", copy_function=shutil.copy))
    write(tmp_path / "copy", {READ: HANDLER + "# changed\n"})
    after = {name: bundle(f"functions/{name}", local=True).path for name in before}
    assert (after["other"], after["other"].stat().st_ino) == (before["other"], inode)
    assert after["read"] != before["read"]
    assert zipfile.Path(after["read"], READ).read_text().endswith("# changed\n")


def test_synthesis_says_when_it_cannot_ship_bytecode(capsys):
    assert packages.target.__wrapped__(False, "3.99").interpreter is None
    assert "no bytecode" in capsys.readouterr().err


def test_paths_start_at_the_nearest_cdk_json(project, monkeypatch):
    monkeypatch.chdir(project / "functions" / "read")
    assert project_root() == project
    assert bundle("functions/read", local=True).handler == "functions.read.handler.handler"
    (project / "cdk.json").unlink()
    assert project_root() == project / "functions" / "read"


def test_absolute_code_is_placed_by_its_own_cdk_json_from_any_folder(project, monkeypatch):
    monkeypatch.chdir(project.parent)
    write(project.parent, {"cdk.json": "{}"})
    code = project / "functions/read"
    assert bundle(code, local=True).handler == "functions.read.handler.handler"
    assert bundles.handler_of(code, []) == "functions.read.handler.handler"


LAYOUTS = {
    "shared folder": ("functions/read", ["functions/shared"], "functions/shared/tax.py"),
    "shared file": ("functions/read", ["lib/rules/tax.py"], "lib/rules/tax.py"),
    "beside the folder": ("functions/read", [], "functions/tax.py"),
    "hyphen": ("functions/word-count", [], "functions/word-count/tax.py", "."),
    "keyword": ("lambda", [], "lambda/tax.py", "."),
    "src": ("src/shop/read", ["src/shop/lib"], "src/shop/lib/tax.py", "shop.lib"),
    "src by name": ("src/shop/read", ["src/shop/lib"], "src/shop/lib/tax.py"),
    "src itself": ("src", [], "src/lib/tax.py", "lib"),
    "src itself, relative": ("src", [], "src/tax.py", "."),
    "root": (".", [], "lib/tax.py"),
    "outside": ("../back/read", ["../back/lib"], "../back/lib/tax.py", "lib"),
    "outside by name": ("../back/read", ["../back/lib"], "../back/lib/tax.py", "back.lib"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_imports_work_as_the_project_spells_them(project, layout):
    code, shared, file, *spelled = LAYOUTS[layout]
    package = spelled[0] if spelled else ".".join(file.split("/")[:-1])
    handler = f"from {package} import tax\ndef handler(*_): return tax.RATE"
    write(project, {f"{code}/handler.py": handler, f"{code}/aws-services.txt": "", file: "RATE=19"})
    assert run(bundle(code, shared, local=True)) == "19"


def test_a_folder_outside_the_project_is_placed_by_its_top_package(project, tmp_path):
    files = {"__init__.py": "", "jobs/__init__.py": "", "jobs/read/handler.py": HANDLER}
    write(tmp_path / "shop", {**files, "jobs/read/aws-services.txt": ""})
    built = bundle(tmp_path / "shop/jobs/read", local=True)
    assert built.handler == "shop.jobs.read.handler.handler"
    assert {f"shop/{name}" for name in files} <= names(built)


def test_data_and_linked_files_are_shipped_and_clutter_is_not(project):
    clutter = [".env", "__pycache__/a.pyc", "env/pyvenv.cfg", "cdk.out/a", "node_modules/a/a.js"]
    folder = project / "functions/read"
    write(folder, dict.fromkeys([*clutter, "data/März.csv"], ""))
    write(project, {"app.py": "", "common/tax.txt": "", "functions/other/handler.py": ""})
    (folder / "linked").symlink_to(project / "common")
    (folder / "data/loop").symlink_to(folder)
    held = names(bundle("functions/read", local=True))
    own = {n for n in held if n.startswith(("functions/", "app.py")) and ".cpython-" not in n}
    expected = ["handler.py", "aws-services.txt", "data/März.csv", "linked/tax.txt"]
    assert own == {f"functions/read/{name}" for name in expected}
    (folder / "broken").symlink_to("nowhere")
    assert "broken is a link to nothing" in refusal()


@pytest.mark.parametrize(
    ("code", "shared", "said"),
    [
        ("functions/raed", [], "Did you mean 'functions/read'?"),
        ("function/read", [], "Did you mean 'functions/read'?"),
        ("functions/read", ["lbi/zzz"], "Relative paths start at"),
        ("functions/read", "functions", "must be a list"),
        (READ, [], "Did you mean 'functions/read'?"),
        ("functions", [], "It has read/handler.py."),
        ("capital", [], "It has Handler.py."),
        ("v1.2", [], "without dots or spaces"),
        ("email", [], "'email' is a standard module"),
        ("functions/read", ["six.py"], "six.py would replace an installed package's"),
    ],
)
def test_a_wrong_path_is_refused_with_the_near_miss(project, code, shared, said):
    others = ["capital/Handler.py", "v1.2/handler.py", "email/handler.py", "six.py"]
    write(project, dict.fromkeys(others, HANDLER))
    assert said in refusal(code, shared)


def test_a_bundle_past_lambdas_limit_is_refused(project):
    with (project / "functions/read/model.bin").open("wb") as file:
        file.truncate(bundles.MAX_UNZIPPED_BYTES + 1)
    said = refusal()
    assert "largest parts are functions/read/model.bin (250 MB)" in said
    assert "image=" in said


def test_a_bundle_has_the_parts_of_the_library_that_only_a_layer_or_a_package_imports(project):
    parts = ", ".join(f"claimcheck.{x}" for x in ("client", "producer", "messages"))
    code = f"import boto3, {parts}; boto3.client('ssm'); print(1)"
    assert run(bundle("functions/read", local=True), code) == "1"


def test_aws_services_txt_chooses_the_models(project):
    def models():
        paths = (name.split("/") for name in names(bundle("functions/read", local=True)))
        return {path[2] for path in paths if path[:2] == ["botocore", "data"] and len(path) > 3}

    write(project, {"functions/read/aws-services.txt": "sns # alerts\r\n".encode("utf-16")})
    assert models() == {"s3", "sqs", "dynamodb", "events", "ssm", "sns"}
    write(project, {"functions/read/aws-services.txt": "secretmanager"})
    assert "Did you mean 'secretsmanager'?" in refusal()
    (project / "functions/read/aws-services.txt").unlink()
    assert {"ec2", "secretsmanager"} < models()


@pytest.mark.parametrize(
    ("folder", "encoding"),
    [
        # Each case installs packages, so `make test` tries each folder and each encoding once.
        pytest.param(folder, encoding, marks=[] if row == column else [pytest.mark.scale])
        for row, folder in enumerate(["functions/read", "functions", "lib"])
        for column, encoding in enumerate(["utf-8", "utf-8-sig", "utf-16"])
    ],
)
def test_requirements_are_resolved_for_the_target(project, monkeypatch, folder, encoding):
    monkeypatch.setenv("PIP_USER", "1")
    pins = f"# {project}\r\nWebOb==1.8.9\r\nclaimcheck-aws\r\n"  # the path defeats the cache
    write(project, {READ: f"import webob, cgi\n{HANDLER}", "lib/tax.py": ""})
    write(project, {f"{folder}/requirements.txt": pins.encode(encoding)})
    assert {"webob/__init__.py", "cgi.py"} <= names(bundle("functions/read", ["lib"], local=False))


def test_a_users_pin_wins_and_an_included_file_counts(project):
    write(project, {"requirements.txt": "the-apps-own-are-not-read", "pins.txt": ""})
    write(project, {"functions/read/requirements.txt": "-r ../../pins.txt\n".encode("utf-16")})
    ours = {name for name in names(bundle("functions/read", local=True)) if "/METADATA" in name}
    write(project, {"pins.txt": "jmespath==1.0.1"})
    built = bundle("functions/read", local=True)
    assert {name.split("-")[0] for name in ours - names(built)} == {"jmespath"}
    code = "import claimcheck.runtime.entry, jmespath; print(jmespath.__version__)"
    assert run(built, code) == "1.0.1"


def test_a_package_with_no_wheel_is_refused(project):
    write(project, {"functions/read/requirements.txt": "docopt==0.6.2"})
    said = refusal(local=False)
    assert "functions/read/requirements.txt from wheels" in said
    assert "docopt" in said


def test_packages_are_looked_for_only_in_the_index_of_pip_conf(project, monkeypatch):
    for name in [x for x in os.environ if x.startswith(("PIP_", "UV_")) and "INDEX" in x]:
        monkeypatch.delenv(name)
    (empty := project / "index").mkdir()
    settings = f"[install]\nindex-url = {empty.as_uri()}\n"
    write(project, {"pip.conf": settings, "functions/read/requirements.txt": f"six # {project}"})
    monkeypatch.setenv("PIP_CONFIG_FILE", str(project / "pip.conf"))
    assert "not found in the package registry" in " ".join(refusal().split())


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("\ndef broken(:", f"{READ}, line 2, does not parse"),
        ("return 1", "line 1, does not parse"),
        ("\nimport requests", "line 2, imports 'requests', which the function's bundle lacks."),
        ("import requests", "Add its package to functions/read/requirements.txt"),
        ("class A:\n import requests", "line 2, imports 'requests'"),
        ("from functions.shared.tax import RATE", "shared=['functions/shared']"),
        ("from functions import shared", "shared=['functions/shared']"),
        ("from ..shared import tax", "shared=['functions/shared']"),
        ("import settings", "shared=['settings.py']"),
        ("import helpers", "write `from functions.read.helpers import ...`"),
        ("from .helper import a", "Did you mean 'functions.read.helpers'?"),
        ("from . import helpers", "functions/read/helpers.py, line 3, imports 'yaml'"),
        ("from ... import a", "above its top package"),
        ("from claimcheck.cdk import ClaimCheck", "claimcheck.cdk does not run in Lambda"),
        ("from claimcheck import testing", "claimcheck.testing does not run in Lambda"),
    ],
)
def test_a_handler_that_cannot_be_imported_is_refused(project, source, said):
    others = ["functions/__init__.py", "functions/shared/tax.py", "settings.py"]
    write(project, dict.fromkeys(others, ""))
    write(project, {READ: f"{source}\n{HANDLER}", "functions/read/helpers.py": "\n\nimport yaml"})
    assert said in refusal()


def test_a_parents_init_is_followed_too(project):
    write(project, {"functions/__init__.py": "import yaml"})
    assert "functions/__init__.py, line 1, imports 'yaml'" in refusal()


@pytest.mark.parametrize("source", ["", "def main(handler): ...", "class A:\n handler = 1"])
def test_a_module_with_no_handler_is_refused(project, source):
    write(project, {READ: source})
    assert f"{READ} defines no `handler`" in refusal()


def test_what_would_import_is_accepted_and_never_run(project):
    source = """
import contextlib, os.path, six.moves.urllib, _awscrt
from typing import TYPE_CHECKING
from claimcheck import Claim, Reject, consumer
from .impl import handler
open("ran", "w").close()
try: import ujson
except ImportError: pass
with contextlib.suppress(ImportError): import orjson
if TYPE_CHECKING: import mypy_boto3_s3
def later(): import pandas
"""
    write(project, {READ: source.replace("\n", "\r\n").encode("utf-8-sig")})
    write(project / "functions/read", {"impl.py": HANDLER, "test_it.py": "import pytest"})
    built = bundle("functions/read", local=True)
    assert not (project / "ran").exists()
    assert run(built) == "handled"


def test_the_standard_library_is_the_targets(project):
    write(project, {READ: f"import compression.zstd\nimport cgi\n{HANDLER}"})
    assert "line 2, imports 'cgi'" in refusal(local=False)


def test_newer_syntax_is_judged_by_the_runtimes_python(project):
    if packages.target(False).interpreter is None:
        pytest.skip("needs python3.14")
    write(project, {READ: f"type Name = str\n{HANDLER}"})
    held = names(bundle("functions/read", local=False))
    assert "functions/read/__pycache__/handler.cpython-314.pyc" in held
    write(project, {READ: f"type Name = str\nimport yaml\n{HANDLER}"})
    assert "line 2, imports 'yaml'" in refusal(local=False)


def test_a_syntax_error_says_when_an_older_python_judged_it(project, monkeypatch):
    monkeypatch.setattr(packages, "_runtime_interpreter", lambda python: None)
    monkeypatch.setattr(bundles, "target", packages.target.__wrapped__)
    write(project, {READ: "def broken(:"})
    assert "there is no python3.14 on PATH" in refusal(local=False)


def test_processes_that_want_one_entry_build_it_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = (
        "import time; from claimcheck.bundling.packages import cached\n"
        "cached('a', 'a.zip', lambda draft: (print('built'), time.sleep(0.5), draft.touch()))"
    )
    with ThreadPoolExecutor() as pool:
        said = pool.map(subprocess.check_output, [[sys.executable, "-c", code]] * 3)
    assert b"".join(said).split() == [b"built"]


def test_a_full_cache_drops_only_entries_that_nothing_has_used_lately(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(packages, "KEPT_BYTES", 0)

    def use(name):
        return packages.cached("kind", f"{name}.zip", lambda draft: draft.write_text(name))

    used, unused = use("used"), use("unused")
    for path in (used, unused):
        os.utime(path, (0, time.time() - packages.IN_USE_SECONDS - 1))
    use("used")
    assert [path.exists() for path in (use("new"), used, unused)] == [True, True, False]
