"""An app's folder, and what its modules import and define, read without running them.

Another Python may run this file as a script, so it imports only the standard library.
"""

import ast
import codecs
import functools
import json
import os
import subprocess
import symtable
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_BUILT = ("__pycache__", "cdk.out", "node_modules")
_MARKS_OF_TOOLS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home.absolute() / "claimcheck"


def project_root(code: str | os.PathLike[str] = "") -> Path:
    """The nearest folder with a cdk.json above `code`, if that is absolute, or else above the
    working directory. With none, the working directory."""
    here, folder = Path.cwd(), Path(os.path.normpath(code))
    above = (folder, *folder.parents) if folder.is_absolute() else ()
    return next((x for x in (*above, here, *here.parents) if (x / "cdk.json").is_file()), here)


def read_text(path: Path) -> str:
    """Reads a text file as uv does, which includes the UTF-16 that PowerShell's `>` writes."""
    content = path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "\n".join(content.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines())


def shown(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def is_scratch(path: Path) -> bool:
    """Whether it is hidden, or some tool's: an environment, a cache or a build."""
    if path.name.startswith(".") or path.suffix == ".pyc" or path.name in _BUILT:
        return True
    return path.is_dir() and any((path / mark).exists() for mark in _MARKS_OF_TOOLS)


def import_top(place: Path, root: Path, imported: set[str]) -> Path:
    """The folder that must be on sys.path for `place` to be imported as its users spell it."""

    def is_package(folder: Path) -> bool:
        spelled = (name.split(".")[1] for name in imported if name.startswith(f"{folder.name}."))
        used = any((folder / name).is_dir() or (folder / f"{name}.py").exists() for name in spelled)
        return used or (folder / "__init__.py").is_file()

    if place.is_relative_to(root):
        # A project inside the app's folder, as `uv init --package` makes it.
        for src in (x for x in place.parents if x.name == "src" and root in x.parent.parents):
            spelled = f"{'.'.join(src.relative_to(root).parts)}."
            from_root = any(name.startswith(spelled) for name in imported)
            if (src.parent / "pyproject.toml").is_file() and not (from_root or is_package(src)):
                return src
        src = root / "src"
        return src if place.is_relative_to(src) and not is_package(src) else root
    top = place.parent
    while top != top.parent and is_package(top):
        top = top.parent
    return top


def imported_by(paths: Iterable[Path], interpreter: str | None = None) -> Iterator[str]:
    for path in (path for path in paths if path.suffix == ".py"):
        for each in outline(path.read_bytes(), interpreter).imports:
            module = each.module.lstrip(".")
            if dots := len(each.module) - len(module):
                package = "".join(parent.name for parent in path.parents[dots - 1 : dots])
                module = f"{package}.{module}".rstrip(".")
            yield from (module, *(f"{module}.{name}" for name in each.names))


class Import(NamedTuple):
    line: int
    module: str  # with its leading dots, if it is relative
    names: list[str]
    always: bool  # it runs whenever the module is imported


class Outline(NamedTuple):
    imports: list[Import]
    names: list[str]
    error: str = ""  # why it does not parse
    error_line: int = 0

    def may_define(self, name: str) -> bool:
        star = any("*" in each.names for each in self.imports)
        return star or name in self.names or "__getattr__" in self.names


@functools.lru_cache(maxsize=4096)
def outline(source: bytes, interpreter: str | None) -> Outline:
    """Reads a module's imports and names. `interpreter` parses what this Python cannot."""
    found = _read(source)
    if found.error and interpreter not in (None, sys.executable):
        command = [str(interpreter), "-I", __file__]
        done = subprocess.run(command, input=source, capture_output=True, check=True)
        imports, *rest = json.loads(done.stdout)
        return Outline([Import(*each) for each in imports], *rest)
    return found


def _read(source: bytes) -> Outline:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            compile(tree, "", "exec", dont_inherit=True)  # finds more, such as a stray `return`
            symbols = symtable.symtable(source, "", "exec").get_symbols()  # type: ignore[arg-type]
    except (SyntaxError, ValueError) as error:
        return Outline([], [], getattr(error, "msg", str(error)), getattr(error, "lineno", 1) or 1)
    bound = (s for s in symbols if s.is_assigned() or s.is_imported() or s.is_declared_global())
    return Outline(list(_imports(tree, always=True)), [symbol.get_name() for symbol in bound])


def _imports(node: ast.AST, always: bool) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        yield from (Import(node.lineno, alias.name, [], always) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        yield Import(node.lineno, module, [alias.name for alias in node.names], always)
    elif isinstance(node, ast.If) and ast.unparse(node.test).split(".")[-1] == "TYPE_CHECKING":
        for statement in node.orelse:
            yield from _imports(statement, always)
    elif not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child, always and isinstance(node, ast.Module | ast.ClassDef))


if __name__ == "__main__":
    json.dump(_read(sys.stdin.buffer.read()), sys.stdout)
