r"""
Support vector regression with the `\epsilon`-insensitive loss, which is 0 inside a tube.

.. MATH::

    \min \tfrac12 \|w\|^2 + C \sum_i s_i (\xi_i + \xi^*_i), \qquad
    -\epsilon - \xi^*_i \le y_i - f(x_i) \le \epsilon + \xi_i, \quad \xi_i, \xi^*_i \ge 0.

With an infinite C, every row must lie within the tube.

REFERENCES:

- A. J. Smola and B. Schoelkopf, A tutorial on support vector regression, *Statistics and
  Computing* 14 (2004).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from sage_svm.formulations.base import (
    PrimalSymbols,
    RegressionFormulation,
    SymbolicExpression,
    validate_finite_penalty,
    validate_flag,
)
from sage_svm.io.scalars import is_infinite, validate_number, validate_penalty
from sage_svm.solvers.dual_qp import (
    ConjugateLoss,
    DualQP,
    RowConstraint,
    WeightedSample,
    build_dual_qp,
)
from sage_svm.utils.typing import Array, Scalar


@dataclass(frozen=True)
class EpsilonRegression(RegressionFormulation, name="epsilon_regression"):
    """``epsilon`` is half the width of the tube."""

    C: Scalar = 1
    epsilon: Scalar = 0.1
    fit_bias: bool = True

    loss, title = "epsilon_insensitive", "Support vector regression"
    allows_infinite_penalty: ClassVar[bool] = True

    def validate_options(self) -> Self:
        return replace(
            self,
            C=validate_penalty(self.C)
            if self.allows_infinite_penalty
            else validate_finite_penalty(self.C, "this loss"),
            epsilon=validate_number("epsilon", self.epsilon, 0, closed=True),
            fit_bias=validate_flag("fit_bias", self.fit_bias),
        )

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        if self.is_hard:
            return sym.build_primal(sym.squared_norm / 2, build_tube_constraints(sym, 0, 0))
        objective = sym.squared_norm / 2 + sym.C * sym.sum_weighted(sym.xi + sym.xi_star)
        constraints = build_tube_constraints(sym, sym.xi, sym.xi_star)
        constraints |= {"mu": sym.xi >= 0, "mu_star": sym.xi_star >= 0}
        return sym.build_primal(objective, constraints, [sym.xi, sym.xi_star])

    def build_dual(self, sample: WeightedSample) -> DualQP:
        loss = (
            ConjugateLoss.create_hard(sample.weights)
            if self.is_hard
            else self._build_loss(sample.weights * self.C)
        )
        if self.multipliers_per_row == 1:
            constraints = [
                RowConstraint(sample.make_signs(1), sample.target, loss.make_symmetric())
            ]
        else:
            width = sample.fill_rows(self.epsilon)
            constraints = [
                RowConstraint(sample.make_signs(side), sample.target * side - width, loss)
                for side in (1, -1)
            ]
        return build_dual_qp(constraints, sample.get_bias_costs(self.fit_bias))

    def _build_loss(self, penalties: Array) -> ConjugateLoss:
        return ConjugateLoss.create_linear(penalties)

    @property
    def has_independent_rows(self) -> bool:
        return True

    @property
    def is_hard(self) -> bool:
        return is_infinite(self.C)

    def _list_qualifiers(self) -> list[str]:
        return (
            ["no slack", *super()._list_qualifiers()]
            if self.is_hard
            else super()._list_qualifiers()
        )

    @property
    def multipliers_per_row(self) -> int:
        return 2


def build_tube_constraints[P](
    sym: PrimalSymbols[P], upper_slack: SymbolicExpression, lower_slack: SymbolicExpression
) -> dict[str, SymbolicExpression]:
    """Return the constraints -epsilon - ``lower_slack`` <= y - f <= epsilon + ``upper_slack``."""
    return {
        "alpha": sym.y - sym.f <= sym.epsilon + upper_slack,
        "alpha_star": sym.f - sym.y <= sym.epsilon + lower_slack,
    }
