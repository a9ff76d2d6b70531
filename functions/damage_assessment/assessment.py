"""From a claim's bytes to its assessment document."""

import json
import warnings
from dataclasses import asdict
from typing import IO, Any

from functions.damage_assessment.bundle import open_bundle
from functions.damage_assessment.findings import Finding, verdict
from functions.damage_assessment.form import Form, read_form
from functions.damage_assessment.model import NO_ANSWER, Model, Opinion
from functions.damage_assessment.photos import examine
from functions.damage_assessment.rules import MIN_USABLE_PHOTOS, Judged, judge, timing

SCHEMA_VERSION = 1
# These modules' warnings quote file names and EXIF values, and would print them to the log.
warnings.filterwarnings("ignore", module=r"zipfile|PIL|pillow_heif|functions\.damage_assessment")


def assess(file: IO[bytes], tagged_type: str | None, model: Model | None = None) -> dict[str, Any]:
    bundle = open_bundle(file)
    form, findings = read_form(bundle.forms)
    if not bundle.zipped:
        findings.insert(0, Finding("not_a_zip", "The upload is one photo, not a zip with a form."))
    if form and form.type and tagged_type and form.type != tagged_type:
        message = f"The form's type is {form.type[:64]!r}, but the claim is tagged {tagged_type!r}."
        findings.append(Finding("type_mismatch", message))

    judged = judge(examine(bundle.photos, previews=model is not None))
    for each in judged:
        findings += [*each.faults, *timing(each.photo, form.loss_date if form else None)]
    for name, format in bundle.unread_pictures:
        message = f"Its format, {format}, is not read. Send it as a JPEG, PNG, WebP or HEIC."
        findings.append(Finding("photo_unsupported", message, name))
    usable = [each.photo for each in judged if each.usable]
    if len(usable) < MIN_USABLE_PHOTOS:
        message = f"Usable photos: {len(usable)}. An adjuster needs {MIN_USABLE_PHOTOS}."
        findings.append(Finding("too_few_photos", message))

    opinion = model.opinion([p.preview for p in usable if p.preview]) if model else Opinion()
    if opinion.damage == NO_ANSWER.damage:
        findings.append(Finding("model_no_answer", "The model's answer was missing or invalid."))
    return {
        "schema_version": SCHEMA_VERSION,
        "verdict": verdict(findings),
        "usable_photos": len(usable),
        "findings": [asdict(finding) for finding in findings],
        "form": form and _known_fields(form),
        "other_form_fields": form.others if form else [],
        "photos": [_describe(each) for each in judged],
        "other_files": [member.name for member in bundle.others],
        "damage": opinion.damage,
        "damaged_parts": opinion.parts,
        "model_id": model and model.id,
    }


def to_json(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2) + "\n"


def _known_fields(form: Form) -> dict[str, str | None]:
    return {
        "claim_id": form.claim_id,
        "type": form.type,
        "loss_date": form.loss_date.isoformat() if form.loss_date else None,
        "description": form.description,
    }


def _describe(judged: Judged) -> dict[str, Any]:
    photo, measures = judged.photo, judged.photo.measures
    return {
        "name": photo.name,
        "usable": judged.usable,
        "quality": judged.quality,
        "format": photo.format,
        "width": photo.width or None,
        "height": photo.height or None,
        "picture_width": photo.picture_size[0] or None,
        "picture_height": photo.picture_size[1] or None,
        "sharpness": measures and round(measures.sharpness, 1),
        "brightness": measures and round(measures.brightness, 1),
        "contrast": measures and round(measures.contrast, 1),
        "taken_at": photo.taken_at and photo.taken_at.isoformat(),
        "modified_at": photo.modified_at and photo.modified_at.isoformat(),
        "duplicate_of": judged.duplicate_of,
    }
