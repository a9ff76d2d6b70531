"""The options that several commands share."""

import functools
import inspect
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from claimcheck.model.errors import UsageError

if TYPE_CHECKING:
    from claimcheck.stage.deployment import Deployment

STDIN = Path("-")
_where = functools.partial(typer.Option, rich_help_panel="Which deployment")
Stage = Annotated[str, _where("--stage", help="The stage.")]
Name = Annotated[
    str | None, _where("--name", help="The app's name. Default: from cdk.json, else claimcheck.")
]
Profile = Annotated[str | None, _where("--profile", help="The AWS profile.")]
Region = Annotated[str | None, _where("--region", help="The AWS region.")]

CLAIM_HELP = "An id, an exact key or an s3:// URI."
ClaimArgument = Annotated[str, typer.Argument(metavar="CLAIM", help=CLAIM_HELP)]
VersionId = Annotated[
    str | None, typer.Option("--version-id", help="A version other than the current one.")
]
Type = Annotated[str | None, typer.Option("--type", help="The claim type, if the stage has types.")]
OneConsumer = Annotated[str | None, typer.Option("--consumer", help="Only this consumer.")]
OlderThan = Annotated[
    str,
    typer.Option(
        "--older-than", metavar="AGE", help="Leave out newer versions: seconds, or 15m, 2h."
    ),
]
ConsumerArgument = Annotated[str, typer.Argument(metavar="CONSUMER", help="The consumer's name.")]
OptionalClaim = Annotated[str | None, typer.Argument(metavar="[CLAIM]", help=CLAIM_HELP)]
OneVersion = Annotated[str | None, typer.Option("--version-id", help="Only this version.")]
Code = Annotated[Path | None, typer.Option(help="The folder with its handler.py, if not found.")]
Tags = Annotated[list[str] | None, typer.Option(metavar="K=V", help="Another tag. Repeatable.")]
Metadata = Annotated[list[str] | None, typer.Option(metavar="K=V", help="Metadata. Repeatable.")]
Since = Annotated[
    str | None, typer.Option(metavar="WHEN", help="Only since: 15m, 2d, a date or a time.")
]
Obsolete = Annotated[
    bool,
    typer.Option(
        "--obsolete", help="Also send versions whose key is deleted, or has a newer one that ran."
    ),
]
Outdated = Annotated[
    bool, typer.Option("--outdated", help="Only what another code_version committed.")
]
Wait = Annotated[
    bool,
    typer.Option("--wait", help="Send a few at a time, and wait until they have ended."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be done.")]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="Only up to this date or time.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _a_number(rate: float) -> float:
    if math.isnan(rate):  # NaN gets past the option's minimum
        raise UsageError("--rate must be a number")
    return rate


Rate = Annotated[
    float, typer.Option("--rate", min=0.01, callback=_a_number, help="At most this many a second.")
]


def json_value(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{flag} takes JSON, such as '\"yes\"' for text: {error}") from None


def pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    """The values of a repeated NAME=VALUE flag."""
    found: dict[str, str] = {}
    for text in given or []:
        name, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"{flag} takes NAME=VALUE, not {text!r}")
        if found.setdefault(name, value) != value:
            raise UsageError(f"{flag} gives {name!r} two values")
    return found


def _locate(
    stage: Stage = "dev", name: Name = None, profile: Profile = None, region: Region = None
) -> "Deployment":
    # Imported here, since it loads botocore, which `run` does without.
    from claimcheck.stage.deployment import Deployment, default_name, new_session

    return Deployment(name or default_name(), stage, new_session(profile, region))


def on_deployment(command: Callable[..., None]) -> Callable[..., None]:
    """Swaps a command's first parameter, a `Deployment`, for the options that find one."""
    shared = inspect.signature(_locate).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(_locate(**{name: given.pop(name) for name in shared}), **given)

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
