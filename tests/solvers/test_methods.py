"""Every method against every problem, and several starts."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from jax.scipy import stats
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize

import mlejax as mle

ROW_COUNT = 300
RNG = np.random.default_rng(0)
X = np.c_[np.ones(ROW_COUNT), RNG.normal(size=(ROW_COUNT, 2))]
INDEX = X @ [0.3, 0.8, -0.5]
BINARY, COUNTS, REAL = 1.0 * (RNG.normal(INDEX) > 0), RNG.poisson(np.exp(INDEX)), RNG.normal(INDEX, 2)
UNITS = np.array([1, 1e4, 1e-4])
ZERO = np.zeros(3)


def compute_logit(p, d):
    return d["y"] * (d["x"] @ p) - jnp.logaddexp(0, d["x"] @ p)


def compute_probit(p, d):
    return norm.logcdf((2 * d["y"] - 1) * (d["x"] @ p))


def compute_poisson(p, d):
    return stats.poisson.logpmf(d["y"], jnp.exp(d["x"] @ p))


def compute_linear(p, d):
    return norm.logpdf(d["y"], d["x"] @ p, 2)


def fit_reference(model):
    result = model.fit(disp=0)
    return "converged", result.params, result.bse


def fit_nonnegative_reference():
    errors = 2 * np.sqrt(np.diag(np.linalg.inv(X[:, :2].T @ X[:, :2])))
    return "boundary", optimize.nnls(X, REAL)[0], [*errors, np.nan]


# The likelihood, start, design, outcome and its support; then the status, estimates and errors.
PROBLEMS = {
    "logit": (compute_logit, ZERO, X, BINARY, [0, 1], fit_reference(sm.Logit(BINARY, X))),
    "badly scaled": (compute_logit, ZERO, X * UNITS, BINARY, [0, 1], fit_reference(sm.Logit(BINARY, X * UNITS))),
    "probit": (compute_probit, ZERO, X, BINARY, [0, 1], fit_reference(sm.Probit(BINARY, X))),
    "poisson": (compute_poisson, ZERO, X, COUNTS, "count", fit_reference(sm.Poisson(COUNTS, X))),
    "a scale": (
        lambda p, d: norm.logpdf(d["y"], 0, p),
        mle.positive(1.0),
        X,
        REAL,
        "real",
        ("converged", np.mean(REAL**2) ** 0.5, (np.mean(REAL**2) / 2 / ROW_COUNT) ** 0.5),
    ),
    "a bound": (compute_linear, mle.bounded(ZERO + 1, 0, np.inf), X, REAL, "real", fit_nonnegative_reference()),
    "separated": (compute_logit, ZERO, X, 1.0 * (INDEX > 0), [0, 1], ("diverged", None, None)),
    "collinear": (compute_logit, ZERO, X[:, [0, 1, 1]], BINARY, [0, 1], ("not_identified", None, None)),
}
METHODS = {name: name for name in ("auto", "newton", "bfgs", "lbfgs", "bhhh", "fisher", "gradient")}
METHODS["adam"] = optax.adam(0.05)


def fit_problem(problem, method):
    loglik, start, x, y, support, _ = PROBLEMS[problem]
    outcome = mle.Outcome("y", support=support)
    return mle.fit(loglik, start, {"x": x, "y": y}, method=method, outcome=outcome, errors="return")


@pytest.mark.filterwarnings("ignore:The maximum lies on the edge")
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.slow
def test_every_method_gives_the_same_status(problem, method):
    fit, (status, estimates, errors) = fit_problem(problem, method), PROBLEMS[problem][-1]
    assert fit.status == status
    if estimates is not None:
        assert_allclose(fit.params, estimates, rtol=1e-5)
        assert_allclose(fit.se, errors, rtol=1e-5)


def test_optax_optimiser_with_line_search_converges():
    assert_allclose(fit_problem("logit", optax.lbfgs()).params, PROBLEMS["logit"][-1][1], rtol=1e-5)


@pytest.mark.parametrize(("problem", "canonical"), [("logit", True), ("poisson", True), ("probit", False)])
def test_fisher_scoring_is_newton_only_under_a_canonical_link(problem, canonical):
    newton, fisher = (fit_problem(problem, method).history.loglik[:3] for method in ("newton", "fisher"))
    assert np.allclose(newton, fisher, rtol=1e-8, atol=0) == canonical


def test_history_increases_from_start_to_maximum():
    history = fit_problem("logit", "newton").history
    assert_allclose(history.loglik[[0, -1]], [ROW_COUNT * np.log(0.5), sm.Logit(BINARY, X).fit(disp=0).llf])
    assert (np.diff(history.loglik) > -1e-9).all()
    assert history.distance[0] > 1 > 1e-3 > history.distance[-1]


@pytest.mark.parametrize(("method", "pattern"), [("simplex", "Unknown method"), ("fisher", "outcome=")])
def test_unusable_method_is_input_error(method, pattern):
    with pytest.raises(mle.InputError, match=pattern):
        mle.fit(compute_logit, ZERO, {"x": X, "y": BINARY}, method=method)


BIMODAL = np.r_[RNG.normal(-10, 0.3, 10), RNG.normal(10, 0.3, 20)]


def compute_cauchy(p, y):
    return stats.cauchy.logpdf(y, p["m"])


def find_cauchy_maximum(low, high):
    return optimize.brentq(lambda m: np.sum((BIMODAL - m) / (1 + (BIMODAL - m) ** 2)), low, high)


def test_highest_maximum_of_listed_starts_is_returned():
    fit = mle.fit(compute_cauchy, {"m": -10.0}, BIMODAL, starts=[{"m": 9.5}, {"m": -9.5}])
    assert_allclose(
        [m.params["m"] for m in fit.maxima], [find_cauchy_maximum(9, 11), find_cauchy_maximum(-11, -9)], rtol=1e-6
    )
    assert [m.reached for m in fit.maxima] == [1, 2]
    assert fit.params == fit.maxima[0].params


def test_drawn_starts_are_seeded():
    first, second = (mle.fit(compute_cauchy, {"m": -10.0}, BIMODAL, starts=20, seed=1) for _ in range(2))
    assert_allclose(first.params["m"], find_cauchy_maximum(9, 11), rtol=1e-6)
    assert first.maxima == second.maxima


def test_maximum_is_preferred_to_singularity():
    def compute_mixture(p, y):
        return jnp.log(norm.pdf(y[:, None], p["mu"], p["sigma"]).mean(1))

    singular_start = {"mu": [BIMODAL[0], 0], "sigma": mle.positive([1e-4, 10])}
    assert mle.fit(compute_mixture, singular_start, BIMODAL, errors="return").status == "diverged"
    fit = mle.fit(compute_mixture, singular_start, BIMODAL, starts=[{"mu": [-9, 9], "sigma": [1, 1]}])
    assert_allclose(fit.params["sigma"], [BIMODAL[:10].std(), BIMODAL[10:].std()], rtol=1e-6)


def test_nonconcave_fit_suggests_starts_unless_given():
    assert "starts=" in mle.fit(compute_cauchy, {"m": 5.0}, BIMODAL).message
    assert "starts=" not in fit_problem("logit", "newton").message
    assert "starts=" not in mle.fit(compute_cauchy, {"m": 5.0}, BIMODAL, starts=[{"m": 4.0}]).message


def test_optax_optimiser_with_hessian_estimate_converges():
    assert_allclose(fit_problem("logit", optax.contrib.sophia(0.1)).params, PROBLEMS["logit"][-1][1], rtol=1e-5)


def test_optax_optimiser_with_special_parameters_is_input_error():
    with pytest.raises(mle.InputError, match="optax optimiser"):
        fit_problem("logit", optax.lookahead(optax.adam(0.1), 5, 0.5))
