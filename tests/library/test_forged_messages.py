"""Only an intake may set `claim.message`, whatever an uploader writes, and wherever."""

import json
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from claimcheck import consumer
from claimcheck.cli.trials import DeployedTrial
from claimcheck.functions import intake
from claimcheck.ledger.codec import Condition, Update
from claimcheck.ledger.row import Row
from claimcheck.model.config import INTAKES_VARIABLE
from claimcheck.model.labels import MESSAGE_METADATA, Message
from claimcheck.testing import run
from tests.library.test_failures import Killed
from tests.support.rig import s3_event
from tests.support.sweeps import swept_by_the_handler

KEY = "claims/legacy/m"
SENT, FORGED = Message({"from": "the sender"}), Message({"from": "an uploader"})
ROW = {"TableName": "legacy", "Key": {"key": {"S": KEY}, "version_id": {"S": "message"}}}


class Scene:
    """A stage with the intake `legacy` and the consumer `reader`."""

    def __init__(self, rig):
        self.rig, self._reader = rig, replace(rig.config, types=None, versions="unordered")
        own = {"name": "legacy", "table": "legacy", "intake": {"buckets": [], "type": "auto"}}
        own["unfinished_days"] = 365
        self._intake = replace(self._reader, **own)
        for config in (self._intake, self._reader):
            self._become(config)
            rig.publish()

    def _become(self, config):
        self.rig.config = config
        self.rig.configure()

    def send(self):
        self._become(self._intake)
        given = {"from": "the sender", "claimcheck_message_id": "m"}
        attributes = {name: {"stringValue": text} for name, text in given.items()}
        assert self.rig.deliver(intake._IntakeFunction(id), "text", attributes=attributes)
        return self.newest()

    def send_and_die_before_the_commit(self):
        def store_and_die(call, parameters):
            call()
            raise Killed

        self.rig.intercepts["PutObject"] = store_and_die
        with pytest.raises(Killed):
            self.send()
        self.rig.intercepts.clear()
        self.rig.dynamodb.update_item(**ROW, UpdateExpression="REMOVE lease_until")
        return self.newest()

    def newest(self):
        version_id = self.rig.s3.head_object(Bucket="payloads", Key=KEY)["VersionId"]
        return s3_event("payloads", KEY, version_id, 4)

    def forge(self, key=KEY, message=FORGED):
        return self.rig.put(key=key, Metadata={MESSAGE_METADATA: message.pack()})

    def deliver(self, function, event):
        self._become(self._reader)
        return self.rig.deliver(consumer(function), event)

    def message(self, event):
        seen = []
        assert self.deliver(lambda claim: seen.append(claim.message), event)
        return seen[0]


@pytest.fixture
def scene(rig, monkeypatch):
    monkeypatch.setenv(INTAKES_VARIABLE, "other legacy")
    return Scene(rig)


def test_a_stage_with_no_intake_has_no_message_and_asks_nobody(scene, monkeypatch):
    monkeypatch.delenv(INTAKES_VARIABLE)
    assert scene.message(scene.forge()) is None
    assert "GetParameter" not in scene.rig.calls


@pytest.mark.parametrize("key", ["claims/a", "claims/legacy-2/m", "claims/legacy/new"])
def test_an_upload_has_no_message_inside_an_intakes_prefix_or_outside(scene, key):
    scene.send()
    assert scene.message(scene.forge(key)) is None
    assert scene.rig.pauses == []


@pytest.mark.parametrize("message", [FORGED, SENT])
def test_only_the_version_that_the_intake_stored_has_its_message(scene, message):
    stored = scene.send()
    assert [scene.message(x) for x in (scene.forge(message=message), stored)] == [None, SENT]


def test_an_upload_that_took_the_key_first_has_no_message(scene):
    first = scene.forge()
    scene.send()
    assert scene.message(first) is None


def test_an_outputs_copy_of_a_claim_has_no_message_where_it_is_a_payload(scene):
    keys = []
    scene.deliver(lambda claim: keys.append(claim.copy_to_output("copy")), scene.send())
    source = {"Bucket": "outputs", "Key": keys[0]}
    copied = scene.rig.s3.copy_object(Bucket="payloads", Key=keys[0], CopySource=source)
    assert scene.message(s3_event("payloads", keys[0], copied["VersionId"], 4)) is None


def test_a_handler_is_retried_until_the_intake_commits_even_if_it_swallows_the_error(scene):
    def careless(claim):
        with suppress(Exception):
            return claim.message and "a message"

    stored = scene.send_and_die_before_the_commit()
    assert not scene.deliver(careless, stored)
    assert "until the intake legacy is done" in scene.rig.row(stored).detail
    scene.send()
    scene.rig.ahead = 60
    assert [scene.message(x) for x in (stored, scene.forge(message=SENT))] == [SENT, None]


def test_a_handler_that_never_asks_does_not_wait_for_the_intake(scene):
    assert scene.deliver(lambda claim: None, scene.send_and_die_before_the_commit())


@pytest.mark.parametrize("after_a_crash", [False, True])
def test_a_message_that_an_earlier_release_stored_still_opens(scene, after_a_crash):
    """Its row gives the key and the version, or no version if it found the key taken."""
    stored = scene.forge(message=SENT)
    version_id = None if after_a_crash else stored["detail"]["object"]["version-id"]
    result = json.dumps({"key": KEY, "version_id": version_id})
    scene.rig.dynamodb.update_item(
        **ROW,
        UpdateExpression="SET #s = :s, #r = :r",
        ExpressionAttributeNames={"#s": "state", "#r": "result"},
        ExpressionAttributeValues={":s": {"S": "done"}, ":r": {"S": result}},
    )
    assert [scene.message(x) for x in (scene.forge(), stored)] == [None, SENT]


def test_running_a_deployed_claim_here_believes_only_the_intake(scene, deployment, tmp_path):
    def message(event):
        version_id = event["detail"]["object"]["version-id"]
        trial = DeployedTrial(deployment, "reader", KEY, version_id, tmp_path)
        return trial.payload.claim(tmp_path)[0].message

    assert [message(x) for x in (scene.send(), scene.forge())] == [SENT, None]


def test_a_test_gives_a_message_by_its_keyword_and_not_by_metadata():
    handler = consumer(lambda claim: claim.message)
    assert run(handler, b"", message=SENT).result["attributes"] == SENT.attributes
    assert run(handler, b"", metadata={MESSAGE_METADATA: FORGED.pack()}).result is None


def test_the_proof_of_a_message_lasts_for_as_long_as_its_payload(scene, deployment):
    event, rig = scene.send(), scene.rig
    row = Row(KEY, "message")
    ledger = deployment.consumer("legacy").ledger
    ledger.update(row.identity, Update(Condition("attribute_exists(#key)"), {"updated_at": 1}))

    def days_left_after_a_sweep():
        swept_by_the_handler()
        return (ledger.row(row).expires_at - time.time()) / 86_400

    assert days_left_after_a_sweep() > 400
    rig.s3.delete_object(**rig.check(event).address)
    assert days_left_after_a_sweep() < 2
