"""Prints a claim's assessment, with no AWS and no model."""

import argparse
import sys
from pathlib import Path

from claimcheck import Reject
from functions.damage_assessment.assessment import assess, to_json


def main() -> None:
    parser = argparse.ArgumentParser("python -m functions.damage_assessment", description=__doc__)
    parser.add_argument("file", type=Path, help="the claim's zip")
    parser.add_argument("--type", default="auto", help="the type it is tagged with (default: auto)")
    arguments = parser.parse_args()
    try:
        with arguments.file.open("rb") as file:
            sys.stdout.write(to_json(assess(file, arguments.type.strip().lower())))
    except Reject as rejection:
        sys.exit(f"rejected: {rejection}")
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
