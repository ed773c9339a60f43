"""The densities, with their gradients and Hessians, against the textbook formulas in mpmath and against SciPy."""

from functools import cache
from itertools import count, product

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from mlejax import InputError, densities

DIGITS = 100
inf, nan = np.inf, np.nan


@cache
def compile_expansion(name):
    """Compile once a density's value, gradient and Hessian in all its arguments."""

    def expand(point):
        def differentiate_along(direction):
            return jax.jvp(jax.value_and_grad(lambda p: getattr(densities, name)(*p)), (point,), (direction,))

        (value, gradient), (_, hessian) = jax.vmap(differentiate_along, out_axes=(None, 0))(jnp.eye(len(point)))
        return value, gradient, hessian

    return jax.jit(expand)


def compute_expansion(name, point):
    return [np.asarray(part) for part in compile_expansion(name)(np.array(point, dtype=float))]


def compute_reference_expansion(f, point, units):
    """Return central differences, with steps and precision that leave more than 20 digits."""
    with mp.workdps(DIGITS):
        centre, steps = np.array([mp.mpf(v) for v in point]), np.diag([mp.mpf(u) * 1e-20 for u in units])
        value, up, down = f(*centre), [f(*centre + h) for h in steps], [f(*centre - h) for h in steps]
        gradient = [(up[i] - down[i]) / (2 * steps[i, i]) for i in range(len(point))]
        second_differences = [u + d - 2 * value for u, d in zip(up, down, strict=True)]
        hessian = np.diag([float(b / steps[i, i] ** 2) for i, b in enumerate(second_differences)])
        for i, j in zip(*np.triu_indices(len(point), 1), strict=True):
            both = f(*centre + steps[i] + steps[j]) + f(*centre - steps[i] - steps[j]) - 2 * value
            hessian[i, j] = hessian[j, i] = (both - second_differences[i] - second_differences[j]) / (
                2 * steps[i, i] * steps[j, j]
            )
        return float(value), np.array(gradient, dtype=float), hessian


def check_expansion(name, formula, point, units, constant_count=0, atol=1e-13):
    """Compare all derivatives but those in the first `constant_count` arguments. `atol` is for steps of `units`."""
    value, gradient, hessian = compute_expansion(name, point)
    expected = compute_reference_expansion(
        lambda *p: formula(*map(mp.mpf, point[:constant_count]), *p), point[constant_count:], units
    )
    square, note = np.outer(units, units), f"{name}{tuple(point)}"
    assert_allclose(value, expected[0], rtol=1e-12, atol=atol, err_msg=note)
    assert_allclose(gradient[constant_count:] * units, expected[1] * units, rtol=1e-10, atol=atol, err_msg=note)
    atol += 2e-14 * np.abs(expected[2] * square).max()  # an entry that cancels has the rounding error of the others
    assert_allclose(
        hessian[constant_count:, constant_count:] * square, expected[2] * square, rtol=1e-9, atol=atol, err_msg=note
    )


def compute_negative_binomial(k, mean, dispersion):
    r = 1 / dispersion
    log_coefficient = mp.loggamma(k + r) - mp.loggamma(r) - mp.loggamma(k + 1)
    return log_coefficient + k * mp.log(mean / r) - (k + r) * mp.log1p(mean / r)


def compute_gpd(x, shape, loc, scale):
    z = (x - loc) / scale
    return -mp.log(scale) - ((1 + 1 / shape) * mp.log1p(shape * z) if shape else z)


def compute_gev(x, shape, loc, scale):
    z = (x - loc) / scale
    return compute_gpd(x, shape, loc, scale) - ((1 + shape * z) ** (-1 / shape) if shape else mp.exp(-z))


def compute_weibull(x, shape, scale):
    return mp.log(shape / scale) + (shape - 1) * mp.log(x / scale) - (x / scale) ** shape


def compute_beta(x, a, b):
    return (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - mp.log(mp.beta(a, b))


def compute_logcdf_from_tail(z, tail):
    return mp.log1p(-tail) if z > 0 else mp.log(tail)


def compute_normal_logcdf(x, loc, scale):
    return compute_logcdf_from_tail(x - loc, mp.ncdf(-abs(x - loc) / scale))


def compute_t_logpdf(x, df, loc, scale):
    return -mp.log(scale * mp.sqrt(df) * mp.beta(df / 2, 0.5)) - (df + 1) / 2 * mp.log1p(((x - loc) / scale) ** 2 / df)


def sum_positive_series(ratio):
    total = term = mp.mpf(1)
    for n in count():
        term *= ratio(n)
        total += term
        if term < total * mp.eps:
            return total


def compute_t_logcdf(x, df, loc, scale):
    """Sum the hypergeometric series of the incomplete beta function, at whichever end converges faster."""
    z = (x - loc) / scale
    kernel, w = abs(z) * scale * mp.exp(compute_t_logpdf(x, df, loc, scale)), df / (df + z * z)
    if w < 0.5:
        return compute_logcdf_from_tail(
            z, kernel / df * sum_positive_series(lambda n: w * (df + 1 + 2 * n) / (df + 2 + 2 * n))
        )
    return compute_logcdf_from_tail(
        z, 0.5 - kernel * sum_positive_series(lambda n: (1 - w) * (df + 1 + 2 * n) / (3 + 2 * n))
    )


def compute_gamma_tails(x, shape, scale):
    """Return the log cdf and the log survival."""
    z = x / scale
    kernel = mp.exp(shape * mp.log(z) - z - mp.loggamma(shape))
    if z < 2 * shape + 30:
        lower = kernel / shape * sum_positive_series(lambda n: z / (shape + n + 1))
        return mp.log(lower), mp.log1p(-lower)
    fraction = 0  # Legendre's
    for n in range(200, 0, -1):
        fraction = n * (shape - n) / (z + 2 * n + 1 - shape + fraction)
    upper = kernel / (z + 1 - shape + fraction)
    return mp.log1p(-upper), mp.log(upper)


def compute_beta_tails(x, a, b):
    """Return the log cdf and the log survival function, from the hypergeometric series at the nearer end."""
    if x > 0.5:
        return compute_beta_tails(1 - x, b, a)[::-1]
    series = sum_positive_series(lambda n: x * (a + b + n) / (a + 1 + n))
    log_lower = compute_beta(x, a, b) + mp.log(x * (1 - x) * series / a)
    return log_lower, mp.log1p(-mp.exp(log_lower))


def compute_poisson(k, mean):
    return k * mp.log(mean) - mean - mp.loggamma(k + 1)


def compute_boxcox(x, power):
    return mp.expm1(power * mp.log(x)) / power if power else mp.log(x)


@pytest.mark.slow
def test_beta_tails():
    grid = product([1e-40, 0.02, 0.5, 0.51, 0.97, 1 - 2**-40], [0.05, 1, 2.3, 90], [0.05, 1, 4.01, 90])
    for x, a, b in [*grid, (0.49, 1e4, 1e4), (0.7, 1e4, 1e4), (2.1e-9, 2.2, 1e9), (1e-7, 2.2, 1e9)]:
        units = [min(x, 1 - x), a, b]
        check_expansion("beta_logsf", lambda *p: compute_beta_tails(*p)[1], (x, a, b), units, atol=1e-300)


def test_poisson_with_fractional_counts():
    for k, mean in product([1e-3, 0.5, 1, 7.25, 1e12], [1e-8, 6.5, 1.000001e12]):
        check_expansion("poisson_logpmf", compute_poisson, (k, mean), [k, mean])


@pytest.mark.parametrize("mean", [0, 1e-200, 3.5])
def test_poisson_with_a_count_of_zero(mean):
    value, gradient, hessian = compute_expansion("poisson_logpmf", (0, mean))
    assert_array_equal([value, gradient[1], hessian[1, 1]], [-mean, -1, 0])


def test_gamma():
    for x, shape in product([1e-30, 0.7, 12, 2.00001e10], [1e-4, 1, 12, 1e10]):
        check_expansion(
            "gamma_logpdf", lambda x, a, s: compute_poisson(a - 1, x / s) - mp.log(s), (x, shape, 2), [x, shape, 1]
        )


def test_boxcox_through_power_zero():
    for x, power in product([1e-30, 0.6, 1 + 2**-30, 1.7, 1e9], [-2, -1e-9, 0, 1e-14, 1e-4, 0.02, 0.9, 1.1]):
        check_expansion("boxcox", compute_boxcox, (x, power), [x, 1], atol=1e-30)


def test_boxcox_at_zero_and_infinity():
    x, power = np.array([[0], [inf], [-1], [nan]]), np.array([-2, 0, 0.5, nan])
    expected = [[-inf, -inf, -2, nan], [0.5, inf, inf, nan], [nan] * 4, [nan] * 4]
    assert_array_equal(densities.boxcox(x, power), expected)
    _, gradient, hessian = compute_expansion("boxcox", (0, 0.5))
    assert_allclose([gradient[1], hessian[1, 1]], [4, -16])  # of −1 / power


def test_negative_binomial():
    for k, mean, dispersion in product([0, 1, 7, 60, 1e9], [1e-8, 6.5, 1.00003e9], [1e-12, 1e-6, 0.4, 1, 3, 1e8]):
        units = [mean, max(dispersion, 1e-6)]
        check_expansion(
            "negative_binomial_logpmf", compute_negative_binomial, (k, mean, dispersion), units, constant_count=1
        )


@pytest.mark.parametrize(("k", "mean"), [(0, 2.5), (1, 0.1), (4, 2.5), (900, 1000.0)])
def test_negative_binomial_at_its_poisson_limit(k, mean):
    value, gradient, hessian = compute_expansion("negative_binomial_logpmf", (k, mean, 0))
    twice = k * mean**2 - 2 * mean**3 / 3 - (k - 1) * k * (2 * k - 1) / 6
    assert_allclose(value, stats.poisson.logpmf(k, mean), rtol=1e-12)
    assert_allclose(gradient[1:], [k / mean - 1, ((k - mean) ** 2 - k) / 2], rtol=1e-13)
    assert_allclose(hessian[1:, 1:], [[-k / mean**2, mean - k], [mean - k, twice]], rtol=1e-11)


def test_negative_binomial_with_mean_zero():
    value, gradient, hessian = compute_expansion("negative_binomial_logpmf", (0, 0, 0.5))
    assert value == 0
    assert_array_equal(gradient[1:], [-1, 0])
    assert_array_equal(hessian[1:, 1:], [[0.5, 0], [0, 0]])


@pytest.mark.parametrize(
    ("name", "formula", "below"), [("gev_logpdf", compute_gev, [-5, -1.1]), ("gpd_logpdf", compute_gpd, [])]
)
def test_extreme_values_through_shape_zero(name, formula, below):
    for z, shape in product([*below, 1e-6, 0.3, 2.1, 30, 1e6], [-3, -0.13, -1e-10, 0, 1e-7, 0.01, 0.2, 5]):
        if shape * z > -1:
            check_expansion(name, formula, (1 + 2 * z, shape, 1, 2), [1, 1 / max(1, z), 1, 1])


def test_weibull():
    for x, shape, scale in product([1e-30, 0.4, 3, 500], [1e-3, 1, 2.5, 40], [0.02, 3]):
        check_expansion("weibull_logpdf", compute_weibull, (x, shape, scale), [x, shape, scale])


def test_beta():
    for x, a, b in product([1e-12, 0.3, 0.999], *[[1e-8, 0.9, 1, 14, 1e9]] * 2):
        check_expansion("beta_logpdf", compute_beta, (x, a, b), [x, a, b])


def test_normal_tails():
    for z in [-1e8, -300, -20, -1, 0, 0.4, 6, 30]:
        check_expansion("normal_logcdf", compute_normal_logcdf, (1 + 2 * z, 1, 2), [1, 1, 1], atol=0)


@pytest.mark.parametrize(("name", "formula"), [("t_logpdf", compute_t_logpdf), ("t_logcdf", compute_t_logcdf)])
def test_t(name, formula):
    points = [*product([-1e15, -7, -0.5, 0.1, 9], [0.01, 1, 6, 400, 1e9]), (-40, 30), (1e3, 2.5)]
    for z, df in points:
        size = max(1, abs(z))
        check_expansion(name, formula, (1 + 2 * z, df, 1, 2), [size, df, size, 1], atol=0)


def test_t_at_its_centre_and_its_normal_limit():
    value, gradient, hessian = compute_expansion("t_logcdf", (0, 1, 0, 1))
    assert_allclose([value, gradient[0], hessian[0, 0]], [np.log(0.5), 2 / np.pi, -4 / np.pi**2], rtol=1e-12)
    for z in [-50, -1, 2]:
        value, gradient, hessian = compute_expansion("t_logcdf", (z, inf, 0, 1))
        expected = compute_reference_expansion(
            lambda x, df, loc, scale: compute_normal_logcdf(x, loc, scale), (z, 1, 0, 1), np.ones(4)
        )
        for actual, expected_part in zip((value, gradient, hessian), expected, strict=True):
            assert_allclose(actual, expected_part, rtol=1e-10, atol=1e-40)


@pytest.mark.parametrize(("name", "side"), [("gamma_logcdf", 0), ("gamma_logsf", 1)])
@pytest.mark.slow
def test_gamma_tails(name, side):
    grid = product([1e-30, 0.7, 1.99, 2, 12, 90, 1e9], [1e-4, 0.011, 1, 2.01, 12, 55])
    for z, shape in [*grid, (9000, 1e4), (1e4, 1e4), (10300, 1e4)]:
        check_expansion(name, lambda *p: compute_gamma_tails(*p)[side], (2 * z, shape, 2), [z, shape, 1], atol=1e-300)


@pytest.mark.parametrize(
    ("name", "point", "expected"),
    [
        *[("negative_binomial_logpmf", (k, 2, 0.5), -inf) for k in (-1, 0.5, inf)],
        ("negative_binomial_logpmf", (3, 0, 0.5), -inf),
        *[("gev_logpdf", (x, c, 0, 1), -inf) for x, c in [(-3, 0.5), (2, -0.5), (-1e3, 0), (inf, 0), (-inf, -1)]],
        *[("gpd_logpdf", (x, c, 0, 1), -inf) for x, c in [(-1, 0.5), (3, -0.5), (inf, 0)]],
        *[("weibull_logpdf", (x, 2, 1), -inf) for x in (-1, 0, 1e300, inf)],
        *[("beta_logpdf", (x, 2, 0.5), -inf) for x in (-1, 0, 1, inf)],
        *[("beta_logsf", (x, 2, 0.5), value) for x, value in [(-1, 0), (0, 0), (1, -inf), (inf, -inf)]],
        *[("poisson_logpmf", point, -inf) for point in [(-0.5, 2), (inf, 2), (0.5, 0)]],
        *[("gamma_logpdf", (x, 2, 1), -inf) for x in (-1, 0, inf)],
        ("t_logpdf", (inf, 3, 0, 1), -inf),
        *[("t_logcdf", (x, 3, 0, 1), value) for x, value in [(-inf, -inf), (inf, 0)]],
        *[("normal_logcdf", (x, 0, 1), value) for x, value in [(-inf, -inf), (inf, 0)]],
        *[("gamma_logcdf", (x, 3, 1), value) for x, value in [(-1, -inf), (0, -inf), (inf, 0)]],
        *[("gamma_logsf", (x, 3, 1), value) for x, value in [(-1, 0), (0, 0), (inf, -inf)]],
    ],
)
def test_derivatives_are_zero_outside_the_support(name, point, expected):
    value, gradient, hessian = compute_expansion(name, point)
    assert value == expected
    assert not gradient.any() and not hessian.any()


@pytest.mark.parametrize(
    ("name", "point", "positive"),
    [
        ("negative_binomial_logpmf", (0, 2, 0.1), [1, 2]),
        ("gev_logpdf", (1, 0.1, 0, 1), [3]),
        ("gpd_logpdf", (1, 0.1, 0, 1), [3]),
        ("weibull_logpdf", (1, 2, 1), [1, 2]),
        ("beta_logpdf", (0.5, 2, 3), [1, 2]),
        ("beta_logsf", (0.3, 2, 3), [1, 2]),
        ("poisson_logpmf", (1.5, 2), [1]),
        ("poisson_logpmf", (0, 2), [1]),
        ("gamma_logpdf", (1, 3, 1), [1, 2]),
        ("t_logpdf", (1, 3, 0, 1), [1, 3]),
        ("t_logcdf", (1, 3, 0, 1), [1, 3]),
        ("normal_logcdf", (1, 0, 1), [2]),
        ("gamma_logsf", (1, 3, 1), [1, 2]),
    ],
)
def test_nan_and_invalid_parameters_give_nan(name, point, positive):
    for i, invalid_value in [*product(range(len(point)), [nan]), *product(positive, [-0.5])]:
        assert np.isnan(compute_expansion(name, (*point[:i], invalid_value, *point[i + 1 :]))[0])


def test_random_arguments_broadcast_and_match_scipy():
    rng = np.random.default_rng(0)
    k, a, c = rng.integers(1, 40, (50, 1)), np.exp(rng.uniform(-3, 4, 60)), rng.uniform(-1, 1, 60)
    pairs = [
        (densities.negative_binomial_logpmf(k - 1, 5, a), stats.nbinom.logpmf(k - 1, 1 / a, 1 / (1 + 5 * a))),
        (densities.gev_logpdf(k, c, 9, 4), stats.genextreme.logpdf(k, -c, 9, 4)),
        (densities.gpd_logpdf(k, c, 9, 4), stats.genpareto.logpdf(k, c, 9, 4)),
        (densities.weibull_logpdf(k, a, 9), stats.weibull_min.logpdf(k, a, scale=9)),
        (densities.beta_logpdf(k / 40, a, 2), stats.beta.logpdf(k / 40, a, 2)),
        (densities.beta_logcdf(k / 40, a, a[::-1]), stats.beta.logcdf(k / 40, a, a[::-1])),
        (densities.poisson_logpmf(k - 1, a), stats.poisson.logpmf(k - 1, a)),
        (densities.gamma_logpdf(k, a, 2), stats.gamma.logpdf(k, a, scale=2)),
        (densities.boxcox(k, c), special.boxcox(k, c)),
        (densities.normal_logsf(k, 9, a), stats.norm.logsf(k, 9, a)),
        (densities.t_logsf(k, a, 9, 2), stats.t.logsf(k, a, 9, 2)),
        (densities.gamma_logcdf(k, a, 2), stats.gamma.logcdf(k, a, scale=2)),
    ]
    for actual, expected in pairs:
        assert_allclose(actual, expected, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_both_kinds_of_rule_work_in_pure_forward_and_pure_reverse_mode(mode):
    x = np.array([0.5, 3.0])

    def compute_total(shape):
        return jnp.sum(densities.gamma_logsf(x, shape) + densities.gpd_logpdf(x, shape))

    _, _, expected = compute_reference_expansion(
        lambda a: sum(compute_gamma_tails(v, a, 1)[1] + compute_gpd(v, a, 0, 1) for v in x), [0.6], [1]
    )
    assert_allclose(jax.jit(mode(mode(compute_total)))(0.6), expected[0, 0], rtol=1e-11)


@pytest.mark.parametrize("shape", [0.0, 0.9])
def test_third_derivative(shape):
    third = jax.jit(jax.grad(jax.grad(jax.grad(densities.gpd_logpdf, 1), 1), 1))(2.0, shape)
    with mp.workdps(DIGITS):
        assert_allclose(third, float(mp.diff(lambda c: compute_gpd(mp.mpf(2), c, 0, 1), shape, 3)), rtol=1e-11)


@jax.jit
def compute_mixture_expansion(point):
    def compute_logpdf(p):
        return densities.mixture_logpdf(p[:3], p[3:])

    return compute_logpdf(point), jax.grad(compute_logpdf)(point), jax.hessian(compute_logpdf)(point)


@pytest.mark.parametrize(
    "point",
    [
        (-1, -1, -1, 0.2, 0.3, 0.5),
        (-5000, -5001, -9000, 0.2, 0.3, 0.5),
        (-1, -2, 3, 0.4, 0.6, 0),
        (-inf, -2, -3, 0.2, 0.3, 0.5),
        (-inf, -2, -3, 0, 1, 0),
    ],
)
def test_mixture(point):
    def compute_mixture(*p):
        return mp.log(sum(w * mp.exp(v) for v, w in zip(p[:3], p[3:], strict=True)))

    expected = compute_reference_expansion(compute_mixture, point, np.ones(6))
    for actual, expected_part in zip(compute_mixture_expansion(np.array(point, dtype=float)), expected, strict=True):
        assert_allclose(actual, expected_part, rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize(
    ("point", "expected"),
    [((-inf, -inf, -inf, 0.2, 0.3, 0.5), -inf), ((-inf, 0, 0, 1, 0, 0), -inf), ((-5e3, 0, -inf, 1, 0, 0), -5e3)],
)
def test_degenerate_mixtures_have_finite_derivatives(point, expected):
    value, gradient, hessian = compute_mixture_expansion(np.array(point, dtype=float))
    assert value == expected
    assert np.isfinite(gradient).all() and np.isfinite(hessian).all()


def test_mixture_takes_lists_or_a_last_axis():
    logpdfs = np.random.default_rng(0).normal(size=(5, 2))
    expected = special.logsumexp(logpdfs, b=[0.25, 0.75], axis=1)
    assert_allclose(densities.mixture_logpdf(logpdfs, np.array([0.25, 0.75])), expected, rtol=1e-13)
    assert_allclose(densities.mixture_logpdf(list(logpdfs.T), [0.25, np.full(5, 0.75)]), expected, rtol=1e-13)
    assert np.isnan(densities.mixture_logpdf(logpdfs, np.array([-0.25, 1.25]))).all()
    with pytest.raises(InputError, match="last axis"):
        densities.mixture_logpdf(logpdfs.T, [0.25, 0.75])
