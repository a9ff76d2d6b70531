"""What must hold once a stage of mirrors has come to rest. Every excuse is made here."""

import json
from itertools import product

from simulation.mirrors.referee import MirrorReferee
from simulation.mirrors.world import Content, MirrorWorld, type_in
from simulation.writes import text_of

_UNDECIDED = "a version with no known type"  # which no store can hold


class Audit:
    def __init__(self, world: MirrorWorld, referee: MirrorReferee) -> None:
        self._world, self._referee = world, referee

    def before_the_sweep(self) -> None:
        """A sweep would hide a check that the product dropped, so only outside losses excuse."""
        for name, key in self._unequal():
            chain = self._chain(name)
            if not any((x, key) in self._world.excused or self._was_moved(x, key) for x in chain):
                self._fail(name, key, "and no check was lost")

    def after_the_sweep(self, half_erased: set[str]) -> None:
        """`half_erased` has the keys that the sweep reported for what an erasure had left."""
        for name, key in product(self._world.configs, self._world.keys):
            if self._is_left_by_an_erasure(name, key) and key not in half_erased:
                self._world.fail("an erased key still has its payload, and is not reported", key)
        for name, key in self._unequal():
            if not any(self._was_moved(each, key) for each in self._chain(name)):
                self._fail(name, key, "even after a sweep")

    def after_the_repairs(self) -> None:
        """Every handler now works, and every letter has been redriven."""
        world = self._world
        for name, key in self._unequal():
            self._fail(name, key, "even after the repairs")
        for name, key in product(world.configs, world.keys):
            given_up = self._referee.histories[name, key].given_up
            if given_up and given_up.state == "dead" and self._should_have_run(name, key):
                world.fail(f"{name} is still dead, though nothing is wrong with its key", key)
            if self._is_left_by_an_erasure(name, key):
                world.fail("an erased key still has its payload, even after the repairs", key)
            self._judge_erased_row(name, key)

    def count_the_verdicts(self) -> None:
        for name, key in product(self._world.configs, self._world.keys):
            verdict = "equal" if self._is_equal(name, key) else self._excuse(name, key)
            self._world.counts[f"stores after the repairs: {verdict}"] += 1

    def _is_equal(self, name: str, key: str) -> bool:
        return self._referee.stores[name].entry(key).content == self._wanted(name, key)

    def _wanted(self, name: str, key: str) -> Content:
        content, config = self._world.content(key), self._world.configs[name]
        if self._is_left_by_an_erasure(name, key):
            return None
        if content is None or config.types is None or type_in(content) in config.types:
            return content
        return None if type_in(content) in config.known_types else _UNDECIDED

    def _is_left_by_an_erasure(self, name: str, key: str) -> bool:
        """One that was interrupted leaves a payload, which must not be mirrored again."""
        stored, histories = self._world.current(key), self._referee.histories
        erased = (histories[each, key].erased_versions for each in self._chain(name))
        return bool(stored) and any(stored.version_id in each for each in erased)

    def _should_have_run(self, name: str, key: str) -> bool:
        """A dead step that an ancestor holds up is left alone by a redrive."""
        held_up = any(self._referee.histories[x, key].given_up for x in self._chain(name)[1:])
        return self._wanted(name, key) != _UNDECIDED and not held_up

    def _unequal(self) -> list[tuple[str, str]]:
        pairs = product(self._world.configs, self._world.keys)
        return [x for x in pairs if not (self._is_equal(*x) or self._excuse(*x))]

    def _excuse(self, name: str, key: str) -> str | None:
        entry = self._referee.stores[name].entry(key)
        if entry.is_late and entry.writer.ending is None:
            return "its last writer lost its lease, and then died"
        return next(filter(None, (self._given_up(each, key) for each in self._chain(name))), None)

    def _given_up(self, name: str, key: str) -> str | None:
        """Only on the present inputs, since new ones have to revive the key."""
        world, histories = self._world, self._referee.histories
        if not (given_up := histories[name, key].given_up):
            return None
        if upstreams := world.configs[name].after:
            on_present_inputs = all(histories[x, key].committed_at < given_up.at for x in upstreams)
        else:
            on_present_inputs = world.content(key) in given_up.contents
        if not (on_present_inputs or given_up.of_an_erasure):
            return None
        if given_up.state == "discarded":
            return "discarded"
        letters = world.sqs.queues[f"{name}-dlq"].values()
        return "dead" if any(world.subject_of(each.body) == key for each in letters) else None

    def _was_moved(self, name: str, key: str) -> bool:
        """Whether the redrive policy has made a letter of one of its checks."""
        letters = self._world.sqs.queues[f"{name}-dlq"].values()
        return any(x.moved_from and self._world.subject_of(x.body) == key for x in letters)

    def _chain(self, name: str) -> list[str]:
        """The consumer, and then all that come before it."""
        upstreams = self._world.configs[name].after
        return [name, *(each for upstream in upstreams for each in self._chain(upstream))]

    def _judge_erased_row(self, name: str, key: str) -> None:
        """Any result has to be of an upload that the erasure did not cover."""
        world = self._world
        row = world.dynamodb.tables[name].get((key, "current"), {})
        result = json.loads(text_of(row, "result") or "null")
        for began, _ in self._referee.erasures[key][-1:]:
            world.counts["erased rows judged"] += 1
            commits = self._referee.histories[name, key].commits
            mirrored_since = any(x["content"] and x["leased_at"] > began for x in commits)
            if result and (result["leased_at"] < began or not mirrored_since):
                world.fail(f"an erased key's row still holds a result of {name}", key)

    def _fail(self, name: str, key: str, when: str) -> None:
        stored, wanted = self._referee.stores[name].entry(key).content, self._wanted(name, key)
        self._world.fail(f"{name} stores {stored} in place of {wanted}, {when}", key)
