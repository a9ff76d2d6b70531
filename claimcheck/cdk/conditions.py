"""Whether a principal's conditions confine it to callers that they name."""

import re
from collections.abc import Mapping
from typing import Any

# `IfExists`, `ForAllValues` and the negations all hold for a request that lacks the key.
_MUST_MATCH = re.compile(r"(ForAnyValue:)?(String|Arn)(Equals|EqualsIgnoreCase|Like)")
_SOURCES = re.compile(r"aws:Source(Account|Arn|OrgID|OrgPaths|Owner)", re.I)
_CALLERS = re.compile(r"aws:(Principal(Account|Arn|OrgID|OrgPaths)|userid)", re.I)
# A wildcard may come only after the account, the organization or the role's id.
_OF_ONE_OWNER = re.compile(r"[^*?]+|arn:([^:]*:){3}[^:*?]+:.*|(?!arn:)[^*?:/]+[:/].*")


def names_caller(conditions: Mapping[str, Any]) -> bool:
    return _names(_CALLERS, conditions) or names_source(conditions)


def names_source(conditions: Mapping[str, Any]) -> bool:
    """Whether the conditions say on whose behalf a service may call."""
    return _names(_SOURCES, conditions)


def _names(keys: re.Pattern[str], conditions: Mapping[str, Any]) -> bool:
    for operator, tests in conditions.items():
        if _MUST_MATCH.fullmatch(operator) and isinstance(tests, Mapping):
            wanted = (values for key, values in tests.items() if keys.fullmatch(key))
            if any(map(_are_of_known_owners, wanted)):
                return True
    return False


def _are_of_known_owners(values: object) -> bool:
    listed = values if isinstance(values, list) else [values]
    # A value that is no text is a token, such as a parameter's `value`.
    return all(not isinstance(x, str) or _OF_ONE_OWNER.fullmatch(x) for x in listed)
