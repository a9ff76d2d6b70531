"""Listing, redriving and discarding dead letters, a version at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from itertools import count, groupby
from typing import Any, Self

from claimcheck.ledger import events, judge
from claimcheck.ledger.events import Cause
from claimcheck.ledger.judge import Finished, NeedsOperator, Obsolete, Trouble, View
from claimcheck.ledger.row import Dead, Dying, Row
from claimcheck.ledger.table import Rows
from claimcheck.model.checks import (
    CURRENT,
    HOP,
    NULL_VERSION,
    REDRIVEN,
    Check,
    Identity,
    carried_attributes,
    hop_attributes,
)
from claimcheck.model.errors import UsageError
from claimcheck.model.labels import Attributes
from claimcheck.model.letters import REASONS, remedy, warning_if_obsolete
from claimcheck.model.states import BY_AWS, Reason, State
from claimcheck.model.text import Notify, iso
from claimcheck.ops.resend import erase_parts, leaving
from claimcheck.ops.scan import Letter, Scan, scan
from claimcheck.runtime.order import Sealed
from claimcheck.s3.versions import Version, stored_among, versions_of
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.names import intake_of, is_known, no_such_claim, possible_keys
from claimcheck.stage.queues import paced, send_entries
from claimcheck.stage.standings import (
    Standing,
    newest_version,
    obsolete_among,
    of_key,
    read_lineage,
    unlisted,
    view_of,
    view_of_key,
)


@dataclass(frozen=True)
class Selection:
    reason: str | None = None
    claim: str | None = None
    version_id: str | None = None
    only_stale: bool = False
    # Whether a redrive sends obsolete versions too. It always sends a version that is named.
    obsolete: bool = False
    since: float = 0  # compared with the time of a version's newest letter
    # A claim that is named is selected in these states, with a letter or without.
    states: tuple[State, ...] = (State.DEAD,)

    def __post_init__(self) -> None:
        if self.reason is not None and self.reason not in REASONS:
            raise UsageError(f"the reason {self.reason!r} is not one of: {', '.join(REASONS)}")

    def for_discarding(self, *, of_one_consumer: bool) -> Self:
        # A pending version is discarded only by its id and for one consumer. Otherwise this would
        # also give up on versions that are only waiting their turn.
        pending = (State.PENDING,) if self.version_id and of_one_consumer else ()
        begun = (State.DEAD, State.RETRYING, State.DEFERRED, State.RUNNING)
        return replace(self, states=(*begun, *pending))


@dataclass(frozen=True)
class LetterGroup:
    """Every letter for one version, newest first. A group with no letters stands for a row."""

    letters: list[Letter]
    view: View | None  # The view when the letters were read, or None if the body is not a check.
    reason: str
    detail: str
    body: str
    sent_at: float

    @property
    def check(self) -> Check | None:
        return self.view.check if self.view else None

    @property
    def row(self) -> Row | None:
        return self.view.row if self.view else None

    @property
    def version_id(self) -> str | None:
        """The payload's version id. For a mirror, that is the version that its last run was on."""
        if self.row and self.row.content and self.row.content.version_id:
            return self.row.content.version_id
        return self.row.version_id if self.row else None

    @property
    def attributes(self) -> Attributes:
        return {k: v for letter in self.letters for k, v in letter.attributes.items()}

    @cached_property
    def stale(self) -> bool:
        if not (self.letters and self.view):
            return False
        by_aws = any(letter.reason in BY_AWS for letter in self.letters)
        return judge.is_stale(self.view, holds_the_check=by_aws or bool(self.view.config.intake))


def grouped(
    deployment: Deployment, consumer: DeployedConsumer, letters: Iterable[Letter]
) -> list[LetterGroup]:
    found: dict[Identity, list[Letter]] = {}
    for letter in sorted(letters, key=lambda letter: letter.sent_at, reverse=True):
        found.setdefault(letter.identity or ("", letter.message_id), []).append(letter)
    rows = read_lineage(consumer, [identity for identity in found if identity[0]])
    groups = []
    for own in found.values():
        newest, view = own[0], None
        if check := newest.check:
            if check.version_id == NULL_VERSION:  # the letter may be about an earlier upload
                check = _stored_versions(deployment, check.key).get(NULL_VERSION, check)
            view = replace(_view(deployment, consumer, check, rows), has_check=True)
        said = newest.reason, newest.detail, newest.body, newest.sent_at
        groups.append(LetterGroup(own, view, *said))
    return groups


def _view(
    deployment: Deployment, consumer: DeployedConsumer, check: Check, rows: Rows, **facts: bool
) -> View:
    """Returns the view of a letter's version. For a mirror, that is what the key holds now."""
    if not consumer.config.follows_content:
        return view_of(consumer, check, rows, **facts)
    return view_of_key(deployment, consumer, check.key, newest_version(deployment, check.key), rows)


def _stored_versions(deployment: Deployment, key: str) -> dict[str, Check]:
    listed = versions_of(deployment.client("s3"), deployment.bucket, key)
    return {each.check.version_id: each.check for each in listed}


def without_letters(
    deployment: Deployment,
    consumer: DeployedConsumer,
    rows: Iterable[Row],
    beside: list[LetterGroup],
) -> Iterator[LetterGroup]:
    """Yields a group with no letters for each row that has no up-to-date letter in `beside`."""
    lettered = {group.row.identity for group in beside if group.row and not group.stale}
    unlettered = (each for each in rows if each.identity not in lettered)
    for row, listed in _with_their_versions(deployment, unlettered):
        check = listed or unlisted(deployment, row.identity)
        above = consumer.ledger.rows_of_ancestors([row.identity])
        lineage = {consumer.name: {row.identity: row}, **above}
        view = _view(deployment, consumer, check, lineage, stored=bool(listed))
        reason, detail = row.reason or Reason.UNFINISHED, row.detail or ""
        if isinstance(row.phase, Dead) and not is_dead(view):  # an upstream has moved on since
            reason, detail = Reason.UNFINISHED, ""
        yield LetterGroup([], view, reason, detail, check.to_body(), row.updated_at or 0)


def _with_their_versions(
    deployment: Deployment, rows: Iterable[Row]
) -> Iterator[tuple[Row, Check | None]]:
    """Yields each row with its stored version, or with None if that has gone.

    A key may have very many versions, so it is listed once, and only the rows' versions are kept.
    """
    s3 = deployment.client("s3")
    for key, group in groupby(rows, lambda row: row.key):
        own = {row.version_id: row for row in group}
        ids = own.keys() - {CURRENT}
        stored = {x.version_id: x for x in stored_among(s3, deployment.bucket, key, ids)}
        yield from ((row, stored.get(row.version_id)) for row in own.values())


def is_dead(view: View | None) -> bool:
    return view is not None and judge.need(view) == NeedsOperator(Trouble.DEAD)


def _standings(
    deployment: Deployment, consumer: DeployedConsumer, groups: Sequence[LetterGroup]
) -> tuple[dict[Identity, Version], dict[Identity, Standing]]:
    """Returns every stored version of the groups' keys, and the standing of each."""
    keys = dict.fromkeys(group.check.key for group in groups if group.check)
    with ThreadPoolExecutor(8) as pool:
        listing = partial(versions_of, deployment.client("s3"), deployment.bucket)
        listed = list(pool.map(listing, keys))
    stored = {each.check.identity: each for own in listed for each in own}
    rows = read_lineage(consumer, list(stored))
    found = (each for own in listed for each in of_key(deployment, consumer, own, rows))
    return stored, {each.check.identity: each for each in found}


def selected(groups: list[LetterGroup], selection: Selection, key: str | None) -> list[LetterGroup]:
    chosen = [
        group
        for group in groups
        if selection.reason in (None, group.reason)
        and key in (None, group.check and group.check.key)
        and selection.version_id in (None, group.check and group.check.version_id, group.version_id)
        and (group.stale or not selection.only_stale)
        and group.sent_at >= selection.since
    ]
    return sorted(chosen, key=lambda x: (x.reason, x.row.identity if x.row else ("", "")))


def key_of(
    deployment: Deployment, claim: str | None, groups: list[LetterGroup], consumer: str = ""
) -> str | None:
    """Returns the key that `claim` names, or None for no claim.

    `groups` are `consumer`'s letters.
    """
    if claim is None:
        return None
    lettered = {group.check.key for group in groups if group.check}
    for key in possible_keys(deployment, claim):
        # An intake's message may exist only as a letter, which that intake alone can see.
        intake = intake_of(deployment, key)
        elsewhere = consumer and intake and intake.name != consumer
        if key in lettered or elsewhere or is_known(deployment, key):
            return key
    raise no_such_claim(deployment, claim, None)


@dataclass(frozen=True)
class LetterReport:
    consumer: str
    key: str | None
    version_id: str | None
    reason: str
    detail: str
    state: str | None
    letters: int
    stale: bool
    payload_readable: bool
    readable_until: str | None
    remedy: str
    sent_at: str | None = None  # of the newest letter
    overtaken: bool = False  # its key has a newer version


@dataclass
class SelectedLetters:
    """The selected groups of one consumer, hidden from other readers while we act on them."""

    deployment: Deployment
    consumer: DeployedConsumer
    scanned: Scan
    groups: list[LetterGroup]
    sends_obsolete: bool = False
    finished: list[LetterGroup] = field(default_factory=list)
    # Left alone, because their rows had changed.
    changed: list[LetterGroup] = field(default_factory=list)
    # Left alone, because a seal prevents restoring the order.
    sealed: list[LetterGroup] = field(default_factory=list)
    obsolete: Counter[Obsolete] = field(default_factory=Counter)  # how many a redrive left, and why
    _deleted_keys: set[str] | None = None  # known once a redrive has chosen

    def choose_for_redrive(self) -> None:
        """Leaves out what is obsolete, and what the consumer would drop as not covered."""
        if self._deleted_keys is not None:
            return
        self.changed += [each for each in self.groups if each.view and not each.view.covered]
        self.groups = [each for each in self.groups if not each.view or each.view.covered]
        live = [each for each in self.groups if not each.stale]
        stored, standings = _standings(self.deployment, self.consumer, live)
        chosen = {each.check.identity for each in live if each.check}
        will_run = [
            each
            for identity, each in standings.items()
            if identity in chosen and not isinstance(each.need, Finished)
        ]
        self._deleted_keys = {each.check.key for each in will_run if each.view.deleted}
        left = {} if self.sends_obsolete else obsolete_among(will_run)
        self.obsolete.update(left.values())
        self.groups = [x for x in self.groups if not (x.check and x.check.identity in left)]
        # A key's versions go together and oldest first, so that none has to queue.
        age = {identity: -index for index, identity in enumerate(stored)}
        self.groups.sort(
            key=lambda x: (x.check.key, age.get(x.check.identity, 0)) if x.check else ("", 0)
        )

    def redrive(self, rate: float, advance: Callable[[int], None]) -> None:
        """Sends the selected letters back to the queue, and deletes them from the DLQ.

        This works from the scan, so a letter that fails again at once is not met a second time.
        """
        self.choose_for_redrive()
        keys = (list(own) for _, own in groupby(self.groups, lambda x: x.check and x.check.key))
        for batch in paced((group for own in keys for group in self._revived(own)), rate):
            # Send, then delete: stopping in between leaves a spare letter, never a lost one.
            send_entries(
                self.deployment.client("sqs"), self.consumer, list(map(self._entry, batch))
            )
            self._finish(batch)
            advance(len(batch))

    def _revived(self, of_one_key: list[LetterGroup]) -> list[LetterGroup]:
        """Restarts the dead rows of one key, and returns the same groups.

        All the rows restart before any check is sent, or the newest version might run first.
        """
        for row in (each.row for each in of_one_key if each.row and not each.stale):
            # A dying row would only retry its letter, which may be too large ever to send.
            if isinstance(row.phase, Dead | Dying):
                deleted = row.key in (self._deleted_keys or ())
                restart = events.Restart(Cause.REDRIVE, row, even_if_deleted=deleted)
                self.consumer.ledger.apply(row, restart)
                self.scanned.renew()
        return of_one_key

    def discard(self, rate: float, advance: Callable[[int], None]) -> None:
        for batch in paced(self.groups, rate):
            for group in batch:
                try:
                    if self._give_up(group):
                        self._finish([group])
                    else:
                        self.changed.append(group)
                except Sealed:
                    self.sealed.append(group)
            advance(len(batch))

    def _entry(self, group: LetterGroup) -> dict[str, Any]:
        """Returns the message that redrives a group.

        The letter's own attributes are left out, since a new failure writes new ones.
        """
        own = group.attributes
        carried = carried_attributes(self.consumer.config, group.check, own)
        if HOP in own:  # Without its hop, the check would be taken for a spare check of its wait.
            carried |= hop_attributes(str(own[HOP]))
        # The mark revives a row that was about to be marked dead. A stale letter must revive
        # nothing.
        if not (group.stale or self.consumer.config.intake):
            carried[REDRIVEN] = {"DataType": "String", "StringValue": "true"}
        return {"MessageBody": group.body, "MessageAttributes": carried}

    def _give_up(self, group: LetterGroup) -> bool:
        """Discards the group's version if need be, and returns whether its letters may go."""
        if group.view is None or group.stale or group.view.row.final:
            return True
        row = group.view.row
        discarding = partial(
            self.consumer.ledger.apply, row, events.Discard(group.reason, row, group.view.content)
        )
        way_out = leaving(self.deployment, self.consumer, group.view.check)
        if way_out.leave(row, lambda in_turn: discarding()).refused:
            return False
        if row.is_being_erased and self.consumer.config.each_output_of:
            # No handler will remove the parts' rows now.
            erase_parts(self.consumer, row.key, [row.version_id])
        return True

    def _finish(self, groups: list[LetterGroup]) -> None:
        self.finished += groups
        if self.scanned.delete([letter for group in groups for letter in group.letters]):
            self.scanned.complete = False
        self.scanned.renew()


@contextmanager
def select(
    deployment: Deployment, consumer: DeployedConsumer, selection: Selection, notify: Notify
) -> Iterator[SelectedLetters]:
    with scan(deployment.client("sqs"), consumer.config, notify) as scanned:
        groups = grouped(deployment, consumer, scanned.letters.values())
        key = key_of(deployment, selection.claim, groups, consumer.name)
        # Only its letter holds an intake's message, so a row alone can only be discarded.
        if key and (not consumer.config.intake or State.RETRYING in selection.states):
            rows = _named_rows(deployment, consumer, selection, key, notify)
            groups += list(without_letters(deployment, consumer, rows, groups))
        groups = [x for x in groups if deployment.may_touch(x.check.key if x.check else "")]
        groups = selected(groups, selection, key)
        scanned.keep_only([letter for group in groups for letter in group.letters])
        asked = selection.obsolete or selection.version_id is not None
        yield SelectedLetters(deployment, consumer, scanned, groups, sends_obsolete=asked)


def _named_rows(
    deployment: Deployment,
    consumer: DeployedConsumer,
    selection: Selection,
    key: str,
    notify: Notify,
) -> Iterator[Row]:
    """Yields the key's rows that are in the selected states.

    A version that is only waiting its turn may have no row, and is selected only by its id.
    """
    rows = {row.version_id: row for row in consumer.ledger.rows_for_key(key)}
    stored = [x.check for x in versions_of(deployment.client("s3"), deployment.bucket, key)]
    for check in (each for each in stored if consumer.config.covers(key, each.time)):
        own = check.for_consumer(consumer.config)
        rows.setdefault(own.version_id, Row(*own.identity))
    sparing = State.RETRYING in selection.states and not selection.version_id
    spared = _corrections(deployment, key, [x.version_id for x in stored]) if sparing else set()
    for row in (each for each in rows.values() if each.state in selection.states):
        if row.state == State.DEAD or row.version_id not in spared:
            yield row
        else:
            notify(
                f"{consumer.name} goes on with {key}, version {row.version_id}, which may correct "
                "an older one. To stop it too, give its --version-id."
            )


def _corrections(deployment: Deployment, key: str, newest_first: list[str]) -> set[str]:
    """Returns the versions that are newer than an unfinished or discarded one of any consumer."""
    ledgers = (
        x.ledger for x in deployment.consumers if not (x.config.intake or x.config.follows_content)
    )
    rows = (row for each in ledgers for row in each.rows_for_key(key) if row.exists)
    finished, place = (State.DONE, State.SKIPPED, State.ERASED), dict(zip(newest_first, count()))
    places = (place.get(x.version_id, len(place)) for x in rows if x.state not in finished)
    return set(newest_first[: max(places, default=0)])


def list_letters(
    deployment: Deployment, consumer: DeployedConsumer, selection: Selection, notify: Notify
) -> tuple[list[LetterReport], bool]:
    """Returns a report for each selected version, and whether every letter was seen.

    If some letters stayed hidden, the dead rows of the ledger stand in for them.
    """
    with scan(deployment.client("sqs"), consumer.config, notify, hold=False) as scanned:
        letters = list(scanned.seen.values())
    groups = grouped(deployment, consumer, letters)
    key = key_of(deployment, selection.claim, groups, consumer.name)
    if not scanned.complete:
        rows = (
            consumer.ledger.rows_for_key(key) if key else consumer.ledger.in_trouble([State.DEAD])
        )
        dead = (row for row in rows if row.state == State.DEAD)
        groups += [
            x for x in without_letters(deployment, consumer, dead, groups) if is_dead(x.view)
        ]
    return explain(deployment, consumer, selected(groups, selection, key)), scanned.complete


def explain(
    deployment: Deployment, consumer: DeployedConsumer, groups: list[LetterGroup]
) -> list[LetterReport]:
    stored, standings = _standings(deployment, consumer, groups)
    newest = dict(reversed(stored.keys()))  # each key's newest version
    lettered = {each.check.identity for each in groups if each.check and not each.stale}
    obsolete = obsolete_among([x for identity, x in standings.items() if identity in lettered])
    tidy = deployment.command(f"dlq discard --stale --consumer {consumer.name}")
    reports = []
    for group in groups:
        view, row = group.view, group.row
        version = stored.get((row.key, str(group.version_id))) if row else None
        warning = warning_if_obsolete(obsolete.get(row.identity) if row else None)
        reports.append(
            LetterReport(
                consumer=consumer.name,
                key=row.key if row else None,
                version_id=row.version_id if row else None,
                reason=group.reason,
                detail=group.detail,
                state=judge.position(view, judge.need(view)).state if view else None,
                letters=len(group.letters),
                stale=group.stale,
                payload_readable=version is not None,
                readable_until=_readable_until(deployment, version) if version else None,
                remedy=f"The claim has moved on since this letter. To clear it:\n{tidy}"
                if group.stale
                else warning + remedy(consumer.config, group.check, group.reason),
                sent_at=iso(group.sent_at),
                overtaken=bool(row and version and newest[row.key] != group.version_id),
            )
        )
    return reports


def _readable_until(deployment: Deployment, version: Version) -> str | None:
    """Returns the date until which the payload is certain to be kept, if that is known.

    A current version could be overwritten now, so only the noncurrent rule is certain.
    """
    if (days := deployment.storage.noncurrent_days) is None:
        return None  # the bucket's owner sets its lifecycle
    days += deployment.storage.unfinished_days or 0
    return ((version.replaced_at or datetime.now(UTC)) + timedelta(days)).date().isoformat()
