"""An intake's function: the delivery loop, with storing the message in place of a handler."""

import io
from dataclasses import replace
from functools import cached_property, partial
from typing import IO, Any

from claimcheck.ledger.row import Row
from claimcheck.messages import NotACheck, RedeemError
from claimcheck.messages.store import redeem
from claimcheck.messages.wire import declared_type, is_extended, is_test_event, message_of
from claimcheck.model.checks import (
    POINTER_MARKS,
    Check,
    message_check,
    record_attributes,
    senders_attributes,
)
from claimcheck.model.config import MAX_BUSY_WAIT_SECONDS
from claimcheck.model.errors import Unprocessable
from claimcheck.model.labels import MAX_METADATA_BYTES, MESSAGE_METADATA, Attributes, Message
from claimcheck.model.names import listed_type
from claimcheck.model.states import Reason
from claimcheck.model.throttling import is_throttling
from claimcheck.runtime.attempt import Setup, outcome_of
from claimcheck.runtime.delivery import Delivery
from claimcheck.runtime.entry import ConsumerFunction
from claimcheck.runtime.intakes import receipt
from claimcheck.runtime.outcomes import Ending, Outcome, after_throttling
from claimcheck.runtime.results import storable
from claimcheck.s3 import uploads


class IntakeDelivery(Delivery):
    @cached_property
    def _attributes(self) -> Attributes:
        return record_attributes(self._record)

    def _read_check(self) -> Check:
        return message_check(self._config, self._record["messageId"], self._attributes)

    @property
    def _is_sent_back(self) -> bool:
        """Always true, since a letter that AWS moved is redriven with no mark to show it."""
        return True

    def _deliver(self, check: Check) -> Outcome:
        if isinstance(leased := self._get_the_lease(self._look(check)), Outcome):
            return leased
        store = partial(self._store_unless_throttled, check, leased.row)
        return self._run(leased, partial(outcome_of, store, self._config, leased.row))

    def _relay(self, row: Row, until: float, outcome: Outcome, *, after_hop: int) -> Outcome:
        """Waits by hiding the message.

        A fresh message would have another id, and so another key.
        """
        seconds = min(max(1, until - self._clock()), MAX_BUSY_WAIT_SECONDS)
        return replace(outcome, retry_after=seconds)

    def _store_unless_throttled(self, check: Check, row: Row) -> Outcome:
        try:
            return self._store(check)
        except Exception as error:
            if not is_throttling(error):
                raise
            return after_throttling(self._config, row, error)

    def _store(self, check: Check) -> Outcome:
        body, config = self._record["body"], self._config
        assert config.intake
        if is_test_event(body):  # S3 sends one when a notification is set up
            return Outcome(Ending.SKIPPED)
        with self._payload(body, config.intake["buckets"]) as payload:
            message = message_of(body, senders_attributes(self._attributes))
            type = self._type(body, message, config.intake["type"])
            target = uploads.Target(check.bucket, check.key, type, packed_message=_packed(message))
            # Measured here, or the upload would make a second copy in /tmp.
            measured = uploads.measure(payload)
            # Upload only if absent, since an earlier delivery may have stored it and died before
            # its commit.
            stored = uploads.upload(self._setup.clients.s3, measured, target, if_absent=True)
        result = receipt(stored.key, stored.version_id, target.packed_message)
        return Outcome(Ending.DONE, result=storable(result))

    def _type(self, body: str, message: Message, default: str | None) -> str | None:
        known, declared = self._config.known_types, declared_type(body)
        if is_extended(body) and isinstance(sent := message.attributes.get("type"), str):
            # Other senders have their own uses for an attribute of that name.
            declared = sent if sent.strip().lower() in known or not default else None
        return listed_type({(declared or default or "").strip().lower()}, known) if known else None

    def _payload(self, body: str, buckets: list[str]) -> IO[bytes]:
        try:
            return redeem(self._setup.clients.s3, body, buckets, self._config.max_payload_bytes)
        except RedeemError as error:
            plain = error.plain_text if isinstance(error, NotACheck) else None
            if plain is None or self._attributes.keys() & POINTER_MARKS:
                raise Unprocessable(Reason(error.reason), str(error)) from None
            return io.BytesIO(plain.encode())


def _packed(message: Message) -> str:
    packed, room = message.pack(), MAX_METADATA_BYTES - len(MESSAGE_METADATA)
    if len(packed) > room:
        raise Unprocessable(
            Reason.TOO_LARGE,
            f"its attributes and fields take {len(packed):,} bytes when compressed, "
            f"and S3's metadata has room for {room:,}",
        )
    return packed


class _IntakeFunction(ConsumerFunction):
    def _delivery(self, setup: Setup, record: dict[str, Any], deadline: float) -> Delivery:
        return IntakeDelivery(setup, record, deadline)


handler = _IntakeFunction(lambda claim: None)
