"""How the user's named, constrained parameters lie in one flat vector of free coordinates."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array, HostArray, MemberIndex, Params
from mlejax.inputs.effects import EffectLeaf
from mlejax.inputs.pytree import Location, Path, build_tree, find_leaves, format_path
from mlejax.inputs.transforms import Constants, FixedEntriesTransform, Transform

SUGGESTION_COUNT = 8  # names that the error for an unknown name lists


class LeafSpec(NamedTuple):
    """One leaf, without its numbers. Equal specs give the likelihood the same pytree."""

    location: Location
    transform: Transform
    labels: tuple[str, ...] | None

    @property
    def path(self) -> Path:
        return self.location.path

    @property
    def name(self) -> str:
        return format_path(self.path)

    def iterate_entry_names(self) -> Iterator[str]:
        name, shape = self.name, self.transform.shape
        if not shape or 0 in shape:
            return itertools.repeat(name, self.transform.size)
        return (f"{name}[{label}]" for label in self.labels or (",".join(map(str, i)) for i in np.ndindex(shape)))


def make_unknown_name_error(name: object, names: Sequence[str]) -> InputError:
    """Return the error for a `name` that is not among `names`."""
    closest = ", ".join(difflib.get_close_matches(str(name), names, n=SUGGESTION_COUNT, cutoff=0))
    return InputError(f"There is no parameter {name!r}. The closest names are {closest}.")


def _make_slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*offsets) for offsets in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _join_leaves(parts: Sequence[ArrayLike], slices: Sequence[slice]) -> Array:
    """Concatenate a part for each leaf, broadcast to the length of its slice and to a common member axis."""
    xp, member_shape = get_namespace(*parts), np.broadcast_shapes(*(np.shape(part)[:-1] for part in parts))
    shapes = [(*member_shape, span.stop - span.start) for span in slices]
    return xp.concatenate([xp.broadcast_to(part, shape) for part, shape in zip(parts, shapes, strict=True)], -1)


@dataclass(frozen=True, eq=False)
class ParameterLayout:
    """The leaves in the order written. `x` holds the p coordinates, and `values` the k entries on the user's scale.

    Every array may have a leading member axis, the constants (bounds and fixed values) included. Methods that take
    and return `Array` work on NumPy arrays and under `jax.jit`.
    """

    leaves: tuple[LeafSpec, ...]
    constants: tuple[Constants, ...]
    effect_leaves: dict[int, EffectLeaf] = field(default_factory=dict)  # the random and absorbed leaves, by index

    @cached_property
    def coordinate_slices(self) -> list[slice]:
        return _make_slices([leaf.transform.coordinate_count for leaf in self.leaves])

    @cached_property
    def entry_slices(self) -> list[slice]:
        return _make_slices([leaf.transform.size for leaf in self.leaves])

    @property
    def size(self) -> int:
        """The number of coordinates, p."""
        return self.coordinate_slices[-1].stop

    @property
    def free_count(self) -> int | Array:
        """The number of estimated parameters: p, less the coordinates that equal bounds hold, for each member."""
        bounds = self.get_bounds()
        return self.size if bounds is None else self.size - (bounds[0] == bounds[1]).sum(-1)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for leaf in self.leaves for name in leaf.iterate_entry_names())

    @cached_property
    def name_indices(self) -> dict[str, tuple[int, int | None]]:
        """For each reported name, the index of its leaf and its index in that leaf, or None for a whole leaf."""
        entries = {
            name: (i, j) for i, leaf in enumerate(self.leaves) for j, name in enumerate(leaf.iterate_entry_names())
        }
        return entries | {leaf.name: (i, None) for i, leaf in enumerate(self.leaves)}

    def find_name(self, name: object) -> tuple[int, int | None]:
        """Return `name_indices[name]`, or raise an InputError that lists the closest names."""
        if not isinstance(name, str) or name not in self.name_indices:
            raise make_unknown_name_error(name, self.names)
        return self.name_indices[name]

    def get_entry_indices(self, name: object) -> range:
        """Return the indices in `names` of one entry, or of all the entries of a leaf."""
        leaf_index, entry_index = self.find_name(name)
        indices = range(len(self.names))[self.entry_slices[leaf_index]]
        return indices if entry_index is None else indices[entry_index : entry_index + 1]

    @property
    def has_custom_nodes(self) -> bool:
        """Whether the likelihood may reach code or values through `params` that the leaf specs do not determine."""
        return any(
            container and not container.is_plain for leaf in self.leaves for container in leaf.location.containers
        )

    def _iterate_leaves(self, slices: list[slice]) -> Iterator[tuple[Transform, Constants, slice]]:
        return zip((leaf.transform for leaf in self.leaves), self.constants, slices, strict=True)

    def select_members(self, members: MemberIndex) -> ParameterLayout:
        """Return the layout of some members of a batch."""
        constants = tuple(tuple(c[members] if c.ndim > 1 else c for c in group) for group in self.constants)
        return replace(self, constants=constants)

    def remove_effects(self) -> ParameterLayout:
        """Return the layout without the random and absorbed leaves."""
        indices = [index for index in range(len(self.leaves)) if index not in self.effect_leaves]
        return ParameterLayout(tuple(self.leaves[i] for i in indices), tuple(self.constants[i] for i in indices))

    def remove_constraints(self, keep_fixed: bool = True) -> ParameterLayout:
        """Return the layout whose coordinates are the entries themselves: those in `estimated_mask`, or all."""
        if not keep_fixed or self.estimated_mask.all():
            leaves = tuple(leaf._replace(transform=Transform(leaf.transform.shape)) for leaf in self.leaves)
            return ParameterLayout(leaves, ((),) * len(leaves))
        values = np.nan_to_num(self.compute_fixed_values(), posinf=np.inf, neginf=-np.inf)
        specs, constants = [], []
        for leaf, span in zip(self.leaves, self.entry_slices, strict=True):
            transform, fixed_mask = Transform(leaf.transform.shape), ~self.estimated_mask[span]
            if fixed_mask.any():
                transform = FixedEntriesTransform.build_from_mask(transform, fixed_mask)
            specs.append(leaf._replace(transform=transform))
            constants.append((values[..., span],) if fixed_mask.any() else ())
        return ParameterLayout(tuple(specs), tuple(constants))

    def compute_values(self, x: Array) -> Array:
        """Return the flat entries at the coordinates `x`."""
        parts = [t.compute_values(x[..., span], c) for t, c, span in self._iterate_leaves(self.coordinate_slices)]
        return get_namespace(*parts).concatenate(parts, -1)

    def compute_coordinates(self, values: Array) -> Array:
        """Return the inverse of `compute_values`, which is not finite where `values` violates a constraint."""
        with np.errstate(all="ignore"):
            parts = [
                t.compute_coordinates(values[..., span], c) for t, c, span in self._iterate_leaves(self.entry_slices)
            ]
        return get_namespace(*parts).concatenate(parts, -1)

    def compute_checked_coordinates(self, values: HostArray) -> HostArray:
        """Return the coordinates of one start, or raise an InputError that names the leaf that is invalid."""
        x = np.asarray(self.compute_coordinates(values))
        if not np.isfinite(x).all() or np.isnan(values).any():
            for leaf, coordinates, entries in zip(self.leaves, self.coordinate_slices, self.entry_slices, strict=True):
                if not np.isfinite(x[coordinates]).all() or np.isnan(values[entries]).any():
                    requirement, value = leaf.transform.requirement, values[entries].reshape(leaf.transform.shape)
                    raise InputError(f"The start for '{leaf.name}' must be {requirement}, but it is {value}.")
        return x

    def build_tree(self, items: Sequence[object]) -> Params:
        """Return a pytree like `start` that holds one item for each leaf."""
        return build_tree([leaf.location for leaf in self.leaves], items)

    def unflatten(self, values: Array) -> Params:
        """Return flat entries as a pytree like `start`."""
        parts = self._iterate_leaves(self.entry_slices)
        return self.build_tree([values[..., span].reshape(values.shape[:-1] + t.shape)[()] for t, _, span in parts])

    def flatten_params(self, params: Params) -> Array:
        """Return the flat entries of one member's `params`: the inverse of `unflatten`."""
        arrays = find_leaves(params, [leaf.location for leaf in self.leaves])
        parts = [arrays[leaf.path].reshape(-1) for leaf in self.leaves]
        return get_namespace(*parts).concatenate(parts)

    def compute_params(self, x: Array) -> Params:
        """Return what the likelihood sees at `x`."""
        return self.unflatten(self.compute_values(x))

    def multiply_jacobian(self, x: Array, matrix: Array) -> Array:
        """Return J @ `matrix`, where J is the (k, p) Jacobian of `compute_values` at `x`."""
        leaves = self._iterate_leaves(self.coordinate_slices)
        parts = [t.multiply_jacobian(x[..., span], c, matrix[..., span, :]) for t, c, span in leaves]
        return get_namespace(*parts).concatenate(parts, -2)

    def get_bounds(self) -> tuple[Array, Array] | None:
        """Return the lower and upper bounds on `x`, or None if no leaf has any."""
        bounds = [t.get_bounds(c) for t, c, _ in self._iterate_leaves(self.coordinate_slices)]
        if not any(bounds):
            return None
        lows, highs = zip(*(pair or (-np.inf, np.inf) for pair in bounds), strict=True)
        return _join_leaves(lows, self.coordinate_slices), _join_leaves(highs, self.coordinate_slices)

    @property
    def fixed_mask(self) -> Array:
        """Which entries are not estimated. It has a member axis only where members have their own bounds."""
        masks = [t.get_fixed_mask(c) for t, c, _ in self._iterate_leaves(self.entry_slices)]
        return _join_leaves(masks, self.entry_slices)

    def compute_fixed_values(self) -> HostArray:
        """Return the values of the entries in `fixed_mask`, and NaN for the others."""
        member_shape = np.broadcast_shapes(*(c.shape[:-1] for group in self.constants for c in group))
        x, bounds = np.zeros((*member_shape, self.size)), self.get_bounds()
        return np.where(self.fixed_mask, self.compute_values(x if bounds is None else np.clip(x, *bounds)), np.nan)

    @cached_property
    def estimated_mask(self) -> HostArray:
        """Which of the k entries are estimated by at least one member."""
        return ~np.atleast_2d(self.fixed_mask).all(0)

    @property
    def open_range(self) -> tuple[Array, Array]:
        """The limits that each entry stays strictly between; see `Transform.get_open_range`."""
        lows, highs = zip(*(t.get_open_range(c) for t, c, _ in self._iterate_leaves(self.entry_slices)), strict=True)
        return _join_leaves(lows, self.entry_slices), _join_leaves(highs, self.entry_slices)

    @cached_property
    def entry_coordinates(self) -> HostArray:
        """For each entry, the index of the one coordinate of which it is an increasing function, or -1."""
        numbers, leaves = np.arange(1, self.size + 1), self._iterate_leaves(self.coordinate_slices)
        parts = [t.map_loadings(numbers[span]) if t.is_elementwise else 0 for t, _, span in leaves]
        return np.asarray(_join_leaves(parts, self.entry_slices), int) - 1

    def get_tangent_directions(self) -> HostArray:
        """Return `free_count` columns that span the changes of one member's entries that the constraints allow."""
        directions = np.zeros((self.entry_slices[-1].stop, self.size))
        for leaf, coordinates, entries in zip(self.leaves, self.coordinate_slices, self.entry_slices, strict=True):
            directions[entries, coordinates] = leaf.transform.get_tangent_directions()
        return directions[:, ~directions[self.fixed_mask].any(0)]

    @cached_property
    def boundary_masks(self) -> HostArray:
        """Two rows: which coordinates reach a boundary of their constraint at -infinity, and which at +infinity."""
        masks = np.zeros((2, self.size), bool)
        for transform, _, span in self._iterate_leaves(self.coordinate_slices):
            masks[0, span], masks[1, span] = transform.get_boundary_masks()
        return masks

    def find_inert_coordinates(self, loadings: Array) -> Array:
        """Return which coordinates have no effect once those with a sign in `loadings` are at that boundary."""
        leaves = self._iterate_leaves(self.coordinate_slices)
        return get_namespace(loadings).concatenate(
            [t.find_inert_coordinates(loadings[..., s]) for t, _, s in leaves], -1
        )

    def map_loadings(self, loadings: Array) -> Array:
        """Return the signed loadings of the entries, from those of the coordinates."""
        leaves = self._iterate_leaves(self.coordinate_slices)
        return get_namespace(loadings).concatenate([t.map_loadings(loadings[..., s]) for t, _, s in leaves], -1)
