"""A file's parts in its consumer's ledger: the names of their rows, its plan, and their progress.

They all lie under the file's key, so one query finds them and one erasure reaches them.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from claimcheck.ledger.content import Content
from claimcheck.ledger.row import UNREAD, Done, Plan, Row
from claimcheck.ledger.table import Ledger
from claimcheck.model.checks import PART, PLAN_PAGE, Check, Identity
from claimcheck.model.progress import Blocker, Progress, Tally
from claimcheck.model.states import State

PAGE_ENTRIES = 32  # of a plan. Each part's delivery reads two pages, so they are kept near 4 KB


class Entry(NamedTuple):
    """One part that a plan is to run. With no name, it is to be removed from a mirror's store."""

    id: str
    name: str | None = None
    output_version: str = ""
    digest: str = ""  # of all that its result depends on


def part_id(name: str) -> str:
    """A name may come from the payload, and a row's key cannot be wiped by an erasure."""
    return hashlib.sha256(name.encode()).hexdigest()[:24]


def part_identity(file: Row, id: str) -> Identity:
    return file.key, f"{PART} {file.version_id} {id}"


def id_of(part: Row) -> str:
    return part.version_id.rpartition(" ")[2]


def page_identity(file: Row, plan_id: str, index: int) -> Identity:
    """Of the page that holds that entry."""
    return file.key, f"{PLAN_PAGE} {file.version_id} {plan_id} {index // PAGE_ENTRIES}"


def entries_on(page: Row) -> list[Entry]:
    """It is empty if the page has expired or been erased."""
    return [Entry(*each) for each in page.result or []]


def page_text(entries: Iterable[Entry]) -> str:
    return json.dumps(list(entries), separators=(",", ":"))


def content_of(file: Row, plan: Plan, index: int, entry: Entry) -> Content:
    """A part follows its entry as a mirrored key follows its version: the plan's id stands in for
    the version's, and the entry's place for its size."""
    taken = entry.name is not None
    return Content(plan.id, index, digest=entry.digest, tags=run_mark(file), taken=taken)


def run_mark(file: Row) -> str:
    """Which of the file's runs a part belongs to. A mirror's parts carry over from run to run."""
    return "" if file.content else str(file.run.number)


def check_for(bucket: str, file: Row, plan: Plan, index: int, entry: Entry) -> Check:
    return Check(bucket, *part_identity(file, entry.id), 0, _at(plan.began), slot=(plan.id, index))


def _at(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC)


def has_begun(part: Row, plan: Plan) -> bool:
    return part.content is not None and part.content.version_id == plan.id


def has_ended(part: Row, plan: Plan, entry: Entry) -> bool:
    if entry.name is None and (part.is_forgotten or not part.exists):
        return True
    return part.ended and has_begun(part, plan)


def rows_of(ledger: Ledger, file: Row, after: str = "", *, names: bool = False) -> Iterator[Row]:
    """In the order of their ids, and with no results."""
    _, start = part_identity(file, "")
    rows = ledger.rows_between(file.key, start + after, start + "~", names=names)
    return (row for row in rows if id_of(row) != after)


def committed(ledger: Ledger, file: Row) -> Iterator[Row]:
    """The parts that are done in the file's commit, with their names."""
    for part in rows_of(ledger, file, names=True):
        is_its_own = part.content is not None and part.content.tags == run_mark(file)
        if isinstance(part.phase, Done) and is_its_own and not part.is_forgotten:
            yield part


def progress_of(ledger: Ledger, file: Row) -> tuple[Progress | None, tuple[Blocker, ...]]:
    """It reads the parts' rows, unless the file is done."""
    if not (plan := file.run.plan):
        return None, ()
    if isinstance(file.phase, Done):
        return Progress(plan.total, plan.total - plan.all_skipped, plan.all_skipped, 0), ()
    tally = Tally()
    tally.counts.update({State.DONE: plan.kept_done, State.SKIPPED: plan.kept_skipped})
    for part in rows_of(ledger, file, names=ledger.shows_results):
        if has_begun(part, plan) and not part.is_forgotten:
            name = part.name if part.name and part.name != UNREAD else id_of(part)
            tally.add(Blocker(name, part.state, part.reason, part.detail))
    return tally.progress(plan.total), tally.blocked_by
