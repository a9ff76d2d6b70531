"""The SSM parameters in which a stage describes itself, and warnings for AWS's quotas."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jsii
from aws_cdk import (
    Annotations,
    CfnParameter,
    IAnyProducer,
    IResolveContext,
    IStableStringProducer,
    Lazy,
    Stack,
    Token,
)
from aws_cdk import aws_iam as iam
from aws_cdk import aws_ssm as ssm
from constructs import Construct

from claimcheck.cdk.permissions import at_synthesis, once_at_synthesis
from claimcheck.cdk.settings import StageSettings
from claimcheck.model.config import parameter_path
from claimcheck.model.errors import SettingsError

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_BRACES = re.compile(r"\{(?=\{(?!resolve:))")
_SECRET = re.compile(r"\{\{resolve:(?!ssm:)")
MAX_SETTING_BYTES = 4096  # of a function's environment, and of a standard SSM parameter
MAX_INLINE_CHARS = 10_240
# IAM's default quotas of managed policies. A group has the same quota as a user.
ROLE_POLICIES, USER_POLICIES = 20, 10
_REFERENCE_CHARS = 90  # a typical ARN or URL: the real one is known only once it is deployed


@jsii.implements(IStableStringProducer)
class _Producer:
    def __init__(self, text: Callable[[], str]) -> None:
        self._text = text

    def produce(self) -> str:
        return self._text()


@jsii.implements(IAnyProducer)
class _EscapingBraces:
    """Escapes `{{`, which SSM takes for a nested parameter. Tokens are resolved first."""

    def __init__(self, text: str) -> None:
        self._text = text

    def produce(self, context: IResolveContext) -> Any:
        return json.loads(_BRACES.sub(r"\\\\u007b", json.dumps(context.resolve(self._text))))


def late(text: Callable[[], str]) -> str:
    """Returns a token whose text is read at synthesis, since a later consumer can change it."""
    return Lazy.string(_Producer(text))


def late_json(scope: Construct, values: Callable[[], Mapping[str, Any]]) -> str:
    def escaped(string: re.Match[str]) -> str:
        if "${Token[" in string[0]:  # A token's value may hold quotes, which CDK can escape.
            return Stack.of(scope).to_json_string(json.loads(string[0]))
        return string[0]

    return late(lambda: _STRING.sub(escaped, json.dumps(values(), separators=(",", ":"))))


def describe(
    scope: Construct,
    settings: StageSettings,
    part: str,
    values: Callable[[], Mapping[str, Any]],
    id: str = "Parameter",
) -> ssm.CfnParameter:
    name = f"{parameter_path(settings.name, settings.stage)}/{part}"
    value = Token.as_string(Lazy.uncached_any(_EscapingBraces(late_json(scope, values))))
    parameter = ssm.CfnParameter(scope, id, name=name, type="String", value=value)
    once_at_synthesis(scope, lambda: warn_of_size(parameter, f"The parameter {name}", value))
    at_synthesis(parameter, lambda: _secrets_in(Stack.of(scope), name, value))
    return parameter


def _secrets_in(stack: Stack, name: str, value: str) -> list[str]:
    """Returns an error if the parameter would show a secret to all who can read it."""
    resolved = json.dumps(stack.resolve(value))
    inputs = (x for x in stack.node.find_all() if isinstance(x, CfnParameter) and x.no_echo)
    hidden = any(json.dumps(stack.resolve(x.value)) in resolved for x in inputs)
    if not hidden and not _SECRET.search(resolved):
        return []
    return [
        f"The parameter {name} would hold a secret as plain text. Put the secret's ARN in the "
        "worker's environment, grant its role the secret, and read it in the handler. On ECS, "
        "you can use the container's `secrets` instead"
    ]


def reserve_path(scope: Construct, settings: StageSettings) -> None:
    """Refuses a second stage of one name in a stack, which would fail only as it was deployed."""
    stack, marker = Stack.of(scope), f"claimcheck:{settings.name}:{settings.stage}"
    if stack.node.try_find_child(marker):
        raise SettingsError(
            f"this stack already has {settings.name} {settings.stage}: give each ClaimCheck its "
            "own name or stage"
        )
    Construct(stack, marker)


def warn_of_size(scope: Construct, what: str, value: Any) -> None:
    if (size := _likely_size(scope, value)) > MAX_SETTING_BYTES:
        Annotations.of(scope).add_warning_v2(
            "claimcheck:size",
            f"{what} will take about {size:,} bytes, and AWS allows {MAX_SETTING_BYTES:,}. "
            "Shorten the environment, or the list of types.",
        )


def warn_of_inline_policies(role: iam.IRole, consumers: Iterable[Construct]) -> None:
    policies = [x for each in consumers for x in each.node.find_all() if isinstance(x, iam.Policy)]
    if (size := sum(_likely_size(x, x.document) for x in policies)) > MAX_INLINE_CHARS:
        Annotations.of(role).add_warning_v2(
            "claimcheck:inline-policies",
            f"The consumers that share this role give it about {size:,} characters of inline "
            f"policies, and IAM allows {MAX_INLINE_CHARS:,}. Give some of them another role.",
        )


def warn_of_managed_policies(
    scope: Construct,
    holder: str,
    policies: Collection[Any],
    quota: int = ROLE_POLICIES,
    way_out: str = "Use a role and raise its quota, or put the consumers in fewer stacks.",
) -> None:
    if len(policies) > quota:
        Annotations.of(scope).add_warning_v2(
            "claimcheck:managed-policies",
            f"{holder} needs {len(policies)} managed policies, and IAM allows {quota} by default. "
            f"{way_out}",
        )


def _likely_size(scope: Construct, value: Any) -> int:
    filled = _filled(Stack.of(scope).resolve(value))
    if not isinstance(filled, str):
        filled = json.dumps(filled, separators=(",", ":"), ensure_ascii=False)
    return len(filled.encode(errors="replace"))


def _filled(value: Any) -> Any:
    match value:
        case {"Fn::Join": [str(separator), list(parts)]}:
            return separator.join(str(_filled(part)) for part in parts)
        case {"Ref": str(name)} if name.startswith("AWS::"):
            return "x" * 12
        case dict() if any(name == "Ref" or name.startswith("Fn::") for name in value):
            return "x" * _REFERENCE_CHARS
        case dict():
            return {name: _filled(each) for name, each in value.items()}
        case list():
            return list(map(_filled, value))
    return value
