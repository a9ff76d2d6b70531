"""One simulated stage: its consumers, its services, and what was uploaded to it."""

import hashlib
import json
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from types import SimpleNamespace
from typing import Any

from botocore.exceptions import ClientError
from greenlet import getcurrent

from claimcheck.ledger.codec import BOOKMARK, Item
from claimcheck.model.checks import NULL_VERSION, Check
from claimcheck.model.config import (
    CLAIM_DONE,
    ConsumerConfig,
    OperationsConfig,
    StorageConfig,
    describe_upstreams,
)
from claimcheck.stage.deployment import Deployment
from claimcheck.testing.stand_ins.dynamodb import DynamoDB
from claimcheck.testing.stand_ins.s3 import S3, Stored
from claimcheck.testing.stand_ins.services import SSM, EventBridge
from claimcheck.testing.stand_ins.sqs import SQS
from simulation.faults import Client, Faults
from simulation.scheduler import START, Actor, Scheduler
from simulation.writes import text_of

BUCKET, INTAKE = "payloads", "intake"
MAX_ATTEMPTS, RETRY_SECONDS = 3, 15
SHAPES = [
    {"a": []},
    {"a": [], "b": []},
    {"a": [], "c": ["a"]},
    {"a": [], "b": [], "c": ["a", "b"], "d": ["c"]},
    # Uneven branches, as in extract -> net, tax -> round -> invoice.
    {"a": [], "b": ["a"], "c": ["a"], "d": ["c"], "e": ["b", "d"]},
]
MODES = ["ordered", "ordered", "latest", "unordered"]
CALM_KINDS = [*["healthy"] * 7, "skipped", "rejected"]  # none of them is tried again
KINDS = [*CALM_KINDS, "flaky", "flaky", "failing", "crashing", "corrupt"]
CALM_TYPES = [*["auto"] * 7, "home", "home"]
TYPES = [*CALM_TYPES, "atuo", None]
RETENTION_DAYS, UNFINISHED_DAYS = 30, 90
LONGEST_WAIT = 3 * 3600  # in place of days, which would cost a hundred checks each


@dataclass
class Upload:
    check: Check
    body: bytes
    kind: str
    victim: str  # the consumer whose handler that kind affects
    type: str | None
    completed_at: float


class World:
    shapes = SHAPES

    def __init__(
        self, seed: int, *, calm: bool = False, max_receives: int = 0, deletes: bool | None = None
    ) -> None:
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
        self.unlettered: set[tuple[str, str]] = set()  # each that a deploy has shown as dead again
        self.deleted: set[str] = set()  # keys that were given a delete marker
        self.offered: set[tuple[str, str]] = set()  # each whose rule matched an event
        self.stalled_uploads: dict[str, Callable[[], None]] = {}  # what ends each, by key
        self.paused: set[str] = set()
        self.covered_since: dict[str, float] = defaultdict(lambda: START)
        self.modes: dict[str, set[str]] = defaultdict(set)  # each `versions` that a consumer had
        self.added_upstreams: dict[str, set[str]] = defaultdict(set)  # by a deploy, to each step
        self.deployed_at = 0.0  # when a deploy last changed the consumers
        self.tagged_at: dict[str, float] = defaultdict(float)  # by version
        self.taken_back_at: dict[str, float] = defaultdict(float)  # by key
        # By key: when its versions or markers last changed, when a person last did anything to it,
        # and when each delivery, or anyone else, last changed anything about it.
        self.rearranged_at: dict[str, float] = defaultdict(float)
        self.prompted_at: dict[str, float] = defaultdict(float)
        self._stirred_at: dict[str, dict[object, float]] = defaultdict(dict)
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
        self._put_tags, self.s3.put_object_tagging = self.s3.put_object_tagging, self._tagging
        self._services = services = {
            "ssm": self.ssm,
            "s3": self.s3,
            "sqs": self.sqs,
            "dynamodb": self.dynamodb,
            "events": self.events,
        }
        self.clients = {k: Client(x, self.faults, scheduler.sleep) for k, x in services.items()}
        shape = rng.choice(self.shapes)
        self.max_receives = max_receives or rng.choice([8, 20, 100])
        self.configs: dict[str, ConsumerConfig] = {}
        for name in shape:
            self.configs[name] = self.consumer(name, shape)
        self.operations = OperationsConfig(
            dashboard_url="",
            sweep_function="",
            sweep_failed_alarm="",
            sweep_log_group="",
            sweep_machine="",
        )
        self._deletes = rng.random() < 0.5 if deletes is None else deletes
        self.deployment = self.described(self.clients)
        self.key_piece = rng.choice([4, 6, 500])  # the sweep takes a larger key in pieces
        self._describe_table, self.dynamodb.describe_table = (
            self.dynamodb.describe_table,
            self._sized,
        )

    def trace(self, text: str) -> None:
        self.lines.append((self.scheduler.now - START, getcurrent(), text))

    def watch_rows(self, written: Callable[[str, Item, Item], None]) -> None:
        """Shows a judge each write to a ledger. The sweep's bookmark is no row."""

        def on_write(consumer: str, old: Item, new: Item) -> None:
            if (text_of(new, "key"), text_of(new, "version_id")) != BOOKMARK:
                written(consumer, old, new)

        self.dynamodb.on_write = on_write

    def _sized(self, TableName: str) -> Any:
        """A large ledger is scanned in segments."""
        size = self.rng.choice([0, 0, 0, 10**9])
        return {"Table": self._describe_table(TableName)["Table"] | {"TableSizeBytes": size}}

    def fail(self, what: str, version: str = "") -> None:
        if not self.violation:
            self.violation, self.scheduler.stopped = (what, version), True
            self.trace(f"VIOLATION: {what}")

    # A subject is what a delivery or a command is about: here a version, and for a mirror a key.

    @property
    def subjects(self) -> list[str]:
        return list(self.uploads)

    def subject_of(self, body: str) -> str:
        return version_in(body)

    def related_to(self, subject: str) -> list[str]:
        """The subjects whose lines belong in the trace of a violation that concerns this one."""
        return self.versions_of(self.key_of(subject))

    # What users do.

    def upload(self, key: str, *, stalls: bool = False) -> None:
        """One that `stalls` ends only through `stalled_uploads`, and then fails with `a`."""
        rng = self.rng
        kind, body = rng.choice(CALM_KINDS if self.calm else KINDS), rng.randbytes(8)
        type = rng.choice(CALM_TYPES if self.calm else TYPES)
        if stalls:
            kind, type = "failing", "auto"
        digest = hashlib.sha256(b"other" if kind == "corrupt" else body).hexdigest()
        labels = {"Metadata": {"sha256": digest}, "Tagging": f"claim-type={type}" if type else ""}
        if not stalls and (self.calm or rng.random() < 0.85):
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
                if stalls:
                    self.uploads[id].victim = "a"

        if stalls:
            self.stalled_uploads[key] = complete
            return
        self.scheduler.call_at(self.scheduler.now + rng.choice([20, 600]) * rng.random(), complete)

    def delete(self, key: str) -> None:
        self.s3.delete_object(BUCKET, key)
        self.deleted.add(key)
        self.counts["delete markers"] += 1
        self.trace(f"{key} is given a delete marker")
        self.rearranged(key)

    def take_back(self, key: str) -> None:
        """Deletes the key's newest entry for good: an undelete of a marker, or else a rollback."""
        if len(listed := self.history(key)) > 1:
            what = "undeletes" if listed[0].is_marker else "rollbacks"
            self.trace(f"{key} loses {listed[0].version_id}, so {listed[1].version_id} is current")
            self.counts[what] += 1
            self.taken_back_at[key] = self.scheduler.now
            self.s3.delete_object(BUCKET, key, listed[0].version_id)
            self.rearranged(key)

    def _tagging(self, **request: Any) -> Any:
        self.tagged(request["VersionId"])
        return self._put_tags(**request)

    # Who has touched a key, and when. A judge holds an actor only to what it could have seen.

    def tagged(self, version: str) -> None:
        self.tagged_at[version] = self.scheduler.now
        self.prompt(self.key_of(version))

    def rearranged(self, key: str) -> None:
        self.rearranged_at[key] = self.scheduler.now
        self.prompt(key)

    def prompt(self, key: str) -> None:
        self.prompted_at[key] = self.scheduler.now
        self.stir(key, None)

    def stir(self, key: str, by: object) -> None:
        self._stirred_at[key][by] = self.scheduler.now

    def is_quiet_for(self, delivery: Actor) -> bool:
        """Whether nobody else has changed anything about its key since the delivery began."""
        stirred = self._stirred_at[self.key_of(delivery.version)].items()
        return all(at < delivery.began for by, at in stirred if by is not delivery.facts)

    # The bucket and the ledgers, as they are now.

    def key_of(self, version: str) -> str:
        return self.uploads[version].check.key

    def history(self, key: str) -> list[Stored]:
        """Its versions and markers, newest first."""
        own = (x for x in self.s3.buckets[BUCKET].values() if x.key == key)
        return sorted(own, key=lambda each: -each.number)

    def current_version(self, key: str) -> str | None:
        return next((x.version_id for x in self.history(key)[:1] if not x.is_marker), None)

    def is_deleted(self, key: str, since: float = math.inf) -> bool:
        """Whether it is, and has been ever since then."""
        return any(x.is_marker for x in self.history(key)[:1]) and self.rearranged_at[key] < since

    def type_of(self, version: str) -> str | None:
        stored = self.s3.buckets[BUCKET].get(self.uploads[version].check.identity)
        return stored.tags.get("claim-type") if stored else None

    def queued_behind(self, consumer: str, version: str) -> list[str]:
        """The versions that wait for that one, and that its row names."""

        def stored(name: str, of: str) -> str | None:
            return text_of(self.dynamodb.tables[consumer].get((self.key_of(of), of), {}), name)

        listed = json.loads(stored("followers", version) or "[]")
        # A null stands for followers that the row has no room to name.
        named = self.around(version)[1] if None in listed else [each[0] for each in listed]
        return [each for each in named if stored("ahead", each) == version]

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
        self.rearranged(key)

        def tag_late() -> None:
            stored.tags.setdefault("claim-type", "auto")
            self.tagged(id)

        if type is None:
            self.scheduler.call_at(self.scheduler.now + rng.uniform(0, 80), tag_late)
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
        return self.covered_since[consumer]

    def rule(self, name: str, after: list[str]) -> tuple[dict[str, Any], str]:
        announced = {"detail-type": [CLAIM_DONE], "detail": {"consumer": after}}
        return announced if after else {"source": ["aws.s3"]}, name

    def consumer(self, name: str, shape: dict[str, list[str]]) -> ConsumerConfig:
        worker, after = self.rng.random() < 0.2, shape[name]
        upstreams = [self.configs[each] for each in after]
        self.events.rules.append(self.rule(name, after))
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
            types=["auto"] if name == "a" or any(each.types for each in upstreams) else None,
            timeout_seconds=120 if worker else 30,
            lease_seconds=30 if worker else None,
            max_attempts=MAX_ATTEMPTS,
            retry_base_seconds=RETRY_SECONDS,
            retry_max_seconds=60,
            tag_wait_seconds=60,
            max_wait_days=LONGEST_WAIT / 86_400,
            after=describe_upstreams(upstreams),
            announce=any(name in earlier for earlier in shape.values()),
        )
        self.trace(f"{name} is {config.versions}, after {after}")
        self.modes[name].add(config.versions)
        return config

    def undisturbed_deployment(self) -> Deployment:
        """Its calls take no time, and meet no fault."""
        direct = SimpleNamespace(
            call=lambda service, name, request: getattr(service, name)(**request)
        )
        services = self._services.items()
        return self.described({k: Client(x, direct, lambda seconds: None) for k, x in services})

    def described(self, clients: dict[str, Client]) -> Deployment:
        """The stage as a command would read it now."""
        unused = dict.fromkeys(["function", "log_group", "poller"])
        operations = asdict(self.operations)
        description = {f"consumers/{k}": asdict(x) | unused for k, x in self.configs.items()}
        hours = 0 if self._deletes else None
        description["operations"] = operations | {"delete_after_done_hours": hours}
        for name in self.configs:
            since = self.coverage_date(name)
            description[f"coverage/{name}"] = {"changed_at": since, "changes": int(since > START)}
        deployment = Deployment("app", "simulated", None)
        vars(deployment).update(
            _clients=clients,
            _description=description,
            storage=StorageConfig(
                bucket=BUCKET,
                types=["auto", "home"],
                noncurrent_days=19,
                retention_days=RETENTION_DAYS,
                unfinished_days=UNFINISHED_DAYS,
            ),
            refresh=lambda: None,  # a deploy makes a new one
        )
        return deployment


def rank(version: str) -> float:
    """Its place in S3's listing, by which the stand-in numbers it. No play uploads after `null`."""
    return math.inf if version == NULL_VERSION else int(version[1:])


def version_in(body: str) -> str:
    detail = json.loads(body)["detail"]
    return str(detail.get("version_id") or detail["object"]["version-id"])
