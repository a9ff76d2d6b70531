"""What happens around a stage in memory: commands, the console, and the bucket's owner."""

from dataclasses import asdict
from unittest import mock

from claimcheck import consumer
from claimcheck.model.checks import Check
from claimcheck.testing import Stage
from tests.support.stage import invoke

KEY = "claims/a.csv"
MINUTE, HOUR, DAY = 60, 3600, 86_400
MODES = ("ordered", "latest", "unordered")


def recorder():
    """A handler that notes each payload's text in `calls`, and in `effects` if it succeeds.

    It raises `faults[text]` for as long as that is there.
    """

    @consumer
    def handler(claim):
        handler.calls.append(text := claim.open().read().decode())
        if text in handler.faults:
            raise handler.faults[text].with_traceback(None)
        handler.effects.append(text)
        return text

    handler.calls, handler.effects, handler.faults = [], [], {}
    return handler


def command(stage, *words):
    """Runs the command line against the stage, by the stage's clock."""
    with (
        mock.patch("claimcheck.stage.deployment.Deployment", return_value=stage._deployment),
        stage._clock.in_charge(),
    ):
        return invoke(*words)


def redrive_in_the_console(stage, name):
    """SQS moves every letter to the consumer's queue, with its attributes."""
    letters = stage._sqs.queues[f"{name}/dlq"]
    for each in letters.values():
        stage._sqs.send_message(f"{name}/queue", each.body, each.attributes)
    letters.clear()


def on_an_existing_bucket():
    stage = Stage()
    stage._describe("storage", asdict(stage._settings.storage_config("payloads", existing=True)))
    vars(stage._deployment).pop("storage", None)
    return stage


def suspend_versioning(stage):
    stage._s3.put_bucket_versioning("payloads", {"Status": "Suspended"})


def begin_a_slow_upload(stage, name, body):
    """Returns a function that ends it and tells that consumer. S3 orders an upload by its start."""
    s3, address = stage._s3, {"Bucket": "payloads", "Key": KEY}
    address |= s3.create_multipart_upload(**address)

    def end():
        part = s3.upload_part(PartNumber=1, Body=body, **address) | {"PartNumber": 1}
        version_id = s3.complete_multipart_upload({"Parts": [part]}, **address)["VersionId"]
        check = Check("payloads", KEY, version_id, len(body), stage.now)
        stage._sqs.send_message(f"{name}/queue", check.to_body())
        return version_id

    return end


def upload_each(stage, *texts, **options):
    """Uploads versions of `KEY` a minute apart, and delivers whatever is due in between."""
    sent = []
    for text in texts:
        sent.append(stage.upload(text.encode(), key=KEY, **options))
        stage.settle(seconds=MINUTE)
    return sent


def statuses(stage, name):
    """That consumer's, for `KEY`, oldest first."""
    return [each for each in reversed(stage.status(KEY)) if each.consumer == name]


def states(stage, name):
    return [each.state for each in statuses(stage, name)]
