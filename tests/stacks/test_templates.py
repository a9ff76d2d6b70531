"""What AWS enforces and the emulator does not."""

import json
import subprocess
import sys

import pytest

from tests.stacks.conftest import ALL_OFF, ALL_ON, OTHER_APP, OTHER_STAGE

ARCHIVE = "functions/archive"
CONSUMERS = ["DamageAssessment", "Archive"]
HOLDS_DATA = ["S3::Bucket", "SQS::Queue", "DynamoDB::Table", "KMS::Key", "Logs::LogGroup"]
KEY = {"Fn::ImportValue": "claimcheck-dev-storage:KeyArn"}


def listed(value):
    return value if isinstance(value, list) else [value]


def statements(properties):
    document = properties.get("PolicyDocument") or properties.get("KeyPolicy")
    return (document or properties["Policies"][0]["PolicyDocument"])["Statement"]


def actions(properties):
    return {action for each in statements(properties) for action in listed(each["Action"])}


def allowed_to(service, properties):
    (found,) = [x for x in statements(properties) if x["Principal"] == {"Service": service}]
    assert found["Effect"] == "Allow"
    return found


def data_resources(assembly):
    return {
        id: resource
        for template in assembly.templates
        for type in HOLDS_DATA
        for id, resource in template.of_type(type).items()
    }


def test_the_payload_bucket_is_versioned_and_sends_its_events(synth):
    storage = synth().storage
    assert storage["Payloads"]["VersioningConfiguration"] == {"Status": "Enabled"}
    assert storage["Payloads"]["NotificationConfiguration"] == {
        "EventBridgeConfiguration": {"EventBridgeEnabled": True}
    }
    assert not storage.of_type("Lambda::Function")


@pytest.mark.parametrize(("settings", "days"), [({}, 19 + 365), (OTHER_APP, 21 + 365)])
def test_the_lifecycle_hides_a_version_after_a_month_and_spares_it_for_a_year(
    synth, settings, days
):
    assert synth(**settings).storage["Payloads"]["LifecycleConfiguration"]["Rules"] == [
        {"ExpirationInDays": 30, "Status": "Enabled"},
        {
            "NoncurrentVersionExpiration": {"NoncurrentDays": days},
            "ExpiredObjectDeleteMarker": True,
            "Status": "Enabled",
        },
        {"AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 3}, "Status": "Enabled"},
    ]


def test_every_lifecycle_rule_has_an_action_that_cloudformation_counts(synth):
    actions = {
        "AbortIncompleteMultipartUpload",
        "ExpirationInDays",
        "NoncurrentVersionExpiration",
        "Transitions",
    }
    for template in synth().templates:
        for bucket in template.of_type("S3::Bucket").values():
            for rule in bucket["Properties"]["LifecycleConfiguration"]["Rules"]:
                assert rule.keys() & actions, rule


def test_every_bucket_is_private_and_nothing_answers_without_tls(synth):
    for template in synth().templates:
        for bucket in template.of_type("S3::Bucket").values():
            assert set(bucket["Properties"]["PublicAccessBlockConfiguration"].values()) == {True}
        for type in ("S3::Bucket", "SQS::Queue", "SNS::Topic"):
            policies = template.of_type(f"{type}Policy").values()
            assert len(policies) == len(template.of_type(type))
            for policy in policies:
                denials = [x for x in statements(policy["Properties"]) if x["Effect"] == "Deny"]
                assert [x["Condition"] for x in denials] == [
                    {"Bool": {"aws:SecureTransport": "false"}}
                ]


@pytest.mark.parametrize("name", CONSUMERS)
def test_a_rule_matches_every_created_object_and_can_reach_both_queues(synth, name):
    template = synth().consumers
    rule = template[f"{name}Rule"]
    assert rule["EventPattern"] == {
        "source": ["aws.s3"],
        "detail-type": ["Object Created"],
        "detail": {
            "bucket": {"name": [{"Fn::ImportValue": "claimcheck-dev-storage:BucketName"}]},
            "object": {"key": [{"anything-but": {"suffix": "/"}}]},
        },
    }
    (target,) = rule["Targets"]
    assert target["Arn"] == template.arn(f"{name}Queue")
    assert target["DeadLetterConfig"] == {"Arn": template.arn(f"{name}Dlq")}
    for queue in ("Queue", "Dlq"):
        sending = allowed_to("events.amazonaws.com", template[f"{name}{queue}Policy"])
        assert sending["Condition"] == {"ArnEquals": {"aws:SourceArn": template.arn(f"{name}Rule")}}
        assert template[f"{name}{queue}"]["SqsManagedSseEnabled"]


@pytest.mark.parametrize("name", CONSUMERS)
def test_queue_function_and_ledger_fit_together(synth, name):
    template = synth().consumers
    queue, function, poller = (template[name + part] for part in ("Queue", "Function", "Poller"))
    assert (function["Runtime"], function["Architectures"]) == ("python3.14", ["arm64"])
    assert "ReservedConcurrentExecutions" not in function
    assert queue["VisibilityTimeout"] == 6 * function["Timeout"]
    assert queue["RedrivePolicy"] == {
        "deadLetterTargetArn": template.arn(f"{name}Dlq"),
        "maxReceiveCount": min(100, 3 * 86_400 // max(queue["VisibilityTimeout"], 900)),
    }
    assert queue["MessageRetentionPeriod"] == 4 * 86_400
    assert template[f"{name}Dlq"]["MessageRetentionPeriod"] == 14 * 86_400
    assert (poller["BatchSize"], poller["ScalingConfig"]) == (1, {"MaximumConcurrency": 10})
    assert poller["FunctionResponseTypes"] == ["ReportBatchItemFailures"]
    assert function["EphemeralStorage"]["Size"] == {"Archive": 10_240}.get(name, 512)
    ledger = template[f"{name}Ledger"]
    assert ledger["TimeToLiveSpecification"] == {"AttributeName": "expires_at", "Enabled": True}
    assert ledger["PointInTimeRecoverySpecification"] == {"PointInTimeRecoveryEnabled": True}
    assert template[f"{name}FunctionLogs"]["RetentionInDays"] == 90


@pytest.mark.parametrize("name", CONSUMERS)
def test_a_role_has_these_actions_and_no_others(synth, name):
    template = synth().consumers
    role = template[f"{name}FunctionRole"]
    assert "ManagedPolicyArns" not in role
    assert list(template.of_type("IAM::Policy")) == [template.id("DamageAssessmentAnnouncing")]
    assert actions(template["DamageAssessmentAnnouncing"]) == {"events:PutEvents"}
    on_payloads = [x for x in statements(role) if "storage:BucketName" in json.dumps(x)]
    reads = {"ListBucket", "ListBucketVersions", "GetObject"}
    reads |= {"GetObjectVersion", "GetObjectVersionTagging", "GetObjectVersionAttributes"}
    assert {action for x in on_payloads for action in x["Action"]} == {f"s3:{x}" for x in reads}
    ordering = ["ssm:GetParameter"]
    assert actions(role) - {f"s3:{x}" for x in reads} == {
        *([] if name == "Archive" else ordering),
        "dynamodb:BatchGetItem",
        *("sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"),
        *("sqs:ChangeMessageVisibility", "sqs:SendMessage", "dynamodb:UpdateItem"),
        *("s3:PutObject", "s3:PutObjectTagging", "s3:AbortMultipartUpload"),
        *("logs:CreateLogStream", "logs:PutLogEvents"),
    }


@pytest.mark.parametrize("name", CONSUMERS)
def test_a_ledger_has_one_index_by_reason_that_holds_no_result(synth, name):
    assert synth().consumers[f"{name}Ledger"]["GlobalSecondaryIndexes"] == [
        {
            "IndexName": "by-reason",
            "KeySchema": [
                {"AttributeName": "reason", "KeyType": "HASH"},
                {"AttributeName": "key", "KeyType": "RANGE"},
            ],
            "Projection": {"ProjectionType": "INCLUDE", "NonKeyAttributes": ["state"]},
        }
    ]


def test_the_sweep_runs_daily_and_two_days_without_its_metric_reach_the_topic(synth):
    template = synth().consumers
    assert template["SweepDaily"]["ScheduleExpression"] == "cron(0 6 * * ? *)"
    alarm, unfinished = template["SweepOverdue"], template["SweepUnfinished"]
    for part in ("Namespace", "MetricName", "Dimensions"):
        assert alarm[part] == unfinished[part]
    assert alarm["Period"] * alarm["EvaluationPeriods"] == 2 * 86_400
    assert alarm["TreatMissingData"] == "missing"
    assert alarm["InsufficientDataActions"] == [{"Ref": template.id("SharedAlarmsTopic")}]
    # A sweep that finishes is no breach, whatever it found.
    breach = (alarm["Statistic"], alarm["ComparisonOperator"], alarm["Threshold"])
    assert breach == ("SampleCount", "LessThanThreshold", 1)


def test_the_sweeps_machine_runs_each_rounds_tasks_side_by_side_and_retries_them(synth):
    (machine,) = synth().consumers.of_type("StepFunctions::StateMachine").values()
    pieces = machine["Properties"]["DefinitionString"]["Fn::Join"][1]
    states = json.loads("".join(x if isinstance(x, str) else "an ARN" for x in pieces))["States"]
    tasks = states["Tasks"]
    assert (tasks["ItemsPath"], tasks["ResultPath"], tasks["Next"]) == (
        "$.tasks",
        "$.tasks",
        "Plan",
    )
    assert (tasks["MaxConcurrencyPath"], "MaxConcurrency" in tasks) == ("$.ranges", False)
    assert tasks["ItemSelector"] == {"shared.$": "$.shared", "task.$": "$$.Map.Item.Value"}
    for call in (states["Plan"], tasks["ItemProcessor"]["States"]["Task"]):
        # Step Functions refuses a definition in which States.ALL is not alone and last.
        throttled, other = call["Retry"]
        assert throttled["ErrorEquals"] == ["Lambda.TooManyRequestsException"]
        assert (throttled["MaxDelaySeconds"], other["ErrorEquals"]) == (120, ["States.ALL"])


def test_the_operator_can_scan_the_ledgers_and_find_and_read_the_sweeps_log(synth):
    template = synth().consumers
    granted = statements(template["SharedOperator"])
    (scan,) = [x for x in granted if "dynamodb:Scan" in x["Action"]]
    with_indexes = [{"Fn::Join": ["", [template.arn(f"{x}Ledger"), "*"]]} for x in CONSUMERS]
    assert all(each in scan["Resource"] for each in with_indexes)
    (read,) = [x for x in granted if "logs:FilterLogEvents" in x["Action"]]
    assert template.arn("SweepFunctionLogs") in read["Resource"]
    assert "states:StartExecution" in actions(template["SharedOperator"])
    _, parts = template["SharedParameter"]["Value"]["Fn::Join"]
    before = parts[parts.index({"Ref": template.id("SweepFunctionLogs")}) - 1]
    assert before.endswith('"sweep_log_group":"')


@pytest.mark.parametrize("name", CONSUMERS)
def test_a_lone_check_that_fails_raises_an_alarm_and_holds_it(synth, name):
    template = synth().consumers
    alarm = template[f"{name}Crashing"]
    assert (alarm["Threshold"], alarm["DatapointsToAlarm"]) == (1, 1)
    between_tries = template[f"{name}Queue"]["VisibilityTimeout"]
    assert alarm["EvaluationPeriods"] * 300 > between_tries + template[f"{name}Function"]["Timeout"]
    assert '"Period": 300' in json.dumps(alarm)


def test_the_archive_never_expires_and_goes_cold(synth):
    rules = synth().consumers["ArchiveOutput"]["LifecycleConfiguration"]["Rules"]
    assert rules[0]["Transitions"] == [{"StorageClass": "GLACIER_IR", "TransitionInDays": 30}]
    assert "Expir" not in json.dumps(rules)


def test_every_alarm_can_reach_the_topic_and_names_a_command(synth):
    template = synth(**ALL_ON).consumers
    alarms = {id[:-8]: x["Properties"] for id, x in template.of_type("CloudWatch::Alarm").items()}
    each = {
        "DlqNotEmpty": "ApproximateNumberOfMessagesVisible",
        "OldestMessage": "ApproximateAgeOfOldestMessage",
        "RuleFailing": "FailedInvocations",
        "Crashing": "Errors Throttles",
        "LedgerUnreachable": "Error",
        "Stalled": "Stalled",
    }

    def watched(alarm):
        metrics = [x["MetricStat"]["Metric"] for x in alarm.get("Metrics", []) if "MetricStat" in x]
        return " ".join(metric["MetricName"] for metric in metrics or [alarm])

    assert {name: watched(alarm) for name, alarm in alarms.items()} == {
        **{
            consumer + name: metric
            for consumer in [*CONSUMERS, "Report"]
            for name, metric in each.items()
        },
        "SweepUnfinished": "Unfinished",
        "SweepOverdue": "Unfinished",
        "SweepLeftBehind": "LeftBehind",
        "SweepFailed": "ExecutionsFailed",
        "SweepNotStarted": "FailedInvocations",
    }
    for alarm in alarms.values():
        assert alarm["AlarmActions"] == [{"Ref": template.id("SharedAlarmsTopic")}]
        assert " Run: claimcheck " in alarm["AlarmDescription"]
    assert template.id("ArchiveDlq") in json.dumps(alarms["ArchiveDlqNotEmpty"]["Dimensions"])
    assert alarms["SweepUnfinished"]["Dimensions"][0]["Value"] == "claimcheck-dev-sweep"
    publishing = allowed_to("cloudwatch.amazonaws.com", template["SharedAlarmsTopicPolicy"])
    assert publishing["Action"] == "sns:Publish"
    assert template["SharedAlarmsEmail"]["Endpoint"] == "ops@example.com"


def test_the_dashboard_and_the_dlqs_are_linked(synth):
    template = synth().consumers
    body = json.dumps(template["SharedDashboard"])
    assert all(
        x in body for x in ("archive: outcomes", "damage-assessment: outcomes", "Latest dead")
    )
    for output in ("DashboardUrl", "DlqUrlArchive", "DlqUrlDamageAssessment"):
        assert "console.aws.amazon.com" in json.dumps(template.json["Outputs"][output])


def test_with_kms_everything_but_access_logs_is_under_the_key(synth):
    assembly = synth(**ALL_ON)
    storage, template = assembly.storage, assembly.consumers
    assert storage["Key"]["EnableKeyRotation"]
    assert storage.id("Key") in json.dumps(storage["Payloads"]["BucketEncryption"])
    for type in ("S3::Bucket", "SQS::Queue", "DynamoDB::Table", "Logs::LogGroup", "SNS::Topic"):
        for id, resource in template.of_type(type).items():
            assert (json.dumps(KEY) in json.dumps(resource)) == ("AccessLogs" not in id), id
    for logs in (storage["AccessLogs"], template["SharedAccessLogs"]):
        assert "AES256" in json.dumps(logs["BucketEncryption"])
    for service in ("events", "cloudwatch"):
        grant = allowed_to(f"{service}.amazonaws.com", storage["Key"])
        assert set(grant["Action"]) == {"kms:Decrypt", "kms:GenerateDataKey*"}
    assert "kms:EncryptionContext:aws:logs:arn" in json.dumps(storage["Key"])
    users = [storage["Producer"], template["SharedOperator"]]
    users += [
        x["Properties"] for id, x in template.of_type("IAM::Role").items() if "Function" in id
    ]
    assert all({"kms:Decrypt", "kms:GenerateDataKey"} <= actions(user) for user in users)
    assert "aws:SourceArn" in json.dumps(template["ArchiveQueuePolicy"])


def test_access_logs_are_on_by_default(synth):
    assembly = synth()
    buckets = [assembly.storage["Payloads"], *(assembly.consumers[f"{x}Output"] for x in CONSUMERS)]
    assert all("LoggingConfiguration" in bucket for bucket in buckets)


def test_only_the_assessor_may_call_only_that_model(synth):
    template = synth(**ALL_ON).consumers
    role = template["DamageAssessmentFunctionRole"]
    profile, model = (x for x in statements(role) if x["Action"] == "bedrock:InvokeModel")
    assert json.dumps(profile["Resource"]).endswith(
        ':inference-profile/us.amazon.nova-pro-v1:0"]]}'
    )
    assert ':bedrock:*::foundation-model/amazon.nova-pro-v1:0"' in json.dumps(model["Resource"])
    assert model["Condition"] == {
        "StringEquals": {"bedrock:InferenceProfileArn": profile["Resource"]}
    }
    assert "bedrock" not in json.dumps([template["ArchiveFunctionRole"], synth().consumers.json])


def test_data_is_retained_unless_the_stage_is_ephemeral(synth):
    kept = ("RetainExceptOnCreate", "Retain")  # a first deploy that rolls back leaves nothing
    for settings, policies in ((ALL_ON, kept), (ALL_OFF, ("Delete", "Delete"))):
        for resource in data_resources(synth(**settings)).values():
            assert (resource["DeletionPolicy"], resource["UpdateReplacePolicy"]) == policies


def test_a_policy_that_is_attached_by_hand_does_not_block_a_destroy(synth):
    for settings, wanted in ((ALL_ON, "RetainExceptOnCreate"), (ALL_OFF, "Delete")):
        assert {
            id[:-8]: policy.get("DeletionPolicy", "Delete")
            for template in synth(**settings).templates
            for id, policy in template.of_type("IAM::ManagedPolicy").items()
        } == {
            "Producer": wanted,
            "SharedOperator": wanted,
            "SharedEraser": wanted,
            "SharedSweep": "Delete",
        }


def test_logical_ids_of_everything_that_holds_data(synth):
    """A changed id makes a new, empty resource and strands the old. Never update these."""
    assert sorted(data_resources(synth(**ALL_ON))) == [
        "AccessLogs8B620ECA",
        "ArchiveDlq1870B345",
        "ArchiveFunctionLogs92F21DC2",
        "ArchiveLedger9D3861E8",
        "ArchiveOutputCDBF4E5F",
        "ArchiveQueueCE09E701",
        "DamageAssessmentDlq904EAEE6",
        "DamageAssessmentFunctionLogs60BA1656",
        "DamageAssessmentLedger1155991B",
        "DamageAssessmentOutputB57DFF98",
        "DamageAssessmentQueueC5ED54AD",
        "Key961B73FD",
        "PayloadsCDFAA0A2",
        "ReportDlqE3211F24",
        "ReportFunctionLogs99A22BA4",
        "ReportLedger7E0B5314",
        "ReportOutput2133135F",
        "ReportQueue4B64E0B2",
        "SharedAccessLogs09FDFF7D",
        "SweepFunctionLogsAF55451F",
    ]


def test_removing_a_consumer_leaves_the_others_as_they_are(synth):
    def own(assembly):
        return {id: x for id, x in assembly.consumers.resources.items() if id.startswith("Archive")}

    alone = synth(only="archive")
    assert len(own(alone)) > 10
    assert own(alone) == own(synth())
    assert alone.storage.json == synth().storage.json


def test_two_stages_or_apps_share_no_name(synth):
    def names(assembly):
        found = {template.path.name for template in assembly.templates}
        for template in assembly.templates:
            found |= {
                x["Export"]["Name"] for x in template.json["Outputs"].values() if "Export" in x
            }
            for resource in template.resources.values():
                named = resource.get("Properties", {}).items()
                skip = ("MetricName",)
                found |= {
                    v
                    for k, v in named
                    if k.endswith("Name") and k not in skip and isinstance(v, str)
                }
        return found

    assert not names(synth()) & names(synth(**OTHER_APP))
    assert not names(synth()) & names(synth(**OTHER_STAGE))


def test_cdk_nag_runs_and_its_acknowledgements_sit_on_single_resources(synth):
    from aws_cdk import aws_iam as iam

    broad = [iam.PolicyStatement(actions=["ses:SendEmail"], resources=["*"])]
    with pytest.raises(RuntimeError, match=r"[Vv]alidation"):
        synth(only="none", then=lambda x: x.add_consumer("a", code=ARCHIVE, grants=broad))
    acknowledged = [
        path
        for file in synth().folder.glob("*.metadata.json")
        for path, entries in json.loads(file.read_text()).items()
        if any("acknowledge" in entry["type"] for entry in entries)
    ]
    assert {path.rsplit("/", 1)[1] for path in acknowledged} == {
        "Default",  # the sweep's state machine
        "Producer",
        "Role",
        "SharedEraser",
        "SharedOperator",
    }


def test_templates_pass_cfn_lint_with_each_option_on_and_off(synth):
    variants = [synth(**settings) for settings in ({}, ALL_ON, ALL_OFF, OTHER_STAGE)]
    paths = [template.path for assembly in variants for template in assembly.templates]
    lint = [sys.executable, "-c", "from cfnlint.runner import main; main()", *paths]
    done = subprocess.run(lint, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
