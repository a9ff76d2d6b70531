"""A stage over months: what AWS lets expire, what deploys change, and an intake."""

import json
import math
from dataclasses import asdict, replace
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from claimcheck.model.config import ConsumerConfig, StorageConfig, parameter_path
from claimcheck.stage.deployment import Deployment
from simulation.faults import Client
from simulation.world import BUCKET, INTAKE, RETENTION_DAYS, UNFINISHED_DAYS, World

DAY = 86_400
QUEUE_DAYS = 14
_PATH = parameter_path("app", "simulated")


def midnight_after(moment: float, days: int) -> float:
    """When a lifecycle rule of that many days falls due."""
    return (moment // DAY + 1 + days) * DAY


class AgingWorld(World):
    def __init__(self, seed: int) -> None:
        super().__init__(seed, max_receives=100)
        self.noncurrent_days = self.rng.choice([1, 19, 19])
        self.faults.losses = self.rng.choice([0.1, 0.3])
        self.replaced_at: dict[str, float] = {}  # when each version stopped being current
        self._added = 0
        mappings = SimpleNamespace(get_event_source_mapping=self._mapping)
        self.clients["lambda"] = Client(mappings, self.faults, self.scheduler.sleep)
        storage = StorageConfig(
            bucket=BUCKET,
            types=["auto", "home"],
            noncurrent_days=self.noncurrent_days,
            retention_days=RETENTION_DAYS,
            unfinished_days=UNFINISHED_DAYS,
        )
        self._put("storage", asdict(storage))
        self._put("operations", asdict(self.operations))
        self.intake = replace(
            self.configs["a"],
            **dict.fromkeys(["name", "queue_url", "table"], INTAKE),
            dlq_url=f"{INTAKE}-dlq",
            intake={"buckets": [], "type": "auto"},
            versions="unordered",
            timeout_seconds=30,
            lease_seconds=None,
            output_bucket=None,
            announce=False,
        )
        for config in [*self.configs.values(), self.intake]:
            self._describe(config)

    def read_deployment(self) -> Deployment:
        """As the sweep's function reads it, from the parameters."""
        deployment = Deployment("app", "simulated", None, results=False)
        vars(deployment)["_clients"] = self.clients
        return deployment

    def _mapping(self, UUID: str) -> dict[str, str]:
        return {"State": "Disabled" if UUID in self.paused else "Enabled"}

    # Deploys.

    def add_consumer(self) -> None:
        self._added += 1
        name, rng = f"new{self._added}", self.rng
        after = rng.choice([[], [rng.choice(list(self.configs))]])
        config = self.consumer(name, {name: after})
        for each in after:
            self.configs[each] = replace(self.configs[each], announce=True)
            self._describe(self.configs[each])
            config = replace(config, prefix=self.configs[each].prefix)
        self.configs[name] = config
        self._describe(config)
        self.counts["consumers added"] += 1

    def remove_consumer(self) -> None:
        if last := [name for name in self.configs if name != "a" and not self.next_steps(name)]:
            del self.configs[name := self.rng.choice(last)]
            self.events.rules[:] = [rule for rule in self.events.rules if rule[1] != name]
            for part in ("consumers", "coverage"):
                del self.ssm.parameters[f"{_PATH}/{part}/{name}"]
            self.paused.discard(name)
            self.trace(f"{name} is removed")
            self.counts["consumers removed"] += 1

    def change_prefix(self) -> None:
        """A step covers only what all its upstreams do."""
        chosen = self.rng.choice([name for name, x in self.configs.items() if not x.after])
        wanted = "" if self.configs[chosen].prefix else "claims/a"
        self.counts["prefixes narrowed" if wanted else "prefixes widened"] += 1
        for name, config in self.configs.items():
            own = wanted if name == chosen else config.prefix
            prefix = max((self.configs[x].prefix for x in config.after), key=len, default=own)
            if prefix != config.prefix:
                self.configs[name] = replace(config, prefix=prefix)
                self._describe(self.configs[name])
                self.trace(f"{name} now covers {prefix!r}")

    def _describe(self, config: ConsumerConfig) -> None:
        name, now = config.name, self.scheduler.now
        more = {"function": name, "log_group": name, "poller": name}
        self._put(f"consumers/{name}", asdict(config) | more)
        self.dynamodb.made_at.setdefault(name, now)
        if self._put(f"coverage/{name}", {"prefix": config.prefix}):
            self.covered_since[name] = now

    def _put(self, name: str, value: dict[str, Any]) -> bool:
        """CloudFormation leaves a parameter alone unless it has changed."""
        path, text = f"{_PATH}/{name}", json.dumps(value)
        if changed := self.ssm.parameters.get(path) != text:
            self.ssm.put_parameter(path, text, Overwrite=True)
        return changed

    # Expiry.

    def expire(self) -> None:
        """All that AWS would have removed by now."""
        now = self.scheduler.now
        for url, queue in self.sqs.queues.items():
            for id in [id for id, x in queue.items() if now - x.sent_at >= QUEUE_DAYS * DAY]:
                del queue[id]
                self.trace(f"a message expires in {url}")
                self.counts["letters expired" if url.endswith("-dlq") else "checks expired"] += 1
        for name, table in self.dynamodb.tables.items():
            for identity, item in list(table.items()):
                if float(item.get("expires_at", {}).get("N", math.inf)) <= now:
                    self.on_row_expiry(name, identity[1])
                    del table[identity]
                    self.trace(f"the row of {identity[1]} expires for {name}")
                    self.counts["rows expired"] += 1
        for key in sorted({key for key, _ in self.s3.buckets[BUCKET]}):
            self._apply_the_lifecycle(key)

    def _apply_the_lifecycle(self, key: str) -> None:
        now, newest = self.scheduler.now, self.history(key)[0]
        if not newest.is_marker and now >= midnight_after(newest.time.timestamp(), RETENTION_DAYS):
            self.s3.delete_object(BUCKET, key)
            self.trace(f"{key} is hidden by the lifecycle")
        self.note_replacements(key)
        last_resort = self.noncurrent_days + UNFINISHED_DAYS
        for each in self.history(key)[1:]:
            if now >= midnight_after(self.replaced_at[each.version_id], last_resort):
                self.s3.delete_object(BUCKET, key, each.version_id)
                self.counts["payloads expired"] += not each.is_marker
        if len(left := self.history(key)) == 1 and left[0].is_marker:
            self.s3.delete_object(BUCKET, key, left[0].version_id)

    def note_replacements(self, key: str) -> None:
        """S3 counts a noncurrent version's days from when its successor was made.

        A slow upload is dated by its start, so it can become an earlier successor.
        """
        successor: datetime | None = None
        for each in self.history(key):
            if successor:
                known = self.replaced_at.get(each.version_id, successor.timestamp())
                self.replaced_at[each.version_id] = min(known, successor.timestamp())
            successor = each.time
