"""Wald intervals of the named entries, and their coverage in a Monte Carlo study."""

import numpy as np

from mlejax.core.types import HostArray, Params
from mlejax.inputs.layout import ParameterLayout
from mlejax.records.batch_record import StudyRecord
from mlejax.variance.wald import compute_critical_value, shift_within_range


def compute_wald_bounds(
    layout: ParameterLayout, values: HostArray, errors: HostArray, z: float
) -> tuple[HostArray, HostArray]:
    """Return the endpoints of the Wald intervals of flat entries, which may have a leading member axis."""
    limits = layout.open_range
    return shift_within_range(values, -z * errors, *limits), shift_within_range(values, z * errors, *limits)


def compute_coverage(study: StudyRecord) -> Params:
    """Return the fraction of the replicates' 95% Wald intervals that contain the truth, shaped like `start`."""
    fits, truth = study.fits, study.flat_truth
    low, high = compute_wald_bounds(fits.estimates.layout, fits.flat_params, fits.flat_se, compute_critical_value(0.95))
    return study.unflatten(study.average(np.where(np.isnan(low + high), np.nan, (low <= truth) & (truth <= high))))
