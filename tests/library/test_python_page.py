"""The programs of the recipes for a status API and a stage in memory, as they are written."""

import base64
import json
import subprocess
import sys

import pytest

from claimcheck import Reject
from tests.library.test_failures import raising
from tests.support.docs import block, write_block
from tests.support.fast_moto import shared_session


@pytest.fixture
def ask(rig):
    """The page's API, on a stage with the names that the page uses."""
    rig.configure(name="read", known_types=["invoice"], types=["invoice"], max_attempts=2)
    rig.publish()
    ssm = shared_session().client("ssm")
    for each in ssm.get_parameters_by_path(Path="/claimcheck/app/test", Recursive=True)[
        "Parameters"
    ]:
        name = each["Name"].replace("app/test", "billing/prod")
        ssm.put_parameter(Name=name, Value=each["Value"], Type="String")
    exec(block("docs/recipes/serve-a-status-api.md", "api.py"), api := {})

    def ask(method, path):
        reply = api["handler"]({"requestContext": {"http": {"method": method, "path": path}}}, None)
        return reply["statusCode"], json.loads(reply["body"])

    return ask


def post(rig, form, body=b"amount\n2.5\n"):
    """What S3 does with the form, which the stand-ins do not take over HTTP."""
    return rig.put(body, key=form["fields"]["key"], tags="claim-type=invoice")


@pytest.mark.slow
def test_each_form_is_for_a_new_id_under_the_prefix(ask):
    (code, form), (_, other) = ask("POST", "/"), ask("POST", "/")
    conditions = json.loads(base64.b64decode(form["fields"]["policy"]))["conditions"]
    assert (code, len(form["id"]), form["id"] != other["id"]) == (201, 32, True)
    assert {"key": f"claims/web/{form['id']}.csv"} in conditions


def test_the_api_follows_a_claim_from_its_form_to_its_newest_result(rig, ask, reader):
    _, form = ask("POST", "/")
    path = f"/{form['id']}"
    assert ask("GET", path) == (404, {"state": "not_uploaded"})
    for body in (b"first", b"the form again"):
        event = post(rig, form, body)
        assert ask("GET", path) == (202, {"state": "pending"})
        rig.deliver(reader, event)
        assert ask("GET", path) == (200, {"state": "done", "result": {"bytes": len(body)}})


def test_the_api_says_why_a_claim_was_rejected(rig, ask):
    _, form = ask("POST", "/")
    rig.deliver(raising(Reject("no amounts")), post(rig, form))
    why = {"state": "dead", "reason": "rejected", "detail": "no amounts"}
    assert ask("GET", f"/{form['id']}") == (200, why)


def test_the_api_stays_open_through_retries_and_hides_the_exception(rig, ask):
    _, form = ask("POST", "/")
    event, handler = post(rig, form), raising(OSError("password=secret"))
    rig.deliver(handler, event)
    assert ask("GET", f"/{form['id']}") == (202, {"state": "retrying"})
    rig.end_lease(event)
    rig.deliver(handler, event)
    why = {"state": "dead", "reason": "retries_exhausted", "detail": None}
    assert ask("GET", f"/{form['id']}") == (200, why)


@pytest.mark.parametrize("request_line", ["GET /", "GET /march", "GET /../a", f"PUT /{'a' * 32}"])
def test_the_api_looks_up_only_its_own_ids(rig, ask, request_line):
    rig.put(key="claims/web/march.csv")
    assert ask(*request_line.split()) == (404, {"error": "no such route"})


@pytest.mark.slow
def test_the_stack_signs_callers_in_and_grants_only_the_prefix(tmp_path):
    from aws_cdk import App, Stack, assertions, aws_iam, aws_lambda

    from claimcheck.cdk import ClaimCheck

    stack = Stack(App(outdir=str(tmp_path), context={"aws:cdk:bundling-stacks": []}), "Billing")
    api = aws_lambda.Function(
        stack,
        "Api",
        runtime=aws_lambda.Runtime.PYTHON_3_13,
        handler="index.handler",
        code=aws_lambda.Code.from_inline(block("docs/recipes/serve-a-status-api.md", "api.py")),
    )
    caller = aws_iam.Role(stack, "Caller", assumed_by=aws_iam.AccountRootPrincipal())
    claims = ClaimCheck(stack, "Claims", name="billing", stage="prod", types=["invoice"])
    claims.add_consumer("read", worker=True)
    exec(
        block("docs/recipes/serve-a-status-api.md", "In your stack"),
        {"claims": claims, "api": api, "caller": caller},
    )
    template = assertions.Template.from_stack(stack)
    template.has_resource_properties("AWS::Lambda::Url", {"AuthType": "AWS_IAM"})
    resources = template.to_json()["Resources"]
    role = stack.get_logical_id(api.role.node.default_child)
    managed = str(resources[role]["Properties"]["ManagedPolicyArns"])
    granted = str([x for id, x in resources.items() if id in managed or role in str(x)])
    for allowed in ("s3:PutObject", "dynamodb:Query", "claims/web/*"):
        assert allowed in granted
    assert "claims/*" not in granted


@pytest.mark.slow
def test_the_readmes_handler_passes_the_test_in_memory(tmp_path):
    write_block("README.md", "functions/read/handler.py", tmp_path)
    write_block("docs/recipes/test-a-stage.md", "test_read.py", tmp_path)
    (tmp_path / "functions" / "__init__.py").touch()
    script = "import test_read; test_read.test_a_bad_amount_dies()"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
