"""What an erasure deleted, and what remains of the claim."""

from dataclasses import asdict, dataclass
from typing import Any

from claimcheck.ops.erasure import Erasure, Remainder, Trace, out_of_reach
from claimcheck.stage.deployment import Deployment


@dataclass(frozen=True)
class Receipt:
    """The fields of `erase --json`."""

    key: str
    dry_run: bool
    finished: bool
    deleted: list[Trace]
    remaining: list[dict[str, Any]]  # each has a kind, a detail and an until


def receipt(
    deployment: Deployment,
    erasure: Erasure,
    deleted: list[Trace],
    *,
    dry_run: bool = False,
    finished: bool = False,
) -> Receipt:
    remaining = [
        *(asdict(each) | {"detail": why, "until": None} for each, why in erasure.left.items()),
        *(asdict(_in_a_mirror(name)) for name in erasure.mirrors_to_hear),
        *map(asdict, out_of_reach(deployment, erasure.key)),
    ]
    return Receipt(erasure.key, dry_run, finished, deleted, remaining)


def _in_a_mirror(name: str) -> Remainder:
    detail = (
        f"The mirror {name} holds the key, and its row the last result, until its handler has run "
        "the deletion. `claimcheck status` then shows it as done."
    )
    return Remainder("mirror", detail, None)
