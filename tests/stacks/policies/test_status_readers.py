"""What `grant_status` allows and denies, put to the IAM simulator."""

import json

import pytest

from claimcheck.model.errors import SettingsError
from tests.stacks.conftest import Template
from tests.stacks.policies.account import Account
from tests.stacks.policies.cases import (
    CHANGE,
    DELETE,
    FIND_STAGE,
    NOBODY,
    READ,
    READ_VERSION,
    TROUBLE_INDEX,
    every,
)
from tests.stacks.policies.simulator import calls
from tests.stacks.policies.stage import CODE, HERE

NAMES = "plain late intake"
LEDGERS, DLQS, QUEUES = (every(kind, NAMES) for kind in ("ledger", "dlq", "queue"))
BUCKETS = "{payloads} {plain_output} {late_output}"
WEB, HR = "claims/web/a.csv", "claims/website/a.csv"


def outputs(key):
    return f"{{plain_output}}/{key}~0f/v1/out {{late_output}}/{key}~0f/v1/out"


def reading(key):
    return [
        *calls("s3:ListBucketVersions", BUCKETS, {"s3:prefix": key}),
        *calls("dynamodb:Query BatchGetItem", LEDGERS, {"dynamodb:LeadingKeys": [key]}),
        *calls(READ_VERSION, outputs(key)),
    ]


def start(folder, **settings):
    import aws_cdk as cdk
    from cdk_nag import AwsSolutionsChecks

    from claimcheck.cdk import ClaimCheck

    app = cdk.App(outdir=str(folder))
    cdk.Validations.of(app).add_plugins(AwsSolutionsChecks(app))  # a finding fails the synthesis
    stack = cdk.Stack(app, "Host")
    return cdk, app, stack, ClaimCheck(stack, "Claims", local=True, **settings)


def role(cdk, stack, name):
    return cdk.aws_iam.Role(stack, name, assumed_by=cdk.aws_iam.AccountRootPrincipal())


@pytest.fixture(scope="module")
def account(synth, tmp_path_factory):
    cdk, app, stack, claims = start(folder := tmp_path_factory.mktemp("readers"), kms=True)
    roles = {name: role(cdk, stack, name) for name in ("web", "second", "default")}
    added = {"plain": claims.add_consumer("plain", code=CODE, output=True)}
    claims.grant_status(roles["web"], prefix="claims/web/")
    claims.grant_status(roles["default"])
    added["late"] = claims.add_consumer("late", worker=True, output=True)
    added["intake"] = claims.add_intake("legacy")
    claims.grant_status(roles["second"], prefix="claims/web/")
    app.synth()
    names = {name: each.role_arn for name, each in roles.items()} | {
        "payloads": claims.bucket.bucket_arn,
        "key": claims.node.find_child("Storage").key.key_arn,
        "access_logs": "arn:aws:s3:::logs",
        "parameters": f"arn:aws:ssm:{HERE}:parameter/claimcheck/claimcheck/dev",
    }
    for name, each in added.items():
        names[f"{name}_ledger"] = each.ledger.table_arn
        names[f"{name}_queue"] = each.queue.queue_arn
        names[f"{name}_dlq"] = each.dead_letter_queue.queue_arn
        if each.output_bucket:
            names[f"{name}_output"] = each.output_bucket.bucket_arn
    return Account(Template(folder / stack.template_file), stack.resolve(names), {})


@pytest.mark.parametrize(
    ("who", "own", "other"), [("web", WEB, HR), ("second", WEB, HR), ("default", HR, "other/a")]
)
def test_a_reader_gets_statuses_and_outputs_under_its_prefix_and_no_more(
    allows, account, who, own, other
):
    rows, payload = {"dynamodb:LeadingKeys": [own]}, f"{{payloads}}/{own}"
    can = [
        *FIND_STAGE,
        *reading(own),
        *calls("sqs:GetQueueAttributes", DLQS),
        *calls("kms:Decrypt", "{key}"),
    ]
    cannot = [
        *reading(other),
        *calls("s3:ListBucketVersions", BUCKETS),
        *calls("s3:ListBucketVersions", BUCKETS, {"s3:prefix": "claims"}),
        *calls("dynamodb:BatchGetItem", LEDGERS, {"dynamodb:LeadingKeys": [own, other]}),
        *calls("dynamodb:Scan", LEDGERS),
        *calls("dynamodb:Query", f"{{plain_ledger}}/index/{TROUBLE_INDEX}", rows),
        *calls("dynamodb:UpdateItem PutItem DeleteItem", LEDGERS, rows),
        *calls(READ, payload),
        *calls(READ_VERSION, payload),
        *calls(CHANGE, f"{payload} {outputs(own)}"),
        *calls(DELETE, f"{payload} {outputs(own)}"),
        *calls("sqs:ReceiveMessage SendMessage DeleteMessage", f"{DLQS} {QUEUES}"),
        *calls("kms:GenerateDataKey Encrypt", "{key}"),
        *NOBODY,
    ]
    assert [call for call in can if not allows(account, who, call)] == []
    assert [call for call in cannot if allows(account, who, call)] == []
    statements = [
        x for each in account.identity_policies[account.names[who]] for x in each["Statement"]
    ]
    granted = {x for each in statements for x in listed(each["Action"])}
    assert granted == {call.action for call in can}


def listed(value):
    return value if isinstance(value, list) else [value]


def test_policies_follow_consumers_into_other_stacks_and_split(synth, tmp_path):
    cdk, app, home, claims = start(tmp_path)
    more, prefix = cdk.Stack(app, "More"), f"claims/{'p' * 600}/"
    with pytest.raises(SettingsError, match="prefix"):
        claims.grant_status(role(cdk, home, "Refused"), prefix="claims/*")
    claims.grant_status(role(cdk, home, "Api"), prefix=prefix)
    for number in range(6):
        claims.add_consumer(f"c{number}", worker=True, output=True, scope=more)
    app.synth()
    template = Template(tmp_path / more.template_file)
    policies = [x for id, x in template.of_type("IAM::ManagedPolicy").items() if "Status" in id]
    assert len(policies) > 1
    assert all(x["Properties"]["Roles"] and "DeletionPolicy" not in x for x in policies)
    assert all(json.dumps(policies).count(id) == 1 for id in template.of_type("DynamoDB::Table"))
    for stack in (home, more):
        written = json.loads((tmp_path / stack.template_file).read_text())
        assert not [id for id in written["Outputs"] if "Status" in id]
