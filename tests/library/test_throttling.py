"""A service that says "not now" makes a wait, whichever client heard it."""

import asyncio
import io
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from email.message import Message
from email.utils import formatdate
from http import HTTPStatus
from multiprocessing import get_context
from types import SimpleNamespace
from urllib.error import HTTPError

import boto3
import pytest
import requests
import urllib3
from botocore.exceptions import ClientError
from botocore.retries.standard import ThrottledRetryableChecker
from botocore.stub import Stubber

from claimcheck import Later, Reject, Skip, consumer
from claimcheck.model.errors import NoSuchClaim, StepFailed, Unprocessable
from claimcheck.model.throttling import is_throttling, retry_after
from claimcheck.testing import Stage, run
from claimcheck.testing.stand_ins.services import refusal
from tests.support.memory import intercept
from tests.support.scenes import DAY, HOUR, KEY, recorder


def from_aws(code, status=400, **headers):
    reply = {"HTTPStatusCode": status, "HTTPHeaders": headers}
    return ClientError({"Error": {"Code": code}, "ResponseMetadata": reply}, "AnyCall")


def from_requests(status, wait=None):
    reply = requests.Response()
    reply.status_code = status
    reply.headers.update({"Retry-After": wait} if wait else {})
    return caught(reply.raise_for_status)


def from_urllib(status, wait=None):
    headers = Message()
    if wait:
        headers["Retry-After"] = wait
    return HTTPError("http://127.0.0.1/", status, "", headers, io.BytesIO())


def from_urllib3s_retries(status):
    retries = urllib3.Retry(0, status_forcelist=[status])
    return caught(lambda: retries.increment("GET", "/", urllib3.HTTPResponse(status=status)))


def from_upload_file(code):
    s3 = boto3.client("s3")
    with Stubber(s3) as stubber:
        stubber.add_client_error("put_object", code, http_status_code=400)
        return caught(lambda: s3.upload_file(__file__, "bucket", "key"))


def with_attributes(**attributes):
    error = RuntimeError()
    vars(error).update(attributes)
    return error


def caught(work):
    try:
        work()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def while_handling(first, then, *, hidden=False):
    def both():
        try:
            raise first
        except Exception:
            if hidden:
                raise then from None
            raise then  # noqa: B904

    return caught(both)


NOT_NOW = {
    "Textract's limit": lambda: from_aws("LimitExceededException"),
    "a wrapped SlowDown": lambda: from_upload_file("SlowDown"),
    "a bare 503 on a HEAD": lambda: from_aws("503", 503),
    "a 429 with a code of its own": lambda: from_aws("ModelNotReadyException", 429),
    "requests": lambda: from_requests(429),
    "urllib": lambda: from_urllib(503),
    "urllib3's own retries": lambda: from_urllib3s_retries(429),
    "a status_code": lambda: with_attributes(status_code=429),
    "a response's status": lambda: with_attributes(response=SimpleNamespace(status=503)),
    "an HTTPStatus as the code": lambda: with_attributes(code=HTTPStatus.TOO_MANY_REQUESTS),
    "from None": lambda: while_handling(from_urllib(429), RuntimeError(), hidden=True),
    "wrapped twice": lambda: while_handling(
        while_handling(from_urllib(429), OSError()), KeyError()
    ),
    "a wrapped group": lambda: while_handling(ExceptionGroup("", [from_urllib(429)]), OSError()),
}
FAILURES = {
    "a 500": lambda: from_requests(500),
    "a denial": lambda: from_upload_file("AccessDenied"),
    "urllib3's retries of a 502": lambda: from_urllib3s_retries(502),
    "a 400 from the fallback": lambda: while_handling(from_urllib(429), from_requests(400)),
    "a number that is no status": lambda: with_attributes(code=429),
    "a wrapped group with a bug": lambda: while_handling(
        ExceptionGroup("", [from_urllib(429), KeyError()]), OSError()
    ),
}


def raising(error, **options):
    """A stage whose one claim has met that error once."""
    stage, handler = Stage(), recorder()
    handler.faults["a"] = error
    stage.add_consumer("ask", handler, **options)
    stage.upload(b"a", key=KEY)
    stage.settle(seconds=2)
    return stage, handler


def seconds_left(stage):
    (status,) = stage.status(KEY)
    return (datetime.fromisoformat(status.deferred_until) - stage.now).total_seconds()


@pytest.mark.variations
@pytest.mark.parametrize("kind", NOT_NOW)
def test_three_hours_of_refusals_spend_no_attempt(kind):
    stage, handler = raising(NOT_NOW[kind]())
    stage.settle(seconds=3 * HOUR)
    handler.faults.clear()
    stage.settle()
    assert [(x.state, x.attempts) for x in stage.status(KEY)] == [("done", 1)]
    assert stage.letters() == []


@pytest.mark.parametrize("kind", FAILURES)
def test_any_other_error_spends_one(kind):
    stage, _ = raising(FAILURES[kind]())
    assert [(x.state, x.attempts) for x in stage.status(KEY)] == [("retrying", 1)]


@pytest.mark.parametrize("code", ThrottledRetryableChecker._THROTTLED_ERROR_CODES)
def test_each_of_botocores_codes_counts(code):
    assert is_throttling(from_aws(code))


def test_an_error_that_is_its_own_cause_is_a_failure():
    error = RuntimeError()
    error.__cause__ = error
    assert not is_throttling(error)


@pytest.mark.parametrize(
    ("signal", "ending"),
    [
        (Reject("no"), ("dead", "rejected")),
        (Skip("no"), ("skipped", "by_handler")),
        (Later(99), ("deferred", "later")),
    ],
)
def test_a_signal_outranks_its_cause(signal, ending):
    stage, _ = raising(while_handling(from_urllib(429, "5000"), signal))
    assert [(x.state, x.reason) for x in stage.status(KEY)] == [ending]


@pytest.mark.parametrize(
    ("make", "seconds"),
    [
        (lambda: from_requests(429, "120"), 120),
        (lambda: from_urllib(503, formatdate(time.time() + 5000, usegmt=True)), 5000),
        (lambda: from_aws("SlowDown", 503, **{"retry-after": "86400"}), DAY),
        (lambda: while_handling(from_requests(429, "120"), OSError()), 120),
        (lambda: from_requests(429, "9" * 30), 7 * DAY),
    ],
)
def test_retry_after_is_honoured(make, seconds):
    stage, _ = raising(make())
    assert seconds - 30 < seconds_left(stage) <= seconds


@pytest.mark.parametrize("header", ["soon", "-5", "9" * 5000])
def test_a_retry_after_that_cannot_be_read_is_left_out(header):
    assert retry_after(from_requests(429, header)) == 0


@pytest.mark.slow
def test_the_first_throttle_after_a_long_poll_has_the_first_backoff():
    stage, handler = raising(from_urllib(429))
    stage.settle(seconds=HOUR)
    assert len(handler.calls) < 10  # 15, 30, 60 and so on up to 900
    handler.faults["a"] = Later(30)
    stage.settle(seconds=HOUR)
    handler.faults["a"], polls = from_urllib(429), len(handler.calls)
    while len(handler.calls) == polls:
        stage.settle(seconds=1)
    assert 13 <= seconds_left(stage) <= 18


def test_max_wait_days_takes_a_fraction():
    stage, _ = raising(Later(600), max_wait_days=0.25)
    stage.settle(seconds=6 * HOUR - 60)
    assert stage.status(KEY)[0].state == "deferred"
    stage.settle(seconds=120)
    assert stage.letters()[0].detail.startswith("it waited for 0.25 days")


@pytest.mark.slow
@pytest.mark.parametrize("code", ["ThrottlingException", "InternalServerError"])
@pytest.mark.parametrize("rate", [1, 5])
def test_a_claim_keeps_its_turn_when_its_rates_row_cannot_be_written(code, rate):
    stage, handler, refused = Stage(), recorder(), []
    stage.add_consumer("ask", handler, rate_per_second=rate)
    for number in range(100 * rate):
        stage.upload(b"%d" % number, id=str(number))
    stage.settle(seconds=5)

    def refuse_once(call, request):
        if request["Key"]["version_id"]["S"] == "rate" and not refused:
            refused.append(len(handler.calls))
            raise refusal(code)
        return call()

    intercept(stage._tables, "update_item", refuse_once)
    stage.settle()
    late = max(place - int(text) for place, text in enumerate(handler.calls))
    assert (len(handler.calls), len(refused)) == (100 * rate, 1)
    assert 10 < late / rate < 25  # by one backoff, and not by the whole line


# Several exceptions at once.


def in_a_task_group(*errors):
    async def fail(error):
        raise error

    @consumer
    async def handler(claim):
        async with asyncio.TaskGroup() as group:
            for each in errors:
                group.create_task(fail(each))

    return handler


def standing_after(*errors):
    stage = Stage()
    stage.add_consumer("ask", in_a_task_group(*errors))
    stage.upload(b"a", key=KEY)
    stage.settle(seconds=2)
    return stage, stage.status(KEY)[0]


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("errors", "state", "reason"),
    [
        ([Later(60)], "deferred", "later"),
        ([Skip("a"), Skip("b")], "skipped", "by_handler"),
        ([Skip("a"), Later(60)], "deferred", "later"),
        ([Skip("a"), from_urllib(429)], "deferred", "throttled"),
        ([Later(60), from_urllib(429)], "deferred", "later"),
        ([Later(60), from_urllib(429, "600")], "deferred", "throttled"),
        ([Later(60), ExceptionGroup("", [Skip("a"), Reject("b")])], "dead", "rejected"),
        ([Reject("a"), KeyError()], "retrying", "failed"),
        ([from_urllib(429), KeyError()], "retrying", "failed"),
    ],
)
def test_each_leaf_of_a_group_is_judged_by_itself(errors, state, reason, backwards):
    _, status = standing_after(*(errors[::-1] if backwards else errors))
    assert (status.state, status.reason) == (state, reason)
    assert status.attempts == (state != "deferred")


@pytest.mark.parametrize("longer", [Later(600), from_urllib(429, "600")])
def test_the_longest_wait_wins_and_the_note_of_a_shorter_is_kept(longer):
    stage, status = standing_after(Later(5, note="job 7"), longer)
    assert (status.note, round(seconds_left(stage), -1)) == ("job 7", 600)


def test_a_test_of_one_handler_sees_the_signal_and_not_its_group():
    with pytest.raises(Later) as raised:
        run(in_a_task_group(Skip("a"), Later(60, note="job")), b"")
    assert (raised.value.seconds, raised.value.note) == (60, "job")
    with pytest.raises(ExceptionGroup):
        run(in_a_task_group(KeyError(), Later(60)), b"")


class Busy(Later):
    def __init__(self):
        super().__init__(30, note=["busy"])


def raise_it(error):
    raise error


def test_signals_and_errors_survive_a_process_pool():
    sent = [Later(60, {"job": 7}), Busy(), Reject("no"), Skip("no"), NoSuchClaim("none")]
    sent += [Unprocessable("too_large", "large"), StepFailed("pip", ["line"])]
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        back = [pool.submit(raise_it, each).exception() for each in sent]
    assert [(type(x), str(x), vars(x)) for x in back] == [(type(x), str(x), vars(x)) for x in sent]
