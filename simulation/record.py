"""What the simulation has seen happen, and where each version stands by that account.

The product's own judge is never asked here, since its answers are what is being judged.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from claimcheck.model.config import ConsumerConfig
from claimcheck.testing.stand_ins.sqs import Message
from simulation.faults import MAX_SKEW
from simulation.world import LONGEST_WAIT, World, version_in
from simulation.writes import FINAL, PASSED_OVER

Pair = tuple[str, str]  # a consumer, and a version
SENT_BACK = frozenset({"reason", "redriven"})  # the marks of a check that was a letter


@dataclass(eq=False)
class Facts:
    """Of one delivery. A worker's supervisor and child share them."""

    config: ConsumerConfig  # as it was deployed when the delivery began
    message_id: str
    attributes: frozenset[str]  # the names of its check's attributes
    receives: int = 0
    leased_at: float | None = None
    lease_until: float = math.inf
    owes_letter: bool = False  # the version had died, and only its letter was still to send
    retagged: bool = False  # `tag` had reopened the row before this lease
    ran: bool = False
    raised: bool = False
    sent_letter: bool = False
    announced: bool = False
    doomed: bool = False  # it wrote the death, under its lease
    recorded: bool = False
    reported_lost: bool = False  # it sent a fresh check, to say that its lease was no crash
    ending: str | None = None


@dataclass
class History:
    """Of one version with one consumer."""

    commits: list[dict[str, Any]] = field(default_factory=list)  # each one's result
    inputs: dict[str, int] = field(default_factory=dict)  # each upstream's commits, at its lease
    holder: Facts | None = None
    reason: str | None = None  # for its present state
    dated: float = 0  # its last change, by the clock of whoever made it
    on_record: bool = False  # it has a row, so it is owed whatever the coverage's date
    dying: bool = False  # its death is settled, and its letter is still to send
    open_leases: int = 0
    failures: int = 0
    not_before: float = 0
    replayed: bool = False
    retagged: bool = False
    reopened_at: float = 0
    committed_at: float = 0
    announced: int = 0  # the last commit that was
    effect_at: float = 0  # its handler's last


class Record:
    def __init__(self, world: World) -> None:
        self.histories: dict[Pair, History] = defaultdict(History)
        self.erased: set[str] = set()  # versions whose erasure has said that it finished
        self._world = world

    # Whose work a version is.

    def covers(self, name: str, version: str) -> bool:
        config, check = self._world.configs[name], self._world.uploads[version].check
        return check.key.startswith(config.prefix) and check.time.timestamp() >= config.since

    def is_owed(self, name: str, version: str) -> bool:
        """Whether the consumer has to finish it with nobody asking."""
        world, since = self._world, self._world.coverage_date(name)
        done = (x for x in world.configs[name].after if world.state(x, version) == "done")
        news = [self.histories[each, version].dated for each in done]
        news.append(world.uploads[version].check.time.timestamp())
        return self.histories[name, version].on_record or (
            self.covers(name, version) and max(news) + 1 > since  # they are in whole seconds
        )

    def is_obsolete(self, name: str, version: str, since: float = math.inf) -> bool:
        """Whether, ever since then, its key has been deleted or a newer version has been done."""
        world = self._world
        if not world.is_stored(version):  # there is nothing left to run
            return False
        if world.is_deleted(world.key_of(version), since):
            return True
        return world.configs[name].versions != "unordered" and any(
            world.state(name, each) == "done" and self.histories[name, each].committed_at < since
            for each in filter(world.is_stored, world.around(version)[1])
        )

    def may_be_obsolete(self, name: str, version: str) -> bool:
        """Nobody knows how far a newer version got, if it was leased and did not commit."""
        world = self._world
        begun = (world.state(name, each) for each in world.around(version)[1])
        keeps_order = world.configs[name].versions != "unordered"
        return world.is_deleted(world.key_of(version)) or (keeps_order and any(begun))

    # A step and its upstreams.

    def follows_upstreams(self, name: str, version: str) -> bool:
        """Whether it has had a last word on its inputs, which an upstream's next commit reopens."""
        state, reason = self._world.state(name, version), self.histories[name, version].reason
        return state == "done" or (state == "skipped" and reason in (None, "by_handler"))

    def is_behind(self, name: str, version: str) -> bool:
        """Whether it has ended, and an upstream has committed since."""
        state = self._world.state(name, version)
        reopens = state == "dead" or self.follows_upstreams(name, version)
        return reopens and self.has_missed_a_commit(name, version, dead=state == "dead")

    def has_missed_a_commit(self, name: str, version: str, *, dead: bool) -> bool:
        """Since its last lease. An upstream that was added after that counts only for the dead."""
        world, own = self._world, self.histories[name, version]
        for each in world.configs[name].after:
            upstream = self.histories[each, version]
            if each in own.inputs:
                if len(upstream.commits) > own.inputs[each]:
                    return True
            elif dead and world.state(each, version) == "done" and upstream.dated > own.dated:
                return True
        return False

    def obstacles(self, name: str, version: str) -> set[str]:
        """The ancestors that keep a step from running, without those that only wait for them."""
        upstreams: Iterable[str] = self._world.configs[name].after
        if self.follows_upstreams(name, version) and not self.is_behind(name, version):
            upstreams = [x for x in upstreams if x in self.histories[name, version].inputs]
        elif self._world.state(name, version) == "dead" and not self.is_behind(name, version):
            # A death keeps its letter until an upstream that was added has taken the version on.
            upstreams = [x for x in upstreams if self.histories[x, version].on_record]
        found = set[str]()
        for each in upstreams:
            state = self._world.state(each, version)
            if state in FINAL and not self.follows_upstreams(each, version):
                found.add(each)
            elif earlier := self.obstacles(each, version):
                found |= earlier
            elif state != "done" or self.is_behind(each, version):
                found.add(each)
        return found

    def is_blocked(self, name: str, version: str) -> bool:
        return bool(self.obstacles(name, version))

    def is_moot(self, name: str, version: str) -> bool:
        """Whether an ancestor has ended with no commit, so that the step will never run."""
        # A step that does not cover the version gains nothing if that ancestor is reopened.
        uncovered = not self.covers(name, version)
        return any(
            self.is_finished(each, version) or (uncovered and self.is_current_again(each, version))
            for each in self.obstacles(name, version)
        )

    # Where it stands.

    def was_passed_over(self, name: str, version: str) -> bool:
        return (
            self._world.configs[name].versions == "latest"
            and self._world.state(name, version) == "skipped"
            and self.histories[name, version].reason in PASSED_OVER
            and self.covers(name, version)
        )

    def is_current_again(self, name: str, version: str) -> bool:
        """Whether "latest" passed it over, and an undelete or a rollback has brought it back."""
        world = self._world
        passed_over = self.was_passed_over(name, version)
        return passed_over and world.current_version(world.key_of(version)) == version

    def is_finished(self, name: str, version: str) -> bool:
        """A step that has had its last word is, for as long as an ancestor keeps it waiting."""
        if self.follows_upstreams(name, version):
            return self.is_blocked(name, version) or not self.is_behind(name, version)
        if self._world.state(name, version) in FINAL and not self.is_current_again(name, version):
            return True
        return self.is_moot(name, version)

    def is_dead(self, name: str, version: str) -> bool:
        """Whether only a redrive would run it. An upstream's replay takes that duty over."""
        revived = self.is_blocked(name, version) or self.is_behind(name, version)
        return self._world.state(name, version) == "dead" and not revived

    def is_due(self, name: str, version: str) -> bool:
        """Whether the consumer has to run it by itself, as soon as it is the version's turn."""
        if self.is_finished(name, version) or self.is_dead(name, version):
            return False
        runnable = self.covers(name, version) and self._world.is_stored(version)
        return runnable and self.is_owed(name, version) and not self.is_blocked(name, version)

    def newer_upstream(self, name: str, version: str) -> list[str]:
        """The newer versions that a step under "latest" holds back for."""
        world = self._world
        if world.configs[name].versions != "latest":
            return []
        return [
            each
            for each in filter(world.is_stored, world.around(version)[1])
            if self.is_blocked(name, each) and not self.is_moot(name, each)
        ]

    def has_held_back_too_long(self, name: str, version: str) -> bool:
        """After `max_wait_days`, a step leaves it to the sweep to look for a correction's end."""
        world = self._world
        long_ago = world.scheduler.now - LONGEST_WAIT + 2 * MAX_SKEW
        newer = self.newer_upstream(name, version)
        return any(world.uploads[each].check.time.timestamp() < long_ago for each in newer)

    # The queues.

    def letters(self, name: str, version: str) -> list[Message]:
        return self._messages(f"{name}-dlq", version)

    def checks(self, name: str, version: str) -> list[Message]:
        return self._messages(name, version)

    def _messages(self, url: str, version: str) -> list[Message]:
        return [x for x in self._world.sqs.queues[url].values() if version_in(x.body) == version]


def is_by_aws(letter: Message) -> bool:
    """Such a letter is a check that was never acknowledged. The sweep renews it with its reason."""
    reason = letter.attributes.get("reason", {}).get("StringValue")
    return bool(letter.moved_from) or reason == "receives_exhausted"
