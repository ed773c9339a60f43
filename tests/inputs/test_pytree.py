"""Any pytree as `start`."""

import copy
import pickle
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import mlejax as mle
from mlejax.inputs.start import read_matching_values, read_start

RNG = np.random.default_rng(0)
X = RNG.uniform(1, 2, (40, 1))
Y = 1 + 2 * X[:, 0] + RNG.normal(size=40)
DATA = {"x": X, "y": Y}
SETTINGS = {"offset": 0.0}


class NormalParams(NamedTuple):
    mean: float
    scale: float

    def compute_location(self):
        return self.mean + SETTINGS["offset"]


@jax.tree_util.register_dataclass
@dataclass
class Block:
    weights: list
    order: int = 2
    label: str = field(default="block", metadata={"static": True})


class Regression(eqx.Module):
    layers: list
    scale: float
    link: Callable = abs
    power: int = 1
    has_bias: bool = True
    columns: jax.Array = eqx.field(default_factory=lambda: jnp.array([0]))
    title: str = eqx.field(default="regression", static=True)

    def __call__(self, x):
        return jax.vmap(self.layers[0])(self.link(x[:, self.columns]) ** self.power)[:, 0]


def make_regression(**fields):
    return Regression([eqx.nn.Linear(1, 1, key=jax.random.key(0))], mle.positive(1.0), **fields)


def compute_regression_loglik(model, data):
    return norm.logpdf(data["y"], model(data["x"]), model.scale)


def compute_normal_loglik(params, y):
    return norm.logpdf(y, params.compute_location(), params.scale)


def get_line(model):
    return np.stack([model.layers[0].weight[..., 0, 0], model.layers[0].bias[..., 0]], -1)


@pytest.fixture(scope="module")
def module_fit():
    return mle.fit(compute_regression_loglik, make_regression(), DATA)


@pytest.mark.parametrize(
    ("start", "expected_names"),
    [
        ([[1, 2], [3, 4]], ["theta[0,0]", "theta[0,1]", "theta[1,0]", "theta[1,1]"]),
        ({"b": [np.zeros(1), np.zeros(1)]}, ["b[0,0]", "b[1,0]"]),
        ({"b": [np.zeros(1), 0.0]}, ["b[0][0]", "b[1]"]),
        ((0.0, mle.positive(1.0)), ["theta[0]", "theta[1]"]),
        ([{"z": 0.0, "a": 0.0, "link": "log"}, {"z": 0.0, "a": None}], ["theta[0].z", "theta[0].a", "theta[1].z"]),
        (OrderedDict(z=0.0, a=NormalParams(0, 1)), ["z", "a.mean", "a.scale"]),
        ({"block": Block([np.zeros(1), np.ones(1)])}, ["block.weights[0][0]", "block.weights[1][0]"]),
        (Block([1.0, 2.0]), ["weights[0]", "weights[1]"]),
    ],
)
def test_names_follow_the_path(start, expected_names):
    layout, values = read_start(start)
    params = layout.unflatten(values)
    assert list(layout.names) == expected_names
    assert type(params) is type(start) or isinstance(params, np.ndarray)
    assert_array_equal(layout.flatten_params(params), values)
    assert_array_equal(read_matching_values(layout, start, "start"), values)
    assert pickle.loads(pickle.dumps(layout)).leaves == layout.leaves


def test_dicts_inside_other_nodes_keep_the_order_written():
    layout, values = read_start([{"z": 1.0, "link": "log", "a": 2.0}])
    assert list(layout.unflatten(values)[0].items()) == [("z", 1), ("link", "log"), ("a", 2)]


def test_module_matches_least_squares(module_fit):
    expected, unscaled_cov = np.polyfit(X[:, 0], Y, 1, cov="unscaled")
    assert module_fit.names == ["layers[0].weight[0,0]", "layers[0].bias[0]", "scale"]
    assert_allclose(get_line(module_fit.params), expected, rtol=1e-6)
    assert_allclose(get_line(module_fit.se), module_fit.params.scale * np.diag(unscaled_cov) ** 0.5, rtol=1e-5)
    assert_allclose(module_fit.params(X), np.polyval(expected, X[:, 0]), rtol=1e-6)
    assert (module_fit.se.link, module_fit.se.power, module_fit.se.title) == (abs, 1, "regression")


def test_module_is_a_start_everywhere(module_fit):
    expected = np.polyfit(X[:, 0], Y, 1)
    refit = mle.fit(compute_regression_loglik, module_fit.start, DATA, starts=[make_regression()])
    fits = mle.fit_many(compute_regression_loglik, make_regression(), {"y": np.stack([Y, 2 * Y])}, shared={"x": X})
    solved = mle.solve(compute_regression_loglik, make_regression(), DATA)
    assert_allclose([get_line(refit.params), get_line(solved.params)], [expected, expected], rtol=1e-6)
    assert_allclose(get_line(fits.params), [expected, 2 * expected], rtol=1e-6)


def test_refit_uses_the_changed_static_fields(module_fit):
    fit = mle.fit(compute_regression_loglik, make_regression(power=2), DATA)
    assert_allclose(get_line(fit.params), np.polyfit(X[:, 0] ** 2, Y, 1), rtol=1e-6)


def test_refit_uses_the_current_state_that_a_method_reads(monkeypatch):
    for offset in 1.0, 5.0:
        monkeypatch.setitem(SETTINGS, "offset", offset)
        fit = mle.fit(compute_normal_loglik, NormalParams(0, mle.positive(1.0)), Y)
        assert_allclose(fit.params, NormalParams(Y.mean() - offset, Y.std()), rtol=1e-6)


def test_member_with_other_static_fields_is_invalid():
    data = {"y": np.stack([Y, 2 * Y])}
    with pytest.warns(mle.FitWarning):
        fits = mle.fit_many(
            compute_regression_loglik,
            lambda data: make_regression(power=1 + int(data["y"].mean() > 1.5 * Y.mean())),
            data,
            shared={"x": X},
        )
    assert list(fits.status) == ["converged", "invalid"]


def test_pickle_keeps_the_structure_and_a_file_has_nested_dicts(module_fit, tmp_path):
    for fit in pickle.loads(pickle.dumps(module_fit)), copy.deepcopy(module_fit):
        assert eqx.tree_equal(fit.params, module_fit.params)
    module_fit.save(tmp_path / "fit")
    loaded = mle.load(tmp_path / "fit")
    assert loaded.params["layers"][0]["bias"] == module_fit.params.layers[0].bias
    assert loaded.names == module_fit.names == list(read_start(loaded.start)[0].names)


@pytest.mark.parametrize(
    ("params", "pattern"), [({"mean": 0.0}, "needs 'scale'"), ({"mean": 0, "scale": 1, "df": 3}, "'df'")]
)
def test_mismatched_further_start_is_named(params, pattern):
    with pytest.raises(mle.InputError, match=pattern):
        read_matching_values(read_start(NormalParams(0.0, 1.0))[0], params, "starts")
