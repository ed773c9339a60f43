"""The link from an array that `mle.design` returned to its formula and table.

The link is keyed on the array's identity. So `design.data` is a plain dict of plain arrays, and the link holds in
any other dict that contains the array.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, NamedTuple

from mlejax.core.types import HostArray
from mlejax.inputs.fingerprint import Fingerprint

if TYPE_CHECKING:
    import pandas as pd


class DesignOrigin[Encoder](NamedTuple):
    """What an array was computed from."""

    encoder: Encoder
    variables: pd.DataFrame  # the columns that the formula reads
    row_labels: pd.Index | None  # None if the table has no pandas index
    missing_mask: HostArray  # the rows that are NaN
    fingerprint: Fingerprint


_origins: dict[int, DesignOrigin] = {}


def register_origin(array: HostArray, origin: DesignOrigin) -> None:
    """Record `origin` for as long as `array` exists."""
    _origins[id(array)] = origin
    weakref.finalize(array, _origins.pop, id(array))


def get_origin(array: object) -> DesignOrigin | None:
    """Return the origin of `array`, or None unless `mle.design` or `Design.transform` returned that very array."""
    return _origins.get(id(array))
