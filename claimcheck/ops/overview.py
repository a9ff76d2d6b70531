"""A stage at a glance: its queues, and whether an existing bucket is set up. It only reads."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from botocore.exceptions import ClientError

from claimcheck.model.errors import DENIED, aws_code
from claimcheck.model.letters import bucket_link, queue_link
from claimcheck.model.text import iso, shell_word
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.queues import depth, is_paused

_EVENTBRIDGE_RETRY_DAYS = 1
_NEEDS_RESTORING = ("GLACIER", "DEEP_ARCHIVE")


@dataclass(frozen=True)
class BucketProblem:
    setting: str
    problem: str
    fix: str  # a command has a line to itself
    stops_delivery: bool = False


def bucket_problems(deployment: Deployment) -> list[BucketProblem]:
    if not deployment.storage.existing_bucket:
        return []
    found: list[BucketProblem] = []
    for setting, permission, read in (
        ("versioning", "s3:GetBucketVersioning", _versioning),
        ("notifications", "s3:GetBucketNotification", _notifications),
        ("lifecycle", "s3:GetLifecycleConfiguration", _lifecycle),
    ):
        try:
            found += read(deployment)
        except ClientError as error:
            if aws_code(error) not in DENIED:
                raise
            problem = f"Access to the bucket's {setting} was denied, so that is unknown."
            found.append(BucketProblem(setting, problem, f"Allow {permission} on the bucket."))
    return found


def _versioning(deployment: Deployment) -> Iterator[BucketProblem]:
    status = deployment.client("s3").get_bucket_versioning(Bucket=deployment.bucket).get("Status")
    if status != "Enabled":
        yield BucketProblem(
            "versioning",
            f"Versioning is {'suspended' if status else 'off'}, and every claim needs a version.",
            f"Turn it on:\naws s3api put-bucket-versioning --bucket {deployment.bucket} "
            "--versioning-configuration Status=Enabled",
            stops_delivery=True,
        )


def _notifications(deployment: Deployment) -> Iterator[BucketProblem]:
    now = deployment.client("s3").get_bucket_notification_configuration(Bucket=deployment.bucket)
    if "EventBridgeConfiguration" not in now:
        kept = {name: value for name, value in now.items() if name != "ResponseMetadata"}
        wanted = shell_word(json.dumps(kept | {"EventBridgeConfiguration": {}}))
        yield BucketProblem(
            "notifications",
            "The bucket sends no events to EventBridge, so no upload reaches a consumer.",
            "Turn that on wherever the bucket is defined, or with the command below. "
            "put-bucket-notification-configuration replaces all of a bucket's other "
            "notifications, so this one repeats those that it has now:\n"
            f"aws s3api put-bucket-notification-configuration --bucket {deployment.bucket} "
            f"--notification-configuration {wanted}",
            stops_delivery=True,
        )


def _lifecycle(deployment: Deployment) -> Iterator[BucketProblem]:
    s3 = deployment.client("s3")
    try:
        rules = s3.get_bucket_lifecycle_configuration(Bucket=deployment.bucket).get("Rules", [])
    except ClientError as error:
        if aws_code(error) == "NoSuchLifecycleConfiguration":
            return
        raise
    needed = _check_life_days(deployment)
    for rule in rules:
        if rule["Status"] != "Enabled" or not _touches_claims(deployment, rule):
            continue
        yield from _expiry_of_mirrored_keys(deployment, rule)
        for field, days, effect in _losses(rule):
            if days < needed:
                yield BucketProblem(
                    "lifecycle",
                    f"The lifecycle rule {rule.get('ID', '')!r} can {effect} a version after "
                    f"{days} days, but its check can live for {needed}.",
                    f"Set that rule's {field} to {needed} or more.",
                )


def _expiry_of_mirrored_keys(
    deployment: Deployment, rule: dict[str, Any]
) -> Iterator[BucketProblem]:
    """Reports a rule that expires a mirror's keys, since an expiry looks like a user's delete."""
    expiration = rule.get("Expiration", {})
    if "Days" in expiration:
        when = f"after {expiration['Days']} days"
    elif "Date" in expiration:
        when = f"from {expiration['Date']:%Y-%m-%d}"
    else:
        return  # the rule removes only delete markers that hide nothing
    mirrors = [x for x in deployment.configs.values() if x.versions == "mirror" and not x.after]
    if names := " and ".join(x.name for x in mirrors if _touches(rule, x.prefix)):
        yield BucketProblem(
            "lifecycle",
            f"The lifecycle rule {rule.get('ID', '')!r} can expire keys {when}, and the mirror "
            f"{names} would take each for a deleted file.",
            "Remove that rule's Expiration, or keep its prefix apart from the mirror's.",
        )


def _losses(rule: dict[str, Any]) -> Iterator[tuple[str, int, str]]:
    """Yields each way in which a rule makes a version unreadable: its field, days and effect.

    `Expiration` is not one of them: in a versioned bucket it only makes the version noncurrent.
    """
    if days := rule.get("NoncurrentVersionExpiration", {}).get("NoncurrentDays"):
        yield "NoncurrentVersionExpiration.NoncurrentDays", days, "delete"
    for name, field in (
        ("Transitions", "Days"),
        ("NoncurrentVersionTransitions", "NoncurrentDays"),
    ):
        for move in rule.get(name, []):
            if move.get("StorageClass") in _NEEDS_RESTORING:
                # A move on a fixed date takes new objects at once from then on.
                yield f"{name}.{field}", move.get(field, 0), "archive"


def _touches_claims(deployment: Deployment, rule: dict[str, Any]) -> bool:
    return any(_touches(rule, each.config.prefix) for each in deployment.consumers)


def _touches(rule: dict[str, Any], prefix: str) -> bool:
    chosen = rule.get("Filter", rule)
    own: str = chosen.get("And", chosen).get("Prefix", "")
    return own.startswith(prefix) or prefix.startswith(own)


def _check_life_days(deployment: Deployment) -> int:
    """Returns how long a check can live in EventBridge, a queue and its DLQ: 19 days by default."""

    def days(url: str) -> int:
        name = "MessageRetentionPeriod"
        found = deployment.client("sqs").get_queue_attributes(QueueUrl=url, AttributeNames=[name])
        return -(-int(found["Attributes"][name]) // 86_400)

    queued = (days(c.config.queue_url) + days(c.config.dlq_url) for c in deployment.consumers)
    return _EVENTBRIDGE_RETRY_DAYS + max(queued, default=0)


def alarm_problem(deployment: Deployment) -> str | None:
    if not (topic := deployment.operations.alarm_topic):
        return None
    try:
        found = deployment.client("sns").get_topic_attributes(TopicArn=topic)["Attributes"]
    except ClientError as error:
        if aws_code(error) not in ("AuthorizationError", *DENIED):
            raise
        return f"Access to {topic} was denied, so it is unknown whether the alarms reach anybody."
    if int(found["SubscriptionsConfirmed"]):
        return None
    if int(found.get("SubscriptionsPending", 0)):
        return "The alarms reach nobody until the link in AWS's confirmation email is followed."
    return f"The alarms reach nobody. Set alarm_email and deploy, or subscribe to {topic}"


def overview_of(deployment: Deployment) -> dict[str, Any]:
    return {
        "bucket": deployment.bucket,
        "bucket_console_url": bucket_link(deployment.region, deployment.bucket),
        "bucket_problems": [asdict(each) for each in bucket_problems(deployment)],
        "existing_bucket": deployment.storage.existing_bucket,
        "retention_days": deployment.storage.retention_days,
        "delete_after_done_hours": deployment.operations.delete_after_done_hours,
        "alarm_problem": alarm_problem(deployment),
        "types": deployment.types,
        "dashboard_url": deployment.operations.dashboard_url,
        "consumers": {each.name: _describe(deployment, each) for each in deployment.consumers},
    }


def _describe(deployment: Deployment, consumer: DeployedConsumer) -> dict[str, Any]:
    config, sqs = consumer.config, deployment.client("sqs")
    backlog = depth(sqs, config.queue_url)
    return {
        "types": config.types,
        "prefix": config.prefix,
        "match": config.match,
        "ignore": config.ignore,
        "since": iso(config.since) if config.since else None,
        "versions": config.versions,
        "worker": consumer.function is None,
        "intake": config.intake,
        "after": list(config.after or config.gathers),
        "folder": config.folder,
        "complete_when": config.complete_when,
        "gathers_a_folder": config.gathers_a_folder,
        "each_output_of": config.each_output_of,
        "queue_url": config.queue_url,
        "dlq_url": config.dlq_url,
        "output_bucket": config.output_bucket,
        "log_group": consumer.log_group,
        "paused": is_paused(deployment, consumer),
        "backlog": backlog.visible,
        "in_flight": backlog.in_flight,
        "dead_letters": depth(sqs, config.dlq_url).total,
        "dlq_console_url": queue_link(deployment.region, config.dlq_url),
    }
