"""The Unicode forms in which a name is stored, found without listing the folder that holds it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import permutations
from unicodedata import combining, normalize

from claimcheck.model.names import MAX_KEY_BYTES

# Gives the first few keys under a prefix, and whether they are all that it has.
Peek = Callable[[str], tuple[set[str], bool]]
_MAX_MARKS_TO_SHUFFLE = 3
_LAST_ALIAS = 0x2FA1D  # Unicode's last character that is only another's duplicate
_nfc = functools.partial(normalize, "NFC")


def forms(text: str) -> list[str]:
    return list(dict.fromkeys([_nfc(text), normalize("NFD", text)]))


def stored_spellings(fixed: str, text: str, peek: Peek) -> list[str]:
    """The prefixes worth listing for keys that start with `fixed` and then the text in any form.

    A key can mix forms, as when one part was typed and another pasted. So this goes letter by
    letter, and drops each spelling that no key starts with. Text with one spelling costs nothing.
    """
    seen: set[str] = set()
    exhausted: list[str] = []  # prefixes whose every key has been seen

    def is_stored(prefix: str) -> bool:
        if not _fits(prefix):
            return False
        if not (prefix.startswith(tuple(exhausted)) or any(x.startswith(prefix) for x in seen)):
            keys, is_all = peek(prefix)
            seen.update(keys)
            exhausted.extend([prefix] * is_all)
        return any(key.startswith(prefix) for key in seen)

    starts = [fixed]
    for letter in _letters(text):
        ways = _ways_to_write(letter)
        starts = [start + way for start in starts for way in ways]
        if len(ways) > 1:
            starts = list(filter(is_stored, starts))
    return list(filter(_fits, starts))


def _fits(key: str) -> bool:
    return len(key.encode()) <= MAX_KEY_BYTES


def _letters(text: str) -> Iterator[str]:
    """Yields each letter with its accents, as typed. Korean's parts join without being accents."""
    letter = ""
    for char in text:
        joins = combining(char) or _nfc(letter + char) != _nfc(letter) + _nfc(char)
        if letter and not joins:
            yield letter
            letter = ""
        letter += char
    if letter:
        yield letter


def _ways_to_write(letter: str) -> list[str]:
    if letter.isascii():
        return [letter]
    base, *marks = list(normalize("NFD", letter))
    orders = permutations(marks) if len(marks) <= _MAX_MARKS_TO_SHUFFLE else [tuple(marks)]
    partly = (
        _nfc(base + "".join(order[:joined])) + "".join(order[joined:])
        for order in orders
        for joined in range(len(order) + 1)
    )
    ways = [letter, *forms(letter), *partly, *_aliases().get(_nfc(letter), ())]
    return [each for each in dict.fromkeys(ways) if _nfc(each) == _nfc(letter)]


@functools.cache
def _aliases() -> dict[str, list[str]]:
    """Maps characters to the duplicates that normalize to them, such as Å to the ångström sign."""
    found = defaultdict(list)
    for char in map(chr, range(0x80, _LAST_ALIAS + 1)):
        if (usual := _nfc(char)) != char:
            found[usual].append(char)
    return found
