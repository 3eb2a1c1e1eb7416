"""Puts off SIGINT, SIGTERM and SIGUSR1 until the step is done and a checkpoint can be written."""

import contextlib
import signal
import threading
from collections.abc import Iterator

STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextlib.contextmanager
def deferred() -> Iterator[threading.Event]:
    """The event is set by a signal. A third Ctrl-C does not wait; launchers forward one of their own."""
    asked = threading.Event()
    interrupts = 0

    def handle(number: int, _: object) -> None:
        nonlocal interrupts
        if number == signal.SIGINT:
            interrupts += 1
        if interrupts > 2:
            raise KeyboardInterrupt
        asked.set()

    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in STOPPING} if main else {}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
