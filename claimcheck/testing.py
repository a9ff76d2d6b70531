"""Testing a handler with bytes and a type: no emulator, no AWS."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import IO, Any

from claimcheck.consuming.claim import Claim, run_handler
from claimcheck.consuming.lambda_entry import ConsumerFunction
from claimcheck.core.checks import Check
from claimcheck.core.claim_types import TYPE_TAG
from claimcheck.core.errors import Reject, Unprocessable
from claimcheck.core.output_keys import output_key

__all__ = ["Handled", "run"]


@dataclass(frozen=True)
class Handled:
    result: Any  # as the ledger would give it back
    outputs: dict[str, bytes] = field(default_factory=dict)  # by name


def run(
    handler: ConsumerFunction,
    payload: bytes,
    type: str | None = None,
    *,
    key: str = "claims/test.zip",
    tags: Mapping[str, str] | None = None,
    metadata: Mapping[str, str] | None = None,
    upstream: Mapping[str, Handled] | None = None,
) -> Handled:
    """Runs a `@consumer` handler once. What it raises is raised; so is `Reject`, for a result
    that could not be stored. `upstream` holds, by name, what the consumers before it gave."""
    check = Check("test-bucket", key, "test-version", len(payload), datetime.now(UTC))
    store = _InMemory(check, payload, dict(metadata or {}))
    earlier = {
        name: (each.result, {k: _InMemory(check, v, {}) for k, v in each.outputs.items()})
        for name, each in (upstream or {}).items()
    }
    claim = Claim(store, store, {**(tags or {}), **({TYPE_TAG: type} if type else {})}, earlier)
    try:
        result, _ = run_handler(handler.__wrapped__, claim)
    except Unprocessable as failure:
        raise Reject(failure.detail) from None
    return Handled(json.loads(result), store.outputs)


class _InMemory:
    def __init__(self, check: Check, payload: bytes, metadata: dict[str, str]) -> None:
        self.check = check
        self.size = check.size
        self.outputs: dict[str, bytes] = {}
        self._payload = payload
        self._metadata = metadata

    def headers(self) -> dict[str, Any]:
        return {"Metadata": self._metadata}

    def fetch(self, file: IO[bytes] | None) -> str:
        if file:
            file.write(self._payload)
        return "length_only"

    def write(self, name: str, data: bytes | IO[bytes], content_type: str | None) -> str:
        self.outputs[name] = data if isinstance(data, bytes) else data.read()
        return output_key(self.check.key, self.check.version_id, name)

    def copy(self, name: str, headers: dict[str, Any], tags: dict[str, str]) -> str:
        return self.write(name, self._payload, None)
