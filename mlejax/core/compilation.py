"""The one cache of compiled functions, and the one function that transfers an array to a device."""

import math
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from mlejax.core.backend import Backend, map_in_parallel, use_backend
from mlejax.core.jax_compat import is_tracing
from mlejax.core.types import Array, HostArray

ALIGNMENT = 64  # in bytes; XLA's CPU backend copies an array that does not start at a multiple of this
_CACHE_SIZE = 256
# XLA passes that are disabled on a CPU. The first hands reductions to a library, which takes twice as long on arrays
# that fit in cache. The second links a loop into one kernel, which a `scan` needs but which can defeat vectorisation.
_LIBRARY_PASS, _LOOP_PASS = "dot-library-rewriter", "small-while-loop-hoisting"
_TRANSFER_BYTES = 2**25  # several threads that each stage a piece of this size are three times as fast as one


class Kernel:
    """A function that is compiled for one backend at its first call with each set of shapes."""

    def __init__(self, function: Callable[..., Any], backend: Backend, has_loops: bool) -> None:
        self.function, self.backend, self.has_run = function, backend, False
        self.skipped_count = 0  # how often its caller has done the work another way, to save compiling it
        self._nested = jax.jit(function)  # only the outermost `jit` may have options
        options = {"xla_disable_hlo_passes": _LIBRARY_PASS if has_loops else f"{_LIBRARY_PASS},{_LOOP_PASS}"}
        self._outermost = jax.jit(function, compiler_options=None if backend.is_accelerator else options)

    def __call__(self, *arguments: Any) -> Any:
        self.has_run = True
        with use_backend(self.backend):  # always, since JAX compiles again when its default device is set or unset
            return (self._nested if is_tracing() else self._outermost)(*arguments)


@lru_cache(maxsize=_CACHE_SIZE)
def get_kernel(
    function: Callable[..., Any], backend: Backend, *static_arguments: Hashable, has_loops: bool = True
) -> Kernel:
    """Return the kernel of `function`, with `static_arguments` as its first arguments.

    `has_loops` says whether the user's function may hold a `scan` or a `while_loop`.
    """
    return Kernel(partial(function, *static_arguments), backend, has_loops)


def get_address(array: HostArray) -> int:
    """Return the address of the first element."""
    return array.__array_interface__["data"][0]


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
    """Return an uninitialised array that XLA's CPU backend can use in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    offset = -get_address(buffer) % ALIGNMENT
    return buffer[offset : offset + size].view(dtype).reshape(shape)


def transfer(array: Array, backend: Backend) -> jax.Array:
    """Return `array` on the device of `backend`. A sharded array stays where it is."""
    if isinstance(array, jax.Array):
        return array if len(array.devices()) > 1 else jax.device_put(array, backend.device)
    if not backend.is_accelerator or array.nbytes < 2 * _TRANSFER_BYTES:
        return jax.device_put(array, backend.device)
    pieces = np.array_split(array, min(array.nbytes // _TRANSFER_BYTES, len(array)))
    return jnp.concatenate(
        [*map_in_parallel(lambda piece: jax.device_put(piece, backend.device).block_until_ready(), pieces)]
    )
