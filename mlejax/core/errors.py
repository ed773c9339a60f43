"""What mlejax raises and warns."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jax.errors import ConcretizationTypeError, TracerArrayConversionError, UnexpectedTracerError


class InputError(ValueError):
    """The likelihood, the data or an option cannot be used; the message says what to change."""


class FitError(RuntimeError):
    """No maximum was found. `fit` holds the last point, with its `status` and `message`."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


class FitWarning(UserWarning):
    """A result was returned, but it needs care: a boundary, a kink, failed members or few clusters."""


@contextmanager
def explain_traced_inputs() -> Iterator[None]:
    """Explain a traced value among a fit's inputs. One inside the likelihood has been explained before it gets here."""
    try:
        yield
    except (ConcretizationTypeError, TracerArrayConversionError, UnexpectedTracerError) as error:
        raise InputError(
            "The data, the start or the likelihood's closure hold a traced value, as they do inside jax.jit, vmap or "
            "grad. Use mle.solve there."
        ) from error


def warn_user(message: str) -> None:
    """Issue a `FitWarning` that points at the user's call."""
    warnings.warn(message, FitWarning, skip_file_prefixes=(str(Path(__file__).parents[1]) + os.sep,))
