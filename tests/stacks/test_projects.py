"""Bundles of projects as uv and its like lay them out: locks, workspaces and local packages."""

import sys
from pathlib import Path

import pytest

from claimcheck.bundling import packages
from claimcheck.bundling.bundles import bundle, library_bundle
from claimcheck.bundling.needs import in_every_bundle, needs_of
from claimcheck.bundling.workspaces import local_packages
from tests.stacks.test_bundles import READ, project, refusal  # noqa: F401
from tests.support.projects import HANDLER, lock, names, run, uv, wheel, write

pytestmark = pytest.mark.usefixtures("project")
RATE = "import madeuprates\ndef handler(*_): return madeuprates.RATE"
TAX = "import common\ndef handler(*_): return common.TAX"
PARSER = b"import pydantic, aws_lambda_powertools.utilities.parser"
WHEELS = '[tool.uv]\nfind-links = ["wheels"]\n'


def given(files):
    write(Path.cwd(), files)


def declares(*dependencies, name="app"):
    return f'[project]\nname = "{name}"\nversion = "1"\ndependencies = {list(dependencies)}\n'


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def append(path, text):
    Path(path).write_text(f"{Path(path).read_text()}\n{text}")


def init(*arguments):
    uv("init", *arguments, "--vcs=none", f"--python={sys.executable}")


def lock_then_release(folder="."):
    """Locks madeuprates 1, and then publishes madeuprates 2."""
    wheel("wheels", "RATE=1")
    lock(folder)
    wheel("wheels", "RATE=2", version="2")


def handled(code):
    return run(bundle(code, local=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "code"),
    [
        ("--package", "src/app/read"),
        pytest.param("--no-package", "functions/read", marks=pytest.mark.scale),
    ],
)
def test_the_apps_project_gives_its_dependencies_at_their_locked_versions(kind, code):
    init(kind)
    edit("pyproject.toml", "dependencies = []", 'dependencies = ["madeuprates"]')
    append("pyproject.toml", WHEELS)
    given({f"{code}/handler.py": RATE})
    lock_then_release()
    assert handled(code) == "1"


@pytest.mark.slow
def test_a_functions_own_list_gets_the_locked_versions_unless_it_pins_others(capsys):
    given({"pyproject.toml": declares("madeuprates") + WHEELS, "src/read/handler.py": RATE})
    given({"src/read/requirements.txt": "madeuprates"})
    lock_then_release()
    assert handled("src/read") == "1"
    assert "the function gets" not in capsys.readouterr().err
    given({"src/read/requirements.txt": "madeuprates==2"})
    for _ in ("installed", "cached"):
        assert handled("src/read") == "2"
        assert "uv.lock has madeuprates 1, but the function gets 2" in capsys.readouterr().err


@pytest.mark.slow
def test_the_lock_also_decides_the_packages_of_every_bundle():
    given({"pylock.toml": '[[packages]]\nname = "jmespath"\nversion = "1.0.1"'})
    assert "jmespath-1.0.1.dist-info/METADATA" in names(bundle("functions/read", local=True))


@pytest.mark.slow
def test_what_the_apps_project_lists_for_synthesis_is_left_out():
    listed = ("madeuprates==1", "aws_cdk_lib", "constructs", "cdk-nag", "claimcheck-aws[cdk]")
    given({"pyproject.toml": declares(*listed) + WHEELS, READ: RATE})
    wheel("wheels", "RATE=1")
    tops = {name.split("/")[0] for name in names(bundle("functions/read", local=True))}
    assert tops & {"madeuprates.py", "aws_cdk", "constructs", "cdk_nag", "jsii", "uv"} == {
        "madeuprates.py"
    }


@pytest.mark.parametrize(
    ("source", "own", "layered", "expected"),
    [
        (b"import madeuprates", {}, False, ["pyproject.toml"]),
        (b"def later(): import madeuprates", {}, False, ["pyproject.toml"]),
        (b"import boto3, json, functions.read\nfrom . import a", {}, False, []),
        (b"import urllib3, six\nfrom dateutil import parser", {}, False, []),
        (PARSER, {}, False, []),
        (PARSER, {"pyproject.toml": declares("pydantic[email]")}, False, ["pyproject.toml"]),
        (b"import pydantic", {}, False, ["pyproject.toml"]),
        (b"import madeuprates", {}, True, []),
        (
            b"import madeuprates",
            {"functions/requirements.txt": ""},
            False,
            ["functions/requirements.txt"],
        ),
        (b"import madeuprates", {"functions/read/pyproject.toml": declares()}, False, []),
    ],
)
def test_only_a_function_that_needs_them_carries_the_apps_dependencies(
    source, own, layered, expected
):
    given({"pyproject.toml": declares("madeuprates"), **own})
    root = Path.cwd()
    needs = needs_of([root / "functions/read"], root, {READ: source}, None, layered=layered)
    assert needs.files == [root / name for name in expected]


def test_the_modules_of_every_bundle_are_those_of_a_real_one():
    held = names(library_bundle("claimcheck.functions.sweep", local=True))
    tops = {name.split("/")[0].removesuffix(".py") for name in held if name.endswith(".py")}
    assert in_every_bundle() == tops - {"bin"}


def test_a_function_that_cannot_have_the_apps_dependencies_is_told_to_list_its_own():
    given({"pyproject.toml": declares("madeuprates") + "[tool.uv]\nno-index = true", READ: RATE})
    assert "List only those that it needs in functions/read/requirements.txt" in refusal()


def test_a_missing_package_is_to_be_added_where_the_others_are_listed():
    given({"pyproject.toml": declares(), READ: RATE})
    assert "Add its package to pyproject.toml" in refusal()


@pytest.mark.slow
def test_a_project_above_the_apps_folder_counts(monkeypatch):
    Path("cdk.json").unlink()
    given({"infra/cdk.json": "{}", "pyproject.toml": declares("madeuprates") + WHEELS})
    given({"src/read/handler.py": RATE})
    lock_then_release()
    monkeypatch.chdir("infra")
    assert handled("../src/read") == "1"


@pytest.mark.parametrize("own", [{}, {"functions/read/requirements.txt": "madeuprates"}])
@pytest.mark.parametrize(
    "asked", ["madeuprates>=2", "madeuprates[fast]", "other", "other; os_name=='posix'"]
)
def test_a_lock_that_is_out_of_date_is_refused(own, asked):
    given({"pyproject.toml": declares("madeuprates") + WHEELS, READ: RATE, **own})
    lock_then_release()
    given({"pyproject.toml": declares("madeuprates", asked) + WHEELS})
    said = refusal()
    assert "uv.lock is out of date" in said
    assert f"asks for {asked.split(';')[0]}. " in said
    assert "run `uv lock`" in said


def test_a_version_that_an_override_locked_is_not_out_of_date():
    override = 'override-dependencies = ["madeuprates==1"]'
    given({"pyproject.toml": declares("MadeUpRates >= 2.0, < 3") + WHEELS + override})
    lock_then_release()
    needs = needs_of([Path.cwd() / "functions/read"], Path.cwd(), {}, None)
    assert needs.around.versions["madeuprates"] == ["1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("poetry.lock", '[[package]]\nname = "madeuprates"\nversion = "1"'),
        (
            "pdm.lock",
            '[[package]]\nname = "madeuprates"\nversion = "1"\n' * 2,
        ),  # once for each extra
        ("pylock.toml", 'lock-version = "1.0"\n[[packages]]\nname = "madeuprates"\nversion = "1"'),
        ("Pipfile.lock", '{"default": {"madeuprates": {"version": "==1"}}}'),
    ],
)
def test_other_tools_locks_hold_too(name, text):
    given({"pyproject.toml": declares("madeuprates") + WHEELS, name: text, READ: RATE})
    for version in "12":
        wheel("wheels", f"RATE={version}", version)
    assert handled("functions/read") == "1"
    given({"pyproject.toml": declares("madeuprates>1") + WHEELS})
    assert f"{name} is out of date" in refusal()


def test_a_project_whose_dependencies_cannot_be_read_is_named(capsys):
    given({"pyproject.toml": '[project]\nname = "app"\ndynamic = ["dependencies"]', READ: RATE})
    assert "Add its package to functions/read/requirements.txt" in refusal()
    assert "The packages in pyproject.toml are not read" in capsys.readouterr().err


def workspace(kind="--package"):
    """The function `read` depends on the member `common`, which depends on madeuprates."""
    init("--bare")
    init("--lib", "packages/common")
    init(kind, "services/read")
    append("pyproject.toml", WHEELS)
    edit("packages/common/pyproject.toml", "dependencies = []", 'dependencies = ["madeuprates"]')
    edit("services/read/pyproject.toml", "dependencies = []", 'dependencies = ["common"]')
    append("services/read/pyproject.toml", "[tool.uv.sources]\ncommon = { workspace = true }")
    given(
        {"packages/common/src/common/__init__.py": "from madeuprates import RATE\nTAX = RATE * 10"}
    )
    lock_then_release()


@pytest.mark.slow
def test_a_member_of_the_workspace_is_bundled_and_its_edits_follow():
    workspace("--no-package")
    given({"services/read/handler.py": TAX})
    first = bundle("services/read", local=True)
    assert run(first) == "10"
    assert not [name for name in names(first) if name.endswith((".pth", "direct_url.json"))]
    given({"packages/common/tests/test_it.py": ""})
    assert bundle("services/read", local=True).path == first.path
    edit("packages/common/src/common/__init__.py", "10", "20")
    assert handled("services/read") == "20"


@pytest.mark.slow
def test_a_packaged_member_is_imported_by_its_own_name_and_bundles_for_lambda():
    workspace()
    code = "services/read/src/read"
    given({f"{code}/handler.py": "from read.work import handler", f"{code}/work.py": TAX})
    built = bundle(code, local=False)
    assert (built.handler, run(built)) == ("read.handler.handler", "10")


def test_a_change_to_the_workspace_that_is_not_locked_is_refused():
    workspace("--no-package")
    given({"services/read/handler.py": TAX})
    edit("packages/common/pyproject.toml", '"madeuprates"', '"madeuprates>=2"')
    assert "common/pyproject.toml asks for madeuprates>=2" in refusal("services/read")
    init("--no-package", "services/new")
    given({"services/new/handler.py": HANDLER})
    assert "out of date: it lacks the project in" in refusal("services/new")


@pytest.mark.slow
def test_a_members_wheel_is_held_to_the_rules_for_a_code_folder(capsys):
    workspace("--no-package")
    package = Path("packages/common/src/common")
    unwanted = [".aws/credentials", ".env", ".hidden.py", ".netrc", ".pypirc", ".x,y", "pip.conf"]
    write(package, {**dict.fromkeys(unwanted, "KEY = 1"), "table.json": "{}"})
    given({"services/read/handler.py": TAX, "packages/common/prod.env": "is in no wheel"})
    for _ in ("installed", "cached"):
        built = bundle("services/read", local=True)
        assert str([f"common/{name}" for name in unwanted]) in capsys.readouterr().err
    shipped = {x for x in names(built) if x.startswith("common/") and "/__init__." not in x}
    assert (shipped, run(built)) == ({"common/py.typed", "common/table.json"}, "10")
    assert ".netrc" not in run(built, "print(open('common-0.1.0.dist-info/RECORD').read())")
    assert "common/.env" in names(bundle("services/read", [package / ".env"], local=True))
    write(package, {"credentials.json": "{}"})
    assert "['common/credentials.json'] may hold secrets" in refusal("services/read")


SETUPTOOLS = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'


@pytest.mark.slow
def test_a_build_packs_nothing_stale_and_leaves_nothing_behind():
    given({"functions/read/requirements.txt": "./common\n-e ./flat\n./other", READ: TAX})
    common = {
        "pyproject.toml": declares(name="common") + SETUPTOOLS,
        "MANIFEST.in": "include src/common/*.json",
        "src/common/__init__.py": "TAX = 1",
        "src/common/table.json": "{}",
        "build/lib/common/deleted.py": "",
        "build/lib/common/credentials.json": "{}",
    }
    flat = {  # with no [build-system], and metadata that only a build can tell
        "pyproject.toml": '[project]\nname = "flat"\ndynamic = ["version"]\n'
        "[tool.setuptools.packages.find]",
        "flat/__init__.py": "",
        "build/lib/flat/deleted.py": "",
    }
    write(Path("common"), common)
    write(Path("flat"), flat)
    pdm = '[build-system]\nrequires = ["pdm-backend"]\nbuild-backend = "pdm.backend"'
    given({"other/pyproject.toml": declares(name="other") + pdm, "other/other/__init__.py": ""})
    before = set(Path.cwd().rglob("*"))
    built = bundle("functions/read", local=True)
    assert set(Path.cwd().rglob("*")) == before
    shipped = {x for x in names(built) if x.startswith(("common/", "flat/", "build/"))}
    expected = {"common/__init__.py", "common/table.json", "flat/__init__.py"}
    assert {name for name in shipped if "/__pycache__/__init__." not in name} == expected


SOURCE = declares("common") + "[tool.uv.sources]\ncommon = "
PATH_DEPENDENCIES = [
    ("pyproject.toml", SOURCE + '{ path = "../../my lib" }'),
    ("requirements.txt", "-e ./my lib  # ours"),
    ("pyproject.toml", SOURCE + '[{ path = "../../my lib", editable = true }]'),
    ("pyproject.toml", declares("common @ file://{root}/my%20lib")),
    ("requirements.txt", "common[fast] @ file://${PROJECT_ROOT}/my%20lib ; os_name == 'posix'"),
    ("requirements.txt", "./my lib"),
]


@pytest.mark.parametrize(
    ("name", "text"),
    # Each case installs twice, so `make test` tries one of each file.
    [
        pytest.param(*each, marks=pytest.mark.slow if number < 2 else pytest.mark.scale)
        for number, each in enumerate(PATH_DEPENDENCIES)
    ],
)
def test_a_path_dependency_is_bundled_and_its_edits_follow(name, text):
    init("--lib", "--name=common", "my lib")
    text = text.replace("{root}", str(Path.cwd()))
    given({f"functions/read/{name}": text, READ: TAX})
    for tax in "12":
        given({"my lib/src/common/__init__.py": f"TAX = {tax}"})
        assert handled("functions/read") == tax


def test_a_local_package_brings_its_own_local_packages():
    sources = '[tool.uv.sources]\nb = { workspace = true }\n[tool.uv.workspace]\nmembers = ["p/*"]'
    given({"pyproject.toml": sources, "r.txt": "--find-links ./p\n-r more.txt", "more.txt": "p/a"})
    for name, needed in (("a", ["B"]), ("b", ["a"]), ("c", [])):
        given({f"p/{name}/pyproject.toml": declares(*needed, name=name)})
    root = Path.cwd()
    assert local_packages([root / "r.txt"], root) == {root / "p/a": "a", root / "p/b": "b"}


@pytest.mark.slow
def test_an_export_that_installs_the_functions_own_project_bundles():
    init("--package")
    given({"src/app/handler.py": HANDLER, "src/app/requirements.txt": "-e ."})
    assert handled("src/app") == "handled"


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["pyproject.toml", "uv.toml"])
def test_a_required_version_of_uv_stops_nothing_and_the_other_settings_hold(settings):
    workspace("--no-package")
    given({"services/read/handler.py": TAX})
    if settings == "uv.toml":
        edit("pyproject.toml", WHEELS, "")
        given({"uv.toml": 'find-links = ["wheels"]'})
    append(settings, 'required-version = "==0.4.0"')
    assert handled("services/read") == "10"


def test_a_required_version_of_uv_does_not_hide_the_runtimes_python(monkeypatch):
    given({"uv.toml": 'required-version = "==0.4.0"'})
    monkeypatch.setenv("PATH", str(Path(sys.executable).resolve().parent))
    monkeypatch.setattr(packages.sysconfig, "get_python_version", lambda: "another")
    assert packages._runtime_interpreter(f"3.{sys.version_info.minor}")
