"""A stage of mirrors: what users do to its bucket, and the events that say so."""

import hashlib
import json
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from claimcheck.model.config import ConsumerConfig
from claimcheck.stage.deployment import Deployment
from claimcheck.testing.stand_ins.s3 import Stored
from simulation.faults import Client
from simulation.world import BUCKET, World

Content = str | None  # a version's bytes, metadata and tags, or None for a key that is deleted
TYPE_TAG = "claim-type"
# So few that a key often comes back to what it held before, as in A, B, A.
_BODIES = ["A", "A", "B", "B", "C"]
_TYPES = [*["auto"] * 9, "home", "atuo", None]
_KINDS = [*["healthy"] * 6, "flaky", "flaky", "failing", "crashing", "rejected", "skipped"]
_RATES = [None, None, None, 0.05, 1]


def content_of(body: bytes, metadata: dict[str, str], tags: dict[str, str]) -> str:
    labels = [tags.get(TYPE_TAG), tags.get("colour"), metadata.get("author")]
    return "/".join([body.decode(), *(each or "-" for each in labels)])


def type_in(content: str) -> str:
    return content.split("/")[1]


class MirrorWorld(World):
    """Its subjects are keys, so an actor's `version` holds a key, and so do `excused`'s pairs."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed + 4 * 10**9, deletes=False)  # another stage than its other plays'
        rng = self.rng
        self.keys = ["claims/x/a", "claims/x/a.bak", "claims/y/b"][: rng.choice([1, 1, 2, 3])]
        self.held: dict[str, list[tuple[float, Content]]] = defaultdict(lambda: [(0, None)])
        self.events_of: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by key: whose, body
        # How each consumer's handler treats each body, until the last repairs mend it.
        self.kinds = {(name, x): rng.choice(_KINDS) for name in self.configs for x in "BC-"}
        self.s3.on_event = self._changed

    def consumer(self, name: str, shape: dict[str, list[str]]) -> ConsumerConfig:
        config = replace(
            super().consumer(name, shape),
            versions="mirror",
            keeps_rows=True,
            retention_days=None,
            rate_per_second=self.rng.choice(_RATES),
            rate_by="claims/*/",
            code_version="0",
        )
        self.trace(f"{name} becomes a mirror, with the rate {config.rate_per_second}")
        return config

    def described(self, clients: dict[str, Client]) -> Deployment:
        deployment = super().described(clients)
        vars(deployment)["storage"] = replace(deployment.storage, retention_days=None)
        return deployment

    def redeploy(self, name: str) -> None:
        """New code for one consumer, with another rate, on a function or a worker."""
        worker = self.rng.random() < 0.3
        self.counts["deploys"] += 1
        self.configs[name] = replace(
            self.configs[name],
            code_version=str(self.counts["deploys"]),
            rate_per_second=self.rng.choice(_RATES),
            timeout_seconds=120 if worker else 30,
            lease_seconds=30 if worker else None,
        )
        self.trace(f"{name} is deployed again")
        self.deployment = self.described(self.clients)

    @property
    def subjects(self) -> list[str]:
        return list(self.held)

    def subject_of(self, body: str) -> str:
        detail = json.loads(body)["detail"]
        return str(detail.get("key") or detail["object"]["key"])

    def related_to(self, subject: str) -> list[str]:
        return [subject]

    # What a key holds.

    def current(self, key: str) -> Stored | None:
        return next((x for x in self.history(key)[:1] if not x.is_marker), None)

    def content(self, key: str) -> Content:
        stored = self.current(key)
        return stored and content_of(stored.body, stored.metadata, stored.tags)

    def held_since(self, key: str, moment: float) -> set[Content]:
        """Everything that the key has held from then until now."""
        earlier = [content for at, content in self.held[key] if at < moment]
        return {earlier[-1], *(content for at, content in self.held[key] if at >= moment)}

    # What users do.

    def change(self, key: str) -> None:
        changes = {
            self.upload: 8,
            self.upload_the_same: 3,
            self.delete: 3,
            self.take_back: 4,
            self.retag: 3,
            self.purge: 1,
            self.expire_old_versions: 1,
        }
        self.rng.choices(list(changes), list(changes.values()))[0](key)

    def upload(self, key: str) -> None:
        rng = self.rng
        body, type = rng.choice(_BODIES).encode(), rng.choice(_TYPES)
        metadata = {"sha256": hashlib.sha256(body).hexdigest()}
        metadata |= {"author": "ann"} if rng.random() < 0.1 else {}
        self.counts["uploads"] += 1
        self._put(key, body, metadata, {TYPE_TAG: type} if type else {})
        if not type and rng.random() < 0.8:
            tag_late = partial(self._set_tags, self.current(key), {TYPE_TAG: "auto"})
            self.scheduler.call_at(self.scheduler.now + rng.uniform(0, 80), tag_late)

    def upload_the_same(self, key: str) -> None:
        if stored := self.current(key):
            self.counts["identical uploads"] += 1
            self._put(key, stored.body, stored.metadata, stored.tags)

    def retag(self, key: str) -> None:
        """Now and then on a version that is not current, whose event must change nothing."""
        rng = self.rng
        if versions := [each for each in self.history(key) if not each.is_marker]:
            stored = versions[0] if rng.random() < 0.8 else rng.choice(versions)
            tags = {TYPE_TAG: rng.choice(["auto", "auto", "auto", "home"])}
            tags |= {"colour": "red"} if rng.random() < 0.5 else {}
            self.counts["changes of tags"] += 1
            self._set_tags(stored, tags if rng.random() < 0.9 else {})

    def purge(self, key: str) -> None:
        """Deletes every version and marker for good, in either order."""
        self.counts["keys deleted for good"] += bool(self.history(key))
        for each in self.history(key)[:: self.rng.choice([1, -1])]:
            self.s3.delete_object(BUCKET, key, each.version_id)

    def expire_old_versions(self, key: str) -> None:
        for each in self.history(key)[1:]:
            self.counts["old versions removed"] += 1
            self.s3.delete_object(BUCKET, key, each.version_id)

    def _put(self, key: str, body: bytes, metadata: dict[str, str], tags: dict[str, str]) -> None:
        self.s3.put_object(BUCKET, key, body, metadata, "&".join(map("=".join, tags.items())))

    def _set_tags(self, stored: Stored, tags: dict[str, str]) -> None:
        if (stored.key, stored.version_id) not in self.s3.buckets[BUCKET]:
            return
        address = {"Bucket": BUCKET, "Key": stored.key, "VersionId": stored.version_id}
        if tags:
            tag_set = [{"Key": name, "Value": value} for name, value in tags.items()]
            self.s3.put_object_tagging(Tagging={"TagSet": tag_set}, **address)
        else:
            self.s3.delete_object_tagging(**address)

    def tagged(self, version: str) -> None:
        """`_changed` notes a new tag, as it does every other change."""

    # Events.

    def _changed(self, event: dict[str, Any]) -> None:
        """Whoever changed the bucket, whether a user, a command or the sweep."""
        detail, kind = event["detail"], event["detail-type"]
        if detail["bucket"]["name"] != BUCKET:
            return
        key, version = detail["object"]["key"], detail["object"].get("version-id")
        self.held[key].append((self.scheduler.now, self.content(key)))
        self.trace(f"{key} holds {self.content(key)}, after {kind} of {version}")
        self.events.put_events(
            [{"Source": "aws.s3", "DetailType": kind, "Detail": json.dumps(detail)}]
        )

    def _carry(self, url: str, body: str) -> None:
        key, kind = self.subject_of(body), json.loads(body)["detail-type"]
        self.events_of[key].append((url, body))
        if not (delays := self.faults.delays()):
            self.excused.add((url, key))
            self.counts[f"events lost: {kind}"] += 1
            self.trace(f"{kind} of {key} for {url} is lost")
        self.counts[f"events repeated: {kind}"] += len(delays) > 1
        for delay in delays:
            send = partial(self.sqs.send_message, url, body)
            self.scheduler.call_at(self.scheduler.now + delay, send)
