"""Threads, memory maps and sharded arrays. Run as a script, this file is one process of a distributed job."""

import os
import socket
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import mlejax as mle
from mlejax.core.backend import CORE_COUNT

START = {"beta": np.zeros(2), "sigma": mle.positive(1.0)}


def regression_loglik(p, d):
    return norm.logpdf(d["y"], d["x"] @ p["beta"], p["sigma"])


def sample(*shape, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(*shape, 2))
    y = x @ [1.0, -1.0] + rng.normal(size=shape)
    return {"x": x, "y": y, "w": rng.integers(4, size=shape), "firm": rng.integers(40, size=shape)}


def solve_least_squares(d):
    return np.linalg.solve(d["x"].T @ d["x"], d["x"].T @ d["y"])


def test_fits_from_several_threads():
    def run_fit(seed):
        data = sample(3, 2000 + seed % 2, seed=seed)
        first = {name: values[0] for name, values in data.items()}
        one, batch = mle.fit(regression_loglik, START, first), mle.fit_many(regression_loglik, START, data)
        assert_allclose([one.params["beta"], batch.params["beta"][0]], [solve_least_squares(first)] * 2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_fit, range(8)))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.slow
def test_memory_map_is_read_in_blocks(dtype, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_500_000, 20)).astype(dtype)
    y = x[:, 0] + rng.normal(size=len(x))
    y[7], x[9, 3] = np.nan, np.nan
    np.save(tmp_path / "x.npy", x)
    data = {"x": np.load(tmp_path / "x.npy", mmap_mode="r"), "y": y}

    def fit():
        return mle.fit(regression_loglik, START | {"beta": np.zeros(20)}, data, missing="drop")

    fit()  # compiling allocates memory too
    tracemalloc.start()
    beta, peak = fit().params["beta"], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2 + 2**22 * CORE_COUNT
    kept = {"x": np.delete(x, [7, 9], 0).astype(float), "y": np.delete(y, [7, 9])}
    assert_allclose(beta, solve_least_squares(kept), atol=1e-9)


def compute_results(distribute):
    """Numbers and messages from data that `distribute` puts on the devices."""
    rows, members = sample(400), sample(6, 100)
    members["y"][1, 5], members["y"][4, 6], members["w"][[1, 4]] = np.nan, np.inf, 1
    rows_with_nan = rows | {"y": np.where(rows["w"] == 0, np.nan, rows["y"])}
    rows, members, rows_with_nan = jax.tree.map(distribute, (rows, members, rows_with_nan))
    fit = mle.fit(regression_loglik, lambda d: START | {"sigma": mle.positive(jnp.std(d["y"]))}, rows, cov="sandwich")
    fits = [
        fit,
        fit.with_cov(mle.Cluster("firm")),
        fit.with_cov(mle.HAC(3)),
        fit.bootstrap(3),
        mle.fit(regression_loglik, START, rows, freq_weights="w"),
        mle.fit(regression_loglik, START, rows, prob_weights=rows["w"], cov=mle.Cluster(rows["firm"])),
        mle.fit(regression_loglik, START, rows_with_nan, freq_weights="w"),
        mle.fit(regression_loglik, START, rows_with_nan, missing="drop"),
        mle.fit_many(regression_loglik, START, rows, by=rows["firm"] % 2),
        mle.fit_many(regression_loglik, START, members),
        mle.fit_many(regression_loglik, START, members, freq_weights=members["w"], cov=mle.Cluster(members["firm"])),
    ]
    local_index = 5 * jax.process_index()
    assert_allclose(
        fits[-2][local_index].with_cov(mle.HAC(0)).cov, fits[-2][local_index].with_cov("sandwich").cov, rtol=1e-3
    )
    numbers = [np.r_[f.params["beta"].ravel(), f.cov.ravel() * 100, f.loglik, f.nobs] for f in fits]
    return numbers, [member.message for member in fits[-1] if member.status == "invalid"]


def compare(port, processes, rank):
    if processes > 1:
        from jax._src.lib import _jax  # gloo would listen on the host's address, and JAX has no option for it

        _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        address = f"127.0.0.1:{port}"
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            address, processes, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    assert jax.device_count() == 2
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"))

    def distribute(array):
        return jax.make_array_from_process_local_data(sharding, np.split(array, processes)[rank])

    with warnings.catch_warnings(action="ignore", category=mle.FitWarning):
        (numbers, messages), (expected, reasons) = compute_results(distribute), compute_results(np.asarray)
    for i, pair in enumerate(zip(numbers, expected, strict=True)):
        assert_allclose(*pair, rtol=1e-4, atol=1e-5, err_msg=f"fit {i}")
    assert messages == reasons and len(reasons) == 2


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.slow
def test_two_devices_give_the_answer_of_one(processes, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--xla_force_host_platform_device_count={2 // processes}"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, __file__, str(port), str(processes), str(rank)] for rank in range(processes)]
    with open(tmp_path / "log", "a") as log:
        workers = [subprocess.Popen(command, env=environment, stderr=log) for command in commands]
        try:
            assert not any(worker.wait(150) for worker in workers), (tmp_path / "log").read_text()
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


if __name__ == "__main__":
    compare(*map(int, sys.argv[1:]))
