"""The handler of every consumer, which does what the script has told it to, and keeps count."""

from typing import Any, NamedTuple

from claimcheck import Claim, Later, Reject, Skip
from claimcheck.testing.stand_ins.services import refusal
from simulation.search import actors
from simulation.search.aws import CURRENT
from simulation.search.record import Pair
from simulation.search.world import World

HANDLERS = "handlers"


class Act(NamedTuple):
    """One call: it works for a while, has its effect, and then ends."""

    ending: str = "returns"
    seconds: float = 0
    writes_output: bool = False
    wait: float = 0
    splits: bool = False  # it writes each letter of its payload as an output, named by its place


SUCCEED, FAIL, REJECT = Act(), Act("fails"), Act("rejects")
SKIP, CRASH, THROTTLED = Act("skips"), Act("crashes"), Act("is throttled")
SPLIT = Act(splits=True)


def later(seconds: float) -> Act:
    """Its note is the number of its call."""
    return Act("waits", wait=seconds)


class Called(NamedTuple):
    """One call of a handler that had its effect. One that skips has none."""

    version: str
    run: int
    idempotency_key: str
    inputs: dict[str, Any]  # each upstream's result
    note: Any
    answer: Any
    token: str
    at: float = 0
    content: str | None = None  # the bytes that a mirror read, or None for a deletion
    previous: Any = None
    # A mirror's run is named after a token, which the search would reuse if nothing held it.
    scope: tuple[str, ...] = ()
    part: str | None = None
    members: str | None = None  # the bytes of a folder's members, joined


def handle(claim: Claim) -> dict[str, Any]:
    thread = actors.current()
    thread.of.in_handler = True
    try:
        takes_time, waits = actors.call(HANDLERS, "describe_script")
        # The token costs a call, so only a handler that may wait asks for it.
        token = claim.token if waits else ""
        mirrors = thread.who.version == CURRENT or claim.part is not None
        content = claim.open().read().decode() if mirrors and not claim.deleted else None
        if takes_time:
            thread.sleep(actors.call(HANDLERS, "get_next_act").seconds)
        inputs = {name: each.result for name, each in claim.upstream.items()}
        given = claim.idempotency_key, inputs, claim.note, claim.answer, token
        called = Called(claim.version_id, claim.run, *given)
        if mirrors:
            called = called._replace(
                content=content, previous=claim.previous, scope=(*claim._scope,), part=claim.part
            )
        if claim.folder and not claim.upstream:
            called = _with_members(called, claim)
        act, number = actors.call(HANDLERS, "have_effect", called=called)
    finally:
        thread.of.in_handler = False
    if act.writes_output:
        claim.write_output("out", "text", content_type="text/plain")
    if act.splits and not claim.deleted:
        for place, letter in enumerate(claim.open().read().decode()):
            claim.write_output(f"part{place}", letter, content_type="text/plain")
    match act.ending:
        case "crashes":
            actors.call(actors.CLOCK, "die")
        case "fails":
            raise ValueError
        case "rejects":
            raise Reject("it is bad")
        case "skips":
            raise Skip("it is not wanted")
        case "is throttled":
            raise refusal("ThrottlingException")
        case "waits":
            raise Later(act.wait, number)
    return {"call": number, "inputs": inputs} | ({"content": content} if mirrors else {})


def _with_members(called: Called, claim: Claim) -> Called:
    """Its inputs are each member's upstream results, by the member's version."""
    inputs = {x.version_id: [each.result for each in x.upstream.values()] for x in claim.members}
    members = "".join(each.open().read().decode() for each in claim.members)
    return called._replace(inputs=inputs, members=members)


class Handlers:
    """The part of the world that handlers act on."""

    def __init__(self, world: World) -> None:
        self.calls: dict[str, tuple[Called, ...]] = {}  # by consumer, in the order of their effects
        self._scripts: dict[Pair, tuple[tuple[Act, ...], int]] = {}  # with which act is next
        self._world = world

    def save(self) -> tuple[object, Any]:
        saved = sorted(self.calls.items()), sorted(self._scripts.items())
        return saved, saved

    def load(self, saved: Any) -> None:
        self.calls, self._scripts = map(dict, saved)

    def script(self, consumer: str, version: str, acts: tuple[Act, ...]) -> None:
        """The last act is for every further call."""
        self._scripts[consumer, version] = acts, 0

    def _script(self) -> tuple[tuple[Act, ...], int]:
        who = self._world.caller
        return self._scripts.get((who.consumer, who.version), ((SUCCEED,), 0))

    def describe_script(self) -> tuple[bool, bool]:
        """Whether any of its acts takes time, and whether any waits. No race changes that."""
        acts, _ = self._script()
        return any(x.seconds for x in acts), any(x.wait or x == THROTTLED for x in acts)

    def get_next_act(self) -> Act:
        acts, place = self._script()
        return acts[place]

    def have_effect(self, called: Called) -> tuple[Act, int]:
        """Returns the act, and how many effects this version has now had."""
        world, (acts, place) = self._world, self._script()
        consumer, act = world.caller.consumer, acts[place]
        if place + 1 < len(acts):
            self._scripts[consumer, world.caller.version] = acts, place + 1
        calls = self.calls.get(consumer, ())
        if act.ending != "skips":
            calls = self.calls[consumer] = (*calls, called._replace(at=world.now))
        heard = f"note {called.note}, answer {called.answer}" if called.token else ""
        if world.caller.version == CURRENT or called.part:
            given = " ".join(filter(None, [called.part, str(called.content), called.members]))
            world.lines.append(f"THE HANDLER {act.ending.upper()} on {given} {heard}")
            return act, len(calls)
        world.lines.append(f"THE HANDLER {act.ending.upper()} in run {called.run} {heard}".rstrip())
        return act, sum(each.version == called.version for each in calls)
