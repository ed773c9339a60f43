"""The public functions of results: tests, comparison tables and loading."""

import os
from collections.abc import Hashable, Iterable, Mapping

from mlejax.api.results import Fit, Fits, get_record
from mlejax.core.jax_compat import apply_default_options
from mlejax.core.types import Params
from mlejax.inference.lr_test import run_lr_test
from mlejax.inference.results import Test
from mlejax.inference.score_test import run_score_test
from mlejax.records.fit_record import FitRecord
from mlejax.report.comparison import Comparison, Terms, build_comparison
from mlejax.report.storage import load_record


@apply_default_options
def lr_test[Result: (Fit, Fits)](restricted: Result, full: Result) -> Test:
    """Test a model against a larger one that contains it, by the likelihood ratio.

    The statistic is 2(`full.loglik` − `restricted.loglik`). Its reference distribution is χ²(df), for the difference df
    in `nparams`, or ½χ²(df − 1) + ½χ²(df) where the restricted model lies on one boundary of the full one. Where the
    nesting cannot be checked, as for loaded fits of different likelihood functions, there is a `FitWarning`.

    Args:
        restricted: The fit of the smaller model, or many such fits.
        full: The fit of the larger model to the same data, or many such fits with the same labels.

    Returns:
        The test. For many fits it has a member axis, with NaN where either fit has no log-likelihood.

    Raises:
        InputError: A fit failed; the data or the members differ; the full model does not reproduce the restricted one;
            or the statistic is not chi-squared, because of sampling weights, a robust covariance, several boundaries
            or a parameter that has no effect under the null hypothesis.
    """
    return run_lr_test(get_record(restricted), get_record(full))


@apply_default_options
def score_test(restricted: Fit, full_start: Params) -> Test:
    """Test the fixed entries of a fit by the score (Lagrange multiplier) test, without fitting the full model.

    The statistic is g′Vg, for the full model's score g and covariance V at the restricted estimate. V is of the kind
    that `restricted` has; a robust kind gives the generalised score statistic.

    Args:
        restricted: A fit in which the tested entries are fixed at their null values.
        full_start: A `start` with the same leaves, in which those entries are free.

    Raises:
        InputError: The fit has no smooth maximum or no data; `full_start` frees nothing or has other leaves; or the
            variance of the score is not positive definite.
    """
    return run_score_test(get_record(restricted), full_start)


def compare(
    fits: Iterable[Fit] | Mapping[Hashable, Fit], *, terms: Terms | None = None, stars: bool = False
) -> Comparison:
    """Tabulate several fits side by side, with their standard errors, AIC and BIC.

    Args:
        fits: A list of fits, or a dict of them by name. Entries with the same name share a row.
        terms: The names to show, in order, or a dict from names to row labels, such as `{"beta[age]": "Age"}`. The
            name of a leaf stands for all its entries. Entries of different fits with the same label share a row.
        stars: Whether to mark two-sided p-values below 0.1, 0.05 and 0.01 with one, two and three stars.

    Returns:
        A table that prints as text, shows as HTML in a notebook, and has `to_latex()` and `to_frame()`.

    Raises:
        InputError: An item is not a `Fit`, no fit has one of the `terms`, or two entries of a fit share a label.
    """
    if isinstance(fits, Mapping):
        return build_comparison({name: get_record(fit) for name, fit in fits.items()}, terms, stars)
    return build_comparison(map(get_record, fits) if isinstance(fits, Iterable) else [], terms, stars)


def load(path: str | os.PathLike) -> Fit | Fits:
    """Read a result that `save` wrote. Loading runs no code from the file.

    Args:
        path: The file, in any format version up to the current one.

    Returns:
        A `Fit` or `Fits` that prints, tabulates and does Wald inference. It holds neither the likelihood nor the
        data, and its `params` are nested dicts, whatever pytree `start` was.

    Raises:
        InputError: The file is damaged, is not a saved result, or was written by a newer mlejax.
    """
    record = load_record(path)
    return Fit(record) if isinstance(record, FitRecord) else Fits(record)
