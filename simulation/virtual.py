"""Gives claimcheck's modules the virtual clock, the seeded chance, and no threads or files."""

import io
import itertools
import random
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Self

from simulation.scheduler import Scheduler, current


class _Task:
    def __init__(self, work: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._work, self._arguments = work, arguments
        self._ran, self._value = False, None
        self._error: Exception | None = None

    def run(self) -> None:
        if not self._ran:
            self._ran = True
            try:
                self._value = self._work(*self._arguments)
            except Exception as error:
                self._error = error

    def result(self) -> Any:
        self.run()
        if self._error:
            raise self._error
        return self._value


class _Pool:
    """Runs a task on its caller's own turn: at once, or as late as a thread could."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._tasks: list[_Task] = []

    def __enter__(self) -> Self:
        return self

    def submit(self, work: Callable[..., Any], *arguments: Any) -> _Task:
        self._tasks.append(task := _Task(work, arguments))
        if self._rng.random() < 0.5:
            task.run()
        return task

    def map(self, work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return list(map(work, items))

    def __exit__(self, *error: object) -> None:
        for task in self._tasks:
            task.run()


_REAL = {
    "time": time,
    "random": random,
    "secrets": secrets,
    "tempfile": tempfile,
    "shutil": shutil,
    "ThreadPoolExecutor": ThreadPoolExecutor,
}


@contextmanager
def virtual(scheduler: Scheduler, rng: random.Random) -> Iterator[None]:
    tokens = itertools.count(1)
    fakes = {
        "time": SimpleNamespace(
            time=lambda: scheduler.now + current().skew,
            monotonic=lambda: scheduler.now,
            sleep=scheduler.sleep,
        ),
        "random": rng,
        "secrets": SimpleNamespace(token_hex=lambda size: f"t{next(tokens)}"),
        "tempfile": SimpleNamespace(TemporaryFile=io.BytesIO, gettempdir=str),
        "shutil": SimpleNamespace(disk_usage=lambda path: SimpleNamespace(total=2**30)),
        "ThreadPoolExecutor": lambda threads: _Pool(rng),
    }
    places = [
        (module, name)
        for path, module in list(sys.modules.items())
        if path.startswith("claimcheck.")
        for name, real in _REAL.items()
        if vars(module).get(name) is real
    ]
    for module, name in places:
        setattr(module, name, fakes[name])
    try:
        yield
    finally:
        for module, name in places:
            setattr(module, name, _REAL[name])
