"""A stage with a folder's consumer, and one whose files are split into parts."""

import hashlib
import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

from claimcheck.model.config import ConsumerConfig
from claimcheck.stage.deployment import Deployment
from simulation.aging import midnight_after
from simulation.faults import Client
from simulation.mirrors.world import MirrorWorld
from simulation.sets.timeline import Timeline
from simulation.world import BUCKET, RETENTION_DAYS, World

MARKER = "_SUCCESS"
PRIVATE = "secret"  # starts every part's name, so that any trace of one can be found


class SetWorld(MirrorWorld):
    """Users change its keys as they do a mirror's, and every consumer takes every type."""

    def __init__(self, seed: int) -> None:
        self.current_ids: dict[str, Timeline] = defaultdict(Timeline)  # by key
        self.uploaded_at: dict[str, float] = {}  # by version
        self.expired_keys: set[str] = set()
        super().__init__(seed)

    @cached_property
    def mode(self) -> str:
        """The `versions` of the consumers that take files."""
        return self.rng.choice(["ordered", "latest", "mirror"])

    def consumer(self, name: str, shape: dict[str, list[str]]) -> ConsumerConfig:
        config = replace(super().consumer(name, shape), types=None, versions=self.mode)
        self.trace(f"{name} takes files as {self.mode}")
        if self.mode == "mirror":
            return config
        return replace(config, keeps_rows=False, retention_days=RETENTION_DAYS)

    def rule(self, name: str, after: list[str]) -> tuple[dict[str, Any], str]:
        pattern, _ = super().rule(name, after)
        only_uploads = not after and self.mode != "mirror"
        return pattern | ({"detail-type": ["Object Created"]} if only_uploads else {}), name

    def described(self, clients: dict[str, Client]) -> Deployment:
        return (MirrorWorld if self.mode == "mirror" else World).described(self, clients)

    def related_to(self, subject: str) -> list[str]:
        return [x for x in self.keys if self.set_of(x) == self.set_of(subject)]

    def set_of(self, key: str) -> str:
        """The key under which its set has a row."""
        return key

    def row_id(self, version: str) -> str:
        return "current" if self.mode == "mirror" else version

    def write(self, key: str, body: str) -> None:
        self.counts["uploads"] += 1
        self._put(key, body.encode(), {"sha256": hashlib.sha256(body.encode()).hexdigest()}, {})

    def _changed(self, event: dict[str, Any]) -> None:
        detail, now = event["detail"], self.scheduler.now
        if detail["bucket"]["name"] == BUCKET:
            stored = self.current(key := detail["object"]["key"])
            self.current_ids[key].set(now, stored and stored.version_id)
            self.uploaded_at.setdefault(detail["object"]["version-id"], now)
        super()._changed(event)

    def pass_days(self, days: float) -> None:
        """Rows reach their expiry, and the lifecycle hides current versions."""
        now = self.scheduler.now = self.scheduler.now + days * 86_400
        self.trace(f"{days} days have passed")
        for table in self.dynamodb.tables.values():
            for identity, item in list(table.items()):
                if float(item.get("expires_at", {}).get("N", math.inf)) <= now:
                    del table[identity]
                    self.counts["rows expired"] += 1
        for key in self.keys if self.mode != "mirror" else ():
            stored = self.current(key)
            if stored and now >= midnight_after(stored.time.timestamp(), RETENTION_DAYS):
                self.expired_keys.add(key)
                self.counts["files expired"] += 1
                self.s3.delete_object(BUCKET, key)


class FolderWorld(SetWorld):
    shapes = (
        {"load": []},
        {"load": [], "tell": ["load"]},
        {"check": [], "load": ["check"]},
        {"check": [], "load": ["check"], "tell": ["load"]},
        {"check": [], "scan": [], "load": ["check", "scan"]},
        {"check": [], "scan": ["check"], "load": ["scan"]},
    )

    def __init__(self, seed: int) -> None:
        super().__init__(seed + 10**9)
        self.folders = ["claims/x/", "claims/y/"][: self.rng.choice([1, 1, 1, 2])]
        names = [*["a.csv", "b.csv", "c.csv"][: self.rng.randint(1, 3)], MARKER, "notes.txt"]
        self.keys = [folder + name for folder in self.folders for name in names]

    def consumer(self, name: str, shape: dict[str, list[str]]) -> ConsumerConfig:
        config = replace(super().consumer(name, shape), prefix="claims/", match=[["*.csv"]])
        if name not in ("load", "tell"):
            return config
        config = replace(config, folder="claims/*/", complete_when=MARKER)
        config = replace(config, versions="unordered", keeps_rows=True)
        if name == "tell":
            return config
        self.events.rules.append(({"source": ["aws.s3"]}, name))
        return replace(config, after={}, gathers=config.after)

    def rule(self, name: str, after: list[str]) -> tuple[dict[str, Any], str]:
        """A folder hears S3 through a rule of its own, whether or not it has upstreams."""
        return ({"source": []}, name) if name == "load" and not after else super().rule(name, after)

    def set_of(self, key: str) -> str:
        return key.rpartition("/")[0] + "/"

    def related_to(self, subject: str) -> list[str]:
        return [self.set_of(subject), *super().related_to(subject)]

    def files_of(self, folder: str) -> list[str]:
        """The keys that can be its members."""
        return [key for key in self.keys if key.startswith(folder) and key.endswith(".csv")]

    def change(self, key: str) -> None:
        """Given a folder, it changes one of its keys."""
        super().change(self.rng.choice(super().related_to(key)) if key in self.folders else key)


class PartWorld(SetWorld):
    """A file's body has a letter for each part's text, or a dot where it has no such part."""

    shapes = (
        {"split": [], "embed": ["split"]},
        {"split": [], "embed": ["split"], "publish": ["embed"]},
        {"split": [], "embed": ["split"], "publish": ["embed"]},
    )

    def __init__(self, seed: int) -> None:
        super().__init__(seed + 2 * 10**9)
        self.keys = self.keys[:2]
        self._most_parts = self.rng.choice([1, 2, 3, 5])

    def consumer(self, name: str, shape: dict[str, list[str]]) -> ConsumerConfig:
        config = super().consumer(name, shape)
        if name != "embed":
            return config
        return replace(config, each_output_of="split", parts_in_flight=self.rng.randint(1, 3))

    def redeploy(self, name: str) -> None:
        if name == "embed":
            width = self.rng.randint(1, 3)
            self.configs[name] = replace(self.configs[name], parts_in_flight=width)
        super().redeploy(name)

    def upload(self, key: str) -> None:
        """Half of all uploads edit one part of what the key holds."""
        rng, stored = self.rng, self.current(key)
        letters = rng.choices("AAAABC..", k=self._most_parts)
        if stored and rng.random() < 0.5:
            edited, old = rng.randrange(self._most_parts), stored.body.decode()
            letters = [*old[:edited], letters[0], *old[edited + 1 :]]
        self.write(key, "".join(letters))


def parts_in(body: bytes) -> dict[str, str]:
    return {f"{PRIVATE}{n}": letter for n, letter in enumerate(body.decode()) if letter != "."}
