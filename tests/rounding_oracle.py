"""Inputs with large rounding errors, and an exact check that a ball contains a value."""

import numpy as np
from gmpy2 import mpq
from sage.all import QQ, RealBallField

from sage_svm.io.scalars import to_exact_array

REFERENCE_BALLS = RealBallField(400)
DISTRIBUTIONS = ("normal", "translated", "tiny", "subnormal", "huge", "mixed", "integer", "sparse")


def draw_floats(random, distribution, shape):
    X = random.normal(size=shape)
    if distribution == "translated":
        return X.round(int(random.integers(1, 5))) + 10.0 ** random.integers(3, 13)
    if distribution == "mixed":
        return X * 10.0 ** random.integers(-12, 13, shape)
    if distribution == "sparse":
        return (X + random.choice([0, 30])) * (random.random(shape) < 0.6)
    if distribution == "integer":
        return (3 * X).round()
    return X * {"normal": 1, "tiny": 1e-160, "subnormal": 3e-322, "huge": 1e40}[distribution]


def to_binary_values(floats):
    values = np.array([mpq(float(value)) for value in np.ravel(floats)], object)
    return values.reshape(np.shape(floats))


def to_decimal_values(X):
    return to_exact_array(X.toarray() if hasattr(X, "toarray") else X)


def draw_endpoints(random, ball):
    """Return a random endpoint of each ball, exactly. Errors are largest there."""
    return to_binary_values(ball.mid) + to_binary_values(ball.rad) * random.choice(
        [-1, 1], ball.shape
    ).astype(object)


def encloses_values(ball, expected):
    """Return whether no ball provably excludes its ``expected`` value, exact or of 400 bits."""
    for mid, rad, value in zip(
        np.ravel(ball.mid), np.ravel(ball.rad), np.ravel(expected), strict=True
    ):
        if np.isfinite(rad):
            value = QQ(value) if isinstance(value, mpq) else value
            if abs(value - QQ(mpq(float(mid)))) > QQ(mpq(float(rad))):
                return False
    return True
