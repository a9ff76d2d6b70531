"""Sending checks again: for what is unfinished, after a type is corrected, or on request."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import groupby, islice

from claimcheck.ledger import events, judge
from claimcheck.ledger.events import Cause
from claimcheck.ledger.judge import Held, Hold, NeedsOperator, NotOurs, Obsolete, Trouble
from claimcheck.ledger.row import Row
from claimcheck.model.checks import (
    PART,
    PLAN_PAGE,
    Check,
    Identity,
    Token,
    file_version,
    hop_attributes,
)
from claimcheck.model.config import Client
from claimcheck.model.errors import ClaimCheckError, RunEnded, Unprocessable, UsageError
from claimcheck.model.names import TYPE_TAG, declared_types, names_the_type, requested_type
from claimcheck.model.states import State
from claimcheck.model.text import Notify, iso, local, shell_word
from claimcheck.ops.scan import Scan, scan
from claimcheck.ops.window import Window
from claimcheck.runtime.leaving import Leaving
from claimcheck.runtime.results import storable_as
from claimcheck.s3.clients import Clients
from claimcheck.s3.downloads import Payload
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.queues import DEFAULT_RATE, paced, send_checks, send_entries
from claimcheck.stage.standings import (
    Standing,
    newest_version,
    obsolete_among,
    read_lineage,
    view_of,
)


class Fixer:
    """Sends the missing checks. A `dead` version is left to `dlq redrive` while it has a letter."""

    def __init__(
        self,
        deployment: Deployment,
        notify: Notify,
        *,
        include_old: bool,
        obsolete: bool = False,
        rate: float = DEFAULT_RATE,
    ) -> None:
        self._rate = rate
        self._sqs = deployment.client("sqs")
        self._notify = notify
        self._include_old, self._obsolete = include_old, obsolete
        self._left: dict[str, Counter[Obsolete]] = defaultdict(Counter)  # by consumer
        self._letters: dict[str, set[Identity | None] | None] = {}  # None: some stayed hidden
        self._scanned_at: dict[str, float] = {}

    def fix(self, found: Sequence[Standing], window: Window | None = None) -> list[bool]:
        """Sends the missing checks of one consumer's versions. Returns whether each was sent."""
        if not (chosen := list(filter(self.lacks_a_check, found))):
            return [False] * len(found)
        consumer, left = chosen[0].consumer, {}
        if not self._obsolete:
            # A version that is owed is always sent. Only a backfill or a second chance is left out
            # for being obsolete.
            asked = [x for x in chosen if isinstance(x.need, NotOurs | NeedsOperator)]
            left = obsolete_among(asked)
            self._left[consumer.name].update(left.values())
        chosen = [each for each in chosen if each.check.identity not in left]
        keys = (own for _, own in groupby(chosen, lambda each: each.check.key))
        sending = send_keys(self._sqs, consumer, keys, _make_due, window or self._rate)
        sent = {each.identity for each in sending}
        return [each.check.identity in sent for each in found]

    def say_what_was_left(self) -> None:
        for name, left in self._left.items():
            say_left_alone(name, left, self._notify)

    def lacks_a_check(self, item: Standing) -> bool:
        match item.need:
            case NeedsOperator(why):
                # An unreadable row may be done already.
                died = why == Trouble.DEAD and not item.row.is_unreadable
                return died and item.view.covered and self._lost_its_letter(item)
            case NotOurs():
                return item.open and (self._include_old or not item.row_may_have_expired)
            # The operator may know that the check is lost, and a spare check is harmless.
            case Held(Hold.LEASE | Hold.RETRY):
                return True
        return judge.needs_a_check(item.view, item.need)

    def _lost_its_letter(self, item: Standing) -> bool:
        name = item.consumer.name
        if name not in self._letters:
            self._scanned_at[name] = time.time()
            with scan(self._sqs, item.consumer.config, self._notify, hold=False) as scanned:
                seen = {letter.identity for letter in scanned.seen.values()}
                self._letters[name] = seen if scanned.complete else None
        letters = self._letters[name]
        # Only a whole scan, begun after the version died, can show that its letter is gone.
        died_before = (item.row.updated_at or 0) <= self._scanned_at[name]
        return letters is not None and died_before and item.row.identity not in letters


MAX_TAGS = 10


def say_left_alone(consumer: str, left: Counter[Obsolete], notify: Notify) -> None:
    if total := left.total():
        why = ", and ".join(f"{count:,} because {reason}" for reason, count in left.items())
        versions = f"{total:,} obsolete version{'s' * (total > 1)}"
        notify(f"Left {versions} of {consumer} alone: {why}. To send those too, add --obsolete.")


def _make_due(each: Standing) -> bool:
    """Makes a row due before its check is sent, so that a newer version finds it and waits."""
    event: events.Event = events.Owe()
    if each.need == NeedsOperator(Trouble.DEAD):
        event = events.Restart(Cause.REDRIVE, each.row, even_if_deleted=each.view.deleted)
    elif isinstance(each.need, NotOurs) and each.view.deleted:
        event = events.Restart(Cause.REPLAY, each.row, even_if_deleted=True)
    return not each.consumer.ledger.apply(each.row, event).refused


def send_keys(
    sqs: Client,
    consumer: DeployedConsumer,
    keys: Iterable[Iterable[Standing]],
    prepare: Callable[[Standing], bool],
    pace: float | Window,
) -> Iterator[Check]:
    """Prepares each key's rows, sends their checks oldest first, and yields each once it is sent.

    All of a key's rows are written before any of its checks is sent, or the newest version would
    find nothing to wait for. `pace` is a window, or else a rate.
    """
    prepared = ([each.check for each in own if prepare(each)] for own in keys)
    checks = (check for own in prepared for check in reversed(own))
    if isinstance(pace, Window):
        for check in checks:
            pace.make_room()
            send_checks(sqs, consumer, [check.to_body()])
            pace.add(check)
            yield check
        return
    for batch in paced(checks, pace):
        send_checks(sqs, consumer, [check.to_body() for check in batch])
        yield from batch


def retag(deployment: Deployment, check: Check, type: str, notify: Notify) -> list[str]:
    """Sets the version's type, and names the consumers that will now take it again."""
    wanted = requested_type(type, deployment.types)
    covering = [each for each in deployment.consumers if each.config.covers(check.key, check.time)]
    _refuse_closed(deployment, [each.ledger.row(check) for each in covering])
    s3 = deployment.client("s3")
    before = Payload(s3, check).read_tags()
    tags = {k: v for k, v in before.items() if not names_the_type(k)}
    if len(tags) >= MAX_TAGS:
        raise ClaimCheckError(f"{check.uri} has S3's limit of {MAX_TAGS} tags: remove one first")
    tag_set = [{"Key": name, "Value": value} for name, value in (tags | {TYPE_TAG: wanted}).items()]
    s3.put_object_tagging(**check.address, Tagging={"TagSet": tag_set})
    newest, deleted = newest_of(deployment, check.key)
    overtaken = newest is not None and newest.identity != check.identity

    def takes_it(consumer: DeployedConsumer) -> bool:
        view = view_of(consumer, check, read_lineage(consumer, [check.identity]))
        # A step with no row yet will get its check from the step before it.
        if consumer.config.after:
            return view.row.updated_at is not None
        if overtaken and not judge.is_owed(view):
            notify(f"Left {consumer.name} alone: it was added since, and this is an old version.")
            return False
        return True

    def reopens(consumer: DeployedConsumer) -> bool:
        if not consumer.config.follows_content:
            return takes_it(consumer) and _restart(deployment, consumer, [check], Cause.TAG, notify)
        # S3's event would tell a mirror too, but until then `wait` would find it settled.
        is_news = declared_types(before) != {wanted} or not consumer.ledger.row(check).final
        if overtaken or deleted or consumer.config.after or not is_news:
            return False
        return _restart(
            deployment, consumer, [check.for_consumer(consumer.config)], Cause.REPLAY, notify
        )

    return [consumer.name for consumer in covering if reopens(consumer)]


def replay(
    deployment: Deployment, consumer: DeployedConsumer, checks: Sequence[Check], notify: Notify
) -> None:
    require_covered(consumer, checks)
    _restart(deployment, consumer, checks, Cause.REPLAY, notify)


def newest_of(deployment: Deployment, key: str) -> tuple[Check | None, bool]:
    """The key's newest version, if it has any, and whether the key is deleted."""
    if (newest := newest_version(deployment, key)) is None:
        return None, False
    return newest.check, bool(newest.deleted_at(deployment.storage.retention_days))


def require_covered(consumer: DeployedConsumer, checks: Sequence[Check]) -> None:
    for check in checks:
        if not consumer.config.covers(check.key, check.time):
            raise ClaimCheckError(f"{consumer.name} does not take {check.key}")


def _restart(
    deployment: Deployment,
    consumer: DeployedConsumer,
    checks: Sequence[Check],
    cause: Cause,
    notify: Notify,
) -> bool:
    """Restarts versions that a person has named, and returns whether any row started again."""

    def restarts(check: Check) -> bool:
        _, deleted = newest_of(deployment, check.key)
        row = consumer.ledger.row(check)  # read again, now that its letter has been collected
        is_obsolete = deleted and not consumer.config.follows_content
        restart = events.Restart(cause, row, even_if_deleted=is_obsolete)
        return not consumer.ledger.apply(row, restart).refused

    sqs = deployment.client("sqs")
    rows = consumer.ledger.rows([check.identity for check in checks])
    _refuse_closed(deployment, rows.values())
    # Collect first and delete last: a letter written after the reset is news, and must stay.
    with closing(Scan(sqs, consumer.config, notify)) as scanned:
        if unended := [row for row in rows.values() if not row.final]:
            scanned.glance({row.identity for row in unended})
        stale = list(scanned.letters.values())
        reopened = list(filter(restarts, checks))
        send_checks(sqs, consumer, [check.to_body() for check in reopened])
        scanned.delete([x for x in stale if x.identity in {c.identity for c in reopened}])
    if refused := [check.identity for check in checks if check not in reopened]:
        _refuse_closed(deployment, consumer.ledger.rows(refused).values())
        if cause == Cause.REPLAY:
            raise ClaimCheckError(f"{refused[0][0]} was sealed or changed just then: try again")
    if {row.identity for row in unended if row.state == State.DEAD} - {x.identity for x in stale}:
        tidy = deployment.command(f"dlq discard --stale --consumer {consumer.name}")
        notify(
            f"Its old letter may still be in the DLQ, where it does no harm. To clear it: {tidy}"
        )
    return bool(reopened)


def wake(deployment: Deployment, token: Token, answer: object) -> None:
    """Stores the answer for a deferred run, and sends its check.

    The answer is stored first, so if the send fails, the wait's own check still finds it.
    """
    if not token.consumer:
        raise RunEnded("that token is from `claimcheck run` or a test, and no stage waits for it")
    consumer, check = deployment.consumer(token.consumer), token.check(deployment.bucket)
    try:
        stored = None if answer is None else storable_as("answer", answer)
    except Unprocessable as refusal:
        raise UsageError(refusal.detail) from None
    # Even a dead row gets a check, since it may have been redriven after its state was read.
    if found := consumer.ledger.wake(check, token.run, stored):
        entry = {"MessageBody": check.to_body(), "MessageAttributes": hop_attributes(0)}
        send_entries(deployment.client("sqs"), consumer, [entry])
    if found != State.DEFERRED:
        kept = ". It is dead, and keeps the answer for a redrive" if found else ""
        raise RunEnded(f"{consumer.name} is no longer waiting for that run of {check.key}{kept}")


def leaving(deployment: Deployment, consumer: DeployedConsumer, check: Check) -> Leaving:
    """Returns the `Leaving` with which an operator who ends a row does what a delivery would."""
    clients = Clients(*map(deployment.client, ("s3", "sqs", "dynamodb")))
    return Leaving(consumer.config, clients, check, lambda: consumer.covered_since, time.time)


def erase_parts(
    consumer: DeployedConsumer, key: str, versions: Collection[str], *, spare_parts: bool = False
) -> float:
    """Wipes those versions' plans and parts. Returns until when a part's handler may be running."""

    def erase(row: Row) -> float:
        if not (spare_parts and row.version_id.startswith(PART)):
            row = consumer.ledger.apply(row, events.Erase(int(time.time()))).row
        return row.handler_until

    below = consumer.ledger.rows_between(key, PART, f"{PLAN_PAGE}~")
    own, until = (row for row in below if file_version(row.version_id) in versions), 0.0
    with ThreadPoolExecutor(16) as pool:
        while batch := list(islice(own, 1000)):
            until = max(until, *pool.map(erase, batch))
    return until


def _refuse_closed(deployment: Deployment, rows: Iterable[Row]) -> None:
    for row in rows:
        if row.state == State.ERASED:
            again = deployment.command(f"erase {shell_word(f's3://{deployment.bucket}/{row.key}')}")
            raise ClaimCheckError(f"{row.key} is being erased. To finish that: {again}")
        if row.sealed_until > time.time():
            raise ClaimCheckError(
                f"{row.key} is sealed, since the sweep is deleting its payload. If it is still "
                f"there at {local(iso(row.sealed_until))}, try again"
            )
