"""A consumer's dead letters, grouped by version and set beside what its ledger says."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from claimcheck.core.checks import Check
from claimcheck.core.letters import letter_expired
from claimcheck.core.rows import Identity, Row
from claimcheck.core.states import FINAL, Reason, State
from claimcheck.ops.scan import Letter
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.versions import no_such_claim, possible_keys, versions_of

_CLOCK_DOUBT_SECONDS = 300  # AWS refuses requests from a clock that is much further off


@dataclass(frozen=True)
class Selection:
    reason: str | None = None
    claim: str | None = None
    version_id: str | None = None
    only_stale: bool = False
    since: float = 0  # by the newest letter


@dataclass(frozen=True)
class LetterGroup:
    """Every letter for one version, newest first. With none, it stands for a `dead` row."""

    letters: list[Letter]
    check: Check | None  # None if the body is no check
    row: Row | None  # as it was when the letters were read
    reason: str
    detail: str
    body: str
    sent_at: float
    owed: bool = False  # its row is done, yet an announcement or a newer run may still be due

    @property
    def stale(self) -> bool:
        """Whether the version has ended, or been sent back, since these letters were written."""
        if self.row is None or self.row.state == State.DEAD or self.owed:
            return False
        if self.row.state in FINAL:
            return True
        # The redrive policy keeps a message's first date, so its letter may be newer than that.
        if any(letter.reason == Reason.RECEIVES_EXHAUSTED for letter in self.letters):
            return False
        # SQS dated the letter and an operator's clock the reopening, so a letter that seems a
        # little older may be from the worker that is running now, and about to mark the row dead.
        doubt = _CLOCK_DOUBT_SECONDS if self.row.state == State.RUNNING else 0
        return self.sent_at + doubt < self.row.reopened_at


def grouped(consumer: DeployedConsumer, letters: Iterable[Letter]) -> list[LetterGroup]:
    found: dict[Identity, list[Letter]] = {}
    for letter in sorted(letters, key=lambda letter: letter.sent_at, reverse=True):
        found.setdefault(letter.identity or ("", letter.message_id), []).append(letter)
    rows = consumer.ledger.rows([identity for identity in found if identity[0]])
    chained = bool(consumer.config.announce or consumer.config.after)
    groups = []
    for identity, own in found.items():
        x, row = own[0], rows.get(identity)
        by_aws = x.reason in (Reason.UNDELIVERABLE, Reason.RECEIVES_EXHAUSTED)
        owed = chained and by_aws and row is not None and row.state == State.DONE
        groups.append(LetterGroup(own, x.check, row, x.reason, x.detail, x.body, x.sent_at, owed))
    return groups


def without_letters(
    deployment: Deployment, rows: Iterable[Row], beside: list[LetterGroup]
) -> Iterator[LetterGroup]:
    """The `dead` rows among these for which no letter was seen."""
    lettered = {group.row.identity for group in beside if group.row}
    for row in rows:
        if row.state == State.DEAD and row.identity not in lettered:
            stored = versions_of(deployment.client("s3"), deployment.bucket, row.key)
            gone = Check(deployment.bucket, *row.identity, 0, datetime.now(UTC))
            check = next((x.check for x in stored if x.check.version_id == row.version_id), gone)
            reason, detail = str(row.reason), str(row.detail)
            yield LetterGroup([], check, row, reason, detail, check.to_body(), row.updated_at or 0)


def rows_with_live_letters(consumer: DeployedConsumer, key: str | None) -> list[Row]:
    rows = consumer.ledger.rows_for_key(key) if key else consumer.ledger.scan(State.DEAD)
    return [row for row in rows if not letter_expired(consumer.config, row)]


def selected(groups: list[LetterGroup], selection: Selection, key: str | None) -> list[LetterGroup]:
    chosen = [
        group
        for group in groups
        if selection.reason in (None, group.reason)
        and key in (None, group.check and group.check.key)
        and selection.version_id in (None, group.check and group.check.version_id)
        and (group.stale or not selection.only_stale)
        and group.sent_at >= selection.since
    ]
    return sorted(chosen, key=lambda x: (x.reason, x.row.identity if x.row else ("", "")))


def key_of(deployment: Deployment, claim: str | None, groups: list[LetterGroup]) -> str | None:
    if claim is None:
        return None
    lettered = {group.check.key for group in groups if group.check}
    for key in possible_keys(deployment, claim):
        # A claim whose payload is gone is still known to the ledgers.
        if (
            key in lettered
            or versions_of(deployment.client("s3"), deployment.bucket, key)
            or any(any(each.ledger.rows_for_key(key)) for each in deployment.consumers)
        ):
            return key
    raise no_such_claim(deployment, claim, None)
