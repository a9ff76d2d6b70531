"""What a `grant_` method was given: what kind of principal it is, and in whose account."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, cast

from aws_cdk import Annotations, Aws, CfnRule, Fn, Stack, Token
from aws_cdk import aws_iam as iam
from constructs import Construct

from claimcheck.cdk.permissions import is_immutable, spelled
from claimcheck.model.errors import SettingsError

ASSUME_A_ROLE = (
    "Make a role in the stage's account that it may assume, as with iam.Role(..., "
    "assumed_by=iam.AccountPrincipal(their_account)), and grant this to that role"
)
NEEDS_PARAMETERS = "it must read the stage's parameters, which no other account can list"


class Account(Enum):
    OURS = auto()
    ANOTHER = auto()
    DEPLOY_TELLS = auto()  # the ARN is written out, but the stack has no `env`
    UNKNOWN = auto()  # the ARN is a token, or the principal has no one account


@dataclass(frozen=True)
class Grantee:
    principal: iam.IPrincipal
    account: Account
    name: str  # for messages

    @classmethod
    def of(cls, grantee: iam.IGrantable, scope: Construct) -> "Grantee":
        if not hasattr(grantee, "grant_principal"):
            raise SettingsError(f"the grantee is {grantee!r}, but must be one such as an iam.Role")
        principal = grantee.grant_principal
        if isinstance(principal, RoleWithOwner):
            principal = principal.role
        named = next((x for x in (principal, grantee) if hasattr(x, "node")), None)
        if named:
            name = cast(Construct, named).node.path
        elif isinstance(principal, iam.PrincipalBase):
            name = spelled(scope, principal.to_string())
        else:
            name = type(principal).__name__
        return cls(principal, _account_of(principal, Stack.of(scope)), name)

    @property
    def identity(self) -> iam.IIdentity | None:
        """The role, user or group, if it is one."""
        kinds = ("role", "user", "group")
        is_one = any(hasattr(self.principal, f"{kind}_name") for kind in kinds)
        return cast(iam.IIdentity, self.principal) if is_one else None

    @property
    def is_only_named(self) -> bool:
        """Whether the principal can hold no policy, like an account, an ARN or a service.

        Only a resource's policy can name such a principal.
        """
        return isinstance(self.principal, iam.PrincipalBase)

    @property
    def is_immutable(self) -> bool:
        return self.identity is not None and is_immutable(self.identity)

    def refusal(self, method: str, why: str) -> SettingsError:
        return SettingsError(f"{method} cannot be given {self.name}: {why}")

    def require_ours(self, scope: Construct, method: str, why: str) -> None:
        """Refuses a grantee that is in another account or can hold no policy.

        `why` is the reason.
        """
        if self.account == Account.ANOTHER:
            raise self.refusal(method, f"it is in another account, and {why}. {ASSUME_A_ROLE}")
        if self.is_only_named:
            raise self.refusal(
                method,
                f"no policy can be attached to it, and {why}. For a role in the stage's account, "
                f"pass iam.Role.from_role_arn(...). For anyone else: {ASSUME_A_ROLE}",
            )
        self.assume_ours(scope, method)

    def assume_ours(self, scope: Construct, method: str) -> None:
        """Where synthesis cannot tell the grantee's account, has the deploy check it, or warns."""
        if self.account == Account.DEPLOY_TELLS:
            refusal = self.refusal(method, f"it is in another account. {ASSUME_A_ROLE}")
            self._assert_ours(scope, str(refusal))
        # A rule cannot look at most tokens, such as another stack's export.
        if self.account == Account.UNKNOWN and self.identity and not self.is_immutable:
            Annotations.of(scope).add_warning_v2(
                "claimcheck:unknown-account",
                f"The ARN of {self.name} is a token, so it is taken to be in the stage's account, "
                "where its policies are attached by its name. To let another account's role "
                "upload, pass iam.ArnPrincipal(arn).",
            )

    def _assert_ours(self, scope: Construct, refusal: str) -> None:
        """Fails the deploy if the grantee is in another account.

        Otherwise the policy would go to whichever role of this account has the same name.
        """
        account = self.principal.principal_account
        if not scope.node.try_find_child(id := f"GranteesIn{account}"):
            CfnRule(scope, id).add_assertion(Fn.condition_equals(Aws.ACCOUNT_ID, account), refusal)


def _account_of(principal: iam.IPrincipal, stack: Stack) -> Account:
    theirs = getattr(principal, "principal_account", None)
    if not theirs:
        return Account.UNKNOWN
    if theirs == stack.account:
        return Account.OURS
    if Token.is_unresolved(theirs):
        is_ours = stack.resolve(theirs) == stack.resolve(Aws.ACCOUNT_ID)
        return Account.OURS if is_ours else Account.UNKNOWN
    return Account.DEPLOY_TELLS if Token.is_unresolved(stack.account) else Account.ANOTHER


class RoleWithOwner(iam.PrincipalBase):
    """An immutable role, whose grants go into the policy for its owner. CDK would drop them."""

    def __init__(self, role: iam.IRole, policy: iam.ManagedPolicy) -> None:
        self.role, self._policy = role, policy
        super().__init__()

    def to_string(self) -> str:
        """Returns a text that is unique to the policy.

        A function's `grant_invoke` skips a principal whose text it has seen before.
        """
        return self._policy.node.path

    def dedupe_string(self) -> str:
        return self.to_string()

    @property
    def assume_role_action(self) -> str:
        return self.role.assume_role_action

    @property
    def policy_fragment(self) -> iam.PrincipalPolicyFragment:
        return self.role.policy_fragment

    @property
    def principal_account(self) -> str | None:
        return self.role.principal_account

    def add_to_principal_policy(self, statement: Any) -> iam.AddToPrincipalPolicyResult:
        self._policy.add_statements(statement)
        # The role's answer says whether it was imported with `add_grants_to_resources`.
        return self.role.add_to_principal_policy(statement)
