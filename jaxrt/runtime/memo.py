"""A bounded cache that threads can share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from jaxrt.graph.collector import collector_paused

T = TypeVar("T")


class _Thread(threading.local):
    made: dict[Hashable, Future[Any]] | None = None
    """While `briefly` holds a lock, the entries that it has had made. A memo may have dropped them since."""


_thread = _Thread()


class _Deferred(BaseException):
    """A memo lacks an entry, which must be made without the lock."""


def briefly(lock: AbstractContextManager[Any], act: Callable[[], T]) -> T:
    """`act()` under a lock that is never held while a memo makes an entry, such as a program.

    `act` is started again once the entry is there, so it must change nothing until it has all of them.
    """
    made: dict[Hashable, Future[Any]] = {}
    while True:
        try:
            with lock:
                _thread.made = made
                return act()
        except _Deferred as deferred:
            memo, key, make = deferred.args
        finally:
            _thread.made = None
        made[memo, key] = outcome = Future[Any]()
        try:
            outcome.set_result(memo.get(key, make))
        except Exception as error:  # It is raised where `act` asked, which may know more about it.
            outcome.set_exception(error)


class Memo(Generic[T]):
    """Keeps the `limit` entries that were used last. Each is made once, while hits carry on.

    `holds` gives the costly parts of an entry, each with its share of the room for all of them. A part
    counts once, however many entries hold it, and the newest entry stays whatever it holds.
    """

    def __init__(self, limit: int, holds: Callable[[T], Mapping[Hashable, float]] = lambda _: {}) -> None:
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._limit, self._holds = limit, holds
        self._lock = threading.RLock()
        self.made = 0

    def find(self, key: Hashable) -> T | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if (entry := self.find(key)) is not None:
            return entry
        if (made := _thread.made) is not None:
            if (self, key) not in made:
                raise _Deferred(self, key, make)
            return made[self, key].result()  # type: ignore[no-any-return]
        with self._lock:
            if (entry := self.find(key)) is None:
                with collector_paused():
                    entry = self.keep(key, make())
        return entry

    def keep(self, key: Hashable, entry: T) -> T:
        """Adds an entry that is made already."""
        with self._lock:
            self._entries[key] = entry
            self.made += 1
            while len(self._entries) > 1 and self._is_overfull():
                self._entries.popitem(last=False)
        return entry

    def _is_overfull(self) -> bool:
        entries = list(dict.values(self._entries))  # Not in order of use, which hits change meanwhile.
        parts = {part: share for entry in entries for part, share in self._holds(entry).items()}
        return len(entries) > self._limit or sum(parts.values()) > 1
