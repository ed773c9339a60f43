"""Cluster ids with one entry for each row of long data, where the likelihood has one contribution for each person."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle

PERSON_COUNT, PERIOD_COUNT = 120, 3
RNG = np.random.default_rng(0)
SCHOOL = RNG.permutation(np.arange(PERSON_COUNT) % 40)  # of each person
PERSON = np.repeat(np.arange(PERSON_COUNT), PERIOD_COUNT)
Y = RNG.normal(size=40)[SCHOOL[PERSON]] + RNG.normal(size=len(PERSON))
PANEL = pd.DataFrame({"person": PERSON, "school": np.char.add("s", SCHOOL[PERSON].astype(str)), "y": Y})
SHUFFLED = PANEL.sample(frac=1, random_state=0)
EXPECTED_SE = np.linalg.norm(np.bincount(SCHOOL[PERSON], Y - Y.mean())) / len(Y) * np.sqrt(40 / 39)


def sum_by_person(p, d):
    return jax.ops.segment_sum(norm.logpdf(d["y"], p), d["person"], PERSON_COUNT)


LOGLIKS = {
    "segment_sum": (sum_by_person, SHUFFLED),
    "reversed result": (lambda p, d: sum_by_person(p, d)[::-1], SHUFFLED),
    "reshape": (lambda p, d: norm.logpdf(d["y"], p).reshape(-1, PERIOD_COUNT).sum(1), PANEL),
    "quadrature": (
        lambda p, d: logsumexp(jax.vmap(sum_by_person, (0, None), 1)(p + jnp.zeros(5), d), axis=1),
        SHUFFLED,
    ),
}


@pytest.mark.parametrize(("loglik", "table"), LOGLIKS.values(), ids=LOGLIKS)
def test_long_column_gives_the_clustered_error_of_the_mean(loglik, table):
    assert_allclose(mle.fit(loglik, 0.0, table, cov=mle.Cluster("school")).se, EXPECTED_SE)


def test_fit_many_accepts_a_long_column():
    table = pd.concat([SHUFFLED.assign(survey=1), SHUFFLED.assign(survey=2, y=2 * SHUFFLED["y"])])
    fits = mle.fit_many(sum_by_person, 0.0, table, by="survey", cov=mle.Cluster("school"))
    assert_allclose(fits.se, [EXPECTED_SE, 2 * EXPECTED_SE])


def test_bootstrap_accepts_a_long_column():
    fit = mle.fit(sum_by_person, 0.0, SHUFFLED)
    by_row, by_person = (fit.bootstrap(400, kind=mle.Cluster(ids)).params for ids in (SHUFFLED["school"], SCHOOL))
    assert_allclose([by_row.std(), by_person.std()], EXPECTED_SE, rtol=0.15)


def test_random_effects_accept_a_long_column():
    """With equal group sizes and known variances, the estimate is the mean."""
    start = {"mean": 0.0, "u": mle.random(np.zeros(PERSON_COUNT), lambda u, p: norm.logpdf(u))}
    fit = mle.fit(
        lambda p, d: norm.logpdf(d["y"], p["mean"] + p["u"][d["person"]]), start, SHUFFLED, cov=mle.Cluster("school")
    )
    assert_allclose(fit.se["mean"], EXPECTED_SE)


@pytest.mark.parametrize(
    ("label", "message"), [("other", "contribution 1 depends on rows with the ids 'other' and"), (None, "is missing")]
)
def test_id_that_varies_within_a_person_raises(label, message):
    table = SHUFFLED.copy()
    table.loc[4, "school"] = label
    with pytest.raises(mle.InputError, match=message):
        mle.fit(sum_by_person, 0.0, table, cov=mle.Cluster("school"))


@pytest.mark.parametrize("other", ["weights", "ids2"])
def test_ids_must_be_aligned_with_other_series(other):
    ids, reordered = pd.Series(SCHOOL), pd.Series(SCHOOL)[::-1]
    options = (
        {"cov": mle.Cluster(ids, reordered)}
        if other == "ids2"
        else {"cov": mle.Cluster(ids), "freq_weights": reordered}
    )
    with pytest.raises(mle.InputError, match="different indexes"):
        mle.fit(sum_by_person, 0.0, SHUFFLED, **options)


def test_ids_of_one_table_do_not_apply_to_another():
    def compute_loglik(p, tables):
        return jnp.concatenate([norm.logpdf(table["y"], p) for table in tables])

    with pytest.raises(mle.InputError, match="contribution 360 depends on none"):
        mle.fit(compute_loglik, 0.0, (PANEL, PANEL), cov=mle.Cluster("data[0].school"))
