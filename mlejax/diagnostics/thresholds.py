"""The thresholds of the diagnostics. None depends on the units of the data or of a parameter.

A value is in log-likelihood units. A coordinate's natural unit is 1 on a log or logit scale, and otherwise its distance
from the nearest bound or from zero, so a step of one natural unit changes the parameter by a constant factor.
"""

# Measuring a change of the value.
VALUE_TOLERANCE = 1e-8  # a smaller change is zero; the solver stops within 1e-10 of a maximum or a supremum
ROUNDING_ERROR_FACTOR = 10  # a change within this multiple of the measured rounding error is zero
ROUNDING_ERROR_STEP = 2e-4  # in standard errors; changes every rounding, and the cubic term stays below 1e-10
MAX_ROUNDING_ERROR = 1e-3  # a value with a larger error is no evidence
CLEAR_FACTOR = 10  # a change of this many times the smallest measurable one has a certain sign
MAX_TOLERANCE = 0.1  # a larger change is never attributed to rounding error
LARGE_CHANGE = 1  # a change that matters for inference
STATIONARY_DECREMENT = 1e-6  # g′A⁻¹g, in squared standard errors, below which a point is stationary

# Choosing the coordinates to examine.
VANISHING_CHANGE = 1e-3  # a coordinate's derivatives vanish if one natural unit changes the value by less
UNDETERMINED_ERROR = 100  # in natural units; the data do not determine a coordinate with a larger standard error
MIN_EIGENVALUE = 1e-14  # of A scaled to a unit diagonal; a smaller one is rounding error
SINGULAR_EIGENVALUE = 1e-13  # likewise; below it, the direction of a Newton step is rounding error
ILL_CONDITIONED_EIGENVALUE = 1e-8  # likewise; below it, derivatives are recomputed in a whitened basis
MIN_LOADING = 0.3  # a message names the coordinates whose loading is this fraction of the largest
MIN_MOTION = 0.01  # in natural units; a coordinate that moves less per unit of a path is not part of it

# Following a line or a profile. Lengths are in natural units.
MAX_CHANGE_RATIO = 1000  # a step whose change exceeds its prediction by this factor may skip a maximum
MAX_STEP_LENGTH = 2  # where the value changes; a longer step may skip a maximum
MIN_STEP_FRACTION = 1 / 256  # of the first step; a profile that needs a shorter one ends at a discontinuity
MIN_EVIDENCE_LENGTH = 0.4  # a shorter step does not show how a profile continues
CONSTANT_LENGTH = 8  # a profile that is constant over this length has reached its limit
MAX_POSITION = 700  # exp overflows beyond it
SEARCH_DEPTH = 30  # in measurable changes; from this far below, a profile shows how it approaches its limit
MAX_SUPREMUM_ERROR = 3e-3  # two successive extrapolations of a supremum must agree to this
MAX_PROFILE_POINTS = 40  # in one direction
MAX_PROFILE_STEPS = 50  # solver steps for one profile point
PROFILE_TOLERANCE = 3e-5  # in standard errors, for one profile point

# Unbounded growth.
SATURATED_ROUNDING_ERROR = 0.5  # with this error, the distribution is as narrow as the spacing of the floats
SATURATED_DISTANCE = 1000  # in spacings of the floats; the solver cannot get much closer to a singularity
EXTREME_LOGARITHM = 100  # a parameter beyond exp(±100) is about to overflow or underflow
MIN_GROWTH_RATE = 0.005  # per natural unit; a singularity's value grows at least this fast
MAX_GROWTH_RATE = 1e10  # and by about 1 for each row; a faster growth comes from large counts
GROWTH_RATE_SPREAD = 1.3  # largest over smallest growth rate, over four orders of magnitude

# Kinks, discontinuities and derivative rules. Lengths are in standard errors.
MIN_JUMP = 1e-2  # a larger change of the value over a negligible distance is a discontinuity
MIN_SLOPE_JUMP = 1e-5  # a smaller jump of the slope is not examined
KINK_PERSISTENCE = 0.1  # the fraction of a slope's jump that remains when the interval shrinks 16,000-fold
KINK_SHARE = 0.2  # kinks that cause this fraction of the slope's change invalidate the curvature
KINK_RADIUS = 1e-5  # the gradients within this distance of a maximum surround zero
DIFFERENCE_STEP = 1e-4  # for central differences
DIFFERENCE_TOLERANCE = 1e-3  # relative; a derivative that differs more from its central difference is wrong
BARRIER_WEIGHTS = (1e-3, 1e-5, 1e-7, 1e-9, 1e-10)  # the last is about the value lost for each active comparison
BARRIER_CURVATURE_RATIO = 1e3  # the barrier multiplies the curvature of a coordinate on the edge by more than this

MAX_NEWTON_ROUNDING_ERROR = 1e4  # with a larger error, the solver may stop far from any maximum
MAX_RESTARTS = 16
