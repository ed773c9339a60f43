"""A likelihood as an `Objective`: the one `evaluate` that every layout of the data shares."""

from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mlejax.core.backend import Backend, bind_thread_settings
from mlejax.core.compilation import Kernel
from mlejax.core.namespace import get_namespace
from mlejax.core.tree import recompute_where
from mlejax.core.types import Array, DerivativeRequest, Evaluation, Objective
from mlejax.derivatives.block import BlockProgram, DerivativeOptions
from mlejax.derivatives.blocking import BlockedLikelihood
from mlejax.derivatives.packing import unpack_evaluation


class LikelihoodEvaluator(Objective):
    """The log-likelihoods of some members. A subclass lays out the data and runs the kernels."""

    model: BlockedLikelihood
    has_sampling_weights: bool
    backend: Backend
    is_small: bool = True

    @property
    def is_smooth(self) -> bool:
        return self.model.properties.is_smooth

    @abstractmethod
    def compute_packed_sums(
        self, block: BlockProgram, options: DerivativeOptions, x: Array, basis: Array | None
    ) -> Array:
        """Return each member's packed sum over its blocks."""

    @abstractmethod
    def get_kernel(self, block: BlockProgram, options: DerivativeOptions) -> Kernel:
        """Return the kernel that `compute_packed_sums` calls."""

    def precompile(self, x: Array, *requests: DerivativeRequest) -> None:
        if self.model.rowwise is None or self.backend.is_accelerator:
            return  # unblocked columns may be sharded, and every process must then run its kernels in the same order
        variants = [self.choose_kernel(request) for request in {*map(self.round_up_request, requests)}]
        if len(variants := [variant for variant in variants if not self.get_kernel(*variant).has_run]) > 1:
            first = self.select_members(np.arange(1))

            def run_variant(variant: tuple[BlockProgram, DerivativeOptions]) -> None:
                first.compute_packed_sums(*variant, x[:1], None)

            # Not the shared pool, of which this thread may be a worker.
            with ThreadPoolExecutor(len(variants)) as pool:
                list(pool.map(bind_thread_settings(run_variant), variants))

    def round_up_request(self, request: DerivativeRequest) -> DerivativeRequest:
        """Return the request to compute on the host, where compiling another kernel takes longer than many passes."""
        if self.is_small and not request & DerivativeRequest.DIAGONAL:
            return DerivativeRequest.FULL
        return request | DerivativeRequest.GRADIENT

    def choose_kernel(
        self, request: DerivativeRequest, is_forward: bool = False, has_basis: bool = False
    ) -> tuple[BlockProgram, DerivativeOptions]:
        """Return the arguments of `compute_packed_sums`. Linear predictors need reverse mode and no basis."""
        is_forward, block = is_forward or not self.model.properties.is_reversible, self.model.block
        options = DerivativeOptions(request, is_forward, self.has_sampling_weights)
        return block.plain if is_forward or has_basis else block, options

    def evaluate(self, x: Array, request: DerivativeRequest, basis: Array | None = None) -> Evaluation:
        """Return at least `request` at `x`.

        Reverse mode takes NaN from the branch of a `where` that is not selected, so such a member is differentiated
        again in forward mode. That retry has no derivative. JAX differentiates only evaluations in a basis, and those
        take forward mode at once.
        """
        is_traced, has_branches = get_namespace(x) is not np, self.model.properties.has_branches
        request = request if is_traced or request is DerivativeRequest.FULL else self.round_up_request(request)

        def run_kernel(data: LikelihoodEvaluator, x: Array, basis: Array | None, is_forward: bool) -> Evaluation:
            block, options = self.choose_kernel(request, is_forward, basis is not None)
            return unpack_evaluation(block, request, data.compute_packed_sums(block, options, x, basis))

        def retry(members: Array, x: Array, basis: Array | None) -> Evaluation:
            return run_kernel(self.select_members(members), x, basis, True)

        is_forward = not self.model.properties.is_reversible or (has_branches and is_traced and basis is not None)
        evaluation = run_kernel(self, x, basis, is_forward)
        if is_forward or not has_branches or not request or (not is_traced and evaluation.is_finite().all()):
            return evaluation
        return recompute_where(has_nan_derivative(evaluation), evaluation, retry, np.arange(len(x)), x, basis)


def has_nan_derivative(evaluation: Evaluation) -> Array:
    """Return whether each member has a finite value and a NaN derivative."""
    xp, (value, gradient, information, _) = get_namespace(evaluation.value), evaluation
    has_nan = xp.isnan(gradient).any(-1)
    if information is not None:
        has_nan |= xp.isnan(information).reshape(len(value), -1).any(-1)
    return has_nan & xp.isfinite(value)
