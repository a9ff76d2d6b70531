"""The search for a key that fits some globs, against trying every short key."""

import random
from fnmatch import fnmatchcase
from itertools import product

import pytest

from claimcheck.cdk.validation import covers_nothing
from claimcheck.model.globs import TooIntricate, find_key

PIECES = ["a", "B", "/", "*", "*", "?", "[ab]", "[!a]", "[a-c]", "[", "]", "!"]
KEYS = ["".join(x) for size in range(4) for x in product("abc/[]!", repeat=size)]


def is_covered(key, match, ignore):
    def fits(globs):
        return any(fnmatchcase(key.lower(), each.lower()) for each in globs)

    return key[-1:] not in ("", "/") and all(map(fits, match)) and not fits(ignore)


@pytest.mark.slow
def test_a_key_that_is_found_fits_and_none_is_missed():
    rng, found = random.Random(1), []

    def globs(count):
        return ["".join(rng.choices(PIECES, k=rng.randint(1, 4))) for _ in range(count)]

    for _ in range(500):
        prefix, ignore = rng.choice(["", "", "A", "a/"]), globs(rng.randint(0, 2))
        match = [globs(rng.randint(1, 2)) for _ in range(rng.randint(0, 2))]
        found.append(key := find_key(prefix, match, ignore))
        if key is None:
            assert not any(is_covered(prefix + x, match, ignore) for x in KEYS), (match, ignore)
        else:
            assert key.startswith(prefix)
            assert is_covered(key, match, ignore), (key, match, ignore)
    assert 100 < found.count(None) < 400


def test_a_search_that_gives_up_refuses_nothing(monkeypatch):
    monkeypatch.setattr("claimcheck.model.globs._MAX_STATES", 3)
    with pytest.raises(TooIntricate):
        find_key("", [["*.csv"], ["*.pdf"]], [])
    assert not covers_nothing("", [["*.csv"], ["*.pdf"]], [])
