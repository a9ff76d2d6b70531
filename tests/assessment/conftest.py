import json

import pytest

from claimcheck.testing import run
from functions.damage_assessment.handler import handler
from tests.support.claims import zipped


@pytest.fixture
def assess(monkeypatch):
    """The document for a payload, or for a zip of the given files."""
    monkeypatch.delenv("MODEL_ID", raising=False)

    def document(payload=None, type="auto"):
        payload = payload if isinstance(payload, bytes) else zipped(payload)
        return json.loads(run(handler, payload, type).outputs["assessment.json"])

    return document
