"""From starting Python to the first request leaving it."""

import json
import os
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import boto3

from benchmarks.measuring import Row, medians, python
from claimcheck.model.config import CONFIG_VARIABLE, ConsumerConfig
from tests.support.rig import s3_event, sqs_record

ARCHIVE = Path(__file__).parents[1] / "functions" / "archive"
# Both stop the clock as they are about to connect, and never do.
PRELUDE = """
import os, sys, time
def stop(event, arguments):
    if event == "socket.getaddrinfo":
        os.write(1, f"{time.monotonic()}\\n".encode())
        os._exit(0)
sys.addaudithook(stop)
sys.path.insert(0, sys.argv[1])
"""
OURS = """
import json, types
from functions.archive.handler import handler
handler(json.loads(sys.argv[2]), types.SimpleNamespace(get_remaining_time_in_millis=lambda: 60000))
"""
BASELINE = """
import boto3
s3, sqs, dynamodb = map(boto3.client, ("s3", "sqs", "dynamodb"))
s3.get_object_tagging(Bucket="payloads", Key="a")
"""


def start(code: str, *arguments: object) -> float:
    started = time.monotonic()
    return (float(python("-I", "-S", "-c", PRELUDE + code, *arguments).split()[0]) - started) * 1000


def rows() -> Iterator[Row]:
    from claimcheck.bundling.bundles import bundle

    names = dict.fromkeys(["app", "stage", "name", "queue_url", "dlq_url", "table"], "bench")
    config = ConsumerConfig(**names, bucket="payloads", known_types=[])
    event = json.dumps({"Records": [sqs_record(json.dumps(s3_event("payloads", "a", "1", 1)))]})
    variables = {CONFIG_VARIABLE: json.dumps(vars(config))}
    packages = Path(boto3.__file__).parents[1]  # as pip installed it, with bytecode
    with tempfile.TemporaryDirectory() as code, mock.patch.dict(os.environ, variables):
        with zipfile.ZipFile(bundle(ARCHIVE, local=True).path) as archive:
            archive.extractall(code)
        pair = medians(lambda: start(OURS, code, event), lambda: start(BASELINE, packages), 21)
    yield Row("Cold start of archive", "ms", *pair, at_most_ratio=1.15)
