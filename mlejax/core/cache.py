"""A bounded cache that threads may share."""

import threading


class BoundedCache(dict):
    """A dict that forgets its oldest entries, and that threads may share."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()

    def __setitem__(self, key: object, value: object) -> None:
        with self._lock:
            super().__setitem__(key, value)
            if len(self) > self._size:
                del self[next(iter(self))]
