r"""
The least-squares SVM. Its constraints are equalities, so its multipliers have either sign.

.. MATH::

    \min \tfrac12 \|w\|^2 + \tfrac{C}{2} \sum_i s_i e_i^2, \qquad y_i f(x_i) = 1 - e_i.

REFERENCES:

- J. A. K. Suykens and J. Vandewalle, Least squares support vector machine classifiers,
  *Neural Processing Letters* 9 (1999).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from sage_svm.formulations.base import (
    ClassificationFormulation,
    PrimalSymbols,
    validate_finite_penalty,
    validate_flag,
)
from sage_svm.solvers.dual_qp import (
    ConjugateLoss,
    DualQP,
    RowConstraint,
    WeightedSample,
    build_dual_qp,
)
from sage_svm.utils.typing import Scalar


@dataclass(frozen=True)
class LeastSquares(ClassificationFormulation, name="least_squares"):
    """Every row that is not exactly on its margin is a support vector."""

    C: Scalar = 1
    fit_bias: bool = True

    loss, title = "least_squares", "Least-squares SVM"

    def validate_options(self) -> Self:
        C = validate_finite_penalty(self.C, "the least-squares SVM")
        return replace(self, C=C, fit_bias=validate_flag("fit_bias", self.fit_bias))

    @property
    def has_independent_rows(self) -> bool:
        return True

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        objective = sym.squared_norm / 2 + sym.C / 2 * sym.sum_weighted(sym.e**2)
        return sym.build_primal(objective, {"alpha": sym.y * sym.f == 1 - sym.e}, [sym.e])

    def build_dual(self, sample: WeightedSample) -> DualQP:
        loss = ConjugateLoss.create_squared(sample.weights * self.C / 2).make_symmetric()
        margin = RowConstraint(side=sample.target, threshold=sample.fill_rows(1), loss=loss)
        return build_dual_qp([margin], sample.get_bias_costs(self.fit_bias))
