"""The programs of the recipes for uploads and messages, as they are written."""

import json
import subprocess
import sys

import pytest

from tests.support.docs import block
from tests.support.stage import Stage, eventually

INVOICE = "item,amount\nbolts,2.5\nnuts,4\n"


@pytest.fixture
def billing(host, tmp_path):
    stage = Stage(host, "billing")
    (tmp_path / "march.csv").write_text(INVOICE)

    def run(program, user=None, **variables):
        environment = (
            host.environment
            | {"BUCKET": "offloaded"}
            | variables
            | (stage.keys_of(user) if user else {})
        )
        return subprocess.check_output(
            [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
        )

    def total(key):
        eventually(
            lambda: stage.s3.list_object_versions(Bucket=stage.bucket, Prefix=key).get("Versions")
        )
        (done,) = stage.settled(key, "read")
        return done.result["total"]

    stage.run, stage.total = run, total
    return stage


@pytest.mark.parametrize(
    "program",
    [
        block("docs/recipes/upload-from-python.md", "upload.py"),
        block("docs/recipes/upload-through-an-outbox.md", "outbox.py"),
    ],
    ids=["upload", "outbox"],
)
def test_an_upload_and_an_outbox_under_their_grants(billing, program):
    assert billing.total(billing.run(program, user="relay").split()[0]) == 6.5


def test_a_check_through_a_queue(billing):
    url = billing.sqs.create_queue(QueueName="own")["QueueUrl"]
    program = block("docs/recipes/use-your-own-broker.md", "broker.py")
    assert billing.run(program, QUEUE_URL=url).strip() == "item,amount"


def test_awss_own_client_sends_to_an_intake(billing):
    url = billing.config("legacy").queue_url
    program = block("docs/recipes/take-existing-messages.md", "sender.py")
    assert billing.total(billing.run(program, QUEUE_URL=url).strip()) == 6.5
    for key in ("absent", "elsewhere"):
        where = {"s3BucketName": "offloaded" if key == "absent" else billing.bucket, "s3Key": key}
        billing.sqs.send_message(QueueUrl=url, MessageBody=json.dumps(where))
    eventually(lambda: billing.depth(billing.config("legacy").dlq_url) == 2)
    reasons = [each["reason"] for each in billing.letters("--consumer=legacy")]
    assert reasons == ["bucket_not_allowed", "payload_missing"]


def test_a_form(billing):
    form = json.loads(
        billing.run(block("docs/recipes/upload-from-a-browser.md", "form.py"), user="relay")
    )
    assert billing.http().post(form["url"], form["fields"], files={"file": INVOICE}).ok
    assert billing.total("claims/may.csv") == 6.5


def test_the_sweep_of_a_stage_with_an_intake_needs_no_access_to_it(billing):
    swept = billing.sweep()
    assert "unfinished" in swept, swept
    assert "legacy" not in swept["unfinished"]
