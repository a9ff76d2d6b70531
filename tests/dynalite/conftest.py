import itertools
import subprocess
from pathlib import Path

import boto3
import pytest

from tests.dynalite.replaying import Dynalite

HERE = Path(__file__).parent
_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def client():
    if not (HERE / "node_modules").is_dir():
        pytest.fail("dynalite is missing: run `make dynalite`", pytrace=False)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["node", HERE / "serve.mjs"], text=True, **pipes) as process:
        yield boto3.client(
            "dynamodb",
            endpoint_url=f"http://127.0.0.1:{int(process.stdout.readline())}",
            region_name="us-east-1",
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
        )


@pytest.fixture(scope="module")
def schema():
    """The keys and the index that the construct gives a ledger."""
    from aws_cdk import App, Stack
    from aws_cdk.assertions import Template

    from claimcheck.cdk import ClaimCheck

    stack = Stack(App(), "Host")
    ClaimCheck(stack, "Claims", local=True).add_consumer("work", worker=True)
    (table,) = Template.from_stack(stack).find_resources("AWS::DynamoDB::Table").values()
    parts = ("KeySchema", "AttributeDefinitions", "GlobalSecondaryIndexes", "BillingMode")
    return {name: table["Properties"][name] for name in parts}


@pytest.fixture
def dynalite(client, schema):
    name = f"ledger-{next(_NUMBERS)}"
    client.create_table(TableName=name, **schema)
    client.get_waiter("table_exists").wait(TableName=name, WaiterConfig={"Delay": 0.1})
    return Dynalite(client, name)
