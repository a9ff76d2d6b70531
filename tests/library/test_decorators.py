"""Powertools' decorators beside `@consumer`, wherever a handler is loaded."""

import json
import logging
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import pytest
from aws_lambda_powertools import Metrics

from claimcheck import ClaimCheckError, Reject, testing
from claimcheck.model.config import HANDLER_VARIABLE
from claimcheck.runtime import start
from claimcheck.runtime.entry import load
from claimcheck.runtime.worker import child_main
from claimcheck.runtime.worker.child import Program
from tests.library.test_running import own_imports
from tests.support.rig import sqs_record
from tests.support.stage import invoke

PATH = "functions.mine.handler.handler"
LOG, METRICS = "@logger.inject_lambda_context", "@metrics.log_metrics"
ORDER = "goes above @consumer"
SOURCE = """
from aws_lambda_powertools import Logger, Metrics
from claimcheck import Reject, consumer

logger, metrics = Logger(service="mine"), Metrics(namespace="mine", service="mine")

{}
def handler(claim):
    if not claim.size:
        raise Reject("empty")
    logger.info("counting")
    metrics.add_metric("Counted", "Count", claim.size)
    return claim.size
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    def handler(*decorators):
        Path("functions/mine/handler.py").write_text(SOURCE.format("\n".join(decorators)))

    monkeypatch.chdir(tmp_path)
    Path("functions/mine").mkdir(parents=True)
    Path("cdk.json").write_text("{}")
    with own_imports():
        yield handler
    logging.root.manager.loggerDict.pop("mine", None)  # or it would keep this test's stdout
    Metrics().clear_metrics()  # every instance shares them


def outcome(rig, event):
    row = rig.row(event)
    return row.result if row.state == "done" else row.detail


def in_lambda(rig, body, monkeypatch):
    monkeypatch.setenv(HANDLER_VARIABLE, PATH)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("functions/__init__.py").touch()
    with suppress(ClaimCheckError):  # a function that cannot start also fails its invocation
        rig.deliver(start.handler, event := rig.put(body))
    return outcome(rig, event)


def in_the_command(rig, body, monkeypatch):
    Path("payload").write_bytes(body)
    ran = invoke("run", "mine", "payload", "--json")
    print(ran.err)
    return ran.json["error"] if ran.code else ran.json["result"]


def in_a_test(rig, body, monkeypatch):
    try:
        return testing.run(load(PATH, Path.cwd()), body).result
    except (ClaimCheckError, Reject) as error:
        return str(error)


def in_a_worker(rig, body, monkeypatch):
    event = rig.put(body)
    program = Program(rig.config, Path.cwd(), PATH)
    job = sqs_record(json.dumps(event)), 2**31, "token"
    channel = mock.Mock(**{"recv.side_effect": [program, job, EOFError]})
    # A child replaces both streams.
    with suppress(EOFError), redirect_stdout(sys.stdout), redirect_stderr(sys.stderr):
        child_main._serve(channel)
    return channel.send.call_args_list[0].args[0] or outcome(rig, event)


EVERYWHERE = pytest.mark.parametrize("handle", [in_lambda, in_the_command, in_a_test, in_a_worker])


@pytest.mark.variations
@EVERYWHERE
@pytest.mark.parametrize("above", [[], [LOG], [METRICS], [LOG, METRICS]], ids=" ".join)
def test_decorators_above_consumer_run(rig, write, monkeypatch, capfd, handle, above):
    write(*above, "@consumer")
    assert handle(rig, b"four", monkeypatch) == 4
    said = [json.loads(x) for x in capfd.readouterr().out.splitlines() if x.startswith("{")]
    (line,) = (each for each in said if each.get("message") == "counting")
    assert ("function_request_id" in line) == (LOG in above)
    if METRICS in above:
        assert [each["Counted"] for each in said if "Counted" in each] == [[4]]


@EVERYWHERE
@pytest.mark.filterwarnings("ignore:No application metrics")
def test_a_rejection_passes_through_them(rig, write, monkeypatch, handle):
    write(LOG, METRICS, "@consumer")
    assert handle(rig, b"", monkeypatch) == "empty"


@EVERYWHERE
@pytest.mark.parametrize("below", [LOG, METRICS])
def test_one_below_consumer_is_refused_with_the_right_order(rig, write, monkeypatch, handle, below):
    write("@consumer", below)
    assert ORDER in handle(rig, b"four", monkeypatch)
