"""Permissions for any number of consumers, spread over managed policies that each fit IAM."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aws_cdk import Stack
from aws_cdk import aws_iam as iam
from constructs import Construct

from claimcheck.cdk.permissions import acknowledge_wildcards, allow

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
