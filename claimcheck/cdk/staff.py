"""The managed policies for one kind of person, and those who hold them."""

from collections.abc import Sequence
from typing import cast

from aws_cdk import CfnOutput, Resource
from aws_cdk import aws_iam as iam
from constructs import Construct

from claimcheck.cdk.permissions import keep_with_data
from claimcheck.cdk.settings import StageSettings
from claimcheck.cdk.split_policy import SplitPolicy, attach, is_upstream
from claimcheck.cdk.validation import require


class Staff:
    """`earlier` are constructs in the stacks that a consumer's stack already refers to."""

    def __init__(
        self, title: str, verb: str, settings: StageSettings, earlier: Sequence[Construct]
    ) -> None:
        self.policies: list[iam.ManagedPolicy] = []
        self._holders: list[iam.IIdentity] = []
        self._title, self._verb, self._settings, self._earlier = title, verb, settings, earlier

    def grant(self, grantee: iam.IGrantable) -> None:
        identity = cast(iam.IIdentity, grantee.grant_principal)
        wanted = "a role, user or group, since it is given managed policies"
        require(hasattr(identity, "add_managed_policy"), "the grantee", identity, wanted)
        self._holders.append(identity)
        for policy in self.policies:
            self._attach(policy, identity)

    def policy_in(self, scope: Construct) -> SplitPolicy:
        id, settings = f"Shared{self._title}", self._settings

        def on_policy(policy: iam.ManagedPolicy) -> None:
            self.policies.append(policy)
            keep_with_data(policy, settings)
            number = policy.node.id.removeprefix(id)
            CfnOutput(scope, f"{self._title}PolicyArn{number}", value=policy.managed_policy_arn)
            for identity in self._holders:
                self._attach(policy, identity)

        description = f"{self._verb} {settings.name} {settings.stage}"
        return SplitPolicy(scope, id, description=description, on_policy=on_policy)

    def _attach(self, policy: iam.ManagedPolicy, identity: iam.IIdentity) -> None:
        # CDK cannot add a policy to an imported user or group. For an imported role, it minds
        # `mutable=False`.
        takes_policies = hasattr(identity, "role_name") or Resource.is_owned_resource(identity)
        if takes_policies and not is_upstream(identity, policy, self._earlier):
            identity.add_managed_policy(policy)
        else:
            attach(policy, identity)
