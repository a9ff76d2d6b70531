"""Streams and folders of this machine, made ready to upload."""

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from claimcheck.model.errors import UsageError

Source = str | os.PathLike[str] | bytes | IO[bytes]


def rewind_if_at_end(file: IO[Any]) -> None:
    """A file that was just written would otherwise be stored as no bytes, without a word."""
    if getattr(file, "seekable", bool)() and (at := file.tell()):
        file.seek(0, os.SEEK_END)
        file.seek(0 if at == file.tell() else at)


def files_in(folder: Path) -> dict[str, Path]:
    """By name in the zip. Refuses whatever would otherwise be left out in silence."""
    files = {}
    waiting = [folder]
    while waiting:
        for path in waiting.pop().iterdir():
            name = path.relative_to(folder).as_posix()
            if name.encode(errors="replace").decode() != name:
                raise UsageError(f"the name of {path} is not UTF-8")
            if path.is_file():
                files[name] = path
            elif path.is_dir() and not path.is_symlink():
                waiting.append(path)
            else:
                raise UsageError(f"{path} is a link to a folder, a broken link or a special file")
    if not files:
        raise UsageError(f"the folder {folder} holds no files")
    return dict(sorted(files.items()))


def require_readable(path: Path) -> None:
    """Refuses a missing path, and a folder that cannot be zipped whole."""
    if not path.exists():
        raise UsageError(f"there is no file or folder {path}")
    if path.is_dir():
        files_in(path)


def zip_folder(folder: Path, into: IO[bytes]) -> None:
    # Stored, not deflated: zlib's output differs between builds, and photos do not shrink.
    with zipfile.ZipFile(into, "w") as archive:
        for name, path in files_in(folder).items():
            entry = zipfile.ZipInfo(name)  # dated 1980, whatever the file's time
            entry.create_system = 3
            entry.external_attr = 0o100644 << 16
            entry.file_size = path.stat().st_size
            with path.open("rb") as source, archive.open(entry, "w") as target:
                shutil.copyfileobj(source, target)


@contextmanager
def rereadable(source: Source) -> Iterator[IO[bytes]]:
    """The digest goes in the first request, so every source has to be read twice."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source)
    elif isinstance(source, str | os.PathLike) and Path(source).is_file():
        with Path(source).open("rb") as file:
            yield file
    else:
        with tempfile.TemporaryFile() as spool:
            if not isinstance(source, str | os.PathLike):
                if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
                    raise UsageError(
                        "a payload is bytes, a path or a binary stream, opened with 'rb'"
                    )
                rewind_if_at_end(source)
                shutil.copyfileobj(source, spool)
            elif Path(source).is_dir():
                zip_folder(Path(source), spool)
            else:  # a named pipe, or nothing at all, which `open` reports
                with Path(source).open("rb") as pipe:
                    shutil.copyfileobj(pipe, spool)
            spool.seek(0)
            yield spool
