"""How a row is stored. Only the sweep's IAM policy also names attributes.

An attribute that is absent has its default, so a zero, a false or an empty value is left out,
unless it means something other than what its absence does.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from claimcheck.ledger.content import Content, Erasure, Members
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
    Gathering,
    Input,
    Inputs,
    JsonText,
    Pending,
    Phase,
    Place,
    Plan,
    RateSlot,
    Reminder,
    Row,
    Run,
    Running,
    Skipped,
)
from claimcheck.model.checks import BELOW_A_FILE, Identity
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.states import WAITS, Reason, State

Value = str | float | bool | None  # None is an attribute that is absent
Item = dict[str, dict[str, Any]]  # as DynamoDB spells it
RATE_ROW = "rate"  # the version id of an item that holds a rate's next free times
# The sweep's bookmark has that version id too, so that every release knows it for no row.
BOOKMARK, BOOKMARK_TEXT = ("sweep", RATE_ROW), "bookmark"
# The index is keyed by `reason`. A backlog would write all its rows under one key of the index,
# and a throttled index throttles its table, so these are stored as `quiet_reason`.
_QUIET = {
    State.RETRYING: (Reason.LATER, Reason.RATE_LIMITED, Reason.PARTS),
    State.SKIPPED: (Reason.SUPERSEDED, Reason.DELETED, Reason.BY_HANDLER),
}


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
    """A value of a kind that is never written here stays as DynamoDB spells it."""
    return {
        name: _number(value) if kind == "N" else value if kind in ("S", "BOOL") else typed
        for name, typed in item.items()
        for kind, value in typed.items()
    }


def _number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


# Reading.


def decode(item: Item, *, whole: bool = True) -> Row:
    """Unless the item is `whole`, it was read with only its `small_attributes`.

    It raises nothing, so that one spoilt item stops no sweep, command or neighbour.
    """
    stored = plain_values(item)
    if not whole:
        stored = dict.fromkeys(LARGE, UNREAD) | stored
    try:
        return _row(_well_typed(stored), stored)
    except (ValueError, TypeError, AttributeError, RecursionError):
        detail = "its item in the ledger holds a value that claimcheck does not write"
        changed_at = stored.get("updated_at")
        return Row(
            stored["key"],
            stored["version_id"],
            Dead(Reason.UNREADABLE_ROW, detail),
            updated_at=changed_at if isinstance(changed_at, int) and changed_at < 2**33 else 1,
            item=stored,
        )


def _well_typed(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """A waker can write anything under its own attributes, and that must spoil nothing else."""
    wrong = [k for k, value in stored.items() if k in _TYPES and not _fits(k, value)]
    if not set(wrong).issubset(WAKER_WRITES):
        raise TypeError(wrong)
    for name in ("outputs", "written"):  # which deletion and erasure go by
        if stored.get(name, UNREAD) != UNREAD and not isinstance(json.loads(stored[name]), dict):
            raise TypeError(name)
    return {k: value for k, value in stored.items() if k not in wrong} if wrong else stored


def _fits(name: str, value: object) -> bool:
    """To Python a bool is an int too, and to DynamoDB it is not."""
    return isinstance(value, _TYPES[name]) and isinstance(value, bool) == (name in _SWITCHES)


def _row(stored: Mapping[str, Any], item: Mapping[str, Any]) -> Row:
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
        failing_since=get("failing_since", 0),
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
        content=_content(get("content")),
        mirrored=get("mirrored", False),
        reminder=Reminder(get("reminder", 0), get("reminder_at", 0)),
        erasure=_erasure(stored["erasure"]) if "erasure" in stored else None,
        gathering=_gathering(get("gathering")),
        ended_on=_content(get("ended_on")),
        stirred_at=get("stirred_at", 0),
        thinned_for=get("thinned_for", 0),
        has_parts_out=get("has_parts_out", False),
        replays=get("replays", 0),
        name=get("part_name"),
        item=item,
    )


def _phase(stored: Mapping[str, Any]) -> Phase:
    """The states `running` and `retrying` each stand for several phases."""
    state, until = State(stored.get("state", State.PENDING)), stored.get("lease_until", 0)
    reason, detail, quiet = (stored.get(x) for x in ("reason", "detail", "quiet_reason"))
    # An earlier release may have written a later phase, and left the quiet reason behind.
    if not reason and (quiet in _QUIET.get(state, ()) or _is_below_a_file(stored)):
        reason = quiet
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


def _is_below_a_file(stored: Mapping[str, Any]) -> bool:
    return bool(stored["version_id"].startswith(BELOW_A_FILE))


# These fields of a run are stored under their own names.
_OF_A_RUN = (
    *("attempts", "failures", "open_leases", "even_if_deleted", "paused", "note", "written"),
    *("answer", "wakes", "answers", "wakes_seen", "answers_seen", "waited", "hop", "throttles"),
    *("in_doubt", "replayed", "written_manifest"),
)


def _run(stored: Mapping[str, Any], phase: Phase) -> Run:
    return Run(
        number=stored.get("reruns", 0) + 1,
        inputs=_inputs(stored.get("died_on" if isinstance(phase, Dead) else "began_on")),
        turn=RateSlot(stored.get("due_at", 0), stored["rate"]) if "rate" in stored else None,
        id=stored.get("run_id"),
        plan=Plan(*json.loads(stored["plan"])) if "plan" in stored else None,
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
        stored.get("code_version"),
        stored.get("commit_run_id"),
        _content(stored.get("commit_content")),
        stored.get("manifest"),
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


def _erasure(text: str) -> Erasure:
    at, version_ids, uploaded, pending = json.loads(text)
    return Erasure(at, tuple(version_ids), uploaded, pending)


def _content(text: JsonText) -> Content | None:
    if not text:
        return None
    *own, members = json.loads(text)
    return replace(Content(*own), members=members and Members(*members))


def _gathering(text: JsonText) -> Gathering | None:
    if not text:
        return None
    since, watched, needs_new_marker = json.loads(text)
    return Gathering(since, tuple((key, version) for key, version in watched), needs_new_marker)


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
    # A file's row speaks for its parts, so nobody looks for those in the index.
    is_quiet = row.is_below_a_file or row.reason in _QUIET.get(_as_stored(row.state), ())
    turn_at = run.turn and run.turn.at
    values = {
        "state": row.updated_at and _as_stored(row.state),
        "reason": not is_quiet and row.reason,
        "quiet_reason": is_quiet and row.reason,
        "detail": row.detail,
        "lease_token": row.lease.token if row.lease else row.recorded_by,
        "lease_until": getattr(phase, "until", row.fenced_until),
        "letter_failures": isinstance(phase, Dying) and phase.tries,
        "due_at": phase.due_at if isinstance(phase, Deferred) else turn_at,
        "reruns": run.number - 1,
        # Only a wake's condition looks at this, so nothing is lost if a waker spoils it.
        "runs_ended": run.number if row.final else run.number - 1,
        "began_on": _inputs_text(run.inputs),
        "died_on": isinstance(phase, Dead) and _inputs_text(run.inputs),
        "rate": run.turn and run.turn.rate,
        **{name: getattr(run, name) for name in _OF_A_RUN},
        "commits": commit.number,
        "first_commit_at": commit.first_at,
        "basis": _inputs_text(commit.inputs),
        "result": commit.result,
        "integrity": commit.integrity,
        "code_version": commit.code_version,
        "outputs": row.stranded if isinstance(phase, Erased) else commit.outputs,
        # An invocation that began before an upgrade looks only at `followed`, when it ends.
        "followed": bool(listed),
        "followers": listed and json.dumps(listed),
        "in_turn": place.in_turn,
        "deaths": row.deaths,
        "failing_since": row.failing_since,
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
        "content": row.content and json.dumps(astuple(row.content)),
        "mirrored": row.mirrored,
        "run_id": run.id,
        "commit_run_id": commit.run_id,
        "commit_content": commit.content and json.dumps(astuple(commit.content)),
        "reminder": row.reminder.number,
        "reminder_at": row.reminder.due_at,
        "erasure": row.erasure and json.dumps(astuple(row.erasure)),
        "gathering": row.gathering and json.dumps(astuple(row.gathering), ensure_ascii=False),
        "ended_on": row.ended_on and json.dumps(astuple(row.ended_on)),
        "stirred_at": row.stirred_at,
        "thinned_for": row.thinned_for,
        "plan": run.plan and json.dumps(astuple(run.plan)),
        "has_parts_out": row.has_parts_out,
        "replays": row.replays,
        "part_name": row.name,
        "manifest": commit.manifest,
    }
    even_if_empty = {"ahead": place.ahead, "calls": place.calls or (0 if row.format == 1 else None)}
    return {name: value or None for name, value in values.items()} | even_if_empty


def _as_stored(state: State) -> State:
    return State.RETRYING if state == State.DEFERRED else state


def _inputs_text(inputs: Inputs) -> JsonText:
    counts = {name: each.commits for name, each in inputs.items()}
    dates = {f"{name}@": each.first_at for name, each in inputs.items() if each.first_at}
    return json.dumps(counts | dates) if inputs else None


PART_NAME = "part_name"
# These are private too.
LARGE = (
    "result",
    "outputs",
    "note",
    "answer",
    "written",
    "manifest",
    "written_manifest",
    PART_NAME,
)
_ALL_SMALL = ["key", "version_id", "revision", *(x for x in encode(Row("", "")) if x not in LARGE)]
_NOT_OF_A_VERSION = (
    *("content", "mirrored", "run_id", "in_doubt", "commit_run_id", "commit_content", "erasure"),
    *("reminder", "reminder_at", "gathering", "stirred_at", "thinned_for", "replayed"),
    *("ended_on", "plan", "has_parts_out", "replays"),
)
SMALL = [name for name in _ALL_SMALL if name not in _NOT_OF_A_VERSION]  # of a version's row
# IAM cannot tell an attribute in a condition from one that is set, and lets a waker set both.
# So its write names nothing that decides what runs, and it may only read the rest.
WAKER_READS = ["key", "version_id", "state", "reruns"]
WAKER_WRITES = ["key", "version_id", "answer", "answers", "wakes", "runs_ended"]
_TEXTS = (
    *("key", "version_id", "state", "reason", "detail", "lease_token", "began_on", "died_on"),
    *("rate", "basis", "integrity", "followers", "stamp", "uploaded", "ahead", "code_version"),
    "quiet_reason",
    *("content", "run_id", "commit_run_id", "commit_content", "erasure", "gathering", "plan"),
    "ended_on",
    *LARGE,
)
_SWITCHES = (
    *("even_if_deleted", "paused", "followed", "in_turn", "reopened", "owed"),
    *("mirrored", "in_doubt", "replayed", "has_parts_out"),
)
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_ALL_SMALL, (int, float)),
    **dict.fromkeys(("revision", "reruns", "wakes", "answers"), (int,)),
    **dict.fromkeys(_TEXTS, (str,)),
    **dict.fromkeys(_SWITCHES, (bool,)),
}


def small_attributes(config: ConsumerConfig) -> list[str]:
    """What someone reads, and IAM lets them read, of that ledger's rows without their results."""
    return _ALL_SMALL if config.follows_content or config.each_output_of else SMALL


def swap(before: Row, after: Row) -> Update | None:
    """The write that makes one row the other, unless anyone else has written first.

    It names only what changes, so it keeps any attribute that a later release added.
    """
    stored = before.item
    # A new phase also clears what an earlier release left behind. A note leaves that alone,
    # because the sweep is allowed to write only a few attributes.
    is_a_note = _progress(before) == _progress(after)
    was = encode(before) if is_a_note else stored or {}
    if not (values := {k: v for k, v in encode(after).items() if v != was.get(k)}):
        return None
    if stored is None:
        return Update(Condition("attribute_not_exists(#key)"), values | {"revision": 1})
    revision, wakes = stored.get("revision", 0), stored.get("wakes", 0)
    if "revision" not in stored:
        unchanged = Condition("attribute_exists(#key) AND attribute_not_exists(#revision)")
    elif _fits("revision", revision):
        unchanged = Condition("#revision = :revision", {"revision": revision})
    else:  # an unreadable row, which this write mends
        unchanged, revision = Condition("attribute_exists(#key)"), 0
    # A waker may not raise the revision, so its own count shows that it has written.
    if not is_a_note and _fits("wakes", wakes):
        unwoken = f"{unchanged.text} AND NOT #wakes > :wakes"
        unchanged = Condition(unwoken, {**unchanged.operands, "wakes": wakes})
    return Update(unchanged, values | {"revision": revision + 1})


def _progress(row: Row) -> tuple[object, ...]:
    return row.phase, row.run.number, row.updated_at


def state_of_run(item: Item, run: int) -> State | None:
    """For an item with only what a waker reads. None if that is not its present run."""
    row = decode(item)
    return row.state if "state" in item and row.run.number == run else None


def waking(run: int, answer: JsonText) -> Update:
    """The one write that does not go through `machine.step`, since a waker may change no phase.

    Its condition holds unless the run has ended since the waker read the row's state.
    """
    goes_on = Condition("attribute_exists(#key) AND NOT #runs_ended >= :run", {"run": run})
    if answer is None:
        return Update(goes_on, {}, {"wakes": 1})
    return Update(goes_on, {"answer": answer}, {"wakes": 1, "answers": 1})


# Choosing rows.


def with_key(key: str) -> Condition:
    return Condition("#key = :key", {"key": key})


def with_key_between(key: str, first: str, last: str) -> Condition:
    operands: dict[str, Value] = {"key": key, "first": first, "last": last}
    return Condition("#key = :key AND #version_id BETWEEN :first AND :last", operands)


def with_reason(reason: Reason) -> Condition:
    return Condition("#reason = :reason", {"reason": reason})


def state_among(states: Sequence[State]) -> Condition:
    stored: dict[str, Value] = {name: name for name in map(_as_stored, states)}
    return Condition(f"#state IN ({', '.join(f':{name}' for name in stored)})", stored)


def state_not_among(states: Sequence[State]) -> Condition:
    among = state_among(states)
    return Condition(f"(attribute_not_exists(#state) OR NOT {among.text})", among.operands)


def loose_ends(config: ConsumerConfig, now: float, written_since: float | None = None) -> Condition:
    """Rows that the sweep may have to do something about. `is_a_loose_end` tells most of them
    from those that were only passed over or lately written."""
    unfinished = state_not_among([State.DONE, State.SKIPPED, State.DISCARDED])
    terms, operands = [unfinished.text], dict(unfinished.operands)
    if long_ago := usual_life_began(config, now):
        terms.append("(#updated_at < :long_ago AND #expires_at > :soon)")
        operands |= {"long_ago": long_ago, "soon": now + _SOON_SECONDS}
    if config.follows_content:
        terms += [f"attribute_exists(#{name})" for name in _LOOSE_IN_A_MIRROR]
    elif config.versions == "latest":  # after that long, the rotation alone finds a rollback
        has_a_reason = "(attribute_exists(#reason) OR attribute_exists(#quiet_reason))"
        is_stored = "attribute_not_exists(#sealed_until) AND #updated_at > :of_late"
        terms.append(f"(#state = :skipped AND {has_a_reason} AND {is_stored})")
        operands |= {"of_late": now - _PASSED_OVER_SECONDS}
    if written_since is not None:
        terms.append("#updated_at >= :written_since")
        operands |= {"written_since": written_since}
    return Condition(" OR ".join(terms), operands)


_SOON_SECONDS = 2 * 86_400  # a row that expires by then has been given its usual life already
_PASSED_OVER_SECONDS = 60 * 86_400
_LOOSE_IN_A_MIRROR = ("erasure", "gathering", "in_doubt", "repaired_at")


def usual_life_began(config: ConsumerConfig, now: float) -> float | None:
    """A final row from before then is kept only in case its version still is."""
    days = config.unfinished_days and config.ledger_ttl_days
    return now - (days - 1) * 86_400 if days and not config.keeps_rows else None


def is_a_loose_end(row: Row, config: ConsumerConfig, now: float) -> bool:
    """Whether it is unfinished or erased, or has outlived its usual life."""
    if not row.final or isinstance(row.phase, Erased):
        return True
    if config.follows_content:
        return any(name in (row.item or {}) for name in _LOOSE_IN_A_MIRROR)
    is_old = (row.updated_at or 0) < (usual_life_began(config, now) or 0)
    return is_old and (row.expires_at or 0) > now + _SOON_SECONDS


def kept_for_ever() -> Condition:
    return Condition("attribute_not_exists(#expires_at)")
