"""What the search itself saw happen. Every verdict rests on this, and not on the product's word."""

import json
from typing import Any

from claimcheck.testing.stand_ins.dynamodb import Item
from claimcheck.testing.stand_ins.s3 import Stored
from simulation.search.aws import BUCKET, CURRENT
from simulation.search.world import World

FINAL = ("done", "skipped", "discarded", "erased")
Pair = tuple[str, str]  # a consumer, and a version


class Record:
    """It also judges the few rules that hold for every write and event, in every scenario."""

    def __init__(self, world: World) -> None:
        self.commits: dict[Pair, tuple[Any, ...]] = {}  # each one's result
        self.deaths: frozenset[Pair] = frozenset()  # that were announced
        self.deleted: tuple[str, ...] = ()  # payloads, in order
        self.commands: dict[int, tuple[str, Any]] = {}  # how each ended, by its number
        self._world = world

    def save(self) -> tuple[object, Any]:
        saved = sorted(self.commits.items()), sorted(self.deaths), sorted(self.commands.items())
        return (*saved, self.deleted), (*saved, self.deleted)

    def load(self, saved: Any) -> None:
        commits, deaths, commands, self.deleted = saved
        self.commits, self.deaths, self.commands = dict(commits), frozenset(deaths), dict(commands)

    def written(self, consumer: str, old: Item, new: Item) -> None:
        world, version = self._world, new["version_id"]["S"]
        before, after = text(old, "state"), text(new, "state")
        if before != after:
            why = text(new, "reason") or text(new, "quiet_reason") or ""
            world.lines.append(f"{consumer} {version}: {before} -> {after} {why}".rstrip())
        holds_lease = before == "running" and text(old, "lease_token") == world.caller.token
        # The id `null` passes to the next upload, which is a new claim.
        if before == "erased" != after and version != "null":
            world.fail("an erased row did not stay so")
        if before != after and after not in FINAL and "expires_at" in new:
            world.fail("a row that is not final was left to expire")
        if world.caller.is_supervisor and not holds_lease:
            world.fail("a worker changed a lease that it was not running under")
        # A page of a plan, and a part that has been erased, are done with no handler.
        is_bookkeeping = version.startswith("~plan") or (version[0] == "~" and "name" not in new)
        if after == "done" != before and not is_bookkeeping:
            result = json.loads(text(new, "result") or "null")
            self.commits[consumer, version] = (*self.commits.get((consumer, version), ()), result)
            if not holds_lease:
                world.fail("a result was committed without the lease")

    def removed(self, stored: Stored) -> None:
        if stored.bucket == BUCKET:
            self.deleted += (stored.version_id,)

    def announced(self, event: dict[str, Any]) -> None:
        detail = event["detail"]
        pair = detail.get("consumer"), detail.get("version_id")
        if "deleted" in detail:  # only a mirror says
            pair = detail["consumer"], CURRENT
        if event["detail-type"] == "Claim Dead":
            self.deaths |= {pair}
        if event["detail-type"] == "Claim Done" and detail["commit"] > len(
            self.commits.get(pair, ())
        ):
            self._world.fail("a commit was announced before it was made")

    def command_ended(self, number: int, how: str, result: Any) -> None:
        self.commands[number] = how, result


def text(item: Item, name: str) -> str | None:
    return item[name]["S"] if name in item else None
