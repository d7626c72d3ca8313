"""A polynomial classifier with integer coefficients that separates the training rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import sage.all as sage
from sage.modules.free_module_element import FreeModuleElement
from sage.symbolic.expression import Expression

from sage_svm.formulations.problem_spec import ModelMetadata
from sage_svm.io.scalars import find_irrationals
from sage_svm.kernels.symbolic_ring import make_feature_symbols, sum_pairwise
from sage_svm.utils.display import Displayable, Section
from sage_svm.utils.typing import Array, Column, Label, NewRows, Scalar
from sage_svm.verification.exact_subproblem import select_exact_field
from sage_svm.verification.integer_separator import IntegerSeparator

type Monomial = tuple[int, ...]
"""The indices of the features in the product, with repetitions."""


def evaluate_monomials(X: Array, monomials: list[Monomial]) -> Array:
    """Return the values of ``monomials`` at the rows of ``X``, one column each."""
    return np.column_stack([X[:, list(monomial)].prod(axis=1) for monomial in monomials])


@dataclass(frozen=True, eq=False, repr=False)
class IntegerRule(Displayable):
    """
    A polynomial with integer coefficients that is positive exactly at the second class's rows.

    That is proved on the training rows. On other rows it is a conjecture.

    EXAMPLES::

        sage: from sage_svm import *
        sage: ClassificationProblem([(1, 1), (3, 2), (2, 0), (5, 2)], list('aabb')).integer_rule()
        Integer rule, proved on 4 rows
          b  where  x1 - x2 - 1 > 0
          a  elsewhere
        Its weights' sizes add up to 2, which is proved to be the least.
    """

    _metadata: ModelMetadata
    _monomials: list[Monomial]
    _separator: IntegerSeparator
    _is_smallest: bool
    _row_count: int

    def _get_terms(self) -> dict[Expression, int]:
        x = make_feature_symbols(self._metadata.feature_count, self._metadata.names)
        terms = zip(self._monomials, self._separator.w, strict=True)
        return {sage.prod(x[j] for j in monomial): w for monomial, w in terms if w}

    def expression(self) -> Expression:
        """
        Return the rule's polynomial, in the features' names.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[30], [31]], [0, 1]).integer_rule().expression()
            x1 - 30
        """
        terms = [monomial * w for monomial, w in self._get_terms().items()]
        return sum_pairwise(terms) + self.bias()

    def weights(self) -> FreeModuleElement | dict[Expression, Scalar]:
        """
        Return a linear rule's vector of weights, or a polynomial's dictionary by monomial.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[-2], [0], [2]], [1, 0, 1]).integer_rule(2).weights()
            {x1^2: 1}
        """
        if self._monomials == [(j,) for j in range(self._metadata.feature_count)]:
            return sage.vector(sage.ZZ, self._separator.w.tolist())
        return {monomial: sage.ZZ(w) for monomial, w in self._get_terms().items()}

    def bias(self) -> Scalar:
        """
        Return the constant term of least magnitude that separates the rows with these weights.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[30], [40]], [0, 1]).integer_rule().bias()
            -30
        """
        return sage.ZZ(self._separator.b)

    def is_proved_smallest(self) -> bool:
        """
        Return whether the weights are proved to have the least 1-norm for these monomials.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [1/3]], [1, 0]).integer_rule().is_proved_smallest()
            True
        """
        return self._is_smallest

    def decision_function(self, X: NewRows) -> FreeModuleElement | Scalar:
        """
        Return the polynomial, exactly, on a table of rows or on a single row.

        EXAMPLES::

            sage: from sage_svm import *
            sage: rule = ClassificationProblem([[30], [31]], [0, 1]).integer_rule()
            sage: rule.decision_function([0.5])
            -59/2
        """
        values = self._compute_values(X)
        return values[0] if self._metadata.is_single_row(X) else values

    def _compute_values(self, X: NewRows) -> FreeModuleElement:
        rows = self._metadata.prepare_input(X).to_exact_array()
        field = select_exact_field(find_irrationals(rows))
        values = evaluate_monomials(field.lift(rows), self._monomials).dot(self._separator.w)
        return field.to_sage_vector(values + self._separator.b)

    def _compute_outcomes(self, X: NewRows) -> Array:
        signs = np.array([[int(value > 0)] for value in self._compute_values(X)])
        return self._metadata.rule.compute_outcomes(signs)

    def predict(self, X: NewRows) -> list[Label] | Label:
        """
        Return a list with the label of each row, or the label of a single row.

        EXAMPLES::

            sage: from sage_svm import *
            sage: rule = ClassificationProblem([[30], [31]], ['a', 'b']).integer_rule()
            sage: rule.predict([[30], [99]])
            ['a', 'b']
        """
        labels = self._metadata.rule.decode_outcomes(self._compute_outcomes(X)).tolist()
        return labels[0] if self._metadata.is_single_row(X) else labels

    def score(self, X: NewRows, y: Column) -> Scalar:
        """
        Return the accuracy, which tests the conjecture.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [9]], [0, 1]).integer_rule().score([[1], [8]], [0, 1])
            1/2
        """
        rule, outcomes = self._metadata.rule, self._compute_outcomes(X)
        return sage.QQ(rule.score(outcomes, rule.encode_targets(y, len(outcomes))))

    def _build_sections(self) -> list[Section]:
        labels = self._metadata.rule.decode_outcomes(np.array(self._metadata.present_classes))
        positive_row = [str(labels[1]), "where", self.expression() > 0]
        rows = [positive_row, [str(labels[0]), "elsewhere"]]
        verdict = "which is" if self._is_smallest else "and time ran out before that was"
        norm = f"Its weights' sizes add up to {self._separator.size:,}"
        return [
            Section(f"Integer rule, proved on {self._row_count:,} rows", rows=rows),
            Section(prose=f"{norm}, {verdict} proved to be the least."),
        ]
