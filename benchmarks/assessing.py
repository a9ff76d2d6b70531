"""The assessment's time and memory: the sample claim, one in HEIC, and photos at the limits."""

import io
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.measuring import Row, medians, timed
from functions.damage_assessment import sample
from functions.damage_assessment.assessment import assess
from functions.damage_assessment.measures import WORKING_PIXELS, measure
from tests.support.claims import form, saved, zipped
from tests.support.large_photos import AT_THE_LIMITS, function_memory_mib, peak_mib


def ours(claim: Path) -> None:
    with claim.open("rb") as file:
        assert assess(file, "auto")["usable_photos"] == 12


def on_full_size_decodes(claim: Path, *, shrunk: bool = False) -> None:
    with zipfile.ZipFile(claim) as archive:
        for name in archive.namelist()[1:]:
            with Image.open(io.BytesIO(archive.read(name))) as image:
                grey = ImageOps.exif_transpose(image).convert("L")
            if shrunk:
                grey.thumbnail((WORKING_PIXELS, WORKING_PIXELS))
            measure(grey)


def weighed(what: str, claim: Path) -> Row:
    started = time.perf_counter()
    peak, document = peak_mib(claim)
    assert all(photo["width"] for photo in document["photos"])
    notes = {"seconds": time.perf_counter() - started}
    return Row(f"Peak memory, {what}", "MiB", peak, at_most=function_memory_mib(), notes=notes)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        claim = Path(scratch, "claim.zip")
        sample.write_claim(claim)
        pair = medians(timed(lambda: ours(claim)), timed(lambda: on_full_size_decodes(claim)), 7)
        yield Row("Assessing the 25 MB claim", "s", *pair, at_most_ratio=1 / 6)
        shrinking = timed(lambda: on_full_size_decodes(claim, shrunk=True))
        pair = medians(timed(lambda: ours(claim)), shrinking, 7)
        yield Row("The same, against full decodes shrunk before the checks", "s", *pair)
        yield Row("Peak memory assessing it", "MiB", peak_mib(claim)[0], at_most=150)

        # Tiled, and about as large as a phone's.
        options = {"quality": 55, "tile_size": 512, "enc_params": {"preset": "ultrafast"}}
        heic = saved(sample.draw_photo(0, sample.FULL_SIZE), "HEIF", **options)
        claim.write_bytes(zipped({"claim.json": form()} | {f"{n}.heic": heic for n in range(12)}))
        yield weighed(f"twelve 12 MP HEICs of {len(heic) / 1e6:.1f} MB", claim)
        for kind, make in AT_THE_LIMITS.items():
            claim.write_bytes(zipped(dict.fromkeys("ab", make())))
            yield weighed(f"two of {kind}", claim)
