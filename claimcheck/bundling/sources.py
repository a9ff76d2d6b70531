"""Which files go into a bundle, the user's and the library's, and that they can be imported."""

import difflib
import functools
import keyword
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import resolve_name
from itertools import chain
from pathlib import Path
from typing import NoReturn

from claimcheck.bundling.packages import Target, sizes
from claimcheck.bundling.project import (
    Import,
    Outline,
    import_top,
    imported_by,
    is_scratch,
    outline,
    project_root,
    shown,
)
from claimcheck.model.errors import SettingsError

NOT_FOR_FUNCTIONS = {"bundling", "cdk", "cli", "local", "testing", "_app"}
_LIBRARY = Path(__file__).parents[1]
StrPath = str | os.PathLike[str]
Modules = dict[str, str | None]  # each one's file, or None for a folder with no __init__.py

CLUTTER = re.compile(r"__pycache__|.*\.pyc|\.(git.*|DS_Store|(mypy|pytest|ruff)_cache)")
# An installer's files, any of which can hold an index's password.
_FOR_INSTALLERS = re.compile(
    r"((dev|test|docs?)[-_.])?(requirements|constraints)([-_.].*)?\.(txt|in|lock)"
    r"|(pyproject|uv|poetry|pdm|pylock.*)\.toml"
    r"|(uv|poetry|pdm)\.lock|pip\.(conf|ini)|[._]?netrc|Pipfile(\.lock)?|setup\.cfg|\.pypirc",
    re.I,
)
_INSTALLED_FROM = ("requirements.txt", "pyproject.toml", "uv.lock")
_INCLUDE = re.compile(rb"^\W*?(?:-[rc]|--requirement|--constraint)[\s=]*(.+?)\s*(?:\s#.*)?$", re.M)
_INDEX_LOGIN = re.compile(rb"(index([-_]url)?|find[-_]links|\s-[if])\W+https?://[^/\s]+@", re.I)
_ANY_LOGIN = re.compile(rb"https?://[^/\s]+@|password\W{0,2}[=:]", re.I)
_SECRET_NAME = re.compile(
    r".*\.(env(\.(?!py$|example|sample|template).*)?|p12|pfx|tfstate|tfvars)"
    r"|(.*[._-])?(secrets?|credentials)(\.(json|ya?ml|toml|ini|cfg|txt|csv))?",
    re.I,
)
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY-----(\\[rn]|\s)+([A-Za-z0-9+/]{40}|Proc-Type)")


@dataclass(frozen=True)
class Sources:
    root: Path
    folders: list[Path]  # the code's, then the shared ones
    files: dict[str, Path]  # by their names in the bundle
    module: str  # the handler's
    left_out: list[Path]  # what the user might expect to ship
    secrets: list[Path]  # among `files`, and not asked for by name
    listed_in: Path | None = None  # the file to which a missing package should be added

    def named(self, name: str) -> list[Path]:
        """The files of this name in the code's parent, the code's folder and the shared ones."""
        parent = self.folders[0].parent
        folders = self.folders if self.root.is_relative_to(parent) else [parent, *self.folders]
        return [folder / name for folder in dict.fromkeys(folders) if (folder / name).is_file()]


def sources(code: StrPath, shared: Sequence[StrPath], goal: Target) -> Sources:
    if not isinstance(shared, list | tuple):
        raise SettingsError(f"shared is {shared!r}, but must be a list of folders")
    code, root = os.fspath(code), project_root(code)
    folder = _existing("code", code, root)
    _require_handler(folder, code, root)
    places = [folder, *(_existing("shared", os.fspath(each), root) for each in shared)]
    left_out: list[Path] = []

    def skips(path: Path) -> bool:
        if (unwanted := is_scratch(path)) and not CLUTTER.fullmatch(path.name):
            left_out.append(path)
        return unwanted

    contents = {place: list(walk(place, skips)) for place in places}
    imported = set(imported_by(chain(*contents.values()), goal.interpreter))
    tops = {place: import_top(place, root, imported) for place in places}
    if folder != tops[folder] and not root.is_relative_to(folder.parent):
        beside = (path for path in sorted(folder.parent.glob("[!.]*.py")) if path.is_file())
        if folder.parent != tops[folder] or folder.is_relative_to(root):
            contents[folder] += beside

    files: dict[str, Path] = {}
    for place, top in tops.items():
        inits = (top / parent / "__init__.py" for parent in place.relative_to(top).parents[:-1])
        for path in (*contents[place], *filter(Path.is_file, inits)):
            name = path.relative_to(top).as_posix()
            if not files.setdefault(name, path).samefile(path):
                raise SettingsError(f"{files[name]} and {path} would both be {name} in the bundle")
    parts = folder.relative_to(tops[folder]).parts
    if bad := [part for part in parts if re.search(r"[.\s]", part)]:
        raise SettingsError(
            f"code is {code!r}, but Lambda cannot import from {bad[0]!r}: "
            "rename that folder, without dots or spaces"
        )
    folders = [place for place in places if place.is_dir()]
    read = [each / name for each in (folder.parent, *folders) for name in _INSTALLED_FROM]
    withheld = for_installers([*files.values(), *filter(Path.is_file, read)])
    withheld -= {path.resolve() for path in places if path.is_file() and not _holds_login(path)}
    left_out = [path for path in left_out if path not in places]
    left_out += (p for p in files.values() if p.resolve() in withheld and p not in read)
    files = {name: path for name, path in sorted(files.items()) if path.resolve() not in withheld}
    secrets = [path for path in files.values() if path not in places and is_secret(path)]
    return Sources(root, folders, files, ".".join([*parts, "handler"]), left_out, secrets)


def _holds_login(path: Path) -> bool:
    return path.name.lower().endswith("netrc") or bool(_ANY_LOGIN.search(_start_of(path)))


def for_installers(paths: Sequence[Path]) -> set[Path]:
    """The real paths of an installer's files, and of all that they include."""
    waiting = [path for path in paths if _FOR_INSTALLERS.fullmatch(path.name)]
    alike = (p for p in paths if re.search(r"(requirements|constraints)\.(txt|in)$", p.name, re.I))
    waiting += filter(_holds_login, alike)
    found: set[Path] = set()
    while waiting:
        if (path := waiting.pop()).is_file() and path.resolve() not in found:
            found.add(path.resolve())
            included = _INCLUDE.findall(_start_of(path))
            waiting += (path.parent / os.fsdecode(name).strip("'\"") for name in included)
    others = (path for path in paths if path.suffix != ".py")  # such as a Dockerfile
    return found | {path.resolve() for path in others if _INDEX_LOGIN.search(_start_of(path))}


def is_secret(path: Path) -> bool:
    start = _start_of(path)
    named = _SECRET_NAME.fullmatch(path.name)
    return bool(named or _PRIVATE_KEY.search(start) or _INDEX_LOGIN.search(start))


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2**18).replace(b"\0", b"")  # so that UTF-16 reads as ASCII


def walk(
    path: Path, skips: Callable[[Path], bool] = is_scratch, above: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """The files to ship. Links are followed, except back to a folder that they are in."""
    if path.is_file():
        yield path
    elif not path.exists():
        raise SettingsError(f"{path} is a link to nothing: mend it or remove it")
    elif path.is_dir() and (real := path.resolve()) not in above:
        for child in sorted(path.iterdir()):
            if not skips(child):
                yield from walk(child, skips, (*above, real))


def _existing(option: str, given: str, root: Path) -> Path:
    # Links stay unresolved: a linked folder is imported by the link's name.
    path = Path(os.path.normpath(root / given))
    if path.exists():
        inside = (above for above in reversed((path, *path.parents)) if above.samefile(root))
        return root / path.relative_to(same) if (same := next(inside, None)) else path
    missing = next(each for each in (path, *path.parents) if each.parent.exists())
    close = _close(missing.name, missing.parent)
    meant = close and shown(missing.with_name(close) / path.relative_to(missing), root)
    hint = f"Did you mean {meant!r}?" if meant else f"Relative paths start at {root}."
    raise SettingsError(f"{option} names {given!r}, but {path} does not exist. {hint}")


def _require_handler(folder: Path, given: str, root: Path) -> None:
    if folder.is_file():
        hint = f"Did you mean {shown(folder.parent, root)!r}?"
    elif "handler.py" not in {path.name for path in folder.iterdir()}:  # Lambda minds the case
        deeper = [path.relative_to(folder).as_posix() for path in folder.glob("*/handler.py")]
        others = [path.name for path in folder.glob("[!_]*.py")]
        close = _close("handler.py", folder) or ", ".join(sorted(deeper or others))
        hint = f"It has {close}." if close else "It has no Python module."
    else:
        return
    raise SettingsError(f"code is {given!r}, but must be a folder with a handler.py. {hint}")


def _close(name: str, folder: Path) -> str | None:
    names = {path.name.lower(): path.name for path in sorted(folder.glob("*"))}
    close = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.7)
    return names[close[0]] if close else None


@functools.cache
def library_files() -> dict[str, bytes]:
    """All that can run in Lambda. A layer or a package may import what the handler does not."""
    parts = (path for path in sorted(_LIBRARY.iterdir()) if path.name not in NOT_FOR_FUNCTIONS)
    paths = (path for part in parts if not is_scratch(part) for path in walk(part))
    return {f"claimcheck/{p.relative_to(_LIBRARY).as_posix()}": p.read_bytes() for p in paths}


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
    """`code` is the user's files and the library's, and `packages` the zip of the rest.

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
