"""Erasing a claim: find its traces, fence its rows, wait out their leases, delete, look again."""

import json
import mimetypes
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from botocore.exceptions import ClientError

from claimcheck.ledger import events
from claimcheck.ledger.content import NOTHING, Content
from claimcheck.ledger.row import Row
from claimcheck.model.checks import CURRENT, NO_VERSION, REDRIVEN
from claimcheck.model.errors import UsageError, aws_code
from claimcheck.model.names import (
    CLAIMS_PREFIX,
    extension_of,
    output_prefix,
    payload_of,
    version_and_name,
    version_prefix,
)
from claimcheck.model.states import State
from claimcheck.model.text import Notify, iso, shell_word
from claimcheck.ops.resend import erase_parts, leaving
from claimcheck.ops.scan import scan
from claimcheck.runtime.order import Sealed
from claimcheck.s3.versions import listing, versions_of
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.names import (
    composed,
    intake_of,
    no_such_claim,
    open_uploads,
    possible_keys,
    similar_keys,
    told_apart,
)
from claimcheck.stage.queues import send_entries
from claimcheck.stage.standings import unlisted

Kind = Literal["payload", "output", "delete_marker", "upload", "row", "erased_row", "letter"]
Stranded = dict[tuple[str, str], dict[str, str]]  # outputs, by consumer and payload's version


@dataclass(frozen=True)
class Trace:
    kind: Kind
    consumer: str | None
    place: str  # a bucket, a table or a queue
    key: str
    version_id: str  # for an unfinished upload, its id


def find_claim(deployment: Deployment, claim: str, notify: Notify) -> tuple[str, list[Trace]]:
    """Returns the claim's key and traces. Any trace counts, since outputs outlive the rest."""
    for key in possible_keys(deployment, claim):
        if found := traces(deployment, key) or _in_an_intakes_dlq(deployment, key, notify):
            if not _is_called(deployment, key, claim):
                raise UsageError(f"no claim is called {claim!r}. To erase {key!r}, name it in full")
            return key, found
    # Look for open tickets too, which no other command can list.
    tickets = _namesakes(deployment, claim, None)
    if len(tickets) > 1:
        raise UsageError(f"{claim!r} could be any of these, so name one: {told_apart([*tickets])}")
    if not tickets:
        raise no_such_claim(deployment, claim, None)
    return tickets.popitem()


def _namesakes(deployment: Deployment, claim: str, but: str | None) -> dict[str, list[Trace]]:
    """Returns the traces of each key, except `but`, that the name means and that is not erased."""
    name = claim.removeprefix(f"s3://{deployment.bucket}/")
    names = [name, deployment.prefix + name] if name == claim else [name]
    names = list(filter(deployment.may_touch, names))
    keys = {key for each in names for key in similar_keys(deployment, each)} - {but or ""}
    found = {key: traces(deployment, key) for key in keys if _is_called(deployment, key, claim)}
    live = {key: [x for x in found[key] if x.kind != "erased_row"] for key in sorted(found)}
    return {key: own for key, own in live.items() if own}


def traces(deployment: Deployment, key: str) -> list[Trace]:
    """Returns every trace of a key except its dead letters."""
    found = [x for x in _stored(deployment, deployment.bucket, key, None) if x.key == key]
    for consumer in deployment.consumers:
        name, config = consumer.name, consumer.config
        for row in consumer.ledger.rows_for_key(key):
            kind: Kind = "erased_row" if _is_erased(row) else "row"
            found.append(Trace(kind, name, config.table, *row.identity))
        if config.output_bucket:
            found += _stored(deployment, config.output_bucket, output_prefix(key), name)
    return found


def _is_erased(row: Row) -> bool:
    """Whether a row shows its claim as erased. A mirror's does until it runs on a later upload."""
    if row.erasure:
        has_run_since = row.content != NOTHING and row.state != State.DISCARDED
        return row.erasure.pending or not (has_run_since or row.result is not None)
    return row.state == State.ERASED


def payload_version(key: str, trace: Trace) -> str | None:
    """The version of the claim that a trace belongs to. A marker or an upload may have none."""
    if trace.kind in ("payload", "row", "erased_row", "letter"):
        return trace.version_id
    return payload_of(version_and_name(key, trace.key)[0]) if trace.consumer else None


def _in_an_intakes_dlq(deployment: Deployment, key: str, notify: Notify) -> list[Trace]:
    """Returns the trace of a key's letter in its intake's DLQ.

    A message that the redrive policy moved may have no row, and its letter holds the data.
    """
    if intake := intake_of(deployment, key):
        config = intake.config
        with scan(deployment.client("sqs"), config, notify, hold=False) as scanned:
            if any(each.identity == (key, NO_VERSION) for each in scanned.seen.values()):
                return [Trace("letter", config.name, config.dlq_url, key, NO_VERSION)]
    return []


def _stored(
    deployment: Deployment, bucket: str, prefix: str, consumer: str | None
) -> Iterator[Trace]:
    s3 = deployment.client("s3")
    # Uploads come first: an operator may not list them, so is refused before anything changes.
    for key, upload_id in open_uploads(s3, bucket, prefix):
        yield Trace("upload", consumer, bucket, key, upload_id)
    for page in listing(s3, bucket, prefix):
        for each in page.get("Versions", []):
            kind: Kind = "output" if consumer else "payload"
            yield Trace(kind, consumer, bucket, each["Key"], each["VersionId"])
        for each in page.get("DeleteMarkers", []):
            yield Trace("delete_marker", consumer, bucket, each["Key"], each["VersionId"])
        # Later pages hold only longer keys that start with this key.
        if not consumer and page.get("NextKeyMarker") != prefix:
            return


def _is_called(deployment: Deployment, key: str, claim: str) -> bool:
    """Whether `claim` names the key closely enough to erase it.

    This is stricter than other commands, which take a local path, or `a.zip` for `a.zip.bak`.
    """
    names = [claim.removeprefix(f"s3://{deployment.bucket}/"), CLAIMS_PREFIX + claim]
    # The end of `john.smith` is no extension, so `john` must not erase it.
    if not extension_of(claim) and any(mimetypes.MimeTypes().guess_type(key.lower())):
        names.append(CLAIMS_PREFIX + claim + extension_of(key))
    return composed(key) in map(composed, names)


_MAX_BULK = 1000


class Erasure:
    """The erasure of the versions of a claim that exist now. Any later upload is a new claim."""

    def __init__(
        self,
        deployment: Deployment,
        claim: str,
        notify: Notify,
        *,
        only_leftovers: bool = False,
        outputs_gone: bool = False,
    ) -> None:
        self._claim, self._outputs_gone = claim, outputs_gone
        self._deployment, self._notify = deployment, notify
        self._s3, self._sqs = deployment.client("s3"), deployment.client("sqs")
        self.key, self.found = find_claim(deployment, claim, notify)
        self._only_leftovers = only_leftovers
        if only_leftovers:
            erased = {each.version_id for each in self.found if each.kind == "erased_row"}
            erased = (erased - {CURRENT}) | self._erased_from_mirrors()
            if not erased:
                raise UsageError(f"no ledger shows {self.key!r} as erased, so it has no leftovers")
            self.found = [x for x in self.found if payload_version(self.key, x) in erased]
        self._versions = self._versions_in(self.found)
        self._consumers = [
            each
            for each in deployment.consumers
            if each.config.covers(self.key) or any(x.consumer == each.name for x in self.found)
            # A mirror may hold a later upload by now.
            if not (only_leftovers and each.config.follows_content)
        ]
        self._erased: dict[tuple[str, str], Row] = {}  # by consumer and version
        self.deleted: list[Trace] = []
        self.left: dict[Trace, str] = {}  # what could not be erased, and why

    def _erased_from_mirrors(self) -> set[str]:
        """The versions, and the folders of outputs, that a mirror's row shows as erased."""
        deployment, erased = self._deployment, set[str]()
        for consumer in (each for each in deployment.consumers if each.config.follows_content):
            row = consumer.ledger.row(Row(self.key, CURRENT))
            if not row.erasure:
                continue
            listed = versions_of(self._s3, deployment.bucket, self.key)
            contents = (Content.of(each.check) for each in listed)
            erased |= {each.version_id for each in contents if row.erasure.covers(each)}
            outputs = (x for x in self.found if (x.kind, x.consumer) == ("output", consumer.name))
            erased |= self._versions_in(list(outputs)) - {row.generation}
        return erased

    @property
    def mirrors_to_hear(self) -> list[str]:
        """The mirrors whose handlers have yet to remove the key from their stores."""
        mirrors = [each for each in self._consumers if each.config.versions == "mirror"]
        if not self._erased:  # the erasure has not been run
            return [each.name for each in mirrors]
        return [x.name for x in mirrors if x.ledger.row(Row(self.key, CURRENT)).is_being_erased]

    def plan(self) -> list[Trace]:
        stored = [each for each in self.found if each.kind not in ("erased_row", "letter")]
        self._note_stranded()
        self._note_namesakes()
        return stored + self._letters(delete=False)

    def run(self) -> None:
        """Erases the claim, and records what went in `deleted` and what stayed in `left`.

        The payload goes last, so that the claim's id still finds it after an interruption.
        """
        stranded = self._note_stranded()
        self._wait(self._fence(stranded))
        # An intake may have stored the message meanwhile.
        if intake_of(self._deployment, self.key) and not self._only_leftovers:
            self._versions |= self._versions_in(traces(self._deployment, self.key))
            self._wait(self._fence(stranded))
        self.deleted += self._letters(delete=True)
        now = traces(self._deployment, self.key)
        ours = [each for each in now if self._is_ours(each)]
        for each in (each for each in ours if each.kind == "upload"):
            self._abort(each)
        self._delete([each for each in ours if each.kind == "output"])
        self._delete([each for each in reversed(ours) if each.kind == "payload"])
        # The markers stay if a version could not be deleted, or it might become current again.
        if all(x.kind == "output" for x in self.left):
            self._delete([each for each in ours if each.kind == "delete_marker"])
        self._leave()
        for each in traces(self._deployment, self.key):
            # A mirror's row may have gone on to a later upload, whose payload is reported.
            if each.kind == "erased_row" or (each.kind, each.version_id) == ("row", CURRENT):
                continue
            if self._is_ours(each) or not self._only_leftovers:
                late = "it was still there afterwards"
                new = "it came after this erasure began, so it belongs to a new claim"
                self.left.setdefault(each, late if self._is_ours(each) else new)
        self._note_namesakes()
        self.deleted = [each for each in dict.fromkeys(self.deleted) if each not in self.left]

    def _leave(self) -> None:
        """Passes the turn on from each erased row, and sends each mirror a check.

        A later upload may be queued behind these versions, or have run before one of them.
        """
        for (name, _), row in self._erased.items():
            check, consumer = (
                unlisted(self._deployment, row.identity),
                self._deployment.consumer(name),
            )
            if consumer.config.follows_content:  # the mirror's handler does the rest
                # Mark the check as redriven, because the mirror's deletion may have died already,
                # and that letter was deleted with the others.
                mark = {REDRIVEN: {"DataType": "String", "StringValue": "true"}}
                entry = {"MessageBody": check.to_body(), "MessageAttributes": mark}
                send_entries(self._sqs, consumer, [entry])
                continue
            with suppress(Sealed):  # that upload is being deleted, and so cannot run again
                leaving(self._deployment, consumer, check).leave(row)

    def _note_stranded(self) -> Stranded:
        """Reports as left, and returns, the outputs that rows list in a bucket no longer in use."""
        why = (
            "it is in a retained bucket that {} no longer uses. Delete every version under {} "
            "there, then erase with --outputs-gone"
        )
        stranded = Stranded()
        for consumer in (x for x in self._consumers if not (self._outputs_gone or x.config.intake)):
            name, bucket = consumer.name, consumer.config.output_bucket
            for row in consumer.ledger.rows_for_key(self.key):
                if (
                    row.version_id not in self._versions
                    or not row.all_outputs
                    or row.is_being_erased
                ):
                    continue
                # Each run of a mirror has a folder of its own.
                prefix = output_prefix(self.key) if row.content else version_prefix(*row.identity)
                stored = _stored(self._deployment, bucket, prefix, name) if bucket else ()
                ids = {each.version_id for each in stored}
                for output, version_id in row.all_outputs:
                    # An output that the row could not list has no id, so any stored output counts
                    # for it.
                    if not (version_id in ids if version_id else ids):
                        stranded.setdefault((name, row.version_id), {})[output] = version_id
                        trace = Trace("output", name, "", prefix + output, version_id)
                        self.left[trace] = why.format(name, output_prefix(self.key))
        return stranded

    def _note_namesakes(self) -> None:
        """Reports other keys with the same name as left.

        They may be someone else's claims, so each is erased only when it is named in full.
        """
        if self._only_leftovers:
            return
        uri = f"s3://{self._deployment.bucket}/"
        for key, own in _namesakes(self._deployment, self._claim, self.key).items():
            both = told_apart([uri + key, uri + self.key])
            why = f"another claim has that name too. Erase each by its URI: {both}"
            self.left |= dict.fromkeys(own, why)

    def _versions_in(self, found: list[Trace]) -> set[str]:
        return set(filter(None, (payload_version(self.key, each) for each in found)))

    def _is_ours(self, trace: Trace) -> bool:
        version = payload_version(self.key, trace)
        return version in self._versions if version else trace in self.found

    def _fence(self, stranded: Stranded) -> float:
        """Marks the rows as erased, and returns the time until which a handler may still run.

        An absent row is created too, since its check may still be on its way. Upstreams go first,
        or an erased step could run again on a result that was still there.
        """
        until, everything, contents = 0.0, frozenset(self._versions), self._contents()
        for consumer in sorted(self._consumers, key=lambda each: len(each.config.ancestors)):
            own = [each for each in self.found if each.consumer == consumer.name]
            found = consumer.ledger.rows([(self.key, each) for each in self._rows_of(consumer)])
            for (_, version_id), row in found.items():
                unreached = stranded.get((consumer.name, version_id))
                outputs = json.dumps(unreached) if unreached else None
                # A mirror's runs so far wrote under this name, and none will again.
                self._versions |= (
                    {row.generation, CURRENT} if consumer.config.follows_content else set()
                )
                erasing = events.Erase(int(time.time()), outputs, everything, contents)
                row = consumer.ledger.apply(row, erasing).row
                self._erased[consumer.name, version_id] = row
                until = max(until, row.handler_until)
                if not row.is_being_erased:
                    self.deleted += [
                        x for x in own if (x.kind, x.version_id) == ("row", version_id)
                    ]
            # Parts are erased after the files' rows, so that no part can start once they have been
            # read.
            until = max(until, self._erase_parts(consumer))
        return until

    def _rows_of(self, consumer: DeployedConsumer) -> list[str]:
        """Returns the version ids of the consumer's rows to erase.

        An intake has one row for the message, and a mirror has one row for the key.
        """
        if consumer.config.intake or consumer.config.follows_content:
            return [NO_VERSION if consumer.config.intake else CURRENT]
        return sorted(x for x in self._versions if x != NO_VERSION and not x.startswith(CURRENT))

    def _contents(self) -> tuple[Content, ...]:
        """Returns the contents of the versions that are being erased. Only a mirror needs them."""
        if not any(each.config.follows_content for each in self._consumers):
            return ()
        listed = versions_of(self._s3, self._deployment.bucket, self.key)
        return tuple(Content.of(x.check) for x in listed if x.check.version_id in self._versions)

    def _wait(self, until: float) -> None:
        if (seconds := until - time.time()) > 0:
            self._notify(f"Waiting {seconds:.0f} s for the lease of a running handler to end.")
            time.sleep(seconds)
            # A file's row that had its lease may have written a page of its plan meanwhile.
            for consumer in self._consumers:
                self._erase_parts(consumer)

    def _erase_parts(self, consumer: DeployedConsumer) -> float:
        """Returns until when a part may be running. A mirror's handler has yet to remove each."""
        if not consumer.config.each_output_of:
            return 0
        versions = self._rows_of(consumer)
        return erase_parts(
            consumer, self.key, versions, spare_parts=consumer.config.follows_content
        )

    def _letters(self, *, delete: bool) -> list[Trace]:
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(lambda each: self._letters_of(each, delete), self._consumers)
            return [trace for own in found for trace in own]

    def _letters_of(self, consumer: DeployedConsumer, delete: bool) -> list[Trace]:
        def trace(version_id: str) -> Trace:
            return Trace("letter", consumer.name, consumer.config.dlq_url, self.key, version_id)

        with scan(self._sqs, consumer.config, self._notify, hold=delete) as scanned:
            ours = {
                letter: trace(letter.check.version_id)
                for letter in scanned.seen.values()
                if letter.check
                and letter.check.key == self.key
                and letter.check.version_id in self._versions
            }
            if not scanned.complete:
                self.left[trace("")] = "another reader hid some of this DLQ's letters"
            for letter in scanned.delete(list(ours)) if delete else []:
                self.left[ours[letter]] = "SQS refused to delete it"
        return list(ours.values())

    def _abort(self, upload: Trace) -> None:
        try:
            self._s3.abort_multipart_upload(
                Bucket=upload.place, Key=upload.key, UploadId=upload.version_id
            )
        except ClientError as error:
            if aws_code(error) != "NoSuchUpload":
                raise
        else:
            self.deleted.append(upload)

    def _delete(self, stored: Sequence[Trace]) -> None:
        # A bulk delete names its keys in XML, which cannot hold a control character.
        for each in (each for each in stored if not each.key.isprintable()):
            self._s3.delete_object(Bucket=each.place, Key=each.key, VersionId=each.version_id)
            self.deleted.append(each)
        printable = (each for each in stored if each.key.isprintable())
        for bucket, group in groupby(printable, lambda each: each.place):
            own = list(group)
            for batch in (
                own[start : start + _MAX_BULK] for start in range(0, len(own), _MAX_BULK)
            ):
                entries = [{"Key": each.key, "VersionId": each.version_id} for each in batch]
                reply = self._s3.delete_objects(Bucket=bucket, Delete={"Objects": entries})
                # An entry can fail under HTTP 200.
                failed = {
                    (x["Key"], x.get("VersionId")): x["Code"] for x in reply.get("Errors", [])
                }
                for each in batch:
                    if code := failed.get((each.key, each.version_id)):
                        self.left[each] = f"S3 answered {code}"
                    else:
                        self.deleted.append(each)


_RECOVERY_DAYS = 35
_LONGEST_QUEUED_DAYS = 14


@dataclass(frozen=True)
class Remainder:
    kind: str
    detail: str
    until: str | None  # None if it does not go by itself, or if nobody here can know


def out_of_reach(deployment: Deployment, key: str) -> Iterator[Remainder]:
    def after(days: int | None) -> str | None:
        return iso(time.time() + days * 86_400) if days else None

    operations, configs = deployment.operations, list(deployment.configs.values())
    yield Remainder(
        "erased_row",
        "The ledgers keep the key and its version ids, to absorb late checks.",
        after(configs[0].ledger_ttl_days if configs else None),
    )
    if operations.point_in_time_recovery:
        detail = "The ledgers' point-in-time recovery holds the results."
        yield Remainder("backup", detail, after(_RECOVERY_DAYS))
    yield Remainder(
        "log",
        "Function logs and access logs name the key, and hold whatever a handler printed.",
        after(operations.log_retention_days),
    )
    yield from _in_folders(deployment, key)
    if intake := intake_of(deployment, key):
        detail = f"The sender's own copy, if {intake.name} read one from the sender's bucket."
        yield Remainder("intake_source", detail, None)
        # SQS cannot delete one message without spending a receive of every other.
        detail = (
            f"The message, if it is still in {intake.name}'s queue. Its next delivery drops it."
        )
        yield Remainder("intake_queue", detail, after(_LONGEST_QUEUED_DAYS))
    detail = (
        "The retained ledger, outputs and messages of any consumer that was removed or renamed, "
        "and the retained bucket of one that gave up its outputs."
    )
    yield Remainder("removed_consumer", detail, None)
    detail = "Whatever handlers, or subscribers to their events, stored elsewhere."
    yield Remainder("elsewhere", detail, None)


def _in_folders(deployment: Deployment, key: str) -> Iterator[Remainder]:
    """Yields what remains of the claim in folders.

    A folder's result was made from all its files, so erasing one of them leaves it.
    """
    consumers = [(each, each.config.folder_of(key)) for each in deployment.consumers]
    if any(folder == key for _, folder in consumers):
        yield Remainder("members", "The files in that folder. Erase each by its own key.", None)
    for consumer, folder in consumers:
        if folder and folder != key and consumer.ledger.row(Row(folder, CURRENT)).exists:
            erase = deployment.command(f"erase {shell_word(f's3://{deployment.bucket}/{folder}')}")
            detail = (
                f"The result and outputs of {consumer.name} for {folder}. To erase those: {erase}"
            )
            yield Remainder("folder", detail, None)
