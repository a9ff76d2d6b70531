"""Commands about single claims: status, get, tag, replay."""

import json
from pathlib import PurePosixPath
from typing import Annotated

import typer

from claimcheck.cli.options import CLAIM_HELP, ClaimArgument, Json, Type, VersionId, on_deployment
from claimcheck.cli.output import (
    notify,
    print_bytes,
    print_items,
    print_json,
    print_table,
    say,
    say_steps,
)
from claimcheck.model.errors import UsageError
from claimcheck.model.rows import State
from claimcheck.model.text import local
from claimcheck.ops import downloads, resend
from claimcheck.stage import status as statuses
from claimcheck.stage.deployment import Deployment


def show_statuses(found: list[statuses.Status]) -> None:
    for key in dict.fromkeys(each.key for each in found):
        say(key)
        own = [each for each in found if each.key == key]
        print_table(
            ["Version", "Consumer", "State", "Attempts", "Integrity", "Updated"],
            [
                (
                    each.version_id + _mark(each),
                    each.consumer,
                    each.state + (f": {each.reason}" if each.reason else ""),
                    each.attempts,
                    each.integrity,
                    local(each.updated_at),
                )
                for each in own
            ],
        )
        for each in own:
            result = None if each.result is None else json.dumps(each.result, ensure_ascii=False)
            notes = {"Result": result, "Why": each.detail}
            if each.next_step or any(notes.values()):
                say()
                say(f"{each.consumer}, version {each.version_id}")
            for label, note in notes.items():
                if note:
                    say(f"  {label}: {note}")
            if each.next_step:
                say_steps("  Next:", each.next_step)


def _mark(each: statuses.Status) -> str:
    return " (latest)" if each.latest else "" if each.payload_readable else " (payload gone)"


@on_deployment
def status(
    deployment: Deployment,
    claim: ClaimArgument,
    version_id: Annotated[str | None, typer.Option(help="Only this version.")] = None,
    as_json: Json = False,
) -> None:
    """Show each version of a claim with each consumer, and what to do. Exit 1 if any is dead."""
    found = statuses.status(deployment, claim, version_id)
    (print_items if as_json else show_statuses)(found)
    if any(each.state == State.DEAD for each in found):
        raise typer.Exit(1)


@on_deployment
def get(
    deployment: Deployment,
    claim: ClaimArgument,
    consumer: Annotated[
        str | None, typer.Option(help="Get this consumer's output instead of the payload.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A file, a folder (end a new one with /), or - for stdout.",
        ),
    ] = None,
    output_name: Annotated[
        str | None, typer.Option(help="Which output, if the consumer wrote several.")
    ] = None,
    version_id: VersionId = None,
    as_json: Json = False,
) -> None:
    """Download a claim's payload, or a consumer's output, and verify it."""
    if output == "-" and as_json:
        raise UsageError("-o - and --json both need standard output, so give only one")
    if consumer is None:
        stored = statuses.stored_check(deployment, claim, version_id)
        name = PurePosixPath(stored.key).name
    else:
        deployed = deployment.consumer(consumer)
        found = downloads.find_output(deployment, deployed, claim, version_id, output_name)
        stored, key = found.stored, PurePosixPath(found.claim_key)
        named = PurePosixPath(found.name)
        name = f"{key.stem}.{named.name}" if named.suffix else key.name
    if output == "-":
        with downloads.verified(deployment.client("s3"), stored) as file:
            print_bytes(file)
        return
    path = downloads.destination(output or ".", name)
    integrity = downloads.save(deployment.client("s3"), stored, path)
    if as_json:
        print_json({"path": str(path), "size": stored.size, "integrity": integrity})
    else:
        say(f"Saved {path}: {stored.size:,} bytes, verified by {integrity}")


@on_deployment
def tag(
    deployment: Deployment, claim: ClaimArgument, type: Type, version_id: VersionId = None
) -> None:
    """Correct a version's type, and reopen it for the consumers that are not done."""
    check = statuses.stored_check(deployment, claim, version_id)
    reopened = resend.retag(deployment, check, type, notify)
    say(f"Tagged {check.key}, version {check.version_id}, as {type.strip().lower()}.")
    say(f"Reopened for: {', '.join(reopened)}" if reopened else "Every consumer was already done.")


@on_deployment
def replay(
    deployment: Deployment,
    claims: Annotated[list[str], typer.Argument(metavar="CLAIM...", help=CLAIM_HELP)],
    consumer: Annotated[str, typer.Option(help="The consumer to run again.")],
    version_id: VersionId = None,
) -> None:
    """Run one consumer again on claims, even those that it finished."""
    if version_id and len(claims) > 1:
        raise UsageError("--version-id goes with one claim")
    deployed = deployment.consumer(consumer)
    checks = list(dict.fromkeys(statuses.stored_check(deployment, c, version_id) for c in claims))
    resend.replay(deployment, deployed, checks, notify)
    for check in checks:
        say(f"Sent {check.key}, version {check.version_id}, to {deployed.name}.")
    if deployed.config.after:
        say(f"It runs once these are done: {', '.join(deployed.config.after)}.")
    if later := [each.name for each in deployment.consumers if deployed.name in each.config.after]:
        say(f"When it is done, these run again: {', '.join(later)}.")
