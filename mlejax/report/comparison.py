"""Several fits side by side, for `mle.compare`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from mlejax.core.errors import InputError
from mlejax.inputs.layout import make_unknown_name_error
from mlejax.records.fit_record import FitRecord
from mlejax.report.grid import Table
from mlejax.report.tables import build_frame
from mlejax.report.wald_format import (
    compute_wald_columns,
    describe_covariance,
    format_error_cells,
    format_estimate_cells,
    format_fit_statistics,
    get_fit_statistics,
    get_testable_mask,
    has_estimate,
)

if TYPE_CHECKING:
    import pandas as pd

type Terms = Iterable[str] | Mapping[str, str]

STAR_LEVELS = 0.1, 0.05, 0.01  # an estimate gets a star for each level that its two-sided p-value is below


@dataclass(frozen=True, repr=False)
class Comparison(Table):
    """The table of `mle.compare`. It prints as text, shows as HTML in a notebook, and has `to_latex()`."""

    _: KW_ONLY
    _fits: Mapping[str, FitRecord]
    _entry_indices: Mapping[str, Mapping[str, int]]  # for each fit, the index of the entry under each row label

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """Return the unrounded numbers, with a row for each fit and each of its selected terms.

        Args:
            level: The confidence level of `conf_low` and `conf_high`.

        Returns:
            The columns `model` and `status`, those of `Fit.to_frame`, and the fit's `nobs`, `nparams`, `loglik`,
            `aic` and `bic`. For a wide table, use `frame.pivot(index="term", columns="model", values="estimate")`.
        """
        import pandas as pd

        frames = []
        for name, fit in self._fits.items():
            indices = self._entry_indices[name]
            frame = build_frame(fit, level).iloc[list(indices.values())]
            frame.insert(0, "status", fit.status)
            frame.insert(0, "model", name)
            frames.append(frame.assign(term=list(indices), **get_fit_statistics(fit)))
        return pd.concat(frames, ignore_index=True)


def _read_fits(fits: Iterable[FitRecord] | Mapping[object, FitRecord]) -> dict[str, FitRecord]:
    pairs = list(fits.items() if isinstance(fits, Mapping) else ((f"({i})", fit) for i, fit in enumerate(fits, 1)))
    if not pairs or not all(isinstance(fit, FitRecord) for _, fit in pairs):
        raise InputError("compare takes a list of fits, or a dict of them by name, such as {'full': fit}.")
    if len(named_fits := {str(name): fit for name, fit in pairs}) < len(pairs):
        raise InputError(f"The names of the fits must be distinct as text, but they are {[name for name, _ in pairs]}.")
    return named_fits


def _select_terms(fits: Iterable[FitRecord], terms: Terms | None) -> dict[str, str]:
    """Return the row label of each selected entry name, in the order of the rows."""
    layouts = [fit.estimates.layout for fit in fits]
    names = list(dict.fromkeys(name for layout in layouts for name in layout.names))
    terms = names if terms is None else [terms] if isinstance(terms, str) else terms
    if not isinstance(terms, Iterable):
        raise InputError(f"terms must be a list of names, or a dict from names to row labels, not {terms!r}.")
    labels: dict[str, str] = {}
    for term, label in terms.items() if isinstance(terms, Mapping) else ((term, term) for term in terms):
        if not (matching := [layout for layout in layouts if isinstance(term, str) and term in layout.name_indices]):
            raise make_unknown_name_error(term, names)
        for name in (layout.names[index] for layout in matching for index in layout.get_entry_indices(term)):
            if name == term or name not in labels:  # an entry's own label takes precedence over its leaf's
                labels[name] = f"{label}{name.removeprefix(term)}"
    return labels


def _find_entry_indices(fit_name: str, fit: FitRecord, labels: Mapping[str, str]) -> dict[str, int]:
    indices = {name: index for index, name in enumerate(fit.names)}
    pairs = [(label, indices[name]) for name, label in labels.items() if name in indices]
    if repeated := [label for label, count in Counter(label for label, _ in pairs).items() if count > 1]:
        raise InputError(f"terms gives the label {repeated[0]!r} to two entries of the fit {fit_name}. Rename one.")
    return dict(pairs)


def _format_cells(fit: FitRecord, has_stars: bool) -> list[tuple[str, str]]:
    """Return the estimate and the standard error of each entry."""
    estimates = format_estimate_cells(fit)
    if has_stars:
        p_values = compute_wald_columns(fit, 0.95)["p_value"]
        star_counts = get_testable_mask(fit) * sum(p_values < level for level in STAR_LEVELS)
        estimates = [type(cell)(cell + "*" * count) for cell, count in zip(estimates, star_counts, strict=True)]
    return list(zip(estimates, (type(cell)(f"({cell})") for cell in format_error_cells(fit)), strict=True))


def _iterate_notes(fits: Mapping[str, FitRecord], has_stars: bool) -> Iterator[str]:
    names_by_covariance = defaultdict(list)
    for name, fit in fits.items():
        names_by_covariance[describe_covariance(fit)].append(name)
    for description, names in names_by_covariance.items():
        scope = f" for {', '.join(names)}" if len(names_by_covariance) > 1 else ""
        yield f"Standard errors in parentheses{scope}: {description}."
    if has_stars:
        legend = ", ".join(f"{'*' * count} p<{level}" for count, level in enumerate(STAR_LEVELS, 1))
        yield f"{legend}, by two-sided z tests of 0. An entry whose constraint excludes 0 is not tested."
    if len({format_fit_statistics(fit)["Observations"] for fit in fits.values()}) > 1:
        yield "The numbers of observations differ, so the log-likelihoods, AIC and BIC cannot be compared."
    for name, fit in fits.items():
        if fit.estimates.estimator.kinds:
            yield f"{name}: {fit.estimates.estimator.title}."
        if fit.estimates.weights != "none":
            yield f"{name} has {fit.estimates.weights} weights."
        if not has_estimate(fit):
            yield f"{name} is not a maximum: its values are the last point reached, not estimates."


def build_comparison(
    fits: Iterable[FitRecord] | Mapping[object, FitRecord], terms: Terms | None, has_stars: bool
) -> Comparison:
    """Return the table of `mle.compare`."""
    if not isinstance(has_stars, bool):
        raise InputError(f"stars must be True or False, not {has_stars!r}.")
    named_fits = _read_fits(fits)
    labels = _select_terms(named_fits.values(), terms)
    entry_indices = {name: _find_entry_indices(name, fit, labels) for name, fit in named_fits.items()}
    columns = []
    for name, fit in named_fits.items():
        cells = _format_cells(fit, has_stars)
        columns.append({label: cells[index] for label, index in entry_indices[name].items()})
    term_rows = [
        ["" if line else label, *(column.get(label, ("", ""))[line] for column in columns)]
        for label in dict.fromkeys(labels.values())
        for line in (0, 1)
    ]
    statistics = [format_fit_statistics(fit) | {"Status": fit.status} for fit in named_fits.values()]
    headings = max(statistics, key=len)
    statistic_rows = [[heading, *(column.get(heading, "") for column in statistics)] for heading in headings]
    return Comparison(
        ["", *named_fits],
        [rows for rows in (term_rows, statistic_rows) if rows],
        notes=list(_iterate_notes(named_fits, has_stars)),
        _fits=named_fits,
        _entry_indices=entry_indices,
    )
