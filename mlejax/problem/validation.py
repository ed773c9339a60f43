"""The checks of the data's values that every entry point shares: missing values, and indexes out of range.

`tracing.dependence.compute_error_codes` gives each contribution a code. `fit` raises the first error, `fit_many`
reports the member as "invalid", and `solve` returns NaN. Data without NaN, in a program without indexing, need no code.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.errors import InputError
from mlejax.core.types import Array, HostArray
from mlejax.derivatives.block import BlockProgram
from mlejax.derivatives.blocking import BlockedLikelihood, build_unblocked_model
from mlejax.inputs.columns import Column, fetch_to_host
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.table import ColumnTable
from mlejax.tracing.dependence import InputKinds, compute_error_codes, decode_errors, fill_missing, is_tested_for_nan
from mlejax.tracing.index_checks import has_indexing
from mlejax.tracing.program import Program, flatten_closed_jaxpr, is_key
from mlejax.tracing.trace import LIKELIHOOD, TracedLikelihood

NO_ROWS_MESSAGE = "There are no rows left: every one has weight zero or a missing value."
_MASK_REMEDY = "or mask it with jnp.where and jnp.isnan."
DROP_REMEDY = f"Pass missing='drop' to omit such rows, {_MASK_REMEDY}"
FILL_REMEDY = (
    f"Its row cannot be dropped, since rows interact and that would change the others. Fill it in, {_MASK_REMEDY}"
)
_ESTIMATE_REMEDY = (
    "It is masked at the start, but not at the estimate, or at a point of a profile or a bootstrap. Remove its row, "
    f"{_MASK_REMEDY}"
)


def parse_missing_option(missing: str) -> bool:
    """Return whether rows with a missing value are to be dropped."""
    if missing not in ("raise", "drop"):
        raise InputError(f"missing= must be 'raise' or 'drop', not {missing!r}.")
    return missing == "drop"


def make_missing_value_error(name: object, row: int, remedy: str) -> InputError:
    return InputError(f"Column '{name}' has a missing value in row {row}. {remedy}")


def classify_inputs(traced: TracedLikelihood, is_traced: bool = False) -> InputKinds:
    """Return which sources are data, and which of these hold NaN. With `is_traced`, any float JAX array may.

    Data are the columns, and the arrays in the function's closure that `_is_closure_data` accepts.
    """

    def can_hold_nan(source: Column | Array) -> bool:
        values = source.values if isinstance(source, Column) else source
        if is_traced and isinstance(values, jax.Array):
            return values.dtype.kind == "f"
        return source.has_nan if isinstance(source, Column) else values.dtype.kind == "f"

    columns = tuple(i for i, s in enumerate(traced.sources) if isinstance(s, Column) or _is_closure_data(traced, s))
    return InputKinds(traced.leaf_count, columns, tuple(i for i in columns if can_hold_nan(traced.sources[i])))


def _is_closure_data(traced: TracedLikelihood, source: object) -> bool:
    """Return whether `source` is an array from the closure that may hold a missing value or a negative code.

    Codes have an entry for each row and repeat, unlike the index of a circular shift. NaN alone is a deliberate result.
    """
    if not isinstance(source, np.ndarray | jax.core.Tracer) or not source.ndim or not source.size or is_key(source):
        return False
    is_concrete = isinstance(source, np.ndarray)
    if source.dtype.kind == "f":
        return not is_concrete or 0 < np.isnan(source).sum() < source.size
    if source.dtype.kind != "i" or (is_concrete and not source.min() < 0 < source.size - np.unique(source).size):
        return False
    return source.shape[:1] in {(traced.n,), *(column.values.shape[:1] for column in traced.columns)}


def fill_inputs(
    program: Program,
    kinds: InputKinds,
    arrays: Sequence[Array],
    skipped: Collection[int] = (),
    stacked: Sequence[bool] = (),
) -> list[Array]:
    """Return the sources' arrays as the program takes them: a NaN remains only in a column that it tests for NaN.

    The sources in `skipped` are not copied. Those marked in `stacked` have a leading axis of tiles.
    """
    arrays = list(arrays)
    for i in kinds.missing:
        variable = program.inputs[kinds.leaf_count + i]
        if i not in skipped and not is_tested_for_nan(program, variable):
            filled = fill_missing(arrays[i], axis=int(bool(stacked) and stacked[i]))
            arrays[i] = filled.astype(program.avals[variable].dtype, copy=False)
    return arrays


def _compute_codes(program: Program, kinds: InputKinds, x: Array, arrays: Sequence[Array]) -> jax.Array:
    leaves = lax.split(x, [program.get_shape(v)[0] for v in program.inputs[: kinds.leaf_count]])
    return compute_error_codes(program, kinds, [*leaves, *arrays])


def are_values_valid(program: Program, kinds: InputKinds, x: Array, arrays: Sequence[Array]) -> Array:
    """Return whether no contribution depends on a missing value or an index out of range. It can be traced."""

    def has_no_error() -> jax.Array:
        return ~_compute_codes(program, kinds, lax.stop_gradient(x), lax.stop_gradient(list(arrays))).any()

    if has_indexing(program):
        return has_no_error()
    if not kinds.missing:
        return np.array(True)
    return lax.cond(jnp.array([jnp.isnan(arrays[i]).any() for i in kinds.missing]).any(), has_no_error, lambda: True)


@lru_cache(maxsize=256)
def _build_code_model(model: BlockedLikelihood, kinds: InputKinds) -> BlockedLikelihood:
    """Return the model whose contributions are the error codes, so that any evaluator can compute them."""
    program = model.block.program
    avals = [program.avals[v] for v in program.inputs]
    for i in kinds.missing:
        avals[kinds.leaf_count + i] = avals[kinds.leaf_count + i].update(dtype=np.dtype(float))
    jaxpr = jax.make_jaxpr(lambda *inputs: compute_error_codes(program, kinds, inputs).astype(float))(*avals)
    block = BlockProgram(flatten_closed_jaxpr(jaxpr), kinds.leaf_count, (), np.arange(model.block.size))
    return model._replace(block=block)


@lru_cache(maxsize=256)
def _has_varying_result(program: Program, kinds: InputKinds) -> bool:
    return program.outputs[0] in program.find_dependents(program.inputs[: kinds.leaf_count])


class Validator(NamedTuple):
    """Computes and interprets the error codes of one traced function."""

    traced: TracedLikelihood
    model: BlockedLikelihood
    kinds: InputKinds

    @property
    def code_model(self) -> BlockedLikelihood:
        """The model to evaluate on the unfilled arrays. Its contributions are the codes."""
        return _build_code_model(self.model, self.kinds)

    @property
    def depends_on_parameters(self) -> bool:
        """Whether a mask or an index may change with the parameters, so that the estimate needs another check."""
        return not self.model.properties.is_smooth and _has_varying_result(self.code_model.block.program, self.kinds)

    def find_droppable(self, codes: HostArray) -> HostArray:
        """Return which contributions, along the last axis, are independent and depend on a NaN in their own row."""
        droppable = np.zeros(codes.shape, bool)
        if self.model.rowwise is not None:
            indices = np.nonzero(codes)
            sources, rows = decode_errors(codes[indices])
            is_local = rows == indices[-1] % self.model.block.row_count
            droppable[indices] = (sources >= 0) & np.take(self.model.rowwise, sources) & is_local
        return droppable

    def make_error(self, codes: HostArray, is_estimate: bool = False, name: str = LIKELIHOOD) -> InputError:
        """Return the error for the first nonzero element of `codes`, which has one for each contribution."""
        row = int((codes != 0).argmax())
        source, source_row = map(int, decode_errors(codes[row]))
        if source >= 0 and not isinstance(array := self.traced.sources[source], Column):
            return InputError(
                f"{name} reads an array of shape {array.shape} from its closure, which has a missing value in row "
                f"{source_row}. Pass the array in the data with missing='drop', {_MASK_REMEDY}"
            )
        if source >= 0:
            is_rowwise = self.model.rowwise is not None and self.model.rowwise[source]
            remedy = _ESTIMATE_REMEDY if is_estimate else DROP_REMEDY if is_rowwise else FILL_REMEDY
            return make_missing_value_error(self.traced.sources[source].name, row if is_rowwise else source_row, remedy)
        columns = self.traced.columns
        if not columns and name != LIKELIHOOD:
            return InputError(f"{name} uses an index that is out of range. Indexes count from 0.")
        row = source_row if source_row >= 0 and self.model.rowwise is None else row
        names = [f"'{c.name}'" for c in [c for c in columns if c.values.dtype.kind in "iu"] or columns]
        names += ["the arrays in the closure"] * (len(self.kinds.columns) > len(columns))
        return InputError(
            f"An index is out of range in row {row}, and JAX would silently clamp, wrap or drop it. Indexes count "
            f"from 0, and one from the data cannot be negative: check {', '.join(names) or 'the indexes'} against the "
            "size of the indexed array. A code of -1 for a missing category must be NaN, or be masked with jnp.where."
        )


def build_validator(traced: TracedLikelihood, model: BlockedLikelihood) -> Validator | None:
    """Return the validator of `model`, or None if no value can be invalid."""
    kinds = classify_inputs(traced)
    return Validator(traced, model, kinds) if kinds.missing or has_indexing(traced.program) else None


@lru_cache(maxsize=128)
def _compile_codes(program: Program, kinds: InputKinds) -> jax.stages.Wrapped:
    return jax.jit(jax.vmap(partial(_compute_codes, program, kinds), (0, None)))


def validate_function(
    traced: TracedLikelihood, layout: ParameterLayout, x: Array, name: str, allow_missing: bool = False
) -> tuple[list[Array], HostArray]:
    """Check a function of the parameters at the coordinates `x`, of shape (p,) or (point_count, p).

    Returns:
        The arrays on which to run its program, and which elements of its result depend on a missing value at any of
        the points. Without `allow_missing` there are none.

    Raises:
        InputError: An element depends on an index out of range, or on a missing value that is not allowed.
    """
    arrays = traced.get_arrays(layout, Column.widen_values)
    missing_mask: HostArray = np.zeros(traced.n, bool)
    if validator := build_validator(traced, build_unblocked_model(traced)):
        if not traced.columns:  # without rows, an integer array selects parameters and holds no codes
            validator = validator._replace(kinds=validator.kinds._replace(columns=validator.kinds.missing))
        codes = np.asarray(_compile_codes(traced.program, validator.kinds)(np.atleast_2d(x), arrays)).max(0)
        missing_mask = allow_missing & (codes != 0) & (decode_errors(codes)[0] >= 0)
        if codes[~missing_mask].any():
            raise validator.make_error(codes * ~missing_mask, name=name)
        arrays = fill_inputs(traced.program, validator.kinds, arrays)
    return arrays, missing_mask


def fill_table(table: ColumnTable) -> ColumnTable:
    """Return the table without NaN, from which a start function computes a provisional start."""
    return table.map_columns(lambda column: fill_missing(fetch_to_host(column.values)) if column.has_nan else column)


def find_missing_rows(values: HostArray) -> HostArray:
    """Return which rows have a NaN. They are read in chunks, so that a memory map is never copied."""
    values = np.atleast_1d(values)
    step = max(1, 2**20 * len(values) // values.size)
    chunks = (values[first : first + step] for first in range(0, len(values), step))
    return np.concatenate([np.isnan(chunk).reshape(len(chunk), -1).any(1) for chunk in chunks])
