"""
Composite kernels: sums, positive multiples, products, powers and normalisations of kernels.

Sums, positive multiples, products and powers of positive semidefinite kernels are positive
semidefinite, the last two by Schur's product theorem. So is `g(x) K(x, y) g(y)` for any `g`.

Each class defines once how its value is computed from the values of its parts. A :class:`Valuation`
supplies the values of the non-composite kernels at the leaves, in any arithmetic.

REFERENCES:

- J. Shawe-Taylor and N. Cristianini, *Kernel Methods for Pattern Analysis*, Cambridge University
  Press, 2004, section 3.4.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from gmpy2 import mpq

from sage_svm import limits
from sage_svm.io.scalars import (
    find_irrationals,
    format_short_number,
    to_exact,
    validate_integer,
    validate_number,
)
from sage_svm.kernels.base import Convert, Kernel, Library, Operand
from sage_svm.utils.typing import Array, Matrix, Number, Scalar


def _slice_columns[T](X: T, span: slice) -> T:
    return X[:, span]  # type: ignore[index]


@dataclass(frozen=True)
class Valuation[T]:
    """
    The operations that evaluate kernels in one arithmetic, on tables of type ``T``.

    For a non-composite kernel, ``pairwise`` returns the matrix of values between two tables, and
    ``self_values`` the vector of `K(x, x)`. ``to_column`` reshapes such a vector for broadcasting.
    """

    pairwise: Callable[[Kernel, T, T], Operand]
    self_values: Callable[[Kernel, T], Operand]
    number: Convert
    library: Library
    slice_columns: Callable[[T, slice], T] = _slice_columns
    to_column: Callable[..., Operand] = lambda values: values[:, None]

    def compute_values(self, kernel: Kernel, A: T, B: T) -> Operand:
        """Return the values of ``kernel``, which may be composite, between ``A`` and ``B``."""
        if isinstance(kernel, Composite):
            return kernel.combine_parts(A, B, self)
        return self.pairwise(kernel, A, B)

    def compute_diagonal(self, kernel: Kernel, A: T) -> Operand:
        """Return `K(x, x)` for each row of ``A``; ``kernel`` may be composite."""
        elementwise = replace(
            self, pairwise=lambda part, X, _: self.self_values(part, X), to_column=lambda v: v
        )
        return elementwise.compute_values(kernel, A, A)


def create_pointwise_valuation[T](
    value: Callable[[Kernel, T, T], Operand], number: Convert, library: Library
) -> Valuation[T]:
    """Return a valuation whose tables are single rows or single objects."""
    return Valuation(
        value,
        lambda part, x: value(part, x, x),
        number,
        library,
        lambda x, span: x[span],
        lambda v: v,
    )


_FLOAT_VALUATION: Valuation[Matrix] = Valuation(
    lambda part, A, B: part.block(A, B), lambda part, A: part.diagonal(A), float, np
)


def compute_rounded_scale(X: Matrix, weights: Array) -> mpq:
    """Return the Gaussian kernel's ``'scale'``, rounded to six digits for a short fraction."""
    gamma = Kernel().with_gamma("scale").fitted(X, weights).gamma
    return mpq(f"{gamma:.6g}")


def apply_scale(kernel: Kernel, scale: mpq) -> Kernel:
    """Return ``kernel`` with ``gamma='scale'`` resolved from :func:`compute_rounded_scale`."""
    return kernel.with_gamma(kernel.gamma_for(1 / scale)) if kernel.needs_data() else kernel


class Composite(Kernel):
    """
    A kernel computed from other kernels. Its instance attributes are its constructor arguments.

    If parts have ``gamma='scale'``, its own gamma is their shared :func:`compute_rounded_scale`.
    """

    has_exact_scale, is_selectable = False, False
    precedence: ClassVar[int] = 3
    """The operator precedence in ``repr``: sums 0, products 1, powers 2."""

    def __init__(self, **parts: Kernel) -> None:
        for part in parts.values():
            if not part.has_coordinates:
                raise ValueError("a precomputed kernel cannot be combined; combine the matrices")
        vars(self).update(parts)
        if any(part.needs_data() for part in self.parts):
            self.gamma = "scale"
        limits.KERNEL_DEPTH.check(self.depth)
        limits.KERNEL_DEGREE.check(self.degree)

    def combine_parts[T](self, A: T, B: T, valuation: Valuation[T]) -> Operand:
        """Return the values between ``A`` and ``B``, from the values of the parts."""
        raise NotImplementedError

    @property
    def parts(self) -> list[Kernel]:
        """Return the direct operands."""
        return [value for value in vars(self).values() if isinstance(value, Kernel)]

    @property
    def depth(self) -> int:
        """Return the height of the expression tree."""
        return 1 + max(part.depth if isinstance(part, Composite) else 0 for part in self.parts)

    def pieces(self) -> Iterator[Kernel]:
        yield self
        for part in self.parts:
            yield from part.pieces()

    def mapped(self, transform: Callable[[Kernel], Kernel]) -> Kernel:
        parts = {k: v for k, v in vars(self).items() if isinstance(v, Kernel)}
        return self.with_parameters(**{k: v.mapped(transform) for k, v in parts.items()})

    # Evaluation

    def formula(
        self,
        x: Sequence[Operand] | Array,
        y: Sequence[Operand] | Array,
        number: Convert,
        library: Library,
    ) -> Operand:
        def evaluate_part(part: Kernel, a: Sequence[Operand], b: Sequence[Operand]) -> Operand:
            return part.formula(a, b, number, library)

        return self.combine_parts(x, y, create_pointwise_valuation(evaluate_part, number, library))  # type: ignore[misc]

    def block(self, A: Matrix, B: Matrix) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.combine_parts(A, B, _FLOAT_VALUATION))

    def diagonal(self, X: Matrix) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(_FLOAT_VALUATION.compute_diagonal(self, X))

    # Mathematical properties and input checks

    @property
    def has_formula(self) -> bool:  # type: ignore[override]
        return all(part.has_formula for part in self.parts)

    @property
    def takes_objects(self) -> bool:  # type: ignore[override]
        return any(part.takes_objects for part in self.parts)

    @property
    def is_rational(self) -> bool:  # type: ignore[override]
        return all(part.is_rational for part in self.parts) and self._is_rational_operation()

    def _is_rational_operation(self) -> bool:
        return True

    @property
    def degree(self) -> int:  # type: ignore[override]
        return max(part.degree for part in self.parts)

    def is_semidefinite(self) -> bool:
        return all(part.is_semidefinite() for part in self.parts)

    @property
    def is_strictly_definite(self) -> bool:  # type: ignore[override]
        return all(part.is_strictly_definite for part in self.parts)

    def check_width(self, feature_count: int) -> None:
        for part in self.parts:
            part.check_width(feature_count)

    def check_rows(self, X: Matrix) -> None:
        for part in self.parts:
            part.check_rows(X)

    # Parameters

    def parameters(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "gamma"}

    def fitted(self, X: Matrix, weights: Array) -> Self:
        return self.with_gamma(compute_rounded_scale(X, weights)) if self.needs_data() else self

    def with_gamma(self, gamma: Scalar | str) -> Self:
        if not self.needs_data() or isinstance(gamma, str):
            return self
        kernel = copy.copy(self)
        for name, part in self.parameters().items():
            if isinstance(part, Kernel):
                setattr(kernel, name, apply_scale(part, to_exact(gamma)))
        kernel.gamma = to_exact(gamma)
        return kernel

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.parameters() == self.parameters()

    __hash__ = Kernel.__hash__


def _format_operand(kernel: Kernel, precedence: int) -> str:
    needs_parentheses = isinstance(kernel, Composite) and kernel.precedence < precedence
    return f"({kernel!r})" if needs_parentheses else repr(kernel)


class SumKernel(Composite, name="sum"):
    """``left + right``."""

    left: Kernel
    right: Kernel
    precedence = 0

    def __init__(self, left: Kernel, right: Kernel) -> None:
        super().__init__(left=left, right=right)

    def combine_parts[T](self, A: T, B: T, valuation: Valuation[T]) -> Operand:
        evaluate = valuation.compute_values
        return evaluate(self.left, A, B) + evaluate(self.right, A, B)

    def terms(self) -> list[tuple[Scalar, Kernel]]:
        return self.left.terms() + self.right.terms()

    @property
    def is_strictly_definite(self) -> bool:  # type: ignore[override]
        return self.is_semidefinite() and any(part.is_strictly_definite for part in self.parts)

    def dimension(self, feature_count: int) -> float:
        return self.left.dimension(feature_count) + self.right.dimension(feature_count)

    def __repr__(self) -> str:
        return f"{self.left!r} + {self.right!r}"


class ProductKernel(Composite, name="product"):
    """``left * right``."""

    left: Kernel
    right: Kernel
    precedence = 1

    def __init__(self, left: Kernel, right: Kernel) -> None:
        super().__init__(left=left, right=right)

    def combine_parts[T](self, A: T, B: T, valuation: Valuation[T]) -> Operand:
        evaluate = valuation.compute_values
        return evaluate(self.left, A, B) * evaluate(self.right, A, B)

    @property
    def degree(self) -> int:  # type: ignore[override]
        return self.left.degree + self.right.degree

    def dimension(self, feature_count: int) -> float:
        return self.left.dimension(feature_count) * self.right.dimension(feature_count)

    def __repr__(self) -> str:
        return f"{_format_operand(self.left, 1)} * {_format_operand(self.right, 1)}"


class AffineKernel(Composite, name="affine"):
    """``factor * kernel + constant``."""

    kernel: Kernel

    def __init__(self, kernel: Kernel, factor: Number = 1, constant: Number = 0) -> None:
        self.factor = validate_number("a kernel's multiple", factor, 0)
        self.constant = validate_number("a constant added to a kernel", constant, 0, closed=True)
        super().__init__(kernel=kernel)

    def combine_parts[T](self, A: T, B: T, valuation: Valuation[T]) -> Operand:
        values = valuation.compute_values(self.kernel, A, B) * valuation.number(self.factor)
        return values + valuation.number(self.constant) if self.constant else values

    def terms(self) -> list[tuple[Scalar, Kernel]]:
        if self.constant or not self._is_rational_operation():
            return super().terms()
        return [(self.factor * factor, part) for factor, part in self.kernel.terms()]

    def _is_rational_operation(self) -> bool:
        return not find_irrationals(self.factor, self.constant)

    def dimension(self, feature_count: int) -> float:
        return self.kernel.dimension(feature_count) + bool(self.constant)

    @property
    def precedence(self) -> int:  # type: ignore[override]
        return 0 if self.constant else 1

    def __repr__(self) -> str:
        shows_factor = self.factor != 1 or not self.constant
        text = f"{format_short_number(self.factor)} * " if shows_factor else ""
        text += _format_operand(self.kernel, 1 if text else 0)
        return f"{text} + {format_short_number(self.constant)}" if self.constant else text


class PowerKernel(Composite, name="power"):
    """``kernel ** exponent``."""

    kernel: Kernel
    precedence = 2

    def __init__(self, kernel: Kernel, exponent: Number) -> None:
        self.exponent = validate_integer("a kernel's exponent", exponent, 1)
        super().__init__(kernel=kernel)

    def combine_parts[T](self, A: T, B: T, valuation: Valuation[T]) -> Operand:
        return valuation.compute_values(self.kernel, A, B) ** self.exponent

    @property
    def degree(self) -> int:  # type: ignore[override]
        return self.kernel.degree * self.exponent

    def dimension(self, feature_count: int) -> float:
        base_dimension = self.kernel.dimension(feature_count)
        if base_dimension > 1e15:
            return math.inf
        return math.comb(int(base_dimension) + self.exponent - 1, self.exponent)

    def __repr__(self) -> str:
        return f"{_format_operand(self.kernel, 3)}^{self.exponent}"


class NormalisedKernel(Composite, name="normalised"):
    r"""The cosine `K(x, y) / \sqrt{K(x, x) K(y, y)}`."""

    kernel: Kernel

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel=kernel)

    def combine_parts[T](self, A: T, B: T, valuation: Valuation[T]) -> Operand:
        a, b = (valuation.library.sqrt(valuation.compute_diagonal(self.kernel, X)) for X in (A, B))
        return valuation.compute_values(self.kernel, A, B) / (valuation.to_column(a) * b)

    def _is_rational_operation(self) -> bool:
        return False

    def check_rows(self, X: Matrix) -> None:
        super().check_rows(X)
        require_positive_diagonal(apply_scale(self.kernel, mpq(1)).diagonal(X))

    def __repr__(self) -> str:
        return f"{_format_operand(self.kernel, 3)}.normalised()"


def require_positive_diagonal(diagonal: Array) -> None:
    r"""Raise ``ValueError`` if a row has `K(x, x) \le 0`, so that it cannot be normalised."""
    if not (diagonal > 0).all():
        row = np.argmin(diagonal > 0)
        raise ValueError(
            f"K(x, x) is {format_short_number(diagonal[row])} at row {row}, so the kernel "
            "cannot be normalised there; add a constant first, as in (K + 1).normalised()"
        )


class OnColumns(Composite, name="columns"):
    """``kernel`` restricted to the columns ``start:stop``."""

    kernel: Kernel
    is_strictly_definite = False  # distinct rows can be equal in these columns

    def __init__(self, kernel: Kernel, start: Number, stop: Number) -> None:
        self.start = validate_integer("start", start, 0)
        self.stop = validate_integer("stop", stop, self.start + 1)
        super().__init__(kernel=kernel)

    def combine_parts[T](self, A: T, B: T, valuation: Valuation[T]) -> Operand:
        span = slice(self.start, self.stop)
        return valuation.compute_values(
            self.kernel, valuation.slice_columns(A, span), valuation.slice_columns(B, span)
        )

    def dimension(self, feature_count: int) -> float:
        return self.kernel.dimension(self.stop - self.start)

    def check_width(self, feature_count: int) -> None:
        if feature_count < self.stop:
            raise ValueError(f"the kernel needs {self.stop} columns; X has {feature_count}")
        super().check_width(self.stop - self.start)

    def check_rows(self, X: Matrix) -> None:
        super().check_rows(X[:, self.start : self.stop])

    def __repr__(self) -> str:
        return f"({self.kernel!r} on columns {self.start} to {self.stop - 1})"
