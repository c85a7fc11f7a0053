"""A bounded queue whose consumer takes all that has come, so that it seldom has to be woken."""

import threading
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Channel(Generic[_Item]):
    """Holds items up to a total weight of `room`, and any one item while it has room left."""

    def __init__(self, room: int, producers: int = 1) -> None:
        self._room, self._producers = room, producers
        self._items: list[_Item] = []
        self._weight = 0.0
        self._lock = threading.Lock()
        self._emptied, self._filled = (threading.Condition(self._lock) for _ in range(2))

    def put(self, item: _Item, weight: float, patience: float) -> bool:
        """Whether there was room for `item` within `patience` seconds."""
        with self._lock:
            if self._weight >= self._room and not self._emptied.wait_for(self._has_room, patience):
                return False
            self._items.append(item)
            self._weight += weight
            if self._weight >= self._room:
                self._filled.notify()
        return True

    def put_now(self, item: _Item) -> None:
        """Put `item` even if there is no room, and wake the consumer."""
        with self._lock:
            self._items.append(item)
            self._weight = self._room
            self._filled.notify()

    def close(self) -> None:
        """Say that one of the producers has put its last item."""
        with self._lock:
            self._producers -= 1
            self._filled.notify()

    def take(self, patience: float) -> list[_Item] | None:
        """The items that are there once it is full, or after `patience`. None after the last."""
        with self._lock:
            if self._producers and self._has_room():
                self._filled.wait(patience)
            items, self._items, self._weight = self._items, [], 0
            self._emptied.notify_all()
            return items if items or self._producers else None

    def _has_room(self) -> bool:
        return self._weight < self._room
