"""A sum of terms in parameters and effects, with its gradient and its sparse Hessian in the effects.

The effects are coloured so that no term reads two of one colour. The derivatives of each term along the few colours
are then its derivatives in its own effects. A dense effect has no colour; it costs one Hessian-vector product.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.sparse import csr_array, diags_array, tril, vstack

from mlejax.core.backend import get_memory_limit
from mlejax.core.errors import InputError
from mlejax.core.types import Array, HostArray
from mlejax.tracing.constant_elements import guard_constants
from mlejax.tracing.hoisting import hoist_constants
from mlejax.tracing.program import Op, Program
from mlejax.tracing.sparsity import MAX_EFFECTS_PER_ELEMENT, MAX_SHARED_EFFECTS, find_dependencies
from mlejax.tracing.unselected_elements import guard_unselected

BATCH_ELEMENT_COUNT = 2**23  # directions are differentiated in batches whose arrays have about this many elements
MAX_UNROLLED_COLOURS = 3  # each pair of leaves that is differentiated separately lengthens the compilation
BYTES_PER_DENSE_ENTRY = 256  # for an entry of the Hessian, its indices, its factor and their derivatives
_SELECTIONS = frozenset({"gather", "reshape", "slice", "squeeze"})


def take_at(array: jax.Array, indices: Array) -> jax.Array:
    """Return `array[indices]`, for indices that are known to be in range."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(array: jax.Array, indices: Array, values: jax.Array) -> jax.Array:
    """Return `array` with `values` added at `indices`, which are known to be in range."""
    return array.at[indices].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


class SymmetricEntries(NamedTuple):
    """The values of a sparse symmetric matrix, in the order of a `SparsityPattern`."""

    diagonal: Array
    off_diagonal: Array


class SparsityPattern(NamedTuple):
    """Where each off-diagonal value lies, on either side of the diagonal.

    Values at one position add up. A value whose row or column is the size of the matrix is ignored.
    """

    rows: Array
    columns: Array


class Leaves(NamedTuple):
    """How the free coordinates of the leaves are divided between the parameters and the effects."""

    sizes: tuple[int, ...]
    is_effect: tuple[bool, ...]

    @property
    def effect_sizes(self) -> list[int]:
        return [*itertools.compress(self.sizes, self.is_effect)]

    def split(self, x: Array, effects: Array) -> list[Array]:
        """Return the coordinates of each leaf."""
        offsets, pieces = [0, 0], []
        for size, is_effect in zip(self.sizes, self.is_effect, strict=True):
            pieces.append((x, effects)[is_effect][offsets[is_effect] : offsets[is_effect] + size])
            offsets[is_effect] += size
        return pieces


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Terms:
    """The elements of a program's results, concatenated, and the effects that each reads."""

    program: Program = field(metadata={"static": True})
    colour_pairs: tuple[tuple[int, int], ...] = field(metadata={"static": True})  # those that some term reads together
    arrays: Sequence[Array]  # the program's inputs after the leaves
    weights: Array | None
    colours: Array  # (effect_count,); -1 for an effect that is dense or is not read
    effect_indices: Array  # (colour_count, term_count); effect_count where a term reads no effect of the colour
    colour_leaves: tuple[int, ...] = field(default=(), metadata={"static": True})  # if each colour is a whole leaf
    is_guarded: bool = field(default=False, metadata={"static": True})  # whether to avoid 0 · inf in derivatives

    def evaluate(self, pieces: Sequence[Array], shifts: Mapping[int, Array] | None = None) -> jax.Array:
        """Return the unweighted terms, with 0 for those of weight 0. `shifts` adds a scalar to some leaves."""
        program, inputs = self.program, [*pieces, *self.arrays]
        apply = guard_constants(program, len(pieces), self.is_guarded)
        if self.is_guarded:
            row_mask = None if self.weights is None else self.weights > 0
            apply = guard_unselected(
                program, len(pieces), inputs, apply, row_mask if len(program.outputs) == 1 else None
            )
        pending = {program.inputs[leaf]: shift for leaf, shift in (shifts or {}).items()}

        def add_shift(variable: int, value: Array) -> Array:
            return value + pending[variable] if variable in pending else value

        def apply_shifted(op: Op, *operands: Array) -> list[Array]:
            """Add a shift after the operations that select elements, so that its tangent needs no gather."""
            if op.name in _SELECTIONS and op.inputs[0] in pending and op.params.get("fill_value") is None:
                pending[op.outputs[0]] = pending[op.inputs[0]]
                return apply(op, *operands)
            return apply(op, *map(add_shift, op.inputs, operands))

        values = jnp.concatenate([*map(add_shift, program.outputs, program.run(inputs, apply_shifted))])
        return values if self.weights is None else jnp.where(self.weights > 0, values, 0)

    def apply_weights(self, values: jax.Array) -> jax.Array:
        return values if self.weights is None else values * self.weights


class JointPoint(NamedTuple):
    """The terms at one point, with the gradient and the negative Hessian of their weighted sum in the effects."""

    terms: list[jax.Array]
    gradient: jax.Array
    information: SymmetricEntries


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class JointFunction:
    """The weighted sum of some `Terms`, as a function of the parameters `x` and of the effects."""

    leaves: Leaves = field(metadata={"static": True})
    parts: tuple[Terms, ...]
    dense_effects: Array

    @cached_property
    def element_count(self) -> int:
        """About the size of the largest array in `differentiate`."""
        return max(
            part.program.avals[variable].size * (len(part.colour_leaves) or len(part.effect_indices) ** 2 or 1)
            for part in self.parts
            for variable in part.program.find_dependents(part.program.inputs[: len(self.leaves.sizes)])
        )

    def evaluate_terms(self, x: Array, effects: Array) -> list[jax.Array]:
        return [part.evaluate(self.leaves.split(x, effects)) for part in self.parts]

    def sum_terms(self, terms: Sequence[jax.Array]) -> jax.Array:
        return reduce(add, (part.apply_weights(values).sum() for part, values in zip(self.parts, terms, strict=True)))

    def add_guards(self) -> JointFunction:
        """Return the function with slower derivatives that take no NaN from constant or unselected elements."""
        return replace(self, parts=tuple(replace(part, is_guarded=True) for part in self.parts))

    def differentiate(self, x: Array, effects: Array) -> JointPoint:
        """Return the terms and the derivatives in the effects; `build_pattern` gives the Hessian's pattern."""
        gradient = diagonal = jnp.zeros(len(effects) + 1)  # the last element takes the terms that lack a colour
        off_diagonal, terms = [jnp.zeros(0)], []
        for part in self.parts:
            differentiate = self._differentiate_leaves if part.colour_leaves else self._differentiate_colours
            values, slopes, curvatures = differentiate(part, x, effects)
            terms.append(values)
            for colour, indices in enumerate(part.effect_indices):
                gradient = add_at(gradient, indices, part.apply_weights(slopes[colour]))
                diagonal = add_at(diagonal, indices, part.apply_weights(curvatures[colour, colour]))
            off_diagonal += [-part.apply_weights(curvatures[pair]) for pair in part.colour_pairs]
        if len(dense := self.dense_effects):
            slopes, rows = self._differentiate_dense(x, effects)
            gradient = gradient.at[dense].set(slopes[dense])
            diagonal = diagonal.at[dense].set(rows[jnp.arange(len(dense)), dense])
            off_diagonal.append(-rows.ravel())
        return JointPoint(terms, gradient[:-1], SymmetricEntries(-diagonal[:-1], jnp.concatenate(off_diagonal)))

    def _differentiate_leaves(self, part: Terms, x: Array, effects: Array) -> tuple[jax.Array, dict, dict]:
        """Return the result of `_differentiate_colours` by shifting whole leaves.

        The tangents are then constants, and XLA finds the derivatives that are equal, as they are for u[i] + v[j].
        """
        pieces, zeros = self.leaves.split(x, effects), dict.fromkeys(part.colour_leaves, 0.0)

        def differentiate(function: Callable[[dict], jax.Array | tuple], colour: int, shifts: dict) -> tuple:
            leaf = part.colour_leaves[colour]
            return jax.jvp(lambda shift: function(shifts | {leaf: shift}), [shifts[leaf]], [1.0])

        slopes, curvatures = {}, {}
        for first, second in (*part.colour_pairs, *enumerate(range(len(zeros)))):
            compute_slope = partial(differentiate, partial(part.evaluate, pieces), first)
            (values, slopes[first]), (_, curvatures[first, second]) = differentiate(compute_slope, second, zeros)
        return values, slopes, curvatures

    def _differentiate_colours(self, part: Terms, x: Array, effects: Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the terms, with their first and second derivatives along the colours on the leading axes."""
        seeds = (part.colours == jnp.arange(len(part.effect_indices))[:, None]).astype(float)

        def evaluate(effects: jax.Array) -> jax.Array:
            return part.evaluate(self.leaves.split(x, effects))

        def differentiate(effects: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.vmap(lambda seed: jax.jvp(evaluate, [effects], [seed]), out_axes=(None, 0))(seeds)

        along_each = jax.vmap(lambda seed: jax.jvp(differentiate, [effects], [seed]), out_axes=(None, 0))
        (values, slopes), (_, curvatures) = along_each(seeds)
        return values, slopes, curvatures

    def _differentiate_dense(self, x: Array, effects: Array) -> tuple[jax.Array, jax.Array]:
        """Return the gradient, and the row of the Hessian of each dense effect."""
        compute_gradient = jax.grad(lambda effects: self.sum_terms(self.evaluate_terms(x, effects)))

        def compute_row(effect: jax.Array) -> jax.Array:
            return jax.jvp(compute_gradient, [effects], [1.0 * (jnp.arange(len(effects)) == effect)])[1]

        # A matrix that all rows share, such as a covariance, is not multiplied by the batch size.
        batch_size = max(1, BATCH_ELEMENT_COUNT // max(len(effects), *(p.effect_indices.shape[1] for p in self.parts)))
        if batch_size >= len(self.dense_effects):
            return compute_gradient(effects), jax.vmap(compute_row)(self.dense_effects)
        rows = lax.map(jax.checkpoint(compute_row), self.dense_effects, batch_size=batch_size)
        return compute_gradient(effects), rows

    def build_pattern(self) -> SparsityPattern:
        """Return the positions of the off-diagonal values of `differentiate`."""
        size, dense = sum(self.leaves.effect_sizes), np.asarray(self.dense_effects)
        pairs = [np.zeros((2, 0), np.int32)]
        pairs += [np.asarray(part.effect_indices)[[*pair]] for part in self.parts for pair in part.colour_pairs]
        rows, columns = np.broadcast_arrays(dense[:, None], np.arange(size, dtype=np.int32))
        is_repeated = np.isin(np.arange(size), dense) & (columns >= rows)
        pairs.append(np.stack([rows, np.where(is_repeated, size, columns)]).reshape(2, -1))
        return SparsityPattern(*np.concatenate(pairs, 1, dtype=np.int32))


def build_joint_function(
    leaves: Leaves, parts: Sequence[tuple[Program, Sequence[Array], Array | None]]
) -> JointFunction:
    """Find the sparsity of a sum of programs, each given with its arrays and the weights of its terms.

    Raises:
        InputError: The Hessian has too many dense rows for the memory.
    """
    size = sum(leaves.effect_sizes)
    is_dense = np.zeros(size, bool)
    parts = [(*hoist_constants(program, len(leaves.sizes), arrays), weights) for program, arrays, weights in parts]
    dependencies = [_find_term_dependencies(leaves, *part, is_dense) for part in parts]
    while True:
        dense_count = is_dense.sum()
        _check_dense_count(dense_count, size)
        if dense_count:
            dependencies = [matrix @ diags_array(~is_dense, dtype=bool, format="csr") for matrix in dependencies]
        colourings = [_assign_colours(matrix, leaves.effect_sizes) for matrix in dependencies]
        for colours, _ in colourings:
            is_dense |= _find_cheaper_as_dense(colours)
        if is_dense.sum() == dense_count:
            break
    terms = []
    for (program, arrays, weights), (colours, indices) in zip(parts, colourings, strict=True):
        is_read = indices < size
        pairs = tuple(pair for pair in itertools.combinations(range(len(indices)), 2) if is_read[[*pair]].all(0).any())
        colour_leaves = _find_colour_leaves(leaves, colours, is_dense)
        terms.append(Terms(program, pairs, arrays, weights, colours, indices, colour_leaves))
    return JointFunction(leaves, tuple(terms), np.flatnonzero(is_dense).astype(np.int32))


def _find_term_dependencies(
    leaves: Leaves, program: Program, arrays: Sequence[Array], weights: Array | None, is_dense: HostArray
) -> csr_array:
    """Return which effects each term of positive weight reads."""
    size = len(is_dense)
    identity = diags_array(np.ones(size, bool), dtype=bool, format="csr")
    pieces = leaves.split(np.zeros(sum(leaves.sizes) - size), identity)
    inputs = [piece if is_effect else None for piece, is_effect in zip(pieces, leaves.is_effect, strict=True)]
    results = find_dependencies(program, inputs + [None] * len(arrays), [*[None] * len(inputs), *arrays], is_dense)
    results = [
        csr_array((program.get_shape(variable)[0], size), dtype=bool) if result is None else result
        for variable, result in zip(program.outputs, results, strict=True)
    ]
    matrix = vstack(results, format="csr")
    return matrix if weights is None else diags_array(np.asarray(weights > 0), dtype=bool, format="csr") @ matrix


def _check_dense_count(dense_count: int, size: int) -> None:
    if dense_count * size > (limit := get_memory_limit() // BYTES_PER_DENSE_ENTRY):
        raise InputError(
            f"{dense_count:,} of the {size:,} effects interact with all the others, so their Hessian has "
            f"{dense_count * size:,} entries, and the limit for this memory is {limit:,}. An effect is dense if it "
            "enters a mean, a cumulative sum, a long matrix product or a loop's carry. Write the model so that each "
            "term reads a few effects: for example, give a series the density of each state given the previous one."
        )


def _assign_colours(dependencies: csr_array, leaf_sizes: Sequence[int]) -> tuple[HostArray, HostArray]:
    """Return `Terms.colours` and `Terms.effect_indices`: one colour for each leaf if that suffices."""
    term_count, size = dependencies.shape
    is_read = np.zeros(size, bool)
    is_read[dependencies.indices] = True
    terms = np.repeat(np.arange(term_count, dtype=np.int32), np.diff(dependencies.indptr))

    def build_indices(labels: HostArray) -> tuple[HostArray, HostArray]:
        distinct = np.unique(labels[is_read])
        colours = np.where(is_read, np.searchsorted(distinct, labels), -1).astype(np.int32)
        indices = np.full((min(len(distinct), MAX_EFFECTS_PER_ELEMENT), term_count), size, np.int32)
        if len(distinct) <= MAX_EFFECTS_PER_ELEMENT:
            indices[colours[dependencies.indices], terms] = dependencies.indices
        return colours, indices

    colours, indices = build_indices(np.repeat(np.arange(len(leaf_sizes)), leaf_sizes))
    if np.count_nonzero(indices < size) == dependencies.nnz:
        return colours, indices
    return build_indices(_assign_colours_greedily(tril(dependencies.T @ dependencies, -1, format="csr")))


def _assign_colours_greedily(earlier_neighbours: csr_array) -> HostArray:
    """Give each vertex of a graph in turn the first colour that none of its earlier neighbours has."""
    neighbours, colours = earlier_neighbours.indices.tolist(), list[int]()
    for first, stop in itertools.pairwise(earlier_neighbours.indptr.tolist()):
        used = {colours[neighbour] for neighbour in neighbours[first:stop]}
        colours.append(next(colour for colour in itertools.count() if colour not in used))
    return np.array(colours)


def _find_colour_leaves(leaves: Leaves, colours: HostArray, is_dense: HostArray) -> tuple[int, ...]:
    """Return the leaf of each colour if a few leaves have one colour each and no dense effect, and otherwise ()."""
    leaf_indices = np.repeat(np.flatnonzero(leaves.is_effect), leaves.effect_sizes)
    keys = np.unique((colours * len(leaves.sizes) + leaf_indices)[colours >= 0])
    colour_leaves = keys % len(leaves.sizes)
    is_one_to_one = len(keys) == colours.max() + 1 == len(set(colour_leaves))
    is_valid = (
        is_one_to_one and len(keys) <= MAX_UNROLLED_COLOURS and not np.isin(leaf_indices[is_dense], colour_leaves).any()
    )
    return tuple(colour_leaves.tolist()) if is_valid else ()


def _find_cheaper_as_dense(colours: HostArray) -> HostArray:
    """Return which effects cost less with a Hessian-vector product each than with a pass for each pair of colours."""
    counts = np.bincount(colours[colours >= 0])
    if len(counts) > MAX_EFFECTS_PER_ELEMENT:
        return colours >= 0
    if np.count_nonzero(counts == 1) <= MAX_SHARED_EFFECTS:
        return np.zeros(len(colours), bool)
    return (colours >= 0) & (counts[colours] == 1)
