"""Checks in your own messages, for any broker. It needs a bucket, and no stage."""

from claimcheck.messages.store import CheckedIn, Store
from claimcheck.messages.wire import (
    BucketNotAllowed,
    ChecksumMismatch,
    NotACheck,
    PayloadMissing,
    PayloadUnreadable,
    RedeemError,
    TooLarge,
)

__all__ = [
    "BucketNotAllowed",
    "CheckedIn",
    "ChecksumMismatch",
    "NotACheck",
    "PayloadMissing",
    "PayloadUnreadable",
    "RedeemError",
    "Store",
    "TooLarge",
]
