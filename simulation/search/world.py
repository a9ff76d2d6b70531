"""All that actors share, in parts that can be saved and put back. It makes their calls.

A call's reply and effect follow from the parts that it touches, so each is worked out only once.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from botocore.exceptions import ClientError

from simulation.scheduler import START
from simulation.search.actors import TOKEN, Call, Reply, Who

_READS = ("get_", "head_", "list_", "batch_get_", "query", "scan", "describe_")


class Violation(Exception):
    """The promise is broken."""


class Part(Protocol):
    def save(self) -> tuple[object, Any]:
        """A description that is the same for any two states that behave alike, and a copy."""

    def load(self, saved: Any) -> None: ...


class Saved:
    """One state of one part. There is one for each description, so `is` compares them."""

    def __init__(self, text: str, copy: Any) -> None:
        self.text, self.copy = text, copy

    @cached_property
    def tokens(self) -> frozenset[str]:
        return frozenset(TOKEN.findall(self.text))


Parts = tuple[Saved, ...]


class Effect(NamedTuple):
    reply: Reply
    changes: list[tuple[int, Saved]]  # by the part's place
    lines: list[str]
    violation: str | None


def is_a_read(call: Call) -> bool:
    return call.name.startswith(_READS)


class World:
    def __init__(self) -> None:
        self.now = START
        self.caller = Who("the script")
        self.lines: list[str] = []  # about the call that is being made
        self._violation: str | None = None
        self._parts: list[Part] = []
        self._loaded: list[Saved | None] = []
        self._services: dict[str, tuple[object, list[int]]] = {}
        self._saved: dict[tuple[int, str], Saved] = {}
        self._effects: dict[tuple[Any, ...], Effect] = {}

    def serve(self, name: str, service: object, touches: list[Part]) -> None:
        """A call to that service may read or change those parts, and nothing else that changes."""
        for part in touches:
            if part not in self._parts:
                self._parts.append(part)
                self._loaded.append(None)
        self._services[name] = service, [self._parts.index(part) for part in touches]

    def clock(self) -> float:
        return self.now

    def fail(self, what: str) -> None:
        self._violation = self._violation or what

    def forget(self) -> None:
        """For a deploy, after which the same call may have another effect."""
        self._effects.clear()

    def save(self) -> Parts:
        return tuple(map(self._save, range(len(self._parts))))

    def load(self, parts: Parts, now: float) -> None:
        self.now, self.caller = now, Who("the script")
        for place, saved in enumerate(parts):
            self._parts[place].load(saved.copy)
            self._loaded[place] = None  # since the script may change it

    def state_of(self, part: Part, parts: Parts) -> Saved:
        return parts[self._parts.index(part)]

    def make(self, call: Call, parts: Parts, now: float) -> tuple[Effect, Parts]:
        service, places = self._services[call.service]
        key = (call.text, now, *[parts[place] for place in places])
        if (effect := self._effects.get(key)) is None:
            for place in places:
                if self._loaded[place] is not parts[place]:
                    self._parts[place].load(parts[place].copy)
                    self._loaded[place] = parts[place]
            self.now, self.caller, self.lines, self._violation = now, call.who, [], None
            reply = _reply_of(getattr(service, call.name), call.arguments)
            after = [] if is_a_read(call) else [(x, self._save(x)) for x in places]
            changes = [(place, saved) for place, saved in after if saved is not parts[place]]
            effect = self._effects[key] = Effect(reply, changes, self.lines, self._violation)
            self.lines = []
        for place, saved in effect.changes:
            parts = (*parts[:place], saved, *parts[place + 1 :])
        return effect, parts

    def _save(self, place: int) -> Saved:
        description, copy = self._parts[place].save()
        text = repr(description)
        saved = self._loaded[place] = self._saved.setdefault((place, text), Saved(text, copy))
        return saved


def _reply_of(operation: Callable[..., Any], arguments: dict[str, Any]) -> Reply:
    try:
        return Reply.of(operation(**arguments))
    except ClientError as error:
        return Reply.of(error.response, is_error=True)
