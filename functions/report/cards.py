"""Each photo with its picture and its own findings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from functions.damage_assessment import rules
from functions.damage_assessment.bundle import Member
from functions.report.thumbnails import thumbnails
from functions.report.wording import PHOTO_FINDINGS, Json, counted


@dataclass(frozen=True)
class Card:
    number: int
    photo: Json
    picture: str | None
    notes: dict[str, str]  # a headline, and what more there is to say


def cards(assessment: Json, members: Sequence[Member]) -> list[Card]:
    # A zip can hold one name twice. The assessment lists namesakes in the bundle's order.
    pictures = defaultdict(list)
    for member, picture in zip(members, thumbnails(members), strict=True):
        pictures[member.name].append(picture)
    photos, made = assessment["photos"], []
    for number, photo in enumerate(photos, 1):
        name = photo["name"]
        alone = sum(each["name"] == name for each in photos) == 1
        notes = {
            PHOTO_FINDINGS.get(each["code"], "Finding"): _detail(each, photo, assessment)
            for each in assessment["findings"]
            if each["photo"] == name and (alone or _fits(each, photo))
        }
        made.append(Card(number, photo, pictures[name].pop(0) if pictures[name] else None, notes))
    for each in assessment["findings"]:
        if each["code"] == "photo_unsupported":
            notes = {PHOTO_FINDINGS[each["code"]]: each["message"]}
            made.append(Card(len(made) + 1, {"name": each["photo"]}, None, notes))
    return made


def _fits(finding: Json, photo: Json) -> bool:
    """Whether a finding is about this photo, by its measurements, when several share its name."""
    code = finding["code"]
    if code in ("photo_before_loss", "photo_in_future", "photo_long_after_loss"):
        verb = "taken" if photo["taken_at"] else "last saved"
        return bool(_day(photo)) and f"{verb} on {_day(photo)}" in finding["message"]
    if photo["usable"]:
        return False
    if photo["format"] is None:
        return code in ("photo_unreadable", "photo_too_large")
    if photo["duplicate_of"]:
        return bool(code == "photo_duplicate")
    if code == "photo_low_resolution":
        # A stored assessment may lack the picture's own size, and then it judged the file's.
        judged = "picture_" if "picture_width" in photo else ""
        return bool(min(photo[f"{judged}width"], photo[f"{judged}height"]) < rules.MIN_SHORT_SIDE)
    failed = {  # only the first is reported; the figures are rounded, so a tie counts
        "photo_too_dark": photo["brightness"] <= rules.MIN_BRIGHTNESS,
        "photo_too_bright": photo["brightness"] >= rules.MAX_BRIGHTNESS,
        "photo_blank": photo["contrast"] <= rules.MIN_CONTRAST,
        "photo_blurred": photo["sharpness"] <= rules.MIN_SHARPNESS,
    }
    return bool(code == next(filter(failed.get, failed), None))


def _day(photo: Json) -> str:
    """The day that the rules judged, if any. A stored assessment may lack modified_at."""
    return str(photo["taken_at"] or photo.get("modified_at") or "")[:10]


def _detail(finding: Json, photo: Json, assessment: Json) -> str:
    match finding["code"]:
        case "photo_duplicate":
            twin = next(
                number
                for number, each in enumerate(assessment["photos"], 1)
                if each["usable"] and each["name"] == photo["duplicate_of"]
            )
            return f"Photo {twin} is counted in its place."
        case "photo_before_loss" | "photo_long_after_loss":
            loss = date.fromisoformat(assessment["form"]["loss_date"])
            days = (date.fromisoformat(_day(photo)) - loss).days
            side = "earlier" if days < 0 else "later"
            subject = "The camera's date is" if photo["taken_at"] else "The file was last saved"
            return f"{subject} {counted(abs(days), 'day')} {side}."
        case "photo_in_future":
            return "Its real date is unknown."
        case "photo_too_dark" | "photo_too_bright" | "photo_blank" | "photo_blurred":
            return ""  # the picture says more than the measurement would
        case _:
            return str(finding["message"])
