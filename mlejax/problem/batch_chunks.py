"""Prepare a chunk of a batch for fitting: tile its members' data, compute their starts and validate each member."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.tree import take_rows
from mlejax.core.types import Array, Data, DerivativeRequest, HostArray, Params
from mlejax.derivatives.blocking import BlockedLikelihood
from mlejax.derivatives.chunk_loader import prepare_argument
from mlejax.derivatives.tiled_data import TiledData, concatenate_ranges
from mlejax.inputs.batch_data import LONG, SHARED, STACKED, get_named_column
from mlejax.inputs.columns import Column
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.pytree import is_start_function
from mlejax.inputs.start import read_start
from mlejax.inputs.weights import make_weight_error
from mlejax.problem.batches import BatchSpec, LengthConstant, TracedBatch
from mlejax.problem.validation import NO_ROWS_MESSAGE, Validator, fill_inputs
from mlejax.tracing.trace import LeafConstant

type ErrorMessages = dict[int, str]  # the members that are invalid, and why

OTHER_LEAVES = "Its start has other leaves, shapes or infinite ends than the first member's."


class BatchChunk(NamedTuple):
    """The objective of some members. Each array has a leading member axis."""

    tiles: TiledData
    layout: ParameterLayout
    x: Array  # the starts
    nobs: Array
    dropped: Array  # the number of rows dropped for a missing value
    weight_scale: Array  # the divisor of the sampling weights
    error_messages: ErrorMessages
    check_masks: Callable[[Array, Array], None]  # given the estimates and who has one, adds to `error_messages`


class ColumnTiler:
    """Splits the columns of a chunk's members into tiles.

    Attributes:
        first_tiles: Each member's first tile.
        tile_counts: Each member's number of tiles; None if that is 1 for all.
        member_indices: The member that each tile belongs to.
        shape: The number of tiles, and of contributions in each.
        data_mask: Which contributions are not padding; None if there is no padding.
    """

    def __init__(self, batch: TracedBatch) -> None:
        self._group, row_count = batch.shape_group, batch.model.block.row_count
        self.tile_counts = -(-batch.lengths // row_count) if batch.ragged else None
        self.first_tiles = (
            np.arange(len(batch.lengths))
            if self.tile_counts is None
            else np.cumsum(self.tile_counts) - self.tile_counts
        )
        self.member_indices = (
            self.first_tiles
            if self.tile_counts is None
            else np.repeat(np.arange(len(self.first_tiles)), self.tile_counts)
        )
        self.shape = len(self.member_indices), row_count
        self.data_mask = None
        if self._group.slot_row_counts is not None:
            sizes = self._group.row_counts[self.member_indices, None]
            offsets = np.arange(batch.padding.row_count if batch.padding else sizes[0, 0])
            if batch.padding:
                offsets = offsets * (offsets < sizes)
                if (batch.lengths < row_count).any():
                    self.data_mask = np.arange(row_count) < batch.lengths[:, None]
            elif self.tile_counts is not None:
                offsets = concatenate_ranges(0 * self.tile_counts, self.tile_counts)[:, None] * row_count + np.arange(
                    row_count
                )
                self.data_mask = offsets < sizes
                offsets *= self.data_mask  # padding repeats the member's first row
            self._rows = self._group.slot_first_rows[self._group.slots][self.member_indices, None] + offsets

    def __call__(self, column: Column) -> Array:
        role, slots, values = self._group.get_role(column), self._group.slots, column.values
        if role == LONG:
            return take_rows(values, self._rows)
        if role == STACKED:
            is_contiguous = self.tile_counts is None and slots[-1] - slots[0] == len(slots) - 1
            return values[slots[0] : slots[-1] + 1] if is_contiguous else values[slots[self.member_indices]]
        return values


def get_member_rows(tiles: TiledData, member: int, values: Array) -> Array:
    """Return one member's rows, padding included, of an array with an entry for each tile and row."""
    first = tiles.first_tiles[member]
    return values[first : first + (1 if tiles.tile_counts is None else tiles.tile_counts[member])].reshape(
        -1, *values.shape[2:]
    )


def _describe_errors(tiles: TiledData, codes: HostArray, make_error: Callable[[Array], InputError]) -> ErrorMessages:
    """Return `make_error(member_codes)` for each member that has a nonzero code in one of its tiles' rows."""
    members = np.flatnonzero(tiles.reduce_by_member(codes.any(1), np.logical_or)).tolist()
    return {member: str(make_error(get_member_rows(tiles, member, codes))) for member in members}


def _get_counted_mask(tiles: TiledData) -> Array:
    return np.array(True) if tiles.weights is None else tiles.weights > 0


def _build_tiles(spec: BatchSpec, batch: TracedBatch, tiler: ColumnTiler) -> TiledData:
    """Return the data in the kernels' dtypes, except that a column with NaN is a float."""
    sources, has_start_function = batch.traced.sources, is_start_function(spec.start)
    stacked = tuple(
        batch.shape_group.get_role(s) != SHARED
        if isinstance(s, Column)
        else isinstance(s, LengthConstant) or (has_start_function and isinstance(s, LeafConstant))
        for s in sources
    )
    program = (batch.validator.code_model if batch.validator else batch.model).block.program
    dtypes = [program.avals[v].dtype for v in program.inputs[batch.traced.leaf_count :]]
    arrays = batch.traced.get_arrays(spec.layout, tiler)
    for i, (array, dtype) in enumerate(zip(arrays, dtypes, strict=True)):
        array = array.get_values(batch.shape_group.row_counts) if isinstance(array, LengthConstant) else array
        array = np.asarray(array, dtype, order="C") if isinstance(array, np.ndarray) else array
        array = array if array.dtype == dtype else array.astype(dtype)
        arrays[i] = array if stacked[i] else prepare_argument(array)
    weights = None if tiler.data_mask is None else 1.0 * tiler.data_mask
    return TiledData(
        batch.model, arrays, stacked, weights, spec.sampling, batch.is_small, tiler.first_tiles, tiler.tile_counts
    )


def _apply_weights(
    spec: BatchSpec, batch: TracedBatch, tiler: ColumnTiler, tiles: TiledData
) -> tuple[TiledData, HostArray, ErrorMessages]:
    """Return the tiles with the user's weights, the rows dropped for a missing weight, and the errors."""
    if spec.weight is None:
        return tiles, np.array(False), {}
    column = get_named_column(batch.shape_group.table, spec.weight)
    weights = np.broadcast_to(tiler(column), tiler.shape).astype(float)
    dropped = np.isnan(weights) & (spec.drop and tiles.model.rowwise is not None)
    is_invalid = ~(np.isfinite(weights) & (weights >= 0) | dropped)

    def make_error(invalid_weights: Array) -> InputError:
        row = int((invalid_weights != 0).argmax())
        return make_weight_error(column.name, invalid_weights[row], row)

    errors = _describe_errors(tiles, np.where(is_invalid, weights, 0), make_error) if is_invalid.any() else {}
    data_mask = _get_counted_mask(tiles)
    return replace(tiles, weights=np.where(is_invalid | dropped | ~data_mask, 0, weights)), dropped & data_mask, errors


def compute_member_start(start: Callable[[Data], Params], data: Data) -> Params:
    """Return `start(data)`, and report the errors that invalid data can cause in it as an `InputError`."""
    try:
        return start(data)
    except InputError:
        raise
    except (ValueError, ArithmeticError, IndexError) as error:
        raise InputError(f"The start could not be computed: {error}") from error


def _compute_starts(
    spec: BatchSpec, batch: TracedBatch, tiles: TiledData, row_mask: HostArray
) -> tuple[TiledData, ParameterLayout, Array, ErrorMessages]:
    """Return the tiles and the layout with each member's bounds and fixed values, the starts, and the errors.

    A start function sees only the rows in `row_mask`.
    """
    layout, errors, starts = spec.layout, {}, []
    if not is_start_function(spec.start):
        return (
            tiles,
            layout,
            np.broadcast_to(layout.compute_coordinates(spec.values), (len(tiles.first_tiles), layout.size)),
            {},
        )
    for member, length in enumerate(batch.lengths):
        rows = get_member_rows(tiles, member, row_mask)[:length] if row_mask.ndim else None
        try:
            data = batch.shape_group.get_member_table(member).build_numpy_data(rows)
            start = read_start(compute_member_start(spec.start, data), is_per_member=True)
            if start[0].leaves != layout.leaves:
                raise InputError(OTHER_LEAVES)
        except InputError as error:
            errors[member], start = str(error), (layout, spec.values)
        starts.append(start)
    by_leaf = zip(*(member_layout.constants for member_layout, _ in starts), strict=True)
    layout = replace(layout, constants=tuple(tuple(map(np.stack, zip(*leaf, strict=True))) for leaf in by_leaf))
    x = layout.compute_coordinates(np.stack([values for _, values in starts]))
    for member in np.flatnonzero(~np.isfinite(x).all(1)).tolist():
        try:
            starts[member][0].compute_checked_coordinates(starts[member][1])
        except InputError as error:
            errors.setdefault(member, str(error))
    arrays = [
        tiles.repeat_for_tiles(layout.constants[s.leaf][s.position]) if isinstance(s, LeafConstant) else array
        for s, array in zip(batch.traced.sources, tiles.arrays, strict=True)
    ]
    return replace(tiles, arrays=arrays), layout, np.nan_to_num(x, posinf=0, neginf=0), errors


def _find_complete_rows(validator: Validator, tiles: TiledData) -> HostArray:
    """Return which rows of each tile have a positive weight, and no NaN in a column that is split into rows."""
    mask = np.broadcast_to(_get_counted_mask(tiles), (len(tiles.tiles), tiles.model.block.row_count))
    for i in validator.kinds.missing:
        if tiles.model.rowwise and tiles.model.rowwise[i]:
            is_nan = np.isnan(tiles.arrays[i])
            mask = mask & ~is_nan.any(tuple(range(1 + tiles.stacked_mask[i], is_nan.ndim)))
    return mask


def _compute_codes(validator: Validator, tiles: TiledData, x: Array) -> HostArray:
    """Return the error code of each tile's rows; 0 for a row of weight zero."""
    codes = replace(tiles, model=validator.code_model).evaluate_rows(DerivativeRequest.ROWS, x)
    return np.where(_get_counted_mask(tiles), codes, 0)


def allow_zero_weight_rows(model: BlockedLikelihood) -> BlockedLikelihood:
    """Return the model for data that keep their rows of weight zero, each of which acts as an unselected branch."""
    has_forward_mode = "custom_vjp_call" not in model.block.program.op_names
    return model._replace(properties=model.properties._replace(has_branches=has_forward_mode))


def _replace_zero_weight_rows(tiles: TiledData, member_indices: HostArray) -> TiledData:
    """Return the tiles with each row of weight zero, which may hold any value, replaced by its member's first row."""
    rowwise, is_counted = tiles.model.rowwise, _get_counted_mask(tiles)
    if rowwise is None or any(
        is_split and not stacked for is_split, stacked in zip(rowwise, tiles.stacked_mask, strict=True)
    ):
        return replace(tiles, model=allow_zero_weight_rows(tiles.model))
    rows = np.arange(is_counted.size).reshape(is_counted.shape)
    first_rows = tiles.reduce_by_member(np.where(is_counted, rows, rows.size - 1).min(1), np.minimum)
    rows = np.where(is_counted, rows, first_rows[member_indices, None])
    pairs = zip(tiles.arrays, rowwise, strict=True)
    return replace(
        tiles, arrays=[take_rows(a.reshape(-1, *a.shape[2:]), rows) if is_split else a for a, is_split in pairs]
    )


def _count_observations(batch: TracedBatch, tiles: TiledData) -> tuple[TiledData, Array, Array]:
    """Return the tiles with sampling weights scaled to a mean of 1, each member's `nobs`, and that scale."""
    ones, weights = np.broadcast_to(1.0, len(tiles.first_tiles)), tiles.weights
    if weights is None or batch.traced.is_scalar:
        return tiles, np.broadcast_to(np.nan if batch.traced.is_scalar else float(batch.traced.n), ones.shape), ones
    total = tiles.reduce_by_member(weights.sum(1))
    if not tiles.has_sampling_weights:
        return tiles, total, ones
    nobs = 1.0 * tiles.reduce_by_member((weights > 0).sum(1))
    return replace(tiles, weights=weights / tiles.repeat_for_tiles(total / nobs)[:, None]), nobs, total / nobs


def _check_estimates(
    validator: Validator | None, tiles: TiledData, errors: ErrorMessages, x: Array, has_estimate: Array
) -> None:
    if validator and validator.depends_on_parameters:
        codes = _compute_codes(validator, tiles, np.nan_to_num(x)) * tiles.repeat_for_tiles(has_estimate)[:, None]
        errors |= _describe_errors(tiles, codes, partial(validator.make_error, is_estimate=True)) | errors


def build_batch_chunk(spec: BatchSpec, batch: TracedBatch) -> BatchChunk:
    """Return the objective and the starts of a batch that is small enough to hold in memory."""
    tiler, validator = ColumnTiler(batch), batch.validator
    tiles, dropped, errors = _apply_weights(spec, batch, tiler, _build_tiles(spec, batch, tiler))
    # The rows to drop are known only once there is a start, so the first one comes from the complete rows.
    needs_complete_rows = spec.drop and is_start_function(spec.start)
    start_rows = (
        _find_complete_rows(validator, tiles) if validator and needs_complete_rows else _get_counted_mask(tiles)
    )
    tiles, layout, x, start_errors = _compute_starts(spec, batch, tiles, start_rows)
    if validator:
        codes = _compute_codes(validator, tiles, x)
        if spec.drop and (droppable := validator.find_droppable(codes)).any():
            weights = np.where(droppable, 0.0, 1.0 if tiles.weights is None else tiles.weights)
            tiles, dropped, codes = replace(tiles, weights=weights), dropped | droppable, codes * ~droppable
        errors = _describe_errors(tiles, codes, validator.make_error) | errors
        if needs_complete_rows and (start_rows != _get_counted_mask(tiles)).any():
            tiles, layout, x, start_errors = _compute_starts(spec, batch, tiles, _get_counted_mask(tiles))
    tiles, nobs, weight_scale = _count_observations(batch, tiles)
    errors = start_errors | dict.fromkeys(np.flatnonzero(nobs == 0).tolist(), NO_ROWS_MESSAGE) | errors
    check_masks = partial(_check_estimates, validator, tiles, errors)
    data_mask = True if tiler.data_mask is None else tiler.data_mask
    if (spec.weight is not None or dropped.any()) and ((tiles.weights == 0) & data_mask).any():
        tiles = _replace_zero_weight_rows(tiles, tiler.member_indices)
    if validator:
        arrays = fill_inputs(batch.traced.program, validator.kinds, tiles.arrays, stacked=tiles.stacked_mask)
        tiles = replace(tiles, arrays=arrays)
    dropped_counts = tiles.reduce_by_member(dropped.sum(1)) if dropped.any() else np.broadcast_to(0, len(x))
    return BatchChunk(tiles, layout, x, nobs, dropped_counts, weight_scale, errors, check_masks)


def build_term_chunk(spec: BatchSpec, batch: TracedBatch, chunk: BatchChunk) -> BatchChunk:
    """Return `chunk` with the tiles of another function of its members, which `batch` traced with one contribution.

    Its errors join `chunk.error_messages`, and its values are divided by the unit of the sampling weights.
    """
    tiles = _build_tiles(spec._replace(layout=chunk.layout), batch, ColumnTiler(batch))
    tiles, validator, errors = (
        replace(tiles, weights=1 / chunk.weight_scale[:, None]),
        batch.validator,
        chunk.error_messages,
    )
    check_masks = partial(_check_estimates, validator, tiles, errors)
    if validator:
        errors |= _describe_errors(tiles, _compute_codes(validator, tiles, chunk.x), validator.make_error) | errors
        arrays = fill_inputs(batch.traced.program, validator.kinds, tiles.arrays, stacked=tiles.stacked_mask)
        tiles = replace(tiles, arrays=arrays)
    return chunk._replace(tiles=tiles, check_masks=check_masks)
