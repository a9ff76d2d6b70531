"""Cutting a range of keys into pieces, at the places where its keys really branch.

Each cut is one piece's `until` and the next one's `after`, so no key can fall between two. S3 does
not say how many keys a piece has. One that turns out to be large is cut again in the next round.
"""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from claimcheck.model.names import MAX_KEY_BYTES
from claimcheck.sweep.tasks import Task

FirstKey = Callable[[str, str], str | None]  # under a prefix, and beyond a key
_LAST_CHARACTER = "\U0010ffff"
_MOST_BRANCHES = 16  # at one cut
# The ranges travel in 256 KB, and JSON may take three times a key's own bytes.
_MOST_CUT_BYTES = 12_000


def cut_up(ranges: Sequence[Task], wanted: int, first_key: FirstKey) -> list[Task]:
    """Until there are that many, it cuts the piece that seems largest. Those come first."""
    order, spent = count(), 0
    heap = [(-1.0, next(order), each) for each in ranges]
    whole: list[tuple[float, int, Task]] = []
    while heap and len(heap) + len(whole) < wanted and spent < _MOST_CUT_BYTES:
        share, _, task = piece = heapq.heappop(heap)
        if not (cuts := _cuts(task, first_key)):
            whole.append(piece)
            continue
        spent += sum(len(each.encode()) for each in cuts)
        rest = zip(cuts, [*cuts[1:], task.until], strict=True)
        pieces = [replace(task, until=cuts[0])]
        pieces += [replace(task, after=after, until=until, inside=None) for after, until in rest]
        for each in pieces:
            heapq.heappush(heap, (share / len(pieces), next(order), each))
    return [task for _, _, task in sorted([*heap, *whole])]


def _cuts(task: Task, first_key: FirstKey) -> list[str]:
    """They are none if the range has only one key."""

    def beyond(place: str) -> str | None:
        key = first_key(task.name, place)
        return key if key is not None and (task.until is None or key <= task.until) else None

    def past(start: str) -> str:
        """A place after the keys that start so. A marker can be no longer than a key."""
        fits = len(start.encode()) + len(_LAST_CHARACTER.encode()) <= MAX_KEY_BYTES
        return start + _LAST_CHARACTER * fits

    if (first := beyond(task.after)) is None:
        return []
    # The shortest start of the first key that some other key of the range does not share.
    low, high = len(task.name) + 1, len(first) + 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if beyond(past(first[:middle])) else (middle + 1, high)
    if low > len(first):  # any other key starts with the whole of the first
        return [first] if beyond(first) else []
    cuts, key = list[str](), first
    while len(cuts) < _MOST_BRANCHES:
        cut = max(past(key[:low]), key)
        if (following := beyond(cut)) is None:
            return cuts
        cuts, key = [*cuts, cut], following
    # There may be thousands more, so it spreads its cuts evenly over the characters in use.
    stem, lowest = first[: low - 1], ord(first[low - 1])
    characters = range(lowest, ord(_LAST_CHARACTER))

    def past_character(number: int) -> str:
        is_no_character = 0xD800 <= number <= 0xDFFF or number in (0xFFFE, 0xFFFF)
        return past(
            stem + chr((0xD7FF if number < 0xE000 else 0xFFFD) if is_no_character else number)
        )

    if len(stem.encode()) > MAX_KEY_BYTES - 8:
        return cuts
    span = bisect_left(characters, True, key=lambda each: beyond(past_character(each)) is None)
    even = {past_character(lowest + span * n // _MOST_BRANCHES) for n in range(_MOST_BRANCHES)}
    return sorted(x for x in even if x >= first and (task.until is None or x < task.until)) or cuts
