"""Clustered errors, profile intervals, thousands of parameters and an exponential family."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from scipy import special

from benchmarks import jax_peers, numpy_peers, ours
from benchmarks.handwritten import BLOCK_ROW_COUNT, HandwrittenLikelihood, compute_gram, compute_sandwich_errors
from benchmarks.harness import Answer, Workload, define_contender
from benchmarks.models import LOGIT, TOBIT, Model, make_regression_simulator, scale_count, simulate_design


def simulate_clustered_logit(rng, scale):
    x, eta = simulate_design(rng, scale_count(1e6, scale, 2000), 10)
    firm = rng.permutation(len(x)) // 10
    return {"x": x, "y": LOGIT.draw(rng, eta + rng.standard_normal(len(x))[firm]).astype(float), "firm": firm}


@define_contender("mlejax")
def prepare_clustered_fit(model, data):
    import mlejax as mle

    start = ours.build_start(model, data)
    return lambda _: ours.extract_answer(mle.fit(model.loglik, start, data, cov=mle.Cluster("firm")), start)


@define_contender("statsmodels-newton", tolerance=1e-2)
def prepare_statsmodels_clustered_fit(model, data):
    model_class, cov = (
        numpy_peers.get_statsmodels_class(model),
        {"cov_type": "cluster", "cov_kwds": {"groups": data["firm"]}},
    )

    def run_fit(tolerance):
        result = model_class(data["y"], data["x"]).fit(tol=tolerance, **cov, **numpy_peers.STATSMODELS_OPTIONS)
        return Answer(result.params, result.bse)

    return run_fit


@define_contender("mlejax")
def prepare_cluster_errors(model, data):
    import mlejax as mle

    fit = mle.fit(model.loglik, ours.build_start(model, data), data)
    return lambda _: ours.extract_answer(fit.with_cov(mle.Cluster(data["firm"])), ["beta"])


@define_contender("statsmodels")
def prepare_statsmodels_cluster_errors(model, data):
    from statsmodels.stats.sandwich_covariance import cov_cluster

    result = numpy_peers.get_statsmodels_class(model)(data["y"], data["x"]).fit(**numpy_peers.STATSMODELS_OPTIONS)
    return lambda _: Answer(result.params, np.sqrt(np.diag(cov_cluster(result, data["firm"]))))


# The answer is the intervals' endpoints, compared in classical standard errors. Both sides have fitted beforehand.
@define_contender("mlejax")
def prepare_profiles(model, data):
    import mlejax as mle

    start = ours.build_start(model, data)
    fit = mle.fit(model.loglik, start, data)

    def run_fit(_):
        endpoints = np.array(list(fit.confint(method="profile").values()))
        return Answer(endpoints.T.ravel(), np.tile(ours.extract_answer(fit, start).se, 2))

    return run_fit


@define_contender("iminuit-minos", tolerance=0.05)
def prepare_minos(model, data):
    import scipy.stats  # noqa: F401  (MINOS imports it for its cut-off)

    likelihood = HandwrittenLikelihood(model.row_terms, data)
    minuit = numpy_peers.run_migrad(likelihood, 1e-3).hesse()

    def run_fit(tolerance):
        minuit.tol = tolerance
        minuit.minos(cl=0.95)
        theta, se = np.array(minuit.values), np.array(minuit.errors)
        offsets = np.array([(error.lower, error.upper) for error in minuit.merrors.values()]).T
        endpoints = [likelihood.convert_to_user_scale(theta + offset, se)[0] for offset in offsets]
        return Answer(np.concatenate(endpoints), np.tile(likelihood.convert_to_user_scale(theta, se)[1], 2))

    return run_fit


CLASS_COUNT = 21  # the first is the base


def compute_multinomial_loglik(p, d):
    eta = jnp.pad(d["x"] @ p["beta"], ((0, 0), (1, 0)))
    return jnp.take_along_axis(jax.nn.log_softmax(eta), d["y"][:, None], axis=1)[:, 0]


MULTINOMIAL = Model(compute_multinomial_loglik, lambda d: {"beta": np.zeros((d["x"].shape[1], CLASS_COUNT - 1))})


def simulate_choices(rng, scale):
    column_count = scale_count(100, scale, 5)
    x, _ = simulate_design(rng, 200 * column_count, column_count)
    utility = x @ rng.normal(0, 0.5 / np.sqrt(column_count), (column_count, CLASS_COUNT))
    return {"x": x, "y": (utility + rng.gumbel(size=utility.shape)).argmax(axis=1)}


def _compute_kronecker_gram(x, weights):
    """Return the sum over rows of the outer product of x ⊗ weights with itself."""
    blocks = (
        x[i : i + BLOCK_ROW_COUNT, :, None] * weights[i : i + BLOCK_ROW_COUNT, None, :]
        for i in range(0, len(x), BLOCK_ROW_COUNT)
    )
    return sum(a.T @ a for a in (block.reshape(len(block), -1) for block in blocks))


@define_contender("sklearn-lbfgs", tolerance=3e-4)
def prepare_sklearn_multinomial(_, data):
    from sklearn.linear_model import LogisticRegression

    x, y = data["x"], data["y"]

    def run_fit(tolerance):
        result = LogisticRegression(C=np.inf, fit_intercept=False, tol=tolerance / np.sqrt(len(y)), max_iter=5000).fit(
            x, y
        )
        probabilities = result.predict_proba(x)[:, 1:]
        information = -_compute_kronecker_gram(x, probabilities)
        for k, probability in enumerate(probabilities.T):
            information[k :: CLASS_COUNT - 1, k :: CLASS_COUNT - 1] += compute_gram(x, np.sqrt(probability))
        score_outer_product = _compute_kronecker_gram(x, np.eye(CLASS_COUNT)[y, 1:] - probabilities)
        return Answer(
            (result.coef_[1:] - result.coef_[0]).T.ravel(), compute_sandwich_errors(information, score_outer_product)
        )

    return run_fit


# The natural parameter of a gamma is (shape - 1, -rate), for the statistic (log x, x).
@define_contender("mlejax")
def prepare_gamma_family(_, data):
    from mlejax import exponential_family

    family = exponential_family(
        lambda x: jnp.stack([jnp.log(x), x]), lambda eta: gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1])
    )

    def run_fit(_):
        fit = family.fit(data["y"], np.array([0.0, -1.0])).with_cov("sandwich")
        return Answer(fit.params, fit.se)

    return run_fit


@define_contender("scipy-stats")
def prepare_scipy_gamma(_, data):
    from scipy.stats import gamma

    def run_fit(_):
        shape, _, scale = gamma.fit(y := data["y"], floc=0)
        logs, n = np.log(y), len(y)
        mean, cross = np.array([logs.mean(), shape * scale]), logs @ y
        score_outer_product = np.array([[logs @ logs, cross], [cross, y @ y]]) - n * np.outer(mean, mean)
        information = n * np.array([[special.polygamma(1, shape), scale], [scale, shape * scale**2]])
        return Answer(np.array([shape - 1, -1 / scale]), compute_sandwich_errors(information, score_outer_product))

    return run_fit


def simulate_gamma_sample(rng, scale):
    return {"y": rng.gamma(2.5, 1.7, scale_count(1e7, scale))}


WORKLOADS = [
    Workload("cluster", LOGIT, simulate_clustered_logit, [prepare_clustered_fit, prepare_statsmodels_clustered_fit]),
    Workload(
        "cluster-after-fit",
        LOGIT,
        simulate_clustered_logit,
        [prepare_cluster_errors, prepare_statsmodels_cluster_errors],
    ),
    Workload("profile", TOBIT, make_regression_simulator(TOBIT, 1e4, 9), [prepare_profiles, prepare_minos]),
    Workload("multinomial", MULTINOMIAL, simulate_choices, [ours.prepare_fit, prepare_sklearn_multinomial]),
    Workload(
        "multinomial-small",
        MULTINOMIAL,
        lambda rng, _: simulate_choices(rng, 0.05),
        [ours.prepare_fit, prepare_sklearn_multinomial, jax_peers.scipy_bfgs],
    ),
    Workload("gamma", None, simulate_gamma_sample, [prepare_gamma_family, prepare_scipy_gamma]),
]
