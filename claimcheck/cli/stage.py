"""Commands about a whole stage: info, pause, resume, smoke, reconcile and sweep."""

import json
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from claimcheck.cli.options import (
    ConsumerArgument,
    Json,
    Obsolete,
    OlderThan,
    OneConsumer,
    Rate,
    Wait,
    on_deployment,
)
from claimcheck.cli.output import (
    counted,
    notify,
    print_items,
    print_json,
    print_table,
    say,
    say_steps,
    stream_items,
)
from claimcheck.model.config import SWEEP_SECONDS
from claimcheck.model.errors import ClaimCheckError
from claimcheck.model.names import requested_type
from claimcheck.model.states import Reason
from claimcheck.model.text import age_in_seconds, local
from claimcheck.ops.overview import overview_of
from claimcheck.ops.reconcile import Reconciliation, Unfinished
from claimcheck.ops.smoke import WARM_UP_SECONDS, Smoke
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.queues import DEFAULT_RATE, set_polling
from claimcheck.stage.standings import DEFAULT_AGE_SECONDS


@on_deployment
def info(deployment: Deployment, as_json: Json = False) -> None:
    """Show the stage's resources, backlog and dead letters, with console links."""
    overview = overview_of(deployment)
    if as_json:
        print_json(overview)
        return
    say(f"Bucket:    {overview['bucket']}")
    say(f"           {overview['bucket_console_url']}")
    say(f"Expiry:    {_expiry(overview)}")
    say(f"Types:     {', '.join(overview['types']) or 'none'}")
    say(f"Dashboard: {overview['dashboard_url']}")
    say()
    print_table(
        ["Consumer", "Takes", "Polling", "Backlog", "In flight or waiting", "Dead letters"],
        [
            (
                name,
                _takes(each),
                "by workers" if each["worker"] else "paused" if each["paused"] else "on",
                *(each[count] for count in ("backlog", "in_flight", "dead_letters")),
            )
            for name, each in overview["consumers"].items()
        ],
    )
    for name, each in overview["consumers"].items():
        say()
        say(name)
        if each["folder"]:
            say(f"  Folder: {each['folder']}, complete when it has {each['complete_when']}")
        else:
            say(f"  Order:  {each['versions']}")
        say(f"  Queue:  {each['queue_url']}")
        say(f"  DLQ:    {each['dlq_url']}")
        say(f"          {each['dlq_console_url']}")
        say(f"  Logs:   {each['log_group']}")
        say(f"  Output: {each['output_bucket'] or 'none'}")
    if overview["alarm_problem"]:
        say()
        say(overview["alarm_problem"])
    for each in overview["bucket_problems"]:
        say()
        say(f"Bucket {each['setting']}: {each['problem']}")
        say_steps("  Fix:", each["fix"])


def _expiry(overview: dict[str, Any]) -> str:
    if overview["existing_bucket"]:
        return "by the bucket's own lifecycle rules"
    days, hours = overview["retention_days"], overview["delete_after_done_hours"]
    expiry = f"{counted(days, 'day')} after an upload" if days else "none for a current version"
    if hours is None:
        return expiry
    return f"{expiry}, but the sweep deletes a payload {counted(hours, 'hour')} after it is done"


def _takes(consumer: dict[str, Any]) -> str:
    types, prefix = consumer["types"], consumer["prefix"]
    after = f"after {' and '.join(consumer['after'])}" if consumer["after"] else ""
    if consumer["intake"]:
        return "messages"
    if consumer["each_output_of"]:
        return f"each output of {consumer['each_output_of']}"
    if consumer["gathers_a_folder"]:
        return f"folders {consumer['folder']} {after}".rstrip()
    if after:
        return after
    if prefix:
        return f"{', '.join(types or ['any type'])} under {prefix}"
    return ", ".join(types or ["everything"])


@on_deployment
def pause(deployment: Deployment, consumer: ConsumerArgument) -> None:
    """Stop a consumer's polling. Its checks wait in its queue."""
    set_polling(deployment, deployment.consumer(consumer), enabled=False)
    say(f"Paused {consumer}; Lambda can take a minute to stop. To go on:")
    say(f"  {deployment.command(f'resume {consumer}')}")


@on_deployment
def resume(deployment: Deployment, consumer: ConsumerArgument) -> None:
    """Start a paused consumer's polling again."""
    set_polling(deployment, deployment.consumer(consumer), enabled=True)
    say(f"Resumed {consumer}. The next sweep sends any checks that expired. To run it now:")
    say(f"  {deployment.command('sweep')}")


@on_deployment
def smoke(
    deployment: Deployment,
    type: Annotated[
        str | None, typer.Option("--type", help="The test claims' type. Default: the first.")
    ] = None,
    payload: Annotated[
        Path | None,
        typer.Option(help="A file or folder that the handlers accept. Default: a made-up one."),
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds in all.")] = WARM_UP_SECONDS,
    alarm: Annotated[
        bool, typer.Option("--alarm", help="Also set off an alarm. Its subscribers are paged.")
    ] = False,
    purged: Annotated[
        bool, typer.Option("--purged", help="Also purge a test claim, making brief dead letters.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Test a deployed stage with marked claims, which its consumers really process."""
    chosen = requested_type(type or next(iter(deployment.types), None), deployment.types)
    points = []
    test = Smoke(deployment, chosen, timeout, notify, payload)
    for point in test.points(alarm=alarm, purged=purged):
        points.append(point)
        if not as_json:
            detail, *commands = point.detail.split("\n")
            say(f"{'ok' if point.passed else 'FAILED':<6}  {point.point} ({detail})")
            for command in commands:
                say(f"        {command}")
    if as_json:
        print_items(points)
    if not all(point.passed for point in points):
        raise typer.Exit(1)


@on_deployment
def reconcile(
    deployment: Deployment,
    age: OlderThan = str(DEFAULT_AGE_SECONDS),
    fix: Annotated[bool, typer.Option("--fix", help="Send the missing checks.")] = False,
    include_old: Annotated[
        bool, typer.Option("--include-old", help="Also send those whose rows may have expired.")
    ] = False,
    obsolete: Obsolete = False,
    consumer: OneConsumer = None,
    rate: Rate = DEFAULT_RATE,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """List the versions that have no final state. Exit 1 if any is left unsent with no letter."""
    older_than = age_in_seconds("--older-than", age)
    found = Reconciliation(
        deployment,
        consumer,
        notify,
        older_than=older_than,
        fix=fix,
        include_old=include_old,
        obsolete=obsolete,
        rate=rate,
        wait=wait,
    )
    depths = found.depths
    # Printed as they are found: a large bucket's list need not fit in memory.
    if as_json:
        stream_items(map(_as_item, found.run()), queues=depths)
    else:
        for x in found.run():
            state = _state_of(x) + (", sent" if x.sent else "")
            name = x.consumer.ljust(max(map(len, depths)))
            when = f"uploaded {local(x.uploaded_at)}"
            when += f", updated {local(x.updated_at)}" if x.updated_at else ""
            when += f", before {x.consumer} covered it" if x.backfill else ""
            say(f"{name}  {state:<13}  {x.version_id}  {x.key}  {when}")
    total = found.total
    if not as_json:
        print_table(
            ["Consumer", "Unfinished", "Dead", "Checks sent", "In its queue", "In its DLQ"],
            [
                (n, c["unfinished"], c["dead"], c["sent"], *depths[n].values())
                for n, c in found.counts.items()
            ],
        )
        say(_advice(deployment, total, older_than, fix))
    if total["old"]:
        notify(
            f"{counted(total['old'], 'version')} may be done already, being old enough for the "
            "ledger to have forgotten them. --fix sends those only with --include-old."
        )
    if total["unfinished"] > total["sent"] or any(x.in_trouble for x in found.windows.values()):
        raise typer.Exit(1)


def _state_of(each: Unfinished) -> str:
    if each.behind or each.stalled:
        return "behind" if each.behind else "stalled"
    return Reason.THROTTLED if each.reason == Reason.THROTTLED else each.state


def _as_item(each: Unfinished) -> dict[str, Any]:
    return {name: value for name, value in asdict(each).items() if name != "behind"}


def _advice(deployment: Deployment, total: Counter[str], older_than: int, fix: bool) -> str:
    letters = f" For those that are dead: {deployment.command('dlq list')}" if total["dead"] else ""
    if not total["unfinished"]:
        age = f" older than {older_than:,} s" if older_than else ""
        either = " or a dead letter" if letters else ""
        waits = f", except for {total['waiting']:,} waiting" if total["waiting"] else ""
        return f"Every version{age} has a final state{either}{waits}.{letters}"
    if total["stalled"]:
        why = deployment.command("list --state retrying,throttled")
        letters = f" For what those that are stalled have met: {why}{letters and '.'}{letters}"
    if fix:
        return f"Sent {counted(total['sent'], 'check')}.{letters}"
    return f"A backlog looks the same, so compare the queues. --fix sends the checks.{letters}"


@on_deployment
def sweep(
    deployment: Deployment,
    age: OlderThan = str(DEFAULT_AGE_SECONDS),
    time_limit: Annotated[
        int, typer.Option(min=0, max=SWEEP_SECONDS, metavar="SECONDS", help="For each invocation.")
    ] = SWEEP_SECONDS,
    as_json: Json = False,
) -> None:
    """Sweep everything now, and wait for it. Exit 1 if it reports anything."""
    older_than = age_in_seconds("--older-than", age)
    machine = deployment.operations.sweep_machine
    client, logs = deployment.client("stepfunctions"), deployment.command("logs --since 2d")
    given = json.dumps({"older_than": older_than, "time_limit": time_limit, "everything": True})
    arn = client.start_execution(stateMachineArn=machine, input=given)["executionArn"]
    notify(f"Started {arn}. It goes on if you stop waiting.")
    while (run := client.describe_execution(executionArn=arn))["status"] == "RUNNING":
        time.sleep(1)
    if run["status"] != "SUCCEEDED":
        raise ClaimCheckError(
            f"the sweep ended as {run['status']} ({run.get('error')}). See: {logs}"
        )
    found = {"repaired": {}, "deleted": 0, "left_behind": 0} | json.loads(run["output"])
    if as_json:
        print_json(found)
    else:
        for name, count in found["repaired"].items():
            say(f"Sent {counted(count, 'lost check')} to {name} again.")
        if found["deleted"] or deployment.operations.delete_after_done_hours is not None:
            say(f"Deleted {counted(found['deleted'], 'payload')}.")
        for name, count in found["unfinished"].items():
            say(f"{name} has not finished {counted(count, 'version')}.")
        lists = deployment.command(f"reconcile --older-than {older_than}")
        say(f"To list them: {lists}" if found["unfinished"] else "Nothing is unfinished.")
        if left := found["left_behind"]:
            say(f"{counted(left, 'object')} should be gone. The log says why: {logs}")
    if found["unfinished"] or found["left_behind"]:
        raise typer.Exit(1)
