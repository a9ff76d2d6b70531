"""The daily comparison of the bucket with every ledger, and its alarms."""

from aws_cdk import Duration
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_stepfunctions as sfn
from constructs import Construct

from claimcheck.bundling.bundles import library_bundle
from claimcheck.cdk.function import Function
from claimcheck.cdk.monitoring import HOUR, PERIOD, Alarms, own_metric, rule_failures
from claimcheck.cdk.permissions import (
    ANY_KEY,
    ANY_PARAMETER,
    BUCKET_ARN_CHARS,
    POLLER_ARN_CHARS,
    QUEUE_ARN_CHARS,
    READ_PARAMETERS,
    TAKE_LETTERS,
    Permission,
    SplitPolicy,
    acknowledge,
    acknowledge_wildcards,
    allow,
    longest_arn,
    parameter_arns,
    role_for,
)
from claimcheck.cdk.pipeline import Pipeline
from claimcheck.cdk.storage import StageResources
from claimcheck.model.config import SWEEP_SECONDS, service_name

# All that the sweep can write in a row. IAM counts the attributes in a write's condition too.
_WRITABLE = (
    "key version_id revision expires_at sealed_until reason owed repaired_at uploaded bookmark"
)


class Sweep(Construct):
    def __init__(self, scope: Construct, *, stage: StageResources, alarms: Alarms) -> None:
        super().__init__(scope, "Sweep")
        settings = stage.settings
        self._bucket, self._deletes = stage.bucket, not stage.existing_bucket
        parameters, payloads = parameter_arns(self, settings), stage.bucket.arn_for_objects("*")
        sweeper = Function(
            self,
            stage=stage,
            description="the daily sweep",
            bundle=library_bundle("claimcheck.functions.sweep", local=settings.local),
            memory_mb=1024,
            timeout_seconds=SWEEP_SECONDS,
            # The sweep finds the consumers in SSM, since they would not fit in the environment's 4
            # KB.
            environment={"CLAIMCHECK_NAME": settings.name, "CLAIMCHECK_STAGE": settings.stage},
            statements=[
                allow(READ_PARAMETERS, *parameters),
                allow("s3:ListBucketVersions", stage.bucket.bucket_arn),
                *([allow("s3:DeleteObjectVersion", payloads)] if self._deletes else []),
            ],
        )
        acknowledge_wildcards(sweeper.access, parameters[1:], ANY_PARAMETER)
        if self._deletes:
            acknowledge_wildcards(sweeper.access, [payloads], ANY_KEY)
        self.function, self.role, self.log_group = sweeper.function, sweeper.role, sweeper.log_group
        self.ledger_access = SplitPolicy(
            "SharedSweep",
            f"Sweep {settings.name} {settings.stage}",
            lambda policy: policy.attach_to_role(self.role),
        )
        self.machine = _loop(Construct(self, "Loop"), self.function)
        start = allow("states:StartExecution", self.machine.state_machine_arn)
        starter = role_for(self, "Starter", "events", [start])
        daily = events.Rule(
            self,
            "Daily",
            schedule=events.Schedule.cron(hour="6", minute="0"),
            targets=[targets.SfnStateMachine(self.machine, role=starter.without_policy_updates())],
        )

        service = service_name(settings.name, settings.stage, "sweep")
        self.unfinished = own_metric(service, "Unfinished", "Maximum").with_(period=HOUR)
        alarms.add(
            self,
            "Unfinished",
            self.unfinished,
            trouble="The daily sweep found unfinished versions that it could not repair.",
            run="reconcile",
            # The alarm keeps its state until the next sweep reports.
            treat_missing_data=cloudwatch.TreatMissingData.IGNORE,
        )
        alarms.add(
            self,
            "LeftBehind",
            own_metric(service, "LeftBehind", "Maximum").with_(period=HOUR),
            trouble="The daily sweep found data of an erased claim, or could not delete a payload.",
            run="logs --since 2d",
            treat_missing_data=cloudwatch.TreatMissingData.IGNORE,
        )
        # Silence shows as INSUFFICIENT_DATA, which is also how an alarm starts. So a new stage
        # pages nobody, as it would if silence were a breach.
        overdue = alarms.add(
            self,
            "Overdue",
            self.unfinished.with_(statistic="SampleCount"),
            trouble="No sweep has finished for two days, so nothing is being repaired or deleted.",
            run="sweep",
            evaluation_periods=48,
            comparison_operator=cloudwatch.ComparisonOperator.LESS_THAN_THRESHOLD,
            treat_missing_data=cloudwatch.TreatMissingData.MISSING,
        )
        overdue.add_insufficient_data_action(actions.SnsAction(alarms.topic))
        unchecked = "so nothing has checked for missing claims."
        self.failed = alarms.add(
            self,
            "Failed",
            self.machine.metric_failed(period=PERIOD),
            trouble=f"The daily sweep failed, {unchecked}",
            run="reconcile",
        )
        alarms.add(
            self,
            "NotStarted",
            rule_failures(daily.rule_name),
            trouble=f"EventBridge could not start the daily sweep, {unchecked}",
            run="reconcile",
        )

    def permissions_for(self, consumer: Pipeline) -> list[Permission]:
        ledger, named = consumer.ledger.table_arn, longest_arn(consumer)
        queue = min(named, QUEUE_ARN_CHARS)
        only = {"ForAllValues:StringEquals": {"dynamodb:Attributes": _WRITABLE.split()}}
        reading = "dynamodb:BatchGetItem dynamodb:Scan dynamodb:DescribeTable"
        if consumer.config.each_output_of:  # to find a file's parts
            reading += " dynamodb:Query"
        sending = "" if consumer.config.intake else " sqs:SendMessage"
        permissions = [
            Permission(reading, ledger, named),
            Permission("dynamodb:Query", consumer.index_arn, named),
            Permission("dynamodb:UpdateItem", ledger, named, conditions=only),
            Permission(f"sqs:GetQueueAttributes{sending}", consumer.queue.queue_arn, queue),
            Permission(
                f"{TAKE_LETTERS} sqs:SendMessage", consumer.dead_letter_queue.queue_arn, queue
            ),
        ]
        if consumer.poller and sending:
            poller = consumer.poller.event_source_mapping_arn
            permissions.append(Permission("lambda:GetEventSourceMapping", poller, POLLER_ARN_CHARS))
        # A mirror's input includes the tags, so the sweep has to read them.
        if consumer.options.mirrors and not consumer.config.after:
            keys = f"{consumer.config.prefix}*"
            arn, chars = self._bucket.arn_for_objects(keys), BUCKET_ARN_CHARS + len(keys) + 1
            permissions.append(Permission("s3:GetObjectVersionTagging", arn, chars, ANY_KEY))
        if output := consumer.output_bucket:  # to find outputs of erased rows
            permissions.append(
                Permission("s3:ListBucketVersions", output.bucket_arn, BUCKET_ARN_CHARS)
            )
        return permissions


def _loop(scope: Construct, function: lambda_.IFunction) -> sfn.StateMachine:
    invoke = allow("lambda:InvokeFunction", function.function_arn)
    role = role_for(scope, "Role", "states", [invoke])

    def call(id: str) -> sfn.CustomState:
        """Returns a state that invokes the function. CDK's own would grant every version too."""
        state = sfn.CustomState(
            scope, id, state_json={"Type": "Task", "Resource": function.function_arn}
        )
        # A new account allows few concurrent invocations, and all may be taken for minutes.
        state.add_retry(
            errors=["Lambda.TooManyRequestsException"],
            interval=Duration.seconds(5),
            max_delay=Duration.minutes(2),
            max_attempts=20,
        )
        # A killed invocation starts again from the place that it was given.
        state.add_retry(errors=[sfn.Errors.ALL], interval=Duration.seconds(2), max_attempts=4)
        return state

    plan = call("Plan")
    tasks = sfn.Map(
        scope,
        "Tasks",
        items_path="$.tasks",
        item_selector={"shared.$": "$.shared", "task.$": "$$.Map.Item.Value"},
        max_concurrency_path="$.ranges",
        result_path="$.tasks",
    )
    tasks.item_processor(call("Task")).next(plan)
    more = sfn.Choice(scope, "More").when(sfn.Condition.is_present("$.tasks"), tasks)
    body = plan.next(more.otherwise(sfn.Succeed(scope, "Finished")))
    machine = sfn.StateMachine(
        scope, "Default", role=role, definition_body=sfn.DefinitionBody.from_chainable(body)
    )
    machine.node.default_child.add_deletion_override("DependsOn")  # type: ignore[union-attr]
    for finding in ("AwsSolutions-SF1", "AwsSolutions-SF2"):
        acknowledge(machine, finding, "It only repeats one function, which has a log.")
    return machine
