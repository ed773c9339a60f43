"""The Wald test, for one fit or a batch."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.core.linalg import dot, get_diagonal
from mlejax.core.types import HostArray, Params
from mlejax.inference.delta import Linearise, build_parameter_linearise, linearise_at_estimate
from mlejax.inference.results import Test, make_chi_squared_test, make_singular_error, make_status_error
from mlejax.inputs.start import align_values
from mlejax.records.fit_record import FitRecord
from mlejax.records.result_record import ResultRecord

type Restriction = Callable[[Params], object] | Mapping[str, ArrayLike]

_REDUNDANT_NORM = 1e-12  # of a restriction's part that is orthogonal to the earlier ones, relative to its terms
_SINGULAR_VARIANCE = 1e-10  # of such a part, relative to the largest whitened variance


def _read_null_values(fit: ResultRecord, null_values: Mapping[str, ArrayLike]) -> tuple[Linearise, list[str]]:
    """Return the restrictions that the named entries or leaves have these values, and a description of each."""
    layout, indices, values = fit.estimates.layout, list[int](), list[float]()
    labels = {leaf.name: leaf.labels for leaf in layout.leaves}
    for name, value in null_values.items():
        entries = layout.get_entry_indices(name)
        try:
            values += np.broadcast_to(np.ravel(align_values(value, labels.get(name))), len(entries)).tolist()
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The null value of '{name}' must be a number for each entry, not {value!r}: {error}."
            ) from error
        if not np.isfinite(values[-len(entries) :]).all():
            raise InputError(f"The null value of '{name}' is not finite: {value!r}.")
        indices += entries
    if not indices:
        raise InputError("There is no restriction to test: give a dict such as {'beta[1]': 0}.")
    jacobian = np.array(indices)[:, None] == np.flatnonzero(layout.estimated_mask)
    descriptions = [f"on '{layout.names[index]}'" for index in indices]
    return lambda _, scales: (fit.flat_params[..., indices] - values, jacobian * scales[..., None, :]), descriptions


def _orthogonalise(rows: HostArray, values: HostArray, metric: HostArray | None) -> HostArray:
    """Orthonormalise `rows` in place by modified Gram-Schmidt, apply the same operations to `values`, return the norms.

    The inner product is that of `metric`, or the Euclidean one. The loop is over restrictions, not over members.
    """
    norms = np.empty(values.shape)
    for index in range(values.shape[-1]):
        row = rows[..., index, :]
        dual = row if metric is None else np.einsum("...ij,...j->...i", metric, row)
        norm = norms[..., index] = np.sqrt(np.maximum(dot(row, dual), 0))
        projections = dot(rows[..., index + 1 :, :], (dual / norm[..., None])[..., None, :])
        row /= norm[..., None]
        values[..., index] /= norm
        rows[..., index + 1 :, :] -= projections[..., None] * row[..., None, :]
        values[..., index + 1 :] -= projections * values[..., index, None]
    return norms


@np.errstate(all="ignore")
def run_wald_test(fit: ResultRecord, restriction: Restriction) -> Test:
    """Return the Wald test. In a batch, a member without a valid test gets NaN; a defect of all members is raised."""
    if isinstance(fit, FitRecord) and np.isnan(fit.flat_se).all() and fit.status not in ("converged", "boundary"):
        raise make_status_error(fit, "The fit")
    descriptions = None
    if isinstance(restriction, Mapping):
        linearise, descriptions = _read_null_values(fit, restriction)
    else:
        linearise, _ = build_parameter_linearise(fit, restriction, "The restriction")
    values, jacobian, factor = linearise_at_estimate(fit, linearise)
    count = values.shape[-1]
    descriptions = descriptions or [f"at position {index}" for index in range(count)]

    term_sizes = np.einsum("...ij->...i", abs(jacobian))  # a sum that is tiny beside its terms is rounding error
    term_sizes = np.where(term_sizes > 0, term_sizes, 1)
    rows, values = jacobian @ factor / term_sizes[..., None], values / term_sizes
    has_no_error = np.isnan(rows).any(-1)
    is_valid = ~has_no_error.any(-1)
    if isinstance(fit, FitRecord) and not is_valid:
        raise InputError(
            f"The restriction {descriptions[has_no_error.argmax()]} has no standard error: it is not finite at the "
            "estimate, or involves a parameter on a boundary. For a null value on a boundary, use mle.lr_test."
        )

    is_redundant = ~(_orthogonalise(rows, values, None) >= _REDUNDANT_NORM)
    if is_valid.any() and is_redundant[is_valid].any(-1).all():
        raise InputError(
            f"The restriction {descriptions[is_redundant[is_valid][0].argmax()]} is redundant: it follows from those "
            "before it or from a constraint, or depends on no parameter that was estimated. Leave it out."
        )
    is_valid &= ~is_redundant.any(-1)

    if (metric := fit.covariance.whitened_covariance) is not None:
        largest_variance = (get_diagonal(metric) * factor.any(-2)).max(-1, keepdims=True)
        is_regular = (_orthogonalise(rows, values, metric) ** 2 > _SINGULAR_VARIANCE * largest_variance).all(-1)
        if is_valid.any() and not is_regular[is_valid].any():
            raise make_singular_error(fit, count)
        is_valid &= is_regular
    statistic = np.where(is_valid, dot(values, values), np.nan)
    return make_chi_squared_test(statistic, count, f"Wald ({fit.cov_type})", fit.member_labels)
