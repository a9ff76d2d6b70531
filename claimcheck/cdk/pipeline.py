"""What a consumer and an intake share: a queue, its DLQ, a ledger, and perhaps a function."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, cast

from aws_cdk import AssetHashType, Aws, CfnCondition, Duration, Fn, Size, Stack, Token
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
from claimcheck.bundling.packages import RUNTIME
from claimcheck.cdk.parameters import describe, late_json, warn_of_size
from claimcheck.cdk.permissions import (
    ANY_KEY,
    acknowledge,
    acknowledge_wildcards,
    allow,
    once_at_synthesis,
    role_for,
    unique_name,
)
from claimcheck.cdk.settings import ConsumerOptions, StageSettings
from claimcheck.cdk.storage import StageResources
from claimcheck.cdk.validation import matches, require
from claimcheck.model.config import CONFIG_VARIABLE, HANDLER_VARIABLE, TROUBLE_INDEX
from claimcheck.model.errors import SettingsError
from claimcheck.model.letters import OTHER_CONSOLES, USUAL_CONSOLE, console_host

_JOIN_VPC = (
    "ec2:CreateNetworkInterface ec2:DescribeNetworkInterfaces ec2:DescribeSubnets "
    "ec2:DeleteNetworkInterface ec2:AssignPrivateIpAddresses ec2:UnassignPrivateIpAddresses"
)
# It imports the user's handler, so that a failed import is recorded in the ledger.
_ENTRY = "claimcheck.runtime.start.handler"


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


def log_group(scope: Construct, stage: StageResources) -> logs.LogGroup:
    settings = stage.settings
    group = logs.LogGroup(
        scope, "Logs", encryption_key=stage.key, removal_policy=settings.removal_policy
    )
    cast(logs.CfnLogGroup, group.node.default_child).retention_in_days = settings.log_retention_days
    return group


@dataclass(frozen=True)
class LambdaOptions:
    """The keywords of `add_consumer` that take CDK's own types."""

    runtime: lambda_.Runtime | None = None
    architecture: lambda_.Architecture | None = None
    layers: Sequence[lambda_.ILayerVersion] = ()
    tracing: lambda_.Tracing | None = None
    image: lambda_.DockerImageCode | None = None

    @property
    def python(self) -> str:
        return self.runtime.name.removeprefix("python") if self.runtime else RUNTIME

    @property
    def processor(self) -> str:
        return self.architecture.name if self.architecture else "arm64"

    @property
    def traced(self) -> bool:
        return self.tracing not in (None, lambda_.Tracing.DISABLED)

    def validate(self, *, worker: bool, code: object, shared: object) -> None:
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        if worker and (names := [name for name, value in given.items() if value]):
            raise SettingsError(f"worker=True makes no function, so leave out {', '.join(names)}")
        for_zip = {"code": code, "shared": shared, "runtime": self.runtime, "layers": self.layers}
        if self.image and (names := [name for name, value in for_zip.items() if value]):
            raise SettingsError(f"an image holds all that it runs, so leave out {', '.join(names)}")
        for name, kind in (
            ("runtime", lambda_.Runtime),
            ("architecture", lambda_.Architecture),
            ("tracing", lambda_.Tracing),
            ("image", lambda_.DockerImageCode),
        ):
            valid = given[name] is None or isinstance(given[name], kind)
            require(valid, name, given[name], f"an aws_lambda.{kind.__name__}")
        runtime = self.runtime.name if self.runtime else f"python{RUNTIME}"
        recent = matches(r"python3\.(1[1-9]|[2-9][0-9])", runtime)
        require(recent, "runtime", runtime, "Python 3.11 or later")
        known = self.processor in ("arm64", "x86_64")
        require(known, "architecture", self.processor, "ARM_64 or X86_64")
        listed = isinstance(self.layers, list | tuple) and len(self.layers) <= 5
        listed = listed and all(hasattr(each, "layer_version_arn") for each in self.layers)
        require(listed, "layers", self.layers, "a list of at most five aws_lambda.LayerVersion")
        for layer in self.layers:
            runtimes = [each.name for each in layer.compatible_runtimes or ()]
            for option, ours, theirs in (
                ("runtime", runtime, runtimes),
                ("architecture", self.processor, _processors_of(layer)),
            ):
                wanted = f"{' or '.join(theirs)}, for the layer {layer.node.path}"
                require(not theirs or ours in theirs, option, ours, wanted)


def _processors_of(layer: lambda_.ILayerVersion) -> list[str]:
    """An imported layer tells only by its name, as AWS's own do."""
    if isinstance(resource := layer.node.default_child, lambda_.CfnLayerVersion):
        return resource.compatible_architectures or []
    return re.findall("arm64|x86_64", layer.layer_version_arn.lower())


class Function(Construct):
    """A Lambda function with its own role and log group, and no permission it was not handed."""

    def __init__(
        self,
        scope: Construct,
        *,
        stage: StageResources,
        description: str,
        bundle: Bundle | None,  # None for an image
        options: LambdaOptions = LambdaOptions(),
        memory_mb: int,
        timeout_seconds: int,
        tmp_mib: int = 512,
        environment: Mapping[str, str],
        statements: Sequence[iam.PolicyStatement],
        role: iam.IRole | None = None,
        recursive: bool = False,
    ) -> None:
        super().__init__(scope, "Function")
        settings = stage.settings
        self.log_group = log_group(self, stage)
        write_logs = allow("logs:CreateLogStream logs:PutLogEvents", self.log_group.log_group_arn)
        statements = [*statements, write_logs, *stage.key_statements]
        self.role: iam.IRole
        self.access: Construct  # what holds the statements
        if role:
            self.role = role
            self.access = iam.Policy(
                self,
                "Access",
                policy_name=unique_name(self, settings),
                statements=statements,
                roles=[role],
            )
        else:
            self.role = self.access = role_for(self, "Role", "lambda", statements)
        # Both kinds have one logical id. CloudFormation replaces a function that changes its kind,
        # and the role, the log group and the poller stay.
        kind: type[lambda_.Function] = lambda_.DockerImageFunction
        code: dict[str, Any] = {"code": options.image}
        if bundle:
            kind, path = lambda_.Function, bundle.path
            code = {
                "code": lambda_.Code.from_asset(
                    str(path), asset_hash=path.stem, asset_hash_type=AssetHashType.CUSTOM
                ),
                "handler": bundle.handler,
                # Equal to CDK's constant, which is what a layer's runtimes are compared with.
                "runtime": options.runtime
                or lambda_.Runtime(
                    f"python{RUNTIME}", lambda_.RuntimeFamily.PYTHON, supports_inline_code=True
                ),
                "layers": list(options.layers) or None,
            }
        self.function = kind(
            self,
            "Default",
            description=f"{settings.name} {settings.stage}: {description}",
            architecture=options.architecture or lambda_.Architecture.ARM_64,
            **code,
            role=self.role,
            log_group=self.log_group,
            memory_size=memory_mb,
            timeout=Duration.seconds(timeout_seconds),
            ephemeral_storage_size=Size.mebibytes(tmp_mib),
            environment=dict(environment),
            vpc=stage.vpc,
            vpc_subnets=stage.vpc_subnets,
            # Lambda stops a function that feeds its own queue after about 16 rounds.
            recursive_loop=lambda_.RecursiveLoop.ALLOW if recursive else None,
        )
        resource = cast(lambda_.CfnFunction, self.function.node.default_child)
        if options.image and not resource.image_config:
            resource.image_config = lambda_.CfnFunction.ImageConfigProperty(command=[_ENTRY])
        if options.runtime:
            acknowledge(resource, "AwsSolutions-L1", "The consumer chose its runtime.")
        if options.traced:
            self._trace(resource, options.tracing is lambda_.Tracing.ACTIVE, settings)
        # Naming the role already orders the two, and cfn-lint objects to saying so twice.
        resource.node.remove_dependency(self.role)
        if role:
            resource.node.add_dependency(self.access)
        if stage.vpc:
            self._allow_interfaces(settings)

    def _trace(self, resource: lambda_.CfnFunction, active: bool, settings: StageSettings) -> None:
        """CDK would use the role's default policy, where answering cdk-nag would excuse every `*`.

        Lambda sends the segments itself, so a private network needs no endpoint for them.
        """
        policy = iam.Policy(
            self,
            "Tracing",
            policy_name=f"{unique_name(self, settings)}-tracing",
            statements=[allow("xray:PutTraceSegments xray:PutTelemetryRecords", "*")],
            roles=[self.role],
        )
        acknowledge_wildcards(policy, ["*"], "X-Ray takes these actions on no narrower resource.")
        resource.node.add_dependency(policy)
        mode = "Active" if active else "PassThrough"
        resource.tracing_config = lambda_.CfnFunction.TracingConfigProperty(mode=mode)

    def _allow_interfaces(self, settings: StageSettings) -> None:
        """Lambda deletes its interfaces under the role, some time after the function leaves a VPC.

        An edit to the role would take that right away at once. A policy of its own is deleted only
        after the security group, which CloudFormation cannot delete while an interface is left.
        """
        not_the_handler = {"Null": {"lambda:SourceFunctionArn": "true"}}
        policy = iam.Policy(
            self,
            "Interfaces",
            policy_name=f"{unique_name(self, settings)}-vpc",
            statements=[allow(_JOIN_VPC, "*", conditions=not_the_handler)],
            roles=[self.role],
        )
        reason = "Lambda makes its own network interfaces, and needs these on every resource."
        acknowledge_wildcards(policy, ["*"], reason)
        self.function.node.find_child("SecurityGroup").node.add_dependency(policy)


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
        config_json = late_json(self, lambda: asdict(self.config))
        # An image names its own handler.
        ours = {CONFIG_VARIABLE: config_json} | ({HANDLER_VARIABLE: built.handler} if built else {})
        made = Function(
            self,
            stage=self._stage,
            description=f"the consumer {self.options.name}",
            bundle=replace(built, handler=_ENTRY) if built else None,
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
        self.poller.node.add_dependency(made.access)  # later grants too, before the first check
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
            "Ledger",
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
        # Sparse: a row that ends well never has a reason.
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
