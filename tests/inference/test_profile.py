import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats as jstats
from numpy.testing import assert_allclose
from scipy import optimize, stats

import mlejax as mle
from mlejax.core.compilation import get_kernel
from mlejax.inference import profile_search

DEPTH = stats.chi2.ppf(0.95, 1) / 2
NORMAL_START = {"mu": 0.0, "sigma": mle.positive(1.0)}


def compute_normal_loglik(p, x):
    return jstats.norm.logpdf(x, p["mu"], p["sigma"])


def compute_means_loglik(p, d):
    return -((d["x"] - p["a"]) ** 2) / 2 - (d["y"] - p["b"]) ** 2 / 2


def compute_categorical_loglik(p, x):
    return jnp.log(p[x])


def find_crossing(profile, estimate, outer_value, depth=DEPTH):
    return optimize.brentq(lambda v: profile(v) - profile(estimate) + depth, estimate, outer_value, xtol=1e-13)


def draw_standardised(n, seed=0):
    z = np.random.default_rng(seed).normal(size=n)
    return (z - z.mean()) / z.std()


def compute_mean_interval(x, depth=DEPTH):
    return x.mean() + np.array([-1, 1]) * x.std() * np.sqrt(np.expm1(2 * depth / len(x)))


def compute_variance_interval(x):
    profile = lambda v: -len(x) / 2 * (np.log(v) + x.var() / v)  # noqa: E731
    return np.array([find_crossing(profile, x.var(), x.var() * factor) for factor in (1e-3, 1e6)])


def compute_proportion_interval(k, n):
    profile = lambda v: stats.binom.logpmf(k, n, v)  # noqa: E731
    return [
        0 if k == 0 else find_crossing(profile, k / n, 1e-12),
        1 if k == n else find_crossing(profile, k / n, 1 - 1e-12),
    ]


def get_endpoints(profile):
    return [profile.low, profile.high]


@pytest.fixture(params=["newton", "continuation"])
def search(request, monkeypatch):
    if request.param == "continuation":
        monkeypatch.setattr(profile_search, "solve_for_endpoint", lambda *_: None)


@pytest.mark.parametrize("seed", range(8))
def test_normal_sample_in_any_units(search, seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.uniform(-5, 5)
    x = scale * rng.normal(3, 1, rng.choice([3, 10, 400]))
    fit = mle.fit(compute_normal_loglik, {"mu": x[0], "sigma": mle.positive(scale)}, x)
    assert_allclose(get_endpoints(fit.profile("mu")), compute_mean_interval(x), atol=1e-5 * scale)
    assert_allclose(get_endpoints(fit.profile("sigma")), compute_variance_interval(x) ** 0.5, rtol=1e-5)
    assert_allclose(get_endpoints(fit.profile(lambda p: p["sigma"] ** 2)), compute_variance_interval(x), rtol=1e-5)
    assert_allclose(
        get_endpoints(fit.profile(lambda p: -1 / p["sigma"])), -(compute_variance_interval(x) ** -0.5), rtol=1e-5
    )


def test_curve_and_record():
    x = 2 + draw_standardised(12)
    fit = mle.fit(compute_normal_loglik, NORMAL_START, x)
    for target in ("mu", lambda p: p["mu"]):
        result = pickle.loads(pickle.dumps(fit.profile(target, level=0.8)))
        assert_allclose(get_endpoints(result), compute_mean_interval(x, stats.chi2.ppf(0.8, 1) / 2), rtol=1e-6)
        assert_allclose([result.estimate, result.cutoff], [2, fit.loglik - stats.chi2.ppf(0.8, 1) / 2], rtol=1e-7)
        assert result.values[0] < result.low < result.high < result.values[-1]
        assert (np.diff(result.values) > 0).all()
        assert_allclose(result.loglik, fit.loglik - 6 * np.log1p((result.values - 2) ** 2), atol=1e-5)


def test_confint_and_fixed_leaves():
    x = draw_standardised(25)
    fit = mle.fit(compute_normal_loglik, {"mu": 1.0, "sigma": mle.fixed(2.0)}, x)
    result = fit.confint(method="profile")
    assert_allclose(result["mu"], stats.norm.interval(0.95, 0, 0.4), atol=1e-6)
    assert result["sigma"] == (2, 2)


def test_flood_level(search):
    x = stats.genextreme.rvs(-0.15, 30, 8, size=60, random_state=1)
    growth = lambda shape: ((-np.log(0.99)) ** -shape - 1) / shape  # noqa: E731
    fit = mle.fit(
        lambda p, x: mle.densities.gev_logpdf(x, p["shape"], p["loc"], p["scale"]),
        {"shape": 0.1, "loc": 30.0, "scale": mle.positive(8.0)},
        x,
    )
    result = fit.profile(lambda p: p["loc"] + p["scale"] * growth(p["shape"]))
    for level in get_endpoints(result):
        compute_loss = lambda u, z=level: -stats.genextreme.logpdf(x, -u[0], u[1], (z - u[1]) / growth(u[0])).sum()  # noqa: E731
        best = optimize.minimize(compute_loss, [0.2, 30], method="Nelder-Mead", options={"xatol": 1e-6, "fatol": 1e-8})
        assert_allclose(-best.fun, fit.loglik - DEPTH, atol=1e-5)
    assert result.high - result.estimate > 2 * (result.estimate - result.low)


@pytest.mark.parametrize("counts", [(12, 5, 3), (1, 1, 30), (7, 0, 4), (7, 4, 0), (0, 9, 0)])
@pytest.mark.filterwarnings("ignore:The maximum lies on the edge")
@pytest.mark.slow
def test_simplex_entries(counts):
    fit = mle.fit(compute_categorical_loglik, mle.simplex(np.ones(3) / 3), np.repeat(np.arange(3), counts))
    result = [get_endpoints(fit.profile(name)) for name in fit.names]
    assert_allclose(result, [compute_proportion_interval(k, sum(counts)) for k in counts], rtol=1e-5, atol=1e-9)


def test_covariance_entries(search):
    x = np.random.default_rng(3).multivariate_normal([0, 0], [[1, 0.6], [0.6, 2]], 30)
    x -= x.mean(0)
    fit = mle.fit(lambda s, x: jstats.multivariate_normal.logpdf(x, jnp.zeros(2), s), mle.covariance(np.eye(2)), x)
    assert_allclose(get_endpoints(fit.profile("theta[1,1]")), compute_variance_interval(x[:, 1]), rtol=1e-5)

    def compute_loss(u, c):
        return -stats.multivariate_normal.logpdf(
            x, cov=[[np.exp(u[0]), c], [c, c**2 / np.exp(u[0]) + np.exp(u[1])]]
        ).sum()

    for c in get_endpoints(fit.profile("theta[1,0]")):
        best = optimize.minimize(compute_loss, [0, 0], (c,))
        assert_allclose(-best.fun, fit.loglik - DEPTH, atol=1e-5)


@pytest.mark.parametrize("leaf", [mle.positive(1.0), mle.bounded(1.0, 0, np.inf), mle.interval(1.0, 0, 9)])
@pytest.mark.parametrize("mean", [-0.1, 0.1])
@pytest.mark.filterwarnings("ignore:The maximum lies on the edge")
def test_endpoint_on_a_boundary(leaf, mean):
    z = draw_standardised(25)
    fit = mle.fit(compute_means_loglik, {"a": leaf, "b": 0.0}, {"x": z + mean, "y": z})
    high = mean + np.sqrt(min(mean, 0) ** 2 + 2 * DEPTH / 25)
    result = fit.profile("a")
    assert result.low == 0
    assert_allclose(result.high, high, rtol=1e-5)
    assert_allclose(result.loglik - fit.loglik, 12.5 * (min(mean, 0) ** 2 - (result.values - mean) ** 2), atol=1e-6)
    assert_allclose(get_endpoints(fit.profile(lambda p: 2 * p["a"])), [0, 2 * high], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("leaf", [mle.positive(1.0), mle.bounded(1.0, 0, np.inf)])
def test_nuisance_parameter_leaves_its_boundary(leaf):
    z = draw_standardised(25)
    with pytest.warns(mle.FitWarning):
        fit = mle.fit(
            lambda p, d: compute_means_loglik({"a": p["a"] + p["b"], "b": p["b"]}, d),
            {"a": leaf, "b": 0.0},
            {"x": z - 0.1, "y": z},
        )
    profile = lambda b: -12.5 * (max(b + 0.1, 0) ** 2 + b**2)  # noqa: E731
    assert_allclose(
        get_endpoints(fit.profile("b")),
        [find_crossing(profile, -0.05, outer_value) for outer_value in (-9, 9)],
        rtol=1e-5,
    )


@pytest.mark.parametrize("b", [1.0, 0.45, 0.3])
def test_ratio_has_fiellers_interval(b):
    z = draw_standardised(25)
    fit = mle.fit(compute_means_loglik, {"a": 1.0, "b": 1.0}, {"x": z + 2, "y": z + b})
    c = 2 * DEPTH / 25
    roots = np.sort(np.roots([b**2 - c, -4 * b, 4 - c]))
    assert_allclose(
        get_endpoints(fit.profile(lambda p: p["a"] / p["b"])), roots if b**2 > c else [roots[1], np.inf], rtol=1e-5
    )


def test_negative_binomial_size_has_no_upper_endpoint():
    y = np.random.default_rng(5).negative_binomial(20, 20 / 23, 80)
    loglik = lambda p, y: jstats.nbinom.logpmf(y, p["size"], p["size"] / (p["size"] + p["mean"]))  # noqa: E731
    fit = mle.fit(loglik, {"mean": mle.positive(1.0), "size": mle.positive(5.0)}, y)
    assert stats.poisson.logpmf(y, y.mean()).sum() > fit.loglik - DEPTH
    profile = lambda size: stats.nbinom.logpmf(y, size, size / (size + y.mean())).sum()  # noqa: E731
    assert_allclose(
        get_endpoints(fit.profile("size")), [find_crossing(profile, fit.params["size"], 0.1), np.inf], rtol=1e-5
    )


def test_kink():
    x = np.random.default_rng(0).laplace(size=21)
    with pytest.warns(mle.FitWarning):
        fit = mle.fit(lambda p, x: jstats.laplace.logpdf(x, p["mu"], p["sigma"]), NORMAL_START, x)
    profile = lambda mu: -21 * np.log(abs(x - mu).mean())  # noqa: E731
    assert_allclose(
        get_endpoints(fit.profile("mu")),
        [find_crossing(profile, np.median(x), outer_value) for outer_value in (-9, 9)],
        atol=1e-5,
    )


def test_robust_cutoff():
    y = np.random.default_rng(1).negative_binomial(2, 0.3, 60)
    fit = mle.fit(lambda rate, y: jstats.poisson.logpmf(y, rate), mle.positive(1.0), y, cov="sandwich")
    profile = lambda rate: stats.poisson.logpmf(y, rate).sum()  # noqa: E731
    expected = [find_crossing(profile, y.mean(), outer_value, DEPTH * y.var() / y.mean()) for outer_value in (0.1, 50)]
    assert_allclose(get_endpoints(fit.profile("theta")), expected, rtol=1e-6)


def test_a_better_maximum_is_reported():
    x = np.array([-3.0, -3.1, 2.9, 3.0, 3.1])
    fit = mle.fit(lambda mu, x: jstats.cauchy.logpdf(x, mu), -3.0, x)
    best = optimize.minimize_scalar(lambda mu: -stats.cauchy.logpdf(x, mu).sum(), bounds=(2, 4))
    with pytest.raises(mle.FitError, match="better") as caught:
        fit.profile("theta", level=0.999)
    assert_allclose(caught.value.fit.params, best.x, atol=1e-4)


def test_a_repeated_call_compiles_nothing_and_sees_its_closure():
    x, factor = 2 + draw_standardised(30), np.ones(1)
    fit = mle.fit(compute_normal_loglik, NORMAL_START, x)
    scaled = lambda p: factor * p["mu"]  # noqa: E731
    fit.profile(scaled)
    compiled, factor[0] = get_kernel.cache_info().misses, 3
    assert_allclose(get_endpoints(fit.profile(scaled)), 3 * compute_mean_interval(x), rtol=1e-6)
    assert get_kernel.cache_info().misses == compiled


def test_invalid_targets_and_fits_are_refused():
    x = draw_standardised(30)
    fit = mle.fit(compute_normal_loglik, NORMAL_START, x)
    for target, level, message in [
        ("sigm", 0.95, "'sigm'.*sigma"),
        (lambda p: jnp.ones(2) * p["mu"], 0.95, "one number"),
        (lambda p: np.exp(p["mu"]), 0.95, "jax.numpy"),
        (lambda p: jnp.log(-p["sigma"]), 0.95, "nan at the estimate"),
        ("mu", 95, "level"),
    ]:
        with pytest.raises(mle.InputError, match=message):
            fit.profile(target, level)
    with pytest.raises(mle.InputError, match="sampling weights"):
        mle.fit(compute_normal_loglik, NORMAL_START, x, prob_weights=np.arange(1.0, 31)).profile("mu")
    with pytest.raises(mle.InputError, match="diverged"):
        mle.fit(compute_normal_loglik, NORMAL_START, np.ones(30), errors="return").profile("mu")


@pytest.mark.parametrize("target", ["mu", lambda p: p["mu"] ** 3])
@pytest.mark.parametrize("jump", [0.01, 1.0, np.inf])
def test_profile_ends_at_a_jump_below_the_cutoff_and_passes_a_smaller_one(target, jump):
    x, jumps = 1 + draw_standardised(20), np.array([jump])
    fit = mle.fit(lambda p, x: compute_normal_loglik(p, x) - jnp.where(p["mu"] > 1.2, jumps, 0), NORMAL_START, x)
    expected = np.array(
        [compute_mean_interval(x)[0], compute_mean_interval(x, DEPTH - 20 * jump)[1] if jump < 0.1 else 1.2]
    )
    assert_allclose(get_endpoints(fit.profile(target)), expected ** (1 if target == "mu" else 3), rtol=1e-5)
