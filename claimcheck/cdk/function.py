"""A Lambda function of the stage, with its options, role and log group."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, cast

from aws_cdk import AssetHashType, Duration, Size
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from constructs import Construct

from claimcheck.bundling.bundles import Bundle
from claimcheck.bundling.packages import RUNTIME
from claimcheck.cdk.permissions import (
    acknowledge,
    acknowledge_wildcards,
    allow,
    is_immutable,
    owners_policy,
    role_for,
    unique_name,
    use_key,
)
from claimcheck.cdk.storage import StageResources
from claimcheck.cdk.validation import matches, require
from claimcheck.model.errors import SettingsError

_JOIN_VPC = (
    "ec2:CreateNetworkInterface ec2:DescribeNetworkInterfaces ec2:DescribeSubnets "
    "ec2:DeleteNetworkInterface ec2:AssignPrivateIpAddresses ec2:UnassignPrivateIpAddresses"
)
# This entry point imports the user's handler, so that a failed import is recorded in the ledger.
ENTRY = "claimcheck.runtime.start.handler"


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
    """Returns a layer's architectures. For an imported layer, they are read from its name."""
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
        self._settings = settings = stage.settings
        self.log_group = log_group(self, stage)
        write_logs = allow("logs:CreateLogStream logs:PutLogEvents", self.log_group.log_group_arn)
        statements = [*statements, write_logs, *use_key(*stage.keys)]
        self.role: iam.IRole
        self.access: Construct  # what holds the statements
        if role and is_immutable(role):
            self.role = role
            self.access = policy = owners_policy(scope, role, settings)
            policy.add_statements(*statements)
        elif role:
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
            resource.image_config = lambda_.CfnFunction.ImageConfigProperty(command=[ENTRY])
        if options.runtime:
            acknowledge(resource, "AwsSolutions-L1", "The consumer chose its runtime.")
        if options.traced:
            self._trace(resource, options.tracing is lambda_.Tracing.ACTIVE)
        # Naming the role already orders the two, and cfn-lint objects to saying so twice.
        resource.node.remove_dependency(self.role)
        if role:
            resource.node.add_dependency(self.access)
        if stage.vpc:
            self._allow_interfaces()

    def _trace(self, resource: lambda_.CfnFunction, active: bool) -> None:
        """Turns on X-Ray, with a policy of its own.

        CDK would use the role's default policy, where answering cdk-nag would excuse every `*`.
        Lambda sends the segments itself, so a private network needs no endpoint for them.
        """
        writing = allow("xray:PutTraceSegments xray:PutTelemetryRecords", "*")
        reason = "X-Ray takes these actions on no narrower resource."
        policy = self._policy_on_everything("Tracing", "tracing", writing, reason)
        resource.node.add_dependency(policy)
        mode = "Active" if active else "PassThrough"
        resource.tracing_config = lambda_.CfnFunction.TracingConfigProperty(mode=mode)

    def _allow_interfaces(self) -> None:
        """Lets Lambda manage the function's network interfaces, in a separate policy.

        Lambda deletes its interfaces under the role, some time after the function leaves a VPC.

        An edit to the role would take that right away at once. A policy of its own is deleted only
        after the security group, which CloudFormation cannot delete while an interface is left.
        """
        not_the_handler = {"Null": {"lambda:SourceFunctionArn": "true"}}
        joining = allow(_JOIN_VPC, "*", conditions=not_the_handler)
        reason = "Lambda makes its own network interfaces, and needs these on every resource."
        policy = self._policy_on_everything("Interfaces", "vpc", joining, reason)
        self.function.node.find_child("SecurityGroup").node.add_dependency(policy)

    def _policy_on_everything(
        self, id: str, suffix: str, statement: iam.PolicyStatement, reason: str
    ) -> Construct:
        policy: iam.Policy | iam.ManagedPolicy
        if is_immutable(self.role):
            policy = owners_policy(self, self.role, self._settings)
        else:
            name = f"{unique_name(self, self._settings)}-{suffix}"
            policy = iam.Policy(self, id, policy_name=name, roles=[self.role])
        policy.add_statements(statement)
        acknowledge_wildcards(policy, ["*"], reason)
        return policy
