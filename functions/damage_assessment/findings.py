"""Reason codes, and what each does to the verdict."""

from collections.abc import Iterable
from dataclasses import dataclass

# Any of these needs a person before an adjuster can rely on the claim.
FOR_REVIEW = frozenset(
    {
        "not_a_zip",
        "form_missing",
        "form_conflict",
        "form_unreadable",
        "form_field_missing",
        "form_field_invalid",
        "loss_date_ambiguous",
        "type_mismatch",
        "photo_before_loss",
        "photo_in_future",
        "model_no_answer",
    }
)


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    photo: str | None = None


def verdict(findings: Iterable[Finding]) -> str:
    codes = {finding.code for finding in findings}
    if codes & FOR_REVIEW:
        return "needs_review"
    return "needs_more_photos" if "too_few_photos" in codes else "ready_for_adjuster"
