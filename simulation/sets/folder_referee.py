"""Judges each run of a folder, and what each folder has come to. Every excuse is made here."""

from typing import Any, NamedTuple

from claimcheck import Claim
from simulation.faults import MAX_SKEW
from simulation.scheduler import current
from simulation.sets.record import RowRecord, SetRecord
from simulation.sets.worlds import MARKER, FolderWorld

_QUIET_SECONDS = 10 - MAX_SKEW - 1  # S3 dates an upload only to the second


class Given(NamedTuple):
    """One member, as a handler read it."""

    version: str
    body: str
    results: dict[str, Any]  # by upstream


class Load(NamedTuple):
    """One effect of a folder's handler."""

    marker: str  # its bytes
    members: dict[str, Given]
    leased_at: float
    called_at: float
    writer: Any
    is_late: bool


class FolderReferee(SetRecord):
    _world: FolderWorld

    def __init__(self, world: FolderWorld) -> None:
        super().__init__(world)
        self._loads: list[Load] = []
        self._last_effects: dict[str, Load] = {}  # by folder
        self._called_at: dict[int, float] = {}  # by the id of the delivery's facts
        self._given: dict[str, object] = {}  # by idempotency key
        self._upstreams = list(world.configs["load"].gathers)
        self._ancestors = [name for name, each in world.configs.items() if not each.folder]

    # As things happen.

    def judge_the_members(self, claim: Claim) -> None:
        """Each has to fit some moment since the lease was taken."""
        world, since, folder = self._world, current().facts.leased_at, claim.folder
        given = {each.key: each.version_id for each in claim.members}
        self._called_at[id(current().facts)] = now = world.scheduler.now
        world.trace(f"is given {given}, with the marker {claim.version_id}")
        world.counts["empty sets"] += not given
        self.require([x.key for x in claim.members] == sorted(given), "members came out of order")
        self.require(given.keys() <= {*world.files_of(folder)}, "a set had a stranger in it")
        for key, version in (given | {folder + MARKER: claim.version_id}).items():
            self.require(version in world.current_ids[key].since(since), f"{key} was stale")
            is_quiet = now - world.uploaded_at[version] >= _QUIET_SECONDS
            self.require(is_quiet, f"a set ran just after {key} was uploaded")
        for key in (each for each in world.files_of(folder) if each not in given):
            versions = world.current_ids[key].since(since)
            may_be_left_out = any(not x or self._was_left_out(key, x, since) for x in versions)
            self.require(may_be_left_out, f"a set ran without {key}")
            self.require(key not in world.expired_keys, f"a set ran after {key} had expired")
        self._judge_a_rewrite(folder, given)

    def _was_left_out(self, key: str, version: str, since: float) -> bool:
        rows = (self._row(name, key, version) for name in self._ancestors)
        is_skipped = any(any(row.declined.since(since)) for row in rows)
        return is_skipped or (version in self.half_erased and bool(self._ancestors))

    def _judge_a_rewrite(self, folder: str, given: dict[str, str]) -> None:
        world, row = self._world, self._own_row(folder)
        if not (last := self._committed_load(folder)):
            return
        world.counts["later runs of a folder"] += 1
        is_rewritten = any(world.uploaded_at[each] > last.called_at for each in given.values())
        marked_at = world.current_ids[folder + MARKER].changed_at
        is_allowed = max(marked_at, row.replayed_at) > last.leased_at
        world.counts["runs with a late member"] += is_rewritten
        self.require(is_allowed or not is_rewritten, "a rewritten folder ran with no new marker")

    def judge_what_was_read(self, claim: Claim, members: dict[str, Given]) -> None:
        since = current().facts.leased_at
        for key, given in members.items():
            self.require(list(given.results) == self._upstreams, f"{key} lacked an upstream")
            for name, result in given.results.items():
                row = self._row(name, key, given.version)
                self.require(result, f"a set ran before {key} was done")
                self.require(result in row.results.since(since), f"{key} had a stale result")
                self.require(
                    (result or {}).get("body") == given.body, f"{key} had another's result"
                )
                self._world.counts["members' results judged"] += 1
        same = {key: (each.body, each.results) for key, each in members.items()}
        self.require(
            self._given.setdefault(claim.idempotency_key, same) == same,
            "two sets had one idempotency key",
        )

    def load(self, claim: Claim, marker: str, members: dict[str, Given]) -> dict[str, Any]:
        """The handler's effect. It returns the handler's result."""
        facts = current().facts
        times = facts.leased_at, self._called_at[id(facts)]
        self._loads.append(load := Load(marker, members, *times, facts, self.is_late))
        self._last_effects[claim.folder] = load
        self._world.trace(f"LOADS {sorted(members)}{', without its lease' * load.is_late}")
        return {"load": len(self._loads) - 1, "marker": marker}

    def judge_the_step(self, claim: Claim) -> None:
        results = self._own_row(claim.folder).results.since(current().began)
        result = claim.upstream["load"].result
        self.require(result and result in results, "a step ran on a folder that was not done")

    # At rest.

    def audit(self, folder: str, *, strictly: bool = False) -> str | None:
        """What is wrong, if anything. `strictly` is for after every repair, and a new marker."""
        world, row = self._world, self._own_row(folder)
        if row.state == "dead" and not self.has_letter("load", folder):
            return "it is dead, and has no letter"
        if row.reason == "too_large":
            return "it was refused as too large"
        if self._is_loaded(folder, exactly=strictly):
            return self._audit_the_effect(folder) or self._audit_the_step(folder)
        if strictly:
            return f"it is {row.state}, and has not run on what it holds"
        if excuse := self._excuse(folder):
            world.counts[f"folders excused: {excuse}"] += 1
            return None
        return f"it is {row.state}, has not run on what it holds, and is not reported"

    def has_lost_a_check(self, key: str) -> bool:
        """S3 tells of an undelete or a rollback as a removal, which a done folder ignores."""
        world = self._world
        files = (world.current_ids[each] for each in world.files_of(key))
        came_back = any(x.last and x.changed_at > world.uploaded_at[x.last] for x in files)
        return super().has_lost_a_check(key) or (came_back and self._own_row(key).state == "done")

    def _is_loaded(self, folder: str, *, exactly: bool) -> bool:
        """A removal reopens nothing, so its last run may have had more."""
        world, load = self._world, self._committed_load(folder)
        if not load or self._own_row(folder).state != "done":
            return False
        marker = world.current(folder + MARKER)
        if marker and marker.body.decode() != load.marker:
            return False
        wanted = self._members(folder)
        if exactly:
            return wanted == load.members
        return all(given and given == load.members.get(key) for key, given in wanted.items())

    def _members(self, folder: str) -> dict[str, Given | None]:
        """None stands for one that is unfinished."""
        world, found = self._world, {}
        for key in world.files_of(folder):
            stored = world.current(key)
            if stored and not self._was_left_out(key, stored.version_id, world.scheduler.now):
                rows = {x: self._row(x, key, stored.version_id) for x in self._ancestors}
                results = {name: rows[name].results.last for name in self._upstreams}
                given = Given(stored.version_id, stored.body.decode(), results)
                found[key] = given if all(x.state == "done" for x in rows.values()) else None
        return found

    def _excuse(self, folder: str) -> str | None:
        world, row, members = self._world, self._own_row(folder), self._members(folder)
        marker = world.current(folder + MARKER)
        if not (marker or members) and row.state in (None, "skipped", "done", "pending"):
            return "it holds nothing"
        if row.state == "dead" and not (marker and all(members.values())):
            return "it is incomplete, and has a letter"
        if row.state == "dead" and row.reason == "incomplete":
            return "it needs a new marker" if self._needs_a_new_marker(folder) else None
        if row.state in ("dead", "discarded", "skipped") and not self._has_news(folder):
            return f"it was {row.state} as it stands"
        return None

    def _needs_a_new_marker(self, folder: str) -> bool:
        """Whether some file has changed since its last commit, and its marker not since then."""
        world, load = self._world, self._committed_load(folder)
        changed_at = max(world.current_ids[key].changed_at for key in world.files_of(folder))
        marked_at = world.uploaded_at[world.current_ids[folder + MARKER].last]
        return bool(load) and changed_at > load.leased_at and marked_at < changed_at

    def _has_news(self, folder: str) -> bool:
        """Whether a file, or a marker, was uploaded after its row had ended."""
        world, ended_at = self._world, self._own_row(folder).states.changed_at
        keys = [*world.files_of(folder), folder + MARKER]
        versions = filter(None, (world.current_ids[key].last for key in keys))
        return any(world.uploaded_at[each] > ended_at + 2 * MAX_SKEW for each in versions)

    def _audit_the_effect(self, folder: str) -> str | None:
        last = self._last_effects[folder]
        if last.is_late and last.writer.ending is None:
            self._world.counts["folders excused: its last writer lost its lease, and died"] += 1
            return None
        self._world.counts["folders found loaded"] += 1
        is_the_same = last[:2] == self._committed_load(folder)[:2]
        return None if is_the_same else "its last effect is not of the run that it committed"

    def _audit_the_step(self, folder: str) -> str | None:
        step, own = self.rows["tell", folder, "current"], self._own_row(folder)
        if "tell" not in self._world.configs:
            return None
        if step.state == "done" and step.last_commit["told"] == own.last_commit["call"]:
            return None
        gave_up = step.state in ("discarded", "skipped") or (
            step.state == "dead" and self.has_letter("tell", folder)
        )
        if gave_up and step.states.changed_at > own.results.changed_at:
            return None
        return f"its step is {step.state}, and has not run on its last commit"

    def unfinished(self, folder: str) -> list[str]:
        return [key for key, given in self._members(folder).items() if not given]

    def _committed_load(self, folder: str) -> Load | None:
        result = self._own_row(folder).last_commit
        return result and self._loads[result["load"]]

    def _own_row(self, folder: str) -> RowRecord:
        return self.rows["load", folder, "current"]

    def _row(self, consumer: str, key: str, version: str) -> RowRecord:
        return self.rows[consumer, key, self._world.row_id(version)]
