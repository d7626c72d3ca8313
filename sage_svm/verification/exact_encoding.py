"""
The JSON encoding of numbers and kernels in model files and certificates. Decoding runs no code.

A number of a problem or a solution keeps only its exact value. A class label, or a number in a
user's object, keeps its type too.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import sage.all as sage
from gmpy2 import mpq

from sage_svm import limits
from sage_svm.io.scalars import (
    is_ball,
    is_infinite,
    parse_fraction,
    to_exact,
    to_float,
    to_object_array,
)
from sage_svm.kernels import Kernel, find_kernel_classes
from sage_svm.kernels.base import Operand
from sage_svm.kernels.custom import SymbolicKernel
from sage_svm.kernels.objects import ObjectKernel
from sage_svm.kernels.symbolic_ring import SYMBOLIC_LIBRARY, to_symbolic, to_tree
from sage_svm.utils.typing import Array, Json, Label, Scalar
from sage_svm.verification.arithmetic import to_algebraic, widen_ball

_FUNCTION_PLACEHOLDER = "a function"


# Exact values


def encode_exact_number(value: Scalar | None) -> Json | str | None:
    """Encode a rational as a string, and an algebraic number, a ball or a constant as a dict."""
    if value is None or is_infinite(value) or (isinstance(value, float) and math.isnan(value)):
        return None if value is None else str(value)
    if is_ball(value):
        ball = widen_ball(value)
        midpoint, radius = (str(part.exact_rational()) for part in (ball.mid(), ball.rad()))
        return {"middle": midpoint, "radius": radius, "bits": int(ball.parent().precision())}
    value = to_exact(value)
    if isinstance(value, mpq):
        return str(value)
    try:
        root = to_algebraic(value)
    except ValueError:
        return {"formula": to_tree(sage.SR(value), lambda part: None)}
    polynomial = root.minpoly()
    if polynomial.degree() == 1:
        return str(-polynomial[0])
    root_index = polynomial.roots(sage.AA, multiplicities=False).index(root)
    return {"polynomial": [str(c) for c in polynomial], "root": root_index}


def decode_exact_number(data: Json | str | None) -> Scalar | None:
    """Invert :func:`encode_exact_number`."""
    if data is None:
        return None
    if isinstance(data, str):
        return float(data) if data in ("inf", "-inf", "nan") else parse_fraction(data)
    if "middle" in data:
        midpoint = sage.QQ(parse_fraction(data["middle"]))
        radius = sage.RR(sage.QQ(parse_fraction(data["radius"])))
        limits.PRECISION.check(data["bits"] // 16)  # the working precision may be 16x the limit
        # Arb rounds even a representable radius up, so try a slightly smaller one first.
        balls = (sage.RealBallField(data["bits"])(midpoint, radius * k) for k in (1 - 2.0**-40, 1))
        return next(ball for ball in balls if ball.rad() >= radius)
    if "formula" in data:
        constant = SymbolicKernel.from_parameters({"tree": data["formula"], "features": 0})
        return constant.formula([], [], to_symbolic, SYMBOLIC_LIBRARY)
    limits.KERNEL_DEGREE.check(len(data["polynomial"]) - 1)
    polynomial = sage.QQ["x"]([sage.QQ(parse_fraction(c)) for c in data["polynomial"]])
    return polynomial.roots(sage.AA, multiplicities=False)[data["root"]]


def encode_exact_array(values: Operand | None, infinity_as_null: bool = False) -> object:
    """Encode a number, or an array of numbers as nested lists."""
    if isinstance(values, np.ndarray):
        return [encode_exact_array(entry, infinity_as_null) for entry in values]
    return None if infinity_as_null and is_infinite(values) else encode_exact_number(values)


def decode_exact_array(entries: list[Json | str], shape: list[int]) -> Array:
    """Decode a flat list of ``entries`` as an array of the given ``shape``."""
    return to_object_array(map(decode_exact_number, entries)).reshape(shape)


# Typed values


def _parse_ratio(text: str) -> Fraction:
    return Fraction(*map(int, text.split("/")))


def _parse_double(text: str) -> float:
    return float(_parse_ratio(text) if "/" in text else text)


_SCALAR_PARSERS: dict[str, Callable[[str], Label]] = {
    "str": str,
    "bool": lambda text: text == "True",
    "int": int,
    "float": float,
    "Fraction": _parse_ratio,
    "Integer": lambda text: sage.ZZ(int(text)),
    "Rational": lambda text: sage.QQ(_parse_ratio(text)),
    "RealNumber": lambda text: sage.RR(_parse_double(text)),
    "RealDoubleElement": lambda text: sage.RDF(_parse_double(text)),
}


def encode_label(label: Label) -> list[str]:
    """Return the type name and the text of a class label."""
    label = label.item() if isinstance(label, (np.number, np.str_, np.bool_)) else label
    name = {"mpz": "int", "mpq": "Fraction"}.get(type(label).__name__, type(label).__name__)
    if name in _SCALAR_PARSERS and not name.startswith("Real"):
        return [name, str(label)]
    is_float = isinstance(label, numbers.Real) and not hasattr(label, "minpoly")
    if is_float and to_exact(label) == to_exact(to_float(label)):
        return ["RealNumber", repr(to_float(label))]
    raise ValueError(
        f"only text, rationals and doubles can be saved as labels, not {label!r}; "
        "a name that ends in .sobj keeps any labels"
    )


def decode_labels(entries: list[list[str]]) -> list[Label]:
    """Invert :func:`encode_label` on each of ``entries``."""
    return [_SCALAR_PARSERS[type_name](text) for type_name, text in entries]


def encode_object(value: object) -> object:
    """Encode numbers, text, tuples and lists with their types; raise ``TypeError`` for others."""
    if isinstance(value, (np.integer, np.str_, np.bool_, np.floating)):
        value = value.item()
    value_type, is_finite_float = type(value), isinstance(value, float) and math.isfinite(value)
    if value is None or value_type in (int, str, bool) or is_finite_float:
        return value
    if isinstance(value, (tuple, list)) and value_type in (tuple, list):
        entries = [*map(encode_object, value)]
        return entries if value_type is tuple else {"list": entries}
    for name, field in (("RealNumber", sage.RR), ("RealDoubleElement", sage.RDF)):
        if sage.parent(value) is field and math.isfinite(float(str(value))):
            return {"number": str(sage.RR(value).exact_rational()), "type": name}
    if value_type.__name__ in ("Fraction", "Integer", "Rational"):
        return {"number": str(value), "type": value_type.__name__}
    raise TypeError(value_type.__name__)


def decode_object(value: object) -> object:
    """Invert :func:`encode_object`."""
    if isinstance(value, list):
        return tuple(map(decode_object, value))
    if not isinstance(value, dict):
        return value
    if "list" in value:
        return [*map(decode_object, value["list"])]
    return _SCALAR_PARSERS[value["type"]](value["number"])


# Kernels


def serialize_kernel(kernel: Kernel) -> Json:
    """Encode the name and parameters of ``kernel``. Strings and expression trees are unchanged."""
    if kernel.name is None:
        raise ValueError(
            f"a kernel that is Python code, as {type(kernel).__name__} is, cannot be written to "
            "a file that runs none; use a SymbolicKernel"
        )
    callable_names = kernel.list_code_parameters() if isinstance(kernel, ObjectKernel) else ()
    return {"kind": kernel.name} | {
        name: _FUNCTION_PLACEHOLDER if name in callable_names else _encode_parameter(value)
        for name, value in kernel.parameters().items()
    }


def _encode_parameter(value: object) -> object:
    if isinstance(value, Kernel):
        return serialize_kernel(value)
    return value if isinstance(value, (str, list)) else encode_exact_number(value)


def _reject_function() -> Callable[..., object]:
    raise ValueError("its kernel needs a Python function, and none was supplied")


def deserialize_kernel(
    description: Json, get_next_function: Callable[[], Callable[..., object]] = _reject_function
) -> Kernel:
    """Invert :func:`serialize_kernel`. ``get_next_function`` supplies the user's callables."""

    def decode_parameter(value: object) -> object:
        if isinstance(value, dict) and "kind" in value:
            return deserialize_kernel(value, get_next_function)
        if value == _FUNCTION_PLACEHOLDER:
            return get_next_function()
        if value == "scale" or isinstance(value, (list, int)):
            return value
        return decode_exact_number(value)  # type: ignore[arg-type]

    parameters = {k: decode_parameter(value) for k, value in description.items() if k != "kind"}
    return find_kernel_classes()[description["kind"]].from_parameters(parameters)
