"""Telling from any client's error that a service has said "not now", and for how long."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from claimcheck.model.errors import Signal, Unprocessable, aws_code, http_status

_NOT_NOW = (429, 503)
_LONGEST_RETRY_AFTER = 365 * 86_400  # the largest `max_wait_days`, which limits a wait


def is_throttling(error: BaseException) -> bool:
    """Whether a service throttled the handler. Its own `Reject`, `Skip` or `Later` never counts."""
    return not isinstance(error, Signal | Unprocessable) and bool(_refusals(error))


def retry_after(error: BaseException) -> float:
    """The seconds that the service asked for, or 0 if it named none that can be read."""
    from urllib3 import Retry  # imported late, so that a handler's tests load no HTTP client
    from urllib3.exceptions import InvalidHeader

    reader, asked = Retry(), [0.0]
    reader.retry_after_max = _LONGEST_RETRY_AFTER  # urllib3's own cap is six hours
    for refusal in _refusals(error):
        for value in _header(refusal, "retry-after"):
            with suppress(InvalidHeader, ValueError):
                asked.append(reader.parse_retry_after(value))
    return max(asked)


def _refusals(error: BaseException | None, seen: frozenset[int] = frozenset()) -> list[Any]:
    """The services' own refusals that the error comes down to. Empty if anything else went wrong.

    The nearest error that holds a service's reply decides. So a fallback that was answered with
    400 is a failure, although it was tried while a throttle was being handled.
    """
    while error is not None and id(error) not in seen:
        seen |= {id(error)}
        if isinstance(error, BaseExceptionGroup):
            inner = [_refusals(each, seen) for each in error.exceptions]
            return [each for own in inner for each in own] if all(inner) else []
        if (code := aws_code(error)) and _is_aws_throttling(code):
            return [error]
        if (status := http_status(error)) or code:
            return [error] if status in _NOT_NOW else []
        # boto3's `upload_file` and many others wrap an error with no `from`, or with `from None`.
        error = error.__cause__ or error.__context__
    return []


def _is_aws_throttling(code: str) -> bool:
    from botocore.retries.standard import RetryContext, ThrottledRetryableChecker

    reply = RetryContext(1, parsed_response={"Error": {"Code": code}})
    # Some services have a spelling of their own, such as KMSThrottlingException.
    return bool(ThrottledRetryableChecker().is_retryable(reply)) or "throttl" in code.lower()


def _header(error: BaseException, name: str) -> Iterator[str]:
    """Yields a header's values from an error or its response, since clients differ in which."""
    response = getattr(error, "response", None)
    found = [getattr(error, "headers", None), getattr(response, "headers", None)]
    if isinstance(response, dict):  # botocore's
        found.append(response.get("ResponseMetadata", {}).get("HTTPHeaders"))
    for headers in found:
        pairs: Any = getattr(headers, "items", tuple)()
        yield from (str(value) for key, value in pairs if str(key).lower() == name)
