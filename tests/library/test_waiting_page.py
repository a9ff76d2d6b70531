"""The programs of the recipes for rates, polling and callbacks, as they are written."""

import re
import sys
import time
from datetime import datetime
from email.utils import formatdate
from unittest import mock

import boto3
import pytest
import urllib3

from claimcheck.testing import Stage
from tests.support.docs import block

DAY = 86_400


@pytest.fixture
def stage():
    return Stage()


@pytest.fixture
def service(monkeypatch):
    """Both the page's own client, and any that boto3 makes for it."""
    fake = mock.Mock()
    monkeypatch.setitem(sys.modules, "service", fake)
    return fake


@pytest.fixture
def start(stage, service):
    def start(source, **options):
        with (
            mock.patch.object(boto3, "client", return_value=service),
            mock.patch("claimcheck.client.Stage", return_value=stage) as made,
        ):
            exec(source, program := {})
        made.side_effect = AssertionError("each wake would read SSM again")
        stage.add_consumer("ask", program["handler"], **options)
        stage.upload(b"one\ntwo\n", key="claims/march/a.csv")
        stage.settle(seconds=5)
        return program

    return start


def standing(stage):
    (status,) = stage.status("claims/march/a.csv")
    return status.state, status.attempts, status.result


@pytest.mark.parametrize(
    ("header", "seconds"), [("120", 120), ("a date", 600), ("soon", 14), (None, 14)]
)
def test_retry_after_is_honoured(stage, start, monkeypatch, header, seconds):
    if header == "a date":
        header = formatdate(time.time() + seconds, usegmt=True)
    refusal = urllib3.HTTPResponse(status=429, headers={"Retry-After": header} if header else {})
    replies = [refusal, urllib3.HTTPResponse(b'{"pages": 2}', status=200)]
    monkeypatch.setattr(urllib3, "request", mock.Mock(side_effect=replies))
    monkeypatch.setenv("URL", "http://127.0.0.1/")
    start(block("docs/recipes/keep-to-a-rate.md", "retry_after.py"))
    due = datetime.fromisoformat(stage.status("claims/march/a.csv")[0].deferred_until)
    assert seconds - 30 < (due - stage.now).total_seconds() <= seconds
    stage.settle()
    assert standing(stage) == ("done", 1, {"pages": 2})


@pytest.mark.parametrize(("end", "state"), [(("done", 7), "done"), (("failed", None), "dead")])
def test_a_job_is_started_once_and_polled_until_it_ends(stage, start, service, end, state):
    service.start.return_value = "job 1"
    service.look.side_effect = [*[("running", None)] * 20, end]
    start(block("docs/recipes/poll-a-job.md", "poll.py"))
    stage.settle()
    assert standing(stage) == (state, 1, end[1])
    textract = boto3.client("textract").meta.service_model.shape_for("ClientRequestToken").metadata
    once = service.start.call_args.kwargs["once"]
    assert len(once + "000") <= textract["max"]  # even in its thousandth run
    assert re.fullmatch(textract["pattern"], once)
    assert (service.start.call_count, service.look.call_args_list) == (1, [mock.call("job 1")] * 21)


def test_a_callback_is_asked_for_once_and_may_come_twice(stage, start, service):
    program = start(block("docs/recipes/take-a-callback.md", "callback.py"))
    stage.settle(seconds=2 * DAY)
    assert (standing(stage), service.ask.call_count) == (("deferred", 0, None), 1)
    for approved in (False, True):
        program["on_reply"](service.ask.call_args.kwargs["reply_to"], approved)
        stage.settle(seconds=2)
        assert standing(stage) == ("done", 1, {"approved": False})
