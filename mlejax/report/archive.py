"""The container of a saved result: a zip file of one JSON header and arrays in NumPy's `.npy` format."""

import io
import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import HostArray

type Header = dict[str, Any]  # parsed JSON
type Arrays = dict[str, HostArray]

FORMAT_NAME, FORMAT_VERSION = "mlejax", 2
HEADER_NAME = "result.json"
# `save` does not compress. This lets a small file load after another tool has compressed it, and bounds the memory
# that any file can claim.
MAX_EXPANSION_BYTES = 4 * 2**20
_NPY_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


def _make_member_info(name: str) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name)  # undated, so that equal results give equal files
    info.external_attr = 0o644 << 16
    return info


def write_archive(path: str | os.PathLike, header: Header, arrays: Arrays) -> None:
    """Write a temporary file beside `path` and rename it, so that a reader never finds a partial file."""
    header = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **header, "arrays": list(arrays)}
    target_path = Path(path).resolve()
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex}.tmp")  # tempfile would ignore the umask
    try:
        with temporary_path.open("xb") as file:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_make_member_info(HEADER_NAME), json.dumps(header, allow_nan=False))
                for name, array in arrays.items():
                    with archive.open(_make_member_info(f"{name}.npy"), "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _check_member_sizes(archive: zipfile.ZipFile, file_bytes: int) -> None:
    members = archive.infolist()
    # zipfile cannot limit the output of its other decompressors.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError("it uses a compression method other than deflate")
    if (declared_bytes := sum(member.file_size for member in members)) > file_bytes + MAX_EXPANSION_BYTES:
        raise ValueError(
            f"its {file_bytes:,} bytes declare {declared_bytes:,} bytes of content. If another tool compressed it, "
            "store its members again without compression"
        )


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size + 1)  # read() with no size would inflate the whole stream


def _read_array(archive: zipfile.ZipFile, name: str) -> HostArray:
    """Return a read-only view of the member's bytes, so that no declared shape is ever allocated."""
    content = _read_member(archive, f"{name}.npy")
    stream = io.BytesIO(content)
    shape, is_fortran_order, dtype = _NPY_HEADER_READERS[np.lib.format.read_magic(stream)](stream)
    data_bytes = len(content) - stream.tell()
    if dtype.hasobject or not dtype.itemsize or math.prod(shape) * dtype.itemsize != data_bytes:
        raise ValueError(f"'{name}' declares shape {shape} and type {dtype} for {data_bytes:,} bytes")
    return np.ndarray(shape, dtype, content, stream.tell(), order="F" if is_fortran_order else "C")


def read_archive[Result](path: str | os.PathLike, build: Callable[[Header, Arrays], Result]) -> Result:
    """Return `build(header, arrays)`. Once the file is open, any failure means that it is not a valid result."""
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_member_sizes(archive, os.fstat(file.fileno()).st_size)
                header = json.loads(_read_member(archive, HEADER_NAME))
                if header["format"] != FORMAT_NAME or type(header["version"]) is not int or header["version"] < 1:
                    raise ValueError(f"its format is {header['format']!r}, version {header['version']!r}")
                if header["version"] > FORMAT_VERSION:
                    raise InputError(
                        f"'{path}' has format version {header['version']}, and this mlejax reads up to version "
                        f"{FORMAT_VERSION}. It was written by a newer mlejax: upgrade to load it."
                    )
                return build(header, {name: _read_array(archive, name) for name in set(header["arrays"])})
        except (InputError, ImportError, MemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"'{path}' is damaged, or is not a result that mlejax saved ({type(error).__name__}: {error})."
            ) from error
