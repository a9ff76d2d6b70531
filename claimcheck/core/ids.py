"""Claim ids, and the keys they stand for."""

import os
import re
import unicodedata
from pathlib import Path

from claimcheck.core.errors import UsageError

CLAIMS_PREFIX = "claims/"
MAX_KEY_BYTES = 1024


def intake_prefix(name: str) -> str:
    return f"{CLAIMS_PREFIX}{name}/"


def id_of(path: Path) -> str:
    """A folder's name, or a file's without its extension."""
    named = Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would rename a link
    return named.name if named.is_dir() else named.stem


def extension_of(name: str) -> str:
    """With its dot, or empty. `.tar.gz` counts as one."""
    found = re.search(r"(?<=.)(\.tar)?\.[^.\s/]+$", name, re.IGNORECASE)
    return found[0] if found else ""


def key_for_path(path: Path, claim_id: str | None, prefix: str = CLAIMS_PREFIX) -> str:
    """The key for a file or a folder, whose own name is the default id. It keeps the extension."""
    extension = ".zip" if path.is_dir() else extension_of(path.name)
    if claim_id is None:
        claim_id = id_of(path) if path.is_dir() else path.name
    key_for(claim_id)  # an extension would hide an empty id
    if not claim_id.lower().endswith(extension.lower()):
        claim_id += extension
    return key_for(claim_id, prefix)


def key_for(claim_id: str, prefix: str = CLAIMS_PREFIX) -> str:
    """The key for a new claim, or a refusal that says what is wrong with its id."""
    key = prefix + claim_id
    if claim_id.removesuffix(".zip") in ("", ".", ".."):
        problem = "is empty or only dots"
    elif claim_id != claim_id.strip():
        problem = "starts or ends with a space"
    elif "/" in claim_id or "\\" in claim_id:
        problem = "holds a slash"
    elif any(unicodedata.category(char) in ("Cc", "Cs") for char in claim_id):
        problem = "holds a control character, or bytes that are not UTF-8"
    elif "${filename}" in claim_id:
        problem = "holds ${filename}, which S3 would replace in a form upload"
    elif len(key.encode()) > MAX_KEY_BYTES:
        problem = f"makes a key of more than {MAX_KEY_BYTES:,} bytes"
    else:
        return key
    raise UsageError(f"the claim id {claim_id[:80]!r} {problem}")
