"""What a consumer and an intake share: a queue, its DLQ, a ledger, and perhaps a function."""

from dataclasses import asdict, replace
from typing import Any, cast

from aws_cdk import Aws, CfnCondition, Duration, Fn, Stack, Token
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from claimcheck.bundling.bundles import Bundle
from claimcheck.cdk.function import ENTRY, Function, LambdaOptions
from claimcheck.cdk.options import ConsumerOptions
from claimcheck.cdk.parameters import describe, late_json, warn_of_size
from claimcheck.cdk.permissions import (
    ANY_KEY,
    acknowledge,
    acknowledge_wildcards,
    allow,
    is_immutable,
    once_at_synthesis,
)
from claimcheck.cdk.settings import StageSettings
from claimcheck.cdk.storage import StageResources
from claimcheck.model.config import CONFIG_VARIABLE, HANDLER_VARIABLE, TROUBLE_INDEX
from claimcheck.model.letters import OTHER_CONSOLES, USUAL_CONSOLE, console_host

_POLLING = "sqs:ReceiveMessage sqs:DeleteMessage sqs:GetQueueAttributes"


def console_url(scope: Construct, service_path: str, fragment: str) -> str:
    return f"https://{_host(Stack.of(scope))}/{service_path}?region={Aws.REGION}#{fragment}"


def _host(stack: Stack) -> str:
    if not Token.is_unresolved(stack.region):
        return console_host(stack.region)
    # Conditions, since a mapping would fail the deploy in a partition that it does not list.
    host = USUAL_CONSOLE
    for name, other in OTHER_CONSOLES.items():
        id = f"ClaimCheckIn{name.title().replace('-', '')}"
        condition = stack.node.try_find_child(id) or CfnCondition(
            stack, id, expression=Fn.condition_equals(Aws.PARTITION, f"aws-{name}")
        )
        assert isinstance(condition, CfnCondition)
        host = Fn.condition_if(condition.logical_id, other, host).to_string()
    return f"{Aws.REGION}.{host}"


class Pipeline(Construct):
    log_group: logs.LogGroup

    def __init__(
        self, scope: Construct, *, stage: StageResources, options: ConsumerOptions
    ) -> None:
        super().__init__(scope, options.construct_id)
        self.options = options
        self._stage, self._settings = stage, stage.settings
        settings = stage.settings
        self.dead_letter_queue = dlq = self._queue("Dlq", settings.dlq_retention_days, 30)
        backstop = sqs.DeadLetterQueue(queue=dlq, max_receive_count=options.max_receives(settings))
        self.queue = self._queue(
            "Queue", settings.queue_retention_days, options.visibility_seconds, backstop
        )
        if stage.network:
            stage.network.guard_queue(dlq)
        url = f"sqs.{Aws.REGION}.{Aws.URL_SUFFIX}%2F{Aws.ACCOUNT_ID}%2F{dlq.queue_name}"
        self.dlq_console_url = console_url(self, "sqs/v3/home", f"/queues/https%3A%2F%2F{url}")
        self.ledger = self._ledger(settings, stage.key)
        self.config = options.config(
            settings,
            settings.storage_config(stage.bucket.bucket_name, existing=stage.existing_bucket),
            queue_url=self.queue.queue_url,
            dlq_url=dlq.queue_url,
            table=self.ledger.table_name,
        )
        self.rule: events.CfnRule | None = None
        self.output_bucket: s3.Bucket | None = None
        self.function: lambda_.Function | None = None
        self.poller: lambda_.EventSourceMapping | None = None
        self.role: iam.IRole | None = None
        self._handler: str | None = None
        self._environment = dict(options.environment)
        self._wildcards: list[str] = []
        self._statements = [
            allow(f"{_POLLING} sqs:ChangeMessageVisibility", self.queue.queue_arn),
            allow("sqs:SendMessage", self.dead_letter_queue.queue_arn),
            allow("dynamodb:UpdateItem dynamodb:BatchGetItem", self.ledger.table_arn),
            *options.grants,
        ]
        describe(self, stage.settings, f"consumers/{options.name}", lambda: self.description)

    @property
    def description(self) -> dict[str, Any]:
        """What the commands need to know, beyond what the stage's storage tells them."""
        own = {k: v for k, v in asdict(self.config).items() if k not in ("bucket", "known_types")}
        return own | {
            "function": self.function and self.function.function_name,
            "log_group": self.log_group.log_group_name,
            "poller": self.poller and self.poller.event_source_mapping_id,
            "handler": self._handler,
            "max_concurrency": self.options.unusual_concurrency,
            "environment": {} if self.function else self._environment,
        }

    @property
    def index_arn(self) -> str:
        return f"{self.ledger.table_arn}/index/{TROUBLE_INDEX}"

    def _acknowledge(self, holder: Construct) -> None:
        acknowledge_wildcards(holder, self._wildcards, ANY_KEY)
        for finding, reason in self.options.acknowledge.items():
            acknowledge(holder, finding, reason)

    def _allow_objects(self, actions: str, bucket: s3.IBucket, prefix: str = "") -> None:
        self._wildcards.append(bucket.arn_for_objects(f"{prefix}*"))
        self._statements.append(allow(actions, self._wildcards[-1]))

    def _add_function(self, built: Bundle | None, options: LambdaOptions) -> None:
        # A bundle holds its own `code_version`. The setting is left empty, so that during a deploy
        # the old bundle does not take the new version for its own.
        in_the_bundle = {"code_version": None} if built else {}
        config_json = late_json(self, lambda: asdict(self.config) | in_the_bundle)
        # An image names its own handler.
        ours = {CONFIG_VARIABLE: config_json} | ({HANDLER_VARIABLE: built.handler} if built else {})
        made = Function(
            self,
            stage=self._stage,
            description=f"the consumer {self.options.name}",
            bundle=replace(built, handler=ENTRY) if built else None,
            options=options,
            memory_mb=self.options.memory_mb,
            timeout_seconds=self.options.timeout_seconds,
            tmp_mib=self.options.tmp_mib,
            environment=self._environment | ours,
            statements=self._statements,
            role=self.role,
            recursive=not self.config.intake,
        )
        # One check per invocation: a crash has one suspect, and no claim waits behind another.
        # The cap sits here because throttling by reserved concurrency would use up receives.
        self.poller = lambda_.EventSourceMapping(
            self,
            "Poller",
            target=made.function,
            event_source_arn=self.queue.queue_arn,
            batch_size=1,
            max_concurrency=self.options.max_concurrency,
            report_batch_item_failures=True,
        )
        # The poller waits for every grant, even one added later, before it delivers a check.
        self.poller.node.add_dependency(made.access)
        if is_immutable(made.role):
            # Lambda refuses a poller whose role cannot read the queue, and the role's owner can
            # attach nothing until the deploy has ended.
            polling = allow(_POLLING, self.queue.queue_arn, principals=[made.role])
            self.queue.add_to_resource_policy(polling)
            self.poller.node.add_dependency(self.queue.node.find_child("Policy"))
        self._handler = built.handler if built else None
        self.function, self.role, self.log_group = made.function, made.role, made.log_group
        self._acknowledge(made.access)
        what = f"The environment of the consumer {self.options.name}"
        once_at_synthesis(self, lambda: warn_of_size(self, what, self._environment | ours))
        if network := self._stage.network:
            network.guard_queue(self.queue, poller=self.role)
            self.poller.node.add_dependency(network.endpoints)

    def _queue(
        self, id: str, days: int, hidden_seconds: int, backstop: sqs.DeadLetterQueue | None = None
    ) -> sqs.Queue:
        key = self._stage.key
        queue = sqs.Queue(
            self,
            id,
            retention_period=Duration.days(days),
            visibility_timeout=Duration.seconds(hidden_seconds),
            dead_letter_queue=backstop,
            # Never the AWS-managed key: EventBridge cannot deliver under it.
            encryption=sqs.QueueEncryption.KMS if key else sqs.QueueEncryption.SQS_MANAGED,
            encryption_master_key=key,
            enforce_ssl=True,
            removal_policy=self._settings.removal_policy,
        )
        policy = cast(sqs.QueuePolicy, queue.node.find_child("Policy"))
        policy.apply_removal_policy(self._settings.removal_policy)  # a kept queue keeps its denials
        return queue

    def _ledger(self, settings: StageSettings, key: kms.IKey | None) -> dynamodb.Table:
        text = dynamodb.AttributeType.STRING
        table = dynamodb.Table(
            self,
            self.options.unit.ledger_id,
            partition_key=dynamodb.Attribute(name="key", type=text),
            sort_key=dynamodb.Attribute(name="version_id", type=text),
            billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
            time_to_live_attribute="expires_at",
            point_in_time_recovery_specification=dynamodb.PointInTimeRecoverySpecification(
                point_in_time_recovery_enabled=settings.backs_up_ledgers
            ),
            encryption_key=key,
            removal_policy=settings.removal_policy,
        )
        # The index is sparse, because a row that ends well never has a reason.
        table.add_global_secondary_index(
            index_name=TROUBLE_INDEX,
            partition_key=dynamodb.Attribute(name="reason", type=text),
            sort_key=dynamodb.Attribute(name="key", type=text),
            projection_type=dynamodb.ProjectionType.INCLUDE,
            non_key_attributes=["state"],
        )
        if not settings.backs_up_ledgers:
            reason = "This stage is ephemeral, or sets point_in_time_recovery to false."
            acknowledge(table, "AwsSolutions-DDB3", reason)
        return table
