"""The constructs inside someone else's app."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.docs import write_block
from tests.support.projects import write
from tests.support.stage import CLAIMCHECK, Stage, deployed, eventually

INVOICE = b"item,amount\nbolts,2.5\nnuts,4\n"


def upload_from_the_api(stage, key):
    request = {"Bucket": stage.bucket, "Key": key, "Body": INVOICE.decode()}
    payload = json.dumps(request | {"Tagging": "claim-type=invoice"})
    return json.load(stage.client("lambda").invoke(FunctionName="api", Payload=payload)["Payload"])


def test_a_consumer_reads_a_secret_and_writes_to_the_hosts_table(host):
    papers = Stage(host, "papers")
    version = upload_from_the_api(papers, "claims/web/march.csv")
    papers.settled("claims/web/march.csv", "record")
    (item,) = papers.cli("status", "claims/web/march.csv", "--json").items
    assert (item["state"], item["version_id"]) == ("done", version)
    dynamodb = papers.client("dynamodb")
    (table,) = [x for x in dynamodb.list_tables()["TableNames"] if x.startswith("Host-Table")]
    (row,) = dynamodb.scan(TableName=table)["Items"]
    assert (row["key"]["S"], len(row["signature"]["S"])) == ("claims/web/march.csv", 64)
    (kept,) = dynamodb.scan(TableName=papers.config("record").table)["Items"]
    assert "expires_at" not in kept  # the host's objects may live for ever
    assert "AccessDenied" in upload_from_the_api(papers, "claims/other.csv")["errorMessage"]
    assert papers.cli("info", "--json").json["consumers"].keys() == {"record"}


def test_a_second_stage_in_the_stack_has_its_own_claims(host):
    billing, papers = Stage(host, "billing"), Stage(host, "papers")
    upload_from_the_api(billing, "claims/june.csv")
    assert billing.settled("june", "read")[0].result == {"total": 6.5}
    assert billing.cli("info", "--json").json["consumers"].keys() == {"read", "legacy"}
    assert "no claim" in papers.cli("status", "june", expect=1).err


FORTY = """
import aws_cdk as cdk
from cdk_nag import AwsSolutionsChecks
from claimcheck.cdk import ClaimCheck

app, env = cdk.App(), cdk.Environment(account="000000000000", region="us-east-1")
first, second = (cdk.Stack(app, name, env=env) for name in ("ManyFirst", "ManySecond"))
many = ClaimCheck(first, "Claims", name="many", types=["invoice"])
many.grant_operate(cdk.aws_iam.User(first, "OnCall", user_name="on-call"))
for number in range(40):
    many.add_consumer(
        f"step-{number}",
        code="functions/read",
        prefix=f"claims/{number}-",
        output=number % 10 == 0,
        scope=first if number < 20 else second,
    )
cdk.Validations.of(app).add_plugins(AwsSolutionsChecks(app))
app.synth()
"""


@pytest.mark.scale
def test_forty_consumers_in_two_stacks_are_found_swept_and_operated(tmp_path):
    write(tmp_path, {"infra.py": FORTY, "cdk.json": json.dumps({"app": "python3 infra.py"})})
    write_block("README.md", "functions/read/handler.py", tmp_path)
    write(tmp_path, {"functions/read/aws-services.txt": "s3"})  # unpacks faster
    with deployed(tmp_path) as emulator:
        many = Stage(emulator, "many")
        many.credentials["operator"] = many.keys_of("on-call")
        assert len(many.cli("info", "--json").json["consumers"]) == 40
        for number in (3, 38):
            many.put(f"claims/{number}-a.csv", INVOICE, "invoice")
            assert many.settled(f"{number}-a.csv", f"step-{number}")[0].result == {"total": 6.5}
        many.cli("pause", "step-39")
        many.put("claims/39-a.csv", INVOICE, "invoice")
        assert many.sweep()["unfinished"] == {"step-39": 1}


def test_the_hosts_template_passes_cfn_lint(host):
    """cdk-nag has passed already, or the app would not have deployed."""
    path = host.folder / "cdk.out" / "Host.template.json"
    # The host's own VPC names its zones, as CDK does in any stack with an `env`.
    lint = [sys.executable, "-c", "from cfnlint.runner import main; main()", "-i", "W3010", "-t"]
    done = subprocess.run([*lint, path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_dev_stands_in_for_a_function_and_a_worker_runs_under_its_grant(host):
    stage, app = Stage(host, "outside"), host.folder.parents[1]

    def start(*arguments, env):
        command = [*CLAIMCHECK, *arguments, "--name=outside"]
        return subprocess.Popen(
            command, cwd=app, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def paused():
        return stage.cli("info", "--json").json["consumers"]["local"]["paused"]

    worker = start("work", "long", env=host.environment | stage.keys_of("machine"))
    dev = start("dev", "local", env=host.environment)
    try:
        eventually(paused)
        stage.put("claims/a")
        assert "waiting for checks" in worker.stdout.readline()
        (last,) = stage.settled("a", "long")
    finally:
        for each in (worker, dev):
            each.terminate()
        said = [each.communicate()[0] for each in (worker, dev)]
    assert re.fullmatch(r"long-\w+\(local-\w+\(\)\)", last.result), said
    assert all(x in said[1] for x in ("claimcheck resume local", 'claims/a: done "local-'))
    assert (paused(), stage.outcomes("local")) == (False, [])
    assert "its workers" in stage.cli("pause", "long", expect=1).err
