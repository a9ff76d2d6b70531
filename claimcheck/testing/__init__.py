"""Testing one handler with `run`, or several with `Stage`: no emulator, no AWS."""

import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from claimcheck.model.checks import Check
from claimcheck.model.errors import Reject, Unprocessable
from claimcheck.model.labels import MESSAGE_METADATA, Message
from claimcheck.runtime.claim import run_handler
from claimcheck.runtime.entry import handler_in
from claimcheck.runtime.results import storable
from claimcheck.testing.claims import LocalPayload

if TYPE_CHECKING:
    from claimcheck.testing.stage import Stage
else:

    def __getattr__(name: str) -> type:
        """`Stage` loads botocore, which `run` does without."""
        if name != "Stage":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from claimcheck.testing.stage import Stage

        return Stage


__all__ = ["Handled", "Stage", "run"]


@dataclass(frozen=True)
class Handled:
    result: Any  # as the ledger would give it back
    outputs: dict[str, bytes] = field(default_factory=dict)  # by name


def run(
    handler: Callable[..., Any],
    payload: bytes,
    type: str | None = None,
    *,
    key: str = "claims/test.zip",
    tags: Mapping[str, str] | None = None,
    metadata: Mapping[str, str] | None = None,
    upstream: Mapping[str, Handled] | None = None,
    message: Message | None = None,
    note: object = None,
    answer: object = None,
) -> Handled:
    """Runs a `@consumer` handler once. What it raises is raised; so is `Reject`, for a result
    that could not be stored. `upstream` holds, by name, what the consumers before it gave."""
    check = Check("test-bucket", key, "test-version", len(payload), datetime.now(UTC))
    with tempfile.TemporaryDirectory(prefix="claimcheck-test-") as scratch:
        local = LocalPayload(check, payload, type, tags or {}, metadata or {})
        if message:
            local.stored_headers = local.headers()
            local.stored_headers["Metadata"][MESSAGE_METADATA] = message.pack()
        claim, outputs = local.claim(Path(scratch))
        claim.note, claim.answer = json.loads(storable(note)), json.loads(storable(answer))
        for name, each in (upstream or {}).items():
            claim.upstream[name] = local.upstream(
                claim, json.loads(storable(each.result)), each.outputs
            )
        try:
            result, _ = run_handler(handler_in(handler), claim)
        except Unprocessable as failure:
            raise Reject(failure.detail) from None
        return Handled(json.loads(result), {k: path.read_bytes() for k, path in outputs.items()})
