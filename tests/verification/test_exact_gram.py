"""Exact solves with a user's kernel that raises a rational number to a rational power."""

import pytest
from gmpy2 import mpq

from sage_svm import ClassificationProblem
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.compiled_forms import DOT, SQUARED


def solve_with_power_kernel(exponent, kernel_metric, convert_exponent=True):
    class PowerKernel(Kernel):
        metric, is_rational = kernel_metric, True

        def profile(self, t, number, library):
            return (t + 1) ** (number(exponent) if convert_exponent else int(exponent))

    X, y = [[0, 0], [1, 2], [3, 1], [2, 2]], [-1, 1, 1, -1]
    return ClassificationProblem(X, y, C=10, kernel=PowerKernel()).solve(exact=True)


@pytest.mark.parametrize(("exponent", "metric"), [(mpq(-2), SQUARED), (mpq(3), DOT)])
def test_rational_exponent_gives_the_same_optimum_as_an_int(exponent, metric):
    model = solve_with_power_kernel(exponent, metric)
    expected = solve_with_power_kernel(exponent, metric, convert_exponent=False)
    assert model.decision_function((1, 1)) == expected.decision_function((1, 1))
    assert model.verify().is_optimal()


def test_irrational_value_of_a_kernel_declared_rational_is_rejected():
    with pytest.raises(ValueError, match="PowerKernel has is_rational=True"):
        solve_with_power_kernel(mpq(-1, 2), SQUARED)
