"""Checking, at synthesis, that a bundle's handler can be imported from what the bundle holds."""

import difflib
import functools
import keyword
import os
import sys
from collections.abc import Mapping
from importlib.util import resolve_name
from pathlib import Path
from typing import NoReturn

from claimcheck.bundling.packages import Target, sizes
from claimcheck.bundling.project import (
    Import,
    Outline,
    outline,
    shown,
)
from claimcheck.bundling.sources import NOT_FOR_FUNCTIONS, Sources
from claimcheck.model.errors import SettingsError

Modules = dict[str, str | None]  # each one's file, or None for a folder with no __init__.py


def _account_for(sources: Sources) -> None:
    if names := [shown(path, sources.root) for path in sources.secrets]:
        raise SettingsError(
            f"{names} may hold secrets, which anyone who can read the function's code would see. "
            "Move each out of the folder, or name it in shared=[...] to ship it on purpose."
        )
    if names := [shown(path, sources.root) for path in sources.left_out]:
        print(
            f"Left out of the bundle of {sources.module}: {names}. Name one in shared=[...] to "
            "ship it, unless it holds an installer's login.",
            file=sys.stderr,
        )


def require_importable(
    sources: Sources, code: Mapping[str, bytes], packages: Path, goal: Target, layered: bool = False
) -> None:
    """Refuses a handler that cannot be imported from its bundle.

    `code` is the user's files and the library's, and `packages` the zip of the rest.

    Also refuses secrets, and says what was left out, which an import might miss.
    """
    _account_for(sources)
    importer = _Importer(sources, code, _installed(packages), goal, layered)
    parts = sources.module.split(".")
    for depth in range(1, len(parts) + 1):
        importer.follow(".".join(parts[:depth]))
    file = f"{'/'.join(parts)}.py"
    where = shown(sources.files[file], sources.root)
    if parts[0] in goal.standard_library and f"{parts[0]}/__init__.py" not in code:
        raise SettingsError(f"{where}: {parts[0]!r} is a standard module. Rename the folder.")
    if not outline(code[file], goal.interpreter).may_define("handler"):
        raise SettingsError(
            f"{where} defines no `handler`. Give that name to the function under @consumer."
        )


class _Importer:
    def __init__(
        self,
        sources: Sources,
        code: Mapping[str, bytes],
        installed: Modules,
        goal: Target,
        layered: bool,
    ) -> None:
        self._layered = layered
        self._sources, self._code, self._installed, self._goal = sources, code, installed, goal
        self._own = _modules(code)
        self._followed: set[str] = set()

    def follow(self, module: str) -> None:
        file = self._own.get(module)
        if file not in self._sources.files or file in self._followed or not file.endswith(".py"):
            return
        self._followed.add(file)
        found = self._outline(file)
        if found.error:
            self._refuse(file, found.error_line, f"does not parse: {found.error}.{self._parser()}")
        for each in found.imports:
            if each.always:
                self._import(file, each)

    def _import(self, file: str, statement: Import) -> None:
        try:
            module = resolve_name(statement.module, _package(file))
        except ImportError:
            problem = f"imports {statement.module!r}, which is above its top package."
            self._refuse(file, statement.line, f"{problem} Import it by its full name.")
        parts = module.split(".")
        if parts[0] in self._goal.standard_library and not self._own.get(parts[0]):
            return
        ours = parts[0] in self._own or f"{_package(file)}.{parts[0]}" in self._own
        if self._layered and not ours:
            return  # synthesis cannot see into a layer
        for name in (".".join(parts[:depth]) for depth in range(1, len(parts) + 1)):
            if self._installed.get(name) and not self._own.get(name):
                return  # a package may make up its submodules as it runs, as six does
            if name not in self._own and name not in self._installed:
                self._lacks(file, statement, module)
            self.follow(name)
        source = self._own.get(module)
        for name in statement.names:
            inner = f"{module}.{name}"
            if inner in self._own or inner in self._installed:
                self.follow(inner)
            elif name != "*" and not (source and self._may_define(source, name)):
                self._lacks(file, statement, inner)

    def _may_define(self, file: str, name: str) -> bool:
        # Only a package's names are judged, since only there may one be a missing module.
        if not file.endswith("/__init__.py") or name.startswith("__"):
            return True
        part_left_out = file == "claimcheck/__init__.py" and name in NOT_FOR_FUNCTIONS
        return not part_left_out and self._outline(file).may_define(name)

    def _lacks(self, file: str, statement: Import, module: str) -> NoReturn:
        problem = f"imports {module!r}, which the function's bundle lacks."
        self._refuse(file, statement.line, f"{problem} {self._way_out(file, module)}")

    def _way_out(self, file: str, module: str) -> str:
        top, *rest = module.split(".")
        if top == "claimcheck" and rest and rest[0] in NOT_FOR_FUNCTIONS:
            return f"claimcheck.{rest[0]} does not run in Lambda: move the import out of here."
        if f"{_package(file)}.{top}" in self._own and top not in self._own:
            name = f"{_package(file)}.{module}"
            if not all(p.isidentifier() and not keyword.iskeyword(p) for p in name.split(".")):
                name = f".{module}"
            return f"It lies beside this file, so write `from {name} import ...`."
        if place := self._on_disk(file, module):
            return f"Add it with shared=[{place!r}]."
        if top in self._own:
            close = difflib.get_close_matches(module, self._own, n=1, cutoff=0.8)
            return f"Did you mean {close[0]!r}?" if close else "No such module or name exists."
        if elsewhere := [n for n in _modules(self._sources.files) if n.endswith(f".{module}")]:
            return f"Did you mean {elsewhere[0]!r}? If not, add it to requirements.txt."
        requirements = shown(self._sources.folders[0] / "requirements.txt", self._sources.root)
        if self._sources.listed_in:
            requirements = shown(self._sources.listed_in, self._sources.root)
        if top in sys.stdlib_module_names:
            gone = f"It is not in the standard library of Lambda's Python {self._goal.python}."
            return f"{gone} Add a package that provides it to {requirements}."
        return f"Add its package to {requirements}, or its folder to shared=[...]."

    def _on_disk(self, file: str, module: str) -> str | None:
        """The outermost folder or file of the module's path that exists and is not bundled."""
        parts, root = module.split("."), self._sources.root
        known = (".".join(parts[: depth + 1]) in self._own for depth in range(len(parts)))
        missing = Path(*parts[: sum(known) + 1])
        for top in (self._sources.files[file].parents[file.count("/")], root, root / "src"):
            for path in (top / missing, top / f"{missing}.py"):
                if path.is_file() if path.suffix else path.is_dir():
                    return Path(os.path.relpath(path, root)).as_posix()
        return None

    def _parser(self) -> str:
        if self._goal.interpreter:
            return ""
        python = f"python{self._goal.python}"
        return (
            f" Python {sys.version_info.major}.{sys.version_info.minor} read it, as there is no "
            f"{python} on PATH. If the syntax is newer than that, install {python}."
        )

    def _outline(self, file: str) -> Outline:
        return outline(self._code[file], self._goal.interpreter)

    def _refuse(self, file: str, line: int, problem: str) -> NoReturn:
        where = shown(self._sources.files[file], self._sources.root)
        raise SettingsError(f"{where}, line {line}, {problem}")


@functools.lru_cache(maxsize=16)
def _installed(packages: Path) -> Modules:
    return _modules(sizes(packages))


def _modules(files: Mapping[str, object]) -> Modules:
    modules: Modules = {}
    for file in files:
        *folders, name = file.split("/")
        for depth in range(1, len(folders) + 1):
            modules.setdefault(".".join(folders[:depth]), None)
        stem = name.partition(".")[0]
        if name == f"{stem}.py" or name.endswith((".so", ".pyd")):
            if stem == "__init__":
                modules[".".join(folders)] = file
            elif not modules.get(module := ".".join([*folders, stem])):
                modules[module] = file
    return modules


def _package(file: str) -> str:
    return ".".join(file.split("/")[:-1])
