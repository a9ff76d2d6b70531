"""The table in docs/reference/security.md, put to an IAM simulator with the real policies."""

import re
from dataclasses import replace

import pytest

from claimcheck.ledger.codec import LARGE, SMALL
from tests.stacks.conftest import ROOT
from tests.stacks.policies import stage
from tests.stacks.policies.account import ACCOUNT
from tests.stacks.policies.cases import DELETE, EU, NOBODY, PAYLOADS, RIGHTS, ROWS
from tests.stacks.policies.ledger_writes import waking
from tests.stacks.policies.simulator import Call, calls

USE_KEY = calls("kms:Decrypt GenerateDataKey DescribeKey", "{key}")
MANAGE_KEY = calls("kms:PutKeyPolicy CreateGrant DisableKey ScheduleKeyDeletion", "{key}")
EVENTBRIDGE = "events.amazonaws.com"


@pytest.fixture(params=["plain", "kms", "private_network", "kms+private_network"])
def account(request, deployed):
    return deployed(kms="kms" in request.param, private_network="private" in request.param)


def expected(account, who):
    rights = RIGHTS[who]
    can, cannot = [*rights.can], [*rights.cannot, *NOBODY]
    if account.settings["kms"]:
        (can if rights.uses_key else cannot).extend(USE_KEY)
        cannot += MANAGE_KEY
    return can, cannot


def test_each_row_of_the_table_has_cases():
    section = (ROOT / "docs/reference/security.md").read_text().split("## Who can do what")[1]
    _, *rows = re.findall(r"^\| *([^|:]*\w)", section.split("\n## ")[0], re.MULTILINE)
    assert sorted(rows) == sorted(ROWS)
    assert all(rights.can and rights.cannot for rights in RIGHTS.values())


@pytest.mark.parametrize("who", RIGHTS)
def test_a_role_can_do_what_its_row_says_and_no_more(allows, account, who):
    can, cannot = expected(account, who)
    assert [call for call in can if not allows(account, who, call)] == []
    assert [call for call in cannot if allows(account, who, call)] == []


def test_no_role_and_no_granted_action_is_without_a_case(account):
    roles = {account.names[who] for who in (*RIGHTS, "administrator", "stranger")}
    assert {arn for arn in account.identity_policies if arn not in roles} == set()
    for who in RIGHTS:
        granted = set()
        for policy in account.identity_policies[account.names[who]]:
            for each in policy["Statement"]:
                granted |= (
                    {each["Action"]} if isinstance(each["Action"], str) else {*each["Action"]}
                )
        untried = granted - {call.action for call in expected(account, who)[0]}
        # Lambda's own calls, to join a VPC.
        assert {action for action in untried if not action.startswith("ec2:")} == set(), who


def deleters(allows, account):
    deleting = calls(DELETE, PAYLOADS)
    return {who for who in RIGHTS if any(allows(account, who, call) for call in deleting)}


def test_only_the_sweep_and_an_eraser_can_delete_a_payload_in_our_bucket(allows, deployed):
    assert deleters(allows, deployed()) == {"sweep", "eraser"}


def test_only_an_eraser_can_delete_a_payload_in_an_existing_bucket(allows, deployed, tmp_path):
    account = stage.deploy(tmp_path, existing_bucket=True)
    assert deleters(allows, account) == {"eraser"}
    assert allows(account, "sweep", Call("s3:ListBucketVersions", "{payloads}"))


def test_the_sweep_can_write_only_its_own_attributes(allows, deployed):
    def writable(name):
        named = {"dynamodb:Attributes": ["key", "version_id", name]}
        return allows(deployed(), "sweep", Call("dynamodb:UpdateItem", "{plain_ledger}", named))

    assert {name for name in [*SMALL, *LARGE] if writable(name)} == {
        *("key", "version_id", "revision", "expires_at", "sealed_until"),
        *("reason", "owed", "repaired_at", "uploaded"),
    }


def test_a_step_can_name_no_private_attribute_of_an_earlier_ancestor(allows, deployed):
    def readable(name):
        asked = {"dynamodb:Select": "SPECIFIC_ATTRIBUTES", "dynamodb:Attributes": ["key", name]}
        return allows(deployed(), "third", Call("dynamodb:BatchGetItem", "{first_ledger}", asked))

    denied = {name for name in [*SMALL, *LARGE] if not readable(name)}
    of_sets = {"manifest", "written_manifest", "part_name"}
    assert denied == {"result", "outputs", "note", "answer", "written", *of_sets}


def test_a_waker_can_answer_and_can_neither_decide_a_run_nor_read_what_is_private(allows, deployed):
    read, write = waking(2, "{}", "{plain_ledger}")

    def allowed(call, key, value):
        context = call.context | {f"dynamodb:{key}": value}
        return allows(deployed(), "waker", replace(call, context=context))

    def names(call):
        return {name for name in [*SMALL, *LARGE] if allowed(call, "Attributes", ["key", name])}

    assert names(write) == set(write.context["dynamodb:Attributes"])
    assert names(write).isdisjoint({"state", "reruns", "revision", "result", "note", "outputs"})
    assert names(read) == set(read.context["dynamodb:Attributes"])
    assert names(read).isdisjoint({"result", "note", "answer", "outputs", "detail"})
    assert not allowed(read, "Select", "ALL_ATTRIBUTES")
    kinds = ("NONE", "ALL_OLD", "ALL_NEW", "UPDATED_OLD", "UPDATED_NEW")
    assert [kind for kind in kinds if allowed(write, "ReturnValues", kind)] == ["NONE"]


def test_no_resources_policy_lets_a_stranger_in(allows, account):
    tried = {repr(call): call for who in RIGHTS for call in expected(account, who)[0]}
    assert [call for call in tried.values() if allows(account, "stranger", call)] == []


def test_plain_http_is_refused(allows, account):
    for action, resource in [
        ("s3:GetObjectVersion", EU),
        ("s3:GetObjectVersion", "{plain_output}/a.json"),
        ("sqs:SendMessage", "{plain_queue}"),
        ("sqs:ReceiveMessage", "{plain_dlq}"),
    ]:
        assert allows(account, "administrator", Call(action, resource))
        insecure = Call(action, resource, {"aws:SecureTransport": "false"})
        assert not allows(account, "administrator", insecure)


@pytest.mark.parametrize("queue", ["{plain_queue}", "{plain_dlq}"])
def test_eventbridge_sends_only_for_the_queues_own_rule(allows, account, queue):
    for rule, allowed in (("{plain_rule}", True), ("{first_rule}", False)):
        call = Call("sqs:SendMessage", queue, {"aws:SourceArn": rule})
        assert allows(account, EVENTBRIDGE, call) == allowed


@pytest.mark.parametrize("service", [EVENTBRIDGE, "cloudwatch.amazonaws.com", "ses.amazonaws.com"])
@pytest.mark.parametrize("source", [ACCOUNT, "999999999999"])
def test_the_key_serves_two_services_for_this_account(allows, deployed, service, source):
    for call in calls("kms:Decrypt GenerateDataKey", "{key}", {"aws:SourceAccount": source}):
        allowed = source == ACCOUNT and not service.startswith("ses")
        assert allows(deployed(kms=True), service, call) == allowed
