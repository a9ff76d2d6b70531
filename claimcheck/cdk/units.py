"""What a consumer has one row for, and what that decides about its resources."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unit:
    # The ledger's construct id. A change of unit makes a new ledger, or old and new code would
    # lease different rows for one key. The id is part of a logical id, so editing it would strand
    # the rows.
    ledger_id: str
    s3_events: tuple[str, ...]
    actions: tuple[str, ...]  # the S3 actions whose event can start a new run
    # What the unit adds to the coverage parameter, whose date must move when a new ledger starts.
    coverage: dict[str, str]


VERSION = Unit("Ledger", ("Object Created",), ("s3:PutObject",), {})
KEY = Unit(
    "KeyLedger",
    ("Object Created", "Object Deleted", "Object Tags Added", "Object Tags Deleted"),
    (
        *("s3:PutObject", "s3:DeleteObject", "s3:DeleteObjectVersion"),
        *("s3:PutObjectTagging", "s3:PutObjectVersionTagging"),
        *("s3:DeleteObjectTagging", "s3:DeleteObjectVersionTagging"),
    ),
    {"unit": "key"},
)
FOLDER = Unit(
    "FolderLedger",
    ("Object Created", "Object Deleted"),
    ("s3:PutObject",),  # a removal can end a folder's wait, but never runs it again
    {"unit": "folder"},
)
# Consumers of parts are always steps, so they get no events from S3.
PARTS = Unit("PartLedger", (), (), {"unit": "parts"})
PARTS_OF_A_KEY = Unit("KeyPartLedger", (), (), {"unit": "parts of a key"})
