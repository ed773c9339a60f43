"""The log-likelihood on a grid in some entries, with the other parameters held at their estimates."""

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import HostArray, evaluate_values
from mlejax.inputs.layout import ParameterLayout
from mlejax.records.fit_record import FitRecord

GRID_RADIUS = 3.5  # in standard errors
ZERO_TOLERANCE = 1e-6  # an estimate this small, with no standard error, gives no scale for the grid
PROJECTION_DECIMALS = 12  # rounding the projection gives exact zeros, whatever the other entries' units
RANK_TOLERANCE = 1e-9  # for a block of that projection, whose entries are at most 1


def _compute_directions(layout: ParameterLayout, entry_indices: list[int]) -> HostArray:
    """Return, for each entry, the smallest change of all values that moves it by 1 and satisfies the constraints."""
    basis = np.linalg.qr(layout.get_tangent_directions())[0]
    rows = (basis[entry_indices] @ basis.T).round(PROJECTION_DECIMALS)
    if np.linalg.matrix_rank(rows[:, entry_indices], RANK_TOLERANCE) < len(entry_indices):
        names = " and ".join(f"'{layout.names[index]}'" for index in entry_indices)
        raise InputError(f"The log-likelihood cannot be drawn in {names}: each name must be free to move by itself.")
    return np.linalg.solve(rows[:, entry_indices], rows)


def compute_loglik_slice(
    fit: FitRecord, entry_indices: list[int], point_count: int
) -> tuple[list[HostArray], HostArray]:
    """Return the grid's axes, and the log-likelihood on it, which is NaN outside the constraints and the support."""
    estimates, problem = fit.estimates, fit.get_problem()
    layout, centre = estimates.layout, fit.flat_params[entry_indices]
    errors = np.hypot.reduce(estimates.compute_reported_factor()[entry_indices], axis=-1, initial=0)
    radii = np.where(errors > 0, GRID_RADIUS * errors, np.where(abs(centre) > ZERO_TOLERANCE, abs(centre) / 2, 1))
    offsets = np.linspace(-radii, radii, point_count, axis=-1)
    steps = np.stack(np.meshgrid(*offsets, indexing="ij"), -1).reshape(-1, len(entry_indices))
    moved_x = layout.compute_coordinates(fit.flat_params + steps @ _compute_directions(layout, entry_indices))
    x = np.tile(estimates.solution.x, (len(steps), 1))
    for coordinates, entries in zip(layout.coordinate_slices, layout.entry_slices, strict=True):
        # Another leaf may be on an open boundary, where its transform has no inverse.
        if any(entries.start <= index < entries.stop for index in entry_indices):
            x[:, coordinates] = moved_x[:, coordinates]
    loglik, is_feasible = np.full(len(x), np.nan), np.isfinite(x).all(-1)
    if is_feasible.any():
        loglik[is_feasible] = evaluate_values(problem.criterion, x[None, is_feasible])[0] * estimates.weight_scale
    loglik[np.isinf(loglik)] = np.nan
    return list(centre[:, None] + offsets), loglik.reshape([point_count] * len(entry_indices))
