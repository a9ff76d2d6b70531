"""Every schedule from a state, within a bound on its pre-emptions and faults.

Schedules that reach the same state with the same allowance left go on in the same ways. So those
ways are tried once, and counted for each.
"""

from collections.abc import Generator, Iterator, Sequence
from itertools import product

from simulation.search.moves import FREE, Cost, Move, Moves, State
from simulation.search.world import Violation

_MAX_MOVES = 50_000  # with no choice between them
_MAX_CHOICES = 600


class Search:
    """With `only`, it follows just the schedule that those choices make."""

    def __init__(self, bound: Cost, only: Sequence[int] | None = None) -> None:
        self.bound, self.only = bound, only
        self.schedules = 1
        # Of the schedule that is being tried or judged: its allowance, its start, and its moves.
        self.choices: list[int] = []
        self._counts: dict[tuple[State, Cost], int] = {}
        self._endings: set[State] = set()

    @property
    def endings(self) -> int:
        return len(self._endings) or 1

    def endings_from(self, moves: Moves, starts: list[State]) -> Iterator[State]:
        """Each different one once, those that need the fewest pre-emptions and faults first."""
        if self.only is not None:
            preemptions, faults, start, *choices = self.choices = [*self.only, 0, 0, 0]
            yield follow(moves, starts[start], Cost(preemptions, faults), choices)
            return
        allowances = product(range(self.bound.preemptions + 1), range(self.bound.faults + 1))
        for allowance in sorted(allowances, key=lambda each: (sum(each), each[1])):
            self.schedules = 0  # the last allowance covers all the others
            for index, start in enumerate(starts):
                self.choices = [*allowance, index]
                self.schedules += yield from self._walk(moves, start, Cost(*allowance))

    def _walk(self, moves: Moves, state: State, left: Cost) -> Generator[State, None, int]:
        """Yields each new ending, and returns how many schedules there are from here."""
        if len(self.choices) > _MAX_CHOICES:
            raise Violation("the queues never drained")
        first = state
        if (total := self._counts.get((first, left))) is not None:
            return total
        state, options = _up_to_a_choice(moves, state, left)
        if not options:
            total = 1
            if state not in self._endings:
                self._endings.add(state)
                yield state
        elif (total := self._counts.get((state, left))) is None:
            total = 0
            for index, (cost, move, argument) in enumerate(options):
                self.choices.append(index)
                total += yield from self._walk(moves, move(state, argument), _less(left, cost))
                self.choices.pop()
        self._counts[first, left] = self._counts[state, left] = total
        return total


def follow(moves: Moves, state: State, left: Cost = FREE, choices: Sequence[int] = ()) -> State:
    """To the end. Once the choices run out, it takes the first move each time."""
    remaining = iter(choices)
    for _ in range(_MAX_CHOICES):
        state, options = _up_to_a_choice(moves, state, left)
        if not options:
            return state
        cost, move, argument = options[next(remaining, 0)]
        state, left = move(state, argument), _less(left, cost)
    raise Violation("the queues never drained")


def _up_to_a_choice(moves: Moves, state: State, left: Cost) -> tuple[State, list[Move]]:
    for _ in range(_MAX_MOVES):
        if len(options := moves.of(state, left)) != 1:
            return state, options
        _, move, argument = options[0]
        state = move(state, argument)
    raise Violation("the queues never drained")


def _less(left: Cost, cost: Cost) -> Cost:
    if cost is FREE:
        return left
    return Cost(left.preemptions - cost.preemptions, left.faults - cost.faults)
