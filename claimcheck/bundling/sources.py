"""Which files go into a bundle, the user's and the library's."""

import difflib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from claimcheck.bundling.packages import Target
from claimcheck.bundling.project import (
    import_top,
    imported_by,
    is_scratch,
    project_root,
    shown,
)
from claimcheck.model.errors import SettingsError

NOT_FOR_FUNCTIONS = {"bundling", "cdk", "cli", "local", "testing", "_app"}
_LIBRARY = Path(__file__).parents[1]
StrPath = str | os.PathLike[str]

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
    left_out: list[Path]  # files left out that the user might expect to ship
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
    """Returns every library file that can run in Lambda, since a layer may import any of them."""
    parts = (path for path in sorted(_LIBRARY.iterdir()) if path.name not in NOT_FOR_FUNCTIONS)
    paths = (path for part in parts if not is_scratch(part) for path in walk(part))
    return {f"claimcheck/{p.relative_to(_LIBRARY).as_posix()}": p.read_bytes() for p in paths}
