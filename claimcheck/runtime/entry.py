"""The Lambda entry point that `@consumer` makes of a handler, and the one way to load it."""

import functools
import importlib
import inspect
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from claimcheck.model.config import CONFIG_VARIABLE, ConsumerConfig
from claimcheck.model.errors import CannotStart, ClaimCheckError
from claimcheck.runtime.claim import Claim, Handler, awaited

if TYPE_CHECKING:
    from claimcheck.runtime.attempt import Setup
    from claimcheck.runtime.delivery import Delivery


class ConsumerFunction:
    """The loop is imported late: it loads botocore, which a handler's own tests do not need."""

    __wrapped__: Handler

    def __init__(self, handler: Handler) -> None:
        functools.update_wrapper(self, handler)
        self._setup: Setup | None = None
        if CONFIG_VARIABLE in os.environ:  # Lambda's start-up has more CPU than an invocation
            importlib.import_module("claimcheck.runtime.delivery")

    def __call__(self, event: dict[str, Any], context: Any) -> dict[str, list[dict[str, str]]]:
        if isinstance(context, _OutsideLambda):
            context.run(self.__wrapped__)
            return {"batchItemFailures": []}
        from claimcheck.runtime.attempt import Setup

        deadline = time.time() + context.get_remaining_time_in_millis() / 1000
        if self._setup is None:
            self._setup = Setup.on_aws(self.__wrapped__, _deployed_config())
        unfinished = [
            {"itemIdentifier": record["messageId"]}
            for record in event["Records"]
            if not self._delivery(self._setup, record, deadline).run()
        ]
        return {"batchItemFailures": unfinished}

    def _delivery(self, setup: "Setup", record: dict[str, Any], deadline: float) -> "Delivery":
        from claimcheck.runtime.delivery import Delivery

        return Delivery(setup, record, deadline)


def _deployed_config() -> ConsumerConfig:
    if CONFIG_VARIABLE not in os.environ:
        raise ClaimCheckError(
            f"{CONFIG_VARIABLE} is not set: deploy this handler with add_consumer, "
            "or call it through claimcheck.testing.run"
        )
    return ConsumerConfig.of(json.loads(os.environ[CONFIG_VARIABLE]))


def consumer(handler: Handler) -> ConsumerFunction:
    """Makes a Lambda handler of a function that takes a `Claim` and returns a small JSON result."""
    if not _takes(handler, "claim"):
        raise CannotStart(
            "@consumer needs a function of one argument, the claim. A decorator for Lambda "
            "handlers, such as inject_lambda_context, goes above @consumer, and not below it"
        )
    return ConsumerFunction(handler)


def load(path: str, top: Path | None = None) -> Callable[..., Any]:
    """Imports module.function as Lambda would call it. `top` is a folder to import from."""
    if top:
        sys.path.insert(0, str(top))
        package = path.partition(".")[0]
        # A folder without __init__.py would lose to any installed package of the same name.
        spec = PathFinder.find_spec(package, [str(top)])
        if spec and spec.origin is None and package not in sys.modules:
            sys.modules[package] = module_from_spec(spec)
            sys.modules[package].__path__ = [str(top / package)]
    module, _, name = path.rpartition(".")
    function: Callable[..., Any] = getattr(importlib.import_module(module), name)
    _require_consumer(function, path)
    return function


def handler_in(function: Callable[..., Any]) -> Handler:
    """For use outside Lambda. Decorators above `@consumer` still run, around each claim."""
    if isinstance(function, ConsumerFunction):
        return function.__wrapped__
    name = getattr(function, "__name__", "the handler")
    _require_consumer(function, name)

    def through_decorators(claim: Claim) -> object:
        function({"Records": []}, context := _OutsideLambda(claim))
        if not context.outcome.done():
            raise CannotStart(f"{name} is not decorated with @consumer")
        return context.outcome.result()

    return through_decorators


class _OutsideLambda:
    """Stands in for Lambda's context, and carries a claim down to `@consumer`."""

    function_name = aws_request_id = log_group_name = log_stream_name = "outside-lambda"
    function_version, invoked_function_arn, memory_limit_in_mb = "$LATEST", "", 0

    def __init__(self, claim: Claim) -> None:
        self.outcome: Future[object] = Future()
        self._claim = claim

    def get_remaining_time_in_millis(self) -> int:
        return 900_000

    def run(self, handler: Handler) -> None:
        """As in Lambda, the decorators never see what the handler raises."""
        try:
            self.outcome.set_result(awaited(handler(self._claim)))
        except BaseException as error:
            self.outcome.set_exception(error)


def _require_consumer(function: Callable[..., Any], name: str) -> None:
    """A decorator without functools.wraps hides `@consumer`, so the signature has to tell."""
    inner = inspect.unwrap(function, stop=lambda each: isinstance(each, ConsumerFunction))
    if not (isinstance(inner, ConsumerFunction) or _takes(inner, "event", "context")):
        raise CannotStart(f"{name} is not decorated with @consumer")


def _takes(function: Callable[..., Any], *arguments: str) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError:
        return False
    return True
