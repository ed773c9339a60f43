"""The shapes that a likelihood may return, and the mistakes that show in the shapes of its operations."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import jax
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.jax_compat import count_loop_operands
from mlejax.tracing import primitives
from mlejax.tracing.program import Op, Program, flatten_jaxpr

EMPTY_DATA_MESSAGE = "There are no rows: the data are empty."
MEAN_MESSAGE = (
    "The likelihood is a mean over rows, which would make the standard errors √n too large. Return one value for each "
    "observation, not a scalar mean, and do not divide by the number of rows."
)
_BROADCAST_MESSAGE = (
    "An array of shape (n, 1) is combined with one of shape (n,), and broadcasting pairs every row with every other. "
    "Flatten it with `.ravel()`, or select it as d['y'] and not d[['y']]. To form all pairs, index with [None, :]."
)
_SCALE_PRESERVING = {"broadcast_in_dim", "convert_element_type", "copy", "neg", "reshape", "squeeze", "transpose"}
_LINEAR = _SCALE_PRESERVING | {"add", "sub", "concatenate", "select_n", "slice", "stack"}
_EXPLICIT_AXIS_CALLERS = {"_getitem", "atleast_2d", "expand_dims", "meshgrid", "outer", "tile"}
RECIPROCAL_TOLERANCE = 1e-6  # relative; 1/n may have been rounded to 32 bits
_ORDER_RATIO = 4  # two factors within this ratio are of the same order
_MIN_MEAN_ROW_COUNT = 3  # with fewer rows, 1/n cannot be told from the 1/2 of a normal density
_MIN_LITERAL_ROW_COUNT = 20  # a log-density that is divided by a smaller constant may be a quasi-likelihood


@lru_cache(maxsize=256)
def convert_to_contributions(program: Program, leaf_count: int) -> tuple[Program, bool]:
    """Return the program with a vector as its result, and whether the function returned a scalar."""
    result = program.outputs[0]
    shape = program.get_shape(result)
    last = program.producers.get(result)
    terms = last.inputs[0] if last and last.name == "reduce_sum" else result
    if len(shape) > 1:
        remedy = _BROADCAST_MESSAGE if shape[0] == shape[1] else "Sum over the other axes, or flatten it."
        raise InputError(
            f"The likelihood returns shape {shape}, but it must return (n,), one value for each observation. {remedy}"
        )
    if row_count := _find_accidental_broadcast(program, leaf_count):
        raise InputError(f"The likelihood builds an array of shape {(row_count, row_count)}. {_BROADCAST_MESSAGE}")
    if 0 in program.get_shape(terms):
        raise InputError(EMPTY_DATA_MESSAGE)
    if shape:
        return program, False
    if len(program.get_shape(terms)) == 1:
        return replace(program, ops=tuple(op for op in program.ops if op is not last), outputs=(terms,)), True
    reshape = flatten_jaxpr(jax.make_jaxpr(lambda total: jax.lax.reshape(total, (1,)))(0.0)).program
    vector = len(program.avals)
    op = reshape.ops[0]._replace(inputs=(result,), outputs=(vector,))
    avals = [*program.avals, jax.core.ShapedArray((1,), np.dtype(float))]
    return replace(program, ops=(*program.ops, op), outputs=(vector,), avals=avals), True


def _is_new_axis(program: Program, op: Op) -> bool:
    """Return whether `op` makes an (n, 1) array because the user asked for that axis, as in `t[:, None]`."""
    source = program.producers.get(op.inputs[0]) if op.inputs else None
    has_kept_axis = source is not None and source.name in primitives.REDUCTIONS and source.caller == op.caller
    is_reshape = (source.name if source and op.name == "transpose" else op.name) in (
        "broadcast_in_dim",
        "iota",
        "reshape",
    )
    return is_reshape and not has_kept_axis and op.caller not in ("__getitem__", "column_stack", "stack", "vstack")


def _find_accidental_broadcast(program: Program, leaf_count: int) -> int:
    """Return n if an incidental (n, 1) array is combined with an (n,) array that is broadcast implicitly; else 0.

    An array is incidentally (n, 1) if it is data, a product, a slice or a `keepdims` result. A function of the data
    may be paired with another function of the same data, as in `column >= column.ravel()`.
    """
    leaves, sources = program.inputs[:leaf_count], program.inputs[leaf_count:]
    origins = {v: frozenset([v]) for v in sources if program.get_shape(v)} | {v: frozenset([-1]) for v in leaves}

    def is_column(variable: int) -> bool:
        return program.get_shape(variable)[1:] == (1,) and program.get_shape(variable)[0] > 1

    columns, rows = {*filter(is_column, sources)}, set[int]()  # with their broadcasts to (n, n)
    for op in program.ops:
        origins |= dict.fromkeys(op.outputs, frozenset().union(*(origins.get(v, ()) for v in op.inputs)))
        if not op.outputs or len(shape := program.get_shape(result := op.outputs[0])) != 2:
            continue
        is_elementwise = op.name in primitives.ELEMENTWISE or op.is_library
        arrays = {v for v in op.inputs if math.prod(program.get_shape(v)) > 1}
        if is_elementwise and shape[0] == shape[1]:
            for row in arrays & rows:
                has_rows = any(program.get_shape(v)[:1] == shape[:1] for v in origins[row] - {-1})
                if has_rows and any(origins[column] != origins[row] for column in arrays & columns):
                    return shape[0]
        if op.name == "broadcast_in_dim" and program.get_shape(op.inputs[0]) == shape[1:]:
            if op.params["broadcast_dimensions"] == (1,) and op.caller not in _EXPLICIT_AXIS_CALLERS:
                rows.add(result)
        elif is_elementwise or (op.name == "broadcast_in_dim" and len(program.get_shape(op.inputs[0])) == 2):
            if arrays and arrays <= rows:
                rows.add(result)
            elif not arrays.isdisjoint(columns) and (arrays <= columns or is_column(result)):
                columns.add(result)
        elif is_column(result) and not _is_new_axis(program, op):
            is_selection = op.name in primitives.REARRANGEMENTS and all(map(is_column, op.inputs))
            if not is_selection or not arrays.isdisjoint(columns):
                columns.add(result)
    return 0


class Term(NamedTuple):
    """One additive term of the total log-likelihood that depends on the parameters and on rows of the data."""

    factors: tuple[float, ...]  # the absolute constants that multiply it; NaN for one that cannot be determined
    row_count: int
    is_mean: bool  # whether the program alone shows that it is divided by its number of rows

    @property
    def is_suspect(self) -> bool:
        """Whether a factor is of the order of 1/n, and none is of the order of n."""
        is_small = [factor < 0.5 and factor * self.row_count <= _ORDER_RATIO for factor in self.factors]
        return any(is_small) and all(factor <= max(1, self.row_count / _ORDER_RATIO) for factor in self.factors)


def _count_summands(program: Program, variable: int, varying: set[int]) -> int:
    """Return the number of summands if `variable` is a sum of weights, or a count such as `nanmean` takes; else 0."""
    op = program.producers.get(variable)
    if op and op.name in _SCALE_PRESERVING:
        return _count_summands(program, op.inputs[0], varying)
    if op is None or op.name != "reduce_sum" or program.avals[variable].size > 1:
        return 0
    terms = program.producers.get(op.inputs[0])
    is_count = variable not in varying or (terms is not None and terms.name == "convert_element_type")
    return program.avals[op.inputs[0]].size * is_count


type _Factors = tuple[float, ...]
type _Counts = tuple[int, ...]  # the number of rows that are summed, then other sizes by which a mean could divide


class _TermSearch:
    """Follows a total back through the linear operations of one program or body, and collects its constant factors.

    `varying` inputs depend on the parameters, `data` inputs on the data, and `known` ones have one known value.
    """

    def __init__(
        self, program: Program, varying: Iterable[int], data: Iterable[int], known: dict[int, float], is_body: bool
    ) -> None:
        self.program, self.is_body = program, is_body
        self.varying, self.from_data = program.find_dependents(varying), program.find_dependents(data)
        literals = {v: float(value) for v, value in program.literals.items() if np.isrealobj(value)}
        self.factors = {v: abs(value) for v, value in (literals | known).items()}
        self.find_row_dependents = cache(self._find_row_dependents)
        for op in program.ops:
            if op.name in _SCALE_PRESERVING:
                self.factors[op.outputs[0]] = self.get_factor(op.inputs[0])
            elif op.name in ("mul", "div"):
                get_right = self.get_factor if op.name == "mul" else self.get_reciprocal
                self.factors[op.outputs[0]] = self.get_factor(op.inputs[0]) * get_right(op.inputs[1])
            elif op.name == "integer_pow" and op.params["y"] == -1:
                self.factors[op.outputs[0]] = self.get_reciprocal(op.inputs[0])
            elif op.name == "library softmax" and len(shape := program.get_shape(op.outputs[0])) == 1:
                self.factors[op.outputs[0]] = 1.0 if op.inputs[0] in self.varying else 1 / shape[0]

    def get_factor(self, variable: int) -> float:
        """A scalar function of the data may be the number of rows, so its factor is unknown; in a body it is a row."""
        is_unknown = not self.is_body and variable in self.from_data and self.program.avals[variable].size == 1
        return self.factors.get(variable, math.nan if is_unknown else 1.0)

    def get_reciprocal(self, variable: int) -> float:
        return 1 / (_count_summands(self.program, variable, self.varying) or self.get_factor(variable) or math.nan)

    def _find_row_dependents(self, row_count: int) -> set[int]:
        program = self.program
        sources = [v for v in program.inputs if v in self.from_data or v in self.factors]
        return program.find_dependents(v for v in sources if max(program.get_shape(v), default=0) >= row_count)

    def find_terms(self, variable: int, factors: _Factors, counts: _Counts) -> Iterator[Term]:
        """Yield the terms of `variable`, which the total multiplies by `factors` and sums over `counts` rows."""
        pending, visited = [(variable, factors, counts)], set[int]()
        while pending:
            variable, factors, counts = pending.pop()
            is_term = variable in self.varying and variable in self.from_data
            if is_term and variable not in visited and variable in self.program.producers:
                visited.add(variable)
                yield from self._visit(variable, factors, counts, pending)

    def _visit(
        self, variable: int, factors: _Factors, counts: _Counts, pending: list[tuple[int, _Factors, _Counts]]
    ) -> Iterator[Term]:
        """Yield `variable` as a term, or append its operands to `pending`."""
        program = self.program
        op = program.producers[variable]
        sizes = _get_summed_sizes(program, op, variable)
        is_density = op.name in ("add", "sub") or op.caller.endswith(("logpdf", "logpmf"))
        is_new_axis = not counts or (op.params.get("axes") == (0,) and bool(sizes) and sizes[0] > counts[0])
        is_row_sum = program.avals[program.outputs[0]].size == 1 and bool(sizes) and is_new_axis
        if is_row_sum:
            counts = (max(sizes), sizes[0], math.prod(sizes))
            if variable not in self.find_row_dependents(counts[0]):
                return
        if counts and _is_divided(factors, counts):
            term = Term(factors, counts[0], counts[0] >= _MIN_MEAN_ROW_COUNT)
            if is_row_sum or (is_density and term.is_suspect and counts[0] >= _MIN_LITERAL_ROW_COUNT):
                yield term
                return
        source = program.producers.get(op.inputs[0]) if op.inputs else None
        is_square = op.name == "square" or (op.name == "integer_pow" and op.params["y"] == 2)
        if op.name in _LINEAR or (is_row_sum and op.name == "reduce_sum"):
            pending.extend((term, factors, counts) for term in op.inputs[op.name == "select_n" :])
        elif op.name == "mul" or (is_row_sum and op.name == "dot_general"):
            pairs = (op.inputs, op.inputs[::-1])
            pending.extend((term, (*factors, self.get_factor(other)), counts) for term, other in pairs)
        elif op.name == "div" and op.inputs[0] in self.varying and op.inputs[0] in self.from_data:
            pending.append((op.inputs[0], (*factors, self.get_reciprocal(op.inputs[1])), counts))
        elif is_square and source and source.name == "sqrt":  # a squared norm
            pending.append((source.inputs[0], factors, counts))
        elif op.name in ("scan", "cond") and (terms := [*self._find_body_terms(op, variable, factors, counts)]):
            yield from terms
        elif counts and not is_row_sum and counts[0] in sizes:  # a mean over another axis of the same length
            yield Term((), counts[0], False)
        elif counts:
            yield Term(factors, counts[0], False)

    def _find_body_terms(self, op: Op, variable: int, factors: _Factors, counts: _Counts) -> Iterator[Term]:
        """Yield the terms of a result of a `scan`, or of each branch of a `cond`."""
        for body in op.bodies:
            operands = dict(zip(reversed(body.inputs), reversed(op.inputs), strict=False))
            varying = {inner for inner, outer in operands.items() if outer in self.varying}
            data = {inner for inner, outer in operands.items() if outer in self.from_data}
            known = {inner: self.get_factor(outer) for inner, outer in operands.items()}
            if op.name == "scan":  # the carry changes, and may come to depend on anything
                constant_count, carry_count = count_loop_operands(op.name, op.params)
                carry = body.inputs[constant_count:][:carry_count]
                varying, data, known = varying | {*carry}, data | {*carry}, known | dict.fromkeys(carry, 1.0)
            search = _TermSearch(body, varying, data, known, self.is_body or op.name == "scan")
            yield from search.find_terms(body.outputs[op.outputs.index(variable)], factors, counts)


def _is_divided(factors: _Factors, counts: _Counts) -> bool:
    pairs = itertools.product(factors, counts)
    has_reciprocal = any(math.isclose(factor * count, 1, rel_tol=RECIPROCAL_TOLERANCE) for factor, count in pairs)
    return has_reciprocal and math.prod(factors) < counts[0] ** -0.5


@lru_cache(maxsize=256)
def find_terms(program: Program, leaf_count: int, uniform_inputs: tuple[tuple[int, float], ...]) -> tuple[Term, ...]:
    """Return the terms of the total. `uniform_inputs` holds the inputs whose elements are all of one known scale."""
    known, size = dict(uniform_inputs), program.avals[program.outputs[0]].size
    data = [v for v in program.inputs[leaf_count:] if v not in known]
    search = _TermSearch(program, program.inputs[:leaf_count], data, known, is_body=False)
    return tuple(search.find_terms(program.outputs[0], (), (size,) if size > 1 else ()))


@lru_cache(maxsize=256)
def find_common_factors(program: Program) -> tuple[int, ...]:
    """Return the indices of the input vectors by which every term of the result is multiplied."""
    common = {v: frozenset([i]) for i, v in enumerate(program.inputs) if len(program.get_shape(v)) == 1}
    for op in program.ops:
        operands = [common.get(v, frozenset()) for v in op.inputs]
        if op.name in ("mul", "dot_general"):
            common[op.outputs[0]] = operands[0] | operands[1]
        elif op.name in ("add", "sub"):
            common[op.outputs[0]] = operands[0] & operands[1]
        elif op.name in ("div", "reduce_sum", *_SCALE_PRESERVING):
            common[op.outputs[0]] = operands[0]
    return tuple(common.get(program.outputs[0], ()))


def _get_summed_sizes(program: Program, op: Op, result: int) -> list[int]:
    """Return the sizes of the axes over which `op` adds to give `result`; a `scan` may accumulate a sum."""
    match op.name:
        case "reduce_sum":
            return [program.get_shape(op.inputs[0])[axis] for axis in op.params["axes"]]
        case "dot_general":
            return [program.get_shape(op.inputs[0])[axis] for axis in op.params["dimension_numbers"][0][0]]
        case "unstack":  # Python's `sum` iterates over the rows
            return [len(op.outputs)]
        case "cumsum":
            return [program.get_shape(op.inputs[0])[op.params["axis"]]]
        case "scan" if program.avals[result].size == 1:
            return [op.params["length"]]
    return []
