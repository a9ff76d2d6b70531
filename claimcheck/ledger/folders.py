"""Whether a folder is complete, given what a look found. There is no I/O here, and no clock."""

from dataclasses import dataclass, replace

from claimcheck.ledger.content import Content, Members
from claimcheck.ledger.row import Dead, Discarded, Row
from claimcheck.model.checks import Identity
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.progress import Blocker, Progress
from claimcheck.model.states import Reason

QUIET_SECONDS = 10  # a marker may overtake the last files that its sender uploads beside it


@dataclass(frozen=True)
class Census:
    """What one look at a folder found."""

    marker: Content
    members: Members | None = None  # None unless it listed the whole folder
    progress: Progress | None = None  # the same
    blocked_by: tuple[Blocker, ...] = ()
    unfinished: tuple[Identity, ...] = ()  # the first few, in the order of their keys
    changed_at: float = 0
    has_expired_member: bool = False
    too_large: str | None = None  # why it gave up


@dataclass(frozen=True)
class Lack:
    """Why a folder cannot run as it is."""

    detail: str
    fatal: Reason | None = None  # if no wait can mend it
    quiet_at: float = 0  # if it only has to settle
    needs_new_marker: bool = False
    is_empty: bool = False  # it has no marker and no member, so there is nothing to wait for


def assess(row: Row, census: Census, config: ConsumerConfig, now: float) -> Content | Lack:
    """What the folder's row should be on now, or else what is missing."""
    marker, members = census.marker, census.members
    is_thinned = _is_thinned(row, census, config, now)
    if as_it_was := _unless_there_is_news(row, census, is_thinned=is_thinned):
        return as_it_was
    if census.too_large:
        return Lack(census.too_large, Reason.TOO_LARGE)
    if is_thinned:
        return Lack("some of its files have expired, so it is not whole", Reason.PAYLOAD_MISSING)
    if marker.deleted:
        is_empty = members is not None and not members.count
        return Lack(
            _naming(f"its marker {config.complete_when} is missing", census), is_empty=is_empty
        )
    if census.blocked_by:
        return Lack(_naming("not all of its files are through", census))
    content = replace(marker, members=members)
    if members is None or _is_half_rewritten(row, content):
        detail = f"it has a new file since its last run, and needs a new {config.complete_when}"
        return Lack(detail, needs_new_marker=True)
    if now < (quiet_at := census.changed_at + QUIET_SECONDS):
        return Lack(f"it has changed in the last {QUIET_SECONDS} seconds", quiet_at=quiet_at)
    return content


def deadline(row: Row, config: ConsumerConfig, now: float) -> float:
    """When a folder that is still incomplete becomes a dead letter."""
    return (row.gathering.since if row.gathering else now) + config.max_wait_days * 86_400


def _naming(problem: str, census: Census) -> str:
    names = ", ".join(f"{each.name} is {each.state}" for each in census.blocked_by)
    counted = f" ({census.progress})" if census.progress and census.progress.total else ""
    return problem + counted + (names and f": {names}")


def _unless_there_is_news(row: Row, census: Census, *, is_thinned: bool) -> Content | None:
    """What a row that has ended stays on. Removing a file, or the marker, does not reopen it."""
    ran_on, marker, members = row.ended_on, census.marker, census.members
    if not (row.ended and row.content and members):
        return None
    last_upload = max(marker.uploaded, members.newest)
    if isinstance(row.phase, Discarded) and last_upload < (row.updated_at or 0):
        return row.content
    if not (ran_on and ran_on.members):
        return None
    before = ran_on.members
    has_lost_some = members.versions != before.versions
    has_new_commit = members.touched_at > before.touched_at or (
        members.commits > before.commits and not has_lost_some
    )
    if members.has_new_version(before) or has_new_commit:
        return None
    if marker.deleted or is_thinned:
        return row.content
    if marker.is_same_upload(ran_on):
        # The file that was removed may be what the handler died of.
        died_of_it = isinstance(row.phase, Dead) and row.content == ran_on
        return None if has_lost_some and died_of_it else row.content
    again = replace(marker, members=before)
    is_the_same = row.content == ran_on and again.is_unchanged_from(ran_on) and not has_lost_some
    return again if is_the_same else None


def _is_half_rewritten(row: Row, content: Content) -> bool:
    """Whether it may hold old files and new, since no marker has come after the new ones.

    Before its first commit there are no old files, so a correction needs no new marker.
    """
    used = row.ended_on if row.commit else None
    if not (used and used.members and content.members and content.is_same_upload(used)):
        return False
    is_asked_for = row.run.replayed or (row.content and content.members == row.content.members)
    return content.members.has_new_version(used.members) and not is_asked_for


def _is_thinned(row: Row, census: Census, config: ConsumerConfig, now: float) -> bool:
    """A listing shows an expired file only until the sweep deletes it, so the row tells too."""
    if not config.retention_days or census.has_expired_member:
        return census.has_expired_member
    life, marker, ran_on = config.retention_days * 86_400, census.marker, row.content
    if not marker.deleted and marker.uploaded <= row.thinned_for:
        return True
    if not (ran_on and ran_on.members):
        ran_on = row.ended_on
    if ran_on and ran_on.members:
        if marker.deleted:  # with a newer file, it is a new drop that waits for its marker
            has_news = census.members is None or census.members.newest > ran_on.members.newest
            return ran_on.uploaded + life <= now and not has_news
        before, members = ran_on.members, census.members
        if members and before.count and before.oldest + life <= now:
            # With another marker, it is a new drop only if none of the old files is left.
            is_same_drop = marker.is_same_upload(ran_on) or 0 < members.oldest <= before.newest
            if is_same_drop and (members.oldest > before.oldest or not members.count):
                return True
    # The files that it began to wait with have expired, and this marker was meant for them too.
    began = row.gathering.since if row.gathering else now
    return not marker.deleted and marker.uploaded < began + life <= now
