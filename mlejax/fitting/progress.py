"""A progress bar that appears only once work has lasted a while."""

from __future__ import annotations

__lazy_modules__ = ["tqdm"]

import math
import sys
import threading
import time
from typing import Self

from tqdm import tqdm

_DELAY = 2.0  # in seconds, before a bar appears by default


class Progress:
    """`is_shown` is True, False, or None for a bar only in a terminal or a notebook."""

    def __init__(self, is_shown: bool | None, total: int | None, unit: str) -> None:
        is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._delay = 0 if is_shown else _DELAY if is_interactive and is_shown is None else math.inf
        self._start_time = time.monotonic() if total else None
        self._total, self._unit, self._count = total, unit, 0
        self._bar: tqdm | None = None
        self._lock = threading.Lock()

    def set_total(self, total: int) -> None:
        """Set the total and start the clock, unless there is a total already."""
        if self._total is None:
            self._total, self._start_time = total, time.monotonic()

    def advance(self, count: int = 1) -> None:
        """Add `count` to the work done. Any thread may call it."""
        with self._lock:
            self._count += count
            self._start_time = self._start_time or time.monotonic()  # a single fit's clock starts once it has compiled
            if self._bar is not None:
                self._bar.update(count)
            elif time.monotonic() >= self._start_time + self._delay:
                self._bar = tqdm(total=self._total, initial=self._count, unit=self._unit, leave=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._delay = math.inf  # a worker that has yet to stop must not open a bar
            if self._bar is not None:
                self._bar.close()
