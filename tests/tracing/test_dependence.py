"""The elements that are reported to depend on a NaN are those whose value changes with the number in its position."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats
from numpy.testing import assert_array_equal

import mlejax as mle
from tests.tracing.helpers import find_missing_elements

RNG = np.random.default_rng(0)
SHAPE = (6, 3)
MISSING_MASK = np.isin(np.arange(18), [4, 12, 14]).reshape(SHAPE)
DATA = {"x": np.where(MISSING_MASK, np.nan, RNG.normal(size=SHAPE)), "seen": ~MISSING_MASK, "code": np.arange(6) % 3}
PARAMS = np.array([0.5, -1.0, 2.0])
MATRIX = np.eye(3) + 0.1


def find_root(target):
    return lax.custom_root(lambda r: r - target, 0.0, lambda f, r: r - f(r), lambda g, y: y / g(1.0))


def count_halvings(value):
    return lax.while_loop(lambda state: state[0] > 0.01, lambda s: (s[0] / 2, s[1] + 1), (abs(value), 0.0))[1]


def accumulate(carry, row):
    return carry / 2 + row, carry


EXACT_FUNCTIONS = [
    lambda p, d: d["x"][:, 1] - d["x"][:, 0] > 0,
    lambda p, d: d["x"] @ p,
    lambda p, d: d["x"].T @ d["seen"][:, 1],
    lambda p, d: jnp.einsum("ij,ik->ijk", d["x"], jnp.ones(SHAPE)),
    lambda p, d: p * d["seen"] * d["x"],
    lambda p, d: jnp.exp(d["x"]) ** (1.0 * d["seen"]),
    lambda p, d: jnp.where(d["seen"], d["x"], p),
    lambda p, d: (d["x"] > 0) & d["seen"] | (d["x"][::-1] > 0),
    lambda p, d: jnp.pad(jnp.tile(d["x"].T, 2), 1)[::-1, 1::2],
    lambda p, d: jnp.stack(jnp.split(d["x"], 2), 1),
    lambda p, d: d["x"].cumsum(0) + lax.cumsum(d["x"], 1, reverse=True),
    lambda p, d: jnp.sort(d["x"], 1).max(1),
    lambda p, d: d["x"][jnp.arange(6), d["code"]],
    lambda p, d: jax.vmap(lambda row, code: row.at[code].set(0.0))(d["x"], d["code"]),
    lambda p, d: jax.ops.segment_sum(d["x"], d["code"], 3),
    lambda p, d: lax.dynamic_update_slice(d["x"], jnp.ones((2, 2)), (d["code"][1], d["code"][0])),
    lambda p, d: jnp.searchsorted(jnp.linspace(-3, 3, 99), d["x"]),
    lambda p, d: jnp.linalg.solve(MATRIX, d["x"].T),
    lambda p, d: jnp.linalg.slogdet(MATRIX + d["x"][:, None] ** 2)[1],
    lambda p, d: lax.scan(accumulate, p, d["x"])[1],
    lambda p, d: lax.map(lambda row: lax.cond(row["seen"][0], lambda: row["x"], lambda: p), d),
    lambda p, d: jax.vmap(count_halvings)(d["x"][:, 1]),
    lambda p, d: jax.vmap(find_root)(d["x"][:, 0]),
    lambda p, d: jax.checkpoint(jax.nn.relu)(d["x"]),
    lambda p, d: special.logsumexp(d["x"], 1),
    lambda p, d: jnp.convolve(jax.device_put(d["x"])[:, 0], p[:2]),
    lambda p, d: lax.reduce_window(d["x"], 0.0, lax.add, (2, 1), (1, 1), "SAME"),
]


def concatenate_results(functions):
    return lambda p, d: jnp.concatenate([1.0 * f(p, d).ravel() for f in functions])


def find_changing_elements(f, data):
    """Return the elements of `f` that differ between random values in the positions of the NaN."""
    fills = 3 * np.random.default_rng(1).normal(size=(100, *SHAPE))
    evaluate = jax.jit(jax.vmap(lambda x: f(jnp.asarray(PARAMS), jax.tree.map(jnp.asarray, data | {"x": x}))))
    results = np.asarray(evaluate(np.where(np.isnan(data["x"]), fills, data["x"])))
    return np.ptp(results, 0) > 1e-12


def test_each_kind_of_operation_propagates_exactly():
    f = concatenate_results(EXACT_FUNCTIONS)
    assert_array_equal(find_missing_elements(f, PARAMS, DATA), find_changing_elements(f, DATA))


@pytest.mark.parametrize("seed", range(3))
def test_no_dependence_is_missed_in_random_compositions(seed):
    steps = [
        lambda v, p, d: jnp.where(d["seen"], v, p),
        lambda v, p, d: jnp.where(v > 0, 1.0, d["x"]),
        lambda v, p, d: v - v[::-1],
        lambda v, p, d: v * (d["code"] > 0)[:, None],
        lambda v, p, d: v[d["code"]],
        lambda v, p, d: jnp.roll(v, 1, 1),
        lambda v, p, d: v @ np.triu(MATRIX),
        lambda v, p, d: jnp.maximum(v, 0).cumsum(0),
        lambda v, p, d: v.at[d["code"]].max(v),
        lambda v, p, d: jnp.fft.fft(v).real,
    ]
    rng = np.random.default_rng(seed)

    def compose(indices):
        def apply_steps(p, d):
            value = d["x"]
            for index in indices:
                value = steps[index](value, p, d)
            return value

        return apply_steps

    f = concatenate_results([*map(compose, rng.integers(len(steps), size=(8, 3)))])
    data = DATA | {"x": np.where(rng.random(SHAPE) < 0.15, np.nan, rng.normal(size=SHAPE))}
    is_reported = find_missing_elements(f, PARAMS, data)
    assert not (find_changing_elements(f, data) & ~is_reported).any()
    assert not is_reported.all()


def test_only_the_users_test_of_the_same_value_masks_it():
    masking = [
        lambda x: jnp.nan_to_num(x),
        lambda x: jnp.where(jnp.isnan(x), 0, x),
        lambda x: jnp.where(jnp.isfinite(2 * x), x, 0),
        lambda x: jnp.where(x != x, 0, x),
        lambda x: ~jnp.isnan(x) & (x > 0),
        lambda x: jnp.broadcast_to(jnp.nanmean(x, 0) + jnp.nanmedian(x) + jnp.nanmax(x), SHAPE),
        jax.jit(jax.vmap(lambda x: jnp.where(jnp.isnan(x), 0, x))),
        lambda x: lax.scan(lambda last, row: (row, jnp.nan_to_num(last)), jnp.zeros(3), x)[1],
    ]
    not_masking = [
        lambda x: jnp.where(jnp.isnan(jnp.roll(x, 3)), 0, x > 0),
        lambda x: jnp.isnan(jnp.where(x > 0, x, 0)),
        lambda x: jnp.isinf(x),
        lambda x: jnp.fmax(0, x),
        lambda x: jnp.heaviside(x, 0) > 0,
        lambda x: jnp.isclose(x, 0),
        lambda x: stats.nbinom.logpmf(x, 3.0, 0.4) > -2,
        lambda x: mle.densities.normal_logcdf(x) > -1,
        lambda x: ~jnp.isnan(x) * x,  # which is NaN
    ]
    f = concatenate_results([lambda p, d, g=g: g(d["x"]) for g in masking + not_masking])
    expected = [np.zeros(SHAPE)] * len(masking) + [MISSING_MASK] * len(not_masking)
    assert_array_equal(find_missing_elements(f, PARAMS, DATA).reshape(-1, *SHAPE), expected)


def test_a_parameter_that_is_zero_masks_nothing():
    assert find_missing_elements(lambda p, d: p * d["x"] + (d["x"] @ p)[:, None], np.zeros(3), DATA).sum() == 6


def test_a_value_that_passes_through_a_reference_is_not_lost():
    def copy_through_reference(p, d):
        reference = jax.new_ref(jnp.zeros(SHAPE))
        reference[...] = d["x"]
        return reference[...] > 0

    assert find_missing_elements(copy_through_reference, PARAMS, DATA)[MISSING_MASK.ravel()].all()


def list_densities():
    """Yield each univariate function of `jax.scipy.stats`, with 0.5 or 3 for each required argument."""
    multivariate = {"dirichlet", "multinomial", "multivariate_normal"}
    for module in (module for name, module in vars(stats).items() if name not in multivariate and name[0] != "_"):
        for density in filter(None, (getattr(module, name, None) for name in ("logpdf", "logpmf"))):
            if isinstance(module, type(stats)):
                parameters = [*inspect.signature(density).parameters.values()][1:]
                required = [item.name for item in parameters if item.default is item.empty]
                yield density, [3.0 if name in ("n", "b", "df") else 0.5 for name in required]


def test_every_density_depends_on_exactly_its_missing_rows():
    y = np.array([1.0, np.nan, 0.0, 1.0])
    functions = [lambda p, d, f=f, rest=rest: f(d, *(p[0] * a for a in rest)) > -1 for f, rest in list_densities()]
    assert len(functions) > 20
    is_reported = find_missing_elements(concatenate_results(functions), [1.0], y).reshape(-1, 4)
    assert_array_equal(is_reported, np.broadcast_to(np.isnan(y), is_reported.shape))
