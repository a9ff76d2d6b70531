"""Names: a claim's id and key, its type, and the keys of its outputs."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import quote, unquote

from claimcheck.model.errors import Unprocessable, UsageError
from claimcheck.model.states import Reason

CLAIMS_PREFIX = "claims/"
MAX_KEY_BYTES = 1024


def intake_prefix(name: str) -> str:
    return f"{CLAIMS_PREFIX}{name}/"


def id_of(path: Path) -> str:
    """A folder's name, or a file's without its extension."""
    named = Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would rename a link
    return named.name if named.is_dir() else named.stem


def extension_of(name: str) -> str:
    """Returns a name's extension with its dot, or "". `.tar.gz` counts as one extension."""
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


TYPE_TAG = "claim-type"


def names_the_type(name: str) -> bool:
    return re.sub(r"[\s_-]", "", name).lower() == "claimtype"


def declared_types(pairs: Mapping[str, str]) -> set[str]:
    """Every distinct value given under a spelling of the name. A blank one says nothing."""
    return {value.strip().lower() for name, value in pairs.items() if names_the_type(name)} - {""}


def listed_type(declared: set[str], known: Collection[str]) -> str:
    first, *others = sorted(declared)
    if others:
        values = " and ".join(map(repr, [first, *others]))
        raise Unprocessable(Reason.UNKNOWN_TYPE, f"spellings of {TYPE_TAG} disagree: {values}")
    if first not in known:
        raise Unprocessable(Reason.UNKNOWN_TYPE, _not_listed(first, known))
    return first


def requested_type(text: str | None, known: Collection[str]) -> str | None:
    """A type as a person or a producer gave it, cleaned up or refused."""
    if text is None:
        if known:
            raise UsageError(f"give the claim a type, one of: {', '.join(known)}")
        return None
    cleaned = text.strip().lower()
    if cleaned not in known:
        raise UsageError(_not_listed(text, known))
    return cleaned


def _not_listed(value: str, known: Collection[str]) -> str:
    if not known:
        return f"the type {value!r} is unknown, since the stage lists no types"
    return f"the type {value!r} is not one of: {', '.join(known)}"


# When the payload was uploaded: "<epoch seconds> <sequencer>". Outputs outlive the bucket's
# listing, and the order in which they were written says nothing about which version is newest.
ORDER_METADATA = "claimcheck-uploaded"
_MAX_NAME_BYTES = 200


def output_prefix(key: str) -> str:
    """Returns the prefix of a key's outputs.

    It is readable, leaves room within a 1,024-byte key, and is never a prefix of another key's.
    """
    readable = key.encode()[:640].decode(errors="ignore")
    return f"{readable}~{hashlib.sha256(key.encode()).hexdigest()[:16]}/"


def version_prefix(key: str, version_id: str) -> str:
    return f"{output_prefix(key)}{quote(version_id, safe='')}/"


def version_and_name(key: str, stored_as: str) -> tuple[str, str]:
    """Splits an output's stored key into its payload's version id and its own name."""
    version_id, _, name = stored_as.removeprefix(output_prefix(key)).partition("/")
    return unquote(version_id), name


def manifest_key(key: str, folder: str) -> str:
    """Returns a manifest's key.

    It lies beside its run's folder of outputs, so that it is never taken for an output.
    """
    return f"{version_prefix(key, f'{folder}~manifest')}outputs.json"


def payload_of(folder: str) -> str:
    """The version id in the name of a run's folder of outputs. See `Row.run_folder`."""
    return folder.partition("~")[0]


def output_key(key: str, version_id: str, name: object) -> str:
    if not isinstance(name, str):
        raise Unprocessable(
            Reason.REJECTED, f"an output's name must be text, not {type(name).__name__}"
        )
    if re.search(r"[\ud800-\udfff]", name[:_MAX_NAME_BYTES]):
        raise Unprocessable(Reason.REJECTED, "an output's name holds bytes that are not UTF-8")
    if not 0 < len(name[: _MAX_NAME_BYTES + 1].encode(errors="replace")) <= _MAX_NAME_BYTES:
        raise Unprocessable(
            Reason.REJECTED, f"an output's name must be 1 to {_MAX_NAME_BYTES} bytes"
        )
    return version_prefix(key, version_id) + name
