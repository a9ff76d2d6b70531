"""Refusing a wrong setting or option by name, before anything is deployed."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from claimcheck.model.errors import SettingsError
from claimcheck.model.globs import TooIntricate, find_key

T = TypeVar("T")
_NAME = r"[a-z][a-z0-9]*(-[a-z0-9]+)*"
_PRINCIPAL = (
    r"arn:[a-z*?-]+:(iam::([0-9]{12}|[0-9]*[*?][0-9*?]*):(root|\*|(role|user)/[!-~]+)"
    r"|sts::[0-9*?]+:federated-user/[!-~]+)"
)
_EXAMPLE = "'https://app.example.com'"
_TOKEN = r"\$\{Token\[[^]]*\]\}"
_HOST_AND_PORT = r"((\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(:[1-9][0-9]{0,4})?"


def require(condition: object, name: str, value: object, wanted: str) -> None:
    if condition:
        return
    if _is_token(value) and not wanted.startswith("left out"):
        wanted += ". Synthesis needs this value, and a token has no value until it is deployed"
    raise SettingsError(f"{name} is {value!r}, but must be {wanted}")


def holds_token(value: object) -> bool:
    return isinstance(value, str) and re.search(_TOKEN, value) is not None


def _is_token(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_token, value))
    # How CDK encodes a number token.
    number = isinstance(value, int | float) and -1e290 < value < -1e280
    return number or matches(rf"{_TOKEN}|#\{{Token.*", value)


def require_int(name: str, value: object, low: int, high: int, why: str = "") -> None:
    valid = type(value) is int and low <= value <= high
    require(valid, name, value, f"a whole number from {low:,} to {high:,}{why}")


def require_number(name: str, value: object, low: float, high: float) -> None:
    valid = isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high
    require(valid, name, value, f"a number from {low:,} to {high:,}")


def require_name(name: str, value: object, longest: int) -> None:
    wanted = f"lower-case letters, digits and single hyphens, {longest} at most, first a letter"
    require(matches(_NAME, value) and len(str(value)) <= longest, name, value, wanted)


def require_prefix(prefix: object) -> None:
    literal = isinstance(prefix, str) and not re.search(r"^/|^s3://|[*?]|\$\{(?!Token)", prefix)
    require(literal, "prefix", prefix, "the literal start of a key, such as 'claims/'")
    wanted = (
        "in Latin-1, since an IAM policy can hold nothing else. End it before the first other "
        "character; a consumer's match can choose the rest"
    )
    require(matches(r"[\t\n\r -\xff]*", prefix), "prefix", prefix, wanted)


def covers_nothing(prefix: str, match: Sequence[Sequence[str]], ignore: Sequence[str]) -> bool:
    """Whether it is certain that no key is covered.

    A token may be anything, so it rules none out.
    """
    known_match = [globs for globs in match if not any(map(holds_token, globs))]
    known_ignore = [each for each in ignore if not holds_token(each)]
    try:
        return find_key(re.split(_TOKEN, prefix)[0], known_match, known_ignore) is None
    except TooIntricate:
        return False


def one_of(word: object, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(str(word).lower(), choices, n=1)
    return f"one of: {', '.join(choices)}" + (f" (did you mean {close[0]!r}?)" if close else "")


def matches(pattern: str, value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None


def build(kind: type[T], values: Mapping[str, Any], what: str) -> T:
    """Builds a dataclass from keywords, and refuses a misspelled keyword by name."""
    known = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    for name in values:
        require(name in known, what, name, one_of(name, known))
    return kind(**values)


def require_principals(arns: object) -> None:
    require(isinstance(arns, list | tuple), "outside_principals", arns, "a list of IAM ARNs")
    wanted = (
        "the ARN of an IAM role or user, such as 'arn:aws:iam::111122223333:role/ops-*' "
        "(for an assumed role, give the role's ARN and not the session's)"
    )
    for arn in arns:  # type: ignore[attr-defined]
        valid = matches(_PRINCIPAL, arn) or holds_token(arn)
        require(valid, "an entry of outside_principals", arn, wanted)


def require_services(name: str, services: object) -> None:
    valid = isinstance(services, list | tuple) and all(
        matches(r"(?!(cn\.)?com\.)[a-z][a-z0-9]*([.-][a-z0-9]+)*", each) for each in services
    )
    require(valid, name, services, "a list of short service names, such as ['sqs', 'ecr.api']")


def require_origins(origins: Sequence[str]) -> None:
    """Refuses an origin that a browser would spell otherwise, since S3 compares the text."""
    listed = isinstance(origins, list | tuple)
    require(listed, "upload_origins", origins, f"a list, such as [{_EXAMPLE}]")
    for origin in origins:
        fault = _fault(origin)
        require(not fault, "an origin in upload_origins", origin, f"{fault}, such as {_EXAMPLE}")


def _fault(origin: object) -> str | None:
    if not isinstance(origin, str):
        return "text"
    if origin == "*" or matches(_TOKEN, origin):
        return None
    # A value that is known only at deployment may stand for a host or a port.
    scheme, _, rest = re.sub(_TOKEN, "1", origin).partition("://")
    if scheme not in ("https", "http"):
        return "written with its scheme, https:// or http://"
    if re.search("[/?#]", rest):
        return "written with no path or trailing slash"
    if rest != rest.lower():
        return "in lower case"
    if rest.endswith(":443" if scheme == "https" else ":80"):
        return "written without the default port, which a browser leaves out"
    if not matches(_HOST_AND_PORT, rest):
        return "a scheme, one host name in ASCII and perhaps a port"
    return None
