"""The delta method, for one fit or a batch: `delta` and `predict`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.backend import get_default_backend, get_memory_limit
from mlejax.core.compilation import get_kernel
from mlejax.core.errors import InputError
from mlejax.core.linalg import make_generic_values
from mlejax.core.types import Data, HostArray, Params
from mlejax.inference.effects import differentiate_in_effects, find_effects, propagate_effects
from mlejax.inputs.alignment import check_aligned
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.named_params import accept_names
from mlejax.inputs.table import ColumnTable, call_with_table, read_data
from mlejax.problem.build import trace_with_nulls
from mlejax.problem.user_functions import unwrap_function
from mlejax.problem.validation import validate_function
from mlejax.records.effects_record import EffectsRecord
from mlejax.records.estimate import SCALE_RANGES, Estimate, Shapes, check_scale
from mlejax.records.fit_record import FitRecord
from mlejax.records.result_record import ResultRecord
from mlejax.tracing.constant_elements import guard_constants
from mlejax.tracing.derivative_rules import prepare_differentiation
from mlejax.tracing.primitive_overrides import apply_derivative_overrides
from mlejax.tracing.program import Op, Program
from mlejax.tracing.trace import LeafConstant, TracedLikelihood
from mlejax.variance.effects import EffectJacobian

# From the estimated entries and their scales s, to a function's flat value and J diag(s), for its Jacobian J.
type Linearise = Callable[[HostArray, HostArray], tuple[HostArray, HostArray]]

_MIN_TANGENT_ELEMENT_COUNT = 2**22  # derivatives are taken in batches of directions that may fill this many elements
_JACOBIAN_COPY_COUNT = 4  # the most arrays of the Jacobian's size that exist at once
_BOUNDARY_PERTURBATION = 1e-3  # relative to the entry, or absolute for an entry of 0
_RANGE_TOLERANCE = 1e-12  # a probability may exceed its range by this rounding error


class Linearisation(NamedTuple):
    """A function with k entries at the estimate. Its covariance is LML′, with L = `jacobian @ factor`."""

    value: HostArray  # (..., k)
    jacobian: HostArray  # (..., k, q), in the q estimated entries divided by their scales; NaN rows have no error
    factor: HostArray  # (..., q, p), for those scaled entries


def _apply_operation(op: Op, *operands: jax.Array) -> list[jax.Array]:
    """Compute a negative power as a reciprocal: JAX's derivative of x⁻¹ is −x⁻², which underflows from x = 1e162."""
    if op.name == "integer_pow" and op.params["y"] < 0:
        return [1 / operands[0] ** -op.params["y"]]
    return apply_derivative_overrides(op, *operands)


def _run_program(program: Program, leaf_count: int, arrays: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    leaves = jax.lax.split(x, [program.get_shape(leaf)[0] for leaf in program.inputs[:leaf_count]])
    return program.run([*leaves, *arrays], guard_constants(program, leaf_count, apply=_apply_operation))[0]


def _linearise_program(
    program: Program, leaf_count: int, x: jax.Array, scales: jax.Array, *arrays: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the value and J diag(`scales`), in batches of directions that bound the memory by O(size of J)."""
    output_size = program.get_shape(program.outputs[0])[0]
    largest_size = max(1, *(program.avals[v].size for v in program.find_dependents(program.inputs[:leaf_count])))
    batch_size = max(1, max(_MIN_TANGENT_ELEMENT_COUNT, output_size * len(x)) // largest_size)
    evaluate = partial(_run_program, program, leaf_count, arrays)

    def map_unit_vectors(function: Callable[[jax.Array], jax.Array], size: int) -> jax.Array:
        indices = jnp.arange(size)
        return jax.lax.map(lambda index: function(1.0 * (indices == index)), indices, batch_size=min(batch_size, size))

    with prepare_differentiation(program, leaf_count):
        if "custom_vjp_call" in program.op_names:
            value, multiply_transpose = jax.vjp(evaluate, x)
            return value, map_unit_vectors(lambda vector: multiply_transpose(vector)[0], output_size) * scales
        # Forward mode takes no NaN from the unselected branch of a `where`.
        return evaluate(x), map_unit_vectors(lambda vector: jax.jvp(evaluate, [x], [vector * scales])[1], len(x)).T


def _linearise_members(
    program: Program, leaf_count: int, axes: tuple[int | None, ...], *arguments: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(partial(_linearise_program, program, leaf_count), (0, 0, *axes))(*arguments)


def _flatten_result(result: object, arrays: list[jax.Array], name: str) -> Shapes:
    """Append the arrays of `result` to `arrays`, in the order written, and return their shapes."""
    if isinstance(result, Mapping) and result:
        return {key: _flatten_result(entry, arrays, name) for key, entry in result.items()}
    if isinstance(result, list | tuple) and len({np.shape(part) for part in jax.tree.leaves(result)}) > 1:
        result = jnp.concatenate([jnp.ravel(part) for part in jax.tree.leaves(result)])
    if result is None or isinstance(result, Mapping | str) or not (array := jnp.asarray(result)).size:
        raise InputError(f"{name} must return a number, an array or a dict of those, not {result!r}.")
    arrays.append(array.ravel())
    return array.shape


def _get_function_layout(fit: ResultRecord, effects: EffectsRecord | None) -> ParameterLayout:
    layout = fit.estimates.layout.remove_constraints()
    return layout if effects is None else effects.insert_modes(layout)


def trace_function(
    fit: ResultRecord,
    function: Callable[[Params, Data], object],
    table: ColumnTable,
    name: str,
    effects: EffectsRecord | None = None,
) -> tuple[TracedLikelihood, Shapes]:
    """Trace `function(params, data)` in the estimated entries, with a flat result. Messages call it `name`.

    With `effects`, `params` also holds their modes.
    """
    layout, traced_shapes = _get_function_layout(fit, effects), []

    def compute_flat_result(params: Params, data: Data) -> jax.Array:
        arrays: list[jax.Array] = []
        traced_shapes.append(_flatten_result(accept_names(function, layout)(params, data), arrays, name))
        return jnp.concatenate(arrays)

    return trace_with_nulls(compute_flat_result, layout, table, name=name)[0], traced_shapes[-1]


def _build_linearise(
    fit: ResultRecord, traced: TracedLikelihood, name: str, effects: EffectsRecord | None = None
) -> tuple[Linearise, EffectJacobian | None]:
    """Validate `traced` at the estimate and compile it. An entry that depends on a missing value is NaN.

    The second result is the Jacobian in the `effects`, or None if the function reads none.
    """
    check_aligned(traced.columns)
    if 8 * _JACOBIAN_COPY_COUNT * traced.n * fit.flat_params.size > get_memory_limit():
        raise InputError(
            f"{name} returns {traced.n:,} values, whose derivatives do not fit in memory. Evaluate fewer at a time, "
            "and check for broadcasting of shape (n, 1) against (n,)."
        )
    layout = _get_function_layout(fit, effects)
    points = np.atleast_2d(fit.flat_params)[:, fit.estimates.layout.estimated_mask]
    members = np.flatnonzero(~np.isnan(points).any(1))
    if not len(members):
        return lambda x, _: (
            np.full((*x.shape[:-1], traced.n), np.nan),
            np.zeros((*x.shape[:-1], traced.n, x.shape[-1])),
        ), None
    arrays, missing_mask = validate_function(traced, layout.select_members(members[0]), points[members], name, True)
    axes: list[int | None] = [None] * len(arrays)
    for index, source in enumerate(traced.sources):  # the members of a batch can have their own fixed values
        if isinstance(source, LeafConstant) and (constant := layout.constants[source.leaf][source.position]).ndim > 1:
            arrays[index], axes[index] = constant, 0
    backend = get_default_backend()
    if fit.member_labels is None:
        kernel = get_kernel(_linearise_program, backend, traced.program, traced.leaf_count)
    else:
        kernel = get_kernel(_linearise_members, backend, traced.program, traced.leaf_count, tuple(axes))

    def linearise(x: HostArray, scales: HostArray) -> tuple[HostArray, HostArray]:
        value, jacobian = kernel(x, scales, *arrays)
        return np.where(missing_mask, np.nan, value), np.asarray(jacobian)

    return linearise, differentiate_in_effects(effects, traced, layout, points[0], arrays) if effects else None


def build_parameter_linearise(
    fit: ResultRecord, function: Callable[[Params], object], name: str
) -> tuple[Linearise, Shapes]:
    """Return the `Linearise` of `function(params)`, and the shapes of its result."""
    function = unwrap_function(function, name)
    traced, shapes = trace_function(fit, lambda params, _: function(params), read_data({}), name)
    return _build_linearise(fit, traced, name)[0], shapes


@np.errstate(all="ignore")
def linearise_at_estimate(fit: ResultRecord, linearise: Linearise) -> Linearisation:
    """Apply `linearise` at the estimate. An entry that depends on a parameter on a boundary gets a NaN Jacobian."""
    is_estimated = fit.estimates.layout.estimated_mask
    x, is_on_boundary = fit.flat_params[..., is_estimated], fit.estimates.get_boundary_mask()[..., is_estimated]
    factor = fit.estimates.compute_factor()[..., is_estimated, :]
    scales = abs(factor).max(-1)  # of the order of the standard errors: J can underflow where J·se does not
    scales = np.where((scales > 0) & ~is_on_boundary, scales, 1.0)
    value, jacobian = linearise(x, scales)
    value = np.where(np.isnan(x).any(-1, keepdims=True), np.nan, value)
    has_no_error = ~np.isfinite(value) | ~np.isfinite(jacobian).all(-1)
    if is_on_boundary.any():  # a derivative can vanish on the boundary itself, as that of a square does at 0
        step = _BOUNDARY_PERTURBATION * is_on_boundary * np.where(x == 0, 1, x) * make_generic_values(x.shape[-1])
        for nearby in jacobian, linearise(x + step, scales)[1], linearise(x - step, scales)[1]:
            has_no_error |= ((abs(nearby) > 0) & is_on_boundary[..., None, :]).any(-1)
    return Linearisation(value, np.where(has_no_error[..., None], np.nan, jacobian), factor / scales[..., None])


def build_estimate(
    fit: ResultRecord,
    linearise: Linearise,
    shapes: Shapes,
    name: str,
    scale: str | None = None,
    effect_jacobian: EffectJacobian | None = None,
) -> Estimate:
    """Return the `Estimate` of a function, in O(kp) memory for k entries and p parameters."""
    check_scale(scale)
    value, jacobian, factor = linearise_at_estimate(fit, linearise)
    factor, covariance = jacobian @ factor, fit.covariance._replace(kind=None)
    errors = covariance.compute_errors(factor)
    compute_cov: Callable[[], HostArray] = partial(covariance.compute_matrix, factor)
    if effect_jacobian is not None:
        assert isinstance(fit, FitRecord)
        errors, compute_cov = propagate_effects(fit, effect_jacobian, factor)
    estimate = Estimate(value, errors, shapes, compute_cov, name, scale, fit.member_labels)
    low, high = SCALE_RANGES[scale]
    if fit.member_labels is None and (is_outside := (value < low) | (value > high + _RANGE_TOLERANCE)).any():
        index = is_outside.argmax()
        raise InputError(
            f"scale='{scale}' needs values between {low:g} and {high:g}, but {estimate.names[index]} is "
            f"{value[index]:.6g}. Leave out scale=, or return a quantity in that range."
        )
    return estimate


def _get_function_name(function: Callable) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "f"


def apply_delta_method(fit: ResultRecord, function: Callable[[Params], object], scale: str | None) -> Estimate:
    name, effects = "The function", find_effects(fit)
    unwrapped = unwrap_function(function, name)
    traced, shapes = trace_function(fit, lambda params, _: unwrapped(params), read_data({}), name, effects)
    linearise, effect_jacobian = _build_linearise(fit, traced, name, effects)
    return build_estimate(fit, linearise, shapes, _get_function_name(function), scale, effect_jacobian)


def estimate_on_table(
    fit: FitRecord, function: Callable[[Params, Data], object], table: ColumnTable, name: str, scale: str | None = None
) -> Estimate:
    """Return the `Estimate` of `function(params, data)`, which messages call `name`."""
    effects = find_effects(fit)
    traced, shapes = trace_function(fit, unwrap_function(function, name), table, name, effects)
    linearise, effect_jacobian = _build_linearise(fit, traced, name, effects)
    return build_estimate(fit, linearise, shapes, _get_function_name(function), scale, effect_jacobian)


def compute_prediction(
    fit: FitRecord, function: Callable[[Params, Data], object], data: Data, scale: str | None
) -> Estimate:
    estimate = partial(estimate_on_table, fit, function, name="The prediction", scale=scale)
    return estimate(fit.get_problem().table) if data is None else call_with_table(estimate, data)
