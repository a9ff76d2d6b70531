"""Keeping a DLQ true: its letters are renewed before they expire, and follow the ledger."""

import functools
import time
from contextlib import closing

from aws_lambda_powertools import Logger
from botocore.exceptions import ClientError

from claimcheck.ledger import events
from claimcheck.ledger.machine import expiry
from claimcheck.ledger.row import Row
from claimcheck.model.checks import FIRST_SENT, Identity, carried_attributes
from claimcheck.model.errors import describe
from claimcheck.model.letters import letter_attributes
from claimcheck.model.states import BY_AWS, State
from claimcheck.model.text import iso
from claimcheck.ops.dlq import LetterGroup, grouped, is_dead, without_letters
from claimcheck.ops.scan import Scan
from claimcheck.stage.deployment import DeployedConsumer, Deployment

_SECONDS = 60  # for reading, and again for writing
_COUNTS_LAG_SECONDS = 300


def tend_letters(
    deployment: Deployment, consumer: DeployedConsumer, logger: Logger, older_than: float
) -> tuple[list[Row], bool]:
    """Returns the dead rows that are left with no letter, and whether to come back for more."""
    unlettered: list[Row] = []
    config, sqs = consumer.config, deployment.client("sqs")
    started, lettered, ours = time.time(), set[Identity](), set[str]()

    @functools.cache
    def queue_arn() -> str:
        found = sqs.get_queue_attributes(QueueUrl=config.queue_url, AttributeNames=["QueueArn"])
        return str(found["Attributes"]["QueueArn"])

    def send(group: LetterGroup) -> bool:
        attributes = letter_attributes(
            config, group.check, group.reason, group.detail or group.reason, queue_arn()
        )
        attributes |= carried_attributes(config, group.check, group.attributes)
        attributes[FIRST_SENT] = {
            "DataType": "String",
            "StringValue": iso(group.sent_at, "milliseconds"),
        }
        try:
            sent = sqs.send_message(
                QueueUrl=config.dlq_url, MessageBody=group.body, MessageAttributes=attributes
            )
        except ClientError as error:  # such as a body that leaves no room for the attributes
            logger.warning(
                "a letter could not be sent", consumer=config.name, detail=describe(error)
            )
            return False
        ours.add(sent["MessageId"])
        return True

    with closing(Scan(sqs, config, logger.warning)) as scanned:
        for batch in scanned.batches(_SECONDS):
            letters = (each for each in batch if each.message_id not in ours)
            for group in grouped(deployment, consumer, letters):
                row, oldest = group.row, min(letter.enqueued_at for letter in group.letters)
                repeated = row is not None and row.identity in lettered and group.reason in BY_AWS
                # An intake's letter is the only copy of its message.
                if group.stale or (repeated and not config.intake):
                    scanned.delete(group.letters)
                    continue
                if row and config.intake and not row.exists:  # so that its loss would be reported
                    consumer.ledger.apply(row, events.Keep())
                elif row and row.final and row.expires_at:  # or a discard would hide its commit
                    consumer.ledger.apply(row, events.SetExpiry(expiry(config, time.time()), row))
                lettered.update([row.identity] if row else [])
                if started - oldest < config.dlq_retention_days * 86_400 / 4:
                    continue
                # Send, then delete: stopping in between leaves a spare letter, never a lost one.
                if send(group):
                    scanned.delete(group.letters)
                else:
                    unlettered.append(row or Row("", group.letters[0].message_id))
    if not scanned.complete:  # a letter that was not seen may well be there
        return ([], True) if ours else (unlettered, False)
    stop_at, died_by = time.monotonic() + _SECONDS, started - min(older_than, _COUNTS_LAG_SECONDS)
    dead = consumer.ledger.in_trouble([State.DEAD])
    dead = (x for x in dead if x.identity not in lettered and (x.updated_at or 0) <= died_by)
    for group in without_letters(deployment, consumer, dead, []):
        if time.monotonic() > stop_at and ours:
            return [], True
        if group.row and is_dead(group.view) and (config.intake or not send(group)):
            unlettered.append(group.row)
    return unlettered, False
