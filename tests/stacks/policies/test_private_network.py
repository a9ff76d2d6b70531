"""Who gets through to a private stage's buckets and queues from outside its VPC."""

import copy

import pytest

from tests.stacks.policies.cases import BUCKETS, DLQS, EU, OUTPUTS, QUEUES, RIGHTS, every
from tests.stacks.policies.simulator import Call, calls

RECEIVE = "sqs:ReceiveMessage DeleteMessage ChangeMessageVisibility"
FUNCTIONS = ("plain", "first", "chained", "intake")
SUBSCRIBED = ("plain", "first", "chained", "work")
# SQS's guide promises this key for a redrive, and no other.
REDRIVE = {"aws:CalledViaLast": "sqs.amazonaws.com"}
FOR_CALLER = {"aws:ViaAWSService": "true", "aws:CalledViaLast": "textract.amazonaws.com"}


def by(who, made):
    return [(who, call) for call in made]


STILL_WORKS = {
    "EventBridge": [
        ("events.amazonaws.com", call)
        for name in SUBSCRIBED
        for kind in ("queue", "dlq")
        for call in calls(
            "sqs:SendMessage", every(kind, name), {"aws:SourceArn": every("rule", name)}
        )
    ],
    "Lambda's poller": [
        (name, call)
        for name in FUNCTIONS
        for call in calls(f"{RECEIVE} GetQueueAttributes", every("queue", name))
    ],
    "the console's redrive": [
        *by("administrator", calls("sqs:StartMessageMoveTask", DLQS)),
        *by("administrator", calls("sqs:ReceiveMessage DeleteMessage", DLQS, REDRIVE)),
        *by("administrator", calls("sqs:SendMessage", QUEUES, REDRIVE)),
    ],
    "the named operator": by("operator", RIGHTS["operator"].can),
    "a service that reads for a handler": by("plain", calls("s3:GetObjectVersion", EU, FOR_CALLER)),
    "a service that the host lets write": [
        ("ses.amazonaws.com", Call("s3:PutObject", f"{each}/mail/a")) for each in BUCKETS.split()
    ],
    "mending a wrong policy": [
        *by("administrator", calls("s3:GetBucketPolicy PutBucketPolicy ListBucket", BUCKETS)),
        *by("administrator", calls("sqs:GetQueueAttributes SetQueueAttributes", QUEUES)),
    ],
}
DATA_CALLS = [
    *by("plain", calls("s3:GetObjectVersion", EU)),
    *by("plain", calls("s3:GetObject PutObject", "{plain_output}/a.json")),
    *by("plain", calls("sqs:SendMessage", "{plain_dlq}")),  # the poller's exemption ends short
    *by("worker", calls(RECEIVE, "{work_queue}")),
    *by("producer", calls("s3:PutObject", EU)),  # and so a valet key that it has signed
    *by("relay", calls("s3:AbortMultipartUpload ListMultipartUploadParts", EU)),
    *by("eraser", calls("s3:DeleteObjectVersion", EU)),
    *by("administrator", calls("s3:GetObject GetObjectVersion PutObject", f"{EU} {OUTPUTS}")),
    *by("administrator", calls(f"{RECEIVE} SendMessage PurgeQueue", f"{QUEUES} {DLQS}")),
]


@pytest.fixture(params=[False, True], ids=["plain", "kms"])
def account(request, deployed):
    return deployed(kms=request.param, private_network=True)


def test_data_calls_work_only_from_inside(allows, account):
    for who, call in DATA_CALLS:
        elsewhere = Call(call.action, call.resource, {"aws:SourceVpc": "vpc-other"})
        assert allows(account, who, call), (who, call)
        assert not allows(account, who, call, inside=False), (who, call)
        assert not allows(account, who, elsewhere, inside=False), (who, call)


def test_without_the_setting_they_work_from_anywhere(allows, deployed):
    assert [x for x in DATA_CALLS if not allows(deployed(), *x, inside=False)] == []


@pytest.mark.parametrize("name", STILL_WORKS)
def test_what_must_call_from_outside_still_works(allows, account, name):
    assert [x for x in STILL_WORKS[name] if not allows(account, *x, inside=False)] == []


def test_each_service_that_a_function_calls_has_an_endpoint(account):
    called = {
        call.action.partition(":")[0] for who in (*FUNCTIONS, "sweep") for call in RIGHTS[who].can
    }
    # Lambda itself delivers the logs, and SNS is the host's own grant.
    # The sweep asks Lambda whether a consumer is paused, and does without the answer.
    assert called - {"logs", "sns", "lambda"} == set(account.endpoints)


def without_each_exemption(account):
    """Yields a name for the exemption, and the account with it gone from that kind of denial."""

    def exemptions(policies):
        for policy in policies.values():
            for each in policy["Statement"]:
                tests = each["Condition"].values() if "Outside" in each.get("Sid", "") else []
                for keys in tests:
                    for key, wanted in list(keys.items()):
                        for value in list(wanted) if isinstance(wanted, list) else [wanted]:
                            yield (each["Sid"], label(key, value)), each, keys, key, value

    def label(key, value):
        if key != "aws:PrincipalArn":
            return key
        return "the operator" if value == account.names["operator"] else "a function's role"

    for name in {name for name, *_ in exemptions(account.resource_policies)}:
        changed = copy.copy(account)
        changed.resource_policies = copy.deepcopy(account.resource_policies)
        for found, statement, keys, key, value in list(exemptions(changed.resource_policies)):
            if found == name:
                rest = [x for x in keys[key] if x != value] if isinstance(keys[key], list) else []
                keys[key] = rest
                if not rest:
                    del keys[key]
                statement["Condition"] = {k: v for k, v in statement["Condition"].items() if v}
        yield name, changed


def test_taking_out_any_one_exemption_breaks_a_case(allows, deployed):
    cases = [(*case, False) for cases in STILL_WORKS.values() for case in cases]
    cases += [(*case, True) for case in DATA_CALLS]
    needed, needless = set(), set()
    for name, changed in without_each_exemption(deployed(private_network=True)):
        service = "s3:" if "Objects" in name[0] else "sqs:"
        unharmed = all(
            allows(changed, who, call, inside=inside)
            for who, call, inside in cases
            if call.action.startswith(service)
        )
        (needless if unharmed else needed).add(name)
    assert not needless
    assert {exemption for _, exemption in needed} >= {
        "aws:SourceVpc",
        "aws:PrincipalIsAWSService",
        "aws:ViaAWSService",
        "aws:CalledViaLast",
        "the operator",
        "a function's role",
    }
