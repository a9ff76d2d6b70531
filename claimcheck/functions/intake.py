"""An intake's function: the delivery loop, with storing the message in place of a handler."""

import io
from collections.abc import Mapping
from functools import cached_property
from typing import IO, Any

from claimcheck.messages import NotACheck, RedeemError
from claimcheck.messages.store import redeem
from claimcheck.messages.wire import declared_type, is_test_event
from claimcheck.model.checks import POINTER_MARKS, Check, message_check
from claimcheck.model.errors import Unprocessable
from claimcheck.model.names import listed_type
from claimcheck.model.rows import Reason, Row
from claimcheck.runtime.attempt import Setup, outcome_of
from claimcheck.runtime.claim import storable
from claimcheck.runtime.delivery import Delivery
from claimcheck.runtime.entry import ConsumerFunction
from claimcheck.runtime.outcomes import Ending, Outcome
from claimcheck.s3 import uploads


class IntakeDelivery(Delivery):
    @cached_property
    def _attributes(self) -> Mapping[str, str]:
        given = self._record.get("messageAttributes") or {}
        return {name: each.get("stringValue") or "" for name, each in given.items()}

    def _read_check(self) -> Check:
        return message_check(self._config, self._record["messageId"], self._attributes)

    def _deliver(self, check: Check) -> Outcome:
        def attempt(row: Row) -> Outcome:
            return outcome_of(lambda: self._store(check), self._config, row)

        return self._under_lease(check, {}, self._lease(check, {}), attempt)

    def _store(self, check: Check) -> Outcome:
        body, config = self._record["body"], self._config
        assert config.intake
        if is_test_event(body):  # S3 sends one when a notification is set up
            return Outcome(Ending.SKIPPED)
        with self._payload(body, config.intake["buckets"]) as payload:
            declared = (declared_type(body) or config.intake["type"] or "").strip().lower()
            type = listed_type({declared}, config.known_types) if config.known_types else None
            target = uploads.Target(check.bucket, check.key, type)
            # If absent, since an earlier delivery may have stored it and died before its commit.
            stored = uploads.upload(self._setup.clients.s3, payload, target, if_absent=True)
        return Outcome(
            Ending.DONE, result=storable({"key": stored.key, "version_id": stored.version_id})
        )

    def _payload(self, body: str, buckets: list[str]) -> IO[bytes]:
        try:
            return redeem(self._setup.clients.s3, body, buckets, self._config.max_payload_bytes)
        except RedeemError as error:
            plain = error.plain_text if isinstance(error, NotACheck) else None
            if plain is None or self._attributes.keys() & POINTER_MARKS:
                raise Unprocessable(Reason(error.reason), str(error)) from None
            return io.BytesIO(plain.encode())


class _IntakeFunction(ConsumerFunction):
    def _delivery(self, setup: Setup, record: dict[str, Any], deadline: float) -> Delivery:
        return IntakeDelivery(setup, record, deadline)


handler = _IntakeFunction(lambda claim: None)
