"""Sending checks again: for what is unfinished, after a type is corrected, or on request."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from claimcheck.model.checks import Check
from claimcheck.model.errors import ClaimCheckError
from claimcheck.model.letters import letter_expired
from claimcheck.model.names import TYPE_TAG, names_the_type, requested_type
from claimcheck.model.rows import FINAL, Identity, Position, Row, State, position
from claimcheck.model.text import Notify, iso, local, shell_word
from claimcheck.ops.scan import Scan, scan
from claimcheck.s3.downloads import Payload, check_for, listing
from claimcheck.stage.deployment import DeployedConsumer, Deployment, send_checks

DEFAULT_AGE_SECONDS = 2 * 3600
_DEFAULT_ROW_DAYS = 60


@dataclass(frozen=True)
class Standing:
    """Where one version stands with one consumer."""

    consumer: DeployedConsumer
    check: Check
    row: Row
    position: Position

    @property
    def state(self) -> State:
        return self.position.state

    @property
    def open(self) -> bool:
        """A step that waits for an upstream is not: that upstream is."""
        return self.position.behind or self.state not in (*FINAL, State.WAITING)

    @property
    def lettered(self) -> bool:
        """Dead, with a letter that should still be in the DLQ, whose own alarm speaks for it."""
        return self.state == State.DEAD and not letter_expired(self.consumer.config, self.row)

    @property
    def unfinished(self) -> bool:
        return self.open and not self.lettered

    @property
    def row_may_have_expired(self) -> bool:
        """It may then be done already. Its row had the life that was set at the time."""
        days = self.consumer.config.ledger_ttl_days
        if days is None or self.row.updated_at is not None:
            return False
        return time.time() - self.check.time.timestamp() > min(days, _DEFAULT_ROW_DAYS) * 86_400


def standings(
    deployment: Deployment, consumers: Sequence[DeployedConsumer], checks: Sequence[Check]
) -> Iterator[list[Standing]]:
    """A list for each consumer."""
    rows = {
        each.name: each.ledger.rows([c.identity for c in checks if each.config.covers(c.key)])
        for each in deployment.with_upstreams(consumers)
    }
    for consumer in consumers:
        found = []
        for check in (check for check in checks if consumer.config.covers(check.key)):
            own = {name: x[check.identity] for name, x in rows.items() if check.identity in x}
            where = position(consumer.name, deployment.configs, own)
            found.append(Standing(consumer, check, own[consumer.name], where))
        yield found


def all_standings(
    deployment: Deployment, consumers: Sequence[DeployedConsumer], older_than: float
) -> Iterator[list[Standing]]:
    for page in listing(deployment.client("s3"), deployment.bucket):
        checks = (check_for(deployment.bucket, entry) for entry in page.get("Versions", []))
        old = [check for check in checks if is_older(check.time.timestamp(), older_than)]
        yield from standings(deployment, consumers, old)


def is_older(moment: float, seconds: float) -> bool:
    """At zero, everything is, whatever this machine's clock thinks of the one that dated it."""
    return not seconds or moment <= time.time() - seconds


class Fixer:
    """Sends the missing checks. A `dead` version is left to `dlq redrive` while it has a letter."""

    def __init__(self, deployment: Deployment, notify: Notify, *, include_old: bool) -> None:
        self._sqs = deployment.client("sqs")
        self._notify = notify
        self._include_old = include_old
        self._letters: dict[str, set[Identity | None] | None] = {}  # None: some stayed hidden
        self._scanned_at: dict[str, float] = {}

    def fix(self, found: Sequence[Standing]) -> list[bool]:
        """For versions of one consumer: whether each one's check was sent."""
        sending = [self._lacks_a_check(each) for each in found]
        if chosen := [each for each, send in zip(found, sending, strict=True) if send]:
            send_checks(self._sqs, chosen[0].consumer, [each.check.to_body() for each in chosen])
        for each in chosen:
            if each.state == State.DEAD:
                each.consumer.ledger.mark_redriven(each.row)
        return sending

    def _lacks_a_check(self, item: Standing) -> bool:
        if not item.lettered:
            return self._include_old or not item.row_may_have_expired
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


def retag(deployment: Deployment, check: Check, type: str, notify: Notify) -> list[str]:
    """Sets the version's type, and names the consumers that will now take it again."""
    wanted = requested_type(type, deployment.types)
    covering = [each for each in deployment.consumers if each.config.covers(check.key)]
    _refuse_closed(deployment, [each.ledger.row(check) for each in covering])
    s3 = deployment.client("s3")
    tags = {k: v for k, v in Payload(s3, check).read_tags().items() if not names_the_type(k)}
    if len(tags) >= MAX_TAGS:
        raise ClaimCheckError(f"{check.uri} has S3's limit of {MAX_TAGS} tags: remove one first")
    tag_set = [{"Key": name, "Value": value} for name, value in (tags | {TYPE_TAG: wanted}).items()]
    s3.put_object_tagging(**check.address, Tagging={"TagSet": tag_set})
    return [
        consumer.name
        for consumer in covering
        # A later step that has no row yet will hear from the step before it.
        if not (consumer.config.after and consumer.ledger.row(check).updated_at is None)
        and _reopen(deployment, consumer, [check], notify, even_if_done=False)
    ]


def replay(
    deployment: Deployment, consumer: DeployedConsumer, checks: Sequence[Check], notify: Notify
) -> None:
    for check in checks:
        if not consumer.config.covers(check.key):
            raise ClaimCheckError(f"{consumer.name} does not take {check.key}")
    _reopen(deployment, consumer, checks, notify, even_if_done=True)


def _reopen(
    deployment: Deployment,
    consumer: DeployedConsumer,
    checks: Sequence[Check],
    notify: Notify,
    *,
    even_if_done: bool,
) -> bool:
    sqs = deployment.client("sqs")
    rows = consumer.ledger.rows([check.identity for check in checks])
    _refuse_closed(deployment, rows.values())
    # Collect first and delete last: a letter written after the reset is news, and must stay.
    with closing(Scan(sqs, consumer.config, notify)) as scanned:
        if unended := [row for row in rows.values() if row.state not in FINAL]:
            scanned.glance({row.identity for row in unended})
        stale = list(scanned.letters.values())
        reopened = [c for c in checks if consumer.ledger.reopen(c, even_if_done=even_if_done)]
        send_checks(sqs, consumer, [check.to_body() for check in reopened])
        scanned.delete([x for x in stale if x.identity in {c.identity for c in reopened}])
    if refused := [check.identity for check in checks if check not in reopened]:
        _refuse_closed(deployment, consumer.ledger.rows(refused).values())
        if even_if_done:
            raise ClaimCheckError(f"the sweep had sealed {refused[0][0]} for a moment: try again")
    if {row.identity for row in unended if row.state == State.DEAD} - {x.identity for x in stale}:
        tidy = deployment.command(f"dlq discard --stale --consumer {consumer.name}")
        notify(
            f"Its old letter may still be in the DLQ, where it does no harm. To clear it: {tidy}"
        )
    return bool(reopened)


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
