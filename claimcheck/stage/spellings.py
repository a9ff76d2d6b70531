"""Other ways to write a claim's name: another Unicode form, or the path that was uploaded."""

import os
from contextlib import suppress
from pathlib import Path
from unicodedata import normalize

from claimcheck.core.errors import UsageError
from claimcheck.core.ids import CLAIMS_PREFIX, key_for, key_for_path


def composed(text: str) -> str:
    return normalize("NFC", text)


def forms(text: str) -> list[str]:
    return list(dict.fromkeys([composed(text), normalize("NFD", text)]))


def prefixes(text: str) -> list[str]:
    """Where to list for the text in either form, or in a mix such as a typed and a pasted part."""
    whole, apart = composed(text), normalize("NFD", text)
    shared = len(os.path.commonprefix([whole, apart]))  # noqa: RUF071 - text, not paths
    return list(dict.fromkeys([whole[: shared + 1], apart[: shared + 2]]))


def keys_from_upload(given: str, prefix: str) -> list[str]:
    """The keys that `upload` makes of this path. One that is gone may have been a folder."""
    path, keys = Path(given), []
    with suppress(UsageError, OSError):  # `upload` would have refused it too
        if path.exists():
            return [key_for_path(path, None, prefix)]
        if given.startswith(CLAIMS_PREFIX):  # a key, and claims/web/a.zip is not claims/a.zip
            return []
        keys.append(key_for(f"{path.name.removesuffix('.zip')}.zip", prefix))
        if not given.endswith(("/", os.sep)):
            keys.append(key_for_path(path, None, prefix))
    return keys


def told_apart(keys: list[str]) -> str:
    """Keys that look the same are spelled in bytes, as a shell reads them back."""
    looks = [composed(key) for key in keys]
    return ", ".join(_in_bytes(key) if looks.count(composed(key)) > 1 else key for key in keys)


def _in_bytes(key: str) -> str:
    safe = (
        chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\x{b:02x}" for b in key.encode()
    )
    return f"$'{''.join(safe)}'"
