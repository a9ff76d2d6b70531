"""Valet keys: short-lived URLs that let someone without credentials upload or read one claim."""

import base64
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime

from claimcheck.model.checks import Check
from claimcheck.model.config import Client
from claimcheck.model.errors import UsageError
from claimcheck.model.names import TYPE_TAG
from claimcheck.model.text import shell_word
from claimcheck.s3.uploads import Target

MAX_EXPIRY_SECONDS = 7 * 86_400  # SigV4's own limit
MAX_POST_BYTES = 5 * 2**30
DEFAULT_MAX_BYTES = 256 * 2**20
UPLOAD_SECONDS = 900
READ_SECONDS = 300
_USUAL_SESSION_SECONDS = 3600


@dataclass(frozen=True)
class UploadForm:
    """A presigned upload.

    POST `fields`, then the payload as `file`, to `url` as multipart/form-data.
    """

    url: str
    fields: dict[str, str] = field(repr=False)  # a credential: keep it out of logs

    def curl(self, path: str) -> str:
        words = ["curl", "--silent", "--show-error", "--fail-with-body"]
        for name, value in self.fields.items():
            words += ["--form-string", f"{name}={value}"]  # -F would read a leading < as a file
        quoted = path.replace("\\", "\\\\").replace('"', '\\"')
        return " ".join(map(shell_word, [*words, "--form", f'file=@"{quoted}"', self.url]))


def upload_form(
    s3: Client, target: Target, max_bytes: int, sha256: str | None, expires_in: int
) -> UploadForm:
    _validate_expiry(expires_in)
    if not 1 <= max_bytes <= MAX_POST_BYTES:
        raise UsageError(f"the size limit must be from 1 to {MAX_POST_BYTES:,} bytes")
    tag = f"<Tag><Key>{TYPE_TAG}</Key><Value>{target.type}</Value></Tag>"
    fields = {"tagging": f"<Tagging><TagSet>{tag}</TagSet></Tagging>"} if target.type else {}
    if sha256 is not None:
        if not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
            raise UsageError("the SHA-256 must be 64 hexadecimal digits")
        fields |= {
            "x-amz-meta-sha256": sha256.lower(),
            # These two make S3 itself refuse any other bytes.
            "x-amz-checksum-algorithm": "SHA256",
            "x-amz-checksum-sha256": base64.b64encode(bytes.fromhex(sha256)).decode(),
        }
    fixed = [{name: value} for name, value in fields.items()]
    post = s3.generate_presigned_post(
        target.bucket,
        target.key,
        Fields=fields,
        Conditions=[*fixed, ["content-length-range", 1, max_bytes]],
        ExpiresIn=expires_in,
    )
    return UploadForm(post["url"], post["fields"])


def read_url(s3: Client, check: Check, expires_in: int) -> str:
    _validate_expiry(expires_in)
    return str(s3.generate_presigned_url("get_object", check.address, ExpiresIn=expires_in))


def early_expiry(s3: Client, expires_in: int) -> str | None:
    """Returns a warning if the credentials may expire before the URL that they signed.

    Call this after signing, because signing can refresh the credentials.
    """
    # botocore has no public way to a client's credentials, or to their expiry.
    credentials = s3._request_signer._credentials
    advice = "Ask for a shorter time, or sign with credentials that last longer."
    if expiry := getattr(credentials, "_expiry_time", None):
        if (expiry - datetime.now(UTC)).total_seconds() < expires_in:
            return (
                f"the credentials that signed this URL expire at "
                f"{expiry.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC, and it stops working then, "
                f"before its {expires_in:,} s are up. {advice}"
            )
    elif credentials and credentials.token and expires_in >= _USUAL_SESSION_SECONDS:
        return (
            "the credentials that signed this URL are temporary. It stops working when they "
            f"expire, which may be before its {expires_in:,} s are up. {advice}"
        )
    return None


def _validate_expiry(seconds: int) -> None:
    if not 1 <= seconds <= MAX_EXPIRY_SECONDS:
        raise UsageError(f"a URL can last from 1 to {MAX_EXPIRY_SECONDS:,} seconds")
