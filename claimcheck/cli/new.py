"""Commands that write an app: new and init."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from claimcheck.cli.output import say
from claimcheck.local.environment import (
    CDK_CLI_VERSION,
)
from claimcheck.model.errors import ClaimCheckError, UsageError
from claimcheck.model.text import shell_word

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the app.")]
NewName = Annotated[
    str | None, typer.Option("--name", help="The app's name. Default: the folder's.")
]


def new(
    folder: Folder,
    name: NewName = None,
    types: Annotated[
        str | None, typer.Option(metavar="A,B", help="Claim types, if each upload is to have one.")
    ] = None,
) -> None:
    """Write a small app with one consumer and its test. It overwrites nothing."""
    chosen = _app_name(folder, name)
    _write(folder, _new_files(chosen, [] if types is None else types.split(",")))
    _say_next(chosen, folder, "pytest")


def init(folder: Folder, name: NewName = None) -> None:
    """Write a copy of the worked example, to build on. It overwrites nothing."""
    _say_next(write_app(folder, name), folder)


def _say_next(name: str, folder: Path, *more: str) -> None:
    say(f"Wrote the app {name!r}. Next:")
    for command in (f"cd {shell_word(str(folder))}", "pip install -r requirements.txt", *more):
        say(f"  {command}")
    say("  claimcheck local up")
    say("Or, with AWS credentials, in place of `local up`:")
    say("  npm install && npx cdk bootstrap && npx cdk deploy --all")


_TEMPLATES = Path(__file__).with_name("new_app")
_PARTS = ("app.py", "cdk.json", "package.json", "requirements.txt", "stacks", "functions")
_IGNORED = b".venv/\n.claimcheck/\ncdk.out/\nnode_modules/\n__pycache__/\n"


def packaged_app() -> Path:
    """Returns the worked example's folder: inside the wheel, or the root of a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "_app" if (package / "_app").is_dir() else package.parent


def write_app(folder: Path, name: str | None) -> str:
    """Copies the worked example, and returns its name."""
    chosen = _app_name(folder, name)
    _write(folder, _example_files(chosen))
    return chosen


def _new_files(name: str, types: list[str]) -> dict[str, bytes]:
    """The templates of a small app, filled in."""
    types = list(dict.fromkeys(each.strip().lower() for each in types))
    for each in types:
        if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", each):
            raise UsageError(
                f"{each!r} cannot be a type: give --types as words with commas between them, "
                "each of up to 64 letters, digits and _.-, first a letter or a digit"
            )
    values = {
        "name": name,
        "types_setting": f", types={json.dumps(types)}" if types else "",
        "type_flag": f" --type {types[0]}" if types else "",
        "type_argument": f', "{types[0]}"' if types else "",
        "package": _this_package("[local]"),
        "cdk_version": CDK_CLI_VERSION,
    }
    files = {}
    for path in sorted(_TEMPLATES.rglob("*.template")):
        text = Template(path.read_text("utf-8")).substitute(values)
        files[path.relative_to(_TEMPLATES).with_suffix("").as_posix()] = text.encode()
    return files


def _app_name(folder: Path, name: str | None) -> str:
    chosen = name or "-".join(re.findall(r"[a-z0-9]+", folder.resolve().name.lower()))
    if not re.fullmatch(r"(?=.{1,32}$)[a-z][a-z0-9]*(-[a-z0-9]+)*", chosen):
        raise UsageError(
            f"{chosen!r} cannot name the stacks: give --name, in up to 32 lower-case letters, "
            "digits and hyphens, first a letter"
        )
    return chosen


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """Writes the files into the folder, or writes nothing if any of them exists."""
    for relative in files:
        path = folder / relative
        if path.exists() or path.is_symlink():
            raise ClaimCheckError(f"{path} exists, so nothing was written")
        if blocked := [each for each in path.parents if each.exists() and not each.is_dir()]:
            raise ClaimCheckError(f"{blocked[0]} is not a folder, so nothing was written")
    if not (folder / ".gitignore").exists():
        files[".gitignore"] = _IGNORED
    for relative, content in files.items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        with (folder / relative).open("xb") as file:
            file.write(content)


def _example_files(name: str) -> dict[str, bytes]:
    app = packaged_app()
    paths = [path for part in _PARTS for path in (app / part, *(app / part).rglob("*"))]
    files = {
        path.relative_to(app).as_posix(): path.read_bytes()
        for path in paths
        if path.is_file() and "__pycache__" not in path.parts
    }
    settings = json.loads(files["cdk.json"])
    settings["context"]["name"] = name
    files["cdk.json"] = json.dumps(settings, indent=2).encode() + b"\n"
    files["requirements.txt"] = files["requirements.txt"].replace(b"-e .", _this_package().encode())
    return files


def _this_package(extras: str = "") -> str:
    """Returns a requirement for this copy of the package, by its origin, since no index has it."""
    installed = distribution("claimcheck-aws")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
        # The pip in Python 3.11 refuses `name @ git+file:///...` for its empty host.
        if extras:
            url = url.replace("+file:///", "+file://localhost/")
        return f"claimcheck-aws{extras} @ {url}" if extras else url
    if origin:
        return f"claimcheck-aws{extras} @ {origin['url']}"
    return f"claimcheck-aws{extras}=={installed.version}"
