"""The operator and the dead letters, when something else is going on too."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
from botocore.client import BaseClient

from claimcheck import Reject
from claimcheck.cli import dlq as commands
from claimcheck.client import Stage
from claimcheck.ledger import table
from claimcheck.ledger.events import Cause, Restart
from claimcheck.ledger.table import Ledger
from claimcheck.ops import dlq, scan
from claimcheck.stage import standings
from claimcheck.stage.queues import Depth, depth
from claimcheck.sweep import repairs
from tests.library.test_failures import raising
from tests.support.stage import invoke
from tests.support.sweeps import swept_by_the_handler

pytestmark = pytest.mark.usefixtures("deployment")
FIX = ["reconcile", "--older-than=0", "--fix", "--json"]


def kill(rig, name="a"):
    event = rig.put(key=f"claims/{name}.zip")
    rig.deliver(raising(Reject("bad")), event)
    return event


def queued(rig):
    return depth(rig.sqs, rig.config.queue_url).total


def swept():
    return swept_by_the_handler(older_than=0)["unfinished"]


def days_later(monkeypatch, module, days):
    clock = SimpleNamespace(time=lambda: time.time() + days * 86_400, monotonic=time.monotonic)
    monkeypatch.setattr(module, "time", clock)


def hide(rig, count):
    url = rig.config.dlq_url
    rig.sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=count, VisibilityTimeout=600)


@pytest.fixture
def impatient(monkeypatch):
    """Each look at the clock finds it ten seconds on."""
    ticks = iter(range(0, 10**6, 10))
    clock = SimpleNamespace(time=time.time, monotonic=lambda: next(ticks), sleep=lambda _: None)
    monkeypatch.setattr(scan, "time", clock)


def test_a_dead_version_is_not_unfinished_since_its_letter_speaks_for_it(rig):
    kill(rig)
    assert swept() == {}
    assert "or a dead letter" in rig.cli("reconcile", "--older-than=0").out
    rig.sqs.purge_queue(QueueUrl=rig.config.dlq_url)
    rig.cli("reconcile", "--older-than=0", expect=1)
    assert (swept(), rig.reasons()) == ({}, ["rejected"])


def test_status_advises_a_redrive_only_while_there_is_a_letter(rig, monkeypatch):
    def advice(name):
        (item,) = rig.cli("status", name, "--json", expect=None).items
        return item["state"], "dlq redrive" in item["next_step"], " replay " in item["next_step"]

    kill(rig, "a"), kill(rig, "b")
    assert advice("a") == ("dead", True, False)
    rig.cli("dlq", "redrive", "a")
    assert advice("a") == ("pending", False, False)
    rig.sqs.purge_queue(QueueUrl=rig.config.dlq_url)
    assert advice("b") == ("dead", False, True)
    rig.cli("dlq", "discard", "b", "--yes")  # with no letter left
    assert rig.cli("status", "b", "--json").items[0]["state"] == "discarded"


@pytest.mark.parametrize(
    "meanwhile", [["tag", "a", "--type=auto"], ["replay", "a", "--consumer=reader"]]
)
def test_a_claim_reopened_while_discard_waits_at_its_prompt_is_processed(
    rig, reader, monkeypatch, meanwhile
):
    event = kill(rig)
    monkeypatch.setattr(commands, "confirm", lambda *question: rig.cli(*meanwhile))
    assert "Left claims/a.zip alone" in rig.cli("dlq", "discard", "a", expect=1).err
    rig.deliver(reader, event)
    assert rig.row(event).state == "done"


def test_a_discard_that_races_a_worker_leaves_its_letter(rig):
    def discard_before_the_row_is_marked(call, parameters):
        del rig.intercepts["SendMessage"]
        call()
        rig.cli("dlq", "discard", "--yes", expect=1)

    rig.intercepts["SendMessage"] = discard_before_the_row_is_marked
    rig.intercepts["ChangeMessageVisibility"] = lambda call, _: call()
    assert (rig.row(kill(rig)).state, rig.reasons()) == ("dead", ["rejected"])


@pytest.mark.parametrize("flag", ["--yes", "--stale"])
def test_an_operators_fast_clock_does_not_make_a_new_letter_look_old(rig, flag):
    event = rig.put()
    ahead = Ledger(rig.dynamodb, rig.config, lambda: time.time() + 30)
    ahead.apply(row := rig.row(event), Restart(Cause.TAG, row))

    def discard_before_the_row_is_marked(call, parameters):
        del rig.intercepts["SendMessage"]
        call()
        rig.cli("dlq", "discard", flag, expect=None)

    rig.intercepts["SendMessage"] = discard_before_the_row_is_marked
    rig.intercepts["ChangeMessageVisibility"] = lambda call, _: call()
    rig.deliver(raising(Reject("bad")), event)
    assert (rig.row(event).state, rig.reasons()) == ("dead", ["rejected"])


def test_tag_hides_few_letters_and_one_that_it_leaves_cannot_discard_the_claim(rig, monkeypatch):
    for number in range(45):
        rig.sqs.send_message(QueueUrl=rig.config.dlq_url, MessageBody=str(number))
    event = kill(rig)
    real, received = scan.Scan._receive, []
    with monkeypatch.context() as patch:
        patch.setattr(scan.Scan, "_receive", lambda self: received.extend(x := real(self)) or x)
        assert "--stale" in rig.cli("tag", "a", "--type=auto").err
    assert len(received) == 30
    (letter,) = rig.cli("dlq", "list", "a", "--json", expect=1).items
    assert (letter["stale"], letter["state"]) == (True, "pending")
    assert len(rig.cli("dlq", "discard", "--stale", "--json").items) == 1
    assert (rig.row(event).state, depth(rig.sqs, rig.config.dlq_url).total) == ("pending", 45)


def test_replaying_finished_work_reads_no_letter(rig, reader, monkeypatch):
    rig.deliver(reader, rig.put())
    monkeypatch.delattr(scan.Scan, "_receive")
    rig.cli("replay", "a", "--consumer=reader")
    assert queued(rig) == 1


def test_two_lists_at_once_each_see_every_letter(rig, deployment, monkeypatch):
    for number in range(82):
        rig.sqs.send_message(QueueUrl=rig.config.dlq_url, MessageBody=str(number))
    monkeypatch.setattr(scan.random, "uniform", lambda *_: scan.random.random() / 5)
    (consumer,), _ = deployment.consumers, [deployment.client(x) for x in ("s3", "sqs")]
    with ThreadPoolExecutor(2) as pool:
        lists = pool.map(
            lambda _: dlq.list_letters(deployment, consumer, dlq.Selection(), print), "ab"
        )
        assert [(len(found), complete) for found, complete in lists] == [(82, True)] * 2


def test_letters_that_stay_hidden_are_listed_from_the_ledger_and_not_sent_again(rig, impatient):
    for name in "abc":
        kill(rig, name)
    hide(rig, 2)
    listed = rig.cli("dlq", "list", "--json", expect=1)
    assert (len(listed.items), "stayed hidden" in listed.err) == (3, True)
    assert ([x["sent"] for x in rig.cli(*FIX).items], queued(rig)) == ([False] * 3, 0)


def test_a_count_that_lags_does_not_end_a_scan(rig, monkeypatch):
    kill(rig)
    monkeypatch.setattr(scan, "depth", lambda *_: Depth(0, 0))
    real, empty = scan.Scan._receive, [[]]
    monkeypatch.setattr(scan.Scan, "_receive", lambda self: empty.pop() if empty else real(self))
    assert len(rig.cli("dlq", "list", "--json", expect=1).items) == 1


def test_an_interrupted_discard_says_what_it_had_done(rig):
    kill(rig, "a"), kill(rig, "b")
    real = BaseClient._make_api_call

    def interrupted(client, operation, parameters):
        if operation == "UpdateItem" and "claims/b" in json.dumps(parameters):
            raise KeyboardInterrupt
        return real(client, operation, parameters)

    with mock.patch.object(BaseClient, "_make_api_call", interrupted):
        assert "Discarded 1 claim of reader" in rig.cli("dlq", "discard", "-y", expect=130).out


def test_the_sweep_keeps_the_row_of_a_version_that_outlives_it(rig, reader, monkeypatch):
    event = rig.put()
    rig.deliver(reader, event)
    before = rig.row(event)
    swept()
    assert rig.row(event) == before
    for module in (repairs, table):
        days_later(monkeypatch, module, 55)
    swept()
    assert rig.row(event).expires_at > before.expires_at + 20 * 86_400


def test_a_version_whose_row_may_have_expired_is_sent_only_on_request(rig, monkeypatch):
    rig.put()
    days_later(monkeypatch, standings, 61)
    assert ("--include-old" in rig.cli(*FIX, expect=1).err, queued(rig)) == (True, 0)
    assert (rig.cli(*FIX, "--include-old").items[0]["sent"], queued(rig)) == (True, 1)


def test_reconcile_counts_one_version_as_a_number(rig):
    kill(rig)
    assert rig.cli("reconcile", "--older-than=0").out.splitlines()[-2].split() == [
        "reader",
        *"01001",
    ]


@pytest.mark.parametrize(
    ("age", "code"), [("900", 1), ("15m", 1), ("1h 30m", 0), ("-1", 2), ("soon", 2)]
)
def test_older_than_takes_seconds_or_an_age(rig, monkeypatch, age, code):
    rig.put()
    days_later(monkeypatch, standings, 1 / 24)
    rig.cli("reconcile", f"--older-than={age}", expect=code)


def test_a_discard_fails_if_its_letter_stays(rig):
    kill(rig, "a")
    real = BaseClient._make_api_call

    def refusing(client, operation, parameters):
        refused = {"Failed": [{"Id": "0", "Code": "InternalError"}]}
        return refused if operation == "DeleteMessageBatch" else real(client, operation, parameters)

    with mock.patch.object(BaseClient, "_make_api_call", refusing):
        assert "could not be deleted" in rig.cli("dlq", "discard", "-y", expect=1).err


def test_a_command_finds_the_apps_name_from_a_folder_inside_it(rig, tmp_path, monkeypatch):
    (tmp_path / "cdk.json").write_text('{"context": {"name": "app"}}')
    (tmp_path / "functions").mkdir()
    monkeypatch.chdir(tmp_path / "functions")
    assert invoke("dlq", "list", "--stage=test").code == 0
    assert list(Stage(stage="test").list()) == []
