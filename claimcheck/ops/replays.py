"""Running one consumer again on many versions: those of a period, or those that old code made."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from claimcheck.ledger import events, judge
from claimcheck.ledger.events import Cause
from claimcheck.ledger.judge import Finished, Obsolete
from claimcheck.model.checks import Check
from claimcheck.model.errors import UsageError
from claimcheck.model.states import State
from claimcheck.model.text import Notify, period
from claimcheck.ops import resend
from claimcheck.ops.window import Window
from claimcheck.s3.versions import versions, whole_keys
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.queues import DEFAULT_RATE
from claimcheck.stage.standings import Standing, afresh, obsolete_among, of_page, read_rows


@dataclass(frozen=True)
class Choice:
    """Which versions a bulk replay takes."""

    since: str | date | None = None  # compared with a version's upload, and with its last handling
    until: str | date | None = None
    prefix: str = ""
    only_outdated: bool = False
    even_obsolete: bool = False

    @cached_property
    def period(self) -> tuple[float, float]:
        """The start and the end, worked out once, since an age such as 2d moves as time passes."""
        return period(self.since, self.until)


class Replay:
    """Runs one consumer again.

    With `wait`, it sends a few at a time, and `window` has the results.
    """

    def __init__(
        self,
        deployment: Deployment,
        consumer: DeployedConsumer,
        notify: Notify,
        *,
        rate: float = DEFAULT_RATE,
        wait: bool = False,
        dry_run: bool = False,
    ) -> None:
        self.window = Window(deployment, consumer, notify, rate) if wait and not dry_run else None
        self._deployment, self.consumer, self._notify = deployment, consumer, notify
        self._rate, self._dry_run = rate, dry_run
        self._obsolete, self._dead = Counter[Obsolete](), 0  # counts of the versions left alone

    def named(self, checks: Sequence[Check]) -> Iterator[Check]:
        """Replays these versions, and yields each check once it is sent."""
        deployment, consumer = self._deployment, self.consumer
        if not self.window:
            if not self._dry_run:
                resend.replay(deployment, consumer, checks, self._notify)
            yield from checks
            return
        resend.require_covered(consumer, checks)
        as_named = {check.key: resend.newest_of(deployment, check.key) for check in checks}
        for check in checks:
            self.window.make_room()
            has_changed = resend.newest_of(deployment, check.key) != as_named[check.key]
            if has_changed and not consumer.config.follows_content:
                self._notify(f"Left {check.key} alone: it has since been overwritten or deleted.")
                continue
            resend.replay(deployment, consumer, [check], self._notify)
            self.window.add(check)
            yield check
        self.window.drain()

    def chosen(self, choice: Choice) -> Iterator[Check]:
        """Replays the versions that `choice` selects, and yields each check once it is sent."""
        consumer, keys = self.consumer, self._keys(choice)
        _ = choice.period  # refuses a wrong period, even if the bucket is empty
        if choice.only_outdated and not consumer.config.code_version:
            raise UsageError(f"{consumer.name} has no code_version, so nothing of it is outdated")
        if self._dry_run:
            yield from (each.check for own in keys for each in own)
        else:
            prepare = self._restart_if_done if choice.only_outdated else self._restart
            sqs, pace = self._deployment.client("sqs"), self.window or self._rate
            yield from resend.send_keys(sqs, consumer, keys, prepare, pace)
        if self.window:
            self.window.drain()
        resend.say_left_alone(consumer.name, self._obsolete, self._notify)
        if self._dead:
            redrive = self._deployment.command(f"dlq redrive --consumer {consumer.name}")
            self._notify(f"Left {self._dead:,} outdated and dead alone. To run those: {redrive}")

    def _restart(self, each: Standing) -> bool:
        replaying = events.Restart(Cause.REPLAY, each.row, even_if_deleted=each.view.deleted)
        if refused := self.consumer.ledger.apply(each.row, replaying).refused:
            self._notify(f"Left {each.check.key} alone: it is being deleted or erased.")
        return not refused

    def _restart_if_done(self, each: Standing) -> bool:
        """Restarts a version unless it is already due, as it is after an interrupted replay."""
        return judge.is_due(each.view) or self._restart(each)

    def _keys(self, choice: Choice) -> Iterator[list[Standing]]:
        """The versions to send, in a list for each key."""
        for own in self._listed(choice.prefix):
            # While the window was full, the key may have been overwritten, deleted or replayed.
            if self.window and any(_is_chosen(each, choice) for each in own):
                self.window.make_room()
                own = afresh(self._deployment, [self.consumer], own[0].check.key)
            if self.consumer.config.versions == "latest":
                own = [each for each in own if each.state != State.SKIPPED][:1] or own[:1]
            if choice.only_outdated:
                self._dead += sum(each.outdated and each.state == State.DEAD for each in own)
            chosen = [each for each in own if _is_chosen(each, choice)]
            left = {} if choice.even_obsolete else obsolete_among(chosen)
            self._obsolete.update(left.values())
            yield [each for each in chosen if each.check.identity not in left]

    def _listed(self, prefix: str) -> Iterator[list[Standing]]:
        deployment, consumer = self._deployment, self.consumer
        start, after = max(prefix, consumer.config.prefix, key=len), ""
        for keys in whole_keys(versions(deployment.client("s3"), deployment.bucket, start)):
            checks = [each.check for listed in keys for each in listed]
            rows = read_rows(deployment.with_upstreams([consumer]), checks)
            wanted = [each for each in keys if each[0].check.key.startswith(prefix)]
            yield from of_page(deployment, consumer, wanted, rows, after)
            after = checks[-1].key


def _is_chosen(each: Standing, choice: Choice) -> bool:
    since, until = choice.period
    # Both times are rounded down to the second.
    times = (each.check.time.timestamp(), each.row.updated_at or -1)
    if not (each.view.covered and any(int(since) <= time <= until for time in times)):
        return False
    if choice.only_outdated:
        # A step whose upstream has since been given up keeps its result, and cannot make another.
        can_run_again = isinstance(each.need, Finished) and judge.is_ready(each.view)
        return each.outdated and (can_run_again or judge.is_due(each.view))
    return not (each.state in (State.DISCARDED, State.ERASED) or each.position.because_of)
