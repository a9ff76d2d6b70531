"""A row in every phase, every kind of event, and the manual's diagram, drawn by trying them all.

`python -m tests.support.machine` prints the diagram.
"""

from collections import defaultdict
from dataclasses import replace

from claimcheck.ledger import events
from claimcheck.ledger.content import Content
from claimcheck.ledger.events import Cause, Returned
from claimcheck.ledger.machine import step
from claimcheck.ledger.row import (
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
    Pending,
    Place,
    Plan,
    RateSlot,
    Reminder,
    Row,
    Run,
    Running,
    Skipped,
)
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.states import Reason

NOW, PAST, SOON = 1_800_000_000, 1_799_999_900, 1_800_000_100
_NAMES = ["app", "stage", "name", "bucket", "queue_url", "dlq_url", "table"]
CONFIG = ConsumerConfig(known_types=[], versions="ordered", **dict.fromkeys(_NAMES, "a"))
INPUTS = {"first": Input(1, PAST)}
CONTENT = Content("v1", 7, PAST, "etag", "digest", "tags")
PHASES = [
    Pending(),
    *(Running("ours", until) for until in (PAST, SOON)),
    *(Backoff(until, Reason.FAILED, "it failed") for until in (PAST, SOON)),
    *(Deferred(until, until, Reason.LATER, "it waits") for until in (PAST, SOON)),
    *(Dying(Reason.REJECTED, "no", 1, x, until) for x in ("ours", None) for until in (PAST, SOON)),
    Dead(Reason.REJECTED, "no"),
    Done(),
    *(Skipped(why) for why in (None, Reason.BY_HANDLER, Reason.SUPERSEDED)),
    Discarded(Reason.REJECTED),
    Erased(),
]
# Every field differs from its default, so that a test sees any that a new run keeps.
USED_RUN = Run(
    number=3,
    inputs=INPUTS,
    attempts=2,
    failures=1,
    throttles=1,
    open_leases=1,
    even_if_deleted=True,
    paused=True,
    note='"secret"',
    written='{"secret": "v1"}',
    answer='"secret"',
    wakes=2,
    answers=2,
    wakes_seen=2,
    answers_seen=1,
    waited=60,
    turn=RateSlot(PAST, CONFIG.rate),
    hop=4,
    id="current~1",
    in_doubt=True,
    replayed=True,
    plan=Plan("old", PAST, 10, 3),
    written_manifest="v1 300",
)


def rows():
    """Each phase as a first run finds it, with a history, at its last attempt, and sealed."""
    yield Row("key", "v1")
    for phase in PHASES:
        commit = Commit(1, PAST, INPUTS) if isinstance(phase, Done) else None
        plain = Row("key", "v1", phase, commit=commit, updated_at=PAST)
        if plain.lease:
            plain = replace(plain, run=Run(open_leases=1), place=Place(calls=1))
        yield plain
        yield replace(plain, sealed_until=SOON)
        yield replace(plain, reopened_at=PAST)
        if isinstance(phase, Erased):
            continue
        yield replace(plain, run=replace(plain.run, failures=CONFIG.max_attempts - 1))
        yield replace(
            plain,
            run=replace(USED_RUN, turn=None) if isinstance(phase, Deferred) else USED_RUN,
            commit=Commit(2, PAST, INPUTS, '"secret"', "sha256", '{"secret": "v0"}', "old-code"),
            place=Place("v0", (Follower("v2", 7, PAST),), unnamed_followers=True, calls=2),
            deaths=1,
            failing_since=PAST,
            reopened_at=PAST,
        )
    yield Row("key", "~plan v1 plan 0")


def events_for(row):
    """One of every kind, as someone who had seen that row would send it."""
    if row.is_below_a_file:
        return [events.Record("[]", SOON)]
    pause = events.Pause('"note"', "{}", 0, 0)
    return [
        *(events.Lease(token, SOON, INPUTS, True, "1 A") for token in ("ours", "theirs")),
        events.Retarget("ours", CONTENT),
        events.Renew("ours", SOON + 1),
        *(events.GiveBack("ours", why) for why in Returned),
        events.Succeed("ours", "1", "sha256", "{}", in_turn=True, code_version="new-code"),
        events.Decline("ours", Reason.BY_HANDLER, "not wanted"),
        events.Retry("ours", Reason.FAILED, "it failed", SOON, called=True),
        events.Retry("ours", Reason.UNTAGGED, "no tag", 0, called=False),
        events.Defer("ours", Reason.LATER, "it waits", SOON, True, pause),
        events.Defer("ours", Reason.THROTTLED, "not now", SOON, called=True),
        events.Defer(
            "ours", Reason.RATE_LIMITED, None, SOON, False, turn=RateSlot(SOON, CONFIG.rate)
        ),
        events.Doom("ours", Reason.REJECTED, "no"),
        events.RetryLetter("ours", SOON),
        events.Bury("ours"),
        *(events.Restart(cause, row, stamp="etag 5") for cause in Cause),
        *(events.Restart(cause, row, content=CONTENT) for cause in (Cause.CHANGED, Cause.DOUBT)),
        events.Move(CONTENT, row),
        events.Doubt("lost"),
        events.Expect(Reminder(1, SOON)),
        events.Arrive(2),
        events.Stir(NOW),
        events.Gather(Gathering(PAST, (("a", "v1"),)), row),
        events.Planned("ours", Plan("plan", PAST, 10, 3)),
        events.Supersede(Reason.SUPERSEDED, row),
        events.Discard(Reason.REJECTED, row),
        events.Erase(NOW),
        events.TakeOver(NOW),
        events.Owe(),
        events.Queue("v0"),
        events.Follow(Follower("v3", 7, PAST)),
        events.ForgetUnnamed(),
        events.NoteHop(5, row),
        events.ForgetCalls(row),
        events.Keep(True, NOW),
        events.Seal(SOON + 1, row),
        events.Unseal(SOON),
        events.SetExpiry(SOON, row),
        events.SetUploaded("1 A"),
    ]


def transitions():
    """Each row and event that the machine takes, with the row that results."""
    for row in rows():
        for event in events_for(row):
            if isinstance(after := step(row, event, CONFIG, NOW), Row):
                yield row, event, after


def diagram():
    """A delivery's events as a picture. The others reach from most phases, so they are a table."""
    arrows, starts = defaultdict(dict), defaultdict(dict)
    for row, event, after in transitions():
        before, then, name = (type(x).__name__ for x in (row.phase, after.phase, event))
        if isinstance(event, events.Lease | events.GiveBack | events.Verdict):
            if before != then:
                arrows[before, then][name] = None
        elif before != then and not row.is_below_a_file:
            cause = f"({event.cause.name})" if isinstance(event, events.Restart) else ""
            starts[name + cause, then][before] = None
    lines = ["```mermaid", "stateDiagram-v2", "    [*] --> Pending"]
    lines += [f"    {a} --> {b}: {', '.join(names)}" for (a, b), names in arrows.items()]
    lines += ["```", "", "| Event | From | To |", "|---|---|---|"]
    lines += [f"| `{x}` | {', '.join(own)} | {to} |" for (x, to), own in sorted(starts.items())]
    return "\n".join(lines)


if __name__ == "__main__":
    print(diagram())
