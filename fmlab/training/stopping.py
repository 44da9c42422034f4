"""Turn an interrupt or SIGTERM into a request, so that the loop can finish its step and save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    """Training was interrupted, and has been saved. It is raised so that later cells do not use half a run."""

    def _render_traceback_(self) -> list[str]:  # Jupyter shows this in place of a traceback
        return [str(self)]


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yields the list of signals received so far. A second interrupt acts at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
