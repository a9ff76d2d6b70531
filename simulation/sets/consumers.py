"""The handlers of the stages with sets. They fail, stall and wait as a mirror's do."""

from typing import Any

from claimcheck import Claim, Skip
from simulation.mirrors.consumers import MirrorConsumers
from simulation.scheduler import current
from simulation.sets.folder_referee import FolderReferee, Given
from simulation.sets.part_referee import PartReferee
from simulation.sets.worlds import PRIVATE, parts_in


class FolderConsumers(MirrorConsumers):
    _referee: FolderReferee

    def _handle(self, claim: Claim) -> dict[str, Any]:
        self._referee.called(claim)
        work = {"load": self._load, "tell": self._tell}.get(current().consumer, self._check)
        return work(claim) | {"call": next(self._runs)}

    def _check(self, claim: Claim) -> dict[str, Any]:
        body = None if claim.deleted else claim.open().read().decode()
        self._take_time()
        self._perhaps_stop_short(claim, body)
        return {"body": body}

    def _load(self, claim: Claim) -> dict[str, Any]:
        self._referee.judge_the_members(claim)
        marker, members = claim.open().read().decode(), {}
        self._take_time()
        for each in claim.members:
            body = each.open().read().decode()
            results = {name: upstream.result for name, upstream in each.upstream.items()}
            members[each.key] = Given(each.version_id, body, results)
        self._referee.judge_what_was_read(claim, members)
        result = self._referee.load(claim, marker, members)
        self._perhaps_stop_short(claim, marker)
        return result

    def _tell(self, claim: Claim) -> dict[str, Any]:
        self._referee.judge_the_step(claim)
        self._take_time()
        self._perhaps_stop_short(claim, claim.upstream["load"].result["marker"])
        return {"told": claim.upstream["load"].result["call"]}


class PartConsumers(MirrorConsumers):
    _referee: PartReferee

    def _handle(self, claim: Claim) -> dict[str, Any]:
        self._referee.called(claim)
        return getattr(self, f"_{current().consumer}")(claim) | {"call": next(self._runs)}

    def _split(self, claim: Claim) -> dict[str, Any]:
        """Outside a mirror, each call gives other texts, so that a stale part shows."""
        texts = {} if claim.deleted else parts_in(claim.open().read())
        if self._world.mode != "mirror":
            texts = {name: f"{letter}{next(self._runs)}" for name, letter in texts.items()}
        self._take_time()
        if self._world.rng.random() < 0.1:  # the parts are what this stage is about
            self._perhaps_stop_short(claim, "B")
        for name, text in texts.items():
            claim.write_output(name, text, content_type="text/plain")
        return {"texts": texts}

    def _embed(self, claim: Claim) -> dict[str, Any]:
        referee = self._referee
        text = None if claim.deleted else claim.open().read().decode()
        referee.judge_the_part(claim, text)
        self._take_time()
        if writes_first := self._world.rng.random() < 0.8 and not self._skips(text):
            referee.write(claim, text)
        try:
            self._perhaps_stop_short(claim, text)
        except Skip:
            referee.skipped.add(text)
            raise
        if not writes_first:
            referee.write(claim, text)
        if text:
            claim.write_output("vector", text, content_type="text/plain")
        return {PRIVATE: claim.part, "text": text}

    def _skips(self, text: str | None) -> bool:
        return self._world.kinds.get(("embed", (text or "-")[0])) == "skipped"

    def _publish(self, claim: Claim) -> dict[str, Any]:
        self._take_time()
        found = {} if claim.deleted else claim.upstream["embed"].parts
        texts = {name: each.result["text"] for name, each in found.items()}
        vectors = {name: each.open("vector").read().decode() for name, each in found.items()}
        self._referee.require(texts == vectors, "a part's output was not of its commit")
        self._referee.judge_the_step(claim, texts)
        return {"texts": texts}
