"""How a folder's delivery feeds the judge, at a cost that stays in proportion to its members."""

from dataclasses import replace
from functools import partial

from claimcheck.ledger import events, folders
from claimcheck.ledger.content import NOTHING, Content
from claimcheck.ledger.folders import QUIET_SECONDS, Census, Lack
from claimcheck.ledger.judge import View
from claimcheck.ledger.row import Gathering, Row
from claimcheck.model.checks import News
from claimcheck.model.errors import KeyChanged
from claimcheck.model.states import Reason
from claimcheck.runtime.attempt import Subject
from claimcheck.runtime.claim import Claim
from claimcheck.runtime.looks import KeyLooks
from claimcheck.runtime.mirror import look_at
from claimcheck.runtime.outcomes import Ending, Outcome, dead
from claimcheck.runtime.upstreams import Upstreams
from claimcheck.sets.folders import Folder

_STIR_SECONDS = 2  # between notes of the last event, so that a burst of them costs few writes
_LONGEST_SECONDS = 900  # between looks at a folder that waits
_MOST_POSTPONEMENTS = 90  # or a folder that never stops changing would never reach its deadline
_MOST_SLOW_LOOKS = 3


class FolderLooks(KeyLooks):
    """For the consumer that gathers a folder. Its steps look as any mirror's step does."""

    _folder: Folder

    def sift(self, row: Row) -> Outcome | None:
        """An event only sets a reminder for when the folder may have gone quiet."""
        envelope, now = self._envelope, self._clock()
        if envelope.reminder:
            # A later reminder has looked since. One that comes again may be keeping a retry alive.
            if envelope.reminder < row.reminder.number and not row.reminder.due_at:
                return Outcome(Ending.DUPLICATE) if envelope.receives == 1 else None
            left = row.stirred_at + QUIET_SECONDS - now
            if left < 1 or not envelope.reminder % _MOST_POSTPONEMENTS:
                return None
            self._reminders.come_back(row, left)
            return Outcome(Ending.RELAYED)
        if self._check.news == News.REQUEST or envelope.is_of_a_wait or envelope.was_a_letter:
            return None
        reopens_nothing = not row.exists or (row.final and not row.gathering)
        if self._check.news == News.TAGS or (self._check.news == News.REMOVAL and reopens_nothing):
            return Outcome(Ending.IGNORED)
        if now >= row.stirred_at + _STIR_SECONDS:
            row = self._ledger.apply(row, events.Stir(round(now, 3))).row
        self._reminders.come_back(row, QUIET_SECONDS)
        return Outcome(Ending.RELAYED)

    def view(self, row: Row) -> View | Outcome:
        view = super().view(row)
        if not (isinstance(view, View) and view.census and (row.exists or view.has_check)):
            return view
        # The note lets the next look start where this one stopped, and dates the wait.
        gathering = None
        if (lack := view.lack) and not (row.final and not view.is_gathering):
            since = row.gathering.since if row.gathering else int(view.now)
            gathering = Gathering(since, view.census.unfinished, lack.needs_new_marker)
        is_thinned = lack and lack.fatal == Reason.PAYLOAD_MISSING
        if (gathering == row.gathering and not is_thinned) or not (lack or row.ended):
            return view
        thinned_for = view.census.marker.uploaded if is_thinned else 0
        noted, refused = self._ledger.apply(row, events.Gather(gathering, row, thinned_for))
        return Outcome(Ending.BUSY, retry_after=1) if refused else view.with_row(noted, view.now)

    def wait_for_members(self, view: View, deadline: float) -> Outcome:
        """No event says that a member was skipped, so it looks again, less and less often."""
        now, lack, census = self._clock(), view.lack, view.census or Census(NOTHING)
        assert lack
        seconds = max(QUIET_SECONDS, (now - (view.row.stirred_at or view.row.updated_at or 0)) / 2)
        if lack.quiet_at:
            seconds = lack.quiet_at - now
        elif census.marker.deleted or lack.needs_new_marker:
            seconds = _LONGEST_SECONDS
        self._reminders.come_back(view.row, max(1, min(seconds, _LONGEST_SECONDS, deadline - now)))
        return Outcome(Ending.RELAYED, detail=lack.detail)

    def under_the_lease(self, leased: View, token: str) -> View | None:
        view = self._with_what_it_holds(leased)
        return self._retargeted(view, token) if not view.lack or self._verdict(view) else None

    def subject(self, leased: View) -> Subject | Outcome:
        if verdict := self._verdict(leased):
            return verdict
        subject = super().subject(leased)
        assert isinstance(subject, Subject)

        def furnish(claim: Claim) -> None:
            subject.furnish(claim)
            reader = Upstreams(self._config, self._setup.clients, claim, self._out_of_time)
            claim.members = reader.members(self._folder.done)

        return replace(subject, furnish=furnish)

    def _verdict(self, view: View) -> Outcome | None:
        """For a folder that cannot run, and is to wait no longer."""
        if not (lack := view.lack):
            return None
        if lack.fatal:
            return dead(lack.fatal, lack.detail)
        if self._clock() < folders.deadline(view.row, self._config, self._clock()):
            return None
        if lack.is_empty:
            return Outcome(Ending.SKIPPED, Reason.DELETED)
        days = self._config.max_wait_days
        return dead(Reason.INCOMPLETE, f"it waited for {days:g} days, and {lack.detail}")

    def _with_what_it_holds(self, view: View) -> View:
        clients, config, row = self._setup.clients, self._config, view.row
        if not config.covers(self._check.key):
            return view
        self._folder = Folder(clients.s3, clients.dynamodb, config, self._check.key, view.now)
        self._sight = look_at(clients.s3, config, self._folder.marker_key, trusts_a_404=True)
        marker = self._sight.content
        census = self._census(row, marker)
        if census.members and not census.marker.is_same_upload(marker):
            raise KeyChanged("its marker changed while the folder was being looked at")
        census = replace(census, marker=marker)
        found = folders.assess(row, census, config, self._clock())
        if not isinstance(found, Lack):
            return replace(view, census=census, held=found, lack=None)
        view = replace(view, census=census, held=NOTHING, lack=found)
        # No event says that it has gone quiet, and only a folder that waits looks again by itself.
        waits = view.is_gathering and found.quiet_at < folders.deadline(row, config, view.now)
        if found.quiet_at and not waits:
            self._reminders.come_back(row, max(1, found.quiet_at - self._clock()))
        return view

    def _is_too_slow(self) -> bool:
        """One look that runs out of time may have met a stall, and not too many files."""
        is_out_of_time = self._out_of_time()
        if is_out_of_time and self._envelope.receives < _MOST_SLOW_LOOKS:
            raise KeyChanged("time ran out while its folder was being looked at")
        return is_out_of_time

    def _census(self, row: Row, marker: Content) -> Census:
        """It lists as little as it can, unless the look is to decide what runs or dies."""
        folder, gathering, now = self._folder, row.gathering, self._clock()
        look = partial(folder.census, out_of_time=self._is_too_slow)
        is_asked_for = self._check.news == News.REQUEST and self._envelope.seems_first
        # Only a whole listing can tell a new file from a removal.
        has_run = bool(row.content and row.content.members)
        may_be_news = row.ended and has_run and not gathering
        is_overdue = now >= folders.deadline(row, self._config, now) and (has_run or not row.ended)
        if row.lease or is_asked_for or may_be_news or is_overdue:
            return look(keep_done=bool(row.lease))
        is_old_marker = row.ended_on and marker.is_same_upload(row.ended_on)
        if marker.deleted or (gathering and gathering.needs_new_marker and is_old_marker):
            return Census(marker)
        if gathering and gathering.watched:
            if waiting := folder.still_unfinished(gathering.watched):
                return waiting
            further = look(after=gathering.watched[-1][0], stop_if_unfinished=True)
            if further.unfinished:
                return further
        return look(stop_if_unfinished=True)
