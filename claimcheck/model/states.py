"""The states and reasons that users see, in `status`, on letters and in events."""

from enum import StrEnum


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    RETRYING = "retrying"
    DEFERRED = "deferred"
    WAITING = (
        "waiting"  # for an upstream, a version or a member. No row has it: the judge derives it
    )
    UNCLAIMED = "unclaimed"  # no consumer covers the version, so there is no row
    DEAD = "dead"
    DONE = "done"
    SKIPPED = "skipped"
    DISCARDED = "discarded"
    ERASED = "erased"


class Unit(StrEnum):
    """What one row of a consumer's ledger stands for."""

    VERSION = "version"
    KEY = "key"
    FOLDER = "folder"


FINAL = (State.DONE, State.SKIPPED, State.DISCARDED, State.ERASED)
ENDED = (*FINAL, State.DEAD)  # such a version no longer holds up the next


class Reason(StrEnum):
    # A dead letter gives one of these.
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
    WAIT_EXPIRED = "wait_expired"
    INCOMPLETE = "incomplete"
    PARTS_FAILED = "parts_failed"
    OBSOLETE = "obsolete"
    UNDELIVERABLE = "undeliverable"
    RECEIVES_EXHAUSTED = "receives_exhausted"
    # Only a row gives these.
    UNREADABLE_ROW = "unreadable_row"
    FAILED = "failed"
    UNFINISHED = "unfinished"
    OVERTAKEN = "overtaken"
    SUPERSEDED = "superseded"
    DELETED = "deleted"
    BY_HANDLER = "by_handler"
    LATER = "later"
    THROTTLED = "throttled"
    RATE_LIMITED = "rate_limited"
    PARTS = "parts"


WAITS = (Reason.LATER, Reason.THROTTLED, Reason.RATE_LIMITED, Reason.PARTS)
BY_AWS = (Reason.UNDELIVERABLE, Reason.RECEIVES_EXHAUSTED)  # no delivery wrote such a letter
