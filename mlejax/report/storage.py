"""`save` and `load`. Every name in a string here is a part of the file format, which docs/file-format.md describes.

To save a new attribute of a record, add it to that record's table below and give it a default, which files without it
take.
"""

__lazy_modules__ = ["mlejax.report.effects_storage"]  # it imports SciPy, which only a fit with effects needs

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mlejax.core.estimators import ESTIMATOR_KINDS, EstimatorSpec, EstimatorStatistics
from mlejax.core.solution import REASON_TABLE, Solution, TerminationReason
from mlejax.core.tree import make_readonly
from mlejax.core.types import HostArray
from mlejax.inputs.layout import LeafSpec, ParameterLayout
from mlejax.inputs.pytree import Location
from mlejax.inputs.transforms import TRANSFORM_TYPES, Constants, FixedEntriesTransform
from mlejax.problem.model_fingerprint import ModelFingerprint
from mlejax.records.batch_record import BatchRecord
from mlejax.records.fit_record import FitRecord, IterationHistory, LocalMaximum
from mlejax.report.archive import Arrays, Header, read_archive, write_archive
from mlejax.report.effects_storage import EFFECTS_FORMAT
from mlejax.report.label_codec import decode_label, encode_label
from mlejax.report.saved_fields import ArrayField, CustomField, HeaderField, RecordField, Section, require_field
from mlejax.variance.estimates import CovarianceEstimate, EstimateArrays


def _write_layout(section: Section, layout: ParameterLayout) -> None:
    section.header.update(names=layout.names, leaves=[])
    section.context["layout"] = layout
    for index, (leaf, constants) in enumerate(zip(layout.leaves, layout.constants, strict=True)):
        transform = leaf.transform
        entry = {"path": [*map(encode_label, leaf.path)], "kind": transform.kind, "shape": transform.shape}
        if isinstance(transform, FixedEntriesTransform):
            entry |= {"kind": transform.base.kind, "free_ranges": transform.free_ranges}
        section.header["leaves"].append(entry | {"labels": leaf.labels})
        for name, constant in zip(transform.constant_names, transform.get_declared_constants(constants), strict=True):
            ArrayField(f"leaf{index}_{name}").write(section, constant)


def _read_leaf(section: Section, index: int, entry: Header) -> tuple[LeafSpec, Constants]:
    shape, transform_type = tuple(entry["shape"]), TRANSFORM_TYPES[entry["kind"]]
    section = replace(section, context=section.context | {"n": math.prod(shape)})

    def read_constant(name: str) -> HostArray:
        has_member_axis = section.arrays[f"{section.prefix}leaf{index}_{name}"].ndim > 1
        return require_field(ArrayField(f"leaf{index}_{name}", float, "mn" if has_member_axis else "n"), section)

    transform, constants = transform_type.build(shape, tuple(map(read_constant, transform_type.constant_names)))
    if "free_ranges" in entry:
        fixed_mask = np.ones(transform.size, bool)
        for start, stop in entry["free_ranges"]:
            fixed_mask[start:stop] = False
        transform, constants = (
            FixedEntriesTransform.build_from_mask(transform, fixed_mask),
            (*constants, read_constant("value")),
        )
    labels = None if entry["labels"] is None else tuple(entry["labels"])
    return LeafSpec(Location(tuple(map(decode_label, entry["path"]))), transform, labels), constants


def _read_layout(section: Section) -> ParameterLayout:
    names, entries = tuple(section.header["names"]), section.header["leaves"]
    # The names take space in the file and the shapes do not, so they bound what is allocated for each entry.
    has_valid_lengths = all(type(length) is int and length >= 0 for entry in entries for length in entry["shape"])
    if not has_valid_lengths or sum(math.prod(entry["shape"]) for entry in entries) != len(names):
        raise ValueError(f"the shapes of its leaves do not match its {len(names)} names")
    leaves, constants = zip(*(_read_leaf(section, *item) for item in enumerate(entries)), strict=True)
    layout = ParameterLayout(leaves, constants)
    saved_names = iter(names)
    if any(name != next(saved_names) for leaf in layout.leaves for name in leaf.iterate_entry_names()) or any(
        saved_names
    ):
        raise ValueError("its leaves do not match its names")
    section.context.update(layout=layout, p=layout.size, k=len(names))
    return layout


_REASON_INDEX = ArrayField("reason", int)


def _write_reason(section: Section, reason: HostArray) -> None:
    section.header["reasons"] = [REASON_TABLE[reason].saved_name for reason in TerminationReason]
    _REASON_INDEX.write(section, reason)


def _read_reason(section: Section) -> HostArray:
    by_saved_name = {entry.saved_name: reason for reason, entry in REASON_TABLE.items()}
    if np.any((indices := require_field(_REASON_INDEX, section)) < 0):
        raise ValueError("'reason' is negative")
    return np.array([by_saved_name[name] for name in section.header["reasons"]])[indices]


def _write_estimator(section: Section, estimator: EstimatorSpec) -> None:
    section.header["estimator"] = estimator.kinds


def _read_estimator(section: Section) -> EstimatorSpec:
    if unknown := set(section.header["estimator"]) - ESTIMATOR_KINDS.keys():
        raise ValueError(f"its estimator {unknown.pop()!r:.100} is unknown")
    return EstimatorSpec(tuple(section.header["estimator"]))


_MAXIMA_FIELDS = (
    ArrayField("maxima_estimate", float, "gk"),
    ArrayField("maxima_loglik", float, "g"),
    ArrayField("maxima_reached", int, "g"),
)


def _write_maxima(section: Section, maxima: Sequence[LocalMaximum]) -> None:
    layout = section.context["layout"]
    values = np.reshape([layout.flatten_params(maximum.params) for maximum in maxima], (-1, len(layout.names)))
    columns = (
        values,
        np.array([maximum.loglik for maximum in maxima]),
        np.array([maximum.reached for maximum in maxima]),
    )
    for saved_field, column in zip(_MAXIMA_FIELDS, columns, strict=True):
        saved_field.write(section, column)


def _read_maxima(section: Section) -> tuple[LocalMaximum, ...]:
    layout, rows = section.context["layout"], zip(*(require_field(f, section) for f in _MAXIMA_FIELDS), strict=True)
    return tuple(LocalMaximum(layout.unflatten(values), float(loglik), int(count)) for values, loglik, count in rows)


def _write_labels(section: Section, labels: Sequence | HostArray) -> None:
    if isinstance(labels, range):
        labels = np.arange(labels.start, labels.stop, labels.step)
    if isinstance(labels, np.ndarray) and not labels.dtype.hasobject:
        section.arrays["labels"] = labels
    else:
        labels_as = "array" if isinstance(labels, np.ndarray) else "list"
        section.header.update(labels=[*map(encode_label, labels)], labels_as=labels_as)


def _read_labels(section: Section) -> Sequence | HostArray:
    header = section.header
    labels = [*map(decode_label, header["labels"])] if "labels" in header else section.arrays["labels"]
    if len(labels) != section.context["m"] or getattr(labels, "ndim", 1) != 1:
        raise ValueError(f"it has {len(labels)} labels for {section.context['m']} members")
    return make_readonly(np.fromiter(labels, object)) if header.get("labels_as") == "array" else labels


def _write_error_messages(section: Section, messages: Mapping[int, str]) -> None:
    section.header["faults"] = [[int(index), message] for index, message in messages.items()]


def _read_error_messages(section: Section) -> dict[int, str]:
    messages = dict(section.header["faults"])
    if not all(type(index) is int and isinstance(message, str) for index, message in messages.items()):
        raise ValueError("'faults' must pair an index with a message")
    return messages


SOLUTION_FORMAT = RecordField(
    Solution,
    {
        "x": ArrayField("x", float, "mp"),
        "value": ArrayField("value"),
        "inverse_factor": ArrayField("root", float, "mpp"),
        "score_outer_product": ArrayField("meat", float, "mpp"),
        "reason": CustomField(_write_reason, _read_reason),
        "loadings": ArrayField("marks", float, "mp"),
        "steps": ArrayField("steps", int),
        "concave": ArrayField("concave", bool),
    },
)
STATISTICS_FORMAT = RecordField(
    EstimatorStatistics,
    {
        "penalty": ArrayField("penalty"),
        "parameter_offset": ArrayField("parameter_offset"),
        "absorbed_count": ArrayField("absorbed_count"),
        "block_count": ArrayField("block_count"),
        "flat_effect_count": ArrayField("flat_effect_count"),
        "flat_design_checksum": ArrayField("flat_design_checksum"),
        "j_statistic": ArrayField("j_statistic"),
        "overidentification_count": ArrayField("overidentification_count", int),
    },
)
ESTIMATES_FORMAT = RecordField(
    EstimateArrays,
    {
        "layout": CustomField(_write_layout, _read_layout),
        "solution": SOLUTION_FORMAT,
        "nobs": ArrayField("nobs"),
        "dropped": ArrayField("dropped", int),
        "weight_scale": ArrayField("unit"),
        "weights": HeaderField("weights", str, ("none", "frequency", "sampling")),
        "is_scalar": HeaderField("scalar", bool),
        "method": HeaderField("method"),
        "estimator": CustomField(_write_estimator, _read_estimator),
        "statistics": STATISTICS_FORMAT,
    },
)
COVARIANCE_FORMAT = RecordField(
    partial(CovarianceEstimate, whitened_covariance=None),
    {
        "name": HeaderField("name"),
        "whitened_covariance": ArrayField("middle", float, "mpp"),
        "description": HeaderField("description"),
        "kind": None,
    },
    name="covariance",
)
HISTORY_FORMAT = RecordField(
    IterationHistory,
    {"loglik": ArrayField("history_loglik", float, "h"), "distance": ArrayField("history_distance", float, "h")},
)
FINGERPRINT_FORMAT = RecordField(
    ModelFingerprint,
    {
        "structure": HeaderField("structure"),
        "column_names": HeaderField("columns", tuple),
        "hashes": ArrayField("column_hashes", np.int64, "mc"),
    },
    name="fingerprint",
)
FIT_FORMAT = RecordField(
    FitRecord,
    {
        "estimates": ESTIMATES_FORMAT,
        "covariance": COVARIANCE_FORMAT,
        "message": HeaderField("message"),
        "maxima": CustomField(_write_maxima, _read_maxima),
        "history": HISTORY_FORMAT,
        "problem_source": None,
        "outcome": None,
        "fingerprint_source": FINGERPRINT_FORMAT,
        "stored_effects": CustomField(
            lambda section, effects: EFFECTS_FORMAT.write(section, effects),
            lambda section: EFFECTS_FORMAT.read(section) if "effects" in section.header else None,
        ),
    },
)
BATCH_FORMAT = RecordField(
    BatchRecord,
    {
        "estimates": ESTIMATES_FORMAT,
        "covariance": COVARIANCE_FORMAT,
        "labels": CustomField(_write_labels, _read_labels),
        "error_messages": CustomField(_write_error_messages, _read_error_messages),
        "problem_source": None,
        "outcome": None,
        "fingerprint_source": FINGERPRINT_FORMAT,
    },
)
_FORMATS = {"Fit": FIT_FORMAT, "Fits": BATCH_FORMAT}
# For other programs. `load` checks their types and shapes, and computes the values again from the other arrays.
_DERIVED_FIELDS = {"flat_params": ArrayField("estimate", float, "mk"), "flat_se": ArrayField("std_error", float, "mk")}
_VERSION_1_UNTYPED_ARRAYS = {"nobs": float, "unit": float, "marks": float, "reason": int, "steps": int, "dropped": int}


def _migrate_version_1(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """Return the version 2 form of a version 1 file: one estimator, a kind for fixed leaves, and looser array types."""
    leaves = [
        leaf | {"kind": "real", "free_ranges": []} if leaf["kind"] == "fixed" else leaf for leaf in header["leaves"]
    ]
    migrated: Arrays = {
        name: arrays[name].astype(dtype, casting="safe") for name, dtype in _VERSION_1_UNTYPED_ARRAYS.items()
    }
    if header["type"] == "Fit" and not len(arrays["maxima_loglik"]):
        migrated |= {"maxima_estimate": np.zeros((0, len(header["names"]))), "maxima_reached": np.zeros(0, int)}
    migrated = {name: make_readonly(array) for name, array in migrated.items()}
    return header | {"leaves": leaves, "estimator": []}, arrays | migrated


def _build_record(header: Header, arrays: Arrays) -> FitRecord | BatchRecord:
    if header["version"] == 1:
        header, arrays = _migrate_version_1(header, arrays)
    is_batch = header["type"] == "Fits"
    section = Section(header, arrays, context={"is_batch": is_batch})
    require_field(_REASON_INDEX, section)  # determines the member count, which each leaf checks
    record = require_field(_FORMATS[header["type"]], section)
    for saved_field in _DERIVED_FIELDS.values():
        require_field(saved_field, section)
    if record.covariance.whitened_covariance is None and record.covariance.name != "observed":
        raise ValueError(f"it has no 'middle' for the covariance {record.covariance.name!r:.100}")
    if (fingerprint := record.fingerprint) and len(fingerprint.column_names) != fingerprint.hashes.shape[-1]:
        raise ValueError("its fingerprint does not have a name for each of 'column_hashes'")
    return record


def save_record(record: FitRecord | BatchRecord, path: str | os.PathLike) -> None:
    """Write `record` to `path`, atomically."""
    if isinstance(record, FitRecord):
        record = replace(record, stored_effects=record.effects)
    section = Section({"type": "Fit" if isinstance(record, FitRecord) else "Fits"}, {})
    _FORMATS[section.header["type"]].write(section, replace(record, fingerprint_source=record.fingerprint))
    for attribute, saved_field in _DERIVED_FIELDS.items():
        saved_field.write(section, getattr(record, attribute))
    write_archive(path, section.header, section.arrays)


def load_record(path: str | os.PathLike) -> FitRecord | BatchRecord:
    """Return the record that `save_record` wrote to `path`. Loading runs no code from the file."""
    return read_archive(path, _build_record)
