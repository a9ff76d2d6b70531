"""One clear line for each failure that a user can meet."""

import errno

from botocore import exceptions

from claimcheck.model.errors import DENIED, ClaimCheckError, Unprocessable, aws_code

EXPECTED = (
    ClaimCheckError,
    Unprocessable,
    exceptions.BotoCoreError,
    exceptions.ClientError,
    OSError,
)
_BAD_CREDENTIALS = {
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
}
_LOCALLY = 'For the emulator, run: eval "$(claimcheck local env)"'


def one_line(error: Exception) -> str:
    match error:
        case exceptions.NoCredentialsError():
            text = f"no AWS credentials: sign in, or set AWS_PROFILE or --profile. {_LOCALLY}"
        case exceptions.NoRegionError():
            text = (
                "no AWS region: set AWS_REGION or --region, or use a profile that has a region "
                f"and credentials. {_LOCALLY}"
            )
        case exceptions.ClientError() if aws_code(error) in DENIED:
            said = error.response["Error"].get("Message", "")
            text = (
                f"access denied to {error.operation_name} ({said}). Uploading needs the stage's "
                "producer policy, erasing its eraser policy, and status and outputs at least "
                "grant_status; everything else needs its operator policy"
            )
        case exceptions.ClientError() if aws_code(error) in _BAD_CREDENTIALS:
            text = f"AWS refused your credentials ({aws_code(error)}): sign in again"
        case exceptions.EndpointConnectionError() if "//127.0.0.1:" in str(error):
            text = (
                f"{error}. If this shell still points at an emulator that has stopped, open a new "
                "one, or run `claimcheck local up` and `local env` again"
            )
        case OSError(errno=errno.ENAMETOOLONG):
            text = f"the name {str(error.filename)[:60]}... is too long for the file system"
        case _:
            text = str(error)
    return " ".join(text.splitlines())
