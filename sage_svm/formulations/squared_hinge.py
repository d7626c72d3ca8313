r"""
The soft-margin SVM with the squared hinge loss, whose slacks need no sign constraint.

.. MATH::

    \min \tfrac12 \|w\|^2 + C \sum_i s_i \xi_i^2, \qquad y_i f(x_i) \ge 1 - \xi_i.
"""

from __future__ import annotations

from dataclasses import dataclass

from sage_svm.formulations.base import PrimalSymbols
from sage_svm.formulations.hinge import Hinge
from sage_svm.solvers.dual_qp import ConjugateLoss
from sage_svm.utils.typing import Array


@dataclass(frozen=True)
class SquaredHinge(Hinge, name="squared_hinge"):
    """With an infinite ``C`` this is also the hard-margin SVM."""

    loss = "squared_hinge"

    def _list_qualifiers(self) -> list[str]:
        return ["squared hinge", *super()._list_qualifiers()]

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        if self.is_hard:
            return super().build_primal(sym)
        objective = sym.squared_norm / 2 + sym.C * sym.sum_weighted(sym.xi**2)
        return sym.build_primal(objective, {"alpha": sym.y * sym.f >= 1 - sym.xi}, [sym.xi])

    def _build_loss(self, penalties: Array) -> ConjugateLoss:
        return ConjugateLoss.create_squared(penalties)

    @property
    def has_path(self) -> bool:
        return False

    @property
    def has_nearest_points(self) -> bool:
        return False
