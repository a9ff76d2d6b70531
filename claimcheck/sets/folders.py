"""Taking a census of a folder: its marker, its members, and how each stands with its upstreams."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import groupby, islice
from typing import NamedTuple

from claimcheck.ledger import judge
from claimcheck.ledger.content import NOTHING, Content, Members
from claimcheck.ledger.folders import Census
from claimcheck.ledger.judge import View
from claimcheck.ledger.row import Row
from claimcheck.ledger.table import MAX_BATCH, Ledger
from claimcheck.model.checks import Check, Identity
from claimcheck.model.config import Client, ConsumerConfig
from claimcheck.model.progress import MAX_BLOCKERS, MAX_MEMBERS, Tally
from claimcheck.model.states import State
from claimcheck.s3.versions import Version, current_of, listed_current, versions

_FIRST_BATCH = 16  # a look that stops at the first unfinished members should not read far past them
_COUNTED_FROM = 1000


class Gathered(NamedTuple):
    """A member that is done, as the look judged it."""

    check: Check
    commits: tuple[int, ...]  # of each of the folder's upstreams


@dataclass
class _Count:
    """A census that is being taken."""

    marker: Content = NOTHING
    tally: Tally = field(default_factory=Tally)
    unfinished: list[Identity] = field(default_factory=list)
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    members: Members = field(default_factory=Members)
    changed_at: float = 0
    has_expired_member: bool = False


class Folder:
    """One folder, as one consumer sees it."""

    def __init__(
        self, s3: Client, dynamodb: Client, config: ConsumerConfig, name: str, now: float
    ) -> None:
        self.marker_key = name + str(config.complete_when)
        self.done: list[Gathered] = []  # by the last census that was asked to keep them
        self._s3, self._name, self._now = s3, name, now
        self._config = config.of_members
        self._ledger = Ledger(dynamodb, self._config, results=False)

    def census(
        self,
        *,
        after: str = "",
        stop_if_unfinished: bool = False,
        keep_done: bool = False,
        out_of_time: Callable[[], bool] = lambda: False,
    ) -> Census:
        """It says what the members are only if it has read them all, from the start."""
        count, self.done = _Count(), []
        listed, size, too_large = self._members(count, after), _FIRST_BATCH, None
        is_whole, ahead, known = not after, list[Check](), 0
        while batch := list(islice(listed, size)):
            for check, view in zip(batch, self._views(batch), strict=True):
                self._add(count, check, view, keep_done=keep_done)
            # Listing costs a tenth of what reading rows does, so a large folder is counted first.
            if not after and not ahead and count.members.count > _COUNTED_FROM:
                ahead = list(islice(listed, MAX_MEMBERS + 1 - count.members.count))
                known, listed = count.members.count + len(ahead), iter(ahead)
            if max(known, count.members.count) > MAX_MEMBERS:
                too_large = f"it has more than {MAX_MEMBERS:,} files. Split it into several folders"
            elif len(batch) == size and out_of_time():  # a shorter batch was the last
                too_large = (
                    f"time ran out after {count.members.count:,} of its files had been looked at. "
                    "Raise timeout_seconds or memory_mb"
                )
            if too_large or (stop_if_unfinished and count.unfinished):
                is_whole = False
                break
            size = min(MAX_BATCH, 2 * size)
        members = replace(count.members, versions=count.digest.hexdigest()[:32])
        return Census(
            count.marker,
            members if is_whole else None,
            count.tally.progress() if is_whole else None,
            count.tally.blocked_by,
            tuple(count.unfinished),
            max(count.changed_at, members.touched_at),
            count.has_expired_member,
            too_large,
        )

    def still_unfinished(self, watched: Sequence[Identity]) -> Census | None:
        """From the first of those members that has neither ended nor gone."""
        checks = [Check(self._config.bucket, *each, 0, _EPOCH) for each in watched]
        for index, view in enumerate(self._views(checks, is_listed=False)):
            member = judge.as_a_member(view, checks[index].key)
            if member.state not in (State.DONE, State.SKIPPED) and self._is_current(watched[index]):
                return Census(NOTHING, blocked_by=(member,), unfinished=tuple(watched[index:]))
        return None

    def _is_current(self, identity: Identity) -> bool:
        current = listed_current(self._s3, self._config.bucket, identity[0])
        return current is not None and current.identity == identity

    def _members(self, count: _Count, after: str) -> Iterator[Check]:
        """The current versions that are covered. It notes in `count` whatever else it passes."""
        config = self._config
        listed = versions(self._s3, config.bucket, self._name, after, first_page=_FIRST_BATCH)
        newest: Version
        for key, (newest, *_) in ((k, islice(own, 1)) for k, own in groupby(listed, _key)):
            if key != self.marker_key and not config.covers(key, newest.check.time):
                continue
            changed = newest.replaced_at or newest.check.time
            count.changed_at = max(count.changed_at, changed.timestamp())
            if key == self.marker_key:
                count.marker = Content.of(current_of(newest))
            elif not newest.replaced_at:
                yield newest.check
            elif not newest.deleted_at(config.retention_days):
                count.has_expired_member = True

    def _views(self, checks: Sequence[Check], *, is_listed: bool = True) -> Iterator[View]:
        config = self._config
        own = [each.for_consumer(config) for each in checks]
        above = self._ledger.rows_of_ancestors([each.identity for each in own])
        for listed, check in zip(checks, own, strict=True):
            ancestors = {name: rows[check.identity] for name, rows in above.items()}
            view = View(
                config,
                check,
                Row(*check.identity),
                ancestors,
                self._now,
                judge.always_covered,
                current=True,
            )
            yield (
                replace(view, held=Content.of(listed))
                if is_listed and config.follows_content
                else view
            )

    def _add(self, count: _Count, check: Check, view: View, *, keep_done: bool) -> None:
        member, uploaded = judge.as_a_member(view, check.key), int(check.time.timestamp())
        commits = tuple(row.commits for row in view.upstreams.values())
        count.tally.add(member)
        count.digest.update(f"{check.key}\0{check.version_id}\0{check.stamp or ''}\0".encode())
        so_far = count.members
        count.members = Members(
            so_far.count + 1,
            commits=so_far.commits + sum(commits),
            oldest=min(so_far.oldest or uploaded, uploaded),
            newest=max(so_far.newest, uploaded),
            touched_at=max(
                [so_far.touched_at, *(x.updated_at or 0 for x in view.upstreams.values())]
            ),
        )
        if member.state == State.DONE and keep_done:
            self.done.append(Gathered(check, commits))
        elif (
            member.state not in (State.DONE, State.SKIPPED) and len(count.unfinished) < MAX_BLOCKERS
        ):
            count.unfinished.append(check.identity)


_EPOCH = datetime.fromtimestamp(0, UTC)


def _key(version: Version) -> str:
    return version.check.key
