"""Zero derivatives for the elements that a 0 or an infinity in the data makes independent of the parameters.

`(0 / scale) ** shape` and `norm.cdf((inf - mean) / sd)` are constants, but the chain rule gives them the derivative
0 · inf, which is NaN. So each variable gets a mask of the elements that are provably constant, and an operation's
operands and results are excluded from differentiation under its mask. That holds in both modes and at every order. An
element that is 0 or infinite because of a parameter's value is not in the mask, and keeps its true derivative.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core import jax_compat
from mlejax.core.types import Array
from mlejax.tracing import primitives
from mlejax.tracing.primitive_overrides import (
    BODY_OPS,
    LOG_POLES,
    Apply,
    apply_derivative_overrides,
    apply_with_overrides,
    bind_with_bodies,
    is_elementwise,
)
from mlejax.tracing.program import Op, Program

type Mask = Array | bool
"""A bool if it is the same for every element and known while tracing."""

_INFINITIES = (np.inf, -np.inf)
_EXTREMES = (0.0, *_INFINITIES)
# For each operand, the values at which the result does not depend on the other operands.
_ABSORBING_VALUES: dict[str, tuple[tuple[float, ...], ...]] = {
    **dict.fromkeys(("add", "sub"), (_INFINITIES, _INFINITIES)),
    **dict.fromkeys(("div", "mul", "pow"), (_EXTREMES, _EXTREMES)),
    **dict.fromkeys(("igamma", "igammac"), ((), (0.0, np.inf))),
    **dict.fromkeys(("library xlog1py", "library xlogy"), ((0.0,), ())),
    "regularized_incomplete_beta": ((), (), (0.0, 1.0)),
}
_EXTREMA = frozenset({"clamp", "max", "min"})
# Each result element is a sum of operand elements, so these operations create no NaN and only pass masks on.
_LINEAR_OPS = primitives.REARRANGEMENTS | {"cumsum", "dynamic_slice", "gather", "reduce_sum", "scatter-add", "select_n"}
# These are so slow that masks on their operands add no noticeable time.
_SLOW_OPS = frozenset({"igamma", "igammac", "pow", "regularized_incomplete_beta"})

# These have a finite value at 0 or at an infinity, where the chain rule can be NaN.
_SATURATING_OPS = _SLOW_OPS | {
    *("atan", "cbrt", "erf", "erfc", "exp", "exp2", "expm1", "logistic", "rsqrt", "sqrt", "tanh"),
    *("library log_ndtr", "library logaddexp", "library ndtr"),
}


def _combine_with_and(masks: Iterable[Mask]) -> Mask:
    masks = [mask for mask in masks if mask is not True]
    return not any(mask is False for mask in masks) and (not masks or reduce(jnp.logical_and, masks))


def _combine_with_or(masks: Iterable[Mask]) -> Mask:
    masks = [mask for mask in masks if mask is not False]
    return any(mask is True for mask in masks) or (bool(masks) and reduce(jnp.logical_or, masks))


def _match_values(x: Array, values: Sequence[float]) -> Mask:
    """Return the mask of the elements of `x` that equal one of `values`."""
    if isinstance(x, jax.core.Tracer) or np.ndim(x):
        return _combine_with_or(x == value for value in values)
    return float(x) in values


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)


@jax.custom_jvp
def _has_no_tangent(*arrays: Array) -> Array:
    """Return True, but False while one of `arrays` is differentiated, as the data are in a derivative of `solve`."""
    return jnp.array(True)


_has_no_tangent.defjvp(lambda primals, tangents: (jnp.array(False), np.zeros((), jax.dtypes.float0)))


def _stop_gradient_where(mask: Array, x: Array) -> Array:
    x = jnp.broadcast_to(x, mask.shape)
    return lax.select(mask, lax.stop_gradient(x), x)


def _find_elementwise_mask(op: Op, operands: Sequence[Array], masks: Sequence[Mask]) -> Mask:
    """Return the mask of the constant elements in the results of an elementwise operation."""
    if op.name in _EXTREMA:  # every operand that attains the result is constant
        result = op.bind(*operands)[0]
        return _combine_with_and(_combine_with_or([mask, x != result]) for x, mask in zip(operands, masks, strict=True))
    absorbing = zip(operands, masks, _ABSORBING_VALUES.get(op.name, ()), strict=False)
    absorbed = (
        _combine_with_and([mask, _match_values(x, values)]) for x, mask, values in absorbing if mask is not False
    )
    return _combine_with_or([_combine_with_and(masks), *absorbed])


def _find_linear_masks(op: Op, operands: Sequence[Array], masks: Sequence[Mask]) -> list[Mask]:
    """Return the results' masks by counting the terms that vary. In a matrix product, a term with a 0 does not."""
    if op.name == "dot_general":
        masks = [_combine_with_and([mask, x == 0]) for x, mask in zip(operands, masks, strict=True)]
    counts = (
        jnp.where(mask, 0, jnp.ones_like(x)) if _is_float(x) or op.name == "dot_general" else x
        for x, mask in zip(operands, masks, strict=True)
    )
    return [count == 0 for count in op.bind(*counts)]


def _find_slow_op_dependencies(program: Program) -> set[int]:
    """Return the results of the slow operations that have no literal operand, and all that they depend on."""
    variables: set[int] = set()
    for op in reversed(program.ops):
        is_slow = op.name in _SLOW_OPS and program.literals.keys().isdisjoint(op.inputs)
        if is_slow or not variables.isdisjoint(op.outputs):
            variables.update(op.inputs, op.outputs)
    return variables


class _ConstantTracker:
    """The `apply` function for one run of `program`, in which `parameters` are the inputs that are differentiated."""

    def __init__(self, program: Program, parameters: Iterable[int], is_exhaustive: bool, apply: Apply) -> None:
        self.program, self.is_exhaustive, self.apply = program, is_exhaustive, apply
        self.varying = program.find_dependents(parameters)
        self.tracked = self.varying if is_exhaustive else self.varying & _find_slow_op_dependencies(program)
        self.masks: dict[int, Mask] = {}
        self.log_arguments: dict[int, Array] = {}  # by the variable that holds the logarithm

    def __call__(self, op: Op, *operands: Array) -> list[Array]:
        if self.varying.isdisjoint(op.inputs):
            return self.apply(op, *operands)
        if op.name in BODY_OPS and any(map(self._needs_tracking, op.bodies)):
            return bind_with_bodies(op, operands, partial(self._build_body_tracker, op))
        if op.name in LOG_POLES:
            self.log_arguments[op.outputs[0]] = operands[0]
        if op.name == "mul":
            operands = self._shift_log_pole(op, *operands)
        if self.tracked.isdisjoint(op.outputs) or not all(self._is_float_variable(v) for v in op.outputs):
            return self.apply(op, *operands)
        return self._apply_masked(op, operands)

    def _is_float_variable(self, variable: int) -> bool:
        return jnp.issubdtype(self.program.avals[variable].dtype, jnp.floating)

    def _get_mask(self, variable: int) -> Mask:
        is_discrete = not jnp.issubdtype(self.program.avals[variable].dtype, jnp.inexact)
        return self.masks.get(variable, is_discrete or variable not in self.varying)

    def _needs_tracking(self, body: Program) -> bool:
        return self.is_exhaustive or not body.op_names.isdisjoint([*_SLOW_OPS, *LOG_POLES])

    def _build_body_tracker(self, op: Op, body: Program) -> Apply:
        """Return the tracker of a body, whose inputs are the last operands of `op`. A carry counts as varying."""
        first, count = (0, 0) if op.name == "cond" else jax_compat.count_loop_operands(op.name, op.params)
        pairs = zip(reversed(body.inputs), reversed(op.inputs), strict=False)
        parameters = [*body.inputs[first : first + count], *(inner for inner, outer in pairs if outer in self.varying)]
        return _ConstantTracker(body, parameters, self.is_exhaustive, apply_derivative_overrides)

    def _shift_log_pole(self, op: Op, *operands: Array) -> tuple[Array, ...]:
        """Return the operands of `data * log(v)` with v moved off the pole where the data are 0: 0 log 0 is 0."""
        for data_index, log_index in (0, 1), (1, 0):
            data, logarithm = op.inputs[data_index], op.inputs[log_index]
            is_data = data not in self.varying and data not in self.program.literals
            if (
                is_data
                and logarithm in self.log_arguments
                and self.program.get_shape(data) == self.program.get_shape(logarithm)
            ):
                argument, factor = self.log_arguments[logarithm], operands[data_index]
                is_shifted = (factor == 0) & _has_no_tangent(factor)
                shifted = argument + jnp.where(is_shifted, jnp.finfo(argument.dtype).eps, 0)
                (log_value,) = self.apply(self.program.producers[logarithm], shifted)
                return (factor, log_value) if log_index else (log_value, factor)
        return operands

    def _apply_masked(self, op: Op, operands: Sequence[Array]) -> list[Array]:
        masks = [self._get_mask(v) for v in op.inputs]
        shape = self.program.get_shape(op.outputs[0])
        differentiated = [v for v, mask in zip(op.inputs, masks, strict=True) if mask is not True]
        data = [x for v, x in zip(op.inputs, operands, strict=True) if v not in self.varying and _is_float(x)]
        if op.name in _LINEAR_OPS or op.name == "dot_general":
            if any(mask is not False for x, mask in zip(operands, masks, strict=True) if _is_float(x)):
                is_valid = _has_no_tangent(*data)
                result_masks = (mask & is_valid for mask in _find_linear_masks(op, operands, masks))
                self.masks.update(zip(op.outputs, result_masks, strict=True))
            return self.apply(op, *operands)
        # A library function was traced for its operands' shapes, so they cannot be broadcast to that of the mask.
        shapes = {self.program.get_shape(v) for v in (*op.outputs, *(differentiated if op.is_library else ()))}
        mask = shapes == {shape} and is_elementwise(op) and _find_elementwise_mask(op, operands, masks)
        if mask is False:
            return self.apply(op, *operands)
        mask = jnp.broadcast_to(mask & _has_no_tangent(*data), shape)
        self.masks.update(dict.fromkeys(op.outputs, mask))
        pairs = zip(op.inputs, operands, strict=True)
        results = self.apply(op, *(_stop_gradient_where(mask, x) if v in differentiated else x for v, x in pairs))
        return [_stop_gradient_where(mask, result) for result in results]


def can_need_masks(program: Program, leaf_count: int) -> bool:
    """Return whether data could make a derivative NaN at a finite value, which exhaustive masks would correct."""
    varying = program.find_dependents(program.inputs[:leaf_count])
    floats = {v for op in program.ops for v in op.inputs if jnp.issubdtype(program.avals[v].dtype, jnp.floating)}
    data = floats - varying - program.literals.keys()
    # A matrix product counts only below a slow operation, so that a regression on a design matrix needs no retry.
    products = _find_slow_op_dependencies(program)
    mixed = program.find_dependents(
        v
        for op in program.ops
        if not varying.isdisjoint(op.inputs) and not data.isdisjoint(op.inputs)
        for v in op.outputs
        if op.name != "dot_general" or v in products
    )

    def is_saturating(op: Op) -> bool:
        names = {op.name}.union(*(body.op_names for body in op.bodies if op.name in BODY_OPS))
        return not _SATURATING_OPS.isdisjoint(names) or (op.name == "div" and op.inputs[1] in mixed)

    return any(not mixed.isdisjoint(op.outputs) and is_saturating(op) for op in program.ops)


def guard_constants(
    program: Program, leaf_count: int, is_exhaustive: bool = True, apply: Apply = apply_with_overrides
) -> Apply:
    """Return the `apply` function for one `program.run`, under which constant elements have zero derivatives.

    Args:
        program: The program, whose first `leaf_count` inputs are the parameters.
        leaf_count: The number of those inputs.
        is_exhaustive: If False, only the operands of powers and of the incomplete gamma and beta functions are tracked,
            so that other programs compile and run as quickly as without masks.
        apply: Applies each operation outside loops and branches.
    """
    return _ConstantTracker(program, program.inputs[:leaf_count], is_exhaustive, apply)
