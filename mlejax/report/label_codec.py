"""Group labels and dict keys as JSON. A type that JSON lacks is `{tag: content}`; the tags are part of the format."""

import datetime as dt
import math
import uuid
import zoneinfo
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from mlejax.core.errors import InputError
from mlejax.inputs.pytree import SequenceIndex

type Json = Any  # what `json` reads and writes


class Codec(NamedTuple):
    """How one type is stored."""

    type_name: str  # the package and name of the class, so that pandas need not be imported to recognise its types
    encode: Callable[[Any], Json]
    decode: Callable[[Json], Hashable]


def _import_pandas() -> ModuleType:
    import pandas

    return pandas


def _encode_datetime(value: dt.datetime) -> list:
    return [value.isoformat(), getattr(value.tzinfo, "key", None)]


def _convert_time_zone(value: dt.datetime, zone: str | None) -> dt.datetime:
    return value if zone is None else value.astimezone(zoneinfo.ZoneInfo(zone))


def _encode_ticks(value: np.datetime64 | np.timedelta64) -> list:
    return [int(value.astype(np.int64)), *np.datetime_data(value.dtype)]


def _encode_items(values: Iterable[Hashable]) -> list:
    return [encode_label(value) for value in values]


_CODECS = {
    "float": Codec("builtins.float", lambda value: repr(float(value)), float),
    "index": Codec("mlejax.SequenceIndex", int, SequenceIndex),
    "tuple": Codec("builtins.tuple", _encode_items, lambda content: tuple(map(decode_label, content))),
    "bytes": Codec("builtins.bytes", bytes.hex, bytes.fromhex),
    "decimal": Codec("decimal.Decimal", str, Decimal),
    "uuid": Codec("uuid.UUID", str, uuid.UUID),
    "date": Codec("datetime.date", dt.date.isoformat, dt.date.fromisoformat),
    "time": Codec("datetime.time", dt.time.isoformat, dt.time.fromisoformat),
    "datetime": Codec(
        "datetime.datetime",
        _encode_datetime,
        lambda content: _convert_time_zone(dt.datetime.fromisoformat(content[0]), content[1]),
    ),
    "timedelta": Codec(
        "datetime.timedelta",
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda content: dt.timedelta(*content),
    ),
    "datetime64": Codec(
        "numpy.datetime64", _encode_ticks, lambda content: np.datetime64(content[0], tuple(content[1:]))
    ),
    "timedelta64": Codec(
        "numpy.timedelta64", _encode_ticks, lambda content: np.timedelta64(content[0], tuple(content[1:]))
    ),
    "timestamp": Codec(
        "pandas.Timestamp",
        lambda value: [*_encode_datetime(value), value.unit],
        lambda content: _convert_time_zone(_import_pandas().Timestamp(content[0]).as_unit(content[2]), content[1]),
    ),
    "nat": Codec("pandas.NaTType", lambda value: None, lambda content: _import_pandas().NaT),
    "duration": Codec(
        "pandas.Timedelta",
        lambda value: encode_label(value.to_numpy()),
        lambda content: _import_pandas().Timedelta(decode_label(content)),
    ),
    "period": Codec(
        "pandas.Period",
        lambda value: [value.ordinal, value.freqstr],
        lambda content: _import_pandas().Period(ordinal=content[0], freq=content[1]),
    ),
    "interval": Codec(
        "pandas.Interval",
        lambda value: _encode_items([value.left, value.right, value.closed]),
        lambda content: _import_pandas().Interval(*map(decode_label, content)),
    ),
}
_TAGS = {codec.type_name: tag for tag, codec in _CODECS.items()}


def encode_label(value: object) -> Json:
    """Return `value` as JSON, or raise an InputError if no tag stands for its type."""
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    is_plain = value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    if is_plain and not isinstance(value, SequenceIndex):
        return value
    for base in type(value).__mro__:
        if tag := _TAGS.get(f"{base.__module__.partition('.')[0]}.{base.__name__}"):
            return {tag: _CODECS[tag].encode(value)}
    raise InputError(
        f"The label or key {value!r} cannot be saved, since a file holds no {type(value).__name__}. Use text, "
        "numbers, dates or tuples of them, or pickle the result."
    )


def decode_label(encoded: Json) -> Any:
    """Return the inverse of `encode_label`."""
    if not isinstance(encoded, dict):
        return encoded
    ((tag, content),) = encoded.items()
    return _CODECS[tag].decode(content)
