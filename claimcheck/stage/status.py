"""Where each version of a claim stands with each consumer, and what to do about it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any

from claimcheck.model.checks import Check
from claimcheck.model.errors import ClaimCheckError
from claimcheck.model.letters import letter_expired, remedy
from claimcheck.model.rows import FINAL, Identity, Reason, Row, State, position
from claimcheck.model.text import Notify, iso, shell_word
from claimcheck.s3.downloads import versions_of
from claimcheck.stage.deployment import DeployedConsumer, Deployment, depth
from claimcheck.stage.names import find_version, no_such_claim, possible_keys


@dataclass(frozen=True)
class Status:
    key: str
    version_id: str
    latest: bool
    consumer: str
    state: State
    reason: str | None
    detail: str | None
    attempts: int
    integrity: str | None
    result: Any
    next_step: str | None
    commits: int = 0
    waiting_for: tuple[str, ...] = ()
    behind: bool = False
    settled: bool = False  # nothing more will happen to it without an operator
    updated_at: str | None = None
    payload_readable: bool = True


@dataclass(frozen=True)
class Upload:
    """What the bucket says of a version that it still holds."""

    time: float
    latest: bool


class StatusReader:
    """Turns rows into statuses. Its only call to AWS is to count each DLQ, once."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._letters = cache(lambda url: depth(deployment.client("sqs"), url).total)

    def of_version(
        self,
        identity: Identity,
        consumers: Sequence[DeployedConsumer],
        stored: Mapping[str, Row],
        upload: Upload | None,
    ) -> Iterator[Status]:
        """`stored` holds the rows that exist, by consumer. Rows outlast their versions."""
        rows = dict.fromkeys(self._deployment.configs, Row(*identity)) | dict(stored)
        for consumer in consumers:
            if consumer.name in stored or (upload and consumer.config.covers(identity[0])):
                yield _status(self._deployment, consumer, rows, upload, self._letters)


def status(deployment: Deployment, claim: str, version_id: str | None = None) -> list[Status]:
    for key in possible_keys(deployment, claim):
        if found := _status_of_key(deployment, key):
            if chosen := [each for each in found if version_id in (None, each.version_id)]:
                return chosen
            break
    raise no_such_claim(deployment, claim, version_id)


def stored_check(deployment: Deployment, claim: str, version_id: str | None) -> Check:
    """The version in the bucket. For one that has gone, the error says so."""
    try:
        return find_version(deployment, claim, version_id).check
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
            own = [x for x in _status_of_key(deployment, key) if x.version_id == version_id]
            if all(each.settled for each in own) or time.monotonic() >= deadline:
                break
            # Retries can outlast the timeout, so say why the wait goes on.
            retrying = (each for each in own if each.state == State.RETRYING)
            for news in {f"{x.consumer} will try {key} again: {x.detail}" for x in retrying} - told:
                told.add(news)
                notify(news)
            time.sleep(pause)
            pause = min(2, pause * 1.1)
        found += own
    return found


def _status_of_key(deployment: Deployment, key: str) -> list[Status]:
    versions = versions_of(deployment.client("s3"), deployment.bucket, key)
    # Until an intake has stored its message, its row is all that there is to show.
    consumers = [
        each
        for each in deployment.consumers
        if each.config.covers(key) or (each.config.intake and not versions)
    ]
    rows = {c.name: {row.version_id: row for row in c.ledger.rows_for_key(key)} for c in consumers}
    uploads = {
        version.check.version_id: Upload(version.check.time.timestamp(), latest=index == 0)
        for index, version in enumerate(versions)
    }
    expired = sorted({each for found in rows.values() for each in found} - set(uploads))
    reader = StatusReader(deployment)
    found: list[Status] = []
    for version_id in [*uploads, *expired]:
        own = {name: each[version_id] for name, each in rows.items() if version_id in each}
        found += reader.of_version((key, version_id), consumers, own, uploads.get(version_id))
    return found


def _status(
    deployment: Deployment,
    consumer: DeployedConsumer,
    rows: dict[str, Row],
    upload: Upload | None,
    count_letters: Callable[[str], int],
) -> Status:
    row, where = rows[consumer.name], position(consumer.name, deployment.configs, rows)
    causes = " and ".join(f"{name} is {state}" for name, state in where.because_of.items())
    waiting = where.state == State.WAITING
    next_step: str | None
    if waiting:
        next_step = f"It runs by itself after {' and '.join(where.because_of)}."
    elif where.behind:
        fix = deployment.command(f"reconcile --older-than 0 --consumer {consumer.name} --fix")
        next_step = f"An upstream has committed since, so it will run again. If it does not:\n{fix}"
    else:
        next_step = (
            None if where.state in FINAL else _next_step(deployment, consumer, row, count_letters)
        )
    # A state that follows from other rows is as old as they are. With no row, the upload counts.
    upstreams = [*where.because_of, *([] if row.updated_at else consumer.config.after)]
    changed = max(rows[name].updated_at or 0 for name in [consumer.name, *upstreams])
    updated_at = changed or (upload and upload.time)
    return Status(
        key=row.key,
        version_id=row.version_id,
        latest=bool(upload and upload.latest),
        consumer=consumer.name,
        state=where.state,
        reason=None if causes else row.reason,
        detail=causes or row.detail,
        attempts=row.attempts,
        integrity=row.integrity,
        result=row.result,
        next_step=next_step,
        commits=row.commits,
        waiting_for=tuple(where.because_of) if waiting else (),
        behind=where.behind,
        settled=where.settled,
        updated_at=iso(updated_at) if updated_at else None,
        payload_readable=upload is not None,
    )


def _next_step(
    deployment: Deployment,
    consumer: DeployedConsumer,
    row: Row,
    count_letters: Callable[[str], int],
) -> str:
    check = Check(deployment.bucket, row.key, row.version_id, 0, datetime.now(UTC))
    if row.state == State.DEAD:
        missing = _why_no_letter(consumer, row, count_letters)
        return missing + remedy(consumer.config, check, str(row.reason), has_letter=not missing)
    if row.letter_failures:
        return "Its dead letter cannot be sent, and is being retried. The function's log says why."
    if row.reason == Reason.UNTAGGED:
        return remedy(consumer.config, check, row.reason)
    if (left := row.lease_until - time.time()) > 0:
        if row.state == State.RETRYING:
            return f"Wait: the next attempt is due in {left:.0f} s."
        return f"Wait: a worker holds it for up to {left:.0f} s more."
    fix = deployment.command(f"reconcile --older-than 0 --consumer {consumer.name} --fix")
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


def _why_no_letter(
    consumer: DeployedConsumer, row: Row, count_letters: Callable[[str], int]
) -> str:
    if letter_expired(consumer.config, row):
        return "Its dead letter has expired.\n"
    if not count_letters(consumer.config.dlq_url):
        return "The DLQ counts no letter, though its count can lag by a minute.\n"
    return ""
