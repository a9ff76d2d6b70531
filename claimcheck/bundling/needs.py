"""What a function needs installed: which of the user's files list it, and which locks pin it."""

import functools
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from claimcheck.bundling.locks import Lock, lock_of
from claimcheck.bundling.project import outline, shown
from claimcheck.bundling.workspaces import (
    OUR_NAME,
    dependencies_of,
    local_packages,
    project_in,
    read_toml,
)

# Powertools' extras, by the words in a module that show that it needs one.
_EXTRAS = {
    "tracer": rb"\bTracer\b|\.tracing\b",
    "parser": rb"utilities(\.| import .*)parser\b|enable_validation",
    "validation": rb"utilities(\.| import .*)validation\b",
    "datamasking": rb"\bdata_masking\b",
    "redis": rb"persistence\.(redis|cache)\b",
}
_UNREAD = """Pipfile Pipfile.lock poetry.lock pdm.lock pylock.toml pixi.toml environment.yml
    environment.yaml requirements.in setup.cfg setup.py"""
# The library's own bounds, as in its pyproject.toml. A user's pin must lie within them.
NEEDED = ("aws-lambda-powertools>=3.42,<4", "boto3[crt]>=1.43.106,<2")
# What an app's project lists for synthesis. aws-cdk-lib alone would fill most of a bundle.
_FOR_SYNTHESIS = re.compile(r"aws-cdk-.*|aws-solutions-constructs-.*|cdk-.*|constructs|jsii")


@dataclass(frozen=True)
class Needs:
    files: Sequence[Path] = ()  # the requirements.txt and pyproject.toml to install from
    locks: Mapping[Path, Lock] = field(default_factory=dict)  # by the project that each one binds
    around: Lock | None = None  # The nearest lock, whose versions hold unless `files` need others.
    local: Mapping[Path, str] = field(default_factory=dict)  # packages to build, by their folders
    excluded: Sequence[str] = ()  # packages that `files` list for synthesis
    extras: frozenset[str] = frozenset()  # of Powertools
    listed_in: Path | None = None  # the project that lists the code's packages, if one does
    # The requirements.txt that would spare the function the app's dependencies.
    instead: Path | None = None


def needs_of(
    folders: Sequence[Path],
    root: Path,
    code: Mapping[str, bytes],
    interpreter: str | None,
    *,
    layered: bool = False,
    tracing: bool = False,
) -> Needs:
    """Works out what a function needs installed.

    `folders` are the code's and then the shared ones, and `code` is their files by bundled name.
    """
    parent = folders[0].parent
    own = [folders[0]] if root.is_relative_to(parent) else [parent, folders[0]]
    read = list(dict.fromkeys([*own, *folders[1:]]))
    files = [x / "requirements.txt" for x in read if (x / "requirements.txt").is_file()]
    projects = [folder for folder in read if project_in(folder)]

    extras = frozenset({*_extras(code), *(["tracer"] if tracing else [])})
    instead = None
    above = list(_up_from(folders[0]))
    nearest = next((folder for folder in above if project_in(folder)), None)
    has_file = any(path.parent in own for path in files)
    if not has_file and not any(folder in own for folder in projects):
        if nearest and not root.is_relative_to(nearest):
            projects.append(nearest)  # as in services/read, for services/read/src/read
        elif nearest and not layered and _imported(code, interpreter) - _given(extras, nearest):
            # The app's project also serves its other functions and its stacks, so a function that
            # imports no package, or has layers for them, is not made to carry all of it.
            projects.append(nearest)
            instead = folders[0] / "requirements.txt"
    files += (folder / "pyproject.toml" for folder in projects if dependencies_of(folder))

    locks = {folder: lock for folder in projects if (lock := lock_of(folder))}
    locked = next(((x, lock) for x in above if (lock := lock_of(x))), None)
    for folder, lock in (*locks.items(), *filter(None, [locked])):
        lock.require_current(folder)
    _name_unread(list(dict.fromkeys([*read, *projects])), files, root)
    listed = (
        x.name for each in projects if root.is_relative_to(each) for x in dependencies_of(each)
    )
    excluded = sorted(filter(_FOR_SYNTHESIS.fullmatch, map(canonicalize_name, listed)))
    around = locked[1] if locked else None
    listed_in = None
    if nearest and nearest in projects and not has_file and not _is_dynamic(nearest):
        listed_in = nearest / "pyproject.toml"
    local = local_packages(files, root)
    return Needs(files, locks, around, local, excluded, extras, listed_in, instead)


def _up_from(code: Path) -> Iterator[Path]:
    """The code's folder and those above it, as far as the top of its repository."""
    for folder in (code, *code.parents):
        if canonicalize_name(project_in(folder).get("name", "")) == OUR_NAME:
            return  # a clone of this library, whose dependencies are those of the command
        yield folder
        if (folder / ".git").exists():
            return


def _imported(code: Mapping[str, bytes], interpreter: str | None) -> set[str]:
    """The top modules that the code imports from packages."""
    own = (name.partition("/")[0].removesuffix(".py") for name in code)
    known = {*sys.stdlib_module_names, *own, ""}  # "" is a relative import
    imports = (each for x in _modules(code) for each in outline(x, interpreter).imports)
    return {each.module.partition(".")[0] for each in imports} - known


def _given(extras: Collection[str], project: Path) -> set[str]:
    """The top modules that a bundle with these extras of Powertools has, without the project."""
    added = {canonicalize_name(x.name) for x in _required_by("aws-lambda-powertools", extras)}
    # As with `pydantic[email]`, the project may want more of a package than the extra brings.
    added -= {canonicalize_name(x.name) for x in dependencies_of(project) if x.extras}
    # These need not be installed here, but each is imported by its package's name.
    return {*in_every_bundle(), *(name.replace("-", "_") for name in added)}


@functools.cache
def in_every_bundle() -> frozenset[str]:
    """The top modules of `NEEDED` and of all that it requires, which the library has here too."""
    waiting, seen, modules = list(map(Requirement, NEEDED)), set(), {"claimcheck"}
    while waiting:
        if (wanted := waiting.pop()) not in seen:
            seen.add(wanted)
            waiting += _required_by(wanted.name, wanted.extras)
            paths = (x for x in metadata.files(wanted.name) or () if x.suffix == ".py")
            modules |= {path.parts[0].removesuffix(".py") for path in paths}
    return frozenset(filter(str.isidentifier, modules))


def _required_by(package: str, extras: Collection[str]) -> Iterator[Requirement]:
    for each in map(Requirement, metadata.requires(package) or ()):
        if not each.marker or any(each.marker.evaluate({"extra": x}) for x in ("", *extras)):
            yield each


def _extras(code: Mapping[str, bytes]) -> set[str]:
    users = [source for source in _modules(code) if b"aws_lambda_powertools" in source]
    return {name for name, words in _EXTRAS.items() if any(re.search(words, x) for x in users)}


def _modules(code: Mapping[str, bytes]) -> Iterable[bytes]:
    return (content for name, content in code.items() if name.endswith(".py"))


def _is_dynamic(project: Path) -> bool:
    return "dependencies" in project_in(project).get("dynamic", ())


def _name_unread(folders: Sequence[Path], files: Collection[Path], root: Path) -> None:
    """Names the other files that list packages, unless the folder also has one that is read."""
    for folder in (x for x in folders if x not in {path.parent for path in files}):
        unread = [folder / name for name in _UNREAD.split() if (folder / name).is_file()]
        if _is_dynamic(folder) or "poetry" in read_toml(folder / "pyproject.toml").get("tool", {}):
            unread.append(folder / "pyproject.toml")
        for path in unread:
            print(
                f"The packages in {shown(path, root)} are not read. List them in a "
                "requirements.txt beside it, or under [project] dependencies in pyproject.toml.",
                file=sys.stderr,
            )
