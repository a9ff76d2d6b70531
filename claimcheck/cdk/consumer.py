"""The constructs that `add_consumer` and `add_intake` return."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import jsii
from aws_cdk import Annotations, Duration, Stack
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3
from constructs import Construct

from claimcheck.bundling.bundles import bundle, handler_of, library_bundle
from claimcheck.bundling.sources import StrPath
from claimcheck.cdk.function import LambdaOptions, log_group
from claimcheck.cdk.grantees import NEEDS_PARAMETERS, Account, Grantee, RoleWithOwner
from claimcheck.cdk.grants import add_copies, holder_for, reading_only, waking, writing_log
from claimcheck.cdk.intakes import GENERATED_NAME, ledger_arn, may_cover
from claimcheck.cdk.options import USUAL_STARTS_PER_INVOCATION, ConsumerOptions, require_variable
from claimcheck.cdk.parameters import describe
from claimcheck.cdk.permissions import (
    ANY_PARAMETER,
    LIST_VERSIONS,
    READ_PARAMETERS,
    READ_VERSIONS,
    WRITE_OBJECTS,
    acknowledge_wildcards,
    allow,
    give,
    is_immutable,
    owners_policy,
    parameter_arns,
    unique_name,
    use_key,
)
from claimcheck.cdk.pipeline import Pipeline
from claimcheck.cdk.settings import EVENTBRIDGE_RETRY_DAYS
from claimcheck.cdk.storage import StageResources, private_bucket
from claimcheck.cdk.validation import one_of, require
from claimcheck.ledger.codec import small_attributes
from claimcheck.model.config import (
    CLAIM_DEAD,
    CLAIM_DONE,
    EVENT_SOURCE,
    INTAKES_VARIABLE,
)
from claimcheck.model.errors import SettingsError
from claimcheck.model.names import intake_prefix

_READ = "s3:GetObject s3:GetObjectVersion s3:GetObjectAttributes s3:GetObjectVersionAttributes"


@jsii.implements(iam.IGrantable)
class Consumer(Pipeline):
    """A consumer's resources, made by `ClaimCheck.add_consumer`.

    Grant it permissions as you would a Lambda function.
    """

    def __init__(
        self,
        scope: Construct,
        *,
        stage: StageResources,
        options: ConsumerOptions,
        function: LambdaOptions,
        upstreams: Sequence["Consumer"],
        code: StrPath | None,
        shared: Sequence[StrPath],
        role: iam.IRole | None,
        access_logs: s3.IBucket | None,
    ) -> None:
        if role and (given := Grantee.of(role, scope)).account == Account.ANOTHER:
            raise given.refusal("role", "a consumer runs as a role of the stage's own account")
        super().__init__(scope, stage=stage, options=options)
        self.config = options.placed(self.config, [each.config for each in upstreams])
        self.rule, self.role = self._subscribe(), role
        further = (x for each in upstreams for x in each._earlier)
        self._earlier: list[Construct] = list(dict.fromkeys([*stage.earlier, *upstreams, *further]))
        self._workers: list[Any] = []  # what holds the statements of each `grant_work`
        self.users: list[iam.IIdentity] = []  # the users and groups given `grant_work`
        self.runs_as: list[iam.IIdentity] = []  # its function's role, and its workers'
        self._intake_ledgers: list[str] = []  # their ARNs
        self._allow_reading(stage.bucket, options.prefix)
        coverage = self._cover(upstreams)
        if self.config.reads_coverage_date:
            parameter = f"{parameter_arns(self, stage.settings)[0]}/coverage/{options.name}"
            self._statements.append(allow("ssm:GetParameter", parameter))
        self._statements.append(allow("sqs:SendMessage", self.queue.queue_arn))
        if options.each_output_of:  # a file's row finds its parts' rows
            self._statements.append(allow("dynamodb:Query", self.ledger.table_arn))
        if options.output:
            self.output_bucket = output = self._output(access_logs)
            self.config = replace(self.config, output_bucket=output.bucket_name)
            # A run that goes on after a wait reads its manifest of outputs by version id.
            self._allow_objects(f"s3:GetObject s3:GetObjectVersion {WRITE_OBJECTS}", output)
            self._statements.append(allow("s3:ListBucket", output.bucket_arn))
            if stage.network:
                stage.network.guard_bucket(output)
        self._come_after(upstreams)
        if options.worker:
            self._handler = handler_of(code, shared) if code else None
            # The log group has the path that a function's would have, so that a consumer that
            # becomes a worker keeps its log.
            self.log_group = log_group(Construct(self, "Function"), stage)
            if stage.network:
                stage.network.guard_queue(self.queue)
            if role:
                self.grant_work(role)
        else:
            wanted = "a folder with handler.py, unless worker=True or there is an image"
            require(code or function.image, "code", code, wanted)
            self.config = replace(self.config, tracing=function.traced)
            built = None
            if code:
                built = bundle(
                    code,
                    shared,
                    local=stage.settings.local,
                    python=function.python,
                    architecture=function.processor,
                    layered=bool(function.layers),
                    tracing=function.traced,
                    code_version=options.code_version,
                )
            if role:
                given.require_ours(self, "role", "Lambda takes no other account's role")
            self._add_function(built, function)
            self._warn_of_rate()
            self.runs_as.append(cast(iam.IRole, self.role))
            # Deploy the coverage first, so that new code does not read the old coverage's date.
            resource = cast(Construct, self.function).node.default_child
            cast(Construct, resource).node.add_dependency(coverage)
        for each in [*upstreams, *([self] if options.announce else [])]:
            each._announce()

    def on_done(self, id: str, **options: Any) -> events.Rule:
        """Adds a rule for this consumer's `Claim Done` events.

        It takes `target` and the other options of CDK's `on_event`.
        """
        return self._on(CLAIM_DONE, id, **options)

    def on_dead(self, id: str, **options: Any) -> events.Rule:
        """Adds a rule for this consumer's `Claim Dead` events, which give the reason."""
        return self._on(CLAIM_DEAD, id, **options)

    def grant_work(self, grantee: iam.IGrantable) -> None:
        """Gives a container's or a machine's role what `claimcheck work` and `dev` need."""
        worker = self._ours(grantee, "grant_work", NEEDS_PARAMETERS)
        if identity := worker.identity:
            self.runs_as.append(identity)
        holder: Any
        if identity and not hasattr(identity, "role_name"):
            # A user's inline policies may total only 2,048 characters.
            made = self.node.try_find_child("Work")
            holder = made or iam.ManagedPolicy(self, "Work")
            give(holder, identity, self._earlier)
            self.users.append(identity)
            if made:
                return
        else:
            holder = self._holder_for(worker)
        self._workers.append(holder)
        parameters = parameter_arns(self, self._settings)
        statements = [
            *self._statements,
            allow(READ_PARAMETERS, *parameters),
            *use_key(*self._stage.keys),
        ]
        if self.function:
            statements.append(allow("lambda:GetFunctionConfiguration", self.function.function_arn))
        add_copies(holder, statements)
        if hasattr(holder, "node"):
            self._acknowledge(holder)
            acknowledge_wildcards(holder, parameters[1:], ANY_PARAMETER)

    def grant_wake(self, grantee: iam.IGrantable) -> None:
        """Gives whatever receives a callback what `Stage.wake` needs for this consumer."""
        holder = self._holder_for(self._ours(grantee, "grant_wake", NEEDS_PARAMETERS))
        parameters = parameter_arns(self, self._settings)
        add_copies(holder, waking(self, parameters, self._stage.key))
        if hasattr(holder, "node"):
            acknowledge_wildcards(holder, parameters[1:], ANY_PARAMETER)

    def grant_logging(self, grantee: iam.IGrantable) -> None:
        """Lets whatever ships a worker's output, such as ECS's execution role, write its log."""
        shipper = self._ours(grantee, "grant_logging", "a worker's log is written from the account")
        add_copies(self._holder_for(shipper), writing_log(self, self._stage.key))

    @property
    def grant_principal(self) -> iam.IPrincipal:
        if self.role is None:
            raise SettingsError(
                f"the worker {self.options.name} has no role of its own: pass role=, or grant "
                "this to the role that you give to grant_work"
            )
        if is_immutable(self.role):
            return RoleWithOwner(self.role, owners_policy(self, self.role, self._settings))
        return self.role.grant_principal

    def add_environment(self, name: str, value: str) -> Self:
        require_variable(name, value)
        self._environment[name] = value
        if self.function:
            self.function.add_environment(name, value)
        return self

    def _warn_of_rate(self) -> None:
        rate, concurrency = self.options.rate_per_second or 0, self.options.max_concurrency
        if rate > (likely := USUAL_STARTS_PER_INVOCATION * concurrency):
            Annotations.of(self).add_warning_v2(
                "claimcheck:unreachable-rate",
                f"{self.options.name} is unlikely to reach rate_per_second={rate:g}. A delivery "
                f"takes about 0.1 s besides its handler, so max_concurrency={concurrency} allows "
                f"about {likely} starts a second. Raise max_concurrency to the rate times (the "
                "handler's seconds + 2), or lower the rate.",
            )

    def _believe(self, intake: "Intake") -> None:
        """Lets this consumer read the intake's ledger, which proves a `claim.message` genuine."""
        if not may_cover(self.options.prefix, intake):
            return
        names = [*self._environment.get(INTAKES_VARIABLE, "").split(), intake.options.name]
        self._environment[INTAKES_VARIABLE] = " ".join(names)
        self._intake_ledgers.append(ledger := ledger_arn(intake, self, self._earlier))
        described = f"{parameter_arns(self, self._settings)[0]}/consumers/{intake.options.name}"
        statements = [allow("dynamodb:BatchGetItem", ledger), allow("ssm:GetParameter", described)]
        self._statements += statements
        holders = list(self._workers)
        if self.function and self.role:
            self.function.add_environment(INTAKES_VARIABLE, " ".join(names))
            holders.append(self._policy_for_intakes(self.role))
        for holder in holders:
            add_copies(holder, statements)
            if hasattr(holder, "node"):
                self._acknowledge(holder)

    def _policy_for_intakes(self, role: iam.IRole) -> Construct:
        if is_immutable(role):
            return owners_policy(self, role, self._settings)
        if made := self.node.try_find_child("Intakes"):
            return cast(Construct, made)
        name = f"{unique_name(self, self._settings)}-intakes"
        policy = iam.Policy(self, "Intakes", policy_name=name, roles=[role])
        # Deploy the policy first, so that new code does not read the ledger before it is allowed
        # to.
        resource = cast(Construct, self.function).node.default_child
        cast(Construct, resource).node.add_dependency(policy)
        return policy

    def _acknowledge(self, holder: Construct) -> None:
        super()._acknowledge(holder)
        patterns = [arn for arn in self._intake_ledgers if arn.endswith("*")]
        acknowledge_wildcards(holder, patterns, GENERATED_NAME)

    def _come_after(self, upstreams: Sequence["Consumer"]) -> None:
        """Grants the reads that this consumer needs of the consumers before it.

        A step reads its upstreams' commits, and only the states of the consumers before them.

        A folder does the same for its members. A folder's step reads nothing of those.
        """
        self._ancestors: list[Consumer] = list(
            dict.fromkeys(x for each in upstreams for x in (each, *each._ancestors))
        )
        for each in upstreams:
            of_parts = " dynamodb:Query" if each.options.each_output_of else ""
            reading = allow(f"dynamodb:BatchGetItem{of_parts}", each.ledger.table_arn)
            self._statements.append(reading)
            if each.output_bucket:
                self._allow_reading(each.output_bucket)
        step = self.config.of_members if self.config.gathers_a_folder else self.config
        names = step.ancestors.keys() - step.after.keys()
        if earlier := [x.ledger.table_arn for x in self._ancestors if x.options.name in names]:
            self._statements.append(reading_only(small_attributes(step), *earlier))

    def _cover(self, upstreams: Sequence["Consumer"]) -> Construct:
        """Makes the parameter whose date says when this consumer's coverage last changed."""
        options = self.options
        coverage = options.coverage([each.config for each in upstreams])
        part = f"coverage/{options.name}"
        dated = coverage | {"after": sorted(options.after)} | options.unit.coverage
        return describe(self, self._settings, part, lambda: dated, "Coverage")

    def _event_pattern(self) -> dict[str, Any]:
        """Returns the pattern of this consumer's rule.

        A first consumer matches S3's events, a step its upstreams' commits, and a folder with
        upstreams both.
        """
        config = self.config
        if config.after:
            return self._commits_of(config.after)
        # Entries of one array are ORed, so a prefix cannot also leave out folder markers;
        # the consumer loop drops those.
        keys = {"prefix": config.prefix} if config.prefix else {"anything-but": {"suffix": "/"}}
        from_s3 = {
            "source": ["aws.s3"],
            "detail-type": list(self.options.unit.s3_events),
            "detail": {"bucket": {"name": [config.bucket]}, "object": {"key": [keys]}},
        }
        if not config.gathers:
            return from_s3
        # One rule, so that the queues' policies and the alarm on its failures cover both.
        return {"$or": [from_s3, self._commits_of(config.gathers, key=[keys])]}

    def _commits_of(self, names: Iterable[str], **more: object) -> dict[str, Any]:
        detail = self._announced_by(names) | more
        return {"source": [EVENT_SOURCE], "detail-type": [CLAIM_DONE], "detail": detail}

    def _subscribe(self) -> events.CfnRule:
        consumer, settings = self.options, self._settings
        # Written out, because CDK's target drops the rule's condition under a customer key.
        rule = events.CfnRule(
            self,
            "Rule",
            description=f"{settings.name} {settings.stage}: checks for {consumer.name}",
            state="ENABLED",
            event_pattern=self._event_pattern(),
            targets=[
                events.CfnRule.TargetProperty(
                    id="Queue",
                    arn=self.queue.queue_arn,
                    dead_letter_config=events.CfnRule.DeadLetterConfigProperty(
                        arn=self.dead_letter_queue.queue_arn
                    ),
                    retry_policy=events.CfnRule.RetryPolicyProperty(
                        maximum_event_age_in_seconds=EVENTBRIDGE_RETRY_DAYS * 86_400,
                        maximum_retry_attempts=185,
                    ),
                )
            ],
        )
        for target in (self.queue, self.dead_letter_queue):
            target.add_to_resource_policy(
                allow(
                    "sqs:SendMessage",
                    target.queue_arn,
                    principals=[iam.ServicePrincipal("events.amazonaws.com")],
                    conditions={"ArnEquals": {"aws:SourceArn": rule.attr_arn}},
                )
            )
        return rule

    def _announced_by(self, names: Iterable[str]) -> dict[str, list[str]]:
        """The `detail` of a pattern for these consumers' events."""
        settings = self._settings
        return {"app": [settings.name], "stage": [settings.stage], "consumer": list(names)}

    def _ours(self, grantable: iam.IGrantable, method: str, why: str) -> Grantee:
        (grantee := Grantee.of(grantable, self)).require_ours(self, method, why)
        return grantee

    def _holder_for(self, grantee: Grantee) -> Any:
        return holder_for(self, grantee, self._settings, self._earlier)

    def _allow_reading(self, bucket: s3.IBucket, prefix: str = "") -> None:
        # GetObject is for a neighbour, such as a manifest, whose version the handler does not know.
        self._allow_objects(f"s3:GetObject {READ_VERSIONS}", bucket, prefix)
        self._statements.append(allow(LIST_VERSIONS, bucket.bucket_arn))

    def _on(
        self, kind: str, id: str, *, target: events.IRuleTarget | None = None, **options: Any
    ) -> events.Rule:
        self._announce()
        rule = events.Rule(self, id, **options)
        detail = self._announced_by([self.options.name])
        rule.add_event_pattern(source=[EVENT_SOURCE], detail_type=[kind], detail=detail)
        rule.add_target(target)
        return rule

    def _announce(self) -> None:
        if self.config.announce:
            return
        self.config = replace(self.config, announce=True)
        if self._stage.network:
            self._stage.network.add_endpoint("events")
        bus = Stack.of(self).format_arn(service="events", resource="event-bus/default")
        ours = {"ForAllValues:StringEquals": {"events:source": EVENT_SOURCE}}
        statements = [allow("events:PutEvents", bus, conditions=ours)]
        self._statements += statements
        if self.function and self.role and is_immutable(self.role):
            add_copies(owners_policy(self, self.role, self._settings), statements)
        elif self.function and self.role:
            iam.Policy(
                self,
                "Announcing",
                policy_name=unique_name(self, self._settings),
                statements=statements,
                roles=[self.role],
            )
        for holder in self._workers:
            add_copies(holder, statements)

    def _output(self, logs: s3.IBucket | None) -> s3.Bucket:
        rules = []
        if (days := self.options.output_cold_after_days) is not None:
            cold = s3.Transition(
                storage_class=s3.StorageClass.GLACIER_INSTANT_RETRIEVAL,
                transition_after=Duration.days(days),
            )
            rules.append(s3.LifecycleRule(transitions=[cold]))
        return private_bucket(
            self, "Output", self._settings, key=self._stage.key, logs=logs, rules=rules
        )


def upstreams_of(
    options: ConsumerOptions, added: Mapping[str, Consumer], *, scope: Construct, stage: Construct
) -> list[Consumer]:
    for name in options.after:
        if Stack.of(scope) is Stack.of(stage) and Stack.of(added[name]) is not Stack.of(stage):
            raise SettingsError(
                f"it comes after {name}, which is in another stack, so give it that scope too: "
                "the stage's stack cannot refer to that one"
            )
    return [added[name] for name in dict.fromkeys(options.after)]


class Intake(Pipeline):
    """An intake's resources, made by `ClaimCheck.add_intake`. Point the senders at `queue`."""

    def __init__(
        self,
        scope: Construct,
        *,
        stage: StageResources,
        options: ConsumerOptions,
        buckets: Sequence[s3.IBucket | str],
        type: str | None,
    ) -> None:
        types = stage.settings.types
        wanted = one_of(type, types) if types else "left out, since the stage lists no types"
        require(type in types if types else type is None, "type", type, wanted)
        require(isinstance(buckets, list | tuple), "buckets", buckets, "a list of buckets")
        super().__init__(scope, stage=stage, options=options)
        sources = [
            s3.Bucket.from_bucket_name(self, f"Source{n}", each) if isinstance(each, str) else each
            for n, each in enumerate(buckets)
        ]
        names = [each.bucket_name for each in sources]
        self.config = replace(self.config, intake={"buckets": names, "type": type})
        self._allow_objects(WRITE_OBJECTS, stage.bucket, intake_prefix(options.name))
        for each in sources:
            self._allow_objects(_READ, each)
            # Without the right to list, a missing payload would answer 403, and be retried instead
            # of reported.
            self._statements.append(allow(LIST_VERSIONS, each.bucket_arn))
        self._statements += use_key(*(each.encryption_key for each in sources))
        built = library_bundle("claimcheck.functions.intake", local=stage.settings.local)
        self._add_function(built, LambdaOptions())
