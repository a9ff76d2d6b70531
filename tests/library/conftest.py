import pytest

from claimcheck import consumer
from tests.support.rig import Rig, on_moto


@pytest.fixture
def rig(monkeypatch):
    with on_moto():
        yield Rig(monkeypatch)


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
