"""What each row of "Who can do what" in docs/reference/security.md allows and denies."""

from dataclasses import dataclass

from claimcheck.ledger import events
from claimcheck.ledger.codec import SMALL
from claimcheck.model.config import EVENT_SOURCE, SMOKE_MARK, TROUBLE_INDEX
from tests.stacks.policies.ledger_writes import (
    DEFERRED,
    DONE,
    NO_ROW,
    PASSED_OVER,
    RUNNING,
    applying,
    waking,
    writes,
)
from tests.stacks.policies.simulator import calls


@dataclass
class Rights:
    can: list
    cannot: list
    uses_key: bool = True


def every(kind, names="plain first chained work intake"):
    return " ".join(f"{{{name}_{kind}}}" for name in names.split())


EU, US = "{payloads}/claims/eu/a.zip", "{payloads}/claims/us/a.zip"
ELSEWHERE, TAKEN_IN = "{payloads}/other/a.zip", "{payloads}/claims/legacy/a.zip"
PAYLOADS = f"{EU} {US} {TAKEN_IN} {ELSEWHERE}"
OUTPUT_BUCKETS = every("output", "plain first work")
OUTPUTS = " ".join(f"{bucket}/a.json" for bucket in OUTPUT_BUCKETS.split())
BUCKETS = f"{{payloads}} {OUTPUT_BUCKETS}"
QUEUES, DLQS, LEDGERS = every("queue"), every("dlq"), every("ledger")
INDEXES = " ".join(f"{ledger}/index/{TROUBLE_INDEX}" for ledger in LEDGERS.split())

READ = "s3:GetObject GetObjectVersion"
READ_VERSION = "s3:GetObjectVersion GetObjectVersionTagging GetObjectVersionAttributes"
LIST = "s3:ListBucket ListBucketVersions"
WRITE = "s3:PutObject PutObjectTagging AbortMultipartUpload"
CHANGE = f"{WRITE} PutObjectVersionTagging"
DELETE = "s3:DeleteObject DeleteObjectVersion"
TAKE = "sqs:ReceiveMessage DeleteMessage ChangeMessageVisibility GetQueueAttributes"
READ_ROWS = "dynamodb:GetItem BatchGetItem Query Scan"

ALIKE = "{parameters}/coverage/plain-2 {parameters}2/coverage/plain"
FIND_BUCKET = calls("ssm:GetParameter", "{parameters}/storage")
FIND_STAGE = [
    *calls("ssm:GetParametersByPath", "{parameters}"),
    *calls("ssm:GetParameter", "{parameters}/storage {parameters}/consumers/plain"),
]
DELETING = calls(DELETE, f"{PAYLOADS} {OUTPUTS}")
# `erase` lists unfinished uploads before it changes anything.
ERASING = [*DELETING, *calls("s3:ListBucketMultipartUploads", BUCKETS)]
NOBODY = [
    *calls("s3:PutBucketPolicy PutLifecycleConfiguration PutBucketVersioning", "{payloads}"),
    *calls(f"{READ} PutObject", "{access_logs}/a"),
    *calls("dynamodb:DeleteItem PutItem DeleteTable", "{plain_ledger}"),
    *calls("sqs:PurgeQueue SetQueueAttributes", "{plain_queue} {plain_dlq}"),
    *calls("ssm:PutParameter", "{parameters}/storage {parameters}/coverage/plain"),
    *calls("ssm:GetParameter", "{parameters}2/storage"),  # another stage
]


def logging(name):
    return calls("logs:CreateLogStream PutLogEvents", every("stream", name))


def polling(name):
    return [
        *calls(TAKE, every("queue", name)),
        *calls("sqs:SendMessage", every("dlq", name)),
        *calls("dynamodb:UpdateItem BatchGetItem", every("ledger", name)),
    ]


def ordering(name):
    """Every consumer has the first two."""
    return [
        *calls("dynamodb:BatchGetItem", every("ledger", name)),
        *calls("sqs:SendMessage", every("queue", name)),
        *calls("ssm:GetParameter", f"{{parameters}}/coverage/{name}"),
    ]


def meddling(name):
    return [
        *calls("sqs:SendMessage ReceiveMessage DeleteMessage", f"{{{name}_queue}} {{{name}_dlq}}"),
        *calls("dynamodb:UpdateItem", every("ledger", name)),
        *calls("s3:PutObject", f"{{{name}_output}}/a.json"),
    ]


def announcing(source):
    return calls("events:PutEvents", "{bus}", {"events:source": [source]})


def consumer(name, *more, cannot=()):
    """One with the prefix claims/eu/, an output and a grant of its own."""
    return Rights(
        can=[
            *polling(name),
            *calls("dynamodb:BatchGetItem", every("ledger", name)),
            *calls(READ_VERSION, EU),
            *calls("s3:GetObject", "{payloads}/claims/eu/manifest.json"),
            *calls(LIST, "{payloads}"),
            *calls(f"{WRITE} GetObject GetObjectVersion", f"{{{name}_output}}/a.json"),
            *calls("s3:ListBucket", every("output", name)),
            *calls("sns:Publish", "{topic}"),
            *more,
        ],
        cannot=[
            *calls(READ, f"{US} {ELSEWHERE} {{first_output}}/a.json"),
            *calls("s3:GetObject", "{payloads}/claims/manifest.json {payloads}/claims/europe/a"),
            *calls(CHANGE, PAYLOADS),
            *calls(READ_ROWS, "{first_ledger}"),
            *meddling("first"),
            *announcing(EVENT_SOURCE),
            *ERASING,
            *cannot,
        ],
    )


UPSTREAM = Rights(
    can=[
        *polling("first"),
        *logging("first"),
        *ordering("first"),
        *calls(READ_VERSION, PAYLOADS),
        *calls(LIST, "{payloads}"),
        *calls(f"{WRITE} GetObject", "{first_output}/a.json"),
        *announcing(EVENT_SOURCE),
    ],
    cannot=[*announcing("aws.s3"), *meddling("plain"), *ordering("chained"), *ERASING],
)
CHAINED = Rights(
    can=[
        *polling("chained"),
        *logging("chained"),
        *calls(READ_VERSION, f"{EU} {{first_output}}/a.json"),
        *calls("s3:GetObject", f"{EU} {{first_output}}/a.json"),
        *calls(LIST, "{payloads} {first_output}"),
        *ordering("chained"),
        *calls("dynamodb:BatchGetItem", "{first_ledger}"),
        *announcing(EVENT_SOURCE),
    ],
    cannot=[
        *calls(READ, "{plain_output}/a.json"),
        *calls(READ_ROWS, "{plain_ledger}"),
        *calls("ssm:GetParameter", "{parameters}/coverage/first"),
        *calls(CHANGE, EU),
        *meddling("first"),
        *announcing("aws.s3"),
        *ERASING,
    ],
)
STATES_ONLY = {"dynamodb:Select": "SPECIFIC_ATTRIBUTES", "dynamodb:Attributes": SMALL}
THIRD = Rights(
    can=[
        *polling("third"),
        *logging("third"),
        *ordering("third"),
        *calls(f"{READ_VERSION} GetObject", EU),
        *calls(LIST, "{payloads}"),
        *calls("dynamodb:BatchGetItem", "{chained_ledger}"),
        *calls("dynamodb:BatchGetItem", "{first_ledger}", STATES_ONLY),
    ],
    cannot=[
        *calls("dynamodb:BatchGetItem", "{first_ledger}", {"dynamodb:Select": "ALL_ATTRIBUTES"}),
        *calls("dynamodb:BatchGetItem", "{plain_ledger}", STATES_ONLY),
        *calls(READ, "{first_output}/a.json"),
        *meddling("first"),
        *ERASING,
    ],
)
PRODUCER = Rights(
    can=[*calls(WRITE, f"{EU} {US}"), *FIND_BUCKET],
    cannot=[
        *calls(READ, f"{EU} {OUTPUTS}"),
        *calls(LIST, BUCKETS),
        *calls(CHANGE, f"{ELSEWHERE} {OUTPUTS}"),
        *calls(READ_ROWS, "{plain_ledger}"),  # which `upload --wait` needs
        *calls("ssm:GetParameter", "{parameters}/consumers/plain"),
        *meddling("plain"),
        *ERASING,
    ],
)
OPERATOR = Rights(
    can=[
        *FIND_STAGE,
        *calls(READ_VERSION, f"{PAYLOADS} {OUTPUTS}"),
        *calls(LIST, "{payloads}"),
        *calls("s3:ListBucketVersions", OUTPUT_BUCKETS),
        *calls(WRITE, EU),
        *calls("s3:PutObjectVersionTagging", PAYLOADS),
        *calls("s3:DeleteObjectVersion", f"{{payloads}}/claims/{SMOKE_MARK}-7f3a"),
        *calls(f"{WRITE} DeleteObjectVersion", f"{{payloads}}/tenants/x/{SMOKE_MARK}-7f3a.csv"),
        *calls("sqs:SendMessage GetQueueAttributes", QUEUES),
        *calls(TAKE, DLQS),
        *calls("dynamodb:Query Scan BatchGetItem UpdateItem", LEDGERS),
        *calls("dynamodb:Query", INDEXES),
        *waking(2, "{}", "{plain_ledger}"),
        *calls("lambda:GetFunctionConfiguration", every("function", "plain first")),  # run --claim
        *calls("sns:GetTopicAttributes", "{alarm_topic}"),
        *calls("lambda:GetEventSourceMapping UpdateEventSourceMapping", "{plain_poller}"),
        *calls("logs:FilterLogEvents StartQuery GetQueryResults", every("log") + " {sweep_log}"),
        *calls("cloudwatch:SetAlarmState DescribeAlarmHistory", "{sweep_alarm}"),
        *calls("states:StartExecution", "{machine}"),
        *calls("states:DescribeExecution", "{run}"),
    ],
    cannot=[
        *ERASING,
        *calls(WRITE, f"{ELSEWHERE} {OUTPUTS}"),
        *calls("sqs:ReceiveMessage DeleteMessage", QUEUES),
        *calls("lambda:InvokeFunction UpdateFunctionCode", "{plain_function} {sweep_function}"),
        *calls("lambda:GetFunctionConfiguration", "{intake_function} {sweep_function}"),
        *calls("states:UpdateStateMachine", "{machine}"),
        *calls("sns:Subscribe SetTopicAttributes", "{alarm_topic}"),
    ],
)
ERASER = Rights(
    can=[
        *FIND_STAGE,
        *calls("s3:ListBucketVersions ListBucketMultipartUploads", BUCKETS),
        *calls("s3:DeleteObjectVersion AbortMultipartUpload", f"{PAYLOADS} {OUTPUTS}"),
        *calls("dynamodb:Query BatchGetItem", LEDGERS),
        *calls("sqs:SendMessage", every("queue", "plain loose first chained work")),  # to wake
        *applying(DONE, events.Erase(1), LEDGERS),
        *calls(TAKE, DLQS),
    ],
    cannot=[
        *calls(f"{READ} PutObject PutObjectVersionTagging", f"{PAYLOADS} {OUTPUTS}"),
        *calls("sqs:ReceiveMessage", QUEUES),
        *calls("sqs:SendMessage", f"{DLQS} {every('queue', 'intake')}"),
    ],
)
WAKER = Rights(
    can=[
        *FIND_STAGE,
        *waking(1, None, "{plain_ledger}"),
        *waking(2, "{}", "{plain_ledger}"),
        *calls("sqs:SendMessage", "{plain_queue}"),
    ],
    cannot=[
        *calls(f"{READ} PutObject", f"{EU} {OUTPUTS}"),
        *calls(LIST, BUCKETS),
        *calls(READ_ROWS, "{plain_ledger}", {"dynamodb:Select": "ALL_ATTRIBUTES"}),
        *applying(RUNNING, events.Succeed("t", "{}"), "{plain_ledger}"),
        *applying(RUNNING, events.Discard("why", RUNNING), "{plain_ledger}"),
        *applying(DONE, events.Restart(events.Cause.REPLAY, DONE), "{plain_ledger}"),
        *waking(1, "{}", "{first_ledger}"),
        *calls(TAKE, "{plain_queue} {plain_dlq}"),
        *calls("sqs:SendMessage", "{plain_dlq}"),
        *meddling("first"),
        *ERASING,
    ],
)
RELAY = Rights(
    can=[
        *calls("s3:PutObject AbortMultipartUpload ListMultipartUploadParts", EU),
        *calls("s3:GetObjectVersionTagging", EU),
        *calls("s3:ListBucketVersions", "{payloads}", {"s3:prefix": "claims/eu/a.zip"}),
        *FIND_BUCKET,
    ],
    cannot=[
        *calls(READ, f"{PAYLOADS} {OUTPUTS}"),
        *calls("s3:PutObject AbortMultipartUpload GetObjectVersionTagging", US),
        *calls("s3:ListBucketVersions", "{payloads}", {"s3:prefix": "claims/"}),
        *calls(LIST, "{payloads}"),
        *ERASING,
    ],
)
INTAKE = Rights(
    can=[
        *polling("intake"),
        *logging("intake"),
        *calls(f"{READ} GetObjectAttributes GetObjectVersionAttributes", "{source}/a"),
        *calls(LIST, "{source}"),
        *calls(WRITE, TAKEN_IN),
    ],
    cannot=[
        *calls(READ, f"{PAYLOADS} {OUTPUTS} {{source}}2/a"),
        *calls(WRITE, f"{EU} {{payloads}}/claims/legacy2/a.zip {{source}}/a"),
        *calls(DELETE, "{source}/a"),
        *calls("sqs:SendMessage", "{intake_queue}"),
        *calls("ssm:GetParameter", "{parameters}/coverage/intake"),
        *meddling("plain"),
        *ERASING,
    ],
)
SWEEP = Rights(
    can=[
        *FIND_STAGE,
        *logging("sweep"),
        *calls("s3:ListBucketVersions", BUCKETS),
        *calls("s3:DeleteObjectVersion", PAYLOADS),
        *calls("dynamodb:BatchGetItem Scan DescribeTable", LEDGERS),
        *calls("dynamodb:Query", INDEXES),
        *calls("sqs:GetQueueAttributes", QUEUES),
        *calls("sqs:SendMessage", every("queue", "plain first chained work")),
        *calls(f"{TAKE} SendMessage", DLQS),
        *calls("lambda:GetEventSourceMapping", "{plain_poller}"),
        *applying(NO_ROW, events.Keep(True, repaired_at=1), LEDGERS),
        *applying(RUNNING, events.Keep(repaired_at=1), "{plain_ledger}"),
        *applying(DONE, events.SetExpiry(1, DONE), "{plain_ledger}"),
        *applying(DONE, events.SetExpiry(None, DONE), "{plain_ledger}"),
        *applying(DONE, events.Seal(1, DONE), "{plain_ledger} {chained_ledger}"),
        *applying(DONE, events.Unseal(7), "{plain_ledger}"),
        *applying(DEFERRED, events.Keep(True, repaired_at=1), "{plain_ledger}"),
        *applying(PASSED_OVER, events.Seal(1, PASSED_OVER), "{plain_ledger}"),
        *applying(PASSED_OVER, events.SetExpiry(1, PASSED_OVER), "{plain_ledger}"),
        *writes(lambda ledger: (ledger.bookmark(), ledger.set_bookmark("[]")), LEDGERS),
    ],
    cannot=[
        *calls(f"{READ} PutObject DeleteObject", f"{EU} {OUTPUTS}"),
        *calls("s3:DeleteObjectVersion", OUTPUTS),
        *calls("sqs:ReceiveMessage DeleteMessage", QUEUES),
        *calls("sqs:SendMessage", "{intake_queue}"),
        *calls("lambda:UpdateEventSourceMapping", "{plain_poller}"),
        *applying(RUNNING, events.Discard("why", RUNNING), "{plain_ledger}"),
        *applying(DONE, events.Restart(events.Cause.REPLAY, DONE), "{plain_ledger}"),
        *applying(DONE, events.Erase(1), "{plain_ledger}"),
        *applying(RUNNING, events.Succeed("t", "{}"), "{plain_ledger}"),
    ],
)
LOOP = Rights(
    can=calls("lambda:InvokeFunction", "{sweep_function}"),
    cannot=[
        *calls("lambda:InvokeFunction", "{plain_function}"),
        *calls(READ, EU),
        *calls(READ_ROWS, "{plain_ledger}"),
        *FIND_STAGE,
        *ERASING,
    ],
    uses_key=False,
)
SCHEDULE = Rights(
    can=calls("states:StartExecution", "{machine}"), cannot=LOOP.can + LOOP.cannot, uses_key=False
)

# By the row's first words, and then by role.
ROWS = {
    "A producer": {"producer": PRODUCER, "policy_producer": PRODUCER},
    "An operator": {"operator": OPERATOR},
    "An eraser": {"eraser": ERASER},
    "A consumer's function": {
        "plain": consumer(
            "plain",
            *logging("plain"),
            *ordering("plain"),
            cannot=[*ordering("first"), *FIND_STAGE, *calls("ssm:GetParameter", ALIKE)],
        ),
        "loose": consumer(
            "loose", *logging("loose"), *ordering("loose")[:2], cannot=ordering("loose")[2:]
        ),
        "first": UPSTREAM,
        "chained": CHAINED,
        "third": THIRD,
    },
    "A worker": {"worker": consumer("work", *FIND_STAGE, *ordering("work"))},
    "A waker": {"waker": WAKER},
    "A relay": {"relay": RELAY},
    "An intake's function": {"intake": INTAKE},
    "The sweep": {"sweep": SWEEP},
    "The sweep's state machine": {"loop": LOOP, "schedule": SCHEDULE},
}
RIGHTS = {who: rights for row in ROWS.values() for who, rights in row.items()}
