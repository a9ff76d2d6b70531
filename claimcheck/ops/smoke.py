"""A live test of a deployed stage, for the points that only AWS itself can settle."""

import hashlib
import io
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import urllib3
from botocore.awsrequest import AWSRequest
from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.ledger.events import Cause, Restart
from claimcheck.model.checks import CURRENT, Check
from claimcheck.model.config import SMOKE_MARK, Client
from claimcheck.model.errors import CannotStart, ClaimCheckError, UsageError
from claimcheck.model.names import TYPE_TAG, extension_of
from claimcheck.model.states import Reason, State
from claimcheck.model.text import Notify, shell_word
from claimcheck.ops.overview import alarm_problem, bucket_problems
from claimcheck.ops.probes import Probes
from claimcheck.producer import valet
from claimcheck.s3 import uploads
from claimcheck.s3.downloads import Payload
from claimcheck.s3.files import require_readable, rereadable
from claimcheck.s3.versions import versions_of
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.problems import one_line
from claimcheck.stage.queues import depth, is_paused, send_checks
from claimcheck.stage.status import Status, wait_for

# How a new bucket's reads fail while its versioning spreads. That passes by itself.
_NEW_BUCKET = "NoSuchKey"


class Stalls:
    """Explains why a consumer has not finished a test claim.

    Make this before the first upload, so that a queue's growth shows that events arrive.
    """

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._before = {each.name: self._queued(each) for each in deployment.consumers}

    def explain(self, found: list[Status], *, overdue: bool) -> Iterator[str]:
        """Yields a line for each stalled consumer. `overdue` means a healthy one would be done."""
        for each in found:
            consumer = self._deployment.consumer(str(each.consumer))
            if cause := self._cause(consumer, each, overdue):
                yield f"{cause} Its log group is {consumer.log_group}"

    def behind(self, found: list[Status]) -> list[str]:
        """The consumers whose check may be waiting behind others."""
        pending = [str(each.consumer) for each in found if each.state == State.PENDING]
        return [name for name in pending if self._queued(self._deployment.consumer(name))]

    def _cause(self, consumer: DeployedConsumer, status: Status, overdue: bool) -> str | None:
        name, detail = consumer.name, status.detail or ""
        if status.state == State.RETRYING:
            if CannotStart.__name__ in detail:
                return f"{name} took the check, but its handler cannot start."
            if overdue and _NEW_BUCKET not in detail:
                return f"{name} took the check, but keeps failing."
        if status.state != State.PENDING:
            return None
        arrived = self._queued(consumer) > self._before[name]
        # If the poller cannot be read, the queue alone still explains most stalls.
        with suppress(BotoCoreError, ClientError):
            if is_paused(self._deployment, consumer):
                waiting = ", so the event waits in its queue" if arrived else ""
                resume = self._deployment.command(f"resume {name}")
                return f"{name} is paused{waiting}. Run `{resume}`."
        if overdue and arrived and consumer.function is None:
            return f"Events reach the queue of {name}, but no worker has taken this one."
        if overdue and arrived:
            return (
                f"Events reach the queue of {name}, but its function has not taken this one: "
                "it cannot start, is throttled, or is far behind."
            )
        return None

    def _queued(self, consumer: DeployedConsumer) -> int:
        return depth(self._deployment.client("sqs"), consumer.config.queue_url).total


AWKWARD_NAMES = ("a+b", "a b", "a%2Bb", "เคลม")
# A new bucket's events start after about 5 minutes, and its reads can fail for 15.
WARM_UP_SECONDS = 20 * 60
_PROBE_SECONDS = 60
_QUICK_VERSIONS = 20
_LOOKS_PER_PROBE = 12
_REJECTION_IS_FINE = (
    ". The made-up payload reached the handler, so delivery works, and its dead letters were "
    "discarded. To test the handler too, give --payload"
)


@dataclass(frozen=True)
class Point:
    point: str
    passed: bool
    detail: str


class Smoke:
    def __init__(
        self,
        deployment: Deployment,
        type: str | None,
        timeout: float,
        notify: Notify,
        payload: Path | None = None,
    ) -> None:
        self._deployment = deployment
        self._s3 = deployment.client("s3")
        self._type = type
        self._deadline = time.monotonic() + timeout
        self._notify = notify
        self._payload = payload
        self._body = _made_up() if payload is None else _read(payload)
        extension = ".zip" if payload is None or payload.is_dir() else extension_of(payload.name)
        self._probes = Probes(deployment, extension, notify)
        self._is_warm = False  # an upload has reached every consumer

    def points(self, *, alarm: bool, purged: bool) -> Iterator[Point]:
        problems = bucket_problems(self._deployment)
        for each in problems:
            yield Point(f"the bucket's {each.setting}", False, f"{each.problem} {each.fix}")
        if self._deployment.storage.existing_bucket and not problems:
            yield Point("the bucket's settings", True, "versioning, notifications and lifecycle")
        if not any(each.stops_delivery for each in problems):
            try:
                yield from self._deliveries(purged)
            finally:  # also after an error or an interrupt, when no more points can be given
                removal = self._remove_probes()
            if not removal.passed:
                yield removal
            elif self._is_warm:
                yield from self._deleted_from_mirrors()
        if self._deployment.operations.alarm_topic:
            problem = alarm_problem(self._deployment)
            yield Point(
                "the alarms reach somebody", not problem, problem or "the topic has a subscriber"
            )
        if alarm:
            yield self._alarm()

    def _deliveries(self, purged: bool) -> Iterator[Point]:
        yield (warm := self._warm_up())
        if not warm.passed:
            return
        self._is_warm = True
        if checks := [check for name in AWKWARD_NAMES for check in self._upload(name)]:
            yield self._judge("keys with +, a space, %2B and Thai arrive unchanged", checks)
        for key in self._probes.keys("post")[:1]:
            yield self._posted(key)
        ordered = [x.config for x in self._deployment.consumers if x.config.versions == "ordered"]
        if keys := [x for x in self._probes.keys("versions") if any(c.covers(x) for c in ordered)]:
            yield _as_one([self._in_order(key) for key in keys])
        uploaded = self._upload("purged") if purged else []
        if checks := [check for check in uploaded if self._would_miss(check)]:
            yield _as_one([self._purged(check) for check in checks])

    def _remove_probes(self) -> Point:
        point, why = "the test claims are removed", "A consumer has yet to finish with them"
        try:
            self._probes.remove()
        except (BotoCoreError, ClientError, ClaimCheckError) as error:
            why = one_line(error).removesuffix(".")
        if not (commands := self._probes.left_behind()):
            return Point(point, True, "none is left")
        detail = "\n".join([f"{why}. To remove what is left:", *commands])
        for line in f"Test claims may be left. {detail}".split("\n"):
            self._notify(line)
        return Point(point, False, detail)

    def _deleted_from_mirrors(self) -> Iterator[Point]:
        """Checks that each mirror ran the test claims' deletion, which alone clears its store."""
        point = "a delete reaches every mirror"
        mirrors = [each for each in self._deployment.configs.values() if each.follows_content]
        keys = [key for key in self._probes.removed if any(x.covers(key) for x in mirrors)]
        if not keys:
            return
        identities = [(key, CURRENT) for key in keys]
        found = wait_for(self._deployment, identities, max(self._left(), _PROBE_SECONDS))
        if not (wrong := [x for x in found if x.state not in (State.DONE, State.SKIPPED)]):
            yield Point(point, True, _account(found))
            return
        commands = (self._deployment.command(f"status {shell_word(x.key)}") for x in wrong)
        problem = f"{_account(wrong)}. Its store may still hold test claims. For what to do:"
        yield Point(point, False, "\n".join([problem, *dict.fromkeys(commands)]))

    def _warm_up(self) -> Point:
        """Uploads until a test claim reaches every consumer, or a consumer stalls.

        An upload that is made before a new bucket's events start gets no event.
        """
        point = "an upload reaches every consumer"
        stalls, tries = Stalls(self._deployment), count()
        while True:
            probes = self._upload(f"probe-{next(tries)}")
            untested = _untested(self._probes, [each.key for each in probes])
            if not probes:
                return Point(point, False, untested or "the stage has no consumer")
            found, causes = self._watch(probes, stalls)
            if causes:
                self._discard_rejected(found)
                return Point(point, False, "\n".join([_account(found), *causes]))
            if all(each.state != State.PENDING for each in found) or self._left() <= 0:
                for line in _deferrals(found):
                    self._notify(line)
                judged = self._judge(point, probes)
                return replace(judged, detail=f"{judged.detail}\n{untested}".rstrip())
            if behind := stalls.behind(found):
                self._notify(f"Other checks are queued for {', '.join(behind)}; trying again.")
            else:
                self._notify("No event yet. A new bucket takes about 5 minutes; trying again.")

    def _watch(self, probes: list[Check], stalls: Stalls) -> tuple[list[Status], list[str]]:
        """Waits for the probes, but no longer than it takes to see that a consumer has stalled."""
        for look in range(1, _LOOKS_PER_PROBE + 1):
            found = self._wait(probes, _PROBE_SECONDS / _LOOKS_PER_PROBE)
            overdue = look == _LOOKS_PER_PROBE or self._left() <= 0
            causes = list(dict.fromkeys(stalls.explain(found, overdue=overdue)))
            if causes or overdue or all(each.settled for each in found):
                break
        return found, causes

    def _posted(self, key: str) -> Point:
        point = "a presigned POST arrives tagged"
        target, digest = self._target(key), hashlib.sha256(self._body).hexdigest()
        form = valet.upload_form(self._s3, target, len(self._body), digest, expires_in=300)
        if (status := _post(self._s3, form, self._body)) >= 300:
            return Point(point, False, f"S3 answered the POST with HTTP {status}")
        check = self._stored(key)
        if (tags := Payload(self._s3, check).read_tags()).get(TYPE_TAG) != self._type:
            return Point(point, False, f"its tags are {tags}")
        return self._judge(point, [check])

    def _in_order(self, key: str) -> Point:
        point = f"{_QUICK_VERSIONS} quick versions of one key all run, in order"
        target, sqs = self._target(key), self._deployment.client("sqs")
        for _ in range(_QUICK_VERSIONS):
            uploads.upload(self._s3, self._body, target)
        checks = [each.check for each in versions_of(self._s3, target.bucket, target.key)][::-1]
        found = self._wait(checks, self._left())
        first = [
            x
            for x in self._deployment.consumers
            if x.config.versions == "ordered" and not x.config.after
        ]
        first = [each for each in first if each.config.covers(target.key, checks[0].time)]
        for consumer in first:
            own = [each for each in found if each.consumer == consumer.name and each.settled]
            times = [each.updated_at or "" for each in own]
            # A version that ran out of turn makes a newer one run twice.
            if times != sorted(times) or any(each.run > 1 for each in own):
                self._discard_rejected(found)
                return Point(point, False, f"{consumer.name} ran them out of order")
        # A quick handler may have kept up. With a check for the newest alone, each version has to
        # send its neighbour's, and Lambda stops such a chain after about 16 unless the function
        # allows recursion.
        for consumer in first if all(each.settled for each in found) else []:
            for check in checks:
                _replay(consumer, check)
            send_checks(sqs, consumer, [checks[-1].to_body()])
        return self._judge(point, checks)

    def _would_miss(self, check: Check) -> list[DeployedConsumer]:
        """Returns the consumers that would find the payload missing if the version were purged.

        Later steps would not run, and to a mirror a purged version is a deleted key.
        """
        first = (
            x
            for x in self._deployment.consumers
            if not (x.config.after or x.config.follows_content)
        )
        return [each for each in first if each.config.covers(check.key, check.time)]

    def _purged(self, check: Check) -> Point:
        point = "a purged version is payload_missing under each consumer's role"
        self._wait([check], self._left())
        self._s3.delete_object(**check.address)
        consumers = self._would_miss(check)
        for consumer in consumers:
            _replay(consumer, check)
            send_checks(self._deployment.client("sqs"), consumer, [check.to_body()])
        # Wait on the rows. With no payload, a status is settled at once, since it cannot see the
        # check on its way.
        stop_at = time.monotonic() + min(self._left(), _PROBE_SECONDS)
        while time.monotonic() < stop_at and not all(x.ledger.row(check).ended for x in consumers):
            time.sleep(0.5)
        found = self._wait([check], 0)
        for consumer in consumers:
            self._probes.discard(consumer.name, found)
        found = [each for each in found if each.consumer in {c.name for c in consumers}]
        wrong = [each for each in found if each.reason != Reason.PAYLOAD_MISSING]
        return Point(point, not wrong, _account(wrong or found))

    def _discard_rejected(self, found: list[Status]) -> list[Status]:
        """Discards and returns the test claims whose made-up payload a handler rejected.

        Such a rejection is no failure: it shows that the handler was reached.
        """
        if self._payload is not None:
            return []
        rejected = [each for each in found if _was_rejected(each)]
        for consumer in dict.fromkeys(str(each.consumer) for each in rejected):
            self._probes.discard(consumer, rejected)
        return rejected

    def _alarm(self) -> Point:
        point = "an alarm reaches its topic"
        cloudwatch = self._deployment.client("cloudwatch")
        name = self._deployment.operations.sweep_failed_alarm
        started = time.time()
        cloudwatch.set_alarm_state(
            AlarmName=name, StateValue="ALARM", StateReason=f"{SMOKE_MARK}: a test"
        )
        try:
            for _ in range(max(1, int(min(self._left(), _PROBE_SECONDS) / 2))):
                time.sleep(2)
                history = cloudwatch.describe_alarm_history(
                    AlarmName=name, HistoryItemType="Action", StartDate=started - 5
                )["AlarmHistoryItems"]
                if history:
                    summary = history[0]["HistorySummary"]
                    return Point(point, summary.startswith("Successfully"), summary)
            return Point(point, False, "CloudWatch recorded no action for the test alarm")
        finally:
            cloudwatch.set_alarm_state(
                AlarmName=name, StateValue="OK", StateReason=f"{SMOKE_MARK}: over"
            )

    def _target(self, key: str) -> uploads.Target:
        return uploads.Target(self._deployment.bucket, key, self._type)

    def _upload(self, name: str) -> list[Check]:
        """Uploads a test claim to as many keys as it takes to reach every consumer."""
        keys = self._probes.keys(name)
        for key in keys:
            uploads.upload(self._s3, self._body, self._target(key))
        return [self._stored(key) for key in keys]

    def _stored(self, key: str) -> Check:
        return versions_of(self._s3, self._deployment.bucket, key)[0].check

    def _judge(self, point: str, checks: list[Check]) -> Point:
        found = self._wait(checks, self._left())
        if not found:
            return Point(point, False, f"no consumer covers {checks[0].key}")
        rejected = self._discard_rejected(found)
        # A step that waits behind a rejection was never reached, which is no fault of its own.
        ended = (State.DONE, State.SKIPPED, *([State.WAITING] if rejected else []))
        if wrong := [each for each in found if each.state not in ended and each not in rejected]:
            lines = [_account(wrong), *_deferrals(wrong)]
            if lines[1:]:
                lines.append(
                    "Time ran out first. Raise --timeout, or have the handler skip keys that hold "
                    f"{SMOKE_MARK}."
                )
            return Point(point, False, "\n".join(lines))
        return Point(point, True, _account(found) + (_REJECTION_IS_FINE if rejected else ""))

    def _wait(self, checks: list[Check], seconds: float) -> list[Status]:
        identities = [(check.key, check.version_id) for check in checks]
        found = wait_for(self._deployment, identities, min(seconds, self._left()))
        return [each for each in found if each.consumer]

    def _left(self) -> float:
        return self._deadline - time.monotonic()


def _made_up() -> bytes:
    body = io.BytesIO()
    with zipfile.ZipFile(body, "w") as archive:
        archive.writestr(f"{SMOKE_MARK}.txt", "A test claim from `claimcheck smoke`. Ignore it.")
    return body.getvalue()


def _read(payload: Path) -> bytes:
    require_readable(payload)
    with rereadable(payload) as file:
        if not (body := file.read()):
            raise UsageError(f"{payload} is empty, and a presigned POST takes at least one byte")
    return body


def _account(found: list[Status]) -> str:
    words = (": ".join(filter(None, [x.consumer, x.state, x.reason, x.detail])) for x in found)
    return "; ".join(dict.fromkeys(words))


def _as_one(points: list[Point]) -> Point:
    """Merges the results of one point that was tested on several keys."""
    shown = [each for each in points if not each.passed] or points
    return replace(shown[0], detail="; ".join(dict.fromkeys(each.detail for each in shown)))


def _untested(probes: Probes, keys: list[str]) -> str:
    lines, of_folders = [], probes.consumers_of_folders
    if names := probes.out_of_reach(keys):
        apart = " outside the folders that are gathered" if of_folders else ""
        lines.append(
            f"Not tested: {', '.join(names)}. The prefix, match, ignore or since lets through no "
            f"new key{apart} that holds {SMOKE_MARK}, and any other key could be a real claim's."
        )
    if of_folders:
        lines.append(
            f"Not tested: {', '.join(of_folders)}. A test claim is never put in a folder, since it "
            "would be loaded as real data. Upload a folder of your own, and run `status` on it."
        )
    return "\n".join(lines)


def _was_rejected(status: Status) -> bool:
    """Whether the handler rejected the claim, either as a whole or in each of its dead parts."""
    reasons = {status.reason}
    if status.reason == Reason.PARTS_FAILED:
        reasons = {each.reason for each in status.blocked_by}
    return status.state == State.DEAD and reasons == {Reason.REJECTED}


def _deferrals(found: list[Status]) -> list[str]:
    """Returns a line for each consumer that deferred. It may yet be woken, so has not failed."""
    deferred = {each.consumer: each for each in found if each.state == State.DEFERRED}
    return [
        f"{name} has deferred a test claim until {each.deferred_until} ({each.reason}): {each.key}"
        for name, each in deferred.items()
    ]


def _post(s3: Client, form: valet.UploadForm, body: bytes) -> int:
    """Posts the form on the client's own connections, to use its proxy and certificates."""
    data, content_type = urllib3.encode_multipart_formdata({**form.fields, "file": ("claim", body)})
    request = AWSRequest("POST", form.url, data=data, headers={"Content-Type": content_type})
    return int(s3._endpoint.http_session.send(request.prepare()).status_code)


def _replay(consumer: DeployedConsumer, check: Check) -> None:
    """Starts a new run, and sends no check."""
    row = consumer.ledger.row(check)
    consumer.ledger.apply(row, Restart(Cause.REPLAY, row))
