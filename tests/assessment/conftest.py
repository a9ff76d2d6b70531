import hashlib
import json

import pytest

from claimcheck.testing import run
from functions.damage_assessment import photos
from functions.damage_assessment.handler import handler
from functions.damage_assessment.measures import measure
from tests.support.claims import zipped

_MEASURED = {}


def measured_once(grey, opacity):
    """Most claims hold the same three photos, and their measures depend on the pixels alone."""
    if opacity:
        return measure(grey, opacity)
    pixels = grey.size, hashlib.sha1(grey.tobytes()).digest()
    if pixels not in _MEASURED:
        _MEASURED[pixels] = measure(grey)
    return _MEASURED[pixels]


@pytest.fixture
def assess(monkeypatch):
    """The document for a payload, or for a zip of the given files."""
    monkeypatch.delenv("MODEL_ID", raising=False)
    monkeypatch.setattr(photos, "measure", measured_once)

    def document(payload=None, type="auto"):
        payload = payload if isinstance(payload, bytes) else zipped(payload)
        return json.loads(run(handler, payload, type).outputs["assessment.json"])

    return document
