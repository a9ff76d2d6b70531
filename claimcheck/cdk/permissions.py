"""Writing policies by hand, spreading them within IAM's limits, and answering cdk-nag."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import jsii
from aws_cdk import (
    Acknowledgment,
    Annotations,
    Aspects,
    CfnOutput,
    IAspect,
    Resource,
    Stack,
    Token,
    Validations,
)
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from constructs import Construct, Dependable, IConstruct, IValidation

from claimcheck.cdk.settings import StageSettings
from claimcheck.model.config import parameter_path

READ_VERSIONS = "s3:GetObjectVersion s3:GetObjectVersionTagging s3:GetObjectVersionAttributes"
# Without both, a missing version may answer 403 and be retried instead of reported.
LIST_VERSIONS = "s3:ListBucket s3:ListBucketVersions"
WRITE_OBJECTS = "s3:PutObject s3:PutObjectTagging s3:AbortMultipartUpload"
TAKE_LETTERS = (
    "sqs:ReceiveMessage sqs:DeleteMessage sqs:ChangeMessageVisibility sqs:GetQueueAttributes"
)
READ_PARAMETERS = "ssm:GetParameter ssm:GetParametersByPath"
# Writers need Decrypt too: S3 uses it to join the parts of a multipart upload.
# An encrypted log group asks DescribeKey of its writers and readers.
USE_KEY = "kms:Decrypt kms:GenerateDataKey kms:DescribeKey"
ANY_KEY = "Object keys are not known in advance."
ANY_PARAMETER = "The stage's own parameters: one for each consumer, whichever stack it is in."
# The longest that an ARN can be before its resource's name, and two kinds with their names.
ARN_PREFIX_CHARS = 62
BUCKET_ARN_CHARS = 85
QUEUE_ARN_CHARS = 126
POLLER_ARN_CHARS = ARN_PREFIX_CHARS + len("event-source-mapping:") + 36  # and a UUID
_STACK_NAME_CHARS = 128  # the longest
MAX_POLICY_CHARS = 6144
_DOCUMENT_CHARS = 50
_STATEMENT_CHARS = len('{"Action":,"Effect":"Allow","Resource":[]},')


def at_synthesis(scope: Construct, action: Callable[[], list[str] | None]) -> None:
    """Runs `action` at synthesis. Any errors that it returns stop the synthesis."""
    scope.node.add_validation(_Validation(action))


def once_at_synthesis(scope: Construct, action: Callable[[], None]) -> None:
    """Runs `action` at the first synthesis only, so that a warning is not given twice."""
    at_synthesis(scope, functools.cache(action))


def change_at_synthesis(scope: Construct, action: Callable[[], None]) -> None:
    """Runs `action` early in synthesis, so that it can change the tree before references settle."""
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


def allow(actions: str, *resources: str, **more: Any) -> iam.PolicyStatement:
    return iam.PolicyStatement(actions=actions.split(), resources=list(resources), **more)


def deny(name: str, actions: str, arn: str, conditions: Mapping[str, Any]) -> iam.PolicyStatement:
    return iam.PolicyStatement(
        sid=f"Deny{name}",
        effect=iam.Effect.DENY,
        principals=[iam.AnyPrincipal()],
        actions=actions.split(),
        resources=[arn],
        conditions=conditions,
    )


def role_for(
    scope: Construct, id: str, service: str, statements: Sequence[iam.PolicyStatement]
) -> iam.Role:
    principal = iam.ServicePrincipal(f"{service}.amazonaws.com")
    access = iam.PolicyDocument(statements=statements)
    return iam.Role(scope, id, assumed_by=principal, inline_policies={"Access": access})


def longest_arn(scope: Construct) -> int:
    """The longest ARN that CloudFormation's generated names can give a resource directly in it."""
    path = scope.node.path.removeprefix(Stack.of(scope).node.path).replace("/Default", "")
    own = f"{path}-FunctionLogs12345678-1234567890123:*"
    stack = Stack.of(scope).stack_name
    return (
        ARN_PREFIX_CHARS
        + (_STACK_NAME_CHARS if Token.is_unresolved(stack) else len(stack))
        + len(own)
    )


def parameter_arns(scope: Construct, settings: StageSettings) -> list[str]:
    """The stage's path itself, which a read by path names, and everything under it."""
    path = parameter_path(settings.name, settings.stage)
    arn = Stack.of(scope).format_arn(service="ssm", resource=f"parameter{path}")
    return [arn, f"{arn}/*"]


def unique_name(scope: Construct, settings: StageSettings) -> str:
    """Returns a unique name for an inline policy.

    Two stages may share a role, where policies of the same name would replace each other.
    """
    return f"{settings.name}-{settings.stage}-{scope.node.addr[:16]}"


def use_key(*keys: kms.IKey | None) -> list[iam.PolicyStatement]:
    arns = dict.fromkeys(key.key_arn for key in keys if key)
    return [allow(USE_KEY, *arns)] if arns else []


def keep_with_data(policy: iam.ManagedPolicy, settings: StageSettings) -> None:
    """Gives a policy that people attach by hand the same removal policy as the stage's data.

    IAM refuses to delete an attached policy, which would fail a destroy.
    """
    resource = cast(iam.CfnManagedPolicy, policy.node.default_child)

    def keep() -> None:
        holders = (resource.roles, resource.users, resource.groups)
        # A policy that names its holders is detached only by its deletion. If it were kept, the
        # holders could not be deleted.
        if not any(each and resource.stack.resolve(each) for each in holders):
            resource.apply_removal_policy(settings.removal_policy)

    change_at_synthesis(policy, keep)


def acknowledge(construct: Construct, finding: str, reason: str) -> None:
    Validations.of(construct).acknowledge(Acknowledgment(id=finding, reason=reason))


def acknowledge_wildcards(construct: Construct, arns: Sequence[str], reason: str) -> None:
    """Acknowledges cdk-nag's finding for each wildcard ARN.

    This waits for synthesis, because a finding spells out its ARN, which may be another stack's.
    """

    def spell_out() -> None:
        for arn in arns:
            finding = f"AwsSolutions-IAM5[Resource::{spelled(construct, arn)}]"
            acknowledge(construct, finding, reason)

    at_synthesis(construct, spell_out)


def spelled(scope: IConstruct, value: Any) -> str:
    """Returns the value as text, in which each reference is a name in angle brackets."""
    if isinstance(value, str) and "${Token[" in value:
        value = Stack.of(scope).resolve(value)
    return _as_nag_spells_it(value)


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


@dataclass
class _Part:
    policy: iam.ManagedPolicy
    number: int
    statements: dict[str, iam.PolicyStatement] = field(default_factory=dict)  # by kind
    chars: int = _DOCUMENT_CHARS

    def chars_with(self, permissions: Sequence[Permission]) -> int:
        new = {each.kind for each in permissions} - self.statements.keys()
        statements = sum(_STATEMENT_CHARS + len(kind) for kind in new)
        return self.chars + statements + sum(each.arn_chars + 3 for each in permissions)


class SplitPolicy:
    """As many managed policies in each stack as its permissions need."""

    def __init__(
        self, id: str, description: str, on_policy: Callable[[iam.ManagedPolicy], None]
    ) -> None:
        self._id, self._description, self._on_policy = id, description, on_policy
        self.policies: list[iam.ManagedPolicy] = []
        self._latest: dict[Construct, _Part] = {}

    def add(self, scope: Construct, permissions: Sequence[Permission]) -> None:
        """Adds the permissions to one policy, and starts a new policy if the last has no room."""
        part = self._latest.get(scope)
        if part is None or part.chars_with(permissions) > MAX_POLICY_CHARS:
            number = part.number + 1 if part else 1
            id = f"{self._id}{number}" if part else self._id
            policy = iam.ManagedPolicy(scope, id, description=self._description)
            part = self._latest[scope] = _Part(policy, number)
            self.policies.append(policy)
            self._on_policy(policy)
        part.chars = part.chars_with(permissions)
        for each in permissions:
            if each.kind in part.statements:
                part.statements[each.kind].add_resources(each.arn)
            else:
                statement = allow(each.actions, each.arn, conditions=each.conditions)
                part.statements[each.kind] = statement
                part.policy.add_statements(statement)
            if each.wildcard:
                acknowledge_wildcards(part.policy, [each.arn], each.wildcard)


def attach(policy: iam.ManagedPolicy | iam.Policy, identity: iam.IIdentity) -> None:
    """Attaches from the policy's side, so the identity's stack does not refer to the policy's."""
    if hasattr(identity, "role_name"):
        policy.attach_to_role(identity)  # type: ignore[arg-type]
    elif hasattr(identity, "user_name"):
        policy.attach_to_user(identity)  # type: ignore[arg-type]
    else:
        policy.attach_to_group(identity)  # type: ignore[arg-type]


def give(policy: iam.ManagedPolicy, identity: iam.IIdentity, earlier: Sequence[Construct]) -> None:
    # CDK cannot add a policy to an imported user or group.
    takes_policies = hasattr(identity, "role_name") or Resource.is_owned_resource(identity)
    if takes_policies and not is_upstream(identity, policy, earlier):
        identity.add_managed_policy(policy)
    else:
        attach(policy, identity)


def is_immutable(identity: iam.IIdentity) -> bool:
    """Whether it is a role with `mutable=False` or `without_policy_updates()`.

    A policy's `roles=` and `attach_to_role` ignore that. CDK shows it only by wrapping the role,
    which it also does to gather statements for `Role.customize_roles`.
    """
    if identity.node.try_get_context("@aws-cdk/iam:customizeRoles"):
        return False
    roots = Dependable.of(identity).dependency_roots
    return [each.node.path for each in roots] != [identity.node.path]


def owners_policy(
    scope: Construct, role: iam.IIdentity, settings: StageSettings
) -> iam.ManagedPolicy:
    """The scope's one policy for an immutable role. It is attached to nothing."""
    id = f"ForOwner{role.node.addr[:8]}"
    if made := scope.node.try_find_child(id):
        return cast(iam.ManagedPolicy, made)
    policy = iam.ManagedPolicy(scope, id, description="For the owner of a role to attach")
    hand_over(policy, role, settings)
    return policy


class _HandedOver(Construct):
    """Marks a policy as one for this role's owner to attach."""

    def __init__(self, policy: iam.ManagedPolicy, role: iam.IIdentity) -> None:
        super().__init__(policy, f"For{role.node.addr}")
        self.policy, self.role = policy, role


def hand_over(policy: iam.ManagedPolicy, role: iam.IIdentity, settings: StageSettings) -> None:
    """Names the policy in an output, and says that an immutable role's owner must attach it."""
    if is_handed_over(policy, role):
        return
    _HandedOver(policy, role)
    if not (output := cast(CfnOutput | None, policy.node.try_find_child("Arn"))):
        output = CfnOutput(policy, "Arn", value=policy.managed_policy_arn)
        keep_with_data(policy, settings)
    Annotations.of(policy).add_warning_v2(
        "claimcheck:immutable-role",
        f"The role {role.node.path} is immutable, so it is given nothing. Its owner must attach "
        f"the policy in the stack's output {spelled(policy, output.logical_id)}, or copy its "
        "statements.",
    )


def is_handed_over(policy: Construct, role: iam.IIdentity) -> bool:
    return policy.node.try_find_child(f"For{role.node.addr}") is not None


def handed_over(scope: Construct) -> dict[str, set[str]]:
    """The paths of the policies that the whole app hands over for each role, by the role's path.

    A role that is imported twice is one role, and has the first of its paths.
    """
    paths: dict[str, str] = {}
    found: dict[str, set[str]] = {}
    for mark in (x for x in scope.node.root.node.find_all() if isinstance(x, _HandedOver)):
        path = paths.setdefault(cast(iam.IRole, mark.role).role_arn, mark.role.node.path)
        found.setdefault(path, set()).add(mark.policy.node.path)
    return found


def is_upstream(identity: iam.IIdentity, scope: Construct, earlier: Sequence[Construct]) -> bool:
    """Whether the identity is in a stack that `scope`'s refers to, and so must not refer back."""
    stacks = {Stack.of(each).node.path for each in earlier} - {Stack.of(scope).node.path}
    return identity.stack.node.path in stacks
