"""When to try a stopped table again while following."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Backoff(Generic[K]):
    """Each table has its own pause, which starts at `first` seconds and doubles up to `longest`."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = first, longest
        self._pauses: dict[K, tuple[float, float]] = {}  # the length of each, and when it ends

    def due(self, failing: Iterable[K], now: float) -> set[K]:
        """Those of the failing tables whose pause is over. Their next one begins."""
        found = set()
        for table in failing:
            pause, end = self._pauses.setdefault(table, (self._first, now + self._first))
            if now >= end:
                pause = min(max(2 * pause, 1.0), self._longest)
                self._pauses[table] = pause, now + pause
                found.add(table)
        return found

    def forget(self, recovered: Iterable[K]) -> None:
        """Start from the first pause if these tables fail again."""
        for table in recovered:
            self._pauses.pop(table, None)
