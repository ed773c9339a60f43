"""Each status for several kinds of model, and "converged" for regular models in any units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from jax.scipy.special import gammaln, logsumexp
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize, special

import mlejax as mle

ROW_COUNT = 151
RNG = np.random.default_rng(0)
X = np.c_[np.ones(ROW_COUNT), RNG.normal(size=(ROW_COUNT, 2))]
NOISE, BINARY = RNG.normal(size=ROW_COUNT), RNG.integers(0, 2, ROW_COUNT)
DURATIONS, UNDERDISPERSED = 3 + RNG.exponential(2, ROW_COUNT), RNG.binomial(4, 0.5, ROW_COUNT)
GROUP_MASK = np.arange(ROW_COUNT) < 9
POSITIVE = mle.positive(1.0)
COEFFICIENTS = {"b": np.zeros(3)}
NORMAL_START = {"mu": 0.0, "sigma": POSITIVE}


def compute_logit(p, d):
    index = d["x"] @ p["b"]
    return d["y"] * index - jnp.logaddexp(0, index)


def compute_probit(p, d):
    return norm.logcdf((2 * d["y"] - 1) * (d["x"] @ p["b"]) / p.get("sigma", 1))


def compute_poisson(p, d):
    return stats.poisson.logpmf(d["y"], jnp.exp(d["x"] @ p["b"]))


def compute_linear(p, d):
    return norm.logpdf(d["y"], d["x"] @ p["b"], p["sigma"])


def compute_normal(p, y):
    return norm.logpdf(y, p["mu"], p["sigma"])


def build_data(column, y):
    return {"x": np.c_[X[:, :2], column], "y": y}


def compute_with_wrong_rule(p, d):
    exp = jax.custom_jvp(lambda x: jnp.exp(x))
    exp.defjvps(lambda tangent, _, x: 1.1 * jnp.exp(x) * tangent)
    return d["y"] * (d["x"] @ p["b"]) - exp(d["x"] @ p["b"])


# The status, a pattern in the message, a name that must be absent from it, and the problem.
FAILURES = {
    "separation": (
        "diverged",
        r"b\[1\] tends to \+inf",
        None,
        compute_logit,
        COEFFICIENTS,
        {"x": X, "y": 1 * (X[:, 1] > 0)},
    ),
    "a dummy that predicts": (
        "diverged",
        r"b\[2\] tends to -inf",
        "b[0]",
        compute_probit,
        COEFFICIENTS,
        build_data(1e-5 * GROUP_MASK, BINARY * ~GROUP_MASK),
    ),
    "a group of zeros": (
        "diverged",
        r"b\[2\] tends to -inf",
        "b[1]",
        compute_poisson,
        COEFFICIENTS,
        build_data(GROUP_MASK, UNDERDISPERSED * ~GROUP_MASK),
    ),
    "constant data": ("diverged", "sigma", None, compute_normal, NORMAL_START, np.full(ROW_COUNT, 3.7)),
    "a perfect fit": (
        "diverged",
        "sigma",
        None,
        compute_linear,
        COEFFICIENTS | {"sigma": POSITIVE},
        {"x": X, "y": X @ [1, 2, 0.3]},
    ),
    "a loss": ("diverged", "sign", None, lambda p, y: -compute_normal(p, y), NORMAL_START, NOISE),
    "collinear": (
        "not_identified",
        r"b\[1\].*b\[2\]|b\[2\].*b\[1\]",
        "b[0]",
        compute_logit,
        COEFFICIENTS,
        build_data(1e6 * X[:, 1], BINARY),
    ),
    "a column of zeros": (
        "not_identified",
        r"b\[2\]",
        "b[1]",
        compute_logit,
        COEFFICIENTS,
        build_data(0 * NOISE, BINARY),
    ),
    "unused": ("not_identified", "unused", "sigma", compute_normal, NORMAL_START | {"unused": POSITIVE}, NOISE),
    "a curved ridge": (
        "not_identified",
        "sigma",
        None,
        compute_probit,
        COEFFICIENTS | {"sigma": POSITIVE},
        {"x": X, "y": X[:, 1] > NOISE},
    ),
    "a sum of variances": (
        "not_identified",
        "v1.*v2|v2.*v1",
        None,
        lambda p, y: norm.logpdf(y, 0, jnp.sqrt(p["v1"] + p["v2"])),
        {"v1": POSITIVE, "v2": mle.positive(0.3)},
        3 * NOISE,
    ),
    "a wrong rule": (
        "not_converged",
        "finite differences",
        None,
        compute_with_wrong_rule,
        COEFFICIENTS,
        {"x": X, "y": UNDERDISPERSED},
    ),
    "a stopped gradient": (
        "not_converged",
        "stop_gradient",
        None,
        lambda p, y: -(((y - p["mu"]) / jax.lax.stop_gradient(p["sigma"])) ** 2) / 2 - jnp.log(p["sigma"]),
        NORMAL_START,
        NOISE,
    ),
}


@pytest.mark.parametrize("case", FAILURES.values(), ids=FAILURES)
def test_failure_status_and_message(case):
    status, pattern, unexpected_name, *problem = case
    with pytest.raises(mle.FitError, match=pattern) as error_info:
        mle.fit(*problem)
    for fit in error_info.value.fit, mle.fit(*problem, errors="return"):
        assert fit.status == status
        assert np.isnan(fit.cov).all()
        assert unexpected_name is None or unexpected_name not in fit.message


def test_step_limit_is_reported():
    fit = mle.fit(compute_normal, NORMAL_START, 1e3 + NOISE, max_steps=2, errors="return")
    assert fit.status == "not_converged" and "max_steps" in fit.message and "fit.start" in fit.message


def compute_quantile_loss(p, d):
    residual = d["y"] - d["x"] @ p["b"]
    return -residual * (0.8 - (residual < 0))


def solve_quantile_regression(y):
    costs, bounds = (
        np.r_[0, 0, 0, np.full(ROW_COUNT, 0.8), np.full(ROW_COUNT, 0.2)],
        [(None, None)] * 3 + [(0, None)] * 2 * ROW_COUNT,
    )
    return optimize.linprog(costs, A_eq=np.c_[X, np.eye(ROW_COUNT), -np.eye(ROW_COUNT)], b_eq=y, bounds=bounds).x[:3]


def compute_extra_variance(p, y):
    return norm.logpdf(y, p["mu"], jnp.sqrt(4 + p["extra"]))


# The status, a name in the message, the estimates, their errors, and the problem.
NAN = np.nan
IRREGULAR_MAXIMA = {
    "a variance, by transform": (
        ("boundary", "extra", [NOISE.mean(), 0], [2 / ROW_COUNT**0.5, NAN]),
        (compute_extra_variance, {"mu": 1.0, "extra": POSITIVE}, NOISE),
    ),
    "a variance, by projection": (
        ("boundary", "extra", [NOISE.mean(), 0], [2 / ROW_COUNT**0.5, NAN]),
        (compute_extra_variance, {"mu": 1.0, "extra": mle.bounded(1.0, 0, np.inf)}, NOISE),
    ),
    "no excess zeros": (
        ("boundary", "zeros", [0, UNDERDISPERSED.mean()], [NAN, (UNDERDISPERSED.mean() / ROW_COUNT) ** 0.5]),
        (
            lambda p, y: jnp.log((y == 0) * p["zeros"] + (1 - p["zeros"]) * stats.poisson.pmf(y, p["rate"])),
            {"zeros": mle.interval(0.3, 0, 1), "rate": POSITIVE},
            UNDERDISPERSED,
        ),
    ),
    "an empty category": (
        ("boundary", "share[2]", [1 - BINARY.mean(), BINARY.mean(), 0], [BINARY.std() / ROW_COUNT**0.5] * 2 + [NAN]),
        (lambda p, y: jnp.log(p["share"][y]), {"share": mle.simplex(np.full(3, 1 / 3))}, BINARY),
    ),
    "a median": (
        ("nonsmooth", "mu", [np.median(NOISE)], [NAN]),
        (lambda p, y: stats.laplace.logpdf(y, p["mu"]), {"mu": 1.0}, NOISE),
    ),
    "a quantile": (
        ("nonsmooth", "b[1]", solve_quantile_regression(DURATIONS), [NAN] * 3),
        (compute_quantile_loss, COEFFICIENTS, {"x": X, "y": DURATIONS}),
    ),
    "uniform": (
        ("nonsmooth", "upper", [DURATIONS.max()], [NAN]),
        (lambda p, y: stats.uniform.logpdf(y, 0, p["upper"]), {"upper": mle.positive(99.0)}, DURATIONS),
    ),
    "shifted exponential": (
        ("nonsmooth", "shift", [DURATIONS.min()], [NAN]),
        (lambda p, y: stats.expon.logpdf(y, p["shift"]), {"shift": 0.0}, DURATIONS),
    ),
}


@pytest.mark.parametrize(("expected", "problem"), IRREGULAR_MAXIMA.values(), ids=IRREGULAR_MAXIMA)
def test_irregular_maximum_has_nan_errors(expected, problem):
    status, name, estimates, errors = expected
    with pytest.warns(mle.FitWarning):
        fit = mle.fit(*problem)
    assert fit.status == status and name in fit.message
    assert_allclose(np.hstack([*fit.params.values()]), estimates, atol=2e-4)
    assert_allclose(np.hstack([*fit.se.values()]), errors, rtol=1e-4)


def compute_negative_binomial(y, m, k):
    return gammaln(y + k) - gammaln(k) + k * jnp.log(k) + y * m - (k + y) * jnp.log(k + jnp.exp(m))


# Textbook formulas that cancel as k grows; data from their limit; and what has the sign of the score in 1/k there.
LIMITS = {
    "negative binomial": (
        compute_negative_binomial,
        lambda rng: rng.poisson(3, ROW_COUNT),
        lambda y: y.var() / y.mean() - 1,
    ),
    "Lomax": (
        lambda y, m, k: -m - (k + 1) * jnp.log(1 + y / (k * jnp.exp(m))),
        lambda rng: rng.exponential(2, ROW_COUNT),
        lambda y: y.var() / y.mean() ** 2 - 1,
    ),
}
SCALES = {
    "positive": (POSITIVE, lambda k: k, "diverged"),
    "explicit exp": (0.0, jnp.exp, "diverged"),
    "reciprocal": (POSITIVE, lambda k: 1 / k, "boundary"),
}


@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
@pytest.mark.parametrize(("start", "scale", "limit_status"), SCALES.values(), ids=SCALES)
@pytest.mark.parametrize(("density", "simulate", "score"), LIMITS.values(), ids=LIMITS)
@pytest.mark.slow
def test_limit_of_cancelling_formula(density, simulate, score, start, scale, limit_status):
    rng = np.random.default_rng(0)
    for y in (simulate(rng) for _ in range(25)):
        fit = mle.fit(lambda p, y: density(y, p["m"], scale(p["k"])), {"m": 0.0, "k": start}, y, errors="return")
        if abs(score(y)) > 0.01:
            assert fit.status == ("converged" if score(y) > 0 else limit_status)
            assert fit.status != "diverged" or "as k tends to +infinity" in fit.message


def test_ill_conditioned_polynomial_converges():
    year = 1950.0 + np.arange(ROW_COUNT) // 2
    fit = mle.fit(compute_linear, COEFFICIENTS | {"sigma": POSITIVE}, {"x": np.vander(year, 3), "y": DURATIONS})
    coefficients, cov = np.polyfit(year - 1990, DURATIONS, 2, cov=True)
    assert_allclose(
        [fit.params["b"][0], fit.se["b"][0] ** 2], [coefficients[0], cov[0, 0] * (ROW_COUNT - 3) / ROW_COUNT], rtol=1e-5
    )


def test_saddle_point_and_plateau_starts_converge():
    assert_allclose(mle.fit(lambda p, y: norm.logpdf(y, p**3), 0.0, DURATIONS).params ** 3, DURATIONS.mean())
    fit = mle.fit(lambda p, y: norm.logpdf(y, 0, jnp.sqrt(1 + p**2)), mle.positive(1e-12), DURATIONS)
    assert_allclose(1 + fit.params**2, np.mean(DURATIONS**2), rtol=1e-6)


def compute_tobit(p, d):
    mu = d["x"] @ p["b"]
    return jnp.where(d["y"] > 0, norm.logpdf(d["y"], mu, p["sigma"]), norm.logcdf(-mu / p["sigma"]))


def compute_mixture(p, d):
    means = (d["x"] @ p["b"])[:, None] + p["gap"] * np.arange(2)
    return logsumexp(jnp.log(p["w"]) + norm.logpdf(d["y"][:, None], means), 1)


# The likelihood, its other parameters, and how to draw the outcome from an index and a unit.
REGULAR_MODELS = {
    "logit": (compute_logit, {}, lambda rng, index, unit: index + rng.logistic(size=len(index)) > 0),
    "probit": (compute_probit, {}, lambda rng, index, unit: rng.normal(index) > 0),
    "poisson": (compute_poisson, {}, lambda rng, index, unit: rng.poisson(np.exp(index))),
    "linear": (compute_linear, {"sigma": POSITIVE}, lambda rng, index, unit: unit * rng.normal(index)),
    "tobit": (compute_tobit, {"sigma": POSITIVE}, lambda rng, index, unit: unit * np.maximum(rng.normal(index), 0)),
    "gamma": (
        lambda p, d: stats.gamma.logpdf(d["y"], p["shape"], scale=jnp.exp(d["x"] @ p["b"])),
        {"shape": POSITIVE},
        lambda rng, index, unit: unit * rng.gamma(2, np.exp(index)),
    ),
    "student": (
        lambda p, d: stats.t.logpdf(d["y"], 4, d["x"] @ p["b"], p["sigma"]),
        {"sigma": POSITIVE},
        lambda rng, index, unit: unit * (index + rng.standard_t(4, len(index))),
    ),
    "beta": (
        lambda p, d: stats.beta.logpdf(d["y"], *(p["phi"] * jax.nn.sigmoid(s * d["x"] @ p["b"]) for s in (1, -1))),
        {"phi": POSITIVE},
        lambda rng, index, unit: rng.beta(20 * special.expit(index), 20 * special.expit(-index)),
    ),
    "mixture": (
        compute_mixture,
        {"w": mle.simplex([0.5, 0.5]), "gap": 3.0},
        lambda rng, index, unit: rng.normal(index + 4 * rng.integers(0, 2, len(index))),
    ),
}


@pytest.mark.parametrize(("loglik", "others", "simulate"), REGULAR_MODELS.values(), ids=REGULAR_MODELS)
@pytest.mark.slow
def test_regular_models_converge_in_any_units(loglik, others, simulate):
    messages = {}
    for seed in range(30):
        rng = np.random.default_rng(seed)
        n = rng.integers(100, 1000)
        x = np.c_[np.ones(n), rng.normal(size=(n, 2))]
        y = simulate(rng, x @ rng.uniform(-0.6, 0.6, 3), 10 ** rng.uniform(-6, 6))
        x = (x + rng.choice([0, 100]) * np.array([0, 0, 1])) * 10 ** rng.uniform(-8, 9, 3)
        fit = mle.fit(loglik, COEFFICIENTS | others, {"x": x, "y": 1.0 * y}, errors="return")
        if fit.status != "converged":
            messages[seed] = fit.message
    assert not messages
