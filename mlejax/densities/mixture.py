"""Finite mixtures."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.densities._arguments import convert_arguments
from mlejax.special import log

# The derivative in a zero weight is its component's density over the mixture's. This limit keeps its square finite.
_MAX_LOG_RATIO = 300.0


@jax.jit
def mixture_logpdf(logpdfs: ArrayLike | Sequence[ArrayLike], weights: ArrayLike | Sequence[ArrayLike]) -> Array:
    """Return the log density of a finite mixture, log Σₖ weightsₖ exp(logpdfsₖ).

    Each argument is a list with one entry for each component, or an array with the components on its last axis.

    Args:
        logpdfs: The components' log densities, which may be −inf.
        weights: The components' weights, which are not rescaled. A weight may be 0, and still has its derivatives.

    Returns:
        The log density, without the component axis.

    Raises:
        InputError: If `logpdfs` and `weights` have different numbers of components.
    """
    logpdfs, weights = _stack_components(logpdfs), _stack_components(weights)
    if logpdfs.ndim == 0 or logpdfs.shape[-1:] != weights.shape[-1:]:
        raise InputError(
            f"logpdfs has shape {logpdfs.shape} and weights has shape {weights.shape}, so their component counts "
            "differ. Pass each as a list of components, or as an array with the components on its last axis."
        )
    largest = jnp.max(lax.stop_gradient(logpdfs) + log(lax.stop_gradient(weights)), axis=-1)
    is_impossible = largest == -jnp.inf
    shift = jnp.where(jnp.isinf(largest), 0.0, largest)
    log_ratios = jnp.where(logpdfs == -jnp.inf, -jnp.inf, logpdfs - shift[..., None])  # −inf gets zero derivatives
    log_ratios = jnp.where((weights == 0) & (log_ratios > _MAX_LOG_RATIO), _MAX_LOG_RATIO, log_ratios)
    total = jnp.sum(weights * jnp.exp(log_ratios), axis=-1)
    return jnp.where(is_impossible, -jnp.inf, shift + log(jnp.where(is_impossible, 1.0, total)))


def _stack_components(values: ArrayLike | Sequence[ArrayLike]) -> Array:
    if isinstance(values, Sequence):
        return jnp.stack(jnp.broadcast_arrays(*convert_arguments(*values)), axis=-1)
    return convert_arguments(values)[0]
