"""A key that is overwritten ends on its newest file, on a function and on a worker."""

import json
import subprocess
import time

import boto3
import pytest

from claimcheck.stage.status import status
from tests.support.stage import CLAIMCHECK, Stage, eventually

LOADERS = ("function", "worker")
BACKFILLED = ("early-a", "early-b")


class Supplier:
    """Its file goes to both loaders, and each has its own row in the table."""

    def __init__(self, stage, name):
        self.stage, self.key = stage, f"suppliers/{name}/prices.csv"
        with stage.emulator.as_aws():
            self.table = boto3.Session().resource("dynamodb").Table("prices")
        self.ids = [{"id": f"{each} {self.key}"} for each in LOADERS]

    def upload(self, *prices):
        self.tell("runs", [], "if_not_exists(#a, :v)")
        files = [f"bolts,{price}\nnuts,{price}\n".encode() for price in prices]
        return [self.stage.put(self.key, each, type=None) for each in files]

    def tell(self, action, price, value=":v"):
        for each in self.ids:
            self.table.update_item(
                Key=each,
                UpdateExpression=f"SET #a = {value}",
                ExpressionAttributeNames={"#a": action},
                ExpressionAttributeValues={":v": price},
            )

    def rows(self):
        return [self.table.get_item(Key=each, ConsistentRead=True)["Item"] for each in self.ids]

    def reaches(self, *states):
        """In both loaders, oldest version first."""

        def look():
            found = status(self.stage.deployment, self.key)[::-1]
            return all([x.state for x in found if x.consumer == y] == [*states] for y in LOADERS)

        eventually(look, seconds=60)

    def ends_on(self, price):
        """Returns the prices that each loader ran, in order."""
        # Not until the queues are empty: a duplicate of a running check stays for a whole lease.
        eventually(lambda: {x.state for x in status(self.stage.deployment, self.key)} == {"done"})
        ran = []
        for row in self.rows():
            assert (row["bolts"], row["nuts"]) == (price, price)
            ran.append([each.removeprefix("start ") for each in row["runs"][::2]])
            assert row["runs"] == [f"{edge} {x}" for x in ran[-1] for edge in ("start", "end")]
        return ran


def upload_before_the_loaders_began(stage):
    """As if they were deployed afterwards: no check was sent, and their coverage is newer."""
    events, ssm = stage.client("events"), stage.client("ssm")
    rules = [
        x["Name"] for x in events.list_rules()["Rules"] if stage.bucket in x.get("EventPattern", "")
    ]
    assert len(rules) == len(LOADERS)
    for rule in rules:
        events.disable_rule(Name=rule)
    for name in BACKFILLED:
        Supplier(stage, name).upload(*"12345")
    time.sleep(1.1)  # a version's time is in whole seconds
    for each in ssm.get_parameters_by_path(Path="/claimcheck/prices/dev/coverage")["Parameters"]:
        ssm.put_parameter(Name=each["Name"], Value=each["Value"], Type="String", Overwrite=True)
    for rule in rules:
        events.enable_rule(Name=rule)


@pytest.fixture(scope="module")
def prices(host):
    stage = Stage(host, "prices")
    upload_before_the_loaders_began(stage)
    stage.deployment.refresh()
    with (host.folder / "prices-worker.log").open("w") as log:
        worker = subprocess.Popen(
            [*CLAIMCHECK, "work", "worker", "--name=prices", "--concurrency=2", "--grace=0"],
            cwd=host.folder.parents[1],
            env=host.environment | stage.keys_of("loader"),
            stdout=log,
            stderr=log,
        )
    yield stage
    worker.terminate()
    worker.wait()


def test_files_sent_back_to_back_each_run_once_in_order_and_hold_up_no_other_key(prices):
    held, other = Supplier(prices, "held"), Supplier(prices, "other")
    held.tell("hold", "1")
    held.upload(*"123")
    held.reaches("running", "waiting", "waiting")
    other.upload(*"12")
    other.reaches("done", "done")
    held.tell("hold", None)
    assert held.ends_on("3") == [[*"123"]] * 2
    assert other.ends_on("2") == [[*"12"]] * 2


def test_a_file_that_is_retrying_holds_up_the_next(prices):
    supplier = Supplier(prices, "flaky")
    supplier.tell("fail", "1")
    supplier.upload(*"12")
    eventually(lambda: all("end 1" in row["runs"] for row in supplier.rows()))
    supplier.tell("fail", None)
    for ran in supplier.ends_on("2"):
        assert (set(ran[:-1]), len(ran) > 2) == ({"1"}, True)


def redrive_as_the_console_does(stage, key):
    """The emulator has no StartMessageMoveTask, which moves a body with its attributes."""
    for config in map(stage.config, LOADERS):
        asked = {"QueueUrl": config.dlq_url, "MessageAttributeNames": ["All"], "WaitTimeSeconds": 5}
        (letter,) = stage.sqs.receive_message(**asked)["Messages"]
        assert key in letter["Body"]
        stage.sqs.send_message(
            QueueUrl=config.queue_url,
            MessageBody=letter["Body"],
            MessageAttributes=letter["MessageAttributes"],
        )
        stage.sqs.delete_message(QueueUrl=config.dlq_url, ReceiptHandle=letter["ReceiptHandle"])


def test_an_old_file_is_redriven_only_on_request_and_the_newest_then_runs_again(prices):
    supplier = Supplier(prices, "redriven")
    supplier.tell("reject", "1")
    supplier.upload(*"12")
    supplier.reaches("dead", "done")
    supplier.tell("reject", None)
    assert [x["overtaken"] for x in prices.letters(supplier.key)] == [True] * 2
    assert "Left 1 obsolete version" in prices.cli("dlq", "redrive", supplier.key).err
    redrive_as_the_console_does(prices, supplier.key)
    eventually(lambda: [x["reason"] for x in prices.letters(supplier.key)] == ["obsolete"] * 2)
    prices.cli("dlq", "redrive", supplier.key, "--obsolete")
    assert supplier.ends_on("2") == [[*"1212"]] * 2
    assert prices.letters(supplier.key) == []


def test_a_backfill_runs_each_keys_versions_once_and_oldest_first(prices):
    suppliers = [Supplier(prices, name) for name in BACKFILLED]
    assert [row["runs"] for each in suppliers for row in each.rows()] == [[]] * 4
    prices.cli("reconcile", "--older-than=0", "--fix")
    for each in suppliers:
        assert each.ends_on("5") == [[*"12345"]] * 2


def test_a_deleted_key_is_replayed_only_by_version_and_still_ends_on_the_newest(prices):
    supplier = Supplier(prices, "withdrawn")
    first, _ = supplier.upload(*"12")
    supplier.ends_on("2")
    prices.s3.delete_object(Bucket=prices.bucket, Key=supplier.key)
    assert "deleted" in prices.cli("status", supplier.key).out
    replay = ["replay", supplier.key, "--consumer=function"]
    refused = prices.cli(*replay, expect=None)
    assert (refused.code > 0, "--version-id" in refused.err) == (True, True)
    assert supplier.ends_on("2") == [[*"12"]] * 2
    prices.cli(*replay, f"--version-id={first}")
    assert supplier.ends_on("2") == [[*"1212"], [*"12"]]


def test_only_a_deploy_that_changes_a_consumers_coverage_moves_its_date(prices):
    def dates():
        prices.deployment.refresh()
        return [prices.deployment.consumer(each).covered_since for each in LOADERS]

    template = json.loads((prices.emulator.folder / "cdk.out/Prices.template.json").read_text())
    for id, resource in template["Resources"].items():
        if id.startswith("ClaimsWorkerCoverage"):
            resource["Properties"]["Value"] += " "
        if id.startswith("ClaimsFunctionFunction") and resource["Type"] == "AWS::Lambda::Function":
            resource["Properties"]["MemorySize"] += 1
    prices.s3.create_bucket(Bucket="templates")
    prices.s3.put_object(Bucket="templates", Key="prices", Body=json.dumps(template))
    before, stacks = dates(), prices.client("cloudformation")
    stacks.update_stack(
        StackName="Prices",
        TemplateURL=f"{prices.s3.meta.endpoint_url}/templates/prices",
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    waiting = {"Delay": 0.2, "MaxAttempts": 300}
    stacks.get_waiter("stack_update_complete").wait(StackName="Prices", WaiterConfig=waiting)
    after = dates()
    assert (after[0] == before[0], after[1] > before[1]) == (True, True)
