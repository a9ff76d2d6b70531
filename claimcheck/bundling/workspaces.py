"""A user's uv projects, read without uv: workspaces, packages in folders, and uv's settings."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from claimcheck.bundling.project import is_scratch, read_text
from claimcheck.model.errors import SettingsError

OUR_NAME = "claimcheck-aws"
_INCLUDE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(.+?)\s*(?:\s#.*)?$", re.M)
# A line of a requirements file that may name a folder, as in `-e ./lib` or `lib @ file:///lib`.
_FOLDER = re.compile(
    r"^\s*(?:(?:-e|--editable)[\s=]*)?(?:[\w.-]+(?:\[.*?\])?\s*@\s*)?"
    r"(\.[^[;\n]*?|[^[;#\n]*?/[^[;\n]*?)(?:\[.*?\])?\s*(?:;.*|\s#.*)?$",
    re.M,
)
# The settings of uv whose values may be paths from the file that holds them.
_PLACES = {"cache-dir", "extra-index-url", "find-links", "index-url", "url"}


def read_toml(path: Path) -> dict[str, Any]:
    """Parses a TOML file. A missing file is an empty table."""
    try:
        return tomllib.loads(read_text(path)) if path.is_file() else {}
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} does not parse: {error}") from None


def project_in(folder: Path) -> dict[str, Any]:
    """The [project] table of the folder's pyproject.toml."""
    return dict(read_toml(folder / "pyproject.toml").get("project", {}))


def uv_table(path: Path) -> dict[str, Any]:
    """uv's part of a pyproject.toml, or all of a uv.toml."""
    settings = read_toml(path)
    return settings if path.name == "uv.toml" else dict(settings.get("tool", {}).get("uv", {}))


def dependencies_of(folder: Path, *, optional: bool = False) -> list[Requirement]:
    project = project_in(folder)
    extras = project.get("optional-dependencies", {}).values() if optional else ()
    found = []
    for line in (line for lines in (project.get("dependencies", ()), *extras) for line in lines):
        try:
            found.append(Requirement(line))
        except InvalidRequirement:
            continue  # uv mends some of these, and reports the rest
    return found


def included_by(path: Path) -> list[Path]:
    """The files that a requirements file names with -r or -c."""
    return [path.parent / name.strip("'\"") for name in _INCLUDE.findall(read_text(path))]


def workspace_of(folder: Path) -> Path:
    """The root of the workspace that has this folder as a member, or else the folder."""
    for top in (folder, *folder.parents):
        if (workspace := uv_table(top / "pyproject.toml").get("workspace")) is not None:
            return top if folder in _members(top, workspace) else folder
    return folder


def _members(top: Path, workspace: dict[str, Any]) -> list[Path]:
    patterns = (os.path.normpath(each) for each in workspace.get("members", ()))
    matched = (_normal(x) for each in patterns if each != "." for x in top.glob(each))
    excluded = [os.path.normpath(top / each) for each in workspace.get("exclude", ())]
    return [top, *(x for x in matched if not any(fnmatch(str(x), each) for each in excluded))]


def local_packages(files: Sequence[Path], root: Path) -> dict[Path, str]:
    """The name of each package that these files take from a folder, directly or through another."""
    found: dict[Path, str] = {}
    waiting, seen = list(files), set()
    while waiting:
        if (path := waiting.pop().resolve()) in seen or not path.is_file():
            continue
        seen.add(path)
        if path.name == "pyproject.toml":
            named = list(_sources_of(path.parent))
        else:
            waiting += included_by(path)
            folders = (_folder(each, root, root) for each in _FOLDER.findall(read_text(path)))
            named = [(x, _name_of(x)) for x in folders if os.path.isdir(x)]  # noqa: PTH112
        for folder, name in named:
            if folder.is_dir() and name and name != OUR_NAME:
                found[folder] = name
                waiting.append(folder / "pyproject.toml")
    return dict(sorted(found.items()))


def _sources_of(project: Path) -> Iterator[tuple[Path, str]]:
    top = workspace_of(project)
    # A member has the sources of its workspace, unless it gives its own.
    sources = {
        canonicalize_name(name): (start, source if isinstance(source, list) else [source])
        for start in (top, project)
        for name, source in uv_table(start / "pyproject.toml").get("sources", {}).items()
    }
    for requirement in dependencies_of(project, optional=True):
        name = canonicalize_name(requirement.name)
        if requirement.url and requirement.url.startswith("file:"):
            yield _folder(requirement.url, project, project), name
        start, choices = sources.get(name, (project, []))
        for source in choices:
            if "path" in source:
                yield _folder(source["path"], start, project), name
            elif source.get("workspace"):
                members = _members(top, uv_table(top / "pyproject.toml").get("workspace", {}))
                yield from ((each, name) for each in members if _name_of(each) == name)


def _name_of(folder: Path) -> str:
    poetry = read_toml(folder / "pyproject.toml").get("tool", {}).get("poetry", {})
    return canonicalize_name(project_in(folder).get("name") or poetry.get("name", ""))


def _folder(text: str, start: Path, project: Path) -> Path:
    text = os.path.expandvars(text.replace("${PROJECT_ROOT}", str(project)))
    if text.startswith("file:"):
        text = re.sub("^/+", "/", unquote(re.sub("^file:(//)?", "", text)))
    return _normal(start / text)


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))


def files_of(package: Path) -> Iterator[Path]:
    """What a wheel may be built from. What a build leaves behind is no part of that."""
    seen = set()
    for parent, folders, files in os.walk(package, followlinks=True):
        here = Path(parent)
        if here.resolve() in seen:  # a link back to a folder that it is in
            folders.clear()
            continue
        seen.add(here.resolve())
        built = ("build", "dist") if here == package else ()
        kept = (x for x in folders if x not in built and not x.endswith(".egg-info"))
        folders[:] = sorted(x for x in kept if not is_scratch(here / x))
        yield from (here / x for x in sorted(files) if x[-4:] != ".pyc" and (here / x).is_file())


def settings_for(project: Path) -> Path | None:
    """The file of settings that uv finds when it is started in this folder."""
    top = workspace_of(project)
    for folder in (top, *top.parents):
        if (folder / "uv.toml").is_file():
            return folder / "uv.toml"
        if "uv" in read_toml(folder / "pyproject.toml").get("tool", {}):
            return folder / "pyproject.toml"
    return None


def for_any_uv(project: Path, scratch: Path) -> Path:
    """A folder for uv's --project, with this project's settings less its `required-version`.

    That setting is about the user's own uv, and no flag makes ours pass over it alone: --no-config
    and --config-file would also drop the private indexes of the project or of the machine.
    """
    path = settings_for(project)
    if path is None or "required-version" not in (settings := uv_table(path)):
        return project
    left_out = ("required-version", "sources", "workspace")
    lines = ["[tool.uv]"] if path.name == "pyproject.toml" else []
    for key in (key for key in settings if key not in left_out):
        lines.append(f"{json.dumps(key)} = {_as_toml(key, settings[key], path.parent)}")
    (copy := scratch / "settings").mkdir(exist_ok=True)
    (copy / path.name).write_text("\n".join(lines), encoding="utf-8")
    return copy


def _as_toml(key: str, value: object, start: Path) -> str:
    """The value of a setting, with each relative path in it made absolute."""
    if isinstance(value, dict):
        pairs = (f"{json.dumps(name)} = {_as_toml(name, x, start)}" for name, x in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(_as_toml(key, each, start) for each in value)}]"
    if key in _PLACES and isinstance(value, str) and not re.match(r"\w{2,}:|\$", value):
        value = str(start / value)
    return json.dumps(value, ensure_ascii=False, default=str)
