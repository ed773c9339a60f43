"""From the user's `start` to a layout and flat values, and back."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array, HostArray, Params
from mlejax.inputs.constraints import Leaf
from mlejax.inputs.effects import EffectLeaf
from mlejax.inputs.layout import LeafSpec, ParameterLayout
from mlejax.inputs.pytree import Location, find_leaves, flatten_start, format_path
from mlejax.inputs.transforms import TRANSFORM_TYPES, Constants, FixedEntriesTransform, Transform

type LeafValues = Any  # a number, an array, a nested list, or a Series or dict by label

# In coordinates. A start that is recovered this accurately keeps about three digits of its distance to a boundary.
ROUND_TRIP_TOLERANCE = 1e-3
SHRINK_FACTORS = np.linspace(1, 0, 41)  # tried in turn on a coordinate that is too close to an open boundary


def _convert_to_array(value: LeafValues) -> Array:
    """Return `value` in floating point: a JAX array if it holds a tracer, and otherwise a NumPy array."""
    items = jax.tree.leaves(value) if isinstance(value, list | tuple) else [value]
    array = jnp.asarray(value) if any(isinstance(item, jax.core.Tracer) for item in items) else np.asarray(value)
    if array.dtype.kind == "c":
        raise ValueError("it is complex")
    return array.astype(float)


def has_labels(value: LeafValues) -> bool:
    """Whether `value` is a dict or a pandas Series."""
    return isinstance(value, Mapping) or (hasattr(value, "items") and np.ndim(value) == 1)


def _read_labelled(values: LeafValues, description: str) -> dict[str, LeafValues]:
    if not has_labels(values):
        raise ValueError(f"{description} must be a dict of values by name, not {values!r}")
    by_label = {str(label): value for label, value in values.items()}
    if len(by_label) < len(values):
        raise ValueError(f"{description} has duplicate labels")
    return by_label


def align_values(values: LeafValues, labels: Sequence[str] | None) -> Array:
    """Return `values` as an array, in the order of `labels` if it is a dict or a Series."""
    if labels is None or not has_labels(values):
        return _convert_to_array(values)
    by_label = _read_labelled(values, "its Series or dict")
    if absent := [label for label in labels if label not in by_label]:
        raise ValueError(
            f"its Series or dict has no label {absent[0]!r}. Values are aligned by label; to pair them by position, "
            "pass an array"
        )
    return _convert_to_array([by_label[label] for label in labels])


def _read_arrays(leaf: Leaf) -> tuple[Array, Constants]:
    """Return the values of `leaf`, and its bounds as flat arrays."""
    labels = leaf.labels
    if labels is None and leaf.bounds:
        labelled: list[LeafValues] = [array for array in (leaf.value, *leaf.bounds) if has_labels(array)]
        if len({tuple(array.keys()) for array in labelled}) > 1:
            labels = tuple(map(str, labelled[0].keys()))
    values = align_values(leaf.value, labels)
    if leaf.labels is not None:
        if duplicates := [label for label, count in Counter(leaf.labels).items() if count > 1]:
            raise ValueError(f"its names must be distinct, and {duplicates[0]!r} is repeated")
        if values.shape not in ((), (len(leaf.labels),)):
            raise ValueError(f"it has {len(leaf.labels)} names for values of shape {values.shape}")
        values = values + np.zeros(len(leaf.labels))
    bounds = [align_values(bound, labels) for bound in leaf.bounds]
    return values, tuple(get_namespace(bound).broadcast_to(bound, values.shape).flatten() for bound in bounds)


def _apply_fixed_entries(leaf: Leaf, values: Array) -> tuple[Array, HostArray]:
    """Return the flat `values` with those of `coefs(fixed=)` inserted, and which entries `leaf` declares fixed."""
    if leaf.fixed is None:
        return values, np.full(len(values), leaf.kind == "fixed")
    labels, by_label = leaf.labels or (), _read_labelled(leaf.fixed, "fixed=")
    if unknown := by_label.keys() - labels:
        raise ValueError(f"fixed= has {min(unknown)!r}, which is not one of its names")
    if any(map(np.ndim, by_label.values())):
        raise ValueError("fixed= must have one number for each name")
    values = _convert_to_array([by_label.get(label, values[index]) for index, label in enumerate(labels)])
    return values, np.array([leaf.kind == "fixed" or label in by_label for label in labels], bool)


def _read_leaf(location: Location, leaf: Leaf, is_per_member: bool) -> tuple[LeafSpec, Array, Constants]:
    shaped_values, bounds = _read_arrays(leaf)
    transform_type = Transform if leaf.kind == "fixed" else TRANSFORM_TYPES[leaf.kind]
    transform, constants = transform_type.build(shaped_values.shape, bounds)
    values, fixed_mask = _apply_fixed_entries(leaf, shaped_values.ravel())
    if transform_type is not Transform and get_namespace(values, *constants) is np:
        implied_mask = transform.get_fixed_mask(constants)
        # The inverse transform does not see a fixed entry, so its constraint is checked here.
        has_fixed_entries = (fixed_mask | implied_mask).any()
        if has_fixed_entries and (
            np.isnan(np.asarray(values)).any() or (transform.compute_slack(values, constants) < 0).any()
        ):
            raise ValueError(f"it must be {transform.requirement}, but it is {values.reshape(transform.shape)}")
        if transform.is_elementwise and not is_per_member:  # equal bounds remove the coordinate too
            fixed_mask |= implied_mask
    if leaf.kind == "fixed" or fixed_mask.any():
        transform, constants = FixedEntriesTransform.build_from_mask(transform, fixed_mask), (*constants, values)
    return LeafSpec(location, transform, leaf.labels), values, constants


def _check_distinct_names(leaves: Sequence[LeafSpec]) -> None:
    names = [leaf.name for leaf in leaves]
    # An entry can share its name only with a leaf, or an entry of a leaf, whose name has a bracket after its own.
    prefixes = {name[:index] for name in names if "[" in name for index, text in enumerate(name) if text == "["}
    if not prefixes.isdisjoint(names):
        names += [name for leaf in leaves if leaf.transform.shape for name in leaf.iterate_entry_names()]
    if len(set(names)) < len(names):
        ((name, _),) = Counter(names).most_common(1)
        raise InputError(f"Two parameters in `start` have the name '{name}'. Rename a key, so that names are distinct.")


def read_start(
    start: Params, is_per_member: bool = False, allows_effects: bool = False
) -> tuple[ParameterLayout, Array]:
    """Return the layout of `start` and its flat values, which `compute_checked_coordinates` goes on to check.

    With `is_per_member`, the leaf specs do not depend on which bounds are equal, so that the results of a start
    function can share one batch. The solver then holds those coordinates. With `allows_effects`, random and absorbed
    leaves are read as unconstrained ones, and the caller must eliminate them.
    """
    parts: list[tuple[LeafSpec, Array, Constants]] = []
    effect_leaves = {}
    for location, leaf in flatten_start(start):
        if leaf.kind == "estimated":  # `fit` and `fit_gmm` have removed these
            raise InputError(
                f"'{format_path(location.path)}' is an mle.estimated leaf, whose fit belongs to one data set. Only "
                "mle.fit and mle.fit_gmm take it, in a `start` that is not a function."
            )
        if isinstance(leaf, EffectLeaf):
            if not allows_effects:
                raise InputError(
                    f"'{format_path(location.path)}' is an mle.{leaf.role} leaf, which this function cannot take: the "
                    "structure of the effects is found from the values of the data, which only mle.fit, mle.fit_many "
                    "and mle.monte_carlo do."
                )
            effect_leaves[len(parts)] = leaf
        try:
            parts.append(_read_leaf(location, leaf, is_per_member))
        except (TypeError, ValueError) as error:
            hint = " A leaf is a number, an array of numbers, or one constraint such as mle.positive([1.0, 2.0])."
            is_plain = leaf.kind == "real" and leaf.labels is None
            raise InputError(
                f"The start for '{format_path(location.path)}' cannot be used: {error}.{hint if is_plain else ''}"
            ) from error
    if not parts:
        raise InputError("`start` has no parameters: give a dict such as {'mu': 0.0, 'sigma': mle.positive(1.0)}.")
    leaves, values, constants = zip(*parts, strict=True)
    _check_distinct_names(leaves)
    return ParameterLayout(leaves, constants, effect_leaves), get_namespace(*values).concatenate(values)


def _read_item(item: LeafValues, labels: Sequence[str] | None) -> Array:
    """Return the values of a plain or constrained leaf, in the order of `labels` if it has the same labels."""
    if not isinstance(item, Leaf):
        return align_values(item, labels)
    if item.labels is None:
        return align_values(item.value, labels)
    values, _ = _apply_fixed_entries(item, _read_arrays(item)[0])
    is_reordered = labels is not None and set(item.labels) == set(labels)
    return align_values(dict(zip(item.labels, values, strict=True)), labels) if is_reordered else values


def read_matching_values(layout: ParameterLayout, params: Params, description: str) -> HostArray:
    """Return the flat values of `params`, which has the leaves of `layout` in any order, plain or constrained.

    A leaf that is fixed may be omitted. `description` names `params` in error messages.
    """
    items, parts = find_leaves(params, [leaf.location for leaf in layout.leaves]), []
    for leaf, constants in zip(layout.leaves, layout.constants, strict=True):
        shape, item = leaf.transform.shape, items.pop(leaf.path, None)
        if item is None and not leaf.transform.coordinate_count:
            parts.append(leaf.transform.compute_values(np.zeros(0), constants))
            continue
        message = f"{description} needs '{leaf.name}', with shape {shape}"
        if item is None:
            raise InputError(f"{message}.")
        try:
            parts.append(np.broadcast_to(_read_item(item, leaf.labels), shape).ravel())
        except (TypeError, ValueError) as error:
            raise InputError(f"{message}: {error}.") from error
    if items:
        raise InputError(f"{description} has '{format_path(next(iter(items)))}', which is not in `start`.")
    return np.concatenate(parts)


def _move_inside(transform: Transform, constants: Constants, x: Array, movable_mask: Array) -> Array:
    """Return the values at `x`, or at the nearest point that rounding does not put on an open boundary."""
    points = np.where(movable_mask, SHRINK_FACTORS[:, None], 1) * x if movable_mask.any() else x[None]
    with np.errstate(all="ignore"):
        values = transform.compute_values(points, constants)
        is_inside = np.isclose(transform.compute_coordinates(values, constants), points, atol=ROUND_TRIP_TOLERANCE).all(
            -1
        )
    return values[is_inside.argmax()]


def build_start(layout: ParameterLayout, x: Array, loadings: Array) -> Params:
    """Return a `start` at the coordinates `x`, with the names, constraints and fixed entries of `layout`.

    `loadings` marks the coordinates that may have reached an open boundary, where no fit can start.
    """
    items, movable_mask = [], (loadings != 0) & layout.boundary_masks.any(0)
    for leaf, constants, span in zip(layout.leaves, layout.constants, layout.coordinate_slices, strict=True):
        transform = leaf.transform
        values = _move_inside(transform, constants, x[span], movable_mask[span])
        declared = dict(zip(transform.constant_names, transform.get_declared_constants(constants), strict=True))
        bounds = tuple(declared[name].reshape(transform.shape).copy()[()] for name in declared if name != "value")
        fixed = None
        if "value" in declared and leaf.labels and transform.kind != "fixed":
            entries = zip(leaf.labels, values.tolist(), np.ravel(transform.get_fixed_mask(constants)), strict=True)
            fixed = {label: value for label, value, is_fixed in entries if is_fixed}
        item = Leaf(transform.kind, values.reshape(transform.shape).copy()[()], bounds, leaf.labels, fixed)
        items.append(item.value if item.kind == "real" and item.labels is None else item)
    return layout.build_tree(items)
