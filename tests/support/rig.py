"""A consumer on the stand-ins or on moto, driven through its Lambda entry point."""

import hashlib
import json
import logging
import time
import uuid
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest import mock

from botocore.client import BaseClient
from botocore.exceptions import ClientError

from claimcheck.ledger.codec import Condition, Update
from claimcheck.ledger.events import Cause, Restart
from claimcheck.ledger.table import Ledger
from claimcheck.model.checks import Check
from claimcheck.model.config import CONFIG_VARIABLE, ConsumerConfig
from claimcheck.runtime.attempt import Setup
from tests.support.fast_moto import shared_session
from tests.support.stage import invoke

QUEUE_ARN = "arn:aws:sqs:us-east-1:123456789012:queue"
RETENTION_DAYS = 30
TYPES = ["auto", "home", "health", "travel"]


def s3_event(bucket, key, version_id, size, age=0):
    """To AWS's schema, with fields that the consumer has no use for."""
    sent = datetime.now(UTC) - timedelta(seconds=age)
    return {
        "version": "0",
        "id": str(uuid.uuid4()),
        "detail-type": "Object Created",
        "source": "aws.s3",
        "account": "123456789012",
        "time": sent.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "region": "us-east-1",
        "resources": [f"arn:aws:s3:::{bucket}"],
        "detail": {
            "version": "0",
            "bucket": {"name": bucket},
            "object": {
                "key": key,
                "size": size,
                "etag": "b1946ac92492d2347c6235b4d2611184",
                "version-id": version_id,
                "sequencer": f"{time.time_ns():018X}",
            },
            "requester": "123456789012",
            "source-ip-address": "192.0.2.1",
            "reason": "PutObject",
        },
    }


def sqs_record(body, receipt="receipt", receives=1):
    return {
        "messageId": str(uuid.uuid4()),
        "receiptHandle": receipt,
        "body": body,
        "attributes": {"ApproximateReceiveCount": str(receives)},
        "eventSourceARN": QUEUE_ARN,
    }


def lambda_context(seconds=60):
    return SimpleNamespace(
        get_remaining_time_in_millis=lambda: seconds * 1000,
        function_name="reader",
        memory_limit_in_mb=128,
        invoked_function_arn="arn:aws:lambda:us-east-1:123456789012:function:reader",
        aws_request_id="request",
    )


def aws_error(code, operation="Operation"):
    return ClientError({"Error": {"Code": code, "Message": "from a test"}}, operation)


def create_ledger(dynamodb, name):
    dynamodb.create_table(
        TableName=name,
        KeySchema=[
            {"AttributeName": "key", "KeyType": "HASH"},
            {"AttributeName": "version_id", "KeyType": "RANGE"},
        ],
        AttributeDefinitions=[
            {"AttributeName": name, "AttributeType": "S"} for name in ("key", "version_id")
        ],
        BillingMode="PAY_PER_REQUEST",
    )


class Rig:
    def __init__(self, monkeypatch, *, on_moto=False):
        self._monkeypatch, self._on_moto = monkeypatch, on_moto
        self._coverage = {}
        self.s3, self.sqs, self.dynamodb = map(shared_session().client, ("s3", "sqs", "dynamodb"))
        for bucket in ("payloads", "outputs"):
            self.add_bucket(bucket)
        self.config = ConsumerConfig(
            app="app",
            stage="test",
            name="reader",
            bucket="payloads",
            queue_url=self.add_queue("queue"),
            dlq_url=self.add_queue("dlq"),
            table=self.add_ledger("ledger"),
            known_types=TYPES,
            types=["auto"],
            versions="ordered",
            retention_days=RETENTION_DAYS,
            output_bucket="outputs",
        )
        self.configure()
        self._date_coverage()
        self.ledger = Ledger(self.dynamodb, self.config)
        self.operations = {"sweep_log_group": "sweep"} | dict.fromkeys(
            ["dashboard_url", "sweep_function", "sweep_failed_alarm", "sweep_machine"], "a"
        )
        self.calls = []  # of the last delivery
        self.waits = []  # every visibility timeout that a delivery set
        self.pauses = []  # of the last delivery: they move its clock on, and take no time
        self.ahead = 0  # seconds by which a delivery's clock is ahead
        self.intercepts = {}  # operation -> function(make_the_call, parameters)
        # Powertools would keep writing to an earlier test's stdout.
        logging.root.manager.loggerDict.pop(self.config.service, None)

    def add_bucket(self, name):
        self.s3.create_bucket(Bucket=name)
        self.s3.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
        return name

    def add_ledger(self, name):
        if self._on_moto:  # the stand-ins take any name for a table or a queue
            create_ledger(self.dynamodb, name)
        return name

    def add_queue(self, name):
        if self._on_moto:
            self.sqs.create_queue(QueueName=name)
        return f"https://sqs.us-east-1.amazonaws.com/123456789012/{name}"

    def configure(self, **changes):
        self.config = replace(self.config, **changes)
        self._monkeypatch.setenv(CONFIG_VARIABLE, json.dumps(asdict(self.config)))

    def publish(self, **storage):
        """Describes the stage in SSM as its stack would, so that the commands find it."""
        unused = dict.fromkeys(["function", "log_group", "poller"])
        types = self.config.known_types
        lifecycle = {"noncurrent_days": 19, "retention_days": RETENTION_DAYS}
        if storage.get("noncurrent_days", 19) is None:  # an existing bucket has none of ours
            lifecycle = {}
        described = {
            "storage": {"bucket": "payloads", "types": types} | lifecycle | storage,
            "operations": self.operations,
            f"consumers/{self.config.name}": asdict(self.config) | unused,
        }
        ssm = shared_session().client("ssm")
        for name, value in described.items():
            path = f"/claimcheck/app/test/{name}"
            ssm.put_parameter(Name=path, Value=json.dumps(value), Type="String", Overwrite=True)
        self._date_coverage()

    def _date_coverage(self):
        """As a deploy does, writes the parameter only if it has changed, since its date counts."""
        parts = ("prefix", "match", "ignore", "since")
        coverage = json.dumps({each: getattr(self.config, each) for each in parts})
        if self._coverage.get(name := self.config.coverage_parameter) != coverage:
            self._coverage[name] = coverage
            ssm = shared_session().client("ssm")
            ssm.put_parameter(Name=name, Value=coverage, Type="String", Overwrite=True)

    def cli(self, *arguments, expect=0, stdin=""):
        ran = invoke(*arguments, "--name=app", "--stage=test", stdin=stdin)
        assert expect in (None, ran.code), ran
        return ran

    def put(self, body=b"payload", key="claims/a.zip", tags="claim-type=auto", age=0, **more):
        more.setdefault("Metadata", {"sha256": hashlib.sha256(body).hexdigest()})
        more |= {"Tagging": tags} if tags else {}
        version = self.s3.put_object(Bucket="payloads", Key=key, Body=body, **more)["VersionId"]
        return s3_event("payloads", key, version, len(body), age)

    def deliver(self, handler, event, seconds=60, receives=1, attributes=None):
        """Whether the check was acknowledged."""
        body = event if isinstance(event, str) else json.dumps(event)
        real, on_aws = BaseClient._make_api_call, Setup.on_aws
        self.calls, self.pauses = [], []

        def without_sleep(*arguments, **options):
            worker = on_aws(*arguments, **options)
            return replace(
                worker,
                clock=lambda: worker.clock() + self.ahead + sum(self.pauses),
                sleep=lambda seconds: self.pauses.append(seconds),
            )

        def watched(client, operation, parameters):
            self.calls.append(operation)
            if operation in self.intercepts:
                return self.intercepts[operation](
                    lambda: real(client, operation, parameters), parameters
                )
            if operation == "ChangeMessageVisibility":
                return self.waits.append(parameters["VisibilityTimeout"])
            return real(client, operation, parameters)

        with (
            mock.patch.object(BaseClient, "_make_api_call", watched),
            mock.patch.object(Setup, "on_aws", without_sleep),
        ):
            records = [
                sqs_record(body, receives=receives) | {"messageAttributes": attributes or {}}
            ]
            reply = handler({"Records": records}, lambda_context(seconds))
        return not reply["batchItemFailures"]

    def take(self, url=None):
        """Removes the first message of the consumer's queue, or of another, and returns it."""
        url = url or self.config.queue_url
        reply = self.sqs.receive_message(QueueUrl=url, MessageAttributeNames=["All"])
        for message in reply.get("Messages", []):
            self.sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])
            return message
        return None

    def drain(self, handler, url=None, most=5000):
        """Delivers until the queue is empty, and returns all the calls. None may need a retry."""
        calls = []
        for _ in range(most):
            if not (message := self.take(url)):
                return calls
            assert self._deliver_message(handler, message)
            calls += self.calls
        raise AssertionError("the queue does not empty")

    def redrive(self, handler):
        """Sends the one dead letter back as an operator would, and delivers the check that this
        makes. Returns whether that check was acknowledged."""
        self.publish()
        assert len(self.cli("dlq", "redrive", "--json").items) == 1
        return self._deliver_message(handler, self.take())

    def _deliver_message(self, handler, message):
        given = message.get("MessageAttributes", {})
        attributes = {name: {"stringValue": x["StringValue"]} for name, x in given.items()}
        return self.deliver(handler, message["Body"], attributes=attributes)

    def fail(self, operation, code="InternalError", times=None):
        left = [times]

        def intercept(call, parameters):
            if left[0] == 0:
                return call()
            left[0] = left[0] and left[0] - 1
            raise aws_error(code, operation)

        self.intercepts[operation] = intercept

    def check(self, event):
        return Check.parse(json.dumps(event), "payloads")

    def row(self, event):
        check = self.check(event)
        identity = (check.key, check.version_id)
        return self.ledger.rows([identity])[identity]

    def apply(self, event, happening):
        """Applies a ledger's event to that upload's row, and says whether it was taken."""
        return not self.ledger.apply(self.row(event), happening).refused

    def restart(self, event, cause=Cause.REPLAY):
        """Starts the row again, and sends no check."""
        return self.apply(event, Restart(cause, self.row(event)))

    def store(self, event, **attributes):
        """Writes attributes as an earlier release might have."""
        always = Condition("attribute_exists(#key) OR attribute_not_exists(#key)")
        self.ledger.update(self.check(event).identity, Update(always, attributes))

    def end_lease(self, event):
        """Stands for time passing."""
        check = self.check(event)
        self.dynamodb.update_item(
            TableName=self.config.table,
            Key={"key": {"S": check.key}, "version_id": {"S": check.version_id}},
            UpdateExpression="SET lease_until = :past",
            ExpressionAttributeValues={":past": {"N": "1"}},
        )

    def letters(self):
        messages = self.sqs.receive_message(
            QueueUrl=self.config.dlq_url,
            MaxNumberOfMessages=10,
            MessageAttributeNames=["All"],
            VisibilityTimeout=0,
        ).get("Messages", [])
        return [
            {name: value["StringValue"] for name, value in each["MessageAttributes"].items()}
            | {"body": each["Body"]}
            for each in {message["MessageId"]: message for message in messages}.values()
        ]

    def reasons(self):
        return [letter["reason"] for letter in self.letters()]
