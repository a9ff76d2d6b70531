"""The alarm topic, alarms whose text says what to run, and a dashboard for each stack."""

import math
from typing import Any

from aws_cdk import Annotations, Aws, Duration
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_sns as sns
from constructs import Construct

from claimcheck.cdk.parameters import late
from claimcheck.cdk.permissions import allow, change_at_synthesis, once_at_synthesis
from claimcheck.cdk.pipeline import Pipeline, console_url
from claimcheck.cdk.storage import StageResources
from claimcheck.ledger.judge import STALLED_SECONDS
from claimcheck.model.config import LATENCY_METRIC, METRIC_NAMESPACE, command

PERIOD = Duration.minutes(5)
QUARTER_HOUR = Duration.minutes(15)
HOUR = Duration.hours(1)
_OUTCOMES = ("Done", "Skipped", "Duplicate", "Waiting", "Deferred", "Retry", "Error", "Dead")


def rule_failures(rule_name: str) -> cloudwatch.Metric:
    return cloudwatch.Metric(
        namespace="AWS/Events",
        metric_name="FailedInvocations",
        dimensions_map={"RuleName": rule_name},
        statistic="Sum",
        period=PERIOD,
    )


def own_metric(service: str, name: str, statistic: str = "Sum") -> cloudwatch.Metric:
    return cloudwatch.Metric(
        namespace=METRIC_NAMESPACE,
        metric_name=name,
        dimensions_map={"service": service},
        statistic=statistic,
    )


class Alarms(Construct):
    def __init__(self, scope: Construct, stage: StageResources, topic: sns.ITopic | None) -> None:
        super().__init__(scope, "Alarms")
        self._settings = settings = stage.settings
        # Never the AWS-managed key: CloudWatch cannot publish under it.
        self.topic = topic or sns.Topic(self, "Topic", master_key=stage.key, enforce_ssl=True)
        change_at_synthesis(self, self._allow_publishing)
        if topic is None:
            once_at_synthesis(self, self._warn_of_silence)
        if settings.alarm_email:
            sns.Subscription(
                self,
                "Email",
                topic=self.topic,
                protocol=sns.SubscriptionProtocol.EMAIL,
                endpoint=settings.alarm_email,
            )

    def _warn_of_silence(self) -> None:
        everything = self.node.root.node.find_all()
        topics = (x.topic_arn for x in everything if isinstance(x, sns.CfnSubscription))
        if self.topic.topic_arn not in topics:
            Annotations.of(self).add_warning_v2(
                "claimcheck:alarms-reach-nobody",
                "The alarms reach nobody. Set alarm_email, pass alarm_topic, or subscribe to the "
                "stage's alarm_topic.",
            )

    def _allow_publishing(self) -> None:
        """Lets CloudWatch publish to the topic, if the topic has a policy.

        Any policy, even one added later, replaces the default that lets CloudWatch publish.
        """
        if self.topic.node.try_find_child("Policy"):
            self.topic.add_to_resource_policy(
                allow(
                    "sns:Publish",
                    self.topic.topic_arn,
                    principals=[iam.ServicePrincipal("cloudwatch.amazonaws.com")],
                    conditions={"StringEquals": {"aws:SourceAccount": Aws.ACCOUNT_ID}},
                )
            )

    def add(
        self,
        scope: Construct,
        id: str,
        metric: cloudwatch.IMetric,
        *,
        trouble: str,
        run: str,
        **options: Any,
    ) -> cloudwatch.Alarm:
        """Adds an alarm that goes off when one period reaches 1.

        CDK's `options` can change that.
        """
        usual: dict[str, Any] = {
            "threshold": 1,
            "evaluation_periods": 1,
            "treat_missing_data": cloudwatch.TreatMissingData.NOT_BREACHING,
        }
        text = f"{trouble} Run: {command(run, self._settings.name, self._settings.stage)}"
        alarm = cloudwatch.Alarm(
            scope, id, metric=metric, alarm_description=text, **(usual | options)
        )
        alarm.add_alarm_action(actions.SnsAction(self.topic))
        return alarm

    def watch(self, consumer: Pipeline) -> None:
        name = consumer.options.name
        # Watch the DLQ's depth, because the redrive policy's moves are not counted as messages
        # sent.
        self.add(
            consumer,
            "DlqNotEmpty",
            consumer.dead_letter_queue.metric_approximate_number_of_messages_visible(period=PERIOD),
            trouble=f"{name} has dead letters.",
            run=f"dlq list --consumer {name}",
        )
        # The limit is half an hour, or more if one crash or a late tag can hold a healthy check
        # longer.
        longest = max(consumer.options.visibility_seconds, consumer.options.timeout_seconds)
        age = max(1800, 2 * longest + self._settings.tag_wait_seconds)
        self.add(
            consumer,
            "OldestMessage",
            consumer.queue.metric_approximate_age_of_oldest_message(period=PERIOD),
            threshold=age,
            trouble=f"A check has waited over {age // 60} minutes for {name}: it is paused, "
            "behind or failing.",
            run="info",
        )
        if consumer.rule:
            self.add(
                consumer,
                "RuleFailing",
                rule_failures(consumer.rule.ref),
                trouble=f"EventBridge could not put checks on the queue of {name}. They are "
                "in its DLQ or, if that failed too, missing.",
                run=f"reconcile --older-than 0 --consumer {name}",
            )
        if consumer.function:
            self._watch_function(consumer, consumer.function)
        else:
            self._watch_workers(consumer)
        self._watch_stalls(consumer)
        # No other alarm shows these errors, because without the ledger no attempt is counted.
        self.add(
            consumer,
            "LedgerUnreachable",
            own_metric(consumer.config.service, "Error").with_(period=HOUR),
            threshold=5,
            trouble=f"{name} cannot reach its ledger, DLQ or event bus. Its log says why.",
            run=f"reconcile --older-than 0 --consumer {name}",
        )

    def _watch_stalls(self, consumer: Pipeline) -> None:
        """Adds the alarm for stalled keys.

        A throttled claim leaves no letter and no old message.
        """
        name, config = consumer.options.name, consumer.config
        # Each failed attempt reports the metric, and must hold the alarm until the next attempt
        # does.
        gap = 1.2 * config.retry_max_seconds + config.timeout_seconds
        self.add(
            consumer,
            "Stalled",
            own_metric(config.service, "Stalled").with_(period=QUARTER_HOUR),
            evaluation_periods=math.ceil(gap / QUARTER_HOUR.to_seconds()) + 1,
            datapoints_to_alarm=1,
            trouble=f"{name} has been failing or throttled on a key for "
            f"{STALLED_SECONDS // 3600} hours.",
            run=f"reconcile --consumer {name}",
        )

    def _watch_function(self, consumer: Pipeline, function: lambda_.IFunction) -> None:
        name = consumer.options.name
        # The loop lets no exception out, so an error is a crash or a function that cannot start.
        # The age alarm misses those: it ignores a message that has been received three times.
        # A lone check is tried only once in each visibility timeout, so one failure must be
        # enough, and must hold the alarm until the next, which is reported when it ends.
        gap = consumer.options.visibility_seconds + consumer.options.timeout_seconds
        self.add(
            consumer,
            "Crashing",
            cloudwatch.MathExpression(
                expression="FILL(errors, 0) + FILL(throttles, 0)",
                using_metrics={
                    "errors": function.metric_errors(),
                    "throttles": function.metric_throttles(),
                },
                label="Errors and throttles",
                period=PERIOD,
            ),
            evaluation_periods=math.ceil(gap / PERIOD.to_seconds()) + 2,
            datapoints_to_alarm=1,
            trouble=f"The function of {name} timed out, ran out of memory, could not start or was "
            "throttled. The dashboard shows throttles, and its log the rest.",
            run=f"reconcile --older-than 0 --consumer {name}",
        )

    def _watch_workers(self, consumer: Pipeline) -> None:
        """Adds the alarm for a queue that has checks and no worker.

        An idle worker polls in vain, and a busy one holds a check. SQS counts both.
        """
        queue = consumer.queue
        self.add(
            consumer,
            "NoWorkers",
            cloudwatch.MathExpression(
                expression="IF(FILL(waiting, 0) > 0 AND "
                "FILL(idle, 0) + FILL(taken, 0) + FILL(held, 0) == 0, 1, 0)",
                using_metrics={
                    "waiting": queue.metric_approximate_number_of_messages_visible(
                        statistic="Minimum"
                    ),
                    "idle": queue.metric_number_of_empty_receives(),
                    "taken": queue.metric_number_of_messages_received(),
                    "held": queue.metric_approximate_number_of_messages_not_visible(),
                },
                label="No worker",
                period=QUARTER_HOUR,
            ),
            trouble=f"Checks wait for {consumer.options.name}, and no worker has polled its queue "
            "for 15 minutes.",
            run="info",
        )


class Dashboard(Construct):
    def __init__(self, scope: Construct) -> None:
        super().__init__(scope, "Dashboard")
        self._dashboard = cloudwatch.Dashboard(self, "Default")
        self._log_groups: list[str] = []
        name = self._dashboard.dashboard_name
        self.url = console_url(self, "cloudwatch/home", f"dashboards/dashboard/{name}")

    def add_sweep(self, unfinished: cloudwatch.IMetric) -> None:
        title = "Unfinished at the daily sweep"
        self._dashboard.add_widgets(
            cloudwatch.GraphWidget(title=title, left=[unfinished], width=24)
        )

    def add_consumer(self, consumer: Pipeline) -> None:
        if not self._log_groups:
            letters = cloudwatch.LogQueryWidget(
                title="Latest dead letters",
                width=24,
                # The widget copies its list when it is made, before the last consumer is.
                log_group_names=[late(lambda: "' | SOURCE '".join(self._log_groups))],
                query_lines=[
                    "filter outcome = 'dead'",
                    "fields @timestamp, consumer, reason, key, version_id, detail",
                    "sort @timestamp desc",
                    "limit 50",
                ],
            )
            self._dashboard.add_widgets(letters)
        self._log_groups.append(consumer.log_group.log_group_name)
        self._dashboard.add_widgets(*_row(consumer))


def _row(consumer: Pipeline) -> list[cloudwatch.IWidget]:
    name, queue, dlq = consumer.options.name, consumer.queue, consumer.dead_letter_queue
    function = consumer.function
    counts = [own_metric(consumer.config.service, outcome) for outcome in _OUTCOMES]
    latency = own_metric(consumer.config.service, LATENCY_METRIC)
    timed = cloudwatch.GraphWidget(
        title=f"{name}: seconds from upload to commit",
        left=[latency.with_(statistic=each, label=each) for each in ("p50", "p95", "Maximum")],
        width=24,
    )
    return [
        cloudwatch.GraphWidget(title=f"{name}: outcomes", left=counts, stacked=True),
        cloudwatch.GraphWidget(
            title=f"{name}: backlog and its age",
            left=[queue.metric_approximate_number_of_messages_visible()],
            right=[queue.metric_approximate_age_of_oldest_message()],
        ),
        cloudwatch.GraphWidget(
            title=f"{name}: dead letters",
            left=[dlq.metric_approximate_number_of_messages_visible()],
        ),
        cloudwatch.GraphWidget(
            title=f"{name}: duration, crashes and throttles",
            left=[function.metric_duration(statistic="p95")],
            right=[function.metric_errors(), function.metric_throttles()],
        )
        if function
        else cloudwatch.GraphWidget(
            title=f"{name}: in its workers' hands",
            left=[queue.metric_approximate_number_of_messages_not_visible()],
        ),
        *([] if consumer.config.intake else [timed]),  # an intake's messages are not uploads
    ]
