"""What a consumer and an intake share: a queue, its DLQ, a ledger, and perhaps a function."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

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
from claimcheck.cdk.function import polling_function
from claimcheck.cdk.parameters import describe, late_json, warn_of_size
from claimcheck.cdk.permissions import (
    ANY_KEY,
    acknowledge,
    acknowledge_wildcards,
    allow,
    once_at_synthesis,
)
from claimcheck.cdk.settings import EVENTBRIDGE_RETRY_DAYS, ConsumerOptions, StageSettings
from claimcheck.cdk.storage import StageResources
from claimcheck.model.config import (
    CLAIM_DONE,
    CONFIG_VARIABLE,
    EVENT_SOURCE,
    HANDLER_VARIABLE,
    ConsumerConfig,
)
from claimcheck.model.letters import OTHER_CONSOLES, USUAL_CONSOLE, console_host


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


def announced_by(settings: StageSettings, names: Sequence[str]) -> dict[str, list[str]]:
    """The `detail` of a pattern for these consumers' events."""
    return {"app": [settings.name], "stage": [settings.stage], "consumer": list(names)}


class Inbox:
    def __init__(
        self, scope: Construct, *, stage: StageResources, consumer: ConsumerOptions
    ) -> None:
        settings, key = stage.settings, stage.key

        def queue(id: str, days: int, dead_letters: sqs.DeadLetterQueue | None) -> sqs.Queue:
            return sqs.Queue(
                scope,
                id,
                retention_period=Duration.days(days),
                visibility_timeout=Duration.seconds(
                    consumer.visibility_seconds if dead_letters else 30
                ),
                dead_letter_queue=dead_letters,
                # Never the AWS-managed key: EventBridge cannot deliver under it.
                encryption=sqs.QueueEncryption.KMS if key else sqs.QueueEncryption.SQS_MANAGED,
                encryption_master_key=key,
                enforce_ssl=True,
                removal_policy=settings.removal_policy,
            )

        self.dlq = queue("Dlq", settings.dlq_retention_days, None)
        backstop = sqs.DeadLetterQueue(
            queue=self.dlq, max_receive_count=consumer.max_receives(settings)
        )
        self.queue = queue("Queue", settings.queue_retention_days, backstop)

        dlq = f"sqs.{Aws.REGION}.{Aws.URL_SUFFIX}%2F{Aws.ACCOUNT_ID}%2F{self.dlq.queue_name}"
        self.dlq_console_url = console_url(scope, "sqs/v3/home", f"/queues/https%3A%2F%2F{dlq}")
        self._scope, self._stage, self._consumer = scope, stage, consumer

    def subscribe(self) -> events.CfnRule:
        scope, consumer = self._scope, self._consumer
        settings, bucket = self._stage.settings, self._stage.bucket
        # Entries of one array are ORed, so a prefix cannot also leave out folder markers;
        # the consumer loop drops those.
        keys = {"prefix": consumer.prefix} if consumer.prefix else {"anything-but": {"suffix": "/"}}
        pattern: dict[str, object] = {
            "source": ["aws.s3"],
            "detail-type": ["Object Created"],
            "detail": {"bucket": {"name": [bucket.bucket_name]}, "object": {"key": [keys]}},
        }
        if consumer.after:
            detail = announced_by(settings, consumer.after)
            pattern = {"source": [EVENT_SOURCE], "detail-type": [CLAIM_DONE], "detail": detail}
        # Written out, because CDK's target drops the rule's condition under a customer key.
        rule = events.CfnRule(
            scope,
            "Rule",
            description=f"{settings.name} {settings.stage}: checks for {consumer.name}",
            state="ENABLED",
            event_pattern=pattern,
            targets=[
                events.CfnRule.TargetProperty(
                    id="Queue",
                    arn=self.queue.queue_arn,
                    dead_letter_config=events.CfnRule.DeadLetterConfigProperty(
                        arn=self.dlq.queue_arn
                    ),
                    retry_policy=events.CfnRule.RetryPolicyProperty(
                        maximum_event_age_in_seconds=EVENTBRIDGE_RETRY_DAYS * 86_400,
                        maximum_retry_attempts=185,
                    ),
                )
            ],
        )
        for target in (self.queue, self.dlq):
            target.add_to_resource_policy(
                allow(
                    "sqs:SendMessage",
                    target.queue_arn,
                    principals=[iam.ServicePrincipal("events.amazonaws.com")],
                    conditions={"ArnEquals": {"aws:SourceArn": rule.attr_arn}},
                )
            )
        return rule


class Pipeline(Construct):
    log_group: logs.LogGroup

    def __init__(
        self, scope: Construct, *, stage: StageResources, options: ConsumerOptions
    ) -> None:
        super().__init__(scope, options.construct_id)
        self.options = options
        self._stage, self._settings = stage, stage.settings
        self._inbox = inbox = Inbox(self, stage=stage, consumer=options)
        self.queue, self.dead_letter_queue = inbox.queue, inbox.dlq
        if stage.network:
            stage.network.policy.guard_queue(inbox.dlq)
        self.dlq_console_url = inbox.dlq_console_url
        self.ledger = self._ledger(stage.settings, stage.key)
        self.config = self._config(stage)
        self.rule: events.CfnRule | None = None
        self.output_bucket: s3.Bucket | None = None
        self.function: lambda_.Function | None = None
        self.poller: lambda_.EventSourceMapping | None = None
        self.role: iam.IRole | None = None
        self._handler: str | None = None
        self._environment = dict(options.environment)
        self._wildcards: list[str] = []
        polling = "sqs:ReceiveMessage sqs:DeleteMessage sqs:GetQueueAttributes"
        self._statements = [
            allow(f"{polling} sqs:ChangeMessageVisibility", self.queue.queue_arn),
            allow("sqs:SendMessage", self.dead_letter_queue.queue_arn),
            allow("dynamodb:UpdateItem", self.ledger.table_arn),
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
            "environment": {} if self.function else self._environment,
        }

    def _acknowledge(self, holder: Construct) -> None:
        acknowledge_wildcards(holder, self._wildcards, ANY_KEY)
        for finding, reason in self.options.acknowledge.items():
            acknowledge(holder, finding, reason)

    def _allow_objects(self, actions: str, bucket: s3.IBucket, prefix: str = "") -> None:
        self._wildcards.append(bucket.arn_for_objects(f"{prefix}*"))
        self._statements.append(allow(actions, self._wildcards[-1]))

    def _add_function(self, built: Bundle) -> None:
        config_json = late_json(self, lambda: asdict(self.config))
        made, self.poller = polling_function(
            self,
            stage=self._stage,
            options=self.options,
            built=built,
            config_json=config_json,
            queue=self.queue,
            statements=self._statements,
            role=self.role,
        )
        self._handler = built.handler
        self.function, self.role, self.log_group = made.function, made.role, made.log_group
        self._acknowledge(made.access)
        ours = {CONFIG_VARIABLE: config_json, HANDLER_VARIABLE: built.handler}
        what = f"The environment of the consumer {self.options.name}"
        once_at_synthesis(self, lambda: warn_of_size(self, what, self._environment | ours))
        if network := self._stage.network:
            network.policy.guard_queue(self.queue, poller=self.role)
            self.poller.node.add_dependency(network.endpoints)

    def _ledger(self, settings: StageSettings, key: kms.IKey | None) -> dynamodb.Table:
        text = dynamodb.AttributeType.STRING
        table = dynamodb.Table(
            self,
            "Ledger",
            partition_key=dynamodb.Attribute(name="key", type=text),
            sort_key=dynamodb.Attribute(name="version_id", type=text),
            billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
            time_to_live_attribute="expires_at",
            point_in_time_recovery_specification=dynamodb.PointInTimeRecoverySpecification(
                point_in_time_recovery_enabled=settings.point_in_time_recovery
            ),
            encryption_key=key,
            removal_policy=settings.removal_policy,
        )
        if not settings.point_in_time_recovery:
            reason = "This stage sets point_in_time_recovery to false."
            acknowledge(table, "AwsSolutions-DDB3", reason)
        return table

    def _config(self, stage: StageResources) -> ConsumerConfig:
        settings, bucket = stage.settings, stage.bucket
        consumer = self.options
        return ConsumerConfig(
            app=settings.name,
            stage=settings.stage,
            name=consumer.name,
            bucket=bucket.bucket_name,
            queue_url=self.queue.queue_url,
            dlq_url=self.dead_letter_queue.queue_url,
            table=self.ledger.table_name,
            known_types=list(settings.types),
            # A later step judges no type: its upstreams have.
            types=None if consumer.types is None or consumer.after else list(consumer.types),
            prefix=consumer.prefix,
            timeout_seconds=consumer.timeout_seconds,
            max_payload_bytes=consumer.max_payload_bytes,
            max_attempts=consumer.max_attempts,
            retry_base_seconds=settings.retry_base_seconds,
            retry_max_seconds=settings.retry_max_seconds,
            tag_wait_seconds=settings.tag_wait_seconds,
            ledger_ttl_days=stage.row_life_days,
            dlq_retention_days=settings.dlq_retention_days,
            lease_seconds=consumer.worker_lease_seconds,
            log_exception_text=consumer.log_exception_text,
        )
