"""The estimates and errors of a batch whose solution is still on a device. Nothing else is transferred."""

from dataclasses import dataclass
from functools import cached_property

import jax

from mlejax.core.backend import describe_device
from mlejax.core.compilation import get_kernel
from mlejax.core.solution import Solution
from mlejax.core.tree import make_readonly
from mlejax.core.types import Array, Params
from mlejax.inputs.layout import LeafSpec, ParameterLayout
from mlejax.records.batch_record import BatchRecord
from mlejax.variance.entries import compute_entry_factor, compute_standard_errors


def _compute_entries(
    leaves: tuple[LeafSpec, ...], constants: tuple, solution: Solution, whitened_covariance: Array | None
) -> list[jax.Array]:
    layout = ParameterLayout(leaves, constants)
    errors = compute_standard_errors(compute_entry_factor(layout, solution), whitened_covariance)
    entries = layout.compute_values(solution.x), errors
    return [jax.numpy.where(solution.has_estimate[:, None], array, jax.numpy.nan) for array in entries]


@dataclass(frozen=True, eq=False)
class DeviceBatch:
    """`params` and `se`, as `record.fetch_to_host()` would give them."""

    record: BatchRecord

    @cached_property
    def _entries(self) -> list[Params]:
        layout, solution = self.record.estimates.layout, self.record.estimates.solution
        kernel = get_kernel(_compute_entries, describe_device(solution.x.device), layout.leaves)
        entries = jax.device_get(kernel(layout.constants, solution, self.record.covariance.whitened_covariance))
        return [layout.unflatten(make_readonly(array)) for array in entries]

    @property
    def params(self) -> Params:
        return self._entries[0]

    @property
    def se(self) -> Params:
        return self._entries[1]
