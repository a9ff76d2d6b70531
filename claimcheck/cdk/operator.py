"""The permissions under which every operator command works."""

from constructs import Construct

from claimcheck.cdk.permissions import (
    ANY_KEY,
    ANY_PARAMETER,
    ARN_PREFIX_CHARS,
    BUCKET_ARN_CHARS,
    LIST_VERSIONS,
    QUEUE_ARN_CHARS,
    READ_PARAMETERS,
    READ_VERSIONS,
    USE_KEY,
    WRITE_OBJECTS,
    longest_arn,
    parameter_arns,
)
from claimcheck.cdk.pipeline import Pipeline
from claimcheck.cdk.resources import StageResources
from claimcheck.cdk.split_policy import Permission
from claimcheck.cdk.sweep import Sweep
from claimcheck.core.config import SMOKE_MARK, parameter_path

TAKE_LETTERS = (
    "sqs:ReceiveMessage sqs:DeleteMessage sqs:ChangeMessageVisibility sqs:GetQueueAttributes"
)
_NAME_CHARS = 80  # the longest name of a state machine
_UUID_CHARS = 36  # a key and a poller are each named by one
_ANY_RUN = "Each run of the sweep has a generated name."
_READ_LOG = "logs:FilterLogEvents logs:StartQuery logs:GetQueryResults"
_READ_BUCKET_SETTINGS = (
    "s3:GetBucketVersioning s3:GetBucketNotification s3:GetLifecycleConfiguration"
)


def for_stage(scope: Construct, stage: StageResources, sweep: Sweep) -> list[Permission]:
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
        # For `smoke --purged` and `smoke --alarm`.
        on_objects("s3:DeleteObjectVersion", f"claims/{SMOKE_MARK}-*"),
        Permission(
            "cloudwatch:SetAlarmState cloudwatch:DescribeAlarmHistory",
            sweep.failed.alarm_arn,
            longest_arn(sweep),
        ),
        Permission(_READ_LOG, sweep.log_group.log_group_arn, longest_arn(sweep)),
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
    keys = filter(None, (stage.key, stage.bucket.encryption_key))
    return [Permission(USE_KEY, key.key_arn, ARN_PREFIX_CHARS + _UUID_CHARS) for key in keys]


def for_consumer(consumer: Pipeline) -> list[Permission]:
    named = longest_arn(consumer)
    queue = min(named, QUEUE_ARN_CHARS)
    permissions = [
        Permission("sqs:SendMessage sqs:GetQueueAttributes", consumer.queue.queue_arn, queue),
        Permission(TAKE_LETTERS, consumer.dead_letter_queue.queue_arn, queue),
        Permission(
            "dynamodb:Query dynamodb:Scan dynamodb:BatchGetItem dynamodb:UpdateItem",
            consumer.ledger.table_arn,
            named,
        ),
        Permission(_READ_LOG, consumer.log_group.log_group_arn, named),
    ]
    if consumer.poller:
        permissions.append(
            Permission(
                "lambda:GetEventSourceMapping lambda:UpdateEventSourceMapping",
                consumer.poller.event_source_mapping_arn,
                ARN_PREFIX_CHARS + len("event-source-mapping:") + _UUID_CHARS,
            ),
        )
    if output := consumer.output_bucket:
        permissions += [
            Permission("s3:ListBucketVersions", output.bucket_arn, BUCKET_ARN_CHARS),
            Permission(READ_VERSIONS, output.arn_for_objects("*"), BUCKET_ARN_CHARS, ANY_KEY),
        ]
    return permissions
