"""How time and memory grow with the rows, up to a file that is never loaded."""

from dataclasses import replace

from benchmarks import ours
from benchmarks.harness import Workload, define_contender
from benchmarks.models import LOGIT, make_regression_simulator


@define_contender("mlejax-tenth", is_control=True)
def prepare_tenth(model, data):
    return ours.prepare_fit.prepare(model, {name: column[: len(column) // 10] for name, column in data.items()})


WORKLOADS = [
    Workload("scaling", LOGIT, make_regression_simulator(LOGIT, 1e6, 20), [ours.prepare_fit, prepare_tenth]),
    Workload(
        "memmap",
        LOGIT,
        make_regression_simulator(LOGIT, 1e6, 20),
        [replace(ours.prepare_fit, is_slow=True)],
        mapped_draw_count=25,
    ),  # 4 GB
]
