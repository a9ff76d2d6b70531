"""A role with `mutable=False` is given nothing, and its owner is given all that it needs."""

import json
import re

import pytest

from claimcheck.model.config import EVENT_SOURCE
from tests.stacks.policies import cases
from tests.stacks.policies.account import ACCOUNT
from tests.stacks.policies.simulator import Call, calls
from tests.stacks.policies.stage import CODE, HERE
from tests.stacks.policies.test_other_accounts import holding, start

PAYLOAD = "{payloads}/claims/a.zip"
ROWS = {"dynamodb:LeadingKeys": ["claims/a.zip"]}
ANNOUNCING = cases.announcing(EVENT_SOURCE)
NEEDS = {
    "plain": [
        *calls("dynamodb:UpdateItem BatchGetItem", "{plain_ledger}"),
        *calls(cases.READ_VERSION, PAYLOAD),
        *calls("sqs:SendMessage", "{plain_queue} {plain_dlq}"),
        *calls("kms:Decrypt", "{key}"),
        *calls("xray:PutTraceSegments", "*"),
        *calls("sns:Publish", "{topic}"),  # a grant of the host's own
        *ANNOUNCING,
    ],
    "work": [*cases.polling("work"), *cases.FIND_STAGE, *ANNOUNCING],
    "machine": [*cases.polling("work"), *ANNOUNCING],
    "shipper": calls("logs:CreateLogStream PutLogEvents", "{work_stream}"),
    "waker": cases.WAKER.can,
    "producer": [*calls(cases.WRITE, PAYLOAD), *cases.FIND_BUCKET],
    "relay": calls("s3:ListMultipartUploadParts", PAYLOAD),
    "reader": calls("dynamodb:Query", "{plain_ledger} {work_ledger}", ROWS),
    "operator": calls("dynamodb:Scan", "{plain_ledger} {work_ledger}"),
    "eraser": calls("s3:DeleteObjectVersion", PAYLOAD),
}


@pytest.fixture(scope="module")
def account(synth, tmp_path_factory):
    host = start(tmp_path_factory.mktemp("immutable"), kms=True, private_network=True)
    cdk, claims = host.cdk, host.claims
    arns = {name: f"arn:aws:iam::{ACCOUNT}:role/{name}" for name in NEEDS}
    roles = {
        name: host.iam.Role.from_role_arn(host.stack, name, arn, mutable=False)
        for name, arn in arns.items()
    }
    claims.grant_operate(roles["operator"])  # before the consumers, which it must cover too
    tracing = cdk.aws_lambda.Tracing.ACTIVE
    plain = claims.add_consumer("plain", code=CODE, role=roles["plain"], tracing=tracing)
    work = claims.add_consumer("work", worker=True, role=roles["work"])
    (topic := cdk.aws_sns.Topic(host.stack, "Topic", enforce_ssl=True)).grant_publish(plain)
    work.grant_work(roles["machine"])
    work.grant_logging(roles["shipper"])
    plain.grant_wake(roles["waker"])
    claims.grant_upload(roles["producer"])
    claims.grant_relay(roles["relay"])
    claims.grant_status(roles["reader"])
    claims.grant_erase(roles["eraser"])
    names = {"topic": topic.topic_arn, "bus": f"arn:aws:events:{HERE}:event-bus/default"}
    for name, each in {"plain": plain, "work": work}.items():
        each.on_done("Done")
        names[f"{name}_queue"] = each.queue.queue_arn
        names[f"{name}_dlq"] = each.dead_letter_queue.queue_arn
        names[f"{name}_ledger"] = each.ledger.table_arn
    deployed = host.deploy(**arns, **names, work_log=work.log_group.log_group_arn)
    deployed.names["work_stream"] = deployed.names["work_log"].replace("*", "log-stream:a")
    return deployed


@pytest.mark.parametrize("who", NEEDS)
def test_the_role_gets_nothing_until_its_owner_attaches_what_synthesis_names(allows, account, who):
    assert account.identity_policies[account.names[who]] == []
    assert [call for call in NEEDS[who] if allows(account, who, call)] == []
    told = re.findall(rf"Host/{who} is immutable.*? output (\w+)", "\n".join(account.said))
    attached = holding(account, who, *map(account.policy_in, told))
    assert [call for call in NEEDS[who] if not allows(attached, who, call)] == []


def test_the_first_deploy_can_make_the_poller_before_the_owner_has_attached_anything(
    allows, account
):
    polling = calls("sqs:ReceiveMessage DeleteMessage GetQueueAttributes", "{plain_queue}")
    assert all(allows(account, "plain", call, inside=False) for call in polling)
    assert not allows(account, "plain", Call("sqs:ReceiveMessage", "{plain_dlq}"))
    template = account.template
    poller = template.resources[template.id("ClaimsPlainPoller")]
    assert template.id("ClaimsPlainQueuePolicy") in poller["DependsOn"]


def test_a_policy_that_is_attached_by_hand_does_not_block_a_destroy(account):
    outputs = account.template.json["Outputs"]
    for output in re.findall(r"is immutable.*? output (\w+)", "\n".join(account.said)):
        policy = account.template.resources[outputs[output]["Value"]["Ref"]]
        assert policy["DeletionPolicy"] == "RetainExceptOnCreate"


@pytest.mark.usefixtures("synth")
def test_each_consumer_may_invoke_a_function_that_was_granted_to_several(allows, tmp_path):
    from claimcheck.cdk.permissions import acknowledge

    host = start(tmp_path)
    helper = f"arn:aws:lambda:{HERE}:function:helper"
    function = host.cdk.aws_lambda.Function.from_function_arn(host.stack, "Helper", helper)
    arns = {name: f"arn:aws:iam::{ACCOUNT}:role/{name}" for name in ("first", "second")}
    for name, arn in arns.items():
        role = host.iam.Role.from_role_arn(host.stack, name, arn, mutable=False)
        function.grant_invoke(consumer := host.claims.add_consumer(name, worker=True, role=role))
        acknowledge(consumer, f"AwsSolutions-IAM5[Resource::{helper}:*]", "Its versions.")
    account = host.deploy(**arns)
    for who in arns:
        told = re.findall(rf"Host/{who} is immutable.*? output (\w+)", "\n".join(account.said))
        attached = holding(account, who, *map(account.policy_in, told))
        assert allows(attached, who, Call("lambda:InvokeFunction", helper))


@pytest.mark.usefixtures("synth")
def test_more_policies_than_one_role_can_hold_are_warned_of(tmp_path):
    host = start(tmp_path)
    for number in range(19):  # one role, imported anew each time
        role = host.role(f"arn:aws:iam::{ACCOUNT}:role/shared", mutable=False)
        host.claims.add_consumer(f"w{number}", worker=True, role=role)
    host.claims.grant_upload(role)
    host.claims.add_consumer("last", worker=True, role=role)
    host.claims.grant_upload(host.role(f"arn:aws:iam::{ACCOUNT}:role/other", mutable=False))
    (warning,) = [each for each in host.deploy().said if "claimcheck:managed-policies" in each]
    assert re.match(r"The role Host/R\d+ needs 21 managed policies.*Use more roles", warning)


@pytest.mark.usefixtures("synth")
def test_a_role_of_the_app_without_policy_updates_gets_none_from_another_stack(tmp_path):
    host = start(tmp_path)
    own = host.iam.Role(host.stack, "Frozen", assumed_by=host.iam.AccountRootPrincipal())
    more = host.cdk.Stack(host.app, "More", env={"account": ACCOUNT, "region": host.stack.region})
    host.claims.add_consumer("work", worker=True, role=own.without_policy_updates(), scope=more)
    host.claims.grant_operate(own.without_policy_updates())
    account = host.deploy(frozen=own.role_arn)
    assert account.identity_policies[account.names["frozen"]] == []
    resources = json.loads((tmp_path / more.template_file).read_text())["Resources"]
    assert "Frozen" not in json.dumps(resources)
