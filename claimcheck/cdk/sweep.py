"""The daily comparison of the bucket with every ledger, and its alarms."""

from aws_cdk import Duration
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_stepfunctions as sfn
from constructs import Construct

from claimcheck.bundling.bundles import library_bundle
from claimcheck.cdk.consumer import Consumer
from claimcheck.cdk.function import Function
from claimcheck.cdk.monitoring import PERIOD, Alarms, rule_failures
from claimcheck.cdk.permissions import (
    ANY_KEY,
    ANY_PARAMETER,
    BUCKET_ARN_CHARS,
    QUEUE_ARN_CHARS,
    READ_PARAMETERS,
    Permission,
    acknowledge,
    acknowledge_wildcards,
    allow,
    longest_arn,
    parameter_arns,
)
from claimcheck.cdk.storage import StageResources
from claimcheck.model.config import METRIC_NAMESPACE, SWEEP_SECONDS, service_name

# The sweep renews rows whose version outlives them, and can change nothing else in a row.
_RENEWING = ["key", "version_id", "expires_at"]
# IAM counts the attributes in a write's condition too.
_SEALING = ["sealed_until", "revision"]


class Sweep(Construct):
    def __init__(self, scope: Construct, *, stage: StageResources, alarms: Alarms) -> None:
        super().__init__(scope, "Sweep")
        self._settings = settings = stage.settings
        self._deletes = settings.delete_after_done_hours is not None
        parameters, payloads = parameter_arns(self, settings), stage.bucket.arn_for_objects("*")
        sweeper = Function(
            self,
            "Function",
            stage=stage,
            description="the daily sweep",
            bundle=library_bundle("claimcheck.functions.sweep", local=settings.local),
            memory_mb=1024,
            timeout_seconds=SWEEP_SECONDS,
            # It finds the consumers in SSM: they would not fit in 4 KB here.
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
        self.machine = Loop(self, "Loop", self.function).machine
        starter = iam.Role(
            self,
            "Starter",
            assumed_by=iam.ServicePrincipal("events.amazonaws.com"),
            inline_policies={
                "Access": iam.PolicyDocument(
                    statements=[allow("states:StartExecution", self.machine.state_machine_arn)]
                )
            },
        )
        daily = events.Rule(
            self,
            "Daily",
            schedule=events.Schedule.cron(hour="6", minute="0"),
            targets=[targets.SfnStateMachine(self.machine, role=starter.without_policy_updates())],
        )

        self.unfinished = self._metric("Unfinished")
        alarms.add(
            self,
            "Unfinished",
            self.unfinished,
            trouble="The daily sweep found versions over two hours old with no final state.",
            run="reconcile",
            missing=cloudwatch.TreatMissingData.IGNORE,  # it stands until the next sweep
        )
        alarms.add(
            self,
            "LeftBehind",
            self._metric("LeftBehind"),
            trouble="The daily sweep found data of an erased claim, or could not delete a payload.",
            run="logs --since 2d",
            missing=cloudwatch.TreatMissingData.IGNORE,
        )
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

    def permissions_for(self, consumer: Consumer) -> list[Permission]:
        ledger, named = consumer.ledger.table_arn, longest_arn(consumer)
        dlq = consumer.dead_letter_queue.queue_arn
        writable = _RENEWING + (_SEALING if self._deletes else [])
        only = {"ForAllValues:StringEquals": {"dynamodb:Attributes": writable}}
        permissions = [
            Permission("dynamodb:BatchGetItem", ledger, named),
            Permission("dynamodb:UpdateItem", ledger, named, conditions=only),
            Permission("sqs:GetQueueAttributes", dlq, min(named, QUEUE_ARN_CHARS)),
        ]
        if output := consumer.output_bucket:  # to find outputs of erased rows
            permissions += [
                Permission("dynamodb:Scan", ledger, named),
                Permission("s3:ListBucketVersions", output.bucket_arn, BUCKET_ARN_CHARS),
            ]
        return permissions

    def _metric(self, name: str) -> cloudwatch.Metric:
        service = service_name(self._settings.name, self._settings.stage, "sweep")
        return cloudwatch.Metric(
            namespace=METRIC_NAMESPACE,
            metric_name=name,
            dimensions_map={"service": service},
            statistic="Maximum",
            period=Duration.hours(1),
        )


class Loop(Construct):
    def __init__(self, scope: Construct, id: str, function: lambda_.IFunction) -> None:
        super().__init__(scope, id)
        invoke = iam.PolicyDocument(
            statements=[allow("lambda:InvokeFunction", function.function_arn)]
        )
        role = iam.Role(
            self,
            "Role",
            assumed_by=iam.ServicePrincipal("states.amazonaws.com"),
            inline_policies={"Access": invoke},
        )
        # CDK's own task would grant every version and alias of the function as well.
        step = sfn.CustomState(
            self, "Step", state_json={"Type": "Task", "Resource": function.function_arn}
        )
        # A killed invocation starts again from the cursor that it was given.
        step.add_retry(errors=[sfn.Errors.ALL], interval=Duration.seconds(2), max_attempts=4)
        more = sfn.Choice(self, "More").when(sfn.Condition.is_present("$.cursor"), step)
        body = step.next(more.otherwise(sfn.Succeed(self, "Finished")))
        self.machine = sfn.StateMachine(
            self, "Default", role=role, definition_body=sfn.DefinitionBody.from_chainable(body)
        )
        self.machine.node.default_child.add_deletion_override("DependsOn")  # type: ignore[union-attr]
        for finding in ("AwsSolutions-SF1", "AwsSolutions-SF2"):
            acknowledge(self.machine, finding, "It only repeats one function, which has a log.")
