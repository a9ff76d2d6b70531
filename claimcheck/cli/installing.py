"""A handler's own packages, installed for this machine as they are for its function."""

import os
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

from claimcheck.bundling.project import project_root
from claimcheck.cli.handlers import modules_in, shared_by
from claimcheck.cli.output import notify
from claimcheck.model.errors import ClaimCheckError, SettingsError

_INSTALLERS = ("uv", "filelock", "packaging")  # these come with the extra `cdk`


def importing_first(packages: Path | None, python_path: str | None) -> dict[str, str]:
    """The variables with which a new Python prefers these packages to those that are installed."""
    return {"PYTHONPATH": os.pathsep.join(str(each) for each in (packages, python_path) if each)}


class HandlerPackages:
    """Installs the packages of a handler that `locate` found. They last as long as `scratch`."""

    def __init__(self, consumer: str, top: Path, handler: str, scratch: Path) -> None:
        self._consumer, self._top, self._scratch = consumer, top, scratch
        self._folder = top.joinpath(*handler.split(".")[:-2])
        self.watched: list[Path] = []  # the files and folders that the packages came from

    def install(self) -> Path | None:
        """Installs the packages, and returns their folder.

        Returns None for a handler that runs on the packages that are already installed.
        """
        if not all(map(find_spec, _INSTALLERS)):
            if any((self._folder / x).is_file() for x in ("requirements.txt", "pyproject.toml")):
                notify(
                    f"{self._consumer} runs on the packages that are installed here. To have its "
                    "own installed, add the extra `cdk` to claimcheck-aws."
                )
            return None
        try:
            return self._install()
        except SettingsError as error:
            for line in str(error).splitlines():
                notify(line)
            raise ClaimCheckError(
                f"the packages of {self._consumer} cannot be installed. To run it on those that "
                "are installed here, give --no-install"
            ) from None

    def _install(self) -> Path | None:
        from claimcheck.bundling.needs import needs_of
        from claimcheck.bundling.packages import packages, target

        root = project_root(self._folder)
        folders = [self._folder, *filter(Path.is_dir, shared_by(self._consumer, root))]
        code = {
            self._name_of(path, folder, root): path.read_bytes()
            for folder in folders
            for path in modules_in(folder)
        }
        needs = needs_of(folders, root, code, sys.executable)
        locks = filter(None, [*needs.locks.values(), needs.around])
        self.watched = [*needs.files, *needs.local, *(lock.path for lock in locks)]
        if not needs.files:
            return None
        installed = packages(needs, root, target(True))
        # A copy, since the cache may drop its zips while a worker still runs.
        if not (tree := self._scratch / installed.contents[:16]).exists():
            for archive in (installed.code, installed.models):
                with zipfile.ZipFile(archive) as opened:
                    opened.extractall(tree)
            for path in tree.rglob("*"):
                path.chmod(0o755)  # as in the bundle, where a package may run a program of its own
        return tree

    def _name_of(self, path: Path, folder: Path, root: Path) -> str:
        top = next(x for x in (self._top, root, folder.parent) if path.is_relative_to(x))
        return path.relative_to(top).as_posix()
