"""A stage is updated in place while it holds every kind of unfinished claim."""

import json
import shutil
from pathlib import Path

import pytest

from claimcheck.s3.versions import versions
from claimcheck.stage.status import status
from tests.emulator.test_upgrade import NAME, Release, stores, todays
from tests.support import held, held_handler
from tests.support.stage import Stage, deployed, eventually, local_up

pytestmark = pytest.mark.scale
COMMIT = "47050fc"  # the last whose queued versions have no rows
APP = """
from aws_cdk import App, Stack

from claimcheck.cdk import ClaimCheck

app = App()
claims = ClaimCheck(Stack(app, "{name}-dev"), "Claims", name={name!r}, **{settings!r})
for name, options in {consumers!r}.items():
    claims.add_consumer(name, code="functions/count", **options)
app.synth()
"""


def write_app(folder, release):
    consumers = {name: held.options_of(name, release) for name in held.CONSUMERS}
    source = APP.format(name=NAME, settings=held.SETTINGS, consumers=consumers)
    (folder / "app.py").write_text(source)
    shutil.copy(Path(held_handler.__file__), folder / "functions" / "count" / "handler.py")


class OnTheEmulator:
    def __init__(self, emulator):
        self.stage = Stage(emulator, NAME)
        self.cli = todays(self.stage)

    def calls(self):
        return [x for name in held.CONSUMERS for x in held.calls_in(self.stage.log(name))]

    def statuses(self, name, key):
        return [x for x in reversed(status(self.stage.deployment, key)) if x.consumer == name]

    def until(self, name, key, states):
        eventually(lambda: [each.state for each in self.statuses(name, key)] == states)

    def until_quiet(self):
        """A wait's next check is delayed, so only what is visible or in flight counts."""
        names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]

        def is_quiet(name):
            url = self.stage.config(name).queue_url
            reply = self.stage.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=names)
            return all(reply["Attributes"][each] == "0" for each in names)

        eventually(lambda: all(map(is_quiet, held.CONSUMERS)))

    def repeat_checks(self):
        stage = self.stage
        for each in versions(stage.s3, stage.bucket):
            for config in map(stage.config, held.CONSUMERS):
                if config.covers(each.check.key):
                    body = each.check.to_body()
                    stage.sqs.send_message(QueueUrl=config.queue_url, MessageBody=body)
        self.until_quiet()
        assert stage.sweep()["unfinished"] == {}
        self.until_quiet()

    def refuse_letters(self):
        """Returns a function that ends the outage."""
        stage, work = self.stage, self.stage.deployment.consumer("work")
        role = stage.client("lambda").get_function_configuration(FunctionName=work.function)["Role"]
        dlq = stage.sqs.get_queue_attributes(
            QueueUrl=work.config.dlq_url, AttributeNames=["QueueArn"]
        )["Attributes"]["QueueArn"]
        refusal = {"Effect": "Deny", "Action": "sqs:SendMessage", "Resource": dlq}
        document = json.dumps({"Version": "2012-10-17", "Statement": [refusal]})
        iam, policy = stage.client("iam"), {"RoleName": role.split("/")[-1], "PolicyName": "outage"}
        iam.put_role_policy(**policy, PolicyDocument=document)
        return lambda: iam.delete_role_policy(**policy)


def fill(site, old_cli):
    """Leaves every consumer paused. Returns a function that ends the outage of work's DLQ."""
    for (name, key), own in held.HELD.items():
        if key == "work/dying":
            end_the_outage = site.refuse_letters()
        for count, text in enumerate(own, 1):
            site.stage.put(key, text.encode(), type=None)
            site.until(name, key, list(own.values())[:count])
    # A version shows as waiting even before its check has been delivered.
    for name, key, count in (("work", "work/line", 2), ("pay", "chain/line", 1)):

        def have_queued(name=name, key=key, count=count):
            queued = {x for k, x, end in site.stage.outcomes(name) if (k, end) == (key, "queued")}
            return len(queued) == count

        eventually(have_queued)
    for name in ("paced", "work", "pay"):
        assert old_cli("pause", name).code == 0
    token = held.by_name(site.calls(), "old")["work answered"]["token"]
    assert old_cli("wake", token, '--answer="early"').code == 0
    return end_the_outage


def test_each_claim_goes_on_with_its_note_token_and_idempotency_key(tmp_path):
    old = Release(COMMIT, tmp_path, "new")
    write_app(old.app, "old")
    with deployed(old.app, env=old.env) as emulator:
        site = OnTheEmulator(emulator)
        end_the_outage = fill(site, old.commands(emulator))
        stored = stores(site.stage)

        write_app(old.app, "new")
        local_up(old.app)
        end_the_outage()
        site = OnTheEmulator(emulator)
        assert stores(site.stage) == stored
        for place, own in held.HELD.items():
            assert [each.state for each in site.statuses(*place)] == list(own.values()), place
        held.assert_each_is_listed(site)
        for name in ("paced", "work", "pay"):
            assert site.cli("resume", name).code == 0
        held.assert_each_goes_on(site)
