"""The tags and user metadata that a producer or an intake adds to a payload."""

import base64
import json
import re
import unicodedata
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.charset import Charset
from email.errors import MessageError
from email.header import decode_header, make_header
from typing import Any, Self

from claimcheck.model.errors import UsageError
from claimcheck.model.names import TYPE_TAG, names_the_type

MAX_TAGS = 9  # S3 takes 10, and the type is one
MAX_METADATA_BYTES = 2048 - len("sha256") - 64
# In the payload's own metadata, a message has the payload's readers and is deleted with it.
MESSAGE_METADATA = "claimcheck-message"
Attributes = Mapping[str, str | bytes]


@dataclass(frozen=True)
class Message:
    """What a message to an intake said beside its payload."""

    attributes: Attributes = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)

    def pack(self) -> str:
        """Encodes the message as ASCII that a header and a message attribute carry unchanged."""
        attributes = {
            name: value if isinstance(value, str) else {"base64": base64.b64encode(value).decode()}
            for name, value in self.attributes.items()
        }
        text = json.dumps({"attributes": attributes, "fields": self.fields}, separators=(",", ":"))
        return base64.b64encode(zlib.compress(text.encode(), 9)).decode()

    @classmethod
    def unpack(cls, packed: str | bytes) -> Self | None:
        """Decodes a packed message. Returns None for anything that `pack` did not write."""
        with suppress(zlib.error, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            # SQS's limit, with room for JSON's escapes. More could only fill the memory.
            said = json.loads(zlib.decompressobj().decompress(base64.b64decode(packed), 2**23))
            attributes = {
                name: value if isinstance(value, str) else base64.b64decode(value["base64"])
                for name, value in said["attributes"].items()
            }
            return cls(attributes, dict(said["fields"]))
        return None


@dataclass(frozen=True)
class Labels:
    """A payload's tags and metadata.

    It refuses what S3 would refuse or alter, and the names that the upload itself sets.
    """

    tags: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Sizes come first, so that text of any length is refused without being read or encoded.
        if len(self.tags) > MAX_TAGS:
            raise UsageError(f"a claim takes {MAX_TAGS} tags beside its type, not {len(self.tags)}")
        _require_room(self.metadata, "at least ")
        for kind, pairs, problem_with in (
            ("tag", self.tags, _tag_problem),
            ("metadata", self.metadata, _metadata_problem),
        ):
            for name, value in pairs.items():
                if problem := problem_with(name, value):
                    raise UsageError(f"the {kind} {str(name)[:80]!r} {problem}")
        if len({name.lower() for name in self.metadata}) < len(self.metadata):
            raise UsageError("two metadata names differ only in case, which S3 ignores")
        _require_room(as_headers(self.metadata))


def _require_room(metadata: Mapping[str, str], roughly: str = "") -> None:
    size = sum(len(text) for pair in metadata.items() for text in pair if isinstance(text, str))
    if size > MAX_METADATA_BYTES:
        raise UsageError(
            f"the metadata is {roughly}{size:,} bytes as sent, "
            f"and the limit is {MAX_METADATA_BYTES:,}"
        )


def as_headers(metadata: Mapping[str, str]) -> dict[str, str]:
    """Encodes metadata for headers.

    botocore sends only ASCII, and S3 takes RFC 2047 for the rest.
    """
    return {
        name: value if value.isascii() else Charset("utf-8").header_encode(value)
        for name, value in metadata.items()
    }


def from_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Decodes what `as_headers` encoded. A value that only looks encoded stays as it is."""
    metadata = dict(headers)
    for name, value in headers.items():
        if value.startswith("=?"):
            with suppress(MessageError, LookupError, UnicodeError):
                metadata[name] = str(make_header(decode_header(value)))
    return metadata


def _common_problem(name: object, value: object) -> str | None:
    if not (isinstance(name, str) and isinstance(value, str)):
        return "must have text as its name and its value"
    if not name:
        return "has no name"
    if names_the_type(name):
        return f"would clash with {TYPE_TAG}, which the upload sets from the type"
    if name.lower() == MESSAGE_METADATA:
        return "is where an intake keeps a message's attributes"
    if name.lower() == "sha256":
        return "would clash with the SHA-256 that the upload computes"
    if any(unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") for char in name + value):
        return "holds a control character, or bytes that are not UTF-8"
    return None


def _tag_problem(name: str, value: str) -> str | None:
    for text, part, longest in ((name, "name", 128), (value, "value", 256)):
        if isinstance(text, str) and _utf16_length(text[: longest + 1]) > longest:
            return f"has a {part} of more than {longest} characters"
    if problem := _common_problem(name, value):
        return problem
    if name.lower().startswith("aws:"):
        return "starts with aws:, which AWS keeps for itself"
    for char in name + value:
        if unicodedata.category(char)[0] not in "LNZ" and char not in "_.:/=+-@":
            return (
                f"holds {char!r}, but S3 allows only letters, digits, spaces and _.:/=+-@ "
                "in a tag. Metadata takes any text"
            )
    return None


def _utf16_length(text: str) -> int:
    """How S3 counts a tag's characters."""
    return len(text.encode("utf-16-le", errors="surrogatepass")) // 2


def _metadata_problem(name: str, value: str) -> str | None:
    if problem := _common_problem(name, value):
        return problem
    if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name):
        return "has a name that cannot be an HTTP header's: use ASCII letters, digits and -_."
    if value != value.strip():
        return "has a value that starts or ends with a space, which HTTP would drop"
    return None
