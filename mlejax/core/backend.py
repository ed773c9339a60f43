"""The cores and devices that fits run on."""

__lazy_modules__ = ["threadpoolctl"]

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import jax
from threadpoolctl import ThreadpoolController

from mlejax.core.jax_compat import use_default_options

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_SERIAL_BLAS_SIZES = range(48, 600)  # matrix sizes for which BLAS starts threads and gains nothing
_DEFAULT_MEMORY_LIMIT = 2**34  # in bytes, where the system does not say

_thread_state, _blas_lock = threading.local(), threading.Lock()
_pool = ThreadPoolExecutor(CORE_COUNT, "mlejax", initializer=setattr, initargs=(_thread_state, "is_worker", True))


class Backend(NamedTuple):
    """Where compiled functions run. `is_accelerator` selects the schedule, which a test may use on any device."""

    device: jax.Device
    is_accelerator: bool
    memory_limit: int  # in bytes


_backend_override: ContextVar[Backend | None] = ContextVar("backend", default=None)


@cache
def describe_device(device: jax.Device) -> Backend:
    """Return the backend of `device`."""
    memory_limit = (device.memory_stats() or {}).get("bytes_limit")
    if not memory_limit:
        memory_limit = (
            os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            if hasattr(os, "sysconf")
            else _DEFAULT_MEMORY_LIMIT
        )
    return Backend(device, device.platform != "cpu", memory_limit)


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Make `backend` the default in this thread."""
    token = _backend_override.set(backend)
    try:
        with jax.default_device(backend.device):
            yield
    finally:
        _backend_override.reset(token)


def get_default_backend() -> Backend:
    """Return the backend of JAX's default device, which `jax.default_device` may have changed."""
    if backend := _backend_override.get():
        return backend
    device = jax.config.jax_default_device
    return describe_device(device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0])


def choose_backend(is_faster_on_cpu: bool) -> Backend:
    """Return the default backend, or the CPU's for work that is faster there, unless JAX_PLATFORMS excludes it."""
    if is_faster_on_cpu and "cpu" in (jax.config.jax_platforms or "cpu"):
        return describe_device(jax.local_devices(backend="cpu")[0])
    return get_default_backend()


def get_memory_limit() -> int:
    """Return the default backend's memory, in bytes."""
    return get_default_backend().memory_limit


def bind_thread_settings[Item, Result](f: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """Return `f` for another thread, which inherits neither this thread's backend nor its JAX options."""
    backend = get_default_backend()

    def run(item: Item) -> Result:
        with use_default_options(), use_backend(backend):
            return f(item)

    return run


def map_in_parallel[Item, Result](f: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `f` of each item in order, computed on all cores. A nested call runs in its own thread."""
    if CORE_COUNT == 1 or hasattr(_thread_state, "is_worker"):
        yield from map(f, items)
        return
    f, running = bind_thread_settings(f), deque[Future[Result]]()
    try:
        for item in items:
            running.append(_pool.submit(f, item))
            if len(running) >= 2 * CORE_COUNT:  # which bounds the results that wait
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads(size: int) -> Iterator[None]:
    """Keep BLAS to one thread for matrices of this size. Its idle threads spin on the cores that kernels need."""
    with ExitStack() as stack:
        # The limit is the whole process's, so only one thread at a time may set and restore it.
        if size in _SERIAL_BLAS_SIZES and _blas_lock.acquire(blocking=False):
            stack.callback(_blas_lock.release)
            stack.enter_context(_get_blas_controller().limit(limits=1))
        yield
