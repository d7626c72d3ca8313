"""The ``Kernel`` base class, and the registry that discovers its subclasses."""

from __future__ import annotations

import bisect
import copy
import functools
import importlib
import inspect
import math
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from sage_svm.errors import ConvergenceError
from sage_svm.io import containers
from sage_svm.io.containers import compute_squared_norms, is_sparse, to_dense
from sage_svm.io.scalars import format_short_number, to_float, validate_choice, validate_number
from sage_svm.kernels.compiled_forms import DOT, SQUARED, CompiledForm
from sage_svm.utils.typing import Array, Matrix, Number, Scalar

if TYPE_CHECKING:
    from sage.modules.free_module_element import FreeModuleElement


FUNCTIONS = ("abs", "exp", "log", "sin", "cos", "sinh", "cosh", "tanh", "arctan")

type Operand = Scalar | Array

type Convert = Callable[[Scalar], Scalar]
"""Converts an exact number to the arithmetic of a computation."""

type Library = ModuleType | SimpleNamespace
"""An arithmetic's ``sqrt``, ``power`` and ``FUNCTIONS``, such as NumPy has for floats."""

type Tree = list[Any]
"""A formula as nested lists, in the format that :mod:`sage_svm.kernels.custom` defines."""

_PACKAGE_NAME = "sage_svm.kernels"
_UNSEARCHED_MODULE_PREFIXES = ("compiled_", "simd", "symbolic_ring")  # these load Numba or Sage
_REGISTERED_CLASSES: list[type[Kernel]] = []

_VALUE_DEFINITIONS = ("metric", "profile", "formula", "block")
_DECLARED_PROPERTIES = (
    "compiled_form",
    "is_linear",
    "is_rational",
    "is_semidefinite",
    "is_strictly_definite",
    "dimension",
    "feature_map",
)


class Kernel:
    """
    A symmetric function of two rows.

    A subclass defines its values in one of three ways: as the ``profile`` of a ``metric``, as a
    ``formula`` in the coordinates, or in floating point only as a ``block``. The other members are
    optional and declare mathematical properties, such as semidefiniteness. A subclass that
    redefines the values inherits none of those properties.

    Kernels can be called on rows of numbers or of symbols.

    EXAMPLES::

        sage: from sage_svm import *
        sage: a, b = var('a b')
        sage: PolynomialKernel(2)((a, b), (1, 1/2))
        1/4*(2*a + b + 2)^2
        sage: GaussianKernel(1)((0, 0), (1, 1))
        e^(-2)

        sage: class CauchyKernel(GaussianKernel):
        ....:     def profile(self, t, number, library):
        ....:         return 1 / (t * number(self.gamma) + 1)
        sage: K = CauchyKernel(1)
        sage: K((0, 0), (1, 1)), K.compiled_form(), K.is_semidefinite()
        (1/3, None, False)

    Sums, positive multiples, products and powers of kernels are kernels::

        sage: K = (GaussianKernel(1) + 2 * LinearKernel())^2; K
        (GaussianKernel(gamma=1) + 2 * LinearKernel())^2
        sage: K([1], [a]), K.is_semidefinite()
        ((2*a + e^(-(a - 1)^2))^2, True)
    """

    name: ClassVar[str | None] = None
    """The name in the registry. Only a kernel with a name can be saved to a file."""

    aliases: ClassVar[tuple[str, ...]] = ()
    metric: ClassVar[int | None] = None

    is_selectable: ClassVar[bool] = True
    """Whether estimators and the command line accept the ``name``; otherwise only files use it."""

    has_coordinates: ClassVar[bool] = True
    """Whether a row holds coordinates, rather than kernel values with the training rows."""

    has_formula: ClassVar[bool] = True
    """Whether ``formula`` is available, in every arithmetic."""

    takes_objects: ClassVar[bool] = False
    """Whether the arguments are arbitrary objects, rather than rows of numbers."""

    has_exact_scale: ClassVar[bool] = True
    """Whether an exact solve computes ``gamma='scale'`` exactly, rather than in floating point."""

    is_linear: ClassVar[bool] = False
    """Whether the feature map is the identity, so that a decision function is a vector w."""

    is_rational: bool = False
    """Whether the values on rational rows are rational and can be computed exactly."""

    is_strictly_definite: ClassVar[bool] = False
    """Whether the Gram matrix of distinct rows is known to be positive definite."""

    is_rounded: ClassVar[bool] = False
    """Whether the values may have been rounded to single precision."""

    gamma: Scalar | str = 1

    degree: int = 1
    """The factor by which a value amplifies the relative rounding error of the metric."""

    __array_ufunc__ = None  # makes NumPy scalars defer to __radd__ and __rmul__

    def __init_subclass__(cls, name: str | None = None, aliases: tuple[str, ...] = ()) -> None:
        def find_defining_class(attribute: str) -> type:
            return next(base for base in cls.__mro__ if attribute in vars(base))

        def is_overridden_since(base: type, members: Sequence[str]) -> bool:
            return any(
                getattr(base, member, None) not in (None, getattr(cls, member))
                for member in members
            )

        if find_defining_class("__call__") is not Kernel:
            raise TypeError(f"{cls.__name__} must define profile, formula or block, not __call__")
        for declared in _DECLARED_PROPERTIES:
            if is_overridden_since(find_defining_class(declared), _VALUE_DEFINITIONS):
                setattr(cls, declared, vars(Kernel)[declared])
        if is_overridden_since(find_defining_class("profile"), ("formula", "block")):
            cls.metric = None
        if is_overridden_since(find_defining_class("formula"), ("block",)):
            cls.has_formula = False
        cls.name, cls.aliases = name, aliases
        if name:
            bisect.insort(_REGISTERED_CLASSES, cls, key=_get_registry_order)

    # Evaluation

    def profile(self, t: Operand, number: Convert, library: Library) -> Operand:
        """
        Map the metric ``t`` to the kernel value.

        ``number`` converts a parameter to the arithmetic of ``t``, and ``library`` provides
        ``exp``, ``sqrt`` and the other elementary functions in that arithmetic.
        """
        raise NotImplementedError

    def formula(
        self,
        x: Sequence[Operand] | Array,
        y: Sequence[Operand] | Array,
        number: Convert,
        library: Library,
    ) -> Operand:
        """Evaluate on two sequences of coordinates, in any arithmetic."""
        terms = (compute_metric_term(self.metric, a, b) for a, b in zip(x, y, strict=True))
        return self.profile(sum(terms), number, library)

    def block(self, A: Matrix, B: Matrix) -> Array:
        """Return the floating-point values at ``A`` and ``B = centres(...)``."""
        with np.errstate(all="ignore"):
            if self.metric is not None:
                t = compute_metric_block(self.metric, A, B)
                return np.asarray(self.profile(t, to_float, np))
            x, y = to_dense(A).T[:, :, None], to_dense(B).T[:, None, :]
            values = self.formula(x, y, to_float, np)
        return values + np.zeros((A.shape[0], B.shape[0]))

    def diagonal(self, X: Matrix) -> Array:
        """Return `K(x, x)` for each row of ``X``."""
        if self.metric is None:
            batches = (X[i : i + 64] for i in range(0, X.shape[0], 64))
            return np.concatenate([self.block(batch, batch).diagonal() for batch in batches])
        with np.errstate(over="ignore"):
            t = compute_squared_norms(X) if self.metric == DOT else np.zeros(X.shape[0])
            return np.asarray(self.profile(t, to_float, np))

    def centres(self, X: Matrix, rows: Array) -> Matrix:
        """Return the data that a decision function stores for the training rows ``X[rows]``."""
        return X[rows]

    # Mathematical properties and input checks

    def compiled_form(self) -> CompiledForm | None:
        """Return the equivalent form for the compiled loops, or ``None`` if there is none."""
        return None

    def is_semidefinite(self) -> bool:
        """Return whether every Gram matrix is known to be positive semidefinite."""
        return False

    def dimension(self, feature_count: int) -> float:
        """Return an upper bound on the feature space's dimension, finite only for polynomials."""
        return math.inf

    def feature_map(self, x: Sequence[Number] | int) -> FreeModuleElement:
        r"""Return the vector `\phi(x)` with `K(x, y) = \phi(x) \cdot \phi(y)`, if there is one."""
        raise ValueError(f"{self!r} has no known feature map of finite dimension")

    def check_width(self, feature_count: int) -> None:
        """Raise ``ValueError`` if the kernel rejects rows of length ``feature_count``."""

    def check_rows(self, X: Matrix) -> None:
        """Raise ``ValueError`` if the kernel is undefined at a row of ``X``."""

    def check_training_rows(self, X: Matrix) -> None:
        """Raise ``ValueError`` if ``X`` is not valid training input for the kernel."""
        self.check_width(X.shape[1])

    def require_formula(self) -> None:
        """Raise ``ValueError`` unless ``has_formula`` is true."""
        if not self.has_formula:
            raise ValueError(f"{self!r} has values but no formula; a SymbolicKernel has one")

    # Parameters

    def parameters(self) -> dict[str, object]:
        """Return the constructor arguments. A file stores these and the name."""
        return dict(vars(self))

    @classmethod
    def from_parameters(cls, parameters: dict[str, object]) -> Self:
        """Validate ``parameters``, as from :meth:`parameters`, and build the kernel."""
        return cls(**parameters)

    def with_parameters(self, **changes: object) -> Self:
        """Return the kernel with the parameters in ``changes`` replaced."""
        return self.from_parameters(self.parameters() | changes) if changes else self

    def needs_data(self) -> bool:
        """Return whether gamma is still ``'scale'``, to be computed from the training data."""
        return isinstance(self.gamma, str)

    def fitted(self, X: Matrix, weights: Array) -> Self:
        """Return the kernel with ``gamma='scale'`` computed, in the arithmetic of ``X``."""
        if not self.needs_data():
            return self
        with np.errstate(over="ignore", invalid="ignore"):
            total_variance = containers.compute_total_variance(X, weights)
        if isinstance(total_variance, float) and not math.isfinite(total_variance):
            raise ConvergenceError("the features' variance overflows double precision; scale them")
        is_constant = total_variance < 1e-20 and X[weights > 0].min() == X[weights > 0].max()
        return self.with_gamma(1 if is_constant else self.gamma_for(total_variance))

    def gamma_for(self, total_variance: Scalar) -> Scalar:
        """
        Return the value of ``gamma='scale'``, non-increasing in ``total_variance``.

        That is the number of features times their variance.
        """
        return 1 / total_variance

    def with_gamma(self, gamma: Scalar | str) -> Self:
        """Return a copy with this ``gamma``, which is neither validated nor converted."""
        kernel = copy.copy(self)
        kernel.gamma = gamma
        return kernel

    # Composition

    def pieces(self) -> Iterator[Kernel]:
        """Yield the kernel and, recursively, the parts of a composite kernel."""
        yield self

    def mapped(self, transform: Callable[[Kernel], Kernel]) -> Kernel:
        """Return the kernel with ``transform`` applied to each non-composite part."""
        return transform(self)

    def terms(self) -> list[tuple[Scalar, Kernel]]:
        """Return the kernel as a sum of rational multiples of kernels."""
        return [(1, self)]

    def __add__(self, other: Kernel | Number) -> Kernel:
        from sage_svm.kernels.composite import AffineKernel, SumKernel

        if isinstance(other, Kernel):
            return SumKernel(self, other)
        return self if other == 0 else AffineKernel(self, 1, other)

    def __mul__(self, other: Kernel | Number) -> Kernel:
        from sage_svm.kernels.composite import AffineKernel, ProductKernel

        if isinstance(other, Kernel):
            return ProductKernel(self, other)
        return AffineKernel(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, divisor: Number) -> Kernel:
        return self * (1 / validate_number("a kernel's divisor", divisor, 0))

    def __pow__(self, exponent: Number) -> Kernel:
        from sage_svm.kernels.composite import PowerKernel

        return PowerKernel(self, exponent)

    def normalised(self) -> Kernel:
        r"""
        Return the kernel `K(x, y) / \sqrt{K(x, x) K(y, y)}`, whose feature vectors have norm 1.

        EXAMPLES::

            sage: from sage_svm import *
            sage: LinearKernel().normalised()((1, 0), (1, 1))
            1/2*sqrt(2)
        """
        from sage_svm.kernels.composite import NormalisedKernel

        return NormalisedKernel(self)

    def on(self, features: Kernel) -> Kernel:
        """
        Return this vector kernel applied to the feature map of the object kernel ``features``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: GaussianKernel(1).on(SpectrumKernel(1))('aab', 'abc')
            e^(-2)
        """
        from sage_svm.kernels.objects import ExplicitKernel

        if not isinstance(features, ExplicitKernel) or features != features.strip_vector_kernel():
            raise TypeError(
                "features must be an object kernel with an explicit feature map and no vector "
                f"kernel, such as SpectrumKernel(), not {features!r}"
            )
        return features.replace_vector_kernel(self)

    def __call__(self, x: Sequence[Number], y: Sequence[Number]) -> Scalar:
        from sage_svm.kernels.symbolic_ring import evaluate_kernel

        return evaluate_kernel(self, x, y)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        arguments = (
            f"{name}={format_short_number(value) if hasattr(value, '__float__') else repr(value)}"
            for name, value in self.parameters().items()
        )
        return f"{type(self).__name__}({', '.join(arguments)})"


def _get_registry_order(kernel_class: type[Kernel]) -> tuple[bool, bool, str]:
    """Order the standard kernels first and those of other packages last, for any import order."""
    module = kernel_class.__module__
    return not module.startswith(_PACKAGE_NAME), module != f"{_PACKAGE_NAME}.standard", module


@functools.cache
def _import_kernel_modules() -> None:
    for module in pkgutil.iter_modules(importlib.import_module(_PACKAGE_NAME).__path__):
        if not module.name.startswith(_UNSEARCHED_MODULE_PREFIXES):
            importlib.import_module(f"{_PACKAGE_NAME}.{module.name}")


def find_kernel_classes() -> dict[str, type[Kernel]]:
    """
    Return the registered kernels by ``name``. A user's class replaces a built-in of the same name.

    The first call imports the modules of this package, so no list of kernels is maintained.
    """
    _import_kernel_modules()
    return {str(kernel_class.name): kernel_class for kernel_class in _REGISTERED_CLASSES}


def find_exported_kernels() -> dict[str, type[Kernel]]:
    """Return by class name the kernels that ``sage_svm`` exports: its own, except composites."""
    _import_kernel_modules()
    return {
        kernel_class.__name__: kernel_class
        for kernel_class in _REGISTERED_CLASSES
        if kernel_class.__module__.startswith(_PACKAGE_NAME)
        and kernel_class.__module__ != f"{_PACKAGE_NAME}.composite"
    }


def _index_selectable_classes() -> dict[str | None, type[Kernel]]:
    return {
        alias: kernel_class
        for kernel_class in _REGISTERED_CLASSES
        if kernel_class.is_selectable
        for alias in (kernel_class.name, *kernel_class.aliases)
    }


def create_kernel(name: object, **candidates: object) -> Kernel:
    """Build the registered kernel ``name`` from those ``candidates`` that it has parameters for."""
    kernel_class = _index_selectable_classes().get(name) if isinstance(name, str) else None
    if kernel_class is None:  # only now search the package, which would slow the first fit
        _import_kernel_modules()
        classes_by_name = _index_selectable_classes()
        kernel_class = classes_by_name[str(validate_choice("kernel", name, classes_by_name))]
    code = getattr(kernel_class.__init__, "__code__", None)  # inspect.signature is slower
    names = inspect.getargs(code).args[1:] if code else ()
    return kernel_class.from_parameters({k: candidates[k] for k in names if k in candidates})


def list_standard_kernels() -> list[str]:
    """Return the names of the metric kernels that are semidefinite with default parameters."""
    return [
        name
        for name, kernel_class in find_kernel_classes().items()
        if kernel_class.metric is not None and create_kernel(name).is_semidefinite()
    ]


def compute_metric_term(metric: int | None, a: Operand, b: Operand) -> Operand:
    """Return one coordinate's term of ``metric``."""
    if metric == DOT:
        return a * b
    return (a - b) ** 2 if metric == SQUARED else abs(a - b)


def compute_metric_block(metric: int, A: Matrix, B: Matrix) -> Array:
    """Return ``metric`` between each row of ``A`` and each row of ``B``, summed term by term."""
    if metric == DOT:
        return to_dense(A @ B.T)
    from scipy.spatial.distance import cdist

    if is_sparse(A) and is_sparse(B):
        used = np.union1d(A.indices, B.indices)
        A, B = A[:, used], B[:, used]
    return cdist(to_dense(A), to_dense(B), "sqeuclidean" if metric == SQUARED else "cityblock")


def validate_gamma(gamma: Number | str) -> Scalar | str:
    """Return ``gamma`` as a positive number or ``'scale'``; raise for any other value."""
    if isinstance(gamma, str) and gamma == "scale":
        return gamma
    return validate_number("gamma", gamma, 0)
