"""Tells what a write to a ledger did, by comparing the item before it with the item after."""

import json
from enum import StrEnum

from claimcheck.testing.stand_ins.dynamodb import Item

FINAL = ("done", "skipped", "discarded", "erased")
ENDED = (*FINAL, "dead")
PASSED_OVER = ("superseded", "deleted")  # the reasons for which "latest" skips a version


class Write(StrEnum):
    NOTE = "note"  # a place in the line, a hop, a seal or an expiry. The work stands where it did
    LEASE = "lease"
    RENEWAL = "renewal"
    GIVING_BACK = "giving back"  # of a lease, with no outcome
    DOOM = "doom"  # a death is settled, and its letter is still to send
    OUTCOME = "outcome"
    RESTART = "restart"
    NEW_RUN_OF_THE_DEAD = "new run"  # which still waits for a redrive
    PASSING_OVER = "passing over"
    DISCARD = "discard"
    ERASURE = "erasure"
    UNKNOWN = "unknown"


def kind_of(old: Item, new: Item) -> Write:
    def changed(*names: str) -> bool:
        return any(old.get(name) != new.get(name) for name in names)

    before, after = text_of(old, "state"), text_of(new, "state")
    if after == "pending" and (changed("reopened_at", "reruns") or before in ENDED):
        return Write.RESTART
    if after == "running" and changed("lease_token"):
        return Write.LEASE
    if before == after:
        if changed("reruns"):
            return Write.NEW_RUN_OF_THE_DEAD
        if after == "running" and changed("letter_failures", "open_leases"):
            return Write.DOOM
        return Write.RENEWAL if after == "running" and changed("lease_until") else Write.NOTE
    if after in ("discarded", "erased"):
        return Write.DISCARD if after == "discarded" else Write.ERASURE
    if after == "skipped" and reason_of(new) in PASSED_OVER:
        return Write.PASSING_OVER
    if before == "running":  # an outcome keeps its token, so that its writer can recognise it
        return Write.OUTCOME if "lease_token" in new else Write.GIVING_BACK
    return Write.UNKNOWN


def inputs_of(item: Item) -> dict[str, int]:
    """The count of each upstream's commits that its run is for. The other entries hold dates."""
    basis = json.loads(text_of(item, "began_on") or "{}")
    return {name: count for name, count in basis.items() if not name.endswith("@")}


def text_of(item: Item, name: str) -> str | None:
    return item[name]["S"] if name in item else None


def reason_of(item: Item) -> str | None:
    """One that means no trouble is stored apart, so that the index does not hold it."""
    return text_of(item, "reason") or text_of(item, "quiet_reason")


def number_of(item: Item, name: str) -> float:
    return float(item[name]["N"]) if name in item else 0
