"""Many small fits: against loops and vmaps, and against easier batches of the same size."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from benchmarks import jax_peers, numpy_peers, ours
from benchmarks.harness import Answer, Contender, Workload, define_contender
from benchmarks.models import LOGIT, NEGBIN, POISSON, Model, make_regression_simulator, scale_count

LOOP_MEMBER_COUNT = 200  # a loop's time is proportional to its length, so it is timed on this many members


def make_loop_contender(name: str, peer: Contender) -> Contender:
    def prepare_call(model, data):
        members = zip(data["x"][:LOOP_MEMBER_COUNT], data["y"][:LOOP_MEMBER_COUNT], strict=True)
        calls = [peer.prepare(model, {"x": x, "y": y}) for x, y in members]

        def run_fits(tolerance):
            estimates, errors, _ = zip(*(fit_member(tolerance) for fit_member in calls), strict=True)
            return Answer(np.array(estimates), np.array(errors), len(calls) / len(data["y"]))

        return run_fits

    return Contender(name, prepare_call, peer.tolerance)


def make_variant_contender(name: str, outcome: str = "y", by: str | None = None, is_control: bool = False) -> Contender:
    """Return mlejax on one of a workload's outcomes or groupings."""

    def prepare_call(model, data):
        return ours.prepare_fit_many.prepare(model, {"x": data["x"], "y": data[outcome]}, by and data[by])

    return Contender(name, prepare_call, is_control=is_control)


simulate_logits = make_regression_simulator(LOGIT, 10_000, 200, 5)


def simulate_separated_logits(rng, scale):
    """One member in fifty is separated: by a regressor, or because its outcome is constant."""
    data = simulate_logits(rng, scale)
    separated = data["y"].copy()
    separated[::100], separated[50::100] = data["x"][::100, :, 1] > 0, 0.0
    return data | {"separated": separated}


def simulate_groups(rng, scale):
    """The same rows under two groupings, so the ratio of times is also the ratio for each row."""
    sizes = rng.permutation(np.geomspace(20, 20_000, scale_count(2000, scale, 20)).round().astype(int))
    row_count = sizes.sum()
    labels = {
        "ragged": np.repeat(np.arange(len(sizes)), sizes),
        "equal": np.arange(row_count) * len(sizes) // row_count,
    }
    return make_regression_simulator(POISSON, row_count, 3)(rng, 1.0) | labels


NORMAL = Model(
    lambda p, d: norm.logpdf(d["y"], p["mu"], p["sigma"]), lambda _: {"mu": 0.0, "sigma": 1.0}, {"sigma": "positive"}
)


def simulate_normal_samples(rng, scale):
    return {"y": rng.normal(0.5, 1.5, (scale_count(1e6, scale), 20))}


def list_contenders(statsmodels: Contender) -> list[Contender]:
    loops = [
        make_loop_contender("statsmodels-loop", statsmodels),
        make_loop_contender("iminuit-loop", numpy_peers.iminuit),
    ]
    return [ours.prepare_fit_many, *loops, jax_peers.prepare_optimistix_vmap, jax_peers.newton_vmap]


def compute_gene_loglik(p, d):
    from mlejax.densities import negative_binomial_logpmf

    return negative_binomial_logpmf(d["y"], jnp.exp(d["x"] @ p["beta"]), p["dispersion"])


GENES = Model(compute_gene_loglik, lambda _: {"beta": np.zeros(2), "dispersion": 0.1}, {"dispersion": "nonnegative"})


def simulate_genes(rng, scale):
    """Counts of 12 samples in two groups. Many dispersions are estimated at 0, and rare genes have a group of zeros."""
    gene_count, x = scale_count(2000, scale, 50), np.column_stack([np.ones(12), np.arange(12) % 2])
    means = np.exp(rng.normal([3.0, 0.0], [2.0, 0.7], (gene_count, 2)) @ x.T)
    dispersions = rng.lognormal(-2.5, 1.0, (gene_count, 1))
    return {"x": x, "y": rng.poisson(means * rng.gamma(1 / dispersions, dispersions, means.shape)).astype(float)}


@define_contender("mlejax")
def prepare_gene_fits(model, data):
    return ours.prepare_fit_many.prepare(model, {"y": data["y"]}, shared={"x": data["x"]})


@define_contender("statsmodels-loop", tolerance=1e-4)
def prepare_statsmodels_genes(_, data):
    calls = [
        numpy_peers.statsmodels_bfgs.prepare(NEGBIN, {"x": data["x"], "y": y}) for y in data["y"][:LOOP_MEMBER_COUNT]
    ]

    def fit_gene(run_fit, tolerance):
        try:
            estimate, se, _ = run_fit(tolerance)
        except np.linalg.LinAlgError:
            return np.full((2, 3), np.nan)
        size = estimate[-1]  # the reciprocal of the dispersion
        return np.append(estimate[:-1], 1 / size), np.append(se[:-1], se[-1] / size**2)

    def run_fits(tolerance):
        estimates, errors = zip(*(fit_gene(run_fit, tolerance) for run_fit in calls), strict=True)
        return Answer(np.array(estimates), np.array(errors), len(calls) / len(data["y"]))

    return run_fits


REPLICATE_COUNT = 200


def summarise_replicates(estimates: np.ndarray) -> Answer:
    """Return the mean and standard deviation. They are not compared, as each contender draws different resamples."""
    return Answer(estimates.mean(axis=0), estimates.std(axis=0))


@define_contender("mlejax")
def prepare_bootstrap(model, data):
    import mlejax as mle

    fit = mle.fit(model.loglik, ours.build_start(model, data), data, cov="sandwich")
    return lambda _: summarise_replicates(fit.bootstrap(REPLICATE_COUNT, progress=False).params["beta"])


@define_contender("newton-vmap", is_control=True)
def prepare_newton_bootstrap(model, data):
    """Refit from the estimate under multinomial weights, to 0.1 standard errors before the last Newton step."""
    estimate = jax_peers.newton.prepare(model, data)(1e-3).estimate
    problem = jax_peers.UnconstrainedModel(replace(model, start=lambda _: {"beta": estimate}), data)
    row_count, keys = len(data["y"]), jax.random.split(jax.random.key(0), REPLICATE_COUNT)

    def fit_replicate(key, data):
        weights = jnp.bincount(jax.random.randint(key, (row_count,), 0, row_count), length=row_count)
        return jax_peers.solve_newton(problem, data | {"weights": weights}, 0.1)

    fit_replicates = jax.jit(jax.vmap(fit_replicate, (0, None)))
    return lambda _: summarise_replicates(np.asarray(fit_replicates(keys, problem.data)))


def compute_extended_loglik(p, d):
    return jnp.sum(jnp.log(p["total"] * norm.pdf(d["y"], p["mu"], p["sigma"]))) - p["total"]


EXTENDED = Model(
    compute_extended_loglik,
    lambda _: {"mu": 0.0, "sigma": 1.0, "total": 400.0},
    {"sigma": "positive", "total": "positive"},
)


def simulate_event_samples(rng, scale):
    """Samples of Poisson sizes, and the same rows in as many samples of one size."""
    sizes = rng.poisson(500, scale_count(30, scale, 5))
    sizes[-1] += -sizes.sum() % len(sizes)
    labels = np.arange(len(sizes))
    groupings = {"ragged": np.repeat(labels, sizes), "equal": np.repeat(labels, sizes.sum() // len(sizes))}
    return {"y": rng.normal(0.5, 1.5, sizes.sum())} | groupings


def make_option_contender(
    name: str, by: str | None = None, is_control: bool = False, cov: str = "observed", method: str = "auto"
) -> Contender:
    """Return `fit_many` with these options. The outcome, where an option needs it, is binary."""

    def prepare_call(model, data):
        import mlejax as mle

        start, outcome = ours.build_start(model, data), mle.Outcome("y", support=[0, 1])
        return lambda _: ours.extract_answer(
            mle.fit_many(model.loglik, start, data, by=by, cov=cov, method=method, outcome=outcome),
            start,
            is_batch=True,
        )

    return Contender(name, prepare_call, is_control=is_control)


WORKLOADS = [
    Workload("many-logit", LOGIT, simulate_logits, list_contenders(numpy_peers.statsmodels_newton)),
    Workload(
        "many-negbin",
        NEGBIN,
        make_regression_simulator(NEGBIN, 5000, 200, 4),
        list_contenders(numpy_peers.statsmodels_bfgs),
    ),
    Workload(
        "many-genes", GENES, simulate_genes, [prepare_gene_fits, prepare_statsmodels_genes], max_mismatch_fraction=0.05
    ),
    Workload(
        "many-poisson",
        POISSON,
        make_regression_simulator(POISSON, 100_000, 30, 2),
        [ours.prepare_fit_many, jax_peers.newton_vmap],
    ),
    Workload(
        "bootstrap", LOGIT, make_regression_simulator(LOGIT, 2e4, 10), [prepare_bootstrap, prepare_newton_bootstrap]
    ),
    Workload(
        "many-degenerate",
        LOGIT,
        simulate_separated_logits,
        [make_variant_contender("mlejax", "separated"), make_variant_contender("mlejax-clean")],
    ),
    Workload(
        "many-ragged",
        POISSON,
        simulate_groups,
        [
            make_variant_contender("mlejax", by="ragged"),
            make_variant_contender("mlejax-equal", by="equal", is_control=True),
        ],
    ),
    Workload(
        "many-extended",
        EXTENDED,
        simulate_event_samples,
        [make_option_contender("mlejax", by="ragged"), make_option_contender("mlejax-equal", "equal", is_control=True)],
    ),
    Workload(
        "many-methods",
        LOGIT,
        make_regression_simulator(LOGIT, 2000, 200, 5),
        [
            make_option_contender("mlejax"),
            make_option_contender("mlejax-expected", cov="expected"),
            *(make_option_contender(f"mlejax-{name}", method=name) for name in ("fisher", "lbfgs", "gradient")),
        ],
    ),
    Workload("many-million", NORMAL, simulate_normal_samples, [replace(ours.prepare_fit_many, is_slow=True)]),
]
