"""Telling a message that an intake stored from metadata that an uploader wrote to look like one.

An uploader may write any metadata under any key, and an existing bucket's policy is not ours to
change. But only an intake writes its ledger, whose row for a message names the version it stored.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, Self

import botocore.session

from claimcheck.ledger.row import Row
from claimcheck.ledger.table import Ledger
from claimcheck.model.checks import NO_VERSION, NULL_VERSION, Check
from claimcheck.model.config import INTAKES_VARIABLE, Client, ConsumerConfig, parameter_path
from claimcheck.model.errors import ClaimCheckError
from claimcheck.model.names import intake_prefix
from claimcheck.model.states import FINAL, State
from claimcheck.s3.clients import Clients, fitted_config
from claimcheck.s3.versions import versions_of

_DIGEST = "message_sha256"
# An intake stores, then commits. S3's event can outrun that commit, but seldom by much.
_PAUSES = (0.1, 0.3, 0.6)


def receipt(key: str, version_id: str | None, packed_message: str) -> dict[str, Any]:
    """An intake's result. Where no id tells its object from another, the message's digest does."""
    found = {"key": key, "version_id": version_id}
    if version_id in (None, NULL_VERSION):
        found[_DIGEST] = _digest(packed_message)
    return found


class Intakes:
    """A stage's intakes, as the witnesses of what they stored."""

    def __init__(
        self, s3: Client, names: Collection[str], ledger_of: Callable[[str], Ledger]
    ) -> None:
        self._s3, self._names, self._ledger_of = s3, names, ledger_of

    @classmethod
    def on_aws(cls, config: ConsumerConfig, clients: Clients) -> Self:
        """Asks AWS nothing until a handler wants a message."""

        @cache
        def ledger_of(name: str) -> Ledger:
            quick = fitted_config(config.timeout_seconds, longest_read=5)
            ssm = botocore.session.get_session().create_client("ssm", config=quick)
            path = f"{parameter_path(config.app, config.stage)}/consumers/{name}"
            table = json.loads(ssm.get_parameter(Name=path)["Parameter"]["Value"])["table"]
            return Ledger(clients.dynamodb, replace(config, name=name, table=table))

        return cls(clients.s3, os.environ.get(INTAKES_VARIABLE, "").split(), ledger_of)

    def stored(
        self, check: Check, packed_message: str, sleep: Callable[[float], None] = time.sleep
    ) -> bool:
        """Whether an intake stored this version. It raises while that cannot be known."""
        name = next((x for x in self._names if check.key.startswith(intake_prefix(x))), None)
        if name is None:
            return False
        ledger, message = self._ledger_of(name), Row(check.key, NO_VERSION)
        row = ledger.row(message)
        for seconds in _PAUSES:
            if _may_yet_commit(row):
                sleep(seconds)
                row = ledger.row(message)
        if _may_yet_commit(row):
            raise ClaimCheckError(
                f"claim.message is not known until the intake {name} is done with the message"
            )
        return row.state == State.DONE and self._is_named(row.result, check, packed_message)

    def _is_named(self, result: Mapping[str, Any], check: Check, packed_message: str) -> bool:
        if _DIGEST in result and result[_DIGEST] != _digest(packed_message):
            return False
        if result["version_id"] is not None:
            return bool(result["version_id"] == check.version_id)
        # The intake found the key taken, by an earlier delivery that died before its commit.
        oldest = versions_of(self._s3, check.bucket, check.key)[-1:]
        return [each.check.version_id for each in oldest] == [check.version_id]


def _may_yet_commit(row: Row) -> bool:
    """An intake takes its lease before it stores, so with no row it has stored nothing."""
    return row != Row(*row.identity) and row.state not in FINAL


def _digest(packed_message: str) -> str:
    return hashlib.sha256(packed_message.encode()).hexdigest()
