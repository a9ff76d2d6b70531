"""A stage on the emulator, reached as its users reach it."""

import io
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import boto3
import requests
from botocore.client import BaseClient

from claimcheck.cli.main import run
from claimcheck.model.states import FINAL
from claimcheck.ops.scan import scan
from claimcheck.stage.deployment import Deployment, new_session
from claimcheck.stage.queues import depth
from claimcheck.stage.status import status

CLAIMCHECK = [sys.executable, "-m", "claimcheck.cli"]


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def items(self):
        return self.json["items"]


def invoke(*arguments, stdin=""):
    out, err, code = io.StringIO(), io.StringIO(), None
    typed = io.TextIOWrapper(io.BytesIO(stdin.encode()))
    with redirect_stdout(out), redirect_stderr(err), mock.patch("sys.stdin", typed):
        try:
            run([str(each) for each in arguments])
        except SystemExit as exit:
            code = exit.code
    return Ran(code, out.getvalue(), err.getvalue())


def shell(*arguments, cwd, env=None):
    done = subprocess.run(
        [*CLAIMCHECK, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True
    )
    return Ran(done.returncode, done.stdout, done.stderr)


def eventually(look, seconds=120):
    """The limit is only there so that a failure ends."""
    deadline = time.monotonic() + seconds
    while not (seen := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return seen


@contextmanager
def deployed(app, *flags, env=None):
    """A new emulator, with the app in that folder deployed on it."""
    from claimcheck.local.emulator import Emulator  # the quick tests import this module too

    emulator = Emulator.start(app / ".claimcheck" / "local", tied=True)
    try:
        local_up(app, *flags, env=env)
        yield emulator
    finally:
        emulator.stop()


def local_up(app, *flags, env=None):
    up = shell("local", "up", *flags, cwd=app, env=env)
    assert up.code == 0, up.err


def add_consumer(app, name, handler, **options):
    """To a copy of the worked case."""
    (folder := app / "functions" / name).mkdir()
    (folder / "handler.py").write_text(handler)
    (folder / "aws-services.txt").write_text("s3")  # unpacks faster
    source, end = (app / "app.py").read_text(), "    return claims\n"
    assert source.count(end) == 1
    line = f"    claims.add_consumer({name!r}, code='functions/{name}', **{options!r})\n"
    (app / "app.py").write_text(source.replace(end, line + end))


def _short_polls():
    """Reading a DLQ ends with two empty long polls. The emulator's short poll misses nothing."""
    call = BaseClient._make_api_call

    def at_once(client, operation, parameters):
        shortened = {"WaitTimeSeconds": 0} if operation == "ReceiveMessage" else {}
        return call(client, operation, parameters | shortened)

    return mock.patch.object(BaseClient, "_make_api_call", at_once)


class Stage:
    """Its own clients are the account's administrator. Commands run under a managed policy."""

    def __init__(self, emulator, name):
        self.emulator = emulator
        self.name = name
        with emulator.as_aws():
            self._session = boto3.Session()
            self.deployment = Deployment(name, "dev", new_session())
            self.s3, self.sqs = self._session.client("s3"), self._session.client("sqs")
            self.bucket = self.deployment.bucket
            self.deployment.client("s3"), self.deployment.client("sqs"), self.deployment.consumers
            self.credentials = {
                "operator": self._user(self.policies("Operate")),
                "producer": self._user(self.policies("Upload claims to")),
                "nobody": self._user([]),
            }

    def policies(self, purpose):
        iam = self.client("iam")
        listed = [each["Arn"] for each in iam.list_policies(Scope="Local")["Policies"]]
        wanted = f"{purpose} {self.name} dev"
        return [
            x for x in listed if iam.get_policy(PolicyArn=x)["Policy"].get("Description") == wanted
        ]

    def sweep(self, **options):
        """By the real state machine, and over everything, as the command does it."""
        machines = self.client("stepfunctions")
        run = machines.start_execution(
            stateMachineArn=self.deployment.operations.sweep_machine,
            input=json.dumps({"older_than": 0, "everything": True} | options),
        )["executionArn"]

        def ended():
            described = machines.describe_execution(executionArn=run)
            return described["status"] != "RUNNING" and described

        outcome = eventually(ended, 300)
        assert outcome["status"] == "SUCCEEDED", outcome
        return json.loads(outcome["output"])

    def subscribe_to_alarms(self):
        url = self.sqs.create_queue(QueueName=f"{self.name}-alarms")["QueueUrl"]
        queue = self.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["QueueArn"])
        self.client("sns").subscribe(
            TopicArn=self.deployment.operations.alarm_topic,
            Protocol="sqs",
            Endpoint=queue["Attributes"]["QueueArn"],
        )

    def row(self, consumer, key):
        """The key's only row, as the table holds it. None if it has none."""
        (row,) = list(self.deployment.consumer(consumer).ledger.rows_for_key(key)) or [None]
        return row

    def lose_letters(self, consumer, key):
        """As if they had expired. Other tests' letters stay."""
        with scan(self.sqs, self.config(consumer), print) as found:
            found.delete([x for x in found.letters.values() if x.check and x.check.key == key])

    def _user(self, policies):
        iam, user = self.client("iam"), f"user-{time.time_ns()}"
        iam.create_user(UserName=user)
        for policy in policies:
            iam.attach_user_policy(UserName=user, PolicyArn=policy)
        return self.keys_of(user)

    def keys_of(self, user):
        key = self.client("iam").create_access_key(UserName=user)["AccessKey"]
        return {
            "AWS_ACCESS_KEY_ID": key["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": key["SecretAccessKey"],
        }

    def client(self, service):
        with self.emulator.as_aws():
            return self._session.client(service)

    def environment(self, who="operator"):
        return self.emulator.environment | self.credentials[who]

    def acting_as(self, who):
        return mock.patch.dict(os.environ, self.environment(who), clear=True)

    def cli(self, *arguments, who="operator", expect=0, stdin=""):
        with self.acting_as(who), _short_polls():
            ran = invoke(*arguments, "--name", self.name, stdin=stdin)
        assert expect in (None, ran.code), ran
        return ran

    def http(self):
        session = requests.Session()
        session.trust_env, session.verify = False, self.environment()["AWS_CA_BUNDLE"]
        return session

    def config(self, consumer):
        return self.deployment.consumer(consumer).config

    def put(self, key, body=b"payload", type="home", **more):
        more |= {"Tagging": f"claim-type={type}"} if type else {}
        return self.s3.put_object(Bucket=self.bucket, Key=key, Body=body, **more)["VersionId"]

    def settled(self, claim, consumer, states=(*FINAL, "dead")):
        """That consumer's status for each version, newest first, once all have ended."""

        def look():
            own = [each for each in status(self.deployment, claim) if each.consumer == consumer]
            return all(each.state in states for each in own) and own

        return eventually(look)

    def output(self, consumer, state):
        bucket = self.config(consumer).output_bucket
        return self.s3.get_object(Bucket=bucket, Key=state.result["output_key"])["Body"].read()

    def depth(self, url):
        return depth(self.sqs, url).total

    def letters(self, *filters):
        return self.cli("dlq", "list", *filters, "--json", expect=None).items

    def log(self, consumer):
        pages = self.client("logs").get_paginator("filter_log_events")
        pages = pages.paginate(logGroupName=self.deployment.consumer(consumer).log_group)
        lines = [event["message"] for page in pages for event in page["events"]]
        assert len(lines) < 10_000, "the emulator returns no more, so this log is cut short"
        return lines

    def outcomes(self, consumer):
        """(key, version id, outcome) for each delivery."""
        lines = [json.loads(line) for line in self.log(consumer) if '"outcome"' in line]
        return [(line.get("key"), line.get("version_id"), line["outcome"]) for line in lines]


def processes_using(folder):
    """The ids of live processes whose command or environment names the folder."""
    listed = subprocess.check_output(["ps", "axeww", "-o", "pid=,command="]).splitlines()
    assert any(b"PATH=" in line for line in listed), "ps shows no environments"
    return [int(line.split()[0]) for line in listed if bytes(folder) in line]
