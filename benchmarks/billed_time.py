"""One 300 KB claim through the loop, against the handler that Powertools' own parts would make."""

import contextlib
import hashlib
import io
import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import boto3
from aws_lambda_powertools import Logger, Metrics
from aws_lambda_powertools.utilities import batch, idempotency
from botocore.httpsession import URLLib3Session

from benchmarks.measuring import Row, medians
from benchmarks.thread_loop import create_idempotency_table
from claimcheck import consumer
from claimcheck.local.emulator import Emulator
from claimcheck.model.config import CONFIG_VARIABLE, ConsumerConfig
from tests.support.rig import create_ledger, s3_event, sqs_record

LATENCY_SECONDS = 0.020
BODY = os.urandom(300_000)
TARGETS = {"ordered": (5, 1.05), "unordered": (4, 0.85)}  # calls, and the ratio of billed times
CONTEXT = SimpleNamespace(get_remaining_time_in_millis=lambda: 60_000)


def hand_written() -> Any:
    s3, processor = boto3.client("s3"), batch.BatchProcessor(batch.EventType.SQS)
    logger, metrics = Logger(service="baseline"), Metrics(namespace="Baseline")
    settings = idempotency.IdempotencyConfig(event_key_jmespath='object.[key, "version-id"]')
    store = idempotency.DynamoDBPersistenceLayer("idempotency")

    @idempotency.idempotent_function(
        data_keyword_argument="detail", persistence_store=store, config=settings
    )
    def process(detail: dict[str, Any]) -> int | None:
        named = detail["object"]
        version = {"Key": named["key"], "VersionId": named["version-id"]}
        version["Bucket"] = detail["bucket"]["name"]
        if {"Key": "claim-type", "Value": "auto"} not in s3.get_object_tagging(**version)["TagSet"]:
            return None
        size = len(s3.get_object(**version)["Body"].read())  # botocore checks its CRC
        logger.info("done", key=named["key"])
        metrics.add_metric("Done", "Count", 1)
        return size

    @metrics.log_metrics
    def handler(event: dict[str, Any], context: Any) -> Any:
        settings.register_lambda_context(context)
        return batch.process_partial_response(
            event, lambda record: process(detail=record.json_body["detail"]), processor, context
        )

    return handler


def _create_resources(s3: Any) -> ConsumerConfig:
    s3.create_bucket(Bucket="payloads")
    s3.put_bucket_versioning(Bucket="payloads", VersioningConfiguration={"Status": "Enabled"})
    dynamodb = boto3.client("dynamodb")
    create_ledger(dynamodb, "ledger")
    create_idempotency_table(dynamodb)
    names = dict.fromkeys(["app", "stage", "name", "queue_url", "dlq_url"], "bench")
    return ConsumerConfig(
        **names, bucket="payloads", table="ledger", known_types=["auto"], types=["auto"]
    )


def _measure(s3: Any, config: ConsumerConfig) -> Row:
    os.environ[CONFIG_VARIABLE] = json.dumps(vars(config))
    calls, ratio = TARGETS[config.versions]
    real_send, sent = URLLib3Session.send, []

    def slow_send(session: Any, request: Any) -> Any:
        sent.append(request.url)
        time.sleep(LATENCY_SECONDS)
        return real_send(session, request)

    def one_claim(handler: Any) -> float:
        described = {"sha256": hashlib.sha256(BODY).hexdigest()}
        key = secrets.token_hex(8)  # so that each claim is its key's only version
        version = s3.put_object(
            Bucket="payloads", Key=key, Body=BODY, Tagging="claim-type=auto", Metadata=described
        )["VersionId"]
        record = sqs_record(json.dumps(s3_event("payloads", key, version, len(BODY))))
        sent.clear()
        with mock.patch.object(URLLib3Session, "send", slow_send):
            started = time.perf_counter()
            assert handler({"Records": [record]}, CONTEXT) == {"batchItemFailures": []}
            return (time.perf_counter() - started) * 1000

    ours, theirs = consumer(lambda claim: len(claim.open().read())), hand_written()

    def one_of_ours() -> float:
        milliseconds = one_claim(ours)
        assert len(sent) == calls, sent
        return milliseconds

    pair = medians(one_of_ours, lambda: one_claim(theirs), rounds=60)
    what, notes = f"Billed time, 300 KB claim, {config.versions}", {"load": os.getloadavg()[0]}
    return Row(what, "ms", *pair, at_most_ratio=ratio, notes=notes)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        emulator = Emulator.start(Path(scratch, "emulator"), tied=True)
        try:
            with emulator.as_aws(), contextlib.redirect_stdout(io.StringIO()):
                boto3.setup_default_session()
                s3 = boto3.client("s3")
                config = _create_resources(s3)
                measured = [_measure(s3, replace(config, versions=each)) for each in TARGETS]
        finally:
            emulator.stop()
    yield from measured
