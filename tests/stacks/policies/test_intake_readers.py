"""A consumer may read the ledgers of the intakes that feed it, and no uploader may write one."""

import json

import pytest

from claimcheck.model.config import INTAKES_VARIABLE
from tests.stacks.conftest import Template
from tests.stacks.policies.simulator import Call
from tests.stacks.policies.stage import CODE
from tests.stacks.policies.test_status_readers import start


@pytest.mark.parametrize(
    ("who", "may_read"), [("first", True), ("third", True), ("plain", False), ("producer", False)]
)
def test_only_a_consumer_of_an_intakes_claims_reads_its_ledger(deployed, allows, who, may_read):
    account = deployed()
    for call in (
        Call("dynamodb:BatchGetItem", "{intake_ledger}"),
        Call("ssm:GetParameter", "{parameters}/consumers/legacy"),
    ):
        assert allows(account, who, call) == may_read
    assert not allows(account, who, Call("dynamodb:UpdateItem", "{intake_ledger}"))


@pytest.mark.usefixtures("synth")  # for the worker that has loaded the CDK
def test_consumers_and_intakes_meet_in_any_order_and_any_stack(tmp_path):
    cdk, app, host, claims = start(tmp_path)
    other = cdk.Stack(app, "Other")
    role = cdk.aws_iam.Role(host, "Machine", assumed_by=cdk.aws_iam.AccountRootPrincipal())
    claims.add_consumer("before", code=CODE)
    worker = claims.add_consumer("work", worker=True, role=role)
    claims.add_intake("near")
    claims.add_intake("far", scope=other)
    claims.add_consumer("after", code=CODE, scope=other)
    app.synth()  # which a cycle or a finding of cdk-nag would stop

    home, away = (Template(tmp_path / each.template_file) for each in (host, other))
    for template in (home, away):
        functions = template.of_type("Lambda::Function").values()
        variables = [each["Properties"]["Environment"]["Variables"] for each in functions]
        assert [x[INTAKES_VARIABLE] for x in variables if INTAKES_VARIABLE in x] == ["near far"]
    assert worker.description["environment"] == {INTAKES_VARIABLE: "near far"}
    (far,) = [id for id in away.of_type("DynamoDB::Table") if "Far" in id]
    policies = [json.dumps(each) for each in home.of_type("IAM::Policy").values()]
    assert len([x for x in policies if f":table/Other-{far}-*" in x]) == 2
