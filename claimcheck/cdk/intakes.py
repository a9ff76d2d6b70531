"""What a consumer needs in order to learn whether an intake stored a version."""

from collections.abc import Sequence
from typing import cast

from aws_cdk import CfnResource, Stack, Token
from constructs import Construct

from claimcheck.cdk.pipeline import Pipeline
from claimcheck.model.names import intake_prefix

GENERATED_NAME = "The intake's ledger is in a stack that this one may not refer to."


def may_cover(prefix: str, intake: Pipeline) -> bool:
    """Whether a consumer with that prefix may be given a claim of the intake's."""
    theirs = intake_prefix(intake.options.name)
    return Token.is_unresolved(prefix) or theirs.startswith(prefix) or prefix.startswith(theirs)


def ledger_arn(intake: Pipeline, reader: Construct, earlier: Sequence[Construct]) -> str:
    """The ARN of the intake's ledger, as the stack of `reader` can spell it.

    A reference to a stack that is not among the `earlier` ones could make the stacks a cycle. Then
    this is a pattern for CloudFormation's name, which is the stack's, the logical id and a suffix.
    """
    stack = Stack.of(intake)
    if any(Stack.of(each) is stack for each in (reader, *earlier)):
        return intake.ledger.table_arn
    logical_id = cast(CfnResource, intake.ledger.node.default_child).logical_id
    name = f"{logical_id}-*"
    while stack.nested_stack_parent:  # a nested stack's name starts with its parent's
        stack, name = stack.nested_stack_parent, f"*-{logical_id}-*"
    return Stack.of(reader).format_arn(
        service="dynamodb", resource="table", resource_name=f"{stack.stack_name}-{name}"
    )
