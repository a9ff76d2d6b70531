"""One simulated stage: its consumers, its services, and what was uploaded to it."""

import hashlib
import json
import random
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from botocore.exceptions import ClientError
from greenlet import getcurrent

from claimcheck.model.checks import Check
from claimcheck.model.config import CLAIM_DONE, ConsumerConfig, OperationsConfig, StorageConfig
from claimcheck.stage.deployment import Deployment
from claimcheck.testing.stand_ins.dynamodb import DynamoDB
from claimcheck.testing.stand_ins.s3 import S3
from claimcheck.testing.stand_ins.services import SSM, EventBridge
from claimcheck.testing.stand_ins.sqs import SQS
from simulation.faults import Client, Faults
from simulation.scheduler import START, Scheduler

BUCKET, INTAKE = "payloads", "intake"
MAX_ATTEMPTS, RETRY_SECONDS = 3, 15
SHAPES = [
    {"a": []},
    {"a": [], "b": []},
    {"a": [], "c": ["a"]},
    {"a": [], "b": [], "c": ["a", "b"], "d": ["c"]},
]
MODES = ["ordered", "ordered", "latest", "unordered"]
CALM_KINDS = [*["healthy"] * 7, "skipped", "rejected"]  # none of them is tried again
KINDS = [*CALM_KINDS, "flaky", "flaky", "failing", "crashing", "corrupt"]
CALM_TYPES = [*["auto"] * 7, "home", "home"]
TYPES = [*CALM_TYPES, "atuo", None]
RETENTION_DAYS, UNFINISHED_DAYS = 30, 90


@dataclass
class Upload:
    check: Check
    body: bytes
    kind: str
    victim: str  # the consumer whose handler that kind affects
    type: str | None
    completed_at: float


class World:
    def __init__(self, seed: int, *, calm: bool = False, max_receives: int = 0) -> None:
        self.calm = calm  # the same stage, with no fault and no operator
        self.rng = rng = random.Random(seed)
        self.scheduler = scheduler = Scheduler()
        self.lines: list[tuple[float, Any, str]] = []
        self.violation: tuple[str, str] | None = None  # what, and of which version
        self.counts: Counter[str] = Counter()
        self.uploads: dict[str, Upload] = {}
        # Each consumer and version that has lost a check through no fault of ours.
        self.excused: set[tuple[str, str]] = set()
        self.unwoken: set[tuple[str, str]] = set()  # each that so lost its wake of the next
        self.deleted: set[str] = set()  # keys that were given a delete marker
        self.offered: set[tuple[str, str]] = set()  # each whose rule matched an event
        self.paused: set[str] = set()
        self.expired: dict[tuple[str, str], str | None] = {}  # the last state of such a row
        self.on_row_expiry: Callable[[str, str], None] = lambda consumer, version: None
        self.faults = Faults(rng, scheduler, self.trace)
        self.faults.active = not calm

        def clock() -> float:
            return scheduler.now

        page = rng.choice([2, 3, 1000])
        self.s3, self.sqs, self.dynamodb = S3(clock, page), SQS(clock), DynamoDB(page)
        self.events = EventBridge(clock, self._carry)
        self.ssm = SSM(clock)
        services = {
            "ssm": self.ssm,
            "s3": self.s3,
            "sqs": self.sqs,
            "dynamodb": self.dynamodb,
            "events": self.events,
        }
        self.clients = {k: Client(x, self.faults, scheduler.sleep) for k, x in services.items()}
        shape = rng.choice(SHAPES)
        self.max_receives = max_receives or rng.choice([8, 20, 100])
        self.configs = {name: self.consumer(name, shape) for name in shape}
        self.operations = OperationsConfig(
            dashboard_url="",
            sweep_function="",
            sweep_failed_alarm="",
            sweep_log_group="",
            sweep_machine="",
        )
        self.deployment = self._deployment(deletes=rng.random() < 0.5)

    def trace(self, text: str) -> None:
        self.lines.append((self.scheduler.now - START, getcurrent(), text))

    def fail(self, what: str, version: str = "") -> None:
        if not self.violation:
            self.violation, self.scheduler.stopped = (what, version), True
            self.trace(f"VIOLATION: {what}")

    def upload(self, key: str) -> None:
        rng = self.rng
        kind, body = rng.choice(CALM_KINDS if self.calm else KINDS), rng.randbytes(8)
        type = rng.choice(CALM_TYPES if self.calm else TYPES)
        digest = hashlib.sha256(b"other" if kind == "corrupt" else body).hexdigest()
        labels = {"Metadata": {"sha256": digest}, "Tagging": f"claim-type={type}" if type else ""}
        if self.calm or rng.random() < 0.85:
            id = self.s3.put_object(BUCKET, key, body, **labels)["VersionId"]
            self.uploaded(key, id, body, kind, type)
            return
        # A multipart upload takes its place when it starts, so it can appear behind newer ones.
        upload = {"Bucket": BUCKET, "Key": key}
        upload |= self.s3.create_multipart_upload(**upload, **labels)
        parts = {"Parts": [{"PartNumber": 1} | self.s3.upload_part(1, body, **upload)]}

        def complete() -> None:
            with suppress(ClientError):  # an erasure has aborted it
                id = self.s3.complete_multipart_upload(parts, **upload)["VersionId"]
                self.counts["late uploads"] += id != self.versions_of(key, id)[-1]
                self.uploaded(key, id, body, kind, type)

        self.scheduler.call_at(self.scheduler.now + rng.choice([20, 600]) * rng.random(), complete)

    def delete(self, key: str) -> None:
        self.s3.delete_object(BUCKET, key)
        self.deleted.add(key)
        self.counts["delete markers"] += 1
        self.trace(f"{key} is given a delete marker")

    def versions_of(self, key: str, *more: str) -> list[str]:
        """All that were ever uploaded, oldest first."""
        own = (id for id, upload in self.uploads.items() if upload.check.key == key)
        return sorted([*own, *more], key=rank)

    def around(self, version: str) -> tuple[list[str], list[str]]:
        """Its key's older versions, and the newer."""
        own = self.versions_of(self.uploads[version].check.key)
        return own[: own.index(version)], own[own.index(version) + 1 :]

    def is_stored(self, version: str) -> bool:
        return self.uploads[version].check.identity in self.s3.buckets[BUCKET]

    def uploaded(self, key: str, id: str, body: bytes, kind: str, type: str | None) -> None:
        rng, stored = self.rng, self.s3.buckets[BUCKET][key, id]
        check = Check(BUCKET, key, id, len(body), stored.time)
        victim = rng.choice(list(self.configs))
        self.uploads[id] = Upload(check, body, kind, victim, type, self.scheduler.now)
        self.trace(f"{key} {id} is uploaded: {type}, {kind} for {victim}")
        if type is None:
            late = self.scheduler.now + rng.uniform(0, 80)
            self.scheduler.call_at(late, lambda: stored.tags.setdefault("claim-type", "auto"))
        detail = json.dumps(json.loads(check.to_body())["detail"])
        self.events.put_events(
            [{"Source": "aws.s3", "DetailType": "Object Created", "Detail": detail}]
        )

    def state(self, consumer: str, version: str) -> str | None:
        item = self.dynamodb.tables[consumer].get(self.uploads[version].check.identity)
        if item and "state" in item:
            return str(item["state"]["S"])
        return self.expired.get((consumer, version))

    def next_steps(self, consumer: str) -> list[str]:
        return [name for name, config in self.configs.items() if consumer in config.after]

    def _carry(self, url: str, body: str) -> None:
        version = version_in(body)
        if not self.uploads[version].check.key.startswith(self.configs[url].prefix):
            return
        self.offered.add((url, version))
        if not (delays := self.faults.delays()):
            self.excused.add((url, version))
            self.trace(f"an event of {version} for {url} is lost")
        for delay in delays:
            self.scheduler.call_at(
                self.scheduler.now + delay, lambda: self.sqs.send_message(url, body)
            )

    def coverage_date(self, consumer: str) -> float:
        return START

    def consumer(self, name: str, shape: dict[str, list[str]]) -> ConsumerConfig:
        worker, after = self.rng.random() < 0.2, shape[name]
        announced = {"detail-type": [CLAIM_DONE], "detail": {"consumer": after}}
        self.events.rules.append((announced if after else {"source": ["aws.s3"]}, name))
        self.sqs.redrive[name] = f"{name}-dlq", self.max_receives
        config = ConsumerConfig(
            versions=self.rng.choice(MODES),
            retention_days=RETENTION_DAYS,
            unfinished_days=UNFINISHED_DAYS,
            app="app",
            stage="simulated",
            name=name,
            bucket=BUCKET,
            queue_url=name,
            dlq_url=f"{name}-dlq",
            table=name,
            output_bucket=name,
            known_types=["auto", "home"],
            types=["auto"] if name == "a" else None,
            timeout_seconds=120 if worker else 30,
            lease_seconds=30 if worker else None,
            max_attempts=MAX_ATTEMPTS,
            retry_base_seconds=RETRY_SECONDS,
            retry_max_seconds=60,
            tag_wait_seconds=60,
            after={each: {"table": each, "output_bucket": each} for each in after},
            announce=any(name in upstreams for upstreams in shape.values()),
        )
        self.trace(f"{name} is {config.versions}, after {after}")
        return config

    def _deployment(self, *, deletes: bool) -> Deployment:
        unused = dict.fromkeys(["function", "log_group", "poller"])
        operations = asdict(self.operations)
        description = {f"consumers/{k}": asdict(x) | unused for k, x in self.configs.items()}
        description["operations"] = operations | {"delete_after_done_hours": 0 if deletes else None}
        description |= {f"coverage/{x}": {"changed_at": START, "changes": 0} for x in self.configs}
        deployment = Deployment("app", "simulated", None)
        vars(deployment).update(
            _clients=self.clients,
            _description=description,
            storage=StorageConfig(
                bucket=BUCKET,
                types=["auto", "home"],
                noncurrent_days=19,
                retention_days=RETENTION_DAYS,
                unfinished_days=UNFINISHED_DAYS,
            ),
            refresh=lambda: None,  # its consumers never change
        )
        return deployment


def rank(version: str) -> int:
    """Its place in S3's listing, by which the stand-in numbers it."""
    return int(version[1:])


def version_in(body: str) -> str:
    detail = json.loads(body)["detail"]
    return str(detail.get("version_id") or detail["object"]["version-id"])
