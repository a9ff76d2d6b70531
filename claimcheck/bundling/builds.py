"""Keeps the build of a user's local package from writing in its folder.

uv builds a package where it lies, and so a build can read Git's tags and ignore rules. But
setuptools would then work in `build/` and `*.egg-info` there, and pack whatever an earlier build
left in them, such as a file that has since been deleted.
"""

import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from claimcheck.bundling.workspaces import read_toml


def build_flags(local: Mapping[Path, str], scratch: Path) -> Iterator[str]:
    """Yields uv's flags for building local packages.

    Each package gets a build folder of its own, since setuptools packs all that is in one.
    """
    for folder, name in local.items():
        # Only the user's own packages are built, since a build here makes binaries for here.
        yield f"--no-binary={name}"
        system = read_toml(folder / "pyproject.toml").get("build-system", {})
        if "build-backend" not in system or "setuptools" in str(system):
            option = shlex.join(["build", f"--build-base={scratch / 'builds' / name}"])
            yield f"--config-settings-package={name}:--build-option={option}"


@contextmanager
def tidying(local: Iterable[Path]) -> Iterator[None]:
    """Removes the work folder that PDM's backend makes in a package, which no setting moves."""
    absent = [path for folder in local if not (path := folder / ".pdm-build").exists()]
    try:
        yield
    finally:
        for path in absent:
            shutil.rmtree(path, ignore_errors=True)


def build_variables(scratch: Path) -> dict[str, str]:
    """Returns variables that move setuptools' `*.egg-info`, which no build option can move."""
    (eggs := scratch / "eggs").mkdir(exist_ok=True)
    settings = scratch / "setuptools.cfg"
    escaped = str(eggs).replace("%", "%%")
    settings.write_text(f"[egg_info]\negg_base = {escaped}\n", encoding="utf-8")
    return {"DIST_EXTRA_CONFIG": str(settings)}
