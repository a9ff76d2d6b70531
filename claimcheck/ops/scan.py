"""Reading a whole DLQ. One receive returns only some letters, so each is hidden until the end."""

import random
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from claimcheck.model.checks import FIRST_SENT, Check, Identity, message_check
from claimcheck.model.config import Client, ConsumerConfig
from claimcheck.model.errors import Unprocessable
from claimcheck.model.labels import Attributes
from claimcheck.model.states import Reason
from claimcheck.model.text import Notify
from claimcheck.stage.queues import BATCH, depth, in_batches

MIN_HOLD_SECONDS = 30
_LETTERS_PER_SECOND = 50  # well under the pace of renewing their holds
_CLOCK_SKEW_SECONDS = 5
_QUIET_POLLS = 2
_GLANCE_RECEIVES = 3


@dataclass(frozen=True)
class Letter:
    message_id: str
    receipt: str
    body: str
    sent_at: float  # when it was first sent, even if the sweep has renewed it
    enqueued_at: float  # SQS counts its retention from this time
    check: Check | None
    reason: str
    detail: str
    attributes: Attributes = field(compare=False)

    @property
    def identity(self) -> Identity | None:
        return self.check.identity if self.check else None


def read_letter(message: dict[str, Any], config: ConsumerConfig) -> Letter:
    system = message["Attributes"]
    given = message.get("MessageAttributes", {})
    said = {name: value.get("StringValue", "") for name, value in given.items()}
    check = None
    if config.intake:
        check = message_check(config, message["MessageId"], said)
    else:
        with suppress(Unprocessable):
            check = Check.read(message["Body"], config).of_its_file
    reason: str
    # A letter redriven in the console keeps its old attributes, so SQS's own mark comes first.
    if "DeadLetterQueueSourceArn" in system or not said.keys() & {"reason", "ERROR_CODE"}:
        reason = Reason.RECEIVES_EXHAUSTED
        detail = "the queue's redrive policy moved it: no delivery ever acknowledged it"
    elif "reason" in said:
        reason, detail = said["reason"], said.get("detail", "")
    else:
        reason = Reason.UNDELIVERABLE
        cause = f"{said['ERROR_CODE']}: {said.get('ERROR_MESSAGE', '')}"
        detail = f"EventBridge could not reach the queue. {cause}"
    sent_at = enqueued_at = int(system["SentTimestamp"]) / 1000
    if "DeadLetterQueueSourceArn" not in system:
        with suppress(KeyError, ValueError):
            sent_at = datetime.fromisoformat(said[FIRST_SENT]).timestamp()
    return Letter(
        message["MessageId"],
        message["ReceiptHandle"],
        message["Body"],
        sent_at,
        enqueued_at,
        check,
        reason,
        detail,
        {name: text or given[name].get("BinaryValue", "") for name, text in said.items()},
    )


class Scan:
    """One reading of a DLQ, which hides the letters that it holds from other readers."""

    def __init__(self, sqs: Client, config: ConsumerConfig, notify: Notify) -> None:
        self.letters: dict[str, Letter] = {}  # the letters that it holds, by message id
        self.seen: dict[str, Letter] = {}
        self.complete = True  # False if some letters stayed hidden, or would not be deleted
        self._sqs = sqs
        self._config = config
        self._notify = notify
        self._hold = MIN_HOLD_SECONDS
        self._held_at = time.monotonic()

    def renew(self) -> None:
        """Extends the holds when half their time has passed. Call this often.

        A letter whose hold ran out would be received again, in place of a new letter.
        """
        if time.monotonic() - self._held_at > self._hold / 2:
            self._held_at = time.monotonic()
            self._hide(self.letters.values(), self._hold)

    def delete(self, letters: Sequence[Letter]) -> list[Letter]:
        """Deletes the letters, and returns those that SQS would not delete."""
        entries = [{"ReceiptHandle": letter.receipt} for letter in letters]
        if failed := in_batches(self._sqs.delete_message_batch, self._config.dlq_url, entries):
            code = next(iter(failed.values()))
            self._notify(f"{len(failed)} letters could not be deleted ({code}) and remain")
        for letter in letters:
            del self.letters[letter.message_id]
        return [letters[index] for index in failed]

    def close(self) -> None:
        self.keep_only([])

    def keep_only(self, letters: Sequence[Letter]) -> None:
        """Makes every other letter visible again."""
        kept = {letter.message_id: letter for letter in letters}
        self._hide((x for x in self.letters.values() if x.message_id not in kept), 0)
        self.letters = kept

    def collect(self, *, hold: bool) -> None:
        """Receives every letter in the DLQ, and waits for those that another reader hides.

        Only empty polls end the reading. SQS's counts lag, so they serve only to show that some
        letters are hidden.
        """
        expected = self._count()
        self._hold = MIN_HOLD_SECONDS + expected // _LETTERS_PER_SECOND
        # Later arrivals are kept too, but do not prolong the scan, or a steady flow would.
        cutoff = time.time() + _CLOCK_SKEW_SECONDS
        last_news, told, most = time.monotonic(), False, 0
        while True:
            started = time.monotonic()
            self._receive_all(cutoff)
            if hold:  # a letter that was released may have been deleted since
                self.seen = dict(self.letters)
            if (hidden := min(expected, self._count()) - len(self.seen)) <= 0:
                return
            if len(self.seen) > most:
                last_news, most = time.monotonic(), len(self.seen)
            elif time.monotonic() - last_news > self._hold + MIN_HOLD_SECONDS:
                self.complete = False
                self._notify(f"About {hidden} letters of {self._config.name} stayed hidden.")
                return
            if not told:
                told = True
                self._notify(
                    f"Waiting for about {hidden} letters of {self._config.name} that are hidden "
                    "by another reader, such as the console or an interrupted command."
                )
            # Release our letters, since the other reader may be waiting for them. Whichever reader
            # comes back first then gets them all.
            took = time.monotonic() - started
            self.keep_only([])
            time.sleep(random.uniform(0.2, 2 + (2 * took if hold else 0)))

    def batches(self, seconds: float) -> Iterator[list[Letter]]:
        """Yields each letter once, in batches, for at most `seconds`. No body is kept in memory."""
        expected, stop_at, quiet = self._count(), time.monotonic() + seconds, 0
        self._hold = int(seconds) + MIN_HOLD_SECONDS
        while expected and quiet < _QUIET_POLLS and time.monotonic() < stop_at:
            batch = self._receive()
            yield batch
            quiet = 0 if batch else quiet + 1
            for letter in batch:
                self.seen[letter.message_id] = slim = replace(letter, body="", attributes={})
                if letter.message_id in self.letters:
                    self.letters[letter.message_id] = slim
        self.complete = min(expected, self._count()) <= len(self.letters)

    def glance(self, wanted: Collection[Identity]) -> None:
        """Holds those versions' letters if they are among the first few, and hides no more."""
        for _ in range(_GLANCE_RECEIVES):
            found = {letter.identity for letter in self.letters.values()}
            if found.issuperset(wanted) or not self._receive():
                break
        self.keep_only([letter for letter in self.letters.values() if letter.identity in wanted])

    def _receive_all(self, cutoff: float) -> None:
        quiet = 0
        while quiet < _QUIET_POLLS:
            self.renew()
            quiet = 0 if any(x.enqueued_at <= cutoff for x in self._receive()) else quiet + 1

    def _count(self) -> int:
        # A letter that is just being hidden or shown can be missing from one reading.
        return max(depth(self._sqs, self._config.dlq_url).total for _ in range(3))

    def _hide(self, letters: Iterable[Letter], seconds: int) -> None:
        entries = [{"ReceiptHandle": x.receipt, "VisibilityTimeout": seconds} for x in letters]
        # A letter that fails here becomes visible when its present hold ends, which loses nothing.
        in_batches(self._sqs.change_message_visibility_batch, self._config.dlq_url, entries)

    def _receive(self) -> list[Letter]:
        """Returns the letters that were not already held."""
        response = self._sqs.receive_message(
            QueueUrl=self._config.dlq_url,
            MaxNumberOfMessages=BATCH,
            VisibilityTimeout=self._hold,
            WaitTimeSeconds=1,  # a long poll asks every server, a short one only some
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["All"],
        )
        received = [read_letter(x, self._config) for x in response.get("Messages", [])]
        new = [letter for letter in received if letter.message_id not in self.letters]
        for letter in received:
            self.letters[letter.message_id] = self.seen[letter.message_id] = letter
        return new


@contextmanager
def scan(
    sqs: Client, config: ConsumerConfig, notify: Notify, *, hold: bool = True
) -> Iterator[Scan]:
    """Reads every letter in the DLQ. Those that are not deleted are visible again afterwards.

    Letters may be deleted only with `hold`. Without it, the scan takes turns with other readers.
    """
    with closing(Scan(sqs, config, notify)) as scanned:
        scanned.collect(hold=hold)
        yield scanned
