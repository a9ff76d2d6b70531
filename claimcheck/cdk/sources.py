"""Which of the user's files go into a bundle, and under what names."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from claimcheck.cdk.target import Target
from claimcheck.core.errors import SettingsError
from claimcheck.core.project import import_top, imported_by

_LEFT_OUT = {"__pycache__", "cdk.out", "node_modules"}
_MARKS_OF_TOOLS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")  # an environment or a cache


@dataclass(frozen=True)
class Sources:
    root: Path
    folders: list[Path]  # the code's, then the shared ones
    files: dict[str, Path]  # by their names in the bundle
    module: str  # the handler's

    def named(self, name: str) -> list[Path]:
        """The files of this name in the code's parent, the code's folder and the shared ones."""
        parent = self.folders[0].parent
        folders = self.folders if self.root.is_relative_to(parent) else [parent, *self.folders]
        return [folder / name for folder in dict.fromkeys(folders) if (folder / name).is_file()]


def sources(code: str, shared: Sequence[str], root: Path, goal: Target) -> Sources:
    folder = _existing("code", code, root)
    _require_handler(folder, code, root)
    places = [folder, *(_existing("shared", each, root) for each in shared)]
    contents = {place: list(walk(place)) for place in places}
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
    return Sources(root, folders, dict(sorted(files.items())), ".".join([*parts, "handler"]))


def walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files to ship. Links are followed, except back to a folder that they are in."""
    if path.is_file():
        yield path
    elif not path.exists():
        raise SettingsError(f"{path} is a link to nothing: mend it or remove it")
    elif path.is_dir() and (real := path.resolve()) not in above:
        for child in sorted(path.iterdir()):
            scratch = child.name.startswith(".") or child.suffix == ".pyc"
            if not (scratch or child.name in _LEFT_OUT or _belongs_to_a_tool(child)):
                yield from walk(child, (*above, real))


def shown(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def _belongs_to_a_tool(path: Path) -> bool:
    return path.is_dir() and any((path / mark).exists() for mark in _MARKS_OF_TOOLS)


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
