"""The search's clock: its time limit, and the time on each line of progress."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from netslim.display import say


class OutOfTime(BaseException):
    """Like Ctrl-C, it passes through the handlers that turn errors into messages."""


class Deadline:
    def __init__(self, seconds: float, progress: bool = False) -> None:
        self.progress = progress
        self.began = time.monotonic()
        self.seconds = seconds
        self.reserve = 0.0
        """Seconds set aside for writing the result."""

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def left(self) -> float:
        return self.seconds - self.reserve - self.elapsed()

    def check(self, needed: float = 0.0) -> None:
        """Stop the search unless there is time for work of this length. Work may end 4% late."""
        if self.left() + 0.04 * self.seconds < needed:
            raise OutOfTime

    def say(self, line: str) -> None:
        if self.progress:
            minutes, seconds = divmod(round(self.elapsed()), 60)
            say(f"[{minutes}:{seconds:02}] {line}")

    def enforced(self) -> contextlib.AbstractContextManager[Any]:
        """Check before every torch call, for work whose length cannot be foreseen."""
        return _Checking(self.check)


class _Checking(TorchFunctionMode):
    def __init__(self, check: Callable[[], None]) -> None:
        self.check = check

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.check()
        return func(*args, **(kwargs or {}))
