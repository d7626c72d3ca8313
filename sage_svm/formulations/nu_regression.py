r"""
Regression that optimises the tube width, with at most a fraction `\nu` of the rows outside it.

.. MATH::

    \min \tfrac12 \|w\|^2 + C \sum_i s_i (\xi_i + \xi^*_i) + C \nu S \epsilon, \qquad
    -\epsilon - \xi^*_i \le y_i - f(x_i) \le \epsilon + \xi_i, \quad \xi_i, \xi^*_i \ge 0.

REFERENCES:

- B. Schoelkopf, A. J. Smola, R. C. Williamson and P. L. Bartlett, New support vector algorithms,
  *Neural Computation* 12 (2000).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sage_svm.formulations.base import (
    PrimalSymbols,
    RegressionFormulation,
    validate_finite_penalty,
    validate_flag,
    validate_nu,
)
from sage_svm.formulations.epsilon_regression import build_tube_constraints
from sage_svm.solvers.dual_qp import (
    ConjugateLoss,
    DualQP,
    RowConstraint,
    WeightedSample,
    build_dual_qp,
)
from sage_svm.utils.typing import Array, Scalar


@dataclass(frozen=True, kw_only=True)
class NuRegression(RegressionFormulation, name="nu_regression"):
    """
    With a bias, the equality multipliers of the tube boundaries are b + epsilon and b - epsilon.

    Without a bias, there is one, equal to epsilon.
    """

    C: Scalar = 1
    nu: Scalar
    fit_bias: bool = True

    loss, title = "epsilon_insensitive", "Support vector regression"

    def validate_options(self) -> Self:
        C = validate_finite_penalty(self.C, "regression")
        fit_bias = validate_flag("fit_bias", self.fit_bias)
        return replace(self, C=C, nu=validate_nu(self.nu), fit_bias=fit_bias)

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        objective = sym.squared_norm / 2 + sym.C * sym.sum_weighted(sym.xi + sym.xi_star)
        objective += sym.C * sym.nu * sym.total_weight * sym.epsilon
        constraints = build_tube_constraints(sym, sym.xi, sym.xi_star)
        constraints |= {"mu": sym.xi >= 0, "mu_star": sym.xi_star >= 0}
        return sym.build_primal(objective, constraints, [sym.epsilon, sym.xi, sym.xi_star])

    def build_dual(self, sample: WeightedSample) -> DualQP:
        y, penalties = sample.target, sample.weights * self.C
        plus, minus = sample.make_signs(1), sample.make_signs(-1)
        loss, total = ConjugateLoss.create_linear(penalties), penalties.sum() * self.nu
        if not self.fit_bias:
            constraints = [RowConstraint(plus, y, loss), RowConstraint(plus, -y, loss, sign=minus)]
            return build_dual_qp(constraints, sample.make_array(total))
        constraints = [RowConstraint(plus, y, loss), RowConstraint(minus, -y, loss, group=plus)]
        return build_dual_qp(constraints, sample.make_array(total / 2, -total / 2))

    @property
    def multipliers_per_row(self) -> int:
        return 2

    def compute_margin(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        return (
            (equality_multipliers[0] - equality_multipliers[1]) / 2
            if self.fit_bias
            else equality_multipliers[0]
        )

    def to_qp_variables(
        self, qp: DualQP, multipliers: Array, positive: Callable[[Array], Array]
    ) -> Array:
        """Also distribute the rest of the total over cancelling pairs, as when epsilon is 0."""
        alpha = qp.to_multipliers(super().to_qp_variables(qp, multipliers, positive))
        row_totals = alpha.reshape(2, -1).sum(axis=0)
        upper_bounds = qp.get_upper_bounds()[: len(multipliers)]
        deficit = np.fromiter([upper_bounds.sum() * self.nu - row_totals.sum()], row_totals.dtype)
        if positive(deficit)[0]:
            distance_to_bound = upper_bounds - row_totals
            alpha = alpha + np.tile(
                distance_to_bound * (deficit[0] / distance_to_bound.sum() / 2), 2
            )
        return qp.from_multipliers(alpha)
