"""The saved form of a fit's effects. Every name in a string here is a part of the file format."""

import math
from functools import partial
from typing import Any

from mlejax.derivatives.sparse_hessian import SparsityPattern, SymmetricEntries
from mlejax.inputs.layout import LeafSpec
from mlejax.inputs.pytree import Location
from mlejax.inputs.transforms import Transform
from mlejax.records.effects_record import ApproximationError, EffectsRecord
from mlejax.report.label_codec import decode_label, encode_label
from mlejax.report.saved_fields import ArrayField, CustomField, HeaderField, RecordField, Section


def _write_leaves(section: Section, leaves: tuple[LeafSpec, ...]) -> None:
    section.header["leaves"] = [
        {"path": [*map(encode_label, leaf.path)], "shape": leaf.transform.shape, "labels": leaf.labels}
        for leaf in leaves
    ]


def _read_leaves(section: Section) -> tuple[LeafSpec, ...]:
    leaves = []
    for entry in section.header["leaves"]:
        shape, labels = tuple(entry["shape"]), entry["labels"] and tuple(entry["labels"])
        if not all(type(length) is int and length > 0 for length in shape) or (labels and (len(labels),) != shape):
            raise ValueError(f"a leaf of effects has shape {shape!r:.100}")
        leaves.append(LeafSpec(Location(tuple(map(decode_label, entry["path"]))), Transform(shape), labels))
    section.context["u"] = sum(math.prod(leaf.transform.shape) for leaf in leaves)
    return tuple(leaves)


_ERROR_FORMAT = RecordField(
    partial(partial, ApproximationError),
    {"node_count": HeaderField("nodes", int), "gradient": ArrayField("effects_reference_gradient", float, "p")},
    name="reference",
)


def _build_effects(**fields: Any) -> EffectsRecord:
    record = EffectsRecord(**fields)
    if len(record.positions) != len(record.leaves):
        raise ValueError("its effects do not have one position for each leaf")
    if any(((indices < 0) | (indices > len(record.modes))).any() for indices in record.pattern):
        raise ValueError("an index of its effects' Hessian is out of range")
    return record


EFFECTS_FORMAT = RecordField(
    _build_effects,
    {
        "leaves": CustomField(_write_leaves, _read_leaves),
        "positions": HeaderField("positions", tuple),
        "is_absorbed": HeaderField("absorbed", bool),
        "modes": ArrayField("effects_estimate", float, "u"),
        "pattern": RecordField(
            SparsityPattern,
            {"rows": ArrayField("effects_rows", int, "e"), "columns": ArrayField("effects_columns", int, "e")},
        ),
        "entries": RecordField(
            SymmetricEntries,
            {
                "diagonal": ArrayField("effects_diagonal", float, "u"),
                "off_diagonal": ArrayField("effects_off_diagonal", float, "e"),
            },
        ),
        "sensitivity": ArrayField("effects_sensitivity", float, "up"),
        "is_dropped": ArrayField("effects_dropped", bool, "u"),
        "dropped_row_count": HeaderField("dropped_rows", int),
        "node_count": HeaderField("nodes", int),
        "approximation_error": CustomField(
            lambda section, error: _ERROR_FORMAT.write(section, error()), _ERROR_FORMAT.read
        ),
        "declarations": None,
    },
    name="effects",
)
