"""The quantity that is profiled, as a function of the free coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.core.types import Data, DerivativeRequest, Evaluation, HostArray, Params
from mlejax.derivatives.blocking import build_unblocked_model
from mlejax.derivatives.chunked_data import ChunkedData
from mlejax.inputs.layout import ParameterLayout, make_unknown_name_error
from mlejax.inputs.named_params import accept_names
from mlejax.inputs.table import read_data
from mlejax.problem.user_functions import unwrap_function
from mlejax.problem.validation import validate_function
from mlejax.tracing.trace import trace_likelihood

_NAME = "The function to profile"


class TargetTransform(NamedTuple):
    """The map from the scale on which a target is searched to the user's scale."""

    forward: Callable[[ArrayLike], HostArray] = np.asarray
    inverse: Callable[[ArrayLike], HostArray] = np.asarray
    limits: tuple[float, float] = (-np.inf, np.inf)  # of the target's range, on the search scale
    is_log_scale: bool = False  # log or logit


class ProfileTarget(NamedTuple):
    """A compute_scalar function of the free coordinates."""

    name: str
    evaluate: Callable[[HostArray], Evaluation]  # its value, gradient and negative Hessian, for a batch of points
    transform: TargetTransform = TargetTransform()
    coordinate: int | None = None  # its index, if it is a coordinate
    entry: int | None = None  # its index among the names, if it has one
    is_fixed: bool = False

    def compute_value(self, x: HostArray) -> float:
        return np.float64(self.evaluate(x[None]).value[0])


def _build_function_target(name: str, f: Callable, layout: ParameterLayout) -> ProfileTarget:
    """Return the target `f(params)`, differentiated through the kernels and the cache that serve likelihoods."""

    def compute_scalar(params: Params, _: Data) -> jax.Array:
        if jnp.size(value := jnp.asarray(accept_names(unwrap_function(f, _NAME), layout)(params), float)) != 1:
            raise InputError(f"A profile is of one number, but the function returns shape {value.shape}.")
        return value.reshape(1)

    def evaluate(x: HostArray) -> Evaluation:
        validate_function(traced, layout, x, _NAME)
        return objective.evaluate(x, DerivativeRequest.FULL)

    traced = trace_likelihood(compute_scalar, layout, read_data({}), name=_NAME)
    objective = ChunkedData(
        build_unblocked_model(traced), traced.get_arrays(layout, lambda column: column.values), 1, None, False
    )
    program = traced.program
    leaves = [v for v in program.inputs[: len(layout.leaves)] if program.get_shape(v) != (0,)]
    return ProfileTarget(name, evaluate, is_fixed=program.outputs[0] not in program.find_dependents(leaves))


def _build_coordinate_target(layout: ParameterLayout, leaf_index: int, entry: int) -> ProfileTarget:
    """Return an entry that is an increasing function of one coordinate."""
    transform, constants = layout.leaves[leaf_index].transform, layout.constants[leaf_index]
    offset = entry - layout.entry_slices[leaf_index].start
    coordinate = int(layout.entry_coordinates[entry])
    gradient, hessian = np.eye(1, layout.size, coordinate), np.broadcast_to(0.0, (1, layout.size, layout.size))

    def map_entry(f: Callable, size: int, index: int) -> Callable[[HostArray], HostArray]:
        return lambda v: f(np.repeat(np.asarray(v)[..., None], size, -1), constants)[..., index]

    target_transform = TargetTransform(
        map_entry(transform.compute_values, transform.coordinate_count, offset),
        map_entry(
            transform.compute_coordinates, transform.size, coordinate - layout.coordinate_slices[leaf_index].start
        ),
        is_log_scale=bool(layout.boundary_masks[:, coordinate].any()),
    )
    if bounds := layout.get_bounds():
        target_transform = target_transform._replace(
            limits=(np.float64(bounds[0][coordinate]), np.float64(bounds[1][coordinate]))
        )
    return ProfileTarget(
        layout.names[entry],
        lambda x: Evaluation(x[:, coordinate], gradient, hessian),
        target_transform,
        coordinate,
        entry,
    )


def _build_entry_target(layout: ParameterLayout, leaf_index: int, entry: int) -> ProfileTarget:
    """Return an entry that is fixed or depends on several coordinates, on the log or logit scale of its open range."""
    transform, constants, span = (
        layout.leaves[leaf_index].transform,
        layout.constants[leaf_index],
        layout.entry_slices[leaf_index],
    )
    is_fixed, (low, high) = bool(layout.fixed_mask[entry]), (limits[entry] for limits in layout.open_range)
    selector = np.eye(1, transform.size, entry - span.start)[0]  # as data, it needs no compilation for each entry

    def compute_target(params: Params) -> jax.Array:
        values = layout.flatten_params(params)[span]
        if is_fixed or np.isinf(low):
            return jnp.where(selector > 0, values, 0).sum()
        below, above = (
            jnp.where(selector > 0, d, 0).sum() for d in transform.compute_range_distances(values, constants)
        )
        return jnp.log(below if np.isinf(high) else below / above)

    if is_fixed or np.isinf(low):
        target_transform = TargetTransform()
    elif np.isinf(high):
        target_transform = TargetTransform(lambda u: low + np.exp(u), lambda v: np.log(v - low), is_log_scale=True)
    else:
        target_transform = TargetTransform(
            lambda u: low + (high - low) / (1 + np.exp(np.negative(u))),
            lambda v: np.log(v - low) - np.log(high - v),
            is_log_scale=True,
        )
    return _build_function_target(layout.names[entry], compute_target, layout)._replace(
        transform=target_transform, entry=entry, is_fixed=is_fixed
    )


def read_target(layout: ParameterLayout, target: str | Callable) -> ProfileTarget:
    if callable(target):
        name = getattr(target, "__name__", "<lambda>")
        return _build_function_target("f(params)" if name == "<lambda>" else name, target, layout)
    if not isinstance(target, str) or target not in layout.names:
        raise make_unknown_name_error(target, layout.names)
    entry = layout.names.index(target)
    leaf_index = next(i for i, span in enumerate(layout.entry_slices) if entry < span.stop)
    is_coordinate = layout.entry_coordinates[entry] >= 0 and not layout.fixed_mask[entry]
    return (_build_coordinate_target if is_coordinate else _build_entry_target)(layout, leaf_index, entry)
