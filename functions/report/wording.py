"""An assessment's codes in an adjuster's words."""

import re
from collections import Counter
from datetime import date
from typing import Any

from functions.damage_assessment.rules import MIN_USABLE_PHOTOS

Json = dict[str, Any]

VERDICTS = {
    "ready_for_adjuster": "Ready for an adjuster",
    "needs_more_photos": "More photos are needed",
    "needs_review": "Needs a review first",
}
# Each is true of one photo and of several, since the summary counts them.
PHOTO_FINDINGS = {
    "photo_unreadable": "Cannot be opened",
    "photo_unsupported": "In a format that is not read",
    "photo_too_large": "Too large to open",
    "photo_low_resolution": "Too small to show detail",
    "photo_too_dark": "Too dark",
    "photo_too_bright": "Too bright",
    "photo_blank": "Blank",
    "photo_blurred": "Blurred",
    "photo_duplicate": "Nearly the same as another photo",
    "photo_before_loss": "Dated before the loss",
    "photo_in_future": "Dated in the future",
    "photo_long_after_loss": "Dated long after the loss",
}
_STEPS = {
    "form_missing": "Ask the claimant for the claim form. None came with the upload.",
    "form_conflict": "Ask the claimant which form is right.",
    "form_unreadable": "Ask the claimant to send the form again.",
    "form_field_missing": "Ask the claimant to complete the form.",
    "form_field_invalid": "Ask the claimant to correct the form.",
    "loss_date_ambiguous": "Confirm the date of loss with the claimant.",
    "type_mismatch": "Confirm what type of claim this is.",
    "not_a_zip": "Ask the claimant for the whole claim. Only one photo was uploaded.",
    "model_no_answer": "Judge the damage yourself. The model gave no usable answer.",
}
_NEED_NO_DETAIL = {"form_missing", "not_a_zip", "model_no_answer"}
_FIELD_NAMES = {"claimId": "claim number", "lossDate": "date of loss"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def day(iso: str) -> str:
    """Formats a day with its month's name, which no country reads the other way round."""
    value = date.fromisoformat(iso[:10])
    return f"{value.day} {value:%B} {value.year}"


def next_steps(assessment: Json) -> list[tuple[str, list[str]]]:
    """What to do, each with the reasons for it."""
    findings = assessment["findings"]
    counts = Counter(each["code"] for each in findings)
    steps: dict[str, list[str]] = {}
    for each in findings:
        code = each["code"]
        if each["photo"] is None and code != "too_few_photos":
            reasons = steps.setdefault(_STEPS.get(code, "Look into this finding."), [])
            if code not in _NEED_NO_DETAIL:
                reasons.append(_with_field_names(each["message"]))
    if early := counts["photo_before_loss"]:
        steps[f"Ask the claimant about {counted(early, 'photo')} dated before the loss."] = [
            "The damage may be older, or the camera's clock or the form's date may be wrong."
        ]
    if future := counts["photo_in_future"]:
        steps[f"Ask the claimant about {counted(future, 'photo')} dated in the future."] = [
            "The camera's clock may be wrong, or use another calendar. The damage may be older."
        ]
    if counts["too_few_photos"]:
        lacking = max(1, MIN_USABLE_PHOTOS - assessment["usable_photos"])
        steps[f"Ask the claimant for at least {counted(lacking, 'more photo')}."] = [
            f"A claim needs {MIN_USABLE_PHOTOS} that are sharp, well lit and different."
        ]
    ready = "Compare the photos with the description, and assess the damage."
    return list(steps.items()) or [(ready, [])]


def _with_field_names(message: str) -> str:
    """Puts field names into plain words, but only in the opening, as the rest may be a quote."""
    message = message.removesuffix(" Write it as YYYY-MM-DD.")  # advice for the sender
    opening = r"^(The form[a-z' ]*)(claimId|lossDate)"
    return re.sub(opening, lambda found: found[1] + _FIELD_NAMES[found[2]], message)
