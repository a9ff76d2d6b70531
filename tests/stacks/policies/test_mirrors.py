"""What a mirror may do and hear, and that a stage gains nothing until it has one."""

import json
import re

import pytest

from claimcheck.ledger import events
from claimcheck.ledger.codec import SMALL, decode, primary_key, small_attributes
from claimcheck.ledger.row import Row
from claimcheck.model.checks import CURRENT
from tests.stacks.conftest import Template
from tests.stacks.policies.account import Account
from tests.stacks.policies.cases import (
    CHANGE,
    DELETE,
    ELSEWHERE,
    EU,
    LIST,
    NOBODY,
    PAYLOADS,
    READ,
    US,
    every,
    meddling,
    ordering,
    polling,
)
from tests.stacks.policies.ledger_writes import applying
from tests.stacks.policies.simulator import calls
from tests.stacks.policies.stage import CODE, HERE
from tests.stacks.policies.test_status_readers import role, start

UNTAG = "s3:DeleteObjectTagging DeleteObjectVersionTagging"
READ_TAGS = "s3:GetObjectVersionTagging"


class Stage:
    """A chain of three under claims/eu/ with these `versions`, and one ordinary consumer."""

    def __init__(self, folder, versions):
        cdk, app, stack, claims = start(folder, retention_days=None, kms=True)
        roles = {name: role(cdk, stack, name) for name in ("operator", "eraser")}
        self.consumers = consumers = {
            "plain": claims.add_consumer("plain", code=CODE, output=True),
            "index": claims.add_consumer(
                "index", code=CODE, prefix="claims/eu/", versions=versions, output=True
            ),
            "second": claims.add_consumer("second", code=CODE, after=["index"]),
            "third": claims.add_consumer("third", code=CODE, after=["second"]),
        }
        claims.grant_operate(roles["operator"])
        claims.grant_erase(roles["eraser"])
        app.synth()
        storage = claims.node.find_child("Storage")
        names = {name: each.role_arn for name, each in roles.items()} | {
            "payloads": claims.bucket.bucket_arn,
            "access_logs": storage.node.find_child("AccessLogs").bucket_arn,
            "key": storage.key.key_arn,
            "sweep": claims.node.find_child("Sweep").role.role_arn,
            "parameters": f"arn:aws:ssm:{HERE}:parameter/claimcheck/claimcheck/dev",
            "plain_output": consumers["plain"].output_bucket.bucket_arn,
        }
        for name, each in consumers.items():
            names |= {
                name: each.role.role_arn,
                f"{name}_queue": each.queue.queue_arn,
                f"{name}_dlq": each.dead_letter_queue.queue_arn,
                f"{name}_ledger": each.ledger.table_arn,
            }
        self.template = Template(folder / stack.template_file)
        self.account = Account(self.template, stack.resolve(names), {})

    def actions(self):
        """By role."""
        return {
            arn: set(re.findall(r'"([a-z0-9]+:[A-Z][\w*]+)"', json.dumps(policies)))
            for arn, policies in self.account.identity_policies.items()
        }

    def events(self):
        rules = (each["Properties"] for each in self.template.of_type("Events::Rule").values())
        return {
            x["Description"].split()[-1]: x["EventPattern"]["detail-type"]
            for x in rules
            if "EventPattern" in x
        }

    def coverage(self, name):
        parameters = (x["Properties"] for x in self.template.of_type("SSM::Parameter").values())
        (value,) = [x["Value"] for x in parameters if x["Name"].endswith(f"/coverage/{name}")]
        return json.loads(value)

    def ledgers(self):
        return {id[:-8].removeprefix("Claims") for id in self.template.of_type("DynamoDB::Table")}


@pytest.fixture(scope="module")
def mirrored(synth, tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("mirrored"), "mirror")


@pytest.fixture(scope="module")
def ordered(synth, tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("ordered"), "ordered")


@pytest.mark.parametrize("who", ["index", "third"])
def test_a_mirror_can_look_at_its_keys_but_cannot_write_tag_or_delete_one(mirrored, allows, who):
    can = [
        *calls(f"{READ} GetObjectVersionTagging", EU),  # a HEAD with no version id is a GetObject
        *calls(LIST, "{payloads}"),
        *calls("kms:Decrypt GenerateDataKey", "{key}"),  # which a HEAD needs for the checksum
        *polling(who),
        *ordering(who),
    ]
    cannot = [
        *(call for actions in (CHANGE, DELETE, UNTAG) for call in calls(actions, PAYLOADS)),
        *calls(f"{READ} GetObjectVersionTagging", f"{US} {ELSEWHERE}"),
        *meddling("plain"),
        *NOBODY,
    ]
    assert [call for call in can if not allows(mirrored.account, who, call)] == []
    assert [call for call in cannot if allows(mirrored.account, who, call)] == []


def test_the_sweep_reads_the_tags_of_mirrored_keys_and_nothing_else_of_them(
    mirrored, ordered, allows
):
    asked = calls(f"{READ_TAGS} GetObject GetObjectVersion PutObjectVersionTagging", PAYLOADS)
    assert [x for x in asked if allows(mirrored.account, "sweep", x)] == calls(READ_TAGS, EU)
    assert [x for x in asked if allows(ordered.account, "sweep", x)] == []


def test_the_sweep_can_note_a_repair_and_an_expiry_on_a_mirrors_row(mirrored, allows):
    absent = Row("claims/eu/a.zip", CURRENT)
    own = {"content": {"S": '["v1", null]'}, "mirrored": {"BOOL": True}, "run_id": {"S": "r"}}
    ended = {"state": {"S": "done"}, "updated_at": {"N": "1"}, "revision": {"N": "1"}}
    done = decode(primary_key(absent.identity) | ended | own)
    for row, event in [
        (absent, events.Keep(True, repaired_at=1)),
        (done, events.Keep(True, repaired_at=1)),
        (done, events.SetExpiry(1, done)),
    ]:
        asked = applying(row, event, "{index_ledger}", versions="mirror", keeps_rows=True)
        assert [call for call in asked if not allows(mirrored.account, "sweep", call)] == []


def test_an_operator_reads_tags_and_an_eraser_sends_a_mirror_its_check(mirrored, allows):
    assert allows(mirrored.account, "operator", *calls(READ_TAGS, EU))
    for call in calls("sqs:SendMessage", every("queue", "index second third")):
        assert allows(mirrored.account, "eraser", call)


def test_only_a_mirrors_step_may_read_a_mirrors_attributes(mirrored, ordered, allows):
    def reads(stage, attributes):
        context = {"dynamodb:Select": "SPECIFIC_ATTRIBUTES", "dynamodb:Attributes": attributes}
        (call,) = calls("dynamodb:BatchGetItem", "{index_ledger}", context)
        return allows(stage.account, "third", call)

    of_a_mirror = small_attributes(mirrored.consumers["index"].config)
    assert (reads(mirrored, of_a_mirror), reads(mirrored, ["key", "result"])) == (True, False)
    assert (reads(ordered, SMALL), reads(ordered, of_a_mirror)) == (True, False)


def test_a_mirror_adds_one_action_to_a_stage_and_that_is_the_sweeps(mirrored, ordered):
    before = ordered.actions()
    added = {
        arn: own - before[arn] for arn, own in mirrored.actions().items() if own != before[arn]
    }
    assert added == {mirrored.account.names["sweep"]: {READ_TAGS}}


def test_only_a_mirror_that_comes_first_hears_of_deletes_and_tags(mirrored, ordered):
    usual = {name: ["Object Created"] for name in ("plain", "index")}
    usual |= {name: ["Claim Done"] for name in ("second", "third")}
    changes = ["Object Created", "Object Deleted", "Object Tags Added", "Object Tags Deleted"]
    assert (ordered.events(), mirrored.events()) == (usual, usual | {"index": changes})


def test_becoming_a_mirror_makes_a_new_ledger_and_dates_the_coverage_anew(mirrored, ordered):
    assert ordered.ledgers() == {"PlainLedger", "IndexLedger", "SecondLedger", "ThirdLedger"}
    assert mirrored.ledgers() & ordered.ledgers() == {"PlainLedger"}
    assert list(ordered.coverage("index")) == ["prefix", "match", "ignore", "since", "after"]
    changed = {x for x in ordered.consumers if ordered.coverage(x) != mirrored.coverage(x)}
    assert changed == {"index", "second", "third"}


def test_with_no_retention_only_old_versions_and_unfinished_uploads_expire(mirrored):
    rules = mirrored.template["ClaimsStoragePayloads"]["LifecycleConfiguration"]["Rules"]
    assert [sorted(rule.keys() - {"Status"}) for rule in rules] == [
        ["ExpiredObjectDeleteMarker", "NoncurrentVersionExpiration"],
        ["AbortIncompleteMultipartUpload"],
    ]
