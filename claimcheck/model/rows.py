"""Where a version stands with a consumer: its state, its row, and what its upstreams add."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, Self

from claimcheck.model.config import ConsumerConfig


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    RETRYING = "retrying"
    WAITING = "waiting"  # for an upstream. Never stored, but derived from its row
    DEAD = "dead"
    DONE = "done"
    SKIPPED = "skipped"
    DISCARDED = "discarded"
    ERASED = "erased"  # no write leaves it


FINAL = (State.DONE, State.SKIPPED, State.DISCARDED, State.ERASED)


class Reason(StrEnum):
    FAILED = "failed"  # only on a row that is retrying, never on a letter
    MALFORMED_CHECK = "malformed_check"
    PAYLOAD_MISSING = "payload_missing"
    PAYLOAD_UNREADABLE = "payload_unreadable"
    BUCKET_NOT_ALLOWED = "bucket_not_allowed"
    TOO_LARGE = "too_large"
    UNKNOWN_TYPE = "unknown_type"
    UNTAGGED = "untagged"
    CHECKSUM_MISMATCH = "checksum_mismatch"
    REJECTED = "rejected"
    RETRIES_EXHAUSTED = "retries_exhausted"
    CRASHED = "crashed"
    UNDELIVERABLE = "undeliverable"
    RECEIVES_EXHAUSTED = "receives_exhausted"


Identity = tuple[str, str]  # key, version id


@dataclass(frozen=True)
class Row:
    key: str
    version_id: str
    state: State = State.PENDING
    attempts: int = 0
    failures: int = 0  # attempts spent of `max_attempts`
    open_leases: int = 0  # leases taken since the last recorded outcome
    lease_token: str | None = None
    lease_until: float = 0
    reopened: bool = False
    reason: str | None = None
    detail: str | None = None
    integrity: str | None = None
    result: Any = None
    letter_failures: int = 0  # above 0, the version has died, and only its letter is still to send
    reopened_at: float = 0  # when an operator last sent it back; any older letter is out of date
    commits: int = 0
    deaths: int = 0
    basis: dict[str, int] = field(default_factory=dict)  # its upstreams' commits, as it read them
    outputs: dict[str, str] | None = None  # version ids by name; None if they were not recorded
    uploaded: str | None = None  # the payload's place among its key's versions
    sealed_until: float = 0  # till then the sweep may delete the payload, so it cannot be reopened
    revision: int = 0  # counts the writes
    updated_at: int | None = None  # None if the table has no such row
    expires_at: int | None = None

    @property
    def identity(self) -> Identity:
        return self.key, self.version_id

    @classmethod
    def from_item(cls, item: dict[str, dict[str, Any]]) -> Self:
        """An attribute that the item lacks has its field's default."""
        stored = {name: next(iter(value.values())) for name, value in item.items()}
        stored.setdefault("commits", stored.get("state") == State.DONE)  # format 1 had no count
        return cls(**{k: read(stored[k]) for k, read in _READERS.items() if k in stored})


_JSON_FIELDS = ("result", "basis", "outputs")
_READ_AS: dict[Any, Any] = {State: State, bool: bool, int: int, int | None: int, float: float}
_READERS = {
    each.name: json.loads if each.name in _JSON_FIELDS else _READ_AS.get(each.type, str)
    for each in fields(Row)
}


Basis = dict[str, int]  # each upstream's count of commits


def basis_of(upstreams: Mapping[str, Row]) -> Basis:
    return {name: row.commits for name, row in upstreams.items()}


def is_newer(basis: Basis, than: Basis) -> bool:
    return any(commits > than.get(name, 0) for name, commits in basis.items())


@dataclass(frozen=True)
class Position:
    """A consumer's state for one version, with its upstreams taken into account."""

    state: State
    because_of: dict[str, State] = field(default_factory=dict)  # the upstreams at the root of it
    behind: bool = False  # done, but due to run again on its upstreams' newer commits

    @property
    def settled(self) -> bool:
        """Whether nothing more will happen to it without an operator."""
        if self.state == State.WAITING:
            return State.DEAD in self.because_of.values()
        return self.state in (*FINAL, State.DEAD) and not self.behind


def position(name: str, configs: Mapping[str, ConsumerConfig], rows: Mapping[str, Row]) -> Position:
    """`rows` holds one version's row for this consumer and for everything before it."""
    row, upstreams = rows[name], {each: rows[each] for each in configs[name].after}
    undone = [each for each, upstream in upstreams.items() if upstream.state != State.DONE]
    if not undone:
        behind = row.state == State.DONE and is_newer(basis_of(upstreams), row.basis)
        return Position(row.state, behind=behind)
    if row.state in FINAL or (row.state == State.RUNNING and row.lease_until > time.time()):
        return Position(row.state)
    roots: dict[str, State] = {}
    for each in undone:
        earlier = position(each, configs, rows)
        roots |= earlier.because_of or {each: earlier.state}
    ended = {each: state for each, state in roots.items() if state in FINAL}
    return Position(State.SKIPPED, ended) if ended else Position(State.WAITING, roots)
