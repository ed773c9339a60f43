"""Peers on NumPy. Each gets the hand-written derivatives that it takes, and the hand-written sandwich.

A bound on the mean gradient is divided by √n, which makes one preset tolerance suit every size.
"""

from functools import partial

import numpy as np

from benchmarks.handwritten import HandwrittenLikelihood, compute_sandwich_errors
from benchmarks.harness import Answer, Contender
from benchmarks.models import LOGIT, NEGBIN, POISSON, Data


def _scale_tolerance(tolerance: float, data: Data) -> float:
    return tolerance / np.sqrt(len(data["y"]))


def get_statsmodels_class(model):
    """Return the built-in model, without its checks of rank and for a constant."""
    from statsmodels.discrete.discrete_model import Logit, NegativeBinomial, Poisson

    built_in = {LOGIT.row_terms: Logit, POISSON.row_terms: Poisson, NEGBIN.row_terms: NegativeBinomial}[model.row_terms]
    return partial(built_in, check_rank=False, hasconst=True)


# The default callback tests for separation.
STATSMODELS_OPTIONS = {"disp": 0, "maxiter": 500, "callback": lambda *_: None}


def _prepare_statsmodels(method, model, data):
    model_class = get_statsmodels_class(model)

    def run_fit(tolerance):
        likelihood = HandwrittenLikelihood(model.row_terms, data)
        # An explicit start avoids a preliminary fit.
        start = np.append(likelihood.start[:-1], 1.0) if model is NEGBIN else likelihood.start
        stopping_options = (
            {"tol": tolerance}
            if method == "newton"
            else {"gtol": _scale_tolerance(tolerance, data), "skip_hessian": True}
        )
        result = model_class(data["y"], data["x"]).fit(start, method=method, **stopping_options, **STATSMODELS_OPTIONS)
        theta = np.append(result.params[:-1], -np.log(result.params[-1])) if model is NEGBIN else result.params
        information = len(data["y"]) * result.mle_retvals["Hessian"] if method == "newton" else None
        return Answer(*likelihood.compute_estimates(theta, information))

    return run_fit


def _prepare_statsmodels_generic(model, data, has_derivatives=True):
    from statsmodels.base.model import GenericLikelihoodModel

    def run_fit(tolerance):
        likelihood = HandwrittenLikelihood(model.row_terms, data)
        derivative_functions = (
            {"score": likelihood.compute_gradient, "hessian": likelihood.compute_hessian} if has_derivatives else {}
        )
        generic = GenericLikelihoodModel(data["y"], data["x"], hasconst=True, **derivative_functions)
        generic.loglikeobs = lambda theta: likelihood.evaluate_rows(theta).value
        theta = generic.fit(
            likelihood.start, "bfgs", gtol=_scale_tolerance(tolerance, data), skip_hessian=True, **STATSMODELS_OPTIONS
        ).params
        if has_derivatives:
            return Answer(*likelihood.compute_estimates(theta))
        return Answer(*likelihood.convert_to_user_scale(theta, compute_statsmodels_errors(generic, theta)))

    return run_fit


def compute_statsmodels_errors(model, theta: np.ndarray) -> np.ndarray:
    scores = model.score_obs(theta)
    return compute_sandwich_errors(-model.hessian(theta), scores.T @ scores)


def _prepare_sklearn(solver, model, data):
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression, PoissonRegressor

    unpenalised = partial(LogisticRegression, C=np.inf) if model is LOGIT else partial(PoissonRegressor, alpha=0)

    def run_fit(tolerance):
        with config_context(assume_finite=True):
            estimator = unpenalised(
                solver=solver, tol=_scale_tolerance(tolerance, data), fit_intercept=False, max_iter=1000
            )
            theta = estimator.fit(data["x"], data["y"]).coef_.ravel()
        return Answer(*HandwrittenLikelihood(model.row_terms, data).compute_estimates(theta))

    return run_fit


def run_migrad(likelihood: HandwrittenLikelihood, tolerance: float, has_derivatives: bool = True):
    from iminuit import Minuit

    derivative_functions = {
        "grad": lambda theta: -likelihood.compute_gradient(theta),
        "hessian": lambda theta: -likelihood.compute_hessian(theta),
    }
    minuit = Minuit(
        lambda theta: -likelihood.compute_value(theta),
        likelihood.start,
        **(derivative_functions if has_derivatives else {}),
    )
    minuit.errordef, minuit.strategy, minuit.tol = Minuit.LIKELIHOOD, 0, tolerance  # strategy 0 trusts the derivatives
    return minuit.migrad()


def _prepare_iminuit(model, data, has_derivatives=True):
    import iminuit  # noqa: F401  (outside the timed call)

    def run_fit(tolerance):
        likelihood = HandwrittenLikelihood(model.row_terms, data)
        return Answer(
            *likelihood.compute_estimates(np.array(run_migrad(likelihood, tolerance, has_derivatives).values))
        )

    return run_fit


statsmodels_newton = Contender("statsmodels-newton", partial(_prepare_statsmodels, "newton"), tolerance=1e-2)
statsmodels_bfgs = Contender("statsmodels-bfgs", partial(_prepare_statsmodels, "bfgs"), tolerance=3e-3)
statsmodels_generic = Contender("statsmodels-generic", _prepare_statsmodels_generic, tolerance=3e-3)
iminuit = Contender("iminuit", _prepare_iminuit, tolerance=0.05)
# These two are given only the likelihood, as mlejax is.
iminuit_numeric = Contender("iminuit-numeric", partial(_prepare_iminuit, has_derivatives=False), tolerance=0.05)
statsmodels_numeric = Contender(
    "statsmodels-numeric", partial(_prepare_statsmodels_generic, has_derivatives=False), tolerance=3e-3
)
sklearn_newton = Contender("sklearn-newton-cholesky", partial(_prepare_sklearn, "newton-cholesky"), tolerance=3e-3)
sklearn_lbfgs = Contender("sklearn-lbfgs", partial(_prepare_sklearn, "lbfgs"), tolerance=3e-3)
