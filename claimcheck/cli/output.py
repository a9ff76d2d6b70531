"""Printing. Whatever a key or a tag holds, it comes out as plain text."""

import io
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import IO, TYPE_CHECKING, Any

from claimcheck.model.text import plain

if TYPE_CHECKING:  # rich is slow to load, so only what draws with it imports it
    from rich.progress import Progress


def say(line: str = "") -> None:
    print(plain(line))


def say_steps(label: str, steps: str) -> None:
    """Lines of advice and commands, lined up after the label."""
    for index, line in enumerate(steps.split("\n")):
        say(f"{' ' * len(label) if index else label} {line}")


def notify(line: str) -> None:
    print(plain(line), file=sys.stderr, flush=True)


def confirm(question: str, refusal: str) -> None:
    print(plain(question), "[y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        notify(f"{refusal} To go ahead without being asked, give --yes.")
        sys.exit(1)


def print_bytes(file: IO[bytes]) -> None:
    """Prints the bytes unchanged, except on a terminal, where control characters are escaped."""
    if sys.stdout.isatty():
        for line in io.TextIOWrapper(file, "utf-8", "backslashreplace"):
            say(line.removesuffix("\n").expandtabs())
    else:
        shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_items(items: Iterable[Any]) -> None:
    print_json({"items": [asdict(item) for item in items]})


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain("" if cell is None else str(cell))) for cell in row))
    # Piped output is never wrapped, so that grep finds a whole key.
    Console(width=None if sys.stdout.isatty() else 100_000).print(table)


def progress_bar(*, of_bytes: bool) -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if of_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def until_pipe_closes() -> Iterator[None]:
    """Ends the output quietly if its reader, such as `head`, closes the pipe."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def stream_items(items: Iterable[dict[str, Any]], **first: Any) -> None:
    """Prints JSON an item at a time, to spare memory. `first` holds the object's other fields."""
    print(json.dumps(first | {"items": []}).removesuffix("]}"), end="")
    for index, item in enumerate(items):
        print(f"{',' if index else ''}\n  {json.dumps(item)}", end="")
    print("\n]}")
