"""`grant_upload` and `grant_relay`, which need only the bucket and so can cross accounts."""

import functools
import hashlib
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, cast

from aws_cdk import Annotations, Aws, CfnCondition, CfnOutput, CfnResource, Fn, Resource, Stack
from aws_cdk import aws_iam as iam
from constructs import Construct

from claimcheck.cdk.conditions import names_caller, names_source
from claimcheck.cdk.grantees import ASSUME_A_ROLE, Account, Grantee
from claimcheck.cdk.permissions import (
    ANY_KEY,
    WRITE_OBJECTS,
    acknowledge_wildcards,
    allow,
    attach,
    owners_policy,
    parameter_arns,
    spelled,
    unique_name,
    use_key,
)
from claimcheck.cdk.validation import holds_token, require_prefix

if TYPE_CHECKING:
    from claimcheck.cdk.storage import Storage

# To S3, completing an upload is a PutObject.
_RELAY = (
    "s3:PutObject s3:AbortMultipartUpload s3:ListMultipartUploadParts s3:GetObjectVersionTagging"
)
_WRITE_WITH_KEY = "kms:Decrypt kms:GenerateDataKey"


class UploadGrant:
    """The right to upload under a prefix, or with `relay` to commit tickets there."""

    def __init__(self, storage: "Storage", prefix: str, *, relay: bool = False) -> None:
        require_prefix(prefix)
        self._storage, self._prefix, self._relay = storage, prefix, relay
        self._method = "grant_relay" if relay else "grant_upload"
        self._bucket, self._key = storage.bucket, storage.bucket.encryption_key

    def statements(self) -> list[iam.PolicyStatement]:
        """Returns the statements for an identity in the stage's account, which also reads SSM."""
        storage = self._storage
        return [
            *self._on_bucket(self._bucket.bucket_arn),
            allow("ssm:GetParameter", f"{parameter_arns(storage, storage.settings)[0]}/storage"),
            *use_key(storage.key, self._key),
        ]

    def give(self, grantable: iam.IGrantable) -> iam.Grant:
        grantee = Grantee.of(grantable, self._storage)
        if self._wraps_one_of_ours(grantee):
            raise grantee.refusal(
                self._method,
                "it wraps a role or user of the stage's account, which needs a policy of its own "
                "to find the stage. Pass that role or user itself",
            )
        if grantee.is_only_named and {"AWS", "Service"} <= self._named_as(grantee).keys():
            raise grantee.refusal(
                self._method,
                "it mixes a service with other principals, and the condition that confines a "
                f"service would lock those out. Call {self._method} once for each",
            )
        if grantee.is_only_named or grantee.account == Account.ANOTHER:
            return self._give_partner(grantee)
        # CDK too lets the resource's policy name an immutable role whose account it cannot tell.
        unknown = grantee.account == Account.UNKNOWN and grantee.is_immutable
        if (unknown or grantee.account == Account.DEPLOY_TELLS) and not self._obstacle(grantee):
            return self._give_in_either_account(grantee)
        grantee.assume_ours(self._storage, self._method)
        if grantee.is_immutable:
            return self._add_to(self._policy_for_owner(grantee))
        return self._add_to(grantee.principal)

    def _wraps_one_of_ours(self, grantee: Grantee) -> bool:
        """Whether a conditional or composite principal wraps a role or user of our account."""
        if isinstance(grantee.principal, iam.CompositePrincipal):
            members = [Grantee.of(each, self._storage) for each in grantee.principal.principals]
            ours = any(x.identity and x.account == Account.OURS for x in members)
            return ours or any(map(self._wraps_one_of_ours, members))
        if not grantee.is_only_named or grantee.account != Account.OURS:
            return False
        arns = self._named_as(grantee).get("AWS", ())
        return not all(spelled(self._storage, arn).endswith(":root") for arn in arns)

    def _give_partner(self, grantee: Grantee) -> iam.Grant:
        if obstacle := self._obstacle(grantee):
            raise grantee.refusal(self._method, f"{obstacle}. {ASSUME_A_ROLE}")
        identity = grantee.identity
        is_in_this_app = bool(identity and identity.stack.account == identity.principal_account)
        if identity and is_in_this_app:
            self._require_name(grantee)
        grant = self._admit(grantee)
        if identity and is_in_this_app and not grantee.is_immutable:
            self._allow_from_its_stack(identity)
        elif "AWS" in self._named_as(grantee):  # a service has no policies of its own
            self._publish(grantee)
        return grant

    def _give_in_either_account(self, grantee: Grantee) -> iam.Grant:
        """Grants as to a partner, and adds a policy that deploys only in the stage's account."""
        grant = self._admit(grantee)
        self._publish(grantee)
        if grantee.is_immutable:
            return grant.combine(self._add_to(self._policy_for_owner(grantee)))
        identity, storage = cast(iam.IIdentity, grantee.identity), self._storage
        id = f"Uploader{identity.node.addr[:8]}"
        policy = cast(iam.Policy | None, storage.node.try_find_child(id))
        if policy is None:
            name = f"{unique_name(storage, storage.settings)}-{id}"
            attach(policy := iam.Policy(storage, id, policy_name=name), identity)
            is_ours = Fn.condition_equals(Aws.ACCOUNT_ID, identity.principal_account)
            resource = cast(CfnResource, policy.node.default_child)
            resource.cfn_options.condition = CfnCondition(policy, "IsOurs", expression=is_ours)
        # The policy may not be deployed, so it is left out of the grant, on which others depend.
        self._add_to(policy)
        return grant

    def _add_to(self, holder: iam.IGrantable) -> iam.Grant:
        grants = [
            iam.Grant.add_to_principal(
                grantee=holder,
                actions=each.actions,
                resource_arns=each.resources,
                conditions=each.conditions,
            )
            for each in self.statements()
        ]
        if hasattr(holder, "node"):
            objects = self._bucket.arn_for_objects(f"{self._prefix}*")
            acknowledge_wildcards(cast(Construct, holder), [objects], ANY_KEY)
        return functools.reduce(iam.Grant.combine, grants)

    def _policy_for_owner(self, grantee: Grantee) -> iam.ManagedPolicy:
        role = cast(iam.IIdentity, grantee.identity)
        return owners_policy(self._storage, role, self._storage.settings)

    def _obstacle(self, grantee: Grantee) -> str | None:
        """Returns why the bucket's and the key's policies cannot admit the grantee, or None."""
        if self._storage.existing_bucket:
            return "the bucket's policy would have to name it, and an existing one is never changed"
        if self._key and not Resource.is_owned_resource(self._key):
            return "the key's policy would have to name it, and an imported one cannot be changed"
        if not (grantee.identity or grantee.is_only_named) or _is_group(grantee):
            return "a bucket's policy cannot name it"
        named = self._named_as(grantee)
        if not named.keys() <= {"AWS", "Service"}:
            return "a bucket's and a key's policies can name only accounts, ARNs and services"
        for arn in named.get("AWS", ()):
            if arn == "*" and not names_caller(grantee.principal.policy_fragment.conditions):
                return (
                    "with no condition that names the caller, such as aws:PrincipalOrgID, that "
                    "would make the bucket public. For one upload, sign a form with upload_url"
                )
            if arn != "*" and ("*" in arn or "?" in arn):
                return (
                    "a principal's ARN cannot hold a wildcard. Pass an iam.AccountPrincipal with "
                    "an ArnLike condition on aws:PrincipalArn"
                )
            if ":group/" in arn:
                return "a bucket's policy cannot name a group"
        return None

    def _named_as(self, grantee: Grantee) -> dict[str, list[str]]:
        named = dict(grantee.principal.policy_fragment.principal_json)
        return {"AWS" if kind == "LiteralString" else kind: x for kind, x in named.items()}

    def _admit(self, grantee: Grantee) -> iam.Grant:
        """Names the grantee in the policies of the bucket and the key."""
        self._require_way_in(grantee)
        principal, through_s3 = grantee.principal, self._through_s3()
        if "Service" in self._named_as(grantee):
            through_s3 = {}  # some services ask KMS for the key themselves
            if not names_source(principal.policy_fragment.conditions):
                # Without this condition, the service would write here for any of its customers.
                for_us = {"StringEquals": {"aws:SourceAccount": Aws.ACCOUNT_ID}}
                principal = iam.PrincipalWithConditions(principal, for_us)
        if self._key:
            using = allow(_WRITE_WITH_KEY, "*", principals=[principal])
            using.add_conditions(through_s3)
            self._key.add_to_resource_policy(using)
        grants = []
        for each in self._on_bucket(self._bucket.bucket_arn):
            each.add_principals(principal)
            grant = iam.Grant.add_statement_to_resource_policy(
                statement=each,
                resource=self._bucket,
                grantee=principal,
                actions=each.actions,
                resource_arns=each.resources,
            )
            grants.append(grant)
        return functools.reduce(iam.Grant.combine, grants)

    def _require_way_in(self, grantee: Grantee) -> None:
        """Refuses, or warns of, a grantee that a private network would lock out.

        The network's denials outweigh any grant, but spare AWS's services.
        """
        network, named = self._storage.network, self._named_as(grantee).get("AWS", [])
        listed = self._storage.settings.outside_principals
        arns = [spelled(self._storage, each) for each in named]
        if not network or all(any(_may_list(x, arn) for x in listed) for arn in arns):
            return
        why = "private_network denies calls from outside the VPC. List it in outside_principals"
        if grantee.account == Account.ANOTHER and network.made_vpc:
            raise grantee.refusal(self._method, why)
        Annotations.of(self._storage).add_warning_v2(
            "claimcheck:outside-principal",
            f"{grantee.name} was given {self._method}, but {why}, unless it calls from inside.",
        )

    def _publish(self, grantee: Grantee) -> None:
        """Puts the policy that a partner must add to its own role in a stack output.

        Across accounts, AWS also wants the caller's own policies to allow the call.
        """
        storage, stack = self._storage, Stack.of(self._storage)
        digest = hashlib.sha256(f"{self._method} {spelled(storage, self._prefix)}".encode())
        id = f"PartnerPolicy{digest.hexdigest()[:8]}"
        if not (output := cast(CfnOutput | None, storage.node.try_find_child(id))):
            key_arn = self._key.key_arn if self._key else None
            statements = self._for_partner(self._bucket.bucket_arn, key_arn)
            document = iam.PolicyDocument(statements=statements).to_json()
            description = f"The policy that a partner with {self._method} adds to its role"
            output = CfnOutput(
                storage, id, value=stack.to_json_string(document), description=description
            )
        Annotations.of(storage).add_info(
            f"If {grantee.name} is in another account, its own policies must allow the same "
            f"calls. Send its owner the stack's output {stack.resolve(output.logical_id)}."
        )

    def _require_name(self, grantee: Grantee) -> None:
        try:
            Stack.of(self._storage).resolve(self._named_as(grantee))
        except RuntimeError as error:  # CDK cannot carry a generated name across accounts
            why = "another account's policy must name it, so give it a role_name or a user_name"
            raise grantee.refusal(self._method, why) from error

    def _allow_from_its_stack(self, identity: iam.IIdentity) -> None:
        """Gives a partner in this app its permissions, from the partner's own stack.

        That stack is deployed first, since S3 and KMS refuse a policy that names a missing role. It
        therefore cannot know the names of the bucket and the key, and uses wildcards. The policies
        of the bucket and the key are what confine the partner.
        """
        stack = Stack.of(self._storage)
        stack.add_stack_dependency(identity.stack)
        buckets = f"arn:{Aws.PARTITION}:s3:::*"
        keys = f"arn:{Aws.PARTITION}:kms:*:{stack.account}:key/*"
        for each in self._for_partner(buckets, keys if self._key else None):
            each.add_conditions({"StringEquals": {"aws:ResourceAccount": stack.account}})
            identity.add_to_principal_policy(each)
            reason = "The stage's bucket and key are named only after this stack is deployed."
            acknowledge_wildcards(cast(Construct, identity), each.resources, reason)

    def _for_partner(self, bucket_arn: str, key_arn: str | None) -> list[iam.PolicyStatement]:
        keys = [allow(_WRITE_WITH_KEY, key_arn)] if key_arn else []
        return [*self._on_bucket(bucket_arn), *keys]

    def _on_bucket(self, bucket_arn: str) -> list[iam.PolicyStatement]:
        keys = f"{self._prefix}*"
        if not self._relay:
            return [allow(WRITE_OBJECTS, f"{bucket_arn}/{keys}")]
        under_prefix = {"StringLike": {"s3:prefix": keys}}
        listing = allow("s3:ListBucketVersions", bucket_arn, conditions=under_prefix)
        return [allow(_RELAY, f"{bucket_arn}/{keys}"), listing]

    def _through_s3(self) -> dict[str, Any]:
        """Returns a condition that lets a partner use the key only through S3.

        The key also encrypts the queues, ledgers and logs, which are no partner's business.
        """
        return {"StringEquals": {"kms:ViaService": f"s3.{Aws.REGION}.amazonaws.com"}}


def _is_group(grantee: Grantee) -> bool:
    return hasattr(grantee.principal, "group_name")


def _may_list(entry: str, arn: str) -> bool:
    """Whether an entry of `outside_principals` may stand for the ARN, or for someone in it."""
    if holds_token(entry) or arn.count(":") < 5:  # a token, or a whole organization
        return True
    (*_, their_account, theirs), (*_, account, name) = arn.split(":", 5), entry.split(":", 5)
    if not their_account.isdigit():
        return True
    return fnmatchcase(their_account, account) and (theirs == "root" or fnmatchcase(theirs, name))
