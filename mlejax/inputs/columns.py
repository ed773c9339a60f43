"""`Column`: one entry of the data, converted on first use and checked for in-place changes."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array, Data, HostArray
from mlejax.inputs import containers
from mlejax.inputs.fingerprint import Fingerprint, compute_fingerprint, scan_array
from mlejax.inputs.origins import get_origin

if TYPE_CHECKING:
    import pandas as pd

_CONTENT_BY_KIND = {"c": "complex numbers", "V": "records"} | dict.fromkeys("UST", "text")


def widen_dtype(dtype: np.dtype) -> np.dtype:
    """Return the type that a likelihood sees: float64, int64 or bool."""
    return np.dtype({"f": float, "b": bool}.get(dtype.kind, np.int64))


def _is_concrete_jax_array(value: object) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def is_sharded(value: Data) -> bool:
    """Return whether `value` is a JAX array on several devices."""
    return _is_concrete_jax_array(value) and len(value.sharding.device_set) > 1


def is_device_array(value: Data) -> bool:
    """Return whether `value` is a JAX array that NumPy cannot view without a transfer."""
    return is_sharded(value) or (_is_concrete_jax_array(value) and value.device.platform != "cpu")


def _is_on_device(value: Data) -> bool:
    """Return whether `value` is a device array or is being traced."""
    return not isinstance(value, np.ndarray) and (isinstance(value, jax.core.Tracer) or is_device_array(value))


def fetch_to_host(value: Data) -> HostArray:
    """Return the full array `value` as a NumPy array, wherever its shards are."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, jax.Array) and not (value.is_fully_replicated or value.is_fully_addressable):
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(value, tiled=True)
    return np.asarray(value)


@jax.jit
def _has_device_nan(values: jax.Array) -> jax.Array:
    return jnp.isnan(values).any()


class Column:
    """An entry of the data.

    A host array of at most `MAX_COPY_BYTES` is copied. A larger one is used in place, and has a fingerprint once
    `freeze` has been called. An array on an accelerator stays there, and is immutable.

    Attributes:
        name: The name in error messages, unique within a table.
        source: The container that the caller passed.
        table_name: The name of the nested table that holds the column, or None at the top level.
        is_read: Whether `raw` has been computed.
        origin: The formula and table behind an array from `mle.design`, or None.
    """

    def __init__(self, name: Hashable, source: Data, table_name: str | None = None) -> None:
        self.name, self.table_name = name, table_name
        self.source = containers.take_snapshot(source)
        self.origin = get_origin(source)
        self.is_read = self._is_shared = self._is_frozen = False
        self._has_nan: bool | None = None
        self._fingerprint: Fingerprint | None = None
        self._buffer_fingerprints: list[tuple[HostArray, Fingerprint]] = []

    @cached_property
    def indexes(self) -> list[pd.Index]:
        """The pandas indexes of the column: its own, or one for each Series of a list."""
        if self.origin is not None:
            return [] if self.origin.row_labels is None else [self.origin.row_labels]
        source = self.source
        if isinstance(source, np.ndarray):
            return []
        is_nested = isinstance(source, list | tuple) and len(source) > 0 and containers.is_array(source[0])
        return [part.index for part in (source if is_nested else [source]) if containers.is_pandas(part)]

    @cached_property
    def raw(self) -> Array:
        """The entries as they are, of any type. No integer is rounded, so they can serve as labels."""
        for buffer, fingerprint in self._buffer_fingerprints:
            if not fingerprint.is_match(buffer):
                raise self._make_changed_error()
        raw = self._load()
        self.is_read = True
        if self._is_frozen and self._is_shared:
            self._fingerprint = compute_fingerprint(np.asarray(raw))
        return raw

    def _load(self) -> Array:
        source = self.source
        if _is_on_device(source):
            return source
        try:
            array = containers.convert_to_numpy(source)
        except InputError:
            raise
        except NotImplementedError as error:
            raise InputError(f"The type of column '{self.name}' is not supported: {error}") from error
        except ValueError as error:
            raise InputError(
                f"The rows of '{self.name}' differ in length. Pad them, or use one row for each value; "
                "for several tables of different lengths, pass a tuple."
            ) from error
        if array.nbytes <= containers.MAX_COPY_BYTES or array.dtype.hasobject:
            return array.copy("K")
        self._is_shared = not isinstance(source, list | tuple)
        return array

    @cached_property
    def values(self) -> Array:
        """The entries as numbers, with NaN for each null."""
        raw = self.raw
        kind = raw.dtype.kind
        if kind == "O":
            return containers.convert_objects_to_numbers(np.asarray(raw), self.name)
        if kind == "V" and jnp.issubdtype(raw.dtype, jnp.floating):  # bfloat16 and the 8-bit floats
            return raw.astype(np.float32)
        if kind not in "biuf":
            raise containers.make_non_numeric_error(self.name, _CONTENT_BY_KIND.get(kind, "dates or times"))
        is_uint64 = kind == "u" and raw.dtype.itemsize == 8 and not isinstance(raw, jax.core.Tracer)
        return raw.astype(float) if is_uint64 and raw.size and int(raw.max()) >= 2**63 else raw

    def widen_values(self) -> Array:
        """Return `values` in the type that a likelihood sees."""
        dtype = widen_dtype(self.values.dtype)
        return self.values if self.values.dtype == dtype else self.values.astype(dtype)

    @cached_property
    def integer_dtype(self) -> np.dtype | None:
        """int64 or bool if `values` has NaN and all its other entries have that type, else None."""
        if not self.has_nan:
            return None
        if self.raw.dtype.kind == "O" and any(isinstance(item, bool | np.bool_) for item in np.ravel(self.raw)):
            return np.dtype(bool)
        xp, values = get_namespace(self.values), self.values
        return np.dtype(np.int64) if (xp.isnan(values) | (values == xp.round(values))).all() else None

    @property
    def has_nan(self) -> bool:
        """Whether `values` has a NaN. The same pass takes the fingerprint, unless `scan` has already been called."""
        if self._has_nan is None:
            self.scan(nan=True, fingerprint=True)
        return bool(self._has_nan)

    def scan(self, *, nan: bool, fingerprint: bool) -> None:
        """Compute `has_nan` if `nan` and the fingerprint if `fingerprint`, in one pass; skip what is already known."""
        raw = self.raw
        if nan and self._has_nan is None:
            values = self.values
            if values.dtype.kind != "f":
                self._has_nan = False
            elif isinstance(values, jax.Array):
                self._has_nan = bool(jax.device_get(_has_device_nan(values)))
            elif values.nbytes <= containers.MAX_COPY_BYTES:
                self._has_nan = bool(np.isnan(values).any())
            elif values is not raw or not self._is_shared:
                self._has_nan = scan_array(values, nan=True, fingerprint=False)[0]
        nan = nan and self._has_nan is None
        fingerprint = fingerprint and self._is_shared and self._fingerprint is None
        if nan or fingerprint:
            has_nan, digests = scan_array(np.asarray(raw), nan=nan, fingerprint=fingerprint)
            if nan:
                self._has_nan = has_nan
            if fingerprint:
                self._fingerprint = digests

    def freeze(self) -> None:
        """Record the current entries, by a copy or a fingerprint, so that a later change cannot go unnoticed.

        A column that has not been read is not converted. Its buffers are verified if it is ever read.
        """
        source = self.source
        if self._is_frozen or (self.is_read and not self._is_shared) or _is_on_device(source):
            return
        if self.is_read or isinstance(source, np.ndarray):
            with suppress(InputError):  # an entry that cannot be converted is an error only when it is read
                self.scan(nan=False, fingerprint=True)
        elif isinstance(source, list) and source and isinstance(source[0], list):
            self.source = copy.deepcopy(source)
        else:
            buffers = [buffer for buffer in containers.get_shared_buffers(source) if not buffer.dtype.hasobject]
            self._buffer_fingerprints = [(buffer, compute_fingerprint(buffer)) for buffer in buffers]
        self._is_frozen = True

    def check_unchanged(self, rows: slice = slice(None)) -> None:
        """Raise `InputError` if `rows` have changed since the fingerprint was taken, or the array has been deleted."""
        if self.is_read and isinstance(self.raw, jax.Array) and self.raw.is_deleted():
            raise InputError(f"The array '{self.name}' has been deleted or donated since the fit. Fit again.")
        if self._fingerprint is not None and not self._fingerprint.is_match(np.asarray(self.raw), rows):
            raise self._make_changed_error()

    def _make_changed_error(self) -> InputError:
        return InputError(f"'{self.name}' has been changed since the fit. Fit again, or fit to a copy of it.")
