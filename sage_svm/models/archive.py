"""The model file: a record as a ZIP archive of arrays with a JSON header, in any version."""

from __future__ import annotations

import contextlib
import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from sage_svm.errors import SizeLimitError
from sage_svm.formulations.base import select_formulation
from sage_svm.io.containers import is_sparse
from sage_svm.kernels import Kernel
from sage_svm.models.encoder_serialization import (
    NotSuppliedError,
    SuppliedObjects,
    decode_encoder_record,
    encode_encoder_record,
)
from sage_svm.models.serialization import FORMAT_VERSION
from sage_svm.utils.files import check_archive
from sage_svm.utils.typing import Array, Json, Matrix
from sage_svm.verification.exact_encoding import (
    decode_exact_array,
    decode_exact_number,
    decode_labels,
    deserialize_kernel,
    encode_exact_array,
    encode_exact_number,
    encode_label,
    serialize_kernel,
)

FORMAT_NAME = "sage_svm model"
_STATIONARY = ", to a stationary point"  # a suffix of a solver's name in version 1
_CORRUPTION_ERRORS = (
    MemoryError,
    ArithmeticError,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
)


class NewerFormatError(ValueError):
    """The file's format version is newer than this release reads."""

    def __init__(self, name: str, version: int) -> None:
        super().__init__(
            f"{name} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "it was written by a newer sage_svm, so upgrade"
        )


@contextlib.contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Convert an error raised while loading into one that names the file ``name``."""
    try:
        yield
    except (NewerFormatError, NotSuppliedError):
        raise
    except SizeLimitError as error:
        raise SizeLimitError(f"{name}: {error}") from None
    except _CORRUPTION_ERRORS as error:
        raise ValueError(f"{name} is damaged, or is not a sage_svm model ({error})") from None


# Writing


def add_format_version(record: Json) -> Json:
    """Return ``record`` with its format version, for a pickle."""
    return record | {"version": FORMAT_VERSION}


def pack_record(record: Json) -> bytes:
    """
    Return the bytes of a model file.

    In the header, an object with a key that starts with $ encodes a single value.
    """
    arrays: dict[str, Array] = {}

    def encode_value(value: object) -> object:
        if isinstance(value, (np.integer, np.bool_)):
            return value.item()
        if value is None or isinstance(value, (str, int)):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if isinstance(value, dict):
            if "codes" in value and "classes" in value:
                labels = [*map(encode_label, value["classes"])]
                return {"classes": {"$labels": labels}, "codes": encode_value(value["codes"])}
            return {
                key: {"$coding": encode_encoder_record(entry)}
                if key == "coding" and entry
                else encode_value(entry)
                for key, entry in value.items()
            }
        if isinstance(value, (list, tuple)):
            return [encode_value(entry) for entry in value]
        if isinstance(value, Kernel):
            return {"$kernel": serialize_kernel(value)}
        if is_sparse(value):
            table = value.tocsr()
            pieces = [table.data, table.indices, table.indptr]
            return {"$csr": encode_value(pieces), "shape": encode_value(table.shape)}
        if not isinstance(value, np.ndarray):
            return {"$number": encode_exact_number(value)}
        if value.dtype.kind in "OT":
            return {"$exact": encode_exact_array(value.ravel()), "shape": value.shape}
        arrays[f"array{len(arrays)}"] = np.ascontiguousarray(value)
        return {"$array": f"array{len(arrays) - 1}"}

    header = json.dumps(
        {"format": FORMAT_NAME, "version": FORMAT_VERSION, "model": encode_value(record)}
    )
    arrays["header"] = np.frombuffer(header.encode(), np.uint8)
    try:
        data = _write_zip(np.savez_compressed, arrays)
        check_archive(data)
    except SizeLimitError:  # the compression ratio is past the reader's limit
        data = _write_zip(np.savez, arrays)
    return data


def _write_zip(save: Callable[..., None], arrays: dict[str, Array]) -> bytes:
    buffer = io.BytesIO()
    save(buffer, **arrays)
    return buffer.getvalue()


# Reading


def load_record(stored: bytes | Json, name: str, supplied: SuppliedObjects | None = None) -> Json:
    """Return the record in a file's bytes, as a version 1 pickle holds too, or in a dictionary."""
    if isinstance(stored, dict):
        if stored["version"] != FORMAT_VERSION:
            raise NewerFormatError(name, stored["version"])
        return stored
    if not stored.startswith(b"PK"):
        raise zipfile.BadZipFile("it is not a ZIP archive")
    check_archive(stored)
    with np.load(io.BytesIO(stored), allow_pickle=False) as archive:
        arrays = dict(archive)
    header = json.loads(arrays["header"].tobytes())
    if header["format"] != FORMAT_NAME:
        raise KeyError("format")
    if header["version"] == 1:
        return _migrate_version_1(header, arrays)
    if header["version"] != FORMAT_VERSION:
        raise NewerFormatError(name, int(header["version"]))
    return _unpack_record(header["model"], arrays, supplied or SuppliedObjects())


def _build_csr_matrix(pieces: list[Array], shape: list[int]) -> Matrix:
    """Return a CSR matrix, after checking that its indices are in range."""
    from scipy.sparse import csr_matrix

    table = csr_matrix(tuple(pieces), shape=tuple(shape))
    table.check_format()
    return table


def _unpack_record(value: object, arrays: Mapping[str, Array], supplied: SuppliedObjects) -> Any:
    """Decode a record, or a part of one, from the header."""
    if isinstance(value, list):
        return [_unpack_record(entry, arrays, supplied) for entry in value]
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        return arrays[value["$array"]]
    if "$number" in value:
        return decode_exact_number(value["$number"])
    if "$exact" in value:
        return decode_exact_array(value["$exact"], value["shape"])
    if "$csr" in value:
        return _build_csr_matrix(_unpack_record(value["$csr"], arrays, supplied), value["shape"])
    if "$kernel" in value:
        return deserialize_kernel(value["$kernel"])
    if "$coding" in value:
        return decode_encoder_record(value["$coding"], supplied)
    if "$labels" in value:
        return decode_labels(value["$labels"])
    return {key: _unpack_record(entry, arrays, supplied) for key, entry in value.items()}


def _migrate_version_1(header: Json, arrays: Mapping[str, Array]) -> Json:
    """Convert version 1, which always holds the training rows. A problem has no solutions."""

    def decode_array(entry: Json | str | None) -> Matrix | None:
        if entry is None or isinstance(entry, str):
            return None if entry is None else arrays[entry]
        if "exact" in entry:
            return decode_exact_array(entry["exact"], entry["shape"])
        return _build_csr_matrix([arrays[piece] for piece in entry["csr"]], entry["shape"])

    def decode_reals(entry: Json | str | None) -> Json | str | None:
        if not isinstance(entry, dict):
            return entry
        return entry | {key: decode_array(entry[key]) for key in ("values", "source")}

    kind, stored_targets = header["kind"], header["targets"]
    C, nu, epsilon = (decode_exact_number(header[key]) for key in ("C", "nu", "epsilon"))
    targets: Json = {}
    if kind == "classification":
        options = {"C": C if nu is None else None, "nu": nu, "fit_bias": header["fit_bias"]}
        formulation = select_formulation(kind, header["loss"], options)
        classes = decode_labels(stored_targets["classes"])
        targets["labels"] = {"classes": classes, "codes": decode_array(stored_targets["codes"])}
        targets["class_weight"] = decode_reals(header["class_weight"])
        targets["multiclass"] = header["multiclass"]
    elif kind == "regression":
        options = {"C": C, "nu": nu, "epsilon": epsilon}
        formulation = select_formulation(kind, "epsilon_insensitive", options)
        targets["values"] = decode_reals(stored_targets)
    else:
        formulation = select_formulation(kind, None, {"nu": nu})
    scaling = header["scaling"] and {
        name: decode_array(entry) for name, entry in header["scaling"].items()
    }
    problem: Json = {
        "formulation": formulation.to_record(),
        "kernel": deserialize_kernel(header["kernel"]),
        "targets": targets,
        "scaling": scaling and scaling | {"method": header["scale"]},
        "points": decode_reals(header["points"]),
        "sample_weight": decode_reals(header["sample_weight"]),
        "columns": [],
    }
    solutions = []
    for part in header["parts"]:
        z, intervals = decode_array(part["z"]), decode_array(part["ends"])
        assert z is not None and intervals is not None
        if kind == "novelty" and z.dtype != object:
            # Version 1 added the one-class solver's error in `predict`; now b includes it.
            lower, upper = intervals[0]
            intervals = intervals + (max(lower - upper, 0) + 1e-12 * min(abs(lower), abs(upper)))
        solutions.append(
            {
                "z": z,
                "intervals": intervals.tolist(),
                "solvers": [part["solver"].removesuffix(_STATIONARY)],
                "is_stationary": part["solver"].endswith(_STATIONARY),
                "iterations": part["iterations"],
                "weights": decode_array(part["weights"]),
            }
        )
    return {"problem": problem, "solutions": solutions, "first": header["part_of"] or 0}
