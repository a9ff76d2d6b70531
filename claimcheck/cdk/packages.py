"""The third-party packages of a bundle, resolved and installed for the target by uv."""

import codecs
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from claimcheck.cdk import zips
from claimcheck.cdk.cache import cached, digest
from claimcheck.cdk.target import Target
from claimcheck.core.errors import SettingsError

_MODELS = "botocore/data"
_PINS = Path(__file__).with_name("requirements.txt")
_UNUSED = (".lock", "bin", "**/examples-1.json*", "**/*.pyi", "*.dist-info/RECORD")
_INCLUDE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(.+?)\s*(?:\s#.*)?$", re.M)
_WHEEL = re.compile(r"(?:file://)?([^\s@]+\.whl)")
_RECIPE = digest(Path(path).read_bytes() for path in (__file__, zips.__file__))


@dataclass(frozen=True)
class Packages:
    code: Path  # a zip of everything but botocore's service models
    models: Path  # a zip of those, from which each bundle takes the ones it needs


def packages(requirements: Sequence[Path], root: Path, goal: Target) -> Packages:
    """Ours and those of the given files. Functions that need the same versions share them."""
    inputs = [part for path in requirements for part in _inputs(path, root, set())]
    wheels = [part for part in inputs if isinstance(part, bytes)]
    wanted = digest([_RECIPE, goal.name, _PINS.read_bytes(), *inputs])
    pins = cached("pins", f"{wanted}.txt", lambda draft: _resolve(requirements, draft, root, goal))
    name = digest([_RECIPE, goal.name, str(bool(goal.interpreter)), pins.read_bytes(), *wheels])

    def build_code(draft: Path) -> None:
        print(f"Installing a function's packages ({goal.name})", file=sys.stderr)
        tree = _install(pins, _named(requirements), draft.with_name("tree"), root, goal)
        for folder in list(tree.glob(f"{_MODELS}/*/")):
            shutil.rmtree(folder)
        zips.add_tree(draft, tree, goal)

    def build_models(draft: Path) -> None:
        tree = _install(pins, _named(requirements), draft.with_name("tree"), root, goal)
        paths = sorted(path for path in tree.glob(f"{_MODELS}/*/**/*") if path.is_file())
        zips.add(draft, ((path.relative_to(tree).as_posix(), path.read_bytes()) for path in paths))

    code = cached("packages", f"{name}.zip", build_code)
    botocore = sorted(each for each in zips.sizes(code) if each.startswith("botocore-"))
    return Packages(code, cached("models", f"{digest([_RECIPE, *botocore])}.zip", build_models))


def read_text(path: Path) -> str:
    """As uv reads a requirements file. PowerShell's `>` writes UTF-16."""
    content = path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "\n".join(content.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines())


def _inputs(path: Path, root: Path, seen: set[Path]) -> Iterator[str | bytes]:
    """The text of the file and of those it includes, and the bytes of the wheels they name."""
    if path.resolve() in seen or not path.is_file():
        return  # uv reports a missing one
    seen.add(path.resolve())
    yield (text := read_text(path))
    for included in _INCLUDE.findall(text):
        yield from _inputs(path.parent / included.strip("'\""), root, seen)
    yield from ((root / w).read_bytes() for w in _WHEEL.findall(text) if (root / w).is_file())


def _resolve(requirements: Sequence[Path], pins: Path, root: Path, goal: Target) -> None:
    # uv prefers the versions that it finds in the output file, and moves only those that it must.
    # So our pins hold, except where the user's requirements need another version.
    pins.touch(0o600)  # an index's address may hold a password
    shutil.copyfile(_PINS, pins)
    ours, excluded = pins.with_name("ours.in"), pins.with_name("excluded.in")
    ours.write_text(re.sub("==.*", "", _PINS.read_text()))
    excluded.write_text("claimcheck-aws")  # the bundle gets the copy that is running
    arguments = ["compile", *map(str, requirements), str(ours), f"--excludes={excluded}"]
    arguments += [f"--output-file={pins}", "--no-header", "--no-annotate"]
    arguments += ["--emit-index-url", "--emit-find-links"]
    _uv(arguments, _named(requirements), root, goal)
    if editable := re.search(r"^-e .*", read_text(pins), re.M):
        raise SettingsError(
            f"{_named(requirements)} asks for {editable[0]!r}, which would only point at this "
            "machine. Remove it, and name the package's folder in shared=[...]."
        )


def _named(requirements: Sequence[Path]) -> str:
    return " and ".join(map(str, requirements or [_PINS]))


def _install(pins: Path, what: str, tree: Path, root: Path, goal: Target) -> Path:
    arguments = ["install", f"--requirements={pins}", f"--target={tree}", "--no-deps"]
    _uv(arguments, what, root, goal)
    for path in [path for pattern in _UNUSED for path in tree.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return tree


def _uv(arguments: list[str], what: str, root: Path, goal: Target) -> None:
    command = [find_uv_bin(), "pip", *arguments, *goal.uv_arguments, f"--python={sys.executable}"]
    command += ["--only-binary=:all:", "--system-certs", "--quiet", "--color=never"]
    done = subprocess.run(
        command, cwd=root, env={**_pip_indexes(), **os.environ}, capture_output=True, check=False
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()
        raise SettingsError(f"uv cannot install {what} from wheels for {goal.name}:\n{cause}")


def _pip_indexes() -> dict[str, str]:
    """uv ignores pip's settings, and a private package's name must not be looked up in public."""
    command = [sys.executable, "-m", "pip", "config", "list"]  # prints nothing without pip
    listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    # Sorted, so [install] comes last and wins. The file's extra indexes are left out: uv would
    # let a partial mirror among them hide the versions that it lacks.
    in_file = re.findall(r"^(?:global|install)\.index-url='(.+)'$", listed, re.M)
    found = {"UV_INDEX_URL": in_file[-1]} if in_file else {}
    names = ("INDEX_URL", "EXTRA_INDEX_URL")
    return found | {f"UV_{name}": url for name in names if (url := os.environ.get(f"PIP_{name}"))}
