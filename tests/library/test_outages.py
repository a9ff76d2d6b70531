"""A healthy claim outlasts faults in the loop's own calls, and is not blamed for them."""

import pytest

from claimcheck import Later, consumer
from claimcheck.testing import Stage
from claimcheck.testing.stand_ins.services import refusal
from tests.support.memory import intercept


class Outage:
    def __init__(self, stage, service, operation, code="InternalError"):
        self._clock, self._code, self._until = stage._clock, code, 0
        intercept(getattr(stage, service), operation, self._answer)

    def begin(self, seconds):
        self._until = self._clock.now + seconds

    def _answer(self, call, request):
        if self._clock.now < self._until:
            raise refusal(self._code)
        return call()


@pytest.mark.parametrize("call", [("_tables", "update_item"), ("_s3", "list_object_versions")])
def test_a_fault_that_follows_every_run_is_no_crash(call):
    stage = Stage()
    outage = Outage(stage, *call)
    stage.add_consumer("read", consumer(lambda claim: None))
    stage.add_consumer("step", consumer(lambda claim: outage.begin(30)), after=["read"])
    key = stage.upload(b"", id="a").key
    stage.settle()
    assert [(x.state, x.attempts) for x in stage.status(key)] == [("done", 1)] * 2


@pytest.mark.parametrize("operation", ["get_object_tagging", "get_object"])
def test_hours_of_throttling_by_s3_spend_no_attempt(operation):
    stage = Stage()
    stage.add_consumer("read", consumer(lambda claim: len(claim.open().read())))
    key = stage.upload(b"", id="a").key
    Outage(stage, "_s3", operation, "SlowDown").begin(2 * 3600)
    stage.settle()
    assert [(x.state, x.attempts) for x in stage.status(key)] == [("done", 1)]


@pytest.mark.slow
def test_a_throttled_read_does_not_cost_a_handler_its_last_look():
    @consumer
    def handler(claim):
        if not claim.note:
            raise Later(7 * 86_400, note="job")

    stage = Stage()
    stage.add_consumer("read", handler)
    key = stage.upload(b"", id="a").key
    stage.settle(seconds=7 * 86_400 - 60)
    Outage(stage, "_s3", "get_object_tagging", "SlowDown").begin(120)
    stage.settle()
    assert stage.status(key)[0].state == "done"


def test_retries_of_calls_that_hang_end_before_the_deadline(rig, reader):
    def hang(call, parameters):
        rig.pauses.append(12)
        raise refusal("InternalServerError")

    rig.intercepts["UpdateItem"] = rig.intercepts["BatchGetItem"] = hang
    rig.fail("SendMessage")
    assert not rig.deliver(reader, rig.put(), seconds=60)
    assert 24 < sum(rig.pauses) < 55
