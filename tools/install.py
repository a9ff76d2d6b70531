"""Installs a requirements file into this Python's environment with uv, from pip's indexes.

uv is many times quicker than pip, but ignores pip's settings, so this script hands them over.
It runs before anything is installed, and so imports only the standard library.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

PIP = [sys.executable, "-m", "pip"]
PINS = Path(__file__).parents[1] / "requirements.txt"
# These go to uv as variables, since an address may hold a password, and `ps` shows arguments.
VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "ALL_PROXY",
}


def pip_settings(listed: str) -> dict[str, str]:
    """Reads `pip config list`. As in pip, a variable outranks [install], and that [global]."""
    return {
        name: ast.literal_eval(value)
        for section in ("global", "install", ":env:")
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.+)$", listed, re.M)
    }


def uv_variables(settings: dict[str, str]) -> dict[str, str]:
    found = {
        VARIABLES[name]: value.strip() for name, value in settings.items() if name in VARIABLES
    }
    for name, separator in (
        ("UV_EXTRA_INDEX_URL", " "),
        ("UV_INSECURE_HOST", " "),
        ("UV_FIND_LINKS", ","),
    ):
        if name in found:
            found[name] = separator.join(found[name].split())
    return {name: value for name, value in found.items() if value}


def uv_flags(settings: dict[str, str]) -> list[str]:
    # Like pip, trust the system's certificates and look for a pinned version in every index.
    flags = ["--system-certs", "--index-strategy=unsafe-best-match"]
    if settings.get("no-index", "").lower() in ("1", "y", "yes", "t", "true", "on"):
        flags.append("--no-index")
    return flags


def main(arguments: list[str]) -> int:
    """`arguments` are those of `uv pip install`."""
    (pin,) = re.findall(r"^uv==\S+", PINS.read_text("utf-8"), re.M)
    if failed := subprocess.run([*PIP, "install", "--quiet", pin]).returncode:
        return failed
    settings = pip_settings(subprocess.check_output([*PIP, "config", "list"], text=True))
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", *uv_flags(settings)]
    command += [f"--python={sys.executable}", *arguments]
    return subprocess.run(command, env=os.environ | uv_variables(settings)).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
