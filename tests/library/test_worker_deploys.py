"""What a running worker makes of a deploy and of its shell, and a poller that is changing state."""

import json
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from botocore.exceptions import ClientError

from claimcheck import consumer
from claimcheck.cli import working
from claimcheck.runtime.worker import supervisor
from claimcheck.stage import deployment as deployments
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.queues import set_polling
from tests.support.rig import aws_error


@pytest.fixture
def worker(rig, deployment, monkeypatch, tmp_path):
    """A real supervisor, whose children only record the program that each check ran under."""
    seen = SimpleNamespace(ran=[], receives=[], during=lambda: None)

    class Child:
        def __init__(self, program):
            self.program, self.alive = program, True
            self.channel = mock.Mock(**{"send.side_effect": self.handle, "recv.return_value": None})

        def handle(self, job):
            seen.during()
            seen.receives.append(job[0]["attributes"]["ApproximateReceiveCount"])
            seen.ran.append(self.program)

        def wait_until_ready(self):
            pass

        def kill(self):
            self.alive = False

    def until(count):
        deadline = time.monotonic() + 10
        while len(seen.ran) < count:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return seen.ran[count - 1]

    def send():
        count = len(seen.ran) + 1
        rig.sqs.send_message(QueueUrl=rig.config.queue_url, MessageBody=json.dumps(rig.put()))
        return until(count)

    @contextmanager
    def running(**overrides):
        program, latest = working._programs(deployment, deployment.consumers[0], None, overrides)
        made = working._supervisor(deployment, program, latest)
        real = deployment.client("sqs")
        made._receiving = SimpleNamespace(
            receive_message=real.receive_message,
            get_queue_attributes=lambda **_: {"Attributes": {"QueueArn": "arn"}},
        )
        thread = threading.Thread(target=made.run, args=[3])
        thread.start()
        try:
            yield seen
        finally:
            made.stop(0)
            thread.join()

    seen.send, seen.until = send, until
    monkeypatch.setattr(working, "locate", lambda *_: (tmp_path, "handler.handler"))
    monkeypatch.setattr(supervisor, "Child", Child)
    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0)
    monkeypatch.setattr(supervisor, "FRESH_SECONDS", 0)
    return running


def test_the_consumers_variable_wins_over_the_shell_and_the_flag_over_both(worker, monkeypatch):
    monkeypatch.setattr(Deployment, "environment_of", lambda *_: {"A": "own", "B": "own"})
    monkeypatch.setenv("A", "shell")
    with worker(B="flag") as seen:
        variables = seen.send().environment
    assert (variables["A"], variables["B"]) == ("own", "flag")


def test_the_first_check_after_a_deploy_runs_with_its_new_type(rig, worker):
    with worker() as seen:
        assert "pet" not in seen.send().config.known_types
        rig.configure(known_types=["auto", "pet"])
        rig.publish()
        assert "pet" in seen.send().config.known_types
    assert seen.receives == ["1", "1"]


def test_a_new_coverage_date_replaces_the_children_that_keep_the_old_one(rig, worker):
    rig.configure(versions="latest")
    rig.publish()
    with worker() as seen:
        before = seen.send()
        rig._coverage.clear()
        rig.publish()
        assert seen.send().covered_since > before.covered_since


def test_a_job_that_outlasts_the_deploy_of_a_later_step_returns_to_be_announced(rig, worker):
    def deploy():
        rig.config = replace(rig.config, announce=True)
        rig.publish()

    with worker() as seen:
        seen.during = deploy
        seen.send()
        assert [seen.ran[0].config.announce, seen.until(2).config.announce] == [False, True]


def test_a_duplicate_announces_what_was_committed_before_there_was_a_later_step(rig, reader):
    event, announced = rig.put(), []
    assert rig.deliver(reader, event)
    rig.configure(announce=True)
    rig.intercepts["PutEvents"] = lambda _, x: announced.append(x) or {"FailedEntryCount": 0}

    assert rig.deliver(consumer(lambda claim: pytest.fail("it ran again")), event)
    assert len(announced) == 1


def test_a_failed_read_stops_nothing_and_reads_are_spaced(worker, monkeypatch):
    reread = mock.Mock(side_effect=aws_error("ThrottlingException"))
    monkeypatch.setattr(Deployment, "reread", reread)
    monkeypatch.setattr(supervisor, "FRESH_SECONDS", 3600)
    with worker() as seen:
        for _ in range(3):
            seen.send()
    assert reread.call_count == 1


@pytest.mark.parametrize("enabled", [True, False])
def test_pausing_and_resuming_wait_for_a_poller_that_is_changing(deployment, monkeypatch, enabled):
    monkeypatch.setattr("claimcheck.stage.queues.time", mock.Mock())
    polled = replace(deployment.consumers[0], poller="uuid")
    stage, busy = mock.Mock(), aws_error("ResourceInUseException")
    update = stage.client().update_event_source_mapping
    update.side_effect = [busy, busy, {}]
    set_polling(stage, polled, enabled=enabled)
    assert update.call_args_list == [mock.call(UUID="uuid", Enabled=enabled)] * 3
    update.side_effect = busy
    with pytest.raises(deployments.ClaimCheckError, match="still changing"):
        set_polling(stage, polled, enabled=enabled)
    update.side_effect = aws_error("AccessDeniedException")
    with pytest.raises(ClientError):
        set_polling(stage, polled, enabled=enabled)


def test_a_running_worker_keeps_the_code_version_that_it_started_with(rig, worker, deployment):
    rig.configure(code_version="old"), rig.publish(), deployment.refresh()
    with worker() as seen:
        rig.configure(code_version="new", max_attempts=3), rig.publish()
        config = seen.send().config
    assert (config.code_version, config.max_attempts) == ("old", 3)


def test_what_dev_commits_has_no_code_version(rig, worker, deployment):
    rig.configure(code_version="new"), rig.publish(), deployment.refresh()
    program, _ = working._programs(deployment, deployment.consumers[0], None, {}, for_terminal=True)
    assert program.config.code_version is None
