"""Commands about single claims: status, get, tag, wake, replay and erase."""

import json
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from claimcheck.cli.options import (
    CLAIM_HELP,
    ClaimArgument,
    DryRun,
    Json,
    Obsolete,
    OneVersion,
    Outdated,
    Rate,
    Since,
    Until,
    VersionId,
    Wait,
    Yes,
    json_value,
    on_deployment,
)
from claimcheck.cli.output import (
    confirm,
    counted,
    notify,
    print_bytes,
    print_items,
    print_json,
    print_table,
    say,
    say_steps,
)
from claimcheck.client import replayed, tagged
from claimcheck.model.checks import CURRENT, Token
from claimcheck.model.errors import UsageError
from claimcheck.model.progress import Blocker
from claimcheck.model.states import State, Unit
from claimcheck.model.text import local, shell_word
from claimcheck.ops import downloads, resend
from claimcheck.ops.erasure import Erasure
from claimcheck.ops.receipts import Receipt, receipt
from claimcheck.ops.replays import Choice, Replay
from claimcheck.stage import status as statuses
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.queues import DEFAULT_RATE


def show_statuses(found: list[statuses.Status]) -> None:
    for key in dict.fromkeys(each.key for each in found):
        own = [each for each in found if each.key == key]
        say(f"{key} (deleted {local(own[0].deleted_at)})" if own[0].deleted_at else key)
        print_table(
            ["Version", "Consumer", "State", "Attempts", "Integrity", "Updated"],
            [
                (
                    _version(each),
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
            label = "Result" if each.state == State.DONE else "Last committed result"
            waits_with = None if each.note is None else json.dumps(each.note, ensure_ascii=False)
            notes = {
                label: result,
                "Progress": each.progress,
                "Why": each.detail,
                "Note": waits_with,
            }
            notes["Failing since"] = each.failing_since and local(each.failing_since)
            if each.outdated:
                notes["Outdated"] = f"its code_version was {each.code_version or 'not set'}"
            if each.next_step or each.blocked_by or any(notes.values()):
                say()
                about = (
                    f"version {each.version_id}"
                    if each.unit == Unit.VERSION
                    else f"the {each.unit}"
                )
                say(f"{each.consumer or 'No consumer'}, {about}")
            for label, note in notes.items():
                if note:
                    say(f"  {label}: {note}")
            for blocker in each.blocked_by:
                say(f"  Unfinished: {describe_blocker(blocker)}")
            if each.next_step:
                say_steps("  Next:", each.next_step)


def describe_blocker(blocker: Blocker) -> str:
    why = ": ".join(filter(None, [blocker.reason, blocker.detail]))
    return f"{blocker.name} is {blocker.state}" + (f" ({why})" if why else "")


def _version(each: statuses.Status) -> str:
    if each.unit != Unit.VERSION:  # A mirror's or a folder's state belongs to no one version.
        return CURRENT
    mark = " (latest)" if each.latest else "" if each.payload_readable else " (payload gone)"
    return each.version_id + mark


@on_deployment
def status(
    deployment: Deployment,
    claim: ClaimArgument,
    version_id: OneVersion = None,
    as_json: Json = False,
) -> None:
    """Show each version of a claim with each consumer, and what to do. Exit 1 if any needs you."""
    found = statuses.status(deployment, claim, version_id)
    (print_items if as_json else show_statuses)(found)
    if any(each.needs_operator for each in found):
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
    found = downloads.find(deployment, claim, version_id, consumer, output_name)
    stored, committed = found.stored, found.committed
    if consumer and not committed:
        notify("No ledger row names this output any more, so it may not have been committed.")
    if output == "-":
        with downloads.verified(deployment.client("s3"), stored) as file:
            print_bytes(file)
        return
    path = downloads.destination(output or ".", found.file_name)
    integrity = downloads.save(deployment.client("s3"), stored, path)
    if as_json:
        print_json(
            {"path": str(path), "size": stored.size, "integrity": integrity, "committed": committed}
        )
    else:
        say(f"Saved {path}: {stored.size:,} bytes, verified by {integrity}")


@on_deployment
def tag(
    deployment: Deployment,
    claim: ClaimArgument,
    type: Annotated[str, typer.Option(help="One of the stage's types.")],
    version_id: VersionId = None,
) -> None:
    """Correct a version's type, and reopen it for the consumers that are not done."""
    check, reopened = tagged(deployment, claim, version_id, type, notify)
    say(f"Tagged {check.key}, version {check.version_id}, as {type.strip().lower()}.")
    say(f"Reopened for: {', '.join(reopened)}" if reopened else "No consumer was reopened.")


@on_deployment
def wake(
    deployment: Deployment,
    token: Annotated[str, typer.Argument(metavar="TOKEN", help="The handler's claim.token.")],
    answer: Annotated[str, typer.Option(metavar="JSON", help="Its claim.answer.")] = "null",
) -> None:
    """End a deferred claim's wait, and give it an answer."""
    given = json_value("--answer", answer)
    resend.wake(deployment, Token.parse(token), given)
    say("Woken.")


@on_deployment
def replay(
    deployment: Deployment,
    consumer: Annotated[str, typer.Option(help="The consumer to run again.")],
    claims: Annotated[
        list[str] | None, typer.Argument(metavar="[CLAIM]...", help=CLAIM_HELP)
    ] = None,
    version_id: VersionId = None,
    since: Since = None,
    until: Until = None,
    outdated: Outdated = False,
    prefix: Annotated[str, typer.Option(help="In bulk: only keys that start so.")] = "",
    obsolete: Obsolete = False,
    wait: Wait = False,
    dry_run: DryRun = False,
    rate: Rate = DEFAULT_RATE,
) -> None:
    """Run one consumer again: on claims, on all since a time, or on all that old code made."""
    deployed, count = deployment.consumer(consumer), 0
    replaying = Replay(deployment, deployed, notify, rate=rate, wait=wait, dry_run=dry_run)
    choice = Choice(since, until, prefix, outdated, obsolete)
    checks = replayed(deployment, replaying, claims or [], version_id, choice)
    verb = "Would send" if dry_run else "Sent"
    is_mirror = deployed.config.follows_content
    for check in checks:
        count += 1
        what = check.key if is_mirror else f"{check.key}, version {check.version_id},"
        say(f"{verb} {what} to {deployed.name}.")
    if not claims:
        say(f"{verb} {counted(count, deployed.config.unit)} in all.")
    if window := replaying.window:
        if window.in_trouble:
            trouble = deployment.command("list --state dead,waiting")
            notify(f"{window.in_trouble:,} died, or wait for one that has. To see them: {trouble}")
            raise typer.Exit(1)
        return
    if deployed.config.after:
        say(f"It runs once these are done: {', '.join(deployed.config.after)}.")
    if later := deployment.steps_after(deployed):
        say(f"When it is done, these run again, unless discarded: {', '.join(later)}.")


@on_deployment
def erase(
    deployment: Deployment,
    claim: ClaimArgument,
    dry_run: DryRun = False,
    only_leftovers: Annotated[
        bool, typer.Option("--only-leftovers", help="Keep any version that was not erased before.")
    ] = False,
    outputs_gone: Annotated[
        bool, typer.Option("--outputs-gone", help="You deleted the outputs that it cannot reach.")
    ] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Destroy every version, output, result and letter of a claim. Exit 1 if any is left."""
    erasure = Erasure(
        deployment, claim, notify, only_leftovers=only_leftovers, outputs_gone=outputs_gone
    )
    if dry_run:
        _show_receipt(receipt(deployment, erasure, erasure.plan(), dry_run=True), as_json)
        return
    if not yes:
        kinds = Counter(each.kind for each in erasure.found)
        what = f"{counted(kinds['payload'], 'version')} and {counted(kinds['output'], 'output')}"
        question = f"Erase {erasure.key} for good: {what}, with its results and letters?"
        confirm(question, "Not erased.")
    finished = False
    try:
        erasure.run()
        finished = not erasure.left
    finally:  # an interrupted command says what it had done
        _show_receipt(receipt(deployment, erasure, erasure.deleted, finished=finished), as_json)
        if not finished:
            uri = shell_word(f"s3://{deployment.bucket}/{erasure.key}")
            options = " --only-leftovers" * only_leftovers + " --outputs-gone" * outputs_gone
            again = deployment.command(f"erase {uri}{options}")
            notify(f"Not finished. Do what the receipt says, if anything, then run: {again}")
    if not finished:
        raise typer.Exit(1)


def _show_receipt(given: Receipt, as_json: bool) -> None:
    if as_json:
        print_json(asdict(given))
        return
    verb, deleted = "Would erase" if given.dry_run else "Erased", given.deleted
    say(f"{verb} from {given.key}:" if deleted else f"{verb} nothing from {given.key}.")
    if deleted:
        rows = [(x.kind, x.consumer, x.key, x.version_id) for x in deleted]
        print_table(["What", "Consumer", "Key", "Version"], rows)
    say()
    say("Would remain:" if given.dry_run else "Remaining:")
    print_table(
        ["What", "Until", "Detail"],
        [
            (
                x["kind"],
                (x["until"] or "")[:10],
                ": ".join(filter(None, [x.get("key"), x["detail"]])),
            )
            for x in given.remaining
        ],
    )
