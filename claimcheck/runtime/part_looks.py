"""How a part's delivery feeds the judge, and passes its lane on.

A part follows its entry in its file's plan as a mirrored key follows its version. It runs only
while the file's row still names that plan, which it confirms under its own lease.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from claimcheck.ledger import events, judge
from claimcheck.ledger.judge import View
from claimcheck.ledger.row import Dying, Erased, Pending, Plan, Row, Running
from claimcheck.ledger.table import Ledger
from claimcheck.model.checks import Check, hop_attributes
from claimcheck.model.names import version_prefix
from claimcheck.runtime.attempt import Setup, Subject
from claimcheck.runtime.claim import Claim, Withdrawn
from claimcheck.runtime.envelope import Envelope
from claimcheck.runtime.looks import KeyLooks
from claimcheck.runtime.mirror import Pinned
from claimcheck.runtime.outcomes import Ending, Outcome
from claimcheck.runtime.upstreams import Upstreams
from claimcheck.s3.downloads import Payload
from claimcheck.sets import parts
from claimcheck.sets.parts import PAGE_ENTRIES, Entry


class PartLooks(KeyLooks):
    uses_reminders = False  # a reminder could be of an earlier plan, and be dropped with it

    def __init__(
        self, setup: Setup, envelope: Envelope, check: Check, out_of_time: Callable[[], bool]
    ) -> None:
        super().__init__(replace(setup, config=setup.config.of_parts), envelope, check, out_of_time)
        self._file_config = setup.config
        self._file_ledger = Ledger(setup.clients.dynamodb, setup.config, setup.clock)
        self._file_check = check.of_its_file
        self._file = Row(*self._file_check.identity)
        self._slot = check.slot or ("", 0)  # its plan's id, and its place there
        self._entries: dict[int, Entry] = {}  # its own and its lane's next, by their places
        self._ancestors: dict[str, Row] = {}
        self._is_fresh = False  # the file's row has just been read
        self._leased: Row | None = None

    def first_row(self) -> Row:
        if not self._check.slot:  # a wake names only the row, which knows its place
            content = self._ledger.row(self._check).content
            self._slot = (content.version_id, content.size) if content else ("", 0)
        row, self._is_fresh = self._read(self._slot[1]), True
        return row

    def _read(self, index: int) -> Row:
        """Reads the part's row, the file's, and the page with that entry, in one call."""
        page = parts.page_identity(self._file, self._slot[0], index)
        rows = self._file_ledger.rows([self._check.identity, self._file.identity, page])
        self._file = rows[self._file.identity]
        for entry in parts.entries_on(rows[page])[index % PAGE_ENTRIES :][:1]:
            self._entries[index] = entry
        return rows[self._check.identity]

    @property
    def _plan(self) -> Plan | None:
        """None once the file has ended or begun another, or is about to."""
        file, plan = self._file, self._file.run.plan
        if not (plan and plan.id == self._slot[0] and self._slot[1] in self._entries):
            return None
        now, config = self._clock(), self._file_config
        view = View(
            config,
            self._file_check,
            file,
            self._ancestors,
            now,
            judge.always_covered,
            has_check=True,
        )
        # A leased file is due to the judge whatever its upstreams have done since.
        is_blocked = not (judge.is_ready(view) or file.is_being_erased)
        has_stopped = file.ended or isinstance(file.phase, Dying) or judge.restart_cause(view)
        return plan if view.covered and not (is_blocked or has_stopped) else None

    def view(self, row: Row) -> View | Outcome:
        index = self._slot[1]
        if not self._is_fresh:
            row = self._read(index)
        self._is_fresh, identity = False, self._file.identity
        above = self._file_ledger.rows_of_ancestors([identity])
        self._ancestors = {name: rows[identity] for name, rows in above.items()}
        if not (plan := self._plan):
            return self._stop(row)
        entry = self._entries[index]
        if entry.name is None and not row.name:  # it has been removed and forgotten
            self.tell(row)
            return Outcome(Ending.DUPLICATE)
        held = parts.content_of(self._file, plan, index, entry)
        return View(
            self._config,
            self._check,
            row,
            {},
            self._clock(),
            judge.always_covered,
            has_check=True,
            held=held,
        )

    def _stop(self, row: Row) -> Outcome:
        """Ends a check of a plan that is over. Its lease may have come after an erasure had wiped
        the parts, or after a newer plan had left this one out as unchanged."""
        if isinstance(self._file.phase, Erased) and row.name:
            self._ledger.apply(row, events.Erase(int(self._clock())))
        is_left_open = (
            isinstance(row.phase, Pending | Running) and row.handler_until <= self._clock()
        )
        is_ours = row.content and row.content.version_id == self._slot[0]
        was_passed = self._file.erasure or (row.commit and self._file.run.plan)
        if is_left_open and is_ours and was_passed:
            self._doubt_the_file()
        return Outcome(Ending.IGNORED)

    def lease(self, event: events.Lease) -> events.Lease:
        file = self._file
        generation = file.generation if file.content else file.version_id
        return replace(event, name=self._entries[self._slot[1]].name, generation=generation)

    def under_the_lease(self, leased: View, token: str) -> View | None:
        """Either the file's next plan sees this lease, or this sees that the plan has changed."""
        assert self._file.run.plan
        self._read(self._slot[1] + self._file.run.plan.width)
        self._leased = leased.row
        return leased if self._plan else None

    def subject(self, leased: View) -> Subject:
        config, file, s3 = self._file_config, self._file, self._setup.clients.s3
        entry, upstream = self._entries[self._slot[1]], str(config.each_output_of)
        made_by = self._ancestors[upstream]
        content = View(
            config, self._file_check, file, self._ancestors, 0, judge.always_covered
        ).content
        whole: Payload | Withdrawn = Payload(s3, self._file_check)
        read_tags = partial(Payload.read_tags, Payload(s3, self._file_check))
        if content and content.deleted:
            whole, read_tags = Withdrawn(self._file_check), partial(dict)
        elif content:
            whole = Pinned(s3, content.check(config.bucket, file.key))
            read_tags = partial(whole.read_tags_unless_changed, content)
        payload: Payload | Withdrawn = Withdrawn(self._file_check)
        if entry.name is not None:
            key = version_prefix(file.key, made_by.commit_folder) + entry.name
            bucket = config.after[upstream]["output_bucket"]
            output = Check(bucket, key, entry.output_version, 0, self._check.time)
            payload = Payload(s3, output, self._out_of_time, config.max_payload_bytes)

        def furnish(claim: Claim) -> None:
            claim._as_a_part(str(leased.row.name), whole, cache(read_tags))
            claim._row = self._check
            if not config.follows_content:  # as for a version, a replay keeps the key
                claim._scope = [config.service, file.stamp or ""]
            reader = Upstreams(config, self._setup.clients, claim, self._out_of_time)
            claim.upstream[upstream] = reader.of(config.after[upstream], made_by)

        return Subject(payload, dict, furnish)

    def doubt(self, row: Row, token: str) -> Row:
        """Anywhere but in a mirror, a late handler only repeats the effect of its own part."""
        entry = self._entries.get(self._slot[1])
        name = (entry and entry.name) or (self._leased or row).name
        if not (self._file_config.follows_content and name):
            return row
        if (row := self._ledger.apply(row, events.Doubt(token, name)).row).run.in_doubt:
            self._doubt_the_file()  # whose cursor may have passed this part
        return row

    def _doubt_the_file(self) -> None:
        if self._file_config.follows_content:
            self._file = self._file_ledger.apply(self._file, events.Doubt(None)).row
            self._send(self._file_check)

    def tell(self, row: Row) -> None:
        """A part that has ended, or raised `Later`, sends the next of its lane."""
        plan, is_through = self._file.run.plan, row.ended or not row.exists
        if not (plan and plan.id == self._slot[0] and (is_through or row.run.paused)):
            return
        following = self._slot[1] + plan.width
        is_first_time = self._leased is not None and not self._leased.run.paused
        if following < plan.size:
            if following not in self._entries:
                self._read(following)
            if entry := self._entries.get(following):
                check = parts.check_for(self._config.bucket, self._file, plan, following, entry)
                # Or each duplicate would follow its lane to the end.
                if is_first_time or not parts.has_begun(self._ledger.row(check), plan):
                    self._send(check)
        # The lane's last part may not be the last to end, if an earlier one has waited.
        may_be_last = is_through and (following >= plan.size or not is_first_time)
        if may_be_last and self._file_ledger.wake(self._file_check, self._file.run.number, None):
            self._send(self._file_check, MessageAttributes=hop_attributes(0))

    def _send(self, check: Check, **more: object) -> None:
        send = self._setup.clients.sqs.send_message
        send(QueueUrl=self._config.queue_url, MessageBody=check.to_body(), **more)
