"""A value over time, so that a look of many calls is held only to what it could have seen."""

from typing import Any


class Timeline:
    def __init__(self) -> None:
        self._changes: list[tuple[float, Any]] = [(0, None)]

    def set(self, at: float, value: Any) -> None:
        if value != self.last:
            self._changes.append((at, value))

    @property
    def last(self) -> Any:
        return self._changes[-1][1]

    @property
    def changed_at(self) -> float:
        return self._changes[-1][0]

    def since(self, moment: float) -> list[Any]:
        """Every value that it has had from then until now."""
        earlier = [value for at, value in self._changes if at < moment]
        return [*earlier[-1:], *(value for at, value in self._changes if at >= moment)]
