"""Deleting and erasing, each under the role that is meant for it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from claimcheck.stage.names import find_version
from claimcheck.stage.status import status
from tests.support.docs import block, commands
from tests.support.stage import Stage, eventually


@pytest.fixture
def ending(host):
    stage = Stage(host, "ending")
    stage.credentials["eraser"] = stage.keys_of("eraser")
    return stage


def stored(stage, bucket, prefix):
    return stage.s3.list_object_versions(Bucket=bucket, Prefix=prefix).get("Versions", [])


def test_the_sweep_command_deletes_through_the_state_machine(ending):
    ending.put("claims/done.csv", type="invoice")
    ending.settled("done.csv", "a")
    swept = ending.cli("sweep", "--time-limit=0", "--json").json
    assert (swept["deleted"], stored(ending, ending.bucket, "claims/done")) == (1, [])
    (shown,) = ending.cli("status", "done", "--json").items
    assert (shown["state"], shown["payload_readable"]) == ("done", False)

    ending.put("claims/next.csv", type="invoice")
    ending.settled("next.csv", "a")
    (as_written,) = commands(block("docs/explanations/the-sweep.md", "claimcheck sweep"))
    assert ending.cli(*as_written).out == "Deleted 1 payload.\nNothing is unfinished.\n"
    assert stored(ending, ending.bucket, "claims/next") == []


def test_erasing_during_a_handler_with_a_letter_and_a_duplicate_to_come(ending, tmp_path):
    config = ending.config("a")
    ending.put("claims/7f3a.zip", type="invoice&reject=a")
    ending.settled("7f3a.zip", "a")
    ending.put("claims/7f3a.zip", bytes(gate := tmp_path / "gate"), type="invoice&gated=1")
    eventually(lambda: status(ending.deployment, "7f3a.zip")[0].state == "running")
    check = find_version(ending.deployment, "7f3a.zip").check

    def let_it_write_once_fenced():
        eventually(lambda: ending.deployment.consumer("a").ledger.row(check).state == "erased")
        gate.touch()

    with ThreadPoolExecutor() as pool:
        pool.submit(let_it_write_once_fenced)
        receipt = ending.cli("erase", "7f3a", "--yes", "--json", who="eraser")
    assert "Waiting" in receipt.err
    assert {x["kind"] for x in receipt.json["deleted"]} == {"payload", "output", "row", "letter"}
    ending.sqs.send_message(QueueUrl=config.queue_url, MessageBody=check.to_body())
    eventually(lambda: not ending.depth(config.queue_url))
    assert [stored(ending, x, "claims/7f3a") for x in (ending.bucket, config.output_bucket)] == [
        [],
        [],
    ]
    rows = ending.cli("status", "7f3a.zip", "--json").items
    assert ([(x["state"], x["result"]) for x in rows], ending.letters()) == (
        [("erased", None)] * 2,
        [],
    )


def test_an_operator_cannot_erase(ending):
    ending.put("claims/mine.csv", type="invoice&reject=a")
    ending.settled("mine.csv", "a")
    assert "access denied" in ending.cli("erase", "mine", "--yes", expect=1).err
    assert ending.settled("mine.csv", "a")[0].state == "dead"
    ending.cli("erase", "mine", "--yes", who="eraser")
