"""Fits to simulated data, for `mle.monte_carlo` and the parametric bootstrap."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.backend import get_default_backend
from mlejax.core.compilation import get_kernel
from mlejax.core.tree import take_members
from mlejax.core.types import Array, Data, Loglik, Params
from mlejax.fitting.batch import check_unchanged_problem, fit_batch
from mlejax.fitting.batch_arrays import attach_members, concatenate_batches
from mlejax.fitting.batch_call import FitOptions
from mlejax.fitting.progress import Progress
from mlejax.inputs.options import parse_integer
from mlejax.records.batch_record import BatchRecord
from mlejax.records.fit_record import FitRecord
from mlejax.tracing.program import Program, flatten_jaxpr, get_array_key

type Simulator = Callable[[jax.Array], Data]

_BATCH_BYTES = 2**26  # of simulated data held at once
_DRAW_BYTES = 2**19  # simulated by one compiled call
_MAX_DRAW_COUNT = 256  # data sets in one compiled call, or in one list of those that cannot be compiled


def _make_key(seed: Array | int, replicate: Array | int) -> jax.Array:
    """Each replicate has a key of its own, so that no result depends on how the replicates are batched."""
    return jax.random.fold_in(jax.random.key(seed), replicate)


def _draw_replicates(program: Program, replicates: Array, seed: Array, constants: tuple[Array, ...]) -> list[Array]:
    return jax.vmap(lambda replicate: program.run([seed, replicate, *constants]))(replicates)


class _TracedSimulator(NamedTuple):
    """`simulate` as a program of the seed and the replicate."""

    program: Program
    constants: tuple[Array, ...]
    structure: jax.tree_util.PyTreeDef
    leaves: list[object]  # the data set's scalars, with None for each array that the program gives


def _trace_simulator(simulate: Simulator) -> _TracedSimulator:
    structures = []

    def simulate_arrays(seed: Array, replicate: Array) -> list[Array]:
        data = simulate(_make_key(seed, replicate))
        leaves, structure = jax.tree.flatten(data, is_leaf=lambda node: isinstance(node, list | tuple))
        leaves = [jnp.asarray(leaf) if isinstance(leaf, list | tuple) else leaf for leaf in leaves]
        structures.append((structure, [leaf if np.isscalar(leaf) else None for leaf in leaves]))
        return [leaf for leaf in leaves if not np.isscalar(leaf)]

    program, _, constants = flatten_jaxpr(jax.make_jaxpr(simulate_arrays)(0, 0))
    return _TracedSimulator(program, constants, *structures[-1])


def _trace_if_pure(simulate: Simulator) -> _TracedSimulator | None:
    """Return the trace of `simulate` if a second trace is the same, which one with a generator of its own is not."""

    def get_signature(traced: _TracedSimulator) -> tuple:
        return str(traced.program.literals), [aval.shape for aval in traced.program.avals], traced.leaves

    try:
        first, second = _trace_simulator(simulate), _trace_simulator(simulate)
    except Exception:  # NumPy and pandas refuse tracers in many ways; a real error comes again with a real key
        return None
    are_equal = map(lambda a, b: a is b or get_array_key(a) == get_array_key(b), first.constants, second.constants)
    return first if first.program.outputs and get_signature(first) == get_signature(second) and all(are_equal) else None


def _iterate_batches(simulate: Simulator, seed: int, replicates: range) -> Iterator[Data]:
    """Yield batches of data sets: stacked where JAX can trace `simulate`, and otherwise as lists."""
    if (traced := _trace_if_pure(simulate)) is None:
        for first in range(0, len(replicates), _MAX_DRAW_COUNT):
            yield [simulate(_make_key(seed, replicate)) for replicate in replicates[first : first + _MAX_DRAW_COUNT]]
        return
    program, constants, structure, leaves = traced
    draw = get_kernel(_draw_replicates, get_default_backend(), program)
    replicate_bytes = max(sum(8 * math.prod(program.get_shape(variable)) for variable in program.outputs), 8)
    draw_count = int(np.clip(_DRAW_BYTES // replicate_bytes, 1, _MAX_DRAW_COUNT))
    batch_size = draw_count * max(1, _BATCH_BYTES // (draw_count * replicate_bytes))
    for first in range(0, len(replicates), batch_size):
        batch = replicates[first : first + batch_size]
        draws = [draw(np.arange(start, start + draw_count), seed, constants) for start in batch[::draw_count]]
        arrays = (np.concatenate(parts)[: len(batch)] for parts in zip(*draws, strict=True))
        yield structure.unflatten([next(arrays) if leaf is None else leaf for leaf in leaves])


def fit_simulated(
    simulate: Simulator,
    loglik: Loglik,
    start: Params,
    shared: Mapping | None,
    options: FitOptions,
    reps: int,
    seed: int,
    progress: bool | None,
) -> tuple[BatchRecord, frozenset[str]]:
    """Return the fits to `reps` simulated data sets, and the warnings about their covariances."""
    reps, seed = parse_integer(reps, "reps", 1), parse_integer(seed, "seed", 0)

    def fit_replicates(replicates: range, bar: Progress) -> Iterator[tuple[BatchRecord, frozenset[str]]]:
        for data in _iterate_batches(simulate, seed, replicates):
            fits, notes = fit_batch(loglik, start, data, None, shared, options, bar)
            yield fits.fetch_to_host(), notes

    with Progress(progress, reps, "fit") as bar:  # concatenating releases each batch's data
        results = [(concatenate_batches([fits]), notes) for fits, notes in fit_replicates(range(reps), bar)]
    fits = concatenate_batches([fits for fits, _ in results])

    def refit_replicate(index: int) -> FitRecord:
        batch, _ = next(fit_replicates(range(index, index + 1), Progress(False, None, "")))
        check_unchanged_problem(batch[0].get_problem(), take_members(fits.estimates.solution, index))
        return batch[0]

    return attach_members(fits, refit_replicate), frozenset[str]().union(*(notes for _, notes in results))
