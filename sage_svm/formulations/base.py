"""
The :class:`Formulation` interface, its base class for each task, and the registry.

To add a formulation, add one module to this package with a frozen dataclass such as
``class MyLoss(ClassificationFormulation, name="my_loss")``. It sets ``loss`` and ``title`` and
implements ``validate_options``, ``build_primal`` and ``build_dual``. :data:`FORMULATIONS` finds it.
:mod:`sage_svm.formulations.least_squares` is the shortest example.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np

from sage_svm.formulations.targets import ClassificationTargets, RegressionTargets, Targets
from sage_svm.io.scalars import (
    compute_median,
    format_short_number,
    is_infinite,
    is_symbolic,
    validate_choice,
    validate_number,
    validate_penalty,
)
from sage_svm.kernels.base import Convert, Kernel
from sage_svm.solvers.dual_qp import DualQP, WeightedSample
from sage_svm.utils.typing import Array, Interval, Json, Number, Scalar

if TYPE_CHECKING:
    from sage_svm.formulations.subproblem import Solution

type SampleProvider = Callable[[bool], Iterable[WeightedSample]]
"""Returns the sample of each subproblem: exact if the argument is true, else in floats."""

type SymbolicExpression = Any
"""An element of Sage's symbolic ring, which this package does not import."""


class ZeroMarginError(ValueError):
    """The optimal decision function is identically 0, so it defines no classifier."""


class SubproblemSolverProtocol(Protocol):
    """The floating-point solvers, bound to the rows of one subproblem."""

    sample: WeightedSample

    @property
    def kernel(self) -> Kernel:
        """Return the fitted kernel."""

    def solve(self, formulation: Formulation, warm: bool = True) -> Solution:
        """
        Return the optimum of ``formulation``; ``warm`` enables the warm start, if there is one.
        """

    def group_equal_rows(self) -> Array:
        """Return a group index for each row, shared by duplicate rows."""

    def compute_typical_squared_norm(self) -> float:
        """Return the squared norm of a typical row in feature space."""


class PrimalSymbols[P](Protocol):
    r"""
    The symbols in which a formulation states its primal, of type ``P``, without importing Sage.

    ``features`` is the feature vector of row i, ``f`` is the decision function there, including b
    if there is a bias, and ``squared_norm`` is `\|w\|^2`. ``total_weight`` is the sum of the sample
    weights, and ``S`` is the same value as a symbol, for use in a denominator.
    """

    w: SymbolicExpression
    b: SymbolicExpression
    C: SymbolicExpression
    nu: SymbolicExpression
    rho: SymbolicExpression
    epsilon: SymbolicExpression
    y: SymbolicExpression
    e: SymbolicExpression
    xi: SymbolicExpression
    xi_star: SymbolicExpression
    features: SymbolicExpression
    f: SymbolicExpression
    squared_norm: SymbolicExpression
    total_weight: SymbolicExpression
    S: SymbolicExpression

    def dot(self, a: SymbolicExpression, b: SymbolicExpression, /) -> SymbolicExpression:
        """Return the inner product of two vectors in feature space."""

    def create_symbol(self, name: str, /) -> SymbolicExpression:
        """Return the parameter or variable ``name``."""

    def create_member(self, name: str) -> SymbolicExpression:
        """Return member i of the family ``name``."""

    def sum_weighted(self, summand: SymbolicExpression) -> SymbolicExpression:
        """Return the sum of ``summand`` over the rows, with the sample weights."""

    def build_primal(
        self,
        objective: SymbolicExpression,
        constraints: Mapping[str, SymbolicExpression],
        scalars: Sequence[SymbolicExpression] = (),
        vectors: Sequence[SymbolicExpression] | None = None,
    ) -> P:
        """Return a primal in ``scalars``, in b if it occurs, and in ``vectors`` (by default, w)."""

    def load_primal(self, record: Json) -> P:
        """Return a user's primal from its serialized ``record``."""


@dataclass(frozen=True)
class Formulation:
    """
    A primal, its reduction to the dual QP, and the resulting decision function.

    The dataclass fields are its options. They are exact, except in a copy made by
    :meth:`convert_options`. A subclass is registered by the class keyword ``name``. Users select
    it through the problem class of its ``family``, by ``loss`` and by its required options.
    """

    name: ClassVar[str]
    family: ClassVar[str]
    title: ClassVar[str]
    loss: ClassVar[str | None] = None
    targets: ClassVar[type[Targets]] = Targets
    is_selectable: ClassVar[bool] = True
    """Whether :func:`select_formulation` can return it; false for a user's primal."""

    convergence_hint: ClassVar[str] = "Scale the features, or lower C"
    """The remedy that an error message suggests when the floating-point solvers fail."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.name = name
            FORMULATIONS.register_class(cls)

    # Options

    def options(self) -> dict[str, Scalar | None]:
        """Return the options by name."""
        return dict(vars(self))

    @property
    def columns(self) -> Sequence[str]:
        """Return the names of the per-row data that it needs besides targets and weights."""
        return ()

    def validate_options(self) -> Self:
        """Return a copy whose options are validated and exact."""
        raise NotImplementedError

    def with_options(self, **changes: object) -> Formulation:
        """Return the formulation of the same family that the changed options select."""
        loss = changes.pop("loss", self.loss)
        required = {name: getattr(self, name) for name in _find_required_options(type(self))}
        return select_formulation(self.family, loss, required | changes, self.options())

    def replace_unchecked(self, **options: Scalar) -> Self:
        """Return a copy with other option values, without validating them."""
        return replace(self, **options)

    def convert_options(self, convert: Convert) -> Self:
        """Return a copy with ``convert`` applied to each numeric option."""
        return self.replace_unchecked(
            **{name: convert(value) for name, value in self.get_numeric_options().items()}
        )

    def get_numeric_options(self) -> dict[str, Scalar]:
        """Return the options that are finite numbers, or symbols."""
        return {
            name: value
            for name, value in self.options().items()
            if not (value is None or isinstance(value, bool) or is_infinite(value))
        }

    def get_symbolic_options(self) -> dict[str, Scalar]:
        """Return the options that are symbols."""
        return {
            name: value for name, value in self.get_numeric_options().items() if is_symbolic(value)
        }

    def check_problem(self, kernel: Kernel, samples: SampleProvider) -> None:
        """Raise ``ValueError`` if the problem has no usable optimum for this kernel and data."""
        if self.diagonal and not kernel.has_coordinates:
            raise ValueError(
                "the decision function needs K(x, x) at each row to predict, which a "
                "precomputed kernel does not give"
            )

    def compute_max_nu(self, sample: WeightedSample) -> Scalar:
        """Return the largest nu for which the dual is feasible, or 1 if nu is not an option."""
        return 1

    def build_default_grid(self, sample: WeightedSample, kernel: Kernel) -> dict[str, list[float]]:
        """Return the default parameter grid of ``tune``."""
        if "C" not in self.options():
            return {}
        min_exponent, scale = -2 if kernel.is_linear else -1, self._estimate_penalty_scale(sample)
        return {
            "C": [float(f"{scale * 10.0**k:.2g}") for k in range(min_exponent, min_exponent + 5)]
        }

    def _estimate_penalty_scale(self, sample: WeightedSample) -> float:
        return 1.0

    def to_record(self) -> Json:
        """Return the record that a model file stores."""
        return {"name": self.name, "options": self.options()}

    @classmethod
    def from_record(cls, record: Json) -> Formulation:
        """Invert :meth:`to_record`."""
        return cls(**record["options"]).validate_options()

    def description(self, without: Sequence[str] = ()) -> str:
        """Return the title and the parameters, omitting those named in ``without``."""
        notes = [
            f"{k} = {format_short_number(v)}"
            for k, v in self.get_numeric_options().items()
            if k not in without
        ]
        notes += self._list_qualifiers()
        return f"{self._get_title()} ({', '.join(notes)})" if notes else self._get_title()

    def _get_title(self) -> str:
        return self.title

    def _list_qualifiers(self) -> list[str]:
        return [] if self.has_bias else ["no bias"]

    # The primal and the dual

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        """Return the symbolic primal, from which the printed derivation is computed."""
        raise NotImplementedError

    def build_dual(self, sample: WeightedSample) -> DualQP:
        """Return the dual QP, from the constraints and losses that a certificate also records."""
        raise NotImplementedError

    @property
    def multipliers_per_row(self) -> int:
        """Return the number of multipliers of each row."""
        return 1

    @property
    def kernel_shift(self) -> Scalar:
        r"""Return `\kappa` if the bias b is penalised by `b^2 / 2 \kappa`, and otherwise 0."""
        return 0

    @property
    def is_hard(self) -> bool:
        """Return whether the primal is infeasible for some data."""
        return False

    @property
    def is_translation_invariant(self) -> bool:
        """
        Return whether translating the rows changes only the bias of a linear function.

        The QP's variables are then the coefficients of w, and its equalities make their sum 0.
        """
        return self.has_bias

    @property
    def has_independent_rows(self) -> bool:
        """Return whether removing a row is equivalent to fixing its dual variables at 0."""
        return False

    @property
    def has_path(self) -> bool:
        """Return whether the dual is the C-SVC dual, with box constraints proportional to C."""
        return False

    @property
    def has_nearest_points(self) -> bool:
        """Return whether w joins the nearest points of the two classes' reduced convex hulls."""
        return False

    def compute_optimum(self, solver: SubproblemSolverProtocol) -> Solution:
        """Solve in floating point."""
        solution = solver.solve(self)
        self.check_optimum(solution)
        return solution

    def check_optimum(self, solution: Solution) -> None:
        """Raise an error if ``solution`` is optimal but defines no usable model."""

    def estimate_equality_multiplier(self, qp: DualQP, sample: WeightedSample) -> float:
        """
        Estimate the equality multipliers, so that solvers can subtract their common magnitude.
        """
        return -compute_median(qp.linear) if len(qp.totals) else 0.0

    def to_qp_variables(
        self, qp: DualQP, multipliers: Array, positive: Callable[[Array], Array]
    ) -> Array:
        """Return the QP variables for one multiplier per row; with two sides, their difference."""
        if self.multipliers_per_row > 1:
            first = np.where(positive(multipliers), multipliers, multipliers - multipliers)
            multipliers = np.concatenate([first, first - multipliers])
        return qp.from_multipliers(multipliers)

    # The decision function, <w, phi(x)> + bias + diagonal * K(x, x)

    @property
    def has_bias(self) -> bool:
        """Return whether the decision function has a constant term."""
        return bool(self.options().get("fit_bias", True))

    @property
    def diagonal(self) -> Scalar:
        """Return the coefficient of K(x, x)."""
        return 0

    @property
    def has_rows_on_boundary(self) -> bool:
        """Return whether f = 0 at each free support vector, which then counts as an inlier."""
        return False

    @property
    def has_margin(self) -> bool:
        """Return whether :meth:`compute_margin` is defined."""
        return not self.diagonal

    def compute_bias(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        """
        Return the unpenalised bias, an affine function of the equality multipliers
        ``equality_multipliers``.
        """
        return sum(equality_multipliers) / len(equality_multipliers) if self.has_bias else 0

    def compute_margin(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        """Return half the distance between the two margins."""
        return 0

    def compute_margin_bounds(self, equality_multipliers: Sequence[Scalar]) -> Interval | None:
        """
        Return f on the two margins, or y - f on the tube boundaries; ``None`` if row-dependent.
        """
        return -self.compute_margin(equality_multipliers), self.compute_margin(equality_multipliers)

    def get_decision_origin(self, sample: WeightedSample) -> float:
        """Return the reference value from which the magnitude of f is measured."""
        return 0.0

    def compute_decision_scale(
        self,
        sample: WeightedSample,
        values: Array,
        equality_multipliers: Sequence[Scalar],
        is_free: Array,
    ) -> float:
        """Return the typical magnitude of f, given its ``values`` at a subset of the rows."""
        raise NotImplementedError

    def list_report_methods(self) -> Sequence[str]:
        """Return the names of the model methods whose values the report prints."""
        return ()


class FormulationRegistry(Mapping[str, type[Formulation]]):
    """
    The formulation classes, by the name that a model file stores.

    The first lookup imports every module of this package, so no list of formulations is maintained.
    Importing them from ``__init__.py`` instead would make every module depend on all the others.
    """

    def __init__(self) -> None:
        self._registered: dict[str, type[Formulation]] = {}

    def register_class(self, formulation_class: type[Formulation]) -> None:
        """Add ``formulation_class`` under its ``name``."""
        self._registered[formulation_class.name] = formulation_class
        vars(self).pop("_classes", None)

    @cached_property
    def _classes(self) -> dict[str, type[Formulation]]:
        """Return the classes sorted by name, but each after its bases, for any import order."""
        package = importlib.import_module("sage_svm.formulations")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
        return {
            base.name: self._registered[base.name]
            for name in sorted(self._registered)
            for base in reversed(self._registered[name].__mro__)
            if issubclass(base, Formulation) and "name" in vars(base)
        }

    def __getitem__(self, name: str) -> type[Formulation]:
        return self._classes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._classes)

    def __len__(self) -> int:
        return len(self._classes)


FORMULATIONS = FormulationRegistry()


def _list_option_names(formulation_class: type[Formulation]) -> list[str]:
    return [field.name for field in fields(formulation_class)]


def _find_required_options(formulation_class: type[Formulation]) -> set[str]:
    """Return the options without a default; supplying them selects ``formulation_class``."""
    return {field.name for field in fields(formulation_class) if field.default is MISSING}


def select_formulation(
    family: str,
    loss: object,
    options: Mapping[str, object],
    previous_options: dict[str, Scalar | None] | None = None,
) -> Formulation:
    """
    Return the formulation of ``family`` that has this ``loss`` and accepts all ``options``.

    An option that is ``None`` counts as omitted. Entries of ``previous_options`` are used if the
    selected formulation accepts them and ``options`` does not name them.
    """
    supplied = {name: value for name, value in options.items() if value is not None}
    selectable = [cls for cls in FORMULATIONS.values() if cls.is_selectable]
    family_members = [cls for cls in selectable if cls.family == family]
    candidates = {cls: _list_option_names(cls) for cls in family_members if cls.loss == loss}
    for cls, names in candidates.items():
        if supplied.keys() <= set(names) and _find_required_options(cls) <= supplied.keys():
            previous = (previous_options or {}).items()
            inherited = {k: v for k, v in previous if k in names and k not in options}
            return cls(**inherited, **supplied).validate_options()

    # No formulation matches: report the most specific reason.
    if not family_members[0].loss and loss is not None:
        raise ValueError(f"the {family_members[0].title} takes no loss, but loss={loss!r}")
    validate_choice("loss", loss, dict.fromkeys(cls.loss for cls in family_members))
    first = next(iter(candidates))
    valid_names = dict.fromkeys(name for names in candidates.values() for name in names)
    for name in supplied:
        if name not in valid_names:
            is_option = any(name in _list_option_names(cls) for cls in selectable)
            error = ValueError if is_option else TypeError
            owner = f"the loss {loss!r}" if loss else f"the {first.title}"
            raise error(f"{name} is not an option of {owner}, which has {', '.join(valid_names)}")
    exclusive = [k for k in valid_names if not all(k in names for names in candidates.values())]
    if not exclusive:
        raise ValueError(f"the {first.title} needs {' and '.join(_find_required_options(first))}")
    raise ValueError(
        f"{exclusive[1]} replaces {exclusive[0]}: give {' or '.join(exclusive)}, not both"
    )


class ClassificationFormulation(Formulation):
    """A formulation for binary classification, with targets -1 and 1."""

    family, targets = "classification", ClassificationTargets

    def compute_margin(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        return 1

    def estimate_equality_multiplier(self, qp: DualQP, sample: WeightedSample) -> float:
        return 0.0

    def compute_decision_scale(
        self,
        sample: WeightedSample,
        values: Array,
        equality_multipliers: Sequence[Scalar],
        is_free: Array,
    ) -> float:
        return min(
            float(self.compute_margin(equality_multipliers)), 1.5 * compute_median(np.abs(values))
        )

    def list_report_methods(self) -> Sequence[str]:
        return ("margin",)


class RegressionFormulation(Formulation):
    """A formulation for real targets."""

    family, targets = "regression", RegressionTargets

    def compute_margin(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        return self.options().get("epsilon", 0)

    def estimate_equality_multiplier(self, qp: DualQP, sample: WeightedSample) -> float:
        return sample.target_median if self.is_translation_invariant else 0.0

    def get_decision_origin(self, sample: WeightedSample) -> float:
        return sample.target_median

    def compute_decision_scale(
        self,
        sample: WeightedSample,
        values: Array,
        equality_multipliers: Sequence[Scalar],
        is_free: Array,
    ) -> float:
        return sample.spread

    def list_report_methods(self) -> Sequence[str]:
        return ("epsilon",)

    def _estimate_penalty_scale(self, sample: WeightedSample) -> float:
        return float(sample.target.std()) or 1.0


class OneClassFormulation(Formulation):
    """A formulation that estimates the support of unlabelled rows."""

    convergence_hint = "Scale the features, or leave out the rows that lie far from the rest"

    @property
    def has_rows_on_boundary(self) -> bool:
        return True

    @property
    def is_translation_invariant(self) -> bool:
        return False

    def build_default_grid(self, sample: WeightedSample, kernel: Kernel) -> dict[str, list[float]]:
        if "nu" in self.options():
            return {"nu": [0.01, 0.05, 0.1, 0.2, 0.5]}
        return super().build_default_grid(sample, kernel)

    def compute_decision_scale(
        self,
        sample: WeightedSample,
        values: Array,
        equality_multipliers: Sequence[Scalar],
        is_free: Array,
    ) -> float:
        """Return the median of |f|, but at least 1% of its lower quartile off the boundary."""
        magnitudes = np.sort(np.abs(values[~is_free] if self.has_rows_on_boundary else values))
        if not len(magnitudes):
            return abs(float(self.compute_bias(equality_multipliers)))
        median_index = (len(values) - 1) // 2 - (len(values) - len(magnitudes))
        return float(
            max(
                magnitudes[median_index] if median_index >= 0 else 0,
                magnitudes[len(magnitudes) // 4] / 100,
            )
        )


def validate_flag(name: str, value: object) -> bool:
    """Return ``value`` as a ``bool``; reject anything other than true or false."""
    return bool(validate_choice(name, value, (True, False)))


def validate_nu(nu: Number) -> Scalar:
    """Return ``nu`` as an exact fraction of the rows, in (0, 1]."""
    return validate_number("nu", nu, 0, 1)


def validate_finite_penalty(C: Number, context: str) -> Scalar:
    """Return ``C`` as an exact number; reject infinity, naming ``context`` in the message."""
    if is_infinite(C := validate_penalty(C)):
        raise ValueError(f"C must be finite for {context}")
    return C
