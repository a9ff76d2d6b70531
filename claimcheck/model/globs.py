"""Finding a key that fits some globs and not others, or showing that there is none.

A glob is a row of tokens, and a key moves a position along that row. The search tries every
combination of positions once, shortest key first, so it ends even though keys have no end.
"""

import re
import string
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from glob import escape
from itertools import product

_TOKEN = re.compile(r"\[!?+\]?+[^]]*\]|.", re.DOTALL)  # as fnmatch reads a glob
_MAX_STATES = 50_000
Tokens = tuple[str, ...]
Place = tuple[Tokens, int]  # a glob, and how many of its tokens the key has passed


class TooIntricate(Exception):
    """The search gave up, so there may or may not be such a key."""


def find_key(prefix: str, match: Sequence[Sequence[str]], ignore: Iterable[str]) -> str | None:
    """A short key under `prefix` that fits one glob of each list in `match`, and none of `ignore`.

    Letter case counts only in the prefix, as in `ConsumerConfig.covers`. No key ends in a slash.
    """
    ignored = [_tokens(each) for each in (*ignore, "*/", "")]
    search = _Search(ignored, _alphabet([*ignored, *(_tokens(x) for own in match for x in own)]))
    for chosen in product(*match):
        if key := search.run(prefix, [_tokens(each) for each in chosen]):
            return key
    return None


class _Search:
    def __init__(self, ignored: list[Tokens], alphabet: str) -> None:
        self._ignored, self._alphabet = ignored, alphabet
        self._states_left = _MAX_STATES

    def run(self, prefix: str, wanted: list[Tokens]) -> str | None:
        """Returns the shortest key that fits every wanted glob and no ignored one, or None.

        The key follows one way through each wanted glob, and every way through the ignored globs.
        """
        starts = [_after([(each, 0)], prefix) for each in wanted]
        ignoring = _after([(each, 0) for each in self._ignored], prefix)
        self._spend()
        queue = deque((prefix, ways, ignoring) for ways in product(*map(sorted, starts)))
        seen = set()
        while queue:
            key, ways, ignoring = queue.popleft()
            if all(map(_is_at_end, ways)) and not any(map(_is_at_end, ignoring)):
                return key
            if any(tokens[at:] == ("*",) for tokens, at in ignoring):
                continue  # every longer key is ignored too
            for char in self._choices(ways):
                still_ignoring = _after(ignoring, char)
                for moved in product(*(sorted(_after([way], char)) for way in ways)):
                    if (moved, still_ignoring) not in seen:
                        self._spend()
                        seen.add((moved, still_ignoring))
                        queue.append((key + char, moved, still_ignoring))
        return None

    def _choices(self, ways: Sequence[Place]) -> str:
        """Returns the characters to try next: only one if a glob asks for it, as spelled there."""
        tokens = (tokens[at] for tokens, at in ways if at < len(tokens))
        return next((x for x in tokens if len(x) == 1 and x not in "*?"), self._alphabet)

    def _spend(self) -> None:
        self._states_left -= 1
        if self._states_left < 0:
            raise TooIntricate


def glob_of(pattern: str) -> str:
    """A glob that fits each folder of a pattern. Unlike the pattern's, its * takes slashes."""
    return "*".join(map(escape, pattern.split("*")))


def literal_parts(glob: str) -> list[str]:
    """The text before, between and after the wildcards. Any of it may be empty."""
    parts = [""]
    for token in _TOKEN.findall(glob):
        if len(token) > 1 or token in "*?":
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _tokens(glob: str) -> Tokens:
    """Splits a glob into tokens, in its own case if it is ASCII, and otherwise in lower case."""
    return tuple(_TOKEN.findall(glob if glob.isascii() else glob.lower()))


def _alphabet(globs: list[Tokens]) -> str:
    """One character for each kind that the globs can tell apart, the plainest first."""
    tokens = sorted({token for each in globs for token in each} - {"*", "?"})
    named = {ord(char) for token in tokens for char in token.lower()}
    # Any other character is on the same side of every range as a neighbour of a named one.
    near = sorted({code + step for code in named for step in (-1, 0, 1)} - {-1, 0x110000})
    kinds: dict[tuple[bool, ...], str] = {}
    for char in (
        "x",
        *string.ascii_lowercase,
        *string.digits,
        *string.punctuation,
        *map(chr, near),
    ):
        kinds.setdefault(tuple(_fits(char, token) for token in tokens), char)
    return "".join(kinds.values())


def _fits(char: str, token: str) -> bool:
    if len(token) == 1:
        return token == "?" or token.lower() == char.lower()
    return fnmatchcase(char.lower(), token.lower())


def _after(places: Iterable[Place], text: str) -> frozenset[Place]:
    """Every place that reading the text can lead to."""
    reached = frozenset(_past_stars(places))
    for char in text:
        ahead = [(tokens, at) for tokens, at in reached if at < len(tokens)]
        stayed = [(tokens, at) for tokens, at in ahead if tokens[at] == "*"]
        moved = [(tokens, at + 1) for tokens, at in ahead if _fits(char, tokens[at])]
        reached = frozenset(_past_stars([*stayed, *moved]))
    return reached


def _past_stars(places: Iterable[Place]) -> Iterator[Place]:
    """Each place, and those beyond a star there, which may stand for nothing."""
    for tokens, start in places:
        at = start
        yield tokens, at
        while tokens[at : at + 1] == ("*",):
            at += 1
            yield tokens, at


def _is_at_end(place: Place) -> bool:
    tokens, at = place
    return at == len(tokens)
