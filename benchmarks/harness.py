"""The records that define a workload and a contender, and the check and timing of one contender in its process."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.models import Data, Model, Simulator

ACCURACY = 0.01  # estimates must agree to this many standard errors, and standard errors to this fraction
MAX_REPEAT_COUNT = 200
# mlejax compiles a small model's solver at its 21st fit, so every short call is timed both before and after that.
SHORT_CALL_SECONDS, EARLY_CALL_COUNT, WARM_UP_COUNT = 0.03, 7, 20
MAX_TOLERANCE_COUNT = 6  # in each phase of the search for a peer's tolerance
TIGHTEN_SECONDS = 20.0  # the time limit of the search for a tolerance at which a peer agrees
MEMORY_SAMPLE_SECONDS = 0.01


class TimeBudget(NamedTuple):
    """The seconds spent on one contender's repeated calls, and on the search for a looser tolerance."""

    repeat_seconds: float
    loosen_seconds: float


FULL_BUDGET, QUICK_BUDGET = TimeBudget(1.5, 3.0), TimeBudget(0.3, 0.5)


class Answer(NamedTuple):
    """Arrays of shape (p,), or (member_count, p) for a batch, of which the first `fraction` was fitted."""

    estimate: np.ndarray
    se: np.ndarray
    fraction: float = 1.0


type TimedCall = Callable[[float | None], Answer | None]
"""A function of the tolerance."""
type Prepare = Callable[[Model, Data], TimedCall]


@dataclass(frozen=True)
class Contender:
    """`prepare` is not timed: it imports modules, transfers data and returns the timed call."""

    name: str
    prepare: Prepare
    tolerance: float | None = None  # the start of the search for the loosest tolerance; None if there is none to tune
    is_slow: bool = False  # called once, and skipped in quick mode
    is_control: bool = False  # runs on other data or resamples, so only its time is compared
    is_gpu_only: bool = False  # on a CPU it runs only when named


def define_contender(
    name: str, tolerance: float | None = None, is_control: bool = False
) -> Callable[[Prepare], Contender]:
    """Return a decorator that makes a `Contender` of its `prepare` function."""
    return lambda prepare: Contender(name, prepare, tolerance, is_control=is_control)


@dataclass(frozen=True)
class Workload:
    """A problem and its contenders. The first contender is mlejax, whose answer the others must match."""

    name: str
    model: Model | None
    simulate: Simulator
    contenders: list[Contender]
    mapped_draw_count: int = (
        0  # this many draws are joined in memory-mapped files; such a workload runs only when named
    )
    measures_memory: bool = True  # False where the work is done in a further process
    max_mismatch_fraction: float = 0.0  # of a batch's members, for peers that fail on nearly degenerate ones


class Feature(NamedTuple):
    """One use of mlejax that is timed without peers."""

    run: Callable[..., object]
    prepare: Callable[[], object] = lambda: None  # makes the argument of `run`, and is not timed


class Measurement(NamedTuple):
    first_seconds: float = math.nan
    repeated_seconds: float = math.nan
    memory_bytes: float = math.nan
    answer: Answer | None = None
    error_message: str = ""  # why the times must not be compared
    note: str = ""


def describe_mismatch(answer: Answer, reference: Answer, max_fraction: float = 0.0) -> str:
    """Return the size of the difference, or "" if at most `max_fraction` of the reference's finite members differ."""
    estimate, se = np.atleast_2d(answer.estimate, answer.se)
    expected, expected_se = (a[: len(estimate)] for a in np.atleast_2d(reference.estimate, reference.se))
    is_known = np.isfinite(expected_se).all(axis=1)
    if not is_known.any():
        return "unchecked"
    errors = [np.abs(estimate - expected) / expected_se, np.abs(se / expected_se - 1)]
    errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)[:, is_known].max(axis=2)
    if (mismatch_count := (errors > ACCURACY).any(axis=0).sum()) <= max_fraction * is_known.sum():
        return ""
    members = f" on {mismatch_count:,} of {is_known.sum():,} members" if len(estimate) > 1 else ""
    return f"disagrees{members}: estimates by {errors[0].max():.2g} s.e., errors by {100 * errors[1].max():.2g}%"


def time_call[T](call: Callable[..., T], *args: object) -> tuple[float, T]:
    start_time = time.perf_counter()
    result = call(*args)
    return time.perf_counter() - start_time, result


def measure_best_time(call: Callable[[], object], total_seconds: float, earlier: tuple[float, ...] = ()) -> float:
    """Repeat `call` until its times, with the `earlier` ones, add up to `total_seconds`, and return the shortest."""
    times = list(earlier)
    while not times or (sum(times) < total_seconds and len(times) < MAX_REPEAT_COUNT):
        times.append(time_call(call)[0])
    return min(times)


def _search_tolerance(
    call: TimedCall, tolerance: float, answer: Answer, is_mismatch: Callable[[Answer], object], loosen_seconds: float
) -> tuple[float, Answer, tuple[float, ...]]:
    """Return the loosest tolerance that agrees (else the tightest tried), its answer, and its time if it ran here."""
    start_time, times = time.perf_counter(), ()
    if is_mismatch(answer):
        for _ in range(MAX_TOLERANCE_COUNT):
            tolerance /= 4
            *times, answer = time_call(call, tolerance)
            if not is_mismatch(answer) or time.perf_counter() - start_time > TIGHTEN_SECONDS:
                break
        return tolerance, answer, tuple(times)
    for factor, trial_count in (10, MAX_TOLERANCE_COUNT), (3, 1):
        for _ in range(trial_count):
            if time.perf_counter() - start_time >= loosen_seconds:
                break
            seconds, trial = time_call(call, tolerance * factor)
            if is_mismatch(trial):
                break
            tolerance, answer, times = tolerance * factor, trial, (seconds,)
    return tolerance, answer, times


def _read_memory_status(field: str) -> float:
    """Return a field of Linux's status of this process, in bytes; NaN on other systems."""
    with contextlib.suppress(OSError, IndexError):
        return 1024.0 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])
    return math.nan


@contextlib.contextmanager
def _track_peak_memory(excludes_mapped_files: bool) -> Iterator[Callable[[], float]]:
    """Yield a function that returns the peak growth of resident memory so far, in bytes."""
    if not excludes_mapped_files:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak reached while importing and loading
        initial_bytes = _read_memory_status("VmRSS")
        yield lambda: _read_memory_status("VmHWM") - initial_bytes
        return
    # The kernel's peak counts a mapped file's pages, so sample the anonymous pages instead.
    samples, stop_event = [_read_memory_status("RssAnon")], threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(MEMORY_SAMPLE_SECONDS):
            samples.append(_read_memory_status("RssAnon"))

    threading.Thread(target=sample_memory, daemon=True).start()
    try:
        yield lambda: max(samples) - samples[0]
    finally:
        stop_event.set()


def measure_contender(
    workload: Workload, contender: Contender, data: Data, reference: Answer | None, budget: TimeBudget
) -> Measurement:
    """Time the first and the repeated call of `contender`, and check its answer against `reference`."""

    def find_mismatch(answer: Answer) -> str:
        return (
            "unchecked" if reference is None else describe_mismatch(answer, reference, workload.max_mismatch_fraction)
        )

    call, tolerance, times = contender.prepare(workload.model, data), contender.tolerance, ()
    is_checked = contender is not workload.contenders[0] and not contender.is_control
    with _track_peak_memory(excludes_mapped_files=workload.mapped_draw_count > 0) as get_peak_bytes:
        first, answer = time_call(call, tolerance)
        memory_bytes = get_peak_bytes() if workload.measures_memory else math.nan
    if is_checked and tolerance and reference is not None:
        loosen_seconds = 0.0 if contender.is_slow else budget.loosen_seconds
        tolerance, answer, times = _search_tolerance(call, tolerance, answer, find_mismatch, loosen_seconds)
    notes = ([f"tolerance {tolerance:.1g}"] if tolerance else []) + (["run once"] if contender.is_slow else [])
    if contender.is_slow:
        repeated = min(times or [first])
    else:
        times = times or (time_call(call, tolerance)[0],)
        if times[0] < SHORT_CALL_SECONDS:
            early = [time_call(call, tolerance)[0] for _ in range(EARLY_CALL_COUNT + WARM_UP_COUNT)][:EARLY_CALL_COUNT]
            notes.append(f"{1e3 * min(early):.3g} ms in the first {EARLY_CALL_COUNT + 2} calls")
        repeated = measure_best_time(lambda: call(tolerance), budget.repeat_seconds, times)
    error_message, fraction = "", 1.0
    if answer is not None:
        fraction, has_failed = answer.fraction, ~np.isfinite(np.atleast_2d(answer.se)).all(axis=1)
        if is_checked:
            error_message = find_mismatch(answer)
        elif has_failed.all():
            error_message = "no answer"
        elif has_failed.any():
            notes.append(f"{has_failed.sum():,} of {len(has_failed):,} members lack a standard error")
        if fraction < 1:
            notes.append(f"scaled from {len(has_failed):,} members")
    first += repeated * (1 / fraction - 1)
    return Measurement(first, repeated / fraction, memory_bytes, answer, error_message, ", ".join(notes))
