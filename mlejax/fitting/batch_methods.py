"""The solvers and the expected information of a chunk, where these need more than the objective."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.linalg import compute_inverse_factor, mask_with_identity
from mlejax.core.solution import Solution
from mlejax.core.tree import map_arrays, take_members
from mlejax.core.types import Array, DerivativeRequest, HostArray, Objective
from mlejax.derivatives.block import compute_contributions
from mlejax.derivatives.tiled_data import TiledData
from mlejax.fitting.batch_call import BatchCall
from mlejax.fitting.terms import build_jeffreys_spec
from mlejax.inputs.columns import fetch_to_host
from mlejax.inputs.options import Outcome
from mlejax.objectives.jeffreys import JeffreysSpec, sum_information
from mlejax.problem.batch_chunks import BatchChunk
from mlejax.problem.batches import TracedBatch
from mlejax.solvers.first_order import make_lbfgs_solver, make_optax_solver
from mlejax.solvers.methods import BATCHED_SOLVERS, MANY_PARAMETERS, Solver, make_fisher_solver
from mlejax.variance.penalised import compute_user_information, evaluate_unpenalised

_MAX_SUMMED_COUNT = 2**10  # a batch sums every count from 0; beyond this, the adaptive rule of `fit` is faster


def _needs_information(call: BatchCall) -> bool:
    return call.method == "fisher" or (call.options.cov == "expected" and not call.options.terms.jeffreys_outcome)


def build_information_spec(call: BatchCall, batch: TracedBatch) -> JeffreysSpec | None:
    """Return how to sum the expected information of `batch`; None if it is not needed, or only `fit` can do it."""
    outcome, model = call.options.outcome, batch.model
    if not (_needs_information(call) and isinstance(outcome, Outcome) and model.rowwise):
        return None
    try:
        table = batch.shape_group.table
        return build_jeffreys_spec(outcome, batch.traced, model, call.spec.layout, table, checks_density=True)
    except InputError:
        return None


def is_batchable(call: BatchCall, batch: TracedBatch, spec: JeffreysSpec | None) -> bool:
    """Return whether the method and the covariance apply to a chunk, given the result of `build_information_spec`."""
    if call.options.terms and call.method in ("fisher", "optax"):
        return False
    if call.method == "optax" and not batch.model.properties.is_thread_safe:  # a line search holds no kernel lock
        return False
    is_small = call.method in BATCHED_SOLVERS or call.spec.layout.size <= MANY_PARAMETERS
    return is_small and (spec is not None or not _needs_information(call))


def find_unsummable_members(call: BatchCall, spec: JeffreysSpec, chunk: BatchChunk) -> HostArray:
    """Return the mask of the members that have large counts or, for Fisher scoring, no information at the start."""
    tiles, mask = chunk.tiles, np.zeros(len(chunk.x), bool)
    if spec.support == "count":
        largest = np.broadcast_to(fetch_to_host(tiles.arrays[spec.outcome_indices[0]].max(-1)), len(tiles.tiles))
        mask[:] = tiles.reduce_by_member(largest, np.maximum) > _MAX_SUMMED_COUNT
    if call.method == "fisher" and len(members := np.flatnonzero(~mask)):
        information = np.asarray(sum_information(tiles.select_members(members), spec, chunk.x[members]))
        mask[members] = ~np.isfinite(information).all((1, 2))
    return mask


def _compute_scoring_information(spec: JeffreysSpec, tiles: TiledData, x: HostArray) -> HostArray:
    """Return the expected information, or the observed one at a point too extreme for the density to be summed."""
    information = np.array(sum_information(tiles, spec, x))
    if len(members := np.flatnonzero(~np.isfinite(information).all((1, 2)))):
        information[members] = tiles.select_members(members).evaluate(x[members], DerivativeRequest.HESSIAN).information
    return information


def _compute_member_loglik(tiles: TiledData, x: jax.Array, member: jax.Array) -> jax.Array:
    """Return one member's log-likelihood, in a form that JAX can differentiate in any mode."""
    block, counts = (
        tiles.model.block,
        np.ones(len(tiles.first_tiles), int) if tiles.tile_counts is None else tiles.tile_counts,
    )
    first, count = jnp.asarray(tiles.first_tiles)[member], jnp.asarray(counts)[member]

    def sum_tile(offset: jax.Array) -> jax.Array:
        tile = first + jnp.minimum(offset, count - 1)
        pairs = zip(tiles.arrays, tiles.stacked_mask, strict=True)
        values = compute_contributions(block, x, [jnp.asarray(a)[tile] if is_stacked else a for a, is_stacked in pairs])
        weights = (offset < count) * (1.0 if tiles.weights is None else jnp.asarray(tiles.weights)[tile])
        return jnp.where(weights > 0, weights * values, 0).sum()

    return jax.vmap(sum_tile)(jnp.arange(int(counts.max()))).sum()


def build_solver(call: BatchCall, spec: JeffreysSpec | None, objective: Objective) -> Solver:
    """Return a new solver for the members of `objective`."""
    match call.method:
        case "fisher" if spec:
            return make_fisher_solver(partial(_compute_scoring_information, spec))
        case "optax" if isinstance(objective, TiledData):
            return make_optax_solver(call.options.method, partial(_compute_member_loglik, objective))
        case "lbfgs" | "gradient":
            return make_lbfgs_solver(has_memory=call.method == "lbfgs")
    return BATCHED_SOLVERS[call.method]


def compute_expected_covariances(
    call: BatchCall, spec: JeffreysSpec, chunk: BatchChunk, criterion: Objective, solution: Solution
) -> tuple[Array, HostArray]:
    """Return the whitened covariances, and the members that have an estimate but a density that cannot be summed."""
    solution = map_arrays(np.asarray, solution)
    matrices = np.full(solution.inverse_factor.shape, np.nan)
    members = np.flatnonzero(np.isfinite(solution.inverse_factor).all((1, 2)))
    if not len(members):
        return matrices, members
    solution = take_members(solution, members)
    information = sum_information(chunk.tiles.select_members(members), spec, solution.x, solution.inverse_factor)
    if call.options.terms:  # add the penalty's Hessian, which is the criterion's less the likelihood's
        likelihood = evaluate_unpenalised(criterion.select_members(members), solution)  # type: ignore[arg-type]
        observed = compute_user_information(likelihood, chunk.layout.select_members(members), solution)
        information = information + np.eye(chunk.layout.size) - observed
    inverse = compute_inverse_factor(mask_with_identity(information, ~solution.inverse_factor.any(-2)))
    matrices[members] = inverse @ inverse.mT
    return matrices, members[~np.isfinite(np.asarray(information)).all((1, 2))]
