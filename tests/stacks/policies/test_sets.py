"""What consumers of folders and parts may do and hear, and that other consumers gain nothing."""

import json
from collections import Counter

import pytest

from claimcheck.cdk.parameters import MAX_SETTING_BYTES, _likely_size
from claimcheck.ledger.codec import WAKER_READS, WAKER_WRITES, small_attributes
from tests.stacks.conftest import Template
from tests.stacks.policies.account import Account
from tests.stacks.policies.cases import (
    CHANGE,
    DELETE,
    LIST,
    READ,
    READ_ROWS,
    READ_VERSION,
    every,
    ordering,
    polling,
)
from tests.stacks.policies.simulator import calls
from tests.stacks.policies.stage import CODE, HERE
from tests.stacks.policies.test_status_readers import role, start

FOLDER = "claims/drops/1/"
MEMBER, OUTSIDE = f"{{payloads}}/{FOLDER}a.csv", "{payloads}/claims/other/a.csv"
DROPS = {"folder": "claims/drops/*/", "complete_when": "_SUCCESS"}
CONSUMERS = {
    "scan": {},
    "validate": {"after": ["scan"], "output": True},
    "load": {"after": ["validate"], "output": True, **DROPS},
    "tell": {"after": ["load"]},
    "last": {"after": ["tell"]},
    "alone": DROPS,
    "embed": {"each_output_of": "validate", "output": True},
    "work": {"each_output_of": "validate", "worker": True},
    "publish": {"after": ["embed"]},
    "bundle": {"after": ["embed"], **DROPS},
}


class Stage:
    def __init__(self, folder):
        cdk, app, self.stack, claims = start(folder)
        people = ("operator", "eraser", "reader", "waker", "work")
        roles = {name: role(cdk, self.stack, name) for name in people}
        for name, options in CONSUMERS.items():
            claims.add_consumer(name, code=CODE, **options)
        self.consumers = claims.consumers
        claims.grant_operate(roles["operator"])
        claims.grant_erase(roles["eraser"])
        claims.grant_status(roles["reader"], prefix="claims/drops/")
        claims.grant_work(roles["work"])
        self.consumers["embed"].grant_wake(roles["waker"])
        app.synth()
        names = {
            "payloads": claims.bucket.bucket_arn,
            "sweep": claims.node.find_child("Sweep").role.role_arn,
            "parameters": f"arn:aws:ssm:{HERE}:parameter/claimcheck/claimcheck/dev",
        }
        for name, each in self.consumers.items():
            names |= {
                name: (each.role or roles[name]).role_arn,
                f"{name}_queue": each.queue.queue_arn,
                f"{name}_dlq": each.dead_letter_queue.queue_arn,
                f"{name}_ledger": each.ledger.table_arn,
                f"{name}_rule": each.rule.attr_arn,
                f"{name}_output": each.output_bucket.bucket_arn if each.output_bucket else "",
            }
        names |= {name: each.role_arn for name, each in roles.items()}
        self.template = Template(folder / self.stack.template_file)
        self.account = Account(self.template, self.stack.resolve(names), {})

    def pattern(self, name):
        return self.template[f"Claims{name.title()}Rule"]["EventPattern"]


@pytest.fixture(scope="module")
def stage(synth, tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("sets"))


@pytest.fixture
def check(stage, allows):
    def check(who, can=(), cannot=()):
        assert [call for call in can if not allows(stage.account, who, call)] == []
        assert [call for call in cannot if allows(stage.account, who, call)] == []

    return check


def projecting(attributes, name):
    context = {"dynamodb:Select": "SPECIFIC_ATTRIBUTES", "dynamodb:Attributes": attributes}
    return calls("dynamodb:BatchGetItem", every("ledger", name), context)


def outputs(name):
    return f"{{{name}_output}}/a.json"


def test_a_folder_reads_its_members_as_a_step_would(stage, check):
    states = small_attributes(stage.consumers["load"].config.of_members)
    can = [
        *calls(f"{READ_VERSION} GetObject", f"{MEMBER} {outputs('validate')}"),
        *calls(LIST, "{payloads}"),
        *calls("dynamodb:BatchGetItem", "{validate_ledger}"),
        *projecting(states, "scan"),
        *polling("load"),
        *ordering("load"),
    ]
    cannot = [
        *calls(READ, OUTSIDE),
        *projecting(["key", "result"], "scan"),
        *calls("dynamodb:UpdateItem", every("ledger", "scan validate")),
    ]
    check("load", can, cannot)


def test_a_folders_step_reads_the_folders_rows_and_none_of_its_members(stage, check):
    states = small_attributes(stage.consumers["last"].config)
    of_members = [*projecting(["key"], "scan validate"), *calls(READ, outputs("validate"))]
    can = [*calls("dynamodb:BatchGetItem", "{load_ledger}"), *calls(READ, outputs("load"))]
    check("tell", [*can, *ordering("tell")], of_members)
    check("last", projecting(states, "load"), [*of_members, *projecting(["result"], "load")])


@pytest.mark.parametrize("who", ["embed", "work"])
def test_parts_find_their_own_rows_and_read_the_outputs_that_they_are(stage, check, who):
    can = [
        *calls("dynamodb:Query", every("ledger", who)),
        *calls(READ_VERSION, f"{MEMBER} {outputs('validate')}"),
        *projecting(small_attributes(stage.consumers[who].config), "scan"),
        *polling(who),
        *ordering(who),
    ]
    check(who, can, projecting(["key", "part_name"], "scan"))


@pytest.mark.parametrize("who", ["publish", "bundle"])
def test_whatever_comes_straight_after_parts_can_find_them(check, who):
    can = [*calls("dynamodb:Query BatchGetItem", "{embed_ledger}"), *calls(READ, outputs("embed"))]
    check(who, can, calls("dynamodb:UpdateItem Scan", "{embed_ledger}"))


def test_nobody_else_may_query_a_ledger(stage, allows):
    querying = {
        (who, whose)
        for who in (*CONSUMERS, "sweep")
        for whose in ("validate", "load", "embed", "work")
        if allows(stage.account, who, *calls("dynamodb:Query", every("ledger", whose)))
    }
    of_embed = {(who, "embed") for who in ("embed", "publish", "bundle", "sweep")}
    assert querying == of_embed | {("work", "work"), ("sweep", "work")}


@pytest.mark.parametrize("who", ["load", "tell", "alone", "embed", "work", "bundle"])
def test_none_can_write_tag_or_delete_a_payload(check, who):
    check(who, cannot=[*calls(CHANGE, MEMBER), *calls(DELETE, MEMBER)])


@pytest.mark.parametrize("who", ["validate", "load", "embed"])
def test_a_consumer_with_outputs_writes_its_manifest_and_reads_that_version(check, who):
    check(who, calls("s3:PutObject GetObjectVersion", outputs(who)), calls(DELETE, outputs(who)))


@pytest.mark.parametrize("who", ["operator", "reader", "sweep"])
def test_whoever_sees_a_status_can_count_members_and_parts(check, who):
    key = {"dynamodb:LeadingKeys": [f"{FOLDER}a.csv"]}
    can = [
        *calls("s3:ListBucketVersions", "{payloads}", {"s3:prefix": FOLDER}),
        *calls("dynamodb:BatchGetItem", every("ledger", "scan validate load"), key),
        *calls("dynamodb:Query", "{embed_ledger}", key),
    ]
    check(who, can)


def test_a_folder_lets_the_sweep_read_nothing_of_a_payload(check):
    check("sweep", cannot=calls(f"{READ_VERSION} GetObject", MEMBER))


def test_an_eraser_reaches_parts_and_a_waker_only_wakes_them(check):
    check("eraser", calls("dynamodb:Query UpdateItem", "{embed_ledger}"))
    blind = {"dynamodb:Attributes": WAKER_WRITES, "dynamodb:ReturnValues": "NONE"}
    can = [
        *projecting(WAKER_READS, "embed"),
        *calls("dynamodb:UpdateItem", "{embed_ledger}", blind),
        *calls("sqs:SendMessage", "{embed_queue}"),
    ]
    names = {"dynamodb:Attributes": ["key", "part_name"]}
    check("waker", can, calls(READ_ROWS, "{embed_ledger}", names))


def test_a_folder_hears_s3_and_its_upstreams_through_one_rule(stage, check):
    from_s3, commits = stage.pattern("load")["$or"]
    under = [{"prefix": "claims/drops/"}]
    assert from_s3 == stage.pattern("alone")
    assert from_s3["detail-type"] == ["Object Created", "Object Deleted"]
    assert from_s3["detail"]["object"]["key"] == under
    assert (commits["detail-type"], commits["detail"]["key"]) == (["Claim Done"], under)
    assert commits["detail"]["consumer"] == ["validate"]
    for name, upstream in (("tell", "load"), ("embed", "validate")):
        pattern = stage.pattern(name)
        assert (pattern["source"], pattern["detail"]["consumer"]) == (["claimcheck"], [upstream])
    assert stage.consumers["validate"].config.announce
    from_its_rule = {"aws:SourceArn": "{load_rule}"}
    sending = calls("sqs:SendMessage", "{load_queue} {load_dlq}", from_its_rule)
    check("events.amazonaws.com", sending)


def test_a_folder_or_parts_take_the_resources_and_alarms_of_any_consumer(stage):
    def kinds(name):
        own = (x for id, x in stage.template.resources.items() if id.startswith(f"Claims{name}"))
        return Counter(each["Type"] for each in own)

    assert kinds("Load") == kinds("Embed") == kinds("Validate")
    # A part's death counts in this metric, but only its file's letter may page anyone.
    assert '"Dead"' not in json.dumps(stage.template.of_type("CloudWatch::Alarm"))


def test_settings_leave_room_for_a_users_environment(stage):
    functions = stage.template.of_type("Lambda::Function").values()
    parameters = stage.template.of_type("SSM::Parameter").values()
    values = [x["Properties"]["Environment"]["Variables"] for x in functions]
    values += [x["Properties"]["Value"] for x in parameters]
    largest = max(_likely_size(stage.stack, each) for each in values)
    print(largest, "bytes")
    assert largest < MAX_SETTING_BYTES * 2 // 3
