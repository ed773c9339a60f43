"""The operation of a likelihood that stops being finite just beyond the solver's last point."""

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.types import Array, HostArray, Objective, evaluate_values
from mlejax.derivatives.chunked_data import ChunkedData
from mlejax.tracing.program import Op

_RELATIVE_OFFSETS = np.logspace(-14, 0, 15)
_NON_FINITE_VALUES = ("+inf (an overflow)", "-inf", "NaN")


def _count_non_finite_results(objective: ChunkedData, points: HostArray) -> HostArray:
    """Return how many results of each operation are +inf, -inf and NaN, for each of `points`."""
    block = objective.model.block

    def count_results(x: Array, arrays: list[Array]) -> Array:
        counts = []

        def apply(op: Op, *operands: Array) -> list[Array]:
            results = op.bind(*operands)
            floats = [result for result in results if jnp.issubdtype(jnp.result_type(result), jnp.floating)]
            counts.append(
                [sum(test(result).sum() for result in floats) for test in (jnp.isposinf, jnp.isneginf, jnp.isnan)]
            )
            return results

        block.program.run([*(x[first:last] for first, last in block.spans), *arrays], apply)
        return jnp.array(counts)

    compiled, arrays = jax.jit(count_results), objective.get_full_arrays()
    return np.array([compiled(x, arrays) for x in points])


def describe_non_finite_operation(objective: Objective, solution: Solution) -> str | None:
    """Return the first operation that is finite at one member's `solution.x` and not beyond it, with its result."""
    if solution.reason != TerminationReason.NOT_FINITE or not isinstance(objective, ChunkedData):
        return None
    step = np.sign(solution.loadings) * np.where(solution.x == 0, 1, abs(solution.x))
    points = solution.x + _RELATIVE_OFFSETS[:, None] * step
    is_finite = np.isfinite(evaluate_values(objective, points[None])[0])
    if is_finite.all():
        return None
    failing_x = points[is_finite.argmin()]
    if objective.model.rowwise is not None:
        is_failing = ~np.isfinite(objective.compute_contributions(failing_x)) & (
            objective.weights is None or objective.weights > 0
        )
        objective = objective.select_rows(np.full(objective.model.block.row_count, is_failing.argmax()))
    before, after = _count_non_finite_results(objective, np.stack([solution.x, failing_x]))
    for index, kind in np.argwhere(after > before)[:1]:
        op = objective.model.block.program.ops[index]
        return f"{op.caller or op.name} returns {_NON_FINITE_VALUES[kind]}"
    return None
