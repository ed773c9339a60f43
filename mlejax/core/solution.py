"""Why a fit ended, and the record of where it ended."""

import enum
from typing import NamedTuple

import numpy as np

from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array


class TerminationReason(enum.IntEnum):
    """Why a fit ended. The values index `REASON_TABLE` and have no other meaning."""

    MAXIMUM = 0
    BOUNDARY = enum.auto()
    KINK = enum.auto()
    SUPPORT_BOUNDARY = enum.auto()
    DIVERGENCE = enum.auto()  # the value is the finite supremum
    UNBOUNDED = enum.auto()
    SINGULARITY = enum.auto()
    UNBOUNDED_DENSITY = enum.auto()
    FLAT = enum.auto()
    STEP_LIMIT = enum.auto()
    WRONG_DERIVATIVE = enum.auto()
    NOT_FINITE = enum.auto()
    DISCONTINUITY = enum.auto()
    ROUNDING_ERROR = enum.auto()
    SINGULAR_HESSIAN = enum.auto()
    NO_ROOT = enum.auto()  # of as many moments as parameters
    WEIGHT_UPDATE_LIMIT = enum.auto()  # of iterated GMM
    STALLED = enum.auto()
    INVALID = enum.auto()
    INCONCLUSIVE = enum.auto()  # the engine's checks decided nothing; `diagnostics` replaces it


class ReasonEntry(NamedTuple):
    """What a termination reason means to the user and in a saved file."""

    status: str
    has_estimate: bool
    saved_name: str  # a part of the file format


REASON_TABLE = {
    TerminationReason.MAXIMUM: ReasonEntry("converged", True, "maximum"),
    TerminationReason.BOUNDARY: ReasonEntry("boundary", True, "edge"),
    TerminationReason.KINK: ReasonEntry("nonsmooth", True, "kink"),
    TerminationReason.SUPPORT_BOUNDARY: ReasonEntry("nonsmooth", True, "wall"),
    TerminationReason.DIVERGENCE: ReasonEntry("diverged", False, "runs_away"),
    TerminationReason.UNBOUNDED: ReasonEntry("diverged", False, "unbounded"),
    TerminationReason.SINGULARITY: ReasonEntry("diverged", False, "spike"),
    TerminationReason.UNBOUNDED_DENSITY: ReasonEntry("diverged", False, "unbounded_density"),
    TerminationReason.FLAT: ReasonEntry("not_identified", False, "flat"),
    TerminationReason.STEP_LIMIT: ReasonEntry("not_converged", False, "out_of_steps"),
    TerminationReason.WRONG_DERIVATIVE: ReasonEntry("not_converged", False, "wrong_derivative"),
    TerminationReason.NOT_FINITE: ReasonEntry("not_converged", False, "not_finite"),
    TerminationReason.DISCONTINUITY: ReasonEntry("not_converged", False, "discontinuity"),
    TerminationReason.ROUNDING_ERROR: ReasonEntry("not_converged", False, "rounding_error"),
    TerminationReason.SINGULAR_HESSIAN: ReasonEntry("not_converged", False, "singular_hessian"),
    TerminationReason.NO_ROOT: ReasonEntry("not_converged", False, "no_root"),
    TerminationReason.WEIGHT_UPDATE_LIMIT: ReasonEntry("not_converged", False, "weight_update_limit"),
    TerminationReason.STALLED: ReasonEntry("not_converged", False, "stalled"),
    TerminationReason.INVALID: ReasonEntry("invalid", False, "invalid"),
    TerminationReason.INCONCLUSIVE: ReasonEntry("not_converged", False, "inconclusive"),
}
STATUSES = np.array([REASON_TABLE[reason].status for reason in TerminationReason])
_HAS_ESTIMATE = np.array([REASON_TABLE[reason].has_estimate for reason in TerminationReason])


class Solution(NamedTuple):
    """The end of a fit in the free coordinates. In a batch, every field has a leading member axis.

    `inverse_factor` is R with A⁻¹ = RR′ and `score_outer_product` is R′BR, which keeps the digits that an
    ill-conditioned A would lose. A coordinate on a boundary has a zero row and column in R, and those of the identity
    in R′BR. Both are NaN where there are no standard errors.
    """

    x: Array
    value: Array
    inverse_factor: Array
    score_outer_product: Array
    reason: Array
    loadings: Array  # the coordinates that `reason` concerns: the sign is a direction, the magnitude a relative size
    steps: Array
    concave: Array

    @property
    def has_estimate(self) -> Array:
        """Whether `x` is a maximum of some kind."""
        return get_namespace(self.reason).asarray(_HAS_ESTIMATE)[self.reason]
