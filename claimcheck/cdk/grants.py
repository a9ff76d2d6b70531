"""The statements of a consumer's `grant_` methods, and the policy that holds them."""

from collections.abc import Sequence
from typing import Any, cast

from aws_cdk import Aws
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from constructs import Construct

from claimcheck.cdk.grantees import Grantee
from claimcheck.cdk.permissions import (
    READ_PARAMETERS,
    USE_KEY,
    allow,
    attach,
    is_upstream,
    owners_policy,
    unique_name,
    use_key,
)
from claimcheck.cdk.pipeline import Pipeline
from claimcheck.cdk.settings import StageSettings
from claimcheck.ledger.codec import WAKER_READS, WAKER_WRITES


def waking(
    consumer: Pipeline, parameters: Sequence[str], key: kms.IKey | None
) -> list[iam.PolicyStatement]:
    writing = {
        "ForAllValues:StringEquals": {"dynamodb:Attributes": WAKER_WRITES},
        "StringEqualsIfExists": {"dynamodb:ReturnValues": "NONE"},
    }
    return [
        allow(READ_PARAMETERS, *parameters),
        reading_only(WAKER_READS, consumer.ledger.table_arn),
        allow("dynamodb:UpdateItem", consumer.ledger.table_arn, conditions=writing),
        allow("sqs:SendMessage", consumer.queue.queue_arn),
        *use_key(key),
    ]


def writing_log(consumer: Pipeline, key: kms.IKey | None) -> list[iam.PolicyStatement]:
    statements = [allow("logs:CreateLogStream logs:PutLogEvents", consumer.log_group.log_group_arn)]
    if key:
        for_logs = {"StringEquals": {"kms:ViaService": f"logs.{Aws.REGION}.amazonaws.com"}}
        statements.append(allow(f"{USE_KEY} kms:Encrypt", key.key_arn, conditions=for_logs))
    return statements


def reading_only(attributes: Sequence[str], *ledger_arns: str) -> iam.PolicyStatement:
    """Returns a statement that allows reading only these attributes of the ledgers.

    A read with no projection names only the key, so `Select` has to rule that out.
    """
    conditions = {
        "ForAllValues:StringEquals": {"dynamodb:Attributes": attributes},
        "StringEqualsIfExists": {"dynamodb:Select": "SPECIFIC_ATTRIBUTES"},
    }
    return allow("dynamodb:BatchGetItem", *ledger_arns, conditions=conditions)


def holder_for(
    scope: Construct, grantee: Grantee, settings: StageSettings, earlier: Sequence[Construct]
) -> Any:
    """Returns what should hold the grantee's statements: its principal, or a policy in `scope`.

    An immutable role gets a policy for its owner to attach. An identity whose stack cannot refer to
    that of `scope` gets a policy that is attached from `scope`.
    """
    identity = grantee.identity
    if identity and grantee.is_immutable:
        return owners_policy(scope, identity, settings)
    if not (identity and is_upstream(identity, scope, earlier)):
        return grantee.principal
    id = f"Work{identity.node.addr[:8]}"
    policy = cast(iam.Policy | None, scope.node.try_find_child(id))
    if policy is None:
        policy = iam.Policy(scope, id, policy_name=f"{unique_name(scope, settings)}-work")
        attach(policy, identity)
    return policy


def add_copies(holder: Any, statements: Sequence[iam.PolicyStatement]) -> None:
    """Adds a copy of each statement to `holder`, which is a policy or a principal."""
    is_policy = isinstance(holder, iam.Policy | iam.ManagedPolicy)
    add = holder.add_statements if is_policy else holder.add_to_principal_policy
    for statement in statements:
        add(statement.copy())
