"""Holds the files in the wheels of a user's local packages to the rules for a code folder."""

import functools
import re
import sys
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from packaging.utils import canonicalize_name

from claimcheck.bundling.packages import Packages, Target, add, cached, digest, recorded
from claimcheck.bundling.project import is_scratch
from claimcheck.bundling.sources import CLUTTER, for_installers, is_secret, walk
from claimcheck.model.errors import SettingsError

# With `packages.find` and no `include`, setuptools takes an earlier build for a package.
_EARLIER_BUILD = re.compile(r"build/(lib|bdist)[^/]*/")


def screened(installed: Packages, local: Collection[str], goal: Target) -> Packages:
    """Refuses a secret in the packages named in `local`, and drops what a code folder would."""
    if not local:
        return installed
    unwanted, secrets = _judge(installed.code, frozenset(local))
    if secrets:
        raise SettingsError(
            f"{secrets} may hold secrets, which anyone who can read the function's code would see. "
            "Move each out of its local package, or have the package's build leave it out."
        )
    if names := [x for x in unwanted if not any(map(CLUTTER.fullmatch, x.split("/")))]:
        print(
            f"Left out of the function's local packages: {names}. Name one in shared=[...] to "
            "ship it, unless it holds an installer's login.",
            file=sys.stderr,
        )
    if not unwanted:
        return installed

    def build(draft: Path) -> None:
        with zipfile.ZipFile(installed.code) as archive:
            add(draft, _without(archive, set(unwanted)))

    contents = digest([installed.contents, *unwanted])
    code = cached(goal.kind("packages"), f"{contents}.zip", build)
    return replace(installed, code=code, contents=contents)


@functools.lru_cache(maxsize=16)
def _judge(packages: Path, local: frozenset[str]) -> tuple[list[str], list[str]]:
    """The names in the zip of the files to leave out, and of the secrets among the rest."""
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(packages) as archive:
        tree, held = Path(scratch), set(archive.namelist())
        names = sorted(held.intersection(_installed_by(archive, local)))
        archive.extractall(tree, names)
        visible = list(walk(tree, is_scratch))
        withheld = for_installers(visible)
        kept = {x.relative_to(tree).as_posix() for x in visible if x.resolve() not in withheld}
        kept = {name for name in kept if not _EARLIER_BUILD.match(name)}
        secrets = [name for name in sorted(kept) if is_secret(tree / name)]
        return [name for name in names if name not in kept], secrets


def _installed_by(archive: zipfile.ZipFile, local: Collection[str]) -> Iterator[str]:
    for name in archive.namelist():
        found = re.fullmatch(r"([^/]+)-[^/]+\.dist-info/RECORD", name)
        if found and canonicalize_name(found[1]) in local:
            yield from map(recorded, archive.read(name).splitlines())


def _without(archive: zipfile.ZipFile, unwanted: set[str]) -> Iterator[tuple[str, bytes]]:
    """The other files. An unwanted file's bytecode goes too, and so does its hash."""
    for name in archive.namelist():
        if name in unwanted or _source_of(name) in unwanted:
            continue
        content = archive.read(name)
        if name.endswith(".dist-info/RECORD"):
            lines = content.splitlines(keepends=True)
            content = b"".join(line for line in lines if recorded(line) not in unwanted)
        yield name, content


def _source_of(name: str) -> str | None:
    """For `a/__pycache__/b.cpython-314.pyc`, that is `a/b.py`."""
    path = PurePosixPath(name)
    if path.parent.name != "__pycache__":
        return None
    return str(path.parent.parent / f"{path.name.rsplit('.', 2)[0]}.py")
