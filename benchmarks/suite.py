"""Run the selected workloads and print the table."""

import argparse
import math
import tempfile
from pathlib import Path

import jax

from benchmarks import batches, estimators, inference, latency, latent, regressions, scaling, wide
from benchmarks.harness import FULL_BUDGET, QUICK_BUDGET, Answer, Contender, Measurement, Workload, measure_contender
from benchmarks.runner import (
    ProcessError,
    describe_machine,
    format_duration,
    print_row,
    read_data,
    run_in_new_process,
    write_data,
)

WORKLOADS = {
    workload.name: workload
    for module in (regressions, latency, batches, inference, estimators, latent, scaling, wide)
    for workload in module.WORKLOADS
}
METHOD = """\
Each contender runs in a new process and returns estimates with sandwich errors, which must match those of mlejax: the
estimates to 0.01 standard errors and the errors to 1%. Imports are not timed, nor is the transfer to the device for
the peers that use JAX. The first call includes compiling, and a peer makes it at a preset tolerance. The repeated call
is the best of several, at the loosest tolerance found to agree. Memory is the first call's peak on the host, beyond the
data. The ratio is the repeated call over that of mlejax: above 1, mlejax is faster."""


def _measure_by_name(name: str, index: int, directory: Path, reference: Answer | None, is_quick: bool) -> Measurement:
    workload, budget = WORKLOADS[name], QUICK_BUDGET if is_quick else FULL_BUDGET
    result = measure_contender(workload, workload.contenders[index], read_data(workload, directory), reference, budget)
    if peak_bytes := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        return result._replace(note=f"{result.note}, {peak_bytes / 1e6:,.0f} MB on the device".lstrip(", "))
    return result


def _is_selected(peer: Contender, options: argparse.Namespace, has_gpu: bool) -> bool:
    if options.only:
        return peer.name in options.only
    return (has_gpu or not peer.is_gpu_only) and not (options.quick and peer.is_slow)


def _run_workload(workload: Workload, options: argparse.Namespace, has_gpu: bool) -> bool:
    """Print the workload's rows, and return whether mlejax gave an answer."""
    with tempfile.TemporaryDirectory() as directory:
        size, reference = write_data(workload, Path(directory), options.scale, options.seed), Measurement()
        for index, contender in enumerate(workload.contenders):
            if index and not _is_selected(contender, options, has_gpu):
                continue
            arguments = workload.name, index, Path(directory), reference.answer, options.quick
            timeout = options.timeout * (workload.mapped_draw_count or 1)
            try:
                result = run_in_new_process(_measure_by_name, *arguments, timeout=timeout)
            except ProcessError as error:
                result = Measurement(error_message=str(error))
            reference = reference if index else result
            is_comparable = not (result.error_message or reference.error_message)
            print_row(
                "" if index else f"**{workload.name}** {size}".strip(),
                contender.name,
                format_duration(result.first_seconds),
                format_duration(result.repeated_seconds),
                "–" if math.isnan(result.memory_bytes) else f"{result.memory_bytes / 1e6:,.0f} MB",
                f"{result.repeated_seconds / reference.repeated_seconds:.2f}" if is_comparable else "–",
                "; ".join(filter(None, [result.error_message and f"**{result.error_message}**", result.note])),
            )
    return not reference.error_message


def run_suite() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=METHOD, epilog=", ".join(WORKLOADS))
    parser.add_argument("workloads", nargs="*", help="from the list below; by default all but the memory-mapped one")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows, or a batch's members")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="mlejax always runs, as the reference")
    parser.add_argument("--quick", action="store_true", help="fewer repeats and tolerances, and no slow peers")
    parser.add_argument("--timeout", type=float, default=90.0, help="seconds for each contender")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {', '.join(WORKLOADS)}")
    selected = [WORKLOADS[name] for name in options.workloads]
    selected = selected or [workload for workload in WORKLOADS.values() if not workload.mapped_draw_count]
    names = {contender.name for workload in selected for contender in workload.contenders}
    if unknown := set(options.only or ()) - names:
        parser.error(f"unknown contenders {sorted(unknown)}; choose from {', '.join(sorted(names))}")
    hardware, has_gpu = run_in_new_process(describe_machine)
    print(f"{hardware} Scale {options.scale:g}, seed {options.seed}{', quick mode' * options.quick}.\n\n{METHOD}\n")
    print_row("workload", "contender", "first call", "repeated", "memory", "ratio", "notes")
    print_row("---", "---", *["--:"] * 4, "---")
    return int(sum(not _run_workload(workload, options, has_gpu) for workload in selected) > 0)
