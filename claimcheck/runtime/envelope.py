"""The SQS message that a check came in: what its attributes say, and how to send it on."""

import math
from collections.abc import Mapping
from typing import Any

from claimcheck.model.checks import (
    CHECK_ATTRIBUTES,
    HOP,
    LETTER_MARKS,
    LOST_LEASES,
    REDRIVEN,
    REMINDER,
    Check,
    carried_attributes,
    hop_attributes,
    record_attributes,
)
from claimcheck.model.config import Client, ConsumerConfig
from claimcheck.model.letters import letter_attributes
from claimcheck.runtime.outcomes import backoff

_MAX_DELAY_SECONDS = 900  # SQS's
# A fresh check starts its count of receives again, so an outage that never ends must run out.
_MAX_LOST_LEASES = 20


class Envelope:
    """`record` is in the form that Lambda gives."""

    def __init__(self, sqs: Client, config: ConsumerConfig, record: Mapping[str, Any]) -> None:
        self._sqs, self._config, self._record = sqs, config, record
        attributes = record.get("messageAttributes") or {}
        marks = {
            x: attributes[x].get("stringValue", "") for x in CHECK_ATTRIBUTES if x in attributes
        }
        self.receives = int(record["attributes"]["ApproximateReceiveCount"])
        self.seems_first = self.receives == 1 and not marks  # of its version's deliveries
        self.is_of_a_wait = HOP in marks
        self.hop = int(marks[HOP]) if marks.get(HOP, "").isdecimal() else 0
        self.reminder = int(marks[REMINDER]) if marks.get(REMINDER, "").isdecimal() else 0
        self.was_chosen = REDRIVEN in marks  # by `dlq redrive`
        self.was_a_letter = self.was_chosen or not LETTER_MARKS.isdisjoint(marks)
        self.lost_leases: list[str] = marks.get(LOST_LEASES, "").split()

    def hide(self, seconds: float) -> None:
        """A retry keeps its message, so that the redrive policy goes on counting."""
        self._sqs.change_message_visibility(
            QueueUrl=self._config.queue_url,
            ReceiptHandle=self._record["receiptHandle"],
            VisibilityTimeout=math.ceil(seconds),
        )

    def relay(self, hop: int, seconds: float) -> int:
        """Sends the next check of a wait. Returns the delay that SQS was given."""
        return self._send_again(hop_attributes(hop), seconds)

    def remind(self, number: int, seconds: float) -> int:
        """Sends a reminder. Returns the delay that SQS was given."""
        attributes = {REMINDER: {"DataType": "Number", "StringValue": str(number)}}
        return self._send_again(attributes, seconds)

    def report_lost_lease(self, token: str) -> bool:
        """With the ledger out of reach, only the queue can tell the next delivery that this lease
        was no crash. Returns whether a fresh check says so, so that this may be acknowledged."""
        tokens = [*self.lost_leases, token]
        # An intake's message is its payload, and may leave no room for another attribute.
        if self._config.intake or len(tokens) > _MAX_LOST_LEASES:
            return False
        attributes = {LOST_LEASES: {"DataType": "String", "StringValue": " ".join(tokens)}}
        self._send_again(attributes, backoff(self._config, len(tokens)))
        return True

    def dead_letter(self, check: Check | None, reason: str, detail: str) -> None:
        config, record = self._config, self._record
        attributes = letter_attributes(config, check, reason, detail, record["eventSourceARN"])
        attributes |= carried_attributes(config, check, record_attributes(record))
        self._sqs.send_message(
            QueueUrl=config.dlq_url, MessageBody=record["body"], MessageAttributes=attributes
        )

    def _send_again(self, attributes: Mapping[str, Any], seconds: float) -> int:
        delay = min(_MAX_DELAY_SECONDS, max(0, math.ceil(seconds)))
        self._sqs.send_message(
            QueueUrl=self._config.queue_url,
            MessageBody=self._record["body"],
            MessageAttributes=attributes,
            DelaySeconds=delay,
        )
        return delay
