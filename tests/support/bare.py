"""One consumer's resources, made with plain calls: far quicker than a deploy."""

import json
import secrets
import subprocess
from dataclasses import MISSING, asdict, fields
from datetime import UTC, datetime

from claimcheck.model.checks import Check
from claimcheck.model.config import ConsumerConfig, OperationsConfig
from claimcheck.stage.deployment import Deployment, new_session
from claimcheck.stage.queues import depth, send_checks
from tests.support.rig import create_ledger
from tests.support.stage import CLAIMCHECK


class BareStage:
    def __init__(self, emulator, folder, consumer="slow", **options):
        self.emulator, self.folder, self.started = emulator, folder, []
        self.name = name = f"bare-{secrets.token_hex(4)}"
        with emulator.as_aws():
            self.deployment = Deployment(name, "dev", new_session())
            services = ("s3", "sqs", "dynamodb", "ssm")
            self.s3, self.sqs, dynamodb, ssm = map(self.deployment.client, services)
        self.s3.create_bucket(Bucket=name)
        self.s3.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
        create_ledger(dynamodb, name)
        queues = {
            x: self.sqs.create_queue(QueueName=f"{name}-{x}") for x in ("queue_url", "dlq_url")
        }
        urls = {field: made["QueueUrl"] for field, made in queues.items()}
        self.config = ConsumerConfig(
            app=name,
            stage="dev",
            name=consumer,
            bucket=name,
            table=name,
            known_types=["a"],
            **urls,
            **options,
        )
        described = {
            "storage": {"bucket": name, "types": ["a"], "noncurrent_days": 19},
            "operations": {x.name: "a" for x in fields(OperationsConfig) if x.default is MISSING},
            f"consumers/{consumer}": asdict(self.config)
            | dict.fromkeys(["function", "log_group", "poller"]),
        }
        for part, value in described.items():
            ssm.put_parameter(
                Name=f"/claimcheck/{name}/dev/{part}", Value=json.dumps(value), Type="String"
            )
        (self.consumer,) = self.deployment.consumers

    def put(self, text, id=None):
        key = f"claims/{id or secrets.token_hex(4)}"
        version = self.s3.put_object(Bucket=self.name, Key=key, Body=text.encode())["VersionId"]
        self.send(check := Check(self.name, key, version, len(text), datetime.now(UTC)))
        return check

    def send(self, check):
        send_checks(self.sqs, self.consumer, [check.to_body()])

    def row(self, check):
        return self.consumer.ledger.row(check)

    def depth(self):
        return depth(self.sqs, self.config.queue_url)

    def start(self, *arguments):
        """A command in the background. Its `said()` gives all that it has printed."""
        log = self.folder.parent / f"{self.name}-{len(self.started)}.log"
        marked = self.emulator.environment | {"TEST_FOLDER": str(self.folder)}
        with log.open("w") as file:
            process = subprocess.Popen(
                [*CLAIMCHECK, *arguments, "--name", self.name],
                cwd=self.folder,
                env=marked,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        process.said = log.read_text
        self.started.append(process)
        return process
