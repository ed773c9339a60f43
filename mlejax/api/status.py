"""The error or warning that a single fit's status calls for."""

from mlejax.api.results import Fit
from mlejax.core.errors import FitError, InputError, warn_user
from mlejax.records.fit_record import FitRecord


def parse_errors_option(errors: str) -> bool:
    """Return whether a failed fit should raise."""
    if errors not in ("raise", "return"):
        raise InputError(f"errors= must be 'raise' or 'return', not {errors!r}.")
    return errors == "raise"


def enforce_status(record: FitRecord, should_raise: bool) -> Fit:
    """Return the `Fit` of `record`. An irregular maximum gives a warning, and a failure a `FitError` if asked for."""
    if not record.estimates.solution.has_estimate:
        if should_raise:
            raise FitError(record.message, Fit(record))
    elif record.status != "converged":
        warn_user(record.message)
    return Fit(record)
