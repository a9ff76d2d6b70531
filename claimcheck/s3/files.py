"""Streams and folders of this machine: made ready to upload, or lent to a handler."""

import io
import os
import secrets
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from claimcheck.model.errors import UsageError

Source = str | os.PathLike[str] | bytes | IO[bytes]


def rewind_if_at_end(file: IO[Any]) -> None:
    """Rewinds a file that is at its end, since one just written would be stored as empty."""
    if getattr(file, "seekable", bool)() and (at := file.tell()):
        file.seek(0, os.SEEK_END)
        file.seek(0 if at == file.tell() else at)


_LENT = "claimcheck-lent-"
_TOKEN = secrets.token_hex(8)  # containers that share a folder can have the same process ids


def _ours() -> str:
    """Returns the prefix of this process's lock files, which it cannot test and has to skip."""
    return f"{_LENT}{_TOKEN}-{os.getpid()}-"


@contextmanager
def lent_folder() -> Iterator[Path]:
    """A private folder beside a lock file. The system frees the lock if this process is killed."""
    while True:
        with tempfile.NamedTemporaryFile(prefix=_ours(), suffix=".lock", delete=False) as lock:
            os.lockf(lock.fileno(), os.F_LOCK, 0)
            if not Path(lock.name).exists():  # another process removed it before it was locked
                continue
            try:
                (folder := Path(lock.name).with_suffix("")).mkdir(0o700)
                yield folder
            finally:
                _remove_lent(Path(lock.name))
            return


def remove_abandoned_folders() -> None:
    """Removes what killed processes of this user left, and nothing that a living one holds."""
    with suppress(OSError):  # a read-only container may have no temporary folder
        for path in Path(tempfile.gettempdir()).glob(f"{_LENT}*.lock"):
            with suppress(OSError):
                if path.name.startswith(_ours()) or path.lstat().st_uid != os.getuid():
                    continue
                with path.open("r+b") as lock:
                    os.lockf(lock.fileno(), os.F_TLOCK, 0)
                    _remove_lent(path)


def _remove_lent(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    if not lock.with_suffix("").exists():  # otherwise the lock file stays, for a later try
        lock.unlink(missing_ok=True)


def files_in(folder: Path) -> dict[str, Path]:
    """Returns a folder's files by their names in its zip. Refuses any that would be left out."""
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


_spoiled: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()  # pipes that a failed call has read


@contextmanager
def _spooled(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Copies a stream to a temporary file.

    After a failure, a retry reads the same bytes or is refused. It never stores only the rest.
    """
    if not hasattr(stream, "read") or isinstance(stream, io.TextIOBase):
        raise UsageError("a payload is bytes, a path or a binary stream, opened with 'rb'")
    rewind_if_at_end(stream)
    start = stream.tell() if getattr(stream, "seekable", bool)() else None
    if isinstance(stream, Hashable) and stream in _spoiled:
        raise UsageError("a call that failed has already read from this pipe, so open it afresh")
    with tempfile.TemporaryFile() as spool:
        try:
            shutil.copyfileobj(stream, spool)
            if start is None and not spool.tell():
                raise UsageError('the pipe is empty or was already read. For no bytes, pass b""')
            spool.seek(0)
            yield spool
        except BaseException:
            with suppress(OSError, ValueError, TypeError):  # the first error is the one to report
                _spoiled.add(stream) if start is None else stream.seek(start)
            raise


@contextmanager
def rereadable(source: Source) -> Iterator[IO[bytes]]:
    """Opens a source as a file that can be read twice: once for its digest, once to upload it."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source)
    elif not isinstance(source, str | os.PathLike):
        with _spooled(source) as spool:
            yield spool
    elif Path(source).is_dir():
        with tempfile.TemporaryFile() as spool:
            zip_folder(Path(source), spool)
            spool.seek(0)
            yield spool
    else:  # a file, a named pipe, or nothing at all, which `open` reports
        with Path(source).open("rb") as file, ExitStack() as stack:
            yield file if Path(source).is_file() else stack.enter_context(_spooled(file))
