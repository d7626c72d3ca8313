r"""
Regression with Huber's loss on the distance from the tube, which is robust to outliers.

The loss of a distance `u` is `u^2` up to `\delta`, and `2 \delta u - \delta^2` beyond. That is the
minimum of `e^2 + 2 \delta \xi` subject to `u = e + \xi` and `\xi \ge 0`, so the primal is

.. MATH::

    \min \tfrac12 \|w\|^2 + C \sum_i s_i \bigl(e_i^2 + e^{*2}_i + 2 \delta (\xi_i + \xi^*_i)\bigr),
    \qquad -\epsilon - e^*_i - \xi^*_i \le y_i - f(x_i) \le \epsilon + e_i + \xi_i.

REFERENCES:

- P. J. Huber, Robust estimation of a location parameter, *Annals of Mathematical Statistics*
  35 (1964).
- O. L. Mangasarian and D. R. Musicant, Robust linear and support vector regression, *IEEE
  Transactions on Pattern Analysis and Machine Intelligence* 22 (2000).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from sage_svm.formulations.base import PrimalSymbols
from sage_svm.formulations.epsilon_regression import build_tube_constraints
from sage_svm.formulations.squared_regression import SquaredRegression
from sage_svm.io.scalars import validate_number
from sage_svm.solvers.dual_qp import ConjugateLoss
from sage_svm.utils.typing import Array, Scalar


@dataclass(frozen=True)
class HuberRegression(SquaredRegression, name="huber_regression"):
    """``delta`` is the distance at which the loss changes from quadratic to linear."""

    delta: Scalar = 1

    loss = "huber"

    def validate_options(self) -> Self:
        return replace(super().validate_options(), delta=validate_number("delta", self.delta, 0))

    def _list_qualifiers(self) -> list[str]:
        return ["Huber loss", *super()._list_qualifiers()[1:]]

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        xi, xi_star, delta = sym.xi, sym.xi_star, sym.create_symbol("delta")
        if self.multipliers_per_row == 1:
            residuals = [sym.e]
            constraints = {"alpha": sym.f + sym.e + xi - xi_star == sym.y}
        else:
            residuals = [sym.e, sym.create_member("e_star")]
            constraints = build_tube_constraints(sym, residuals[0] + xi, residuals[1] + xi_star)
        loss = sum(e**2 for e in residuals) + 2 * delta * (xi + xi_star)
        constraints |= {"mu": xi >= 0, "mu_star": xi_star >= 0}
        objective = sym.squared_norm / 2 + sym.C * sym.sum_weighted(loss)
        return sym.build_primal(objective, constraints, [*residuals, xi, xi_star])

    def _build_loss(self, penalties: Array) -> ConjugateLoss:
        return replace(ConjugateLoss.create_squared(penalties), upper=penalties * self.delta * 2)
