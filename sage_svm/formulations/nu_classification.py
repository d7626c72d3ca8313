r"""
Classification in which `\nu` bounds the fractions of margin errors and of support vectors.

.. MATH::

    \min \tfrac12 \|w\|^2 + \sum_i s_i \xi_i - \nu S \rho, \qquad
    y_i f(x_i) \ge \rho - \xi_i, \quad \xi_i \ge 0.

The dual finds the nearest points of the two classes' reduced convex hulls, which shrink as
`\nu` grows. While they intersect, `w = 0` and `\rho = 0`, and there is no classifier.

REFERENCES:

- B. Schoelkopf, A. J. Smola, R. C. Williamson and P. L. Bartlett, New support vector algorithms,
  *Neural Computation* 12 (2000).
- D. J. Crisp and C. J. C. Burges, A geometric interpretation of nu-SVM classifiers, *NIPS* 1999.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from sage_svm.errors import ConvergenceError
from sage_svm.formulations.base import (
    ClassificationFormulation,
    PrimalSymbols,
    SampleProvider,
    SubproblemSolverProtocol,
    ZeroMarginError,
    validate_flag,
    validate_nu,
)
from sage_svm.formulations.hinge import Hinge
from sage_svm.io.scalars import compute_median, format_short_number, to_float
from sage_svm.kernels.base import Kernel
from sage_svm.solvers.dual_qp import (
    ConjugateLoss,
    DualQP,
    RowConstraint,
    WeightedSample,
    build_dual_qp,
)
from sage_svm.utils.typing import Array, Scalar

if TYPE_CHECKING:
    from sage_svm.formulations.subproblem import Solution


@dataclass(frozen=True)
class NuClassification(ClassificationFormulation, name="nu_classification"):
    """
    With a bias, the equality multipliers of the two classes are b - rho and b + rho.

    Without a bias, there is one, equal to -rho.
    """

    nu: Scalar
    fit_bias: bool = True

    loss, title, convergence_hint = "hinge", "Soft-margin SVM", "Scale the features, or raise nu"

    def validate_options(self) -> Self:
        return replace(
            self, nu=validate_nu(self.nu), fit_bias=validate_flag("fit_bias", self.fit_bias)
        )

    def compute_max_nu(self, sample: WeightedSample) -> Scalar:
        class_weights = [sample.weights[sample.target == label].sum() for label in (-1, 1)]
        return 2 * min(class_weights) / sum(class_weights) if self.fit_bias else 1

    def check_problem(self, kernel: Kernel, samples: SampleProvider) -> None:
        if to_float(self.nu) <= min(map(self.compute_max_nu, samples(False))) * (1 - 1e-9):
            return
        max_nu = min(
            map(self.compute_max_nu, samples(True))
        )  # within rounding of the bound: use exact values
        if self.nu > max_nu:
            nu_text = (
                format_short_number(self.nu)
                if float(format_short_number(to_float(self.nu))) > max_nu
                else self.nu
            )
            raise ValueError(
                f"nu = {nu_text} is infeasible: the largest feasible nu is {max_nu}, "
                "twice the smaller class's fraction of the total weight"
            )

    def build_default_grid(self, sample: WeightedSample, kernel: Kernel) -> dict[str, list[float]]:
        return {"nu": [0.05, 0.1, 0.2, 0.35, 0.5]}

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        objective = (
            sym.squared_norm / 2 + sym.sum_weighted(sym.xi) - sym.nu * sym.total_weight * sym.rho
        )
        constraints = {"alpha": sym.y * sym.f >= sym.rho - sym.xi, "mu": sym.xi >= 0}
        return sym.build_primal(objective, constraints, [sym.rho, sym.xi])

    def build_dual(self, sample: WeightedSample) -> DualQP:
        y = sample.target
        zeros = sample.fill_rows(0)
        loss = ConjugateLoss.create_linear(sample.weights)
        total = sample.weights.sum() * self.nu
        if not self.fit_bias:
            return build_dual_qp(
                [RowConstraint(sample.make_signs(1), zeros, loss, sign=y)], sample.make_array(total)
            )
        margin = RowConstraint(y, zeros, loss, group=(1 - y) // 2)
        return build_dual_qp([margin], sample.make_array(total / 2, -total / 2))

    def compute_margin(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        return (
            (equality_multipliers[1] - equality_multipliers[0]) / 2
            if self.fit_bias
            else -equality_multipliers[0]
        )

    def list_report_methods(self) -> Sequence[str]:
        return ("margin", "rho")

    @property
    def has_nearest_points(self) -> bool:
        return self.fit_bias

    def compute_optimum(self, solver: SubproblemSolverProtocol) -> Solution:
        """Solve in floating point; reject a nu at which the reduced convex hulls intersect."""
        sample, kernel = solver.sample, solver.kernel
        if kernel.is_strictly_definite:
            min_nu = _compute_conflict_fraction(sample, solver.group_equal_rows())
            if self.nu <= min_nu * (1 + 1e-12):
                raise self._make_zero_margin_error(sample, min_nu)
        try:
            solution = solver.solve(self)
        except ConvergenceError:
            estimated_nu = self._estimate_min_nu(solver) if kernel.is_linear else None
            if estimated_nu is None or self.nu > estimated_nu:
                raise
            raise self._make_zero_margin_error(sample, estimated_nu, is_proved=False) from None
        margin = solution.extended.margin if solution.extended else solution.margin
        if margin > 0 or not solution.converged:
            return solution
        if margin < 0:
            raise ValueError(
                "the kernel is not positive semidefinite, and the stationary point that was found "
                "has a negative margin. Raise nu, or use C or another kernel"
            )
        if kernel.is_strictly_definite:
            raise ConvergenceError(f"the margin is too small to compute. {self.convergence_hint}")
        raise self._make_zero_margin_error(sample, self._estimate_min_nu(solver))

    def check_optimum(self, solution: Solution) -> None:
        if solution.margin <= 0:
            raise self._make_zero_margin_error(solution.subproblem.sample, None)

    def _estimate_min_nu(self, solver: SubproblemSolverProtocol) -> float | None:
        """
        Return a nu above which the margin is positive; for most data it is the smallest one.

        The soft-margin SVM at C equals this model at nu = sum(alpha) / (C S), which decreases in C.
        """
        weights = solver.sample.weights
        C = 1e6 / (solver.compute_typical_squared_norm() * compute_median(weights))
        try:
            z = solver.solve(Hinge(C, self.fit_bias), warm=False).z
        except ConvergenceError:
            return None
        return float(np.abs(z).sum() / (C * weights.sum()))

    def _make_zero_margin_error(
        self, sample: WeightedSample, min_nu: float | None, is_proved: bool = True
    ) -> ZeroMarginError:
        """Return the error for this nu; the margin is known to be positive above ``min_nu``."""
        hint = "Raise nu, or use C"
        if min_nu is not None and min_nu >= float(self.compute_max_nu(sample)) * (1 - 1e-9):
            hint = "Use C, or another kernel"
        elif min_nu is not None and min_nu >= to_float(self.nu) * (1 - 1e-9):
            step = 10.0 ** (math.floor(math.log10(min_nu)) - 2)
            hint = f"Raise nu above {math.ceil(min_nu / step - 1e-6) * step:.3g}, or use C"
        return ZeroMarginError(
            f"nu = {format_short_number(self.nu)} is too small for these overlapping classes: "
            "w is 0"
            f"{'' if is_proved else ' to within rounding'}, so there is no margin. {hint}"
        )


def _compute_conflict_fraction(sample: WeightedSample, groups: Array) -> float:
    """
    Return the smallest nu for a strictly positive definite kernel; duplicates share a group.

    Only duplicate rows of opposite classes can then cancel, each pair up to its smaller weight.
    """
    weights = sample.weights
    negative, positive = (np.bincount(groups, weights * (sample.target == s)) for s in (-1, 1))
    return float(2 * np.minimum(negative, positive).sum() / weights.sum())
