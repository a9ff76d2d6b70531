"""Holding back Ctrl-C and its like while a child process starts."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers them afterwards. One that lands inside Popen leaves a child that nobody can stop."""
    held: list[int] = []
    # Handlers and not a signal mask, which the child would inherit.
    handlers = {
        number: signal.signal(number, lambda number, _: held.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in held:
            signal.raise_signal(each)
