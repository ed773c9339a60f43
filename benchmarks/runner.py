"""Child processes, the data files that they share, and the Markdown output."""

import contextlib
import math
import multiprocessing
import os
import platform
import traceback
import warnings
from collections.abc import Callable
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path

import jax
import numpy as np

from benchmarks.harness import Workload
from benchmarks.models import Data

PACKAGES = [
    "mlejax",
    "jax",
    "numpy",
    "scipy",
    "statsmodels",
    "linearmodels",
    "scikit-learn",
    "iminuit",
    "optimistix",
    "arch",
]


class ProcessError(Exception):
    """A child process raised an exception, exited or timed out."""


def format_failure(error: Exception) -> str:
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _send_result(pipe: Connection, function: Callable, args: tuple) -> None:
    warnings.simplefilter("ignore")  # answers are checked, and loose tolerances make the peers warn
    try:
        jax.devices()  # starts the backend outside the timed call
        pipe.send(function(*args))
    except Exception as error:
        traceback.print_exc()
        pipe.send(ProcessError(format_failure(error)))


def run_in_new_process[T](function: Callable[..., T], *args: object, timeout: float | None = None) -> T:
    """Return `function(*args)`, run with empty caches. The caller never starts JAX, so it holds no GPU memory."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(sender, function, args))
    process.start()
    sender.close()
    try:
        result = receiver.recv() if receiver.poll(timeout) else ProcessError(f"timed out after {timeout:g} s")
    except EOFError:
        result = ProcessError("failed: the process exited without a result")
    finally:
        process.kill()
        process.join()
    if isinstance(result, ProcessError):
        raise result
    return result


def write_data(workload: Workload, directory: Path, scale: float, seed: int) -> str:
    """Save the workload's arrays, one draw at a time, and describe the largest."""
    rng, draw_count, files = np.random.default_rng(seed), workload.mapped_draw_count or 1, {}
    for draw in range(draw_count):
        for name, part in workload.simulate(rng, scale).items():
            if name not in files:
                shape = (draw_count * len(part), *part.shape[1:])
                files[name] = np.lib.format.open_memmap(directory / f"{name}.npy", "w+", part.dtype, shape)
            files[name][draw * len(part) : (draw + 1) * len(part)] = part
    for file in files.values():
        file.flush()  # so that writing does not overlap the timed calls
    return " × ".join(f"{n:,}" for n in max((f.shape for f in files.values()), key=math.prod, default=()))


def read_data(workload: Workload, directory: Path) -> Data:
    mode = "r" if workload.mapped_draw_count else None
    return {path.stem: np.load(path, mmap_mode=mode) for path in sorted(directory.glob("*.npy"))}


def describe_machine() -> tuple[str, bool]:
    """Return a description of the hardware and versions, and whether JAX has an accelerator."""
    processor, versions = platform.processor() or platform.machine(), [f"Python {platform.python_version()}"]
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    has_gpu = jax.default_backend() != "cpu"
    device = jax.devices()[0].device_kind if has_gpu else "the CPU"
    return f"{processor}, {core_count} cores; JAX on {device}. {', '.join(versions)}.", has_gpu


def format_duration(seconds: float) -> str:
    if math.isnan(seconds):
        return "–"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def print_row(*cells: str) -> None:
    print("|", " | ".join(cell.replace("|", "\\|") for cell in cells), "|", flush=True)
