"""Generators that run ahead in threads, through bounded channels, and all stop together."""

import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, Self, TypeVar

from fastdet.threads.channel import Channel

_Item = TypeVar("_Item")
Producer = Generator[_Item | None, None, None]
"""A generator of items. It may yield None, which only gives its thread a chance to stop."""
Weigh = Callable[[Any], float]
"""How much of a channel's room an item takes: usually 1, more if large, and less if tiny."""

_PATIENCE = 0.02


class _Stopped(Exception):
    pass


def _halt(stopping: threading.Event, threads: list[threading.Thread]) -> None:
    stopping.set()
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join()


class Crew:
    """Threads that run producers until its `with` block ends. Their errors reach the consumer.

    Each method returns its producers' items in lists. An empty list says that none came for a
    while, which lets the consumer keep a deadline.
    """

    def __init__(self, patience: float = _PATIENCE) -> None:
        """`patience` is the longest that an item waits for others to join its list, in seconds."""
        self._patience = patience
        self._stopping, self._errors = threading.Event(), list[BaseException]()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        # This also runs at exit, when a thread that is left in native code would crash Python.
        self._halt = weakref.finalize(self, _halt, self._stopping, self._threads)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._halt()
        if isinstance(error, _Stopped) and self._errors:
            raise self._errors[0] from None

    def ahead(self, producer: Producer[_Item]) -> Iterator[list[_Item]]:
        """The producer's items, of which one may wait while it makes the next."""
        return self.interleaved([producer], 1, 1, None)

    def interleaved(
        self, producers: Iterable[Producer[_Item]], workers: int, room: int, weigh: Weigh | None
    ) -> Iterator[list[_Item]]:
        """The items of all, as they come, with `workers` producers running at a time."""
        channel, remaining, turn = Channel[_Item](room, workers), iter(producers), threading.Lock()

        def in_turn() -> Producer[_Item]:
            while True:
                with turn:
                    producer = next(remaining, None)
                if producer is None:
                    return
                yield from producer

        for _ in range(workers):
            self._start(lambda: self._pour(in_turn(), channel, weigh))
        return self._drain(channel)

    def in_order(
        self, producers: Iterable[Producer[_Item]], workers: int, room: int, weigh: Weigh | None
    ) -> Iterator[list[_Item]]:
        """The items of one producer after another, while later ones already run."""
        channels = Channel[Channel[_Item]](1, workers)
        places = threading.Semaphore(workers + 1)  # For the channels that are open at once.
        remaining, turn = iter(producers), threading.Lock()

        def work() -> None:
            while True:
                channel = Channel[_Item](max(2, room // workers))
                self._until(lambda: places.acquire(timeout=_PATIENCE))
                with turn:
                    if (producer := next(remaining, None)) is None:
                        places.release()
                        return channels.close()
                    channels.put_now(channel)
                self._pour(producer, channel, weigh)

        def each_in_turn() -> Iterator[list[_Item]]:
            for opened in self._drain(channels):
                for channel in opened:
                    yield from self._drain(channel)
                    places.release()
                if not opened:
                    yield []

        for _ in range(workers):
            self._start(work)
        return each_in_turn()

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except _Stopped:
                pass
            except BaseException as error:
                self._errors.append(error)
                self._stopping.set()

        thread = threading.Thread(target=guarded, name="fastdet", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _pour(self, producer: Producer[Any], channel: Channel[Any], weigh: Weigh | None) -> None:
        is_stopping = self._stopping.is_set
        with closing(producer):
            for item in producer:
                weight = weigh(item) if weigh and item is not None else 1
                while not (is_stopping() or item is None or channel.put(item, weight, _PATIENCE)):
                    pass
                if is_stopping():
                    raise _Stopped
        channel.close()

    def _until(self, succeeds: Callable[[], bool]) -> None:
        while not succeeds():
            if self._stopping.is_set():
                raise _Stopped

    def _drain(self, channel: Channel[_Item]) -> Iterator[list[_Item]]:
        while not self._stopping.is_set():
            if (items := channel.take(self._patience)) is None:
                return
            yield items
        raise _Stopped
