"""The statements that an app gives to a role, user or group, whichever construct added them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, cast

from aws_cdk import CfnResource, Resource, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3
from constructs import Construct, IConstruct

from claimcheck.cdk.permissions import is_handed_over, spelled

Statement = Mapping[str, Any]
Held = tuple[Stack, Statement]  # each stack spells a reference in its own way
_ALL_OF_S3 = {"Effect": "Allow", "Action": "s3:*", "Resource": "*"}
_AWS_POLICIES_WITH_ALL_OF_S3 = ("AdministratorAccess", "PowerUserAccess", "AmazonS3FullAccess")


class HeldPolicies:
    """Finds an identity's statements in the stacks that share the account and region of `scope`.

    Make this at synthesis, when every policy has been added.
    """

    def __init__(self, scope: Construct) -> None:
        self._environment = Stack.of(scope).environment
        self._by_stack: dict[Stack, list[Any]] = defaultdict(list)
        self._resolved: dict[tuple[Construct, str], Any] = {}
        for each in scope.node.root.node.find_all():
            is_policy = isinstance(each, iam.CfnPolicy | iam.CfnManagedPolicy | s3.CfnBucketPolicy)
            if is_policy and (stack := Stack.of(each)).environment == self._environment:
                self._by_stack[stack].append(each)

    def of(self, identity: iam.IIdentity) -> Iterator[Held]:
        kind = next(x for x in ("role", "user", "group") if hasattr(identity, f"{x}_name"))
        own: Any = identity.node.default_child
        managed = []  # the ARNs that its own resource lists
        is_made_here = isinstance(own, iam.CfnRole | iam.CfnUser | iam.CfnGroup)
        if is_made_here and own.stack.environment == self._environment:
            for each in listed(self._get(own, "policies")):
                yield from _statements(own.stack, each["policyDocument"])
            managed = [spelled(own, x) for x in listed(self._get(own, "managed_policy_arns"))]
            if any(each.rpartition("/")[2] in _AWS_POLICIES_WITH_ALL_OF_S3 for each in managed):
                yield own.stack, _ALL_OF_S3

        def holds(policy: CfnResource, name: str | None) -> bool:
            if name in [spelled(policy, x) for x in listed(self._get(policy, f"{kind}s"))]:
                return True
            if not isinstance(policy, iam.CfnManagedPolicy):
                return False
            if managed and seen_from(own.stack, policy, policy.ref) in managed:
                return True
            return is_handed_over(cast(Construct, policy.node.scope), identity)

        for stack, policies in self._by_stack.items():
            name = seen_from(stack, identity, getattr(identity, f"{kind}_name"))
            arn = seen_from(stack, identity, getattr(identity, f"{kind}_arn"))
            for policy in policies:
                if isinstance(policy, s3.CfnBucketPolicy):
                    held = _statements(stack, self._get(policy, "policy_document"))
                    yield from (each for each in held if arn in _principals(*each))
                elif holds(policy, name):
                    yield from _statements(stack, self._get(policy, "policy_document"))

    def _get(self, resource: CfnResource, name: str) -> Any:
        if (resource, name) not in self._resolved:
            self._resolved[resource, name] = resource.stack.resolve(getattr(resource, name))
        return self._resolved[resource, name]


def seen_from(stack: Stack, owner: IConstruct, attribute: str) -> str | None:
    """How a stack spells a resource's attribute, or None if it does not refer to that.

    CDK would then give the resource's logical id, which may be another resource's in this stack.
    """
    text, home = spelled(stack, attribute), Stack.of(owner)
    is_made = isinstance(owner, CfnResource) or Resource.is_owned_resource(owner)
    return None if is_made and home is not stack and text == spelled(home, attribute) else text


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _statements(stack: Stack, document: Any) -> Iterator[Held]:
    return ((stack, each) for each in listed((document or {}).get("Statement")))


def _principals(stack: Stack, statement: Statement) -> list[str]:
    named = statement.get("Principal")
    return [spelled(stack, x) for x in listed(named.get("AWS"))] if isinstance(named, dict) else []
