"""The kinds of field in a saved file. Each writes one attribute of a record, and checks it when it reads it back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import UnionType
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from mlejax.core.types import HostArray
from mlejax.report.archive import Arrays, Header
from mlejax.report.label_codec import decode_label, encode_label


@dataclass(frozen=True)
class Section:
    """The part of a file that belongs to one record: an object in the header, and the arrays with one prefix."""

    header: Header
    arrays: Arrays
    prefix: str = ""
    context: dict[str, Any] = field(default_factory=dict)  # what earlier fields determined: axis lengths, the layout


class SavedField(Protocol):
    """How one attribute is stored. None is not written, and `read` returns None for what is absent."""

    def write(self, section: Section, value: Any) -> None: ...

    def read(self, section: Section) -> Any: ...


class ArrayField(NamedTuple):
    """An array, or a number if it has no axes.

    `axes` has a letter for each axis, and axes with the same letter have the same length: m for the members, which a
    single fit lacks, p for the coordinates and k for the entries. `*` is any length, and None is any shape.
    """

    name: str
    dtype: type = float
    axes: str | None = "m"

    def write(self, section: Section, value: ArrayLike) -> None:
        section.arrays[section.prefix + self.name] = np.asarray(value, self.dtype)

    def read(self, section: Section) -> HostArray | np.generic | None:
        name = section.prefix + self.name
        if (array := section.arrays.get(name)) is None:
            return None
        if not np.can_cast(array.dtype, self.dtype, "equiv"):
            raise ValueError(f"'{name}' has type {array.dtype}")
        if self.axes is not None:
            axes = self.axes if section.context["is_batch"] else self.axes.replace("m", "")
            lengths = zip(axes, array.shape, strict=False)
            if len(axes) != array.ndim or any(a != "*" and section.context.setdefault(a, n) != n for a, n in lengths):
                raise ValueError(f"'{name}' has shape {array.shape}")
        return array.astype(self.dtype, copy=False)[()]


class HeaderField(NamedTuple):
    """Text, a number, a flag or a tuple of them, in the header. `choices` lists the valid values, if there are few."""

    name: str
    value_type: type | UnionType = str
    choices: tuple = ()

    def write(self, section: Section, value: object) -> None:
        section.header[self.name] = encode_label(value)

    def read(self, section: Section) -> object:
        if self.name not in section.header:
            return None
        value = decode_label(section.header[self.name])
        if not isinstance(value, self.value_type) or (self.choices and value not in self.choices):
            raise ValueError(f"'{self.name}' is {value!r:.100}")
        return value


class RecordField(NamedTuple):
    """A record, with a field for each attribute, or None for one that is not saved.

    An attribute that is absent from the file takes the record's default, and is an error if there is none. With a
    `name`, the record has its own object in the header, and may itself be absent.
    """

    record_type: Callable[..., Any]
    fields: Mapping[str, SavedField | None]
    name: str | None = None

    def write(self, section: Section, value: object) -> None:
        if self.name is not None:
            section = replace(section, header=section.header.setdefault(self.name, {}))
        for attribute, saved_field in self.fields.items():
            if saved_field is not None and (item := getattr(value, attribute)) is not None:
                saved_field.write(section, item)

    def read(self, section: Section) -> object:
        if self.name is not None:
            if self.name not in section.header:
                return None
            section = replace(section, header=section.header[self.name])
        items = {attribute: saved.read(section) for attribute, saved in self.fields.items() if saved is not None}
        return self.record_type(**{attribute: item for attribute, item in items.items() if item is not None})


class CustomField(NamedTuple):
    """An attribute with its own pair of functions."""

    write: Callable[[Section, Any], None]
    read: Callable[[Section], Any]


def require_field(saved_field: SavedField, section: Section) -> Any:
    """Return the value of a field that must be present."""
    if (value := saved_field.read(section)) is None:
        raise ValueError(f"{saved_field!r:.100} is absent")
    return value
