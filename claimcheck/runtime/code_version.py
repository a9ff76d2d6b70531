"""Which `code_version` the code in this process is.

A deploy gives a function its new settings before its new code, and a worker rereads its settings
while it runs. A commit that old code made under the new name would never be reprocessed, so the
name travels with the code wherever it can.
"""

import os
from pathlib import Path

from claimcheck.model.config import CODE_VERSION_FILE, CODE_VERSION_VARIABLE, ConsumerConfig


def running_version(config: ConsumerConfig) -> str | None:
    """A bundle's own file says, or else an image's variable, or else the consumer's setting."""
    bundled = Path(__file__).parents[2] / CODE_VERSION_FILE
    if bundled.is_file():
        return bundled.read_text("utf-8")
    return os.environ.get(CODE_VERSION_VARIABLE) or config.code_version
