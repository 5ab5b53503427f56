"""Room in one block of memory for tensors that are needed over different steps."""


class Arena:
    def __init__(self) -> None:
        self.nbytes = 0
        self._taken: list[tuple[int, int, int]] = []  # start, stop, and the last step that needs it

    def take(self, nbytes: int, now: int, until: int) -> int:
        """The lowest offset with that much room, which is probably still in a cache."""
        self._taken = sorted(each for each in self._taken if each[2] >= now)
        start = 0
        for low, high, _ in self._taken:
            if low - start >= nbytes:
                break
            start = max(start, high)
        self._taken.append((start, start + nbytes, until))
        self.nbytes = max(self.nbytes, start + nbytes)
        return start
