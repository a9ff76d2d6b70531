"""What a file's row does under its lease, in place of a handler, when its parts do the work.

It writes a plan of the parts that have to run, and sends the first few. Each part then sends the
next of its lane. The file's row only follows them with a cursor, and sends what was lost.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby, islice

from claimcheck.ledger import events
from claimcheck.ledger.content import digest_of
from claimcheck.ledger.judge import View
from claimcheck.ledger.row import Done, Plan, Row, Running, Skipped
from claimcheck.ledger.table import MAX_BATCH, Ledger
from claimcheck.model.config import Client, ConsumerConfig
from claimcheck.model.errors import KeyChanged, Unprocessable
from claimcheck.model.progress import MAX_MEMBERS
from claimcheck.model.states import Reason, State
from claimcheck.runtime.outcomes import Ending, Outcome, dead
from claimcheck.runtime.outputs import CommittedOutputs
from claimcheck.sets import parts
from claimcheck.sets.parts import PAGE_ENTRIES, Entry

_WORK_SECONDS = 20  # of one delivery, which then hands on to the next
_SOONEST_SECONDS, _USUAL_SECONDS, _LATEST_SECONDS = 2, 30, 900  # between its looks
_LOST_AFTER_SECONDS = 60
_PAGE_DAYS = 30  # a plan that outlives its pages is made again
_THREADS = 8


@dataclass
class Lead:
    config: ConsumerConfig
    ledger: Ledger
    sqs: Client
    clock: Callable[[], float]
    row: Row  # the file's, leased
    outputs: CommittedOutputs | None  # None for a mirrored key that is deleted
    labels: Callable[[], object]  # what a mirror's parts depend on, besides their own bytes
    older: Callable[[], Iterable[View]]  # the key's versions, nearest first
    code_version: str | None

    def run(self) -> Outcome:
        now = self.clock()
        self._stop_at = now + min(_WORK_SECONDS, self.config.timeout_seconds / 3)
        plan = self.row.run.plan or self._new_plan()
        if plan.planned_to is not None:
            if not self.row.run.plan and self._an_older_version_has_a_part_running():
                return self._wait(plan, "a part of an older version is still running", soon=True)
            if (plan := self._extend(plan)).planned_to is not None:
                self._save(plan)
                return self._wait(plan, "its parts are being planned", soon=True)
        if (ahead := self._advance(plan)) is None:
            self._save(None)
            return self._wait(plan, "its plan has expired, and is being made again", soon=True)
        if ahead.cursor == ahead.size:
            self._save(ahead)
            return self._end(ahead)
        is_stuck = ahead.cursor == plan.cursor and now >= plan.moved_at + _LOST_AFTER_SECONDS
        if (sends := is_stuck or not plan.moved_at) or ahead.cursor > plan.cursor:
            ahead = replace(ahead, moved_at=int(now))
        self._save(ahead)  # first, since a part runs only under the plan that this row names
        if sends:
            self._send_what_is_due(ahead)
        return self._wait(ahead, None, soon=self._is_out_of_time)

    @property
    def _token(self) -> str:
        assert isinstance(self.row.phase, Running)
        return self.row.phase.token

    @property
    def _is_out_of_time(self) -> bool:
        return self.clock() >= self._stop_at

    def _save(self, plan: Plan | None) -> None:
        self.row, refused = self.ledger.apply(self.row, events.Planned(self._token, plan))
        if refused:
            raise KeyChanged("the file's lease was taken away")

    def _wait(self, plan: Plan, why: str | None, *, soon: bool) -> Outcome:
        """The last parts wake it, so it looks only now and then, and less often as time passes."""
        since = self.clock() - plan.began
        seconds = max(_SOONEST_SECONDS, since / 10) if soon else max(_USUAL_SECONDS, since / 2)
        seconds = min(_LATEST_SECONDS, seconds)
        detail = why or "its parts are running"
        return Outcome(
            Ending.DEFERRED, Reason.PARTS, detail, outputs={}, paused=True, retry_after=seconds
        )

    def _end(self, plan: Plan) -> Outcome:
        if plan.dead:  # with no names, which may come from the payload
            count = f"{plan.dead:,} of its {max(plan.total, plan.size):,} parts died"
            return dead(Reason.PARTS_FAILED, f"{count}. `claimcheck status` names them")
        return Outcome(Ending.DONE, outputs={}, code_version=plan.code_version)

    # Planning.

    def _new_plan(self) -> Plan:
        if (total := len(self.outputs or ())) > MAX_MEMBERS:
            raise Unprocessable(
                Reason.REJECTED,
                f"{self.config.each_output_of} wrote {total:,} outputs, and a file can have "
                f"at most {MAX_MEMBERS:,} parts. Make the parts larger",
            )
        id, width = self._token[:16], self.config.parts_in_flight
        return Plan(id, int(self.clock()), width, total, self.code_version)

    def _an_older_version_has_a_part_running(self) -> bool:
        """One that was superseded, discarded or erased has ended without waiting for its parts."""
        for row in (each.row for each in self.older()) if self.config.keeps_order else ():
            if row.has_parts_out:
                own = parts.rows_of(self.ledger, row)
                return any(part.handler_until > self.clock() for part in own)
            if row.run.plan:  # so it has waited for all that are older still
                break
        return False

    def _extend(self, plan: Plan) -> Plan:
        """Compares the outputs with the parts' rows, in the order of ids, as far as it can."""
        first = plan.size - plan.size % PAGE_ENTRIES
        entries = self._entries(plan, first, plan.size) if plan.size > first else []
        if entries is None:
            return self._new_plan()
        for id, entry, part in self._side_by_side(plan):
            # That part may yet commit, and its effect must not land after the new run's.
            if part and part.handler_until > self.clock():
                break
            if entry and part and self._is_unchanged(part, entry):
                is_done = isinstance(part.phase, Done)
                kept = plan.kept_done + is_done, plan.kept_skipped + (not is_done)
                plan = replace(plan, kept_done=kept[0], kept_skipped=kept[1])
            elif entry or (part and self.config.follows_content and not part.is_forgotten):
                entries.append(entry or Entry(id))
            plan = replace(plan, planned_to=id)
            if len(entries) >= _THREADS * 10 * PAGE_ENTRIES and not len(entries) % PAGE_ENTRIES:
                self._write_pages(plan, first, entries)
                first, entries = first + len(entries), []
            if self._is_out_of_time:
                break
        else:
            plan = replace(plan, planned_to=None)
        self._write_pages(plan, first, entries)
        return replace(plan, size=first + len(entries))

    def _side_by_side(self, plan: Plan) -> Iterator[tuple[str, Entry | None, Row | None]]:
        after = plan.planned_to or ""
        named: Mapping[str, tuple[str, str]] = self.outputs.stored if self.outputs else {}
        ids = sorted((id, name) for name in named if (id := parts.part_id(name)) > after)
        # Anywhere but in a mirror, each of the file's runs is new work for every part.
        common: object = self.row.run.number
        if self.config.follows_content and ids:
            common = self.labels(), plan.code_version, self.row.replays

        def entry(id: str, name: str) -> Entry:
            version_id, digest = named[name]
            return Entry(id, name, version_id, digest_of([common, digest or version_id]))

        wanted = ((id, entry(id, name)) for id, name in ids)
        rows = ((parts.id_of(x), x) for x in parts.rows_of(self.ledger, self.row, after))
        both: Iterable[tuple[str, Entry | Row]] = heapq.merge(wanted, rows, key=lambda x: x[0])
        for id, group in groupby(both, lambda each: each[0]):
            found = [each for _, each in group]
            own = next((each for each in found if isinstance(each, Entry)), None)
            yield id, own, next((x for x in found if isinstance(x, Row) and x.exists), None)

    def _is_unchanged(self, part: Row, entry: Entry) -> bool:
        content, is_through = part.content, isinstance(part.phase, Done | Skipped)
        is_the_same = content is not None and not content.deleted and content.digest == entry.digest
        return is_through and is_the_same and not part.run.in_doubt

    def _write_pages(self, plan: Plan, first: int, entries: list[Entry]) -> None:
        def write(start: int) -> None:
            page = Row(*parts.page_identity(self.row, plan.id, first + start))
            text = parts.page_text(entries[start : start + PAGE_ENTRIES])
            self.ledger.apply(page, events.Record(text, int(self.clock()) + _PAGE_DAYS * 86_400))

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(write, range(0, len(entries), PAGE_ENTRIES)))

    # Following the parts.

    def _entries(self, plan: Plan, start: int, end: int) -> list[Entry] | None:
        """None if a page has gone."""
        first = start - start % PAGE_ENTRIES
        wanted = [
            parts.page_identity(self.row, plan.id, x) for x in range(first, end, PAGE_ENTRIES)
        ]
        found = [x for page in self.ledger.rows(wanted).values() for x in parts.entries_on(page)]
        return found[start - first : end - first] if len(found) >= end - first else None

    def _parts(self, entries: list[Entry]) -> list[Row]:
        identities = [parts.part_identity(self.row, each.id) for each in entries]
        return list(self.ledger.without_results.rows(identities).values())

    def _advance(self, plan: Plan) -> Plan | None:
        """Moves the cursor over the parts that have ended. None if a page has gone."""
        at_once = 4
        while plan.cursor < plan.size and plan.moved_at and not self._is_out_of_time:
            entries = self._entries(plan, plan.cursor, min(plan.size, plan.cursor + at_once))
            if entries is None:
                return None
            for entry, part in zip(entries, self._parts(entries), strict=True):
                if not parts.has_ended(part, plan, entry):
                    return plan
                plan = replace(
                    plan,
                    cursor=plan.cursor + 1,
                    skipped=plan.skipped + (part.state == State.SKIPPED),
                    dead=plan.dead + (part.state == State.DEAD),
                )
            at_once = min(MAX_BATCH, 2 * at_once)
        return plan

    def _send_what_is_due(self, plan: Plan) -> None:
        """Near the cursor, each part whose lane has reached it and that nothing holds."""
        end = min(plan.size, plan.cursor + max(MAX_BATCH, plan.width))
        entries = self._entries(plan, plan.cursor, end) or []
        rows, due, config = self._parts(entries), [], self.config.of_parts

        def has_passed_on(offset: int) -> bool:
            part = rows[offset]
            is_waiting = part.run.paused and parts.has_begun(part, plan)
            return is_waiting or parts.has_ended(part, plan, entries[offset])

        for offset, (entry, part) in enumerate(zip(entries, rows, strict=True)):
            is_reached = offset < plan.width or has_passed_on(offset - plan.width)
            is_held = parts.has_begun(part, plan) and part.held_until(config) > self.clock()
            if is_reached and not (is_held or parts.has_ended(part, plan, entry)):
                due.append(
                    parts.check_for(config.bucket, self.row, plan, plan.cursor + offset, entry)
                )
        bodies = (check.to_body() for check in due)
        while batch := list(islice(bodies, 10)):
            messages = [{"Id": str(n), "MessageBody": body} for n, body in enumerate(batch)]
            # One that fails here is still due at the next look.
            self.sqs.send_message_batch(QueueUrl=self.config.queue_url, Entries=messages)
