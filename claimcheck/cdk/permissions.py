"""Writing policies by hand, spreading them within IAM's limits, and answering cdk-nag."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jsii
from aws_cdk import Acknowledgment, Aspects, IAspect, Stack, Token, Validations
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from constructs import Construct, IConstruct, IValidation

from claimcheck.cdk.settings import StageSettings
from claimcheck.model.config import parameter_path


def at_synthesis(scope: Construct, action: Callable[[], list[str] | None]) -> None:
    """Whatever `action` returns is a list of errors, which stop the synthesis."""
    scope.node.add_validation(_Validation(action))


def once_at_synthesis(scope: Construct, action: Callable[[], None]) -> None:
    """For a warning: an app can be synthesized twice."""
    at_synthesis(scope, functools.cache(action))


def change_at_synthesis(scope: Construct, action: Callable[[], None]) -> None:
    """For a change to the construct tree, which has to come before references are settled."""
    Aspects.of(scope).add(_Change(action))


@jsii.implements(IAspect)
class _Change:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = functools.cache(action)

    def visit(self, node: IConstruct) -> None:
        self._action()


@jsii.implements(IValidation)
class _Validation:
    def __init__(self, action: Callable[[], list[str] | None]) -> None:
        self._action = action

    def validate(self) -> list[str]:
        return self._action() or []


READ_VERSIONS = "s3:GetObjectVersion s3:GetObjectVersionTagging s3:GetObjectVersionAttributes"
# Without both, a missing version may answer 403 and be retried instead of reported.
LIST_VERSIONS = "s3:ListBucket s3:ListBucketVersions"
WRITE_OBJECTS = "s3:PutObject s3:PutObjectTagging s3:AbortMultipartUpload"
READ_PARAMETERS = "ssm:GetParameter ssm:GetParametersByPath"
# Writers need Decrypt too: S3 uses it to join the parts of a multipart upload.
USE_KEY = "kms:Decrypt kms:GenerateDataKey"
ANY_KEY = "Object keys are not known in advance."
ANY_PARAMETER = "The stage's own parameters: one for each consumer, whichever stack it is in."
# The longest that an ARN can be before its resource's name, and two kinds with their names.
ARN_PREFIX_CHARS = 62
BUCKET_ARN_CHARS = 85
QUEUE_ARN_CHARS = 126


def allow(actions: str, *resources: str, **more: Any) -> iam.PolicyStatement:
    return iam.PolicyStatement(actions=actions.split(), resources=list(resources), **more)


def stack_name_chars(scope: Construct) -> int:
    name = Stack.of(scope).stack_name
    return 128 if Token.is_unresolved(name) else len(name)


def longest_arn(scope: Construct) -> int:
    """The longest ARN that CloudFormation's generated names can give a resource directly in it."""
    path = scope.node.path.removeprefix(Stack.of(scope).node.path).replace("/Default", "")
    own = f"{path}-FunctionLogs12345678-1234567890123:*"
    return ARN_PREFIX_CHARS + stack_name_chars(scope) + len(own)


def parameter_arns(scope: Construct, settings: StageSettings) -> list[str]:
    """The stage's path itself, which a read by path names, and everything under it."""
    path = parameter_path(settings.name, settings.stage)
    arn = Stack.of(scope).format_arn(service="ssm", resource=f"parameter{path}")
    return [arn, f"{arn}/*"]


def unique_name(scope: Construct, settings: StageSettings) -> str:
    """For an inline policy. Two stages may share a role, where one name would replace the other."""
    return f"{settings.name}-{settings.stage}-{scope.node.addr[:16]}"


def use_key(*keys: kms.IKey | None) -> list[iam.PolicyStatement]:
    arns = dict.fromkeys(key.key_arn for key in keys if key)
    return [allow(USE_KEY, *arns)] if arns else []


def keep_with_data(policy: iam.ManagedPolicy, settings: StageSettings) -> None:
    """For a policy that people attach by hand: IAM would refuse to delete it, failing a destroy."""
    resource = cast(iam.CfnManagedPolicy, policy.node.default_child)

    def keep() -> None:
        holders = (resource.roles, resource.users, resource.groups)
        # One that names its holders is detached only by its deletion. Kept, it would block theirs.
        if not any(each and resource.stack.resolve(each) for each in holders):
            resource.apply_removal_policy(settings.removal_policy)

    change_at_synthesis(policy, keep)


def acknowledge(construct: Construct, finding: str, reason: str) -> None:
    Validations.of(construct).acknowledge(Acknowledgment(id=finding, reason=reason))


def acknowledge_wildcards(construct: Construct, arns: Sequence[str], reason: str) -> None:
    """A finding spells out its ARN, and one from another stack is settled only at synthesis."""

    def spell_out() -> None:
        for arn in arns:
            spelled = _as_nag_spells_it(Stack.of(construct).resolve(arn))
            acknowledge(construct, f"AwsSolutions-IAM5[Resource::{spelled}]", reason)

    at_synthesis(construct, spell_out)


def _as_nag_spells_it(value: Any) -> str:
    match value:
        case {"Fn::Join": [separator, parts]}:
            return str(separator).join(map(_as_nag_spells_it, parts))
        case {"Fn::GetAtt": [resource, attribute]}:
            return f"<{resource}.{attribute}>"
        case {"Ref": name}:
            return f"<{name}>"
        case {"Fn::ImportValue": name}:
            return _as_nag_spells_it(name)
        case str():
            return value.replace("${", "<").replace("}", ">")
    return json.dumps(value, separators=(",", ":"))


def emptier(scope: IConstruct) -> IConstruct:
    """CDK's function that empties this stack's ephemeral buckets."""
    return Stack.of(scope).node.find_child("Custom::S3AutoDeleteObjectsCustomResourceProvider")


MAX_POLICY_CHARS = 6144
_DOCUMENT_CHARS = 50
_STATEMENT_CHARS = len('{"Action":,"Effect":"Allow","Resource":[]},')


@dataclass(frozen=True)
class Permission:
    actions: str
    arn: str
    arn_chars: int  # at most: the real names are known only once they are deployed
    wildcard: str | None = None  # why its ARN needs one, for cdk-nag
    conditions: Mapping[str, Any] | None = None

    @property
    def kind(self) -> str:
        """Permissions of one kind share a statement. This text has its length in the policy."""
        parts = [
            self.actions.split(),
            *([{"Condition": self.conditions}] if self.conditions else []),
        ]
        return ",".join(json.dumps(each, separators=(",", ":")) for each in parts)


class SplitPolicy:
    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        description: str,
        on_policy: Callable[[iam.ManagedPolicy], None],
    ) -> None:
        self._scope = scope
        self._id = id
        self._description = description
        self._on_policy = on_policy
        self.policies: list[iam.ManagedPolicy] = []
        self._statements: dict[str, iam.PolicyStatement] = {}  # of the last policy, by kind
        self._chars = 0

    def add(self, permissions: Sequence[Permission]) -> None:
        """All go into one policy."""
        if not self.policies or self._chars + self._cost(permissions) > MAX_POLICY_CHARS:
            self._start()
        self._chars += self._cost(permissions)
        policy = self.policies[-1]
        for each in permissions:
            if each.kind in self._statements:
                self._statements[each.kind].add_resources(each.arn)
            else:
                statement = allow(each.actions, each.arn, conditions=each.conditions)
                self._statements[each.kind] = statement
                policy.add_statements(statement)
            if each.wildcard:
                acknowledge_wildcards(policy, [each.arn], each.wildcard)

    def _cost(self, permissions: Sequence[Permission]) -> int:
        new = {each.kind for each in permissions} - self._statements.keys()
        statements = sum(_STATEMENT_CHARS + len(kind) for kind in new)
        return statements + sum(each.arn_chars + 3 for each in permissions)

    def _start(self) -> None:
        number = len(self.policies) + 1 if self.policies else ""
        policy = iam.ManagedPolicy(
            self._scope, f"{self._id}{number}", description=self._description
        )
        self.policies.append(policy)
        self._statements, self._chars = {}, _DOCUMENT_CHARS
        self._on_policy(policy)


def attach(policy: iam.ManagedPolicy | iam.Policy, identity: iam.IIdentity) -> None:
    """From the policy's side, so that the identity's stack does not refer to the policy's."""
    if hasattr(identity, "role_name"):
        policy.attach_to_role(identity)  # type: ignore[arg-type]
    elif hasattr(identity, "user_name"):
        policy.attach_to_user(identity)  # type: ignore[arg-type]
    else:
        policy.attach_to_group(identity)  # type: ignore[arg-type]


def is_upstream(identity: iam.IIdentity, scope: Construct, earlier: Sequence[Construct]) -> bool:
    """Whether it is in a stack that `scope`'s refers to, and so must not refer back."""
    stacks = {Stack.of(each).node.path for each in earlier} - {Stack.of(scope).node.path}
    return identity.stack.node.path in stacks
