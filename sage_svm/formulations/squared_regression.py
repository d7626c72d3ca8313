r"""
Regression with the squared `\epsilon`-insensitive loss.

.. MATH::

    \min \tfrac12 \|w\|^2 + C \sum_i s_i (\xi_i^2 + \xi^{*2}_i), \qquad
    -\epsilon - \xi^*_i \le y_i - f(x_i) \le \epsilon + \xi_i.

With `\epsilon = 0` this is kernel ridge regression, whose usual penalty on `\|w\|^2` is `1/2C`.

REFERENCES:

- C. Saunders, A. Gammerman and V. Vovk, Ridge regression learning algorithm in dual variables,
  *ICML* 1998.
"""

from __future__ import annotations

from dataclasses import dataclass

from sage_svm.formulations.base import PrimalSymbols
from sage_svm.formulations.epsilon_regression import EpsilonRegression, build_tube_constraints
from sage_svm.solvers.dual_qp import ConjugateLoss, WeightedSample
from sage_svm.utils.typing import Array


@dataclass(frozen=True)
class SquaredRegression(EpsilonRegression, name="squared_regression"):
    """If ``epsilon`` is 0, each row has one multiplier, of either sign."""

    loss, allows_infinite_penalty = "squared", False

    def _list_qualifiers(self) -> list[str]:
        return ["squared loss", *super()._list_qualifiers()]

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        if self.multipliers_per_row == 1:
            objective = sym.squared_norm / 2 + sym.C * sym.sum_weighted(sym.e**2)
            return sym.build_primal(objective, {"alpha": sym.f + sym.e == sym.y}, [sym.e])
        objective = sym.squared_norm / 2 + sym.C * sym.sum_weighted(sym.xi**2 + sym.xi_star**2)
        return sym.build_primal(
            objective, build_tube_constraints(sym, sym.xi, sym.xi_star), [sym.xi, sym.xi_star]
        )

    def _build_loss(self, penalties: Array) -> ConjugateLoss:
        return ConjugateLoss.create_squared(penalties)

    @property
    def multipliers_per_row(self) -> int:
        return 1 if self.epsilon == 0 else 2

    def _estimate_penalty_scale(self, sample: WeightedSample) -> float:
        return 1.0  # both terms of the objective are in the squared unit of the targets
