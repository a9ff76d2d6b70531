"""`smoke`, when a consumer does not take or cannot run its test claim."""

from dataclasses import replace

import pytest

from claimcheck.model.errors import CannotStart, describe
from claimcheck.model.states import State
from claimcheck.ops import smoke
from claimcheck.stage.status import wait_for


@pytest.fixture
def probe(rig, deployment, monkeypatch):
    """Returns the first point, the notices and the seconds waited, on a clock that waits move."""

    def probe(*, arrives=True, paused=False, **row):
        waited, notices, seen = [], [], set()

        def wait(deployment, identities, seconds):
            waited.append(max(seconds, 0))
            if arrives and identities[0] not in seen:
                seen.add(identities[0])
                rig.sqs.send_message(QueueUrl=rig.config.queue_url, MessageBody="the event")
            return [replace(each, **row) for each in wait_for(deployment, identities, 0)]

        monkeypatch.setattr(smoke, "wait_for", wait)
        monkeypatch.setattr(smoke.Smoke, "_left", lambda self: 130 - sum(waited))
        monkeypatch.setattr(smoke, "is_paused", lambda *_: paused)
        deployment.consumers = [replace(deployment.consumers[0], log_group="/logs/reader")]
        test = smoke.Smoke(deployment, "auto", 130, notices.append)
        [point] = test.points(alarm=False, purged=False)
        assert not point.passed
        return point.detail, notices, sum(waited)

    return probe


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "said", "seconds"),
    [
        ({}, "Events reach the queue of reader", 60),
        ({"paused": True}, "resume reader", 5),
        ({"state": State.RETRYING, "detail": describe(CannotStart("no pandas"))}, "no pandas", 5),
        ({"state": State.RETRYING, "detail": "KeyError"}, "KeyError", 60),
    ],
)
def test_a_stalled_consumer_fails_the_first_probe(probe, case, said, seconds):
    detail, notices, waited = probe(**case)
    assert said in detail
    assert "/logs/reader" in detail
    assert (notices, waited) == ([], seconds)


def test_a_new_bucket_is_given_time_for_its_events(probe):
    detail, notices, waited = probe(arrives=False)
    assert (detail, waited) == ("reader: pending", 130)
    assert "No event yet" in notices[0]


def test_a_new_bucket_is_given_time_for_its_reads(probe):
    assert probe(state=State.RETRYING, detail="NoSuchKey")[2] == 130


def test_an_older_backlog_is_not_taken_for_the_probe(rig, probe):
    rig.sqs.send_message(QueueUrl=rig.config.queue_url, MessageBody="older")
    _, notices, waited = probe(arrives=False)
    assert "Other checks are queued for reader" in notices[0]
    assert waited == 130


def test_a_deferred_claim_is_explained_at_once_and_when_time_is_up(probe):
    until = "2031-01-01T00:00:00Z"
    detail, (notice,), waited = probe(state=State.DEFERRED, reason="later", deferred_until=until)
    assert f"reader has deferred a test claim until {until}" in notice
    assert (notice in detail, "--timeout" in detail) == (True, True)
    assert waited == 130
