"""Putting a fresh check in the place of the one that is being delivered."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from claimcheck.model.checks import LOST_LEASES
from claimcheck.model.config import Client, ConsumerConfig
from claimcheck.runtime.outcomes import backoff

MAX_DELAY_SECONDS = 900  # SQS's
# A fresh check starts its count of receives again, so an outage that never ends must run out.
_MAX_LOST_LEASES = 20


def requeue(
    sqs: Client, config: ConsumerConfig, body: str, attributes: Mapping[str, Any], seconds: float
) -> int:
    """Returns the delay that SQS was given."""
    delay = min(MAX_DELAY_SECONDS, max(0, math.ceil(seconds)))
    sqs.send_message(
        QueueUrl=config.queue_url,
        MessageBody=body,
        MessageAttributes=attributes,
        DelaySeconds=delay,
    )
    return delay


def lost_leases(record: Mapping[str, Any]) -> list[str]:
    attributes = record.get("messageAttributes") or {}
    return str(attributes.get(LOST_LEASES, {}).get("stringValue", "")).split()


def report_lost_leases(
    sqs: Client, config: ConsumerConfig, body: str, tokens: Sequence[str]
) -> bool:
    """With the ledger out of reach, only the queue can tell the next delivery that these leases
    were no crashes. Returns whether a fresh check says so, so that the old may be acknowledged."""
    # An intake's message is its payload, and may leave no room for another attribute.
    if config.intake or len(tokens) > _MAX_LOST_LEASES:
        return False
    attributes = {LOST_LEASES: {"DataType": "String", "StringValue": " ".join(tokens)}}
    requeue(sqs, config, body, attributes, backoff(config, len(tokens)))
    return True
