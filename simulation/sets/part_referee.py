"""Judges each call of a part, and what each file has come to. Every excuse is made here."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

from claimcheck import Claim
from simulation.scheduler import current
from simulation.sets.record import RowName, RowRecord, SetRecord
from simulation.sets.worlds import PRIVATE, PartWorld, parts_in
from simulation.writes import ENDED

Texts = dict[str, str]  # by the part's name


class FileRun(NamedTuple):
    """What a file's row showed when one of its parts was leased."""

    id: str  # its version, or what stands for one
    number: int
    state: str | None


class Effect(NamedTuple):
    name: str
    text: str | None  # None for a removal
    run: FileRun
    writer: Any
    is_late: bool


class PartReferee(SetRecord):
    _world: PartWorld

    def __init__(self, world: PartWorld) -> None:
        super().__init__(world)
        self.skipped: set[str | None] = set()  # the texts that a handler has declined
        self._effects: dict[str, list[Effect]] = defaultdict(list)  # by key
        self._runs: dict[int, tuple[FileRun, Any]] = {}  # by the id of the facts that it holds
        self._committed_runs: dict[RowName, int] = defaultdict(int)
        self._given: dict[str, object] = {}  # by idempotency key
        self._drops_repeats = world.mode == "mirror" and world.rng.random() < 0.5
        self._idempotency_keys: set[str] = set()

    # As things happen.

    def _leased(self, name: RowName) -> None:
        _, key, row_id = name
        if row_id.startswith("~part"):
            file = self.rows["embed", key, version := row_id.split()[1]]
            facts = current().facts
            self._runs[id(facts)] = FileRun(version, file.run, file.state), facts

    def _committed(self, name: RowName) -> None:
        consumer, key, row_id = name
        if consumer != "embed" or row_id.startswith("~"):
            return
        self._committed_runs[name] = self.rows[name].run
        self._world.counts["files committed"] += 1
        through = (x.results.last for x in self._parts(key, row_id) if x.results.last)
        texts = {x[PRIVATE]: x["text"] for x in through if x["text"]}
        if self._world.mode != "mirror":  # where a part of an earlier run keeps its row
            splits = self._splits(key, row_id, current().began)
            is_whole = any(self._are_all_of(x, texts, and_no_more=False) for x in splits)
            self.require(is_whole, "a file was committed without one of its parts")

    def judge_the_part(self, claim: Claim, text: str | None) -> None:
        world, (run, _) = self._world, self._runs[id(current().facts)]
        world.trace(f"is given {claim.part}, which holds {text}, in {run}")
        world.counts["parts removed"] += claim.deleted
        self.require(run.state not in ENDED, f"a part began when its file was {run.state}")
        if text:
            splits = self._splits(claim.key, run.id, current().began)
            self.require(any(x.get(claim.part) == text for x in splits), "a part was stale")
        # Outside a mirror, a replay keeps a part's key, as it does a version's.
        about = claim.key, claim.part, text if world.mode == "mirror" else run.id
        is_its_own = self._given.setdefault(claim.idempotency_key, about) == about
        self.require(is_its_own, "two parts had one idempotency key")

    def write(self, claim: Claim, text: str | None) -> None:
        """The handler's effect."""
        world, key, facts = self._world, claim.key, current().facts
        effect = Effect(claim.part, text, self._runs[id(facts)][0], facts, self.is_late)
        if self._drops_repeats and claim.idempotency_key in self._idempotency_keys:
            world.trace("its write is dropped as a repeat")
            return
        self._idempotency_keys.add(claim.idempotency_key)
        world.trace(f"STORES {claim.part} as {text}{', without its lease' * effect.is_late}")
        world.counts["effects after a lost lease"] += effect.is_late
        if not effect.is_late:
            run = effect.run
            numbers = [x.run.number for x in self._effects[key] if x.run.id == run.id]
            latest = max([self._committed_runs["embed", key, run.id], *numbers])
            world.counts["effects of a run that was replaced"] += (
                self.rows["embed", key, run.id].run > run.number
            )
            self.require(latest <= run.number, "a part's effect landed after its file's next run")
            outlived = text and facts.leased_at < self.erased_at[key]
            is_erased = outlived and claim.version_id in self.erased[key]
            self.require(not is_erased, "a part's effect landed after its file's erasure")
        self._effects[key].append(effect)

    def judge_the_step(self, claim: Claim, texts: Texts) -> None:
        if not claim.deleted:
            self._world.counts["empty sets"] += not texts
            splits = self._splits(claim.key, self._world.row_id(claim.version_id), current().began)
            is_whole = any(self._are_all_of(each, texts) for each in splits)
            self.require(is_whole, f"a step was given {texts}, which are not its file's parts")

    def _are_all_of(self, split: Texts, texts: Texts, *, and_no_more: bool = True) -> bool:
        has_all = all(texts.get(x) == text or text in self.skipped for x, text in split.items())
        return has_all and (texts.items() <= split.items() or not and_no_more)

    def _splits(self, key: str, row_id: str, since: float) -> list[Texts]:
        return [x["texts"] for x in self.rows["split", key, row_id].results.since(since) if x]

    def _parts(self, key: str, row_id: str) -> list[RowRecord]:
        start = f"~part {row_id} "
        return [x for (_, own, id), x in self.rows.items() if own == key and id.startswith(start)]

    # At rest.

    def audit(self, key: str, *, strictly: bool = False) -> str | None:
        """What is wrong, if anything. `strictly` is for after every repair, and a new upload."""
        world = self._world
        versions = [x.version_id for x in world.history(key) if not x.is_marker]
        row_ids = ["current"] if world.mode == "mirror" else versions
        for row_id in (each for each in row_ids if each not in self.half_erased):
            if wrong := self._audit_the_chain(key, row_id, strictly and row_id == row_ids[0]):
                return wrong
        return self._audit_the_store(key) or self._audit_the_erasure(key)

    def has_lost_a_check(self, key: str) -> bool:
        """Outside a mirror, no event tells of a rollback to a version that was passed over."""
        stored = self._world.current(key)
        is_passed_over = (
            stored and self.rows["split", key, stored.version_id].reason == "superseded"
        )
        return super().has_lost_a_check(key) or bool(
            self._world.mode == "latest" and is_passed_over
        )

    def _audit_the_chain(self, key: str, row_id: str, must_be_done: bool) -> str | None:
        world = self._world
        for name in world.configs:
            row = self.rows[name, key, row_id]
            if row.state == "dead" and not self.has_letter(name, key):
                return f"{row_id} is dead for {name}, and has no letter"
            if row.state is None and not must_be_done and self._may_have_no_row(name, key, row_id):
                return None
            if row.state not in (["done"] if must_be_done else ENDED):
                is_held = name != "split" and not must_be_done and self._is_held_back(key, row_id)
                return None if is_held else f"{row_id} is {row.state} for {name}, and not reported"
            if row.state != "done":
                world.counts[f"files excused: {row.state}"] += 1
                return None
        split, step = (self.rows[x, key, row_id].results.last for x in ("split", "publish"))
        if split and world.mode == "mirror" and world.current_ids[key].last in self.half_erased:
            split = {"texts": {}} if step and not step["texts"] else split
        if split and step and not self._are_all_of(split["texts"], step["texts"]):
            return f"the last step of {row_id} did not end on its parts"
        return None

    def _may_have_no_row(self, name: str, key: str, row_id: str) -> bool:
        is_empty_key = self._world.mode == "mirror" and not self._world.current(key)
        return is_empty_key or (name != "split" and self._is_held_back(key, row_id))

    def _is_held_back(self, key: str, row_id: str) -> bool:
        """Under "latest", by a newer version that is dead upstream, and is audited in its turn."""
        newer = [x.version_id for x in self._world.history(key) if not x.is_marker]
        newer = newer[: newer.index(row_id)] if self._world.mode == "latest" else []
        return any(self.rows[x, key, v].state == "dead" for v in newer for x in ("split", "embed"))

    def _audit_the_store(self, key: str) -> str | None:
        world, stored = self._world, self._world.current(key)
        last = {each.name: each for each in self._effects[key]}
        row_id = world.row_id(stored.version_id if stored else "")
        if any(self.rows[name, key, row_id].state != "done" for name in ("split", "embed")):
            return None
        is_erased = not stored or stored.version_id in self.half_erased
        if world.mode == "mirror":
            wanted = dict.fromkeys(last) | ({} if is_erased else parts_in(stored.body))
        else:
            texts = self.rows["split", key, row_id].last_commit["texts"]
            wanted = {name: text for name, text in texts.items() if text not in self.skipped}
        gave_up_at = self.rows["embed", key, row_id].gave_up_erasure_at
        for name, text in wanted.items():
            effect = last.get(name)
            if effect and effect.text == text:
                world.counts["parts found stored"] += 1
            elif effect and effect.is_late and (world.mode != "mirror" or not effect.writer.ending):
                world.counts["parts excused: the last writer had lost its lease"] += 1
            elif effect and world.mode != "mirror" and self._was_rolled_back(key, effect.run.id):
                world.counts["parts excused: a rollback undoes no effect"] += 1
            elif effect and text is None and effect.writer.leased_at < gave_up_at:
                world.counts["parts excused: an erasure's deletion was discarded"] += 1
            else:
                return f"the store has {effect and effect.text} for {name}, in place of {text}"
        return None

    def _was_rolled_back(self, key: str, version: str) -> bool:
        """Whether the version has gone, and has left an older one current."""
        world = self._world
        return world.uploaded_at[version] > world.uploaded_at[world.current_ids[key].last]

    def _audit_the_erasure(self, key: str) -> str | None:
        """A mirror's rows are judged only while no later upload can have filled them again."""
        world, erased = self._world, self.erased[key]
        if world.mode == "mirror":
            is_last = world.current_ids[key].changed_at <= self.erased_at[key]
            is_through = all(self.rows[x, key, "current"].state == "done" for x in world.configs)
            erased = {"current"} if is_last and is_through and erased else set()
        for name, table in world.dynamodb.tables.items():
            for (own, row_id), item in table.items():
                if own == key and not erased.isdisjoint(row_id.split()):
                    world.counts["erased rows judged"] += 1
                    if PRIVATE in json.dumps(item):
                        return f"an erasure left a part's name or result in {name} {row_id}"
        return None
