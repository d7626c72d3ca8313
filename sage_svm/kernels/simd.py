"""
Infrastructure for the compiled loops: Numba decorators, array types and a SIMD vector type.

Importing this module loads Numba. No compiled loop holds the GIL, starts a thread or runs for long,
so callers can use Python threads, fork safely and respond to Ctrl-C.

Loops written with :class:`SimdVector` vectorise by construction. LLVM splits each vector over as
many registers as the processor needs. Offsets count entries from the start of a contiguous array,
and are not bounds-checked.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from llvmlite import binding, ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from sage_svm.kernels.compiled_forms import DOUBLE_EXP2, SINGLE_EXP2, get_exp2_coefficients

if TYPE_CHECKING:
    from numba.core.base import BaseContext
    from numba.core.datamodel import DataModelManager
    from numba.core.dispatcher import Dispatcher
    from numba.core.typing import Context, Signature
    from numba.extending import _Intrinsic as Intrinsic


SHARED_SOURCES = (Path(__file__), Path(__file__).with_name("compiled_forms.py"))
"""The only files, apart from its own, from which a compiled loop may take code or constants."""

inline = njit(inline="always", error_model="numpy")


def make_input_type(dtype: types.Type, ndim: int = 1) -> types.Array:
    """Return the Numba type of a read-only contiguous array."""
    return types.Array(dtype, ndim, "C", readonly=True)


def make_output_type(dtype: types.Type, ndim: int = 1) -> types.Array:
    """Return the Numba type of a contiguous array that is updated in place."""
    return types.Array(dtype, ndim, "C")


FLOAT_TYPES = (types.float32, types.float64)
REALS, INDICES = make_input_type(types.float64), make_input_type(types.int64)
OUTPUT_REALS = make_output_type(types.float64)
CSR = (INDICES, make_input_type(types.int32), REALS)


def compute_source_digest(loop_file: Path) -> str:
    """Return a hash of all the source code that is compiled into the loops of ``loop_file``."""
    sources = b"".join(file.read_bytes() for file in (*SHARED_SOURCES, loop_file))
    return hashlib.sha256(sources).hexdigest()[:8]


def compile_loop(*signatures: Signature) -> Callable[[Callable[..., object]], Dispatcher]:
    """Return a decorator that compiles ``signatures`` on import, with a disk cache if writable."""

    def compile_function(function: Callable[..., object]) -> Dispatcher:
        # Numba's cache watches only the function's own file, but is keyed by this name.
        # Appending the digest makes an edit to SHARED_SOURCES invalidate the entry too.
        function.__qualname__ += f"_{compute_source_digest(Path(function.__code__.co_filename))}"
        options = {"nogil": True, "error_model": "numpy"}
        try:
            return njit(list(signatures), cache=True, **options)(function)
        except RuntimeError:  # neither the package directory nor the user's cache is writable
            return njit(list(signatures), **options)(function)

    return compile_function


type _Values = Sequence[ir.Value]
type _Definition = tuple[Signature, Callable[..., ir.Value | None]]
"""The result of typing an intrinsic: its signature and its code generator."""

_CPU_FEATURES = config.CPU_FEATURES
if _CPU_FEATURES is None:
    _CPU_FEATURES = binding.get_host_cpu_features().flatten()
HAS_AVX512 = "+avx512f" in _CPU_FEATURES
VECTOR_BYTES = 256 if HAS_AVX512 else 64  # four such vectors fill half the registers
DOUBLES_PER_VECTOR = VECTOR_BYTES // 8
_INDEX_BITS = 12


class SimdVector(types.Type):
    """The Numba type of a vector of floats that occupies ``VECTOR_BYTES`` bytes."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype, self.count = dtype, 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"SimdVector({dtype}, {self.count})")

    if TYPE_CHECKING:  # in compiled code only, by the calls to _define_operator below

        def __add__(self, other: SimdVector | float) -> SimdVector: ...
        def __sub__(self, other: SimdVector | float) -> SimdVector: ...
        def __mul__(self, other: SimdVector | float) -> SimdVector: ...
        def __truediv__(self, other: SimdVector | float) -> SimdVector: ...


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, value_type: SimdVector) -> None:
        entry = manager.lookup(value_type.dtype).get_value_type()
        super().__init__(manager, value_type, ir.VectorType(entry, value_type.count))


def _emit_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    offset: ir.Value,
    count: int,
) -> ir.Value:
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_value_type(array_type.dtype), count)
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _emit_broadcast(builder: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    undefined = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    first = builder.insert_element(undefined, value, ir.IntType(32)(0))
    zeros = ir.Constant(ir.VectorType(ir.IntType(32), count), None)
    return builder.shuffle_vector(first, undefined, zeros)


def _emit_intrinsic_call(
    builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value
) -> ir.Value:
    vector = arguments[0].type
    bits = 32 if isinstance(vector.element, ir.FloatType) else 64
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    full_name = f"llvm.{name}.v{vector.count}f{bits}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, full_name), arguments
    )


def _define_load(widen: bool) -> Intrinsic:
    @intrinsic
    def load_entries(typing: Context, array: types.Array, offset: types.Integer) -> _Definition:
        vector_type = SimdVector(types.float64 if widen else array.dtype)

        def generate_code(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
        ) -> ir.Value:
            source = _emit_pointer(context, builder, array, args[0], args[1], vector_type.count)
            value = builder.load(source, align=4)
            if vector_type.dtype == array.dtype:
                return value
            return builder.fpext(value, context.get_value_type(vector_type))

        return vector_type(array, types.intp), generate_code

    return load_entries


load_vector = _define_load(widen=False)
load_doubles = _define_load(widen=True)


@intrinsic
def store_vector(
    typing: Context, array: types.Array, offset: types.Integer, value: SimdVector
) -> _Definition:
    """Write ``value`` at ``offset`` into an array of the same element type."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
    ) -> None:
        target = _emit_pointer(context, builder, array, args[0], args[1], value.count)
        builder.store(args[2], target, align=4)

    return types.void(array, types.intp, value), generate_code


@intrinsic
def broadcast_scalar(
    typing: Context, template: types.Array | SimdVector, value: types.Number
) -> _Definition:
    """Repeat ``value`` in every lane, in the precision of the array or vector ``template``."""
    vector_type = SimdVector(template.dtype)

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
    ) -> ir.Value:
        return _emit_broadcast(builder, args[1], vector_type.count)

    return vector_type(template, template.dtype), generate_code


def _define_binary_intrinsic(
    build: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value],
) -> Intrinsic:
    @intrinsic
    def apply_operation(
        typing: Context, a: SimdVector, b: SimdVector | types.Number
    ) -> _Definition:
        def generate_code(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
        ) -> ir.Value:
            other = (
                args[1] if isinstance(b, SimdVector) else _emit_broadcast(builder, args[1], a.count)
            )
            return build(builder, args[0], other)

        return a(a, b if isinstance(b, SimdVector) else a.dtype), generate_code

    return apply_operation


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


maximum = _define_binary_intrinsic(_emit_maximum)


def _define_operator(python_operator: Callable[..., object], instruction: str) -> None:
    apply_operation = _define_binary_intrinsic(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
    )

    @overload(python_operator)
    # Numba compares this signature with the lambda's, annotations and all.
    def select_implementation(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        return (lambda a, b: apply_operation(a, b)) if isinstance(a, SimdVector) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def compute_abs(typing: Context, a: SimdVector) -> _Definition:
    """Return the absolute value of each lane."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
    ) -> ir.Value:
        return _emit_intrinsic_call(builder, "fabs", args[0].type, args[0])

    return a(a), generate_code


@intrinsic
def compute_exp2(typing: Context, a: SimdVector) -> _Definition:
    r"""
    Return `2^x` in each lane. :mod:`sage_svm.verification.ball_gram` bounds its error.

    ALGORITHM:

    Clamp `x` to `[-80, 80]` in single precision, or `[-900, 900]` in double, so that the
    result is a normal float. Write `x = n + r` with `n` an integer and `|r| \le 1/2`.
    Evaluate the Taylor polynomial of `2^r = \sum_k (r \log 2)^k / k!`, of degree 7 or 13,
    by Horner's rule. Multiply by `2^n` by adding `n` to the exponent's bits.
    """
    bits = a.dtype.bitwidth
    mantissa, (degree, max_argument) = (23, SINGLE_EXP2) if bits == 32 else (52, DOUBLE_EXP2)

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
    ) -> ir.Value:
        floats, integers = args[0].type, ir.VectorType(ir.IntType(bits), a.count)

        def make_constant(value: float) -> ir.Constant:
            return ir.Constant(floats, [float(value)] * a.count)

        x = _emit_minimum(
            builder,
            _emit_maximum(builder, args[0], make_constant(-max_argument)),
            make_constant(max_argument),
        )
        # The ulp of this constant is 1, so adding it rounds x to n, held in the low bits.
        rounder = make_constant(1.5 * 2**mantissa)
        shifted = builder.fadd(x, rounder)
        remainder = builder.fsub(x, builder.fsub(shifted, rounder))
        taylor = [make_constant(coefficient) for coefficient in get_exp2_coefficients(degree)]
        value = taylor.pop()
        while taylor:
            value = _emit_intrinsic_call(builder, "fmuladd", floats, value, remainder, taylor.pop())
        shift = ir.Constant(integers, [mantissa] * a.count)
        exponent = builder.shl(builder.bitcast(shifted, integers), shift)
        return builder.bitcast(builder.add(builder.bitcast(value, integers), exponent), floats)

    return a(a), generate_code


@intrinsic
def embed_indices(typing: Context, a: SimdVector, offset: types.Integer) -> _Definition:
    """Overwrite each double's low bits with ``offset + lane``, so a maximum carries its index."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
    ) -> ir.Value:
        integers = ir.VectorType(ir.IntType(64), a.count)
        lane_numbers = ir.Constant(integers, list(range(a.count)))
        indices = builder.add(_emit_broadcast(builder, args[1], a.count), lane_numbers)
        mask = ir.Constant(integers, [-(1 << _INDEX_BITS)] * a.count)
        high_bits = builder.and_(builder.bitcast(args[0], integers), mask)
        return builder.bitcast(builder.or_(high_bits, indices), args[0].type)

    return a(a, types.int64), generate_code


@intrinsic
def reduce_argmax(typing: Context, a: SimdVector) -> _Definition:
    """Return the index that :func:`embed_indices` stored in the largest lane."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
    ) -> ir.Value:
        value, count = args[0], a.count
        while count > 1:
            count //= 2
            halves = (
                ir.Constant(ir.VectorType(ir.IntType(32), count), list(range(start, start + count)))
                for start in (0, count)
            )
            value = _emit_maximum(
                builder, *(builder.shuffle_vector(value, value, h) for h in halves)
            )
        bits = builder.bitcast(builder.extract_element(value, ir.IntType(32)(0)), ir.IntType(64))
        return builder.and_(bits, ir.IntType(64)((1 << _INDEX_BITS) - 1))

    return types.int64(a), generate_code
