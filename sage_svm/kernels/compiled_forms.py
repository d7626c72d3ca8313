"""The kernel forms that the compiled loops implement. Importing this module does not load Numba."""

import math
from typing import NamedTuple

DOT, SQUARED, MANHATTAN = range(3)
"""Metrics: the dot product, the squared Euclidean distance and the Manhattan distance."""

AFFINE, POWER, EXPONENTIAL, TANH = range(4)
"""Profiles: the scalar function that maps the metric to the kernel value."""


class CompiledForm(NamedTuple):
    """With t the metric: ``exp(-gamma t)``, or ``gamma t + coef0``, its power or its ``tanh``."""

    metric: int
    profile: int
    gamma: float = 1.0
    coef0: float = 0.0
    degree: int = 1


LOG_2 = 0.6931471805599453

SINGLE_EXP2, DOUBLE_EXP2 = (7, 80), (13, 900)
"""For each precision, the degree of the polynomial for `2^x` and the bound that clamps `|x|`."""


def get_exp2_coefficients(degree: int) -> list[float]:
    """Return the Taylor coefficients of `2^x` up to ``degree``, constant term first."""
    return [LOG_2**k / math.factorial(k) for k in range(degree + 1)]
