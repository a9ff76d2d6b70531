"""A user's project on disk, and running its bundle as Lambda would."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from uv import find_uv_bin

HANDLER = "def handler(event, context):\n    return 'handled'\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def wheel(folder, source, version="1"):
    path = Path(folder, f"madeuprates-{version}-py3-none-any.whl").absolute()
    path.parent.mkdir(exist_ok=True)
    info = f"madeuprates-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("madeuprates.py", source)
        archive.writestr("madeuprates.pyi", "")
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: madeuprates\nVersion: {version}"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{info}/RECORD", "")
    return path


def uv(*arguments, cwd="."):
    """As the user runs it, with no index."""
    subprocess.run([find_uv_bin(), *arguments, "--offline", "--quiet"], cwd=cwd, check=True)


def lock(folder="."):
    uv("lock", "--no-index", f"--python={sys.executable}", cwd=folder)


def names(built):
    with zipfile.ZipFile(built.path) as archive:
        return set(archive.namelist())


def run(built, then="print(handler(None, None))"):
    """Imports the handler with only the bundle and the standard library. Gives what is printed."""
    module, _, name = built.handler.rpartition(".")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(built.path) as archive:
        archive.extractall(folder)
        code = (
            f"import importlib, sys; sys.path.insert(0, {folder!r})\n"
            f"handler = importlib.import_module({module!r}).{name}\n{then}"
        )
        command = [sys.executable, "-I", "-S", "-c", code]
        return subprocess.check_output(command, text=True, cwd=folder).strip()
