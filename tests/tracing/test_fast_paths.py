"""Each speed-up gives the answer of plain JAX on entire columns."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy import special, stats
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle
from mlejax.fitting import single
from mlejax.problem.build import read_problem

POINT = np.array([0.3, -0.2, 0.5, 0.1, -0.4, 0.25])


def simulate_data(n, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n, 3))
    return {"x": x, "z": z, "y": rng.normal(size=n), "g": rng.integers(0, 3, n), "dummies": x > 0}


def build_model(loglik, data):
    return read_problem(loglik, POINT, data, None, None, "raise")[0].objective.model


def assert_matches_plain_jax(loglik, data, point=POINT):
    @jax.jit
    def differentiate(p, d):
        return jax.jacfwd(loglik)(p, d), jax.hessian(lambda p: loglik(p, d).sum())(p)

    (scores, hessian), likelihood = differentiate(point, data), mle.Likelihood(loglik, data)
    assert_allclose(likelihood.hessian(point), hessian, rtol=1e-9, atol=1e-9)
    assert_allclose(likelihood.information(point, "opg"), scores.T @ scores, rtol=1e-9, atol=1e-9)


def make_regression(f):
    return lambda p, d: -jnp.cosh(d["y"] - d["x"] @ p[:3] - p[3] * f(d["z"][:, 0], d))


INTERACTING = {
    "length": lambda v, d: v / len(v),
    "length in Python": lambda v, d: v * (len(v) % 7),
    "length in NumPy": lambda v, d: v * jnp.asarray(np.array([1 / len(v), 1])).prod(),
    "a branch on length": lambda v, d: v if len(v) == 512 else -v,
    "trend": lambda v, d: jnp.arange(len(v)) / 1e3,
    "NumPy trend": lambda v, d: np.arange(len(v)) / 1e3,
    "first row": lambda v, d: v[0],
    "last row": lambda v, d: v[-1],
    "not the first": lambda v, d: jnp.where(jnp.arange(len(v)) > 0, v, 0),
    "set the first": lambda v, d: v.at[0].set(0),
    "reversal": lambda v, d: v[::-1],
    "lag": lambda v, d: jnp.roll(v, 1),
    "lag by index": lambda v, d: v[jnp.arange(len(v)) - 1],
    "padded lag": lambda v, d: jax.lax.pad(v, 0.0, [(1, -1, 0)]),
    "sort": lambda v, d: jnp.sort(v),
    "permutation": lambda v, d: v[jnp.argsort(d["y"])],
    "rank": lambda v, d: jnp.searchsorted(d["y"], v) / 1e3,
    "lookup": lambda v, d: v[d["g"]],
    "lookup along the rows": lambda v, d: jnp.take_along_axis(v, d["g"], 0),
    "centring": lambda v, d: v - v.mean(),
    "maximum": lambda v, d: v / v.max(),
    "softmax": lambda v, d: jax.nn.softmax(v),
    "inner product": lambda v, d: v / (v @ v),
    "cumulative sum": lambda v, d: v.cumsum() / 50,
    "scan": lambda v, d: jax.lax.scan(lambda a, b: (a / 2 + b, a), 0.0, v)[1],
    "groups": lambda v, d: jax.ops.segment_sum(v, d["g"], 3)[d["g"]] / 50,
    "scatter": lambda v, d: jnp.zeros_like(v).at[d["g"]].add(v / 50),
    "convolution": lambda v, d: jnp.convolve(v, jnp.ones(3), "same"),
    "reshape": lambda v, d: d["z"].reshape(3, -1)[0],
    "QR": lambda v, d: jnp.linalg.qr(d["z"])[0][:, 0],
    "random": lambda v, d: jax.random.normal(jax.random.key(0), v.shape),
    "inside a loop": lambda v, d: jax.lax.fori_loop(0, 2, lambda _, v: v - v.mean(), v),
    "inside a branch": lambda v, d: jax.lax.cond(v.sum() > 0, lambda: v, lambda: -v),
    "inside a library function": lambda v, d: jax.nn.log_softmax(v),
}
INDEPENDENT = {
    "elementwise": lambda v, d: jnp.where(v > 0, v, jnp.ones_like(v)),
    "along a row": lambda v, d: jnp.sort(d["z"].cumsum(1), 1)[:, ::-1].mean(1),
    "table": lambda v, d: jnp.array([0.1, 0.2, 0.4])[d["g"]],
    "choice": lambda v, d: d["z"][jnp.arange(len(v)), d["g"]],
    "take": lambda v, d: jnp.take_along_axis(d["z"], d["g"][:, None], 1)[:, 0],
    "scan along a row": lambda v, d: jax.lax.scan(lambda a, b: (a / 2 + b, None), v, d["z"].T)[0],
    "vmap": lambda v, d: jax.vmap(lambda z, g: z[g])(d["z"], d["g"]),
    "distributions": lambda v, d: norm.logcdf(v) * norm.cdf(v) + stats.t.logpdf(v, 1 + v**2) / 9 + stats.cauchy.cdf(v),
    "bins": lambda v, d: jnp.interp(v, jnp.arange(3.0), jnp.array([0.1, 0.5, 0.2])) + jnp.log2(1 + v**2),
}


@pytest.mark.parametrize("f", INTERACTING.values(), ids=INTERACTING)
def test_rows_that_interact_are_not_cut(f):
    for n in 3, 512, 700:
        assert build_model(make_regression(f), simulate_data(n)).rowwise is None


@pytest.mark.parametrize("name", ["length", "trend", "scan"])
def test_unblocked_model(name):
    assert_matches_plain_jax(make_regression(INTERACTING[name]), simulate_data(700))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("n", [6000, 6007])
@pytest.mark.slow
def test_long_scans(n, reverse):
    def compute_loglik(p, d):
        def step(level, z):
            return jnp.tanh(p[3] * level + p[:3] * z), level.sum()

        last, levels = jax.lax.scan(step, p[3:], d["z"], reverse=reverse)
        return -jnp.cosh(d["y"] - levels - last.sum())

    assert_matches_plain_jax(compute_loglik, simulate_data(n))


@pytest.mark.parametrize("f", INDEPENDENT.values(), ids=INDEPENDENT)
@pytest.mark.slow
def test_independent_rows_are_cut_into_blocks(f):
    assert build_model(make_regression(f), simulate_data(700)).rowwise is not None
    assert_matches_plain_jax(make_regression(f), simulate_data(700))


@pytest.mark.parametrize("n", [1, 2, 3, 511, 512, 513, 20_001])
def test_any_number_of_rows(n):
    data = simulate_data(n) | {"nodes": np.array([0.1, 0.2, 0.3])}
    assert_matches_plain_jax(lambda p, d: -jnp.cosh(d["y"] - d["x"] @ p[:3] - d["z"] @ d["nodes"] * p[3]), data)


def compute_multinomial_loglik(p, d):
    return jax.nn.log_softmax(d["x"] @ jnp.c_[jnp.zeros(3), p.reshape(3, 2)])[jnp.arange(len(d["g"])), d["g"]]


LINEAR_PREDICTORS = {
    "two": lambda p, d: norm.logpdf(d["y"], d["x"] @ p[:3], jnp.exp(d["z"] @ p[3:])),
    "shared": lambda p, d: jnp.sin(d["x"] @ p[:3]) * jnp.cos(d["z"] @ p[1:4]),
    "also used directly": lambda p, d: jnp.sin(d["x"] @ p[:3] * p[1]) * p[4] - (p**2).sum(),
    "repeated": lambda p, d: jnp.sin(d["x"] @ jnp.concatenate([p[:2], p[:1]])),
    "strided": lambda p, d: jnp.sin(d["x"] @ p[::2]) * (d["z"] @ p[::-2]),
    "with a constant": lambda p, d: jnp.sin(d["x"] @ jnp.r_[1.0, p[:2]] + d["y"]),
    "split": lambda p, d: jnp.sin(
        d["x"] @ jnp.split(p, 2)[0] + d["z"] @ jnp.copy(jnp.unstack(p.reshape(3, 2), axis=1)[1])
    ),
    "stack and pad": lambda p, d: jnp.sin(d["x"] @ jnp.stack([p[:3], jnp.pad(p[4:], (1, 0))], 1)).prod(1),
    "matrix": compute_multinomial_loglik,
    "transposed": lambda p, d: jnp.sin(p.reshape(2, 3) @ d["x"].T).prod(0),
    "transposed coefficients": lambda p, d: jnp.sin(d["x"] @ p.reshape(2, 3).T).prod(1),
    "one column": lambda p, d: jnp.sin(d["x"] @ p[:3, None])[:, 0],
    "einsum": lambda p, d: jnp.sin(jnp.einsum("kj,nj->nk", p.reshape(2, 3), d["x"])).prod(1),
    "built design": lambda p, d: jnp.sin(jnp.c_[d["x"], d["dummies"]] @ p),
    "boolean design": lambda p, d: jnp.sin(d["dummies"] @ p[:3]),
    "nested": lambda p, d: jnp.sin((d["z"] * (d["x"] @ p[:3])[:, None]) @ p[3:]),
    "per_row": mle.per_row(lambda p, row: jnp.sin(p[:3] @ row["x"]) * p[3:][row["g"]]),
}


@pytest.mark.parametrize("loglik", LINEAR_PREDICTORS.values(), ids=LINEAR_PREDICTORS)
@pytest.mark.slow
def test_linear_predictors(loglik):
    assert build_model(loglik, simulate_data(700)).block.predictors
    assert_matches_plain_jax(loglik, simulate_data(700))


@pytest.mark.parametrize(("width", "channels"), [(120, 1), (60, 2), (23, 5)])
@pytest.mark.slow
def test_wide_predictors_and_those_with_many_channels(width, channels):
    def compute_loglik(p, d):
        wide = jnp.sin(d["x"] @ p[4:].reshape(width, channels)).prod(1)
        return jnp.cos(wide * p[0] + d["z"] @ p[1:4])

    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(600, width)), "z": rng.normal(size=(600, 3))}
    assert_matches_plain_jax(compute_loglik, data, rng.normal(size=4 + width * channels) / 5)


@pytest.mark.parametrize("shift", [0, 1, 5])
@pytest.mark.parametrize("n", [32_769, 100_352])
def test_rows_read_in_place_at_any_address(n, shift):
    numbers = np.random.default_rng(0).normal(size=3 * n + 8)
    data = {"x": numbers[shift : shift + 3 * n].reshape(n, 3), "y": numbers[-n - shift - 1 : -shift - 1]}
    data["on"] = (numbers > 0)[shift : shift + n]
    assert_matches_plain_jax(lambda p, d: -jnp.cosh(d["y"] - d["x"] @ p[:3] - d["on"] * p[3]), data)


OVERRIDDEN = {
    "log": lambda u: jnp.log(1e-3 + u**2) + jnp.log1p(jnp.exp(u)),
    "gamma": lambda u: special.gammaln(jnp.exp(u)) + special.digamma(1 + u**2),
    "normal": lambda u: norm.logcdf(2 * u),
    "softplus": lambda u: jnp.logaddexp(0, 20 * u) + jnp.abs(u) ** 3,
    "xlogy": lambda u: special.xlogy(jnp.round(u**2), 1 + u**2),
    "under vmap": lambda u: jax.vmap(jnp.logaddexp, (0, None), 1)(jnp.stack([u, -u]), u**2).sum(1),
}


@pytest.mark.parametrize("f", OVERRIDDEN.values(), ids=OVERRIDDEN)
@pytest.mark.slow
def test_overridden_special_functions(f):
    assert_matches_plain_jax(lambda p, d: f(d["x"] @ p[:3] + d["y"] * p[3]), simulate_data(700))


@pytest.mark.parametrize(
    ("f", "smooth"),
    [
        (norm.cdf, True),
        (lambda u: special.logit(u) + jax.nn.log1mexp(u), True),
        (lambda u: stats.t.logpdf(1.0, u) + special.betaln(u, 2.0), True),
        (jax.nn.relu, False),
        (lambda u: special.logsumexp(jnp.stack([u, -u]), 0), True),
        (lambda u: jax.nn.log_softmax(jnp.stack([u, -u], 1))[:, 0], True),
        (lambda u: norm.cdf(abs(u)), False),
        (lambda u: special.logsumexp(jnp.stack([u, -u]), 0, where=u > 0), False),
    ],
)
def test_only_the_branches_inside_smooth_functions_are_trusted(f, smooth):
    assert build_model(lambda p, d: f(d["x"] @ p[:3]), simulate_data(700)).properties.is_smooth == smooth


def compute_logit_loglik(p, d):
    index = d["x"] @ p
    return d["y"] * index - jnp.logaddexp(0, index)


def simulate_binary(n, p, seed=0):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(n), rng.normal(size=(n, p - 1))]
    return {"x": x, "y": 1.0 * (x[:, 1] + rng.logistic(size=n) > 0)}


@pytest.mark.parametrize("kind", ["plain", "sorted", "rare dummy", "weighted"])
def test_the_warm_start_ends_at_the_maximum_of_all_the_rows(kind, monkeypatch):
    data, results, maximise = simulate_binary(100_000, 8), [], single.maximise_from_subsample
    x, y, w = data["x"], data["y"], 1 + np.arange(100_000) % (3 if kind == "weighted" else 1)
    if kind == "sorted":
        x, y = x[np.argsort(y)], np.sort(y)
    if kind == "rare dummy":  # which the subsample misses or finds separated
        x[:, -1] = np.arange(len(y)) < 12
    monkeypatch.setattr(
        single, "maximise_from_subsample", lambda *arguments: results.append(maximise(*arguments)) or results[-1]
    )
    fit = mle.fit(compute_logit_loglik, np.zeros(8), {"x": x, "y": y}, freq_weights=w if kind == "weighted" else None)
    reference = sm.Logit(y.repeat(w), x.repeat(w, 0)).fit(disp=0)
    assert results[0] or kind == "rare dummy"
    assert_allclose((fit.params - reference.params) / reference.bse, 0, atol=1e-4)
    assert_allclose(fit.se, reference.bse, rtol=1e-4)


@pytest.mark.parametrize("count", [3, 40, 400])
def test_the_warm_start_does_not_hide_separation(count):
    data = simulate_binary(100_000, 8)
    data["x"][:, -1] = np.arange(100_000) % (100_000 // count) == 0
    data["y"][data["x"][:, -1] == 1] = 1
    with pytest.raises(mle.FitError, match=r"theta\[7\] tends to \+infinity"):
        mle.fit(compute_logit_loglik, np.zeros(8), data)


@pytest.mark.parametrize("n", [50, 20_000])
def test_nan_in_the_branch_not_taken(n):
    y = np.random.default_rng(0).poisson(1, n) * 1.0
    fit = mle.fit(lambda p, y: jnp.where(y > 0, norm.logpdf(jnp.log(y), p), 0), 1.0, y, cov="sandwich")
    logs = np.log(y[y > 0])
    assert_allclose([fit.params, fit.se], [logs.mean(), logs.std() / len(logs) ** 0.5], rtol=1e-6)


def test_a_loop_that_reverse_mode_cannot_differentiate():
    def compute_root(p):
        return jax.lax.while_loop(lambda z: abs(z * z - p) > 1e-14 * p, lambda z: (z + p / z) / 2, p + 1)

    y = np.random.default_rng(0).normal(2, 1, 50)
    fit = mle.fit(lambda p, y: norm.logpdf(y, compute_root(p)), mle.positive(1.0), y)
    assert_allclose([fit.params, fit.se], [y.mean() ** 2, 2 * y.mean() / 50**0.5], rtol=1e-6)


def test_a_softplus_written_by_hand_at_a_zero_start():
    def compute_loglik(p, d):
        index = d["x"] @ p
        return d["y"] * index - jnp.maximum(index, 0) - jnp.log1p(jnp.exp(-jnp.abs(index)))

    data = simulate_binary(300, 3)
    assert_allclose(
        mle.fit(compute_loglik, np.zeros(3), data).se, sm.Logit(data["y"], data["x"]).fit(disp=0).bse, rtol=1e-6
    )


@pytest.fixture
def compilations():
    events = []

    def record_event(event, *_, **__):
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.parametrize("distance", [-0.02, 0, 0.003, 0.25])
def test_large_fit_beside_a_boundary_has_the_exact_status_and_error(distance):
    for seed in range(3):
        y = np.random.default_rng(seed).normal(size=400_000)
        y += distance / len(y) ** 0.5 - y.mean()  # `distance` is in standard errors
        with warnings.catch_warnings(action="ignore", category=mle.FitWarning):
            fit = mle.fit(lambda p, y: -((y - p) ** 2) / 2, mle.positive(0.1), y)
        assert fit.status == ("converged" if distance > 0 else "boundary")
        assert_allclose(fit.params * len(y) ** 0.5, max(distance, 0), atol=1e-4)
        assert_allclose(fit.se * len(y) ** 0.5, 1 if distance > 0 else np.nan, rtol=2e-3)


def test_one_compilation_serves_new_data_lengths_and_constants(compilations):
    def fit(n, seed):
        offsets = np.full(3, 0.01 * seed)
        start = {"b": np.zeros(3), "shrink": mle.fixed(0.77 + seed)}
        mle.fit(
            lambda p, d: compute_logit_loglik(p["b"] / p["shrink"] + offsets, d), start, simulate_binary(n, 3, seed)
        ).with_cov("hc1")

    fit(300, 0)
    assert compilations
    compilations.clear()
    for seed, n in enumerate([300, 301, 512, 5000], 1):
        fit(n, seed)
    assert not compilations


@pytest.mark.parametrize("f", [INDEPENDENT["take"], INTERACTING["scan"]], ids=["take", "scan"])
def test_a_second_fit_compiles_nothing(f, compilations):
    mle.fit(make_regression(f), np.zeros(4), simulate_data(300))
    compilations.clear()
    mle.fit(make_regression(f), np.zeros(4), simulate_data(300, 1))
    assert not compilations
