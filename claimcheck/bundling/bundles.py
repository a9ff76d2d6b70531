"""Each function's zip, cached by everything that goes into it."""

import difflib
import re
import shutil
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from claimcheck.bundling.imports import require_importable
from claimcheck.bundling.local_wheels import screened
from claimcheck.bundling.needs import Needs, needs_of
from claimcheck.bundling.packages import (
    RUNTIME,
    Packages,
    Target,
    add,
    add_code,
    cached,
    digest,
    packages,
    sizes,
    target,
)
from claimcheck.bundling.project import project_root, read_text, shown
from claimcheck.bundling.sources import Sources, StrPath, library_files, sources
from claimcheck.model.config import CODE_VERSION_FILE
from claimcheck.model.errors import SettingsError

MAX_UNZIPPED_BYTES = 250 * 2**20
_SERVICES_OF_ALL = {"s3", "sqs", "dynamodb", "events", "ssm"}


@dataclass(frozen=True)
class Bundle:
    path: Path  # a cached zip, whose name changes only when its contents would, bytecode aside
    handler: str


def bundle(
    code: StrPath,
    shared: Sequence[StrPath] = (),
    *,
    local: bool,
    python: str = RUNTIME,
    architecture: str = "arm64",
    layered: bool = False,
    tracing: bool = False,
    code_version: str | None = None,
) -> Bundle:
    """Bundles a user's function. `local` builds for this machine and Python, not for Lambda."""
    goal = target(local, python, architecture)
    found = sources(code, shared, goal)
    _require_fits(found.module, {name: path.stat().st_size for name, path in found.files.items()})
    own = {name: path.read_bytes() for name, path in found.files.items()}
    library = library_files()
    needs = needs_of(
        found.folders, found.root, own, goal.interpreter, layered=layered, tracing=tracing
    )
    found = replace(found, listed_in=needs.listed_in)
    installed = screened(packages(needs, found.root, goal), needs.local.values(), goal)
    twice = _installed_too(own, installed)
    if taken := [x for x in own if x in library or (x in sizes(installed.code) and x not in twice)]:
        path = shown(found.files[taken[0]], found.root)
        raise SettingsError(f"{path} would replace an installed package's {taken[0]}: rename it")
    require_importable(found, library | own, installed.code, goal, layered=layered)
    base = _base(installed, _services(found, installed), goal)
    if code_version:
        own[CODE_VERSION_FILE] = code_version.encode()

    def build(draft: Path) -> None:
        held = {**sizes(base), **{name: len(content) for name, content in own.items()}}
        needed = {name: size for name, size in held.items() if "__pycache__/" not in name}
        _require_fits(found.module, needed)
        shutil.copyfile(base, draft)
        add_code(draft, {name: own[name] for name in own if name not in twice}, goal)
        # `__wrapped__` bypasses the cache, since the draft changes.
        if sum(sizes.__wrapped__(draft).values()) > MAX_UNZIPPED_BYTES:
            # Bytecode must not make one machine refuse what another deploys.
            with zipfile.ZipFile(draft.replace(draft.with_name("compiled"))) as compiled:
                add(draft, ((name, compiled.read(name)) for name in needed))

    name = digest([base.stem, *own, *own.values()])
    return Bundle(cached(goal.kind("functions"), f"{name}.zip", build), f"{found.module}.handler")


def _installed_too(own: Mapping[str, bytes], installed: Packages) -> set[str]:
    """The code's files that its own project has also installed, as `-e .` from `uv export` does."""
    names = own.keys() & sizes(installed.code).keys()
    if not names:
        return set()
    with zipfile.ZipFile(installed.code) as archive:
        return {name for name in names if archive.read(name) == own[name]}


def handler_of(code: StrPath, shared: Sequence[StrPath]) -> str:
    """The handler's import path, for code that is not bundled."""
    return f"{sources(code, shared, target(True)).module}.handler"


def library_bundle(module: str, *, local: bool) -> Bundle:
    """One of the library's own functions, such as claimcheck.functions.sweep."""
    goal = target(local, RUNTIME, "arm64")  # spelled as `bundle` does, to share its cached answer
    base = _base(packages(Needs(), project_root(), goal), ["lambda"], goal)
    return Bundle(base, f"{module}.handler")


def _base(installed: Packages, wanted: Collection[str] | None, goal: Target) -> Path:
    """All of a bundle but the user's code, with the models of the wanted services, or of all."""
    library = library_files()
    services = None if wanted is None else {*_SERVICES_OF_ALL, *wanted}

    def build(draft: Path) -> None:
        shutil.copyfile(installed.code, draft)
        with zipfile.ZipFile(installed.models) as models:
            kept = [n for n in models.namelist() if services is None or _service(n) in services]
            add(draft, ((name, models.read(name)) for name in kept))
        add_code(draft, library, goal)

    recipe = [installed.contents, " ".join(sorted(services or ()))]
    name = digest([*recipe, *library, *library.values()])
    return cached(goal.kind("bases"), f"{name}.zip", build)


def _services(found: Sources, installed: Packages) -> set[str] | None:
    """Returns the services that aws-services.txt lists, or None to keep every service.

    Only a file in the code's own folder asks for the other services to be left out.
    """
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
    # Outside Lambda, the X-Ray SDK makes a client as it is imported.
    return services | {"xray"} if "aws_xray_sdk/__init__.py" in sizes(installed.code) else services


def _service(model: str) -> str:
    return model.split("/")[2]  # botocore/data/<service>/...


def _require_fits(module: str, files: Mapping[str, int]) -> None:
    parts: Counter[str] = Counter()
    for name, size in files.items():
        parts[name if size > MAX_UNZIPPED_BYTES / 5 else name.split("/")[0]] += size
    if parts.total() > MAX_UNZIPPED_BYTES:
        largest = ", ".join(
            f"{name} ({size / 2**20:.0f} MB)" for name, size in parts.most_common(5)
        )
        raise SettingsError(
            f"The bundle of {module} unzips to at least {parts.total() / 2**20:.1f} MB, and Lambda "
            f"allows 250 MB, layers included. Its largest parts are {largest}. Remove what the "
            "handler does not need, read data from S3, or use image=, which allows 10 GB."
        )
