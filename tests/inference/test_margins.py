"""Marginal effects through a formula and for choice data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import mlejax as mle

RNG = np.random.default_rng(0)
FORMULA = "y ~ age + I(age**2) + region + age:region"
TABLE = pd.DataFrame({"age": RNG.uniform(2, 6, 300), "region": RNG.choice(["east", "west"], 300)})
TABLE["y"] = 1.0 * (RNG.logistic(size=300) < TABLE["age"] - 4)

PERSON_COUNT = 100
ATTRIBUTES = RNG.uniform(1, 3, (PERSON_COUNT, 3, 2))
CHOSEN = np.eye(3)[(ATTRIBUTES @ [-1, 0.5] + RNG.gumbel(size=(PERSON_COUNT, 3))).argmax(1)]
PERSON_WEIGHTS = RNG.integers(1, 4, PERSON_COUNT)
CHOICE_START = {"beta": mle.coefs(["price", "comfort"])}


def compute_probability(p, d):
    return jax.nn.sigmoid(d["x"] @ p["beta"])


def compute_logit_loglik(p, d):
    return jnp.log(jnp.where(d["y"], compute_probability(p, d), 1 - compute_probability(p, d)))


def assert_matches_delta_method(estimate, compute_expected, beta, cov):
    """Compare with `compute_expected(beta)`, whose Jacobian is taken by central differences."""
    steps = 1e-5 * np.eye(len(beta))
    jacobian = np.array([np.ravel(compute_expected(beta + h) - compute_expected(beta - h)) / 2e-5 for h in steps]).T
    assert_allclose(estimate.estimate, compute_expected(beta), rtol=1e-5)
    assert_allclose(estimate.cov, jacobian @ cov @ jacobian.T, rtol=1e-4, atol=1e-9)


@pytest.fixture(scope="module")
def formula_fit():
    data, coefs = mle.design(FORMULA, TABLE)
    return mle.fit(compute_logit_loglik, {"beta": coefs}, data)


@pytest.mark.parametrize("at", ["each", "mean"])
@pytest.mark.parametrize("kind", ["slope", "elasticity", "contrast"])
def test_formula_variable_moves_every_term(formula_fit, at, kind):
    peer = smf.logit(FORMULA, TABLE).fit(disp=0)
    age, west = TABLE["age"].to_numpy(), 1.0 * (TABLE["region"] == "west").to_numpy()
    age, west = (age, west) if at == "each" else (age.mean(), west.mean())

    def compute_expected(beta):
        b = dict(zip(peer.params.index, beta, strict=True))
        shift = b["region[T.west]"] + b["age:region[T.west]"] * age
        east = b["Intercept"] + b["age"] * age + b["I(age ** 2)"] * age**2
        if kind == "contrast":
            return np.mean(expit(east + shift) - expit(east))
        probability = expit(east + west * shift)
        slope = (b["age"] + 2 * b["I(age ** 2)"] * age + b["age:region[T.west]"] * west) * (1 - probability)
        return np.mean(slope * (probability if kind == "slope" else age))

    if kind == "contrast":
        estimate = formula_fit.margins(compute_probability, "region", at, ("east", "west"))
    else:
        estimate = formula_fit.margins(compute_probability, "age", at, kind=kind)
    assert_matches_delta_method(estimate, compute_expected, peer.params.to_numpy(), peer.cov_params().to_numpy())


@pytest.mark.parametrize(
    ("variable", "options", "message"),
    [
        ("income", {}, "income"),
        ("region", {}, "category"),
        ("region", {"contrast": ("east", "south")}, "south"),
        ("age", {"kind": "ratio"}, "ratio"),
        ("age", {"kind": "elasticity", "contrast": (2, 3)}, "only one"),
    ],
)
def test_invalid_variables_are_refused(formula_fit, variable, options, message):
    with pytest.raises(mle.InputError, match=message):
        formula_fit.margins(compute_probability, variable, **options)


def compute_price_elasticities(beta):
    """Entry [j, k] is the mean elasticity of the probability of j in the price of k."""
    probabilities = softmax(ATTRIBUTES @ beta, axis=1)
    elasticities = beta[0] * ATTRIBUTES[:, None, :, 0] * (np.eye(3) - probabilities[:, None])
    return np.average(elasticities, 0, PERSON_WEIGHTS)


def test_three_dimensional_choice_data_give_a_matrix_of_elasticities():
    def compute_shares(p, d):
        return jax.nn.softmax(d["x"] @ p["beta"])

    data = {"x": ATTRIBUTES, "chosen": CHOSEN}
    loglik = lambda p, d: jnp.log((d["chosen"] * compute_shares(p, d)).sum(1))  # noqa: E731
    fit = mle.fit(loglik, CHOICE_START, data, freq_weights=PERSON_WEIGHTS)
    for variable in "price", "x[price]", "x[0]":
        estimate = fit.margins(compute_shares, variable, kind="elasticity")
        assert_matches_delta_method(estimate, compute_price_elasticities, fit.params["beta"], fit.cov)


def test_long_choice_data_in_any_row_order():
    def sum_by_person(values, d):
        return jax.ops.segment_sum(values, d["person"], PERSON_COUNT)

    def compute_shares(p, d):
        weights = jnp.exp(d[["price", "comfort"]] @ p["beta"])
        return weights / sum_by_person(weights, d)[d["person"]]

    table = pd.DataFrame(ATTRIBUTES.reshape(-1, 2), columns=["price", "comfort"])
    table = table.assign(chosen=CHOSEN.ravel(), person=table.index // 3, mode=["bus", "car", "train"] * PERSON_COUNT)
    loglik = lambda p, d: sum_by_person(d["chosen"] * jnp.log(compute_shares(p, d)), d)  # noqa: E731
    fit = mle.fit(loglik, CHOICE_START, table.sample(frac=1, random_state=0), freq_weights=PERSON_WEIGHTS)
    arguments = fit.params["beta"], fit.cov
    by_mode = fit.margins(compute_shares, "price", kind="elasticity", alternative="mode")
    assert_matches_delta_method(by_mode, compute_price_elasticities, *arguments)
    diagonal = fit.margins(compute_shares, "price", kind="elasticity")
    assert_matches_delta_method(diagonal, lambda beta: compute_price_elasticities(beta).trace() / 3, *arguments)
    with pytest.raises(mle.InputError, match="at='each'"):
        fit.margins(compute_shares, "price", at="mean")


def test_slope_through_a_custom_vjp_function():
    """The slope of exp(b·x) is b·exp(b·x), whose derivative in b is (1 + b·x)·exp(b·x)."""
    exponentiate = jax.custom_vjp(lambda eta: jnp.exp(eta))
    exponentiate.defvjp(lambda eta: (jnp.exp(eta),) * 2, lambda value, cotangent: (value * cotangent,))
    x = np.array([0.5, 1.5])
    fit = mle.fit(lambda b, d: -0.5 * (d["y"] - b * d["x"]) ** 2, 0.0, {"x": x, "y": 2 * x})
    effect = fit.margins(lambda b, d: exponentiate(b * d["x"]), "x")
    assert_allclose(effect.estimate, np.mean(2 * np.exp(2 * x)))
    assert_allclose(effect.se, np.mean((1 + 2 * x) * np.exp(2 * x)) / np.linalg.norm(x))
