"""A bundle's third-party packages: installed for the target by uv, zipped and cached."""

import csv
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
from urllib.parse import unquote

from filelock import FileLock
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from claimcheck.bundling.builds import build_flags, build_variables, tidying
from claimcheck.bundling.locks import Lock
from claimcheck.bundling.needs import NEEDED, Needs
from claimcheck.bundling.project import cache_folder, read_text, shown
from claimcheck.bundling.workspaces import (
    OUR_NAME,
    files_of,
    for_any_uv,
    included_by,
    settings_for,
    uv_table,
    workspace_of,
)
from claimcheck.model.errors import SettingsError

RUNTIME = "3.14"
# The standard modules that each Python 3 added and removed, since another may run the synthesis.
_ADDED = {14: "annotationlib compression", 15: "profiling"}
_REMOVED = {
    0: "msilib msvcrt nt winreg winsound",  # only Windows has them
    12: "asynchat asyncore distutils imp smtpd",
    13: """aifc audioop cgi cgitb chunk crypt imghdr lib2to3 mailcap nis nntplib ossaudiodev pipes
        sndhdr spwd sunau telnetlib uu xdrlib""",
    15: "sre_compile sre_constants sre_parse",
}


@dataclass(frozen=True)
class Target:
    name: str
    python: str
    uv_arguments: tuple[str, ...]
    interpreter: str | None  # one whose syntax and bytecode are the function's
    standard_library: frozenset[str]

    def kind(self, name: str) -> str:
        """Names a cache folder. Zips without bytecode lie apart, since their names are the same."""
        return name if self.interpreter else f"{name}-uncompiled"


@functools.cache
def target(local: bool, python: str = RUNTIME, architecture: str = "arm64") -> Target:
    if local:
        name = f"{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
        python = sysconfig.get_python_version()
        return Target(name, python, (), sys.executable, sys.stdlib_module_names)
    interpreter = _runtime_interpreter(python)
    if interpreter is None:
        print(
            f"No python{python} on PATH, so the bundles carry no bytecode and cold starts "
            f"will be slower. `uv python install {python}` provides one.",
            file=sys.stderr,
        )
    minor, modules = int(python.split(".")[1]), sys.stdlib_module_names
    for changes, adds in ((_ADDED, True), (_REMOVED, False)):
        for since, names in changes.items():
            has = (minor >= since) == adds
            modules = modules.union(names.split()) if has else modules.difference(names.split())
    # Lambda runs 3.11 on Amazon Linux 2, with glibc 2.26, and later Pythons on 2023, with 2.34.
    machine, glibc = architecture.replace("arm64", "aarch64"), 34 if minor > 11 else 17
    arguments = (f"--python-platform={machine}-manylinux_2_{glibc}", f"--python-version={python}")
    return Target(f"lambda-{architecture}-{python}", python, arguments, interpreter, modules)


def _runtime_interpreter(python: str) -> str | None:
    if python == sysconfig.get_python_version():
        return sys.executable
    # With the project's settings, its `required-version` could stop our uv.
    flags = ("--no-config", "--no-project", "--system")
    command = [find_uv_bin(), "python", "find", *flags, f"cpython@{python}"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


KEPT_BYTES = 2**30
# A synthesis copies a bundle as soon as it has it, so an entry unused this long has no reader.
IN_USE_SECONDS = 15 * 60


def digest(parts: Iterable[bytes | str]) -> str:
    encoded = (os.fsencode(part) for part in parts)
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in encoded)).hexdigest()


def cached(kind: str, name: str, build: Callable[[Path], None]) -> Path:
    """Returns a cache entry's path. `build` writes a missing entry, in a scratch folder."""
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
    # Touch the entry under the lock, or an eviction that has just found it old would delete it.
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
    """Appends files to a zip, so that what it already holds is not compressed again."""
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
# uv's notes of where and when it got a wheel, which may hold a credential, and botocore's examples.
_UNUSED = (".lock", "*-info/direct_url.json", "*-info/uv_*.json", f"{_MODELS}/*/*/examples-1.json*")
# What may be a path, in a requirements file, a TOML file or a variable.
_PLACES = (
    r"[^\s\"'=,;@#]+",
    r"[\"']([^\"'\n]+)[\"']",
    r"(?m)(?:^-f|links|@|^)[ =]*(.+?)(?: #.*)?$",
)
_UV_SOURCES = re.compile(
    "UV_.*(INDEX|INDEX_URL|FIND_LINKS|CONSTRAINT|OVERRIDE|EXCLUDE_NEWER)|PIP_.*INDEX_URL"
)
_RECIPE = digest(Path(__file__).with_name(x).read_bytes() for x in ("packages.py", "builds.py"))


@dataclass(frozen=True)
class Packages:
    code: Path  # a zip of everything but botocore's service models
    models: Path  # a zip of those, from which each bundle takes the ones it needs
    contents: str  # a digest that is the same on every machine, with or without bytecode


def packages(needs: Needs, root: Path, goal: Target) -> Packages:
    """Installs and zips the library's own packages, and those that the user's files list."""
    ours = [*NEEDED, *(f"aws-lambda-powertools[{extra}]" for extra in sorted(needs.extras))]
    excluded = [OUR_NAME, *needs.excluded]  # claimcheck is bundled from the running copy
    requirements = needs.files
    projects = [path.parent for path in requirements if path.suffix == ".toml"]
    locks = {folder: lock for folder, lock in needs.locks.items() if folder in projects}
    preferred = _preferred(needs.around)
    folders = [*projects, *map(workspace_of, projects), root]
    settings = [x / name for x in folders for name in ("uv.toml", "pyproject.toml")]
    settings += filter(None, [settings_for(root)])
    indexed = [x for x in settings if x.is_file() and re.search("index|find-links", read_text(x))]
    read = (*requirements, *settings, *(folder / "pyproject.toml" for folder in needs.local))
    inputs = [part for path in read for part in _inputs(path, root, set())]
    inputs += (read_text(lock.path) for lock in locks.values())
    inputs += (part for folder in needs.local for part in _state_of(folder))
    for variable in sorted(filter(_UV_SOURCES.fullmatch, os.environ)):
        inputs += [os.environ[variable], *_wheels(os.environ[variable], [root])]
    name = digest([_RECIPE, goal.name, preferred, *ours, *excluded, *inputs])
    what = " and ".join(map(str, requirements or [_PINS]))
    for path in dict.fromkeys(lock.path for lock in locks.values()):
        what += f", at the versions in {path},"

    way_out = ""
    if needs.instead:
        way_out = (
            "\nThe function gets all of the app's dependencies, since it imports a package and has "
            f"no list of its own. List only those that it needs in {shown(needs.instead, root)}."
        )

    def uv(scratch: Path, *arguments: str) -> None:
        indexes = _pip_indexes()
        read = [*(path for path in requirements if path.suffix != ".toml"), *indexed[:1]]
        if any(_names_index(path, root) for path in read):
            indexes.pop("UV_INDEX_URL", None)  # to uv, a variable outranks the user's files
        if cause := _uv(arguments, indexes | build_variables(scratch), root):
            raise SettingsError(
                f"uv cannot install {what} from wheels for {goal.name}, beside claimcheck's own "
                f"{' and '.join(NEEDED)}:\n{cause}{way_out}"
            )

    def pip(command: str, scratch: Path, *arguments: str) -> None:
        """Runs `uv pip` on the user's own files, so that their hashes and indexes count."""
        (scratch / "ours.in").write_text("\n".join(ours))
        (scratch / "excluded.in").write_text("\n".join(excluded))
        flag = "--requirements=" if command == "install" else ""
        given = [f"{flag}{path}" for path in (*requirements, scratch / "ours.in")]
        given += [f"--excludes={scratch / 'excluded.in'}", f"--python={sys.executable}"]
        project = indexed[0].parent if indexed else root  # uv reads one project's settings
        given.append(f"--project={for_any_uv(project, scratch)}")
        for number, (folder, lock) in enumerate(locks.items()):
            locked = scratch / f"locked-{number}.txt"
            if lock.is_uvs:
                flags = ("--frozen", "--no-config", "--no-emit-local", "--no-default-groups")
                uv(scratch, "export", f"--project={folder}", *flags, f"--output-file={locked}")
            else:
                locked.write_text("\n".join(lock.pins(only_certain=True)))
            given.append(f"--constraints={locked}")
        given += ["--only-binary=:all:", *build_flags(needs.local, scratch)]
        with tidying(needs.local):
            uv(scratch, "pip", command, *given, *arguments, *goal.uv_arguments)

    def resolve(draft: Path) -> None:
        # uv prefers the versions that it finds in the output file, and moves only those that it
        # must. So these hold, except where the user's requirements need another version.
        draft.write_text(preferred)
        pip("compile", draft.parent, f"--output-file={draft}", *refresh)
        # Only versions are kept, because an address may hold a credential.
        draft.write_text("\n".join(re.findall(r"^[\w.-]+==[^\s;]+", read_text(draft), re.M)))

    def install(scratch: Path) -> Path:
        pins, tree = cached("pins", f"{name}.txt", resolve), scratch / "tree"
        # An editable package would only point at this machine.
        flags = (f"--constraints={pins}", f"--target={tree}", "--no-editable")
        pip("install", scratch, *flags, *refresh)
        _remove_traces(tree)
        return tree

    def build_code(draft: Path) -> None:
        print(f"Installing a function's packages ({goal.name})", file=sys.stderr)
        tree = install(draft.parent)
        for folder in list(tree.glob(f"{_MODELS}/*/")):
            shutil.rmtree(folder)
        add_tree(draft, tree, goal)

    def build_models(draft: Path) -> None:
        tree = install(draft.parent)
        paths = sorted(path for path in tree.glob(f"{_MODELS}/*/**/*") if path.is_file())
        add(draft, ((path.relative_to(tree).as_posix(), path.read_bytes()) for path in paths))

    # uv's own cache takes a wheel of the same name and version to be the same wheel.
    local = {found[1] for part in inputs if (found := re.match(r"wheel (\w+)-", part))}
    local |= set(needs.local.values())
    refresh = [f"--refresh-package={package}" for package in sorted(local)]
    code = cached(goal.kind("packages"), f"{name}.zip", build_code)
    if needs.around:
        _name_departures(needs.around, code, " and ".join(map(str, requirements or NEEDED)))
    botocore = sorted(each for each in sizes(code) if each.startswith("botocore-"))
    models = cached("models", f"{digest([_RECIPE, *botocore])}.zip", build_models)
    return Packages(code, models, digest([_RECIPE, goal.name, _contents(code)]))


def _preferred(lock: Lock | None) -> str:
    """The versions to take where nothing needs another: the lock's, and ours for what it lacks."""
    ours = re.findall(r"^([\w.-]+)(==.*)", read_text(_PINS), re.M)
    kept = [name + version for name, version in ours if not (lock and lock.versions.get(name))]
    return "\n".join([*kept, *(lock.pins() if lock else ())])


@functools.lru_cache(maxsize=16)
def _contents(archive: Path) -> str:
    with zipfile.ZipFile(archive) as opened:
        entries = (each for each in opened.infolist() if "__pycache__/" not in each.filename)
        return digest(sorted(f"{each.filename} {each.file_size} {each.CRC}" for each in entries))


def _state_of(package: Path) -> Iterator[str]:
    """Yields a line for each file of a local package, which changes whenever the file does."""
    for path in files_of(package):
        yield f"{path} {path.stat().st_size} {path.stat().st_ctime_ns}"


def _name_departures(lock: Lock, archive: Path, what: str) -> None:
    """Warns where a function's own pin overrides the lock, since the tests ran on the lock's."""
    found = (re.fullmatch(r"([^/]+)-([^/]+)\.dist-info/METADATA", x) for x in sizes(archive))
    for name, version in ((canonicalize_name(x[1]), x[2]) for x in found if x):
        locked = lock.versions.get(name)
        if locked and Version(version) not in map(Version, locked):
            print(
                f"{lock.path} has {name} {' or '.join(locked)}, but the function gets {version}, "
                f"since the locked one does not fit {what} on the function's platform.",
                file=sys.stderr,
            )


def _inputs(path: Path, root: Path, seen: set[Path]) -> Iterator[str]:
    """The text of the file and of those it includes, and the state of the wheels they point at."""
    if path.resolve() in seen or not path.is_file():
        return  # uv reports a missing one
    seen.add(path.resolve())
    yield (text := read_text(path))
    for included in included_by(path):
        yield from _inputs(included, root, seen)
    yield from _wheels(text, [path.parent, root])


def _wheels(text: str, starts: Sequence[Path]) -> Iterator[str]:
    """The local wheels that the text names, itself or by their folder or index."""
    text = os.path.expandvars(text.replace("${PROJECT_ROOT}", str(starts[-1])))
    words = {word for pattern in _PLACES for word in re.findall(pattern, text)}
    places = {x / unquote(re.sub("^file:(//)?", "", word)) for word in words for x in starts}
    for place in sorted(filter(os.path.exists, places)):
        for path in sorted([place, *place.glob("*.whl"), *place.glob("*/*.whl")]):
            if path.suffix == ".whl" and path.is_file():
                yield f"wheel {path.name} {path} {path.stat().st_size} {path.stat().st_ctime_ns}"


def _remove_traces(tree: Path) -> None:
    """Removes what is specific to this machine, such as a script that starts its Python."""
    scripts = [x for x in tree.glob("bin/*") if x.is_file() and x.read_bytes().startswith(b"#!")]
    scripts = [path for path in scripts if os.fsencode(sys.prefix) in path.read_bytes()]
    for path in [*scripts, *(path for pattern in _UNUSED for path in tree.glob(pattern))]:
        path.unlink()
    for record in tree.glob("*.dist-info/RECORD"):
        lines = record.read_bytes().splitlines(keepends=True)
        kept = (x for x in lines if (tree / recorded(x)).exists())
        content = b"".join(kept)
        record.unlink()  # it may be a hard link into uv's cache
        record.write_bytes(content)


def recorded(line: bytes) -> str:
    """The file that a line of a wheel's RECORD is about."""
    fields = next(csv.reader([os.fsdecode(line)]))
    return fields[0] if fields else ""


def _hosts_only(text: str) -> str:
    """Cuts each URL down to its host, since any other part of it may hold a credential."""
    return re.sub(r"\b(?!file:)(\w{2,}:/+)(?:\S*@)?([\w.:\[\]-]*)[^\s`]*", r"\1\2", text)


def _uv(arguments: Sequence[str], variables: Mapping[str, str], root: Path) -> str | None:
    """Runs uv, and says why if it fails. The user's own variables outrank the given ones."""
    command = [find_uv_bin(), *arguments, "--system-certs", "--quiet", "--color=never"]
    environment = {**variables, **os.environ, "UV_NO_WRAP": "1"}  # keeps an address whole
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, check=False)
    if not done.returncode:
        return None
    said = _hosts_only(done.stderr.decode(errors="replace").strip())
    return said or f"It ended with status {done.returncode}."


def _names_index(path: Path, root: Path) -> bool:
    """Whether a requirements file, or uv's settings, put an index in PyPI's place."""
    if path.suffix != ".toml":
        return any(re.search(r"(?m)^\s*(-i|--index-url)", x) for x in _inputs(path, root, set()))
    uv = uv_table(path)
    named = "index-url" in uv or "index-url" in uv.get("pip", {})
    return named or any(each.get("default") for each in uv.get("index", ()))


def _pip_indexes() -> dict[str, str]:
    """Returns pip's index settings as uv's variables.

    uv ignores pip's settings, and a private package's name must not be looked up in public.
    """
    command = [sys.executable, "-m", "pip", "config", "list"]  # prints nothing without pip
    listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    # Sorted, so [install] comes last and wins. The file's extra indexes are left out: uv would
    # let a partial mirror among them hide the versions that it lacks.
    in_file = re.findall(r"^(?:global|install)\.index-url='(.+)'$", listed, re.M)
    found = {"UV_INDEX_URL": in_file[-1]} if in_file else {}
    names = ("INDEX_URL", "EXTRA_INDEX_URL")
    return found | {f"UV_{name}": url for name in names if (url := os.environ.get(f"PIP_{name}"))}
