"""What a mirror's handler writes to: an index or a table, outside the stage."""

from dataclasses import dataclass

from simulation.mirrors.world import Content
from simulation.record import Facts


@dataclass(frozen=True)
class Entry:
    content: Content = None
    writer: Facts | None = None
    is_late: bool = False  # its writer had lost its lease by then


class Store:
    def __init__(self, *, drops_repeats: bool) -> None:
        self._drops_repeats = drops_repeats
        self._entries: dict[str, Entry] = {}
        self._idempotency_keys: set[str] = set()

    def entry(self, key: str) -> Entry:
        return self._entries.get(key, Entry())

    def write(self, key: str, entry: Entry, idempotency_key: str) -> bool:
        """Whether it took effect."""
        if self._drops_repeats and idempotency_key in self._idempotency_keys:
            return False
        self._idempotency_keys.add(idempotency_key)
        self._entries[key] = entry
        return True
