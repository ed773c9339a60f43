"""The choice between NumPy and JAX for code that serves both."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np


def get_namespace(*arrays: object) -> ModuleType:
    """Return `jax.numpy` if any argument is a JAX array, else `numpy`."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np
