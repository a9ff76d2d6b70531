"""Commands that show many claims at once: list, also as CSV, and logs."""

import csv
import io
import json
import math
import re
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Annotated, Any

import typer

from claimcheck.cli.claims import describe_blocker
from claimcheck.cli.options import (
    Json,
    OneConsumer,
    OptionalClaim,
    Outdated,
    Since,
    Until,
    on_deployment,
)
from claimcheck.cli.output import notify, say, stream_items, until_pipe_closes
from claimcheck.model.checks import CURRENT, PART
from claimcheck.model.errors import ClaimCheckError, UsageError
from claimcheck.model.states import Unit
from claimcheck.model.text import iso, local, moment, period, plain
from claimcheck.ops.dlq import key_of
from claimcheck.ops.logs import Line, LogReader, sources
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.listing import Listing, Wanted, list_statuses, states_named
from claimcheck.stage.status import Status


@on_deployment
def list_rows(
    deployment: Deployment,
    state: Annotated[
        list[str] | None,
        typer.Option(help="Only this state, or `throttled`. Repeat it, or use commas."),
    ] = None,
    consumer: OneConsumer = None,
    since: Since = None,
    until: Until = None,
    outdated: Outdated = False,
    prefix: Annotated[str, typer.Option(help="Only keys and folders that start so.")] = "",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: Json = False,
) -> None:
    """List each version with each consumer, the latest change first. It scans the ledgers."""
    if as_csv and as_json:
        raise UsageError("give --csv or --json, not both")
    wanted = Wanted(states_named(state), *period(since, until), outdated, prefix)
    listing = list_statuses(deployment, deployment.select(consumer), wanted)
    with listing as found, until_pipe_closes():
        if as_csv:
            print_csv(found)
        elif as_json:
            stream_items(map(_fields, found))
        else:
            _show(found)


def _fields(status: Status) -> dict[str, Any]:
    """Returns the fields as `asdict` would, but without copying a result that may be large."""
    return vars(status) | {
        "progress": status.progress and asdict(status.progress),
        "blocked_by": [asdict(each) for each in status.blocked_by],
    }


def _show(found: Listing) -> None:
    def cells(x: Status) -> list[str]:
        version = x.version_id if x.unit == Unit.VERSION else CURRENT
        return [local(x.updated_at), x.consumer or "", x.state, x.key, version]

    headers = ["Updated", "Consumer", "State", "Key", "Version"]
    widths, empty = list(map(len, headers)), True
    for x in found:
        # Cap the widths, so that one long key does not push every line's last columns away.
        widths = [min(60, max(w, len(cell))) for w, cell in zip(widths, cells(x), strict=True)]
        empty = False
    if empty:
        say("Nothing matches.")
        return
    say("  ".join([*map(str.ljust, headers, widths), "Why"]))
    for x in found:
        until = x.deferred_until and f"until {local(x.deferred_until)}"
        why = ": ".join(filter(None, [until, x.reason, x.detail]))
        if x.progress and str(x.progress) not in why:  # a waiting folder's detail has it already
            why = f"{x.progress}; {why}" if why else str(x.progress)
        why = "; ".join(filter(None, [why, *map(describe_blocker, x.blocked_by[:1])]))
        say("  ".join([*map(str.ljust, cells(x), widths), why]).rstrip())


MAX_RESULT_COLUMNS = 1000
_OWN = ["updated_at", *(f.name for f in fields(Status) if f.name not in ("updated_at", "result"))]


def print_csv(found: Listing) -> None:
    columns: dict[str, None] = {}
    for each in found:
        columns |= dict.fromkeys(name for name, _ in _flattened("result", each.result))
        if len(columns) > MAX_RESULT_COLUMNS:
            raise ClaimCheckError(
                f"these results have more than {MAX_RESULT_COLUMNS:,} different fields, which is "
                "too many columns: choose fewer rows, or use --json"
            )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    sys.stdout.write("\ufeff")  # Excel needs this byte order mark to read UTF-8
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_cell, [*_OWN, *columns]))
    for each in found:
        values = _fields(each) | {"waiting_for": " ".join(each.waiting_for)}
        values["progress"] = each.progress and str(each.progress)
        values["blocked_by"] = values["blocked_by"] or None
        result = dict(_flattened("result", each.result))
        writer.writerow(map(_cell, [*map(values.get, _OWN), *map(result.get, columns)]))


def _flattened(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            # Quoted, a field named a.b is told apart from b inside a.
            step = json.dumps(name, ensure_ascii=False) if re.search(r'[."]', name) else name
            yield from _flattened(f"{path}.{step}", inner)
    elif value is not None or path != "result":
        yield path, value


def _cell(value: Any) -> object:
    if value is None or type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)", lambda x: plain(x[0]), text)
    if re.fullmatch(r"-[0-9]+(\.[0-9]+)?", text):
        return text
    # Some locales' spreadsheets start a new cell at each semicolon, and then at each line.
    text = re.sub(r'([;\t\n])(?=[ "]*[=+@-])', r"\1'", text)
    first = next((char for char in text if char.isprintable() and not char.isspace()), "")
    return f"'{text}" if unicodedata.normalize("NFKC", first) in ("=", "+", "-", "@") else text


@on_deployment
def logs(
    deployment: Deployment,
    claim: OptionalClaim = None,
    consumer: OneConsumer = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN", help="15m, 2d, a date or a time. Default: 1h, or all of a claim's."
        ),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for new lines.")] = False,
    as_json: Json = False,
) -> None:
    """Show log lines, oldest first. A claim's include what its handler printed."""
    if since is None and claim is None:
        since = "1h"
    start = 0 if since is None else moment("--since", since)
    key = key_of(deployment, claim, [])
    reader = LogReader(deployment.client("logs"), sources(deployment, consumer), key, notify)
    with until_pipe_closes():
        if as_json and not follow:
            stream_items(map(_item, reader.read(start)))
            return
        line = None
        for line in reader.follow(start) if follow else reader.read(start):
            if as_json:
                print(json.dumps(_item(line)))
            else:
                _show_line(line, with_key=key is None)
            if follow:
                sys.stdout.flush()
        if line is None:
            notify(f"No log lines since {local(iso(start))}." if since else "No log lines.")


def _item(line: Line) -> dict[str, Any]:
    item = vars(line) | {"time": iso(line.time, "milliseconds")}
    del item["id"]
    return item


def _short_version(version_id: str | None) -> str:
    """Shortens a version's or a part's id to its start, which is enough to tell it apart."""
    if version_id == "":  # a mirror's handler is running a deletion
        return "deleted"
    match str(version_id or "").split(" "):
        case [mark, of_its_file, part_id] if mark == PART:
            return f"{_short_version(of_its_file)} part {part_id[:8]}"
    return CURRENT if version_id == CURRENT else str(version_id or "")[:8]


def _show_line(line: Line, *, with_key: bool) -> None:
    subject = line.key if with_key else _short_version(line.version_id)
    fields = " ".join(f"{name}={value}" for name, value in line.fields.items())
    parts = [local(iso(line.time)), line.consumer, subject, line.level]
    first, *rest = f"{line.message}  {fields}".rstrip().expandtabs(4).split("\n")
    say("  ".join(map(str, filter(None, [*parts, first]))))
    for each in rest:
        say(f"    {each}")
