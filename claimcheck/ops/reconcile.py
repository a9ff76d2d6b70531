"""The bucket's versions against each ledger, a page at a time."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from claimcheck.core.chains import Position, position
from claimcheck.core.checks import Check
from claimcheck.core.letters import letter_expired
from claimcheck.core.rows import Identity, Row
from claimcheck.core.states import FINAL, State
from claimcheck.ops.queues import send_checks
from claimcheck.ops.scan import Notify, scan
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.versions import check_for, listing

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
