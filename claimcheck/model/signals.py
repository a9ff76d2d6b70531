"""What a handler means when it raises several things at once, as an `asyncio.TaskGroup` does."""

from collections.abc import Iterator

from claimcheck.model.errors import Later, Reject, Skip, Unprocessable
from claimcheck.model.throttling import is_throttling


def leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from leaves(each)
    else:
        yield error


def deciding(error: BaseException) -> BaseException:
    """The exception that stands for the whole. Each leaf of a group is judged by itself.

    An ordinary error wins, and the whole group is then returned, since it shows them all. Next
    come `Reject`, a wait and `Skip`: a claim is skipped only if nothing in it has more to do.
    """
    found = list(leaves(error))
    stops = [each for each in found if isinstance(each, KeyboardInterrupt)]
    rejections = [each for each in found if isinstance(each, Reject | Unprocessable)]
    laters = [each for each in found if isinstance(each, Later)]
    throttles = list(filter(is_throttling, found))
    skips = [each for each in found if isinstance(each, Skip)]
    if not stops and len(rejections + laters + throttles + skips) < len(found):
        return error
    return (stops or rejections or _longest(laters) or throttles or skips)[0]


def _longest(laters: list[Later]) -> list[Later]:
    """Sorts the waits, longest first. If the longest has no note, it takes another's.

    That note may name a job that has begun.
    """
    laters = sorted(laters, key=lambda each: -each.seconds)
    noted = next((each for each in laters if each.note is not None), None)
    return [Later(laters[0].seconds, noted.note)] if noted and noted is not laters[0] else laters
