"""`Test`: the result of a hypothesis test, on one fit or on each member of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.tree import make_readonly
from mlejax.core.types import HostArray
from mlejax.records.fit_record import FitRecord
from mlejax.records.result_record import ResultRecord

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Test:
    """A test of a null hypothesis.

    Attributes:
        statistic: The test statistic. For many fits it is an array, with NaN for a member that has no test.
        df: The number of restrictions.
        p_value: The p-value, shaped like `statistic`.
        method: The name of the test, with any adjustment and any reference distribution other than chi-squared.
        labels: The members' labels, or None for one fit.
    """

    __test__: ClassVar[bool] = False  # pytest collects classes whose names start with "Test"

    statistic: float | HostArray
    df: int
    p_value: float | HostArray
    method: str = ""
    labels: Sequence | None = field(default=None, compare=False)

    def to_frame(self) -> pd.DataFrame:
        """Return a pandas table of `statistic`, `df` and `p_value`; for many fits, with each member's `label`."""
        import pandas as pd

        keys = {} if self.labels is None else {"label": pd.Series(self.labels).array}
        columns = {"statistic": np.atleast_1d(self.statistic), "df": self.df, "p_value": np.atleast_1d(self.p_value)}
        return pd.DataFrame(keys | columns)

    def __repr__(self) -> str:
        heading = f"{self.method}: " if self.method else ""
        if self.labels is not None:
            tested_count = np.count_nonzero(~np.isnan(self.statistic))
            return f"<Test {heading}df {self.df}, for {tested_count:,} of {len(self.labels):,} members>"
        return f"<Test {heading}statistic {self.statistic:.6g}, df {self.df}, p-value {self.p_value:.4g}>"


def compute_chi_squared_tail(statistic: HostArray | float, df: int) -> HostArray:
    """Return P(χ²(`df`) ≥ `statistic`). χ²(0) is the point mass at 0."""
    from scipy.special import chdtrc, erfc

    if df == 1:  # the usual case, in which `erfc` is much faster
        return erfc(np.sqrt(statistic / 2))
    return chdtrc(df, statistic) if df else np.heaviside(-statistic, 1.0)


def make_chi_squared_test(
    statistic: HostArray | float,
    df: int,
    method: str,
    labels: Sequence | None = None,
    is_on_boundary: HostArray | bool = False,
) -> Test:
    """Return the test that refers `statistic` to χ²(df), or to ½χ²(df − 1) + ½χ²(df) where `is_on_boundary`."""
    p_value = compute_chi_squared_tail(statistic, df)
    if np.any(is_on_boundary):
        p_value = np.where(is_on_boundary, (compute_chi_squared_tail(statistic, df - 1) + p_value) / 2, p_value)
    if labels is None:
        return Test(float(statistic), int(df), float(p_value), method)
    return Test(make_readonly(statistic), int(df), make_readonly(p_value), method, labels)


def make_singular_error(fit: ResultRecord, restriction_count: int) -> InputError:
    return InputError(
        f"Under this covariance ({fit.covariance.description}) the {restriction_count} restrictions have a singular "
        "variance, as they do when there are no more clusters than restrictions. Test fewer at once."
    )


def make_status_error(fit: FitRecord, name: str) -> InputError:
    return InputError(f"{name} has the status '{fit.status}', so the test does not apply. {fit.message}")
