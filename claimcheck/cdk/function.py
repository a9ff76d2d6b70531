"""A Lambda function with its own role and log group, and no permission it was not handed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from aws_cdk import AssetHashType, Duration, Size
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from claimcheck.bundling.bundles import Bundle
from claimcheck.bundling.packages import RUNTIME
from claimcheck.cdk.permissions import acknowledge_wildcards, allow, unique_name
from claimcheck.cdk.settings import ConsumerOptions
from claimcheck.cdk.storage import StageResources
from claimcheck.model.config import CONFIG_VARIABLE, HANDLER_VARIABLE

_JOIN_VPC = (
    "ec2:CreateNetworkInterface ec2:DescribeNetworkInterfaces ec2:DescribeSubnets "
    "ec2:DeleteNetworkInterface ec2:AssignPrivateIpAddresses ec2:UnassignPrivateIpAddresses"
)


def log_group(scope: Construct, stage: StageResources) -> logs.LogGroup:
    settings = stage.settings
    group = logs.LogGroup(
        scope, "Logs", encryption_key=stage.key, removal_policy=settings.removal_policy
    )
    cast(logs.CfnLogGroup, group.node.default_child).retention_in_days = settings.log_retention_days
    return group


class Function(Construct):
    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        stage: StageResources,
        description: str,
        bundle: Bundle,
        memory_mb: int,
        timeout_seconds: int,
        tmp_mib: int = 512,
        environment: Mapping[str, str],
        statements: Sequence[iam.PolicyStatement],
        role: iam.IRole | None = None,
    ) -> None:
        super().__init__(scope, id)
        settings = stage.settings
        self.log_group = log_group(self, stage)
        write_logs = allow("logs:CreateLogStream logs:PutLogEvents", self.log_group.log_group_arn)
        statements = [*statements, write_logs, *stage.key_statements]
        statements += [allow(_JOIN_VPC, "*")] if stage.vpc else []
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
            self.role = self.access = iam.Role(
                self,
                "Role",
                assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"),
                inline_policies={"Access": iam.PolicyDocument(statements=statements)},
            )
        if stage.vpc:
            reason = "Lambda makes its own network interfaces, and needs these on every resource."
            acknowledge_wildcards(self.access, ["*"], reason)
        code = bundle.path
        self.function = lambda_.Function(
            self,
            "Default",
            description=f"{settings.name} {settings.stage}: {description}",
            runtime=lambda_.Runtime(f"python{RUNTIME}", lambda_.RuntimeFamily.PYTHON),
            architecture=lambda_.Architecture.ARM_64,
            code=lambda_.Code.from_asset(
                str(code), asset_hash=code.stem, asset_hash_type=AssetHashType.CUSTOM
            ),
            handler=bundle.handler,
            role=self.role,
            log_group=self.log_group,
            memory_size=memory_mb,
            timeout=Duration.seconds(timeout_seconds),
            ephemeral_storage_size=Size.mebibytes(tmp_mib),
            environment=dict(environment),
            vpc=stage.vpc,
            vpc_subnets=stage.vpc_subnets,
        )
        resource = cast(Construct, self.function.node.default_child)
        # Naming the role already orders the two, and cfn-lint objects to saying so twice.
        resource.node.remove_dependency(self.role)
        if role:
            resource.node.add_dependency(self.access)


# It imports the user's handler, so that a failed import is recorded in the ledger.
_ENTRY = "claimcheck.runtime.start.handler"


def polling_function(
    scope: Construct,
    *,
    stage: StageResources,
    options: ConsumerOptions,
    built: Bundle,
    config_json: str,
    queue: sqs.IQueue,
    statements: Sequence[iam.PolicyStatement],
    role: iam.IRole | None,
) -> tuple[Function, lambda_.EventSourceMapping]:
    made = Function(
        scope,
        "Function",
        stage=stage,
        description=f"the consumer {options.name}",
        bundle=replace(built, handler=_ENTRY),
        memory_mb=options.memory_mb,
        timeout_seconds=options.timeout_seconds,
        tmp_mib=options.tmp_mib,
        environment={
            **options.environment,
            CONFIG_VARIABLE: config_json,
            HANDLER_VARIABLE: built.handler,
        },
        statements=statements,
        role=role,
    )
    # One check per invocation: a crash has one suspect, and no claim waits behind another.
    # The cap sits here because throttling by reserved concurrency would use up receives.
    poller = lambda_.EventSourceMapping(
        scope,
        "Poller",
        target=made.function,
        event_source_arn=queue.queue_arn,
        batch_size=1,
        max_concurrency=options.max_concurrency,
        report_batch_item_failures=True,
    )
    poller.node.add_dependency(made.access)  # later grants too, before the first check
    return made, poller
