"""What a handler reads of others' commits: its upstreams, their parts, and a folder's members.

A set may have 100,000 members, so their rows are read in batches, and only when the handler asks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from claimcheck.ledger.row import Done, Row
from claimcheck.ledger.table import MAX_BATCH, Ledger
from claimcheck.model.checks import Identity
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.errors import KeyChanged
from claimcheck.runtime.claim import Claim, Member, Upstream
from claimcheck.runtime.mirror import Pinned
from claimcheck.runtime.outputs import CommittedOutputs
from claimcheck.s3.clients import Clients
from claimcheck.sets import parts
from claimcheck.sets.folders import Gathered

Described = Mapping[str, Any]  # one upstream, as a step's settings give it


class _Commits:
    """The rows of a set's members in one ledger, which must still be as they were judged."""

    def __init__(self, ledger: Ledger, identities: Sequence[Identity]) -> None:
        self._ledger, self._identities = ledger, identities
        self._batch = lru_cache(maxsize=2)(self._read)

    def _read(self, start: int) -> list[Row]:
        return list(self._ledger.rows(self._identities[start : start + MAX_BATCH]).values())

    def row(self, index: int, commits: int) -> Row:
        row = self._batch(index - index % MAX_BATCH)[index % MAX_BATCH]
        if row.commits != commits or not isinstance(row.phase, Done):
            raise KeyChanged("a member of its set has been run again or erased meanwhile")
        return row


@dataclass(frozen=True)
class Upstreams:
    config: ConsumerConfig
    clients: Clients
    claim: Claim
    out_of_time: Callable[[], bool]

    def of(self, described: Described, row: Row, *, is_one_of_many: bool = False) -> Upstream:
        outputs = CommittedOutputs(
            self.clients.s3, described["output_bucket"], row, self.out_of_time
        )
        download = self.claim._download_one_of_many if is_one_of_many else self.claim._download
        own_parts = partial(self._parts, described, row) if described.get("parts") else None
        return Upstream(
            lambda: row.result, lambda: outputs, download, own_parts, self.claim._guarded
        )

    def members(self, done: Sequence[Gathered]) -> list[Member]:
        config, identities = self.config.of_members, [each.check.identity for each in done]
        commits = [_Commits(self._ledger(x, config), identities) for x in config.after.values()]

        of_members = replace(self, config=config)

        def upstream(index: int) -> dict[str, Upstream]:
            rows = (x.row(index, n) for x, n in zip(commits, done[index].commits, strict=True))
            named = zip(config.after.items(), rows, strict=True)
            return {name: of_members.of(x, row, is_one_of_many=True) for (name, x), row in named}

        def payload(index: int) -> Pinned:
            check = done[index].check
            return Pinned(self.clients.s3, check, self.out_of_time, config.max_payload_bytes)

        return [Member(self.claim, x.check, n, payload, upstream) for n, x in enumerate(done)]

    def _ledger(self, described: Described, config: ConsumerConfig) -> Ledger:
        return Ledger(self.clients.dynamodb, replace(config, table=described["table"]))

    def _parts(self, described: Described, file: Row) -> dict[str, Upstream]:
        """By name, in order. Parts run only while their file is unfinished, so a commit that still
        stands afterwards shows that these all belong to it."""
        if not (isinstance(file.phase, Done) and (plan := file.run.plan)):
            return {}
        ledger = self._ledger(described, self.config)
        found = sorted((str(x.name), x.identity, x.commits) for x in parts.committed(ledger, file))
        _Commits(ledger, [file.identity]).row(0, file.commits)
        if len(found) != plan.total - plan.all_skipped:
            raise KeyChanged("some of its upstream's parts are missing: replay that consumer")
        rows = _Commits(ledger, [identity for _, identity, _ in found])

        def part(index: int, commits: int) -> Upstream:
            row, s3 = partial(rows.row, index, commits), self.clients.s3
            return Upstream(
                lambda: row().result,
                lambda: CommittedOutputs(s3, described["output_bucket"], row(), self.out_of_time),
                self.claim._download_one_of_many,
                guarded=self.claim._guarded,
            )

        return {name: part(index, commits) for index, (name, _, commits) in enumerate(found)}
