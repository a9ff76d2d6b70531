"""What a consumer has one row for, and what that decides about its resources."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unit:
    # A change of unit makes a new ledger, or old and new code would lease different rows for one
    # key. These are part of logical ids, so a change here would strand the rows.
    ledger_id: str
    s3_events: tuple[str, ...]
    actions: tuple[str, ...]  # those whose event can start a new run
    # What it adds to the coverage parameter, whose date must move when the ledger starts empty.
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
# These two are always steps, and hear nothing from S3.
PARTS = Unit("PartLedger", (), (), {"unit": "parts"})
PARTS_OF_A_KEY = Unit("KeyPartLedger", (), (), {"unit": "parts of a key"})
