"""How a row is stored. Only the IAM policies of the sweep and of a waker also name attributes.

An attribute that is absent has its default, so a zero, a false or an empty value is left out,
unless it means something other than what its absence does.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from claimcheck.ledger.row import (
    FORMAT,
    UNREAD,
    Backoff,
    Commit,
    Dead,
    Deferred,
    Discarded,
    Done,
    Dying,
    Erased,
    Follower,
    Input,
    Inputs,
    JsonText,
    Pending,
    Phase,
    Place,
    RateSlot,
    Row,
    Run,
    Running,
    Skipped,
)
from claimcheck.model.checks import Identity
from claimcheck.model.states import WAITS, Reason, State

Value = str | float | bool | None  # None is an attribute that is absent
Item = dict[str, dict[str, Any]]  # as DynamoDB spells it
RATE_ROW = "rate"  # the version id of an item that holds a rate's next free times


@dataclass(frozen=True)
class Condition:
    """A DynamoDB expression, in which #name is an attribute and :name an operand."""

    text: str
    operands: Mapping[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Update:
    """One conditional write."""

    condition: Condition
    values: Mapping[str, Value] = field(default_factory=dict)
    increments: Mapping[str, int] = field(default_factory=dict)


def primary_key(identity: Identity) -> Item:
    return {"key": {"S": identity[0]}, "version_id": {"S": identity[1]}}


def plain_values(item: Item) -> dict[str, Any]:
    return {
        name: _number(value) if kind == "N" else value
        for name, typed in item.items()
        for kind, value in typed.items()
    }


def _number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


# Reading.


def decode(item: Item, *, whole: bool = True) -> Row:
    """Unless the item is `whole`, it was read with only its `SMALL` attributes."""
    stored = plain_values(item)
    if not whole:
        stored.update(dict.fromkeys(LARGE, UNREAD))
    phase, get = _phase(stored), stored.get
    leased = phase.state == State.RUNNING
    has_own_time = isinstance(phase, Running | Backoff | Deferred | Dying)
    return Row(
        stored["key"],
        stored["version_id"],
        phase,
        _run(stored, phase),
        _commit(stored, phase),
        _place(stored, phase),
        recorded_by=None if leased else get("lease_token"),
        fenced_until=0 if has_own_time else get("lease_until", 0),
        deaths=get("deaths", 0),
        reopened_at=get("reopened_at") or int(get("reopened", False)),
        stamp=get("stamp"),
        uploaded=get("uploaded"),
        stranded=get("outputs") if isinstance(phase, Erased) else None,
        owed=get("owed", False),
        kept=get("reason") == Reason.UNFINISHED and isinstance(phase, Pending | Running),
        repaired_at=get("repaired_at", 0),
        sealed_until=get("sealed_until", 0),
        updated_at=get("updated_at"),
        expires_at=get("expires_at"),
        format=get("format", FORMAT),
        item=stored,
    )


def _phase(stored: Mapping[str, Any]) -> Phase:
    """The states `running` and `retrying` each stand for several phases."""
    state, until = State(stored.get("state", State.PENDING)), stored.get("lease_until", 0)
    reason, detail = stored.get("reason"), stored.get("detail")
    match state:
        case State.RUNNING | State.RETRYING if tries := stored.get("letter_failures"):
            token = stored.get("lease_token") if state == State.RUNNING else None
            return Dying(str(reason), detail, tries, token, until)
        case State.RUNNING:
            return Running(stored.get("lease_token", "unknown"), until)
        case State.RETRYING if reason in WAITS:
            return Deferred(until, stored.get("due_at", until), reason, detail)
        case State.RETRYING:
            return Backoff(until, reason or Reason.FAILED, detail)
        case State.DEAD:
            return Dead(reason or Reason.UNFINISHED, detail)
        case State.DONE:
            return Done()
        case State.SKIPPED:
            return Skipped(reason, detail)
        case State.DISCARDED:
            return Discarded(reason, detail)
        case State.ERASED:
            return Erased()
    return Pending()


# These fields of a run are stored under their own names.
_OF_A_RUN = (
    *("attempts", "failures", "open_leases", "even_if_deleted", "paused", "note", "written"),
    *("answer", "wakes", "answers", "wakes_seen", "answers_seen", "waited", "hop"),
)


def _run(stored: Mapping[str, Any], phase: Phase) -> Run:
    return Run(
        number=stored.get("reruns", 0) + 1,
        inputs=_inputs(stored.get("died_on" if isinstance(phase, Dead) else "began_on")),
        turn=RateSlot(stored.get("due_at", 0), stored["rate"]) if "rate" in stored else None,
        **{name: stored[name] for name in _OF_A_RUN if name in stored},
    )


def _commit(stored: Mapping[str, Any], phase: Phase) -> Commit | None:
    # The first rows of format 1 had no count, so only their state shows the commit.
    if not (number := stored.get("commits", int(isinstance(phase, Done)))):
        return None
    return Commit(
        number,
        stored.get("first_commit_at", 0),
        _inputs(stored.get("basis")),
        stored.get("result"),
        stored.get("integrity"),
        None if isinstance(phase, Erased) else stored.get("outputs"),
    )


def _place(stored: Mapping[str, Any], phase: Phase) -> Place:
    calls = stored.get("calls", 0)
    # Format 1 did not count calls, so its attempts stand in until a count is stored.
    unended = isinstance(phase, Pending | Running | Backoff | Deferred | Dying)
    if stored.get("format") == 1 and unended and "calls" not in stored:
        calls = stored.get("failures", 0) + stored.get("open_leases", 0)
    # A null in the list stands for unnamed followers, as does `followed` with no list.
    listed = json.loads(stored.get("followers", "[null]" if stored.get("followed") else "[]"))
    followers = tuple(Follower(*each) for each in listed if each)
    return Place(
        stored.get("ahead"), followers, None in listed, stored.get("in_turn", False), calls
    )


def _inputs(text: JsonText) -> Inputs:
    """Each upstream's count of commits is under its name, and its first's time under name@."""
    stored = json.loads(text) if text else {}
    counts = {name: count for name, count in stored.items() if not name.endswith("@")}
    return {name: Input(count, stored.get(f"{name}@", 0)) for name, count in counts.items()}


# Writing.


def encode(row: Row) -> dict[str, Value]:
    """Every attribute that this release knows, but for the key and `revision`."""
    phase, run, place = row.phase, row.run, row.place
    commit = row.commit or Commit(0)
    named = ([each.version_id, each.size, each.uploaded] for each in place.followers)
    listed = [*named, *[None] * place.unnamed_followers]
    turn_at = run.turn and run.turn.at
    values = {
        "state": row.updated_at and (State.RETRYING if isinstance(phase, Deferred) else row.state),
        "reason": row.reason,
        "detail": row.detail,
        "lease_token": row.lease.token if row.lease else row.recorded_by,
        "lease_until": getattr(phase, "until", row.fenced_until),
        "letter_failures": isinstance(phase, Dying) and phase.tries,
        "due_at": phase.due_at if isinstance(phase, Deferred) else turn_at,
        "reruns": run.number - 1,
        "began_on": _inputs_text(run.inputs),
        "died_on": isinstance(phase, Dead) and _inputs_text(run.inputs),
        "rate": run.turn and run.turn.rate,
        **{name: getattr(run, name) for name in _OF_A_RUN},
        "commits": commit.number,
        "first_commit_at": commit.first_at,
        "basis": _inputs_text(commit.inputs),
        "result": commit.result,
        "integrity": commit.integrity,
        "outputs": row.stranded if isinstance(phase, Erased) else commit.outputs,
        # An invocation that began before an upgrade looks only at `followed`, when it ends.
        "followed": bool(listed),
        "followers": listed and json.dumps(listed),
        "in_turn": place.in_turn,
        "deaths": row.deaths,
        "reopened": bool(row.reopened_at),
        "reopened_at": row.reopened_at,
        "stamp": row.stamp,
        "uploaded": row.uploaded,
        "owed": row.owed,
        "repaired_at": row.repaired_at,
        "sealed_until": row.sealed_until,
        "updated_at": row.updated_at,
        "expires_at": row.expires_at,
        "format": row.updated_at and row.format,
    }
    even_if_empty = {"ahead": place.ahead, "calls": place.calls or (0 if row.format == 1 else None)}
    return {name: value or None for name, value in values.items()} | even_if_empty


def _inputs_text(inputs: Inputs) -> JsonText:
    counts = {name: each.commits for name, each in inputs.items()}
    dates = {f"{name}@": each.first_at for name, each in inputs.items() if each.first_at}
    return json.dumps(counts | dates) if inputs else None


LARGE = ("result", "outputs", "note", "answer", "written")  # and private
SMALL = ["key", "version_id", "revision", *(x for x in encode(Row("", "")) if x not in LARGE)]


def swap(before: Row, after: Row) -> Update | None:
    """The write that makes one row the other, unless anyone else has written first.

    It names only what changes, so it keeps any attribute that a later release added.
    """
    stored = before.item
    # A new phase also clears what an earlier release left behind. A note leaves that alone,
    # because the sweep is allowed to write only a few attributes.
    is_a_note = (before.phase, before.updated_at) == (after.phase, after.updated_at)
    was = encode(before) if is_a_note else stored or {}
    if not (values := {k: v for k, v in encode(after).items() if v != was.get(k)}):
        return None
    if stored is None:
        unchanged = Condition("attribute_not_exists(#key)")
    elif "revision" in stored:
        unchanged = Condition("#revision = :revision", {"revision": stored["revision"]})
    else:
        unchanged = Condition("attribute_exists(#key) AND attribute_not_exists(#revision)")
    return Update(unchanged, values | {"revision": (stored or {}).get("revision", 0) + 1})


def waking(run: int, answer: JsonText, unless: Sequence[State]) -> Update:
    """The one write that does not go through `machine.step`, since a waker may read no row.

    It changes no phase. It raises the revision, so a swap that is under way sees the answer.
    """
    open_row = state_not_among(unless)
    same_run = "#reruns = :reruns" if run > 1 else "attribute_not_exists(#reruns)"
    condition = Condition(
        f"attribute_exists(#state) AND {open_row.text} AND {same_run}",
        {**open_row.operands, **({"reruns": run - 1} if run > 1 else {})},
    )
    counts = {"revision": 1, "wakes": 1}
    if answer is None:
        return Update(condition, {}, counts)
    return Update(condition, {"answer": answer}, counts | {"answers": 1})


# Choosing rows.


def with_key(key: str) -> Condition:
    return Condition("#key = :key", {"key": key})


def with_reason(reason: Reason) -> Condition:
    return Condition("#reason = :reason", {"reason": reason})


def state_among(states: Sequence[State]) -> Condition:
    listed = ", ".join(f":{state}" for state in states)
    return Condition(f"#state IN ({listed})", {state: state for state in states})


def state_not_among(states: Sequence[State]) -> Condition:
    among = state_among(states)
    return Condition(f"(attribute_not_exists(#state) OR NOT {among.text})", among.operands)


def loose_ends(now: float, usual_life_began: float | None) -> Condition:
    """Rows that are unfinished or erased, or that have outlived their usual life."""
    unfinished = state_not_among([State.DONE, State.SKIPPED, State.DISCARDED])
    if usual_life_began is None:
        return unfinished
    return Condition(
        f"{unfinished.text} OR (#updated_at < :long_ago AND #expires_at > :now)",
        {**unfinished.operands, "now": now, "long_ago": usual_life_began},
    )
