"""The managed policies of operators, erasers and status readers, and those who hold them."""

import hashlib
from typing import cast

from aws_cdk import CfnOutput, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3
from constructs import Construct

from claimcheck.cdk.grantees import NEEDS_PARAMETERS, Grantee
from claimcheck.cdk.parameters import ROLE_POLICIES, USER_POLICIES
from claimcheck.cdk.permissions import (
    ANY_KEY,
    ANY_PARAMETER,
    ARN_PREFIX_CHARS,
    BUCKET_ARN_CHARS,
    LIST_VERSIONS,
    POLLER_ARN_CHARS,
    QUEUE_ARN_CHARS,
    READ_PARAMETERS,
    READ_VERSIONS,
    TAKE_LETTERS,
    USE_KEY,
    WRITE_OBJECTS,
    Permission,
    SplitPolicy,
    give,
    hand_over,
    is_immutable,
    keep_with_data,
    longest_arn,
    parameter_arns,
)
from claimcheck.cdk.pipeline import Pipeline
from claimcheck.cdk.storage import StageResources
from claimcheck.cdk.sweep import Sweep
from claimcheck.model.config import SMOKE_MARK, parameter_path

_NAME_CHARS = 80  # the longest name of a state machine
_FUNCTION_ARN_CHARS = ARN_PREFIX_CHARS + len("function:") + 64
_KEY_ARN_CHARS = ARN_PREFIX_CHARS + 36  # a key is named by a UUID
_READ_ROWS = "dynamodb:Query dynamodb:BatchGetItem"
_ANY_RUN = "Each run of the sweep has a generated name."
_WITH_ITS_INDEX = "A ledger's name ends in a random suffix, so this adds only the ledger's index."
# Each action fits only a poller or only a function, and one statement takes less room than two.
_ON_LAMBDA = (
    "lambda:GetEventSourceMapping lambda:UpdateEventSourceMapping lambda:GetFunctionConfiguration"
)
_READ_LOG = "logs:FilterLogEvents logs:StartQuery logs:GetQueryResults"
_READ_BUCKET_SETTINGS = (
    "s3:GetBucketVersioning s3:GetBucketNotification s3:GetLifecycleConfiguration"
)


class Staff(SplitPolicy):
    def __init__(self, title: str, verb: str, stage: StageResources) -> None:
        description = f"{verb} {stage.settings.name} {stage.settings.stage}"
        super().__init__(f"Shared{title}", description, self._hand_out)
        self._stage = stage
        self._title = title
        self._holders: list[iam.IIdentity] = []

    def grant(self, scope: Construct, grantable: iam.IGrantable, method: str) -> None:
        grantee = Grantee.of(grantable, scope)
        grantee.require_ours(scope, method, NEEDS_PARAMETERS)
        if not (identity := grantee.identity):
            raise grantee.refusal(method, "only a role, user or group can hold managed policies")
        self._holders.append(identity)
        for policy in self.policies:
            self._give(policy, identity)

    @property
    def quota(self) -> int:
        roles = all(hasattr(each, "role_name") for each in self._holders)
        return ROLE_POLICIES if roles else USER_POLICIES

    def _hand_out(self, policy: iam.ManagedPolicy) -> None:
        self._publish(policy)
        for identity in self._holders:
            self._give(policy, identity)

    def _give(self, policy: iam.ManagedPolicy, identity: iam.IIdentity) -> None:
        if is_immutable(identity):
            hand_over(policy, identity, self._stage.settings)
        else:
            give(policy, identity, self._stage.earlier)

    def _publish(self, policy: iam.ManagedPolicy) -> None:
        keep_with_data(policy, self._stage.settings)
        id = f"{self._title}PolicyArn{policy.node.id.removeprefix(self._id)}"
        CfnOutput(cast(Construct, policy.node.scope), id, value=policy.managed_policy_arn)


class StatusReaders(Staff):
    """The policies for those who may read the statuses of claims under one prefix."""

    def __init__(self, scope: Construct, stage: StageResources, prefix: str) -> None:
        # Named by its prefix, so that no deploy turns a held policy into another prefix's.
        digest = hashlib.sha256(str(Stack.of(scope).resolve(prefix)).encode()).hexdigest()
        super().__init__(f"Status{digest[:12]}", "Read statuses in", stage)
        self._keys = f"{prefix}*"  # an output's key starts with its claim's
        self.add(scope, [*finding_the_stage(scope, stage), self._listing(stage.bucket)])
        if key := stage.key:  # for the ledgers and the outputs
            self.add(scope, [Permission("kms:Decrypt", key.key_arn, _KEY_ARN_CHARS)])

    def cover(self, consumer: Pipeline) -> None:
        named, dlq = longest_arn(consumer), consumer.dead_letter_queue.queue_arn
        rows = {"ForAllValues:StringLike": {"dynamodb:LeadingKeys": [self._keys]}}
        permissions = [
            Permission(_READ_ROWS, consumer.ledger.table_arn, named, conditions=rows),
            Permission("sqs:GetQueueAttributes", dlq, min(named, QUEUE_ARN_CHARS)),
        ]
        if output := consumer.output_bucket:
            arn, chars = output.arn_for_objects(self._keys), BUCKET_ARN_CHARS + len(self._keys) + 1
            permissions += [self._listing(output), Permission(READ_VERSIONS, arn, chars, ANY_KEY)]
        self.add(cast(Construct, consumer.node.scope), permissions)

    def _listing(self, bucket: s3.IBucket) -> Permission:
        under = {"StringLike": {"s3:prefix": self._keys}}
        return Permission("s3:ListBucketVersions", bucket.bucket_arn, BUCKET_ARN_CHARS, None, under)

    def _publish(self, policy: iam.ManagedPolicy) -> None:
        """Makes no output.

        Only an immutable role's owner attaches these by hand, and is told so.
        """


def operator_on_stage(
    scope: Construct, stage: StageResources, sweep: Sweep, topic_arn: str
) -> list[Permission]:
    bucket = stage.bucket

    def on_objects(actions: str, pattern: str) -> Permission:
        arn = bucket.arn_for_objects(pattern)
        return Permission(actions, arn, BUCKET_ARN_CHARS + len(pattern), ANY_KEY)

    on_bucket = LIST_VERSIONS + (f" {_READ_BUCKET_SETTINGS}" if stage.existing_bucket else "")
    machine, machine_chars = sweep.machine, ARN_PREFIX_CHARS + len("execution::*") + _NAME_CHARS
    runs = f"execution:{machine.state_machine_name}:*"
    executions = machine.stack.format_arn(service="states", resource=runs)
    return [
        *finding_the_stage(scope, stage),
        Permission(on_bucket, bucket.bucket_arn, BUCKET_ARN_CHARS),
        on_objects(f"{READ_VERSIONS} s3:PutObjectVersionTagging", "*"),
        on_objects(WRITE_OBJECTS, "claims/*"),
        # For `smoke`, whose claims go wherever the consumers look, and for `smoke --alarm`.
        on_objects(f"{WRITE_OBJECTS} s3:DeleteObjectVersion", f"*{SMOKE_MARK}-*"),
        Permission(
            "cloudwatch:SetAlarmState cloudwatch:DescribeAlarmHistory",
            sweep.failed.alarm_arn,
            longest_arn(sweep),
        ),
        Permission(_READ_LOG, sweep.log_group.log_group_arn, longest_arn(sweep)),
        Permission("sns:GetTopicAttributes", topic_arn, longest_arn(sweep)),
        *using_keys(stage),
        Permission("states:StartExecution", machine.state_machine_arn, machine_chars),
        Permission("states:DescribeExecution", executions, machine_chars, _ANY_RUN),
    ]


def finding_the_stage(scope: Construct, stage: StageResources) -> list[Permission]:
    path = parameter_path(stage.settings.name, stage.settings.stage)
    return [
        Permission(READ_PARAMETERS, arn, ARN_PREFIX_CHARS + len(path), ANY_PARAMETER)
        for arn in parameter_arns(scope, stage.settings)
    ]


def using_keys(stage: StageResources) -> list[Permission]:
    return [Permission(USE_KEY, key.key_arn, _KEY_ARN_CHARS) for key in stage.keys if key]


def operator_on_consumer(consumer: Pipeline) -> list[Permission]:
    """Returns an operator's permissions on one consumer.

    If these take more room, an upgrade can move a consumer into a policy that nobody holds.
    """
    named = longest_arn(consumer)
    queue = min(named, QUEUE_ARN_CHARS)
    permissions = [
        Permission("sqs:SendMessage sqs:GetQueueAttributes", consumer.queue.queue_arn, queue),
        Permission(TAKE_LETTERS, consumer.dead_letter_queue.queue_arn, queue),
        Permission(
            "dynamodb:Query dynamodb:Scan dynamodb:BatchGetItem dynamodb:UpdateItem",
            f"{consumer.ledger.table_arn}*",
            named,
            _WITH_ITS_INDEX,
        ),
        Permission(_READ_LOG, consumer.log_group.log_group_arn, named),
    ]
    if consumer.poller:
        poller = consumer.poller.event_source_mapping_arn
        permissions.append(Permission(_ON_LAMBDA, poller, POLLER_ARN_CHARS))
    if consumer.function and not consumer.config.intake:  # `run --claim` takes its environment
        arn, chars = consumer.function.function_arn, min(named, _FUNCTION_ARN_CHARS)
        permissions.append(Permission(_ON_LAMBDA, arn, chars))
    if output := consumer.output_bucket:
        permissions += [
            Permission("s3:ListBucketVersions", output.bucket_arn, BUCKET_ARN_CHARS),
            Permission(READ_VERSIONS, output.arn_for_objects("*"), BUCKET_ARN_CHARS, ANY_KEY),
        ]
    return permissions


def eraser_on_stage(scope: Construct, stage: StageResources) -> list[Permission]:
    return [*finding_the_stage(scope, stage), *_emptying(stage.bucket), *using_keys(stage)]


def eraser_on_consumer(consumer: Pipeline) -> list[Permission]:
    named = longest_arn(consumer)
    wake = Permission("sqs:SendMessage", consumer.queue.queue_arn, min(named, QUEUE_ARN_CHARS))
    return [
        Permission(TAKE_LETTERS, consumer.dead_letter_queue.queue_arn, min(named, QUEUE_ARN_CHARS)),
        Permission(
            "dynamodb:Query dynamodb:BatchGetItem dynamodb:UpdateItem",
            consumer.ledger.table_arn,
            named,
        ),
        *([] if consumer.config.intake else [wake]),  # for an upload that is queued behind
        *(_emptying(consumer.output_bucket) if consumer.output_bucket else []),
    ]


def _emptying(bucket: s3.IBucket) -> list[Permission]:
    listing = "s3:ListBucketVersions s3:ListBucketMultipartUploads"
    deleting = "s3:DeleteObjectVersion s3:AbortMultipartUpload"
    return [
        Permission(listing, bucket.bucket_arn, BUCKET_ARN_CHARS),
        Permission(deleting, bucket.arn_for_objects("*"), BUCKET_ARN_CHARS + 2, ANY_KEY),
    ]
