"""A bundle's third-party packages: installed for the target by uv, zipped and cached."""

import codecs
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from claimcheck.bundling.project import cache_folder
from claimcheck.model.errors import SettingsError

RUNTIME = "3.14"
# How the runtime's standard library differs from those of the Pythons that may run the synthesis.
_ADDED = "annotationlib compression"
_ABSENT = """
    aifc asynchat asyncore audioop cgi cgitb chunk crypt distutils imghdr imp lib2to3 mailcap
    msilib msvcrt nis nntplib nt ossaudiodev pipes smtpd sndhdr spwd sunau telnetlib uu winreg
    winsound xdrlib
"""


@dataclass(frozen=True)
class Target:
    name: str
    uv_arguments: tuple[str, ...]
    interpreter: str | None  # one whose syntax and bytecode are the function's
    standard_library: frozenset[str]


@functools.cache
def target(local: bool) -> Target:
    if local:
        name = f"{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
        return Target(name, (), sys.executable, sys.stdlib_module_names)
    interpreter = _runtime_interpreter()
    if interpreter is None:
        print(
            f"No python{RUNTIME} on PATH, so the bundles carry no bytecode and cold starts "
            "will be slower.",
            file=sys.stderr,
        )
    # Amazon Linux 2023 has glibc 2.34.
    arguments = ("--python-platform=aarch64-manylinux_2_34", f"--python-version={RUNTIME}")
    modules = sys.stdlib_module_names.union(_ADDED.split()).difference(_ABSENT.split())
    return Target(f"lambda-arm64-{RUNTIME}", arguments, interpreter, modules)


def _runtime_interpreter() -> str | None:
    probe = f"import sys; sys.exit(not sys.version.startswith('{RUNTIME}.'))"
    # Running it is the only test: a version manager's shim can exist and still not start.
    for path in filter(None, (sys.executable, shutil.which(f"python{RUNTIME}"))):
        if subprocess.run([path, "-c", probe], capture_output=True, check=False).returncode == 0:
            return path
    return None


KEPT_BYTES = 2**30
# A synthesis copies a bundle as soon as it has it, so an entry unused this long has no reader.
IN_USE_SECONDS = 15 * 60


def digest(parts: Iterable[bytes | str]) -> str:
    encoded = (os.fsencode(part) for part in parts)
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in encoded)).hexdigest()


def cached(kind: str, name: str, build: Callable[[Path], None]) -> Path:
    """The entry's path. If it is missing, `build` writes it to a path in a scratch folder."""
    cache = cache_folder() / "bundles"
    path = cache / kind / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if _use(path, cache):
        return path
    # Whoever wants the same entry waits here. Entries share locks, so that these don't pile up.
    with FileLock(path.with_name(f"{name[:2]}.lock")):
        if not _use(path, cache):
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                draft = Path(scratch, name)
                build(draft)
                draft.replace(path)  # only a whole file is ever cached
            _evict(cache)
    return path


def _use(path: Path, cache: Path) -> bool:
    # Under the lock, or an eviction that has just found the entry old would still delete it.
    with FileLock(cache / "evict.lock"), suppress(FileNotFoundError):
        os.utime(path)
        return True
    return False


def _evict(cache: Path) -> None:
    with FileLock(cache / "evict.lock"):
        entries = [(path.stat(), path) for path in cache.glob("*/*.zip")]
        total = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += stat.st_size
            if total > KEPT_BYTES and time.time() - stat.st_mtime > IN_USE_SECONDS:
                path.unlink(missing_ok=True)


def add(archive: Path, files: Iterable[tuple[str, bytes]]) -> None:
    """Appends, so what the zip already holds is not compressed again."""
    with zipfile.ZipFile(archive, "a") as opened:
        for name, content in files:
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100755 << 16
            method = zipfile.ZIP_STORED if name.endswith(".gz") else zipfile.ZIP_DEFLATED
            opened.writestr(entry, content, method)


def add_tree(archive: Path, tree: Path, goal: Target) -> None:
    if goal.interpreter:
        # Unchecked, because a zip's timestamps would make Python distrust the bytecode.
        flags = ["-qq", "--invalidation-mode=unchecked-hash", "-s", str(tree), str(tree)]
        command = [goal.interpreter, "-I", "-S", "-W", "ignore", "-m", "compileall", *flags]
        subprocess.run(command, check=False)
    paths = sorted(path for path in tree.rglob("*") if path.is_file())
    add(archive, ((path.relative_to(tree).as_posix(), path.read_bytes()) for path in paths))


def add_code(archive: Path, files: Mapping[str, bytes], goal: Target) -> None:
    with tempfile.TemporaryDirectory() as tree:
        for name, content in files.items():
            Path(tree, name).parent.mkdir(parents=True, exist_ok=True)
            Path(tree, name).write_bytes(content)
        add_tree(archive, Path(tree), goal)


@functools.lru_cache(maxsize=16)
def sizes(archive: Path) -> Mapping[str, int]:
    """Each file's unzipped size, by name. Only for a cached zip, which never changes."""
    with zipfile.ZipFile(archive) as opened:
        return {entry.filename: entry.file_size for entry in opened.infolist()}


_MODELS = "botocore/data"
_PINS = Path(__file__).with_name("requirements.txt")
_UNUSED = (".lock", "bin", "**/examples-1.json*", "**/*.pyi", "*.dist-info/RECORD")
_INCLUDE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(.+?)\s*(?:\s#.*)?$", re.M)
_WHEEL = re.compile(r"(?:file://)?([^\s@]+\.whl)")
_RECIPE = digest([Path(__file__).read_bytes()])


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
        add_tree(draft, tree, goal)

    def build_models(draft: Path) -> None:
        tree = _install(pins, _named(requirements), draft.with_name("tree"), root, goal)
        paths = sorted(path for path in tree.glob(f"{_MODELS}/*/**/*") if path.is_file())
        add(draft, ((path.relative_to(tree).as_posix(), path.read_bytes()) for path in paths))

    code = cached("packages", f"{name}.zip", build_code)
    botocore = sorted(each for each in sizes(code) if each.startswith("botocore-"))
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
