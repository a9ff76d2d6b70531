"""Single transfers, for timing in this process or for weighing in one of their own."""

import hashlib
import json
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any


def our_client() -> Any:
    from claimcheck.s3.clients import Clients

    return Clients.for_function(900).s3


def our_claim(s3: Any, size: int) -> Any:
    from claimcheck.ledger.row import Row
    from claimcheck.model.checks import Check
    from claimcheck.runtime.claim import Claim
    from claimcheck.runtime.outputs import Outputs
    from claimcheck.s3.downloads import Payload

    check = Check("payloads", str(size), "1", size, datetime.now(UTC))
    return Claim(Payload(s3, check), Outputs(s3, "outputs", check, Row(*check.identity)), {})


def fetch(s3: Any, size: int) -> None:
    with our_claim(s3, size).open() as file:
        assert file.seek(0, 2) == size


def verify(s3: Any, size: int) -> None:
    our_claim(s3, size).verify()


def upload(s3: Any, size: int) -> None:
    from claimcheck.s3 import uploads

    with tempfile.NamedTemporaryFile() as file:
        file.truncate(size)
        target = uploads.Target("payloads", "a", "auto")
        assert uploads.upload(s3, file.name, target).size == size


def write_output(s3: Any, size: int) -> None:
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(size)
        our_claim(s3, 0).write_output("large", Path(file.name))


def bare_client() -> Any:
    import boto3
    from botocore.config import Config

    # Left on, botocore would run a CRC beside the SHA-256, and flatter us.
    return boto3.client("s3", config=Config(response_checksum_validation="when_required"))


def bare_fetch(s3: Any, size: int) -> None:
    response, digest = s3.get_object(Bucket="payloads", Key=str(size)), hashlib.sha256()
    with tempfile.TemporaryFile() as file:
        for chunk in response["Body"].iter_chunks(2**20):
            digest.update(chunk)
            file.write(chunk)
    assert digest.hexdigest() == response["Metadata"]["sha256"]


def extended_client_receive(size: int) -> None:
    import boto3
    import sqs_extended_client  # noqa: F401 - importing it extends boto3
    from botocore.stub import Stubber

    sqs = boto3.client("sqs")
    sqs.large_payload_support = "payloads"
    pointer = {"s3BucketName": "payloads", "s3Key": f"text/{size}"}
    message = {
        "Body": json.dumps(["software.amazon.payloadoffloading.PayloadS3Pointer", pointer]),
        "ReceiptHandle": "1",
        "MessageAttributes": {
            "ExtendedPayloadSize": {"DataType": "Number", "StringValue": str(size)}
        },
    }
    with Stubber(sqs) as queue:
        queue.add_response("receive_message", {"Messages": [message]})
        assert len(sqs.receive_message(QueueUrl="queue")["Messages"][0]["Body"]) == size


if __name__ == "__main__":
    job, size = sys.argv[1], int(sys.argv[2])
    if job == "extended":
        extended_client_receive(size)
    else:
        jobs = {"fetch": fetch, "verify": verify, "upload": upload, "write_output": write_output}
        jobs[job](our_client(), size)
