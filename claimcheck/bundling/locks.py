"""The versions in a project's lock file, and whether the lock still fits the project."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from claimcheck.bundling.project import read_text
from claimcheck.bundling.workspaces import (
    OUR_NAME,
    dependencies_of,
    project_in,
    read_toml,
    workspace_of,
)
from claimcheck.model.errors import SettingsError

# Each kind of lock, with how to bring it up to date. In a folder with several, the first counts.
_UPDATES = {
    "uv.lock": "run `uv lock`",
    "poetry.lock": "run `poetry lock`",
    "pdm.lock": "run `pdm lock`",
    "pylock.toml": "write it again",
    "Pipfile.lock": "run `pipenv lock`",
}
_FOLDERS = ("editable", "directory", "virtual")  # how uv.lock names a package's folder


@dataclass(frozen=True)
class Lock:
    path: Path

    @property
    def is_uvs(self) -> bool:
        return self.path.name == "uv.lock"

    @property
    def update(self) -> str:
        return _UPDATES[self.path.name]

    @cached_property
    def _packages(self) -> list[dict[str, Any]]:
        if self.path.name != "Pipfile.lock":
            lock = read_toml(self.path)
            return list(lock.get("package") or lock.get("packages", ()))
        try:
            lock = json.loads(read_text(self.path))
        except ValueError as error:
            raise SettingsError(f"{self.path} does not parse: {error}") from None
        both = lock.get("develop", {}) | lock.get("default", {})
        return [{"name": k, "version": v.get("version", "").lstrip("=")} for k, v in both.items()]

    @cached_property
    def versions(self) -> dict[str, list[str]]:
        """The locked versions, by package. Different Pythons may have different versions."""
        found: dict[str, list[str]] = {}
        for package in self._packages:
            versions = found.setdefault(canonicalize_name(package["name"]), [])
            version = None if self._folder_of(package) else package.get("version")
            if version and version not in versions:  # PDM repeats a package for each extra
                versions.append(version)
        return found

    def pins(self, *, only_certain: bool = False) -> list[str]:
        """Returns the pins as requirement lines. `only_certain` keeps packages with one version."""
        kept = (x for x in self.versions.items() if len(x[1]) == 1 or not only_certain)
        return [f"{name}=={version}" for name, versions in kept for version in versions]

    def require_current(self, project: Path) -> None:
        """Refuses a lock that lacks what the project, or a local package of it, now asks for.

        `uv lock --check` would also refuse a lock that was made with another mirror of the index,
        and needs the network and the project's own Python.
        """
        entries = {folder: x for x in self._packages if (folder := self._folder_of(x))}
        if self.is_uvs and project_in(project) and project.resolve() not in entries:
            raise self._out_of_date(f"it lacks the project in {project}")
        by_name = {entry["name"]: folder for folder, entry in entries.items()}
        folders = [project.resolve()]
        for folder in folders:  # the list grows as local packages are found
            for wanted in dependencies_of(folder):
                if (name := canonicalize_name(wanted.name)) == OUR_NAME:
                    continue  # the running copy is bundled, whatever is locked
                if not self._holds(wanted, entries.get(folder, {})):
                    # Without its address, which may hold a credential.
                    extras = f"[{','.join(sorted(wanted.extras))}]" if wanted.extras else ""
                    asked = f"{wanted.name}{extras}{wanted.specifier}"
                    raise self._out_of_date(f"{folder / 'pyproject.toml'} asks for {asked}")
                if name in by_name and by_name[name] not in folders:
                    folders.append(by_name[name])

    def _holds(self, wanted: Requirement, entry: dict[str, Any]) -> bool:
        """Whether the lock satisfies a requirement.

        `entry` is uv's record of who asks, or empty.
        """
        name = canonicalize_name(wanted.name)
        versions = self.versions.get(name)
        fits = versions is not None and (
            not versions or any(wanted.specifier.contains(x, prereleases=True) for x in versions)
        )
        if "metadata" not in entry:
            return fits or wanted.marker is not None  # it may be for a platform that is not locked
        extras = set(map(canonicalize_name, wanted.extras))
        asked = [
            SpecifierSet(each.get("specifier", ""))
            for each in entry["metadata"].get("requires-dist", ())
            if each["name"] == name and extras <= set(each.get("extras", ()))
        ]
        # An override can lock a version outside the range that was asked for.
        return bool(asked) and (fits or wanted.specifier in asked)

    def _folder_of(self, package: dict[str, Any]) -> Path | None:
        source = package.get("source", {})
        places = (source[kind] for kind in _FOLDERS if kind in source)
        return next(((self.path.parent / place).resolve() for place in places), None)

    def _out_of_date(self, why: str) -> SettingsError:
        return SettingsError(
            f"{self.path} is out of date: {why}. So that the function gets the versions that you "
            f"test with, {self.update}."
        )


def lock_of(folder: Path) -> Lock | None:
    """The lock of the folder's workspace, or the one in the folder."""
    paths = (workspace_of(folder) / "uv.lock", *(folder / name for name in _UPDATES))
    return next((Lock(path) for path in paths if path.is_file()), None)
