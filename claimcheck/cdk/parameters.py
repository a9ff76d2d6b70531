"""The SSM parameters in which a stage describes itself to the commands."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import jsii
from aws_cdk import IStableStringProducer, Lazy, Stack
from aws_cdk import aws_ssm as ssm
from constructs import Construct

from claimcheck.cdk.late import once_at_synthesis
from claimcheck.cdk.quotas import warn_of_size
from claimcheck.cdk.settings import StageSettings
from claimcheck.core.config import parameter_path
from claimcheck.core.errors import SettingsError

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_BRACES = re.compile(r"\{(?=\{(?!resolve:))")


def late_json(scope: Construct, values: Callable[[], Mapping[str, Any]]) -> str:
    """Read at synthesis, since a consumer that is added later can change an earlier one."""
    return Lazy.string(_JsonProducer(Stack.of(scope), values))


@jsii.implements(IStableStringProducer)
class _JsonProducer:
    def __init__(self, stack: Stack, values: Callable[[], Mapping[str, Any]]) -> None:
        self._stack = stack
        self._values = values

    def produce(self) -> str:
        return _STRING.sub(self._escaped, json.dumps(self._values(), separators=(",", ":")))

    def _escaped(self, string: re.Match[str]) -> str:
        if "${Token[" in string[0]:  # what it stands for may hold quotes, which CDK can escape
            return self._stack.to_json_string(json.loads(string[0]))
        return _BRACES.sub(r"\\u007b", string[0])  # SSM takes {{ for a nested parameter


def describe(
    scope: Construct, settings: StageSettings, part: str, values: Callable[[], Mapping[str, Any]]
) -> None:
    name = f"{parameter_path(settings.name, settings.stage)}/{part}"
    value = late_json(scope, values)
    parameter = ssm.CfnParameter(scope, "Parameter", name=name, type="String", value=value)
    once_at_synthesis(scope, lambda: warn_of_size(parameter, f"The parameter {name}", value))


def reserve_path(scope: Construct, settings: StageSettings) -> None:
    """Refuses a second stage of one name in a stack, which would fail only as it was deployed."""
    stack, marker = Stack.of(scope), f"claimcheck:{settings.name}:{settings.stage}"
    if stack.node.try_find_child(marker):
        raise SettingsError(
            f"this stack already has {settings.name} {settings.stage}: give each ClaimCheck its "
            "own name or stage"
        )
    Construct(stack, marker)
