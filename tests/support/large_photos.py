"""The largest photo of each kind that the assessment accepts, and what decoding it costs."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pillow_heif
from PIL import Image

from tests.support.claims import saved

pillow_heif.register_heif_opener()
LIMIT = (8000, 8000)
AT_THE_LIMITS = {
    "baseline JPEG, 250 MP": lambda: saved(Image.new("RGB", (20_000, 12_500), "teal")),
    "progressive JPEG, 64 MP": lambda: saved(Image.new("CMYK", LIMIT), progressive=True),
    "PNG, 64 MP": lambda: saved(Image.new("RGBA", LIMIT, "teal"), "PNG", compress_level=1),
    "WebP, 64 MP": lambda: saved(Image.new("RGB", LIMIT, "teal"), "WEBP", method=0),
    "HEIC, 64 MP": lambda: saved(
        Image.new("RGB", LIMIT, "teal"), "HEIF", enc_params={"preset": "ultrafast"}, tile_size=0
    ),
}
# A forked child's ru_maxrss starts at its parent's, so the assessment is run by a small go-between.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak / (2**20 if sys.platform == "darwin" else 2**10), file=sys.stderr)
"""


def measured(*arguments):
    """Peak MiB and output of `python *arguments`."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return float(done.stderr.split()[-1]), done.stdout


def peak_mib(claim):
    peak, output = measured("-m", "functions.damage_assessment", claim)
    return peak, json.loads(output)


def function_memory_mib():
    app = (Path(__file__).parents[2] / "app.py").read_text()
    return int(re.search(r'"damage-assessment".*?memory_mb=(\d+)', app, re.DOTALL)[1])
