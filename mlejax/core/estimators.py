"""The estimators other than plain maximum likelihood, and which inference is valid for each."""

import enum
from typing import NamedTuple

from mlejax.core.errors import InputError
from mlejax.core.types import NOT_COMPUTED, Array


class Feature(enum.Flag):
    """A result or a method of inference that is valid for maximum likelihood, but not for every estimator."""

    LOGLIK = enum.auto()  # `loglik`; NaN otherwise
    INFORMATION_CRITERIA = enum.auto()  # `aic` and `bic`; NaN otherwise
    OBSERVED_COV = enum.auto()  # A⁻¹, and `hessian`
    EXPECTED_COV = enum.auto()  # also Fisher scoring
    OPG_COV = enum.auto()
    SCORES = enum.auto()  # `scores`, robust covariances and the resampling of rows
    PROFILE = enum.auto()  # profiles, contours and plots of the maximised function
    LR_TEST = enum.auto()
    SCORE_TEST = enum.auto()
    INFORMATION_TEST = enum.auto()  # also the summary's comparison of classical and sandwich errors
    PARAMETRIC_BOOTSTRAP = enum.auto()


class EstimatorKind(NamedTuple):
    """One departure from plain maximum likelihood."""

    title: str  # for the summary's caption
    objective_name: str  # what messages call the maximised function
    default_cov: str | None  # None for that of maximum likelihood
    invalid_features: Feature
    reason: str  # why those features are invalid, and what to use


_PENALTY = EstimatorKind(
    "penalised maximum likelihood",
    "penalised log-likelihood",
    None,
    Feature.OPG_COV | Feature.LR_TEST | Feature.SCORE_TEST | Feature.INFORMATION_TEST,
    "The estimate maximises a penalised log-likelihood, so the unpenalised scores do not sum to zero and the "
    "likelihood ratio is not chi-squared. Use 'observed' or 'sandwich' errors, fit.profile or fit.wald_test.",
)

_LAPLACE = EstimatorKind(
    "maximum marginal likelihood, Laplace approximation",
    "marginal log-likelihood",
    None,
    Feature.EXPECTED_COV | Feature.SCORE_TEST | Feature.INFORMATION_TEST,
    "It needs independent rows, and random effects make the rows of a group dependent. Use 'observed' or 'sandwich' "
    "errors, fit.profile, fit.wald_test or mle.lr_test.",
)

# The keys are a part of the file format.
ESTIMATOR_KINDS = {
    "penalty": _PENALTY,
    "jeffreys": _PENALTY._replace(title="maximum likelihood with the Jeffreys penalty", default_cov="expected"),
    "extra_loglik": EstimatorKind(
        "maximum likelihood with an extra term",
        "log-likelihood",
        None,
        Feature.SCORES | Feature.OPG_COV | Feature.EXPECTED_COV | Feature.INFORMATION_TEST
        | Feature.PARAMETRIC_BOOTSTRAP,
        "The extra_loglik term belongs to no observation, so the rows' scores and resampled rows omit its variance. "
        "Use 'observed' errors, fit.profile or mle.lr_test.",
    ),
    "laplace": _LAPLACE,
    "quadrature": _LAPLACE._replace(title="maximum marginal likelihood, adaptive Gauss-Hermite quadrature"),
    "single_block": EstimatorKind(
        "one block of effects",
        "log-likelihood",
        None,
        Feature.SCORES | Feature.OPG_COV,
        "It treats each independent block of random effects as one contribution, and here all effects form one block, "
        "as crossed effects, a time series and REML do. Use 'observed' errors, fit.profile or "
        "fit.bootstrap(kind='parametric').",
    ),
    "shared_density_terms": EstimatorKind(
        "a density that is not split by level",
        "log-likelihood",
        None,
        Feature.SCORES | Feature.OPG_COV,
        "It needs the score of each block of random effects, and a term of a log_density, such as -m * log(sd), "
        "belongs to no block. Return one value for each level from log_density, as norm.logpdf(u, 0, sd) does.",
    ),
    "absorbed": EstimatorKind(
        "maximum likelihood with absorbed effects",
        "log-likelihood",
        None,
        Feature.EXPECTED_COV | Feature.OPG_COV | Feature.SCORE_TEST | Feature.INFORMATION_TEST,
        "It would need the scores or the expected information of every absorbed level. Use 'observed', 'sandwich' or "
        "mle.Cluster errors, fit.profile, fit.wald_test or mle.lr_test.",
    ),
    "two_step": EstimatorKind(
        "two-step estimator",
        "log-likelihood",
        "sandwich",
        ~(Feature.LOGLIK | Feature.SCORES),
        "It would treat the mle.estimated leaves as known, and omit the first stage's sampling error. Use "
        "'sandwich', mle.Cluster or mle.HAC errors, fit.wald_test or fit.bootstrap().",
    ),
    "gmm": EstimatorKind(
        "generalised method of moments",
        "GMM objective -g'Wg",
        "sandwich",
        ~Feature.SCORES,
        "Moment conditions define no likelihood. Use 'sandwich', mle.Cluster or mle.HAC errors, fit.wald_test, "
        "fit.j_test or fit.bootstrap().",
    ),
}  # fmt: skip


_STATISTIC_NAMES = {
    **dict.fromkeys(("penalty", "jeffreys"), ("penalty", "parameter_offset")),
    **dict.fromkeys(("laplace", "quadrature"), ("block_count", "flat_effect_count", "flat_design_checksum")),
    "absorbed": ("parameter_offset", "absorbed_count"),
}


class EstimatorSpec(NamedTuple):
    """How a result was estimated: keys of `ESTIMATOR_KINDS`, or none for plain maximum likelihood."""

    kinds: tuple[str, ...] = ()

    def add_kind(self, kind: str) -> "EstimatorSpec":
        """Return the estimator that is also of `kind`."""
        return EstimatorSpec((*self.kinds, kind))

    @property
    def _entries(self) -> list[EstimatorKind]:
        return [ESTIMATOR_KINDS[kind] for kind in self.kinds]

    @property
    def title(self) -> str:
        """The estimator's name, with a capital letter."""
        title = "; ".join(entry.title for entry in self._entries) or "maximum likelihood"
        return title[0].upper() + title[1:]

    @property
    def objective_name(self) -> str:
        """What messages call the maximised function."""
        return max(["log-likelihood"] * (not self.kinds) + [entry.objective_name for entry in self._entries], key=len)

    @property
    def default_cov(self) -> str | None:
        """The default covariance of the last kind that has one."""
        return next((entry.default_cov for entry in reversed(self._entries) if entry.default_cov), None)

    @property
    def has_effects(self) -> bool:
        """Whether the model has random or absorbed effects."""
        return not {"laplace", "quadrature", "absorbed"}.isdisjoint(self.kinds)

    @property
    def statistic_names(self) -> list[str]:
        """The fields of `EstimatorStatistics` that the estimator has."""
        return [name for kind in self.kinds for name in _STATISTIC_NAMES.get(kind, ())]

    def has_feature(self, feature: Feature) -> bool:
        """Return whether `feature` is valid for this estimator."""
        return not any(feature & entry.invalid_features for entry in self._entries)

    def require_feature(self, feature: Feature, name: str) -> None:
        """Raise an `InputError` that says why, if `feature` is invalid. `name` is what the user requested."""
        for entry in self._entries:
            if feature & entry.invalid_features:
                raise InputError(f"{name} is not valid for this estimator ({entry.title}). {entry.reason}")


class EstimatorStatistics(NamedTuple):
    """The numbers that only some estimators have. In a batch, each has a leading member axis."""

    penalty: Array = NOT_COMPUTED  # loglik is `Solution.value` plus this, both over the sampling weights' unit
    parameter_offset: Array = NOT_COMPUTED  # the effective parameter count less the number of free parameters
    absorbed_count: Array = NOT_COMPUTED  # the number of identified absorbed effects, which `nparams` includes
    block_count: Array = NOT_COMPUTED  # the number of independent blocks of random effects: the n of "hc1"
    flat_effect_count: Array = NOT_COMPUTED  # the number of random effects without a density: REML's coefficients
    flat_design_checksum: Array = NOT_COMPUTED  # of the data that multiply those coefficients
    j_statistic: Array = NOT_COMPUTED  # n·g′Wg of GMM, where W is efficient
    overidentification_count: Array = NOT_COMPUTED  # the number of moments less the number of free parameters

    def adjust_counts(self, nobs: Array, free_count: Array | int) -> tuple[Array, Array | int]:
        """Return the n and p of the correction n/(n−p): a block is one contribution, and absorbed effects count."""
        n = nobs if self.block_count is None else self.block_count
        return n, free_count if self.absorbed_count is None else free_count + self.absorbed_count


MAXIMUM_LIKELIHOOD = EstimatorSpec()
NO_STATISTICS = EstimatorStatistics()
