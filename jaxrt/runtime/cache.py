"""A bounded cache that threads can share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from jaxrt.graph.collector import collector_paused

T = TypeVar("T")


class Cache(Generic[T]):
    """Keeps the `limit` entries that were used last. Each is made once, while hits carry on."""

    def __init__(self, limit: int) -> None:
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._limit = limit
        self._lock = threading.RLock()
        self.made = 0

    def find(self, key: Hashable) -> T | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if (entry := self.find(key)) is None:
            with self._lock:
                if (entry := self.find(key)) is None:
                    with collector_paused():
                        entry = self._entries[key] = make()
                    self.made += 1
                    if len(self._entries) > self._limit:
                        self._entries.popitem(last=False)
        return entry
