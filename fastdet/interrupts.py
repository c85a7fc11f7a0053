"""Ctrl-C and SIGTERM, put off until a job reaches a point where no file is half written."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# `timeout` and some launchers deliver one signal twice. A person takes longer to insist.
_SECONDS_BEFORE_INSISTING = 1.0

_pending: list[int] = []


class Interrupted(KeyboardInterrupt):
    """A job has stopped for the signal whose number is the argument."""


def stop_if_interrupted() -> None:
    """Raise `Interrupted` if a signal has come. Any thread calls this where stopping is safe."""
    if _pending:
        raise Interrupted(_pending[0])


@contextmanager
def deferred_signals(may_insist: bool) -> Iterator[None]:
    """Within this, a signal raises `Interrupted` at the next safe point, or else at the end.

    Args:
        may_insist: A later signal kills the process, in case it is stuck. A job survives that too.
    """
    first_at = 0.0

    def receive(number: int, _: object) -> None:
        nonlocal first_at
        if not _pending:
            first_at = time.monotonic()
            _pending.append(number)
        elif may_insist and time.monotonic() > first_at + _SECONDS_BEFORE_INSISTING:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    if threading.current_thread() is not threading.main_thread():  # No handler runs in this one.
        yield
        return
    # A shell's background job ignores Ctrl-C, and goes on doing so.
    handlers = {
        number: signal.signal(number, receive)
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        try:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            stop_if_interrupted()  # In place of any error, such as that the signal ended Ray.
        finally:
            _pending.clear()
