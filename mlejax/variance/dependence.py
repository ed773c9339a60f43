"""Covariances for dependent rows: the whitened covariance from a `Cluster` or a `HAC` and the scores."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.core.tree import make_readonly
from mlejax.core.types import Array
from mlejax.inputs.columns import Column
from mlejax.inputs.options import HAC, Cluster
from mlejax.variance.clusters import FEW_CLUSTERS, compute_cluster_codes, compute_cluster_covariance
from mlejax.variance.hac import parse_lags, sum_bartlett, sum_repeated_bartlett


class DependentCovariance(NamedTuple):
    whitened_covariance: Array
    description: str
    warnings: tuple[str, ...] = ()


def get_cluster_ids(kind: Cluster | HAC) -> tuple:
    """Return the ids of `kind`: none, one or two."""
    return () if isinstance(kind, HAC) else (kind.ids,) if kind.ids2 is None else (kind.ids, kind.ids2)


def _get_counted_mask(weights: Array) -> Array:
    return None if weights is None or weights.all() else weights > 0


def resolve_dependence(
    kind: Cluster | HAC, ids: Sequence[Column | ArrayLike], n: int, weights: Array, sampling: bool
) -> Cluster | HAC:
    """Return `kind`, validated, with integer codes for the `ids` or with its number of lags."""
    if isinstance(kind, Cluster):
        return Cluster(
            *(make_readonly(compute_cluster_codes(source, n, _get_counted_mask(weights))[0]) for source in ids)
        )
    if weights is None or sampling:
        return HAC(parse_lags(kind.lags, n if weights is None else int(np.count_nonzero(weights))))
    if (is_fractional := weights != np.round(weights)).any():
        raise InputError(
            "HAC errors repeat each row as often as its frequency weight says, and that of row "
            f"{is_fractional.argmax()} is not an integer. Pass such weights as prob_weights."
        )
    return HAC(parse_lags(kind.lags, int(weights.sum())))


def _iterate_with_weights(chunks: Iterable[Array], weights: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the scores and the weights of the rows with a positive weight."""
    offset = 0
    for chunk in chunks:
        chunk_weights = weights[offset : offset + len(chunk)]
        offset += len(chunk)
        yield (
            (chunk, chunk_weights)
            if chunk_weights.all()
            else (chunk[chunk_weights > 0], chunk_weights[chunk_weights > 0])
        )


def _apply_weights(chunks: Iterable[Array], weights: Array) -> Iterable[Array]:
    return (
        chunks
        if weights is None
        else (chunk * chunk_weights[:, None] for chunk, chunk_weights in _iterate_with_weights(chunks, weights))
    )


def _estimate_clustered(
    kind: Cluster, chunks: Iterable[Array], weights: Array, inverse_factor: Array
) -> DependentCovariance:
    counted = _get_counted_mask(weights)
    groupings = [codes if counted is None else codes[counted] for codes in get_cluster_ids(kind)]
    whitened_covariance, is_repaired = compute_cluster_covariance(
        groupings, _apply_weights(chunks, weights), inverse_factor
    )
    counts = [int(codes.max()) + 1 for codes in groupings]
    description = f"clustered, G = {counts[0]}, times G/(G−1)"
    if len(counts) == 2:
        description = f"two-way clustered, G = {counts[0]} and {counts[1]}, V₁ + V₂ − V₁₂, each times its G/(G−1)"
    warnings = []
    if min(counts) < FEW_CLUSTERS:
        warnings.append(
            f"There are only {min(counts)} clusters. With so few, clustered errors tend to be too small and tests "
            f"reject too often; they need about {FEW_CLUSTERS} or more."
        )
    if is_repaired:
        description += ", repaired to be positive semi-definite"
        warnings.append(
            "The two-way clustered covariance was not positive semi-definite, and has been repaired by setting its "
            "negative eigenvalues to zero. Compare it with the one-way errors."
        )
    return DependentCovariance(whitened_covariance, description, tuple(warnings))


def _estimate_hac(
    lags: int, chunks: Iterable[Array], weights: Array, sampling: bool, inverse_factor: Array
) -> DependentCovariance:
    whitened = (chunk @ inverse_factor for chunk in chunks)
    if weights is None or sampling:
        whitened_covariance = sum_bartlett(_apply_weights(whitened, weights), lags, inverse_factor.shape[1])
    else:
        whitened_covariance = sum_repeated_bartlett(
            _iterate_with_weights(whitened, weights), lags, inverse_factor.shape[1]
        )
    return DependentCovariance(
        whitened_covariance, f"HAC, Bartlett weights, {lags} lag{'s' * (lags != 1)}, no correction"
    )


def compute_resolved_covariance(
    kind: Cluster | HAC, chunks: Iterable[Array], weights: Array, sampling: bool, inverse_factor: Array
) -> DependentCovariance:
    """Return the covariance in the basis of `inverse_factor`'s columns, for a `kind` from `resolve_dependence`."""
    if not (is_free := inverse_factor.any(1)).all():  # the score of a coordinate on a boundary can be infinite
        chunks = (np.where(is_free, chunk, 0) for chunk in chunks)
    with np.errstate(all="ignore"):
        if isinstance(kind, Cluster):
            return _estimate_clustered(kind, chunks, weights, inverse_factor)
        assert kind.lags is not None
        return _estimate_hac(kind.lags, chunks, weights, sampling, inverse_factor)


def compute_dependent_covariance(
    kind: Cluster | HAC,
    ids: Sequence[Column | ArrayLike],
    score_chunks: Iterable[Array],
    weights: Array,
    sampling: bool,
    inverse_factor: Array,
) -> DependentCovariance:
    """Return the whitened covariance from raw ids and unweighted scores, with its description and warnings.

    `weights` are those of the objective, in which sampling weights have a mean of 1.
    """
    chunks = list(score_chunks)
    kind = resolve_dependence(kind, ids, sum(map(len, chunks)), weights, sampling)
    return compute_resolved_covariance(kind, chunks, weights, sampling, inverse_factor)
