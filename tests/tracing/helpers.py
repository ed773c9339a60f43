"""Trace a function of the parameters and the data without fitting it."""

import numpy as np

from mlejax.inputs.start import read_start
from mlejax.inputs.table import read_data
from mlejax.problem.build import trace_with_nulls
from mlejax.problem.validation import validate_function


def trace(loglik, start, data):
    return trace_with_nulls(loglik, read_start(start)[0], read_data(data))[0]


def find_missing_elements(f, params, data):
    """Return which elements of `f(params, data)` depend on a NaN; an invalid index raises InputError."""
    layout, x = read_start(np.asarray(params, float))
    traced = trace_with_nulls(lambda p, d: f(p, d).ravel(), layout, read_data(data), name="f")[0]
    return validate_function(traced, layout, x, "f", allow_missing=True)[1]
