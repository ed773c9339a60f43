"""Results as pandas tables and as LaTeX."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mlejax.records.batch_record import BatchRecord
from mlejax.records.fit_record import FitRecord
from mlejax.report.grid import Table
from mlejax.report.wald_format import (
    compute_wald_columns,
    describe_covariance,
    describe_interval_scales,
    format_error_cells,
    format_estimate_cells,
    format_fit_statistics,
    format_wald_cells,
)

if TYPE_CHECKING:
    import pandas as pd


def build_frame(fit: FitRecord, level: float) -> pd.DataFrame:
    """Return a row for each entry."""
    import pandas as pd

    return pd.DataFrame({"term": fit.names, **compute_wald_columns(fit, level)})


def build_batch_frame(fits: BatchRecord, level: float) -> pd.DataFrame:
    """Return a row for each member and entry."""
    import pandas as pd

    member_indices, entry_indices = np.divmod(np.arange(len(fits) * len(fits.names)), len(fits.names))
    keys = {
        "label": pd.Series(fits.labels).array[member_indices],
        "status": fits.status[member_indices],
        "term": pd.Series(fits.names).array[entry_indices],
    }
    return pd.DataFrame(keys | {name: column.ravel() for name, column in compute_wald_columns(fits, level).items()})


def format_latex(fit: FitRecord) -> str:
    """Return a `tabular` of the estimates under the current covariance."""
    columns = {"": fit.names, "Estimate": format_estimate_cells(fit), "Std. error": format_error_cells(fit)}
    columns |= format_wald_cells(fit, 0.95)
    statistic_rows = [[*pair] + [""] * (len(columns) - 2) for pair in format_fit_statistics(fit).items()]
    notes = [f"Standard errors: {describe_covariance(fit)}.", *describe_interval_scales(fit)]
    if fit.status != "converged":
        notes.append(f"Status: {fit.status}. {fit.message}")
    return Table(list(columns), [list(zip(*columns.values(), strict=True)), statistic_rows], notes=notes).to_latex()
