r"""
The Matern kernels of half-integer order.

For `\nu = p + 1/2` and `s = \sqrt{2 \nu}\, \gamma \|x - y\|`, the value is

.. MATH::

    e^{-s} \sum_{k=0}^{p} \frac{p!\, (2p - k)!}{(2p)!\, k!\, (p - k)!} (2s)^k.

Its Fourier transform is positive, so by Bochner's theorem it is strictly positive definite.

REFERENCES:

- C. E. Rasmussen and C. K. I. Williams, *Gaussian Processes for Machine Learning*, MIT Press,
  2006, section 4.2.1.
"""

from __future__ import annotations

import math

from gmpy2 import mpq

from sage_svm.io.scalars import validate_number
from sage_svm.kernels.base import Convert, Kernel, Library, Operand, validate_gamma
from sage_svm.kernels.compiled_forms import SQUARED
from sage_svm.utils.typing import Number, Scalar


class MaternKernel(Kernel, name="matern"):
    r"""
    A kernel of the Euclidean distance whose functions have `\nu - 1/2` derivatives.

    INPUT:

    - ``gamma`` -- the inverse length scale; ``'scale'`` is the square root of the Gaussian kernel's
    - ``nu`` -- 1/2, 3/2, 5/2, and so on

    EXAMPLES::

        sage: from sage_svm import *
        sage: MaternKernel(1, 1/2)((0, 0), (3, 4))
        e^(-5)
        sage: MaternKernel(1, 3/2)([0], [1])
        (sqrt(3) + 1)*e^(-sqrt(3))
    """

    metric, is_strictly_definite = SQUARED, True

    def __init__(self, gamma: Number | str = "scale", nu: Number = 1.5) -> None:
        self.gamma, self.nu = validate_gamma(gamma), validate_number("nu", nu, 0, 20)
        if not isinstance(self.nu, mpq) or self.nu.denominator != 2:
            raise ValueError(f"nu must be one of 1/2, 3/2, 5/2, ..., not {nu}")

    def is_semidefinite(self) -> bool:
        return True

    def gamma_for(self, total_variance: Scalar) -> Scalar:
        return mpq(f"{math.sqrt(float(1 / total_variance)):.6g}")

    def profile(self, t: Operand, number: Convert, library: Library) -> Operand:
        p = int(self.nu)
        s = library.sqrt(t * (number(self.gamma) ** 2 * number(2 * self.nu)))
        polynomial: Operand = 0
        for k in range(p, -1, -1):
            coefficient = mpq(math.comb(p, k) * 2**k, math.perm(2 * p, k))
            polynomial = s * polynomial + number(coefficient)
        return polynomial * library.exp(-s)
