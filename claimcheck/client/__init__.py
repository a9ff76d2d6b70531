"""The commands as a Python API: read statuses and outputs, and send work again."""

import builtins
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from typing import IO, TYPE_CHECKING

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.model.checks import CURRENT, Check, Token
from claimcheck.model.errors import (
    ClaimCheckError,
    NoSuchClaim,
    RunEnded,
    Unprocessable,
    UsageError,
)
from claimcheck.model.names import CLAIMS_PREFIX
from claimcheck.model.progress import Blocker, Progress
from claimcheck.model.states import State, Unit
from claimcheck.model.text import Notify, period
from claimcheck.ops import dlq, downloads, resend
from claimcheck.ops.dlq import LetterReport
from claimcheck.ops.erasure import Erasure
from claimcheck.ops.receipts import Receipt, receipt
from claimcheck.ops.reconcile import Reconciliation, Unfinished
from claimcheck.ops.replays import Choice, Replay
from claimcheck.s3.uploads import Upload
from claimcheck.stage import status as statuses
from claimcheck.stage.deployment import Deployment, default_name, new_session
from claimcheck.stage.listing import Listing, Wanted, list_statuses, states_named
from claimcheck.stage.problems import one_line
from claimcheck.stage.queues import DEFAULT_RATE
from claimcheck.stage.standings import DEFAULT_AGE_SECONDS
from claimcheck.stage.status import Status

if TYPE_CHECKING:
    import boto3

__all__ = [
    "Blocker",
    "LetterReport",
    "NoSuchClaim",
    "Progress",
    "Receipt",
    "RunEnded",
    "Sent",
    "Stage",
    "State",
    "Status",
    "Unfinished",
]

When = str | date | None
_REREAD_SECONDS = 60


@dataclass(frozen=True)
class Sent:
    """A version that was replayed, reopened by a tag, redriven or discarded."""

    consumer: str
    key: str | None  # None for a letter that holds no check
    version_id: str | None
    # The state in which a replay with `wait=True` ended. It is `dead` if a later step died.
    state: State | None = field(default=None, compare=False)


class Stage:
    """A client for a deployed stage. Make it once and keep it; threads may share it.

    A claim is named by its id, its key, its s3:// URI or its `Upload`. `prefix` is the one given
    to `grant_status`.
    """

    _usual_age: float = DEFAULT_AGE_SECONDS  # a younger version may just be in a backlog

    def __init__(
        self,
        stage: str = "dev",
        *,
        name: str | None = None,
        session: "boto3.Session | None" = None,
        prefix: str = CLAIMS_PREFIX,
    ) -> None:
        core = new_session() if session is None else session._session
        # paths=False, because a name built from a user's text must not find a local file.
        self._use(Deployment(name or default_name(), stage, core, prefix, paths=False))
        with self._asking():
            # Make the clients now, because a session cannot make them on several threads.
            for service in ("s3", "sqs", "dynamodb", "ssm"):
                self._deployment.client(service)

    def _use(self, deployment: Deployment) -> None:
        self._deployment, self._read_at = deployment, time.monotonic()

    def status(self, claim: str | Upload, *, version_id: str | None = None) -> list[Status]:
        """Returns a status for each version and consumer, newest first, then by consumer."""
        with self._asking():
            return statuses.status(self._deployment, *_named(self._deployment, claim, version_id))

    def wait(
        self, claim: str | Upload, *, timeout: float = 60, version_id: str | None = None
    ) -> list[Status]:
        """Waits until every consumer of one version is `settled`, and returns their statuses.

        The version is the newest by default. After `timeout` seconds, the statuses are returned as
        they stand.
        """
        deadline = time.monotonic() + timeout
        found = self.status(claim, version_id=version_id)
        # A mirror's status is shown under the key's newest version, whichever was asked for.
        chosen = next((x for x in found if x.unit == Unit.VERSION), found[0])
        if not (version_id or isinstance(claim, Upload)):
            chosen = found[0]
        own = [each for each in found if each.is_about(chosen.version_id)]
        if timeout <= 0 or all(each.settled for each in own):
            return own
        with self._asking():
            own = statuses.wait_for(self._deployment, [(chosen.key, chosen.version_id)], timeout)
        # No statuses means that an intake has stored the message meanwhile, so follow that version.
        return own or self.wait(claim, timeout=deadline - time.monotonic(), version_id=version_id)

    def open(
        self,
        claim: str | Upload,
        *,
        consumer: str | None = None,
        name: str | None = None,
        version_id: str | None = None,
    ) -> IO[bytes]:
        """Downloads the output that `consumer` committed, or else the payload.

        The bytes are verified, and returned in a temporary file. `name` picks one of several
        outputs.
        """
        with self._asking():
            named = _named(self._deployment, claim, version_id)
            found = downloads.find(self._deployment, *named, consumer, name)
            return downloads.verified(self._deployment.client("s3"), found.stored)

    def wake(self, token: str, answer: object = None) -> None:
        """Ends the `Later` of the run that `claim.token` names, and gives it `claim.answer`."""
        with self._asking():
            resend.wake(self._deployment, Token.parse(token), answer)

    def replay(
        self,
        *claims: str | Upload,
        consumer: str,
        version_id: str | None = None,
        since: When = None,
        until: When = None,
        prefix: str = "",
        obsolete: bool = False,
        outdated: bool = False,
        wait: bool = False,
        rate: float = DEFAULT_RATE,
    ) -> list[Sent]:
        """Runs one consumer again, and returns the versions that were sent.

        Name the claims, or choose everything that was uploaded or handled `since`, or everything
        that is `outdated`. With `wait`, it sends a few at a time, and says how each ended.
        """
        with self._asking():
            deployment = self._deployment
            deployed = deployment.consumer(consumer)
            replay = Replay(deployment, deployed, _tell_nobody, rate=rate, wait=wait)
            choice = Choice(since, until, prefix, outdated, obsolete)
            sent = list(replayed(deployment, replay, claims, version_id, choice))
            ended = replay.window.ended if replay.window else {}
            return [Sent(deployed.name, *x.identity, ended.get(x.identity)) for x in sent]

    def redrive(
        self,
        claim: str | Upload | None = None,
        *,
        consumer: str | None = None,
        reason: str | None = None,
        version_id: str | None = None,
        obsolete: bool = False,
        rate: float = DEFAULT_RATE,
    ) -> list[Sent]:
        """Sends dead letters back to their queues: all of them, unless it is told which.

        An obsolete version stays dead, unless it is named or `obsolete` is true.
        """
        return self._act("redrive", claim, consumer, reason, version_id, rate, obsolete)

    def discard(
        self,
        claim: str | Upload | None = None,
        *,
        consumer: str | None = None,
        reason: str | None = None,
        version_id: str | None = None,
        rate: float = DEFAULT_RATE,
    ) -> list[Sent]:
        """Gives up on dead letters, for good. A claim that is named also stops retrying."""
        # Refuse, so that a None passed by mistake does not empty a DLQ.
        if claim is None and reason is None:
            raise UsageError("name a claim or a reason to discard")
        return self._act("discard", claim, consumer, reason, version_id, rate)

    def tag(self, claim: str | Upload, *, type: str, version_id: str | None = None) -> list[Sent]:
        """Corrects a version's type, and reopens it for the consumers that are not done."""
        with self._asking():
            check, reopened = tagged(self._deployment, claim, version_id, type)
            return [Sent(name, *check.identity) for name in reopened]

    def erase(
        self,
        claim: str | Upload,
        *,
        dry_run: bool = False,
        only_leftovers: bool = False,
        outputs_gone: bool = False,
    ) -> Receipt:
        """Destroys every version, output, result and letter of a claim.

        Raises if anything is left, so that a caller who ignores the receipt does not take the claim
        for erased.
        """
        with self._asking():
            deployment = self._deployment
            name, _ = _named(deployment, claim, None)
            erasure = Erasure(
                deployment,
                name,
                _tell_nobody,
                only_leftovers=only_leftovers,
                outputs_gone=outputs_gone,
            )
            if dry_run:
                return receipt(deployment, erasure, erasure.plan(), dry_run=True)
            erasure.run()
            if erasure.left:
                why = dict.fromkeys(f"{x.kind} {x.key}: {why}" for x, why in erasure.left.items())
                raise ClaimCheckError(f"{erasure.key} is not wholly erased. Left: {'; '.join(why)}")
            return receipt(deployment, erasure, erasure.deleted, finished=True)

    def reconcile(
        self,
        consumer: str | None = None,
        fix: bool = False,
        *,
        older_than: float | None = None,
        include_old: bool = False,
        obsolete: bool = False,
        wait: bool = False,
        rate: float = DEFAULT_RATE,
    ) -> list[Unfinished]:
        """Returns the versions that have no final state and are over `older_than` seconds old.

        `fix` sends the checks that are missing. With `wait`, they are sent a few at a time.
        """
        age = self._usual_age if older_than is None else older_than
        with self._asking():
            found = Reconciliation(
                self._deployment,
                consumer,
                _tell_nobody,
                older_than=age,
                fix=fix,
                include_old=include_old,
                obsolete=obsolete,
                rate=rate,
                wait=wait,
            )
            return list(found.run())

    def letters(
        self,
        consumer: str | None = None,
        *,
        claim: str | Upload | None = None,
        reason: str | None = None,
        version_id: str | None = None,
        since: When = None,
    ) -> list[LetterReport]:
        """Returns a report for each dead-lettered version and consumer. No letter is removed."""
        with self._asking():
            if claim is not None:
                claim, version_id = _named(self._deployment, claim, version_id)
            selection = dlq.Selection(reason, claim, version_id, since=period(since, None)[0])
            found, complete = dead_letters(self._deployment, consumer, selection)
        if not complete:  # Raise, because a caller would take an incomplete list for good news.
            raise ClaimCheckError("another reader of a DLQ is hiding some letters: try again")
        return found

    def list(
        self,
        *,
        state: str | Sequence[str] | None = None,
        consumer: str | None = None,
        since: When = None,
        until: When = None,
        outdated: bool = False,
        prefix: str = "",
    ) -> Iterator[Status]:
        """Yields a status for every version and consumer, the latest change first.

        This scans the ledgers, and lists the part of the bucket that is under `prefix`.
        """
        with ExitStack() as on_failure, self._asking():
            wanted = Wanted(states_named(state), *period(since, until), outdated, prefix)
            listing = list_statuses(self._deployment, self._deployment.select(consumer), wanted)
            return _closing_after(on_failure.enter_context(listing), on_failure.pop_all())

    def _act(
        self,
        action: str,
        claim: str | Upload | None,
        consumer: str | None,
        reason: str | None,
        version_id: str | None,
        rate: float,
        obsolete: bool = False,
    ) -> builtins.list[Sent]:
        sent, left = list[Sent](), 0
        with self._asking():
            if claim is not None:
                claim, version_id = _named(self._deployment, claim, version_id)
            selection = dlq.Selection(reason, claim, version_id, obsolete=obsolete)
            if action == "discard":
                selection = selection.for_discarding(of_one_consumer=consumer is not None)
            for each in self._deployment.select(consumer):
                with dlq.select(self._deployment, each, selection, _tell_nobody) as selected:
                    getattr(selected, action)(rate, lambda count: None)
                left += len(selected.changed + selected.sealed) + (not selected.scanned.complete)
                named = (x.check.identity if x.check else (None, None) for x in selected.finished)
                sent += [Sent(each.name, *identity) for identity in named]
        if left:
            raise ClaimCheckError(
                f"could {action} only {len(sent)}. The rest are running, no longer covered, held "
                "up by the sweep's seal or hidden by another reader of the DLQ, or SQS would not "
                "delete their letters"
            )
        return sent

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Wraps a request: rereads a stale description of the stage, and translates errors.

        Without the rereading, a new consumer would be missed, and a claim would seem settled early.
        """
        if time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._read_at = time.monotonic()
            self._deployment.refresh()
        try:
            yield
        except (BotoCoreError, ClientError, Unprocessable) as error:
            raise ClaimCheckError(one_line(error)) from error


def _tell_nobody(line: str) -> None:
    """Drops a line of progress, since a program has nobody to show it to."""


def replayed(
    deployment: Deployment,
    replay: Replay,
    claims: Sequence[str | Upload],
    version_id: str | None,
    choice: Choice,
) -> Iterator[Check]:
    """Replays the named claims or the `choice`, and yields each check as it is sent.

    `Stage.replay` and the `replay` command share this.
    """
    is_bulk = choice.since is not None or choice.only_outdated
    if bool(claims) == is_bulk or (claims and (choice.until or choice.prefix)):
        raise UsageError(
            "name claims, or give --since or --outdated. Only those take --until and --prefix"
        )
    if version_id and len(claims) != 1:
        raise UsageError("--version-id goes with one claim")
    if is_bulk:
        return replay.chosen(replace(choice, prefix=deployment.within_prefix(choice.prefix)))
    named = (_named(deployment, each, version_id) for each in claims)
    if replay.consumer.config.follows_content:
        if version_id not in (None, CURRENT):
            raise UsageError("a mirror runs on what a key holds now, so it takes no --version-id")
        keys = {
            x.key: x
            for x in (statuses.mirrored_key(deployment, replay.consumer, name) for name, _ in named)
        }
        return replay.named(list(keys.values()))
    found = (statuses.replayable(deployment, *x, obsolete=choice.even_obsolete) for x in named)
    return replay.named(list(dict.fromkeys(found)))


def tagged(
    deployment: Deployment,
    claim: str | Upload,
    version_id: str | None,
    type: str,
    notify: Notify = _tell_nobody,
) -> tuple[Check, list[str]]:
    """Sets a version's type. Returns that version, and the consumers that will take it again."""
    check = statuses.replayable(deployment, *_named(deployment, claim, version_id))
    return check, resend.retag(deployment, check, type, notify)


def dead_letters(
    deployment: Deployment,
    consumer: str | None,
    selection: dlq.Selection,
    notify: Notify = _tell_nobody,
) -> tuple[list[LetterReport], bool]:
    """Reads the DLQs side by side. Returns the reports, and whether every letter was seen."""
    consumers = deployment.select(consumer)
    for service in ("s3", "sqs"):  # a session cannot make clients on several threads
        deployment.client(service)
    with ThreadPoolExecutor(8) as pool:
        lists = list(
            pool.map(lambda x: dlq.list_letters(deployment, x, selection, notify), consumers)
        )
    found = [x for reports, _ in lists for x in reports if deployment.may_touch(x.key or "")]
    return found, all(whole for _, whole in lists)


def _named(
    deployment: Deployment, claim: str | Upload, version_id: str | None
) -> tuple[str, str | None]:
    if isinstance(claim, Upload):
        return f"s3://{deployment.bucket}/{claim.key}", version_id or claim.version_id
    return claim, version_id


def _closing_after(found: Listing, resources: ExitStack) -> Iterator[Status]:
    with resources:
        yield from found
