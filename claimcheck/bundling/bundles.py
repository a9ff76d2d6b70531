"""Each function's zip, cached by everything that goes into it."""

import difflib
import os
import re
import shutil
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from claimcheck.bundling.packages import (
    Packages,
    Target,
    add,
    add_code,
    cached,
    digest,
    packages,
    read_text,
    sizes,
    target,
)
from claimcheck.bundling.project import project_root
from claimcheck.bundling.sources import (
    Sources,
    imported_parts,
    library_files,
    require_importable,
    shown,
    sources,
)
from claimcheck.model.errors import SettingsError

MAX_UNZIPPED_BYTES = 250 * 2**20
_SERVICES_OF_ALL = {"s3", "sqs", "dynamodb", "events", "ssm"}

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Bundle:
    path: Path  # a cached zip, whose name changes only when its contents would
    handler: str


def bundle(code: StrPath, shared: Sequence[StrPath] = (), *, local: bool) -> Bundle:
    """A user's function. `local` builds it for this machine and interpreter, not for Lambda."""
    if isinstance(shared, str | os.PathLike):
        raise SettingsError(f"shared is {shared!r}, but must be a list, such as [{shared!r}]")
    goal, root = target(local), project_root(code)
    found = sources(os.fspath(code), [os.fspath(each) for each in shared], root, goal)
    _require_fits(found.module, sum(path.stat().st_size for path in found.files.values()))
    own = {name: path.read_bytes() for name, path in found.files.items()}
    library = library_files(imported_parts(own, goal.interpreter))
    installed = packages(found.named("requirements.txt"), root, goal)
    if taken := [name for name in own if name in library or name in sizes(installed.code)]:
        path = shown(found.files[taken[0]], root)
        raise SettingsError(f"{path} would replace an installed package's {taken[0]}: rename it")
    require_importable(found, library | own, installed.code, goal)
    base = _base(installed, library, _services(found, installed), goal)

    def build(draft: Path) -> None:
        shutil.copyfile(base, draft)
        add_code(draft, own, goal)
        with zipfile.ZipFile(draft) as archive:
            _require_fits(found.module, sum(entry.file_size for entry in archive.infolist()))

    name = digest([base.stem, *own, *own.values()])
    return Bundle(cached("functions", f"{name}.zip", build), f"{found.module}.handler")


def handler_of(code: StrPath, shared: Sequence[StrPath]) -> str:
    """The handler's import path, for code that is not bundled."""
    folders = [os.fspath(each) for each in shared]
    return f"{sources(os.fspath(code), folders, project_root(code), target(True)).module}.handler"


def library_bundle(module: str, *, local: bool) -> Bundle:
    """One of the library's own functions, such as claimcheck.functions.sweep."""
    goal = target(local)
    library = library_files(["functions"])
    base = _base(packages([], project_root(), goal), library, ["lambda"], goal)
    return Bundle(base, f"{module}.handler")


def _base(
    installed: Packages, library: Mapping[str, bytes], wanted: Collection[str] | None, goal: Target
) -> Path:
    """All of a bundle but the user's code, with the models of the wanted services, or of all."""
    services = None if wanted is None else {*_SERVICES_OF_ALL, *wanted}

    def build(draft: Path) -> None:
        shutil.copyfile(installed.code, draft)
        with zipfile.ZipFile(installed.models) as models:
            kept = [n for n in models.namelist() if services is None or _service(n) in services]
            add(draft, ((name, models.read(name)) for name in kept))
        add_code(draft, library, goal)

    recipe = [installed.code.stem, " ".join(sorted(services or ()))]
    return cached("bases", f"{digest([*recipe, *library, *library.values()])}.zip", build)


def _services(found: Sources, installed: Packages) -> set[str] | None:
    """What aws-services.txt lists. Only the code's own file asks for the rest to be left out."""
    paths = found.named("aws-services.txt")
    if found.folders[0] not in (path.parent for path in paths):
        return None
    known, services = set(map(_service, sizes(installed.models))), set()
    for path in paths:
        for name in re.sub("#.*", "", read_text(path)).split():
            if name not in known:
                close = difflib.get_close_matches(name.lower(), known, n=1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                where = shown(path, found.root)
                raise SettingsError(f"{where} names {name!r}, which botocore lacks.{hint}")
            services.add(name)
    return services


def _service(model: str) -> str:
    return model.split("/")[2]  # botocore/data/<service>/...


def _require_fits(module: str, size: int) -> None:
    if size > MAX_UNZIPPED_BYTES:
        raise SettingsError(f"The bundle of {module} unzips to more than Lambda's 250 MB")
