"""From the variables of a formula to its matrices.

formulaic parses the formula and builds the columns from the values of its factors. The factors are evaluated here,
so that their rows are aligned and their missing values are found before anything is encoded.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS
from formulaic.utils.cast import as_columns
from formulaic.utils.stateful_transforms import stateful_eval, stateful_transform

from mlejax.core.backend import get_memory_limit
from mlejax.core.errors import InputError
from mlejax.core.types import Data, HostArray
from mlejax.inputs.columns import Column
from mlejax.inputs.containers import NonNumericError
from mlejax.inputs.fingerprint import compute_fingerprint
from mlejax.inputs.formula_factors import AS_FLOAT, AS_LABEL, FormulaFactor, compile_factor, find_names, parse_factor
from mlejax.inputs.formula_table import align_rows, check_levels, convert_like, read_formula_data, read_formula_table
from mlejax.inputs.lazy_dict import UnknownColumnError
from mlejax.inputs.origins import DesignOrigin, register_origin

_REFERENCE_ROW_COUNT = 32  # rows of the original table that are encoded again with any new rows, as a check
_REFERENCE_TOLERANCE = 1e-10  # relative to the largest entry of a column; allows another order of summation
# The results of pandas' `infer_dtype` that are a category only inside `C`. A mix is usually a typo among numbers.
_NON_LABEL_CONTENTS = ("mixed", "mixed-integer", "complex", "datetime", "datetime64", "timedelta", "timedelta64")
_ROW_INDEX = "_row_index"  # the identifier of the variables' index in the code of a factor


def _ignore_missing_rows(transform: Callable) -> Callable:
    """Return the stateful `transform`, with its state (a mean, knots) computed from the rows that have no NaN."""

    @stateful_transform
    def apply_transform(data: Data, *args: Data, _state: dict, _context: Mapping, **options: Data) -> Data:
        aligned = align_rows(data, _context[_ROW_INDEX]) if isinstance(data, pd.Series) else None
        values = np.asarray(data if aligned is None else aligned, float)
        if not _state:
            transform(values[~np.isnan(values).reshape(len(values), -1).any(1)], *args, _state=_state, **options)
        return transform(values, *args, _state=_state, **options)

    return apply_transform


_STATEFUL_NAMES = ("center", "scale", "standardize", "bs", "cc", "cr", "cs", "poly")
_FUNCTIONS = TRANSFORMS | {name: _ignore_missing_rows(TRANSFORMS[name]) for name in _STATEFUL_NAMES}
_FUNCTIONS["exp10"] = lambda exponent: 10.0**exponent  # formulaic's own is exponent ** 10


class FactorResult(NamedTuple):
    """The values of a factor: a Series of labels, or floats with a column for each basis function."""

    values: pd.Series | HostArray
    metadata: Data  # formulaic's instructions for encoding the values
    null_masks: dict[str, HostArray]  # the missing rows, by the text of the variable or expression that is null

    def select_rows(self, row_mask: HostArray) -> FactorValues:
        """Return the values in `row_mask`, for formulaic."""
        values = self.values if row_mask.all() else self.values[row_mask]
        return FactorValues(values.reset_index(drop=True) if isinstance(values, pd.Series) else values, self.metadata)


def _convert_result(expression: str, result: Data, index: pd.Index) -> FactorResult:
    """Return what a factor evaluated to as labels or floats, with the rows in the order of `index`."""
    wrapped = FactorValues(result)
    metadata, values = wrapped.__formulaic_metadata__, wrapped.__wrapped__
    if isinstance(values, pd.Series | pd.DataFrame) and (aligned := align_rows(values, index)) is not None:
        values = aligned
    if isinstance(values, dict | pd.DataFrame):
        columns = as_columns(values)
        metadata, values = metadata.replace(column_names=tuple(columns)), np.column_stack([*columns.values()])
    if np.shape(values)[:1] != (len(index),):
        raise InputError(f"`{expression}` has shape {np.shape(values)}, but the table has {len(index)} rows.")
    is_categorical = isinstance(getattr(values, "dtype", None), pd.CategoricalDtype | pd.StringDtype)
    if metadata.kind is not Factor.Kind.CATEGORICAL and not is_categorical:
        column = Column(expression, values)
        try:
            numbers = np.asarray(column.values, float)
            null_mask = np.isnan(numbers).reshape(len(index), -1).any(1)
            return FactorResult(numbers, metadata.replace(kind=Factor.Kind.NUMERICAL), {expression: null_mask})
        except NonNumericError as error:
            content = pd.api.types.infer_dtype(np.ravel(column.raw))
            if column.raw.ndim > 1 or content in _NON_LABEL_CONTENTS:
                raise InputError(
                    f"'{expression}' holds {content} values, which are neither all numbers nor labels. Convert them, "
                    f"or write C({expression}) for a category."
                ) from error
    if metadata.kind is not Factor.Kind.CATEGORICAL:
        metadata = metadata.replace(kind=Factor.Kind.CATEGORICAL, spans_intercept=True)
    labels = pd.Series(values)
    return FactorResult(labels, metadata, {expression: labels.isna().to_numpy()})


def find_missing_rows(results: Iterable[FactorResult], row_count: int) -> HostArray:
    """Return the mask of the rows in which any of `results` is missing."""
    missing_mask: HostArray = np.zeros(row_count, bool)
    for null_mask in (mask for result in results for mask in result.null_masks.values()):
        missing_mask |= null_mask
    return missing_mask


def _check_complete(results: Iterable[FactorResult], row_mask: HostArray, remedy: str) -> None:
    for result in results:
        for text, null_mask in result.null_masks.items():
            if len(rows := np.flatnonzero(null_mask & row_mask)):
                raise InputError(f"`{text}` has a missing value in row {rows[0]}. {remedy}")


_KEEP_REMEDY = "Pass missing='keep' to mle.design and missing='drop' to the fit, or fill it in."


@dataclass(frozen=True, eq=False)
class FormulaEncoder:
    """One side of a formula, with the levels, means and knots of the table that it was first applied to."""

    spec: formulaic.ModelSpec
    factors: dict[str, FormulaFactor]  # by their text in the formula
    constants: dict[str, Data]
    numeric_names: frozenset[str]
    transform_state: dict[str, dict] = field(default_factory=dict)
    reference_variables: pd.DataFrame = field(default_factory=pd.DataFrame)  # a few complete rows of that table
    reference_matrix: HostArray = field(default_factory=lambda: np.zeros((0, 0)))  # their encoding

    @property
    def variable_names(self) -> set[str]:
        """The variables that this side reads."""
        return set[str]().union(*(factor.variable_names for factor in self.factors.values()))

    @property
    def categorical_names(self) -> set[str]:
        """The variables that are not numbers, or that a categorical factor reads."""
        states = self.spec.encoder_state
        factors = [factor for text, factor in self.factors.items() if states[text][0] is Factor.Kind.CATEGORICAL]
        return (self.variable_names - self.numeric_names).union(*(factor.variable_names for factor in factors))

    def _bind_variable(self, values: pd.Series, usage: str) -> pd.Series:
        if values.name not in self.numeric_names or usage == AS_LABEL:
            return values
        if values.dtype == object:
            values = pd.Series(Column(values.name, values).widen_values(), values.index, name=values.name)
        return values.astype(float) if usage == AS_FLOAT and values.dtype != bool else values

    def _evaluate_factor(self, expression: str, variables: pd.DataFrame) -> FactorResult:
        factor = self.factors[expression]
        scope = _FUNCTIONS | self.constants | {_ROW_INDEX: variables.index}
        scope |= {key: self._bind_variable(variables[name], usage) for key, (name, usage) in factor.bindings.items()}
        try:
            with np.errstate(all="ignore"):  # a NaN is reported with its row
                result, *checked_values = (
                    stateful_eval(code, scope, {}, self.transform_state, self.spec)
                    for code in (factor.code, *factor.null_checks.values())
                )
        except Exception as error:  # the code is the user's
            raise InputError(f"`{expression}` cannot be evaluated: {type(error).__name__}: {error}") from error
        null_masks = {
            text: np.asarray(pd.isna(values))
            for text, values in zip(factor.null_checks, checked_values, strict=True)
            if np.shape(values) == (len(variables),)
        }
        result = _convert_result(expression, result, variables.index)
        return result._replace(null_masks=null_masks | result.null_masks)

    def evaluate_factors(self, variables: pd.DataFrame) -> dict[str, FactorResult]:
        """Return the values of each factor, by its text in the formula."""
        return {expression: self._evaluate_factor(expression, variables) for expression in self.factors}

    def build_matrix(
        self, results: dict[str, FactorResult], missing_mask: HostArray
    ) -> tuple[HostArray, formulaic.ModelSpec]:
        """Return the matrix, which is NaN in the rows of `missing_mask`, and the spec with the levels that it uses."""
        rows = np.flatnonzero(~missing_mask)
        values = {expression: result.select_rows(~missing_mask) for expression, result in results.items()}
        labels = {text: value.__wrapped__ for text, value in values.items() if isinstance(value, pd.Series)}
        for text, (kind, _) in self.spec.encoder_state.items():
            if text in values and (text in labels) != (kind is Factor.Kind.CATEGORICAL):
                raise InputError(f"`{text}` was {kind.value} in the design, but is not for the new values.")
        for text, series in labels.items():
            if 8 * (level_count := series.nunique()) * len(rows) > get_memory_limit():
                raise InputError(
                    f"`{text}` has {level_count:,} levels, whose dummy columns do not fit in memory. Use mle.absorbed."
                )
        try:
            with warnings.catch_warnings(action="ignore"):  # formulaic only warns of an unseen level
                built = self.spec.get_model_matrix(pd.DataFrame(index=range(len(rows))), values)
        except (formulaic.errors.FormulaicError, TypeError, ValueError, KeyError) as error:
            raise InputError(f"The terms `{self.spec.formula}` cannot be encoded: {error}") from error
        for text, series in labels.items():
            if (levels := built.model_spec.encoder_state[text][1].get("categories")) is not None:
                check_levels(text, series, levels, rows)
        matrix = np.full((len(missing_mask), built.shape[1]), np.nan)
        matrix[~missing_mask] = built.__wrapped__
        return matrix, built.model_spec

    def select_terms(self, names: Iterable[str]) -> tuple[FormulaEncoder, list[int]]:
        """Return the encoder of the terms that read any of `names`, and the indices of their columns."""
        expressions = {text for text, factor in self.factors.items() if not factor.variable_names.isdisjoint(names)}
        terms = [term for term in self.spec.formula if expressions.intersection(f.expr for f in term.factors)]
        indices = [index for term in terms for index in self.spec.term_indices[term]]
        factors = {f.expr: self.factors[f.expr] for term in terms for f in term.factors if f.expr in self.factors}
        spec = self.spec.subset(formulaic.SimpleFormula(terms, _ordering="none"))
        return replace(self, spec=spec, factors=factors, reference_matrix=self.reference_matrix[:, indices]), indices

    def convert_variable(self, name: str, values: pd.Series) -> pd.Series:
        """Return new values of the variable `name` in its original type."""
        return convert_like(values, self.reference_variables[name], name in self.numeric_names)

    def encode_rows(self, variables: pd.DataFrame, required_mask: HostArray, remedy: str) -> HostArray:
        """Return the matrix for new `variables`. A missing value makes its row NaN, or is an error in `required_mask`.

        The reference rows are encoded with the new ones. If their result changes, then a term such as
        `I(x - x.mean())` depends on other rows, and would mean something else for the new rows.
        """
        names, row_count = sorted(self.variable_names), len(variables)
        extended = pd.concat([variables[names], self.reference_variables[names]], ignore_index=True)
        results = self.evaluate_factors(extended)
        matrix, _ = self.build_matrix(results, find_missing_rows(results.values(), len(extended)))
        tolerance = _REFERENCE_TOLERANCE * np.nan_to_num(abs(self.reference_matrix), posinf=0).max(0)
        is_equal = np.isclose(matrix[row_count:], self.reference_matrix, 0, tolerance).all(0)
        if not is_equal.all():
            raise InputError(
                f"The values of `{self.spec.column_names[is_equal.argmin()]}` depend on other rows or on data outside "
                "the table, so they cannot be computed for new values. Use center(), scale() or a column of the table."
            )
        _check_complete(results.values(), np.pad(required_mask, (0, len(extended) - row_count)), remedy)
        return matrix[:row_count]


def _parse_formula(formula: str, column_names: list) -> dict[str, formulaic.SimpleFormula]:
    """Return the right side as "x", and any left side as "y"."""
    if not isinstance(formula, str):
        raise InputError(f"formula must be a string such as 'y ~ x', not {formula!r}.")
    try:
        parsed = formulaic.Formula.from_spec(formula, context={"__formulaic_variables_available__": column_names})
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise InputError(f"The formula {formula!r} cannot be parsed: {error}") from error
    sides = {"y": parsed.lhs, "x": parsed.rhs} if hasattr(parsed, "lhs") else {"x": parsed}
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides.values()):
        raise InputError("The formula has several parts. Call mle.design once for each.")
    return sides


def _get_factors(terms: Iterable[Term]) -> list[Factor]:
    return [factor for term in terms for factor in term.factors if factor.eval_method is not Factor.EvalMethod.LITERAL]


def _register_matrix(
    key: str, matrix: HostArray, encoder: FormulaEncoder, variables: pd.DataFrame, labels: Data
) -> HostArray:
    """Return the entry `key` of the data, with its origin registered. A single response is a vector."""
    array = matrix[:, 0] if key == "y" and matrix.shape[1] == 1 else matrix
    origin = DesignOrigin(encoder, variables, labels, np.isnan(matrix[:, :1]).any(1), compute_fingerprint(array))
    register_origin(array, origin)
    return array


def build_design(
    formula: str, data: Data, context: Mapping[str, Data], keep_missing: bool
) -> tuple[dict[str, HostArray], dict[str, FormulaEncoder]]:
    """Return the arrays "x" and "y" of `formula`, and the encoder of each. `context` holds the caller's variables."""
    table = read_formula_table(data)
    sides = _parse_formula(formula, [name for name in table.names if isinstance(name, str)])
    trees = {factor.expr: parse_factor(factor) for side in sides.values() for factor in _get_factors(side)}
    names = set[str]().union(*map(find_names, trees.values()))
    variables, numeric_names, constants, row_labels = read_formula_data(table, names, context)
    for name in sorted(names.intersection(trees)):
        if name not in variables and name not in constants:
            raise UnknownColumnError(name, table.names)
    if not len(variables):
        raise InputError("There are no rows: the data are empty.")
    constants = {name: value for name, value in constants.items() if value is not TRANSFORMS.get(name, context)}
    factors = {expression: compile_factor(tree, set(variables)) for expression, tree in trees.items()}

    encoders = {}
    for key, side in sides.items():
        side_factors = {factor.expr: factors[factor.expr] for factor in _get_factors(side)}
        for factor in _get_factors(side):
            factor.eval_method = Factor.EvalMethod.LOOKUP  # formulaic then looks up the values computed here
        spec = formulaic.ModelSpec(side, materializer="pandas", na_action="ignore", output="numpy")
        encoders[key] = FormulaEncoder(spec, side_factors, constants, numeric_names)
    results = {key: encoder.evaluate_factors(variables) for key, encoder in encoders.items()}
    if any(isinstance(result.values, pd.Series) for result in results.get("y", {}).values()):
        raise InputError("The response is categorical. Code it as numbers, as in I(1 * (y == 'yes')) ~ x.")
    all_results = [result for side_results in results.values() for result in side_results.values()]
    missing_mask = find_missing_rows(all_results, len(variables))
    if missing_mask.all() or not keep_missing:
        _check_complete(all_results, missing_mask, "No row is complete." if keep_missing else _KEEP_REMEDY)

    complete_rows = np.flatnonzero(~missing_mask)
    reference_rows = complete_rows[:: -(-len(complete_rows) // _REFERENCE_ROW_COUNT)]
    arrays = {}
    for key, encoder in encoders.items():
        matrix, spec = encoder.build_matrix(results[key], missing_mask)
        encoders[key] = replace(
            encoder,
            spec=spec,
            reference_variables=variables.iloc[reference_rows],
            reference_matrix=matrix[reference_rows],
        )
        arrays[key] = _register_matrix(key, matrix, encoders[key], variables, row_labels)
    return arrays, encoders


def encode_table(key: str, encoder: FormulaEncoder, data: Data, keep_missing: bool) -> HostArray:
    """Return the entry `key` of the data for the new table `data`."""
    table, names = read_formula_table(data), sorted(encoder.variable_names)
    for name in names:
        if name not in table.names:
            raise UnknownColumnError(name, table.names)
    variables, _, constants, row_labels = read_formula_data(table, names, {})
    for name in names:
        if name in constants and np.ndim(constants[name]):
            raise InputError(f"`{name}` has shape {np.shape(constants[name])}, but there are {len(variables)} rows.")
        values = variables[name] if name in variables else pd.Series(constants[name], variables.index)
        variables[name] = encoder.convert_variable(name, values)
    matrix = encoder.encode_rows(variables, np.full(len(variables), not keep_missing), _KEEP_REMEDY)
    return _register_matrix(key, matrix, encoder, variables, row_labels)
