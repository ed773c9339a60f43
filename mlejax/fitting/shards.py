"""Members that are sharded over devices or processes: each device fits its own, and every process gets them all."""

__lazy_modules__ = ["jax.experimental.multihost_utils"]

import json
from collections.abc import Mapping

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from mlejax.core.backend import describe_device, map_in_parallel, use_backend
from mlejax.core.errors import InputError
from mlejax.core.solution import TerminationReason
from mlejax.core.tree import map_arrays, take_members
from mlejax.core.types import Data, HostArray, Loglik, Params
from mlejax.fitting.batch import fit_batch
from mlejax.fitting.batch_arrays import attach_members, concatenate_batches, get_batch_arrays, rebuild_batch
from mlejax.fitting.batch_call import FitOptions
from mlejax.fitting.progress import Progress
from mlejax.inputs.batch_data import gather_shards
from mlejax.inputs.columns import is_sharded
from mlejax.inputs.options import Cluster
from mlejax.records.batch_record import BatchRecord
from mlejax.records.fit_record import FitRecord
from mlejax.variance.dependence import get_cluster_ids

type MemberRange = tuple[int, int]
type BatchWithNotes = tuple[BatchRecord, frozenset[str]]


def find_sharded_arrays(data: Data) -> list[jax.Array]:
    """Return the arrays in `data` that are split between devices, and not merely repeated on them."""
    if isinstance(data, Mapping):
        return [array for entry in data.values() for array in find_sharded_arrays(entry)]
    return [data] if is_sharded(data) and not data.is_fully_replicated else []


def _get_local_shards(array: jax.Array) -> dict[MemberRange, jax.Shard]:
    return {shard.index[0].indices(len(array))[:2]: shard for shard in array.addressable_shards}


def _select_shard(data: Data, members: MemberRange, member_count: int) -> Data:
    """Return some members of an array, or of a dict of arrays."""
    if isinstance(data, Mapping):
        return {key: _select_shard(entry, members, member_count) for key, entry in data.items()}
    if not np.ndim(data):
        return data
    if len(data) != member_count:
        raise InputError(
            f"An array has shape {np.shape(data)}, but there are {member_count} members. "
            "Put what all members have in common in shared=."
        )
    if not find_sharded_arrays(data):
        return np.asarray(data)[slice(*members)]
    if (shard := _get_local_shards(data).get(members)) is None or shard.data.shape[1:] != data.shape[1:]:
        raise InputError("Shard every array in the same way, and along its leading axis of members alone.")
    return shard.data


def _select_shard_options(options: FitOptions, members: MemberRange, member_count: int) -> FitOptions:
    def select(value: Data) -> Data:
        return _select_shard(value, members, member_count) if np.ndim(value) > 1 else value  # else it serves all

    cov = Cluster(*map(select, get_cluster_ids(options.cov))) if isinstance(options.cov, Cluster) else options.cov
    return options._replace(
        cov=cov, freq_weights=select(options.freq_weights), prob_weights=select(options.prob_weights)
    )


def _gather_array(array: HostArray) -> HostArray:
    return process_allgather(array, tiled=True) if array.size else np.concatenate([array] * jax.process_count())


def _gather_json(value: dict) -> list[dict]:
    text = json.dumps(value).encode()
    padded = text.ljust(int(_gather_array(np.array([len(text)])).max()))
    return [json.loads(row.tobytes()) for row in _gather_array(np.frombuffer(padded, np.uint8)[None])]


def _gather_batches(fits: BatchRecord, notes: frozenset[str], positions: HostArray) -> BatchWithNotes:
    """Return the fits of all processes, given this one's and their `positions`."""
    invalid = np.flatnonzero(fits.estimates.solution.reason == TerminationReason.INVALID).tolist()
    texts = _gather_json(
        {"errors": [(int(positions[i]), fits.get_error_message(i)) for i in invalid], "notes": [*notes]}
    )
    positions, arrays = map_arrays(_gather_array, (positions, get_batch_arrays(fits)))
    arrays = take_members(arrays, np.unique(positions, return_index=True)[1])
    error_messages = {position: message for text in texts for position, message in text["errors"]}
    return rebuild_batch(fits, arrays, error_messages), frozenset(note for text in texts for note in text["notes"])


def fit_sharded_batch(
    loglik: Loglik, start: Params, data: Data, shared: Mapping | None, options: FitOptions, progress: Progress
) -> BatchWithNotes:
    """Return what `fit_batch` returns, with each shard of `data` fitted on the device that holds it."""
    first, shared = find_sharded_arrays(data)[0], gather_shards(shared)
    shards = dict(sorted(_get_local_shards(first).items()))
    positions = np.concatenate([np.arange(*members) for members in shards])
    progress.set_total(len(positions))

    def fit_shard(members: MemberRange) -> BatchWithNotes:
        shard_data, shard_options = (
            _select_shard(data, members, len(first)),
            _select_shard_options(options, members, len(first)),
        )
        with use_backend(describe_device(shards[members].device)):
            fits, notes = fit_batch(loglik, start, shard_data, None, shared, shard_options, progress)
        return fits.fetch_to_host(), notes

    batches, shard_notes = zip(*map_in_parallel(fit_shard, shards), strict=True)

    def get_member(position: int) -> FitRecord:
        for (low, high), batch in zip(shards, batches, strict=True):
            if low <= position < high:
                return batch[position - low]
        raise InputError(f"This needs the data of member {position}, which another process holds.")

    fits, notes = concatenate_batches([*batches]), frozenset[str]().union(*shard_notes)
    if not first.is_fully_addressable:
        fits, notes = _gather_batches(attach_members(fits, lambda i: get_member(positions[i])), notes, positions)
    return attach_members(fits, get_member), notes
