"""Maps between the values of a leaf and its free coordinates.

Each constraint is one subclass of `Transform`, listed in `TRANSFORM_TYPES`; no other module tests the kind. Values,
coordinates and constants (bounds and fixed values) are flat along the last axis, and leading axes are members.
`compute_values` is analytic, so that a complex step differentiates it exactly, and each open boundary of a constraint
is the limit of one coordinate at plus or minus infinity.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import jax
import numpy as np

from mlejax.core.linalg import compute_cholesky, get_diagonal
from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array

type Constants = tuple[Array, ...]
type Limits = Array | float  # for each entry, or one for all
type Mask = Array | bool

COMPLEX_STEP = 2.0**-100  # in coordinates; its square is negligible beside any value, so the derivative is exact
SUM_TOLERANCE = 1e-6  # a simplex typed with six decimals sums to 1
SYMMETRY_TOLERANCE = 1e-8  # for a matrix scaled to a unit diagonal; covers the rounding error of a computed start
SLACK_DECIMALS = 12  # a dimensionless eigenvalue that rounds to zero at this many decimals is on the boundary


@dataclass(frozen=True)
class Transform:
    """No constraint, and the base class of the constraints. Instances are hashable and hold no arrays."""

    shape: tuple[int, ...]

    kind: ClassVar[str] = "real"  # the name of the public constructor, and the name in saved files
    requirement: ClassVar[str] = "finite"  # completes "The start for 'beta' must be ..."
    constant_names: ClassVar[tuple[str, ...]] = ()
    is_elementwise: ClassVar[bool] = True  # whether each estimated entry is an increasing function of one coordinate

    @classmethod
    def build(cls, shape: tuple[int, ...], declared_constants: Constants) -> tuple[Self, Constants]:
        """Return the transform and its constants, or raise a ValueError for an unsuitable `shape`."""
        return cls(shape), declared_constants

    def get_declared_constants(self, constants: Constants) -> Constants:
        """Return the constants as the user declared them: the inverse of `build`."""
        return constants

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def coordinate_count(self) -> int:
        return self.size

    def compute_values(self, x: Array, constants: Constants) -> Array:
        """Return the values at the coordinates `x`."""
        return x

    def compute_coordinates(self, values: Array, constants: Constants) -> Array:
        """Return the coordinates of `values`; they are not finite where `values` violates the constraint."""
        return values

    def multiply_jacobian(self, x: Array, constants: Constants, matrix: Array) -> Array:
        """Return J @ `matrix`, where J is the Jacobian of `compute_values` at `x`."""
        return matrix

    def get_bounds(self, constants: Constants) -> tuple[Array, Array] | None:
        """Return the closed bounds that the solver must enforce on the coordinates, if there are any."""
        return None

    def get_fixed_mask(self, constants: Constants) -> Mask:
        """Return which entries are not estimated."""
        return False

    def get_open_range(self, constants: Constants) -> tuple[Limits, Limits]:
        """Return the limits that each entry stays strictly between.

        Intervals and profiles use the log scale where one limit is finite, and the logit scale where both are.
        """
        return -np.inf, np.inf

    def compute_range_distances(self, values: Array, constants: Constants) -> tuple[Array, Array]:
        """Return the distances from `values` to the lower and upper limits of the open range, without cancellation."""
        low, high = self.get_open_range(constants)
        return values - low, high - values

    def compute_slack(self, values: Array, constants: Constants) -> Array:
        """Return a number for each inequality: positive inside it, zero on its boundary and negative outside."""
        return _compute_interval_slack(values, *self.get_open_range(constants))

    def get_tangent_directions(self) -> Array:
        """Return columns that span the changes of the values that the constraint allows, one for each coordinate."""
        return np.eye(self.size)

    def compute_entry_scales(self, values: Array) -> Array:
        """Return divisors that make the entries dimensionless and keep the span of the tangent directions."""
        return np.ones(self.size)

    def get_boundary_masks(self) -> tuple[Mask, Mask]:
        """Return which coordinates reach a boundary of the constraint at -infinity, and which at +infinity."""
        return False, False

    def find_inert_coordinates(self, loadings: Array) -> Array:
        """Return which coordinates have no effect once those with a sign in `loadings` are at that boundary."""
        return get_namespace(loadings).zeros(loadings.shape, bool)

    def map_loadings(self, loadings: Array) -> Array:
        """Return the signed loadings of the entries, from those of the coordinates that move them."""
        return loadings


def _compute_interval_slack(values: Array, low: Limits, high: Limits) -> Array:
    return np.select([(values == low) | (values == high), (low < values) & (values < high)], [0, 1], -1)


class BoundedTransform(Transform):
    """The identity, with bounds that the solver enforces. It holds a coordinate whose bounds are equal."""

    kind, requirement, constant_names = "bounded", "within its bounds", ("low", "high")

    def compute_coordinates(self, values: Array, constants: Constants) -> Array:
        low, high = constants
        return get_namespace(values, *constants).where((low <= values) & (values <= high), values, np.nan)

    def get_bounds(self, constants: Constants) -> tuple[Array, Array]:
        return constants[0], constants[1]

    def get_fixed_mask(self, constants: Constants) -> Array:
        return constants[0] == constants[1]

    def compute_slack(self, values: Array, constants: Constants) -> Array:
        slack = _compute_interval_slack(values, *constants)
        return np.where(self.get_fixed_mask(constants) & (slack == 0), 1, slack)


class PositiveTransform(Transform):
    """The coordinate is the log of the value."""

    kind, requirement = "positive", "positive"

    def compute_values(self, x: Array, constants: Constants) -> Array:
        return get_namespace(x).exp(x)

    def compute_coordinates(self, values: Array, constants: Constants) -> Array:
        return get_namespace(values).log(values)

    def multiply_jacobian(self, x: Array, constants: Constants, matrix: Array) -> Array:
        return self.compute_values(x, constants)[..., None] * matrix

    def get_open_range(self, constants: Constants) -> tuple[float, float]:
        return 0.0, np.inf

    def get_boundary_masks(self) -> tuple[bool, bool]:
        return True, False


@dataclass(frozen=True)
class IntervalTransform(Transform):
    """The logit between two finite bounds, and the log of the distance to one. An infinite bound is stored as 0."""

    has_low: tuple[bool, ...]
    has_high: tuple[bool, ...]

    kind, requirement, constant_names = "interval", "strictly inside its interval", ("low", "high")

    @classmethod
    def build(cls, shape: tuple[int, ...], declared_constants: Constants) -> tuple[Self, Constants]:
        masks, constants = [], []
        for bound in declared_constants:
            is_traced = isinstance(bound, jax.core.Tracer)  # a traced bound is taken to be finite
            is_finite = np.ones(bound.shape, bool) if is_traced else ~np.isinf(np.asarray(bound))
            masks.append(tuple(np.atleast_2d(is_finite).all(0).tolist()))
            constants.append(get_namespace(bound).where(is_finite, bound, 0.0))
        return cls(shape, *masks), tuple(constants)

    def get_declared_constants(self, constants: Constants) -> tuple[Array, Array]:
        (has_low, has_high), where = self.get_boundary_masks(), get_namespace(*constants).where
        return where(has_low, constants[0], -np.inf), where(has_high, constants[1], np.inf)

    def _apply_by_bounds(self, array: Array, functions: dict[tuple[bool, bool], Callable[[Array], Array]]) -> Array:
        """Apply `functions[has_low, has_high]` to each entry. Other entries see 0, so that they cannot overflow."""
        (has_low, has_high), where = self.get_boundary_masks(), get_namespace(array).where
        result = array
        for key in sorted(set(zip(self.has_low, self.has_high, strict=True))):
            mask = (has_low == key[0]) & (has_high == key[1])
            if mask.all():
                return functions[key](array)
            part = functions[key](where(mask, array, 0.0))
            result = get_namespace(part, result).where(mask, part, result)
        return result

    def compute_values(self, x: Array, constants: Constants) -> Array:
        (low, high), exp = constants, get_namespace(x).exp
        functions = {
            (True, True): lambda x: low + (high - low) / (1 + exp(-x)),
            (True, False): lambda x: low + exp(x),
            (False, True): lambda x: high - exp(-x),
            (False, False): lambda x: x,
        }
        return self._apply_by_bounds(x, functions)

    def compute_coordinates(self, values: Array, constants: Constants) -> Array:
        (low, high), log = constants, get_namespace(values, *constants).log
        functions = {
            (True, True): lambda values: log(values - low) - log(high - values),
            (True, False): lambda values: log(values - low),
            (False, True): lambda values: -log(high - values),
            (False, False): lambda values: values,
        }
        return self._apply_by_bounds(values, functions)

    def multiply_jacobian(self, x: Array, constants: Constants, matrix: Array) -> Array:
        (low, high), xp = constants, get_namespace(x)
        derivatives = {
            (True, True): lambda x: (high - low) / (2 + 2 * xp.cosh(x)),
            (True, False): xp.exp,
            (False, True): lambda x: xp.exp(-x),
            (False, False): xp.ones_like,
        }
        return self._apply_by_bounds(x, derivatives)[..., None] * matrix

    def get_open_range(self, constants: Constants) -> tuple[Array, Array]:
        return self.get_declared_constants(constants)

    def get_boundary_masks(self) -> tuple[Array, Array]:
        return np.array(self.has_low, bool), np.array(self.has_high, bool)


@dataclass(frozen=True)
class FixedEntriesTransform(Transform):
    """An elementwise transform whose fixed entries have no coordinate. The last constant holds their values.

    This serves `mle.fixed`, `coefs(fixed=)` and `bounded` with equal bounds. It uses only slices and concatenation,
    through which `X @ beta` is still recognised as a linear predictor.
    """

    base: Transform
    free_ranges: tuple[tuple[int, int], ...]  # the start and stop of each run of estimated entries

    kind = property(lambda self: self.base.kind if self.free_ranges or self.base.kind != "real" else "fixed")
    requirement = property(lambda self: self.base.requirement)
    constant_names = property(lambda self: (*self.base.constant_names, "value"))

    @classmethod
    def build_from_mask(cls, base: Transform, fixed_mask: Array) -> Self:
        """Return `base` with the entries in `fixed_mask` fixed, or raise a ValueError if it couples its entries."""
        if not base.is_elementwise:
            raise ValueError(
                f"the entries of mle.{base.kind} depend on each other, so fixed= cannot hold one of them. Declare "
                "the estimated entries as their own leaf, and insert the fixed values in the likelihood"
            )
        changes = np.flatnonzero(np.diff(fixed_mask, prepend=True, append=True)).tolist()
        return cls(base.shape, base, tuple(zip(changes[::2], changes[1::2], strict=True)))

    def get_declared_constants(self, constants: Constants) -> Constants:
        return *self.base.get_declared_constants(constants[:-1]), constants[-1]

    @cached_property
    def coordinate_count(self) -> int:
        return sum(stop - start for start, stop in self.free_ranges)

    def _select_free(self, entries: Limits) -> Array:
        xp = get_namespace(entries)
        entries = xp.broadcast_to(entries, (*np.shape(entries)[:-1], self.size))
        return xp.concatenate([entries[..., start:stop] for start, stop in self.free_ranges or [(0, 0)]], -1)

    def _insert_fixed(self, free_entries: Array, fixed_entries: Limits) -> Array:
        xp = get_namespace(free_entries, fixed_entries)
        fixed_entries = xp.broadcast_to(fixed_entries, (*free_entries.shape[:-1], self.size))
        parts, entry_offset, free_offset = [], 0, 0
        for start, stop in self.free_ranges:
            parts += [fixed_entries[..., entry_offset:start], free_entries[..., free_offset:][..., : stop - start]]
            entry_offset, free_offset = stop, free_offset + stop - start
        return xp.concatenate([*parts, fixed_entries[..., entry_offset:]], -1) if parts else fixed_entries

    def compute_values(self, x: Array, constants: Constants) -> Array:
        values = self._select_free(self.base.compute_values(self._insert_fixed(x, 0.0), constants[:-1]))
        return self._insert_fixed(values, constants[-1])

    def compute_coordinates(self, values: Array, constants: Constants) -> Array:
        return self._select_free(self.base.compute_coordinates(values, constants[:-1]))

    def multiply_jacobian(self, x: Array, constants: Constants, matrix: Array) -> Array:
        rows = self._insert_fixed(matrix.mT, 0.0).mT
        return self.base.multiply_jacobian(self._insert_fixed(x, 0.0), constants[:-1], rows)

    def get_bounds(self, constants: Constants) -> tuple[Array, Array] | None:
        bounds = self.base.get_bounds(constants[:-1])
        return bounds and (self._select_free(bounds[0]), self._select_free(bounds[1]))

    def get_fixed_mask(self, constants: Constants) -> Array:
        return self._insert_fixed(self._select_free(self.base.get_fixed_mask(constants[:-1])), True)

    def get_open_range(self, constants: Constants) -> tuple[Limits, Limits]:
        return self.base.get_open_range(constants[:-1])

    def compute_slack(self, values: Array, constants: Constants) -> Array:
        slack = self._select_free(self.base.compute_slack(values, constants[:-1]))
        return self._insert_fixed(slack, np.where(values == constants[-1], 1, -1))

    def get_tangent_directions(self) -> Array:
        return self._insert_fixed(np.eye(self.coordinate_count), 0.0).T

    def get_boundary_masks(self) -> tuple[Array, Array]:
        low_mask, high_mask = self.base.get_boundary_masks()
        return self._select_free(low_mask), self._select_free(high_mask)

    def map_loadings(self, loadings: Array) -> Array:
        return self._insert_fixed(loadings, 0.0)


def _split_last_axis(array: Array, row_count: int) -> Array:
    return array.reshape(*array.shape[:-1], row_count, array.shape[-1] // row_count)


def _merge_last_axes(array: Array) -> Array:
    return array.reshape(*array.shape[:-2], array.shape[-2] * array.shape[-1])


def _append_zero(array: Array) -> Array:
    xp = get_namespace(array)
    return xp.concatenate([array, xp.zeros((*array.shape[:-1], 1))], -1)


def _has_earlier_true(mask: Array) -> Array:
    return mask.cumsum(-1) - mask > 0


class _CoupledTransform(Transform):
    """A constraint that couples the entries of a vector or matrix. A leaf may be a stack of these blocks."""

    is_elementwise = False
    block_ndim: ClassVar[int] = 1

    @classmethod
    def build(cls, shape: tuple[int, ...], declared_constants: Constants) -> tuple[Self, Constants]:
        if len(shape) < cls.block_ndim or 0 in shape or len(set(shape[-cls.block_ndim :])) > 1:
            expected = "a vector" if cls.block_ndim == 1 else "a square matrix"
            raise ValueError(f"mle.{cls.kind} takes {expected}, not shape {shape}")
        return cls(shape), declared_constants

    @property
    def block_count(self) -> int:
        return math.prod(self.shape[: -self.block_ndim])

    @property
    def dimension(self) -> int:
        return self.shape[-1] if self.shape else 1

    def _split_blocks(self, array: Array) -> Array:
        return _split_last_axis(array, self.block_count)

    def _repeat_blocks(self, block: Array) -> Array:
        return np.tile(block.ravel(), self.block_count)

    def multiply_jacobian(self, x: Array, constants: Constants, matrix: Array) -> Array:
        # The Jacobian is block diagonal, so one direction moves the same coordinate of every block.
        xp, block_size = get_namespace(x), self.coordinate_count // self.block_count
        directions = np.tile(np.eye(block_size), self.block_count)
        points = xp.broadcast_to(x[..., None, :], (*x.shape[:-1], *directions.shape))
        if xp is np:
            derivatives = self.compute_values(points + 1j * COMPLEX_STEP * directions, constants).imag / COMPLEX_STEP
        else:
            tangents = xp.broadcast_to(directions, points.shape)
            derivatives = jax.jvp(lambda points: self.compute_values(points, constants), (points,), (tangents,))[1]
        jacobians = xp.moveaxis(self._split_blocks(derivatives), -3, -1)
        product = jacobians @ matrix.reshape(*matrix.shape[:-2], self.block_count, block_size, matrix.shape[-1])
        return product.reshape(*product.shape[:-3], self.size, matrix.shape[-1])


class SimplexTransform(_CoupledTransform):
    """Stick-breaking: each coordinate is the log of one entry over the sum of the later entries."""

    kind, requirement = "simplex", "positive and sum to 1"

    @property
    def coordinate_count(self) -> int:
        return self.size - self.block_count

    def compute_values(self, x: Array, constants: Constants) -> Array:
        xp, x = get_namespace(x), _append_zero(self._split_blocks(x))
        has_coordinate = np.arange(self.dimension) < self.dimension - 1
        return _merge_last_axes(xp.exp(x - xp.cumsum(has_coordinate * xp.log(1 + xp.exp(x)), -1)))

    def compute_coordinates(self, values: Array, constants: Constants) -> Array:
        xp, values = get_namespace(values), self._split_blocks(values)
        tail_sums = xp.cumsum(values[..., ::-1], -1)[..., ::-1]
        x = xp.log(values[..., :-1]) - xp.log(tail_sums[..., 1:])
        return _merge_last_axes(xp.where(abs(tail_sums[..., :1] - 1) < SUM_TOLERANCE, x, np.nan))

    def get_fixed_mask(self, constants: Constants) -> bool:
        return self.dimension == 1

    def get_open_range(self, constants: Constants) -> tuple[float, float]:
        return 0.0, 1.0

    def compute_range_distances(self, values: Array, constants: Constants) -> tuple[Array, Array]:
        return values, _merge_last_axes(self._split_blocks(values) @ (1 - np.eye(self.dimension)))

    def compute_slack(self, values: Array, constants: Constants) -> Array:
        values = self._split_blocks(values)
        return _merge_last_axes(np.where(np.abs(values.sum(-1, keepdims=True) - 1) < SUM_TOLERANCE, values, -1))

    def get_tangent_directions(self) -> Array:
        identity = np.eye(self.dimension)
        return np.kron(np.eye(self.block_count), identity[:, :-1] - identity[:, -1:])

    def get_boundary_masks(self) -> tuple[bool, bool]:
        return True, True

    def find_inert_coordinates(self, loadings: Array) -> Array:
        return _merge_last_axes(_has_earlier_true(self._split_blocks(loadings) > 0))

    def map_loadings(self, loadings: Array) -> Array:
        # A coordinate at -infinity takes its own entry to 0, and one at +infinity takes all later entries to 0.
        xp, loadings = get_namespace(loadings), _append_zero(self._split_blocks(loadings))
        earlier_maximum = xp.roll(xp.maximum.accumulate(xp.maximum(loadings, 0), axis=-1), 1, -1)
        return _merge_last_axes(xp.minimum(loadings, -earlier_maximum * (np.arange(self.dimension) > 0)))


class OrderedTransform(_CoupledTransform):
    """The coordinates are the first value, then the log of each difference."""

    kind, requirement = "ordered", "strictly increasing"

    def compute_values(self, x: Array, constants: Constants) -> Array:
        xp, x = get_namespace(x), self._split_blocks(x)
        return _merge_last_axes(xp.cumsum(xp.concatenate([x[..., :1], xp.exp(x[..., 1:])], -1), -1))

    def compute_coordinates(self, values: Array, constants: Constants) -> Array:
        xp, values = get_namespace(values), self._split_blocks(values)
        return _merge_last_axes(xp.concatenate([values[..., :1], xp.log(xp.diff(values))], -1))

    def compute_slack(self, values: Array, constants: Constants) -> Array:
        return _merge_last_axes(np.diff(self._split_blocks(values)))

    def get_boundary_masks(self) -> tuple[Array, bool]:
        return self._repeat_blocks(np.arange(self.dimension) > 0), False

    def map_loadings(self, loadings: Array) -> Array:
        # A difference that tends to 0 also involves the preceding entry.
        xp = get_namespace(loadings)
        preceding = xp.roll(xp.where(self.get_boundary_masks()[0] & (loadings < 0), -loadings, 0), -1, -1)
        return xp.where(loadings != 0, loadings, preceding)


class StationaryTransform(_CoupledTransform):
    """The coordinates are the logits of the partial autocorrelations on (-1, 1), by the Durbin-Levinson recursion."""

    kind, requirement = "stationary", "the coefficients of a stationary autoregression"

    @classmethod
    def build(cls, shape: tuple[int, ...], declared_constants: Constants) -> tuple[Self, Constants]:
        return super().build(shape, declared_constants) if shape else (cls(shape), ())  # a scalar is of order 1

    def compute_values(self, x: Array, constants: Constants) -> Array:
        xp = get_namespace(x)
        partials = xp.tanh(self._split_blocks(x) / 2)
        values = partials[..., :1]
        for lag in range(1, self.dimension):
            partial = partials[..., lag : lag + 1]
            values = xp.concatenate([values - partial * values[..., ::-1], partial], -1)
        return _merge_last_axes(values)

    def compute_coordinates(self, values: Array, constants: Constants) -> Array:
        xp, values, partials = get_namespace(values), self._split_blocks(values), []
        for _ in range(self.dimension):
            values, partial = values[..., :-1], values[..., -1:]
            values = (values + partial * values[..., ::-1]) / (1 - partial**2)
            partials.append(partial)
        return _merge_last_axes(2 * xp.arctanh(xp.concatenate(partials[::-1], -1)))

    def get_open_range(self, constants: Constants) -> tuple[Array, Array]:
        # Only the last coefficient is a partial autocorrelation. The range of any other depends on the rest.
        limit = self._repeat_blocks(np.where(np.arange(self.dimension) == self.dimension - 1, 1.0, np.inf))
        return -limit, limit

    def compute_slack(self, values: Array, constants: Constants) -> Array:
        # One inequality for each real inverse root, and one for each conjugate pair.
        companions = np.eye(self.dimension, k=-1) + np.eye(self.dimension, 1) * self._split_blocks(values)[..., None, :]
        roots = np.linalg.eigvals(companions)
        return _merge_last_axes(np.where(roots.imag < 0, 1, (1 - abs(roots)).round(SLACK_DECIMALS)))

    def get_boundary_masks(self) -> tuple[bool, bool]:
        return True, True

    def find_inert_coordinates(self, loadings: Array) -> Array:
        # The first coefficient is proportional to 1 minus the second partial autocorrelation.
        is_first = self._repeat_blocks(np.arange(self.dimension) == 0) & (self.dimension > 1)
        return is_first & (get_namespace(loadings).roll(loadings, -1, -1) > 0)

    def map_loadings(self, loadings: Array) -> Array:
        # Every coefficient enters each partial autocorrelation but the last, so a loading involves the whole block.
        xp, loadings = get_namespace(loadings), self._split_blocks(loadings)
        largest = xp.take_along_axis(loadings, xp.abs(loadings).argmax(-1, keepdims=True), -1)
        return _merge_last_axes(xp.where(loadings != 0, loadings, largest))


class _MatrixTransform(_CoupledTransform):
    """A positive definite matrix, with a coordinate for each entry of a lower triangle, taken by rows."""

    block_ndim = 2
    diagonal_offset: ClassVar[int] = 0  # -1 where the diagonal has no coordinates

    @property
    def coordinate_count(self) -> int:
        return self.block_count * math.comb(self.dimension + 1 + self.diagonal_offset, 2)

    @property
    def _triangle_indices(self) -> tuple[Array, Array]:
        return np.tril_indices(self.dimension, self.diagonal_offset)

    @property
    def _diagonal_mask(self) -> Array:
        return np.eye(self.dimension, dtype=bool)

    def _split_matrices(self, values: Array) -> Array:
        return _split_last_axis(self._split_blocks(values), self.dimension)

    def _merge_matrices(self, matrices: Array) -> Array:
        return _merge_last_axes(_merge_last_axes(matrices))

    def _fill_triangles(self, x: Array) -> Array:
        xp, x, parts = get_namespace(x), self._split_blocks(x), []
        lengths = [row + 1 + self.diagonal_offset for row in range(self.dimension)]
        for length, stop in zip(lengths, itertools.accumulate(lengths), strict=True):
            parts += [x[..., stop - length : stop], xp.zeros((*x.shape[:-1], self.dimension - length))]
        return _split_last_axis(xp.concatenate(parts, -1), self.dimension)

    def _select_triangles(self, matrices: Array) -> Array:
        return _merge_last_axes(matrices[(..., *self._triangle_indices)])

    def _compute_scales(self, matrices: Array) -> Array:
        deviations = get_namespace(matrices).sqrt(abs(get_diagonal(matrices)))
        return deviations[..., :, None] * deviations[..., None, :]

    def _compute_factors(self, values: Array) -> Array:
        """Return the lower Cholesky factors; all NaN for a matrix that is not symmetric and positive definite."""
        xp, matrices = get_namespace(values), self._split_matrices(values)
        is_symmetric = xp.abs(matrices - matrices.mT) <= SYMMETRY_TOLERANCE * self._compute_scales(matrices)
        return xp.where(is_symmetric, compute_cholesky(matrices), np.nan)

    def compute_slack(self, values: Array, constants: Constants) -> Array:
        matrices = self._split_matrices(values)
        scales = self._compute_scales(matrices + self._diagonal_mask * (matrices == 0))
        is_symmetric = (np.abs(matrices - matrices.mT) <= SYMMETRY_TOLERANCE * scales).all(-1)
        return _merge_last_axes(np.where(is_symmetric, np.linalg.eigvalsh(matrices / scales).round(SLACK_DECIMALS), -1))

    def get_tangent_directions(self) -> Array:
        triangles = self._fill_triangles(np.eye(self.coordinate_count))
        return self._merge_matrices(triangles + triangles.mT).T

    def map_loadings(self, loadings: Array) -> Array:
        triangles = self._fill_triangles(loadings)
        return self._merge_matrices(get_namespace(loadings).where(triangles != 0, triangles, triangles.mT))


class CovarianceTransform(_MatrixTransform):
    """The coordinates are the lower Cholesky factor, with the log of its diagonal."""

    kind, requirement = "covariance", "symmetric and positive definite"

    def compute_values(self, x: Array, constants: Constants) -> Array:
        xp, triangles = get_namespace(x), self._fill_triangles(x)
        factors = xp.where(self._diagonal_mask, xp.exp(self._diagonal_mask * triangles), triangles)
        return self._merge_matrices(factors @ factors.mT)

    def compute_coordinates(self, values: Array, constants: Constants) -> Array:
        xp, factors = get_namespace(values), self._compute_factors(values)
        return self._select_triangles(xp.where(self._diagonal_mask, xp.log(factors), factors))

    def get_open_range(self, constants: Constants) -> tuple[Array, float]:
        return self._repeat_blocks(np.where(self._diagonal_mask, 0.0, -np.inf)), np.inf

    def compute_entry_scales(self, values: Array) -> Array:
        return self._merge_matrices(self._compute_scales(self._split_matrices(values)))

    def get_boundary_masks(self) -> tuple[Array, bool]:
        return self._repeat_blocks(self._diagonal_mask[self._triangle_indices]), False

    def map_loadings(self, loadings: Array) -> Array:
        # A pivot that tends to 0 involves its whole row and column.
        xp, entry_loadings = get_namespace(loadings), super().map_loadings(loadings)
        pivots = xp.minimum(get_diagonal(self._fill_triangles(loadings)), 0)
        pivot_loadings = self._merge_matrices(xp.minimum(pivots[..., :, None], pivots[..., None, :]))
        return xp.where(entry_loadings != 0, entry_loadings, pivot_loadings)


class CorrelationTransform(_MatrixTransform):
    """Coordinate (i, j) is the logit on (-1, 1) of the partial correlation of i and j, given the variables before j."""

    kind, requirement = "correlation", "symmetric and positive definite, with a unit diagonal"
    diagonal_offset = -1

    def compute_values(self, x: Array, constants: Constants) -> Array:
        xp, angles = get_namespace(x), self._fill_triangles(x / 2)
        # The norm of row i of the Cholesky factor from column j on is the product of sech(angle) before column j.
        log_cosh = xp.log(xp.cosh(angles))
        factors = (xp.tanh(angles) + self._diagonal_mask) * xp.exp(log_cosh - xp.cumsum(log_cosh, -1))
        return self._merge_matrices(xp.where(self._diagonal_mask, 1.0, factors @ factors.mT))

    def compute_coordinates(self, values: Array, constants: Constants) -> Array:
        xp, factors = get_namespace(values), self._compute_factors(values)
        norms = xp.sqrt(xp.cumsum(factors[..., ::-1] ** 2, -1)[..., ::-1])
        is_unit = (abs(norms[..., :1] - 1) <= SYMMETRY_TOLERANCE).all(-2, keepdims=True)
        return 2 * xp.arctanh(self._select_triangles(xp.where(is_unit, factors / norms, np.nan)))

    def get_fixed_mask(self, constants: Constants) -> Array:
        return self._repeat_blocks(self._diagonal_mask)

    def get_open_range(self, constants: Constants) -> tuple[float, float]:
        return -1.0, 1.0

    def compute_slack(self, values: Array, constants: Constants) -> Array:
        is_unit = np.abs(get_diagonal(self._split_matrices(values)) - 1) <= SYMMETRY_TOLERANCE
        return np.where(_merge_last_axes(is_unit), super().compute_slack(values, constants), -1)

    def get_boundary_masks(self) -> tuple[bool, bool]:
        return True, True

    def find_inert_coordinates(self, loadings: Array) -> Array:
        return self._select_triangles(_has_earlier_true(self._fill_triangles(loadings) != 0))


TRANSFORM_TYPES: dict[str, type[Transform]] = {
    transform.kind: transform
    for transform in (
        Transform,
        BoundedTransform,
        PositiveTransform,
        IntervalTransform,
        SimplexTransform,
        OrderedTransform,
        StationaryTransform,
        CovarianceTransform,
        CorrelationTransform,
    )
}
