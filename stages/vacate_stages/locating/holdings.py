"""Put each rise of a level down to a line of code, and keep the most that each line has held at once."""

import collections
from collections.abc import Hashable

_LEAST = 1 << 20
_MOST_SEARCHED = 100


class Holdings:
    """A fall takes back the latest rise of about its size, or else the latest rises.

    So a line in a loop counts once if its memory is freed again, and many times if that leaks.
    """

    def __init__(self, level: int) -> None:
        self.most: collections.Counter[Hashable] = collections.Counter()
        self._level = level
        self._held: collections.Counter[Hashable] = collections.Counter()
        self._rises: list[tuple[Hashable, int]] = []

    def move_to(self, level: int, line: Hashable) -> bool:
        """True if the line now holds more than it ever has."""
        if abs(change := level - self._level) < _LEAST:
            return False
        self._level = level
        if change < 0:
            self._take_back(-change)
            return False
        earlier = self._rises.pop()[1] if self._rises and self._rises[-1][0] == line else 0
        self._rises.append((line, earlier + change))
        self._held[line] += change
        most, self.most[line] = self.most[line], max(self.most[line], self._held[line])
        return self.most[line] > most

    def _take_back(self, fall: int) -> None:
        while fall and self._rises:
            latest = range(-1, -1 - min(len(self._rises), _MOST_SEARCHED), -1)
            at = next((at for at in latest if abs(self._rises[at][1] - fall) <= fall // 10), -1)
            line, size = self._rises[at]
            taken = min(size, fall)
            self._held[line], self._rises[at], fall = self._held[line] - taken, (line, size - taken), fall - taken
            if taken == size:
                del self._rises[at]
