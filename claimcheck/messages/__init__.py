"""The claim check for your own messages, on any broker. It needs a bucket, but no stage."""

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
