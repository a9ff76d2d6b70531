import functools
import os
from typing import Any

from claimcheck import Claim, consumer
from functions.damage_assessment.assessment import assess, to_json
from functions.damage_assessment.model import Model, bedrock_client


@functools.cache
def _model() -> Model | None:
    model_id = os.environ.get("MODEL_ID")
    return Model(model_id, bedrock_client()) if model_id else None


@consumer
def handler(claim: Claim) -> dict[str, Any]:
    with claim.open() as payload:
        document = assess(payload, claim.type, _model())
    return {
        "verdict": document["verdict"],
        "usable_photos": document["usable_photos"],
        "output_key": claim.write_output("assessment.json", to_json(document)),
    }
