import io
import subprocess
import sys

import pytest
from botocore.exceptions import ClientError
from botocore.stub import Stubber
from PIL import ExifTags, Image

from claimcheck import Reject
from claimcheck.testing import Stage
from functions.damage_assessment import handler
from functions.damage_assessment.model import Model, bedrock_client
from functions.damage_assessment.sample import draw_photo
from tests.support.claims import clean_files, codes, form, photo, saved, zipped

DENT = {"part": "rear bumper", "kind": "dent", "severity": "cannot_tell"}


@pytest.fixture
def bedrock(monkeypatch):
    client = bedrock_client()
    monkeypatch.setattr(handler, "_model", lambda: Model("vendor.model-v1", client))
    with Stubber(client) as stubber:
        stubber.requests = []
        client.meta.events.register(
            "provide-client-params", lambda params, **_: stubber.requests.append(params)
        )
        yield stubber
        stubber.assert_no_pending_responses()


def answer(bedrock, report, stop="tool_use"):
    call = {"toolUse": {"toolUseId": "1", "name": "report_damage", "input": report}}
    content = [{"text": "The car looks fine."}, *([] if report is None else [call])]
    bedrock.add_response(
        "converse",
        {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": stop,
            "usage": {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2},
            "metrics": {"latencyMs": 1},
        },
    )


def images(request):
    blocks = request["messages"][0]["content"]
    return [block["image"]["source"]["bytes"] for block in blocks if "image" in block]


@pytest.mark.parametrize(
    ("damage", "parts"), [("found", [DENT]), ("none_visible", []), ("cannot_tell", [])]
)
def test_a_valid_answer_is_recorded(assess, bedrock, damage, parts):
    answer(bedrock, {"damage": damage, "parts": parts})
    document = assess()
    assert (document["damage"], document["damaged_parts"]) == (damage, parts)
    assert (document["model_id"], document["verdict"]) == ("vendor.model-v1", "ready_for_adjuster")


@pytest.mark.variations
@pytest.mark.parametrize(
    ("report", "stop"),
    [
        (None, "end_turn"),
        ({"damage": "none_visible", "parts": []}, "max_tokens"),
        ({}, "tool_use"),
        ({"damage": "found", "parts": []}, "tool_use"),
        ({"damage": "none_visible", "parts": [DENT]}, "tool_use"),
        ({"damage": "found", "parts": [DENT | {"severity": "7/10"}]}, "tool_use"),
    ],
)
def test_a_missing_or_invalid_answer_is_never_no_damage(assess, bedrock, report, stop):
    answer(bedrock, report, stop)
    document = assess()
    assert (document["damage"], document["verdict"]) == ("no_valid_answer", "needs_review")
    assert codes(document) == ["model_no_answer"]


@pytest.mark.slow
def test_it_is_sent_small_jpegs_with_no_exif(assess, bedrock):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (51.0, 28.0, 40.12)
    answer(bedrock, {"damage": "cannot_tell", "parts": []})
    assess(clean_files() | {"big.png": saved(draw_photo(9, (2000, 1500)), "PNG", exif=exif)})
    sent = [Image.open(io.BytesIO(each)) for each in images(bedrock.requests[0])]
    assert [(x.format, x.mode, dict(x.getexif())) for x in sent] == [("JPEG", "RGB", {})] * 4
    assert sent[3].size == (1024, 768)


@pytest.mark.slow
def test_more_than_twenty_photos_go_in_several_messages(assess, bedrock):
    answer(bedrock, {"damage": "none_visible", "parts": []})
    answer(bedrock, {"damage": "found", "parts": [DENT]})
    document = assess({"claim.json": form()} | {f"{n}.jpg": photo(n) for n in range(23)})
    assert sorted(len(images(request)) for request in bedrock.requests) == [3, 20]
    assert document["damage"] == "found"


def test_with_no_usable_photo_it_is_not_asked(assess, bedrock):
    assert assess({"claim.json": form()})["damage"] == "not_assessed"


def test_the_models_throttling_is_a_wait_and_spends_no_attempt(bedrock):
    stage = Stage(types=["auto"])
    stage.add_consumer("assess", handler.handler, output=True, max_attempts=1)
    for _ in range(2):
        bedrock.add_client_error("converse", "ThrottlingException", http_status_code=429)
    answer(bedrock, {"damage": "found", "parts": [DENT]})
    sent = stage.upload(zipped(clean_files()), id="a.zip", type="auto")
    (status,) = stage.wait(sent, timeout=5)
    assert (status.state, status.reason, status.attempts) == ("deferred", "throttled", 0)
    assert [(x.state, x.attempts) for x in stage.wait(sent, timeout=600)] == [("done", 1)]


@pytest.mark.parametrize(
    ("code", "status"), [("ModelTimeoutException", 408), ("InternalServerException", 500)]
)
def test_a_passing_error_is_left_to_the_consumer_loop_to_retry(assess, bedrock, code, status):
    bedrock.add_client_error("converse", code, http_status_code=status)
    with pytest.raises(ClientError):
        assess()
    answer(bedrock, {"damage": "found", "parts": [DENT]})
    assert assess()["damage"] == "found"


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("AccessDeniedException", "Marketplace subscription"),
        ("ResourceNotFoundException", "names a model"),
        ("ValidationException", "takes images and tools"),
    ],
)
def test_a_model_that_cannot_be_used_is_a_dead_letter_that_says_so(assess, bedrock, code, advice):
    bedrock.add_client_error("converse", code)
    with pytest.raises(Reject, match=f"{code}.*model_id.*{advice}"):
        assess()


@pytest.mark.slow
def test_with_no_model_the_assessment_does_not_import_botocore(monkeypatch, tmp_path):
    monkeypatch.delenv("MODEL_ID", raising=False)
    script = (
        # `testing.run` loads botocore for its own ends, so this makes the claim as `run` would.
        "import sys, pathlib; from claimcheck.testing import LocalPayload;"
        "from claimcheck.model.checks import Check;"
        "from functions.damage_assessment.handler import handler;"
        "check = Check('bucket', 'claims/a.zip', 'v1', 0, None);"
        "payload = LocalPayload(check, sys.stdin.buffer.read(), 'auto');"
        "claim, outputs = payload.claim(pathlib.Path(sys.argv[1])); handler.__wrapped__(claim);"
        "print(*outputs, 'botocore' in sys.modules)"
    )
    said = subprocess.check_output([sys.executable, "-c", script, tmp_path], input=zipped())
    assert said.split()[-2:] == [b"assessment.json", b"False"]
