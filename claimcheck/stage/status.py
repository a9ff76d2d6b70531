"""Where each version of a claim stands with each consumer, and what to do about it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import dropwhile
from typing import Any

from claimcheck.ledger.judge import Blocked, Finished, Held, Hold, NeedsOperator, NotOurs, Trouble
from claimcheck.ledger.row import Deferred, Dying, Row
from claimcheck.model.checks import CURRENT, Check, Identity, Token, upload_rank
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.errors import ClaimCheckError
from claimcheck.model.letters import naming, remedy, warning_if_obsolete
from claimcheck.model.progress import Blocker, Progress
from claimcheck.model.states import Reason, State, Unit
from claimcheck.model.text import Notify, iso, shell_word
from claimcheck.s3.versions import Version, versions_of
from claimcheck.sets import parts
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.names import confined_if_denied, find_version, no_such_claim, possible_keys
from claimcheck.stage.queues import depth
from claimcheck.stage.standings import Standing, of_key, unlisted


@dataclass(frozen=True)
class Status:
    """Where one version, mirrored key or folder stands with one consumer."""

    key: str
    version_id: str
    latest: bool
    consumer: str | None  # None for a version that no consumer covers
    state: State
    reason: str | None = None
    detail: str | None = None
    attempts: int = 0
    integrity: str | None = None
    result: Any = None
    next_step: str | None = None
    commits: int = 0
    waiting_for: tuple[str, ...] = ()
    behind: bool = False
    settled: bool = False  # nothing more will happen to it without an operator
    updated_at: str | None = None
    payload_readable: bool = True
    run: int = 1
    waiting_for_version: str | None = None
    uploaded_at: str | None = None
    deleted_at: str | None = None  # when its key was deleted, if it still is
    deferred_until: str | None = None
    needs_operator: bool = False  # it is dead, or was begun and can no longer run
    note: Any = None  # the note of the `Later` from which its run goes on
    failing_since: str | None = None  # when its key began to fail or be throttled
    stalled: bool = False  # still being tried, two hours or more after `failing_since`
    code_version: str | None = None  # the version of the code that made its last commit
    outdated: bool = False  # the consumer now has another `code_version`
    unit: Unit = Unit.VERSION  # a mirror has one status for the key, under its newest version
    progress: Progress | None = None  # of a folder's members, or of a file's parts
    # Up to ten of the members or parts that are unfinished, the dead first.
    blocked_by: tuple[Blocker, ...] = ()

    def is_about(self, version_id: str | None) -> bool:
        return self.unit != Unit.VERSION or version_id in (None, self.version_id)


class StatusReader:
    """Turns rows into statuses. It calls AWS only to count a DLQ, or to read a set's members."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._letters = cache(lambda url: depth(deployment.client("sqs"), url).total)

    def of_key(
        self,
        consumers: Sequence[DeployedConsumer],
        listed: Sequence[Version],
        stored: Mapping[str, Iterable[Row]],
        key: str,
    ) -> Iterator[Status]:
        """Yields a key's statuses, newest first. `stored` holds the key's rows, by consumer."""
        deployment = self._deployment
        rows = {name: {row.identity: row for row in own} for name, own in stored.items()}
        checks = {each.check.identity: each.check for each in listed}
        left = [(name, x) for name, own in rows.items() for x in own.values() if x.exists]
        whole = [(key, CURRENT)]
        left = [
            (name, x) for name, x in left if x.identity not in checks and x.identity not in whole
        ]
        left.sort(key=lambda each: (upload_rank(each[1].uploaded), each[1].updated_at or 0))
        # A row that is kept for `get` may have outlived a newer version's, so it counts as expired.
        shown = dropwhile(lambda x: _has_had_its_time(x[1], deployment.configs[x[0]]), left)
        gone = list(dict.fromkeys(row.identity for _, row in reversed([*shown])))
        found: dict[Identity, list[Standing]] = {identity: [] for identity in [*checks, *gone]}
        newest, is_mirrored = next(iter(found), None), False
        for consumer in consumers:
            is_whole = consumer.config.follows_content
            for each in of_key(deployment, consumer, listed, rows, whole if is_whole else gone):
                place = (each.view.config.unit == Unit.KEY and newest) or each.check.identity
                found.setdefault(place, []).append(each)
                is_mirrored |= is_whole
        deleted_at = listed[0].deleted_at(deployment.storage.retention_days) if listed else None
        for index, (identity, own) in enumerate(found.items()):
            check = checks.get(identity)
            facts: dict[str, Any] = {
                "latest": bool(check and not index and not deleted_at),
                "payload_readable": check is not None,
                "uploaded_at": check and iso(check.time.timestamp()),
                "deleted_at": deleted_at and iso(deleted_at.timestamp()),
            }
            yield from (self._status(each, identity, facts) for each in own)
            if check and not (own or is_mirrored) and len(consumers) == len(deployment.consumers):
                facts |= {"updated_at": facts["uploaded_at"], "settled": True}
                why = _why_unclaimed(deployment, check)
                yield Status(*identity, consumer=None, state=State.UNCLAIMED, detail=why, **facts)

    def _status(self, each: Standing, identity: Identity, facts: dict[str, Any]) -> Status:
        row, where, cause = each.row, each.position, _cause(each)
        is_own_state = where.state == row.state and not cause
        is_deferred = where.state == State.DEFERRED
        due_at = row.phase.due_at if is_deferred and isinstance(row.phase, Deferred) else None
        is_removed = where.state == State.DONE and row.commit and row.commit.deletion
        progress, blocked_by = _progress(each)
        if census := each.view.census:  # a folder's payload is its marker
            facts = facts | {"payload_readable": not census.marker.deleted}
        return Status(
            *identity,
            consumer=each.consumer.name,
            state=where.state,
            reason=Reason.DELETED if is_removed else row.reason if is_own_state else None,
            detail=row.detail if is_own_state else cause,
            attempts=row.attempts,
            integrity=row.integrity,
            result=row.result,
            next_step=_next_step(self._deployment, each, self._letters),
            commits=row.commits,
            waiting_for=tuple(where.because_of) if where.state == State.WAITING else (),
            behind=where.behind,
            settled=each.is_settled(self._deployment),
            updated_at=iso(each.changed_at),
            run=row.run.number,
            waiting_for_version=where.waits_for.check.version_id if where.waits_for else None,
            deferred_until=iso(due_at) if due_at else None,
            needs_operator=isinstance(each.need, NeedsOperator),
            note=row.note if row.run.paused and not row.final else None,
            failing_since=iso(row.failing_since) if row.failing_since and not row.final else None,
            stalled=each.stalled,
            code_version=row.code_version,
            outdated=each.outdated,
            unit=each.view.config.unit,
            progress=progress,
            blocked_by=blocked_by,
            **facts,
        )


def _progress(each: Standing) -> tuple[Progress | None, tuple[Blocker, ...]]:
    if census := each.view.census:
        return census.progress, census.blocked_by
    # If the file is to run again, its plan is about what it held before.
    is_outworn = each.position.behind or each.state in (State.WAITING, State.PENDING)
    if each.view.config.each_output_of and not (is_outworn and each.row.ended):
        return parts.progress_of(each.consumer.ledger, each.row)
    return None, ()


def _why_unclaimed(deployment: Deployment, check: Check) -> str:
    for config in (each for each in deployment.configs.values() if each.gathers_a_folder):
        folder = config.folder_of(check.key)
        if _is_marker(config, check.key):
            return f"it is the marker that {config.name} waits for: see the status of {folder}"
        if folder and config.of_members.covers(check.key, check.time):
            return f"only {config.name} takes it, with its whole folder: see the status of {folder}"
    return "no consumer's prefix, match, ignore and since let it through"


def _has_had_its_time(row: Row, config: ConsumerConfig) -> bool:
    """Whether a final row has outlived its lifetime, so will expire or is kept only for `get`."""
    days = config.ledger_ttl_days or math.inf
    return row.final and time.time() > (row.updated_at or 0) + days * 86_400


def _cause(each: Standing) -> str | None:
    """Returns why a version is in its state, if its own row does not say."""
    match each.need:
        case Held(Hold.TURN, by=ahead) if ahead:
            return f"the older version {ahead.check.version_id} has not ended"
        case Held(Hold.CORRECTION, by=newer) if newer:
            return f"the newer version {newer.check.version_id} is unfinished upstream"
        case Held(Hold.MEMBERS) if each.view.lack:
            return each.view.lack.detail
        case Blocked(causes) | Finished(causes) if causes:
            return " and ".join(f"{name} is {state}" for name, state in causes.items())
    return None


@confined_if_denied
def status(deployment: Deployment, claim: str, version_id: str | None = None) -> list[Status]:
    for key in possible_keys(deployment, claim):
        if found := status_of_key(deployment, key):
            if chosen := [each for each in found if each.is_about(version_id)]:
                return chosen
            break
    raise no_such_claim(deployment, claim, version_id)


def mirrored_key(deployment: Deployment, consumer: DeployedConsumer, claim: str) -> Check:
    """Returns a mirror's check for a claim's key, which it can replay even with no version left."""
    found = status(deployment, claim)
    own = next((each for each in found if each.consumer == consumer.name), found[0])
    return unlisted(deployment, (own.key, CURRENT))


def replayable(
    deployment: Deployment, claim: str, version_id: str | None, *, obsolete: bool = False
) -> Check:
    """Returns the check to replay. A deleted key needs a `version_id`, or `obsolete`."""
    version = _stored(deployment, claim, version_id)
    deleted = version.deleted_at(deployment.storage.retention_days)
    if deleted and not (version_id or obsolete):
        raise ClaimCheckError(
            f"{version.check.key} was deleted at {iso(deleted.timestamp())}. To run its last "
            f"version anyway, give --version-id={shell_word(version.check.version_id)}"
        )
    return version.check


def stored_check(deployment: Deployment, claim: str, version_id: str | None) -> Check:
    return _stored(deployment, claim, version_id).check


def _stored(deployment: Deployment, claim: str, version_id: str | None) -> Version:
    """Finds the version in the bucket. If it has gone, the error says so."""
    try:
        return find_version(deployment, claim, version_id)
    except ClaimCheckError:
        rows = status(deployment, claim, version_id)
        if any(each.payload_readable for each in rows):
            raise
        raise ClaimCheckError(
            f"the payload of {rows[0].key} has been deleted or erased, or has expired. "
            "`claimcheck status` shows what became of it"
        ) from None


def wait_for(
    deployment: Deployment,
    identities: Sequence[Identity],
    timeout: float,
    notify: Notify = lambda line: None,
) -> list[Status]:
    """Returns once every consumer has ended or dead-lettered each version, or time is up."""
    deadline = time.monotonic() + timeout
    pause, told, found = 0.2, set[str](), []
    for key, version_id in identities:
        while True:
            own = [x for x in status_of_key(deployment, key) if x.is_about(version_id)]
            if all(each.settled for each in own) or time.monotonic() >= deadline:
                break
            # Retries can outlast the timeout, so say why the wait goes on.
            retrying = (x for x in own if x.state == State.RETRYING or x.reason == Reason.THROTTLED)
            lines = {f"{x.consumer} will try {key} again: {x.detail}" for x in retrying}
            lines |= {f"{x.consumer}, {x.key}: {x.progress}" for x in own if x.progress}
            for news in sorted(lines - told):
                told.add(news)
                notify(news)
            time.sleep(pause)
            pause = min(2, pause * 1.1)
        found += own
    return found


def status_of_key(
    deployment: Deployment, key: str, chosen: Sequence[DeployedConsumer] | None = None
) -> list[Status]:
    s3 = deployment.client("s3")
    consumers = deployment.with_upstreams(chosen or deployment.consumers)
    with ThreadPoolExecutor(16) as pool:
        listing = pool.submit(versions_of, s3, deployment.bucket, key)
        found = list(pool.map(lambda each: list(each.ledger.rows_for_key(key)), consumers))
    listed = listing.result()
    # Until an intake has stored its message, its row is all that there is to show.
    rows = {
        each.name: own
        for each, own in zip(consumers, found, strict=True)
        if not (each.config.intake and listed)
    }
    found_now = list(StatusReader(deployment).of_key(chosen or consumers, listed, rows, key))
    # Whoever uploads a marker wants to know what becomes of its folder.
    marked = [x for x in chosen or consumers if listed and _is_marker(x.config, key)]
    for name in dict.fromkeys(str(each.config.folder_of(key)) for each in marked):
        own = [each for each in marked if each.config.folder_of(key) == name]
        found_now = [each for each in found_now if each.state != State.UNCLAIMED]
        found_now += status_of_key(deployment, name, own)
    return found_now


def _is_marker(config: ConsumerConfig, key: str) -> bool:
    return bool(config.folder) and key == f"{config.folder_of(key)}{config.complete_when}"


def _while_a_folder_waits(deployment: Deployment, each: Standing, until: float) -> str:
    census, lack, name = each.view.census, each.view.lack, each.consumer.name
    waits = (
        f"It runs by itself once it is complete, and is a dead letter if it is not by {iso(until)}."
    )
    if lack and lack.needs_new_marker:
        replay = deployment.command(f"replay {shell_word(each.check.uri)} --consumer {name}")
        return f"{waits} To run it as it is:\n{replay}"
    if census and any(member.needs_operator for member in census.blocked_by):
        return (
            f"{waits} Have each dead or discarded file uploaded again, run it again, or delete it."
        )
    return waits


def _next_step(
    deployment: Deployment, each: Standing, count_letters: Callable[[str], int]
) -> str | None:
    consumer, row, check = each.consumer, each.row, each.check
    fix = deployment.command(f"reconcile --older-than 0 --consumer {consumer.name} --fix")

    def discard(version_id: str) -> str:
        target = naming(replace(check, version_id=version_id))
        return deployment.command(f"dlq discard {target} --consumer {consumer.name}")

    name = consumer.name
    match each.need:
        case NeedsOperator() if row.is_unreadable:
            return remedy(consumer.config, check, Reason.UNREADABLE_ROW)
        case Blocked(by):
            return f"It runs by itself after {' and '.join(by)}."
        case _ if not each.open:
            return None
        case NotOurs() if each.is_settled(deployment):
            asking = f"{fix} --obsolete" if each.obsolete else fix
            why = f", and {each.obsolete}" if each.obsolete else ""
            return f"It is from before {name} covered it{why}. It runs only if you ask:\n{asking}"
        case NeedsOperator() if not each.view.covered:
            widen = f"{name} no longer covers it. Cover it again and replay it, or:"
            return f"{widen}\n{discard(row.version_id)}"
        case NeedsOperator() if not (each.view.stored or consumer.config.intake):
            gone = "Its payload has gone, so it cannot run. Have it uploaded again, then:"
            return f"{gone}\n{discard(row.version_id)}"
        case NeedsOperator(Trouble.DEAD):
            lags = "The DLQ counts no letter, though its count can lag by a minute.\n"
            missing = "" if count_letters(consumer.config.dlq_url) else lags
            steps = remedy(consumer.config, check, str(row.reason), has_letter=not missing)
            return missing + warning_if_obsolete(each.obsolete) + steps
        case Held(Hold.TURN, by=ahead) if ahead:
            giving_up = discard(ahead.check.version_id)
            return f"It runs by itself after that version. To give that one up:\n{giving_up}"
        case Held(Hold.MEMBERS, until):
            return _while_a_folder_waits(deployment, each, until)
        case Held(Hold.WAIT) if row.reason == Reason.PARTS:
            return "Wait: it ends by itself when all of its parts have."
        case Held(Hold.CORRECTION):
            return "It runs by itself if that version is skipped or discarded upstream."
    if each.position.behind:
        return f"An upstream has committed since, so it will run again. If it does not:\n{fix}"
    if isinstance(row.phase, Dying) and not row.lease:
        return "Its dead letter cannot be sent, and is being retried. The function's log says why."
    if row.reason == Reason.UNTAGGED:
        return remedy(consumer.config, check, row.reason)
    left = each.need.until - each.view.now if isinstance(each.need, Held) else 0
    if isinstance(row.phase, Deferred) and left:
        token = Token.of(name, row.run.number, check)
        wake = deployment.command(f"wake {token} --answer null")
        woken = (
            f", or when it is woken with any JSON:\n{wake}" if row.reason == Reason.LATER else "."
        )
        return f"Wait: it runs again at {iso(row.phase.due_at)}{woken}"
    if cut_short := row.run.open_leases - bool(left and row.lease):
        logs = deployment.command(f"logs {shell_word(check.uri)} --consumer {name}")
        return (
            f"Its handler timed out, ran out of memory or was killed on {cut_short} of its "
            f"attempts. It is tried again by itself, and the log says why:\n{logs}"
        )
    if left:
        if row.state == State.RETRYING:
            return f"Wait: the next attempt is due in {left:.0f} s."
        return f"Wait: a worker holds it for up to {left:.0f} s more."
    letters = deployment.command(f"dlq list {shell_word(check.uri)} --consumer {consumer.name}")
    if consumer.config.lease_seconds:
        work = deployment.command(f"work {consumer.name}")
        cannot_start = f"If no worker is running, start one:\n{work}"
    else:
        cannot_start = f"If its function cannot start, the log group {consumer.log_group} says why."
    return (
        f"Its check should be queued. See whether {consumer.name} is paused or behind:\n"
        f"{deployment.command('info')}\n"
        f"{cannot_start}\n"
        f"Or AWS may have dead-lettered it:\n{letters}\n"
        f"If it is in neither queue:\n{fix}"
    )
