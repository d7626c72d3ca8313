"""
Serialization of the encoder that turns a problem's objects into rows.

A model file contains no code. It omits the user's functions, and any objects that are not plain
data; the caller of ``load_model`` supplies those again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sage_svm.formulations.object_encoders import (
    ExplicitFeatureEncoder,
    FeatureBlock,
    KernelMatrixEncoder,
    ObjectEncoder,
)
from sage_svm.io.features import FeatureVocabulary, validate_objects
from sage_svm.kernels import Kernel
from sage_svm.kernels.objects import ExplicitKernel, list_object_kernels
from sage_svm.utils.typing import Json
from sage_svm.verification.exact_encoding import (
    decode_object,
    deserialize_kernel,
    encode_object,
    serialize_kernel,
)

_FINGERPRINT_STEPS = 15  # the fingerprint samples 16 evenly spaced objects


class NotSuppliedError(ValueError):
    """Loading needs a function or objects that the file cannot contain."""


@dataclass(frozen=True)
class SuppliedObjects:
    """The arguments of ``load_model``: a ``kernel`` or its one function, and the ``objects``."""

    kernel: Kernel | Callable[..., object] | None = None
    objects: object = None


def _list_explicit_kernels(kernel: Kernel) -> list[ExplicitKernel]:
    parts = list_object_kernels(kernel)
    return [part.strip_vector_kernel() for part in parts if isinstance(part, ExplicitKernel)]


def serialize_encoder(encoder: ObjectEncoder) -> Json:
    """Return the encoder's record, which may hold arbitrary objects as a pickle can."""
    common = {"kernel": encoder.kernel, "objects": encoder.objects}
    if isinstance(encoder, KernelMatrixEncoder):
        return common | {"places": encoder.indices, "size": encoder.size}
    assert isinstance(encoder, ExplicitFeatureEncoder)
    parts = _list_explicit_kernels(encoder.kernel)
    blocks = [
        {
            "part": parts.index(block.features),
            "keys": block.vocabulary.list_keys(),
            "width": block.width,
            "spare": block.unseen_width,
            "is_manhattan": block.is_manhattan,
        }
        for block in encoder.blocks
    ]
    return common | {"blocks": blocks}


def deserialize_encoder(record: Json) -> ObjectEncoder:
    """Invert :func:`serialize_encoder`."""
    if "blocks" not in record:
        return _build_matrix_encoder(record)
    parts = _list_explicit_kernels(record["kernel"])
    blocks = [
        FeatureBlock(
            parts[b["part"]],
            FeatureVocabulary(b["keys"]),
            b["width"],
            b["spare"],
            b["is_manhattan"],
        )
        for b in record["blocks"]
    ]
    return ExplicitFeatureEncoder(record["kernel"], record["objects"], blocks)


def _build_matrix_encoder(record: Json) -> KernelMatrixEncoder:
    return KernelMatrixEncoder(
        record["kernel"], record["objects"], record["places"], record["size"]
    )


def _compute_fingerprint(encoder: KernelMatrixEncoder) -> list[float]:
    """Return a sample of Gram matrix rows, which identifies the function and the objects."""
    last = len(encoder.objects) - 1
    if last < 0:
        return []
    indices = sorted({k * last // _FINGERPRINT_STEPS for k in range(_FINGERPRINT_STEPS + 1)})
    sample = [encoder.objects[k] for k in indices]
    return encoder.encode_objects(sample).values[:, encoder.indices].ravel().tolist()


def encode_encoder_record(record: Json) -> Json:
    """Encode a record from :func:`serialize_encoder` as JSON."""
    kernel = record["kernel"]
    encoded = record | {"kernel": serialize_kernel(kernel), "name": repr(kernel), "objects": None}
    if "blocks" in record:
        try:
            return encoded | {
                "blocks": [b | {"keys": encode_object(b["keys"])} for b in record["blocks"]]
            }
        except TypeError as error:
            raise ValueError(
                f"a file can hold only numbers, text and tuples as features' keys or labels, not a "
                f"{error}; use their str()"
            ) from None
    encoder = _build_matrix_encoder(record)
    encoded |= {"places": encoder.indices.tolist(), "fingerprint": _compute_fingerprint(encoder)}
    with contextlib.suppress(TypeError, NotSuppliedError):
        objects = [*map(encode_object, encoder.objects)]
        # A NumPy number comes back as Python's, for which the function may differ.
        _check_fingerprint(replace(encoder, objects=[*map(decode_object, objects)]), encoded)
        return encoded | {"objects": {"list": objects}}
    return encoded


def _check_fingerprint(encoder: KernelMatrixEncoder, encoded: Json) -> None:
    message = (
        "this function, on these objects, does not give the model's values; give the function "
        "and the training objects as load_model(path, kernel=..., objects=X)"
    )
    try:
        values = _compute_fingerprint(encoder)
    except Exception as error:  # the user's function raised it
        raise NotSuppliedError(message) from error
    if not np.allclose(values, encoded["fingerprint"], 1e-9, 0):
        raise NotSuppliedError(message)


def decode_encoder_record(encoded: Json, supplied: SuppliedObjects) -> Json:
    """Invert :func:`encode_encoder_record`."""
    record = encoded | {"kernel": _restore_kernel(encoded, supplied.kernel)}
    if "blocks" in encoded:
        return record | {
            "blocks": [b | {"keys": decode_object(b["keys"])} for b in encoded["blocks"]]
        }
    indices = np.array(encoded["places"], int)
    record |= {"places": indices, "objects": _restore_objects(encoded, supplied.objects)}
    _check_fingerprint(_build_matrix_encoder(record), encoded)
    return record


def _restore_kernel(encoded: Json, supplied: Kernel | Callable[..., object] | None) -> Kernel:
    reason = f"the model's kernel is {encoded['name']}, and a model file stores no code"
    if isinstance(supplied, Kernel):
        if serialize_kernel(supplied) != encoded["kernel"]:
            raise NotSuppliedError(f"the model's kernel is {encoded['name']}, not {supplied!r}")
        return supplied
    functions = iter([supplied] if callable(supplied) else [])

    def get_next_function() -> Callable[..., object]:
        for function in functions:
            return function
        raise NotSuppliedError(f"{reason}: give it again, as load_model(path, kernel=...)")

    return deserialize_kernel(encoded["kernel"], get_next_function)


def _restore_objects(encoded: Json, supplied: object) -> Sequence[object]:
    if supplied is None and encoded["objects"] is not None:
        return [*map(decode_object, encoded["objects"]["list"])]
    objects = [] if supplied is None else validate_objects(supplied)
    if len(objects) != encoded["size"]:
        raise NotSuppliedError(
            f"the model needs its {encoded['size']:,} training objects, which a file cannot hold: "
            "give them in their order, as load_model(path, kernel=..., objects=X)"
        )
    return [objects[index] for index in encoded["places"]]
