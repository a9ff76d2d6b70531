"""Judges each effect as it happens, from its own record and never from the ledger's counters."""

import json
from collections.abc import Callable
from typing import Any

from claimcheck.model.checks import HOP, LOST_LEASES
from claimcheck.runtime.outcomes import Outcome
from claimcheck.testing.stand_ins.dynamodb import Item
from claimcheck.testing.stand_ins.s3 import Stored
from claimcheck.testing.stand_ins.sqs import Message
from simulation.acknowledgements import Acknowledgements
from simulation.faults import MAX_SKEW
from simulation.inputs import Inputs
from simulation.obsolete import ObsoleteWork
from simulation.record import SENT_BACK, Facts, History, Record
from simulation.scheduler import Actor, current
from simulation.world import BUCKET, INTAKE, MAX_ATTEMPTS, RETRY_SECONDS, World, rank, version_in
from simulation.writes import (
    ENDED,
    FINAL,
    PASSED_OVER,
    Write,
    inputs_of,
    kind_of,
    number_of,
    reason_of,
    text_of,
)

_KEY = ("key", "version_id")


class Referee(Record):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.inputs = Inputs(world, self)
        self.acknowledged = Acknowledgements(world, self).judge
        self._obsolete_work = ObsoleteWork(world, self)
        self.on_change: Callable[[str, str], None] = lambda consumer, version: None  # of a state
        self.unsent: set[tuple[str, str]] = set()  # reopened by a fenced handler, and not yet woken
        self._swept: set[str] = set()
        self._earlier_receives: dict[str, int] = {}
        world.watch_rows(self._written)
        world.events.on_event = self._announced
        world.s3.on_put, world.s3.on_delete = self._stored, self._deleted
        world.faults.has_rival = self._has_rival

    def _has_rival(self, actor: Actor) -> bool:
        return self.histories[actor.consumer, actor.version].holder not in (None, actor.facts)

    # The queues.

    def received(self, record: dict[str, Any], consumer: str) -> Facts:
        receives = int(record["attributes"]["ApproximateReceiveCount"])
        receives += self._earlier_receives.get(record["messageId"], 0)
        if receives > self._world.max_receives:
            self._world.fail(f"a check of {consumer} has escaped the redrive policy")
        attributes = frozenset(record["messageAttributes"])
        return Facts(self._world.configs[consumer], record["messageId"], attributes, receives)

    def sent(self, url: str, message: Message) -> None:
        world, actor = self._world, current()
        role = getattr(actor, "role", "")
        if getattr(actor, "command", "") not in ("", "sweep") and url in world.configs:
            world.prompt(world.key_of(version := version_in(message.body)))
            actor.wrote += ((url, version, "woken"),)
        elif role in ("delivery", "supervisor") and url == actor.consumer:
            self._sent_a_check(actor, message)
        elif role == "delivery":
            actor.facts.sent_letter = True
            world.trace(f"sends a letter: {message.attributes['reason']['StringValue']}")

    def _sent_a_check(self, actor: Actor, message: Message) -> None:
        world, facts = self._world, actor.facts
        if (other := version_in(message.body)) != actor.version:
            world.counts["wakes"] += 1
            world.trace(f"wakes {other}")
            self.unsent.discard((actor.consumer, other))
        elif LOST_LEASES in message.attributes:
            world.trace("reports its lease as lost")
            facts.reported_lost = True
        elif HOP in message.attributes and facts.config.versions == "latest" and facts.config.after:
            world.trace("holds back, and will look again")
            world.counts["looks again for a correction"] += 1
        else:  # only those two may start the count of receives again
            self._earlier_receives[message.id] = facts.receives

    def _announced(self, event: dict[str, Any]) -> None:
        if event["detail-type"] == "Claim Done":
            detail = event["detail"]
            current().facts.announced = True
            self._world.trace(f"announces commit {detail['commit']}")
            history = self.histories[detail["consumer"], detail["version_id"]]
            history.announced = max(history.announced, detail["commit"])
            made = detail["commit"] <= len(history.commits)
            self._require(made, "a commit was announced before it was made")
        elif event["detail-type"] == "Claim Dead":
            self._world.trace("announces the death")
            self._world.counts["deaths announced"] += 1
            self._require(current().facts.doomed, "a death was announced without the lease")

    # A delivery's handler and its telemetry.

    def handler_started(self, facts: Facts) -> None:
        facts.ran = True
        self._require(not facts.owes_letter, "a handler ran again when only a letter was owed")

    def note(self, message: str, *more: Any, **fields: Any) -> None:
        self._world.trace(message)

    def finished(self, check: Any, outcome: Outcome, **more: Any) -> None:
        actor, now = current(), self._world.scheduler.now
        self._world.trace(f"ends as {outcome.ending}")
        self._world.counts[f"ended {outcome.ending}"] += 1
        facts = actor.facts
        facts.ending = outcome.ending
        # Judged here, since a sweep may send the next step's check before any audit misses it.
        committed_at = self.histories[actor.consumer, actor.version].committed_at
        done = self._world.state(actor.consumer, actor.version) == "done"
        repeats = outcome.ending == "duplicate" and done and committed_at < actor.began
        if facts.config.announce and (outcome.ending == "done" or repeats):
            self._require(facts.announced, "a commit's check was acknowledged unannounced")
        if outcome.ending == "blocked" and self.has_held_back_too_long(
            actor.consumer, actor.version
        ):
            self._world.excused.add((actor.consumer, actor.version))
        if outcome.ending == "busy":
            holder = self.histories[actor.consumer, actor.version].holder
            self._require(holder is not facts, "a delivery was locked out of its own lease")
        if outcome.ending == "error":
            self._require(
                outcome.detail.startswith(("ClientError", "ReadTimeout")),
                f"the loop raised {outcome.detail}",
            )
            in_time = facts.ran and now < facts.leased_at + 15
            self._require(not in_time or actor.faults > 1, "one failed call cost a handler's run")
            holds = self.histories[actor.consumer, actor.version].holder is facts
            left_open = holds and not facts.recorded and now < facts.leased_at + 15
            self._require(not left_open or actor.faults > 1, "one failed call counted as a crash")
            told = facts.reported_lost or "send_message" in actor.faulted_calls
            live = holds and self._is_in_use(self.histories[actor.consumer, actor.version])
            self._require(told or not live, "an outage counted as a crash")

    # The buckets.

    def _stored(self, stored: Stored) -> None:
        if stored.bucket != BUCKET:
            actor = current()
            self._world.trace("writes its output")
            past_lease = self._world.scheduler.now > actor.facts.lease_until - 2 * MAX_SKEW
            self._require(
                past_lease or actor.version not in self.erased,
                "an erasure did not wait for a live lease",
            )

    def _deleted(self, stored: Stored) -> None:
        world, version = self._world, stored.version_id
        world.trace(f"deletes {stored.bucket} {stored.key} {version}")
        if stored.bucket == BUCKET:
            world.rearranged(stored.key)
        if getattr(current(), "role", "") != "sweep":
            return
        world.counts["payloads deleted"] += 1
        self._swept.add(version)
        needed = not all(self.is_finished(each, version) for each in world.configs)
        # The sweep cannot fence an undelete or a rollback that comes after its listing.
        newest = all(each.number < stored.number for each in world.history(stored.key))
        if newest and world.taken_back_at[stored.key] < current().began:
            needed |= any(self.was_passed_over(each, version) for each in world.configs)
        if needed or not any(self.histories[each, version].commits for each in world.configs):
            world.fail("a payload was deleted while a consumer still needed it", version)
        # A multipart upload that ended after the sweep began may not have been in its listing.
        older = (x for x in world.around(version)[0] if world.is_stored(x))
        if any(world.uploads[each].completed_at < current().began for each in older):
            world.fail("a deletion left an older version of its key", version)

    # The ledgers.

    def _written(self, consumer: str, old: Item, new: Item) -> None:
        if consumer == INTAKE:  # judged by what becomes of its messages
            return
        world, actor, version = self._world, current(), new["version_id"]["S"]
        before, after, kind = text_of(old, "state"), text_of(new, "state"), kind_of(old, new)
        history = self.histories[consumer, version]
        if kind == Write.NOTE:
            noted = {name for name in old | new if old.get(name) != new.get(name)} - {"revision"}
            world.trace(f"{consumer} {version}: notes {', '.join(sorted(noted - set(_KEY)))}")
        else:
            actor.wrote += ((consumer, version, after),)
            world.trace(f"{consumer} {version}: {before} -> {after} {text_of(new, 'reason') or ''}")
        on_record = after is not None or "owed" in new or "followed" in new
        if (kind == Write.RESTART and before in ENDED) or (on_record and not history.on_record):
            self._obsolete_work.sent_back(consumer, version, before)
        self._judge_what_must_last(history, version, old, new)
        self._judge_by_kind(kind, consumer, version, old, new)
        history.on_record, history.reason = on_record, reason_of(new)
        history.dated, history.dying = number_of(new, "updated_at"), "letter_failures" in new
        if kind in (Write.LEASE, Write.RESTART, Write.NEW_RUN_OF_THE_DEAD):
            history.inputs = inputs_of(new)
        self._note_who_wrote(version)
        if before != after:
            self.on_change(consumer, version)

    def _note_who_wrote(self, version: str) -> None:
        world, actor = self._world, current()
        if actor.role in ("delivery", "supervisor"):
            world.stir(world.key_of(version), actor.facts)
        elif actor.role == "sweep":
            world.stir(world.key_of(version), None)
        else:
            world.prompt(world.key_of(version))

    def _judge_what_must_last(self, history: History, version: str, old: Item, new: Item) -> None:
        world, before, after = self._world, text_of(old, "state"), text_of(new, "state")
        if (before == "erased" != after) or (after == "erased" and "result" in new):
            world.fail("an erased row did not stay so", version)
        if before != after and after not in FINAL and "expires_at" in new:
            world.fail("a row that is not final was left to expire", version)
        commits = before == "running" and after == "done"
        if not commits and after != "erased" and history.commits:
            kept = json.loads(text_of(new, "result") or "null") == history.commits[-1]
            if not kept or new.get("outputs") != old.get("outputs"):
                world.fail("a commit was lost before the next replaced it", version)
        fenced = before == "retrying" and after in ("pending", "discarded", "erased")
        if fenced and number_of(new, "lease_until") > world.scheduler.now + 2 * MAX_SKEW:
            world.fail("a row was left to wait for a handler that does not exist", version)
        if version in self._swept and before in FINAL and after not in FINAL:
            world.fail("a row was reopened after its payload was deleted", version)

    def _judge_by_kind(
        self, kind: Write, consumer: str, version: str, old: Item, new: Item
    ) -> None:
        actor, history = current(), self.histories[consumer, version]
        match kind:
            case Write.LEASE:
                self._leased(history, actor.facts, old, new)
            case Write.RENEWAL:
                own = history.holder is actor.facts
                self._require(own, "a worker changed a lease that it was not running under")
                actor.facts.lease_until = number_of(new, "lease_until")
            case Write.GIVING_BACK:
                self._given_back(history, actor, old, new)
            case Write.DOOM:
                self._doomed(history, actor, new)
            case Write.OUTCOME:
                self._recorded(history, actor, new)
            case Write.RESTART:
                self._restarted(history, consumer, version, old, new)
            case Write.PASSING_OVER:
                self._passed_over(history, version, old, new)
            case Write.DISCARD:
                history.holder = None
                if text_of(old, "state") in FINAL or history.reopened_at > actor.facts:
                    self._world.fail("a discard gave up on a claim that had moved on", version)
            case Write.ERASURE:
                history.holder = None
            case Write.UNKNOWN:
                self._world.fail("a row changed its state in a way that no rule allows", version)

    def _given_back(self, history: History, actor: Actor, old: Item, new: Item) -> None:
        holder = history.holder
        if holder is actor.facts:  # a supervisor has stopped its handler first
            unused = actor.role == "supervisor" or not holder.ran
            self._require(unused, "a delivery gave back a lease that was in use")
        else:
            self._world.counts["lost leases written off"] += 1
            lost = holder and holder.reported_lost
            self._require(lost, "a delivery gave back a lease that nobody had reported lost")
            history.failures += not history.dying
        if "letter_failures" in new and not history.dying:
            spent = history.failures >= MAX_ATTEMPTS
            self._require(spent, "a version ran out of attempts that it had not used")
        history.holder, history.open_leases = None, max(0, history.open_leases - 1)

    def _restarted(
        self, history: History, consumer: str, version: str, old: Item, new: Item
    ) -> None:
        actor = current()
        if actor.role == "delivery" and version == actor.version:
            self._restarted_itself(history, actor, old, new)
        elif actor.role in ("delivery", "discard", "erase"):
            self._rerun(history, consumer, version)
        elif actor.role in ("redrive", "fix"):
            dead = text_of(old, "state") == "dead" or history.dying
            backfill = actor.role == "fix" and "state" not in old
            self._require(dead or backfill, "a redrive reset a row that was not dead")
            self._require(not self._is_in_use(history), "a redrive took a live lease away")
        else:
            self._require(actor.role in ("replay", "tag"), f"a {actor.role} started a row again")
        self._reopened(history)
        history.replayed |= actor.role == "replay"
        history.retagged |= actor.role == "tag"

    def _restarted_itself(self, history: History, actor: Actor, old: Item, new: Item) -> None:
        world, before = self._world, text_of(old, "state")
        self._require(not self._is_in_use(history), "a delivery took a live lease away")
        if old.get("reruns") == new.get("reruns"):
            self._require(before == "dead", "a delivery reset a row that was not dead")
            sent_back = actor.facts.attributes & SENT_BACK
            self._require(sent_back, "a spare check restarted a dead row")
        elif before == "skipped" and history.reason in PASSED_OVER:
            world.counts["versions that were current again"] += 1
            key = world.key_of(actor.version)
            moved = world.rearranged_at[key] >= actor.began
            current_again = moved or world.current_version(key) == actor.version
            self._require(current_again, "a version that was passed over ran, and is not current")
        else:
            world.counts["restarts for new inputs"] += 1
            newer = inputs_of(new).items() - history.inputs.items()
            self._require(newer, "a step began a new run, though no upstream had committed")

    def _is_in_use(self, history: History) -> bool:
        holder = history.holder
        held = holder is not None and not holder.recorded
        return held and self._world.scheduler.now < holder.lease_until - 2 * MAX_SKEW

    def _reopened(self, history: History) -> None:
        history.holder, history.reopened_at = None, self._world.scheduler.now
        history.open_leases = history.failures = history.not_before = 0

    def _rerun(self, history: History, consumer: str, version: str) -> None:
        world = self._world
        world.counts["reruns of a newer version"] += 1
        older, newer = world.around(version)
        # A version that has left the bucket cannot tell which of the others are newer.
        gone = [each for each in newer if not world.is_stored(each)]
        begun = any(world.state(consumer, each) for each in (*older, *gone))
        self._require(
            begun and world.modes[consumer] != {"unordered"},
            "a version was reopened, though no older one could have run out of turn",
        )
        actor = current()
        fenced = self.histories[consumer, actor.version].holder is not actor.facts
        if actor.role == "delivery" and fenced:  # no check is left to finish this, if it dies now
            self.unsent.add((consumer, version))
        history.replayed = True

    def _passed_over(self, history: History, version: str, old: Item, new: Item) -> None:
        world, actor, reason = self._world, current(), reason_of(new)
        world.counts[str(reason)] += 1
        latest = actor.role == "delivery" and actor.facts.config.versions == "latest"
        may = latest and rank(version) <= rank(actor.version)
        self._require(may, "a delivery ended another version's row")
        self._require(not self._is_in_use(history), "a running version was superseded")
        key = world.key_of(version)
        if world.rearranged_at[key] < actor.began:
            # A version that has left the bucket cannot tell which of the others are newer.
            newer = any(map(world.is_stored, world.around(version)[1]))
            newer |= not world.is_stored(version)
            true = world.is_deleted(key) if reason == "deleted" else newer
            self._require(true, f"a version was skipped as {reason}, which it was not")
        history.holder = None

    def _leased(self, history: History, facts: Facts, old: Item, new: Item) -> None:
        now = self._world.scheduler.now
        self._require(now > history.not_before - 2 * MAX_SKEW, "an attempt came before it was due")
        history.holder, history.open_leases = facts, history.open_leases + 1
        facts.leased_at, facts.lease_until = now, number_of(new, "lease_until")
        facts.owes_letter, facts.retagged = "letter_failures" in old, history.retagged

    def _doomed(self, history: History, actor: Actor, new: Item) -> None:
        self._require(history.holder is actor.facts, "a death was written without the lease")
        actor.facts.doomed = True
        self._judge(history, actor, "dead", reason_of(new))

    def _judge(self, history: History, actor: Actor, state: str | None, reason: str | None) -> None:
        facts = actor.facts
        if reason in ("failed", "retries_exhausted") and (facts.raised or actor.faults):
            history.failures += 1
        if not facts.owes_letter:
            by_type = (state == "skipped" and not reason) or reason == "unknown_type"
            taken = self._world.type_of(actor.version) in (facts.config.types or ())
            retagged = facts.retagged and self._world.tagged_at[actor.version] < facts.leased_at
            judged_old_tag = by_type and taken and retagged
            self._require(not judged_old_tag, "a delivery acted on the type from before `tag`")
            self._require(
                reason != "crashed" or history.open_leases > 3,
                "a version ended `crashed` without three crashes in a row",
            )
            self._require(
                reason != "retries_exhausted" or history.failures >= MAX_ATTEMPTS,
                "a version ran out of attempts that it had not used",
            )
        history.open_leases = history.open_leases - 1 if reason == "rate_limited" else 0

    def _recorded(self, history: History, actor: Actor, new: Item) -> None:
        facts, state, reason = actor.facts, text_of(new, "state"), reason_of(new)
        self._require(history.holder is facts, "an outcome was recorded without the lease")
        if self._world.violation:
            return
        facts.recorded = True
        self._require(state != "dead" or facts.sent_letter, "a row was marked dead with no letter")
        if not facts.doomed:
            self._require(state != "dead", "a row was marked dead before its death was settled")
            self._judge(history, actor, state, reason)
        history.not_before = facts.leased_at + RETRY_SECONDS if reason == "failed" else 0
        if state == "dead":
            history.failures = 0
        if state == "done":
            self._world.counts["commits"] += 1
            due = (
                not history.commits
                or history.replayed
                or history.commits[-1]["inputs"] != json.loads(new["result"]["S"])["inputs"]
            )
            self._require(due, "a result was committed twice")
            history.commits.append(json.loads(new["result"]["S"]))
            history.replayed, history.committed_at = False, self._world.scheduler.now

    def _require(self, holds: object, otherwise: str) -> None:
        if not holds and not current().killed:
            self._world.fail(otherwise, current().version)
