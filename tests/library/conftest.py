import functools
from datetime import timedelta

import pytest

from claimcheck import consumer
from claimcheck.cdk import validation
from claimcheck.model.globs import find_key
from claimcheck.ops import probes
from claimcheck.stage.deployment import Deployment, new_session
from tests.support.fast_moto import on_moto, on_stand_ins
from tests.support.rig import Rig


@pytest.fixture(scope="session", autouse=True)
def remembered_keys():
    """Hundreds of tests add consumers with the same globs, and each would search for a key anew."""
    search = functools.cache(find_key)

    def remembered(prefix, match, ignore):
        return search(prefix, tuple(map(tuple, match)), tuple(ignore))

    with pytest.MonkeyPatch.context() as patch:
        for module in (validation, probes):
            patch.setattr(module, "find_key", remembered)
        yield


@pytest.fixture
def moto():
    """For a test that needs botocore's own behaviour, or a service that has no stand-in."""
    with on_moto():
        yield


@pytest.fixture
def account(request):
    """The stand-ins, or None for a test that asks for `moto`."""
    if "moto" in request.fixturenames:
        yield request.getfixturevalue("moto")
    else:
        with on_stand_ins() as aws:
            yield aws


@pytest.fixture
def rig(account, monkeypatch):
    return Rig(monkeypatch, on_moto=account is None)


@pytest.fixture
def reader():
    """A consumer that reads its payload, and remembers what it saw."""

    @consumer
    def handler(claim):
        with claim.open() as payload:
            handler.seen.append(payload.read())
        return {"bytes": len(handler.seen[-1])}

    handler.seen = []
    return handler


@pytest.fixture
def deployment(rig, monkeypatch):
    rig.publish()
    monkeypatch.setenv("CLAIMCHECK_NAME", "app")
    monkeypatch.setenv("CLAIMCHECK_STAGE", "test")
    return Deployment("app", "test", new_session())


@pytest.fixture
def loader():
    """A consumer that loads each payload's text, unless `faults` holds an error for that text."""

    @consumer
    def handler(claim):
        text = claim.open().read().decode()
        if text in handler.faults:
            raise handler.faults.pop(text)
        handler.loaded.append(text)
        handler.claims.append(claim)

    handler.loaded, handler.claims, handler.faults = [], [], {}
    return handler


@pytest.fixture
def backdate(rig, account):
    """Moves the uploads of some events into the past, and returns the events."""

    def backdate(*events, **age):
        for event in events:
            stored = account.s3.buckets["payloads"][rig.check(event).identity]
            stored.time -= timedelta(**age)
            event["time"] = stored.time.isoformat()
        return events

    return backdate
