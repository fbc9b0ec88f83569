"""A run's time: how much has gone, and how much of a budget of seconds that is."""

import time


class Clock:
    """Starts when it is built, so that reading the data and setting up count too."""

    def __init__(self, budget: float | None) -> None:
        self.budget = budget
        self.began = self.last = time.perf_counter()
        self.setup = 0.0
        """When the first step began; the schedule spans what was left then."""
        self.step = 0.0
        """A running mean of the seconds that a step takes."""

    def elapsed(self) -> float:
        return time.perf_counter() - self.began

    def resume(self, elapsed: float) -> None:
        self.began = time.perf_counter() - elapsed

    def start_steps(self) -> None:
        self.last = time.perf_counter()
        self.setup = self.setup or self.elapsed()

    def tick(self, reserve: float) -> float:
        """After a step: the share of the budget that has gone; 1 if another step and `reserve` do not fit."""
        if self.budget is None:
            return 0.0
        now = time.perf_counter()
        self.step += (now - self.last - self.step) * (0.3 if self.step else 1.0)
        self.last, end = now, self.budget - reserve
        if self.elapsed() + self.step >= end:
            return 1.0
        return (self.elapsed() - self.setup) / (end - self.setup)
