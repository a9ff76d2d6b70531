"""Comparing the bucket with the ledgers, to list what is unfinished and send what is missing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, repeat

from claimcheck.ledger.judge import Held, NotOurs
from claimcheck.model.errors import UsageError
from claimcheck.model.states import State
from claimcheck.model.text import Notify, iso
from claimcheck.ops.resend import Fixer
from claimcheck.ops.window import Window
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.queues import DEFAULT_RATE, depth
from claimcheck.stage.standings import (
    DEFAULT_AGE_SECONDS,
    Standing,
    afresh,
    all_standings,
    is_old_enough,
)


@dataclass(frozen=True)
class Unfinished:
    """A version that one consumer has not finished."""

    consumer: str
    key: str
    version_id: str
    state: State
    sent: bool  # whether this pass sent its check
    uploaded_at: str
    updated_at: str | None
    behind: bool  # an upstream has committed since this step last ran
    reason: str | None = None
    stalled: bool = False  # its key has been failing or throttled for two hours
    backfill: bool = False  # it is from before the consumer covered it, so nothing was lost


class Reconciliation:
    """One pass over a stage. It yields as it goes, since the list need not fit in memory."""

    def __init__(
        self,
        deployment: Deployment,
        consumer: str | None,
        notify: Notify,
        *,
        older_than: float = DEFAULT_AGE_SECONDS,
        fix: bool = False,
        include_old: bool = False,
        obsolete: bool = False,
        rate: float = DEFAULT_RATE,
        wait: bool = False,
    ) -> None:
        if wait and not fix:
            raise UsageError("--wait goes with --fix")
        self._deployment, self._older_than = deployment, older_than
        self._consumers, sqs = deployment.select(consumer), deployment.client("sqs")
        self._fixer = None
        if fix:
            self._fixer = Fixer(
                deployment, notify, include_old=include_old, obsolete=obsolete, rate=rate
            )
        waited_for = self._consumers if wait else []
        self.windows = {each.name: Window(deployment, each, notify, rate) for each in waited_for}
        # How many messages each consumer's queue and DLQ held before anything was sent.
        self.depths = {
            each.name: {
                "queue": depth(sqs, each.config.queue_url).total,
                "dlq": depth(sqs, each.config.dlq_url).total,
            }
            for each in self._consumers
        }
        # Each consumer's counts of unfinished, dead, sent, old, stalled and waiting versions. They
        # are complete once `run` has ended.
        self.counts = {name: Counter[str]() for name in self.depths}

    @property
    def total(self) -> Counter[str]:
        return sum(self.counts.values(), Counter[str]())

    def run(self) -> Iterator[Unfinished]:
        for found, window in self._in_turn():
            sending = self._fixer.fix(found, window) if self._fixer else repeat(False)
            for each, sent in zip(found, sending, strict=False):
                if sent or each.reported:
                    self._count(each, sent)
                    yield _unfinished(each, sent)
                elif isinstance(each.need, Held):
                    self.counts[each.consumer.name]["waiting"] += 1
        for window in self.windows.values():
            window.drain()
        if self._fixer:
            self._fixer.say_what_was_left()
        for name, count in self.counts.items():
            # A dead version whose letter has gone is not reported by the DLQ, so it counts here.
            count["unfinished"] += max(0, count["dead"] - self.depths[name]["dlq"])

    def _in_turn(self) -> Iterator[tuple[list[Standing], Window | None]]:
        """Yields the unfinished versions a page at a time or, with a window, a key at a time.

        A key that is to be sent is judged again once the window has room, which may be hours after
        it was listed.
        """
        deployment = self._deployment
        for page in all_standings(deployment, self._consumers, self._older_than):
            found = [x for x in page if x.open and deployment.may_touch(x.check.key)]
            if not (self._fixer and self.windows):
                yield found, None
                continue
            for key, group in groupby(found, lambda each: each.check.key):
                consumer = (own := list(group))[0].consumer
                window = self.windows[consumer.name]
                if any(map(self._fixer.lacks_a_check, own)):
                    window.make_room()
                    now = afresh(deployment, [consumer], key)
                    own = [x for x in now if x.open and is_old_enough(x, self._older_than)]
                yield own, window

    def _count(self, each: Standing, sent: bool) -> None:
        count = self.counts[each.consumer.name]
        has_a_letter = each.state == State.DEAD and not (sent or each.row.is_unreadable)
        count["dead" if has_a_letter else "unfinished"] += 1
        count["stalled"] += each.stalled
        count["sent"] += sent
        count["old"] += each.row_may_have_expired and not sent


def _unfinished(each: Standing, sent: bool) -> Unfinished:
    return Unfinished(
        consumer=each.consumer.name,
        key=each.check.key,
        version_id=each.check.version_id,
        state=each.state,
        sent=sent,
        uploaded_at=iso(each.check.time.timestamp()),
        updated_at=iso(each.row.updated_at) if each.row.updated_at else None,
        behind=each.position.behind,
        reason=each.row.reason if each.state == each.row.state else None,
        stalled=each.stalled,
        backfill=isinstance(each.need, NotOurs),
    )
