"""The errors this package raises, and how to describe any other without quoting it."""

import errno
import math
import os
import re
import traceback
from datetime import timedelta
from http import HTTPStatus
from pathlib import PurePath
from typing import Any

from claimcheck.model.states import Reason

DENIED = {"AccessDenied", "AccessDeniedException", "403"}  # AWS's codes for a missing permission


class _Portable(Exception):
    """An exception that can be sent between processes, as from a `ProcessPoolExecutor`.

    Unpickling would call the class with its text, which is not what these classes take.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self.args), vars(self)


def _rebuilt(kind: type[Exception], args: tuple[object, ...]) -> Exception:
    return kind.__new__(kind, *args)


class Signal(_Portable):
    """What a handler raises to say how its claim is to go on."""


class Reject(Signal):
    """Raise in a handler to dead-letter the claim at once.

    The text goes into the letter and the logs, so keep the payload's contents out of it.
    """


class Skip(Signal):
    """Raise in a handler to end the claim as `skipped`: no retry, no letter and no later step.

    The text goes into the ledger and the logs, so keep the payload's contents out of it.
    """


class Later(Signal):
    """Raise in a handler to be called again after that long, or when the claim is woken.

    No attempt is spent. `note` comes back as `claim.note`, and without one the last note stays.
    """

    def __init__(self, seconds: float | timedelta, note: object = None) -> None:
        length = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        if math.isnan(length):
            raise ValueError("Later needs a number of seconds or a timedelta")
        self.seconds, self.note = max(1.0, length), note
        super().__init__(f"the handler asks to be called again in {self.seconds:,.0f} s")


class ClaimCheckError(_Portable):
    """A request that could not be met. Its text is one line for the person who made it."""


class UsageError(ClaimCheckError, ValueError):
    """A request that was wrong in itself, refused before it changed anything."""


class NoSuchClaim(ClaimCheckError, LookupError):
    """No claim has that name, or that version."""


class RunEnded(ClaimCheckError):
    """A token's run is over, so its answer has come too late."""


class SettingsError(ValueError):
    """A setting or a consumer's option that must not be deployed."""


class StepFailed(ClaimCheckError):
    """Another program failed, and its last lines say why."""

    def __init__(self, step: str, lines: list[str]) -> None:
        super().__init__(f"{step} failed")
        self.lines = lines
        self.add_note("\n".join(lines))


class Unprocessable(_Portable):
    """A failure that no retry can cure, under the reason its dead letter will give."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail


class FetchInterrupted(ClaimCheckError):
    """The payload stopped arriving, or arrived too slowly to finish in time."""


class KeyChanged(ClaimCheckError):
    """A key or a set no longer holds what a look found, so it has to be looked at again."""


class NoSuchOutput(ClaimCheckError, LookupError):
    """A handler asked an upstream for an output that it did not write."""


class NotAnnounced(ClaimCheckError):
    """EventBridge refused an event."""


class CannotStart(ClaimCheckError):
    """A handler's module failed as it was imported."""


def aws_code(error: BaseException) -> str | None:
    from botocore.exceptions import ClientError  # imported late, to keep importing Reject quick

    if isinstance(error, ClientError):
        return str(error.response.get("Error", {}).get("Code"))
    return None


def describe(error: BaseException) -> str:
    """Says what failed and where, without the error's text or source, which may quote a payload."""
    chain = [error]
    while (cause := chain[-1].__cause__) and len(chain) < 3:
        chain.append(cause)
    name = ", from ".join(map(_named, chain))
    walked = list(traceback.walk_tb(error.__traceback__))
    callers = [frame.f_code.co_name for frame, _ in walked[:-1]]
    if "run_handler" in callers:  # start at the user's own line
        walked = walked[callers.index("run_handler") + 1 :]
    frames = [
        f"{PurePath(frame.f_code.co_filename).name}:{line} in {frame.f_code.co_name}"
        for frame, line in walked
        if not frame.f_globals.get("__name__", "").startswith("importlib")
    ]
    # Both ends matter: the handler's own line is near the top, the fault at the bottom.
    shown = frames if len(frames) <= 10 else [*frames[:5], "...", *frames[-4:]]
    return f"{name} at {' > '.join(shown)}" if shown else name


def _named(error: BaseException) -> str:
    """The class, with whatever of the error comes from code or the system rather than from data."""
    known = None
    match error:
        case FetchInterrupted() | CannotStart() | NotAnnounced():
            known = str(error)
        case ClaimCheckError() if _quotes_no_payload(error):
            known = str(error)
        case OSError(errno=int(number)) if number in errno.errorcode:
            known = f"{errno.errorcode[number]}: {os.strerror(number)}"
        case ImportError(name=str(name)) | NameError(name=str(name)):
            known = name
        case SyntaxError(filename=str(file), lineno=line) if file.endswith(".py"):
            known = f"{PurePath(file).name}, line {line}"
        case BaseExceptionGroup(exceptions=inner):
            known = ", ".join(dict.fromkeys(map(_named, inner[:5])))
        case _ if code := aws_code(error):
            known = f"{code} on {getattr(error, 'operation_name', 'a call')}"
        case _ if status := http_status(error):
            known = f"HTTP {status}"
    return type(error).__name__ + (f" ({known})" if known else "")


def _quotes_no_payload(error: ClaimCheckError) -> bool:
    """Whether the error's text is safe to log: it is the loop's own, or is a fixed text of ours.

    A producer's error may quote an id or a path that a handler took from the payload, and a handler
    can raise these classes with any text.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = frames[-1].f_globals.get("__name__", "") if frames else ""
    if module.startswith(("claimcheck.runtime.", "claimcheck.ledger.")):
        return True
    return module.startswith("claimcheck.") and str(error) in frames[-1].f_code.co_consts


def http_status(error: BaseException) -> int | None:
    """Returns the HTTP status of the reply that an error holds, wherever its client puts it."""
    response = getattr(error, "response", None)
    # urllib and aiohttp put it on the error, and requests and httpx on the error's response.
    names = ("status", "status_code", "http_status")
    found = [getattr(holder, name, None) for holder in (error, response) for name in names]
    if isinstance(response, dict):  # botocore's. The reply to a HEAD has no code but its status
        found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        found.append(int(code) if (code := aws_code(error) or "").isdecimal() else None)
    if isinstance(number := getattr(error, "code", None), HTTPStatus):  # Google's clients
        found.append(number)
    if type(error).__module__ == "urllib3.exceptions":  # whose own retries keep only this text
        found += map(int, re.findall(r"too many (\d{3}) error responses", str(error)))
    return next((int(each) for each in found if isinstance(each, int) and 100 <= each <= 599), None)
