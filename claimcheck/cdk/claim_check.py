"""One stage: a bucket, its consumers, and the alarms, sweep and policies around them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, Unpack

from aws_cdk import Annotations, CfnOutput, CfnResource, Stack
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_sns as sns
from constructs import Construct

from claimcheck.bundling.sources import StrPath
from claimcheck.cdk import parameters
from claimcheck.cdk.consumer import Consumer, Intake, upstreams_of
from claimcheck.cdk.function import LambdaOptions
from claimcheck.cdk.loops import warn_of_loops
from claimcheck.cdk.monitoring import Alarms, Dashboard
from claimcheck.cdk.options import ConsumerOptions, LimitKeywords, OptionKeywords
from claimcheck.cdk.parameters import describe
from claimcheck.cdk.permissions import at_synthesis, handed_over, once_at_synthesis
from claimcheck.cdk.pipeline import Pipeline
from claimcheck.cdk.settings import SettingKeywords, StageSettings
from claimcheck.cdk.staff import (
    Staff,
    StatusReaders,
    eraser_on_consumer,
    eraser_on_stage,
    operator_on_consumer,
    operator_on_stage,
)
from claimcheck.cdk.storage import (
    StageResources,
    Storage,
    access_log_bucket,
    log_by_bucket_policy,
    require_beside,
)
from claimcheck.cdk.sweep import Sweep
from claimcheck.cdk.validation import build, one_of, require, require_prefix
from claimcheck.model.config import OperationsConfig
from claimcheck.model.errors import SettingsError

MAX_STACK_RESOURCES = 500


class StackShare(Construct):
    """The resources that a stage's consumers in one stack share. The consumers go in `scope`."""

    def __init__(self, scope: Construct, settings: StageSettings) -> None:
        super().__init__(scope, "Shared")
        self.scope, self._settings = scope, settings
        log_by_bucket_policy(self)
        self.dashboard = Dashboard(self)
        at_synthesis(scope, lambda: _overflow(Stack.of(scope)))

    @cached_property
    def access_logs(self) -> s3.Bucket | None:
        return access_log_bucket(self, self._settings)


def _overflow(stack: Stack) -> list[str]:
    resources = [each for each in stack.node.find_all() if isinstance(each, CfnResource)]
    # Resources in nested stacks do not count towards the limit.
    if len(resources) > MAX_STACK_RESOURCES:
        resources = [each for each in resources if each.stack is stack]
    if len(resources) <= MAX_STACK_RESOURCES:
        return []
    return [
        f"The stack {stack.node.path} has {len(resources)} resources, and CloudFormation "
        f"allows {MAX_STACK_RESOURCES}. Each consumer takes about 19, so put new ones in "
        "another stack: add_consumer(..., scope=other_stack)"
    ]


class ClaimCheck(Construct):
    """One stage: a bucket, its consumers, and their alarms, sweep and policies.

    It takes each field of `StageSettings` as a keyword.

    `bucket`, `encryption_key`, `alarm_topic` and `vpc` bring in things that exist. `storage`
    brings the bucket, the key and the settings of a `Storage` in a stack of its own.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        bucket: s3.IBucket | None = None,
        encryption_key: kms.IKey | None = None,
        alarm_topic: sns.ITopic | None = None,
        vpc: ec2.IVpc | None = None,
        vpc_subnets: ec2.SubnetSelection | None = None,
        storage: Storage | None = None,
        **settings: Unpack[SettingKeywords],
    ) -> None:
        super().__init__(scope, id)
        if storage is None:
            chosen = build(StageSettings, settings, "a setting")
            if bucket:
                chosen.require_fit_for_existing_bucket(settings)
            storage = Storage(
                self,
                "Storage",
                chosen,
                bucket=bucket,
                key=encryption_key,
                vpc=vpc,
                vpc_subnets=vpc_subnets,
            )
        else:
            beside = settings or bucket or encryption_key
            require(
                not beside, "storage", storage.node.path, "given with no settings, bucket or key"
            )
            if storage.network and (vpc or vpc_subnets):
                raise SettingsError(
                    "with private_network, give vpc and vpc_subnets to the Storage, "
                    "whose bucket's policy names the VPC"
                )
        self._storage = storage
        self._stage = stage = StageResources(self, storage, vpc, vpc_subnets)
        self.bucket, self.vpc = stage.bucket, stage.vpc
        self.consumers: dict[str, Consumer] = {}
        self._operators = Staff("Operator", "Operate", stage)
        self._erasers = Staff("Eraser", "Erase from", stage)
        self.operator_policies = self._operators.policies
        self._given_roles: dict[iam.IRole, list[Consumer]] = {}
        self._readers: dict[str, StatusReaders] = {}  # by prefix
        self._added: dict[str, Pipeline] = {}  # by construct id

        home = StackShare(self, stage.settings)
        self._shares = {Stack.of(self).node.path: home}
        self._alarms = Alarms(home, stage, alarm_topic)
        self.alarm_topic = self._alarms.topic
        self._sweep = Sweep(self, stage=stage, alarms=self._alarms)
        home.dashboard.add_sweep(self._sweep.unfinished)
        self._operators.add(
            self, operator_on_stage(self, stage, self._sweep, self.alarm_topic.topic_arn)
        )
        self._erasers.add(self, eraser_on_stage(self, stage))
        operations = OperationsConfig(
            dashboard_url=home.dashboard.url,
            sweep_function=self._sweep.function.function_name,
            sweep_failed_alarm=self._sweep.failed.alarm_name,
            sweep_log_group=self._sweep.log_group.log_group_name,
            sweep_machine=self._sweep.machine.state_machine_arn,
            alarm_topic=self.alarm_topic.topic_arn,
            delete_after_done_hours=stage.settings.delete_after_done_hours,
            log_retention_days=stage.settings.log_retention_days,
            point_in_time_recovery=stage.settings.backs_up_ledgers,
        )
        describe(home, stage.settings, "operations", lambda: asdict(operations))
        CfnOutput(self, "AlarmTopicArn", value=self.alarm_topic.topic_arn)
        CfnOutput(self, "DashboardUrl", value=home.dashboard.url)
        once_at_synthesis(self, self._warn_of_quotas)
        once_at_synthesis(self, self._warn_of_idle_types)
        buckets = storage.bucket, stage.bucket
        once_at_synthesis(self, lambda: warn_of_loops(self.consumers, buckets))

    def add_consumer(
        self,
        name: str,
        *,
        code: StrPath | None = None,
        shared: Sequence[StrPath] = (),
        runtime: lambda_.Runtime | None = None,
        architecture: lambda_.Architecture | None = None,
        layers: Sequence[lambda_.ILayerVersion] = (),
        tracing: lambda_.Tracing | None = None,
        image: lambda_.DockerImageCode | None = None,
        role: iam.IRole | None = None,
        scope: Construct | None = None,
        **options: Unpack[OptionKeywords],
    ) -> Consumer:
        """Adds a consumer: a handler with its own queue, DLQ and ledger.

        `code` is a folder with `handler.py`, and `shared` names more folders that the handler
        imports. `image` replaces both. `scope` puts the consumer in another stack. Each field of
        `ConsumerOptions` is a keyword.
        """
        share = self._share_for(scope)
        try:
            chosen = self._options(name, options, share)
            function = LambdaOptions(runtime, architecture, layers, tracing, image)
            function.validate(worker=chosen.worker, code=code, shared=shared)
            chosen = chosen.inheriting({k: x.options for k, x in self.consumers.items()})
            upstreams = upstreams_of(chosen, self.consumers, scope=share.scope, stage=self)
            consumer = Consumer(
                share.scope,
                stage=self._stage,
                options=chosen,
                function=function,
                upstreams=upstreams,
                code=code,
                shared=shared,
                role=role,
                access_logs=share.access_logs if chosen.output else None,
            )
        except SettingsError as error:
            raise SettingsError(f"consumer {name!r}: {error}") from None
        self.consumers[name] = consumer
        for each in self._added.values():
            if isinstance(each, Intake):
                consumer._believe(each)
        if role:
            self._given_roles.setdefault(role, []).append(consumer)
        self._operate(consumer, share)
        return consumer

    def add_intake(
        self,
        name: str,
        *,
        type: str | None = None,
        buckets: Sequence[s3.IBucket | str] = (),
        scope: Construct | None = None,
        **limits: Unpack[LimitKeywords],
    ) -> Intake:
        """Adds an intake: a queue whose every message becomes a claim.

        A pointer in a message may name only `buckets`. `type` is the type of messages that give
        none. A consumer's limits are keywords here too.
        """
        share = self._share_for(scope)
        try:
            for each in limits:
                known = LimitKeywords.__annotations__
                require(each in known, "an option", each, one_of(each, known))
            chosen = self._options(name, limits, share).filled_in()
            intake = Intake(
                share.scope, stage=self._stage, options=chosen, buckets=buckets, type=type
            )
        except SettingsError as error:
            raise SettingsError(f"intake {name!r}: {error}") from None
        self._operate(intake, share)
        for consumer in self.consumers.values():
            consumer._believe(intake)
        CfnOutput(share.scope, f"QueueUrl{chosen.construct_id}", value=intake.queue.queue_url)
        return intake

    def grant_relay(self, grantee: iam.IGrantable, *, prefix: str = "claims/") -> iam.Grant:
        """Lets the grantee commit and abort tickets under the prefix.

        The grantee can list versions and read tags, but cannot read a payload.
        """
        return self._storage.grant_relay(grantee, prefix)

    def grant_upload(self, grantee: iam.IGrantable, *, prefix: str = "claims/") -> iam.Grant:
        """Lets the grantee find the stage, and upload and tag under the prefix.

        The grantee can read no payload. A principal in another account is named in the policies of
        the bucket and its key.
        """
        return self._storage.grant_upload(grantee, prefix)

    def grant_status(self, grantee: iam.IGrantable, *, prefix: str = "claims/") -> None:
        """Lets a role, user or group read statuses and outputs under the prefix.

        The grant covers consumers that are added later too. The grantee can read no payload, and
        change nothing.
        """
        require_prefix(prefix)
        if prefix not in self._readers:
            self._readers[prefix] = StatusReaders(self, self._stage, prefix)
            for each in self._added.values():
                self._readers[prefix].cover(each)
        self._readers[prefix].grant(self, grantee, "grant_status")

    def grant_operate(self, grantee: iam.IGrantable) -> None:
        """Lets a role, user or group run the commands, on consumers added later too."""
        self._operators.grant(self, grantee, "grant_operate")

    def grant_erase(self, grantee: iam.IGrantable) -> None:
        """Lets a role, user or group run `claimcheck erase`, which no operator can."""
        self._erasers.grant(self, grantee, "grant_erase")

    def grant_work(self, grantee: iam.IGrantable) -> None:
        """Calls `Consumer.grant_work` for each worker that has been added so far."""
        workers = [each for each in self.consumers.values() if each.options.worker]
        require(workers, "the stage's workers", workers, "added before grant_work is called")
        for each in workers:
            each.grant_work(grantee)

    def _warn_of_idle_types(self) -> None:
        types = self._stage.settings.types
        taken = {x for each in self.consumers.values() for x in each.options.types or types}
        if idle := [each for each in types if each not in taken]:
            Annotations.of(self).add_warning_v2(
                "claimcheck:idle-types",
                f"No consumer takes the type {' or '.join(idle)}, so such a claim is skipped by "
                "all, and nothing raises an alarm. Add a consumer, or take it out of types.",
            )

    def _warn_of_quotas(self) -> None:
        sweeping = self._sweep.ledger_access.policies
        parameters.warn_of_managed_policies(self._sweep, "The sweep's role", sweeping)
        readers = [(f"A reader of statuses under {k!r}", x) for k, x in self._readers.items()]
        for who, staff in (
            ("An operator", self._operators),
            ("An eraser", self._erasers),
            *readers,
        ):
            parameters.warn_of_managed_policies(self, who, staff.policies, staff.quota)
        for user in dict.fromkeys(x for each in self.consumers.values() for x in each.users):
            held = [each for each in self.consumers.values() if user in each.users]
            parameters.warn_of_managed_policies(
                self, user.node.path, held, parameters.USER_POLICIES
            )
        for role, consumers in self._given_roles.items():
            parameters.warn_of_inline_policies(role, consumers)
        for path, policies in handed_over(self).items():
            way_out = "Use more roles, or have its owner raise the quota."
            parameters.warn_of_managed_policies(self, f"The role {path}", policies, way_out=way_out)

    def _options(self, name: str, given: Mapping[str, Any], share: StackShare) -> ConsumerOptions:
        chosen = build(ConsumerOptions, {"name": name, **given}, "an option")
        chosen.validate(self._stage.settings, existing_bucket=self._stage.existing_bucket)
        taken = chosen.construct_id in self._added or share.scope.node.try_find_child(
            chosen.construct_id
        )
        require(not taken, "its name", name, "unique")
        return chosen

    def _operate(self, added: Pipeline, share: StackShare) -> None:
        self._added[added.node.id] = added
        self._alarms.watch(added)
        share.dashboard.add_consumer(added)
        self._operators.add(share.scope, operator_on_consumer(added))
        self._erasers.add(share.scope, eraser_on_consumer(added))
        for readers in self._readers.values():
            readers.cover(added)
        self._sweep.ledger_access.add(share.scope, self._sweep.permissions_for(added))
        CfnOutput(share.scope, f"DlqUrl{added.node.id}", value=added.dlq_console_url)

    def _share_for(self, scope: Construct | None) -> StackShare:
        scope, settings = scope or self, self._stage.settings
        if (stack := Stack.of(scope).node.path) not in self._shares:
            own = Construct(scope, f"{settings.name}-{settings.stage}")
            require_beside(own, self.bucket)
            self._shares[stack] = StackShare(own, settings)
        return self._shares[stack]
