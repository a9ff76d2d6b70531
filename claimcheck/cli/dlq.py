"""Commands for dead letters: dlq list, redrive and discard."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Annotated

import typer

from claimcheck.cli.options import (
    DryRun,
    Json,
    Obsolete,
    OneConsumer,
    OneVersion,
    OptionalClaim,
    Rate,
    Since,
    Yes,
    on_deployment,
)
from claimcheck.cli.output import (
    confirm,
    counted,
    notify,
    print_items,
    print_json,
    print_table,
    progress_bar,
    say,
    say_steps,
)
from claimcheck.client import dead_letters
from claimcheck.model.checks import CURRENT
from claimcheck.model.letters import remedy
from claimcheck.model.text import iso, local, moment
from claimcheck.ops import dlq
from claimcheck.ops.dlq import LetterGroup
from claimcheck.ops.resend import say_left_alone
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.queues import DEFAULT_RATE

OneReason = Annotated[str | None, typer.Option("--reason", help="Only letters with this reason.")]
_DONE = {"redrive": "Redrove", "discard": "Discarded"}


@on_deployment
def list_letters(
    deployment: Deployment,
    claim: OptionalClaim = None,
    consumer: OneConsumer = None,
    reason: OneReason = None,
    version_id: OneVersion = None,
    since: Since = None,
    as_json: Json = False,
) -> None:
    """List every dead letter, by reason, and leave them all in place. Exit 1 if there are any."""
    selection = dlq.Selection(reason, claim, version_id)
    if since is not None:
        selection = replace(selection, since=moment("--since", since))
    found, complete = dead_letters(deployment, consumer, selection, notify)
    if as_json:
        print_items(found)
    elif selection.since and not found:
        say(f"No dead letters since {local(iso(selection.since))}.")
    else:
        _show(deployment, found)
    if found or not complete:
        raise typer.Exit(1)


def _show(deployment: Deployment, found: list[dlq.LetterReport]) -> None:
    for (consumer, reason), group in groupby(found, lambda each: (each.consumer, each.reason)):
        rows = list(group)
        say(f"{consumer}: {reason} ({len(rows):,})")
        print_table(
            ["Key", "Version", "Sent", "Ledger", "Letters", "Payload", "Detail"],
            [
                (x.key, x.version_id, local(x.sent_at), x.state, x.letters, _payload(x), x.detail)
                for x in rows
            ],
        )
        _say_overtaken(rows)
        config = deployment.consumer(consumer).config
        say_steps(
            "Next:",
            rows[0].remedy
            if len(rows) == 1 or all(x.stale for x in rows)
            else remedy(config, None, reason),
        )
        say()
    if not found:
        say("No dead letters.")


def _say_overtaken(reports: list[dlq.LetterReport]) -> None:
    for each in (x for x in reports if x.overtaken and not x.stale):
        that = "the one that failed" if each.version_id == CURRENT else each.version_id
        say(f"Overtaken: {each.key} has a newer version than {that}.")


def _payload(row: dlq.LetterReport) -> str:
    if row.payload_readable:
        return "readable" + (f" until at least {row.readable_until}" if row.readable_until else "")
    if row.version_id == CURRENT:  # a mirror's redrive runs a deletion, or what the key now holds
        return "not needed"
    return "gone" if row.key else "none"


@on_deployment
def redrive(
    deployment: Deployment,
    claim: OptionalClaim = None,
    consumer: OneConsumer = None,
    reason: OneReason = None,
    version_id: OneVersion = None,
    obsolete: Obsolete = False,
    dry_run: DryRun = False,
    rate: Rate = DEFAULT_RATE,
    as_json: Json = False,
) -> None:
    """Send dead letters back to their consumer's queue. It is safe to interrupt."""
    selection = dlq.Selection(reason, claim, version_id, obsolete=obsolete)
    _act(deployment, consumer, selection, "redrive", dry_run, rate, as_json)


@on_deployment
def discard(
    deployment: Deployment,
    claim: OptionalClaim = None,
    consumer: OneConsumer = None,
    reason: OneReason = None,
    version_id: OneVersion = None,
    dry_run: DryRun = False,
    rate: Rate = DEFAULT_RATE,
    yes: Yes = False,
    stale: Annotated[
        bool, typer.Option("--stale", help="Only letters whose claims have moved on since.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Give up on dead letters, and delete them. A CLAIM is also stopped while it is retrying."""
    selection = dlq.Selection(reason, claim, version_id, only_stale=stale)
    selection = selection.for_discarding(of_one_consumer=bool(consumer))
    ask = not (yes or dry_run or stale)
    _act(deployment, consumer, selection, "discard", dry_run, rate, as_json, ask=ask)


def _summary(consumer: str, groups: list[LetterGroup]) -> str:
    reasons = Counter("out of date" if group.stale else group.reason for group in groups)
    breakdown = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
    return f"{counted(len(groups), 'claim')} of {consumer} ({breakdown})"


def _act(
    deployment: Deployment,
    consumer: str | None,
    selection: dlq.Selection,
    action: str,
    dry_run: bool,
    rate: float,
    as_json: bool,
    *,
    ask: bool = False,
) -> None:
    reached: list[dlq.SelectedLetters] = []
    try:
        for each in deployment.select(consumer):
            with dlq.select(deployment, each, selection, notify) as selected:
                reached.append(selected)
                # Choose now, so that a dry run also leaves out what a redrive would.
                if action == "redrive":
                    selected.choose_for_redrive()
                if ask and selected.groups:
                    confirm(f"Discard {_summary(each.name, selected.groups)}?", "Not discarded.")
                if not dry_run:
                    with progress_bar(of_bytes=False) as bar:
                        task = bar.add_task(each.name, total=len(selected.groups))
                        getattr(selected, action)(rate, partial(bar.advance, task))
    finally:  # an interrupted command says what it had done
        if reached:
            _report(reached, action, dry_run=dry_run, as_json=as_json)
    if not all(each.scanned.complete and not (each.changed or each.sealed) for each in reached):
        raise typer.Exit(1)


def _report(
    reached: list[dlq.SelectedLetters], action: str, *, dry_run: bool, as_json: bool
) -> None:
    items, verb = [], f"Would {action}" if dry_run else _DONE[action]
    for selected in reached:
        name, groups = selected.consumer.name, selected.groups if dry_run else selected.finished
        own = [
            {
                "consumer": name,
                "key": group.check and group.check.key,
                "version_id": group.check and group.check.version_id,
                "reason": group.reason,
                "letters": len(group.letters),
            }
            for group in groups
        ]
        if dry_run:
            reports = dlq.explain(selected.deployment, selected.consumer, groups)
            own = [x | {"overtaken": y.overtaken} for x, y in zip(own, reports, strict=True)]
        items += own
        if own and not as_json:
            if dry_run:
                columns = ["key", "version_id", "reason"]
                print_table(["Key", "Version", "Reason"], [[x[c] for c in columns] for x in own])
                _say_overtaken(reports)
            say(f"{verb} {_summary(name, groups)}.")
            later = selected.deployment.steps_after(selected.consumer)
            if later and action == "discard" and not all(each.stale for each in groups):
                say(f"These later steps skip whatever they had not finished: {', '.join(later)}.")
        for check in filter(None, (group.check for group in selected.changed)):
            why = "is running it or no longer covers it, or it changed after it was read"
            notify(f"Left {check.key} alone: {name} {why}.")
        for check in filter(None, (group.check for group in selected.sealed)):
            why = "its newest version must run again first, and the sweep has sealed that one"
            notify(f"Left {check.key} alone: {why}. Try again in half an hour.")
        say_left_alone(name, selected.obsolete, notify)
    if as_json:
        print_json({"items": items, "dry_run": dry_run})
    elif not any(each.groups or each.changed or each.obsolete for each in reached):
        say("No dead letters match.")
