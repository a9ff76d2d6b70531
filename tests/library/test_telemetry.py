"""The time from upload to commit, traces, and an image that cannot follow its configuration."""

import hashlib
import json
import os
import socket

import pytest

from claimcheck import consumer
from claimcheck.model.config import CONFIG_VARIABLE, HANDLER_VARIABLE
from claimcheck.model.errors import CannotStart
from claimcheck.runtime import start
from tests.support.chain import Chain

ROOT, PARENT = "1-581cf771-a006649127e371903a2de979", "70de5b6f19ff9a0a"


@pytest.fixture
def timed(capsys):
    def timed():
        lines = [json.loads(x) for x in capsys.readouterr().out.splitlines() if '"_aws"' in x]
        return {x["service"][9:]: x["UploadToCommit"][0] for x in lines if "UploadToCommit" in x}

    return timed


def test_each_step_is_timed_from_the_upload_and_only_once(rig, timed):
    chain = Chain(rig, one=[], two=["one"])
    event = chain.upload(age=1000)
    chain.flow()
    assert timed() == pytest.approx({"one": 1000, "two": 1000}, abs=100)
    chain.deliver("one", event)
    rig.cli("replay", "a", "--consumer", "one")
    chain.flow()
    assert (chain.runs, timed()) == ({"one": 2, "two": 2}, {})


def test_a_backfill_is_not_timed_in_any_step(rig, timed):
    chain = Chain(rig, one=[], two=["one"], three=["two"])
    chain.deliver("one", rig.check(rig.put(age=1000)).to_body())
    chain.flow()
    assert (chain.runs["three"], timed()) == (1, {})


def test_a_version_that_waited_its_turn_is_timed(rig, reader, timed):
    rig.configure(versions="ordered")
    rig.publish()
    older, newer = rig.put(), rig.put()
    rig.deliver(reader, newer)
    rig.deliver(reader, older)
    timed()
    rig.drain(reader)
    assert (len(reader.seen), list(timed())) == (2, ["reader"])


@pytest.fixture
def traced(rig, monkeypatch):
    rig.configure(tracing=True)
    with socket.socket(type=socket.SOCK_DGRAM) as daemon:
        daemon.bind(("127.0.0.1", 0))
        daemon.settimeout(5)
        monkeypatch.setenv("AWS_XRAY_DAEMON_ADDRESS", f"127.0.0.1:{daemon.getsockname()[1]}")
        monkeypatch.setenv("_X_AMZN_TRACE_ID", f"Root={ROOT};Parent={PARENT};Sampled=1")

        def traced():
            daemon.sendto(b"end", daemon.getsockname())
            packets = [x.split(b"\n") for x in iter(lambda: daemon.recv(65_536), b"end")]
            assert all(json.loads(x[0]) == {"format": "json", "version": 1} for x in packets)
            return [json.loads(x[1]) for x in packets]

        yield traced


def test_a_claims_steps_share_an_annotation(rig, traced):
    chain = Chain(rig, one=[], two=["one"])
    chain.upload(key="claims/jane")
    chain.flow()
    spans = traced()
    assert {(x["trace_id"], x["parent_id"], x["annotations"]["claim"]) for x in spans} == {
        (ROOT, PARENT, hashlib.sha256(b"claims/jane").hexdigest())
    }
    ended = [(x["name"], x["annotations"]["outcome"]) for x in spans if "end_time" in x]
    assert ended == [("one", "done"), ("two", "done")]


def test_a_trace_starts_before_the_handler_and_holds_no_key_or_exception(rig, traced):
    spans = []

    @consumer
    def handler(claim):
        spans.extend(traced())
        raise ValueError("jane")

    rig.configure(log_exception_text=True)
    rig.deliver(handler, rig.put(key="claims/jane"))
    (begun,), (ended,) = spans, traced()
    assert (begun["in_progress"], begun["id"], ended["fault"]) == (True, ended["id"], True)
    assert "jane" not in json.dumps([begun, ended])


@pytest.mark.parametrize(
    ("tracing", "variables"),
    [
        (False, {}),
        (True, {"_X_AMZN_TRACE_ID": f"Root={ROOT};Parent={PARENT};Sampled=0"}),
        (True, {"_X_AMZN_TRACE_ID": "nonsense"}),
        (True, {"AWS_XRAY_DAEMON_ADDRESS": ""}),
    ],
)
def test_a_delivery_succeeds_untraced(rig, reader, traced, monkeypatch, tracing, variables):
    rig.configure(tracing=tracing)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert rig.deliver(reader, rig.put())
    assert traced() == []


def test_an_older_image_names_the_setting_that_it_cannot_follow(rig, monkeypatch):
    newer = json.loads(os.environ[CONFIG_VARIABLE]) | {"unused": None, "quota": 3}
    monkeypatch.setenv(CONFIG_VARIABLE, json.dumps(newer))
    with pytest.raises(CannotStart, match="does not know the consumer's quota: install"):
        rig.deliver(start.handler, rig.put())
    assert rig.calls == []


def test_an_image_that_names_no_handler_says_so(rig, monkeypatch):
    monkeypatch.delenv(HANDLER_VARIABLE, raising=False)
    with pytest.raises(CannotStart, match=f"set {HANDLER_VARIABLE}"):
        rig.deliver(start.handler, rig.put())
